version: 1
why: >
  Nothing is made public: these say what Go's standard library does with a stand-in, and the key's owner judges each
  call. They are for Go 1.19 to 1.26, and bind its exported functions wherever the compiler keeps those whole.
always: true
bindings:
  library: Go
  serves: [sign, decrypt, hmac, aws/sigv4]
  defines: [runtime.mallocgc, runtime.gopanic]
  convention: go
  loads: &loaders [crypto/x509.ParsePKCS8PrivateKey, crypto/x509.ParsePKCS1PrivateKey, crypto/x509.ParseECPrivateKey]
  functions:
    # A slice takes three registers, and an interface two. An argument that does not fit goes on the stack.
    # A big.Int has a pointer to its words at 8, their count at 16, and the room for them at 24.
    - { symbol: encoding/pem.Decode, parses: true }
    - { symbol: *loaders, parses: true }
    - { symbol: *loaders, key: { at: go0, size: go1 }, takes: true }

    # An rsa.PrivateKey points to its modulus from 0, and to its secret exponent from 16.
    - symbol: crypto/rsa.(*PrivateKey).Validate
      keys: rsa
      key: &rsa0 { at: "u64[u64[go0 + 16] + 8]", size: "8 * u64[u64[go0 + 16] + 16]" }
      answers: true
      answer: { returns: [0, 0] }
    # crypto.Hash 0 is none, and 8 is TLS 1.0's pair of MD5 and SHA-1. Neither has a DigestInfo.
    - &pkcs1
      symbol: crypto/rsa.SignPKCS1v15
      keys: rsa
      key: &rsa2 { at: "u64[u64[go2 + 16] + 8]", size: "8 * u64[u64[go2 + 16] + 16]" }
      when: go3 == 0 || go3 == 8
      sign:
        <<: &digest
          input: { at: go4, size: go5 }
          bound: { at: "u64[u64[go2] + 8]", size: "8 * u64[u64[go2] + 16]" }
        scheme: rsa-pkcs1
      answer: &new_slice
        call: runtime.mallocgc
        arguments: [length, 0, 0]
        output: return
        returns: [return, length, length, 0, 0]
      fails: &error
        call: [fmt.errorf, fmt.Errorf]
        text: "spin: the call to the key's owner failed, with result %v"
        arguments: [reply, length, reply + length, 1, 1]
        returns: [0, 0, 0, return, return1]
    - <<: *pkcs1
      when: 1
      sign:
        <<: *digest
        scheme: rsa-pkcs1
        hash: &hashes
          { by: go3, md5: 2, sha1: 3, sha224: 4, sha256: 5, sha384: 6, sha512: 7, sha3-224: 10, sha3-256: 11,
            sha3-384: 12, sha3-512: 13, sha512-224: 14, sha512-256: 15 }
    # The options have the salt's length, which is 0 for the most that fits, and then a hash that overrides the other.
    - <<: *pkcs1
      symbol: crypto/rsa.SignPSS
      when: 1
      sign:
        <<: *digest
        scheme: rsa-pss
        hash: { <<: *hashes, by: "if(go7 && u64[go7 + 8], u64[go7 + 8], go3)" }
        salt: if(go7 && u64[go7], u64[go7], -2)

    # A hash.Hash is told by its initial state. Its first words are added up, since SHA-1's start as MD5's do.
    - &oaep
      symbol: crypto/rsa.DecryptOAEP
      keys: rsa
      key: &rsa4 { at: "u64[u64[go4 + 16] + 8]", size: "8 * u64[u64[go4 + 16] + 16]" }
      decrypt: &ciphertext
        input: { at: go5, size: go6 }
        bound: { at: "u64[u64[go4] + 8]", size: "8 * u64[u64[go4] + 16]" }
        label: { at: "u64[sp + 8]", size: "u64[sp + 16]" }
        hash: &states
          by: u64[go1] + u32[go1 + 16]
          md5: 0xefcdab8967452301
          sha1: 0xefcdab8a2b1804f1
          sha224: 0x367cd508c0c5aa09
          sha256: 0xbb67ae85bb1838e6
          sha384: 0xcbbb9d5df1767bef
          sha512: 0x6a09e668f251c133
      answer: *new_slice
      fails: *error
    # This takes MGF1's hash too. Before Go 1.24, it takes a source of randomness as well.
    - <<: *oaep
      symbol: crypto/rsa.decryptOAEP
      decrypt: { <<: *ciphertext, mask_hash: &second_state { <<: *states, by: "u64[go3] + u32[go3 + 16]" } }
    - <<: *oaep
      symbol: crypto/rsa.decryptOAEP
      key: { at: "u64[u64[go6 + 16] + 8]", size: "8 * u64[u64[go6 + 16] + 16]" }
      without: crypto/internal/fips140/rsa.DecryptOAEP
      decrypt:
        input: { at: "u64[sp + 8]", size: "u64[sp + 16]" }
        bound: { at: "u64[u64[go6] + 8]", size: "8 * u64[u64[go6] + 16]" }
        label: { at: "u64[sp + 32]", size: "u64[sp + 40]" }
        hash: *states
        mask_hash: *second_state
    - &v15 { symbol: crypto/rsa.DecryptPKCS1v15, keys: rsa, key: *rsa2, refuse: "decrypt by PKCS #1 v1.5", fails: *error }
    - { <<: *v15, symbol: crypto/rsa.DecryptPKCS1v15SessionKey, fails: { <<: *error, returns: [return, return1] } }

    # An ecdsa.PrivateKey points to x from 16, to y from 24 and to its scalar from 32. Parsing derives x and y.
    - symbol: crypto/x509.parseECPrivateKey
      keys: ec
      key: { at: go1, size: go2 }
      public: true
      answer:
        runs: true
        numbers:
          - words: u64[u64[return + 16] + 8]
            count: { at: "u64[return + 16] + 16", size: 8 }
            room: u64[u64[return + 16] + 24]
          - words: u64[u64[return + 24] + 8]
            count: { at: "u64[return + 24] + 16", size: 8 }
            room: u64[u64[return + 24] + 24]
    - symbol: crypto/ecdsa.SignASN1
      keys: ec
      key: { at: "u64[u64[go2 + 32] + 8]", size: "8 * u64[u64[go2 + 32] + 16]" }
      sign: { scheme: ecdsa, input: { at: go3, size: go4 } }
      answer: *new_slice
      fails: *error
    # In Go 1.19, signing ends here instead, and returns r and s.
    - symbol: crypto/ecdsa.signGeneric
      keys: ec
      key: &ec0 { at: "u64[u64[go0 + 32] + 8]", size: "8 * u64[u64[go0 + 32] + 16]" }
      sign: { scheme: ecdsa, input: { at: go4, size: go5 } }
      answer:
        runs: true
        numbers:
          - { words: "u64[return + 8]", count: { at: return + 16, size: 8 }, room: "u64[return + 24]" }
          - { words: "u64[return1 + 8]", count: { at: return1 + 16, size: 8 }, room: "u64[return1 + 24]" }
      fails: { <<: *error, returns: [0, 0, return, return1] }
    - { symbol: crypto/ecdsa.signRFC6979, keys: ec, key: *ec0, refuse: sign with a nonce that home can predict, fails: *error }

    # An ed25519.PrivateKey is the seed, and then the public key. A function that returns no error panics.
    - symbol: crypto/ed25519.newKeyFromSeed
      keys: ed25519
      key: &seed { at: go3, size: go4 }
      public: true
      answer: { prefix: *seed, output: go0, room: go1, returns: [] }
    # The options are a crypto.Hash of 0, which Go boxes in a table of small numbers, or Options with no context.
    - symbol: crypto/ed25519.PrivateKey.Sign
      keys: ed25519
      key: { at: go0, size: 32 }
      when: u64[u64[sp + 16]] == 0 && (u64[u64[sp + 16] + 8] == 1 || u64[u64[sp + 16] + 16] == 0)
      sign: { scheme: eddsa, input: { at: go5, size: go6 }, bound: { at: go0, size: 32 } }
      answer: *new_slice
      fails: *error
    # What follows the message, from Go 1.20 on, is empty unless there is a context or a prehash.
    - &ed25519
      symbol: crypto/ed25519.sign
      keys: ed25519
      without: &go120 [runtime.runExitHooks, internal/runtime/exithook.Run]
      key: &seed3 { at: go3, size: 32 }
      sign: { scheme: eddsa, input: { at: go6, size: go7 }, bound: *seed3 }
      answer: { output: go0, room: go1, returns: [go0, go1, go2] }
      fails: &panic { call: [runtime.panicmem, runtime.panicmemAddr, runtime.panicdivide] }
    - { <<: *ed25519, with: *go120, without: &fips crypto/internal/fips140/ed25519.signWithDom, when: "u64[sp + 16] == 0" }
    - <<: *ed25519
      symbol: *fips
      without: []
      when: go8 == 0
      sign: { scheme: eddsa, input: { at: go4, size: go5 }, bound: *seed3 }
    - &variant { symbol: *fips, keys: ed25519, key: *seed3, refuse: sign with a variant of EdDSA, fails: *panic }
    - { <<: *variant, symbol: crypto/ed25519.sign, without: *fips }

    # Encoding a key, and turning one into a key for ECDH.
    - { symbol: crypto/x509.MarshalPKCS1PrivateKey, keys: rsa, key: *rsa0, gives: true }
    - symbol: [crypto/x509.marshalECPrivateKeyWithOID, crypto/ecdsa.(*PrivateKey).ECDH, crypto/ecdsa.(*PrivateKey).Bytes]
      keys: ec
      key: *ec0
      gives: true
    - { symbol: crypto/x509.MarshalPKCS8PrivateKey, keys: ed25519, key: { at: "u64[go1]", size: 32 }, gives: true }

    # An HMAC has its inner padded key at 24, and at 56 its outer hash, which is still in its initial state.
    - symbol: crypto/hmac.New
      key: { at: go1, size: go2 }
      hmac: { step: start, ticket: &ticket "u64[go0 + 24]" }
      answer: { runs: true, arguments: [go0, reply, length, length] }
    - symbol: [crypto/hmac.(*hmac).Reset, crypto/internal/fips140/hmac.(*HMAC).Reset]
      hmac: { step: restart, ticket: *ticket }
      answer: { returns: [] }
    - symbol: [crypto/hmac.(*hmac).Write, crypto/internal/fips140/hmac.(*HMAC).Write]
      hmac: { step: append, ticket: *ticket, input: { at: go1, size: go2 } }
      answer: { returns: [go2, 0, 0] }
    # It appends to its argument, in place if there is room.
    - symbol: [crypto/hmac.(*hmac).Sum, crypto/internal/fips140/hmac.(*HMAC).Sum]
      hmac:
        step: finish
        ticket: *ticket
        hash: { <<: *states, by: "u64[u64[go0 + 56]] + u32[u64[go0 + 56] + 16]" }
      answer:
        prefix: { at: go1, size: go2 }
        call: runtime.mallocgc
        arguments: [length, 0, 0]
        unless: go3 >= length
        output: &slice if(go3 >= length, go1, return)
        returns: [*slice, length, "if(go3 >= length, go3, length)"]
      fails: *panic
    # A clone would share its original's ticket, so neither can be finished.
    - symbol: crypto/internal/fips140/hmac.(*HMAC).Clone
      hmac: { step: end, ticket: *ticket }
