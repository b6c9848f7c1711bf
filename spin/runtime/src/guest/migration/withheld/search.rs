//! Finding copies of some strings in a program's memory and registers.

use std::ops::Range;

use taint::regs;

use super::forms::{Kind, SHORT, Text, WIDEST, WINDOW, low_bytes};
use crate::memory::Memory;
use crate::memory::mappings::Watch;
use crate::platform::sys::{extent, overlap, page_of, page_up};

/// The most bytes that a window has.
pub const MARGIN: u64 = (WINDOW * WIDEST) as u64;
/// The filter has so many bits for each key, at least.
const SPARSENESS: usize = 32;
/// Where the code points of ASCII end, and those of Unicode.
const ASCII: u32 = 0x80;
const UNICODE: u32 = 0x11_0000;
const LOW: u64 = 0x7f7f_7f7f_7f7f_7f7f;

/// Places that held a part of a string, when it was found.
#[derive(Clone)]
pub struct Copy {
    pub places: Range<u64>,
    /// Which string, and where its first byte is or would be.
    pub index: usize,
    pub base: u64,
}

/// Which string, and the offsets of the first byte and of the end.
pub type Part = (usize, usize, usize);

impl Copy {
    pub fn part(&self) -> Part {
        let offset = |place: u64| place.wrapping_sub(self.base) as usize;
        (self.index, offset(self.places.start), offset(self.places.end))
    }
}

/// A thread's view of the program, with zeroes for labelled bytes. So no match depends on a secret.
pub struct Public<'a> {
    pub memory: &'a Memory,
    pub registers: &'a [u8; regs::BYTES],
}

impl Public<'_> {
    /// What the program can never have written is zeroes too.
    pub fn bytes(&self, range: &Range<u64>) -> Vec<u8> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        let offsets =
            |part: &Range<u64>| (part.start - range.start) as usize..(part.end - range.start) as usize;
        if let Some(part) = overlap(range, &regs::ALL) {
            bytes[offsets(&part)].copy_from_slice(&self.registers[regs::offsets(part)]);
        }
        for (part, mapping) in self.memory.mappings.parts(range) {
            if mapping.watch != Watch::NeverWritable {
                let _ = self.memory.peek(part.start, &mut bytes[offsets(&part)]);
            }
        }
        self.memory.labels().labelled(range.clone()).iter().for_each(|part| bytes[offsets(part)].fill(0));
        bytes
    }
}

/// An index of some texts.
pub struct Index {
    /// Sorted: each key, its text, and its offset there.
    keys: Vec<(u64, u32, u32)>,
    /// Two bits for each key, or for a short one's start, which spares most words a look at `keys`.
    filter: Vec<u64>,
    is_ascii: bool,
    has_binary: bool,
}

impl Index {
    /// `None` if no text is long enough to be found.
    pub fn of(texts: &[Text]) -> Option<Index> {
        let windows = texts.iter().zip(0..).flat_map(|(text, index)| {
            text.windows().map(move |(word, offset)| (text.kind.key(word), index, offset as u32))
        });
        let mut keys = Vec::from_iter(windows);
        keys.sort_unstable();
        // Of the places that share a window, the first and the last will do. What is not shared is found by other windows.
        let ends = |same: &[_]| [same[0], same[same.len() - 1]];
        keys = keys.chunk_by(|a, b| a.0 == b.0).flat_map(ends).collect();
        keys.dedup();
        let is_binary = |text: &Text| text.kind == Kind::Binary;
        let mut index = Index {
            filter: vec![0; (keys.len() * SPARSENESS / 64).next_power_of_two()],
            is_ascii: texts.iter().all(|text| is_binary(text) || text.bytes.is_ascii()),
            has_binary: keys.iter().any(|it| is_binary(&texts[it.1 as usize])),
            keys,
        };
        for &(key, number, _) in &index.keys {
            let Text { kind, bytes, .. } = &texts[number as usize];
            let start = || kind.key(first(SHORT, low_bytes(bytes, kind.width())));
            let (slot, bits) =
                index.place_in_filter(if bytes.len() < WINDOW * kind.width() { start() } else { key });
            index.filter[slot] |= bits;
        }
        Some(index).filter(|index| !index.keys.is_empty())
    }

    fn may_have(&self, key: u64) -> bool {
        let (slot, bits) = self.place_in_filter(key);
        self.filter[slot] & bits == bits
    }

