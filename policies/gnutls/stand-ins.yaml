version: 1
why: >
  Nothing is made public: these say what GnuTLS does with a stand-in, and the key's owner judges each call. It does its
  arithmetic with Nettle's libhogweed, so most bindings are there. The offsets are those of GnuTLS 3.7 and 3.8.
always: true
bindings:
  # An mpz_t has the room for its words at 0, their count at 4, and a pointer to them at 8.
  - library: Nettle
    serves: [sign, decrypt]
    defines: [_nettle_rsa_sec_compute_root_tr, nettle_ecdsa_sign]
    functions:
      - { symbol: [nettle_mpz_set_str_256_u, nettle_mpz_set_str_256_s], key: { at: arg2, size: arg1 }, takes: true }

      # Both halves of an RSA key have a number at 8: the modulus, and the secret exponent. The first prime is at 24.
      # Every RSA operation ends here, and the owner refuses a block that has no signature's padding.
      - symbol: _nettle_rsa_sec_compute_root_tr
        keys: &rsa [rsa, rsa-pss]
        key: &prime { at: "u64[arg1 + 32]", size: "8 * i32[arg1 + 28]" }
        sign:
          scheme: rsa-padded
          input: { at: arg5, size: "8 * i32[arg0 + 12]" }
          bound: &modulus { at: "u64[arg0 + 16]", size: "8 * i32[arg0 + 12]" }
          words: true
        answer: { output: arg4, returns: 1 }
        fails: 0
      - symbol: [nettle_rsa_decrypt_tr, nettle_rsa_sec_decrypt]
        keys: *rsa
        key: *prime
        refuse: "decrypt by PKCS #1 v1.5"
        fails: 0
      # These need no public key, and so cannot check what they compute.
      - symbol: [nettle_rsa_compute_root, nettle_rsa_decrypt]
        keys: *rsa
        key: { at: "u64[arg0 + 32]", size: "8 * i32[arg0 + 28]" }
        refuse: do unblinded RSA
      # From Nettle 3.10 on. The room for the message, the message and the ciphertext are on the stack.
      - &oaep
        symbol: nettle_rsa_oaep_sha256_decrypt
        keys: rsa
        key: *prime
        decrypt:
          <<: &ciphertext { input: { at: "u64[sp + 24]", size: "u64[arg0]" }, bound: *modulus, label: { at: arg5, size: arg4 } }
          hash: sha256
        answer: { output: "u64[sp + 16]", room: "u64[u64[sp + 8]]", length: { at: "u64[sp + 8]", size: 8 }, returns: 1 }
        fails: 0
      - { <<: *oaep, symbol: nettle_rsa_oaep_sha384_decrypt, decrypt: { <<: *ciphertext, hash: sha384 } }
      - { <<: *oaep, symbol: nettle_rsa_oaep_sha512_decrypt, decrypt: { <<: *ciphertext, hash: sha512 } }

      # An ecc_scalar points to its curve, which has the count of words at 2, and then to its words. The functions
      # on curves return nothing, so GnuTLS's own fails for them, with GNUTLS_E_PK_SIGN_FAILED.
      - symbol: nettle_ecdsa_sign
        keys: ec
        key: { at: "u64[arg0 + 8]", size: "8 * u16[u64[arg0] + 2]" }
        sign: { scheme: ecdsa, input: { at: arg4, size: arg3 } }
        answer:
          runs: true
          numbers:
            - { words: "u64[arg5 + 8]", count: { at: arg5 + 4, size: 4 }, room: "i32[arg5]" }
            - { words: "u64[arg5 + 24]", count: { at: arg5 + 20, size: 4 }, room: "i32[arg5 + 16]" }
        fails: &in_gnutls { caller: libgnutls*, returns: -46 }
      - symbol: [nettle_ecc_point_mul, nettle_ecc_point_mul_g]
        keys: ec
        key: { at: "u64[arg1 + 8]", size: "8 * u16[u64[arg1] + 2]" }
        refuse: agree on a key, or compute its public point,
        fails: *in_gnutls

      - { symbol: nettle_ed25519_sha512_public_key, key: &seed { at: arg1, size: 32 }, takes: true }
      - { symbol: nettle_ed448_shake256_public_key, key: &long_seed { at: arg1, size: 57 }, takes: true }
      - symbol: nettle_ed25519_sha512_public_key
        key: *seed
        public: true
        answer: { output: arg0, room: 32, returns: [] }
      - symbol: nettle_ed448_shake256_public_key
        key: *long_seed
        public: true
        answer: { output: arg0, room: 57, returns: [] }
      - &eddsa
        symbol: nettle_ed25519_sha512_sign
        keys: [ed25519, ed448]
        key: *seed
        sign: { scheme: eddsa, input: { at: arg3, size: arg2 }, bound: *seed }
        answer: { output: arg4, returns: [] }
        fails: *in_gnutls
      - <<: *eddsa
        symbol: nettle_ed448_shake256_sign
        key: *long_seed
        sign: { scheme: eddsa, input: { at: arg3, size: arg2 }, bound: *long_seed }

  # A gnutls_x509_privkey_t points to its secret number from 16, and to an EdDSA seed from 168.
  - library: GnuTLS
    serves: [sign, decrypt]
    defines: gnutls_x509_privkey_import2
    scans: gnutls_certificate_set_x509_trust_file
    # Tracked, Nettle's base64 decoder would label the lengths in the DER, and through them the allocator's state.
    loads: &loaders
      - gnutls_privkey_import_x509_raw
      - gnutls_x509_privkey_import
      - gnutls_x509_privkey_import2
      - gnutls_x509_privkey_import_pkcs8
    functions:
      - { symbol: *loaders, parses: true }
      - &exports
        symbol:
          - gnutls_x509_privkey_export
          - gnutls_x509_privkey_export2
          - gnutls_x509_privkey_export_pkcs8
          - gnutls_x509_privkey_export2_pkcs8
          - gnutls_x509_privkey_export_rsa_raw2
          - gnutls_x509_privkey_export_ecc_raw
        key: { at: "u64[u64[arg0 + 16] + 8]", size: "8 * i32[u64[arg0 + 16] + 4]" }
        refuse: export the secret numbers
        fails: -50
      - { <<: *exports, key: { at: "u64[arg0 + 168]", size: "u32[arg0 + 176]" } }
