//! Repeated string instructions. A step does a part of one, and leaves `rip` on it until it is finished.

use super::effect::{check_page, check_store, memory, needs};
use super::{Stepper, control, require_public};
use crate::layout::PAGE;
use crate::rules::{Propagation, Span};
use crate::{Cpu, Exit, Label, Labels, Run, regs};
use iced_x86::{Instruction, OpKind, Register};
use std::ops::Range;

/// The most bytes that one step moves.
const STRIDE: u64 = 1 << 20;
const ZERO_FLAG: u64 = 1 << 6;
const DIRECTION_FLAG: u64 = 1 << 10;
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
        memory(
            if self.backward {
                self.pointer.saturating_add(self.size).saturating_sub(length)
            } else {
                self.pointer
            },
            length,
        )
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

impl Stepper {
    /// Gives the memory that was written.
    pub(super) fn repeat(
        &mut self,
        instruction: &Instruction,
        element: &Propagation,
        cpu: &mut Cpu,
        labels: &mut Labels,
    ) -> Result<Option<Range<u64>>, Exit> {
        let stores = element.accesses.iter().any(|access| access.stores);
        if stores {
            require_public(instruction, &[regs::gpr(regs::RCX)], "stores with a labelled count", labels)?;
        } else if labels.union(regs::gpr(regs::RCX)).is_foreign() {
            return Err(needs([regs::gpr(regs::RCX)], labels));
        } else {
            control::check(
                instruction,
                "repeats by a labelled count",
                labels.union(regs::gpr(regs::RCX)),
                labels,
            )?;
        }
        let mut written = None;
        let mut finished = cpu.gpr[regs::RCX] == 0;
        if !finished {
            if stores {
                written = Some(self.store_many(instruction, element, cpu, labels)?);
            } else {
                finished = self.read_one(instruction, element, cpu, labels)?;
            }
        }
        cpu.rip = if finished || cpu.gpr[regs::RCX] == 0 { instruction.next_ip() } else { instruction.ip() };
        Ok(written)
    }

    /// `lods`, `scas` and `cmps`, as the loop that they stand for. Says whether the comparison ends it.
    fn read_one(
        &mut self,
        instruction: &Instruction,
        element: &Propagation,
        cpu: &mut Cpu,
        labels: &mut Labels,
    ) -> Result<bool, Exit> {
        if instruction.rflags_modified() != 0 {
            self.evaluate(instruction, element, cpu, labels)?;
            let equal = Label::of(self.effect.after(Span::of_places(regs::ZERO_FLAG)));
            control::check(instruction, "repeats until it meets a labelled value", equal, labels)?;
        }
        let mut once = *instruction;
        once.set_has_repe_prefix(false);
        once.set_has_repne_prefix(false);
        self.apply(&once, element, cpu, labels)?;
        cpu.gpr[regs::RCX] -= 1;
        let count = regs::gpr(regs::RCX);
        labels.set(Run {
            start: count.start,
            length: 8,
            label: labels.computed(labels.union(count)),
            origin: 0,
        });
        Ok(instruction.rflags_modified() != 0
            && (cpu.rflags & ZERO_FLAG != 0) == instruction.has_repne_prefix())
    }

    /// `movs` and `stos`. Where there are labels, a step stays within a page, so that it faults at once or
    /// not at all, and never reads what it has written.
    fn store_many(
        &mut self,
        instruction: &Instruction,
        element: &Propagation,
        cpu: &mut Cpu,
        labels: &mut Labels,
    ) -> Result<Range<u64>, Exit> {
        require_public(
            instruction,
            &[regs::gpr(regs::RDI), DIRECTION],
            "stores through a labelled address",
            labels,
        )?;
        let (size, backward) = (instruction.memory_size().size() as u64, cpu.rflags & DIRECTION_FLAG != 0);
        let to = Walk { pointer: cpu.gpr[regs::RDI], size, backward };
        let from = (instruction.op1_kind() != OpKind::Register)
            .then_some(Walk { pointer: cpu.gpr[regs::RSI], ..to });
        let value = Span::of(Register::RAX).first(size as usize).register_places().unwrap_or_default();
        let source = |count| from.map_or(value.clone(), |from| from.places(count));
        if from.is_some() && !labels.as_address(labels.union(regs::gpr(regs::RSI))).is_public() {
            // A labelled address labels each element, as the element's own rule says.
            self.read_one(instruction, element, cpu, labels)?;
            return Ok(to.places(1));
        }

        let total = cpu.gpr[regs::RCX];
        let mut count = total.min(STRIDE / size);
        if !(labels.union(source(count)) | labels.union(to.places(count))).is_public() {
            count = count.min(to.in_page());
            if let Some(from) = from {
                let ahead = if backward {
                    from.pointer.wrapping_sub(to.pointer)
                } else {
                    to.pointer.wrapping_sub(from.pointer)
                };
                count = count.min(from.in_page()).min(if ahead == 0 { count } else { (ahead / size).max(1) });
            }
        }
        let (source, destination) = (source(count), to.places(count));
        let runs = labels.runs(source.clone());
        for run in &runs {
            let lowest = if backward { to.pointer.wrapping_sub((count - 1) * size) } else { to.pointer };
            let first = lowest.saturating_add(run.start - source.start);
            check_page(instruction, first, run.label, labels)?;
            check_page(instruction, first + run.length - 1, run.label, labels)?;
        }
        check_store(to.pointer)?;

        cpu.gpr[regs::RCX] = count;
        let result = self.bare.execute(instruction, element.gprs, false, cpu);
        let done = count - cpu.gpr[regs::RCX];
        cpu.gpr[regs::RCX] = total - done;
        // Labels are in play only if the step stays in a page, where another thread alone could cut it short.
        if done > 0 {
            labels.clear(to.places(done));
            labels.tags.iter_mut().filter(|_| !runs.is_empty()).for_each(|tags| tags.clear(to.places(done)));
            let places = |run: &Run, element| destination.start + element * size + (run.start - source.start);
            for run in &runs {
                match from {
                    None if run.length == size && !run.label.is_foreign() => {
                        labels.set(Run { start: destination.start, length: count * size, ..*run });
                    }
                    None => {
                        (0..count).for_each(|element| labels.set(Run { start: places(run, element), ..*run }))
                    }
                    Some(_) => labels.set(Run { start: places(run, 0), ..*run }),
                }
            }
        }
        result.map(|()| destination)
    }
}
