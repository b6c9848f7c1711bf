//! Turns a trace into code.

use super::cache::{Cache, Doing, Reason, SideExitId};
use super::deferred::Deferred;
use super::flags::{self, Flags};
use super::known::Known;
use super::{Step, Trace, memory};
use crate::assembler::{FLAGS, GPRS, at};
use crate::labels::shapes::{self, SLOTS, Shape, Slots, each};
use crate::machine::field;
use crate::operand::{needs_relocation, set_address};
use crate::source::Source;
use crate::{Code, regs};
use iced_x86::{
    Code as Op, ConditionCode, FlowControl, IcedError, Instruction, MemoryOperand, Mnemonic, OpKind, Register,
};

/// How many bytes may be pushed between updates of the stack's low-water mark.
const UNMARKED_STACK: i32 = 128;
/// From this many checks on, it is quicker to save the flags than to do without them.
const WORTH_BORROWING_FLAGS: usize = 4;
const RAX: u16 = 1 << regs::RAX;
pub(super) const RCX: u16 = 1 << regs::RCX;

pub(super) struct Emitter<'a> {
    pub cache: &'a mut Cache,
    /// The steps from the present one on.
    pub steps: &'a [Step],
    /// The address of the present instruction.
    pub rip: u64,
    /// As it is before the present instruction.
    pub known: Known<'a>,
    /// The shapes that have been written, as far as is known, and those that are deferred.
    written: [Option<Shape>; SLOTS],
    pub deferred: Deferred,
    /// Whether the program needs the flags as they are at this point.
    pub flags_live: bool,
    /// Registers whose program values are in their spill slots.
    pub borrowed: u16,
    /// Registers that may not be borrowed just now.
    pub pinned: u16,
    /// Where the last step went, and after an indirect branch, whether the flags are live there.
    pub next: (u64, bool),
    /// What borrowed registers hold.
    constants: [Option<u64>; 16],
    /// Where a failed check of the present instruction goes.
    miss: Option<SideExitId>,
    /// The last stub that gives registers back on the way there, and which ones.
    detour: Option<(u16, u64)>,
    /// Bytes pushed since the low-water mark was updated.
    pushed: Option<i32>,
}

/// Adds a trace to the cache, as a version of the block at its start.
pub fn translate(trace: &Trace, source: &mut Source<impl Code>, cache: &mut Cache) -> Option<u64> {
    let (first, last) = (trace.steps.first()?, trace.steps.last()?);
    let start = first.instruction.ip();
    cache.depend_on(start..last.instruction.next_ip());
    let (live, live_at_target) = liveness(trace, source, cache);

    let is_indirect = matches!(
        last.instruction.flow_control(),
        FlowControl::Return | FlowControl::IndirectBranch | FlowControl::IndirectCall
    );
    let next = (trace.next, !is_indirect || flags::live_at(trace.next, source, cache) != 0);

    if cache.block(start).is_none() && !source.code.is_hooked(start) {
        cache.fall_into(start);
    }
    let (entry, miss) = (cache.hot.here(), cache.new_side_exit(start, Reason::Miss));
    let mut emitter = Emitter::new(cache, &trace.steps, start);
    (emitter.miss, emitter.next) = (Some(miss), next);
    if trace.volatile {
        emitter.check_code(&trace.bytes);
    }
    emitter.flags_live = live[0] != 0;
    let checked = inputs(trace);
    emitter.consider_borrowing_flags(checked.count_ones() as usize);
    if let Some(forbidden) = trace.forbidden_branches {
        emitter.check(at(field!(forbidden_branches)), 1, forbidden.0.into());
    }
    for slot in each(checked) {
        emitter.check_shape(slot, trace.shapes[slot]);
        emitter.known.shapes[slot] = Some(trace.shapes[slot]);
    }
    let mut body = None;
    if last.instruction.near_branch_target() == start && !trace.volatile && !source.code.is_hooked(start) {
        emitter.check_ahead();
        let mut after = emitter.known.clone();
        trace.steps.iter().for_each(|step| after.advance(step));
        // A loop that leaves its inputs' shapes as it found them need not check them again.
        if each(checked).all(|slot| after.shapes[slot] == Some(trace.shapes[slot])) {
            emitter.give_back(!0);
            let invariant = after.invariant(&trace.steps);
            emitter.known = emitter.known.clone().invariant(&trace.steps);
            if invariant.clone().cost(&trace.steps) < emitter.known.clone().cost(&trace.steps) {
                emitter.pass(&trace.steps, &live, live_at_target, Some(emitter.cache.hot.here()));
                emitter.cache.hot.unwrite_jump();
                (emitter.known, emitter.pushed) = (invariant, None);
            }
            body = Some(emitter.cache.hot.here());
        }
    }
    emitter.pass(&trace.steps, &live, live_at_target, body);
    if super::falls_through(&last.instruction) && trace.next == last.instruction.next_ip() {
        emitter.go_to(ConditionCode::None, last.instruction.next_ip());
    }
    cache.add_version(start..last.instruction.next_ip(), entry, miss, trace.volatile.then_some(&trace.bytes));
    Some(entry)
}

