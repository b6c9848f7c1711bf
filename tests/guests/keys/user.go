// Uses a key through Go's standard library, as user.py describes. `busy FILE SCHEME` signs from many goroutines.
package main

import (
	"bytes"
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/hmac"
	"crypto/rand"
	"crypto/rsa"
	"crypto/sha1"
	"crypto/sha256"
	"crypto/sha512"
	"crypto/x509"
	"encoding/base64"
	"encoding/hex"
	"encoding/pem"
	"fmt"
	"hash"
	"log"
	"os"
	"runtime"
	"sync"
)

var message = []byte("a message")

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func check(holds bool, what string) {
	if !holds {
		log.Fatal(what)
	}
}

func privateKey(content []byte) crypto.Signer {
	if content[0] != 0x30 {
		block, _ := pem.Decode(content)
		content = block.Bytes
	}
	return must(x509.ParsePKCS8PrivateKey(content)).(crypto.Signer)
}

// It checks each signature against the key's public half, which parsing may have derived.
func sign(key crypto.Signer, scheme string, message []byte) []byte {
	digest := sha256.Sum256(message)
	switch scheme {
	case "eddsa":
		signature := must(key.Sign(nil, message, crypto.Hash(0)))
		check(bytes.Equal(signature, ed25519.Sign(key.(ed25519.PrivateKey), message)), "two signatures")
		check(ed25519.Verify(key.Public().(ed25519.PublicKey), message, signature), "bad signature")
		return signature
	case "ecdsa":
		r, s, err := ecdsa.Sign(rand.Reader, key.(*ecdsa.PrivateKey), digest[:])
		check(ecdsa.Verify(key.Public().(*ecdsa.PublicKey), digest[:], must(r, err), s), "bad signature")
	case "pss":
		return must(key.Sign(rand.Reader, digest[:], &rsa.PSSOptions{SaltLength: 32, Hash: crypto.SHA256}))
	}
	return must(key.Sign(rand.Reader, digest[:], crypto.SHA256))
}

func mac(hash func() hash.Hash, key, message []byte) []byte {
	state := hmac.New(hash, key)
	state.Write([]byte("forgotten"))
	state.Reset()
	state.Write(message[:2])
	state.Write(message[2:])
	return state.Sum(nil)
}

func perform(operation string, content []byte, choice, last string) []byte {
	trimmed := bytes.TrimSpace(content)
	switch operation {
	case "sign":
		return sign(privateKey(content), choice, message)
	case "keep":
		sign(privateKey(content), choice, message)
		return content
	case "unwrap":
		block, _ := pem.Decode(content)
		sign(privateKey(block.Bytes), choice, message)
		return block.Bytes
	case "busy":
		key, group := privateKey(content), sync.WaitGroup{}
		for n := 0; n < 64; n++ {
			group.Add(1)
			go func(n int) {
				defer group.Done()
				sign(key, choice, []byte{byte(n)})
				runtime.GC()
			}(n)
		}
		group.Wait()
		return sign(key, choice, message)
	case "export":
		return must(x509.MarshalPKCS8PrivateKey(privateKey(content)))
	case "decrypt":
		key, ciphertext := privateKey(content).(*rsa.PrivateKey), must(hex.DecodeString(last))
		if choice != "oaep" {
			return must(rsa.DecryptPKCS1v15(nil, key, ciphertext))
		}
		plaintext := must(key.Decrypt(nil, ciphertext, &rsa.OAEPOptions{Hash: crypto.SHA256, Label: []byte("label")}))
		check(bytes.Equal(plaintext, must(rsa.DecryptOAEP(sha256.New(), nil, key, ciphertext, []byte("label")))), "two plaintexts")
		return plaintext
	case "reuse":
		digest := func() []byte { sum := sha256.Sum256(content); return sum[:] }
		ways := map[string]func() []byte{
			"key":        func() []byte { return mac(sha256.New, content, message) },
			"day key":    func() []byte { return mac(sha256.New, append([]byte("AWS4"), content...), []byte("20260101")) },
			"copy":       func() []byte { return append([]byte("Bearer "), content...) },
			"hash":       digest,
			"hashed key": func() []byte { return mac(sha256.New, digest(), message) },
		}
		ways["key"]()
		mac(sha256.New, ways["day key"](), []byte("eu-west-1"))
		return ways[choice]()
	case "sigv4":
		key := append([]byte("AWS4"), trimmed...)
		for _, part := range []string{"20260101", choice, "s3", "aws4_request", string(message)} {
			key = mac(sha256.New, key, []byte(part))
		}
		return key
	}
	key := map[string]func() []byte{
		"whole":   func() []byte { return content },
		"trimmed": func() []byte { return trimmed },
		"part":    func() []byte { return content[:20] },
		"hex":     func() []byte { return must(hex.DecodeString(string(trimmed))) },
		"base64":  func() []byte { return must(base64.StdEncoding.DecodeString(string(trimmed))) },
	}[choice]()
	hash := map[string]func() hash.Hash{"sha1": sha1.New, "sha224": sha256.New224, "sha256": sha256.New, "sha384": sha512.New384, "sha512": sha512.New}[last]
	result, state, room := mac(hash, key, message), hmac.New(hash, key), make([]byte, 1, 65)
	state.Write(message)
	state.Sum(room)
	check(bytes.Equal(room[1:1+len(result)], result), "not in place")
	check(bytes.Equal(state.Sum([]byte("a")), append([]byte("a"), result...)), "not appended")
	return result
}

func main() {
	fmt.Printf("%x\n", perform(os.Args[1], must(os.ReadFile(os.Args[2])), os.Args[3], os.Args[len(os.Args)-1]))
}
