//! Where `..` leads, and what programs call a directory that they have reached through links.
//!
//! Home routes a call by its name, and a name with `..` could be anyone's. Only a directory's owner can see the
//! links that lead to it, so home asks it for the parent's name, and routes by that.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use policy::Access;
use rustix::io::Errno;
use spry_common::resources::{
    Failure, Result, bytes, is_of_a_process, normal, placed, raw, resolve, shown, within_limit,
};
use wire::local::Reply;

use super::privilege::RootCaller;

impl RootCaller<'_> {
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
}
