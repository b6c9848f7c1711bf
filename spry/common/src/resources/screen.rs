//! Keeps private keys from leaving unlabelled, as they would in a backup copy or beside a certificate.
//!
//! Every read of an unlabelled file is searched, together with as much of the file before it as a key could span.
//! What is returned comes from the very bytes that were searched, so a file that changes gains nothing.
//! A key is known by its start, so nothing may be written, or cut off, where that would leave the rest unknown.
//! Keys that are compressed are left to `packed`.

use std::os::fd::OwnedFd;

use archive::has_embedded;
use keyfile::{LONGEST_KEY, LOOKAHEAD, find_key};
use rustix::fs::{self, AtFlags, FileType, OFlags};
use rustix::io::{self, Errno};
use wire::local::Inode;

use super::streams::{Stop, Stream};
use super::{
    Caller, Failure, Grant, Identity, OpenFile, Result, identity, read_up_to, refuse_packed, unsearched,
};

/// `/proc`, `/sys`, debugfs and tracefs make up their files as they are read, and a read may consume.
const GENERATED: [libc::c_long; 4] =
    [libc::PROC_SUPER_MAGIC, libc::SYSFS_MAGIC, libc::DEBUGFS_MAGIC, libc::TRACEFS_MAGIC];

pub enum Screen {
    /// Any part of the file can be read again. `own_end` is its size, if it ends in what this handle added.
    Stored {
        own_end: Option<u64>,
    },
    Generated(Stream),
    Fifo(Identity),
}

impl Caller<'_> {
    /// Whether what is read under a grant is searched.
    pub fn screens(self, grant: &Grant) -> bool {
        // A label that the file has only through `accepts` is no use if it lets the key go to home.
        let is_hidden =
            !grant.labels.is_empty() && (!self.visitor || self.check_home_may_read(grant).is_err());
        !(grant.has_secret_rule || grant.exposes_keys || is_hidden)
    }

    /// Whether what a visitor writes to a file is marked as its own. One that is exposed now may be renamed and searched.
    pub fn marks(self, fd: &OwnedFd, grant: &Grant) -> bool {
        self.seeks_copies
            && (self.screens(grant) || grant.exposes_keys)
            && fs::fstat(fd).is_ok_and(|it| FileType::from_raw_mode(it.st_mode).is_file())
            && !is_generated(fd)
    }

    /// Sets up the search of a file that has just been opened with `flags`, unless its rule has no need of one.
    pub fn screen(self, file: &mut OpenFile, flags: OFlags) -> Result<()> {
        file.only_writes = flags & (OFlags::ACCMODE | OFlags::PATH) == OFlags::WRONLY;
        file.screen = Some(match file.kind {
            _ if !self.screens(&file.grant) => return Ok(()),
            _ if is_stored(&file.fd, file.kind) => Screen::Stored { own_end: None },
            FileType::RegularFile => Screen::Generated(Stream::default()),
            FileType::Fifo => Screen::Fifo(identity(&Inode::at(&file.fd, "", AtFlags::EMPTY_PATH)?)),
            _ => return Ok(()),
        });
        // Programs explain a failure to open better than one to read, so a key near the start is refused now.
        let is_read = matches!(file.screen, Some(Screen::Stored { .. })) && !file.only_writes;
        match is_read.then(|| file.read_screened(0, LONGEST_KEY)) {
            Some(Err(refusal @ Failure::Refused(_))) => Err(refusal),
            Some(Err(Failure::Unsearched(_))) => {
                file.note_embedded();
                Ok(())
            }
            _ => Ok(()),
        }
    }

    /// Checks a change of a file's length. Packed data in a file that is open has been left to [`OpenFile::screen_cut`].
    pub(super) fn screen_length(self, fd: &OwnedFd, grant: &Grant, length: u64, is_open: bool) -> Result<()> {
        let stat = fs::fstat(fd)?;
        match stat.st_size.cast_unsigned() {
            _ if !self.screens(grant) || !is_stored(fd, FileType::from_raw_mode(stat.st_mode)) => Ok(()),
            size if length > size => allow_addition(fd, grant, size, &[0]).map(drop),
            size if length < size && length > 0 => allow_change(fd, grant, length, 0, is_open),
            _ => Ok(()),
        }
    }
}

impl OpenFile {
    pub(super) fn is_screened_in_place(&self) -> bool {
        matches!(self.screen, Some(Screen::Stored { .. }))
    }

    /// Whether it is a regular file whose reads are searched.
    pub fn is_read_in_place(&self) -> bool {
        self.is_screened_in_place() && self.kind == FileType::RegularFile && !self.only_writes
    }

    /// Where a write would start, and the file's size, if writes to it are screened and it is open for them.
    pub fn place_of_write(&self, offset: Option<u64>) -> io::Result<Option<(u64, u64)>> {
        let flags = if self.is_screened_in_place() { fs::fcntl_getfl(&self.fd)? } else { OFlags::RDONLY };
        if flags & OFlags::ACCMODE == OFlags::RDONLY {
            return Ok(None);
        }
        let size = fs::fstat(&self.fd)?.st_size.cast_unsigned();
        let start = if flags.contains(OFlags::APPEND) {
            size
        } else {
            offset.map_or_else(|| fs::tell(&self.fd), Ok)?
        };
        Ok(Some((start, size)))
    }

    /// Reads a stored file, unless a key starts in those bytes or shortly before them.
    pub fn read_screened(&mut self, offset: u64, length: usize) -> Result<Vec<u8>> {
        let (mut window, before) = window(&self.fd, offset, LONGEST_KEY, length + LOOKAHEAD)?;
        let asked = before.min(window.len())..window.len().min(before + length);
        if !asked.is_empty() && find_key(&window).is_some_and(|start| start < asked.end) {
            return Err(holds_a_key(&self.grant));
        }
        if !asked.is_empty() && has_embedded(&window) && !self.is_archive()? {
            return Err(unsearched(&self.grant));
        }
        if !asked.is_empty() {
            self.look_back(offset - before as u64, &window[..before], offset + asked.len() as u64)?;
        }
        window.truncate(asked.end);
        window.drain(..asked.start);
        Ok(window)
    }

