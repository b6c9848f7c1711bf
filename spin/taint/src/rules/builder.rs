//! Assembles rules, and derives the default from iced's operand information.
//!
//! That information has gaps, which are filled here: a conditional or undefined write also counts as a
//! read, and the x87 and MMX registers, which it names only in part, act as one.

use super::{Access, Flow, How, Propagation, Span, Special, is_conditional_on_count, undefined_flags};
use crate::labels::shapes::{self, SLOTS, Slots};
use crate::regs;
use iced_x86::{
    CpuidFeature, EncodingKind, FlowControl, Instruction, InstructionInfo, Mnemonic, OpAccess, OpKind,
    Register, RflagsBits, UsedMemory,
};

/// iced's names for the first of [`regs::FLAG_BITS`].
const FLAGS: [u32; 7] = [
    RflagsBits::CF,
    RflagsBits::PF,
    RflagsBits::AF,
    RflagsBits::ZF,
    RflagsBits::SF,
    RflagsBits::OF,
    RflagsBits::DF,
];
pub(super) const X87: Span = Span::of_places(regs::X87);
pub(super) const MXCSR: Span = Span::of_places(regs::MXCSR);

pub struct Builder<'a> {
    pub(super) instruction: &'a Instruction,
    pub(super) info: &'a InstructionInfo,
    pub(super) rule: Propagation,
}

impl<'a> Builder<'a> {
    /// Starts a rule that has the instruction's memory operands, and no flows.
    pub fn new(instruction: &'a Instruction, info: &'a InstructionInfo) -> Self {
        let mut builder = Self { instruction, info, rule: Propagation::default() };
        for operand in info.used_memory().iter().filter(|operand| operand.access() != OpAccess::NoMemAccess) {
            let steering = [operand.base(), operand.index(), instruction.op_mask()].map(Span::of);
            builder.access(*operand, operand.memory_size().size(), steering);
        }
        builder
    }

    /// Adds a memory operand, and gives its window.
    pub(super) fn access(&mut self, operand: UsedMemory, length: usize, steering: [Span; 3]) -> Span {
        let start = self.rule.accesses.last().map_or(regs::BYTES, |last| last.window.range().end);
        let (window, stores) = (Span::new(start, length), writes(operand.access()));
        self.rule.accesses.push(Access { operand, window, steering, loads: false, stores });
        window
    }

    pub(super) fn flow(&mut self, to: Span, from: Span, how: How) {
        if !to.is_empty() {
            self.rule.flows.push(Flow { to, from, how });
        }
    }

    pub(super) fn clear(&mut self, to: Span) {
        self.flow(to, Span::NONE, How::All);
    }

    /// Copies as much as fits, and clears the rest of `to`.
    pub(super) fn copy(&mut self, to: Span, from: Span) {
        self.flow(to.first(from.len()), from.first(to.len()), How::Copy);
        self.clear(to.after(from.len()));
    }

    /// The window of the first memory operand that is, or is not, stored to.
    pub(super) fn window(&self, stored: bool) -> Span {
        self.rule.accesses.iter().find(|it| it.stores == stored).map_or(Span::NONE, |it| it.window)
    }

    /// An explicit operand. Empty for an immediate.
    pub(super) fn operand(&self, n: u32) -> Span {
        match self.instruction.op_kind(n) {
            OpKind::Register => Span::of(self.instruction.op_register(n)),
            OpKind::Memory | OpKind::MemorySegRSI | OpKind::MemorySegRDI | OpKind::MemoryESRDI => {
                self.window(writes(self.info.op_access(n)))
            }
            _ => Span::NONE,
        }
    }

    /// An operand that is written. Clears whatever the write zeroes above it.
    pub(super) fn destination(&mut self, n: u32) -> Span {
        let register = self.instruction.op_register(n);
        if self.instruction.op_kind(n) == OpKind::Register && self.zero_extends(register) {
            self.clear(Span::of(register.full_register()).after(register.size()));
        }
        self.operand(n)
    }

