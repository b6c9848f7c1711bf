//! The label on a stand-in: setting it, lifting it, and saying why it has refused an output.
//!
//! A credential never loses the label: a program may put it to any use at any time, and only the result of a call is
//! sure to be right. A private key loses it when a library loads the key. All keys share one label, so a key is told
//! from the others by time: if it was the last to be read, whatever has gained the label since is its own. The exception
//! is what the program had before the library began to parse, such as the file's text. A program that parses the file
//! itself gives the library only numbers, so there the exception is whatever is still a copy of the file.

use std::ops::Range;
use std::rc::Rc;

use memchr::memmem;
use prost::Message;
use rangemap::RangeSet;
use summary::binding::{Binding, Effect};
use summary::{CREDENTIAL, Operation};
use taint::regs::RSP;
use taint::{Label, Run};
use wire::keys::{Marker, StandIn, find_marker};
use wire::local::Reply;

use super::answer::{self, Disposition};
use super::operands::Operands;
use super::{describe, learn};
use crate::guest::stand_ins::StandIns;
use crate::guest::stand_ins::watched::Site;
use crate::guest::{Task, stack};
use crate::stderr::say;

pub(super) fn marker(key: &StandIn) -> Marker {
    key.marker[..].try_into().unwrap_or_default()
}

/// Says whether what is being read from a stand-in file is to have the label, or why it may not be read. A library
/// that has loaded these keys may read their file again, for the certificates beside them.
pub fn arms_tripwire(task: &mut Task, keys: &[StandIn], read: &Reply) -> Result<bool, String> {
    if let (Some(library), [key, ..]) = (task.process.stand_ins.watched.barrier(), keys) {
        let (what, owner) = (describe(key), &key.owner);
        let reason = format!(
            "calls do not serve {library}, which would compute with a stand-in for {what}; ask {owner} for `visits: process`"
        );
        task.process.stand_ins.tripwire.refusal = Some(reason.clone());
        return Err(reason);
    }
    learn(task, keys);
    let StandIns { watched, taken, .. } = &task.process.stand_ins;
    let has_credentials = keys.iter().any(|key| key.algorithm == CREDENTIAL);
    let are_taken = keys.iter().all(|key| taken.contains(&marker(key)));
    let is_for_library = |address: &u64| {
        let mut readers = watched.loaders.iter().chain(watched.scanners.iter().filter(|_| are_taken));
        readers.any(|code| code.contains(address))
    };
    if !has_credentials
        && (watched.is_carrier || !keys.is_empty() && stack::unwind(task).iter().any(is_for_library))
    {
        return Ok(false);
    }
    arm(task, keys.iter().map(marker).collect());
    if !has_credentials && !keys.is_empty() {
        let state = &mut task.process.stand_ins.tripwire;
        read.labelled.iter().for_each(|run| state.excerpts.add(&read.data, run.start as usize));
        state.is_parsing = false;
        if memmem::find(&read.data, b"BEGIN OPENSSH PRIVATE KEY").is_some() {
            state.in_openssh_format.extend(keys.iter().map(marker));
        }
    }
    Ok(true)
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
    task.process.stand_ins.taken.extend(keys.iter().map(marker));
    let process = &mut *task.process;
    let strings = process.memory.first_strings(task.cpu.gpr[RSP]).unwrap_or_default();
    for places in process.stand_ins.places_in(&strings) {
        process.label(places, process.secrets.stand_in_bits());
    }
}

fn arm(task: &mut Task, mut markers: Vec<Marker>) {
    let StandIns { known, tripwire, .. } = &mut task.process.stand_ins;
    let is_credential = |marker: &mut Marker| known.get(marker).is_some_and(|it| it.algorithm == CREDENTIAL);
    tripwire.credentials.extend(markers.extract_if(.., is_credential));
    let latest = &task.process.stand_ins.tripwire.latest;
    if markers.is_empty() || latest.as_ref().is_some_and(|(latest, _)| *latest == markers) {
        return;
    }
    let earlier = tripwire_runs(task).iter().map(Run::places).collect();
    let state = &mut task.process.stand_ins.tripwire;
    state.armed.extend(&markers);
    state.latest = Some((markers, earlier));
}

/// What has the label from private keys alone.
fn tripwire_runs(task: &Task) -> Vec<Run> {
    let (tripwire, mut runs) = (task.process.secrets.tripwire(), task.process.memory.labels().all_runs());
    let both = task.process.secrets.stand_in_bits();
    runs.retain(|run| run.label.0 & both.0 == tripwire.0);
    runs
}

