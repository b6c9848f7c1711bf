//! The label on a stand-in: setting it, lifting it, and saying why it has refused an output.
//!
//! All stand-ins share one label. While another has it too, a key that is loaded is told apart by time: if it was the
//! last to be read, whatever has gained the label since is its own.

use std::collections::BTreeSet;
use std::ops::Range;

use taint::{Label, Run};
use wire::keys::{Marker, StandIn};

use super::describe;
use crate::stderr::say;
use crate::task::Task;

#[derive(Default)]
pub struct State {
    /// The stand-ins whose bytes have the label.
    armed: BTreeSet<Marker>,
    /// The stand-ins that were read last, and the places that had the label before.
    latest: Option<(Vec<Marker>, Vec<Range<u64>>)>,
    /// The files whose code has handled those bytes, for the message.
    users: BTreeSet<String>,
    /// An output has been refused.
    is_explained: bool,
}

fn marker(key: &StandIn) -> Marker {
    key.marker[..].try_into().unwrap_or_default()
}

impl Task {
    /// Says whether what is being read from a stand-in file is to have the label. A library that has loaded these
    /// keys may read their file again, for the certificates beside them.
    pub fn arms_tripwire(&mut self, keys: &[StandIn]) -> bool {
        self.learn(keys);
        let stand_ins = &self.process.stand_ins;
        let is_scanning =
            |address: &u64| stand_ins.watched.scanners.iter().any(|code| code.contains(address));
        let are_taken = !keys.is_empty() && keys.iter().all(|key| stand_ins.taken.contains(&marker(key)));
        if are_taken && self.unwind().iter().any(is_scanning) {
            return false;
        }
        self.arm(keys.iter().map(marker).collect());
        true
    }

    fn arm(&mut self, markers: Vec<Marker>) {
        let latest = &self.process.stand_ins.tripwire.latest;
        if markers.is_empty() || latest.as_ref().is_some_and(|(latest, _)| *latest == markers) {
            return;
        }
        let earlier = self.tripwire_runs().iter().map(Run::places).collect();
        let state = &mut self.process.stand_ins.tripwire;
        state.armed.extend(&markers);
        state.latest = Some((markers, earlier));
    }

    fn tripwire_runs(&self) -> Vec<Run> {
        let (tripwire, mut runs) = (self.process.secrets.tripwire(), self.process.memory.labels().all_runs());
        runs.retain(|run| run.label.0 & tripwire.0 != 0);
        runs
    }

    /// A library has loaded a key. The others in its file count as loaded too, since most programs use only the first.
    pub(super) fn lift_tripwire(&mut self, key: &StandIn) {
        let stand_ins = &mut self.process.stand_ins;
        let is_beside =
            |other: &Marker| stand_ins.known.get(other).is_some_and(|other| other.path == key.path);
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
        let runs = self.tripwire_runs();
        let process = &mut *self.process;
        let tripwire = process.secrets.tripwire();
        for run in runs.into_iter().filter(|run| !is_kept(run)) {
            match Label(run.label.0 & !tripwire.0) {
                Label::PUBLIC => process.memory.clear_labels(run.places()),
                label => process.memory.labels_mut().set(Run { label, ..run }),
            }
        }
        process.memory.open_clean_pages();
    }

    /// A library is about to copy a secret number out of a key.
    pub(super) fn reset_tripwire(&mut self, key: &StandIn, number: Range<u64>) {
        self.arm(vec![marker(key)]);
        let (middle, label) = (number.start.midpoint(number.end), self.process.secrets.tripwire());
        self.process.label(middle..middle + 1, label);
        self.note_tripwire_users();
    }

    /// The thread has labelled bytes in hand.
    pub fn note_tripwire_users(&mut self) {
        if !self.process.stand_ins.tripwire.armed.is_empty() {
            let stack = self.unwind();
            let process = &mut *self.process;
            let objects = stack.iter().filter_map(|&address| process.objects.at(address));
            process.stand_ins.tripwire.users.extend(objects.map(|object| object.name()));
        }
    }

    /// Why bytes that have the label may not leave.
    pub fn tripwire_reason(&mut self) -> String {
        self.note_tripwire_users();
        self.process.stand_ins.tripwire.is_explained = true;
        let Some(key) = self.armed_key() else {
            return "it would write out the stand-in for a key's password; give it only to a library that loads the key"
                .to_owned();
        };
        let (key, advice) = (describe(key), self.advice(key));
        format!(
            "it would write out a copy of the stand-in for {key}, or something computed from it; {advice}"
        )
    }

    /// For a program that is failing. A library that checks keys calls a stand-in invalid, and writes none of it.
    pub fn warn_of_stand_in(&self) {
        if let Some(key) = self.armed_key().filter(|_| !self.process.stand_ins.tripwire.is_explained) {
            say(&format!("warning: the program read a stand-in for {}; {}", describe(key), self.advice(key)));
        }
    }

    fn armed_key(&self) -> Option<&StandIn> {
        let stand_ins = &self.process.stand_ins;
        stand_ins.tripwire.armed.iter().find_map(|marker| stand_ins.known.get(marker))
    }

    fn advice(&self, key: &StandIn) -> String {
        let (stand_ins, view) = (&self.process.stand_ins, &self.process.view);
        // The C library only copies for its callers.
        let plumbing = view.summaries.iter().filter(|it| it.stand_ins).flat_map(|it| &it.functions);
        let is_plumbing =
            |name: &&String| plumbing.clone().any(|it| it.object.is_some() && it.matches_object(name));
        let users = Vec::from_iter(stand_ins.tripwire.users.iter().filter(|it| !is_plumbing(it)).cloned());
        let users = if users.is_empty() { "the program".to_owned() } else { users.join(", ") };
        let bound =
            view.summaries.iter().filter_map(|it| Some(it.bindings.as_ref()?.object.trim_end_matches('*')));
        format!(
            "no summary serves what {users} did with it, so use a program that signs through {}, or ask {} for \
             `visits: process`",
            Vec::from_iter(bound).join(" or "),
            key.owner
        )
    }
}
