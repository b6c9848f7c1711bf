version: 1
why: >
  A signature is made to be published, and an Ed25519 signature reveals nothing of the key: its nonce is a
  hash of the key and the message. The timing secret is 64 bits of a SHA-512 hash of the host keys, which
  is no help in finding a key of 256 random bits. A peer that knows it can predict how long sshd delays a
  failed login, which the peer sees anyway. Signing takes the same path whatever the key is. Decoding
  the key's file branches on its characters, in frames and blocks that are then erased.
keys: [ed25519]
# sshd is stripped. These are the first instructions of three functions as Debian 12 compiles OpenSSH 9.2.
# No other version is matched, on purpose: later ones send the key through a socket, and so can use it only by calls.
functions:
  - object: sshd
    symbol: private2_uudecode
    code: >
      4157 4156 4155 4154 55 53 4883ec08 4885ff 0f84???????? 48c70600000000 4989fe 4989f4 e8???????? 4889c3
    branches: true

  - object: sshd
    symbol: crypto_sign_ed25519
    code: >
      4157 660fefc0 4156 4155 4989cd b910000000 4154 55 4889fd 53 4881eca8050000 f3410f6f7820
      4889742428 488d5c2430 4c8da424b0000000 4c89c6 4889542418
    when: "i32(return) == 0"
    release: { at: arg0, size: 64 }
    # A signature of a secret message would let the peer test guesses at it.
    refuse: { input: { at: arg2, size: arg3 }, return: -1 }

  - object: sshd
    symbol: accumulate_host_timing_secret
    code: >
      48833d????????00 4154 55 4889f5 53 4889fb 0f84???????? 4885ed 74?? e8???????? 4889c3 4885c0
      0f84???????? 4889c6 4889ef e8???????? 4189c4 85c0 0f85????????
    scrub: true
  - object: libcrypto.so.3
    symbol: EVP_DigestFinal_ex
    within: accumulate_host_timing_secret
    when: "i32(return) > 0"
    release: { at: arg1, size: 8 }
