//! Holds back a compressed file or an archive until it is known to have no private key packed in it.
//!
//! Nothing here unpacks anything. The main process has the whole file searched, and tells the open file the verdict,
//! which holds for one [`Version`]. A read is judged after it is made, so its bytes are that version's.

use std::os::fd::OwnedFd;

use archive::{Format, HEAD};
use rustix::io::{self, Errno};

use super::{Failure, Grant, OpenFile, Result, read_up_to};
use crate::Version;

/// Either that the file may be read, or else why not.
pub type Verdict = Result<(), String>;

impl OpenFile {
    /// The file's present version, if it is an archive and that version has no verdict.
    pub fn unsearched(&self) -> io::Result<Option<Version>> {
        if !self.is_screened_in_place() || !self.is_archive()? {
            return Ok(None);
        }
        let version = Version::of(&self.fd)?;
        Ok(Some(version).filter(|_| self.verdict_on(version).is_none()))
    }

    /// Refuses an archive, unless its present version has been cleared.
    pub fn allow_packed(&self) -> Result<()> {
        if !self.is_screened_in_place() || !self.is_archive()? {
            return Ok(());
        }
        match self.verdict_on(Version::of(&self.fd)?) {
            Some(verdict) => verdict.clone().map_err(|why| refuse_packed(&self.grant, &why)),
            None if self.is_guarded_for_writing() => Err(self.grant.refuse(
                "a guarded archive is not searched for private keys while it is open for writing; open it one way only",
            )),
            None => Err(self.grant.refuse("it changed while it was searched for private keys; try again")),
        }
    }

    /// Lets a handle that has just written to a file which it could read go on reading and changing it, as `zip` does
    /// with an archive that is unfinished. Another `size` means that someone else has written too.
    pub(super) fn clear_own_write(&mut self, size: u64) {
        let version = Version::of(&self.fd).ok().filter(|version| version.size == size);
        self.verdict = version.map(|version| (version, Ok(())));
    }

    fn verdict_on(&self, version: Version) -> Option<&Verdict> {
        self.verdict.as_ref().filter(|(judged, _)| *judged == version).map(|(_, verdict)| verdict)
    }

    fn is_archive(&self) -> io::Result<bool> {
        Ok(Format::of(&head(&self.fd)?, self.grant.real.as_bytes()).is_some())
    }
}

/// A descriptor that cannot read has nothing to give away.
fn head(fd: &OwnedFd) -> io::Result<Vec<u8>> {
    read_up_to(fd, 0, HEAD).or_else(|errno| if errno == Errno::BADF { Ok(Vec::new()) } else { Err(errno) })
}

pub fn refuse_packed(grant: &Grant, why: &str) -> Failure {
    grant.refuse(format!(
        "{why}, and the rule for {} does not make it secret; its owner can move it, \
         give it a rule with `secret:`, or let it out with `expose_private_keys: true`",
        grant.rule.resource
    ))
}
