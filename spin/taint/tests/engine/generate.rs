//! Random instructions and states.

use crate::bench::{CODE, DATA, DATA_SIZE, STACK, State};
use fastrand::Rng;
use iced_x86::{
    Code, Decoder, Encoder, EncodingKind, Instruction, MandatoryPrefix, Mnemonic, OpCodeTableKind, OpKind,
    Register,
};
use taint::{Cpu, regs};

/// Every opcode that iced decodes in 64-bit mode.
pub fn codes() -> impl Iterator<Item = Code> {
    Code::values().filter(|code| {
        let info = code.op_code();
        info.is_instruction()
            && info.mode64()
            && info.intel_decoder64()
            && info.decoder_option() == 0
            && !info.fwait()
    })
}

/// An instruction with this opcode and random operands, found by filling its encoding with random bits.
pub fn instruction(code: Code, rng: &mut Rng) -> Option<Instruction> {
    (0..3000).find_map(|_| {
        let instruction = Decoder::with_ip(64, &encoding(code, rng), CODE, 0).decode();
        (instruction.code() == code).then_some(instruction)
    })
}

fn encoding(code: Code, rng: &mut Rng) -> Vec<u8> {
    let info = code.op_code();
    let mut bytes = Vec::with_capacity(32);
    let mut prefix = |byte, wanted| bytes.extend(Some(byte).filter(|_| wanted));
    prefix(0x64 + rng.u8(..2), rng.u8(..12) == 0);
    prefix(0x67, info.address_size() == 32 || info.address_size() == 0 && rng.u8(..16) == 0);
    prefix(0xf0, info.can_use_lock_prefix() && rng.u8(..8) == 0);
    prefix(0xf2 + rng.u8(..2), code.is_string_instruction() && rng.bool());
    let pp = match info.mandatory_prefix() {
        MandatoryPrefix::P66 => 1,
        MandatoryPrefix::PF3 => 2,
        MandatoryPrefix::PF2 => 3,
        _ => 0,
    };
    let map = match info.table() {
        OpCodeTableKind::Normal => 0,
        OpCodeTableKind::T0F => 1,
        OpCodeTableKind::T0F38 => 2,
        OpCodeTableKind::T0F3A => 3,
        OpCodeTableKind::MAP5 => 5,
        OpCodeTableKind::MAP6 => 6,
        OpCodeTableKind::MAP8 => 8,
        OpCodeTableKind::MAP9 => 9,
        _ => 10,
    };
    // These fields are inverted, and must be all ones where they are not used.
    let mut inverted = |mask: u8| if rng.bool() { mask } else { rng.u8(..) & mask };
    let (rxb, vvvv, high_r, high_v) = (inverted(0xe0), inverted(0x78), inverted(0x10), inverted(0x08));
    let (w, l) = ((info.w() as u8) << 7, info.l() as u8);
    match info.encoding() {
        EncodingKind::VEX => bytes.extend([0xc4, rxb | map, w | vvvv | l << 2 | pp]),
        EncodingKind::XOP => bytes.extend([0x8f, rxb | map, w | vvvv | l << 2 | pp]),
        EncodingKind::EVEX => {
            let masking = if rng.bool() { rng.u8(..) & 0x87 } else { 0 };
            let broadcast = if rng.u8(..4) == 0 { 0x10 } else { 0 };
            bytes.extend([
                0x62,
                rxb | high_r | map,
                w | vvvv | 4 | pp,
                masking | l << 5 | broadcast | high_v,
            ]);
        }
        EncodingKind::D3NOW => return [0x0f, 0x0f, rng.u8(0xc0..), info.op_code() as u8].into(),
        _ => {
            prefix(0x66, info.operand_size() == 16);
            prefix([0, 0x66, 0xf3, 0xf2][usize::from(pp)], pp != 0);
            let wide = info.operand_size() == 64;
            prefix(0x40 | u8::from(wide) << 3 | rng.u8(..8), wide || rng.bool());
            bytes.extend([&[][..], &[0x0f], &[0x0f, 0x38], &[0x0f, 0x3a]][usize::from(map)]);
        }
    }
    bytes.extend(&info.op_code().to_be_bytes()[4 - info.op_code_len() as usize..]);
    if rng.bool() {
        // Some opcodes hold a register.
        *bytes.last_mut().unwrap() |= rng.u8(..8);
    }
    let register = if info.is_group() { info.group_index() as u8 } else { rng.u8(..8) };
    // One register for both operands is how idioms are written.
    let other = if rng.u8(..4) == 0 { register } else { rng.u8(..8) };
    bytes.push([0, 0x40, 0x80, 0xc0, 0xc0][rng.usize(..5)] | register << 3 | other);
    bytes.extend((0..12).map(|_| byte(rng)));
    bytes
}

