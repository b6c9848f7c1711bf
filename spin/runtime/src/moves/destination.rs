//! Choosing where the process goes for bytes that are not here, and where it may not go.

use std::collections::BTreeSet;

use taint::Run;
use wire::delta::Wanted;

use crate::secrets::{describe, may_read};
use crate::task::Task;

impl Task {
    /// Moves to where an instruction's inputs can all be read.
    pub fn go_to_bytes(&mut self, needs: &[Run]) {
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
            return self.go_home(cause);
        }
        let readers = view.secrets.values().flat_map(|secret| &secret.readers);
        let Some(reader) =
            holders.iter().chain(readers).find(|domain| may_read(view, domain, &names)).cloned()
        else {
            let sources = describe(view, &names);
            self.stop(&format!(
                "an instruction needs {sources}, and no one domain may read them all; release one first, or add a common reader"
            ))
        };
        match holders.into_iter().find(|holder| *holder != reader) {
            Some(holder) => self.fetch_for_reader(Wanted { holder, reader }),
            None => self.travel(&reader, cause),
        }
    }

    fn holders(&self, runs: &[Run]) -> BTreeSet<String> {
        runs.iter()
            .filter_map(|run| self.process.secrets.class(run))
            .map(|class| class.holder.clone())
            .collect()
    }

    /// In a twin: has home fetch holes that this domain may read. Says whether there are any.
    pub fn ask_home_for(&mut self, runs: &[Run]) -> bool {
        let (view, reader) = (&self.process.view, self.process.view.domain.clone());
        let allowed =
            self.process.is_abroad() && may_read(view, &reader, &self.process.secrets.names_in(runs));
        let wanted =
            self.holders(runs).pop_first().filter(|_| allowed).map(|holder| Wanted { holder, reader });
        self.process.journey.report.wanted = wanted;
        self.process.journey.report.wanted.is_some()
    }

    /// Visits a holder just so that it seals, for another reader, all that the other may read.
    pub fn fetch_for_reader(&mut self, Wanted { holder, reader }: Wanted) {
        let cause = format!("bytes for {reader}");
        self.process.journey.heir = Some(reader);
        self.travel(&holder, cause);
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
