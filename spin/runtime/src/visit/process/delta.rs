//! Making a delta of the process's state, and applying one.

use std::collections::BTreeMap;
use std::mem::take;

use anyhow::{Context, Result, ensure};
use prost::Message;
use prost::bytes::Bytes;
use taint::layout::PROGRAM_END;
use wire::delta::{Delta, Descriptor};
use wire::local::PublicKey;

use super::resident;
use crate::codec::Wire;
use crate::events::{Event, announce};
use crate::guest::migration::Known;
use crate::guest::migration::report::Report;
use crate::guest::migration::withheld::Public;
use crate::guest::open_call::OpenCall;
use crate::guest::role::{Home, Role};
use crate::guest::study::StudiedCall;
use crate::guest::{Process, Task};
use crate::memory::watch;
use crate::platform::erasing::traceless;
use crate::platform::{sys, tcb};

/// In nanoseconds: how often home looks for a debugger's writes. A twin cannot be debugged.
const SCAN_PERIOD: u64 = 50_000_000;

/// Redacts the process, and begins a delta with all that does not depend on what the receiver has.
pub(super) fn depart(
    task: &mut Task,
    to: &str,
    cause: String,
    recipient: Option<&str>,
    plants: bool,
) -> Result<Delta> {
    ensure!(!task.must_hide_from(to), "the process would leave during a call that has branched on a secret");
    tcb::prepare_to_move();
    task.process.memory.exclude_native_threads();
    task.process.memory.tidy();
    announce(task, Event::Departing);
    let mut registers = traceless(|| Box::new(task.cpu.flatten()));
    traceless(|| find_withheld(&mut task.process, &registers, plants))?;
    let heaps = resident::pack(&mut task.process)?;
    let mut labelling = traceless(|| task.process.redact(to, recipient, &mut registers))?;
    let threaded = task.process.is_threaded();
    let process = &mut *task.process;
    process.migration.epoch += 1;
    let (is_first, memory) = (process.memory.pages.is_none(), &mut process.memory);
    let written = if is_first { memory.watch_writes(Some(SCAN_PERIOD))? } else { memory.written_pages()? };
    resident::leave(process, heaps, &written, &mut labelling, &mut registers)?;
    process.migration.call_inputs.clear();
    if !is_first {
        process.memory.collect_changes(&written, process.migration.epoch, &process.busy_buffers())?;
    }
    Ok(Delta {
        epoch: process.migration.epoch,
        descriptors: descriptors(process),
        cause,
        thread: Some(task.save(&registers)),
        labelling: Some(labelling),
        threaded,
        ..Delta::default()
    })
}

pub(super) type Descriptors = BTreeMap<i32, Descriptor>;

pub(super) fn descriptors(process: &Process) -> Descriptors {
    process.files.descriptors.iter().map(|(&fd, file)| (fd, file.to_wire())).collect()
}

pub(super) fn adopt_descriptors(process: &mut Process, descriptors: Descriptors) -> Result<()> {
    let descriptors = descriptors.into_iter().map(|(fd, file)| Ok((fd, Wire::from_wire(file)?)));
    process.files.descriptors = descriptors.collect::<Result<_>>()?;
    Ok(())
}

/// In a twin: what home has yet to be told.
pub(super) fn take_report(process: &mut Process) -> wire::delta::Report {
    let deferred = take(&mut process.migration.deferred);
    Report { deferred, ..take(&mut process.role.twin().report) }.to_wire()
}

/// At home: looks for the program's arguments and variables in all that the move will send.
fn find_withheld(process: &mut Process, registers: &[u8; taint::regs::BYTES], plants: bool) -> Result<()> {
    let busy = process.busy_buffers();
    let Process { memory, role, .. } = process;
    if let Some(Home { withheld, .. }) = role.if_home_mut() {
        let stretches = if plants || memory.pages.is_none() {
            withheld.all_memory(memory).context(watch::NEEDS)?
        } else if withheld.is_searching() {
            memory.changed_lines(&busy)?
        } else {
            Vec::new()
        };
        withheld.search(&Public { memory, registers }, stretches);
    }
    Ok(())
}