/// Whether the real flags must be the program's when it gets here.
fn uses_flags(instruction: &Instruction) -> bool {
    (instruction.rflags_read() | instruction.rflags_modified()) & flags::ALL != 0
        || instruction.flow_control() != FlowControl::Next
}

/// The slots whose shapes at the start of the trace matter.
fn inputs(trace: &Trace) -> Slots {
    let rules = trace.steps.iter().rev().map(|step| &step.rule);
    rules.fold(0, |later, rule| later & !rule.writes | rule.reads) & !(1 << regs::RSP)
}

/// The flags that are live before each step and after the last; and at the last one's target.
fn liveness(trace: &Trace, source: &mut Source<impl Code>, cache: &mut Cache) -> (Vec<Flags>, Flags) {
    let mut live = vec![0; trace.len() + 1];
    let mut at_last_target = flags::ALL;
    for (n, Step { instruction, .. }) in trace.steps.iter().enumerate().rev() {
        let (flow, is_last) = (instruction.flow_control(), n + 1 == trace.len());
        if is_last && matches!(flow, FlowControl::Next | FlowControl::ConditionalBranch) {
            live[n + 1] = flags::live_at(instruction.next_ip(), source, cache);
        }
        let at_target = match flow {
            FlowControl::Next => 0,
            // The branch itself reads flags, so it makes no difference to know more.
            FlowControl::ConditionalBranch if !is_last && live[n + 1] == flags::ALL => flags::ALL,
            _ if instruction.op0_kind() == OpKind::NearBranch64 => {
                flags::live_at(instruction.near_branch_target(), source, cache)
            }
            _ => flags::ALL,
        };
        if is_last {
            at_last_target = at_target;
        }
        live[n] = flags::live_before(instruction, live[n + 1] | at_target);
    }
    (live, at_last_target)
}

impl<'a> Emitter<'a> {
    pub fn new(cache: &'a mut Cache, steps: &'a [Step], rip: u64) -> Self {
        let (constants, miss, detour, pushed) = Default::default();
        let known = Known::new();
        Self {
            cache,
            steps,
            rip,
            written: known.shapes,
            deferred: Deferred::default(),
            known,
            flags_live: true,
            borrowed: 0,
            pinned: 0,
            next: (0, true),
            constants,
            miss,
            detour,
            pushed,
        }
    }

    /// At the start of a loop: checks what its first steps load from the same place each time round. So other
    /// labels there get a whole version of their own, where a miss further on would cut the loop in two.
    fn check_ahead(&mut self) {
        let steps = self.steps;
        let assigned = steps.iter().fold(0, |all, step| all | step.rule.assigns);
        let only_loads = |step: &&Step| {
            step.instruction.flow_control() == FlowControl::Next
                && !step.accesses().any(|(access, ..)| access.stores)
        };
        for step in steps.iter().take_while(only_loads) {
            if step.accesses().all(|(access, ..)| memory::registers(&access.operand) & assigned == 0) {
                self.pinned = step.rule.gprs;
                self.before_access(step);
                self.known.learn_loads(step);
            }
        }
    }

