//! Keeping what is in a resident heap, labelled or not, out of system calls.

use crate::guest::Task;
use crate::memory::heap::Place;
use crate::summaries::current_heap;
use crate::syscall::{Call, Outcome, deny};

/// Only the functions that allocate from such a heap may pass its bytes on, and only where it is.
pub fn refuse_resident_input(task: &mut Task, call: &Call) -> Outcome<()> {
    let memory = &task.process.memory;
    let is_closed = |&heap: &usize| match memory.heaps[heap].place {
        Place::Everywhere => false,
        Place::Here(_) => current_heap(task) != Some(heap),
        Place::Away(_) => true,
    };
    let mut heaps = call.effects.reads.iter().filter_map(|buffer| memory.heap_at(buffer));
    let Some(heap) = heaps.find(is_closed) else { return Ok(()) };
    let summary = &memory.heaps[heap].summary;
    let reason = format!(
        "it would let out bytes of the resident heap of {summary}; copy them out, and release the copy"
    );
    Err(deny(task, call.name(), reason))
}
