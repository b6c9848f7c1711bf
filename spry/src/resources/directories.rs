//! Where `..` leads, and what programs call a directory that they have reached through links.
//!
//! Home routes a call by its name, and a name with `..` could be anyone's. Only a directory's owner can see the
//! links that lead to it, so home asks it for the parent's name, and routes by that.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use policy::{Access, Rule};
use rustix::io::Errno;
use wire::local::Reply;

use super::inodes::{raw, shown};
use super::locate::{Alias, Kind, is_of_a_process, normal, resolve, within_limit};
use super::{Caller, Failure, Result, bytes};

impl Caller<'_> {
    /// The data is the name of the directory that the kernel would take `..` in this one for.
    pub(super) fn parent(self, directory: &[u8]) -> Result<Reply> {
        if !directory.starts_with(b"/") || directory.contains(&0) {
            return Err(Errno::INVAL.into());
        }
        let given = normal(within_limit(OsStr::from_bytes(directory).as_ref())?);
        let refuse = |why: &str| Failure::Refused(format!("{}: {why}", shown(&given)));
        let rule = self.named.rule_for_directory(raw(&given)).filter(|rule| self.named.serves(rule));
        let rule = rule.ok_or_else(|| refuse("no rule gives it; make the two domains' policies agree"))?;
        if rule.access == Access::Deny {
            self.allow_access(&shown(&given), rule)?;
        }
        let real = |name: &Path| {
            let rule = self.named.rule_for_directory(raw(name)).filter(|rule| self.named.serves(rule));
            resolve(&rule.map_or(name.to_owned(), |rule| placed(rule, name)), true, &mut Vec::new())
        };
        let written = given.parent().unwrap_or(&given);
        let (directory, written_leads_to) = self.act_for(rule, || {
            let directory = real(&given)?;
            if is_of_a_process(&directory) {
                return Err(refuse("files under /proc/PID are never served; name another file"));
            }
            std::fs::metadata(directory.join("."))?;
            Ok((directory, real(written).ok()))
        })?;
        let parent = directory.parent().unwrap_or(&directory);
        let is_top = rule.path().is_some_and(|glob| given == Path::new(glob.fixed_part()));
        // The top of a tree that has `at` is like a mount point.
        if written_leads_to.as_deref() == Some(parent) || is_top && rule.at.is_some() {
            return Ok(bytes(raw(written).to_vec()));
        }
        match self.name_for(parent) {
            Some(name) => Ok(bytes(raw(&name).to_vec())),
            None if is_top || !self.visitor => Ok(bytes(raw(parent).to_vec())),
            None => Err(refuse("it links to a directory whose parent no rule gives; its owner can add one")),
        }
    }

    /// The name for a process to remember a directory by, so that it stays there when a link on the way is changed.
    /// There is none if the files inside would come under other rules than by the name `given`.
    pub(super) fn direct_name(self, given: &Path, real: &Path) -> Option<Vec<u8>> {
        let name = self.name_for(real)?;
        let mut globs = self.named.rules.iter().filter_map(Rule::path);
        let is_alike = |glob: &policy::Glob| {
            glob.same_inside(raw(given), raw(&name)) && glob.matches(raw(given)) == glob.matches(raw(&name))
        };
        globs.all(is_alike).then(|| raw(&name).to_vec())
    }

    /// What programs call a directory of this host, given with no links, if one of this domain's rules covers it.
    fn name_for(self, real: &Path) -> Option<PathBuf> {
        let written =
            |Alias { written, real: start }| Some(normal(&written.join(real.strip_prefix(start).ok()?)));
        let mut on_host =
            std::iter::once(real.to_owned()).chain(self.aliases(Kind::File).filter_map(written));
        on_host.find_map(|path| {
            self.named.rules.iter().filter(|rule| self.named.serves(rule)).find_map(|rule| {
                let rest = path.strip_prefix(rule.at.as_ref().or(rule.path())?.fixed_part()).ok()?;
                let name = normal(&Path::new(rule.path()?.fixed_part()).join(rest));
                let applies = self.named.rule_for_directory(raw(&name))?;
                (self.named.serves(applies) && placed(applies, &name) == path).then_some(name)
            })
        })
    }
}

fn placed(rule: &Rule, name: &Path) -> PathBuf {
    OsStr::from_bytes(&rule.place(raw(name))).into()
}
