//! Noticing reads that the runtime wants to see.

use std::mem::MaybeUninit;
use std::ops::Range;

use memchr::arch::x86_64::sse2::packedpair::Finder;

use crate::FastPath;

/// A larger frame has to touch each of its pages.
const SHORT: usize = 2 << 10;
const MOST_SEARCHED: usize = 16 << 10;

#[derive(Clone)]
pub struct ReadScanner {
    lengths: Range<u64>,
    first: u8,
    text: &'static [u8],
    finder: Finder,
}

impl ReadScanner {
    /// Sees a read of `lengths.start` bytes or more that begins with `first`, or has `text` before `lengths.end`.
    pub fn new(lengths: Range<u64>, first: u8, text: &'static [u8]) -> ReadScanner {
        let finder = Finder::new(text).expect("the text has two bytes");
        assert!(finder.min_haystack_len() as u64 <= lengths.start && lengths.end <= MOST_SEARCHED as u64);
        ReadScanner { lengths, first, text, finder }
    }

    pub(crate) fn sees(&self, fast_path: &FastPath, address: u64, length: u64) -> bool {
        let length = length.min(self.lengths.end) as usize;
        match length {
            _ if length < self.lengths.start as usize => false,
            ..=SHORT => self.sees_in::<SHORT>(fast_path, address, length),
            _ => self.sees_in::<MOST_SEARCHED>(fast_path, address, length),
        }
    }

    /// A device may count bytes that it has not stored, so the buffer need not even be mapped.
    #[inline(never)]
    fn sees_in<const ROOM: usize>(&self, fast_path: &FastPath, address: u64, length: usize) -> bool {
        let mut copy = MaybeUninit::<[u8; ROOM]>::uninit();
        // SAFETY: the length fits, as `new` and `sees` checked, and the slice has only what was fetched.
        unsafe { fast_path.fetch(copy.as_mut_ptr().cast(), address, length) }.is_some_and(|()| {
            // SAFETY: as above.
            let bytes = unsafe { std::slice::from_raw_parts(copy.as_ptr().cast::<u8>(), length) };
            bytes[0] == self.first || self.finder.find(bytes, self.text).is_some()
        })
    }
}