    fn place_in_filter(&self, key: u64) -> (usize, u64) {
        let hash = (key ^ key >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        ((hash >> 32) as usize & (self.filter.len() - 1), 1 << (hash >> 58) | 1 << (hash >> 52 & 63))
    }

    /// Adds the copies of any part of a text that reach into a stretch, but for the `known` ones, which are ascending.
    pub fn find(
        &self,
        texts: &[Text],
        public: &Public,
        stretch: &Range<u64>,
        known: &[Range<u64>],
        found: &mut Vec<Copy>,
    ) {
        // Reading the next page could bring it into memory.
        let start = (stretch.start.saturating_sub(MARGIN) & !(WINDOW as u64 - 1)).max(page_of(stretch.start));
        let range = start..(stretch.end + MARGIN).min(page_up(stretch.end));
        let mut bytes = public.bytes(&range);
        let known = &known[known.partition_point(|copy| copy.end <= start)..];
        for part in known.iter().map_while(|copy| overlap(copy, &range)) {
            bytes[(part.start - start) as usize..(part.end - start) as usize].fill(0);
        }
        let mut search = Search { index: self, texts, public, start, found };
        search.narrow(&bytes);
        // At an odd address, UTF-16 may be big-endian too.
        (0..2).for_each(|first| search.wide::<2>(&bytes, first));
        search.wide::<WIDEST>(&bytes, 0);
        if self.has_binary {
            search.binary(&bytes);
        }
    }
}

/// The search of some bytes, which are at `start`.
struct Search<'a> {
    index: &'a Index,
    texts: &'a [Text],
    public: &'a Public<'a>,
    start: u64,
    found: &'a mut Vec<Copy>,
}

impl Search<'_> {
    fn narrow(&mut self, bytes: &[u8]) {
        let (mut at, absent) = (0, if self.index.is_ascii { !LOW } else { 0 });
        while at + SHORT <= bytes.len() {
            let word = word_at(bytes, at).unwrap_or_else(|| low_bytes(&bytes[at..], 1));
            // Most windows have a byte that no text has, such as a zero. These have the top bit of each such byte, and of
            // each byte at which no key can begin.
            let misfits = !(((word & LOW) + LOW) | word | LOW) | word & absent;
            let blocked = misfits | misfits >> 8 | misfits >> 16 | misfits >> 24;
            at = match (!blocked & !LOW).trailing_zeros() as usize / 8 {
                0 => self.step(Kind::NARROW, at, word),
                skipped => at + skipped,
            };
        }
    }

    fn wide<const WIDTH: usize>(&mut self, bytes: &[u8], mut at: usize) {
        // The fewer the values that pass for a character, the more memory is skipped.
        let alphabet = 1..if self.index.is_ascii { ASCII } else { UNICODE };
        let code =
            |character: &[u8; WIDTH]| character.iter().rfold(0, |code, &byte| code << 8 | u32::from(byte));
        while let Some(window) = bytes.get(at..at + SHORT * WIDTH) {
            at = match window.as_chunks().0.iter().rposition(|it| !alphabet.contains(&code(it))) {
                Some(misfit) => at + (misfit + 1) * WIDTH,
                None => self.step(Kind::Characters(WIDTH), at, low_bytes(&bytes[at..], WIDTH)),
            };
        }
    }

    /// No byte rules a word out, so only the aligned ones are tried. A key of 16 bytes covers one.
    fn binary(&mut self, bytes: &[u8]) {
        let mut at = 0;
        while let Some(word) = word_at(bytes, at) {
            let key = Kind::Binary.key(word);
            let end = if word != 0 && self.index.may_have(key) { self.add_copies(at, key) } else { 0 };
            at = (end / WINDOW * WINDOW).max(at + WINDOW);
        }
    }

    /// Tries the windows that begin at an offset, with the characters in `word`, and gives the next offset to try.
    #[inline(always)]
    fn step(&mut self, kind: Kind, at: usize, word: u64) -> usize {
        let mut end = 0;
        for lengths in [SHORT..WINDOW, WINDOW..WINDOW + 1] {
            if self.index.may_have(kind.key(first(lengths.start, word))) {
                end = lengths
                    .fold(end, |end, length| end.max(self.add_copies(at, kind.key(first(length, word)))));
            }
        }
        at + (end.saturating_sub(at) / kind.width()).saturating_sub(WINDOW - 1).max(1) * kind.width()
    }

    /// Gives the offset at which the longest copy ends, or 0.
    fn add_copies(&mut self, at: usize, key: u64) -> usize {
        let Search { index: Index { keys, .. }, texts, public, start, .. } = *self;
        let same = keys[keys.partition_point(|it| it.0 < key)..].iter().take_while(|it| it.0 == key);
        let copies = same.filter_map(|&(_, index, offset)| {
            copy_around(public, start + at as u64, texts, index as usize, offset as usize)
        });
        let mut end = 0;
        for copy in copies {
            end = end.max((copy.places.end - start) as usize);
            // A text such as `00000000` would otherwise be found at every byte of a longer run.
            let adds_little = |last: &Copy| {
                last.index == copy.index
                    && last.places.contains(&copy.places.start)
                    && copy.places.end < last.places.end + WINDOW as u64 / 2
            };
            if !self.found.last().is_some_and(adds_little) {
                self.found.push(copy);
            }
        }
        end
    }
}