    /// Writes the steps. If the last branches back to the first, it goes straight to `body`.
    fn pass(&mut self, steps: &'a [Step], live: &[Flags], live_at_target: Flags, body: Option<u64>) {
        self.written = self.known.shapes;
        for (n, step) in steps.iter().enumerate() {
            (self.steps, self.rip, self.pinned) = (&steps[n..], step.instruction.ip(), step.rule.gprs);
            self.flags_live = live[n] != 0;
            self.consider_borrowing_flags(0);
            self.before_access(step);
            self.check_controls(step);
            (self.miss, self.detour) = (None, None);
            if step.instruction.flow_control() == FlowControl::Next {
                self.run(step);
                self.flags_live = live[n + 1] != 0;
                self.set_shapes(step);
                self.after_access(step);
                self.mark_stack(step);
            } else {
                self.set_shapes(step);
                self.flags_live = live_at_target != 0;
                self.branch(step, body.filter(|_| n + 1 == steps.len()));
            }
            self.known.advance(step);
        }
    }

    pub fn mark(&mut self, doing: Doing) {
        self.cache.mark(self.rip, self.borrowed, doing, self.deferred);
    }

    /// Takes a register from the program, to overwrite it.
    pub fn borrow(&mut self, register: usize) -> Register {
        if self.borrowed >> register & 1 == 0 {
            self.cache.hot.spill(register);
            self.borrowed |= 1 << register;
        }
        self.constants[register] = None;
        GPRS[register]
    }

    /// Borrows and pins the one of some registers that the program will do without for longest.
    pub fn borrow_among(&mut self, registers: u16) -> Register {
        let next_use = |register: usize| {
            self.steps.iter().take_while(|step| step.rule.gprs >> register & 1 == 0).count()
        };
        let free = each(registers & !(self.pinned | RCX | 1 << regs::RSP));
        let best = free.max_by_key(|&register| (self.borrowed >> register & 1, next_use(register)));
        let register = best.expect("an unused register");
        self.pinned |= 1 << register;
        self.borrow(register)
    }

    /// An operand whose address is `value`. Its base is a pinned register that is within `reach` of that.
    pub fn near(&mut self, value: u64, reach: u64) -> MemoryOperand {
        for register in each(self.borrowed & self.usable()) {
            if let Some(held) = self.constants[register].filter(|held| held.abs_diff(value) <= reach) {
                self.pinned |= 1 << register;
                return MemoryOperand::with_base_displ(GPRS[register], value.wrapping_sub(held) as i64);
            }
        }
        let register = self.borrow_among(self.usable());
        self.cache.hot.op(Instruction::with2(Op::Mov_r64_imm64, register, value));
        self.constants[register.number()] = Some(value);
        MemoryOperand::with_base_displ(register, 0)
    }

    /// The registers that could be part of the present instruction.
    pub fn usable(&self) -> u16 {
        let Some(Step { instruction, rule, .. }) = self.steps.first() else { return !0 };
        let high = |n| (Register::AH..=Register::BH).contains(&instruction.op_register(n));
        !rule.gprs & if (0..instruction.op_count()).any(high) { 0xff } else { !0 }
    }

    pub fn must_keep_flags(&self) -> bool {
        self.flags_live && self.borrowed & FLAGS == 0
    }

    /// Borrows the flags if enough checks, with `extra` ones, come before the program next uses them.
    fn consider_borrowing_flags(&mut self, extra: usize) {
        if !self.must_keep_flags() {
            return;
        }
        let undisturbed = self.steps.iter().take_while(|step| !uses_flags(&step.instruction)).count();
        let jumps = self.steps.iter().take(undisturbed + 1).map(|step| memory::jumps(step, &self.known));
        if extra + jumps.sum::<usize>() >= WORTH_BORROWING_FLAGS {
            self.borrow(regs::RAX);
            self.cache.hot.spill_flags();
            self.borrowed |= FLAGS;
        }
    }

    pub fn give_back(&mut self, registers: u16) {
        if self.borrowed & registers & FLAGS != 0 {
            self.borrow(regs::RAX);
        }
        self.cache.hot.unspill(self.borrowed & registers);
        self.borrowed &= !registers;
    }

    /// If the condition holds, goes on in a translation that starts at the present instruction.
    pub fn miss_if(&mut self, condition: ConditionCode) {
        let side_exit = *self
            .miss
            .get_or_insert_with(|| self.cache.side_exit_deferring(self.rip, Reason::Branch, self.deferred));
        if self.borrowed == 0 {
            return self.cache.jump_to(condition, side_exit);
        }
        let detour = match self.detour {
            Some((borrowed, detour)) if borrowed == self.borrowed => detour,
            _ => {
                let (detour, stub) = (self.cache.cold.here(), self.cache.stub(side_exit));
                let needs_rax = self.borrowed & (FLAGS | RAX) == FLAGS;
                if needs_rax {
                    self.cache.cold.spill(regs::RAX);
                }
                self.cache.cold.unspill(if needs_rax { self.borrowed | RAX } else { self.borrowed });
                self.cache.cold.jump(ConditionCode::None, stub);
                detour
            }
        };
        self.detour = Some((self.borrowed, detour));
        self.cache.hot.jump(condition, detour);
    }

