//! Gives snow its primitives from libsodium.

use snow::Error;
use snow::params::{CipherChoice, DHChoice, HashChoice};
use snow::resolvers::CryptoResolver;
use snow::types::{Cipher, Dh, Hash, Random};
use zeroize::Zeroizing;

use crate::sodium::{self, Blake2b, TAG};

pub struct Sodium;

impl CryptoResolver for Sodium {
    fn resolve_rng(&self) -> Option<Box<dyn Random>> {
        Some(Box::new(Sodium))
    }

    fn resolve_dh(&self, choice: &DHChoice) -> Option<Box<dyn Dh>> {
        matches!(choice, DHChoice::Curve25519).then(|| Box::<X25519>::default() as _)
    }

    fn resolve_hash(&self, choice: &HashChoice) -> Option<Box<dyn Hash>> {
        matches!(choice, HashChoice::Blake2b).then(|| Box::<Blake2b<64>>::default() as _)
    }

    fn resolve_cipher(&self, choice: &CipherChoice) -> Option<Box<dyn Cipher>> {
        matches!(choice, CipherChoice::ChaChaPoly).then(|| Box::<ChaChaPoly>::default() as _)
    }
}

impl Random for Sodium {
    fn try_fill_bytes(&mut self, buffer: &mut [u8]) -> Result<(), Error> {
        sodium::randomise(buffer);
        Ok(())
    }
}

#[derive(Default)]
struct X25519 {
    secret: Zeroizing<[u8; 32]>,
    public: [u8; 32],
}

impl Dh for X25519 {
    fn name(&self) -> &'static str {
        "25519"
    }

    fn pub_len(&self) -> usize {
        self.public.len()
    }

    fn priv_len(&self) -> usize {
        self.secret.len()
    }

    fn set(&mut self, secret: &[u8]) {
        self.secret.copy_from_slice(secret);
        self.public = sodium::x25519_public(&self.secret);
    }

    fn generate(&mut self, random: &mut dyn Random) -> Result<(), Error> {
        random.try_fill_bytes(&mut *self.secret)?;
        self.public = sodium::x25519_public(&self.secret);
        Ok(())
    }

    fn pubkey(&self) -> &[u8] {
        &self.public
    }

    fn privkey(&self) -> &[u8] {
        &*self.secret
    }

    fn dh(&self, public: &[u8], shared: &mut [u8]) -> Result<(), Error> {
        let (shared, public) = shared.first_chunk_mut().zip(public.first_chunk()).ok_or(Error::Dh)?;
        sodium::x25519(shared, &self.secret, public).then_some(()).ok_or(Error::Dh)
    }
}

#[derive(Default)]
struct ChaChaPoly(Zeroizing<[u8; 32]>);

/// Section 12.3 of the Noise specification.
fn nonce(counter: u64) -> [u8; 12] {
    let mut nonce = [0; 12];
    nonce[4..].copy_from_slice(&counter.to_le_bytes());
    nonce
}

impl Cipher for ChaChaPoly {
    fn name(&self) -> &'static str {
        "ChaChaPoly"
    }

    fn set(&mut self, key: &[u8; 32]) {
        *self.0 = *key;
    }

    fn encrypt(&self, counter: u64, context: &[u8], plain: &[u8], sealed: &mut [u8]) -> usize {
        let length = plain.len() + TAG;
        sodium::seal(&self.0, &nonce(counter), context, plain, &mut sealed[..length]);
        length
    }

    fn decrypt(&self, counter: u64, context: &[u8], sealed: &[u8], plain: &mut [u8]) -> Result<usize, Error> {
        let length = sealed.len().checked_sub(TAG).ok_or(Error::Decrypt)?;
        let plain = plain.get_mut(..length).ok_or(Error::Decrypt)?;
        sodium::open(&self.0, &nonce(counter), context, sealed, plain).then_some(length).ok_or(Error::Decrypt)
    }
}

impl Hash for Blake2b<64> {
    fn name(&self) -> &'static str {
        "BLAKE2b"
    }

    fn block_len(&self) -> usize {
        128
    }

    fn hash_len(&self) -> usize {
        64
    }

    fn reset(&mut self) {
        *self = Self::default();
    }

    fn input(&mut self, data: &[u8]) {
        self.update(data);
    }

    fn result(&mut self, digest: &mut [u8]) {
        digest[..64].copy_from_slice(&std::mem::take(self).finish());
    }
}