/// Adds what has changed since the receiver last ran, and encodes the delta.
pub(super) fn complete(task: &Task, delta: &mut Delta, known: Known) -> Result<Bytes> {
    let process = &task.process;
    delta.base = known.epoch;
    delta.layout = (process.memory.mappings.version != known.layout_version).then(|| process.memory.layout());
    delta.pages = process.memory.changes_since(known.epoch)?;
    delta.keys = process.secrets.keys[known.keys..].iter().map(Message::encode_to_vec).collect();
    delta.monotonic = process.migration.monotonic(sys::now(libc::CLOCK_MONOTONIC));
    Ok(delta.encode_to_vec().into())
}

/// A delta that has been received. The calls and the report, which home vets as values, have been taken out of it.
pub(super) struct Arrival {
    pub delta: Delta,
    pub calls: Vec<OpenCall>,
    pub studied: Vec<StudiedCall>,
    pub report: Report,
}

impl Arrival {
    pub fn new(mut delta: Delta) -> Result<Arrival> {
        let thread = delta.thread.as_mut().context("the registers are missing")?;
        let is_frame = |call: &OpenCall| call.entry.max(call.sp) < PROGRAM_END && call.lowest_sp <= call.sp;
        let calls = Vec::from_wire(take(&mut thread.calls)).ok().filter(|calls| calls.iter().all(is_frame));
        Ok(Arrival {
            calls: calls.context("an open call is malformed")?,
            studied: Wire::from_wire(take(&mut thread.studied)).context("a studied call is malformed")?,
            report: Wire::from_wire(delta.report.take().unwrap_or_default())?,
            delta,
        })
    }
}

/// Takes the process over. Any error is fatal, so half a delta never runs.
pub(super) fn arrive(task: &mut Task, from: &str, arrival: Arrival) -> Result<Report> {
    let Arrival { mut delta, calls, studied, report } = arrival;
    let process = &mut *task.process;
    let epoch = process.migration.epoch;
    // Home has run since its twin did, and only a new twin has seen the epoch that it arrives at.
    let fresh = delta.epoch > epoch || process.is_abroad() && delta.epoch == epoch && delta.pages.is_empty();
    ensure!(delta.base == epoch && fresh, "move {} follows {}, not {epoch}", delta.epoch, delta.base);
    let thread = delta.thread.take().context("the registers are missing")?;
    let refill = |process: &mut Process, registers: &mut _| take_memory(process, &mut delta, registers);
    traceless(|| task.restore(thread, (calls, studied), refill))?;

    let process = &mut *task.process;
    let memory = &process.memory;
    // An open call's summary came with its file.
    let needed = memory.labels().admitted().iter().copied().chain(task.calls.iter().map(|call| call.entry));
    needed.for_each(|address| memory.require_files(&sys::extent(address, 1)));
    for key in delta.keys {
        process.secrets.keys.push(PublicKey::decode(&*key)?);
    }
    adopt_descriptors(process, delta.descriptors)?;
    let migration = &mut process.migration;
    (migration.epoch, migration.clock_floor) = (delta.epoch, delta.monotonic);
    if let Role::Twin(twin) = &mut process.role {
        (migration.resolution, twin.home_has_threads) = (Wire::from_wire(delta.resolution)?, delta.threaded);
        (twin.has_acted, twin.has_sent_errand, twin.yields) = Default::default();
        migration.clock_offset = delta.monotonic.wrapping_sub(sys::now(libc::CLOCK_MONOTONIC));
    }
    agree_with(task, from);
    announce(task, Event::Arrived);
    Ok(report)
}

/// Notes that another copy now has all that this one has.
pub(super) fn agree_with(task: &mut Task, other: &str) {
    let process = &mut *task.process;
    let known = Known {
        epoch: process.migration.epoch,
        layout_version: process.memory.mappings.version,
        keys: process.secrets.keys.len(),
        newest_file: process.memory.newest_file(),
        is_inherited: false,
    };
    match &mut process.role {
        Role::Home(home) => home.peers.get(other).twin = Some(known),
        Role::Twin(twin) => twin.home = known,
    }
}

/// Applies a delta's mappings, pages and labels.
pub(super) fn take_memory(
    process: &mut Process,
    delta: &mut Delta,
    registers: &mut [u8; taint::regs::BYTES],
) -> Result<()> {
    if let Some(layout) = &delta.layout {
        process.memory.adopt_layout(layout)?;
        process.stubs.follow_layout(&mut process.memory);
    }
    process.memory.apply_changes(&delta.pages, delta.epoch, &process.busy_buffers())?;
    process.refill(delta.labelling.take().unwrap_or_default(), registers)
}
