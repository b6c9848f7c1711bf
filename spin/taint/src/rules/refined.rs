//! The fixed rule of each class.

use super::builder::{Builder, MXCSR, X87, flags};
use super::class::{self, Class, Control, Special};
use super::shuffle::Oracle;
use super::{Comparand, How, Propagation, Span};
use crate::regs;
use iced_x86::{EncodingKind, MemorySize, Mnemonic, OpKind, Register, RflagsBits};

/// MXCSR's exception flags, and its rounding and masking controls.
const MXCSR_STATUS: Span = Span::of_places(regs::MXCSR.start..regs::MXCSR.start + 1);
const MXCSR_CONTROL: Span = Span::of_places(regs::MXCSR.start + 1..regs::MXCSR.start + 2);

impl Builder<'_> {
    /// The rule that holds whatever the values are.
    pub fn fixed(mut self, oracle: &mut impl Oracle) -> Propagation {
        let instruction = self.instruction;
        let class = match class::of(instruction) {
            class @ (Class::Special(_) | Class::StoreControlWord | Class::Float | Class::MaskedByteStore) => {
                class
            }
            _ if self.uses_x87() => Class::Default,
            class => class,
        };
        let mut special = None;
        match class {
            Class::Special(Special::Refused) => special = Some(Special::Refused),
            _ if instruction.is_string_instruction() => special = self.string(),
            Class::Special(kind) => {
                self.special(kind);
                special = Some(kind);
            }
            Class::Shuffle(control) => special = self.shuffle(control, oracle),
            class => self.plain(class),
        }
        self.rule.compares = self.comparison();
        let by_value = matches!(special, Some(Special::Save | Special::Restore | Special::Repeated));
        if !by_value && self.rule.accesses.iter().any(|access| access.window.is_empty()) {
            special = Some(Special::Refused);
        }
        self.finish(special)
    }

    fn plain(&mut self, class: Class) {
        let instruction = self.instruction;
        let immediate = instruction.op_count() > 0 && self.operand(instruction.op_count() - 1).is_empty();
        match class {
            Class::Nothing => self.rule.accesses.clear(),
            Class::Cancelling(_) if self.sources_are_the_same() => self.mix(&[], How::All),
            Class::Parallel(how) | Class::Cancelling(how) => self.default(how),
            Class::VectorShift(lane) if immediate => self.default(How::Lanes(lane)),
            Class::TernaryLogic
                if !instruction.has_op_mask() && matches!(instruction.immediate8(), 0 | 0xff) =>
            {
                self.mix(&[], How::All);
            }
            Class::TernaryLogic => self.default(How::Lanes(1)),
            Class::CipherRound => {
                let (to, count) = (self.destination(0), instruction.op_count());
                self.flow(to, self.operand(count - 2), How::All);
                self.flow(to, self.operand(count - 1), How::Lanes(1));
            }
            Class::Move => self.assign(0, self.operand(1)),
            Class::SignExtend => {
                let (to, from) = (self.destination(0), self.operand(1));
                self.copy(to.first(from.len()), from);
                self.flow(to.after(from.len()), from.after(from.len() - 1), How::All);
            }
            Class::Reverse => {
                let (to, from) = (self.destination(0), self.operand(instruction.op_count() - 1));
                (0..to.len()).for_each(|n| self.copy(to.part(n, 1), from.part(to.len() - 1 - n, 1)));
            }
            Class::Exchange => {
                self.assign(0, self.operand(1));
                self.assign(1, self.operand(0));
            }
            Class::Address => {
                let to = self.destination(0);
                for register in [instruction.memory_base(), instruction.memory_index()] {
                    self.flow(to, Span::of(register).first(to.len()), How::Upward);
                }
            }
            Class::Logic if immediate => self.logic_with_immediate(),
            Class::Logic if instruction.mnemonic() == Mnemonic::Xor => {
                self.plain(Class::Cancelling(How::Lanes(1)))
            }
            Class::Logic => self.default(How::Lanes(1)),
            Class::SubtractWithBorrow if self.sources_are_the_same() => {
                self.mix(&flags(RflagsBits::CF).collect::<Vec<_>>(), How::All);
            }
            Class::SubtractWithBorrow => self.default(How::Upward),
            Class::Multiply if instruction.op_count() > 1 => self.default(How::Upward),
            Class::Divide => self.divide(),
            Class::Shift if immediate => self.shift_by_immediate(),
            Class::Push => self.copy(self.window(true), self.operand(0)),
            Class::Pop => self.assign(0, self.window(false)),
            Class::PushFlags => {
                let (to, all) = (self.window(true), Span::of_places(regs::FLAGS));
                self.clear(to);
                flag_bytes()
                    .for_each(|(flag, byte)| self.flow(to.part(byte, 1), all.part(flag, 1), How::All));
            }
            Class::Enter => {
                self.copy(self.window(true), Span::of(Register::RBP));
                self.clear(Span::of(Register::RBP));
            }
            Class::Leave => {
                self.flow(Span::of(Register::RSP), Span::of(Register::RBP), How::Upward);
                self.copy(Span::of(Register::RBP), self.window(false));
            }
            Class::Call => {
                let target = self.rule.accesses.iter().find(|access| !access.stores);
                self.rule.branches_on.extend(target.map_or([Span::NONE; 3], |access| access.steering));
                self.rule.branches_on.push(self.operand(0));
                self.clear(self.window(true));
            }
            Class::Return => self.rule.branches_on.push(self.window(false)),
            Class::ZeroUpper => (0..16).for_each(|n| self.clear(Span::of_places(regs::vector(n)).after(16))),
            Class::ZeroAll => (0..16).for_each(|n| self.clear(Span::of_places(regs::vector(n)))),
            Class::MaskedByteStore => self.masked_store(2),
            Class::Merging => self.mix(&[self.operand(0), self.operand(1)], How::All),
            Class::Scalar { sources } if self.is_simple_scalar() => self.scalar(sources),
            Class::Float | Class::Scalar { .. } => {
                let inputs = self.float_inputs(self.inputs());
                self.mix(&inputs, How::All);
            }
            // The low byte has a control too, for denormals.
            Class::LoadMxcsr => self.flow(MXCSR.first(2), self.window(false).first(2), How::Upward),
            Class::StoreMxcsr => self.copy(self.window(true), MXCSR),
            Class::StoreControlWord => self.copy(self.window(true), X87.first(2)),
            _ => self.default(How::All),
        }
    }

    pub(super) fn default(&mut self, how: How) {
        self.mix(&self.inputs(), how);
    }

    /// A division faults if the divisor is zero or the quotient does not fit. Unsigned, the dividend's upper half
    /// alone decides the second.
    fn divide(&mut self) {
        let (divisor, rax) = (self.operand(0), Span::of(Register::RAX));
        let upper = if divisor.len() == 1 { Span::of(Register::AH) } else { Span::of(Register::RDX) };
        self.rule.branches_on.extend([divisor, upper.first(divisor.len())]);
        if self.instruction.mnemonic() == Mnemonic::Idiv {
            self.rule.branches_on.push(rax.first(divisor.len()));
        }
        self.default(How::All);
    }

    fn comparison(&self) -> Option<(Span, Comparand)> {
        let right = match self.instruction.mnemonic() {
            Mnemonic::Test if self.sources_are_the_same() => Comparand::Constant(0),
            Mnemonic::Cmp if self.operand(1).is_empty() && self.instruction.immediate(1) == u64::MAX => {
                Comparand::AllOnes
            }
            Mnemonic::Cmp if self.operand(1).is_empty() => {
                Comparand::Constant(self.instruction.immediate(1) as u8)
            }
            Mnemonic::Cmp => Comparand::Byte(self.operand(1).first(1)),
            _ => return None,
        };
        Some((self.operand(0), right))
    }

    fn assign(&mut self, operand: u32, from: Span) {
        let to = self.destination(operand);
        self.copy(to, from);
    }

    fn special(&mut self, kind: Special) {
        match kind {
            Special::Syscall => {
                [Register::RCX, Register::R11].into_iter().for_each(|to| self.clear(Span::of(to)))
            }
            Special::Transaction => self.clear(Span::of(Register::RAX)),
            Special::PopFlags => {
                let (all, from) = (Span::of_places(regs::FLAGS), self.window(false));
                flag_bytes()
                    .for_each(|(flag, byte)| self.flow(all.part(flag, 1), from.part(byte, 1), How::All));
            }
            Special::SegmentBase
                if matches!(self.instruction.mnemonic(), Mnemonic::Wrfsbase | Mnemonic::Wrgsbase) =>
            {
                // A base steers stores just as the stack pointer does, and so may be labelled no more than it.
                self.flow(Span::of(Register::RSP), self.operand(0), How::All);
            }
            Special::SegmentBase => self.assign(0, Span::NONE),
            _ => {}
        }
    }

    /// One element of a string instruction.
    fn string(&mut self) -> Option<Special> {
        let instruction = self.instruction;
        let direction = flags(RflagsBits::DF).next().unwrap_or_default();
        // iced gives no size to the operands of a repeated instruction.
        for access in std::mem::take(&mut self.rule.accesses) {
            let pointer = Span::of(access.operand.base());
            self.access(access.operand, instruction.memory_size().size(), [pointer, direction, Span::NONE]);
            self.mix_into(pointer, &[pointer, direction], How::Upward, false);
        }
        if instruction.rflags_modified() == 0 {
            self.assign(0, self.operand(1));
        } else {
            let mut inputs: Vec<_> = self.rule.accesses.iter().map(|access| access.window).collect();
            inputs.push(self.operand(0));
            self.set_flags(&inputs);
        }
        (instruction.has_rep_prefix() || instruction.has_repne_prefix()).then_some(Special::Repeated)
    }

    /// `and`, `or`, `xor` and `test`: a byte of the immediate may decide the result alone.
    fn logic_with_immediate(&mut self) {
        let mnemonic = self.instruction.mnemonic();
        let deciding = match mnemonic {
            Mnemonic::And | Mnemonic::Test => Some(0),
            Mnemonic::Or => Some(0xff),
            _ => None,
        };
        let (immediate, operand) = (self.instruction.immediate(1).to_le_bytes(), self.operand(0));
        let surviving = (0..operand.len()).filter(|&n| Some(immediate[n]) != deciding);
        let inputs: Vec<_> = surviving.map(|n| operand.part(n, 1)).collect();
        if mnemonic != Mnemonic::Test {
            let to = self.destination(0);
            self.clear(to);
            inputs.iter().for_each(|&byte| self.flow(byte, byte, How::All));
        }
        self.set_flags(&inputs);
    }

    fn shift_by_immediate(&mut self) {
        let instruction = self.instruction;
        let (to, from) = (self.destination(0), self.operand(instruction.op_count() - 2));
        let width = 8 * to.len();
        let count = usize::from(instruction.immediate8()) % width.max(32);
        let source_of = |bit: usize| match instruction.mnemonic() {
            Mnemonic::Shl | Mnemonic::Sal => bit.checked_sub(count),
            Mnemonic::Shr => Some(bit + count).filter(|&source| source < width),
            Mnemonic::Sar => Some((bit + count).min(width - 1)),
            Mnemonic::Rol => Some((bit + width - count % width) % width),
            _ => Some((bit + count) % width),
        };
        self.clear(to);
        for byte in 0..to.len() {
            for source in [8 * byte, 8 * byte + 7].into_iter().filter_map(source_of) {
                self.flow(to.part(byte, 1), from.part(source / 8, 1), How::All);
            }
        }
        self.set_flags(&[from]);
    }

    /// A store under a mask in a vector register, which is this operand.
    pub(super) fn masked_store(&mut self, mask: u32) {
        let window = self.window(true);
        self.rule.accesses[0].steering[2] = if self.uses_x87() { X87 } else { self.operand(mask) };
        self.default(How::Lanes(1));
        self.flow(window, window, How::Lanes(1));
    }

    /// Raises MXCSR's flags from `inputs`, and adds its controls to them.
    fn float_inputs(&mut self, mut inputs: Vec<Span>) -> Vec<Span> {
        inputs.push(MXCSR_CONTROL);
        self.mix_into(MXCSR_STATUS, &inputs, How::All, true);
        inputs
    }

    fn is_simple_scalar(&self) -> bool {
        self.instruction.op0_register().is_xmm() && self.instruction.encoding() != EncodingKind::EVEX
    }

    fn scalar(&mut self, sources: u32) {
        use Mnemonic::{Cvtsd2ss, Cvtsi2sd, Cvtsi2ss, Cvtss2sd, Vcvtsd2ss, Vcvtsi2sd, Vcvtsi2ss, Vcvtss2sd};
        let instruction = self.instruction;
        // The size of the source is that of its memory form, which `op_code` gives for a register too.
        let source_size = MemorySize::size(instruction.op_code().memory_size());
        let size = match instruction.mnemonic() {
            Cvtsd2ss | Vcvtsd2ss | Cvtsi2ss | Vcvtsi2ss => 4,
            Cvtss2sd | Vcvtss2sd | Cvtsi2sd | Vcvtsi2sd => 8,
            _ => source_size,
        };
        let operands = instruction.op_kinds().filter(|&kind| kind != OpKind::Immediate8).count() as u32;
        let inputs = (operands - sources..operands).map(|n| self.operand(n).first(source_size)).collect();
        let (inputs, to) = (self.float_inputs(inputs), self.destination(0));
        self.mix_into(to.first(size), &inputs, How::All, false);
        if operands == 3 {
            self.copy(to.after(size), self.operand(1).after(size));
        }
    }

    fn shuffle(&mut self, control: Control, oracle: &mut impl Oracle) -> Option<Special> {
        let has_immediate = self.instruction.op_kinds().any(|kind| kind == OpKind::Immediate8);
        let control = if has_immediate { Control::None } else { control };
        let steered = control != Control::None || self.instruction.has_op_mask();
        if steered && control == Control::Second && self.instruction.op0_kind() == OpKind::Memory {
            self.masked_store(1);
        } else if steered || !self.probe(Control::None, None, oracle) {
            self.default(How::All);
        }
        steered.then_some(Special::Steered(control))
    }
}

/// Each flag's position in [`regs::FLAGS`], and its byte in RFLAGS.
fn flag_bytes() -> impl Iterator<Item = (usize, usize)> {
    regs::FLAG_BITS.into_iter().map(|bit| bit as usize / 8).enumerate()
}