    /// Checks a truncation. Packed data among other bytes would pass for clean if it no longer unpacked.
    pub fn screen_cut(&self, length: u64) -> Result<()> {
        let shortens = self.is_screened_in_place()
            && (1..fs::fstat(&self.fd)?.st_size.cast_unsigned()).contains(&length);
        if !shortens {
            return Ok(());
        }
        allow_change(&self.fd, &self.grant, length, 0, self.is_archive()?)?;
        if self.has_embedded { self.allow_packed() } else { Ok(()) }
    }

    /// Checks the bytes that have just been taken from a stream. There are none at its end.
    pub fn screen_stream(&mut self, data: &[u8]) -> Result<()> {
        let stop = match &mut self.screen {
            Some(Screen::Generated(stream)) => stream.check(data, &[]),
            &mut Some(Screen::Fifo(fifo)) => self.check_fifo(fifo, data),
            _ => Ok(()),
        };
        stop.map_err(|stop| match stop {
            Stop::Key => holds_a_key(&self.grant),
            Stop::Packed => refuse_packed(
                &self.grant,
                "it is a stream of compressed data, which cannot be searched for private keys",
            ),
        })
    }

    /// Checks a write that is about to be made. A handle that goes on adding to a file needs no search.
    ///
    /// The result is [`Self::place_of_write`], unless the file is an archive that is held back.
    pub(super) fn screen_write(&mut self, offset: Option<u64>, data: &[u8]) -> Result<Option<(u64, u64)>> {
        let (Some((start, size)), [_, ..]) = (self.place_of_write(offset)?, data) else { return Ok(None) };
        let (fd, grant, packed) = (&self.fd, &self.grant, self.allow_packed());
        let readable = packed.is_ok().then_some((start, size));
        if start < size || self.kind == FileType::BlockDevice {
            // An archive that had lost its signature would be read as any other file.
            packed?;
            // What comes just before a key also decides whether it is found.
            allow_change(fd, grant, start, data.len() + LOOKAHEAD, self.is_archive()?)?;
            if self.would_be_archive(start, data)? {
                return Err(unsearched(grant));
            }
        } else if let Some(Screen::Stored { own_end }) = &mut self.screen {
            let added = if start > size { &[0] } else { data };
            let is_clear = own_end.take() == Some(size) || allow_addition(fd, grant, size, added)?;
            *own_end = start.checked_add(data.len() as u64).filter(|_| is_clear);
        }
        Ok(readable)
    }
}

fn is_stored(fd: &OwnedFd, kind: FileType) -> bool {
    matches!(kind, FileType::RegularFile | FileType::BlockDevice) && fs::tell(fd).is_ok() && !is_generated(fd)
}

fn is_generated(fd: &OwnedFd) -> bool {
    fs::fstatfs(fd).ok().is_none_or(|it| GENERATED.contains(&it.f_type))
}

/// The bytes on both sides of `offset`, as far as the file has them, and where `offset` is among them.
fn window(fd: &OwnedFd, offset: u64, before: usize, after: usize) -> io::Result<(Vec<u8>, usize)> {
    i64::try_from(offset).map_err(|_| Errno::INVAL)?;
    let before = offset.min(before as u64) as usize;
    Ok((read_up_to(fd, offset - before as u64, before + after)?, before))
}

/// Refuses if a key starts shortly before `offset`, or within `length` bytes after it. So does packed data, unless the
/// caller `judges_packed`.
fn allow_change(fd: &OwnedFd, grant: &Grant, offset: u64, length: usize, judges_packed: bool) -> Result<()> {
    match window(fd, offset, LONGEST_KEY, length + LOOKAHEAD) {
        Err(Errno::BADF) => Err(grant.refuse(
            "it cannot be read to search it for private keys, so it may only be added to or replaced; \
             its owner can make it readable, or set `expose_private_keys: true`",
        )),
        Err(errno) => Err(errno.into()),
        Ok((window, before)) if find_key(&window).is_some_and(|start| start < before + length) => {
            Err(would_hide_a_key(grant))
        }
        Ok((window, _)) if !judges_packed && has_embedded(&window) => Err(unsearched(grant)),
        Ok(_) => Ok(()),
    }
}

/// Refuses what would make a key that is cut short look like none. Says whether the file's end is free of keys.
fn allow_addition(fd: &OwnedFd, grant: &Grant, size: u64, data: &[u8]) -> Result<bool> {
    let mut end = match window(fd, size, LOOKAHEAD, 0) {
        Err(Errno::BADF) => return Ok(true),
        other => other?.0,
    };
    let Some(start) = find_key(&end) else { return Ok(true) };
    end.extend(&data[..data.len().min(LOOKAHEAD)]);
    if find_key(&end).is_some_and(|it| it <= start) { Ok(false) } else { Err(would_hide_a_key(grant)) }
}

fn would_hide_a_key(grant: &Grant) -> Failure {
    grant.refuse(
        "it holds a private key, and this change could leave part of that to be read; replace the whole file, \
         or its owner can set `expose_private_keys: true`",
    )
}

fn holds_a_key(grant: &Grant) -> Failure {
    grant.refuse(format!(
        "it holds a private key, and the rule for {} does not make that secret; its owner can move the key, \
         give the file a rule with `secret:` and `format: private-key`, \
         or let the key out with `expose_private_keys: true`",
        grant.rule.resource
    ))
}
