//! Safe forms of the libsodium functions that Spry uses.
//!
//! The declarations follow `sodium.h` 1.0.18, and always link to the system's library, which gets the
//! distribution's security updates. Those that take only arrays of the sizes that it requires are `safe`.

use std::ffi::{c_int, c_ulonglong};
use std::ptr::{null, null_mut};
use std::sync::Once;

/// The length of an authentication tag.
pub const TAG: usize = 16;

#[repr(C, align(64))]
struct Blake2bState([u8; 384]);

#[link(name = "sodium")]
unsafe extern "C" {
    safe fn sodium_init() -> c_int;
    fn randombytes_buf(buffer: *mut u8, length: usize);
    safe fn crypto_scalarmult_curve25519_base(public: &mut [u8; 32], secret: &[u8; 32]) -> c_int;
    safe fn crypto_scalarmult_curve25519(
        shared: &mut [u8; 32],
        secret: &[u8; 32],
        public: &[u8; 32],
    ) -> c_int;
    safe fn crypto_sign_ed25519_seed_keypair(
        public: &mut [u8; 32],
        secret: &mut [u8; 64],
        seed: &[u8; 32],
    ) -> c_int;
    safe fn crypto_sign_ed25519_sk_to_curve25519(converted: &mut [u8; 32], secret: &[u8; 64]) -> c_int;
    safe fn crypto_sign_ed25519_pk_to_curve25519(converted: &mut [u8; 32], public: &[u8; 32]) -> c_int;
    fn crypto_sign_ed25519_detached(
        signature: &mut [u8; 64],
        signature_length: *mut c_ulonglong,
        message: *const u8,
        length: c_ulonglong,
        secret: &[u8; 64],
    ) -> c_int;
    fn crypto_sign_ed25519_verify_detached(
        signature: &[u8; 64],
        message: *const u8,
        length: c_ulonglong,
        public: &[u8; 32],
    ) -> c_int;
    fn crypto_generichash_blake2b_init(
        state: &mut Blake2bState,
        key: *const u8,
        key_length: usize,
        digest_length: usize,
    ) -> c_int;
    fn crypto_generichash_blake2b_update(
        state: &mut Blake2bState,
        data: *const u8,
        length: c_ulonglong,
    ) -> c_int;
    fn crypto_generichash_blake2b_final(state: &mut Blake2bState, digest: *mut u8, length: usize) -> c_int;
    fn crypto_aead_chacha20poly1305_ietf_encrypt(
        sealed: *mut u8,
        sealed_length: *mut c_ulonglong,
        plain: *const u8,
        plain_length: c_ulonglong,
        context: *const u8,
        context_length: c_ulonglong,
        unused: *const u8,
        nonce: &[u8; 12],
        key: &[u8; 32],
    ) -> c_int;
    fn crypto_aead_chacha20poly1305_ietf_decrypt(
        plain: *mut u8,
        plain_length: *mut c_ulonglong,
        unused: *mut u8,
        sealed: *const u8,
        sealed_length: c_ulonglong,
        context: *const u8,
        context_length: c_ulonglong,
        nonce: &[u8; 12],
        key: &[u8; 32],
    ) -> c_int;
}

fn init() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| assert!(sodium_init() >= 0, "libsodium cannot start"));
}

pub fn randomise(buffer: &mut [u8]) {
    init();
    // SAFETY: the pointer and the length are one slice's.
    unsafe { randombytes_buf(buffer.as_mut_ptr(), buffer.len()) }
}

pub fn random() -> [u8; 32] {
    let mut bytes = [0; 32];
    randomise(&mut bytes);
    bytes
}

pub fn x25519_public(secret: &[u8; 32]) -> [u8; 32] {
    init();
    let mut public = [0; 32];
    crypto_scalarmult_curve25519_base(&mut public, secret);
    public
}

/// False if `public` is a point of small order.
#[must_use]
pub fn x25519(shared: &mut [u8; 32], secret: &[u8; 32], public: &[u8; 32]) -> bool {
    init();
    crypto_scalarmult_curve25519(shared, secret, public) == 0
}

