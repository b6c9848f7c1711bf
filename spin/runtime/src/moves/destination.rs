//! Choosing where the process goes for bytes that are not here, and where it may not go.

use std::collections::BTreeSet;

use anyhow::anyhow;
use taint::Run;
use wire::delta::Wanted;

use super::setback::Missed;
use crate::secrets::{describe, may_read};
use crate::task::Task;

/// A peer that cannot be visited, and why.
type Outage = (String, String);

impl Task {
    /// Moves to where an instruction's inputs can all be read.
    pub fn go_to_bytes(&mut self, needs: &[Run]) {
        self.seek_bytes(needs, true).unwrap_or_else(|outage| self.give_up(outage));
    }

    fn give_up(&self, (peer, reason): Outage) -> ! {
        self.abandon(&anyhow!("cannot go on without {peer}: {reason}"))
    }

    /// The same, if the peer can be reached. If the visit is only to be tried again, so is the instruction.
    pub fn seek_bytes(&mut self, needs: &[Run], insist: bool) -> Result<(), Outage> {
        let (view, names, holders) =
            (&self.process.view, self.process.secrets.names_in(needs), self.holders(needs));
        let place = self.process.objects.at(self.cpu.rip).map(|object| object.locate(self.cpu.rip));
        let cause = format!(
            "bytes of {} in {}",
            Vec::from_iter(names.clone()).join(", "),
            place.as_deref().unwrap_or("generated code")
        );
        if self.process.is_abroad() {
            // Home meets the same instruction, and sees to it: only its policy has every secret.
            self.go_home(cause);
            return Ok(());
        }
        let readers = view.secrets.values().flat_map(|secret| &secret.readers);
        let holding = holders.iter().filter(|(_, lost)| !lost).map(|(holder, _)| holder);
        let Some(reader) = holding.chain(readers).find(|domain| may_read(view, domain, &names)).cloned()
        else {
            let sources = describe(view, &names);
            self.stop(&format!(
                "an instruction needs {sources}, and no one domain may read them all; release one first, or add a common reader"
            ))
        };
        match holders.into_iter().find(|(holder, lost)| *lost || *holder != reader) {
            Some((holder, lost)) => self.hand_on(Wanted { holder, reader, lost }, insist),
            None => self.go_to(&reader, cause, insist),
        }
    }

    fn go_to(&mut self, peer: &str, cause: String, insist: bool) -> Result<(), Outage> {
        match self.try_travel(peer, cause, insist) {
            Ok(()) | Err(Missed::Again) => Ok(()),
            Err(Missed::Down(reason) | Missed::Unfit(_, reason)) => Err((peer.to_owned(), reason)),
        }
    }

    /// Each domain that was left some of these bytes, and whether it has lost them.
    fn holders(&self, runs: &[Run]) -> BTreeSet<(String, bool)> {
        runs.iter()
            .filter_map(|run| self.process.secrets.class(run))
            .map(|class| (class.holder.clone(), class.lost))
            .collect()
    }

    /// In a twin: has home fetch holes that this domain may read. Says whether there are any.
    pub fn ask_home_for(&mut self, runs: &[Run]) -> bool {
        let (view, reader) = (&self.process.view, self.process.view.domain.clone());
        let allowed =
            self.process.is_abroad() && may_read(view, &reader, &self.process.secrets.names_in(runs));
        let wanted = self.holders(runs).pop_first().filter(|_| allowed).map(|(holder, lost)| Wanted {
            holder,
            reader,
            lost,
        });
        self.process.journey.report.wanted = wanted;
        self.process.journey.report.wanted.is_some()
    }

    pub fn fetch_for_reader(&mut self, wanted: Wanted) {
        self.hand_on(wanted, true).unwrap_or_else(|outage| self.give_up(outage));
    }

    /// Visits a holder just so that it seals, for another reader, all that the other may read.
    fn hand_on(&mut self, Wanted { holder, reader, lost }: Wanted, insist: bool) -> Result<(), Outage> {
        if lost {
            let reason = self.miss_lost_bytes(&holder);
            return Err((holder, reason));
        }
        let cause = format!("bytes for {reader}");
        self.process.journey.heir = Some(reader);
        self.go_to(&holder, cause, insist)
    }

    /// Stops a process that would carry one domain's unlabelled memory to another, against `exclusive`.
    pub(super) fn check_exclusive(&mut self, to: &str) {
        let process = &mut *self.process;
        process.journey.visited.insert(to.to_owned());
        let visited = &process.journey.visited;
        if let Some(other) = visited.iter().find(|other| *other != to)
            && let Some(exclusive) = visited.intersection(&process.view.exclusive).next()
        {
            let reason = format!(
                "it needs {to} after visiting {other}, and {exclusive} is `exclusive`; give {exclusive} a process of its own"
            );
            self.stop(&reason);
        }
    }
}
