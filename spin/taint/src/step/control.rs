//! Control flow that depends on a secret. Labels do not follow it, so it stops the process.
//!
//! A branch, a repeat count and a division are judged by their inputs' labels before they have any effect, so such a
//! stop is the same for every value. Whether any other instruction faults is known only once it has.

use super::Stepper;
use crate::exit::stop;
use crate::rules::{Propagation, Span, Special};
use crate::{Cpu, Exit, Label, Labels, Tag, regs};
use iced_x86::{FlowControl, Instruction, Register};
use std::ops::Range;

const REMEDY: &str = "which only `branches:` in a summary or the policy can allow";

/// Stops an instruction that `does` something by this label, if that is forbidden now.
pub fn check(instruction: &Instruction, does: &str, label: Label, labels: &Labels) -> Result<(), Exit> {
    match labels.as_branch(label) {
        Label::PUBLIC => Ok(()),
        label => Err(stop(instruction, &format!("{does}, {REMEDY}"), label)),
    }
}

/// What an instruction does with [`Propagation::branches_on`].
pub fn decision(instruction: &Instruction) -> &'static str {
    match instruction.flow_control() {
        FlowControl::Next => "may fault, depending on a labelled value",
        FlowControl::ConditionalBranch => "branches on a labelled value",
        _ => "jumps to a labelled address",
    }
}

/// The labelled value that an instruction has stopped for.
pub struct Culprit {
    pub tag: Tag,
    /// It would have steered a store or the stack pointer, which allowing branches does not help.
    pub steers_store: bool,
}

impl Stepper {
    pub fn tested_flags(&mut self, instruction: &Instruction) -> Vec<Range<u64>> {
        let rule = self.rule(instruction);
        let places = rule.branches_on.iter().filter_map(|span| span.register_places());
        places.filter(|places| regs::STATUS_FLAGS.contains(&places.start)).collect()
    }

    /// For an instruction that has just stopped, if tags are on.
    pub fn culprit(&mut self, instruction: &Instruction, cpu: &Cpu, labels: &Labels) -> Option<Culprit> {
        let rule = self.rule(instruction);
        self.effect.load(&rule, cpu, labels);
        let steering =
            |stores| rule.accesses.iter().filter(move |it| it.stores == stores).flat_map(|it| it.steering);
        let to_stack = rule.flows.iter().filter(|flow| flow.to.overlaps(Span::of(Register::RSP)));
        let is_repeated = rule.special == Some(Special::Repeated);
        let count = regs::gpr(regs::RCX).filter(|&place| is_repeated && !labels.get(place).is_public());
        let mut places = Vec::from_iter(count.clone().filter(|_| steering(true).next().is_some()));
        places
            .extend(self.effect.labelled_places(&rule, steering(true).chain(to_stack.map(|flow| flow.from))));
        let steers_store = places.iter().any(|&place| !labels.as_obstacle(labels.get(place)).is_public());
        if !steers_store {
            let deciding = rule.branches_on.iter().copied().chain(steering(false));
            places = self.effect.labelled_places(&rule, deciding).chain(count).collect();
        }
        Some(Culprit { tag: labels.tags.as_ref()?.computed(places.into_iter()), steers_store })
    }

    /// For an instruction that has just faulted: stops it if a secret may have been the reason.
    pub fn check_fault(
        &mut self,
        instruction: &Instruction,
        info: &libc::siginfo_t,
        cpu: &Cpu,
        labels: &Labels,
    ) -> Result<(), Exit> {
        let rule = self.rule(instruction);
        self.effect.load(&rule, cpu, labels);
        let mut label = labels.as_address(self.effect.union(rule.accesses.iter().flat_map(|it| it.steering)));
        if is_steered_by_operand(&rule) {
            let registers = (0..instruction.op_count()).map(|n| Span::of(instruction.op_register(n)));
            registers.filter_map(Span::register_places).for_each(|places| label |= labels.union(places));
        }
        // Only a page fault is a matter of addresses alone.
        if info.si_signo == libc::SIGFPE || info.si_code == libc::SI_KERNEL {
            label |= self.effect.union(rule.inputs());
        }
        check(instruction, "has faulted, perhaps because of a labelled value", label, labels)
    }
}

/// Whether a register operand helps to choose the bytes that an instruction touches.
fn is_steered_by_operand(rule: &Propagation) -> bool {
    use crate::rules::Control::Second;
    matches!(rule.special, Some(Special::Gather | Special::BitString | Special::Steered(Second)))
}
