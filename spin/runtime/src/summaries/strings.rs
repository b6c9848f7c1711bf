//! Restarting a string function that has touched a guarded page. See [the thunks](crate::guest::sites::thunks).

use taint::regs::RSP;

use crate::guest::Task;
use crate::guest::sites::thunks::{INNER, SAVED};

/// How deep in its own frames a routine may be when it faults. Less than a signal frame.
const SEARCHED_WORDS: u64 = 64;

/// If native code touched a guarded page from inside a string function, goes back to its entry, and gives its caller.
pub fn restart_string_function(task: &mut Task) -> Option<u64> {
    let (memory, thunks) = (&task.process.memory, &task.process.sites.thunks);
    let (stack, _) = memory.mappings.at(task.sp())?;
    let mut words = [0u64; SEARCHED_WORDS as usize];
    let words = &mut words[..SEARCHED_WORDS.min((stack.end - task.sp()) / 8) as usize];
    memory.read(task.sp(), bytemuck::cast_slice_mut(words)).ok()?;
    // One routine may call another. The outermost starts again.
    let index = words.iter().rposition(|word| thunks.by_return.contains_key(word))?;
    let slot = task.sp() + 8 * index as u64;
    let saved = memory.load::<[u64; SAVED.len()]>(slot + 8).ok()?;
    let end = slot + 8 + size_of_val(&saved) as u64;
    if saved[0] != slot + 16 || !memory.is_public(&(slot..end)) {
        return None;
    }
    SAVED.iter().rev().zip(saved).for_each(|(&register, value)| task.cpu.gpr[register] = value);
    task.cpu.gpr[RSP] = slot;
    task.cpu.rip = thunks.by_return[&words[index]].entry + INNER;
    memory.load(end).ok()
}
