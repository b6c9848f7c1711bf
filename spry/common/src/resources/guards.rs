//! Guarded files. Every guard whose rule matches any of a file's names applies, whichever rule wins otherwise.
//!
//! A guard goes by name, so the names must stay put: nothing moves into or out of a guard, no second name is
//! made, and the directories and links that lead to a guarded file cannot be changed. A guarded file that is
//! open for writing stays in the root process.

use std::path::PathBuf;

use policy::{Act, Glob, Guard, Party};
use wire::local::Inode;

use super::{Caller, Failure, Grant, Result, inode, raw};

impl<'a> Caller<'a> {
    /// Checks an act against the guards, and any but a read against the rule. `secrets` label what is written.
    pub fn allow(self, grant: &Grant, act: Act, secrets: &[String]) -> Result<()> {
        if !self.who.logged.contains(&grant.real) && grant.guards.iter().any(|guard| guard.log) {
            return Err(Failure::Unlogged(grant.real.clone()));
        }
        self.judge(grant, act, secrets)
    }

    /// Like `allow`, but wants no entry in the audit log, for `access(2)`.
    pub fn judge(self, grant: &Grant, act: Act, secrets: &[String]) -> Result<()> {
        let party = Party { domain: &self.view.home, host: &self.who.host, program: &self.who.program };
        match grant.guards.iter().find_map(|guard| guard.objection(act, &party)) {
            Some(objection) => {
                Err(grant.refuse(format!("{objection}; only {} can change that", self.view.domain)))
            }
            None if act == Act::Read => Ok(()),
            None => grant.allow_write(self.visitor, secrets),
        }
    }

    pub fn guards(self) -> impl Iterator<Item = (&'a Glob, &'a Guard)> {
        let own = self.view.rules.iter().filter(move |rule| self.view.serves(rule));
        own.filter_map(|rule| rule.path().zip(rule.guard.as_deref()))
    }

    /// A guard knows its files by inode too, so under a hard link or a bind mount.
    pub fn guards_of(self, names: &[PathBuf], file: Option<&Inode>) -> Result<Vec<Guard>> {
        let file = file.filter(|_| self.guards().next().is_some());
        let (others, _) = file.map(|file| self.protected_names(file)).transpose()?.unwrap_or_default();
        let is_this =
            |other: Inode| file.is_some_and(|it| (it.device, it.number) == (other.device, other.number));
        let applies = |glob: &Glob| {
            names.iter().chain(&others).any(|name| glob.matches(raw(name)))
                // Only regular files have other names on record.
                || glob.fixed_part() == glob.as_str() && inode(glob.as_str().as_ref(), true).is_some_and(is_this)
        };
        Ok(self.guards().filter(|(glob, _)| applies(glob)).map(|(_, guard)| guard.clone()).collect())
    }
}
