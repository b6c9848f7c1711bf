//! Finding copies of some strings in a program's memory and registers.

use std::ops::Range;

use taint::regs;

use super::forms::{ASCII, Text, UNICODE, WIDE, WINDOW, narrowed, word};
use crate::memory::Memory;
use crate::platform::sys::{extent, overlap, page_of, page_up};

/// A match of so many characters is a copy, wherever it starts and ends.
const NO_COINCIDENCE: usize = 16;
const FILTER_BITS: u32 = 18;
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
        let mut read = Vec::from_iter(overlap(range, &regs::ALL));
        for (part, _) in self.memory.mappings.parts(range) {
            let _ = self.memory.read(part.start, &mut bytes[offsets(&part)]);
            read.push(part);
        }
        for run in read.into_iter().flat_map(|part| self.memory.labels().runs(part)) {
            bytes[offsets(&run.places())].fill(0);
        }
        bytes
    }
}

/// An index of some texts.
pub struct Index {
    /// Sorted: each window's characters, its text, and its offset there.
    windows: Vec<(u64, u32, u32)>,
    /// A bit for each window's hash, which spares most words a look at `windows`.
    filter: Vec<u64>,
    /// The top bit of each byte, if every window is ASCII.
    absent_bits: u64,
}

impl Index {
    /// `None` if no text is long enough to be found.
    pub fn of(texts: &[Text]) -> Option<Index> {
        let each = texts.iter().enumerate().flat_map(|(index, text)| {
            text.windows().map(move |(word, offset)| (word, index as u32, offset as u32))
        });
        let mut windows = Vec::from_iter(each);
        windows.sort_unstable();
        // Of a window that a text repeats, the first and the last will do.
        let ends = |same: &[_]| [same[0], same[same.len() - 1]];
        windows = windows.chunk_by(|a, b| (a.0, a.1) == (b.0, b.1)).flat_map(ends).collect();
        windows.dedup();
        let mut filter = vec![0; (1 << FILTER_BITS) / 64];
        windows.iter().for_each(|&(word, ..)| filter[hash(word) / 64] |= 1 << (hash(word) % 64));
        let absent_bits = if windows.iter().all(|&(word, ..)| word & !LOW == 0) { !LOW } else { 0 };
        (!windows.is_empty()).then_some(Index { windows, filter, absent_bits })
    }

    /// Adds the copies of any part of a text that reach into a stretch.
    pub fn find(&self, texts: &[Text], public: &Public, stretch: &Range<u64>, found: &mut Vec<Copy>) {
        let margin = (WINDOW * WIDE) as u64;
        // Reading the next page could bring it into memory.
        let start = (stretch.start.saturating_sub(margin) & !(WIDE as u64 - 1)).max(page_of(stretch.start));
        let bytes = public.bytes(&(start..(stretch.end + margin).min(page_up(stretch.end))));
        // Gives the offset at which the longest copy ends.
        let mut look_up = |word: u64, at: usize, is_wide: bool| {
            let first = self.windows.partition_point(|it| it.0 < word);
            let same = self.windows[first..].iter().take_while(|it| it.0 == word);
            let mut end = 0;
            for &(_, index, offset) in same.filter(|it| texts[it.1 as usize].is_wide == is_wide) {
                let Some(copy) =
                    copy_around(public, start + at as u64, texts, index as usize, offset as usize)
                else {
                    continue;
                };
                end = end.max((copy.places.end - start) as usize);
                // A text such as `00000000` would otherwise be found at every byte of a longer run.
                let adds_little = |last: &Copy| {
                    last.index == copy.index
                        && last.places.contains(&copy.places.start)
                        && copy.places.end < last.places.end + WINDOW as u64 / 2
                };
                if !found.last().is_some_and(adds_little) {
                    found.push(copy);
                }
            }
            end
        };
        let mut at = 0;
        while let Some(word) = bytes.get(at..at + WINDOW).map(word) {
            // Most windows have a byte that no text has, such as a zero.
            let misfits = !(((word & LOW) + LOW) | word | LOW) | word & self.absent_bits;
            at = match misfits.checked_ilog2() {
                Some(bit) => at + bit as usize / 8 + 1,
                None if self.may_have(word) => look_up(word, at, false).saturating_sub(WINDOW).max(at) + 1,
                None => at + 1,
            };
        }
        at = 0;
        // The fewer the values that pass for a character, the more memory is skipped.
        let alphabet = if self.absent_bits == 0 { UNICODE } else { ASCII };
        while let Some(window) = bytes.get(at..at + WINDOW * WIDE) {
            at = match narrowed(window, alphabet) {
                Err(misfit) => at + (misfit + 1) * WIDE,
                Ok(word) if self.may_have(word) => {
                    (look_up(word, at, true) / WIDE * WIDE).saturating_sub(WINDOW * WIDE).max(at) + WIDE
                }
                Ok(_) => at + WIDE,
            };
        }
    }

    fn may_have(&self, word: u64) -> bool {
        self.filter[hash(word) / 64] & 1 << (hash(word) % 64) != 0
    }
}

/// The copy, if it is one, that has a text's window from `offset` at `place`.
fn copy_around(public: &Public, place: u64, texts: &[Text], index: usize, offset: usize) -> Option<Copy> {
    let (Text { bytes: text, context, is_wide }, base) = (&texts[index], place.checked_sub(offset as u64)?);
    let bytes = public.bytes(&extent(base, text.len() as u64));
    let start = (0..offset.min(text.len())).rfind(|&at| bytes[at] != text[at]).map_or(0, |at| at + 1);
    let end = (offset..text.len()).find(|&at| bytes[at] != text[at]).unwrap_or(text.len());
    // String functions leave pieces of any shape in registers, and those are spilled to the stack.
    let may_be_spilled = place >= regs::ALL.start || public.memory.first_frames.contains(&place);
    let is_copy =
        || *is_wide || end - start >= NO_COINCIDENCE || may_be_spilled || is_field(text, &bytes, start..end);
    let places = base + start.max(*context) as u64..base + end as u64;
    // The index knows only the low byte of a wide character.
    let has_window = end >= offset + WINDOW * if *is_wide { WIDE } else { 1 };
    (has_window && !places.is_empty() && is_copy()).then_some(Copy { places, index, base })
}

/// Whether a program could have cut this part out of `text`, to make `copy`. If not, two words have some letters in common.
fn is_field(text: &[u8], copy: &[u8], part: Range<usize>) -> bool {
    let is_word = |bytes: &[u8], at: usize| bytes.get(at).is_some_and(u8::is_ascii_alphanumeric);
    // A value may follow its option's letter, as in `-pSECRET`.
    let starts_inside = part.start > 0 && is_word(text, part.start - 1) && is_word(copy, part.start - 1);
    let ends_inside = is_word(text, part.end.wrapping_sub(1)) && is_word(text, part.end);
    !starts_inside && !ends_inside
}

fn hash(word: u64) -> usize {
    (word.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - FILTER_BITS)) as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_is_told_from_a_likeness() {
        assert!(is_field(b"db://u:hunter22@host", b"xxxxxxxhunter22xxxxx", 7..15));
        assert!(is_field(b"-phunter22", b"\0\0hunter22", 2..10));
        assert!(!is_field(b"noninteractive", b"KbdInteractive", 4..14));
        assert!(!is_field(b"my_calendars", b"to/calendar\0", 3..11));
    }
}
