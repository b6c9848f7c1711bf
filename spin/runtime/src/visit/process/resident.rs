//! Leaving a [resident heap](crate::memory::heap) behind, and coming back to it.
//!
//! A delta has one class for the heap, which says who holds it. Its bytes, its labels and its size stay. So do
//! pointers into it, which would show how much had been allocated before each block: they become holes of that class.
//!
//! A hole inside the heap must travel, or its bytes' holder would drop them. It waits on the heap's *shelf*, in ordinary memory.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use taint::regs;
use wire::delta::{self, Class, Extent, Labelling, Snapshot, Span};

use super::redact::{Registers, in_class, label_of, places_of};
use crate::guest::Process;
use crate::memory::Memory;
use crate::memory::heap::{Blocks, Place};
use crate::platform::sys::{extent, overlap, subtract};

const SMALLEST: u64 = 1 << 20;

/// Before redacting: what the snapshot is to have of each heap that stays here.
pub(super) fn pack(process: &mut Process) -> Result<Vec<delta::Heap>> {
    let here =
        Vec::from_iter((0..process.memory.heaps.len()).filter(|&it| process.memory.heaps[it].is_here()));
    here.into_iter().map(|index| pack_one(process, index)).collect()
}

/// A heap stays in memory, so only a twin, which may have to be planted again, needs a copy of its bytes and labels.
fn pack_one(process: &mut Process, index: usize) -> Result<delta::Heap> {
    let heap = &process.memory.heaps[index];
    let (range, mut shelf) = (heap.range.clone(), heap.shelf());
    let mut kept =
        delta::Heap { start: range.start, secrets: heap.secrets().to_vec(), ..delta::Heap::default() };
    let (mut labelling, mut labels) = (Labelling::default(), Vec::new());
    for run in process.memory.labels().runs(range) {
        if run.label.is_foreign() {
            ensure!(
                shelf.start + run.length < shelf.end,
                "a resident heap has too many of another domain's bytes"
            );
            process.memory.copy(run.start, shelf.start, run.length)?;
            process.memory.clear_labels(run.places());
            kept.holes.push(Extent { start: run.start, end: run.places().end });
            shelf.start += run.length + 1;
        } else if process.is_abroad() {
            let class = labels.iter().position(|&label| label == run.label).unwrap_or_else(|| {
                labels.push(run.label);
                labelling.classes.push(process.class_here(&run));
                labels.len() - 1
            });
            labelling.runs.push(in_class(&run, class as u32));
        }
    }
    if process.is_abroad() {
        let used = Blocks::of(&mut process.memory, index).used()?;
        kept.data = process.memory.bytes(&used)?;
    }
    kept.secrets.extend(labelling.classes.iter().flat_map(|class| class.secrets.clone()));
    Ok(delta::Heap { labelling: Some(labelling), ..kept })
}

/// After redacting: adds those heaps to the labelling and the snapshot. `written` has every page that may have a new pointer.
pub(super) fn leave(
    process: &mut Process,
    packed: Vec<delta::Heap>,
    written: &[Range<u64>],
    labelling: &mut Labelling,
    registers: &mut Registers,
) -> Result<()> {
    for mut kept in packed {
        let index = process.memory.heap_at(&extent(kept.start, 1)).context("a resident heap has gone")?;
        // A word that only looks like a pointer shows whether it is below the end, so that is rounded.
        let used = Blocks::of(&mut process.memory, index).used()?;
        let reach = extent(used.start, (used.end - used.start + 1).next_power_of_two().max(SMALLEST));
        let pointers = take_pointers(process, &reach, written, registers)?;
        kept.pointers = pointers.iter().flat_map(|span| outside(span, &labelling.runs)).collect();
        let class = labelling.classes.len() as u32;
        let hole =
            |span: &Span| delta::Run { place: span.start, length: span.data.len() as u64, class, shift: 0 };
        labelling.runs.extend(kept.pointers.iter().map(hole));
        labelling.runs.sort_by_key(|run| run.place);
        let (secrets, holder) = (process.memory.heaps[index].secrets().to_vec(), process.view.domain.clone());
        labelling.classes.push(Class { secrets, holder, heap: kept.start, ..Class::default() });
        process.secrets.held.get_or_insert_default().heaps.push(kept);
    }
    Ok(())
}

