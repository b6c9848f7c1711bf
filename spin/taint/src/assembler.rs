//! Writes machine code into one area of the code cache.

use crate::labels::shapes::each;
use crate::layout::{Mapping, PAGE};
use crate::machine::field;
use crate::regs;
use iced_x86::{Code, ConditionCode, Encoder, IcedError, Instruction, MemoryOperand, Register};
use std::io;

/// By hardware number.
pub const GPRS: [Register; 16] = {
    use Register::{R8, R9, R10, R11, R12, R13, R14, R15, RAX, RBP, RBX, RCX, RDI, RDX, RSI, RSP};
    [RAX, RCX, RDX, RBX, RSP, RBP, RSI, RDI, R8, R9, R10, R11, R12, R13, R14, R15]
};
/// In a set of borrowed registers, the status flags take the place of `rsp`.
pub const FLAGS: u16 = 1 << regs::RSP;
pub const JUMP_LENGTH: u64 = 5;
const JMP: u8 = 0xe9;
const JRCXZ: u8 = 0xe3;

/// An instruction that this crate made up, and so is valid.
pub fn build(instruction: Result<Instruction, IcedError>) -> Instruction {
    instruction.expect("operands that suit the opcode")
}

/// A variable of the context, or a constant in the cache.
pub fn at(address: u64) -> MemoryOperand {
    MemoryOperand::with_base_displ(Register::RIP, address as i64)
}

/// The address just past a jump whose 32-bit displacement can be changed.
#[derive(Clone, Copy)]
pub struct Jump(pub u64);

/// The address just past a short forward jump that has no target yet.
#[must_use]
pub struct Skip(u64);

pub struct Assembler {
    mapping: Mapping,
    start: u64,
    here: u64,
    end: u64,
    encoder: Encoder,
}

impl Assembler {
    pub fn new(start: u64, length: u64) -> io::Result<Self> {
        let mapping = Mapping::new(start, length, libc::PROT_READ | libc::PROT_WRITE | libc::PROT_EXEC)?;
        Ok(Self { mapping, start, here: start, end: start + length, encoder: Encoder::new(64) })
    }

    pub fn here(&self) -> u64 {
        self.here
    }

    pub fn room(&self) -> u64 {
        self.end - self.here
    }

    pub fn holds(&self, address: u64) -> bool {
        (self.start..self.here).contains(&address)
    }

    pub fn discard(&mut self) {
        self.mapping.discard(self.start..self.here.next_multiple_of(PAGE));
        self.here = self.start;
    }

    /// Takes back the unconditional jump that was just written.
    pub fn unwrite_jump(&mut self) {
        self.here -= JUMP_LENGTH;
    }

    /// What has been written from `address` on.
    pub fn written(&mut self, address: u64) -> &mut [u8] {
        assert!(self.holds(address));
        // SAFETY: the bytes are in the mapping, as just checked, and no generated code runs during this borrow.
        unsafe { std::slice::from_raw_parts_mut(address as *mut u8, (self.here - address) as usize) }
    }

    pub fn bytes(&mut self, bytes: &[u8]) {
        assert!(bytes.len() as u64 <= self.room(), "the code cache overflowed");
        let start = self.here;
        self.here += bytes.len() as u64;
        self.written(start).copy_from_slice(bytes);
    }

    pub fn emit(&mut self, instruction: &Instruction) {
        if let Err(error) = self.encoder.encode(instruction, self.here) {
            panic!("cannot encode {:?}: {error}", instruction.code());
        }
        let mut buffer = self.encoder.take_buffer();
        self.bytes(&buffer);
        buffer.clear();
        self.encoder.set_buffer(buffer);
    }

    pub fn op(&mut self, instruction: Result<Instruction, IcedError>) {
        self.emit(&build(instruction));
    }

    /// Jumps if the condition holds; always, for `ConditionCode::None`.
    pub fn jump(&mut self, condition: ConditionCode, target: u64) -> Jump {
        match condition {
            ConditionCode::None => self.bytes(&[JMP, 0, 0, 0, 0]),
            // iced numbers the conditions from 1, in the hardware's order.
            _ => self.bytes(&[0x0f, 0x80 + condition as u8 - 1, 0, 0, 0, 0]),
        }
        let jump = Jump(self.here);
        self.retarget(jump, target);
        jump
    }

    pub fn retarget(&mut self, jump: Jump, target: u64) {
        self.written(jump.0 - 4)[..4].copy_from_slice(&(target.wrapping_sub(jump.0) as u32).to_le_bytes());
    }

    /// Replaces the code at `address`, which is at least five bytes long, with a jump.
    pub fn divert(&mut self, address: u64, target: u64) {
        self.written(address)[0] = JMP;
        self.retarget(Jump(address + JUMP_LENGTH), target);
    }

    /// The one conditional jump that needs no flags.
    pub fn skip_if_rcx_is_zero(&mut self) -> Skip {
        self.bytes(&[JRCXZ, 0]);
        self.reopen()
    }

    /// Takes the target away from the short jump that was just written.
    pub fn reopen(&mut self) -> Skip {
        Skip(self.here)
    }

    pub fn land(&mut self, skip: Skip) {
        let distance = i8::try_from(self.here - skip.0).expect("a short distance");
        self.written(skip.0 - 1)[0] = distance as u8;
    }

    /// `mov dword [side_exit], N` and `jmp [leave]`. Every step and side exit has them, so they skip the encoder.
    pub fn leave(&mut self, side_exit: u32) {
        let distance = |target: u64, next: u64| (target.wrapping_sub(self.here + next) as u32).to_le_bytes();
        let mut code = [0xc7, 0x05, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0x25, 0, 0, 0, 0];
        code[2..6].copy_from_slice(&distance(field!(side_exit), 10));
        code[6..10].copy_from_slice(&side_exit.to_le_bytes());
        code[12..].copy_from_slice(&distance(field!(leave), 16));
        self.bytes(&code);
    }

    pub fn spill(&mut self, register: usize) {
        self.op(Instruction::with2(Code::Mov_rm64_r64, spill_slot(register), GPRS[register]));
    }

    /// Overwrites `rax`.
    pub fn spill_flags(&mut self) {
        self.emit(&Instruction::with(Code::Lahf));
        self.op(Instruction::with1(Code::Seto_rm8, Register::AL));
        self.op(Instruction::with2(Code::Mov_rm32_r32, spill_slot(regs::RSP), Register::EAX));
    }

    /// Gives registers, one bit each, their spilled values back. With [`FLAGS`], overwrites `rax`.
    pub fn unspill(&mut self, registers: u16) {
        if registers & FLAGS != 0 {
            self.op(Instruction::with2(Code::Mov_r32_rm32, Register::EAX, spill_slot(regs::RSP)));
            // Overflows just if `al` is 1.
            self.op(Instruction::with2(Code::Add_AL_imm8, Register::AL, 0x7f));
            self.emit(&Instruction::with(Code::Sahf));
        }
        for register in each(registers & !FLAGS) {
            self.op(Instruction::with2(Code::Mov_r64_rm64, GPRS[register], spill_slot(register)));
        }
    }
}

fn spill_slot(register: usize) -> MemoryOperand {
    at(field!(spills) + 8 * register as u64)
}
