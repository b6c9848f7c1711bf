//! Finding the function that first made the length, pointer or flag that a process stops for.
//!
//! When a labelled value of up to eight bytes first crosses a function's boundary, as a result, an output or an
//! argument, its [tag](taint::Tags) is set to name that function. The engine carries the tag into all that is
//! computed from the value. That boundary is also where a summary can make the value public.

use std::ops::Range;

use explain::{Cause, Name, Passage};
use taint::layout::PROGRAM_END;
use taint::regs::{self, RAX};
use taint::{Label, Tag};

use super::is_dead_stack;
use crate::guest::Task;
use crate::guest::study::StudiedCall;
use crate::guest::task::ARGUMENTS;
use crate::platform::sys::extent;

const WIDEST: u64 = 8;
/// How much of what an argument points to is searched for outputs.
const SEARCHED: u64 = 64;

/// Advances the tags' clock, and gives the time. It only grows, though the process moves.
pub(super) fn tick(task: &mut Task) -> u64 {
    let earliest = task.process.migration.epoch << 40;
    let Some(tags) = &mut task.process.memory.engine.labels.tags else { return 0 };
    tags.now = tags.now.max(earliest) + 1;
    tags.now
}

/// At a function's entry: its labelled arguments that have no maker yet are its caller's.
pub(super) fn on_entry(task: &mut Task, callee: u64) {
    let (Some(caller), Some(callee)) = (task.studied.last().map(|call| call.entry), name(task, callee))
    else {
        return;
    };
    for (argument, register) in ARGUMENTS.into_iter().enumerate() {
        if fresh_bytes(task, regs::gpr(register), 0) > 0 {
            blame(task, regs::gpr(register), caller, Passage::Argument { callee: callee.clone(), argument });
        }
    }
}

/// On a function's return: it is the maker of the small values that it has labelled.
pub(super) fn on_return(task: &mut Task, call: &StudiedCall) {
    if let size @ 1.. = fresh_bytes(task, regs::gpr(RAX), call.since) {
        blame(task, regs::gpr(RAX), call.entry, Passage::Result { size: size.next_power_of_two() });
    }
    for (argument, &start) in call.arguments.iter().enumerate() {
        if start >= PROGRAM_END - SEARCHED || is_dead_stack(task, start) {
            continue;
        }
        // One byte more shows whether a stretch goes on.
        let runs = task.process.memory.labels().runs(extent(start, SEARCHED + WIDEST + 1));
        for stretch in runs.chunk_by(|run, next| run.places().end == next.start) {
            let places = stretch[0].start..stretch[stretch.len() - 1].places().end;
            let (offset, size) = (places.start - start, places.end - places.start);
            if offset < SEARCHED && size <= WIDEST && fresh_bytes(task, places.clone(), call.since) > 0 {
                blame(task, places, call.entry, Passage::Output { argument, offset, size });
            }
        }
    }
}

/// What to note of the value that the thread has just stopped for.
pub(super) fn cause(task: &mut Task, label: Label) -> Option<Cause> {
    let culprit = task.process.memory.culprit(&task.cpu)?;
    let (maker, passage) = match culprit.tag {
        Tag::Named(number) => task.process.study.makers.get(number).cloned()?,
        Tag::Fresh(_) => (task.studied.iter().rfind(|call| call.sp >= task.sp())?.entry, Passage::None),
    };
    let secrets = task.process.secrets.names(label);
    Some(Cause { secrets, maker: name(task, maker)?, passage, steers_store: culprit.steers_store })
}

fn name(task: &Task, entry: u64) -> Option<Name> {
    let function = task.process.study.by_entry.get(&entry)?;
    Some(Name { symbol: function.symbol.clone(), object: function.object.clone() })
}

/// How far into these places there are labelled bytes that have no maker, and were computed no earlier than `since`.
fn fresh_bytes(task: &Task, places: Range<u64>, since: u64) -> u64 {
    let labels = task.process.memory.labels();
    let is_fresh = |&place: &u64| {
        let tag = labels.tags.as_ref().and_then(|tags| tags.get(place));
        matches!(tag, Some(Tag::Fresh(time)) if time >= since) && !labels.get(place).is_public()
    };
    places.clone().rfind(is_fresh).map_or(0, |last| last + 1 - places.start)
}

fn blame(task: &mut Task, places: Range<u64>, maker: u64, passage: Passage) {
    let (makers, new) = (&mut task.process.study.makers, (maker, passage));
    let number = makers.iter().position(|known| *known == new).unwrap_or(makers.len());
    makers.extend((number == makers.len()).then_some(new));
    if let Some(tags) = &mut task.process.memory.engine.labels.tags {
        tags.set(places, Tag::Named(number));
    }
}
