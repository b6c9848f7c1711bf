//! A resident heap's allocator. All of its state is in the heap, and so goes wherever that does.
//!
//! The heap starts with how much of it has been used, and a list of free blocks for each size. Blocks are never split
//! or joined. What the program gets has a header before it: its offset in its block, the block's size, and a zero
//! word where the C library would look for a size of its own.

use std::ops::Range;

use crate::memory::Memory;
use crate::platform::sys::{Errno, Sys, extent};

const HEADER: u64 = 16;
/// Room for the count of bytes in use, and the lists.
const PREAMBLE: u64 = 2048;

pub struct Blocks<'a> {
    memory: &'a mut Memory,
    heap: Range<u64>,
}

/// The number of the list for blocks of at least this size, and their size: a multiple of 16 with at most
/// three significant bits.
fn size_class(size: u64) -> (u64, u64) {
    let shift = size.max(64).ilog2() - 2;
    let steps = size.div_ceil(1 << shift);
    (4 * u64::from(shift) + steps, steps << shift)
}

impl<'a> Blocks<'a> {
    pub fn of(memory: &'a mut Memory, index: usize) -> Self {
        Self { heap: memory.heaps[index].range.clone(), memory }
    }

    /// The part of the heap that has ever been allocated.
    pub fn used(&self) -> Sys<Range<u64>> {
        let length = self.memory.load::<u64>(self.heap.start)?.max(PREAMBLE);
        Ok(self.heap.start..self.heap.end.min(self.heap.start.saturating_add(length)))
    }

    /// `alignment` is a power of two.
    pub fn allocate(&mut self, size: u64, alignment: u64) -> Sys {
        let alignment = alignment.max(HEADER);
        let room = self.heap.end - self.heap.start;
        let wanted = size.max(1).checked_add(alignment).filter(|&wanted| wanted <= room);
        let (class, length) = size_class(wanted.ok_or(Errno::NOMEM)?);
        let list = self.heap.start + 8 * class;
        let mut block: u64 = self.memory.load(list)?;
        if self.heap.contains(&block) {
            self.memory.store(list, self.memory.load::<u64>(block)?)?;
        } else {
            block = self.used()?.end;
            if block + length > self.heap.end {
                return Err(Errno::NOMEM);
            }
            self.memory.store(self.heap.start, block + length - self.heap.start)?;
        }
        let address = (block + HEADER).next_multiple_of(alignment);
        self.memory.store(address - HEADER, [(address - block) as u32, length as u32, 0, 0])?;
        Ok(address)
    }

    /// The block that has an allocation. It is an error if the allocation has been freed, or never was one.
    pub fn around(&self, address: u64) -> Sys<Range<u64>> {
        let [offset, length, zero @ ..] = self.memory.load::<[u32; 4]>(address - HEADER)?.map(u64::from);
        let block = extent(address.saturating_sub(offset), length);
        let is_sound = zero == [0, 0] && (HEADER..length).contains(&offset) && size_class(length).1 == length;
        let is_inside = block.start >= self.heap.start + PREAMBLE && block.end <= self.heap.end;
        if is_sound && is_inside { Ok(block) } else { Err(Errno::INVAL) }
    }

    /// Erases it too, so that its labels go.
    pub fn free(&mut self, address: u64) -> Sys<()> {
        let block = self.around(address)?;
        let list = self.heap.start + 8 * size_class(block.end - block.start).0;
        self.memory.erase(block.clone())?;
        self.memory.store(block.start, [self.memory.load::<u64>(list)?, u64::MAX])?;
        self.memory.store(list, block.start)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_size_has_one_list_and_wastes_a_quarter_at_most() {
        let mut sizes = std::collections::BTreeMap::new();
        for size in (17..5000).chain([1 << 20, (1 << 20) + 1, 1 << 28]) {
            let (class, length) = size_class(size);
            assert!(length % 16 == 0 && (size..=size + 16.max(size / 4)).contains(&length));
            assert!((8..PREAMBLE).contains(&(8 * class)) && size_class(length) == (class, length));
            assert_eq!(*sizes.entry(class).or_insert(length), length);
        }
    }
}
