//! Keeping the program's bytes out of the runtime's heap, which every checkpoint includes.
//!
//! A freed block is erased. So is the stack, between the steps that use it: a value is built there before it is moved to
//! the heap, and its padding takes along whatever an earlier frame has left.

use std::alloc::{GlobalAlloc, Layout, System};
use std::mem::MaybeUninit;

use super::{descriptors, sys};

/// Well over what the frames of a handler take.
const DEAD_FRAMES: usize = 32 << 10;

/// Zeroes the frames of the functions that the caller has called.
#[inline(never)]
pub fn erase_dead_frames() {
    let mut frames = MaybeUninit::<[u8; DEAD_FRAMES]>::uninit();
    // SAFETY: it writes to the array only.
    unsafe { libc::explicit_bzero(frames.as_mut_ptr().cast(), DEAD_FRAMES) }
}

/// Runs a step that handles the program's bytes, and leaves none of them on the stack.
pub fn traceless<T>(step: impl FnOnce() -> T) -> T {
    #[inline(never)]
    fn in_own_frame<T>(step: impl FnOnce() -> T) -> T {
        step()
    }
    let result = in_own_frame(step);
    erase_dead_frames();
    result
}

/// The system allocator, erasing each block as it is freed or outgrown.
pub struct Erasing;

/// Rust's own handling of a null block would abort with no word of whose failure it is.
fn granted(block: *mut u8) -> *mut u8 {
    if block.is_null() { out_of_memory() } else { block }
}

/// Allocates nothing.
fn out_of_memory() -> ! {
    let message =
        b"spin: the runtime is out of memory; raise the process's hard limits on address space and data \
        (`ulimit -v` and `ulimit -d`), or vm.max_map_count\n";
    wire::trace::write_within_limit(descriptors::program(2), message);
    sys::exit(crate::FAILURE)
}

// SAFETY: blocks come from `System`, and go back to it with the same layout.
unsafe impl GlobalAlloc for Erasing {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are `System`'s.
        granted(unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        granted(unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above; and the block is ours until it is returned.
        unsafe {
            libc::explicit_bzero(block.cast(), layout.size());
            System.dealloc(block, layout);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::hint::black_box;
    use std::os::unix::fs::FileExt;

    use super::*;

    /// Gives the address of the deepest bytes of its frame, which no read of them reaches with its own.
    #[inline(never)]
    fn leave_bytes() -> u64 {
        let mut bytes = [7u8; 16 << 10];
        black_box(&mut bytes).as_ptr() as u64
    }

    #[test]
    fn a_traceless_step_leaves_nothing_in_its_frames() {
        let memory = File::open("/proc/self/mem").unwrap();
        let (mut before, mut after) = ([1; 8], [1; 8]);
        memory.read_exact_at(&mut before, leave_bytes()).unwrap();
        memory.read_exact_at(&mut after, traceless(leave_bytes)).unwrap();
        assert_eq!((before, after), ([7; 8], [0; 8]));
    }
}
