//! Following the policy when Spry reloads it, or restarts with another.
//!
//! Spry keeps home's view in a file, and a process at home looks at that before a system call, at most once in
//! each `wire::VIEW_LAG`. It takes a new view whole, with two exceptions:
//!
//! - Summaries are applied as code is loaded. A secret that needs others is *barred*: its resources are refused.
//! - If the process has mapped or been given what is now secret, or its labels would change meaning, it stops.

use anyhow::{Context, Result, ensure};
use policy::{MAX_READABLE_SECRETS, Rule, TRIPWIRE, View};
use rustix::fs::{AtFlags, statat};

use super::checks::{self, open_descriptors};
use super::{Outcome, deny, remote};
use crate::guest::action::stop;
use crate::guest::{Process, Step, Task};
use crate::platform::descriptors::{Own, keep_spare};
use crate::platform::sys::{self, Errno};
use crate::secrets::{self, may_read};

pub(super) fn follow_policy(task: &mut Task) -> Step {
    if task.process.migration.errand.is_some() {
        return Ok(());
    }
    let home = task.process.role.home();
    let now = sys::now(libc::CLOCK_MONOTONIC_COARSE);
    if now.abs_diff(home.policy_version.looked_at) < wire::VIEW_LAG.as_nanos() as u64 {
        return Ok(());
    }
    home.policy_version.looked_at = now;
    home.degradations.retell();
    if let Err(error) = change_policy(task) {
        return stop(format!("the policy has changed, and {error:#}; start the program again"));
    }
    if Own::State.get().is_some() {
        keep_spare();
    }
    Ok(())
}

fn change_policy(task: &mut Task) -> Result<()> {
    let Some(view) = task.process.new_view()? else { return Ok(()) };
    let is_new = |rule: &&Rule| !rule.labels().is_empty() && !task.process.view.rules.contains(rule);
    let added = Vec::from_iter(view.rules.iter().filter(is_new).cloned());
    task.process.change_view(view)?;
    if added.is_empty() {
        return Ok(());
    }
    let is_added = |path: &[u8]| added.iter().filter_map(Rule::path).any(|glob| glob.matches(path));
    let maps = Own::Proc.read_text("self/maps").context("its mappings cannot be listed")?;
    for path in maps.lines().filter_map(|line| Some(line[line.find('/')?..].trim_end_matches(" (deleted)"))) {
        let alias = || checks::secret_name_of(task, path.as_bytes(), |rule| added.contains(rule));
        ensure!(!is_added(path.as_bytes()) && alias().is_none(), "it has {path} mapped, which is now secret");
    }
    let descriptors = open_descriptors().context("its descriptors cannot be listed")?;
    for fd in descriptors.into_iter().filter(|&fd| Own::numbered(fd).is_none()) {
        remote::disarm(task, "read", fd);
    }
    Ok(())
}

pub(super) fn refuse_barred<'a>(task: &mut Task, rules: impl Iterator<Item = &'a Rule>) -> Outcome<()> {
    let Process { role, view, .. } = &mut *task.process;
    let barred = &role.home().policy_version.barred;
    let Some(secret) = rules.flat_map(Rule::labels).find(|it| barred.contains(it)) else { return Ok(()) };
    let secret = secrets::describe(view, [&secret]);
    let reason =
        format!("{secret} needs summaries that the policy lacked when the program started; start it again");
    Err(deny(task, reason))
}

impl Process {
    fn new_view(&mut self) -> Result<Option<View>> {
        // A trial has no state directory, and one that has been emptied has no Spry.
        let stat = match Own::State.get().map(|state| statat(state, wire::VIEW_NAME, AtFlags::empty())) {
            None | Some(Err(Errno::NOENT)) => return Ok(None),
            Some(stat) => stat.context("Spry's copy of it is out of reach")?,
        };
        let stamp = Some((stat.st_ino, stat.st_mtime, stat.st_mtime_nsec));
        if std::mem::replace(&mut self.role.home().policy_version.stamp, stamp) == stamp {
            return Ok(None);
        }
        // Following the policy takes one descriptor at a time, and cannot wait until the program has one free.
        Own::Spare.close();
        let json = Own::State.read_text(wire::VIEW_NAME).context("it cannot be read")?;
        if self.view.has_json(&json) {
            return Ok(None);
        }
        let view = View::from_json(&json).ok().context("it comes from another release of Spry")?;
        Ok((view != self.view).then_some(view))
    }

    fn change_view(&mut self, mut view: View) -> Result<()> {
        if !self.can_move() {
            self.role.home().exposure.has_unsearched_reads = true;
        }
        let version = &mut self.role.home().policy_version;
        let old = &self.view;
        ensure!(view.domain == old.domain && view.home == old.home, "{} is no longer home", old.home);
        ensure!(
            view.secret_variables().all(|name| old.secret_variables().any(|known| known == name))
                && (view.rule_for_stdin().is_none() || old.rule_for_stdin().is_some()),
            "a variable or standard input that the program was started with is now secret"
        );
        let applied = version.applied.get_or_insert_with(|| {
            old.secrets.keys().flat_map(|secret| old.summaries_for(secret)).cloned().collect()
        });
        let is_barred =
            |secret: &&String| !view.summaries_for(secret).all(|summary| applied.contains(summary));
        version.barred = view.secrets.keys().filter(is_barred).cloned().collect();

        // Stand-ins outlast their secrets.
        if let Some(tripwire) = old.secrets.get(TRIPWIRE) {
            view.secrets.insert(TRIPWIRE.to_owned(), tripwire.clone());
        }
        if self.memory.is_private {
            for name in self.secrets.names(self.secrets.label_of(|_| true)) {
                let is_alike = || view.secrets[&name].public_addresses == old.secrets[&name].public_addresses;
                ensure!(
                    may_read(&view, &view.domain, [&name]) && is_alike(),
                    "it may hold secret {name:?} on the old terms"
                );
            }
        }
        // Any other process has yet to write a label with one of those bits.
        self.secrets.assign_bits(&view, self.memory.is_private || self.memory.labels().has_admitted());
        ensure!(self.secrets.readable.len() <= MAX_READABLE_SECRETS, "it has no label left for a new secret");
        // Holes may outlast their secret, and must still lead to its owner.
        for (name, secret) in old.secrets.iter().filter(|(_, secret)| !secret.readers.contains(&old.domain)) {
            view.secrets.entry(name.clone()).or_insert_with(|| secret.clone());
        }
        // The program has chosen its code.
        view.cpu = old.cpu.clone();
        self.secrets.configure(&view, &mut self.memory.engine);
        if self.stand_ins.watched.follow(&view, &mut self.memory) {
            self.role.forget_twins();
        }
        self.sites.adopt(&view, &mut self.memory);
        self.view = view;
        self.fit_fast_path_to_view();
        Ok(())
    }
}
