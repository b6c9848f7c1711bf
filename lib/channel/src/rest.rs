//! Encrypting what a domain stores, under keys derived from its own.

use zeroize::Zeroizing;

use crate::sodium::{self, TAG};
use crate::{SecretKey, hash_of};

const SALT: usize = 24;

pub struct Key(Zeroizing<[u8; 32]>);

impl Key {
    pub fn derive(from: &SecretKey, purpose: &[u8]) -> Self {
        Self(mix(&from.seed, purpose))
    }

    /// A random salt, and then the content under a key made from that, so that no nonce ever repeats.
    pub fn lock(&self, context: &[u8], content: &[u8]) -> Vec<u8> {
        let mut locked = vec![0; SALT + content.len() + TAG];
        let (salt, sealed) = locked.split_at_mut(SALT);
        sodium::randomise(salt);
        sodium::seal(&mix(&self.0, salt), &[0; 12], context, content, sealed);
        locked
    }

    /// `None` unless it is just as `lock` made it, with this key and context.
    pub fn unlock(&self, context: &[u8], locked: &[u8]) -> Option<Vec<u8>> {
        let (salt, sealed) = locked.split_at_checked(SALT)?;
        let mut content = vec![0; sealed.len().checked_sub(TAG)?];
        sodium::open(&mix(&self.0, salt), &[0; 12], context, sealed, &mut content).then_some(content)
    }
}

fn mix(key: &[u8; 32], with: &[u8]) -> Zeroizing<[u8; 32]> {
    Zeroizing::new(hash_of(&[key, with]))
}
