//! Taking labelled bytes out of a process that leaves, and putting them back when it arrives.
//!
//! On arrival a domain fills every hole that it holds the bytes for, so on leaving it can replace
//! its snapshot whole. Whether any value changed meanwhile never shows.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use prost::Message;
use taint::{Label, Run, regs};
use wire::delta::{self, Class, Labelling, Snapshot, Span};

use crate::machine::sys::extent;
use crate::process::Process;
use crate::secrets::{may_read, origin, origin_place};
use crate::spry;

type Registers = [u8; regs::BYTES];

impl Process {
    /// Leaves memory and `registers` with zeroes for labelled bytes, and with no labels. Bytes that
    /// the destination may read go along in the result; the others stay in `secrets.held`.
    pub(super) fn redact(&mut self, to: &str, registers: &mut Registers) -> Result<Labelling> {
        let (mut labelling, mut carried, mut held) =
            (Labelling::default(), Snapshot::default(), Snapshot::default());
        for run in self.memory.labels().all_runs() {
            let mut entry = delta::Run { place: run.start, length: run.length, ..delta::Run::default() };
            let class = if let Some(class) = self.secrets.class(&run) {
                entry.shift = origin_place(run.origin).wrapping_sub(run.start) as i64;
                class.clone()
            } else {
                let secrets = self.secrets.names(run.label);
                entry.carried = may_read(&self.view, to, &secrets);
                let (snapshot, holder) =
                    if entry.carried { (&mut carried, to) } else { (&mut held, &*self.view.domain) };
                snapshot.spans.push(Span { start: run.start, data: self.take(run.places(), registers)? });
                Class { secrets, holder: holder.to_owned() }
            };
            entry.class = labelling.classes.iter().position(|known| *known == class).unwrap_or_else(|| {
                labelling.classes.push(class);
                labelling.classes.len() - 1
            }) as u32;
            labelling.runs.push(entry);
            self.memory.clear_labels(run.places());
        }
        self.secrets.held = Some(held);
        Ok(Labelling { carried: Some(carried), ..labelling })
    }

    pub(super) fn refill(&mut self, labelling: Labelling, registers: &mut Registers) -> Result<()> {
        let (mut held, carried) = (self.secrets.held.take(), labelling.carried.unwrap_or_default());
        for run in labelling.runs {
            let class = labelling.classes.get(run.class as usize).context("a label has no class")?;
            let (places, source) = (extent(run.place, run.length), run.place.wrapping_add_signed(run.shift));
            let exists = if is_register(&places) {
                places.end <= regs::ALL.end
            } else {
                self.memory.mappings.covers(&places)
            };
            ensure!(exists && source == origin_place(source), "a label is on memory that does not exist");
            if class.holder != self.view.domain {
                let origin = origin(run.class, source);
                self.memory.labels_mut().set(Run {
                    start: run.place,
                    length: run.length,
                    label: Label::FOREIGN,
                    origin,
                });
                continue;
            }
            let snapshot = match &mut held {
                _ if run.carried => &carried,
                Some(held) => held,
                None => held.insert(Snapshot::decode(&*spry::fetch_snapshot()?)?),
            };
            let label = self.secrets.label(&class.secrets).filter(|label| !label.is_public());
            self.label(places.clone(), label.context("it brings a secret that this domain may not read")?);
            let bytes = gather(snapshot, extent(source, run.length))
                .context("the vault lacks bytes that it should hold")?;
            match is_register(&places) {
                true => registers[regs::offsets(places)].copy_from_slice(&bytes),
                false => self.memory.poke(places.start, &bytes)?,
            }
        }
        self.secrets.classes = labelling.classes;
        Ok(())
    }

    /// Gives the bytes at some places, and leaves zeroes.
    fn take(&self, places: Range<u64>, registers: &mut Registers) -> Result<Vec<u8>> {
        let mut bytes = vec![0; (places.end - places.start) as usize];
        if is_register(&places) {
            registers[regs::offsets(places)].swap_with_slice(&mut bytes);
        } else {
            self.memory.peek(places.start, &mut bytes)?;
            self.memory.poke(places.start, &vec![0; bytes.len()])?;
        }
        Ok(bytes)
    }
}

fn is_register(places: &Range<u64>) -> bool {
    places.start >= regs::ALL.start
}

/// The bytes that a snapshot has for a range, if it has them all.
fn gather(snapshot: &Snapshot, wanted: Range<u64>) -> Option<Vec<u8>> {
    let first = snapshot.spans.partition_point(|span| span.start <= wanted.start).checked_sub(1)?;
    let (mut bytes, length) = (Vec::new(), (wanted.end - wanted.start) as usize);
    for span in &snapshot.spans[first..] {
        let skipped = (wanted.start + bytes.len() as u64).checked_sub(span.start)?;
        let rest = span.data.get(skipped as usize..)?;
        bytes.extend_from_slice(&rest[..rest.len().min(length - bytes.len())]);
        if bytes.len() == length {
            return Some(bytes);
        }
    }
    None
}
