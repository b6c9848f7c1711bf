//! The runtime's heap. Its freed blocks end up in checkpoints, so they must hold nothing.

use std::alloc::{GlobalAlloc, Layout, System};

use super::{descriptors, sys};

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
