//! What each x86-64 system call names, reads and writes.
//!
//! One table (`table`) gives every call a row in a small vocabulary (`usage`); [`describe`] applies
//! the row to a call's arguments. Each list errs in the direction that keeps secrets: `reads` and
//! `writes` may hold more than the kernel touches, and [`Effects::written`] less than it overwrote.
//! Whatever has no row is refused.

mod apply;
mod call;
mod irregular;
mod outline;
mod output;
#[cfg(test)]
mod page;
mod table;
mod usage;

use std::ops::Range;

use smallvec::SmallVec;

pub use crate::outline::{Reach, outline};
pub use crate::table::Family;

/// Ranges of the program's addresses. None is empty; they may overlap.
pub type Ranges = SmallVec<[Range<u64>; 4]>;

/// The program's memory as the kernel will see it, guarded pages included.
pub trait Memory {
    /// Fills `buffer` from `address`, or returns false if any of it is unreadable.
    fn read(&self, address: u64, buffer: &mut [u8]) -> bool;
}

/// Why a call must not reach the kernel, and the error that the program gets instead.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refusal {
    /// Positive, as in `errno`.
    pub errno: i32,
    pub why: &'static str,
}

/// A file name that a call resolves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PathArgument {
    /// Where a relative name starts: `AT_FDCWD` if the call takes no directory.
    pub dirfd: i32,
    /// Which of the call's arguments it is.
    pub position: usize,
    pub address: u64,
    /// Whether a symbolic link in the last component is followed.
    pub follow: bool,
}

/// What one call, with its arguments, will do.
#[derive(Clone, Debug, Default)]
pub struct Effects {
    /// How many low bytes of each argument register the kernel uses in this call.
    pub widths: [u8; 6],
    /// The memory that the kernel acts on, without padding and output-only fields.
    pub reads: Ranges,
    /// The memory that the kernel may write.
    pub writes: Ranges,
    /// The descriptors acted on, in argument order. Negative ones, the directories of paths and those
    /// inside poll sets or control messages are left out.
    pub fds: SmallVec<[i32; 2]>,
    /// The file names, in argument order. A Unix socket's address is not among them.
    pub paths: SmallVec<[PathArgument; 2]>,
    /// Whether the call may wait for a device, a peer or another thread.
    pub blocks: bool,
    /// Which arguments point to the buffers of a call that may wait.
    pub is_pointer: [bool; 6],
    /// Where in `reads` such a call has pointers to further buffers. Those to futexes are left out.
    pub pointers: SmallVec<[u64; 4]>,
    outputs: SmallVec<[output::Output; 2]>,
}

impl Effects {
    /// The bytes that the call certainly overwrote, given its result (a negative errno on failure).
    ///
    /// Bytes that the kernel may merely have copied out and back are not among them.
    pub fn written(&self, result: i64, memory: &impl Memory) -> Ranges {
        let mut written = Ranges::new();
        for output in &self.outputs {
            output.collect(result, memory, &mut written);
        }
        written
    }

    /// The parts of `writes` for which [`written`](Self::written) can answer.
    pub fn outputs(&self) -> impl Iterator<Item = Range<u64>> {
        self.outputs.iter().map(|output| output.range.clone())
    }
}

/// The kernel's name for a call, or "unknown".
pub fn name(number: u64) -> &'static str {
    table::row(number).map_or("unknown", |row| row.name)
}

/// Describes a call that is about to be made.
///
/// A bad pointer is no error: what can be listed is, and the kernel will answer `EFAULT`.
pub fn describe(number: u64, args: &[u64; 6], memory: &impl Memory) -> Result<Effects, Refusal> {
    let unknown = Refusal { errno: libc::ENOSYS, why: "Spin does not know this system call" };
    apply::describe(&table::row(number).ok_or(unknown)?.usage, args, memory)
}

/// The little-endian integer of `size` bytes (at most 8) at `address`.
fn load(memory: &dyn Memory, address: u64, size: usize) -> Option<u64> {
    let mut bytes = [0; 8];
    memory.read(address, &mut bytes[..size]).then(|| u64::from_le_bytes(bytes))
}

/// `length` bytes at `address`, cut off at the end of the address space.
fn span(address: u64, length: u64) -> Range<u64> {
    address..address.saturating_add(length)
}

/// Adds a range, joining it to the last one if it continues that.
fn append(ranges: &mut Ranges, range: Range<u64>) {
    match ranges.last_mut() {
        _ if range.is_empty() => {}
        Some(last) if last.end == range.start => last.end = range.end,
        _ => ranges.push(range),
    }
}
