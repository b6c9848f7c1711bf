//! Asks the root process about copies of secrets, around each call that reads or changes a file's content.
//!
//! It has the fingerprints, and knows what visitors have written. Its answer for a stretch of a file holds until that changes.

use std::ops::Range;
use std::sync::Arc;

use fingerprint::Fingerprint;
use policy::Act;
use rustix::fs::{self, FileType};
use rustix::io::Errno;
use spry_common::Version;
use spry_common::protocol::{CopyAnswer, CopyQuestion};
use spry_common::resources::{Caller, Cleared, Failure, MAX_READ, OpenFile, Result, bytes};
use wire::local::call::Op;
use wire::local::change::Attribute;
use wire::local::{Change, Read, Reply};

use crate::root_client::Calls;

/// The questions about one open file.
#[derive(Clone, Copy)]
pub struct Copies<'a> {
    pub caller: Caller<'a>,
    pub root: &'a Calls,
    /// The root process's number for it.
    pub number: u64,
}

/// What an archive is searched for besides keys, and from which offset.
#[derive(Default, serde::Serialize, serde::Deserialize)]
pub struct Sought {
    pub generation: u64,
    pub from: u64,
    pub prints: Vec<Arc<Fingerprint>>,
}

impl Copies<'_> {
    pub fn around(
        self,
        file: &mut OpenFile,
        op: Op,
        perform: impl FnOnce(&mut OpenFile, Op) -> Result<Reply>,
    ) -> Result<Reply> {
        match &op {
            Op::Read(read) if self.caller.seeks_copies && file.is_read_in_place() => {
                let start = read.offset.map_or_else(|| fs::tell(&file.fd), Ok)?;
                let range = start..start.saturating_add(read.length.min(MAX_READ));
                // A copy may come just before the read, or go just after it.
                self.allow_read(file, &range)?;
                let reply = perform(file, op)?;
                self.allow_read(file, &range).map(|()| reply).map_err(Failure::without_retry)
            }
            Op::Read(read @ Read { offset: None, length: 1.., .. }) if self.seeks_in_fifo(file) => {
                self.caller.allow(&file.grant, Act::Read, &[])?;
                let Some([last, next]) = file.peek(read.length.min(MAX_READ))? else {
                    return perform(file, op);
                };
                // More may come meanwhile.
                let length = read.length.min(next.len() as u64);
                if length == 0 {
                    return file.screen_stream(&next).map(|()| bytes(next));
                }
                self.ask(CopyQuestion::Stream([last, next]))?;
                perform(file, Op::Read(Read { length, ..*read }))
            }
            Op::Write(write) if !write.data.is_empty() && self.seeks_in_fifo(file) => {
                let (data, reply) = (write.data.clone(), perform(file, op)?);
                file.note_visitors_bytes(&data[..reply.result as usize]).and(Ok(reply))
            }
            Op::Write(write) if !write.data.is_empty() && self.marks(file) => {
                self.caller.allow(&file.grant, Act::Append, &write.secrets)?;
                let claimed = self.claim(file, write.offset, write.data.len() as u64)?;
                let result = perform(file, op);
                // Even a write that fails may change the file's times.
                let wrote = CopyQuestion::Wrote { claimed, written: file.written.clone() };
                file.keeping_verdict(|| self.ask(wrote)).and(result)
            }
            &Op::Change(Change { attribute: Some(Attribute::Length(length @ 1..)), .. }) => {
                self.caller.allow(&file.grant, Act::Change, &[])?;
                file.screen_cut(length)?;
                self.marks(file).then(|| self.claim(file, Some(length - 1), 2)).transpose()?;
                perform(file, op)
            }
            _ => perform(file, op),
        }
    }

    pub fn sought(self, file: &OpenFile, with_prints: bool) -> Result<Sought> {
        match self.caller.marks(&file.fd, &file.grant).then(|| self.ask(CopyQuestion::Sought { with_prints }))
        {
            Some(Ok(CopyAnswer::Sought { generation, from, prints })) => {
                Ok(Sought { generation, from, prints })
            }
            Some(other) => other.and(Err(Errno::IO.into())),
            None => Ok(Sought::default()),
        }
    }

    fn seeks_in_fifo(self, file: &OpenFile) -> bool {
        self.caller.seeks_copies && file.kind == FileType::Fifo
    }

    /// A guarded file that is open for writing is only a path here.
    fn marks(self, file: &OpenFile) -> bool {
        let is_read_only = || {
            fs::fcntl_getfl(&file.fd)
                .is_ok_and(|it| (it & (fs::OFlags::ACCMODE | fs::OFlags::PATH)).is_empty())
        };
        self.caller.marks(&file.fd, &file.grant) && !is_read_only()
    }

    fn allow_read(self, file: &mut OpenFile, range: &Range<u64>) -> Result<()> {
        let version = Version::of(&file.fd)?;
        let covers = |it: &Cleared| {
            it.version == Some(version)
                && it.range.start <= range.start
                && range.end.min(version.size) <= it.range.end
        };
        if !file.cleared.as_ref().is_some_and(covers) {
            let CopyAnswer::Cleared(cleared) = self.ask(CopyQuestion::Read(range.clone()))? else {
                return Err(Errno::IO.into());
            };
            file.cleared = Some(cleared);
        }
        Ok(())
    }

    fn claim(self, file: &mut OpenFile, offset: Option<u64>, length: u64) -> Result<u64> {
        let unpacked = file.clean_version();
        match file.keeping_verdict(|| self.ask(CopyQuestion::Claim { offset, length, unpacked })) {
            Ok(CopyAnswer::Claimed(size)) => Ok(size),
            // If it has been searched, the verdict says more.
            Err(unsearched @ Failure::Unsearched(_)) if file.has_embedded => {
                file.allow_packed().and(Err(unsearched))
            }
            other => other.and(Err(Errno::IO.into())),
        }
    }

    fn ask(self, question: CopyQuestion) -> Result<CopyAnswer> {
        self.root.ask_of_copies(self.caller.who, self.number, question)
    }
}
