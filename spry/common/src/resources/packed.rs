//! Holds back a compressed file or an archive until it is known to have no secret packed in it.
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
        version.inspect(|version| self.looked.note_own_write(*version));
        self.verdict = version.map(|version| (version, Ok(())));
    }

    /// From now on the file counts as an archive.
    pub fn note_embedded(&mut self) {
        // A verdict that its own write gave it was given with no search.
        self.verdict.take_if(|_| !self.has_embedded);
        self.has_embedded = true;
    }

    /// The version in which a search has found nothing.
    pub fn clean_version(&self) -> Option<Version> {
        let verdict = self.verdict.as_ref().filter(|_| self.is_archive() == Ok(true));
        verdict.filter(|(_, verdict)| verdict.is_ok()).map(|(version, _)| *version)
    }

    /// Runs `work`, which gives the file a new version by changing only its attributes.
    pub fn keeping_verdict<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let (before, result, after) = (Version::of(&self.fd), work(), Version::of(&self.fd));
        if let (Some((judged, _)), Ok(before), Ok(after)) = (&mut self.verdict, before, after)
            && *judged == before
            && (before.size, before.modified) == (after.size, after.modified)
        {
            *judged = after;
        }
        result
    }

    fn verdict_on(&self, version: Version) -> Option<&Verdict> {
        self.verdict.as_ref().filter(|(judged, _)| *judged == version).map(|(_, verdict)| verdict)
    }

    /// Whether an overwrite would make an archive of a file that is none. Its format could then hide what the file holds.
    pub(super) fn would_be_archive(&self, start: u64, data: &[u8]) -> io::Result<bool> {
        let mut head = if start < HEAD as u64 { head(&self.fd)? } else { return Ok(false) };
        head.resize(HEAD, 0);
        head[start as usize..].iter_mut().zip(data).for_each(|(old, new)| *old = *new);
        Ok(Format::of(&head, b"").is_some() && !self.is_archive()?)
    }

    pub(super) fn is_archive(&self) -> io::Result<bool> {
        Ok(self.has_embedded || Format::of(&head(&self.fd)?, self.grant.real.as_bytes()).is_some())
    }
}

/// A descriptor that cannot read has nothing to give away.
fn head(fd: &OwnedFd) -> io::Result<Vec<u8>> {
    read_up_to(fd, 0, HEAD).or_else(|errno| if errno == Errno::BADF { Ok(Vec::new()) } else { Err(errno) })
}

pub fn unsearched(grant: &Grant) -> Failure {
    Failure::Unsearched(format!(
        "{}: it holds packed data, which is searched for secrets only while the file is open, and not guarded for \
         writing; replace the whole file, or its owner can set `expose_private_keys: true`",
        grant.name
    ))
}

pub fn refuse_packed(grant: &Grant, why: &str) -> Failure {
    grant.refuse(format!(
        "{why}, and the rule for {} does not make it secret; its owner can move it, \
         give it a rule with `secret:`, or let it out with `expose_private_keys: true`",
        grant.rule.resource
    ))
}
