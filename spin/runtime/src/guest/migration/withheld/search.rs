//! Finding copies of some strings in a program's memory and registers.

use std::ops::Range;

use taint::regs;

use super::forms::{ASCII, Kind, SHORT, Text, UNICODE, WIDEST, WINDOW, narrowed, word};
use crate::memory::Memory;
use crate::platform::sys::{extent, overlap, page_of, page_up};

/// The most bytes that a window has.
pub const MARGIN: u64 = (WINDOW * WIDEST) as u64;
/// The filter has so many bits for each key, at least.
const SPARSENESS: usize = 32;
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
    /// What cannot be read is zeroes too.
    pub fn bytes(&self, range: &Range<u64>) -> Vec<u8> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        let offsets =
            |part: &Range<u64>| (part.start - range.start) as usize..(part.end - range.start) as usize;
        if let Some(part) = overlap(range, &regs::ALL) {
            bytes[offsets(&part)].copy_from_slice(&self.registers[regs::offsets(part)]);
        }
        for (part, _) in self.memory.mappings.parts(range) {
            let _ = self.memory.read(part.start, &mut bytes[offsets(&part)]);
        }
        self.memory.labels().labelled(range.clone()).iter().for_each(|part| bytes[offsets(part)].fill(0));
        bytes
    }
}

/// An index of some texts.
pub struct Index {
    /// Sorted: each key, its text, and its offset there.
    keys: Vec<(u64, u32, u32)>,
    /// Two bits for each key, which spares most words a look at `keys`.
    filter: Vec<u64>,
    is_ascii: bool,
    has_binary: bool,
}

impl Index {
    /// `None` if no text is long enough to be found.
    pub fn of(texts: &[Text]) -> Option<Index> {
        let each = texts
            .iter()
            .zip(0..)
            .flat_map(|(text, index)| text.keys().map(move |(key, offset)| (key, index, offset as u32)));
        let mut keys = Vec::from_iter(each);
        keys.sort_unstable();
        // Of a window that a text repeats, the first and the last will do.
        let ends = |same: &[_]| [same[0], same[same.len() - 1]];
        keys = keys.chunk_by(|a, b| (a.0, a.1) == (b.0, b.1)).flat_map(ends).collect();
        keys.dedup();
        let is_binary = |index: u32| texts[index as usize].kind == Kind::Binary;
        let mut index = Index {
            filter: vec![0; (keys.len() * SPARSENESS / 64).next_power_of_two()],
            is_ascii: keys.iter().all(|&(key, index, _)| key & !LOW == 0 || is_binary(index)),
            has_binary: keys.iter().any(|&(_, index, _)| is_binary(index)),
            keys,
        };
        for &(key, ..) in &index.keys {
            let (slot, bits) = index.place_in_filter(key);
            index.filter[slot] |= bits;
        }
        Some(index).filter(|index| !index.keys.is_empty())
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
        search.wide::<2>(&bytes);
        search.wide::<WIDEST>(&bytes);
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
            let last = || padded(&bytes[at..]);
            let word = bytes.get(at..at + WINDOW).map_or_else(last, word);
            // Most windows have a byte that no text has, such as a zero. These have the top bit of each such byte, and of
            // each byte at which no key can begin.
            let misfits = !(((word & LOW) + LOW) | word | LOW) | word & absent;
            let blocked = misfits | misfits >> 8 | misfits >> 16 | misfits >> 24;
            at = match (!blocked & !LOW).trailing_zeros() as usize / 8 {
                0 => self.step(Kind::NARROW, at, word & u64::from(u32::MAX), (misfits == 0).then_some(word)),
                skipped => at + skipped,
            };
        }
    }

    fn wide<const WIDTH: usize>(&mut self, bytes: &[u8]) {
        // The fewer the values that pass for a character, the more memory is skipped.
        let (mut at, alphabet) = (0, if self.index.is_ascii { ASCII } else { UNICODE });
        while let Some(window) = bytes.get(at..at + SHORT * WIDTH) {
            at = match narrowed::<WIDTH>(window, alphabet) {
                Err(misfit) => at + (misfit + 1) * WIDTH,
                Ok(short) => {
                    let long = bytes
                        .get(at..at + WINDOW * WIDTH)
                        .and_then(|it| narrowed::<WIDTH>(it, alphabet).ok());
                    self.step(Kind::Characters(WIDTH), at, short, long)
                }
            };
        }
    }

    /// No byte rules a word out, so only the aligned ones are tried. A key of 16 bytes covers one.
    fn binary(&mut self, bytes: &[u8]) {
        let mut at = 0;
        while let Some(word) = bytes.get(at..at + WINDOW).map(word) {
            let end = if word == 0 { 0 } else { self.look_up(Kind::Binary, at, word) };
            at = (end / WINDOW * WINDOW).max(at + WINDOW);
        }
    }

    /// Tries the keys that begin at an offset, and gives the next offset to try.
    fn step(&mut self, kind: Kind, at: usize, short: u64, long: Option<u64>) -> usize {
        let end = self.look_up(kind, at, short).max(long.map_or(0, |long| self.look_up(kind, at, long)));
        let width = kind.width();
        (end / width * width).saturating_sub(WINDOW * width).max(at) + width
    }

    /// Gives the offset at which the longest copy ends, or 0.
    #[inline(always)]
    fn look_up(&mut self, kind: Kind, at: usize, key: u64) -> usize {
        let (slot, bits) = self.index.place_in_filter(key);
        if self.index.filter[slot] & bits != bits { 0 } else { self.add_copies(kind, at, key) }
    }

    fn add_copies(&mut self, kind: Kind, at: usize, key: u64) -> usize {
        let Search { index: Index { keys, .. }, texts, public, start, .. } = *self;
        let same = keys[keys.partition_point(|it| it.0 < key)..].iter().take_while(|it| it.0 == key);
        let copies = same.filter(|it| texts[it.1 as usize].kind == kind).filter_map(|&(_, index, offset)| {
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

/// Fewer bytes than a word has, with zeroes after them.
fn padded(bytes: &[u8]) -> u64 {
    bytes.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte))
}

/// The copy, if it is one, that has a text's window from `offset` at `place`.
fn copy_around(public: &Public, place: u64, texts: &[Text], index: usize, offset: usize) -> Option<Copy> {
    let (text, base) = (&texts[index], place.checked_sub(offset as u64)?);
    let (ours, theirs) = (&text.bytes, public.bytes(&extent(base, text.bytes.len() as u64)));
    let start = (0..offset.min(ours.len())).rfind(|&at| theirs[at] != ours[at]).map_or(0, |at| at + 1);
    let end = (offset..ours.len()).find(|&at| theirs[at] != ours[at]).unwrap_or(ours.len());
    let places = base + start.max(text.context) as u64..base + end as u64;
    // A key has only the start of a short text, and the low byte of a wide character.
    (end >= offset + text.least_copy() && !places.is_empty()).then_some(Copy { places, index, base })
}
