version: 1
why: >
  Nothing is made public. A signature or a plaintext that keeps its label could never be sent, and would
  spread the label through the connection's state. Failing the call ends that handshake alone.
always: true
functions:
  # Old labelled bytes in the signature's buffer would have the whole call run one instruction at a time, to see
  # them replaced.
  - object: libcrypto.so.3
    symbol: EVP_DigestSignFinal
    when: "arg1 != 0 && u64[arg2] <= 1024"
    frees: { at: arg1, size: "u64[arg2]" }
  # The output's length goes too: that of an ECDSA signature shows the top bit of its second half.
  - object: libcrypto.so.3
    symbol: [EVP_DigestSignFinal, EVP_DigestSign, EVP_PKEY_decrypt]
    withhold: { output: [{ at: arg1, size: "u64[arg2]" }, { at: arg2, size: 8 }], return: 0 }

  # RSA and ECDSA cannot get that far without lengths that only openssl/sign makes public. So they fail
  # at their first use of the key: RSA's when it prepares a prime, ECDSA's when it hashes the key into
  # the nonce. A BIGNUM starts with a pointer to its words, and then their count.
  - object: libcrypto.so.3
    symbol: BN_MONT_CTX_set_locked
    within: [EVP_DigestSignFinal, EVP_PKEY_decrypt]
    refuse: { input: { at: "u64[arg2]", size: "8 * i32[arg2 + 8]" }, return: 0 }
  - object: libcrypto.so.3
    symbol: BN_bn2binpad
    within: EVP_DigestSignFinal
    refuse: { input: { at: "u64[arg0]", size: "8 * i32[arg0 + 8]" }, return: -1 }