/// A library is about to parse a file's text, which the program may go on to use in other ways. A function that `loads`
/// makes nothing of the text but a key, so until it returns the label is set aside, and it runs natively.
pub(super) fn begin_parsing(task: &mut Task, site: &Rc<Site>) -> Disposition {
    let (runs, tripwire) = (tripwire_runs(task), task.process.secrets.tripwire());
    let StandIns { watched, tripwire: state, .. } = &mut task.process.stand_ins;
    if state.set_aside.is_empty() {
        state.programs_own.clear();
    }
    state.programs_own.extend(runs.iter().map(Run::places));
    let is_labelled = !runs.is_empty() || !state.set_aside.is_empty();
    state.is_parsing = is_labelled;
    let loads = watched.loaders.iter().any(|code| code.start == task.cpu.rip);
    if !is_labelled || !loads || !can_lift(task) || answer::await_own_return(task, site).is_none() {
        return Disposition::Runs;
    }
    for places in runs.iter().filter(|run| run.label == tripwire).map(Run::places) {
        if let Some(bytes) = surroundings(task, &places) {
            task.process.stand_ins.tripwire.set_aside.push((places.clone(), bytes));
            task.process.memory.clear_labels(places);
        }
    }
    task.process.memory.open_clean_pages();
    Disposition::Runs
}

/// Puts the label back once no thread is in such a function, except on memory that has been used for something else.
pub(super) fn end_parsing(task: &mut Task) {
    if task.process.stand_ins.epilogues.values().any(|it| it.site.binding.effect == Effect::Parses) {
        return;
    }
    let tripwire = task.process.secrets.tripwire();
    for (places, bytes) in std::mem::take(&mut task.process.stand_ins.tripwire.set_aside) {
        if task.process.memory.is_public(&places) && surroundings(task, &places) == Some(bytes) {
            task.process.label(places, tripwire);
        }
    }
}

/// Enough bytes to tell that some places are unchanged, unless any is a secret's. A few alone might match by chance.
fn surroundings(task: &Task, places: &Range<u64>) -> Option<Vec<u8>> {
    let around = places.start & !15..places.end.next_multiple_of(16);
    Operands::new(task).bytes(if places.end - places.start < 8 { &around } else { places })
}

/// Whether a private key's label can be told from a credential's.
fn can_lift(task: &Task) -> bool {
    task.process.stand_ins.tripwire.credentials.is_empty() || !task.process.secrets.credential().is_public()
}

/// A library is loading a key from `input`. The others in its file count as loaded too, since most programs use only one.
pub(super) fn lift_tripwire(task: &mut Task, key: &StandIn, input: Range<u64>) {
    let (can_lift, is_labelled) = (can_lift(task), !task.process.memory.is_public(&input));
    let StandIns { known, taken, tripwire: state, .. } = &mut task.process.stand_ins;
    let is_beside = |other: &Marker| known.get(other).is_some_and(|other| other.path == key.path);
    // Otherwise the library is only copying a key that it has already.
    let is_news = is_labelled || state.armed.iter().any(is_beside);
    taken.extend(state.armed.extract_if(.., is_beside).chain([marker(key)]));
    let kept = match state.latest.take_if(|(markers, _)| markers.contains(&marker(key))) {
        _ if !can_lift || !is_news => return,
        _ if state.armed.is_empty() => {
            state.latest = None;
            state.users.clear();
            Vec::new()
        }
        Some((_, earlier)) => earlier,
        None => return,
    };
    let has_own_parser = !std::mem::take(&mut state.is_parsing) && is_number(task, &input);
    let runs = tripwire_runs(task);
    let process = &mut *task.process;
    let state = &mut process.stand_ins.tripwire;
    let mut kept = RangeSet::from_iter(kept.into_iter().chain(state.programs_own.iter().cloned()));
    if has_own_parser {
        let places = runs.iter().filter(|run| run.label == process.secrets.tripwire()).map(Run::places);
        let copies = Vec::from_iter(places.filter(|it| state.excerpts.surround(it, &process.memory)));
        state.has_copies |= !copies.is_empty();
        kept.extend(copies);
    }
    kept.remove(input);
    let tripwire = process.secrets.tripwire();
    for run in runs.into_iter().filter(|run| !kept.overlaps(&run.places())) {
        match Label(run.label.0 & !tripwire.0) {
            Label::PUBLIC => process.memory.clear_labels(run.places()),
            label => process.memory.labels_mut().set(Run { label, ..run }),
        }
    }
    process.memory.open_clean_pages();
}

/// Whether a library is being given one secret number, and not an encoding, in which the public key comes first.
fn is_number(task: &Task, input: &Range<u64>) -> bool {
    /// Two bytes for a sign, most of a marker, and a whole one.
    const START: u64 = 2 + 24 + 24;
    let start = Operands::new(task).bytes(&(input.start..input.end.min(input.start + START)));
    start.is_some_and(|start| find_marker(&start).is_some())
}

/// A library is about to copy a secret number out of a key.
pub(super) fn reset_tripwire(task: &mut Task, marker: Marker, places: Range<u64>) {
    // A library may load the copy at once. What has the label already is no part of that.
    if task.process.stand_ins.tripwire.armed.is_empty() {
        let runs = tripwire_runs(task);
        task.process.stand_ins.tripwire.programs_own.extend(runs.iter().map(Run::places));
    }
    arm(task, vec![marker]);
    let label = task.process.secrets.tripwire();
    task.process.label(places, label);
    note_tripwire_users(task);
}

