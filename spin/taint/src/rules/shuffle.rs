//! Byte maps for shuffles, from the CPU itself.
//!
//! A shuffle's every output byte is an input byte or zero. So number the input bytes from 1, run the
//! instruction, and read the map off its output. Masks and control operands keep their real values.

use super::builder::Builder;
use super::class::Control;
use super::{Propagation, Span};
use crate::cpu::Wiped;
use crate::{Cpu, regs};
use iced_x86::{Instruction, OpKind, Register};

/// Runs instructions on made-up registers.
pub trait Oracle {
    /// The flat registers after running `instruction` on `before`, or `None` if it faults.
    fn ask(&mut self, instruction: &Instruction, before: &Flat, real: Option<&Cpu>) -> Option<Flat>;
}

pub type Flat = Wiped<[u8; regs::BYTES]>;

#[repr(align(64))]
struct Buffer([u8; 64]);

impl Builder<'_> {
    /// The exact rule for the present values of the mask and control operand, which count as a branch.
    pub fn steered(mut self, control: Control, cpu: &Cpu, oracle: &mut impl Oracle) -> Option<Propagation> {
        let controls = self.controls(control);
        self.rule.branches_on.extend(controls);
        self.probe(control, Some(cpu), oracle).then(|| self.finish(None))
    }

    /// The mask and control operand.
    pub fn controls(&self, control: Control) -> [Span; 2] {
        [Span::of(self.instruction.op_mask()), self.control(control).map_or(Span::NONE, |n| self.operand(n))]
    }

    /// The other operands that the instruction reads, or partly keeps.
    pub fn data(&self, control: Control) -> impl Iterator<Item = Span> {
        let read = |&n: &u32| {
            n > 0
                || self.info.op0_access() != iced_x86::OpAccess::Write
                || self.operand(0) == self.window(true)
        };
        self.data_operands(control).filter(read).map(|n| self.operand(n))
    }

    fn control(&self, control: Control) -> Option<u32> {
        match control {
            Control::None => None,
            Control::Second => Some(1),
            Control::Last => Some(self.instruction.op_count() - 1),
        }
    }

    fn data_operands(&self, control: Control) -> impl Iterator<Item = u32> {
        (0..self.instruction.op_count()).filter(move |&n| Some(n) != self.control(control))
    }

    /// An operand, with the rest of its register.
    fn whole(&self, n: u32) -> Span {
        match self.instruction.op_kind(n) {
            OpKind::Register => Span::of(self.instruction.op_register(n).full_register()),
            _ => self.operand(n),
        }
    }

    /// Adds the instruction's flows, unless the CPU cannot tell them.
    pub(super) fn probe(&mut self, control: Control, cpu: Option<&Cpu>, oracle: &mut impl Oracle) -> bool {
        let mut instruction = *self.instruction;
        let mut registers = Wiped(cpu.map_or_else(|| Cpu::new().flatten(), Cpu::flatten));
        let mut buffer = Buffer([0; 64]);
        let controls = self.controls(control);
        let mut numbered: Vec<Span> = Vec::new();
        // The offset in the space of the byte with each number.
        let mut sources = vec![0];
        for n in self.data_operands(control) {
            let span = self.whole(n);
            if controls.iter().any(|control| control.overlaps(span)) {
                // A destination that is only written needs no numbers, and keeps the control's value.
                if self.data(control).any(|data| data.overlaps(span)) {
                    return false;
                }
            } else if !span.is_empty() && !numbered.contains(&span) {
                let in_memory = span.register_places().is_none();
                let bytes =
                    if in_memory { &mut buffer.0[..span.len()] } else { &mut registers.0[span.range()] };
                for (byte, offset) in bytes.iter_mut().zip(span.range()) {
                    *byte = sources.len() as u8;
                    sources.push(offset);
                }
                numbered.push(span);
            }
        }
        if numbered.iter().any(|span| span.register_places().is_none()) {
            // No shuffle has both a memory operand and a general register.
            crate::operand::set_address(&mut instruction, Register::RAX, 0);
            let address = (&raw mut buffer).expose_provenance();
            registers.0[regs::offsets(regs::gpr(regs::RAX))].copy_from_slice(&address.to_le_bytes());
        }
        let Some(registers) = oracle.ask(&instruction, &registers, cpu) else { return false };

        let to = self.whole(0);
        let numbers =
            if to.register_places().is_some() { &registers.0[to.range()] } else { &buffer.0[..to.len()] };
        let mut done = 0;
        let consecutive = |&a: &u8, &b: &u8| match (a, b) {
            (0, _) | (_, 0) => a == b,
            _ => b == a + 1 && numbered.iter().all(|span| span.range().start != sources[usize::from(b)]),
        };
        for run in numbers.chunk_by(consecutive) {
            let part = to.part(done, run.len());
            let from =
                if run[0] == 0 { Span::NONE } else { Span::new(sources[usize::from(run[0])], run.len()) };
            if from != part {
                self.copy(part, from);
            }
            done += run.len();
        }
        true
    }
}
