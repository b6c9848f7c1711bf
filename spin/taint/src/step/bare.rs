//! Runs one instruction on the real CPU, with no regard to labels.
//!
//! This is also the only way in which the engine touches the program's memory, so any fault is caught.

use crate::assembler::{Assembler, GPRS, build};
use crate::cpu::Wiped;
use crate::exit::program_fault;
use crate::layout::CACHE;
use crate::machine::{FAULT, Machine};
use crate::operand::{needs_relocation, set_address, value_of};
use crate::rules::shuffle::{Flat, Oracle};
use crate::{Cpu, Exit, regs};
use iced_x86::{Code, ConditionCode, FlowControl, Instruction, MemoryOperand, OpKind, Register};
use rustc_hash::FxHashMap;
use std::io;

/// The first part of the code cache.
pub const AREA: u64 = 128 << 10;
/// Registers that can stand in for an address even beside `ah`. No instruction uses them all.
const STAND_INS: [usize; 6] = [regs::RSI, regs::RDI, regs::RBX, regs::RBP, regs::RCX, regs::RDX];

pub struct Bare {
    pub machine: Machine,
    assembler: Assembler,
    /// Where each instruction has been written, followed by a way out.
    written: FxHashMap<Instruction, u64>,
}

impl Bare {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            machine: Machine::new()?,
            assembler: Assembler::new(CACHE, AREA)?,
            written: FxHashMap::default(),
        })
    }

    pub fn flush(&mut self) {
        self.assembler.discard();
        self.written = FxHashMap::default();
    }

    /// Runs an instruction, and moves `rip` on. `gprs` are those that it uses.
    pub fn execute(
        &mut self,
        instruction: &Instruction,
        gprs: u16,
        vectors: bool,
        cpu: &mut Cpu,
    ) -> Result<(), Exit> {
        let next = instruction.next_ip();
        cpu.rip = match instruction.flow_control() {
            FlowControl::UnconditionalBranch => instruction.near_branch_target(),
            FlowControl::ConditionalBranch if is_taken(instruction, cpu) => instruction.near_branch_target(),
            FlowControl::ConditionalBranch => next,
            FlowControl::IndirectBranch => self.target(instruction, cpu)?,
            FlowControl::Call | FlowControl::IndirectCall => {
                let target = self.target(instruction, cpu)?;
                self.with_rax(&build(Instruction::with1(Code::Push_r64, Register::RAX)), next, cpu)?;
                target
            }
            FlowControl::Return => {
                let target =
                    self.with_rax(&build(Instruction::with1(Code::Pop_r64, Register::RAX)), 0, cpu)?;
                let arguments = instruction.stack_pointer_increment() - 8;
                cpu.gpr[regs::RSP] = cpu.gpr[regs::RSP].wrapping_add_signed(arguments.into());
                target
            }
            _ => self.relocated(instruction, gprs, vectors, cpu).map(|()| next)?,
        };
        Ok(())
    }

    pub fn load(&mut self, address: u64, cpu: &mut Cpu) -> Result<u64, Exit> {
        self.with_rax(&build(Instruction::with2(Code::Mov_r64_rm64, Register::RAX, at_rax())), address, cpu)
    }

    pub fn load_byte(&mut self, address: u64, cpu: &mut Cpu) -> Result<u8, Exit> {
        let load = Instruction::with2(Code::Movzx_r32_rm8, Register::EAX, at_rax());
        self.with_rax(&build(load), address, cpu).map(|value| value as u8)
    }

    pub fn store(&mut self, address: u64, value: u64, cpu: &mut Cpu) -> Result<(), Exit> {
        let store = Instruction::with2(Code::Mov_rm64_r64, at_rax(), Register::RCX);
        let saved = std::mem::replace(&mut cpu.gpr[regs::RCX], value);
        let result = self.with_rax(&build(store), address, cpu);
        cpu.gpr[regs::RCX] = saved;
        result.map(drop)
    }

    /// Faults unless the byte can be written. Changes nothing, even if another thread is writing it.
    pub fn touch(&mut self, address: u64, cpu: &mut Cpu) -> Result<(), Exit> {
        let mut touch = build(Instruction::with2(Code::Or_rm8_imm8, at_rax(), 0));
        touch.set_has_lock_prefix(true);
        let rflags = cpu.rflags;
        let result = self.with_rax(&touch, address, cpu);
        cpu.rflags = rflags;
        result.map(drop)
    }

    fn target(&mut self, branch: &Instruction, cpu: &mut Cpu) -> Result<u64, Exit> {
        match branch.op0_kind() {
            OpKind::Register => Ok(value_of(cpu, branch.op0_register())),
            OpKind::Memory => self.load(explicit_address(branch, cpu), cpu),
            _ => Ok(branch.near_branch_target()),
        }
    }

    /// Runs an instruction with `value` in `rax`, and gives what it leaves there.
    fn with_rax(&mut self, instruction: &Instruction, value: u64, cpu: &mut Cpu) -> Result<u64, Exit> {
        let saved = std::mem::replace(&mut cpu.gpr[regs::RAX], value);
        let result = self.run(instruction, false, cpu);
        let value = std::mem::replace(&mut cpu.gpr[regs::RAX], saved);
        result.map(|()| value)
    }

    fn relocated(
        &mut self,
        instruction: &Instruction,
        gprs: u16,
        vectors: bool,
        cpu: &mut Cpu,
    ) -> Result<(), Exit> {
        if !needs_relocation(instruction) {
            return self.run(instruction, vectors, cpu);
        }
        let stand_in = STAND_INS.into_iter().find(|n| gprs >> n & 1 == 0).expect("an unused register");
        let address = explicit_address(instruction, cpu);
        let mut moved = *instruction;
        set_address(&mut moved, GPRS[stand_in], 0);
        let saved = std::mem::replace(&mut cpu.gpr[stand_in], address);
        let result = self.run(&moved, vectors, cpu);
        cpu.gpr[stand_in] = saved;
        result
    }

    fn run(&mut self, instruction: &Instruction, vectors: bool, cpu: &mut Cpu) -> Result<(), Exit> {
        if self.assembler.room() < 64 {
            self.flush();
        }
        let entry = *self.written.entry(*instruction).or_insert_with(|| {
            let entry = self.assembler.here();
            self.assembler.emit(instruction);
            self.assembler.leave(0);
            entry
        });
        // SAFETY: the code is one instruction that does not branch, and a way out. Its rule said whether it
        // uses vectors. The engine holds the segment whenever it steps.
        match unsafe { self.machine.enter(entry, cpu, vectors) } {
            FAULT => Err(program_fault(self.machine.context().fault, cpu.rip)),
            _ => Ok(()),
        }
    }
}