    fn zero_extends(&self, register: Register) -> bool {
        register.is_gpr32()
            || register.is_vector_register() && self.instruction.encoding() != EncodingKind::Legacy
    }

    /// Whether the last two operands are one register, and no mask keeps part of the destination.
    pub(super) fn sources_are_the_same(&self) -> bool {
        let (instruction, count) = (self.instruction, self.instruction.op_count());
        !instruction.has_op_mask()
            && (count - 2..count).all(|n| instruction.op_kind(n) == OpKind::Register)
            && instruction.op_register(count - 2) == instruction.op_register(count - 1)
    }

    pub(super) fn uses_x87(&self) -> bool {
        use CpuidFeature::{FPU, FPU287, FPU387, MMX};
        let mut registers = self.info.used_registers().iter().map(|used| used.register());
        self.instruction.cpuid_features().iter().any(|feature| matches!(feature, FPU | FPU287 | FPU387 | MMX))
            || registers.any(|register| register.is_mm() || register.is_st())
            || self.instruction.mnemonic() == Mnemonic::Wait
    }

    /// Every register, flag and window that the instruction may read.
    pub(super) fn inputs(&self) -> Vec<Span> {
        let registers = self.info.used_registers().iter().filter(|used| reads(used.access()));
        let windows = self.rule.accesses.iter().filter(|access| reads(access.operand.access()));
        (registers.map(|used| Span::of(used.register())))
            .chain(windows.map(|access| access.window))
            .chain(flags(self.instruction.rflags_read()))
            .chain(self.uses_x87().then_some(X87))
            .filter(|span| !span.is_empty())
            .collect()
    }

    /// Every output depends on all of `inputs`: on those of its own size as `how` says.
    pub(super) fn mix(&mut self, inputs: &[Span], how: How) {
        for used in self.info.used_registers().iter().filter(|used| writes(used.access())) {
            let (output, kept) = self.written_part(used.register(), used.access());
            self.mix_into(output, inputs, how, kept);
        }
        for n in 0..self.rule.accesses.len() {
            let access = self.rule.accesses[n];
            if access.stores {
                self.mix_into(access.window, inputs, how, is_conditional(access.operand.access()));
            }
        }
        if self.uses_x87() {
            use Mnemonic::{Fldcw, Fldenv, Frstor};
            let loads_control_word = matches!(self.instruction.mnemonic(), Fldcw | Fldenv | Frstor);
            self.mix_into(if loads_control_word { X87 } else { X87.after(2) }, inputs, How::All, true);
        }
        if self.instruction.flow_control() != FlowControl::Next {
            self.rule.branches_on.extend(inputs);
        }
        self.set_flags(inputs);
    }

    /// iced reports a write that zero-extends as one to the whole register. This gives the part that gets
    /// a value, and whether the old one may survive there.
    fn written_part(&mut self, register: Register, access: OpAccess) -> (Span, bool) {
        let conditional = is_conditional(access);
        let explicit = (0..self.instruction.op_count()).find(|&n| {
            let operand = self.instruction.op_register(n);
            self.instruction.op_kind(n) == OpKind::Register
                && writes(self.info.op_access(n))
                && operand.full_register() == register
                && self.zero_extends(operand)
                && !(conditional && operand.is_gpr())
        });
        (explicit.map_or(Span::of(register), |n| self.destination(n)), conditional)
    }

    pub(super) fn mix_into(&mut self, output: Span, inputs: &[Span], how: How, kept: bool) {
        for &input in inputs {
            let parallel = input.len() == output.len() && !input.overlaps(Span::of_places(regs::FLAGS));
            self.flow(output, input, if parallel { how } else { How::All });
        }
        if kept {
            self.flow(output, output, How::Lanes(1));
        } else if inputs.is_empty() {
            self.clear(output);
        }
    }

