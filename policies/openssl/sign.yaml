version: 1
why: >
  A signature is made to be published. RSA and Ed25519 signatures reveal nothing of the key, and OpenSSL
  derives an ECDSA nonce from the key as well as the random generator, so a peer that knows every public
  byte still cannot compute it.
keys: [rsa, rsa-pss, ec, ed25519]
functions:
  - object: libcrypto.so.3
    symbol: [EVP_DigestSignFinal, EVP_DigestSign]
    when: "i32(return) > 0 && arg1 != 0"
    release: [{ at: arg1, size: "u64[arg2]" }, { at: arg2, size: 8 }, return]
