//! Finding copies of some strings in a program's memory and registers.

use std::ops::Range;

use taint::layout::PAGE;
use taint::regs;

use crate::memory::Memory;
use crate::platform::sys::{extent, overlap, page_of, page_up, syscall};

/// A copy is found by so many bytes.
pub const WINDOW: usize = 8;
const FILTER_BITS: u32 = 16;
/// How much memory is searched at once.
const STRIDE: u64 = 1 << 20;

/// Places that held a part of a string, when it was found.
#[derive(Clone)]
pub struct Copy {
    pub places: Range<u64>,
    /// Which string, and where its first byte is or would be.
    pub index: usize,
    pub base: u64,
    /// It lacks the string's end, so it may be other text that has a word in common with the string.
    pub is_piece: bool,
}

/// A thread's view of the program, with zeroes, which no string has, for labelled bytes. So no match depends on a secret.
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

    /// String functions leave pieces of what they read in registers, and those are spilled to the stack.
    fn may_have_pieces_at(&self, place: u64) -> bool {
        place >= regs::ALL.start || self.memory.first_frames.contains(&place)
    }
}

#[derive(Default)]
pub struct Strings {
    /// One that is no longer sought is empty.
    pub texts: Vec<Vec<u8>>,
    /// Sorted: each window's bytes, its string, and its offset there.
    windows: Vec<(u64, usize, usize)>,
    /// A bit for each window's hash, which spares most words a look at `windows`.
    filter: Vec<u64>,
}

impl Strings {
    pub fn new(texts: Vec<Vec<u8>>) -> Strings {
        Strings { texts, ..Strings::default() }
    }

    /// Must come before `find`. Many a process never moves, so it waits until one does.
    pub fn index(&mut self) {
        let each = self.texts.iter().enumerate().flat_map(|(index, text)| {
            text.windows(WINDOW).enumerate().map(move |(offset, it)| (word(it), index, offset))
        });
        let mut windows = Vec::from_iter(each);
        windows.sort_unstable();
        // Of a window that a string repeats, the first and the last will do.
        let ends = |same: &[_]| [same[0], same[same.len() - 1]];
        windows = windows.chunk_by(|a, b| (a.0, a.1) == (b.0, b.1)).flat_map(ends).collect();
        windows.dedup();
        let mut filter = vec![0; (1 << FILTER_BITS) / 64];
        windows.iter().for_each(|&(word, ..)| filter[hash(word) / 64] |= 1 << (hash(word) % 64));
        (self.windows, self.filter) = (windows, filter);
    }

    pub fn is_empty(&self) -> bool {
        self.texts.iter().all(Vec::is_empty)
    }

    /// The copies that reach into a stretch. Outside stacks and registers a copy is known by its end, since freeing a
    /// block overwrites its start.
    pub fn find(&self, public: &Public, stretch: &Range<u64>, mut found: impl FnMut(Copy)) {
        let margin = WINDOW as u64 - 1;
        // Reading the next page could bring it into memory.
        let start = stretch.start.saturating_sub(margin).max(page_of(stretch.start));
        let end = (stretch.end + margin).min(page_up(stretch.end));
        let (bytes, mut at) = (public.bytes(&(start..end)), 0);
        while let Some(word) = bytes.get(at..at + WINDOW).map(word) {
            let (place, bit) = (start + at as u64, hash(word));
            // No window with a zero can match, and most have one.
            const LOW: u64 = 0x7f7f_7f7f_7f7f_7f7f;
            let zeroes = !(((word & LOW) + LOW) | word | LOW);
            at += zeroes.checked_ilog2().map_or(1, |bit| bit as usize / 8 + 1);
            if zeroes != 0 || self.filter[bit / 64] & 1 << (bit % 64) == 0 {
                continue;
            }
            let first = self.windows.partition_point(|it| it.0 < word);
            let same = self.windows[first..].iter().take_while(|it| it.0 == word);
            for copy in same.filter_map(|&(_, index, offset)| self.copy_around(public, place, index, offset))
            {
                at = at.max((copy.places.end - start).saturating_sub(margin) as usize);
                found(copy);
            }
        }
    }

    /// The copy, if it is one, that has a string's window from `offset` at `place`.
    fn copy_around(&self, public: &Public, place: u64, index: usize, offset: usize) -> Option<Copy> {
        let (text, base) = (&self.texts[index], place.checked_sub(offset as u64)?);
        let may_be_piece = public.may_have_pieces_at(place);
        if text.is_empty() || !may_be_piece && offset + WINDOW != text.len() {
            return None;
        }
        let bytes = public.bytes(&extent(base, text.len() as u64 + 1));
        let start = (0..offset).rfind(|&at| bytes[at] != text[at]).map_or(0, |at| at + 1);
        let end = (offset..text.len()).find(|&at| bytes[at] != text[at]).unwrap_or(text.len());
        let is_piece = end < text.len() || start > 0 && bytes[end] != 0;
        let places = base + start as u64..base + end as u64;
        (end > offset && (may_be_piece || !is_piece)).then_some(Copy { places, index, base, is_piece })
    }
}

fn word(window: &[u8]) -> u64 {
    bytemuck::pod_read_unaligned(window)
}

fn hash(word: u64) -> usize {
    (word.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - FILTER_BITS)) as usize
}

/// The parts of a mapping that are in memory, none longer than [`STRIDE`].
pub fn resident(range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    range.clone().step_by(STRIDE as usize).flat_map(move |start| {
        let length = STRIDE.min(range.end - start);
        // If the kernel cannot say, all of them are searched.
        let mut pages = vec![1u8; (length / PAGE) as usize];
        // SAFETY: the kernel writes one byte for each page.
        let _ = unsafe { syscall!(libc::SYS_mincore, start, length, pages.as_mut_ptr()) };
        let present = Vec::from_iter((0..pages.len()).filter(|&page| pages[page] & 1 != 0));
        let stretch = |run: &[usize]| extent(start + run[0] as u64 * PAGE, run.len() as u64 * PAGE);
        Vec::from_iter(present.chunk_by(|page, next| page + 1 == *next).map(stretch))
    })
}
