//! What a reader of any encoding finds in a key, or why it finds nothing.

use std::ops::Range;

use der::{Decode, Tag};
use ed25519_dalek::SigningKey;

use crate::{Error, Key};

#[derive(Default)]
pub struct Found<'a> {
    pub algorithm: &'static str,
    /// The content of each secret number, as a slice of the encoding.
    pub numbers: Vec<&'a [u8]>,
    /// RSA's modulus and exponent, or an EC key's point, likewise.
    pub public: Vec<&'a [u8]>,
    pub derived: Vec<Vec<u8>>,
    /// Free text inside the encoding, which is public.
    pub comment: &'a [u8],
}

pub enum Fault {
    Malformed,
    Unsupported(Error),
}

impl From<der::Error> for Fault {
    fn from(_: der::Error) -> Self {
        Self::Malformed
    }
}

impl Fault {
    /// For `encoding`, which is in the PEM block that starts on `line`.
    pub fn on_line(self, line: usize, encoding: &[u8]) -> Error {
        match self {
            Self::Malformed if Tag::from_der(&encoding[..encoding.len().min(1)]) == Ok(Tag::Sequence) => {
                Error::Malformed(line)
            }
            Self::Malformed => Error::Damaged(line),
            Self::Unsupported(error) => error,
        }
    }
}

impl Found<'_> {
    /// Where the secret numbers are in `der`, the encoding that this was read from.
    pub fn places(&self, der: &[u8]) -> impl Iterator<Item = Range<usize>> {
        self.numbers.iter().map(move |number| place(der, number))
    }

    pub fn public_part(&self, der: &[u8]) -> Key {
        let mut public = vec![true; der.len()];
        self.places(der).for_each(|places| public[places].fill(false));
        let skeleton =
            der.iter().zip(&public).map(|(&byte, &public)| if public { byte } else { 0 }).collect();
        Key { algorithm: self.algorithm, skeleton, public, derived: self.derived.clone() }
    }
}

/// Where a slice of `whole` lies in it.
pub fn place(whole: &[u8], part: &[u8]) -> Range<usize> {
    let start = part.as_ptr().addr() - whole.as_ptr().addr();
    start..start + part.len()
}

pub fn ed25519_public(seed: &[u8]) -> Result<[u8; 32], Fault> {
    Ok(SigningKey::from_bytes(seed.try_into().map_err(|_| Fault::Malformed)?).verifying_key().to_bytes())
}
