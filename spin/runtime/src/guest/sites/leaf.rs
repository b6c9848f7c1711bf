//! Telling whether a routine leaves its caller's frame and saved registers alone.

use std::ops::Range;

use iced_x86::{Decoder, FlowControl, Instruction, Mnemonic, Register};

use crate::memory::Memory;

/// How far from its entry a routine's code may be.
const REACH: u64 = 16 << 10;

/// The code of a routine that calls nothing, and uses neither the stack nor a register that it must preserve.
pub struct Leaf(Vec<Range<u64>>);

impl Leaf {
    pub fn at(entry: u64, memory: &Memory) -> Option<Leaf> {
        let (mapped, mapping) = memory.mappings.at(entry)?;
        let near = entry.saturating_sub(REACH).max(mapped.start)..(entry + REACH).min(mapped.end);
        Leaf::within(&memory.bytes(&near).ok().filter(|_| mapping.is_read_only_file())?, near.start, entry)
    }

    /// `code` is what is at `base`.
    fn within(code: &[u8], base: u64, entry: u64) -> Option<Leaf> {
        let (mut leaf, mut starts) = (Leaf(Vec::new()), vec![entry]);
        while let Some(start) = starts.pop() {
            if leaf.holds(start) {
                continue;
            }
            let mut decoder = Decoder::with_ip(64, code.get(start.checked_sub(base)? as usize..)?, start, 0);
            loop {
                let instruction = Some(decoder.decode()).filter(is_frugal)?;
                match instruction.flow_control() {
                    FlowControl::Next => continue,
                    FlowControl::Return => break,
                    FlowControl::ConditionalBranch => starts.push(instruction.near_branch_target()),
                    FlowControl::UnconditionalBranch => break starts.push(instruction.near_branch_target()),
                    _ => return None,
                }
            }
            leaf.0.push(start..decoder.ip());
        }
        Some(leaf)
    }

    pub fn holds(&self, address: u64) -> bool {
        self.0.iter().any(|stretch| stretch.contains(&address))
    }
}

fn is_frugal(instruction: &Instruction) -> bool {
    use Register::{R12, R13, R14, R15, RBP, RBX, RSP};
    let operands = (0..instruction.op_count()).map(|n| instruction.op_register(n));
    let mut named = operands.chain([instruction.memory_base(), instruction.memory_index()]);
    !named.any(|register| matches!(register.full_register(), RBX | RBP | RSP | R12 | R13 | R14 | R15))
        && instruction.mnemonic() != Mnemonic::Cpuid
        && (!instruction.is_stack_instruction() || instruction.flow_control() == FlowControl::Return)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `jz +1; ret`, then some code, then `ret`.
    fn branching_to(code: &[u8]) -> Option<Leaf> {
        Leaf::within(&[&[0x74, 1, 0xc3], code, &[0xc3, 0x53]].concat(), 0x1000, 0x1000)
    }

    #[test]
    fn every_path_counts() {
        let leaf = branching_to(&[0x48, 0xff, 0xc7]).unwrap();
        assert!(leaf.holds(0x1003) && leaf.holds(0x1006) && !leaf.holds(0x1007));
        // `push rax`, `inc bl`, `mov [rsp-8], eax`, `call`, `jmp rax`, `cpuid`, and a jump out of sight.
        let others: [&[u8]; 7] = [
            &[0x50],
            &[0xfe, 0xc3],
            &[0x89, 0x44, 0x24, 0xf8],
            &[0xe8, 0, 0, 0, 0],
            &[0xff, 0xe0],
            &[0x0f, 0xa2],
            &[0xeb, 0x70],
        ];
        assert!(others.iter().all(|code| branching_to(code).is_none()));
    }
}
