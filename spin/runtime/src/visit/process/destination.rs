//! Choosing where the process goes for bytes that are not here, and where it may not go.

use std::collections::BTreeSet;

use anyhow::anyhow;
use taint::Run;
use wire::delta::Wanted;

use super::failure::{self, Missed};
use super::{abandon, go_home, try_move};
use crate::guest::Task;
use crate::secrets::{describe, may_read};
use crate::visit::report;

/// A peer that cannot be visited, and why.
type Outage = (String, String);

/// Moves to where an instruction's inputs can all be read.
pub fn go_to_bytes(task: &mut Task, needs: &[Run]) {
    seek_bytes(task, needs, true).unwrap_or_else(|outage| give_up(task, outage));
}

fn give_up(task: &Task, (peer, reason): Outage) -> ! {
    abandon(task, &anyhow!("cannot go on without {peer}: {reason}"))
}

/// The same, if the peer can be reached. If the visit is only to be tried again, so is the instruction.
pub fn seek_bytes(task: &mut Task, needs: &[Run], insist: bool) -> Result<(), Outage> {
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
        go_home(task, cause);
        return Ok(());
    }
    let readers = view.secrets.values().flat_map(|secret| &secret.readers);
    let holding = holders.iter().filter(|(_, lost)| !lost).map(|(holder, _)| holder);
    let Some(reader) = holding.chain(readers).find(|domain| may_read(view, domain, &names)).cloned() else {
        let sources = describe(view, &names);
        report::stop(
            task,
            &format!(
                "an instruction needs {sources}, and no one domain may read them all; release one first, or add a common reader"
            ),
        )
    };
    match holders.into_iter().find(|(holder, lost)| *lost || *holder != reader) {
        Some((holder, lost)) => hand_on(task, Wanted { holder, reader, lost }, insist),
        None => go_to(task, &reader, cause, insist),
    }
}

fn go_to(task: &mut Task, peer: &str, cause: String, insist: bool) -> Result<(), Outage> {
    match try_move(task, peer, cause, insist) {
        Ok(()) | Err(Missed::Again) => Ok(()),
        Err(Missed::Down(reason) | Missed::Unfit(_, reason)) => Err((peer.to_owned(), reason)),
    }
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
    let allowed = task.process.is_abroad() && may_read(view, &reader, &task.process.secrets.names_in(runs));
    let wanted = holders(task, runs).pop_first().filter(|_| allowed).map(|(holder, lost)| Wanted {
        holder,
        reader,
        lost,
    });
    task.process.migration.report.wanted = wanted;
    task.process.migration.report.wanted.is_some()
}

pub fn fetch_for_reader(task: &mut Task, wanted: Wanted) {
    hand_on(task, wanted, true).unwrap_or_else(|outage| give_up(task, outage));
}

/// Visits a holder just so that it seals, for another reader, all that the other may read.
fn hand_on(task: &mut Task, Wanted { holder, reader, lost }: Wanted, insist: bool) -> Result<(), Outage> {
    if lost {
        let reason = failure::miss_lost_bytes(task, &holder);
        return Err((holder, reason));
    }
    let cause = format!("bytes for {reader}");
    task.process.migration.recipient = Some(reader);
    go_to(task, &holder, cause, insist)
}

/// Stops a process that would carry one domain's unlabelled memory to another, against `exclusive`.
pub(super) fn check_exclusive(task: &mut Task, to: &str) {
    let process = &mut *task.process;
    process.migration.visited.insert(to.to_owned());
    let visited = &process.migration.visited;
    if let Some(other) = visited.iter().find(|other| *other != to)
        && let Some(exclusive) = visited.intersection(&process.view.exclusive).next()
    {
        let reason = format!(
            "it needs {to} after visiting {other}, and {exclusive} is `exclusive`; give {exclusive} a process of its own"
        );
        report::stop(task, &reason);
    }
}
