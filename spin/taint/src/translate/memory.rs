//! Code that checks and sets the labels of memory operands.

use super::Step;
use super::cache::Doing;
use super::emit::{Emitter, RCX};
use super::known::{Known, Work};
use crate::assembler::{FLAGS, at};
use crate::layout::BIAS;
use crate::machine::field;
use crate::operand::little_endian;
use crate::rules::Span;
use crate::{Label, regs};
use iced_x86::{
    Code as Op, ConditionCode, EncodingKind, IcedError, Instruction, MemoryOperand, Register, UsedMemory,
};

/// How far from a constant address a register may be and still serve as its base.
const NEAR: u64 = 1 << 30;

impl Emitter<'_> {
    /// Checks the labels that the instruction loads, and that those that it stores can be written.
    pub fn before_access(&mut self, step: &Step) {
        for (access, before, after) in step.accesses() {
            let Work { checks, tries, .. } = self.known.work(access, before, after);
            if !checks && !tries {
                continue;
            }
            let shadow = self.shadow(&access.operand, 0);
            if checks {
                self.check_bytes(shadow, before);
            }
            if tries {
                // The two ends cover both pages that it may touch.
                let (first, last) = (chunks(after).next(), chunks(after).skip(1).last());
                for (offset, width, _) in first.into_iter().chain(last) {
                    self.rewrite(plus(shadow, offset), width);
                }
            }
            self.pinned = step.rule.gprs;
        }
    }

    /// Writes the labels that the instruction has stored.
    pub fn after_access(&mut self, step: &Step) {
        for (access, before, after) in step.accesses() {
            if !self.known.work(access, before, after).writes {
                continue;
            }
            let is_on_stack = access.operand.base() == Register::RSP;
            let moved = if is_on_stack { step.instruction.stack_pointer_increment() } else { 0 };
            let shadow = self.shadow(&access.operand, -i64::from(moved));
            let public = Label::of(after).is_public();
            for (offset, width, labels) in chunks(after) {
                if public {
                    self.clear(plus(shadow, offset), width);
                } else if width == 8 && labels != 0 {
                    let pinned = self.pinned;
                    let register = self.near(labels, 0).base;
                    self.cache.hot.op(Instruction::with2(Op::Mov_rm64_r64, plus(shadow, offset), register));
                    self.pinned = pinned;
                } else {
                    self.cache.hot.op(store(plus(shadow, offset), width, labels as u32));
                }
            }
        }
    }

    /// Checks the values that the step's rule was made for.
    pub fn check_controls(&mut self, step: &Step) {
        let instruction = &step.instruction;
        let registers =
            (0..instruction.op_count()).map(|n| instruction.op_register(n)).chain([instruction.op_mask()]);
        for (control, value) in &step.controls {
            let operand = match registers.clone().find(|&register| Span::of(register) == *control) {
                Some(register) => {
                    let code = match (instruction.encoding(), register.size()) {
                        (_, 8) => Op::VEX_Kmovq_m64_kr,
                        (EncodingKind::Legacy, _) => Op::Movups_xmmm128_xmm,
                        (EncodingKind::VEX, 16) => Op::VEX_Vmovups_xmmm128_xmm,
                        (EncodingKind::VEX, _) => Op::VEX_Vmovups_ymmm256_ymm,
                        (_, 16) => Op::EVEX_Vmovups_xmmm128_k1z_xmm,
                        (_, 32) => Op::EVEX_Vmovups_ymmm256_k1z_ymm,
                        _ => Op::EVEX_Vmovups_zmmm512_k1z_zmm,
                    };
                    self.cache.hot.op(Instruction::with2(code, at(field!(control)), register));
                    at(field!(control))
                }
                None => self.checkable(&step.rule.accesses[0].operand, 0),
            };
            self.check_bytes(operand, value);
            self.pinned = step.rule.gprs;
        }
    }

    /// Checks that the trace's code is unchanged, and public.
    pub fn check_code(&mut self, bytes: &[u8]) {
        let code = self.near(self.rip, 0);
        self.check_bytes(code, bytes);
        self.check_bytes(labels_of(code), &vec![0; bytes.len()]);
        self.pinned = 0;
    }

    /// The instruction's explicit memory operand, as a base and displacement that hold in generated code.
    pub fn explicit_operand(&mut self, step: &Step) -> MemoryOperand {
        match step.rule.accesses.iter().find(|access| access.operand.base() != Register::RSP) {
            Some(access) => self.operand(&access.operand, 0),
            None => self.near(step.instruction.ip_rel_memory_address(), NEAR),
        }
    }

    /// An operand for the same address, which needs no segment. Pins what it borrows.
    pub fn operand(&mut self, used: &UsedMemory, adjustment: i64) -> MemoryOperand {
        let (base, index, none) = (used.base(), used.index(), Register::None);
        let displacement = (used.displacement() as i64).wrapping_add(adjustment);
        self.give_back(registers(used) & !FLAGS);
        let segment_base = match used.segment() {
            Register::FS => field!(fs_base),
            Register::GS => field!(gs_base),
            _ if (base, index) == (none, none) => return self.near(displacement as u64, NEAR),
            _ => {
                let (scale, size) = (used.scale(), if base == none { 8 } else { 1 });
                return MemoryOperand::with_base_index_scale_displ_size(
                    base,
                    index,
                    scale,
                    displacement,
                    size,
                );
            }
        };
        let sum = self.borrow_among(self.usable());
        self.cache.hot.op(Instruction::with2(Op::Mov_r64_rm64, sum, at(segment_base)));
        for (register, scale) in [(base, 1), (index, used.scale())].into_iter().filter(|it| it.0 != none) {
            let more = MemoryOperand::with_base_index_scale(sum, register, scale);
            self.cache.hot.op(Instruction::with2(Op::Lea_r64_m, sum, more));
        }
        MemoryOperand::with_base_displ(sum, displacement)
    }

    fn shadow(&mut self, used: &UsedMemory, adjustment: i64) -> MemoryOperand {
        labels_of(self.checkable(used, adjustment))
    }

    /// As [`operand`](Self::operand). Where checks need `rcx`, the address does not.
    fn checkable(&mut self, used: &UsedMemory, adjustment: i64) -> MemoryOperand {
        let mut operand = self.operand(used, adjustment);
        if self.must_keep_flags() && (mask(operand.base) | mask(operand.index)) & RCX != 0 {
            let address = self.borrow_among(!0);
            self.cache.hot.op(Instruction::with2(Op::Lea_r64_m, address, operand));
            operand = MemoryOperand::with_base_displ(address, 0);
        }
        operand
    }

    fn check_bytes(&mut self, operand: MemoryOperand, expected: &[u8]) {
        for (offset, width, value) in chunks(expected) {
            self.check(plus(operand, offset), width, value);
        }
    }

    /// Misses unless the operand has this value.
    pub fn check(&mut self, operand: MemoryOperand, width: usize, value: u64) {
        let pinned = self.pinned;
        let wide = (width == 8 && value != 0)
            .then(|| self.near(if self.must_keep_flags() { value.wrapping_neg() } else { value }, 0).base);
        self.pinned = pinned;
        if self.must_keep_flags() {
            let rcx = self.load_rcx(operand, width, Doing::Checking);
            if let Some(negated) = wide {
                let difference = MemoryOperand::with_base_index(rcx, negated);
                self.cache.hot.op(Instruction::with2(Op::Lea_r64_m, rcx, difference));
            } else if value != 0 {
                let difference = MemoryOperand::with_base_displ(rcx, (value as i32).wrapping_neg().into());
                self.cache.hot.op(Instruction::with2(Op::Lea_r32_m, Register::ECX, difference));
            }
            let equal = self.cache.hot.skip_if_rcx_is_zero();
            self.miss_if(ConditionCode::None);
            self.cache.hot.land(equal);
        } else {
            self.mark_access(operand, Doing::Checking);
            self.cache.hot.op(match wide {
                Some(register) => Instruction::with2(Op::Cmp_rm64_r64, operand, register),
                None => compare(operand, width, value as u32),
            });
            self.miss_if(ConditionCode::ne);
        }
    }

    /// Writes labels back unchanged, which faults if their page is not admitted.
    fn rewrite(&mut self, operand: MemoryOperand, width: usize) {
        if !self.must_keep_flags() {
            let code = [Op::Or_rm8_imm8, Op::Or_rm16_imm8, Op::Or_rm32_imm8, Op::Or_rm64_imm8]
                [width.ilog2() as usize];
            self.mark(Doing::Checking);
            return self.cache.hot.op(Instruction::with2(code, operand, 0));
        }
        self.load_rcx(operand, width, Doing::Checking);
        self.cache.hot.op(match width {
            1 => Instruction::with2(Op::Mov_rm8_r8, operand, Register::CL),
            2 => Instruction::with2(Op::Mov_rm16_r16, operand, Register::CX),
            4 => Instruction::with2(Op::Mov_rm32_r32, operand, Register::ECX),
            _ => Instruction::with2(Op::Mov_rm64_r64, operand, Register::RCX),
        });
    }

    /// Zeroes labels, unless they are zero: most of the shadow is read-only.
    fn clear(&mut self, operand: MemoryOperand, width: usize) {
        if self.must_keep_flags() {
            self.load_rcx(operand, width, Doing::Clearing);
            let clean = self.cache.hot.skip_if_rcx_is_zero();
            self.cache.hot.op(store(operand, width, 0));
            self.cache.hot.land(clean);
        } else {
            self.mark(Doing::Clearing);
            self.cache.hot.op(compare(operand, width, 0));
            self.rarely(ConditionCode::ne, store(operand, width, 0));
        }
    }

    fn load_rcx(&mut self, operand: MemoryOperand, width: usize, doing: Doing) -> Register {
        let rcx = self.borrow(regs::RCX);
        self.mark_access(operand, doing);
        self.cache.hot.op(match width {
            1 => Instruction::with2(Op::Movzx_r32_rm8, Register::ECX, operand),
            2 => Instruction::with2(Op::Movzx_r32_rm16, Register::ECX, operand),
            4 => Instruction::with2(Op::Mov_r32_rm32, Register::ECX, operand),
            _ => Instruction::with2(Op::Mov_r64_rm64, rcx, operand),
        });
        rcx
    }

    /// Marks an access, unless it is to the context and so cannot fault.
    fn mark_access(&mut self, operand: MemoryOperand, doing: Doing) {
        if operand.base != Register::RIP {
            self.mark(doing);
        }
    }
}

