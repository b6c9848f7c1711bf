version: 1
why: >
  A session ticket is made to be sent, and holds only what the peer already knows. Neither AES-CBC nor
  HMAC gives its key away to someone who sees inputs and outputs. The peer can have any genuine ticket
  opened by presenting it, as resumption requires, so it can read old tickets for as long as the owner
  serves it. It cannot make one: OpenSSL decrypts only after the MAC has matched, and the MAC that it
  expected keeps its label. Control flow reveals whether a ticket's key name and MAC were right.
  List this only for a key that the program uses for nothing but tickets.
# LibreSSL and BoringSSL have the functions below too, and may keep an expected MAC elsewhere.
defines:
  libcrypto.so.3: [EVP_CIPHER_fetch, OSSL_PARAM_locate]
functions:
  # Record encryption comes here too, under a key that is public. So the input must be public as well.
  - object: libcrypto.so.3
    symbol: [EVP_EncryptUpdate, EVP_DecryptUpdate]
    refuse: { input: { at: arg3, size: "i32(arg4)" }, return: 0 }
  - object: libcrypto.so.3
    symbol: [EVP_EncryptUpdate, EVP_DecryptUpdate, EVP_EncryptFinal, EVP_DecryptFinal]
    when: "i32(return) > 0 && arg1 != 0"
    release: { at: arg1, size: "i32[arg2]" }

  # The length of the last block without its padding, which the released plaintext shows anyway.
  - object: libcrypto.so.3
    symbol: ossl_cipher_unpadblock
    strings: ossl_cipher_unpadblock
    within: EVP_DecryptFinal
    branches: true
    # A caller that it had been inlined in would have the string too, but a pointer for the block size.
    when: "i32(return) > 0 && arg2 <= 32"
    public: { at: arg1, size: 8 }

  # The branch on whether a ticket's MAC is right.
  - object: libssl.so.3
    symbol: tls_decrypt_ticket
    calls: [CRYPTO_memcmp, EVP_DecryptFinal]
    branch_after: CRYPTO_memcmp
    public_input: flags

  # The MAC of a new ticket is written straight into the message, on the heap. The one that a client's
  # ticket is checked against goes on the stack, as the length in `arg2` always does, and is not released.
  - object: libcrypto.so.3
    symbol: HMAC_Final
    when: "i32(return) > 0 && (arg1 - arg2 > 0x10000 || arg2 - arg1 > 0x10000)"
    release: { at: arg1, size: "u32[arg2]" }
