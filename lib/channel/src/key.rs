//! A domain's X25519 identity, and its one-line base64 form.

use std::fmt;
use std::str::FromStr;

use base64::prelude::{BASE64_STANDARD, Engine};
use zeroize::Zeroizing;

use crate::sodium;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PublicKey(pub [u8; 32]);

impl fmt::Display for PublicKey {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&BASE64_STANDARD.encode(self.0))
    }
}

/// Has neither `Debug` nor `Display`, so that no message can hold it.
pub struct SecretKey(pub(crate) Zeroizing<[u8; 32]>);

impl SecretKey {
    pub fn generate() -> Self {
        let mut key = Zeroizing::new([0; 32]);
        sodium::randomise(&mut *key);
        Self(key)
    }

    pub fn public(&self) -> PublicKey {
        PublicKey(sodium::x25519_public(&self.0))
    }

    /// The line that `from_str` reads.
    pub fn reveal(&self) -> Zeroizing<String> {
        Zeroizing::new(BASE64_STANDARD.encode(self.0.as_slice()))
    }
}

#[derive(Debug, thiserror::Error)]
#[error("not a key, which is 32 bytes as one line of base64; make one with `spry keygen`")]
pub struct NotAKey;

impl FromStr for SecretKey {
    type Err = NotAKey;

    fn from_str(line: &str) -> Result<Self, NotAKey> {
        let mut key = Zeroizing::new([0; 32]);
        match BASE64_STANDARD.decode_slice(line.trim(), &mut *key) {
            Ok(32) => Ok(Self(key)),
            _ => Err(NotAKey),
        }
    }
}
