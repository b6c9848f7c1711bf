//! Refuses a file that holds a copy of a secret, under a rule with no secret.
//!
//! A refusal must not answer a visitor's guess, and nor must the time that a search takes. So what a visitor writes is
//! marked, and never searched. A mark must not hide a copy either, so a file is searched to its end before a visitor changes it.
//! A file is judged in whole chunks, so a refusal does not tell just where a copy is.

use std::collections::HashSet;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use archive::{Format, HEAD, has_embedded};
use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;
use spry_common::protocol::{CopyAnswer, CopyQuestion};
use spry_common::resources::{
    Caller, Cleared, Failure, Grant, OpenFile, Result, SLICE, Subject, read_up_to, shown, unsearched,
    with_data,
};
use spry_common::{Current, Version, fd_path};
use wire::local::change::Attribute;

use super::inodes::Inodes;
use super::marks::{Digests, MOST_IN_MEMORY, Marks, digests};
use super::prints::MOST_BYTES;
use super::secrets::Sought;

const CHUNK: u64 = 256 << 10;
/// A chunk is searched with this much on each side, which has room for all that makes a copy.
const MARGIN: u64 = 32 << 10;
/// When so many chunks are known to be clean, that starts afresh.
const MOST_CLEAN: usize = 1 << 16;
/// The longest that one call may search before a change. Spry serves nothing else meanwhile.
const MAX_WAIT: Duration = Duration::from_secs(2);

pub struct Copies {
    rules: Arc<Current>,
    inodes: Arc<Inodes>,
    marks: Marks,
    /// Each has the generation of the secrets, the file, and the chunk's offset.
    clean: HashSet<(u64, Version, u64)>,
}

impl Copies {
    pub fn new(rules: Arc<Current>, inodes: Arc<Inodes>) -> Self {
        Self { rules, inodes, marks: Marks::default(), clean: HashSet::new() }
    }

    pub fn answer(&mut self, caller: Caller, file: &OpenFile, question: CopyQuestion) -> Result<CopyAnswer> {
        let OpenFile { fd, grant, .. } = file;
        Ok(match question {
            CopyQuestion::Read(range) => CopyAnswer::Cleared(self.allow_read(file, range)?),
            CopyQuestion::Stream([last, next]) => {
                let sought = self.sought(grant, SystemTime::now())?;
                let found =
                    sought.index.find_same(&next).or_else(|| sought.index.find(&[last, next].concat()));
                self.judge(&sought, grant, found).map(|()| CopyAnswer::Done)?
            }
            _ if !caller.marks(fd, grant) => return Err(Errno::INVAL.into()),
            CopyQuestion::Claim { offset, length, unpacked } => {
                let appends = fs::fcntl_getfl(fd)?.contains(OFlags::APPEND);
                let start = if appends { u64::MAX } else { offset.map_or_else(|| fs::tell(fd), Ok)? };
                let range = start..start.saturating_add(length);
                CopyAnswer::Claimed(self.claim(caller, &reopen(fd, grant)?, grant, range, unpacked)?)
            }
            CopyQuestion::Wrote { claimed, written } => {
                let written = if file.is_guarded_for_writing() { file.written.clone() } else { written };
                let appends = fs::fcntl_getfl(fd)?.contains(OFlags::APPEND);
                self.extend_mark(&reopen(fd, grant)?, claimed, written, appends)?;
                CopyAnswer::Done
            }
            CopyQuestion::Sought { with_prints } => {
                let sought = self.sought(grant, Version::of(fd)?.settled())?;
                let from = if with_prints { self.whole_mark(&reopen(fd, grant)?, grant)? } else { 0 };
                let is_needed = with_prints && from < Version::of(fd)?.size;
                let prints = if is_needed { sought.prints.clone() } else { Vec::new() };
                CopyAnswer::Sought { generation: sought.generation, from, prints }
            }
        })
    }

