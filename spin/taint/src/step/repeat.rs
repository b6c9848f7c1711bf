//! Repeated string instructions. A step does a part of one, and leaves `rip` on it until it is finished.

use super::effect::{check_page, check_store, memory, needs};
use super::{Step, control};
use crate::layout::PAGE;
use crate::regs::DIRECTION_FLAG;
use crate::rules::{Propagation, Span};
use crate::{Exit, Label, Run, regs};
use iced_x86::{OpKind, Register};
use std::ops::Range;

/// The most bytes that one step moves.
const STRIDE: u64 = 1 << 20;
const ZERO_FLAG: u64 = 1 << 6;
const DIRECTION: Range<u64> = regs::STATUS_FLAGS.end..regs::STATUS_FLAGS.end + 1;

/// The memory that a string instruction walks through.
#[derive(Clone, Copy)]
struct Walk {
    pointer: u64,
    size: u64,
    backward: bool,
}

impl Walk {
    fn places(self, count: u64) -> Range<u64> {
        let length = count * self.size;
        let below = self.pointer.saturating_add(self.size).saturating_sub(length);
        memory(if self.backward { below } else { self.pointer }, length)
    }

    /// How many elements lie wholly in the first one's page; or one, if it does not.
    fn in_page(self) -> u64 {
        let offset = self.pointer % PAGE;
        match self.backward {
            _ if offset + self.size > PAGE => 1,
            true => offset / self.size + 1,
            false => (PAGE - offset) / self.size,
        }
    }
}

impl Step<'_> {
    /// Gives the memory that was written.
    pub(super) fn repeat(&mut self, element: &Propagation) -> Result<Option<Range<u64>>, Exit> {
        let stores = element.accesses.iter().any(|access| access.stores);
        let count = regs::gpr(regs::RCX);
        let label = self.labels.union(count.clone());
        if stores {
            self.require_public(&[count], "stores with a labelled count")?;
        } else if label.is_foreign() {
            return Err(needs([count], self.labels));
        } else {
            control::check(self.instruction, "repeats by a labelled count", label, self.labels)?;
        }
        let (written, finished) = match self.cpu.gpr[regs::RCX] {
            0 => (None, true),
            _ if stores => (Some(self.store_many(element)?), false),
            _ => (None, self.read_one(element)?),
        };
        let goes_on = !finished && self.cpu.gpr[regs::RCX] != 0;
        self.cpu.rip = if goes_on { self.instruction.ip() } else { self.instruction.next_ip() };
        Ok(written)
    }

    /// `lods`, `scas` and `cmps`, as the loop that they stand for. Says whether the comparison ends it.
    fn read_one(&mut self, element: &Propagation) -> Result<bool, Exit> {
        if self.instruction.rflags_modified() != 0 {
            self.evaluate(element)?;
            let equal = Label::of(self.stepper.effect.after(Span::of_places(regs::ZERO_FLAG)));
            control::check(self.instruction, "repeats until it meets a labelled value", equal, self.labels)?;
        }
        let mut once = *self.instruction;
        once.set_has_repe_prefix(false);
        once.set_has_repne_prefix(false);
        Step { instruction: &once, stepper: self.stepper, cpu: self.cpu, labels: self.labels }
            .apply(element)?;
        self.cpu.gpr[regs::RCX] -= 1;
        let label = self.labels.computed(self.labels.union(regs::gpr(regs::RCX)));
        self.labels.set(Run::over(regs::gpr(regs::RCX), label));
        Ok(self.instruction.rflags_modified() != 0
            && (self.cpu.rflags & ZERO_FLAG != 0) == self.instruction.has_repne_prefix())
    }

    /// `movs` and `stos`. Where there are labels, a step stays within a page, so that it faults at once or
    /// not at all, and never reads what it has written.
    fn store_many(&mut self, element: &Propagation) -> Result<Range<u64>, Exit> {
        self.require_public(&[regs::gpr(regs::RDI), DIRECTION], "stores through a labelled address")?;
        let (size, backward) =
            (self.instruction.memory_size().size() as u64, self.cpu.rflags & DIRECTION_FLAG != 0);
        let to = Walk { pointer: self.cpu.gpr[regs::RDI], size, backward };
        let from = (self.instruction.op1_kind() != OpKind::Register)
            .then_some(Walk { pointer: self.cpu.gpr[regs::RSI], ..to });
        let value = Span::of(Register::RAX).first(size as usize).register_places().unwrap_or_default();
        let source = |count| from.map_or(value.clone(), |from| from.places(count));
        if from.is_some() && !self.labels.as_address(self.labels.union(regs::gpr(regs::RSI))).is_public() {
            // A labelled address labels each element, as the element's own rule says.
            self.read_one(element)?;
            return Ok(to.places(1));
        }

        let total = self.cpu.gpr[regs::RCX];
        let mut count = total.min(STRIDE / size);
        if !(self.labels.union(source(count)) | self.labels.union(to.places(count))).is_public() {
            count = count.min(to.in_page());
            if let Some(from) = from {
                let distance = to.pointer.wrapping_sub(from.pointer);
                let ahead = if backward { distance.wrapping_neg() } else { distance };
                count = count.min(from.in_page()).min(if ahead == 0 { count } else { (ahead / size).max(1) });
            }
        }
        let (source, destination) = (source(count), to.places(count));
        let runs = self.labels.runs(source.clone());
        for run in &runs {
            let lowest = if backward { to.pointer.wrapping_sub((count - 1) * size) } else { to.pointer };
            let first = lowest.saturating_add(run.start - source.start);
            check_page(self.instruction, first, run.label, self.labels)?;
            check_page(self.instruction, first + run.length - 1, run.label, self.labels)?;
        }
        check_store(to.pointer)?;

        self.cpu.gpr[regs::RCX] = count;
        let result = self.stepper.bare.execute(self.instruction, element.gprs, false, self.cpu);
        let done = count - self.cpu.gpr[regs::RCX];
        self.cpu.gpr[regs::RCX] = total - done;
        // Labels are in play only if the step stays in a page, where another thread alone could cut it short.
        if done > 0 {
            self.labels.clear(to.places(done));
            if let Some(tags) = self.labels.tags.as_mut().filter(|_| !runs.is_empty()) {
                tags.clear(to.places(done));
            }
            let places = |run: &Run, element| destination.start + element * size + (run.start - source.start);
            for run in &runs {
                match from {
                    None if run.length == size && !run.label.is_foreign() => {
                        self.labels.set(Run { start: destination.start, length: count * size, ..*run });
                    }
                    None => (0..count)
                        .for_each(|element| self.labels.set(Run { start: places(run, element), ..*run })),
                    Some(_) => self.labels.set(Run { start: places(run, 0), ..*run }),
                }
            }
        }
        result.map(|()| destination)
    }
}
