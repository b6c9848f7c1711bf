//! Code for branches.
//!
//! A direct branch goes to a side exit, which is linked to its target once that is translated. An indirect one
//! puts its target in [`TARGET`] and jumps through the lookup table to a chain of *landing pads*, each of
//! which knows one address. It first tries the target that it had when it was recorded, so code that runs once
//! a visit lies in a line. Every loop has a backward branch or a pad, and those spend the budget.

use super::cache::{Cache, Doing, LOOKUP, Reason};
use super::emit::{Emitter, RCX};
use super::{Step, TARGET, flags};
use crate::assembler::{Assembler, FLAGS, GPRS, Skip, at};
use crate::layout::GS_BASE;
use crate::machine::field;
use crate::source::Source;
use crate::{Code, regs};
use iced_x86::{Code as Op, ConditionCode, FlowControl, Instruction, MemoryOperand, OpKind, Register};

/// Lets indirect branches reach `target` without leaving.
pub fn landing_pad(target: u64, source: &mut Source<impl Code>, cache: &mut Cache) {
    let flags_live = flags::live_at(target, source, cache) != 0;
    let pad = cache.hot.here();
    let next = std::mem::replace(cache.first_pad(target), pad);
    let found = skip_if_target_is(target, &mut cache.hot);
    cache.hot.jump(ConditionCode::None, next);
    cache.hot.land(found);
    let mut emitter = Emitter::new(cache, &[], target);
    (emitter.borrowed, emitter.flags_live) = (RCX | 1 << TARGET, flags_live);
    emitter.spend_and_go_to(target, None);
}

/// Overwrites `rcx`.
fn skip_if_target_is(target: u64, hot: &mut Assembler) -> Skip {
    hot.op(Instruction::with2(Op::Mov_r64_imm64, Register::RCX, target.wrapping_neg()));
    let difference = MemoryOperand::with_base_index(Register::RCX, GPRS[TARGET]);
    hot.op(Instruction::with2(Op::Lea_r64_m, Register::RCX, difference));
    hot.skip_if_rcx_is_zero()
}

