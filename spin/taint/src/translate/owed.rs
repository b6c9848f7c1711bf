//! Register shapes that translated code has yet to write.
//!
//! Most are replaced within a few instructions, so a trace writes them only at its end. Each earlier way out,
//! a door or a fault, has a *debt*: the part of a log that it must be made good with.

use crate::assembler::{Assembler, at};
use crate::labels::shapes::{self, Shape, Shapes, Slots};
use iced_x86::{Code, Instruction};

#[derive(Default)]
pub struct Log(Vec<(u8, Shape)>);

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Debt {
    start: u32,
    end: u32,
}

impl Debt {
    pub fn is_empty(self) -> bool {
        self.start == self.end
    }
}

impl Log {
    /// Adds to a debt, which must be the last one or empty.
    pub fn add(&mut self, debt: &mut Debt, slot: usize, shape: Shape) {
        let start = if debt.is_empty() { self.0.len() as u32 } else { debt.start };
        self.0.push((slot as u8, shape));
        *debt = Debt { start, end: self.0.len() as u32 };
    }

    pub fn pay(&self, debt: Debt, shapes: &mut Shapes) {
        self.latest(debt).for_each(|(slot, shape)| shapes.current_mut()[slot] = shape);
    }

    /// Writes code that pays, but for the slots that already have their shape. It changes no flag.
    pub fn write_payment(&self, debt: Debt, written: &[Option<Shape>], code: &mut Assembler) {
        for (slot, shape) in
            self.latest(debt).filter(|&(slot, shape)| written.get(slot) != Some(&Some(shape)))
        {
            code.op(Instruction::with2(Code::Mov_rm32_imm32, at(shapes::address(slot)), shape));
        }
    }

    /// Each slot's last entry.
    fn latest(&self, debt: Debt) -> impl Iterator<Item = (usize, Shape)> {
        let mut seen: Slots = 0;
        let entries = self.0[debt.start as usize..debt.end as usize].iter().rev();
        entries.map(|&(slot, shape)| (usize::from(slot), shape)).filter(move |&(slot, _)| {
            let is_new = seen >> slot & 1 == 0;
            seen |= 1 << slot;
            is_new
        })
    }
}
