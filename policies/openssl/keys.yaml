version: 1
why: >
  What this unlabels, Spry has already told every domain: the DER skeleton of a key file, with its public
  numbers, and the public key that Ed25519 derives. Both need an exact match.
always: true
functions:
  - object: libcrypto.so.3
    symbol: [PEM_read_bio_PrivateKey, PEM_read_bio_PrivateKey_ex, PEM_read_bio_ex, OSSL_DECODER_from_bio]
    scrub: true
  - object: libcrypto.so.3
    symbol: EVP_DecodeUpdate
    skeleton: { at: arg1, size: "i32[arg2]" }
    scrub: true