impl Oracle for Bare {
    fn ask(&mut self, instruction: &Instruction, before: &Flat, real: Option<&Cpu>) -> Option<Flat> {
        let mut copy = Wiped(Cpu::new());
        let cpu = &mut copy.0;
        cpu.unflatten(&before.0);
        (cpu.fs_base, cpu.gs_base) = real.map_or((0, 0), |real| (real.fs_base, real.gs_base));
        // A control operand in memory is read in place, and such a shuffle has no general register.
        self.relocated(instruction, 0, true, cpu).ok().map(|()| Wiped(cpu.flatten()))
    }
}

fn at_rax() -> MemoryOperand {
    MemoryOperand::with_base(Register::RAX)
}

fn explicit_address(instruction: &Instruction, cpu: &Cpu) -> u64 {
    let operand = instruction.op_kinds().position(|kind| kind == OpKind::Memory).unwrap_or_default();
    let address =
        instruction.virtual_address(operand as u32, 0, |register, _, _| Some(value_of(cpu, register)));
    // `pop` finds its destination after it has moved the stack pointer.
    let is_on_stack = instruction.memory_base().full_register() == Register::RSP;
    let popped = if is_on_stack { instruction.stack_pointer_increment() } else { 0 };
    address.unwrap_or_default().wrapping_add_signed(popped.max(0).into())
}

/// Decides a conditional branch, and counts a `loop` down.
fn is_taken(branch: &Instruction, cpu: &mut Cpu) -> bool {
    use Code::{Jecxz_rel8_64, Loop_rel8_64_ECX, Loope_rel8_64_ECX, Loopne_rel8_64_ECX};
    let narrow =
        matches!(branch.code(), Jecxz_rel8_64 | Loop_rel8_64_ECX | Loope_rel8_64_ECX | Loopne_rel8_64_ECX);
    let width = if narrow { u32::MAX.into() } else { u64::MAX };
    let count = &mut cpu.gpr[regs::RCX];
    if branch.is_jcx_short() {
        return *count & width == 0;
    }
    if branch.is_loop() || branch.is_loopcc() {
        *count = count.wrapping_sub(1) & width;
        if *count == 0 {
            return false;
        }
    }
    let [carry, parity, zero, sign, overflow] = [0, 2, 6, 7, 11].map(|bit| cpu.rflags >> bit & 1 != 0);
    match branch.condition_code() {
        ConditionCode::None => true,
        ConditionCode::o => overflow,
        ConditionCode::no => !overflow,
        ConditionCode::b => carry,
        ConditionCode::ae => !carry,
        ConditionCode::e => zero,
        ConditionCode::ne => !zero,
        ConditionCode::be => carry || zero,
        ConditionCode::a => !carry && !zero,
        ConditionCode::s => sign,
        ConditionCode::ns => !sign,
        ConditionCode::p => parity,
        ConditionCode::np => !parity,
        ConditionCode::l => sign != overflow,
        ConditionCode::ge => sign == overflow,
        ConditionCode::le => zero || sign != overflow,
        ConditionCode::g => !zero && sign == overflow,
    }
}
