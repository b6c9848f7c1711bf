//! Finds a file's PEM blocks, and where their base64 characters lie.

use std::ops::Range;

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use zeroize::Zeroizing;

use crate::Error;

/// As OpenSSL does, this ignores the unused bits of the last character.
pub const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new()
        .with_decode_allow_trailing_bits(true)
        .with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

pub struct Document {
    pub blocks: Vec<Block>,
    /// Where the lines that are in no block lie, without their line ends.
    pub outside: Vec<Range<usize>>,
}

pub struct Block {
    pub kind: Kind,
    pub line: usize,
    /// Its base64 characters in the file, without padding.
    pub characters: Vec<Range<usize>>,
    pub der: Zeroizing<Vec<u8>>,
}

/// What a block's label says. OpenSSL goes by the content, so the label does not decide a key's encoding.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Private,
    Public,
    Unknown,
}

struct Line<'a> {
    number: usize,
    offset: usize,
    /// Without trailing space or line end.
    whole: &'a [u8],
}

impl<'a> Line<'a> {
    /// What OpenSSL reads: it drops control characters and all that is not ASCII from the end.
    fn text(&self) -> &'a [u8] {
        let is_kept = |byte: &u8| byte.is_ascii() && *byte > b' ';
        &self.whole[..self.whole.iter().rposition(is_kept).map_or(0, |last| last + 1)]
    }
}

pub fn split(file: &[u8]) -> Result<Document, Error> {
    let mut document = Document { blocks: Vec::new(), outside: Vec::new() };
    let mut lines = file.split(|&byte| byte == b'\n').zip(1..).scan(0, |next, (text, number)| {
        let offset = std::mem::replace(next, *next + text.len() + 1);
        Some(Line { number, offset, whole: text.trim_ascii_end() })
    });
    while let Some(line) = lines.next() {
        let text = line.text().strip_prefix("\u{feff}".as_bytes()).unwrap_or(line.text());
        match boundary(text, b"-----BEGIN ") {
            Some(label) => document.blocks.push(block(label, line.number, &mut lines)?),
            None if line.whole.is_empty() => {}
            None => document.outside.push(line.offset..line.offset + line.whole.len()),
        }
    }
    Ok(document)
}

pub fn is_base64(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'+' || byte == b'/'
}

fn boundary<'a>(text: &'a [u8], prefix: &[u8]) -> Option<&'a [u8]> {
    text.trim_ascii_start().strip_prefix(prefix)?.strip_suffix(b"-----")
}

fn block<'a>(label: &[u8], start: usize, lines: impl Iterator<Item = Line<'a>>) -> Result<Block, Error> {
    if label.windows(5).any(|window| window == b"-----") {
        return Err(Error::OneLine(start));
    }
    let kind = kind(label);
    let mut characters: Vec<Range<usize>> = Vec::new();
    let mut body = Vec::new();
    for line in lines {
        let (offset, text) = (line.offset, line.text());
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

fn kind(label: &[u8]) -> Kind {
    match label {
        b"CERTIFICATE" | b"TRUSTED CERTIFICATE" | b"X509 CERTIFICATE" | b"X509 CRL" => Kind::Public,
        b"CERTIFICATE REQUEST" | b"NEW CERTIFICATE REQUEST" => Kind::Public,
        b"PUBLIC KEY" | b"RSA PUBLIC KEY" | b"DSA PUBLIC KEY" => Kind::Public,
        _ if label.ends_with(b" PARAMETERS") => Kind::Public,
        _ if label.ends_with(b"PRIVATE KEY") => Kind::Private,
        _ => Kind::Unknown,
    }
}

/// Buffers are made at their full size, since growing one would leave a copy behind.
fn decode(lines: &[&[u8]]) -> Option<Zeroizing<Vec<u8>>> {
    let mut text = Zeroizing::new(Vec::with_capacity(lines.iter().map(|line| line.len()).sum()));
    text.extend(lines.iter().copied().flatten().filter(|byte| !byte.is_ascii_whitespace()));
    let mut der = Zeroizing::new(vec![0; text.len()]);
    let length = BASE64.decode_slice(&*text, &mut der).ok()?;
    der.truncate(length);
    Some(der)
}