/// How many conditional jumps the step's memory operands take.
pub(super) fn jumps(step: &Step, known: &Known) -> usize {
    let count = |(access, before, after)| {
        let work = known.work(access, before, after);
        let clears = work.writes && Label::of(after).is_public();
        chunks(before).count() * (usize::from(work.checks) + usize::from(clears))
    };
    step.accesses().map(count).sum()
}

/// Covers bytes with words of one width, the last of which may overlap: each one's offset, width and value.
fn chunks(bytes: &[u8]) -> impl Iterator<Item = (usize, usize, u64)> {
    let width = 1 << bytes.len().min(8).ilog2();
    (0..bytes.len()).step_by(width).map(move |offset| {
        let offset = offset.min(bytes.len() - width);
        (offset, width, little_endian(&bytes[offset..offset + width]))
    })
}

fn labels_of(operand: MemoryOperand) -> MemoryOperand {
    MemoryOperand { segment_prefix: Register::GS, ..plus(operand, BIAS as usize) }
}

fn plus(operand: MemoryOperand, offset: usize) -> MemoryOperand {
    MemoryOperand { displacement: operand.displacement + offset as i64, ..operand }
}

/// Those in an address, one bit each.
pub(super) fn registers(used: &UsedMemory) -> u16 {
    mask(used.base()) | mask(used.index())
}

fn mask(register: Register) -> u16 {
    if register.is_gpr64() { 1 << register.number() } else { 0 }
}

/// An eight-byte operand is compared only with zero.
fn compare(operand: MemoryOperand, width: usize, value: u32) -> Result<Instruction, IcedError> {
    let code = match (width, value < 0x80) {
        (1, _) => Op::Cmp_rm8_imm8,
        (2, true) => Op::Cmp_rm16_imm8,
        (2, false) => Op::Cmp_rm16_imm16,
        (4, true) => Op::Cmp_rm32_imm8,
        (4, false) => Op::Cmp_rm32_imm32,
        _ => Op::Cmp_rm64_imm8,
    };
    Instruction::with2(code, operand, value)
}

/// An eight-byte operand is set only to zero.
fn store(operand: MemoryOperand, width: usize, value: u32) -> Result<Instruction, IcedError> {
    let code = match width {
        1 => Op::Mov_rm8_imm8,
        2 => Op::Mov_rm16_imm16,
        4 => Op::Mov_rm32_imm32,
        _ => Op::Mov_rm64_imm32,
    };
    Instruction::with2(code, operand, value)
}
