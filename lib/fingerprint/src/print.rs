//! The hashes of a secret file's pieces, each as it is, in base64 and as a web form has it.
//!
//! Both a piece and the bytes that are searched are first [`squeezed`], so a copy may be laid out in another way.
//! Spry stores fingerprints, so a change to their fields or to a hash needs a new version of that file.

use std::collections::HashSet;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

use crate::pieces::Pieces;

/// A piece is first looked up by so many of its first bytes, and none is shorter.
pub const ANCHOR: usize = 8;
/// How many bits of their hash are kept.
pub const ANCHOR_BITS: u32 = 22;

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Fingerprint {
    /// The size and hash of the whole file, less the white space around it, unless it could equal another by chance.
    pub(crate) whole: Option<(usize, u64)>,
    pub(crate) spellings: Vec<Spelling>,
    /// The hashes of passwords that may be ordinary words.
    pub(crate) words: Vec<u64>,
    /// The weight of the pieces that make a copy.
    pub(crate) enough: usize,
}

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Spelling {
    pub anchor: u32,
    pub length: u8,
    pub hash: u64,
    /// Which piece it spells, and what that counts for.
    pub piece: u32,
    pub weight: u32,
    /// What it counts for in an excerpt.
    pub rarity: u8,
}

impl Fingerprint {
    /// `format` and `fields` are as a rule has them. Up to `most` pieces of each kind are taken, from all over the file.
    pub fn of(file: &[u8], format: &str, fields: &[String], most: usize) -> Self {
        let pieces = Pieces::of(file, format, fields);
        let telling = sample(pieces.telling.iter().map(|piece| piece.as_slice()), most);
        let common = sample(pieces.common.iter().copied(), most);
        let enough = pieces.enough(common.iter().map(|piece| piece.len()).sum());
        let weighed = telling.iter().map(|it| (it, enough)).chain(common.iter().map(|it| (it, it.len())));
        let mut spellings = Vec::new();
        for ((bytes, weight), piece) in weighed.zip(0..) {
            let rarity = pieces.rarity(bytes);
            let forms = [squeezed(bytes), in_base64(bytes, 0), in_base64(bytes, 1), in_base64(bytes, 2)];
            spellings.extend(forms.iter().chain(&in_form(bytes)).filter_map(|form| {
                let (anchor, length) = (anchor(form.first_chunk()?), form.len() as u8);
                Some(Spelling { anchor, length, hash: hash(form), piece, weight: weight as u32, rarity })
            }));
        }
        let words = pieces.words.iter().take(most).map(|word| hash(word)).collect();
        let whole = Some(file.trim_ascii()).filter(|it| file.len() >= ANCHOR && !it.is_empty());
        Self { whole: whole.map(|it| (it.len(), hash(it))), spellings, words, enough }
    }

    /// Leaves out the pieces, so that only the same content is a copy.
    pub fn whole_only(self) -> Self {
        Self { spellings: Vec::new(), words: Vec::new(), ..self }
    }

    /// How many hashes it has.
    pub fn size(&self) -> usize {
        1 + self.spellings.len() + self.words.len()
    }
}

/// Up to `most` different pieces, evenly spread, of those that are long enough to be found.
fn sample<'a>(pieces: impl Iterator<Item = &'a [u8]>, most: usize) -> Vec<&'a [u8]> {
    let mut seen = HashSet::new();
    let distinct = Vec::from_iter(pieces.filter(|it| squeezed(it).len() >= ANCHOR && seen.insert(*it)));
    distinct.iter().copied().step_by(distinct.len().div_ceil(most).max(1)).collect()
}

/// The characters that depend on the piece alone, where it starts `shift` bytes into a group of three.
fn in_base64(piece: &[u8], shift: usize) -> Vec<u8> {
    let shifted = [&[0; 2][..shift], piece].concat();
    let text = STANDARD_NO_PAD.encode(&shifted);
    squeezed(&text.as_bytes()[(shift * 8).div_ceil(6)..shifted.len() * 8 / 6])
}

/// With a plus for each space, if it has any.
fn in_form(piece: &[u8]) -> Option<Vec<u8>> {
    let spelt = || Vec::from_iter(piece.iter().map(|&byte| if byte == b' ' { b'+' } else { byte }));
    piece.contains(&b' ').then(|| squeezed(&spelt()))
}

/// Leaves out white space, the backslashes of escapes and the zeroes of UTF-16, and makes base64's two alphabets one.
pub fn squeezed(bytes: &[u8]) -> Vec<u8> {
    const KEPT: [u8; 256] = {
        let (mut table, mut byte) = ([0; 256], 0);
        while byte < table.len() {
            table[byte] = match byte as u8 {
                b' ' | b'\t' | b'\r' | b'\n' | b'\\' => 0,
                b'-' => b'+',
                b'_' => b'/',
                other => other,
            };
            byte += 1;
        }
        table
    };
    let (mut kept, mut count) = (vec![0; bytes.len()], 0);
    for &byte in bytes {
        kept[count] = KEPT[usize::from(byte)];
        count += usize::from(KEPT[usize::from(byte)] != 0);
    }
    kept.truncate(count);
    kept
}

/// Fibonacci hashing, which is quick enough to do at every byte.
pub fn anchor(first: &[u8; ANCHOR]) -> u32 {
    (u64::from_le_bytes(*first).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - ANCHOR_BITS)) as u32
}

pub fn hash(bytes: &[u8]) -> u64 {
    XxHash3_64::oneshot(bytes)
}
