//! Copying a call's buffers to the area, and its outputs back.

use std::ops::Range;

use rangemap::RangeSet;
use syscalls::{Effects, Family};

use super::AREA;
use crate::memory::Memory;
use crate::platform::sys::{Sys, differences, extent, subtract};
use crate::syscall::Call;
use crate::syscall::kernel::PADDING;

/// What the area has at first where the kernel may or may not write. The program's own bytes there may be traces.
const UNWRITTEN: u8 = 0xa5;

/// Where a call's private buffers are in the area. Those that lie close together may be fields of one structure, and stay so.
pub struct Layout<'a> {
    call: &'a Call,
    blocks: Vec<(Range<u64>, u64)>,
    pub room: u64,
}

impl Layout<'_> {
    pub fn of<'a>(call: &'a Call, buffers: &[Range<u64>]) -> Layout<'a> {
        // A structure may start with fields that do not count.
        let pointers =
            (0..6).filter(|&position| call.effects.is_pointer[position]).map(|it| call.arguments[it]);
        let leads_to_field =
            |&pointer: &u64| buffers.iter().any(|it| it.start.wrapping_sub(pointer) < PADDING);
        let used = Vec::from_iter(
            buffers.iter().cloned().chain(pointers.filter(leads_to_field).map(|it| extent(it, 1))),
        );
        let padded = RangeSet::from_iter(used.iter().map(|it| it.start..it.end + PADDING));
        let mut layout = Layout { call, blocks: Vec::new(), room: 0 };
        // In the order of the call's arguments: that of their addresses is none of home's business.
        for block in buffers.iter().filter_map(|buffer| padded.get(&buffer.start)) {
            if layout.place_of(block.start).is_none() {
                layout.blocks.push((block.clone(), layout.room));
                layout.room += (block.end - block.start).next_multiple_of(16);
            }
        }
        layout
    }

    fn place_of(&self, address: u64) -> Option<u64> {
        let (block, place) = self.blocks.iter().find(|(block, _)| block.contains(&address))?;
        Some(place + (address - block.start))
    }

    /// Where the copy of part of a buffer is.
    fn part(&self, range: &Range<u64>) -> Range<usize> {
        let start = self.place_of(range.start).expect("every buffer is in a block") as usize;
        start..start + (range.end - range.start) as usize
    }

    /// A pointer to no listed buffer has no bytes behind it.
    fn relocate(&self, pointer: u64, memory: &Memory) -> u64 {
        if memory.is_shared(&extent(pointer, 1)) {
            return pointer;
        }
        self.place_of(pointer).map_or(u64::from(pointer != 0), |place| AREA + place)
    }

    /// The private places of which the table does not say whether the kernel has written them.
    fn uncertain(&self, memory: &Memory) -> Vec<Range<u64>> {
        let effects = &self.call.effects;
        let known = || effects.outputs().chain(effects.reads.iter().cloned());
        let private = effects.writes.iter().filter(|buffer| !memory.is_shared(buffer));
        private.flat_map(|buffer| subtract(buffer.clone(), known())).collect()
    }

    /// Gives the area, and the arguments that point into it.
    pub fn pack(&self, inputs: &[Range<u64>], memory: &Memory) -> Sys<(Vec<u8>, Vec<u64>)> {
        let (Effects { reads, writes, pointers, is_pointer, .. }, mut area) =
            (&self.call.effects, vec![0; self.room as usize]);
        self.uncertain(memory).iter().for_each(|places| area[self.part(places)].fill(UNWRITTEN));
        inputs.iter().try_for_each(|input| memory.read(input.start, &mut area[self.part(input)]))?;
        for &place in pointers {
            let moved = self.relocate(memory.load(place)?, memory);
            area[self.part(&extent(place, 8))].copy_from_slice(&moved.to_ne_bytes());
        }
        let argument = |position: usize| {
            let value = self.call.used_argument(position);
            let is_start = reads.iter().chain(writes).any(|buffer| buffer.start == value);
            if is_pointer[position] || is_start { self.relocate(value, memory) } else { value }
        };
        Ok((area, (0..6).map(argument).collect()))
    }

    /// Gives the program what the kernel wrote.
    pub fn unpack(&self, result: i64, (before, after): (&[u8], &[u8]), memory: &mut Memory) -> Sys<()> {
        let effects = &self.call.effects;
        let mut outputs = effects.written(result, &Answer { layout: self, area: after }).into_vec();
        outputs.retain(|output| !memory.is_shared(output));
        let changes = |places: &Range<u64>| {
            let (start, runs) =
                (places.start, differences(&before[self.part(places)], &after[self.part(places)]));
            runs.into_iter().map(move |run| start + run.start as u64..start + run.end as u64)
        };
        outputs.extend(effects.writes.iter().filter(|buffer| !memory.is_shared(buffer)).flat_map(changes));
        // A byte that the kernel wrote may equal what was there. It writes data from the start, and anything else in fields.
        let (uncertain, mut data) = (self.uncertain(memory), result.max(0) as u64);
        let has_changed = uncertain.iter().any(|places| changes(places).next().is_some());
        for places in uncertain.into_iter().filter(|_| has_changed) {
            if self.call.family == Family::Read {
                let length = data.min(places.end - places.start);
                outputs.push(extent(places.start, length));
                data -= length;
            } else {
                let field = |run: Range<u64>| {
                    places.start.max(run.start & !3)..places.end.min(run.end.next_multiple_of(4))
                };
                outputs.extend(changes(&places).map(field));
            }
        }
        outputs.iter().try_for_each(|output| memory.write(output.start, &after[self.part(output)]))
    }
}

/// The area as it has come back, by the program's addresses.
struct Answer<'a> {
    layout: &'a Layout<'a>,
    area: &'a [u8],
}

impl syscalls::Memory for Answer<'_> {
    fn read(&self, address: u64, buffer: &mut [u8]) -> bool {
        let rest = self.layout.place_of(address).map(|place| &self.area[place as usize..]);
        rest.and_then(|rest| rest.get(..buffer.len())).map(|bytes| buffer.copy_from_slice(bytes)).is_some()
    }
}
