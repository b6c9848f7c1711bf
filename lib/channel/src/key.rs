//! A domain's identity, and its one-line base64 form.
//!
//! It is an Ed25519 pair, so whoever has pinned the public key can check a signature. The channel uses the
//! X25519 pair that libsodium derives from it.

use std::str::FromStr;

use base64::prelude::{BASE64_STANDARD, Engine};
use derive_more::Display;
use zeroize::Zeroizing;

use crate::sodium;

#[derive(Clone, Copy, Debug, Display, PartialEq, Eq)]
#[display("{}", BASE64_STANDARD.encode(_0))]
pub struct PublicKey(pub [u8; 32]);

#[derive(Clone, Copy, Debug, Display, PartialEq, Eq)]
#[display("{}", BASE64_STANDARD.encode(_0))]
pub struct Signature(pub [u8; 64]);

/// Has neither `Debug` nor `Display`, so that no message can hold it.
#[derive(Clone)]
pub struct SecretKey {
    pub(crate) seed: Zeroizing<[u8; 32]>,
    pub(crate) for_exchange: Zeroizing<[u8; 32]>,
    for_signing: Zeroizing<[u8; 64]>,
    public: PublicKey,
}

impl PublicKey {
    /// Whether this key's holder signed the message, and for this purpose.
    #[must_use]
    pub fn verifies(&self, purpose: &str, message: &[u8], signature: &Signature) -> bool {
        sodium::verify(&signature.0, &statement(purpose, message), &self.0)
    }

    /// `None` if it is not a point that a key could be.
    pub(crate) fn for_exchange(&self) -> Option<[u8; 32]> {
        sodium::x25519_of_public(&self.0)
    }
}

impl SecretKey {
    pub fn generate() -> Self {
        let mut seed = Zeroizing::new([0; 32]);
        sodium::randomise(&mut *seed);
        Self::from_seed(seed)
    }

    fn from_seed(seed: Zeroizing<[u8; 32]>) -> Self {
        let (mut for_signing, mut for_exchange) = (Zeroizing::new([0; 64]), Zeroizing::new([0; 32]));
        let public = PublicKey(sodium::expand(&seed, &mut for_signing, &mut for_exchange));
        Self { seed, for_exchange, for_signing, public }
    }

    pub fn public(&self) -> PublicKey {
        self.public
    }

    /// A signature made for one purpose is good for no other.
    pub fn sign(&self, purpose: &str, message: &[u8]) -> Signature {
        Signature(sodium::sign(&statement(purpose, message), &self.for_signing))
    }

    /// The line that `from_str` reads.
    pub fn reveal(&self) -> Zeroizing<String> {
        Zeroizing::new(BASE64_STANDARD.encode(self.seed.as_slice()))
    }
}

fn statement(purpose: &str, message: &[u8]) -> Vec<u8> {
    [b"spry ", purpose.as_bytes(), b"\n", message].concat()
}

#[derive(Debug, thiserror::Error)]
#[error("not a key, which is 32 bytes as one line of base64; make one with `spry keygen`")]
pub struct NotAKey;

fn decode<const N: usize>(line: &str) -> Option<Zeroizing<[u8; N]>> {
    let mut bytes = Zeroizing::new([0; N]);
    (BASE64_STANDARD.decode_slice(line.trim(), &mut *bytes) == Ok(N)).then_some(bytes)
}

impl FromStr for SecretKey {
    type Err = NotAKey;

    fn from_str(line: &str) -> Result<Self, NotAKey> {
        decode(line).map(Self::from_seed).ok_or(NotAKey)
    }
}

impl FromStr for PublicKey {
    type Err = NotAKey;

    fn from_str(line: &str) -> Result<Self, NotAKey> {
        decode(line).map(|bytes| Self(*bytes)).ok_or(NotAKey)
    }
}

impl FromStr for Signature {
    type Err = ();

    fn from_str(line: &str) -> Result<Self, ()> {
        decode(line).map(|bytes| Self(*bytes)).ok_or(())
    }
}