/// The parts of a span that are in none of these runs, which ascend. A labelled byte may have replaced part of a pointer.
fn outside(span: &Span, runs: &[delta::Run]) -> Vec<Span> {
    let whole = extent(span.start, span.data.len() as u64);
    let later = &runs[runs.partition_point(|run| run.place + run.length <= whole.start)..];
    let holes = later.iter().map_while(|run| overlap(&places_of(run), &whole));
    let offset = |place: u64| (place - span.start) as usize;
    let cut = |Range { start, end }| Span { start, data: span.data[offset(start)..offset(end)].into() };
    subtract(whole.clone(), holes).into_iter().map(cut).collect()
}

/// Replaces with zeroes the words that point into a heap, unless another copy has them already or a system call is about
/// to read them. Gives them, ascending.
fn take_pointers(
    process: &Process,
    heap: &Range<u64>,
    written: &[Range<u64>],
    registers: &mut Registers,
) -> Result<Vec<Span>> {
    let mut found = process.memory.new_words_within(heap, written, &process.busy_buffers())?;
    let is_needed =
        |place| process.migration.call_inputs.iter().any(|it| overlap(it, &extent(place, 8)).is_some());
    found.retain(|&(place, _)| !is_needed(place));
    found.iter().try_for_each(|&(place, _)| process.memory.poke(place, &[0; 8]))?;
    for (word, place) in registers.as_chunks_mut().0.iter_mut().zip(regs::ALL.step_by(8)) {
        if heap.contains(&u64::from_le_bytes(*word)) && !is_needed(place) {
            found.push((place, u64::from_le_bytes(std::mem::take(word))));
        }
    }
    let span = |words: &[(u64, u64)]| Span {
        start: words[0].0,
        data: words.iter().flat_map(|(_, word)| word.to_le_bytes()).collect(),
    };
    Ok(found.chunk_by(|(place, _), (next, _)| place + 8 == *next).map(span).collect())
}

/// Before refilling: has each heap where `classes` say that it is.
pub(super) fn arrive(process: &mut Process, classes: &mut [Class], held: &Snapshot) -> Result<()> {
    for index in 0..process.memory.heaps.len() {
        let (start, place) =
            (process.memory.heaps[index].range.start, process.memory.heaps[index].place.clone());
        let Some(number) = classes.iter().position(|class| class.heap == start) else {
            ensure!(place == Place::Everywhere, "it drops a resident heap");
            continue;
        };
        let (class, kept) = (&mut classes[number], held.heaps.iter().find(|heap| heap.start == start));
        class.lost |= class.holder == process.view.domain && kept.is_none() && !held.withdrawn.is_empty();
        match (class.is_held_by(&process.view.domain), place) {
            (true, Place::Here(_)) => {}
            (true, Place::Everywhere) if process.is_abroad() => {
                let kept = kept.context("the vault lacks a resident heap that it should hold")?;
                process.memory.keep_heap(index, class.secrets.clone());
                process.memory.write(start, &kept.data)?;
                let Labelling { classes, runs } = kept.labelling.as_ref().context("a heap has no labels")?;
                for run in runs {
                    let class = classes.get(run.class as usize).context("a label has no class")?;
                    process.label(places_of(run), label_of(&process.secrets, class)?);
                }
            }
            (false, Place::Everywhere | Place::Away(_)) => {
                process.memory.vacate_heap(index, Place::Away(number as u32))?
            }
            _ => bail!("it moves a resident heap"),
        }
    }
    Ok(())
}

/// After refilling: gives the heaps that are here their holes back, and what was written to them elsewhere.
pub(super) fn unpack(memory: &mut Memory, classes: &mut [Class], held: &Snapshot) -> Result<()> {
    for kept in &held.heaps {
        let is_here = |&index: &usize| memory.heaps[index].is_here();
        let Some(index) = memory.heap_at(&extent(kept.start, 1)).filter(is_here) else { continue };
        let mut shelf = memory.heaps[index].shelf().start;
        for &Extent { start, end } in &kept.holes {
            memory.copy(shelf, start, end - start)?;
            memory.erase(extent(shelf, end - start))?;
            shelf += end - start + 1;
        }
        let classes = classes.iter_mut().filter(|class| class.heap == kept.start);
        for Span { start, data } in classes.flat_map(|class| std::mem::take(&mut class.writes)) {
            ensure!(memory.heap_at(&extent(start, 1)) == Some(index), "it writes outside a resident heap");
            memory.write(start, &data)?;
        }
    }
    Ok(())
}
