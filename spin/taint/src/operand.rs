//! The values and addresses of an instruction's operands.

use crate::Cpu;
use iced_x86::{Instruction, OpKind, Register, UsedMemory};

/// The value of a general register, or the base of a segment.
pub fn value_of(cpu: &Cpu, register: Register) -> u64 {
    match register {
        Register::FS => cpu.fs_base,
        Register::GS => cpu.gs_base,
        _ if register.is_gpr() => {
            cpu.gpr[register.full_register().number()] & (u64::MAX >> (64 - 8 * register.size()))
        }
        _ => 0,
    }
}

pub fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte))
}

pub fn address_of(cpu: &Cpu, operand: &UsedMemory) -> u64 {
    operand.virtual_address(0, |register, _, _| Some(value_of(cpu, register))).unwrap_or_default()
}

/// Makes the explicit memory operand `[base + displacement]`.
pub fn set_address(instruction: &mut Instruction, base: Register, displacement: i64) {
    instruction.set_segment_prefix(Register::None);
    instruction.set_memory_base(base);
    instruction.set_memory_index(Register::None);
    instruction.set_memory_index_scale(1);
    instruction.set_memory_displacement64(displacement as u64);
    instruction.set_memory_displ_size(1);
}

/// Whether the explicit memory operand would mean something else in generated code, or cannot be encoded there.
pub fn needs_relocation(instruction: &Instruction) -> bool {
    use iced_x86::Register::{FS, GS, None};
    instruction.op_kinds().any(|kind| kind == OpKind::Memory)
        && (instruction.is_ip_rel_memory_operand()
            || matches!(instruction.segment_prefix(), FS | GS)
            || (instruction.memory_base(), instruction.memory_index()) == (None, None))
}
