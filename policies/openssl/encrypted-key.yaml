version: 1
why: >
  What this unlabels, Spry has already told every domain: the skeleton of the decrypted key, on an exact
  match, and so its length. The ciphertext keeps its label, so a peer has nothing to test guesses at the
  password against. Control flow reveals how long each line of the password file is, and which one fits.
by_call: nothing
functions:
  # It splits the file into lines. Another program needs `format: lines` on its password file.
  - object: nginx
    symbol: ngx_ssl_read_password_file
    branches: true

  - object: libcrypto.so.3
    symbol: PKCS12_pbe_crypt_ex
    when: "return != 0"
    skeleton: { at: return, size: "i32(arg4)" }
    scrub: true

  # The length of the last block without its padding.
  - object: libcrypto.so.3
    symbol: ossl_cipher_unpadblock
    strings: ossl_cipher_unpadblock
    within: PKCS12_pbe_crypt_ex
    # A caller that it had been inlined in would have the string too, but a pointer for the block size.
    when: "i32(return) > 0 && arg2 <= 32"
    public: { at: arg1, size: 8 }
