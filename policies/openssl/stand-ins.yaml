version: 1
why: >
  Nothing is made public: these say what OpenSSL 3 does with a stand-in, and the key's owner judges each call.
  Every way to use a key ends in one of the functions that are bound here. The offsets are those of OpenSSL 3.0 to 3.5.
always: true
bindings:
  library: OpenSSL 3
  serves: [sign, decrypt, hmac, aws/sigv4]
  # LibreSSL and BoringSSL lack the first. OpenSSL 4, whose structures differ, lacks the second.
  defines: [EVP_SIGNATURE_fetch, ENGINE_finish]
  scans: PEM_read_bio_ex
  loads: &loaders [OSSL_DECODER_from_bio, d2i_PKCS8_PRIV_KEY_INFO, d2i_RSAPrivateKey, d2i_ECPrivateKey]
  functions:
    # A BIGNUM has a pointer to its words at 0, and their count at 8.

    - { symbol: *loaders, parses: true }
    # Loading: from DER, from parameters, and from a parser of the program's own.
    - symbol: [d2i_PKCS8_PRIV_KEY_INFO, d2i_RSAPrivateKey, d2i_ECPrivateKey]
      key: { at: "u64[arg1]", size: arg2 }
      takes: true
    - symbol: BN_native2bn
      key: { at: arg0, size: i32(arg1) }
      takes: true
    - { symbol: EVP_PKEY_new_raw_private_key, key: { at: arg2, size: arg3 }, takes: true }
    - { symbol: EVP_PKEY_new_raw_private_key_ex, key: { at: arg3, size: arg4 }, takes: true }
    - symbol: RSA_set0_key
      key: { at: "u64[arg3]", size: "8 * i32[arg3 + 8]" }
      takes: true
    - symbol: EC_KEY_set_private_key
      key: { at: "u64[arg1]", size: "8 * i32[arg1 + 8]" }
      takes: true

    # Every encoding of an RSA or EC key, and the hash that makes a deterministic nonce.
    - symbol: [BN_bn2bin, BN_bn2binpad, BN_bn2lebinpad, BN_bn2nativepad, BN_bn2hex, BN_bn2dec]
      keys: [rsa, rsa-pss, ec, brainpool]
      key: &number0 { at: "u64[arg0]", size: "8 * i32[arg0 + 8]" }
      gives: true
    # OpenSSL makes PKCS #8 by parsing its own encoding, which looks like loading. A PKCS8_PRIV_KEY_INFO has a
    # string at 16, and a string has its length at 0 and a pointer at 8.
    - symbol: i2d_PKCS8_PRIV_KEY_INFO
      key: { at: "u64[u64[arg0 + 16] + 8]", size: "i32[u64[arg0 + 16]]" }
      gives: true
    - symbol: PKCS12_SAFEBAG_create0_p8inf
      key: { at: "u64[u64[arg0 + 16] + 8]", size: "i32[u64[arg0 + 16]]" }
      gives: true
    - symbol: PKCS12_item_i2d_encrypt_ex
      key: { at: "u64[u64[arg4 + 16] + 8]", size: "i32[u64[arg4 + 16]]" }
      gives: true

    # An RSA has the modulus at 40, and the secret exponent at 56. An EVP_MD has its NID at 0, and its size at 8.
    - &private_encrypt
      symbol: RSA_private_encrypt
      keys: &rsa [rsa, rsa-pss]
      key: &rsa3 { at: "u64[u64[arg3 + 56]]", size: "8 * i32[u64[arg3 + 56] + 8]" }
      when: i32(arg4) == 1
      sign:
        <<: &block
          input: { at: arg1, size: i32(arg0) }
          bound: { at: "u64[u64[arg3 + 40]]", size: "8 * i32[u64[arg3 + 40] + 8]" }
        scheme: rsa-pkcs1
      answer: &to_arg2 { output: arg2, returns: length }
      fails: -1
    - { <<: *private_encrypt, when: i32(arg4) == 3, sign: { <<: *block, scheme: rsa-padded } }
    - { symbol: RSA_private_encrypt, keys: *rsa, key: *rsa3, refuse: sign with X9.31 padding, fails: -1 }
    - symbol: RSA_padding_add_PKCS1_PSS_mgf1
      keys: *rsa
      key: &rsa0 { at: "u64[u64[arg0 + 56]]", size: "8 * i32[u64[arg0 + 56] + 8]" }
      pads:
        input: { at: arg2, size: "i32[arg3 + 8]" }
        hash: i32[arg3]
        mask_hash: i32[if(arg4, arg4, arg3)]
        salt: i32(arg5)
        bound: { at: "u64[u64[arg0 + 40]]", size: "8 * i32[u64[arg0 + 40] + 8]" }
      answer: { output: arg1, returns: 1 }
      fails: 0
    # Python's `cryptography` checks each key that it loads.
    - { symbol: [RSA_check_key, RSA_check_key_ex], keys: *rsa, key: *rsa0, answers: true, answer: { returns: 1 } }
    - { symbol: BN_check_prime, keys: *rsa, key: *number0, refuse: check the key's primes, fails: -1 }

    # The provider undoes OAEP's padding after a raw decryption, so the function above both is bound. An EVP_PKEY_CTX
    # has the provider's state at 48. That has the RSA at 8, the padding at 16, the hashes at 24 and 32, and the label
    # at 40 with its length at 48. SHA-1, whose NID is 64, is the default.
    - symbol: EVP_PKEY_decrypt
      keys: rsa
      key: { at: "u64[u64[u64[u64[arg0 + 48] + 8] + 56]]", size: "8 * i32[u64[u64[u64[arg0 + 48] + 8] + 56] + 8]" }
      when: arg1 != 0 && i32[u64[arg0 + 48] + 16] == 4
      decrypt:
        input: { at: arg3, size: arg4 }
        bound: { at: "u64[u64[u64[u64[arg0 + 48] + 8] + 40]]", size: "8 * i32[u64[u64[u64[arg0 + 48] + 8] + 40] + 8]" }
        hash: if(u64[u64[arg0 + 48] + 24], i32[u64[u64[arg0 + 48] + 24]], 64)
        mask_hash: if(u64[u64[arg0 + 48] + 32], i32[u64[u64[arg0 + 48] + 32]], 0)
        label: { at: "u64[u64[arg0 + 48] + 40]", size: "u64[u64[arg0 + 48] + 48]" }
      answer: { output: arg1, room: "u64[arg2]", length: { at: arg2, size: 8 }, returns: 1 }
      fails: 0
    # Its caller need only have room for the modulus less OAEP's 42 bytes.
    - symbol: RSA_private_decrypt
      keys: rsa
      key: *rsa3
      when: i32(arg4) == 4
      decrypt: { <<: *block, hash: sha1 }
      answer: { <<: *to_arg2, room: i32(arg0) - 42 }
      fails: -1
    - symbol: RSA_private_decrypt
      keys: *rsa
      key: *rsa3
      refuse: "decrypt by PKCS #1 v1.5, or without padding,"
      fails: -1

    # An EC_KEY has its group at 24, and its scalar at 40. The group has its order at 16. Each pair of functions
    # is bound whole, since the compiler may put one inside the other.
    - &ecdsa_sign
      symbol: ECDSA_sign
      keys: &ec [ec, brainpool]
      key: { at: "u64[u64[arg5 + 40]]", size: "8 * i32[u64[arg5 + 40] + 8]" }
      when: arg3 != 0
      sign:
        <<: &digest1 { scheme: ecdsa, input: { at: arg1, size: i32(arg2) } }
        bound: { at: "u64[u64[u64[arg5 + 24] + 16]]", size: "8 * i32[u64[u64[arg5 + 24] + 16] + 8]" }
      answer: { output: arg3, length: { at: arg4, size: 4 }, returns: 1 }
      fails: 0
    - <<: *ecdsa_sign
      symbol: ECDSA_sign_ex
      key: { at: "u64[u64[u64[sp + 16] + 40]]", size: "8 * i32[u64[u64[sp + 16] + 40] + 8]" }
      sign:
        <<: *digest1
        bound:
          at: u64[u64[u64[u64[sp + 16] + 24] + 16]]
          size: 8 * i32[u64[u64[u64[sp + 16] + 24] + 16] + 8]
    - &do_sign
      symbol: ECDSA_do_sign
      keys: *ec
      key: { at: "u64[u64[arg2 + 40]]", size: "8 * i32[u64[arg2 + 40] + 8]" }
      sign:
        <<: &digest0 { scheme: ecdsa, input: { at: arg0, size: i32(arg1) } }
        bound: { at: "u64[u64[u64[arg2 + 24] + 16]]", size: "8 * i32[u64[u64[arg2 + 24] + 16] + 8]" }
      answer: { call: d2i_ECDSA_SIG, arguments: [0, reply - 8, length] }
      fails: 0
    - <<: *do_sign
      symbol: ECDSA_do_sign_ex
      key: { at: "u64[u64[arg4 + 40]]", size: "8 * i32[u64[arg4 + 40] + 8]" }
      sign:
        <<: *digest0
        bound: { at: "u64[u64[u64[arg4 + 24] + 16]]", size: "8 * i32[u64[u64[arg4 + 24] + 16] + 8]" }
    - symbol: EC_KEY_check_key
      keys: *ec
      key: { at: "u64[u64[arg0 + 40]]", size: "8 * i32[u64[arg0 + 40] + 8]" }
      answers: true
      answer: { returns: 1 }
    - symbol: EC_POINT_mul
      keys: *ec
      key: { at: "u64[arg4]", size: "8 * i32[arg4 + 8]" }
      refuse: agree on a key
      fails: 0
    # The scalar times the generator is the public point. Its encoding starts with a 4, which the group has at 44 as
    # the form that it prefers.
    - symbol: EC_POINT_mul
      keys: *ec
      key: &scalar2 { at: "u64[arg2]", size: "8 * i32[arg2 + 8]" }
      when: arg3 == 0 && i32[arg0 + 44] == 4
      public: true
      answer:
        prefix: { at: arg0 + 44, size: 1 }
        call: EC_POINT_oct2point
        arguments: [arg0, arg1, reply, length, arg5]
    - symbol: EC_POINT_mul
      keys: *ec
      key: *scalar2
      refuse: compute or check the public point
      fails: 0

    # EdDSA's own functions have no symbols, so these are the ones above them. An ECX_KEY has its public key at 17,
    # a pointer to its seed at 80, and the length of both at 88. An EVP_PKEY has its ECX_KEY at 104. An EVP_MD_CTX
    # has its EVP_PKEY_CTX at 40, and that has its EVP_PKEY at 136.
    - symbol:
        - EVP_PKEY_eq
        - EVP_PKEY_CTX_new
        - EVP_PKEY_export
        - EVP_PKEY_get_params
        - EVP_PKEY_get_raw_public_key
        - OSSL_ENCODER_CTX_new_for_pkey
      keys: &ed [ed25519, ed448]
      key: &seed0 { at: "u64[u64[arg0 + 104] + 80]", size: "u64[u64[arg0 + 104] + 88]" }
      public: true
      answer: { output: "u64[arg0 + 104] + 17", room: "u64[u64[arg0 + 104] + 88]" }
    - symbol: [EVP_PKEY_eq, EVP_PKEY_CTX_new_from_pkey]
      keys: *ed
      key: { at: "u64[u64[arg1 + 104] + 80]", size: "u64[u64[arg1 + 104] + 88]" }
      public: true
      answer: { output: "u64[arg1 + 104] + 17", room: "u64[u64[arg1 + 104] + 88]" }
    # The first bit of a selection asks for the private key, and so does the parameter "priv".
    - { symbol: [OSSL_ENCODER_CTX_new_for_pkey, EVP_PKEY_export], keys: *ed, key: *seed0, when: arg1 & 1, gives: true }
    - { symbol: EVP_PKEY_get_params, keys: *ed, key: *seed0, when: "u32[u64[arg1]] == 0x76697270", gives: true }
    - { symbol: EVP_PKEY_get_raw_private_key, keys: *ed, key: *seed0, gives: true }
    - symbol: EVP_DigestSign
      keys: *ed
      key:
        at: u64[u64[u64[u64[arg0 + 40] + 136] + 104] + 80]
        size: u64[u64[u64[u64[arg0 + 40] + 136] + 104] + 88]
      when: arg1 != 0 && u64[arg2] >= 2 * u64[u64[u64[u64[arg0 + 40] + 136] + 104] + 88]
      sign:
        scheme: eddsa
        input: { at: arg3, size: arg4 }
        bound:
          at: u64[u64[u64[arg0 + 40] + 136] + 104] + 17
          size: u64[u64[u64[u64[arg0 + 40] + 136] + 104] + 88]
      answer: { output: arg1, length: { at: arg2, size: 8 }, returns: 1 }
      fails: 0
    - symbol: [EVP_PKEY_check, EVP_PKEY_pairwise_check]
      keys: *ed
      key: &context_seed { at: "u64[u64[u64[arg0 + 136] + 104] + 80]", size: "u64[u64[u64[arg0 + 136] + 104] + 88]" }
      refuse: check the key
      fails: -2
    # From 3.2 on, parameters choose a context or a prehash. From 3.4 on, there is a second way to sign.
    - symbol: [EVP_PKEY_CTX_set_params, EVP_PKEY_sign]
      keys: *ed
      key: *context_seed
      refuse: &variant sign with a variant of EdDSA
      fails: 0
    - symbol: EVP_DigestSignInit_ex
      keys: *ed
      key: { at: "u64[u64[arg5 + 104] + 80]", size: "u64[u64[arg5 + 104] + 88]" }
      when: u64[u64[sp + 8]] != 0
      refuse: *variant
      fails: 0

    # Every interface to HMAC ends in these. An HMAC_CTX has its EVP_MD at 0. A null key means the last one.
    - symbol: HMAC_Init_ex
      without: PQconnectdb
      key: &hmac_key { at: arg1, size: i32(arg2) }
      when: arg1 != 0
      hmac: { step: start, context: arg0 }
    # libpq has no symbols for SCRAM. It keeps the server's signature a little after the salted password, which is a key.
    # The loop is in scram_SaltedPassword, which calls this through pg_hmac_init. No result of libpq's comes from
    # OpenSSL's state, so that gets an empty key. The first call loads a provider, which is slow beside a labelled pad.
    - symbol: HMAC_Init_ex
      with: PQconnectdb
      key: *hmac_key
      when: arg1 != 0
      hmac:
        step: start
        context: arg0
        scram: { at: arg1, size: 256 }
        rounds: { caller: 2, returns: "if(i32(return) == -1, 0, return)" }
      answer: { runs: true, arguments: [arg0, arg1, 0] }
      fails: 0
    - { symbol: HMAC_Init_ex, when: arg1 == 0, hmac: { step: restart, context: arg0 } }
    - &append
      symbol: HMAC_Update
      hmac: { step: append, context: arg0, input: { at: arg1, size: arg2 } }
      answer: { returns: 1 }
    - &finish
      symbol: HMAC_Final
      hmac: { step: finish, context: arg0, hash: "i32[u64[arg0]]" }
      answer: { output: arg1, length: { at: arg2, size: 4 * (arg2 != 0) }, returns: 1 }
      fails: 0
    - { symbol: HMAC_CTX_copy, hmac: { step: copy, context: arg0, from: arg1 } }
    - { symbol: [HMAC_CTX_free, HMAC_CTX_reset], hmac: &end { step: end, context: arg0 } }

    # libcurl makes its own HMAC of two hashes, and gives each its padded key a byte at a time. An EVP_MD_CTX has
    # its EVP_MD at 8.
    - { <<: *append, symbol: EVP_DigestUpdate, with: &curl curl_easy_init }
    - symbol: EVP_DigestUpdate
      with: *curl
      when: arg2 == 1
      hmac: { step: pad, context: arg0, input: { at: arg1, size: 1 } }
    - <<: *finish
      symbol: EVP_DigestFinal_ex
      with: *curl
      hmac: { step: finish, context: arg0, hash: "i32[u64[arg0 + 8]]" }
    - { symbol: [EVP_DigestInit, EVP_DigestInit_ex, EVP_MD_CTX_free], with: *curl, hmac: *end }