    /// Searches the chunks that have some of `range`.
    pub fn allow_read(&mut self, file: &OpenFile, range: Range<u64>) -> Result<Cleared> {
        let version = Version::of(&file.fd)?;
        let is_settled = version.time_to_settle().is_zero();
        let (asked, range) =
            (range.clone(), range.start / CHUNK * CHUNK..range.end.min(version.size).next_multiple_of(CHUNK));
        let generation = self.inodes.generation();
        let is_known = |at: &u64| self.clean.contains(&(generation, version, *at));
        let unknown = Vec::from_iter(range.clone().step_by(CHUNK as usize).filter(|at| !is_known(at)));
        if !unknown.is_empty() {
            let (sought, readable) =
                (self.sought(&file.grant, version.settled())?, reopen(&file.fd, &file.grant)?);
            // The answer for a file that has not settled serves only this read.
            let from = self.mark(&readable, &file.grant, if is_settled { range.clone() } else { asked })?;
            for at in unknown {
                self.judge(
                    &sought,
                    &file.grant,
                    sought.index.find(&window(&readable, at, from..version.size)?),
                )?;
                if self.clean.len() == MOST_CLEAN {
                    self.clean.clear();
                }
                self.clean.extend(is_settled.then_some((sought.generation, version, at)));
            }
        }
        Ok(Cleared { version: is_settled.then_some(version), range })
    }

    /// Makes a visitor's change to a file's length, after which its mark still holds.
    pub fn around_change<T>(
        &mut self,
        caller: Caller,
        Subject { fd, grant, .. }: &Subject,
        attribute: Option<Attribute>,
        change: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let Some(Attribute::Length(end @ 1..)) = attribute.filter(|_| caller.marks(fd, grant)) else {
            return change();
        };
        caller.allow(grant, policy::Act::Change, &[])?;
        let file = reopen(fd, grant)?;
        let claimed = self.claim(caller, &file, grant, end - 1..end.saturating_add(1), None)?;
        let changed = change()?;
        self.extend_mark(&file, claimed, end..end, false)?;
        Ok(changed)
    }

    /// Extends a file's mark to its end, which is returned, unless that would cover a copy. `range` is about to be changed.
    ///
    /// Only the main process can have packed data searched. `unpacked` is a version in which it found nothing.
    fn claim(
        &mut self,
        caller: Caller,
        file: &OwnedFd,
        grant: &Grant,
        range: Range<u64>,
        unpacked: Option<Version>,
    ) -> Result<u64> {
        if !self.marks.has_room(file)? {
            return Err(grant.refuse(format!(
                "visitors have changed {MOST_IN_MEMORY} files that can have no extended attribute; its owner can \
                 restart Spry, and use a file system that has them"
            )));
        }
        let (from, version) = (self.mark(file, grant, range)?, Version::of(file)?);
        if from == version.size {
            return Ok(from);
        }
        let may_be_packed = unpacked != Some(version) && caller.screens(grant);
        if may_be_packed
            && from == 0
            && Format::of(&read_up_to(file, 0, HEAD)?, grant.real.as_bytes()).is_some()
        {
            return Err(unsearched(grant));
        }
        let sought = caller.screens(grant).then(|| self.sought(grant, version.settled())).transpose()?;
        let (deadline, mut changed) = (Instant::now() + MAX_WAIT, Digests::new());
        for at in with_data(file, from..version.size, CHUNK) {
            if Instant::now() > deadline {
                self.marks.set(file, from, at.max(from), changed)?;
                return Err(grant.refuse("it is still being searched for secrets; try again"));
            }
            // These come first, so that a change during the search makes the mark lapse.
            changed.extend(digests(file, at.max(from)..at + CHUNK, version.size)?);
            if let Some(sought) = &sought {
                let window = window(file, at, from..version.size)?;
                self.judge(sought, grant, sought.index.find(&window))?;
                if may_be_packed && has_embedded(&window) {
                    return Err(unsearched(grant));
                }
            }
        }
        self.marks.set(file, from, version.size, changed)?;
        Ok(version.size)
    }

    /// How many bytes a file's mark covers, judging by those in `range`.
    fn mark(&mut self, file: &OwnedFd, grant: &Grant, range: Range<u64>) -> Result<u64> {
        self.marks.end(file, range)?.ok_or_else(|| Failure::unfinished(grant))
    }

