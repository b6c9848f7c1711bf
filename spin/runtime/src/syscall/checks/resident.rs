//! Keeping what is in a resident heap, labelled or not, out of system calls, and other domains' secrets out of it.

use crate::guest::Task;
use crate::memory::heap::Place;
use crate::secrets::Class;
use crate::summaries::current_heap;
use crate::syscall::{Call, Outcome, deny};

/// Only the functions that allocate from such a heap may pass its bytes on, and only where it is.
pub fn refuse_resident_input(task: &mut Task, call: &Call) -> Outcome<()> {
    let memory = &task.process.memory;
    if let Some(heap) = call.remapped().iter().find_map(|pages| memory.heap_at(pages)) {
        let summary = &memory.heaps[heap].summary;
        let reason = format!(
            "it would change pages of the resident heap of {summary}; give the function that allocates them `resident: false`"
        );
        return Err(deny(task, reason));
    }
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
    Err(deny(task, reason))
}

/// Why the process may not have a secret here: a library would copy it by branching to a heap that is not its readers'.
pub fn heap_objection(task: &Task, secret: &str) -> Option<String> {
    let (memory, view) = (&task.process.memory, &task.process.view);
    view.releases(secret).find_map(|summary| {
        let Class { holder, lost, .. } = task.process.class_of_heap(memory.heap_of(&summary.name)?)?;
        (!lost && !view.secrets.get(secret)?.readers.contains(holder)).then(|| {
            format!(
                "secret \"{secret}\" lists {}, whose resident heap this process keeps with {holder}; give each owner a process of its own",
                summary.name
            )
        })
    })
}
