//! What home demands of a delta before it applies any of it.
//!
//! A twin may change registers, writable and anonymous memory, labels, and the files that its own Spry
//! has open. Everything else must come back as it left. No message here quotes the delta's text.

mod labels;
#[cfg(test)]
mod tests;

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use prost::Message;
use prost::bytes::Bytes;
use taint::layout::PROGRAM_END;
use wire::delta::{Delta, Descriptor, Errand, Thread};
use wire::local::PublicKey;

use super::delta::{Arrival, Descriptors};
use crate::codec::Wire;
use crate::guest::Process;
use crate::guest::migration::report::Report;
use crate::guest::served_call::Deferred;
use crate::memory::lines;
use crate::platform::sys::{self, extent};

/// A twin's clock is set from home's, so only drift can put it ahead.
const MOST_NANOSECONDS_AHEAD: u64 = 3600 * 1_000_000_000;

/// A process that has left home for a twin.
struct Visit<'a> {
    process: &'a Process,
    peer: &'a str,
    sent: &'a Delta,
}

impl Process {
    /// Takes the delta with which `peer` answers `sent`.
    pub(super) fn vet(&self, peer: &str, sent: &Delta, delta: Delta) -> Result<Arrival> {
        Visit { process: self, peer, sent }.arrival(delta)
    }

    /// The same for an errand, which may change only descriptors. Its call is judged as any of the program's is.
    pub(super) fn vet_errand(
        &self,
        peer: &str,
        sent: &Delta,
        mut delta: Delta,
    ) -> Result<(Errand, Descriptors, Report)> {
        let visit = Visit { process: self, peer, sent };
        visit.descriptors(&delta)?;
        let mut report = Wire::from_wire(delta.report.take().unwrap_or_default())?;
        visit.report(&delta, &report)?;
        make_printable(&mut report);
        let (errand, descriptors) =
            (delta.errand.take().unwrap_or_default(), std::mem::take(&mut delta.descriptors));
        ensure!(delta == Delta::default(), "it has fields that no errand has");
        Ok((errand, descriptors, report))
    }
}

pub(super) fn decode(bytes: &Bytes) -> Result<Delta> {
    let delta = Delta::decode(bytes.clone()).context("it is not a delta")?;
    ensure!(delta.encoded_len() == bytes.len(), "it has fields that no delta has");
    Ok(delta)
}