    /// The same, judging by them all.
    fn whole_mark(&mut self, file: &OwnedFd, grant: &Grant) -> Result<u64> {
        let (mut end, deadline) = (self.mark(file, grant, 0..1)?, Instant::now() + MAX_WAIT);
        for at in with_data(file, 0..end, SLICE) {
            if Instant::now() > deadline {
                return Err(grant.refuse("it takes too long to search for secrets; try again, or divide it"));
            }
            end = self.mark(file, grant, at..at + SLICE)?;
        }
        Ok(end)
    }

    /// Marks a file to the end of what a visitor has `written`, unless someone else has added a copy since the claim.
    fn extend_mark(
        &mut self,
        file: &OwnedFd,
        claimed: u64,
        written: Range<u64>,
        appends: bool,
    ) -> Result<()> {
        // Otherwise the visitor chooses the size of the gap, and not every file system can skip a hole.
        let gap =
            claimed..if appends { written.start } else { written.start.min(claimed.saturating_add(CHUNK)) };
        let is_clean = gap.is_empty() || {
            let sought =
                self.inodes.sought_in(&self.rules.get(), SystemTime::now()).filter(|it| it.unread.is_none());
            let is_clean = |bytes: Vec<u8>| {
                sought.as_ref().is_some_and(|it| it.index.find(&bytes).is_none()) && !has_embedded(&bytes)
            };
            with_data(file, gap.clone(), CHUNK).all(|at| window(file, at, gap.clone()).is_ok_and(is_clean))
        };
        let end = if is_clean { written.end.max(claimed) } else { claimed }.min(Version::of(file)?.size);
        let mut changed = digests(file, gap, end)?;
        changed.extend(digests(file, written, end)?);
        Ok(self.marks.set(file, claimed, end, changed)?)
    }

    /// What to search bytes for that were `written` by some time. A secret may have been written just then, with its copy.
    fn sought(&self, grant: &Grant, written: SystemTime) -> Result<Arc<Sought>> {
        let sought = self.inodes.sought_in(&self.rules.get(), written).ok_or_else(|| {
            grant.refuse(
                "there are too many secret files to search it for now; try again, or its owner can narrow the wildcards \
                 of their rules",
            )
        })?;
        let Some(unread) = &sought.unread else { return Ok(sought) };
        Err(grant.refuse(format!(
            "it cannot be searched for copies of the secret files, which are over {} MiB in all; its owner can add \
             `sample_for_copies: true` to the rule for {}",
            MOST_BYTES >> 20,
            shown(unread)
        )))
    }

    fn judge(&self, sought: &Sought, grant: &Grant, found: Option<usize>) -> Result<()> {
        let Some(found) = found else { return Ok(()) };
        // A visitor that could put a guess in a secret file would learn from the name whether this file has it too.
        let rules = self.rules.get();
        let what = match rules.on_host.rules.iter().any(|rule| rule.write && rules.is_sought(rule)) {
            true => "a secret file".to_owned(),
            false if found >= sought.present => {
                format!("an earlier value of the secret file {}", shown(&sought.names[found]))
            }
            false => format!("the secret file {}", shown(&sought.names[found])),
        };
        Err(grant.refuse(format!(
            "it holds a copy of {what}; its owner can remove it, give it a rule with `secret:`, \
             or let it out with `expose_private_keys: true`"
        )))
    }
}

/// A descriptor that reads, whatever the program's does, and has a position of its own.
fn reopen(fd: &OwnedFd, grant: &Grant) -> Result<OwnedFd> {
    fs::open(fd_path(fd), OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty()).map_err(
        |errno| {
            grant.refuse(format!(
                "Spry cannot read it to search it for secrets: {errno}; its owner can make it readable"
            ))
        },
    )
}

/// As much of a chunk and its margins as is `within` a range.
fn window(file: &OwnedFd, chunk: u64, within: Range<u64>) -> rustix::io::Result<Vec<u8>> {
    let start = chunk.saturating_sub(MARGIN).max(within.start);
    read_up_to(file, start, within.end.min(chunk + CHUNK + MARGIN).saturating_sub(start) as usize)
}