/// A function is about to allocate a block, and to copy the binding's `key` into it.
pub(super) fn isolate_copy(task: &mut Task, binding: &Binding) {
    let places = binding.key.as_ref().and_then(|key| Operands::new(task).region(key));
    let label = task.process.secrets.stand_in_bits();
    if !label.is_public() && places.is_some_and(|it| task.process.memory.labels().union(it) == label) {
        task.isolate_next_block();
    }
}

/// A string function has faulted, and is about to start again. Its first argument is that of its `caller`, if that copies.
pub fn isolate_copy_by(task: &mut Task, caller: u64) {
    let mut sites = task.process.stand_ins.watched.around(caller);
    sites.retain(|it| it.binding.effect == Effect::Isolates);
    sites.iter().for_each(|it| isolate_copy(task, &it.binding));
}

/// The credential that these bytes are likeliest to come from, if they have the label.
pub(super) fn source_of(task: &Task, places: Range<u64>) -> Option<Marker> {
    let (label, found) = (task.process.secrets.stand_in_bits(), task.process.memory.labels().union(places));
    let StandIns { taken, tripwire, .. } = &task.process.stand_ins;
    tripwire.credentials.iter().copied().filter(|_| found == label).min_by_key(|it| taken.contains(it))
}

/// The thread has labelled bytes in hand.
pub fn note_tripwire_users(task: &mut Task) {
    if task.process.stand_ins.tripwire.is_set() {
        let stack = stack::unwind(task);
        let process = &mut *task.process;
        let objects = stack.iter().filter_map(|&address| process.objects.at(address));
        process.stand_ins.tripwire.users.extend(objects.map(|object| object.name()));
    }
}

/// Why bytes that have the label may not leave. `None` if that was the last refusal's reason too, which the user has.
pub fn tripwire_reason(task: &mut Task) -> Option<String> {
    note_tripwire_users(task);
    let reason = match armed_key(task) {
        Some(key) => {
            let (key, advice) = (describe(key), advice(task, key));
            format!("it would write out a copy of the stand-in for {key}, or something computed from it; {advice}")
        }
        None => "it would write out the stand-in for a key's password; give it only to a library that loads the key".to_owned(),
    };
    let last = task.process.stand_ins.tripwire.refusal.replace(reason.clone());
    (last.as_ref() != Some(&reason)).then_some(reason)
}

/// For a program that is failing. A library that checks keys calls a stand-in invalid, and writes none of it.
pub fn warn_of_stand_in(task: &Task) {
    let StandIns { taken, tripwire, .. } = &task.process.stand_ins;
    let is_taken = |key: &StandIn| taken.contains(&marker(key));
    // A program that has loaded the key is likelier to be failing for what it was refused.
    let is_unused =
        |key: &&StandIn| !is_taken(key) || tripwire.armed.contains(&marker(key)) && !tripwire.has_other_cause;
    if let Some(key) = armed_key(task).filter(is_unused).filter(|_| tripwire.refusal.is_none()) {
        let is_unparsed = !is_taken(key) && tripwire.in_openssh_format.contains(&marker(key));
        let advice = match is_unparsed && key.algorithm == "rsa" {
            // No stand-in can pass such a check, since only the real primes give the real modulus.
            true => format!(
                "a program that parses OpenSSH's format and checks an RSA key's primes, as Python's `cryptography` \
                 does, cannot load it; ask {} for an ECDSA key, or to convert this one with \
                 `ssh-keygen -p -N '' -m PEM` so that it can be loaded as PEM",
                key.owner
            ),
            false => advice(task, key),
        };
        say(&format!("warning: the program read a stand-in for {}; {advice}", describe(key)));
    }
}

/// The likeliest source of labelled bytes: a stand-in that no library has taken, if there is one.
fn armed_key(task: &Task) -> Option<&StandIn> {
    let StandIns { known, taken, tripwire, .. } = &task.process.stand_ins;
    let credential = tripwire.credentials.iter().min_by_key(|it| taken.contains(*it));
    let loaded = taken.iter().filter(|_| tripwire.outlives_loading());
    tripwire.armed.iter().chain(credential).chain(loaded).find_map(|marker| known.get(marker))
}

fn advice(task: &Task, key: &StandIn) -> String {
    let (stand_ins, view) = (&task.process.stand_ins, &task.process.view);
    // The C library only copies for its callers.
    let plumbing = view.summaries.iter().filter(|it| it.stand_ins).flat_map(|it| &it.functions);
    let is_plumbing =
        |name: &&String| plumbing.clone().any(|it| it.object.is_some() && it.matches_object(name));
    let name = |file: &String| match stand_ins.watched.unserved.get(file) {
        Some(library) => format!("{library} ({file})"),
        None => file.clone(),
    };
    let users = Vec::from_iter(stand_ins.tripwire.users.iter().filter(|it| !is_plumbing(it)).map(name));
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