impl Visit<'_> {
    fn arrival(&self, delta: Delta) -> Result<Arrival> {
        let (base, epoch) = (self.sent.epoch, delta.epoch);
        ensure!((delta.base, epoch) == (base, base + 1), "move {epoch} does not follow move {base}");
        let now = self.process.migration.monotonic(sys::now(libc::CLOCK_MONOTONIC));
        let times = self.sent.monotonic..now + MOST_NANOSECONDS_AHEAD;
        ensure!(times.contains(&delta.monotonic), "its clock has jumped");
        ensure!(
            delta.resolution.is_none() && delta.recipient.is_none() && delta.child.is_none(),
            "it gives orders that only home gives"
        );
        let memory = &self.process.memory;
        delta.layout.as_ref().map(|layout| memory.vet_layout(layout)).transpose()?;
        memory.vet_changes(&delta.pages)?;
        self.labelling(delta.labelling.as_ref().context("the labels are missing")?)?;
        self.descriptors(&delta)?;
        delta.keys.iter().try_for_each(|key| self.key(key))?;
        let mut arrival = Arrival::new(delta)?;
        self.thread(&arrival)?;
        self.report(&arrival.delta, &arrival.report)?;
        make_printable(&mut arrival.report);
        Ok(arrival)
    }

    fn thread(&self, Arrival { delta, calls, studied, report }: &Arrival) -> Result<()> {
        let thread: &Thread = delta.thread.as_ref().context("the registers are missing")?;
        ensure!(
            thread.registers.as_ref().is_some_and(|it| lines::is_packed(it, taint::regs::BYTES)),
            "the registers are malformed"
        );
        ensure!(
            self.sent.thread.as_ref().is_some_and(|sent| sent.tid == thread.tid),
            "it changes the thread's identity"
        );
        // The program's own wild jump comes home as a fault.
        let faults = report.fault.is_some();
        ensure!(thread.rip < PROGRAM_END || faults, "it would resume outside the program's memory");
        let is_canonical = |base: u64| matches!(base as i64 >> 47, 0 | -1);
        ensure!(is_canonical(thread.fs_base) && is_canonical(thread.gs_base), "a segment base is invalid");
        let is_short = |output: &Range<u64>| output.end - output.start <= labels::MOST_LABELLED;
        ensure!(calls.iter().flat_map(|call| &call.derived).all(is_short), "an open call is malformed");
        ensure!(
            studied.iter().all(|call| self.process.study.is_on() && call.entry.max(call.sp) < PROGRAM_END),
            "a studied call is malformed"
        );
        Ok(())
    }

    /// A twin may open the one file that home reserved a number for, and set flags on its own.
    fn descriptors(&self, delta: &Delta) -> Result<()> {
        let reserved = self.sent.resolution.as_ref().and_then(|resolution| resolution.reserved);
        for (fd, old) in &self.sent.descriptors {
            let new = delta.descriptors.get(fd).with_context(|| format!("it drops descriptor {fd}"))?;
            let allowed = Descriptor { flags: new.flags, listening: new.listening, ..old.clone() };
            let expected = if old.owner == self.peer { &allowed } else { old };
            let reopened = reserved.is_some_and(|it| (it.replaces, it.handle) == (Some(*fd), new.handle))
                && (&new.owner, &new.path, &new.forwarding) == (&old.owner, &old.path, &old.forwarding);
            ensure!(new == expected || reopened, "it changes descriptor {fd}");
        }
        for (fd, new) in delta.descriptors.iter().filter(|(fd, _)| !self.sent.descriptors.contains_key(fd)) {
            ensure!(
                reserved.is_some_and(|it| (it.replaces.unwrap_or(it.fd), it.handle) == (*fd, new.handle))
                    && new.owner == self.peer
                    && new.forwarding.is_none()
                    && (new.path.is_empty() || is_path(&new.path)),
                "it adds descriptor {fd}, which home did not ask for"
            );
        }
        Ok(())
    }

    /// A key's public parts lose their labels, so only a reader of the secret may say what they are.
    fn key(&self, bytes: &[u8]) -> Result<()> {
        let key = PublicKey::decode(bytes).ok().filter(|key| key.public.len() == key.skeleton.len());
        let secret = self.process.view.secrets.get(&key.context("a public key is malformed")?.secret);
        ensure!(
            secret.is_none_or(|secret| secret.readers.contains(self.peer)),
            "it describes a key that {} may not read",
            self.peer
        );
        Ok(())
    }

    fn report(&self, delta: &Delta, report: &Report) -> Result<()> {
        if let Some(wanted) = &report.wanted {
            let mut classes = delta.labelling.iter().flat_map(|labelling| &labelling.classes);
            ensure!(
                wanted.reader == self.peer
                    && classes.any(|class| !class.is_unlabelled()
                        && class.holder == wanted.holder
                        && class.lost == wanted.lost),
                "it asks for bytes that no one holds, or for another reader"
            );
        }
        let Deferred { touched, directory, shared, stall: _, wakes, closed } = &report.deferred;
        ensure!(
            wakes.iter().all(|&word| word < PROGRAM_END),
            "it wakes a thread outside the program's memory"
        );
        let is_its_own = |fd| delta.descriptors.get(fd).is_none_or(|file| file.owner == self.peer);
        ensure!(touched.iter().all(is_its_own), "it has used a descriptor that is not its own");
        let is_open = |fd| delta.descriptors.contains_key(fd) && is_its_own(fd);
        ensure!(closed.iter().all(is_open), "it has closed a descriptor that is not its own");
        ensure!(directory.as_deref().is_none_or(is_path), "the working directory is not an absolute path");
        let is_shared = |range: Range<u64>| range.is_empty() || self.process.memory.is_shared(&range);
        ensure!(
            shared.iter().all(|span| is_shared(extent(span.start, span.data.len() as u64))),
            "what it read into shared memory is not there"
        );
        Ok(())
    }
}

fn is_path(path: &[u8]) -> bool {
    path.starts_with(b"/") && !path.contains(&0)
}

/// These go to the program's standard error, where they must not pass for other lines.
fn make_printable(report: &mut Report) {
    let refusals = report.refusals.iter_mut().flat_map(|refusal| [&mut refusal.call, &mut refusal.reason]);
    refusals.chain(&mut report.stop).for_each(|text| *text = text.replace(char::is_control, "?"));
}
