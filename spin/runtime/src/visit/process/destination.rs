//! Choosing where the process goes for bytes that are not here, and where it may not go.

use std::collections::BTreeSet;

use anyhow::anyhow;
use taint::Run;

use super::abandon;
use crate::guest::action::{Missed, Visit, stop};
use crate::guest::migration::report::Wanted;
use crate::guest::{Action, Step, Task};
use crate::memory::heap::{Heap, Place};
use crate::secrets::{Content, describe, may_read, origin_place};

/// Asks for a move to where an instruction's inputs can all be read. Without one, the process ends.
pub fn go_to_bytes<T>(task: &mut Task, needs: &[Run]) -> Step<T> {
    Err(seek_bytes(task, needs, true, give_up))
}

/// Asks for a move to a resident heap that is away. Without one, the process ends.
pub fn go_to_heap(task: &mut Task, heap: usize) -> Action {
    let Heap { summary, place: Place::Away(class), .. } = &task.process.memory.heaps[heap] else {
        unreachable!("the heap is here")
    };
    let (cause, class) = (format!("the heap of {summary}"), &task.process.secrets.classes[*class as usize]);
    if task.process.is_abroad() {
        if class.holder == task.process.view.home && !class.lost {
            task.process.migration.need_shared_memory();
        }
        return Action::GoHome(cause);
    }
    let (holder, started) = (class.holder.clone(), (task.cpu.rip, task.cpu.gpr));
    let stuck =
        format!("an instruction needs both {cause}, which stays in {holder}, and bytes that do not go there");
    let Visit { then, .. } = visit(holder.clone(), String::new(), give_up);
    let then = move |task: &mut Task, outcome: Result<(), Missed>| match outcome {
        Ok(())
            if (task.cpu.rip, task.cpu.gpr) == started
                && !task.process.migration.home().withheld.was_needed =>
        {
            stop(stuck)
        }
        outcome => then(task, outcome),
    };
    Visit { insist: true, is_futile: class.lost, ..Visit::new(holder, cause, then) }.into()
}

fn give_up(task: &mut Task, peer: &str, reason: String) {
    abandon(task, &anyhow!("cannot go on without {peer}: {reason}"))
}

/// The same, but `fail` decides what comes of an outage. If the visit is only to be tried again, so is the instruction.
pub fn seek_bytes(
    task: &mut Task,
    needs: &[Run],
    insist: bool,
    fail: impl FnOnce(&mut Task, &str, String) + 'static,
) -> Action {
    let withheld = needs.iter().filter(|run| {
        task.process.secrets.class(run).is_some_and(|it| matches!(it.content, Content::Withheld))
    });
    let withheld = Vec::from_iter(withheld.map(|run| origin_place(run.origin)));
    let may_leave = withheld.is_empty() || super::withheld::may_leave(task);
    if let Some(twin) = task.process.migration.twin().filter(|_| !withheld.is_empty()) {
        if !may_leave {
            return Action::Fetch(withheld);
        }
        twin.report.needs_withheld = withheld;
        return Action::GoHome("an argument or a variable".to_owned());
    }
    let (view, names, holders) =
        (&task.process.view, task.process.secrets.names_in(needs), holders(task, needs));
    let place = task.process.objects.at(task.cpu.rip).map(|object| object.locate(task.cpu.rip));
    let cause = format!(
        "bytes of {} in {}",
        Vec::from_iter(names.clone()).join(", "),
        place.as_deref().unwrap_or("generated code")
    );
    if task.process.is_abroad() {
        // Home meets the same instruction, and sees to it: only its policy has every secret.
        return Action::GoHome(cause);
    }
    let readers = view.secrets.values().flat_map(|secret| &secret.readers);
    let holding = holders.iter().filter(|(_, lost)| !lost).map(|(holder, _)| holder);
    let Some(reader) = holding.chain(readers).find(|domain| may_read(view, domain, &names)).cloned() else {
        let sources = describe(view, &names);
        return Action::Stop(format!(
            "an instruction needs {sources}, and no one domain may read them all; release one first, or add a common reader"
        ));
    };
    let visit = match holders.into_iter().find(|(holder, lost)| *lost || *holder != reader) {
        Some((holder, lost)) => hand_on(Wanted { holder, reader, lost }, fail),
        None => visit(reader, cause, fail),
    };
    Visit { insist, ..visit }.into()
}

fn visit(peer: String, cause: String, fail: impl FnOnce(&mut Task, &str, String) + 'static) -> Visit {
    Visit::new(peer.clone(), cause, move |task, outcome| {
        if let Err(Missed::Down(reason) | Missed::Unfit(_, reason)) = outcome {
            fail(task, &peer, reason);
        }
        Ok(())
    })
}

/// Each domain that was left some of these bytes, and whether it has lost them.
fn holders(task: &Task, runs: &[Run]) -> BTreeSet<(String, bool)> {
    runs.iter()
        .filter_map(|run| task.process.secrets.class(run))
        .map(|class| (class.holder.clone(), class.lost))
        .collect()
}

/// In a twin: has home fetch holes that this domain may read. Says whether there are any.
pub fn ask_home_for(task: &mut Task, runs: &[Run]) -> bool {
    let (view, reader) = (&task.process.view, task.process.view.domain.clone());
    let allowed = may_read(view, &reader, &task.process.secrets.names_in(runs));
    let holder = holders(task, runs).pop_first().filter(|_| allowed);
    task.process.migration.twin().is_some_and(|twin| {
        twin.report.wanted = holder.map(|(holder, lost)| Wanted { holder, reader, lost });
        twin.report.wanted.is_some()
    })
}

pub fn fetch_for_reader(wanted: Wanted) -> Step {
    Err(Visit { insist: true, ..hand_on(wanted, give_up) }.into())
}

/// A visit to a holder just so that it seals, for another reader, all that the other may read.
fn hand_on(
    Wanted { holder, reader, lost }: Wanted,
    fail: impl FnOnce(&mut Task, &str, String) + 'static,
) -> Visit {
    let visit = visit(holder, format!("bytes for {reader}"), fail);
    Visit { recipient: Some(reader), is_futile: lost, ..visit }
}

/// Stops a process whose unlabelled memory a peer may not see: it has a private key, or has been to another peer.
pub fn check_exposure(task: &mut Task, to: &str) -> Step {
    let process = &mut *task.process;
    if let Some(reason) = process.exposed_key_reason(to) {
        return stop(reason);
    }
    let visited = &mut process.migration.home().visited;
    visited.insert(to.to_owned());
    match visited.iter().find(|other| *other != to) {
        Some(other) if !visited.is_disjoint(&process.view.exclusive) => stop(format!(
            "it needs {to} after visiting {other}, and each would see the other's unlabelled data; give each a process \
             of its own, or set `exclusive: false` on both, in home's policy and in theirs"
        )),
        _ => Ok(()),
    }
}
