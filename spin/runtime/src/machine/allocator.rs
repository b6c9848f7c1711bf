//! The runtime's heap. Its freed blocks end up in checkpoints, so they must hold nothing.

use std::alloc::{GlobalAlloc, Layout, System};

/// The system allocator, erasing each block as it is freed or outgrown.
pub struct Erasing;

// SAFETY: blocks come from `System` and go back to it with the same layout.
unsafe impl GlobalAlloc for Erasing {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are `System`'s.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the block is ours until it is returned.
        unsafe {
            libc::explicit_bzero(block.cast(), layout.size());
            System.dealloc(block, layout);
        }
    }
}
