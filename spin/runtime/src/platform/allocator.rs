//! The runtime's heap. Its freed blocks end up in checkpoints, so they must hold nothing.
//!
//! Each move frees hundreds of blocks that the next needs again. Some are kept by size, since the system's
//! allocator would merge and split them with a cache miss for each.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::Mutex;

use super::{descriptors, sys};

const ALIGNMENT: usize = 16;
const LARGEST_KEPT: usize = 32 << 10;
const CLASSES: usize = class(LARGEST_KEPT).0 + 1;
/// In each class.
const MOST_BYTES_KEPT: usize = 64 << 10;

/// For each class: its first spare block, which begins with the address of the next, and how many it has.
static SPARES: Mutex<[(usize, usize); CLASSES]> = Mutex::new([(0, 0); CLASSES]);

/// The system allocator, erasing each block as it is freed or outgrown.
pub struct Erasing;

/// A size's class, and the size of that class's blocks. There are eight to each doubling.
const fn class(size: usize) -> (usize, usize) {
    let last = (size - 1) / ALIGNMENT;
    let shift = (last | 8).ilog2() as usize - 3;
    (8 * shift + (last >> shift), (((last >> shift) + 1) << shift) * ALIGNMENT)
}

/// The class of a block that may be kept, and what to ask of the system for it.
fn widen(layout: Layout) -> (Option<usize>, Layout) {
    if layout.size() > LARGEST_KEPT || layout.align() > ALIGNMENT {
        return (None, layout);
    }
    let (class, size) = class(layout.size());
    (Some(class), Layout::from_size_align(size, ALIGNMENT).unwrap_or(layout))
}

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

// SAFETY: blocks come from `System` and go back to it with the same layout, which is no less than was asked for.
unsafe impl GlobalAlloc for Erasing {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let (class, layout) = widen(layout);
        if let (Some(class), Ok(mut spares)) = (class, SPARES.try_lock())
            && let (first @ 1.., count) = spares[class]
        {
            // SAFETY: `dealloc` put the address there.
            spares[class] = (unsafe { *(first as *const usize) }, count - 1);
            return first as *mut u8;
        }
        // SAFETY: the caller's promises are `System`'s.
        granted(unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above; and a new block has room for its size.
        unsafe {
            if widen(layout).0.is_none() {
                return granted(System.alloc_zeroed(layout));
            }
            let block = self.alloc(layout);
            block.write_bytes(0, layout.size());
            block
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the block is ours until it is returned.
        unsafe { libc::explicit_bzero(block.cast(), layout.size()) };
        let (class, layout) = widen(layout);
        if let (Some(class), Ok(mut spares)) = (class, SPARES.try_lock())
            && let (first, count) = spares[class]
            && super::tricks::Trick::FreeLists.is_on()
            && count * layout.size() < MOST_BYTES_KEPT
        {
            // SAFETY: it is aligned, and has room for an address.
            unsafe { block.cast::<usize>().write(first) };
            spares[class] = (block as usize, count + 1);
            return;
        }
        // SAFETY: as for `alloc`.
        unsafe { System.dealloc(block, layout) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_class_has_one_size_which_fits_all_that_it_is_for_and_wastes_little() {
        let mut sizes = [0; CLASSES];
        for size in 1..=LARGEST_KEPT {
            let (class, room) = class(size);
            assert!(size <= room && room < size + ALIGNMENT.max(size / 8));
            assert!([0, room].contains(&std::mem::replace(&mut sizes[class], room)));
        }
    }
}