    fn check_shape(&mut self, slot: usize, shape: Shape) {
        self.check(at(shapes::address(slot)), size_of::<Shape>(), shape.into());
    }

    fn set_shapes(&mut self, step: &Step) {
        for (slot, &shape) in each(step.rule.writes).zip(&step.shapes) {
            if self.known.shapes[slot] != Some(shape) {
                self.cache.log.add(&mut self.deferred, slot, shape);
            }
        }
    }

    /// Before the trace's last jump.
    pub fn write_deferred(&mut self) {
        self.cache.log.write_stores(std::mem::take(&mut self.deferred), &self.written, &mut self.cache.hot);
    }

    /// Writes the program's own instruction.
    fn run(&mut self, step: &Step) {
        let mut instruction = step.instruction;
        if matches!(instruction.mnemonic(), Mnemonic::Nop | Mnemonic::Endbr64) {
            return;
        }
        self.give_back(step.rule.gprs & !FLAGS | if uses_flags(&instruction) { FLAGS } else { 0 });
        self.pinned = step.rule.gprs;
        if instruction.code() == Op::Lea_r64_m && instruction.is_ip_rel_memory_operand() {
            let (to, address) = (instruction.op0_register(), instruction.ip_rel_memory_address());
            return self.cache.hot.op(Instruction::with2(Op::Mov_r64_imm64, to, address));
        }
        if needs_relocation(&instruction) {
            let operand = self.explicit_operand(step);
            set_address(&mut instruction, operand.base, operand.displacement);
        }
        self.mark(Doing::Running);
        self.cache.hot.emit(&instruction);
    }

    /// Keeps the stack's low-water mark, after an instruction that may have lowered the stack pointer.
    pub fn mark_stack(&mut self, step: &Step) {
        let instruction = &step.instruction;
        let increment = instruction.stack_pointer_increment();
        let raises = instruction.mnemonic() == Mnemonic::Leave
            || matches!(instruction.code(), Op::Add_rm64_imm8 | Op::Add_rm64_imm32)
                && instruction.immediate(1) as i64 >= 0;
        let assigns = step.rule.writes >> regs::RSP & 1 != 0 && !raises;
        self.pushed = self.pushed.map(|pushed| pushed - increment.min(0));
        if !assigns && (increment >= 0 || self.pushed.is_some_and(|pushed| pushed <= UNMARKED_STACK)) {
            return;
        }
        self.pushed = Some(0);
        let lowest = at(field!(lowest_sp));
        let update = Instruction::with2(Op::Mov_rm64_r64, lowest, Register::RSP);
        if self.must_keep_flags() {
            // The top byte of `rsp - lowest` is zero unless `rsp` is lower.
            let rcx = self.borrow(regs::RCX);
            let hot = &mut self.cache.hot;
            hot.op(Instruction::with2(Op::Mov_r64_rm64, rcx, lowest));
            hot.op(Instruction::with1(Op::Not_rm64, rcx));
            let difference = MemoryOperand::with_base_index_scale_displ_size(Register::RSP, rcx, 1, 1, 1);
            hot.op(Instruction::with2(Op::Lea_r64_m, rcx, difference));
            hot.op(Instruction::with1(Op::Bswap_r64, rcx));
            hot.op(Instruction::with2(Op::Movzx_r32_rm8, Register::ECX, Register::CL));
            let skip = hot.skip_if_rcx_is_zero();
            hot.op(update);
            hot.land(skip);
        } else {
            self.cache.hot.op(Instruction::with2(Op::Cmp_r64_rm64, Register::RSP, lowest));
            self.rarely(ConditionCode::b, update);
        }
    }

    /// Runs one instruction, out of line, if the condition holds.
    pub fn rarely(&mut self, condition: ConditionCode, instruction: Result<Instruction, IcedError>) {
        let Cache { hot, cold, .. } = self.cache;
        hot.jump(condition, cold.here());
        cold.op(instruction);
        cold.jump(ConditionCode::None, hot.here());
    }
}
