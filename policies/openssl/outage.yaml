version: 1
why: >
  Nothing is made public. These are the first uses of a key in signing with RSA, ECDSA and Ed25519. If one
  fails, OpenSSL frees what it had allocated and reports an error, so a server whose customer is down loses
  that handshake alone. A BIGNUM starts with a pointer to its words, and then their count.
always: true
functions:
  - object: libcrypto.so.3
    symbol: BN_MONT_CTX_set_locked
    within: [EVP_DigestSignFinal, EVP_PKEY_decrypt]
    fails: { input: { at: "u64[arg2]", size: "8 * i32[arg2 + 8]" }, return: 0 }
  - object: libcrypto.so.3
    symbol: BN_bn2binpad
    within: EVP_DigestSignFinal
    fails: { input: { at: "u64[arg0]", size: "8 * i32[arg0 + 8]" }, return: -1 }
  - object: libcrypto.so.3
    symbol: EVP_DigestUpdate
    within: EVP_DigestSign
    fails: { input: { at: arg1, size: arg2 }, return: 0 }