    /// The flags that the instruction computes depend on all of `inputs`.
    pub(super) fn set_flags(&mut self, inputs: &[Span]) {
        let instruction = self.instruction;
        let undefined = undefined_flags(instruction);
        flags(instruction.rflags_modified() & !instruction.rflags_written() & !undefined)
            .for_each(|flag| self.clear(flag));
        flags(instruction.rflags_written() | undefined)
            .for_each(|flag| self.mix_into(flag, inputs, How::All, false));
        flags(undefined).for_each(|flag| self.flow(flag, flag, How::Undefined));
        if is_conditional_on_count(instruction) && !instruction.is_string_instruction() {
            flags(instruction.rflags_modified()).for_each(|flag| self.flow(flag, flag, How::Lanes(1)));
        }
    }

    pub(super) fn finish(self, special: Option<Special>) -> Propagation {
        let mut rule = Propagation { special, ..self.rule };
        let slots = |span: Span| span.register_places().map_or(0, shapes::touching);
        let sources = || rule.flows.iter().map(|flow| flow.from);
        rule.reads = rule.inputs().chain(sources()).fold(0, |all, span| all | slots(span));
        rule.writes = rule.flows.iter().fold(0, |all, flow| all | slots(flow.to));
        for slot in shapes::each(rule.writes & !rule.reads) {
            rule.reads |= Slots::from(!covers(&rule.flows, Span::of_places(shapes::places(slot)))) << slot;
        }
        for n in 0..rule.accesses.len() {
            let Access { window, stores, .. } = rule.accesses[n];
            let loads =
                rule.inputs().any(|input| input.overlaps(window)) || stores && !covers(&rule.flows, window);
            rule.accesses[n].loads = loads;
        }

        let instruction = self.instruction;
        let operands = (0..instruction.op_count()).map(|n| instruction.op_register(n));
        let addresses = [instruction.memory_base(), instruction.memory_index()];
        for register in
            self.info.used_registers().iter().map(|used| used.register()).chain(operands).chain(addresses)
        {
            rule.gprs |= if register.is_gpr() { 1 << register.full_register().number() } else { 0 };
            rule.vectors |= register.is_vector_register() || register.is_k();
        }
        for used in self.info.used_registers().iter().filter(|used| used.register().is_gpr()) {
            rule.assigns |= u16::from(writes(used.access())) << used.register().full_register().number();
        }
        let saved = ((1 << SLOTS) - 1) & !shapes::touching(regs::GPRS) & !shapes::touching(regs::FLAGS);
        rule.vectors |= (rule.reads | rule.writes) & saved != 0 || instruction.is_save_restore_instruction();
        rule
    }
}

/// Whether flows reach every byte of `span`.
fn covers(flows: &[Flow], span: Span) -> bool {
    let mut next = span.range().start;
    while let Some(flow) = flows.iter().find(|flow| flow.to.range().contains(&next)) {
        next = flow.to.range().end;
    }
    next >= span.range().end
}

/// The places of these [`RflagsBits`], with neighbours joined.
pub(super) fn flags(bits: u32) -> impl Iterator<Item = Span> {
    let mut rest = FLAGS.iter().rev().fold(0u32, |set, flag| set << 1 | u32::from(bits & flag != 0));
    std::iter::from_fn(move || {
        let start = (rest != 0).then(|| rest.trailing_zeros())?;
        let length = (rest >> start).trailing_ones();
        rest &= !0 << (start + length);
        Some(Span::of_places(regs::FLAGS).part(start as usize, length as usize))
    })
}

fn reads(access: OpAccess) -> bool {
    matches!(access, OpAccess::Read | OpAccess::CondRead | OpAccess::ReadWrite | OpAccess::ReadCondWrite)
}

fn writes(access: OpAccess) -> bool {
    matches!(access, OpAccess::Write | OpAccess::ReadWrite) || is_conditional(access)
}

fn is_conditional(access: OpAccess) -> bool {
    matches!(access, OpAccess::CondWrite | OpAccess::ReadCondWrite)
}
