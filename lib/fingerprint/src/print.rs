//! The hashes of a secret file's pieces, each as it is, in base64 and as a web form has it.
//!
//! Both a piece and the bytes that are searched are first [`squeezed`], so a copy may be laid out in another way.
//! Spry stores fingerprints, so a change to their fields or to a hash needs a new version of that file.

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

use crate::pieces::{LONGEST, MOST_ENOUGH, Pieces, is_binary};

/// A piece is first looked up by so many of its first bytes, and none is shorter.
pub const ANCHOR: usize = 8;
/// How many bits of their hash are kept.
pub const ANCHOR_BITS: u32 = 22;
/// A file that begins with so many bytes of another is the same as that.
pub const START: usize = 64 << 10;
/// How much of a text is read at each place that is sampled.
const STRETCH: usize = 32 * LONGEST;

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Fingerprint {
    /// The size and hash of the file's [`start`], unless it could equal another's by chance.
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
    /// `format` and `fields` are as a rule has them.
    pub fn of(file: &[u8], format: &str, fields: &[String]) -> Self {
        Self { whole: whole(file), ..Self::spelt(&Pieces::of(file, format, fields), false) }
    }

    /// The same in a fifth of the room, with each piece only as it is. A search then takes longer, since it must decode more.
    pub fn lean(file: &[u8], format: &str, fields: &[String]) -> Self {
        Self { whole: whole(file), ..Self::spelt(&Pieces::of(file, format, fields), true) }
    }

    /// That of a long text to which these lines have been added.
    pub fn with_lines(&self, lines: &[u8]) -> Self {
        let added = Self::spelt(&Pieces::of_text(lines), self.is_lean());
        let mut new =
            FxHashSet::from_iter(added.spellings.iter().map(|it| it.hash).chain(added.words.iter().copied()));
        self.spellings.iter().map(|it| &it.hash).chain(&self.words).for_each(|old| _ = new.remove(old));
        let (mut grown, first) = (self.clone(), self.spellings.last().map_or(0, |last| last.piece + 1));
        grown.words.extend(added.words.into_iter().filter(|word| new.contains(word)));
        let spellings = added.spellings.into_iter().filter(|it| new.contains(&it.hash));
        grown.spellings.extend(spellings.map(|it| Spelling { piece: first + it.piece, ..it }));
        grown
    }

    pub(crate) fn is_lean(&self) -> bool {
        matches!(&self.spellings[..], [first, rest @ ..] if rest.first().is_none_or(|it| it.piece != first.piece))
    }

    fn spelt(pieces: &Pieces, is_lean: bool) -> Self {
        let mut seen = FxHashSet::default();
        let mut is_new =
            |&(piece, _): &(&[u8], u8)| squeezed(piece).len() >= ANCHOR && seen.insert(hash(piece));
        let telling = Vec::from_iter(pieces.telling.iter().map(|it| (it.as_slice(), 0)).filter(&mut is_new));
        let common = Vec::from_iter(pieces.common.iter().copied().filter(is_new));
        let enough = pieces.enough(common.iter().map(|(piece, _)| piece.len()).sum());
        let weighed =
            telling.iter().map(|it| (it, MOST_ENOUGH)).chain(common.iter().map(|it| (it, it.0.len())));
        let mut spellings = Vec::new();
        for ((&(bytes, rarity), weight), piece) in weighed.zip(0..) {
            let encoded = || (0..3).map(|shift| in_base64(bytes, shift)).chain(in_form(bytes));
            let forms = [squeezed(bytes)].into_iter().chain((!is_lean).then(encoded).into_iter().flatten());
            spellings.extend(forms.filter_map(|form| {
                let (anchor, length) = (anchor(form.first_chunk()?), form.len() as u8);
                Some(Spelling { anchor, length, hash: hash(&form), piece, weight: weight as u32, rarity })
            }));
        }
        let words = pieces.words.iter().map(|word| hash(word)).collect();
        Self { whole: None, spellings, words, enough }
    }

    /// Of about `most` pieces, from all over a file of `size` bytes that begins with `head`. `read` takes an offset and a length.
    pub fn of_sample(head: &[u8], size: u64, most: usize, read: impl Fn(u64, usize) -> Vec<u8>) -> Self {
        let length = if is_binary(head) { LONGEST } else { STRETCH };
        let step = size.div_ceil((most * LONGEST).div_ceil(length) as u64).max(length as u64);
        let mut sample = Vec::new();
        // Many files begin alike.
        for bytes in (step / 2..size).step_by(step as usize).map(|offset| read(offset, length)) {
            match (memchr::memchr(b'\n', &bytes), memchr::memrchr(b'\n', &bytes)) {
                (Some(first), Some(last)) if length == STRETCH && first < last => {
                    sample.extend(&bytes[first..last])
                }
                _ => sample.extend(bytes),
            }
        }
        let print = Self::of(&sample, "raw", &[]);
        // Each piece of binary data stands for all up to the next.
        let most = if length == LONGEST { MOST_ENOUGH / step as usize * LONGEST } else { usize::MAX };
        Self { whole: whole(head), enough: print.enough.min(most.saturating_sub(LONGEST).max(1)), ..print }
    }

    /// With up to `most` of the pieces, evenly spread.
    pub fn thinned(&self, most: usize) -> Self {
        let step = self.spellings.last().map_or(1, |last| last.piece / most as u32 + 1);
        let spellings = self.spellings.iter().filter(|it| it.piece % step == 0).cloned().collect();
        Self { spellings, words: self.words.iter().take(most).copied().collect(), ..*self }
    }

    /// With no pieces, so that only a file that begins with the same `head` is a copy.
    pub fn of_start(head: &[u8]) -> Self {
        Self { whole: whole(head), spellings: Vec::new(), words: Vec::new(), enough: 1 }
    }

    /// How many hashes it has.
    pub fn size(&self) -> usize {
        1 + self.spellings.len() + self.words.len()
    }
}

/// Up to [`START`] bytes, without the white space around the file.
pub fn start(file: &[u8]) -> &[u8] {
    let file = file.trim_ascii();
    &file[..file.len().min(START)]
}

fn whole(file: &[u8]) -> Option<(usize, u64)> {
    let start = start(file);
    let is_padding = start.len() == START && start.iter().all(|&byte| byte == start[0]);
    (file.len() >= ANCHOR && !start.is_empty() && !is_padding).then(|| (start.len(), hash(start)))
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
