//! Taking labelled bytes out of a process that leaves, and putting them back when it arrives.
//!
//! On arrival a domain fills every hole that it holds the bytes for, so on leaving it can replace
//! its snapshot whole. Whether any value changed meanwhile never shows.
//!
//! Each labelled byte has one holder. Bytes change hands in a parcel that rides with their class: in
//! the clear if the destination may read them, or sealed for a reader that the process goes to later.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use prost::Message;
use taint::{Label, Run, regs};
use wire::delta::{self, Class, Labelling, Snapshot, Span};
use wire::local::{Empty, Parcel};

use super::resident;
use crate::codec::Wire;
use crate::guest::Process;
use crate::guest::process::Activity;
use crate::guest::role::Role;
use crate::memory::heap::{Heap, Place};
use crate::platform::sys::extent;
use crate::secrets::{Secrets, class_of, may_read, origin, origin_place};
use crate::spry::{self, Ask};

pub(super) type Registers = [u8; regs::BYTES];

impl Process {
    /// Leaves memory and `registers` with zeroes for labelled bytes, and with no labels. Bytes go to the
    /// destination if it may read them, else to `recipient` if it may; the others stay in `secrets.held`.
    pub(super) fn redact(
        &mut self,
        to: &str,
        recipient: Option<&str>,
        registers: &mut Registers,
    ) -> Result<Labelling> {
        let (mut labelling, mut held) = (Labelling::default(), Snapshot::default());
        // By label and old class: the new class, and its parcel if it changes hands.
        let mut classes: BTreeMap<(u8, u32), (u32, Option<Snapshot>)> = BTreeMap::new();
        for heap in &mut self.memory.heaps {
            if let Place::Away(class) = heap.place {
                classes.insert((Label::FOREIGN.0, class), (labelling.classes.len() as u32, None));
                let mut class = self.secrets.classes[class as usize].to_wire();
                class.writes.extend(std::mem::take(&mut heap.writes).to_wire());
                labelling.classes.push(class);
            }
        }
        for run in self.runs_to_redact() {
            let (class, parcel) = classes.entry((run.label.0, class_of(run.origin))).or_insert_with(|| {
                let (class, changes_hands) = self.classify(&run, to, recipient);
                labelling.classes.push(class);
                (labelling.classes.len() as u32 - 1, changes_hands.then(Snapshot::default))
            });
            let mut shift = 0;
            if run.label.is_foreign() {
                shift = origin_place(run.origin).wrapping_sub(run.start) as i64;
            } else {
                let span = Span { start: run.start, data: self.take(run.places(), registers)? };
                held.labels.extend(parcel.is_none().then_some(run.label.0));
                parcel.as_mut().unwrap_or(&mut held).spans.push(span);
            }
            match labelling.runs.last_mut() {
                // The receiver would join them, and home checks each run that comes back against one that it sent.
                Some(last)
                    if (last.place + last.length, last.class, last.shift) == (run.start, *class, shift)
                        && run.label.is_public() =>
                {
                    last.length += run.length
                }
                _ => labelling.runs.push(delta::Run { shift, ..in_class(&run, *class) }),
            }
            self.memory.clear_labels(run.places());
        }
        for (index, parcel) in classes.into_values().filter_map(|(index, parcel)| Some((index, parcel?))) {
            let class = &mut labelling.classes[index as usize];
            class.parcel = parcel.encode_to_vec();
            if class.holder != to {
                let data = std::mem::take(&mut class.parcel);
                class.parcel = spry::bytes(Ask::Seal(Parcel { domain: class.holder.clone(), data }))?;
                class.sealer = self.view.domain.clone();
            }
        }
        if !held.spans.is_empty() {
            held.secrets = self.secrets.readable.clone();
        }
        self.secrets.held = Some(held);
        Ok(labelling)
    }

    /// Ascending. A public one is a copy of an argument or a variable that home withholds.
    fn runs_to_redact(&self) -> Vec<Run> {
        let mut runs = self.memory.runs_outside(0..regs::ALL.end, Heap::is_here);
        if let Role::Home(home) = &self.role {
            let busy = self.threads.values().flat_map(Activity::buffers);
            let busy = Vec::from_iter(busy.chain(&self.migration.call_inputs).cloned());
            let public = |places| Run::over(places, Label::PUBLIC);
            runs.extend(home.withheld.holes(&self.memory, &busy).into_iter().map(public));
            runs.sort_by_key(|run| run.start);
        }
        runs
    }

    /// A run's class from now on, and whether this domain gives its bytes away.
    fn classify(&self, run: &Run, to: &str, recipient: Option<&str>) -> (Class, bool) {
        let class = self.class_here(run);
        let takes = |domain: &&str| {
            !run.label.is_foreign() && !class.is_unlabelled() && may_read(&self.view, domain, &class.secrets)
        };
        match [to].into_iter().chain(recipient).find(takes) {
            Some(taker) => (Class { holder: taker.to_owned(), ..class }, true),
            None => (class, false),
        }
    }

    /// A run's class if it does not change hands.
    pub(super) fn class_here(&self, run: &Run) -> Class {
        self.secrets.class(run).map(Wire::to_wire).unwrap_or_else(|| Class {
            secrets: self.secrets.names(run.label),
            holder: self.view.domain.clone(),
            text: run.label.0 & self.secrets.text().0 != 0,
            parts: self.secrets.parts(run).into(),
            ..Class::default()
        })
    }