fn word_at(bytes: &[u8], at: usize) -> Option<u64> {
    bytes.get(at..)?.first_chunk().copied().map(u64::from_le_bytes)
}

/// So many of a word's bytes.
fn first(count: usize, word: u64) -> u64 {
    word & u64::MAX >> (8 * (WINDOW - count))
}

/// The copy, if it is one, that has a text's window from `offset` at `place`.
fn copy_around(public: &Public, place: u64, texts: &[Text], index: usize, offset: usize) -> Option<Copy> {
    const PART: usize = 128;
    let (text, base) = (&texts[index], place.checked_sub(offset as u64)?);
    // The offsets of the first and the last byte that differ. A long text is compared a part at a time.
    let misfits = |part: &[u8], from: usize| {
        let theirs = public.bytes(&extent(base + from as u64, part.len() as u64));
        let differs = |at: &usize| theirs[*at] != part[*at];
        Some((from + (0..part.len()).find(differs)?, from + (0..part.len()).rfind(differs)?))
    };
    let (before, after) = text.bytes.split_at_checked(offset)?;
    let mut earlier = before.chunks(PART).enumerate().rev();
    let start = earlier.find_map(|(n, part)| misfits(part, n * PART)).map_or(0, |(_, last)| last + 1);
    let mut later = after.chunks(PART).enumerate();
    let end =
        later.find_map(|(n, part)| misfits(part, offset + n * PART)).map_or(text.bytes.len(), |it| it.0);
    let places = base + start.max(text.context) as u64..base + end as u64;
    // A key has only the low byte of a wide character.
    let has_window = end >= offset + text.least_copy() && !places.is_empty();
    // String functions leave pieces of any shape in registers, and those are spilled to the stack.
    let may_be_spilled = place >= regs::ALL.start || public.memory.first_frames.contains(&place);
    let before = || public.bytes(&extent(places.start.saturating_sub(1), 1))[0];
    (has_window && (may_be_spilled || !is_likeness(&text.bytes, start..end, before))).then_some(Copy {
        places,
        index,
        base,
    })
}

/// Whether a part of `text` is just some letters that two words have in common. `before` gives the byte before the other.
fn is_likeness(text: &[u8], part: Range<usize>, before: impl Fn() -> u8) -> bool {
    const NO_COINCIDENCE: usize = 16;
    let is_plain = |byte: &u8| byte.is_ascii_lowercase() || b" /._-".contains(byte);
    let is_inside = |at: usize| {
        at > 0 && text.get(at - 1..=at).is_some_and(|it| it.iter().all(u8::is_ascii_alphanumeric))
    };
    // A value may follow its option's letter, as in `-pSECRET`.
    let is_cut = || is_inside(part.end) || is_inside(part.start) && before().is_ascii_alphanumeric();
    part.len() < NO_COINCIDENCE && text[part.clone()].iter().all(is_plain) && is_cut()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_piece_is_told_from_a_likeness() {
        assert!(
            !is_likeness(b"db://u:sunshine@host", 7..15, || b'x') && !is_likeness(b"-psunshine", 2..10, || 0)
        );
        assert!(!is_likeness(b"ghp_x7Kq2mVb9Lr4", 5..13, || b'x'));
        assert!(
            is_likeness(b"noninteractive", 4..14, || b'I') && is_likeness(b"my_calendars", 3..11, || b'/')
        );
    }
}
