version: 1
why: >
  Nothing is made public. A signature or a plaintext that keeps its label could never be sent, and would
  spread the label through the connection's state. Failing the call ends that handshake alone.
always: true
functions:
  - object: libcrypto.so.3
    symbol: [EVP_DigestSignFinal, EVP_DigestSign, EVP_PKEY_decrypt]
    withhold: { output: { at: arg1, size: "u64[arg2]" }, return: 0 }
