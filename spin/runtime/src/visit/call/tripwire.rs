//! The label on a stand-in: setting it, lifting it, and saying why it has refused an output.
//!
//! All stand-ins share one label. While another has it too, a key that is loaded is told apart by time: if it was the
//! last to be read, whatever has gained the label since is its own.

use std::ops::Range;

use prost::Message;
use summary::{CREDENTIAL, Operation};
use taint::{Label, Run};
use wire::keys::{Marker, StandIn};

use super::{describe, learn};
use crate::guest::Task;
use crate::guest::stand_ins::State;
use crate::stderr::say;
use crate::trace;

pub(super) fn marker(key: &StandIn) -> Marker {
    key.marker[..].try_into().unwrap_or_default()
}

/// Says whether what is being read from a stand-in file is to have the label. A library that has loaded these
/// keys may read their file again, for the certificates beside them.
pub fn arms_tripwire(task: &mut Task, keys: &[StandIn]) -> bool {
    learn(task, keys);
    let stand_ins = &task.process.stand_ins;
    let is_scanning = |address: &u64| stand_ins.watched.scanners.iter().any(|code| code.contains(address));
    let are_taken = !keys.is_empty() && keys.iter().all(|key| stand_ins.taken.contains(&marker(key)));
    let is_carried = stand_ins.watched.is_carrier && keys.iter().all(|key| key.algorithm != CREDENTIAL);
    if is_carried || are_taken && trace::unwind(task).iter().any(is_scanning) {
        return false;
    }
    arm(task, keys.iter().map(marker).collect());
    true
}

/// Sets the tripwire on the credentials that a new program has in its arguments and its environment.
pub fn inherit_credentials(task: &mut Task, encoded: &[Vec<u8>]) {
    let keys = &Vec::from_iter(encoded.iter().filter_map(|key| StandIn::decode(&key[..]).ok()));
    if keys.is_empty() {
        return;
    }
    learn(task, keys);
    arm(task, keys.iter().map(marker).collect());
    // Most programs that inherit one have no use for it, and fail for other reasons.
    task.process.stand_ins.tripwire.is_explained = true;
    let (strings, label) =
        (task.process.first_strings(task.sp()).unwrap_or_default(), task.process.secrets.tripwire());
    let copies = Vec::from_iter(
        strings.iter().flat_map(|(address, string)| task.process.stand_ins.copies(*address, string)),
    );
    copies.into_iter().map(|(_, places)| places).for_each(|places| task.process.label(places, label));
}

fn arm(task: &mut Task, markers: Vec<Marker>) {
    let latest = &task.process.stand_ins.tripwire.latest;
    if markers.is_empty() || latest.as_ref().is_some_and(|(latest, _)| *latest == markers) {
        return;
    }
    let earlier = tripwire_runs(task).iter().map(Run::places).collect();
    let state = &mut task.process.stand_ins.tripwire;
    state.armed.extend(&markers);
    state.latest = Some((markers, earlier));
}

fn tripwire_runs(task: &Task) -> Vec<Run> {
    let (tripwire, mut runs) = (task.process.secrets.tripwire(), task.process.memory.labels().all_runs());
    runs.retain(|run| run.label.0 & tripwire.0 != 0);
    runs
}

/// A library is using a credential as a key.
pub(super) fn lift_from_credential(task: &mut Task, marker: Marker) {
    let stand_ins = &task.process.stand_ins;
    if stand_ins.tripwire.armed.contains(&marker) {
        lift_tripwire(task, &stand_ins.known[&marker].clone());
    }
}