    pub(super) fn refill(&mut self, mut labelling: Labelling, registers: &mut Registers) -> Result<()> {
        let held = self.recover(&mut labelling.classes)?;
        resident::arrive(self, &mut labelling.classes, &held)?;
        let parcels =
            labelling.classes.iter_mut().map(|class| self.open_parcel(class)).collect::<Result<Vec<_>>>()?;
        if let Some(tags) = &mut self.memory.engine.labels.tags {
            let stayed = |run: &&delta::Run| parcels.get(run.class as usize).is_some_and(Option::is_none);
            let moved = |run: &delta::Run| (source_of(run), run.place);
            tags.relocate(&Vec::from_iter(labelling.runs.iter().filter(stayed).map(moved)));
        }
        if let Role::Home(home) = &mut self.role {
            let is_withheld = |run: &&delta::Run| {
                labelling.classes.get(run.class as usize).is_some_and(|it| it.secrets.is_empty())
            };
            let copies = labelling.runs.iter().filter(|run| run.shift != 0 && run.place < regs::ALL.start);
            home.withheld
                .follow(copies.filter(is_withheld).map(|run| (source_of(run).start, places_of(run))));
        }
        for run in labelling.runs {
            let class = labelling.classes.get(run.class as usize).context("a label has no class")?;
            let (places, source) = (places_of(&run), source_of(&run).start);
            let exists = if is_register(&places) {
                places.end <= regs::ALL.end
            } else {
                self.memory.mappings.covers(&places)
            };
            let exists = exists && self.memory.absent_heap_at(&places).is_none();
            ensure!(exists && source == origin_place(source), "a label is on memory that does not exist");
            if !class.is_held_by(&self.view.domain) {
                self.memory.set_label(places, Label::FOREIGN, origin(run.class, source));
                continue;
            }
            let spans = match held.heaps.iter().find(|heap| heap.start == class.heap) {
                Some(heap) => &heap.pointers,
                None if class.is_unlabelled() => &held.spans,
                None => {
                    self.label(places.clone(), label_of(&self.secrets, class)?);
                    &parcels[run.class as usize].as_ref().unwrap_or(&held).spans
                }
            };
            let bytes =
                gather(spans, source_of(&run)).context("the vault lacks bytes that it should hold")?;
            self.put(places.start, &bytes, registers)?;
        }
        resident::unpack(&mut self.memory, &mut labelling.classes, &held)?;
        self.secrets.classes = Wire::from_wire(labelling.classes)?;
        Ok(())
    }

    /// The bytes that stayed here. A class whose secret has been withdrawn meanwhile is lost from now on.
    fn recover(&mut self, classes: &mut [Class]) -> Result<Snapshot> {
        let domain = &self.view.domain;
        let mut kept =
            classes.iter_mut().filter(|class| class.is_held_by(domain) && class.parcel.is_empty()).peekable();
        let held = match self.secrets.held.take() {
            None if kept.peek().is_some() => Snapshot::decode(&*spry::bytes(Ask::Fetch(Empty {}))?)?,
            held => held.unwrap_or_default(),
        };
        for class in kept.filter(|class| class.secrets.iter().any(|secret| held.withdrawn.contains(secret))) {
            class.lost = true;
        }
        Ok(held)
    }

    /// Takes the parcel out of a class, if it has one for this domain.
    fn open_parcel(&self, class: &mut Class) -> Result<Option<Snapshot>> {
        if !class.is_held_by(&self.view.domain) || class.parcel.is_empty() {
            return Ok(None);
        }
        let parcel = Parcel { domain: class.sealer.clone(), data: std::mem::take(&mut class.parcel) };
        let parcel = if class.sealer.is_empty() { parcel.data } else { spry::bytes(Ask::Unseal(parcel))? };
        Ok(Some(Snapshot::decode(&*parcel)?))
    }

    /// Writes to memory or to registers, and leaves the labels as they are.
    pub(super) fn put(&self, place: u64, bytes: &[u8], registers: &mut Registers) -> Result<()> {
        let places = extent(place, bytes.len() as u64);
        match is_register(&places) {
            true => registers[regs::offsets(places)].copy_from_slice(bytes),
            false => self.memory.poke(place, bytes)?,
        }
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

/// The label that a class's bytes have here.
pub(super) fn label_of(secrets: &Secrets, class: &Class) -> Result<Label> {
    let label = secrets.label(&class.secrets).filter(|label| !label.is_public());
    let label = label.context("it brings a secret that this domain may not read")?;
    let text = if class.text { secrets.text() } else { Label::PUBLIC };
    Ok(Label(label.0 | text.0 | class.parts as u8 & secrets.part_bits()))
}

/// A run as a labelling has it, if its bytes have not moved.
pub(super) fn in_class(run: &Run, class: u32) -> delta::Run {
    delta::Run { place: run.start, length: run.length, class, shift: 0 }
}

pub(super) fn places_of(run: &delta::Run) -> Range<u64> {
    extent(run.place, run.length)
}

/// Where a run's bytes were when their holder took its snapshot.
pub(super) fn source_of(run: &delta::Run) -> Range<u64> {
    extent(run.place.wrapping_add_signed(run.shift), run.length)
}

fn is_register(places: &Range<u64>) -> bool {
    places.start >= regs::ALL.start
}

/// The bytes that ascending spans have for a range, if they have them all.
fn gather(spans: &[Span], wanted: Range<u64>) -> Option<Vec<u8>> {
    let first = spans.partition_point(|span| span.start <= wanted.start).checked_sub(1)?;
    let (mut bytes, length) = (Vec::new(), (wanted.end - wanted.start) as usize);
    for span in &spans[first..] {
        let skipped = (wanted.start + bytes.len() as u64).checked_sub(span.start)?;
        let rest = span.data.get(skipped as usize..)?;
        bytes.extend_from_slice(&rest[..rest.len().min(length - bytes.len())]);
        if bytes.len() == length {
            return Some(bytes);
        }
    }
    None
}
