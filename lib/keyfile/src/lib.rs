//! Which bytes of a private-key file are secret.
//!
//! Base64 characters straddle the edges of a key's secret numbers, so PEM cannot be labelled exactly.
//! Every base64 character of a private-key block is labelled, and each key comes with its *skeleton*: the
//! parts of its encoding that are public, which the runtime unlabels once the program has decoded them.
//! The rest of the file stays public, so it is first searched for other spellings of a key.
//! In a DER file, just the secret numbers are labelled. A file that is not understood is refused whole.

mod encrypted;
mod key;
mod openssh;
mod pem;
mod stray;

use std::ops::Range;

use key::Encoding;
use pem::{Block, Kind};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeyFile {
    /// The bytes of the file to label, in order.
    pub secret: Vec<Range<usize>>,
    pub keys: Vec<Key>,
}

/// What is public about one private key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Key {
    /// As a summary's `keys` spells it.
    pub algorithm: &'static str,
    /// The key's binary encoding, with the content of its secret numbers zeroed.
    pub skeleton: Vec<u8>,
    /// For each byte of the skeleton, whether it is public.
    pub public: Vec<bool>,
    /// Public values that a program derives from the secret numbers.
    pub derived: Vec<Vec<u8>>,
}

/// Why a file is refused, and the remedy. No message holds a byte of a key.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("it holds no PEM private key; name the key's file, or remove `format: private-key`")]
    NoKey,
    #[error("it is binary, but not one plain key in DER; convert it with `openssl pkey -in OLD -out NEW`")]
    Binary,
    #[error("the key is encrypted; name the file that holds its password with `password:` in its rule")]
    Encrypted,
    #[error("no line of its password file decrypts the key; correct that file")]
    Password,
    #[error("the key is encrypted in an old or unknown way; use `openssl pkey -aes256 -in OLD -out NEW`")]
    Cipher,
    #[error("the key has a passphrase; remove it with `ssh-keygen -p -N '' -f FILE`")]
    Passphrase,
    #[error("the PEM block on line {0} is truncated or damaged; copy the file again from its source")]
    Damaged(usize),
    #[error("line {0} starts an unknown PEM block, {1}; keep only private keys and certificates")]
    UnknownBlock(usize, String),
    #[error("the block on line {0} holds a private key under another name; correct it or remove it")]
    Misnamed(usize),
    #[error(
        "text outside the key's PEM block may spell a key; remove it with `openssl pkey -in OLD -out NEW`"
    )]
    StrayKey,
    #[error("the key's algorithm, {0}, is not supported; use an RSA, EC or Ed25519 key")]
    Algorithm(String),
    #[error("the key's curve, {0}, is not supported; use a NIST or brainpool curve, or secp256k1")]
    Curve(String),
    #[error(
        "the key has explicit curve parameters; name its curve with \
         `openssl ec -in OLD -param_enc named_curve -out NEW`"
    )]
    ExplicitCurve,
    #[error("the EC key lacks its public point; add it with `openssl ec -in OLD -out NEW`")]
    NoPublicPoint,
}

/// `passwords` is the text of the file that has an encrypted key's password on one of its lines.
pub fn parse(file: &[u8], passwords: Option<&[u8]>) -> Result<KeyFile, Error> {
    if file.iter().any(|byte| byte.is_ascii_control() && !byte.is_ascii_whitespace()) {
        let found = key::read_bare(file)?;
        return Ok(KeyFile { secret: found.places(file).collect(), keys: vec![found.public_part(file)] });
    }
    let pem::Document { blocks, mut outside } = pem::split(file)?;
    let open = |block| match block {
        &Block { kind: Kind::Encrypted, ref der, .. } => {
            encrypted::open(der, passwords.ok_or(Error::Encrypted)?).map(Some)
        }
        _ => Ok(None),
    };
    let opened = blocks.iter().map(open).collect::<Result<Vec<_>, _>>()?;

    let mut parsed = KeyFile { secret: Vec::new(), keys: Vec::new() };
    let mut numbers = Vec::new();
    let mut public = Vec::new();
    for (block, opened) in blocks.iter().zip(&opened) {
        let found = match (block.kind, opened) {
            (Kind::Private(encoding), _) => key::read(encoding, &block.der),
            (_, Some(opened)) => key::read(Encoding::Pkcs8, opened.plaintext.as_bytes()),
            _ if key::looks_private(&block.der) => return Err(Error::Misnamed(block.line)),
            _ => {
                public.push(block.der.as_slice());
                continue;
            }
        };
        let found = found.map_err(|error| error.on_line(block.line))?;
        match opened {
            Some(opened) => parsed.keys.extend(opened.public_parts(&block.der, &found)),
            None => parsed.keys.push(found.public_part(&block.der)),
        }
        parsed.secret.extend_from_slice(&block.characters);
        outside.push(found.comment);
        numbers.extend(found.numbers);
    }
    if parsed.keys.is_empty() {
        return Err(Error::NoKey);
    }
    if stray::spells_a_key(&outside, &public, &numbers) {
        return Err(Error::StrayKey);
    }
    Ok(parsed)
}
