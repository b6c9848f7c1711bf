//! Private copies of the buffers of a call that waits while other threads run.
//!
//! A call's buffers are checked when it starts, but the kernel may read them much later, after another
//! thread has stored a secret there. Likewise a secret stored just after the kernel has filled a buffer
//! would lose its label when the call returns. So where secrets can be read, the kernel gets copies:
//! inputs are taken along with the check, and outputs are put back along with their labels' removal.
//!
//! The same goes for an output among holes, which a move would refill over what the kernel had written, and for
//! one in a resident heap that is away.

use std::ops::Range;

use rangemap::RangeSet;

use crate::memory::Memory;
use crate::platform::sys::{Errno, Sys, differences, extent};
use crate::syscall::Call;

/// The kernel fetches whole structures, and the table lists only the fields that count. None has a
/// gap or a tail this long.
pub const PADDING: u64 = 128;
/// An address at which nothing is ever mapped.
const NOWHERE: u64 = 1;

/// The copy of buffers that lie close together. What is between them, or labelled, is zero.
struct Block {
    range: Range<u64>,
    bytes: Vec<u8>,
}

pub struct BounceBuffers {
    /// The call's arguments, pointing to the copies.
    pub arguments: [u64; 6],
    /// Ascending and disjoint.
    blocks: Vec<Block>,
    /// What each of the call's `writes` held at first.
    before: Vec<Vec<u8>>,
}

impl BounceBuffers {
    pub fn new(call: &Call, memory: &Memory) -> Sys<BounceBuffers> {
        let effects = &call.effects;
        let buffers = Vec::from_iter(effects.reads.iter().chain(&effects.writes).cloned());
        if !buffers.iter().all(|buffer| memory.mappings.covers(buffer)) {
            return Err(Errno::FAULT);
        }
        let mut staged =
            BounceBuffers { arguments: call.arguments, blocks: blocks_for(&buffers), before: Vec::new() };
        for buffer in buffers.iter().filter(|buffer| memory.absent_heap_at(buffer).is_none()) {
            memory.read(buffer.start, staged.part(buffer))?;
            memory.labels().runs(buffer.clone()).iter().for_each(|run| staged.part(&run.places()).fill(0));
        }
        for position in
            (0..6).filter(|&position| effects.is_pointer[position] && !call.is_rewritten(position))
        {
            staged.arguments[position] = staged.relocate(call.arguments[position]);
        }
        let places = effects.pointers.iter().map(|&address| extent(address, 8));
        // Found first and stored later, since structures may overlap.
        let moved = Vec::from_iter(places.map(|place| {
            let pointer = bytemuck::pod_read_unaligned(staged.part(&place));
            (place, staged.relocate(pointer))
        }));
        for (place, pointer) in moved {
            staged.part(&place).copy_from_slice(&pointer.to_ne_bytes());
        }
        staged.before = effects.writes.iter().map(|buffer| staged.part(buffer).to_vec()).collect();
        Ok(staged)
    }

    /// Gives the program what the kernel changed, and what it overwrote with the same value.
    pub fn finish(mut self, call: &Call, result: i64, memory: &mut Memory) -> Sys<()> {
        for buffer in call.effects.written(result, &self) {
            memory.write(buffer.start, self.part(&buffer))?;
        }
        for (buffer, before) in call.effects.writes.iter().zip(std::mem::take(&mut self.before)) {
            let after = self.part(buffer);
            for run in differences(&before, after) {
                memory.write(buffer.start + run.start as u64, &after[run])?;
            }
        }
        Ok(())
    }

    /// Which block has the copy of an address, and where.
    fn find(&self, address: u64) -> Option<(usize, usize)> {
        let index = self.blocks.partition_point(|block| block.range.end <= address);
        let offset = address.checked_sub(self.blocks.get(index)?.range.start)?;
        Some((index, offset as usize))
    }

    /// The copy of part of one of the call's buffers.
    fn part(&mut self, range: &Range<u64>) -> &mut [u8] {
        let (index, offset) = self.find(range.start).expect("every buffer is in a block");
        &mut self.blocks[index].bytes[offset..][..(range.end - range.start) as usize]
    }

    /// A pointer to no listed buffer has no bytes behind it, or has been changed since the check.
    fn relocate(&mut self, pointer: u64) -> u64 {
        match self.find(pointer) {
            Some((index, offset)) => self.blocks[index].bytes.as_mut_ptr() as u64 + offset as u64,
            None if pointer == 0 => 0,
            None => NOWHERE,
        }
    }
}

impl syscalls::Memory for BounceBuffers {
    fn read(&self, address: u64, buffer: &mut [u8]) -> bool {
        let rest = self.find(address).map(|(index, offset)| &self.blocks[index].bytes[offset..]);
        rest.and_then(|rest| rest.get(..buffer.len())).map(|bytes| buffer.copy_from_slice(bytes)).is_some()
    }
}

fn blocks_for(buffers: &[Range<u64>]) -> Vec<Block> {
    let padded = RangeSet::from_iter(buffers.iter().map(|buffer| buffer.start..buffer.end + PADDING));
    let block = |range: Range<u64>| Block { bytes: vec![0; (range.end - range.start) as usize], range };
    padded.into_iter().map(block).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_that_lie_close_share_a_block() {
        let blocks = blocks_for(&[5000..5008, 1000..1004, 1016..1024]);
        let ranges = Vec::from_iter(blocks.into_iter().map(|block| block.range));
        assert_eq!(ranges, [1000..1024 + PADDING, 5000..5008 + PADDING]);
    }
}
