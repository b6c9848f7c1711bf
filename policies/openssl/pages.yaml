version: 1
why: >
  Nothing is made public. These allocate the numbers of a key and what is computed from them once. On
  pages of their own, they are not in the way of the rest of a handshake.
always: true
functions:
  - object: libcrypto.so.3
    symbol: [BN_bin2bn, CRYPTO_secure_malloc, CRYPTO_secure_zalloc]
    within: [PEM_read_bio_PrivateKey, PEM_read_bio_PrivateKey_ex, OSSL_DECODER_from_bio]
    isolates: true
  - object: libcrypto.so.3
    symbol: [BN_MONT_CTX_new, BN_MONT_CTX_set]
    within: [EVP_DigestSignFinal, EVP_DigestSign]
    isolates: true
