//! The root process's half: calls that name a resource, judged by its own copy of the policy.
//!
//! It keeps each file that it opens, with the grant that it gave, so the main process cannot pass one file
//! off as another.

use std::collections::HashMap;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::{Mode, OFlags, open};
use rustix::io::Errno;
use wire::local::Call;
use wire::local::call::Op;

use super::file::OpenFile;
use super::grant::Grant;
use super::inodes::Inodes;
use super::{Caller, Result, Who, done};
use crate::root::Outcome;
use crate::rules::Current;

/// By a number of the opener's own, which is never 0.
pub struct Opener {
    rules: Arc<Current>,
    inodes: Arc<Inodes>,
    files: HashMap<u64, OpenFile>,
    issued: u64,
}

impl Opener {
    pub fn new(rules: Arc<Current>) -> std::io::Result<Self> {
        Ok(Self { inodes: Inodes::watch(rules.clone())?, rules, files: HashMap::new(), issued: 0 })
    }

    /// A call that opens something also gives a descriptor for it.
    pub fn call(&mut self, who: &Who, call: Call) -> (Outcome, Option<OwnedFd>) {
        let (rules, inodes) = (self.rules.get(), self.inodes.clone());
        let caller = Caller::in_root(&rules, who, &inodes);
        self.perform(caller, call).unwrap_or_else(|failure| (failure.into(), None))
    }

    pub fn forget(&mut self, number: u64) {
        self.files.remove(&number);
    }

    fn perform(&mut self, caller: Caller, Call { handle, op }: Call) -> Result<(Outcome, Option<OwnedFd>)> {
        let (reply, grant) = match op.ok_or(Errno::NOSYS)? {
            Op::Open(open) => return self.keep(caller.open(&open)?),
            Op::Socket(socket) => return self.keep(caller.socket(&socket)?),
            op if handle == 0 => (caller.on_name(op), None),
            op => {
                let file = self.files.get_mut(&handle).ok_or(Errno::BADF)?;
                (caller.on_file(file, op), file.socket.is_some().then_some(&file.grant))
            }
        };
        let outcome = reply.map_or_else(Outcome::from, |reply| Outcome { reply, ..Outcome::default() });
        Ok((Outcome { grant: grant.map(Grant::encode), ..outcome }, None))
    }

    fn keep(&mut self, file: OpenFile) -> Result<(Outcome, Option<OwnedFd>)> {
        let fd = match file.is_guarded_for_writing() {
            true => open(
                format!("/proc/self/fd/{}", file.fd.as_raw_fd()),
                OFlags::PATH | OFlags::CLOEXEC,
                Mode::empty(),
            )?,
            false => file.fd.try_clone()?,
        };
        let grant = Some(file.grant.encode());
        self.issued += 1;
        self.files.insert(self.issued, file);
        Ok((Outcome { reply: done(()), grant, number: self.issued, unlogged: None }, Some(fd)))
    }
}
