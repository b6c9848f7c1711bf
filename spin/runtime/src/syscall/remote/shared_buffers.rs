//! Public bytes that a call moves between a peer's resource and a shared mapping, which stays at home.
//! They travel beside the process, one piece a move.

use std::ops::Range;

use super::transfer;
use crate::guest::Task;
use crate::guest::files::Descriptor;
use crate::guest::served_call::Resolution;
use crate::memory::Span;
use crate::platform::sys::{Errno, Sys, subtract};
use crate::syscall::{Call, Outcome, deny};
use crate::visit;

/// At home: adds to a `Resolution` what the call will write, but the owner could not reach.
pub(super) fn stage(
    task: &mut Task,
    call: &Call,
    file: Option<&Descriptor>,
    moves: bool,
    resolution: &mut Resolution,
) -> Outcome<()> {
    let transfer = transfer::transfer(task, call).transpose()?.unwrap_or_default();
    if let Some(file) = file.filter(|_| !transfer.writes) {
        keep_out_of_shared_memory(task, &transfer.buffers, &file.secrets)?;
    }
    if !moves {
        return Ok(());
    }
    let memory = &task.process.memory;
    let touched = call.effects.reads.iter().chain(&call.effects.writes);
    let mut others = touched.flat_map(|range| subtract(range.clone(), transfer.buffers.iter().cloned()));
    let mut shared = transfer.piece(resolution.done);
    shared.retain(|part| transfer.writes && memory.is_shared(part));
    // A buffer may run on from a shared mapping into a private one.
    let has_labels = shared.iter().any(|part| !memory.is_public(part));
    if has_labels || others.any(|range| memory.is_shared(&range)) {
        let reason =
            "only public data can pass between shared memory and a peer; use private memory for the rest";
        visit::refuse(task, call.name(), reason);
        return Err(Errno::FAULT.into());
    }
    for part in shared {
        resolution.staged.push(Span { start: part.start, data: memory.bytes(&part)? });
    }
    Ok(())
}

pub(super) fn keep_out_of_shared_memory(
    task: &mut Task,
    buffers: &[Range<u64>],
    secrets: &[String],
) -> Outcome<()> {
    if secrets.is_empty() || !buffers.iter().any(|buffer| task.process.memory.is_shared(buffer)) {
        return Ok(());
    }
    let secrets = crate::secrets::describe(&task.process.view, secrets);
    Err(deny(task, format!("it would put bytes of {secrets} in shared memory")))
}

pub(super) fn bytes_or_staged(task: &Task, range: &Range<u64>, resolution: &Resolution) -> Sys<Vec<u8>> {
    if !task.process.memory.lacks_shared(range) {
        return task.process.memory.bytes(range);
    }
    let is_it = |span: &&Span| span.start == range.start && span.data.len() as u64 == range.end - range.start;
    Ok(resolution.staged.iter().find(is_it).ok_or(Errno::FAULT)?.data.clone())
}
