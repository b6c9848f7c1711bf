//! Encrypted PKCS#8. A program decodes it twice, so it has two skeletons: the envelope's, and the key's.

use der::{Decode, Tag, Tagged};
use pkcs8::{EncryptedPrivateKeyInfoRef, SecretDocument};

use crate::found::{Fault, Found, place};
use crate::{Error, Key, key};

pub struct Opened<'a> {
    /// Secret, since it would let a peer test guesses at the password.
    ciphertext: &'a [u8],
    pub plaintext: SecretDocument,
    pub password_length: usize,
}

/// Whether `der` has the shape of an `EncryptedPrivateKeyInfo`: an algorithm, and the ciphertext.
pub fn is_envelope(der: &[u8]) -> bool {
    key::fields(der).is_ok_and(|fields| fields.iter().map(Tagged::tag).eq([Tag::Sequence, Tag::OctetString]))
}

/// Tries each line of `passwords`, as nginx does. Other programs try only the first.
pub fn open<'a>(der: &'a [u8], passwords: &[u8]) -> Result<Opened<'a>, Error> {
    let info = EncryptedPrivateKeyInfoRef::from_der(der).map_err(|_| Error::Cipher)?;
    info.encryption_algorithm.pbes2().ok_or(Error::Cipher)?;
    let lines = passwords.split(|&byte| byte == b'\n').map(password_on);
    let mut plaintexts = lines.filter_map(|password| Some((info.decrypt(password).ok()?, password.len())));
    let (plaintext, password_length) = plaintexts
        .find(|(plaintext, _)| !matches!(key::read(plaintext.as_bytes()), Err(Fault::Malformed)))
        .ok_or(Error::Password)?;
    Ok(Opened { ciphertext: info.encrypted_data.as_bytes(), plaintext, password_length })
}

/// A line without its end.
pub fn password_on(line: &[u8]) -> &[u8] {
    let line = line.strip_suffix(b"\n").unwrap_or(line);
    line.strip_suffix(b"\r").unwrap_or(line)
}

impl Opened<'_> {
    /// `der`, which this was opened from, around another plaintext of the same length. Also gives where that starts.
    pub fn reseal(&self, der: &[u8], password: &[u8], plaintext: &[u8]) -> Result<(Vec<u8>, usize), Error> {
        let info = EncryptedPrivateKeyInfoRef::from_der(der).map_err(|_| Error::Cipher)?;
        let sealed = info.encryption_algorithm.encrypt(password, plaintext).map_err(|_| Error::Cipher)?;
        let place = place(der, self.ciphertext);
        Ok(([&der[..place.start], &sealed, &der[place.end..]].concat(), place.start))
    }

    /// `der` is what this was opened from, and `found` is in the plaintext.
    pub fn public_parts(&self, der: &[u8], found: &Found) -> [Key; 2] {
        let envelope =
            Found { algorithm: found.algorithm, numbers: vec![self.ciphertext], ..Found::default() };
        let mut key = found.public_part(self.plaintext.as_bytes());
        // It is decrypted into room for its padding too.
        key.skeleton.resize(self.ciphertext.len(), 0);
        key.public.resize(self.ciphertext.len(), false);
        [envelope.public_part(der), key]
    }
}
