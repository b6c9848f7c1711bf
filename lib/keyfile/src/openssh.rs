//! Finds the secret numbers in OpenSSH's own encoding, which its PROTOCOL.key describes.

use crate::Error;
use crate::found::{Fault, Found, ed25519_public};

const MAGIC: &[u8] = b"openssh-key-v1\0";

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn word(&mut self) -> Result<u32, Fault> {
        let (word, rest) = self.0.split_first_chunk().ok_or(Fault::Malformed)?;
        self.0 = rest;
        Ok(u32::from_be_bytes(*word))
    }

    fn string(&mut self) -> Result<&'a [u8], Fault> {
        let length = self.word()? as usize;
        self.0.split_off(..length).ok_or(Fault::Malformed)
    }

    fn strings<const N: usize>(&mut self) -> Result<[&'a [u8]; N], Fault> {
        let mut strings = [&[][..]; N];
        for string in &mut strings {
            *string = self.string()?;
        }
        Ok(strings)
    }
}

pub fn looks_private(bytes: &[u8]) -> bool {
    bytes.starts_with(MAGIC)
}

pub fn read(bytes: &[u8]) -> Result<Found<'_>, Fault> {
    let mut envelope = Reader(bytes.strip_prefix(MAGIC).ok_or(Fault::Malformed)?);
    let [cipher, _derivation, _options] = envelope.strings()?;
    if cipher != b"none" {
        return Err(Fault::Unsupported(Error::Passphrase));
    }
    let count = envelope.word()?;
    let [_public, private] = envelope.strings()?;
    let mut private = Reader(private);
    if count != 1 || !envelope.0.is_empty() || private.word()? != private.word()? {
        return Err(Fault::Malformed);
    }
    let found = key(&mut private)?;
    let comment = private.string()?;
    if !private.0.iter().copied().eq(1..=private.0.len().min(16) as u8) {
        return Err(Fault::Malformed);
    }
    Ok(Found { comment, ..found })
}

fn key<'a>(reader: &mut Reader<'a>) -> Result<Found<'a>, Fault> {
    let found = |algorithm, public, numbers| Ok(Found { algorithm, public, numbers, ..Found::default() });
    let unsupported = |name: &str| Err(Fault::Unsupported(Error::Algorithm(name.into())));
    match reader.string()? {
        b"ssh-ed25519" => {
            let [public, pair] = reader.strings()?;
            let (seed, copy) = pair.split_at_checked(32).ok_or(Fault::Malformed)?;
            // OpenSSH signs with the copy unchecked, and signatures under two copies give the key away.
            if public != copy || public != ed25519_public(seed)? {
                return Err(Fault::Malformed);
            }
            found("ed25519", Vec::new(), vec![seed])
        }
        b"ssh-rsa" => {
            let [modulus, exponent, secret @ ..] = reader.strings::<6>()?;
            found("rsa", vec![modulus, exponent], secret.into())
        }
        b"ecdsa-sha2-nistp256" | b"ecdsa-sha2-nistp384" | b"ecdsa-sha2-nistp521" => {
            let [_curve, point, scalar] = reader.strings()?;
            found("ec", vec![point], vec![scalar])
        }
        b"ssh-dss" => unsupported("DSA"),
        name if name.starts_with(b"sk-") => unsupported("that of a FIDO token"),
        // A damaged name may run on into the key, so it is not shown.
        _ => unsupported("one of OpenSSH's rarer ones"),
    }
}
