//! Giving a twin a [withheld](crate::guest::migration::withheld) argument or variable in the middle of a visit.
//!
//! A twin that needs one usually goes home. One that [cannot leave](super::confinement) asks for the bytes, and stays.

use anyhow::{Result, ensure};
use prost::Message;
use taint::Run;
use wire::delta::{Snapshot, Span};
use wire::local::Need;

use super::abandon;
use crate::guest::{Step, Task};
use crate::platform::sys::{extent, overlap};
use crate::secrets::origin_place;
use crate::spry::{self, Ask};

/// Where home has the bytes, for those of some holes that it has withheld.
pub fn withheld_places(task: &Task, holes: &[Run]) -> Vec<u64> {
    let withheld = holes.iter().filter(|run| task.process.secrets.is_withheld(run));
    withheld.map(|run| origin_place(run.origin)).collect()
}

/// At home, while the process is abroad.
pub(super) fn supply(task: &mut Task, places: &[u64]) -> Result<()> {
    let given = task.process.role.home().withheld.give(places);
    let spans = given.map(|(start, bytes)| Span { start, data: bytes.into() }).collect();
    spry::tell(Ask::Supply(Snapshot { spans, ..Snapshot::default() }.encode_to_vec()), None)
}

/// In a twin. Afterwards the instruction that needed the bytes can run.
pub fn fetch_withheld(task: &mut Task, places: Vec<u64>) -> Step {
    task.passed_hook = None;
    fill_holes(task, places).or_else(|error| abandon(task, &error))
}

fn fill_holes(task: &mut Task, places: Vec<u64>) -> Result<()> {
    let spans = Snapshot::decode(&*spry::bytes(Ask::Need(Need { places: places.clone() }))?)?.spans;
    let sources = Vec::from_iter(spans.iter().map(|span| extent(span.start, span.data.len() as u64)));
    let is_given = |place| sources.iter().any(|source| source.contains(place));
    ensure!(places.iter().all(is_given), "home has not sent an argument or a variable that its twin needs");
    let (process, mut registers) = (&mut *task.process, task.cpu.flatten());
    let mut holes = process.memory.labels().all_runs();
    holes.retain(|run| process.secrets.is_withheld(run));
    for hole in holes {
        let wanted = extent(origin_place(hole.origin), hole.length);
        for (span, source) in spans.iter().zip(&sources) {
            let Some(part) = overlap(source, &wanted) else { continue };
            let bytes = &span.data[(part.start - span.start) as usize..(part.end - span.start) as usize];
            let places = extent(hole.start + (part.start - wanted.start), bytes.len() as u64);
            process.put(places.start, bytes, &mut registers)?;
            process.memory.clear_labels(places);
        }
    }
    task.cpu.unflatten(&registers);
    Ok(())
}
