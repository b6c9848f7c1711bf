//! Which bytes of a private-key file are secret.
//!
//! Base64 characters straddle the edges of a key's secret numbers, so PEM cannot be labelled exactly.
//! Every base64 character of a private-key block is labelled, and each key comes with its *skeleton*: the
//! parts of its encoding that are public, which the runtime unlabels once the program has decoded them.
//! A block is known by its content, whatever its label says, and one of an unknown kind is labelled whole.
//! The text between blocks stays public, unless it may spell a key.
//! In a DER file, just the secret numbers are labelled. A key that is not understood has its file refused.

#![forbid(unsafe_code)]

mod encrypted;
mod found;
mod key;
mod openssh;
mod pem;
mod search;
mod stand_in;
mod stray;

use std::ops::Range;

use found::Fault;
use pem::{Block, Kind};
pub use search::{LONGEST_KEY, LOOKAHEAD, base64_run, decode_base64, find_key};
pub use stand_in::{Private, StandIn, mask_passwords, stand_in};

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
    #[error(
        "the PEM block on line {0} does not hold a whole key in strict DER; \
         encode it again with `openssl pkey -in OLD -out NEW`, or copy the file again from its source"
    )]
    Malformed(usize),
    #[error(
        "the PEM block on line {0} has no line feeds, which OpenSSL needs too; end each of its lines with one"
    )]
    OneLine(usize),
    #[error("it is UTF-16 text, which OpenSSL cannot read either; save it as ASCII or UTF-8")]
    Utf16,
    #[error("a certificate in it, or the key's comment, may spell a key; keep only the key in this file")]
    StrayKey,
    #[error("the key's algorithm, {0}, is not supported; use an RSA, EC, Ed25519 or Ed448 key")]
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
    #[error("the key has under 192 bits; use a larger one")]
    TooSmall,
}

/// `passwords` is the text of the file that has an encrypted key's password on one of its lines.
pub fn parse(file: &[u8], passwords: Option<&[u8]>) -> Result<KeyFile, Error> {
    if key::looks_private(file) {
        return parse_der(file);
    }
    let pem::Document { blocks, outside } = pem::split(file)?;
    let mut opened = Vec::new();
    for Block { der, .. } in &blocks {
        let open = || encrypted::open(der, passwords.ok_or(Error::Encrypted)?);
        opened.push(encrypted::is_envelope(der).then(open).transpose()?);
    }

    let mut parsed = KeyFile { secret: Vec::new(), keys: Vec::new() };
    let (mut numbers, mut public, mut comments) = (Vec::new(), Vec::new(), Vec::new());
    for (block, opened) in blocks.iter().zip(&opened) {
        let encoding = match opened {
            Some(opened) => opened.plaintext.as_bytes(),
            None if block.kind == Kind::Private || key::looks_private(&block.der) => &block.der,
            None if block.kind == Kind::Public && key::first_value(&block.der).is_ok() => {
                public.push(block.der.as_slice());
                continue;
            }
            None => {
                parsed.secret.extend_from_slice(&block.characters);
                continue;
            }
        };
        let found = key::read(encoding).map_err(|error| error.on_line(block.line, encoding))?;
        match opened {
            Some(opened) => parsed.keys.extend(opened.public_parts(&block.der, &found)),
            None => parsed.keys.push(found.public_part(&block.der)),
        }
        parsed.secret.extend_from_slice(&block.characters);
        comments.push(found.comment);
        numbers.extend(found.numbers);
    }
    if parsed.keys.is_empty() {
        return Err(match file {
            [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [b'-', 0, ..] | [0, b'-', ..] => Error::Utf16,
            _ if is_binary(file) => Error::Binary,
            _ => Error::NoKey,
        });
    }
    if stray::spells_a_key(&comments, &public, &numbers) {
        return Err(Error::StrayKey);
    }
    let lines = Vec::from_iter(outside.iter().map(|line| &file[line.clone()]));
    if lines.iter().copied().any(is_binary) || stray::spells_a_key(&lines, &[], &numbers) {
        parsed.secret.extend(outside);
        parsed.secret.sort_by_key(|range| range.start);
    }
    Ok(parsed)
}

fn parse_der(file: &[u8]) -> Result<KeyFile, Error> {
    let refusal = |fault| match fault {
        Fault::Malformed => Error::Binary,
        Fault::Unsupported(error) => error,
    };
    let (der, rest) = key::first_value(file).map_err(refusal)?;
    // A line end or padding is harmless, but a program might take anything more for another key.
    if rest.iter().any(|&byte| byte > b' ') {
        return Err(Error::Binary);
    }
    let found = key::read(der).map_err(refusal)?;
    Ok(KeyFile { secret: found.places(der).collect(), keys: vec![found.public_part(der)] })
}

fn is_binary(bytes: &[u8]) -> bool {
    bytes.iter().any(|byte| byte.is_ascii_control() && !byte.is_ascii_whitespace())
}
