//! Telling a thread that waits for another by spinning from one that is at work.

use super::{Stepper, fetch};
use crate::cpu::Wiped;
use crate::operand::set_address;
use crate::rules::Propagation;
use crate::source::Source;
use crate::{Code, Cpu, Labels};
use iced_x86::{Instruction, OpKind, Register};

/// The most instructions that such a loop has. As many again are allowed for reaching it.
const LONGEST: usize = 48;

impl Stepper {
    /// Whether the program is in a loop that only another's write can end. The loop is run on a copy of the registers,
    /// and only while its inputs are public, so the answer shows no secret.
    pub fn is_spinning(&mut self, cpu: &Cpu, code: &impl Code, labels: &Labels) -> bool {
        let (Wiped(cpu), mut source) = (&mut Wiped(cpu.clone()), Source::new(code));
        let (mut start, mut uses_memory) = (None, false);
        for count in 1..=2 * LONGEST {
            let Ok(instruction) = fetch(&mut source, cpu.rip, labels) else { break };
            let rule = self.rule(&instruction);
            self.effect.load(&rule, cpu, labels);
            let inputs = rule.inputs().chain(rule.accesses.iter().map(|access| access.window));
            if !self.effect.union(inputs).is_public() || self.rehearse(instruction, &rule, cpu).is_none() {
                break;
            }
            uses_memory |= start.is_some() && !rule.accesses.is_empty();
            let state = Some((cpu.rip, cpu.gpr, cpu.rflags));
            if count == LONGEST {
                start = state;
            } else if start == state {
                return uses_memory;
            }
        }
        false
    }

    /// Runs an instruction, unless it would change anything but general registers and flags. A store goes to a copy of
    /// its word, and must leave that as it was, as a try for a lock that is taken does.
    fn rehearse(&mut self, mut instruction: Instruction, rule: &Propagation, cpu: &mut Cpu) -> Option<()> {
        let is_explicit = instruction.op_kinds().any(|kind| kind == OpKind::Memory);
        let (mut word, mut copy) = ([0; 8], 0);
        match rule.accesses[..] {
            _ if rule.vectors || rule.special.is_some() => return None,
            _ if rule.accesses.iter().all(|access| !access.stores) => {}
            [access] if is_explicit => {
                for (byte, address) in
                    word.get_mut(..access.window.len())?.iter_mut().zip(self.effect.addresses[0]..)
                {
                    *byte = self.bare.load_byte(address, cpu).ok()?;
                }
                copy = u64::from_le_bytes(word);
                set_address(&mut instruction, Register::None, (&raw mut copy).expose_provenance() as i64);
                instruction.set_memory_displ_size(8);
            }
            _ => return None,
        }
        self.bare.execute(&instruction, rule.gprs, false, cpu).ok()?;
        (copy.to_le_bytes() == word).then_some(())
    }
}
