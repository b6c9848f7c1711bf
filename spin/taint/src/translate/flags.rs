//! Finds where the program's status flags are dead, so that checks may use `cmp`.

use super::cache::Cache;
use crate::Code;
use crate::rules::{is_conditional_on_count, undefined_flags};
use crate::source::Source;
use iced_x86::{FlowControl, Instruction, RflagsBits};

/// A set of [`RflagsBits`].
pub type Flags = u32;

pub const ALL: Flags =
    RflagsBits::CF | RflagsBits::PF | RflagsBits::AF | RflagsBits::ZF | RflagsBits::SF | RflagsBits::OF;
const LOOKAHEAD: usize = 24;

/// The flags that matter before an instruction, given those that matter after it.
pub fn live_before(instruction: &Instruction, after: Flags) -> Flags {
    (after & !overwritten(instruction) | instruction.rflags_read()) & ALL
}

fn overwritten(instruction: &Instruction) -> Flags {
    if is_conditional_on_count(instruction) {
        0
    } else {
        instruction.rflags_modified() & !undefined_flags(instruction)
    }
}

/// The flags that may matter at `address`, from a short look at the code that is sure to follow.
pub fn live_at(mut address: u64, source: &mut Source<impl Code>, cache: &mut Cache) -> Flags {
    let (mut live, mut undecided) = (0, ALL);
    for _ in 0..LOOKAHEAD {
        let Ok(instruction) = source.decode(address) else { break };
        if source.is_volatile(&instruction) {
            break;
        }
        cache.depend_on(address..instruction.next_ip());
        address = match instruction.flow_control() {
            FlowControl::Next => instruction.next_ip(),
            _ if instruction.is_jmp_short_or_near() || instruction.is_call_near() => {
                instruction.near_branch_target()
            }
            _ => break,
        };
        live |= instruction.rflags_read() & undecided;
        undecided &= !overwritten(&instruction);
        if undecided == 0 {
            break;
        }
    }
    live | undecided
}
