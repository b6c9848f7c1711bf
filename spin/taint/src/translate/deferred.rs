//! Register shapes that translated code has yet to write.
//!
//! Most are replaced within a few instructions, so a trace writes them only at its end. Each earlier way out,
//! a side exit or a fault, names the part of a log that holds the writes deferred so far.

use crate::assembler::{Assembler, at};
use crate::labels::shapes::{self, Shape, Shapes, Slots};
use iced_x86::{Code, Instruction};

#[derive(Default)]
pub struct Log(Vec<(u8, Shape)>);

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Deferred {
    start: u32,
    end: u32,
}

impl Deferred {
    pub fn is_empty(self) -> bool {
        self.start == self.end
    }
}

impl Log {
    /// Extends `deferred`, which must be empty or end where the log does.
    pub fn add(&mut self, deferred: &mut Deferred, slot: usize, shape: Shape) {
        let start = if deferred.is_empty() { self.0.len() as u32 } else { deferred.start };
        self.0.push((slot as u8, shape));
        *deferred = Deferred { start, end: self.0.len() as u32 };
    }

    pub fn apply(&self, deferred: Deferred, shapes: &mut Shapes) {
        self.latest(deferred).for_each(|(slot, shape)| shapes.current_mut()[slot] = shape);
    }

    /// Writes code that stores the shapes, except in slots that already have theirs. It changes no flag.
    pub fn write_stores(&self, deferred: Deferred, written: &[Option<Shape>], code: &mut Assembler) {
        for (slot, shape) in
            self.latest(deferred).filter(|&(slot, shape)| written.get(slot) != Some(&Some(shape)))
        {
            code.op(Instruction::with2(Code::Mov_rm32_imm32, at(shapes::address(slot)), shape));
        }
    }

    /// Each slot's last entry.
    fn latest(&self, deferred: Deferred) -> impl Iterator<Item = (usize, Shape)> {
        let mut seen: Slots = 0;
        let entries = self.0[deferred.start as usize..deferred.end as usize].iter().rev();
        entries.map(|&(slot, shape)| (usize::from(slot), shape)).filter(move |&(slot, _)| {
            let is_new = seen >> slot & 1 == 0;
            seen |= 1 << slot;
            is_new
        })
    }
}
