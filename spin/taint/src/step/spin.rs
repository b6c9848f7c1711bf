//! Telling a thread that waits for another by spinning from one that is at work.

use super::{Stepper, fetch};
use crate::cpu::Wiped;
use crate::operand::set_address;
use crate::rules::Propagation;
use crate::source::Source;
use crate::{Code, Cpu, Labels, regs};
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
            if count == LONGEST {
                start = Some(public_state(cpu, labels));
            } else if start.as_ref().is_some_and(|start| *start == public_state(cpu, labels)) {
                return uses_memory;
            }
        }
        false
    }

    /// Runs an instruction, unless it would change anything but general registers and flags. So a store must leave its
    /// word as it was, as a try for a lock that is taken does, or a call that is made again.
    fn rehearse(&mut self, mut instruction: Instruction, rule: &Propagation, cpu: &mut Cpu) -> Option<()> {
        if rule.vectors || rule.special.is_some() {
            return None;
        }
        let Some((access, address)) = self.effect.stores(rule).next() else {
            return self.bare.execute(&instruction, rule.gprs, false, cpu).ok();
        };
        let mut bytes = [0; size_of::<u64>()];
        for (byte, offset) in bytes.get_mut(..access.window.len())?.iter_mut().zip(0..) {
            *byte = self.bare.load_byte(address.wrapping_add(offset), cpu).ok()?;
        }
        let word = u64::from_le_bytes(bytes);
        let mut stored = word;
        if instruction.stack_pointer_increment() == -8 {
            // No other thread uses what is pushed, so that can be put back.
            self.bare.execute(&instruction, rule.gprs, false, cpu).ok()?;
            stored = self.bare.load(address, cpu).ok()?;
            self.bare.store(address, word, cpu).ok()?;
        } else if rule.accesses.len() == 1 && instruction.op_kinds().any(|kind| kind == OpKind::Memory) {
            set_address(&mut instruction, Register::None, (&raw mut stored).expose_provenance() as i64);
            instruction.set_memory_displ_size(8);
            self.bare.execute(&instruction, rule.gprs, false, cpu).ok()?;
        } else {
            return None;
        }
        (stored == word).then_some(())
    }
}

/// The place in the program, and the public bytes of the general registers and flags.
fn public_state(cpu: &Cpu, labels: &Labels) -> (u64, Vec<u8>) {
    let flat = Wiped(cpu.flatten());
    let public = regs::GPRS.chain(regs::STATUS_FLAGS).filter(|&place| labels.get(place).is_public());
    (cpu.rip, public.map(|place| flat.0[regs::offsets(place..place + 1).start]).collect())
}
