version: 1
why: >
  A signature is made to be published. RSA and Ed25519 signatures reveal nothing of the key, and OpenSSL
  derives an ECDSA nonce from the key as well as the random generator, so a peer that knows every public
  byte still cannot compute it. The lengths made public on the way are in registers, frames and blocks
  that are erased before signing returns, except for the lengths of an RSA key's primes. Loading and
  signing may branch on the key. They do so on its encoding and on those lengths, and to check their own
  results, and their frames are erased too. Leading zero bytes in a secret number do show.
by_call: sign
keys: [rsa, rsa-pss, ec, ed25519]
# LibreSSL and BoringSSL have the functions below too, but neither of these.
defines:
  libcrypto.so.3: [EVP_SIGNATURE_fetch, OSSL_PARAM_locate]
functions:
  # An engine or a provider may take its nonce from the random generator alone, which the peer can see.
  # Then r, the first half of an ECDSA signature, has no label. These bytes are in r on every curve,
  # and all of an RSA or Ed25519 signature depends on the key.
  - object: libcrypto.so.3
    symbol: [EVP_DigestSignFinal, EVP_DigestSign]
    branches: true
    labelled: { at: arg1 + 8, size: 8 }
    when: "i32(return) > 0 && arg1 != 0"
    release: { at: arg1, size: "u64[arg2]" }

  # Loading a key, or passing over one in search of a certificate.
  - object: libcrypto.so.3
    symbol: [PEM_read_bio_PrivateKey, PEM_read_bio_PrivateKey_ex, PEM_read_bio_ex, OSSL_DECODER_from_bio]
    branches: true

  # Whether a key is its certificate's. Ed25519's public half is computed from the secret one.
  - object: libcrypto.so.3
    symbol: EVP_PKEY_eq
    when: u32(return) >> 1 == 0
    public: i32(return)

  # A signature or MAC of a secret message would let the peer test guesses at it.
  - object: libcrypto.so.3
    symbol: EVP_DigestSign
    refuse: { input: { at: arg3, size: arg4 }, return: 0 }
  - object: libcrypto.so.3
    symbol: EVP_DigestSignUpdate
    refuse: { input: { at: arg1, size: arg2 }, return: 0 }

  # The rest are lengths that OpenSSL computes without branching, and then stores through. A BIGNUM has
  # its count of 64-bit words at offset 8, and its flags at offset 20.

  # These only mark where the entries below apply. The bit length of an ECDSA nonce, which would give
  # the key away over many signatures, is taken outside them all, and keeps its label.
  - object: libcrypto.so.3
    symbol: [BN_MONT_CTX_set, BN_mod_exp_mont_consttime_x2, BN_div, i2d_ECDSA_SIG]
    within: EVP_DigestSignFinal
    scrub: true

  # The bit lengths of RSA's primes, and of an ECDSA signature's two halves. Each `when` checks that
  # the register holds nothing but a length.
  - object: libcrypto.so.3
    symbol: BN_num_bits
    within: [BN_MONT_CTX_set, BN_mod_exp_mont_consttime_x2, i2d_ECDSA_SIG]
    when: return >> 16 == 0
    public: i32(return)

  # The bit length of a divisor: a prime, or a remainder in Euclid's algorithm, which branches on it anyway.
  - object: libcrypto.so.3
    symbol: BN_num_bits_word
    within: BN_div
    when: return >> 7 == 0
    public: i32(return)

  # The word count of a number made from a prime's lowest word. A prime is odd, so it is always 1.
  - object: libcrypto.so.3
    symbol: BN_is_one
    within: BN_MONT_CTX_set
    public: { at: arg0 + 8, size: 4 }

  # The word count of a sum, which includes its carry. The next loop over the sum branches on it.
  - object: libcrypto.so.3
    symbol: [BN_uadd, BN_lshift1]
    within: EVP_DigestSignFinal
    public: { at: arg0 + 8, size: 4 }

  # The word counts of the coordinates that the ladder swaps, on curves with no code of their own.
  - object: libcrypto.so.3
    symbol: BN_consttime_swap
    within: EVP_DigestSignFinal
    public: [{ at: arg1 + 8, size: 4 }, { at: arg2 + 8, size: 4 }]

  # Their flags choose how many words `BN_copy` copies. Equal flags cannot show whether they were swapped.
  - object: libcrypto.so.3
    symbol: BN_consttime_swap
    within: EVP_DigestSignFinal
    when: "u32[arg1 + 20] == u32[arg2 + 20]"
    public: [{ at: arg1 + 20, size: 4 }, { at: arg2 + 20, size: 4 }]