/// Makes a seed's Ed25519 and X25519 secret keys, and returns the Ed25519 public key.
pub fn expand(seed: &[u8; 32], ed25519: &mut [u8; 64], x25519: &mut [u8; 32]) -> [u8; 32] {
    init();
    let mut public = [0; 32];
    crypto_sign_ed25519_seed_keypair(&mut public, ed25519, seed);
    crypto_sign_ed25519_sk_to_curve25519(x25519, ed25519);
    public
}

pub fn x25519_of_public(ed25519: &[u8; 32]) -> Option<[u8; 32]> {
    init();
    let mut converted = [0; 32];
    (crypto_sign_ed25519_pk_to_curve25519(&mut converted, ed25519) == 0).then_some(converted)
}

pub fn sign(message: &[u8], secret: &[u8; 64]) -> [u8; 64] {
    init();
    let (mut signature, length) = ([0; 64], message.len() as c_ulonglong);
    // SAFETY: the pointer and the length are one slice's, and the arrays have the sizes required.
    unsafe { crypto_sign_ed25519_detached(&mut signature, null_mut(), message.as_ptr(), length, secret) };
    signature
}

#[must_use]
pub fn verify(signature: &[u8; 64], message: &[u8], public: &[u8; 32]) -> bool {
    init();
    let length = message.len() as c_ulonglong;
    // SAFETY: the pointer and the length are one slice's, and the arrays have the sizes required.
    unsafe { crypto_sign_ed25519_verify_detached(signature, message.as_ptr(), length, public) == 0 }
}

/// Encrypts with ChaCha20-Poly1305. `sealed` is `TAG` bytes longer than `plain`.
pub fn seal(key: &[u8; 32], nonce: &[u8; 12], context: &[u8], plain: &[u8], sealed: &mut [u8]) {
    init();
    assert_eq!(sealed.len(), plain.len() + TAG);
    // SAFETY: each input has its own slice's length, and the assertion leaves room for the output.
    unsafe {
        crypto_aead_chacha20poly1305_ietf_encrypt(
            sealed.as_mut_ptr(),
            null_mut(),
            plain.as_ptr(),
            plain.len() as c_ulonglong,
            context.as_ptr(),
            context.len() as c_ulonglong,
            null(),
            nonce,
            key,
        );
    }
}

/// Undoes `seal`. False if the tag is wrong.
#[must_use]
pub fn open(key: &[u8; 32], nonce: &[u8; 12], context: &[u8], sealed: &[u8], plain: &mut [u8]) -> bool {
    init();
    assert_eq!(sealed.len(), plain.len() + TAG);
    // SAFETY: each input has its own slice's length, and the assertion leaves room for the output.
    let status = unsafe {
        crypto_aead_chacha20poly1305_ietf_decrypt(
            plain.as_mut_ptr(),
            null_mut(),
            null_mut(),
            sealed.as_ptr(),
            sealed.len() as c_ulonglong,
            context.as_ptr(),
            context.len() as c_ulonglong,
            nonce,
            key,
        )
    };
    status == 0
}

/// BLAKE2b with a digest of `N` bytes.
pub struct Blake2b<const N: usize>(Blake2bState);

impl<const N: usize> Default for Blake2b<N> {
    fn default() -> Self {
        const { assert!(0 < N && N <= 64) };
        init();
        let mut state = Blake2bState([0; 384]);
        // SAFETY: the state has the size and alignment that `sodium.h` gives it, and there is no key.
        unsafe { crypto_generichash_blake2b_init(&mut state, null(), 0, N) };
        Self(state)
    }
}

impl<const N: usize> Blake2b<N> {
    pub fn update(&mut self, data: &[u8]) {
        // SAFETY: `default` initialised the state, and the pointer and the length are one slice's.
        unsafe { crypto_generichash_blake2b_update(&mut self.0, data.as_ptr(), data.len() as c_ulonglong) };
    }

    pub fn finish(mut self) -> [u8; N] {
        let mut digest = [0; N];
        // SAFETY: `default` initialised the state for a digest of the `N` bytes given here.
        unsafe { crypto_generichash_blake2b_final(&mut self.0, digest.as_mut_ptr(), N) };
        digest
    }
}

/// The BLAKE2b-256 of the parts, one after another.
pub fn hash_of(parts: &[&[u8]]) -> [u8; 32] {
    let mut hasher = Blake2b::default();
    parts.iter().for_each(|part| hasher.update(part));
    hasher.finish()
}
