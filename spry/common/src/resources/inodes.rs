//! Applies the rules for a file's other names, which the root process knows by inode.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use policy::{Access, Rule};
use rustix::fs::{AtFlags, CWD};
use wire::local::Inode;

use super::{Caller, Failure, Grant, Result};

/// A file's device, number and time of birth. The last tells it from a later file with the same number.
pub type Identity = (u64, u64, i64);

impl<'a> Caller<'a> {
    /// Adds to a grant the secret and denying rules of the file's other names, past and present.
    pub fn restrict_by_inode(self, grant: &mut Grant, file: &Inode) -> Result<()> {
        let (present, lost) = self.protected_names(file)?;
        for (name, rule) in self.hiding_rules(&present) {
            self.allow_access(&format!("{}, which is also {}", grant.name, shown(name)), rule)?;
            grant.restrict(rule);
        }
        // A secret rule for its new name says what the file is now.
        let is_dropped = |rule: &Rule| rule.access == Access::Deny || !rule.labels().is_subset(&grant.labels);
        match self.hiding_rules(&lost).find(|(_, rule)| !grant.has_secret_rule && is_dropped(rule)) {
            Some((name, rule)) => Err(Failure::Refused(format!("{}: {}", grant.name, moved(name, rule)))),
            None => Ok(()),
        }
    }

    /// Those of `names` whose rule labels or denies, each with that rule.
    pub fn hiding_rules(self, names: &[PathBuf]) -> impl Iterator<Item = (&PathBuf, &'a Rule)> {
        let ruled = names.iter().filter_map(move |name| Some((name, self.view.rule_for_path(raw(name))?)));
        ruled.filter(move |(_, rule)| {
            self.view.serves(rule) && (rule.access == Access::Deny || !rule.labels().is_empty())
        })
    }
}

pub fn moved(name: &Path, rule: &Rule) -> String {
    let (what, place) = match rule.access {
        Access::Deny => ("denied", "in its place"),
        _ => ("secret", "under a rule with `expose_private_keys: true`"),
    };
    format!(
        "it is the {what} file that was {}; its owner can give it a rule with `secret:`, \
         or publish it by putting a copy {place}",
        shown(name)
    )
}

pub fn inode(path: &Path, follow: bool) -> Option<Inode> {
    Inode::at(CWD, path, if follow { AtFlags::empty() } else { AtFlags::SYMLINK_NOFOLLOW }).ok()
}

pub fn identity(file: &Inode) -> Identity {
    (file.device, file.number, file.born)
}

pub fn raw(path: &Path) -> &[u8] {
    path.as_os_str().as_bytes()
}

pub fn shown(path: &Path) -> String {
    path.display().to_string().escape_debug().to_string()
}
