//! Making a delta of the process's state, and applying one.

use anyhow::{Context, Result, ensure};
use prost::Message;
use prost::bytes::Bytes;
use wire::delta::{Delta, Thread};
use wire::local::PublicKey;

use super::Known;
use crate::machine::{gate, sys};
use crate::memory::lines;
use crate::process::Process;
use crate::task::Task;

impl Task {
    /// Redacts the process, and begins a delta with all that does not depend on what the receiver has.
    pub(super) fn depart(&mut self, to: &str, cause: String) -> Result<Delta> {
        gate::prepare_to_move();
        self.process.memory.exclude_native_threads();
        self.process.memory.tidy();
        self.trace_departure();
        let mut registers = self.cpu.flatten();
        let heir = self.process.journey.heir.take();
        let (heir_here, heir_there) = if self.process.is_abroad() { (heir, None) } else { (None, heir) };
        let labelling = self.process.redact(to, heir_here.as_deref(), &mut registers)?;
        let threaded = self.process.is_threaded();
        let process = &mut *self.process;
        process.journey.epoch += 1;
        if process.memory.pages.is_some() {
            process.memory.collect_changes(process.journey.epoch, &process.busy_buffers())?;
        } else {
            process.memory.watch_writes()?;
        }
        let taint::Cpu { rip, fs_base, gs_base, .. } = self.cpu;
        let calls = std::mem::take(&mut self.calls);
        Ok(Delta {
            epoch: process.journey.epoch,
            cause,
            thread: Some(Thread {
                registers: Some(lines::pack(&registers)),
                rip,
                fs_base,
                gs_base,
                tid: self.tid,
                calls,
                studied: std::mem::take(&mut self.studied),
            }),
            labelling: Some(labelling),
            descriptors: process.descriptors.clone(),
            errand: process.journey.errand.take().filter(|_| !process.memory.is_twin),
            report: Some(std::mem::take(&mut process.journey.report)),
            threaded,
            heir: heir_there,
            ..Delta::default()
        })
    }

    /// Adds what has changed since the receiver last ran, and encodes the delta.
    pub(super) fn complete(&self, delta: &mut Delta, to: &str) -> Result<Bytes> {
        let process = &self.process;
        let known = process.journey.others[to];
        delta.base = known.epoch;
        delta.layout =
            (process.memory.mappings.version != known.layout_version).then(|| process.memory.layout());
        delta.pages = process.memory.changes_since(known.epoch)?;
        delta.keys = process.secrets.keys[known.keys..].iter().map(Message::encode_to_vec).collect();
        delta.monotonic = process.journey.monotonic(sys::now(libc::CLOCK_MONOTONIC));
        Ok(delta.encode_to_vec().into())
    }

    /// Takes the process over. Any error is fatal, so half a delta never runs.
    pub(super) fn arrive(&mut self, from: &str, mut delta: Delta) -> Result<()> {
        let process = &mut *self.process;
        let epoch = process.journey.epoch;
        // Home has run since its twin did, and only a new twin has seen the epoch that it arrives at.
        let fresh =
            delta.epoch > epoch || process.is_abroad() && delta.epoch == epoch && delta.pages.is_empty();
        ensure!(delta.base == epoch && fresh, "move {} follows {}, not {epoch}", delta.epoch, delta.base);
        let thread = delta.thread.take().context("the registers are missing")?;
        let mut registers = lines::unpack(&thread.registers.context("the registers are missing")?);

        process.take_memory(&mut delta, &mut registers)?;
        for key in delta.keys {
            process.secrets.keys.push(PublicKey::decode(&*key)?);
        }
        process.descriptors = delta.descriptors;
        let journey = &mut process.journey;
        (journey.epoch, journey.clock_floor) = (delta.epoch, delta.monotonic);
        if process.memory.is_twin {
            (journey.errand, journey.heir) = (delta.errand, delta.heir);
            journey.clock_offset = delta.monotonic.wrapping_sub(sys::now(libc::CLOCK_MONOTONIC));
            journey.threads_at_home = delta.threaded;
            self.tid = thread.tid;
        }
        self.cpu.unflatten(&registers);
        (self.cpu.rip, self.cpu.fs_base, self.cpu.gs_base) = (thread.rip, thread.fs_base, thread.gs_base);
        (self.calls, self.studied) = (thread.calls, thread.studied);
        self.hook_returns();
        self.agree_with(from);
        self.trace_arrival();
        Ok(())
    }

    /// Notes that another copy now has all that this one has.
    pub(super) fn agree_with(&mut self, other: &str) {
        let process = &mut *self.process;
        let known = Known {
            epoch: process.journey.epoch,
            layout_version: process.memory.mappings.version,
            keys: process.secrets.keys.len(),
            newest_file: process.memory.newest_file(),
        };
        process.journey.others.insert(other.to_owned(), known);
    }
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
            self.shortcuts.follow_layout(&mut self.memory);
        }
        self.memory.apply_changes(&delta.pages, delta.epoch, &self.busy_buffers())?;
        self.refill(delta.labelling.take().unwrap_or_default(), registers)
    }
}
