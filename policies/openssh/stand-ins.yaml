version: 1
why: >
  Nothing is made public: these say what OpenSSH does with a stand-in, and the key's owner judges each call. It
  leaves RSA and ECDSA to OpenSSL, and has its own Ed25519. The offsets are those of OpenSSH 9.2 to 10.
always: true
bindings:
  - library: OpenSSH
    serves: sign
    object: ssh*
    defines: ssh_ed25519_sign
    # Its programs are stripped, but each kind of key has a `struct sshkey_impl`, which points to its methods.
    tables:
      - &ed25519
        strings: [ssh-ed25519, ED25519]
        pointer: 48
        functions:
          ssh_ed25519_deserialize_public: 40
          ssh_ed25519_serialize_private: 48
          ssh_ed25519_deserialize_private: 56
          ssh_ed25519_sign: 80
      - { strings: [ssh-rsa, RSA], pointer: 48, functions: { ssh_rsa_deserialize_public: 40 } }
      - { strings: [ecdsa-sha2-nistp256, ECDSA], pointer: 48, functions: { ssh_ecdsa_deserialize_public: 40 } }
    functions:
      # An sshbuf has a pointer to its bytes at 8, how many have been read at 16, and how many there are at 24.
      - symbol: ssh_ed25519_deserialize_private
        key: { at: "u64[arg1 + 8] + u64[arg1 + 16]", size: "u64[arg1 + 24] - u64[arg1 + 16]" }
        takes: true
      # With no .pub file, it first reads the key's own for the public half alone. The secret numbers lie just beyond.
      - symbol: [ssh_ed25519_deserialize_public, ssh_rsa_deserialize_public, ssh_ecdsa_deserialize_public]
        key: { at: "u64[arg1 + 8]", size: "2 * u64[arg1 + 24] + 96" }
        takes: true

      # An sshkey points to its seed from 40 before 9.9, from 32 until 10.0, and from 24 after that.
      - &gives { symbol: ssh_ed25519_serialize_private, keys: ed25519, key: &old { at: "u64[arg0 + 40]", size: 32 }, gives: true }
      - { <<: *gives, key: &newer { at: "u64[arg0 + 32]", size: 32 } }
      - { <<: *gives, key: &newest { at: "u64[arg0 + 24]", size: 32 } }

      # The function allocates its result, in which the signature follows the algorithm's name and two lengths.
      - &sign
        symbol: ssh_ed25519_sign
        keys: ed25519
        key: *old
        when: arg1 != 0
        sign: { scheme: eddsa, input: { at: arg3, size: arg4 }, bound: { at: arg0, size: 32 } }
        answer: { runs: true, output: "if(i32(return), 0, u64[arg1] + 19)" }
        fails: -1
      - { <<: *sign, key: *newer }
      - { <<: *sign, key: *newest }

  # It hashes its host keys, keeps them encrypted in memory, and from 9.8 on sends them to the program for each session.
  - { library: OpenSSH's server, object: sshd*, defines: ssh_ed25519_sign, tables: *ed25519, carries: true }
