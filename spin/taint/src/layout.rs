//! Where things live in the address space.
//!
//! A *place* is anything that can carry a label: a program address, or [`REGISTERS`] plus an offset
//! into the flat register file.

use std::io;
use std::ops::Range;

pub const PAGE: u64 = 4096;
/// The program lives below this address.
pub const PROGRAM_END: u64 = 1 << 44;
/// The label of address `a` is at `SHADOW + a`. The offset is not round, so that a byte and its label
/// fall in different TLB sets.
pub const SHADOW: u64 = (1 << 45) + 0x25 * PAGE;
/// The place of the first register byte. Nothing is mapped there.
pub const REGISTERS: u64 = PROGRAM_END;

/// In generated code, the label of `[a]` is `gs:[a + BIAS]`. With no bias, AMD's CPUs predict that it is
/// the same memory, whatever the segment, and code that uses the stack runs four times slower.
pub(crate) const BIAS: u64 = 0x10_0840;
pub(crate) const GS_BASE: u64 = SHADOW - BIAS;
/// What translated code shares with Rust: just below the shadow, so that `gs:[disp32]` reaches it.
pub(crate) const CONTEXT: u64 = SHADOW - (1 << 20);
/// Translated code: near enough to the context for RIP-relative operands.
pub(crate) const CACHE: u64 = SHADOW - (1 << 26);

pub(crate) fn page_of(address: u64) -> u64 {
    address & !(PAGE - 1)
}

/// Private anonymous memory at a fixed address.
pub(crate) struct Mapping(Range<u64>);

impl Mapping {
    pub fn new(start: u64, length: u64, protection: i32) -> io::Result<Self> {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | libc::MAP_FIXED_NOREPLACE;
        // SAFETY: MAP_FIXED_NOREPLACE fails rather than disturb an existing mapping.
        if unsafe { libc::mmap(start as _, length as usize, protection, flags, -1, 0) } == libc::MAP_FAILED {
            let error = io::Error::last_os_error();
            let message = format!(
                "cannot reserve {length:#x} bytes at {start:#x} for tracking: {error}; \
                 check `ulimit -v` and vm.overcommit_memory"
            );
            return Err(io::Error::new(error.kind(), message));
        }
        // A core dump would take hours to walk the shadow.
        // SAFETY: the advice changes no contents.
        unsafe { libc::madvise(start as _, length as usize, libc::MADV_DONTDUMP) };
        Ok(Self(start..start + length))
    }

    pub fn protect(&mut self, range: Range<u64>, protection: i32) {
        assert!(self.0.start <= range.start && range.end <= self.0.end);
        // SAFETY: the range is ours, and `&mut self` shows that nothing borrows it.
        let result =
            unsafe { libc::mprotect(range.start as _, (range.end - range.start) as usize, protection) };
        assert!(result == 0, "cannot protect labels: {}; raise vm.max_map_count", io::Error::last_os_error());
    }

    /// Zeroes whole pages, and gives their memory back.
    pub fn discard(&mut self, range: Range<u64>) {
        assert!(self.0.start <= range.start && range.end <= self.0.end);
        let length = (range.end - range.start) as usize;
        // SAFETY: the range is ours, and `&mut self` shows that nothing borrows it.
        let discard = |advice| unsafe { libc::madvise(range.start as _, length, advice) } == 0;
        // Only the second works after `mlockall`.
        let done = discard(libc::MADV_DONTNEED) || discard(libc::MADV_DONTNEED_LOCKED);
        assert!(done, "cannot free tracking memory: {}", io::Error::last_os_error());
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: `new` mapped exactly this range, and its owner is going away.
        unsafe { libc::munmap(self.0.start as _, (self.0.end - self.0.start) as usize) };
    }
}
