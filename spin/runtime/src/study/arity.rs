//! Guessing how many arguments a function has. The other registers hold whatever was last in them.

use iced_x86::{Decoder, DecoderOptions, InstructionInfoFactory, Mnemonic, OpAccess, Register};

const REGISTERS: [Register; 6] =
    [Register::RDI, Register::RSI, Register::RDX, Register::RCX, Register::R8, Register::R9];

/// Counts up to the last register that the code reads unwritten before its first call. It misses
/// arguments that are only passed on to that call, and so never says fewer than one.
pub(super) fn guess(code: &[u8]) -> usize {
    let (mut factory, mut written, mut arity) = (InstructionInfoFactory::new(), [false; REGISTERS.len()], 1);
    let instructions = Decoder::new(64, code, DecoderOptions::NONE).into_iter();
    for instruction in instructions.take_while(|instruction| instruction.mnemonic() != Mnemonic::Call) {
        for used in factory.info(&instruction).used_registers() {
            match REGISTERS.iter().position(|&register| register == used.register().full_register()) {
                Some(position) if used.access() == OpAccess::Write => written[position] = true,
                Some(position) if !written[position] => arity = arity.max(position + 1),
                _ => {}
            }
        }
    }
    arity
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_argument_is_a_register_that_is_read_before_it_is_written_and_before_any_call() {
        // `mov rax, rdx`, `mov edx, edi` and `call rbx`.
        let (reads, writes, calls) = (&[0x48, 0x89, 0xd0][..], &[0x89, 0xfa][..], &[0xff, 0xd3][..]);
        assert_eq!(guess(&[reads, writes].concat()), 3);
        assert_eq!(guess(&[writes, reads].concat()), 1);
        assert_eq!(guess(&[calls, reads].concat()), 1);
    }
}
