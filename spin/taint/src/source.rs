//! Decodes the program's code.

use crate::cpu::FORMAT;
use crate::exit::fault;
use crate::layout::{PAGE, page_of};
use crate::{Code, Exit};
use iced_x86::{Code as Opcode, Decoder, DecoderError, DecoderOptions, Instruction};

pub const LONGEST_INSTRUCTION: usize = 15;

/// Reads ahead in the program's code, so it must not outlive a change to that code.
pub struct Source<'a, C> {
    pub code: &'a C,
    start: u64,
    length: usize,
    buffer: [u8; 256],
    /// The last page that was found not to be volatile.
    stable_page: Option<u64>,
}

/// Why there is no instruction at an address.
pub enum Undecodable {
    Invalid {
        length: u64,
    },
    /// The instruction needs this byte, which is not executable.
    Unfetchable {
        address: u64,
    },
}

impl<'a, C: Code> Source<'a, C> {
    pub fn new(code: &'a C) -> Self {
        Self { code, start: 0, length: 0, buffer: [0; 256], stable_page: None }
    }

    /// The bytes at `address`: enough for an instruction, if there are that many.
    pub fn bytes(&mut self, address: u64) -> &[u8] {
        if address < self.start
            || (address - self.start).saturating_add(LONGEST_INSTRUCTION as u64) > self.length as u64
        {
            // Touch the next page only if an instruction may reach it.
            let wanted = ((PAGE - address % PAGE) as usize).clamp(LONGEST_INSTRUCTION, self.buffer.len());
            (self.start, self.length) = (address, self.code.fetch(address, &mut self.buffer[..wanted]));
        }
        &self.buffer[(address - self.start) as usize..self.length]
    }

    pub fn is_volatile(&mut self, instruction: &Instruction) -> bool {
        for address in [instruction.ip(), instruction.next_ip() - 1] {
            if self.stable_page != Some(page_of(address)) {
                if self.code.is_volatile(address) {
                    return true;
                }
                self.stable_page = Some(page_of(address));
            }
        }
        false
    }

    pub fn decode(&mut self, address: u64) -> Result<Instruction, Undecodable> {
        let options = if FORMAT.has_tzcnt { 0 } else { DecoderOptions::NO_MPFX_0FBC }
            | if FORMAT.has_lzcnt { 0 } else { DecoderOptions::NO_MPFX_0FBD };
        let bytes = self.bytes(address);
        let mut decoder = Decoder::with_ip(64, bytes, address, options);
        let instruction = decoder.decode();
        match decoder.last_error() {
            DecoderError::None => Ok(with_general_operand(instruction)),
            DecoderError::NoMoreBytes => {
                Err(Undecodable::Unfetchable { address: address + bytes.len() as u64 })
            }
            _ => Err(Undecodable::Invalid { length: instruction.len() as u64 }),
        }
    }
}

impl Undecodable {
    /// The signal that running into it gives natively.
    pub fn exit(&self, rip: u64) -> Exit {
        const ILL_ILLOPN: i32 = 2;
        const SEGV_MAPERR: i32 = 1;
        const SEGV_ACCERR: i32 = 2;
        match *self {
            Self::Invalid { .. } => fault(libc::SIGILL, ILL_ILLOPN, rip),
            Self::Unfetchable { address } => {
                // SAFETY: an asynchronous `msync` changes nothing. It fails if the page is not mapped.
                let mapped = unsafe { libc::msync(page_of(address) as _, 1, libc::MS_ASYNC) } == 0;
                fault(libc::SIGSEGV, if mapped { SEGV_ACCERR } else { SEGV_MAPERR }, address)
            }
        }
    }
}

/// Turns a move with a bare address into the form whose address can be replaced with a register.
fn with_general_operand(mut instruction: Instruction) -> Instruction {
    instruction.set_code(match instruction.code() {
        Opcode::Mov_AL_moffs8 => Opcode::Mov_r8_rm8,
        Opcode::Mov_AX_moffs16 => Opcode::Mov_r16_rm16,
        Opcode::Mov_EAX_moffs32 => Opcode::Mov_r32_rm32,
        Opcode::Mov_RAX_moffs64 => Opcode::Mov_r64_rm64,
        Opcode::Mov_moffs8_AL => Opcode::Mov_rm8_r8,
        Opcode::Mov_moffs16_AX => Opcode::Mov_rm16_r16,
        Opcode::Mov_moffs32_EAX => Opcode::Mov_rm32_r32,
        Opcode::Mov_moffs64_RAX => Opcode::Mov_rm64_r64,
        other => other,
    });
    instruction
}
