//! Finds a file's PEM blocks, and where their base64 characters lie.

use std::ops::Range;

use base64::prelude::{BASE64_STANDARD, Engine};
use zeroize::Zeroizing;

use crate::Error;
use crate::key::Encoding;

pub struct Document<'a> {
    pub blocks: Vec<Block>,
    /// The lines that are in no block.
    pub outside: Vec<&'a [u8]>,
}

pub struct Block {
    pub kind: Kind,
    pub line: usize,
    /// Its base64 characters in the file, without padding.
    pub characters: Vec<Range<usize>>,
    pub der: Zeroizing<Vec<u8>>,
}

#[derive(Clone, Copy)]
pub enum Kind {
    Private(Encoding),
    Encrypted,
    Public,
}

struct Line<'a> {
    number: usize,
    offset: usize,
    /// Without trailing space or line end.
    text: &'a [u8],
}

pub fn split(file: &[u8]) -> Result<Document<'_>, Error> {
    let mut document = Document { blocks: Vec::new(), outside: Vec::new() };
    let mut lines = file.split(|&byte| byte == b'\n').zip(1..).scan(0, |next, (text, number)| {
        let offset = std::mem::replace(next, *next + text.len() + 1);
        Some(Line { number, offset, text: text.trim_ascii_end() })
    });
    while let Some(line) = lines.next() {
        let text = line.text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line.text);
        match boundary(text, b"-----BEGIN ") {
            Some(label) => document.blocks.push(block(label, line.number, &mut lines)?),
            None => document.outside.push(text),
        }
    }
    Ok(document)
}

pub fn is_base64(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'+' || byte == b'/'
}

fn boundary<'a>(text: &'a [u8], prefix: &[u8]) -> Option<&'a [u8]> {
    text.strip_prefix(prefix)?.strip_suffix(b"-----")
}

fn block<'a>(label: &[u8], start: usize, lines: impl Iterator<Item = Line<'a>>) -> Result<Block, Error> {
    let kind = kind(label, start)?;
    let mut characters: Vec<Range<usize>> = Vec::new();
    let mut body = Vec::new();
    for Line { offset, text, .. } in lines {
        if boundary(text, b"-----END ") == Some(label) {
            return Ok(Block {
                kind,
                line: start,
                characters,
                der: decode(&body).ok_or(Error::Damaged(start))?,
            });
        }
        if text.starts_with(b"Proc-Type:") {
            return Err(Error::Cipher);
        }
        for (at, _) in (offset..).zip(text).filter(|&(_, &byte)| is_base64(byte)) {
            match characters.last_mut() {
                Some(run) if run.end == at => run.end += 1,
                _ => characters.push(at..at + 1),
            }
        }
        body.push(text);
    }
    Err(Error::Damaged(start))
}

fn kind(label: &[u8], line: usize) -> Result<Kind, Error> {
    match label {
        b"PRIVATE KEY" => Ok(Kind::Private(Encoding::Pkcs8)),
        b"RSA PRIVATE KEY" => Ok(Kind::Private(Encoding::Rsa)),
        b"EC PRIVATE KEY" | b"SM2 PRIVATE KEY" => Ok(Kind::Private(Encoding::Ec)),
        b"OPENSSH PRIVATE KEY" => Ok(Kind::Private(Encoding::OpenSsh)),
        b"ENCRYPTED PRIVATE KEY" => Ok(Kind::Encrypted),
        b"CERTIFICATE" | b"TRUSTED CERTIFICATE" | b"X509 CERTIFICATE" | b"X509 CRL" => Ok(Kind::Public),
        b"CERTIFICATE REQUEST" | b"NEW CERTIFICATE REQUEST" => Ok(Kind::Public),
        b"PUBLIC KEY" | b"RSA PUBLIC KEY" => Ok(Kind::Public),
        b"EC PARAMETERS" | b"SM2 PARAMETERS" | b"DH PARAMETERS" => Ok(Kind::Public),
        _ if label.len() <= 40
            && label.iter().all(|b| matches!(b, b'A'..=b'Z' | b'0'..=b'9' | b' ' | b'.')) =>
        {
            Err(Error::UnknownBlock(line, String::from_utf8_lossy(label).into_owned()))
        }
        // A key that has lost its line ends reads as one long label, which must not be shown.
        _ => Err(Error::Damaged(line)),
    }
}

/// Buffers are made at their full size, since growing one would leave a copy behind.
fn decode(lines: &[&[u8]]) -> Option<Zeroizing<Vec<u8>>> {
    let mut text = Zeroizing::new(Vec::with_capacity(lines.iter().map(|line| line.len()).sum()));
    text.extend(lines.iter().copied().flatten().filter(|byte| !byte.is_ascii_whitespace()));
    let mut der = Zeroizing::new(vec![0; text.len()]);
    let length = BASE64_STANDARD.decode_slice(&*text, &mut der).ok()?;
    der.truncate(length);
    Some(der)
}