impl Emitter<'_> {
    /// `flags_live` is that of the target. A branch back to the trace's start may go straight to `body`.
    pub fn branch(&mut self, step: &Step, body: Option<u64>) {
        let instruction = &step.instruction;
        match instruction.flow_control() {
            FlowControl::ConditionalBranch => self.conditional(instruction, body),
            FlowControl::UnconditionalBranch => self.direct(instruction.near_branch_target(), body),
            FlowControl::Call => {
                self.push_return_address(step);
                self.direct(instruction.near_branch_target(), body);
            }
            FlowControl::Return => {
                let target = self.borrow(TARGET);
                self.mark(Doing::Running);
                self.cache.hot.op(Instruction::with1(Op::Pop_r64, target));
                if instruction.op_count() > 0 {
                    let popped =
                        MemoryOperand::with_base_displ(Register::RSP, instruction.immediate16().into());
                    self.cache.hot.op(Instruction::with2(Op::Lea_r64_m, Register::RSP, popped));
                }
                self.look_up();
            }
            flow => {
                self.load_target(step);
                if flow == FlowControl::IndirectCall {
                    self.push_return_address(step);
                }
                self.look_up();
            }
        }
    }

    pub fn go_to(&mut self, condition: ConditionCode, target: u64) {
        self.give_back(!0);
        if condition == ConditionCode::None {
            self.write_deferred();
        }
        let side_exit = self.cache.side_exit_deferring(target, Reason::Branch, self.deferred);
        self.cache.jump_to(condition, side_exit);
    }

    /// Whether this is the trace's last step, and it branched.
    fn is_taken_last(&self, instruction: &Instruction) -> bool {
        self.steps.len() == 1 && self.next.0 != instruction.next_ip()
    }

    fn conditional(&mut self, instruction: &Instruction, body: Option<u64>) {
        let target = instruction.near_branch_target();
        if super::falls_through(instruction) && !self.is_taken_last(instruction) {
            return self.go_to(instruction.condition_code(), target);
        }
        if instruction.is_jcc_short_or_near() {
            let mut opposite = *instruction;
            opposite.negate_condition_code();
            self.go_to(opposite.condition_code(), instruction.next_ip());
        } else {
            // `loop` and `jrcxz` have no opposite, and no long form.
            self.write_deferred();
            self.give_back(!0);
            let mut short = *instruction;
            short.set_near_branch64(self.cache.hot.here());
            self.cache.hot.emit(&short);
            let taken = self.cache.hot.reopen();
            self.go_to(ConditionCode::None, instruction.next_ip());
            self.cache.hot.land(taken);
        }
        self.direct(target, body);
    }

    fn direct(&mut self, target: u64, body: Option<u64>) {
        if target > self.rip {
            self.go_to(ConditionCode::None, target)
        } else {
            self.spend_and_go_to(target, body)
        }
    }

    fn spend_and_go_to(&mut self, target: u64, body: Option<u64>) {
        self.write_deferred();
        let (budget, side_exit) = (at(field!(budget)), self.cache.new_side_exit(target, Reason::Budget));
        if self.flags_live {
            // The top byte of the count is zero until it goes below zero.
            let rcx = self.borrow(regs::RCX);
            self.give_back(!RCX);
            let stub = self.cache.stub(side_exit);
            let hot = &mut self.cache.hot;
            hot.op(Instruction::with2(Op::Mov_r32_rm32, Register::ECX, budget));
            hot.op(Instruction::with2(Op::Lea_r32_m, Register::ECX, MemoryOperand::with_base_displ(rcx, -1)));
            hot.op(Instruction::with2(Op::Mov_rm32_r32, budget, Register::ECX));
            hot.op(Instruction::with1(Op::Bswap_r32, Register::ECX));
            hot.op(Instruction::with2(Op::Movzx_r32_rm8, Register::ECX, Register::CL));
            let unspent = hot.skip_if_rcx_is_zero();
            hot.unspill(RCX);
            hot.jump(ConditionCode::None, stub);
            hot.land(unspent);
            self.give_back(RCX);
        } else {
            self.borrowed &= !FLAGS;
            self.give_back(!0);
            self.cache.hot.op(Instruction::with2(Op::Sub_rm32_imm8, budget, 1));
            self.cache.hot.jump(ConditionCode::b, self.cache.stub(side_exit));
        }
        match body {
            Some(body) => drop(self.cache.hot.jump(ConditionCode::None, body)),
            None => self.go_to(ConditionCode::None, target),
        }
    }

    fn push_return_address(&mut self, step: &Step) {
        let constant = self.cache.constant(step.instruction.next_ip());
        self.mark(Doing::Running);
        self.cache.hot.op(Instruction::with1(Op::Push_rm64, at(constant)));
        self.after_access(step);
        self.mark_stack(step);
    }

    fn load_target(&mut self, step: &Step) {
        self.give_back(step.rule.gprs & !FLAGS);
        let load = match step.rule.accesses.iter().find(|access| !access.stores) {
            Some(access) if step.instruction.op0_kind() == OpKind::Memory => {
                Instruction::with2(Op::Mov_r64_rm64, GPRS[TARGET], self.operand(&access.operand, 0))
            }
            _ => Instruction::with2(Op::Mov_r64_rm64, GPRS[TARGET], step.instruction.op0_register()),
        };
        self.borrow(TARGET);
        self.pinned |= 1 << TARGET;
        self.mark(Doing::Running);
        self.cache.hot.op(load);
    }

    fn look_up(&mut self) {
        self.write_deferred();
        self.cache.prepare_lookup();
        let rcx = self.borrow(regs::RCX);
        self.give_back(!(RCX | 1 << TARGET));
        let (expected, flags_live) = self.next;
        let as_before = skip_if_target_is(expected, &mut self.cache.hot);
        self.cache.hot.op(Instruction::with2(Op::Movzx_r32_rm16, Register::ECX, Register::R11W));
        let table = LOOKUP.wrapping_sub(GS_BASE) as i64;
        let entry = MemoryOperand::new(Register::None, rcx, 8, table, 8, false, Register::GS);
        self.cache.hot.op(Instruction::with1(Op::Jmp_rm64, entry));
        self.cache.hot.land(as_before);
        self.flags_live = flags_live;
        self.direct(expected, None);
    }
}