pub fn encode(instruction: &Instruction, address: u64) -> Vec<u8> {
    let mut encoder = Encoder::new(64);
    encoder.encode(instruction, address).unwrap_or_else(|error| panic!("{instruction}: {error}"));
    encoder.take_buffer()
}

/// Aims the explicit memory operand at `target`, given that its base is there and its index is small.
pub fn aim(instruction: &mut Instruction, target: u64, offset: u64) {
    if instruction.op_kinds().any(|kind| kind == OpKind::Memory) && instruction.mnemonic() != Mnemonic::Xlatb
    {
        let absolute = instruction.memory_base() == Register::None || instruction.is_ip_rel_memory_operand();
        instruction.set_memory_displacement64(if absolute { target + offset } else { offset });
        instruction.set_memory_displ_size(instruction.memory_displ_size().max(1));
    }
}

/// Whether two native runs may differ.
pub fn is_unpredictable(code: Code) -> bool {
    use Mnemonic::{Cpuid, Lsl, Rdpid, Rdrand, Rdseed, Rdtsc, Rdtscp, Xgetbv};
    matches!(code.mnemonic(), Cpuid | Lsl | Rdpid | Rdrand | Rdseed | Rdtsc | Rdtscp | Xgetbv)
}

/// Often one that instructions treat specially.
pub fn byte(rng: &mut Rng) -> u8 {
    [0, 0xff, rng.u8(..8), rng.u8(..), rng.u8(..), rng.u8(..)][rng.usize(..6)]
}

fn fill(bytes: &mut [u8], rng: &mut Rng) {
    for word in bytes.chunks_mut(8) {
        let number = (rng.f64() * 100.0).to_bits();
        let value =
            [0, u64::MAX, rng.u64(..70), number, rng.u64(..), rng.u64(..), rng.u64(..)][rng.usize(..7)];
        word.copy_from_slice(&value.to_le_bytes()[..word.len()]);
    }
}

/// Puts right what would make floating point or alignment trap.
pub fn tame(flat: &mut [u8]) {
    let (mxcsr, x87, flags) =
        (regs::offsets(regs::MXCSR).start, regs::offsets(regs::X87).start, regs::offsets(regs::FLAGS));
    flat[flags.start + 7] = 0;
    flat[mxcsr] = flat[mxcsr] & 0x3f | 0x80;
    flat[mxcsr + 1] |= 0x1f;
    flat[x87] = 0x7f;
    flat[x87 + 1] &= 0x0f;
    flat[x87 + 2] &= 0x3f;
    flat[x87 + 3] &= 0x7f;
}

pub fn state(rng: &mut Rng) -> State {
    let mut flat = [0; regs::BYTES];
    fill(&mut flat, rng);
    tame(&mut flat);
    let mut cpu = Cpu::new();
    cpu.unflatten(&flat);
    (cpu.gpr[regs::RSP], cpu.fs_base, cpu.gs_base) = (STACK, 64, 128);
    let mut block = [0; 1024];
    fill(&mut block, rng);
    State { cpu, data: block.repeat(DATA_SIZE as usize / block.len()) }
}

/// An address in the data, with room around it. It is often aligned, and sometimes just short of a page's end.
pub fn pointer(rng: &mut Rng) -> u64 {
    DATA + 4096 - [64, 64, 128, 256, rng.u64(1..64)][rng.usize(..5)]
}
