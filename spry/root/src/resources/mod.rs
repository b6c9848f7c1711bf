//! Calls that name a resource, judged by the root process's own copy of the policy.
//!
//! It keeps each file that it opens, with the grant that it gave, so the main process cannot pass one file
//! off as another.

mod copies;
mod directories;
mod facts;
mod inodes;
mod paths;
mod privilege;
mod sockets;
mod updates;

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::fs::{FileType, Mode, OFlags, open};
use rustix::io::Errno;
use spry_common::protocol::{Connection, Outcome};
use spry_common::resources::{OpenFile, Result};
use spry_common::{Current, Who, fd_path};
use wire::local::call::Op;
use wire::local::{Open, Reply};

pub use self::facts::facts;
use self::inodes::Inodes;
use self::privilege::{Privileged, RootCaller};

/// The outcome of a call, and a descriptor for whatever it has opened.
type Answer = (Outcome, Option<OwnedFd>);

/// Makes the calls, and keeps each open file under a number of its own, which is never 0.
pub struct Opener {
    rules: Arc<Current>,
    inodes: Arc<Inodes>,
    files: HashMap<u64, OpenFile>,
    issued: u64,
}

impl Opener {
    pub fn new(rules: Arc<Current>, store: Option<Connection>) -> std::io::Result<Self> {
        Ok(Self { inodes: Inodes::watch(rules.clone(), store)?, rules, files: HashMap::new(), issued: 0 })
    }

    pub fn call(&mut self, who: &Who, handle: u64, op: Op) -> Answer {
        let privileged = Privileged { rules: self.rules.get(), inodes: self.inodes.clone() };
        self.perform(privileged.caller(who), handle, op)
            .unwrap_or_else(|failure| (Outcome::Performed(Err(failure), None), None))
    }

    pub fn forget(&mut self, number: u64) {
        self.files.remove(&number);
    }

    pub fn remember(&self) {
        self.inodes.remember(&self.rules.get());
    }

    fn perform(&mut self, caller: RootCaller, handle: u64, op: Op) -> Result<Answer> {
        let (reply, grant) = match op {
            Op::Open(open) => return self.keep(self.open(caller, &open)?),
            Op::Socket(socket) => return self.keep(caller.socket(&socket)?),
            Op::Identify(file) => {
                (self.inodes.check_store(caller.view).and_then(|()| caller.identify(&file)), None)
            }
            op if handle == 0 => (caller.on_name(op), None),
            op => {
                let file = self.files.get_mut(&handle).ok_or(Errno::BADF)?;
                (caller.on_file(file, op), file.socket.is_some().then(|| file.grant.clone()))
            }
        };
        Ok((Outcome::Performed(reply, grant), None))
    }

    /// Opens a file, unless what it has to read may be a secret that its rule does not label.
    fn open(&self, caller: RootCaller, open: &Open) -> Result<OpenFile> {
        let (file, flags) = (caller.open(open)?, OFlags::from_bits_retain(open.flags.cast_unsigned()));
        let reads = flags & OFlags::ACCMODE != OFlags::WRONLY && !flags.contains(OFlags::PATH);
        let is_new = flags.contains(OFlags::TRUNC) || flags.contains(OFlags::CREATE | OFlags::EXCL);
        if reads && !is_new && file.kind == FileType::RegularFile && !file.grant.has_secret_rule {
            self.inodes.check_store(caller.view)?;
            caller.refuse_copy(&self.inodes, &file, &open.path)?;
        }
        Ok(file)
    }

    fn keep(&mut self, file: OpenFile) -> Result<Answer> {
        let fd = match file.is_guarded_for_writing() {
            true => open(fd_path(&file.fd), OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?,
            false => file.fd.try_clone()?,
        };
        let grant = file.grant.clone();
        self.issued += 1;
        self.files.insert(self.issued, file);
        Ok((Outcome::Opened(self.issued, grant), Some(fd)))
    }
}

impl RootCaller<'_> {
    fn on_name(self, op: Op) -> Result<Reply> {
        match op {
            Op::Stat(name) => self.subject(&name)?.stat(),
            Op::StatFs(name) => self.subject(&name)?.stat_fs(),
            Op::Change(change) => {
                self.change(&self.subject(&change.name.unwrap_or_default())?, change.attribute)
            }
            Op::Enter(name) => self.enter(&self.subject(&name)?),
            Op::Access(access) => self.access(&access),
            Op::Parent(path) => self.parent(&path),
            Op::ReadLink(path) => self.read_link(&path),
            Op::Remove(remove) => self.remove(&remove),
            Op::Make(make) => self.make(&make),
            Op::Rename(rename) => self.rename(&rename),
            Op::Link(link) => self.link(&link),
            Op::Symlink(link) => self.symlink(&link),
            _ => Err(Errno::BADF.into()),
        }
    }
}
