//! Making a delta of the process's state, and applying one.

use anyhow::{Context, Result, ensure};
use prost::Message;
use prost::bytes::Bytes;
use wire::delta::{Delta, Thread};
use wire::local::PublicKey;

use crate::guest::migration::Known;
use crate::guest::{Process, Task};
use crate::memory::lines;
use crate::platform::{sys, tcb};
use crate::trace;

/// Redacts the process, and begins a delta with all that does not depend on what the receiver has.
pub(super) fn depart(task: &mut Task, to: &str, cause: String) -> Result<Delta> {
    tcb::prepare_to_move();
    task.process.memory.exclude_native_threads();
    task.process.memory.tidy();
    trace::departure(task);
    let mut registers = task.cpu.flatten();
    let recipient = task.process.migration.recipient.take();
    let (recipient_here, recipient_there) =
        if task.process.is_abroad() { (recipient, None) } else { (None, recipient) };
    let labelling = task.process.redact(to, recipient_here.as_deref(), &mut registers)?;
    let threaded = task.process.is_threaded();
    let process = &mut *task.process;
    process.migration.epoch += 1;
    if process.memory.pages.is_some() {
        process.memory.collect_changes(process.migration.epoch, &process.busy_buffers())?;
    } else {
        process.memory.watch_writes()?;
    }
    let taint::Cpu { rip, fs_base, gs_base, .. } = task.cpu;
    let calls = std::mem::take(&mut task.calls);
    Ok(Delta {
        epoch: process.migration.epoch,
        cause,
        thread: Some(Thread {
            registers: Some(lines::pack(&registers)),
            rip,
            fs_base,
            gs_base,
            tid: task.tid,
            calls,
            studied: std::mem::take(&mut task.studied),
        }),
        labelling: Some(labelling),
        descriptors: process.descriptors.clone(),
        resolution: process.migration.resolution.take().filter(|_| !process.memory.is_twin),
        report: Some(std::mem::take(&mut process.migration.report)),
        threaded,
        recipient: recipient_there,
        ..Delta::default()
    })
}

/// Adds what has changed since the receiver last ran, and encodes the delta.
pub(super) fn complete(task: &Task, delta: &mut Delta, to: &str) -> Result<Bytes> {
    let process = &task.process;
    let known = process.migration.others[to];
    delta.base = known.epoch;
    delta.layout = (process.memory.mappings.version != known.layout_version).then(|| process.memory.layout());
    delta.pages = process.memory.changes_since(known.epoch)?;
    delta.keys = process.secrets.keys[known.keys..].iter().map(Message::encode_to_vec).collect();
    delta.monotonic = process.migration.monotonic(sys::now(libc::CLOCK_MONOTONIC));
    Ok(delta.encode_to_vec().into())
}

/// Takes the process over. Any error is fatal, so half a delta never runs.
pub(super) fn arrive(task: &mut Task, from: &str, mut delta: Delta) -> Result<()> {
    let process = &mut *task.process;
    let epoch = process.migration.epoch;
    // Home has run since its twin did, and only a new twin has seen the epoch that it arrives at.
    let fresh = delta.epoch > epoch || process.is_abroad() && delta.epoch == epoch && delta.pages.is_empty();
    ensure!(delta.base == epoch && fresh, "move {} follows {}, not {epoch}", delta.epoch, delta.base);
    let thread = delta.thread.take().context("the registers are missing")?;
    let mut registers = lines::unpack(&thread.registers.context("the registers are missing")?);

    process.take_memory(&mut delta, &mut registers)?;
    for key in delta.keys {
        process.secrets.keys.push(PublicKey::decode(&*key)?);
    }
    process.descriptors = delta.descriptors;
    let migration = &mut process.migration;
    (migration.epoch, migration.clock_floor) = (delta.epoch, delta.monotonic);
    if process.memory.is_twin {
        (migration.resolution, migration.recipient) = (delta.resolution, delta.recipient);
        migration.clock_offset = delta.monotonic.wrapping_sub(sys::now(libc::CLOCK_MONOTONIC));
        migration.threads_at_home = delta.threaded;
        task.tid = thread.tid;
    }
    task.cpu.unflatten(&registers);
    (task.cpu.rip, task.cpu.fs_base, task.cpu.gs_base) = (thread.rip, thread.fs_base, thread.gs_base);
    (task.calls, task.studied) = (thread.calls, thread.studied);
    task.hook_returns();
    agree_with(task, from);
    trace::arrival(task);
    Ok(())
}

/// Notes that another copy now has all that this one has.
pub(super) fn agree_with(task: &mut Task, other: &str) {
    let process = &mut *task.process;
    let known = Known {
        epoch: process.migration.epoch,
        layout_version: process.memory.mappings.version,
        keys: process.secrets.keys.len(),
        newest_file: process.memory.newest_file(),
    };
    process.migration.others.insert(other.to_owned(), known);
}

impl Process {
    /// Applies a delta's mappings, pages and labels.
    pub(super) fn take_memory(
        &mut self,
        delta: &mut Delta,
        registers: &mut [u8; taint::regs::BYTES],
    ) -> Result<()> {
        if let Some(layout) = &delta.layout {
            self.memory.adopt_layout(layout)?;
            self.stubs.follow_layout(&mut self.memory);
        }
        self.memory.apply_changes(&delta.pages, delta.epoch, &self.busy_buffers())?;
        self.refill(delta.labelling.take().unwrap_or_default(), registers)
    }
}
