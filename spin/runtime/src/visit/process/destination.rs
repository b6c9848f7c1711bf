//! At home: choosing where the process goes for bytes that are not here.

use anyhow::anyhow;
use taint::Run;

use super::abandon;
use crate::guest::action::{Missed, OnOutage, Visit, stop};
use crate::guest::migration::report::Wanted;
use crate::guest::{Action, Step, Task};
use crate::secrets::{describe, may_read};

/// For the trace.
pub fn heap_cause(task: &Task, heap: usize) -> String {
    format!("the heap of {}", task.process.memory.heaps[heap].summary)
}

pub fn bytes_cause(task: &Task, holes: &[Run]) -> String {
    let names = Vec::from_iter(task.process.secrets.names_in(holes)).join(", ");
    let place = task.process.objects.at(task.cpu.rip).map(|object| object.locate(task.cpu.rip));
    format!("bytes of {names} in {}", place.as_deref().unwrap_or("generated code"))
}

/// The visit to a resident heap that is away.
pub fn seek_heap(task: &Task, heap: usize) -> Action {
    let (cause, class) = (heap_cause(task, heap), task.process.class_of_heap(heap).expect("it is away"));
    let (holder, started) = (class.holder.clone(), (task.cpu.rip, task.cpu.gpr));
    let stuck =
        format!("an instruction needs both {cause}, which stays in {holder}, and bytes that do not go there");
    let Visit { then, .. } = visit(holder.clone(), String::new(), None);
    let then = move |task: &mut Task, outcome: Result<(), Missed>| match outcome {
        Ok(())
            if (task.cpu.rip, task.cpu.gpr) == started && !task.process.role.home().withheld.was_needed =>
        {
            stop(stuck)
        }
        outcome => then(task, outcome),
    };
    Visit { insist: true, is_futile: class.lost, ..Visit::new(holder, cause, then) }.into()
}

/// The visit to where some holes can all be read. If it is only to be tried again, so is the instruction.
pub fn seek_bytes(task: &Task, holes: &[Run], otherwise: Option<OnOutage>) -> Action {
    let (view, secrets, insist) = (&task.process.view, &task.process.secrets, otherwise.is_none());
    let (names, holders) = (secrets.names_in(holes), secrets.holders(holes));
    let readers = view.secrets.values().flat_map(|secret| &secret.readers);
    let holding = holders.iter().filter(|(_, lost)| !lost).map(|(holder, _)| holder);
    let Some(reader) = holding.chain(readers).find(|domain| may_read(view, domain, &names)).cloned() else {
        let sources = describe(view, &names);
        return Action::Stop(format!(
            "an instruction needs {sources}, and no one domain may read them all; release one first, or add a common reader"
        ));
    };
    let visit = match holders.into_iter().find(|(holder, lost)| *lost || *holder != reader) {
        Some((holder, lost)) => hand_on(Wanted { holder, reader, lost }, otherwise),
        None => visit(reader, bytes_cause(task, holes), otherwise),
    };
    Visit { insist, ..visit }.into()
}

fn visit(peer: String, cause: String, otherwise: Option<OnOutage>) -> Visit {
    Visit::new(peer.clone(), cause, move |task, outcome| {
        if let Err(Missed::Down(reason) | Missed::Unfit(_, reason)) = outcome {
            let Some(otherwise) = otherwise else {
                abandon(task, &anyhow!("cannot go on without {peer}: {reason}"))
            };
            otherwise(task, &peer, reason);
        }
        Ok(())
    })
}

pub fn fetch_for_reader(wanted: Wanted) -> Step {
    Err(Visit { insist: true, ..hand_on(wanted, None) }.into())
}

/// A visit to a holder just so that it seals, for another reader, all that the other may read.
fn hand_on(Wanted { holder, reader, lost }: Wanted, otherwise: Option<OnOutage>) -> Visit {
    let visit = visit(holder, format!("bytes for {reader}"), otherwise);
    Visit { recipient: Some(reader), is_futile: lost, ..visit }
}