/// A library has loaded a key. The others in its file count as loaded too, since most programs use only one. But a
/// credential in another field is for something else, so each exact copy of that keeps the label.
pub(super) fn lift_tripwire(task: &mut Task, key: &StandIn) {
    let stand_ins = &mut task.process.stand_ins;
    let is_beside = |other: &Marker| {
        stand_ins.known.get(other).is_some_and(|other| (&other.path, &other.field) == (&key.path, &key.field))
    };
    let lifted = Vec::from_iter(stand_ins.tripwire.armed.extract_if(.., is_beside));
    stand_ins.taken.extend(lifted.into_iter().chain([marker(key)]));
    let state = &mut stand_ins.tripwire;
    let kept = match state.latest.take_if(|(markers, _)| markers.contains(&marker(key))) {
        _ if state.armed.is_empty() => {
            *state = State { is_explained: state.is_explained, ..State::default() };
            Vec::new()
        }
        Some((_, earlier)) => earlier,
        None => return,
    };
    let is_kept = |run: &Run| {
        let next = kept.get(kept.partition_point(|places| places.end <= run.start));
        next.is_some_and(|places| places.start < run.places().end)
    };
    let runs = tripwire_runs(task);
    let process = &mut *task.process;
    let tripwire = process.secrets.tripwire();
    for run in runs.into_iter().filter(|run| !is_kept(run)) {
        let bytes = (run.label == tripwire).then(|| process.memory.bytes(&run.places()).ok()).flatten();
        let mut copies = process.stand_ins.copies(run.start, &bytes.unwrap_or_default());
        copies.retain(|(marker, _)| process.stand_ins.tripwire.armed.contains(marker));
        match Label(run.label.0 & !tripwire.0) {
            Label::PUBLIC => process.memory.clear_labels(run.places()),
            label => process.memory.labels_mut().set(Run { label, ..run }),
        }
        copies.into_iter().for_each(|(_, places)| process.label(places, tripwire));
    }
    process.memory.open_clean_pages();
}

/// A library is about to copy a secret number out of a key, or has been given a stand-in for a derived key.
pub(super) fn reset_tripwire(task: &mut Task, marker: Marker, places: Range<u64>) {
    arm(task, vec![marker]);
    let label = task.process.secrets.tripwire();
    task.process.label(places, label);
    note_tripwire_users(task);
}

/// The thread has labelled bytes in hand.
pub fn note_tripwire_users(task: &mut Task) {
    if !task.process.stand_ins.tripwire.armed.is_empty() {
        let stack = trace::unwind(task);
        let process = &mut *task.process;
        let objects = stack.iter().filter_map(|&address| process.objects.at(address));
        process.stand_ins.tripwire.users.extend(objects.map(|object| object.name()));
    }
}

/// Why bytes that have the label may not leave.
pub fn tripwire_reason(task: &mut Task) -> String {
    note_tripwire_users(task);
    task.process.stand_ins.tripwire.is_explained = true;
    let Some(key) = armed_key(task) else {
        return "it would write out the stand-in for a key's password; give it only to a library that loads the key"
            .to_owned();
    };
    let (key, advice) = (describe(key), advice(task, key));
    format!("it would write out a copy of the stand-in for {key}, or something computed from it; {advice}")
}

/// For a program that is failing. A library that checks keys calls a stand-in invalid, and writes none of it.
pub fn warn_of_stand_in(task: &Task) {
    if let Some(key) = armed_key(task).filter(|_| !task.process.stand_ins.tripwire.is_explained) {
        say(&format!("warning: the program read a stand-in for {}; {}", describe(key), advice(task, key)));
    }
}

fn armed_key(task: &Task) -> Option<&StandIn> {
    let stand_ins = &task.process.stand_ins;
    stand_ins.tripwire.armed.iter().find_map(|marker| stand_ins.known.get(marker))
}

fn advice(task: &Task, key: &StandIn) -> String {
    let (stand_ins, view) = (&task.process.stand_ins, &task.process.view);
    // The C library only copies for its callers.
    let plumbing = view.summaries.iter().filter(|it| it.stand_ins).flat_map(|it| &it.functions);
    let is_plumbing =
        |name: &&String| plumbing.clone().any(|it| it.object.is_some() && it.matches_object(name));
    let users = Vec::from_iter(stand_ins.tripwire.users.iter().filter(|it| !is_plumbing(it)).cloned());
    let users = if users.is_empty() { "the program".to_owned() } else { users.join(", ") };
    let is_apt = |operation: &Operation| operation.is_for_credentials() == (key.algorithm == CREDENTIAL);
    let libraries =
        view.summaries.iter().flat_map(|it| &it.bindings).filter(|it| it.serves.iter().any(is_apt));
    format!(
        "no summary serves what {users} did with it, so use a program that leaves it to one of {} (`spin doctor \
         PROGRAM` checks), or ask {} for `visits: process`",
        Vec::from_iter(libraries.map(|it| &*it.name)).join(", "),
        key.owner
    )
}
