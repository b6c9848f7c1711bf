//! Calls that name a resource, judged by the root process's own copy of the policy.
//!
//! It keeps each file that it opens, with the grant that it gave, so the main process cannot pass one file
//! off as another.

mod backups;
mod copies;
mod directories;
mod facts;
mod inodes;
mod marks;
mod paths;
mod pieces;
mod prints;
mod privilege;
mod secrets;
mod sockets;
mod updates;

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::fs::{FileType, Mode, OFlags, open};
use rustix::io::Errno;
use spry_common::protocol::{Connection, CopyAnswer, CopyQuestion, Outcome};
use spry_common::resources::{Caller, Failure, MAX_READ, OpenFile, Result};
use spry_common::{Current, Who, fd_path};
use wire::local::call::Op;
use wire::local::change::Attribute;
use wire::local::{Change, Open, Reply};

use self::copies::Copies;
pub use self::facts::facts;
use self::inodes::Inodes;
use self::privilege::{Privileged, RootCaller};

/// The outcome of a call, and a descriptor for whatever it has opened.
type Answer = (Outcome, Option<OwnedFd>);

/// Makes the calls, and keeps each open file under a number of its own, which is never 0.
pub struct Opener {
    rules: Arc<Current>,
    inodes: Arc<Inodes>,
    copies: Copies,
    files: HashMap<u64, OpenFile>,
    issued: u64,
}

impl Opener {
    pub fn new(rules: Arc<Current>, store: Option<Connection>) -> std::io::Result<Self> {
        let inodes = Inodes::watch(rules.clone(), store)?;
        Ok(Self {
            copies: Copies::new(rules.clone(), inodes.clone()),
            inodes,
            rules,
            files: HashMap::new(),
            issued: 0,
        })
    }

    pub fn call(&mut self, who: &Who, handle: u64, op: Op) -> Answer {
        let privileged = Privileged { rules: self.rules.get(), inodes: self.inodes.clone() };
        self.perform(privileged.caller(who), handle, op)
            .unwrap_or_else(|failure| (Outcome::Performed(Err(failure), None), None))
    }

    pub fn answer(&mut self, who: &Who, handle: u64, question: CopyQuestion) -> Result<CopyAnswer> {
        let (rules, file) = (self.rules.get(), self.files.get(&handle).ok_or(Errno::BADF)?);
        self.copies.answer(Caller::new(&rules, who, None), file, question)
    }

    pub fn forget(&mut self, number: u64) {
        self.files.remove(&number);
    }

    pub fn remember(&self) {
        self.inodes.remember(&self.rules.get());
    }

    fn perform(&mut self, caller: RootCaller, handle: u64, op: Op) -> Result<Answer> {
        let (reply, grant) = match op {
            Op::Open(open) => return self.open(caller, &open).and_then(|file| self.keep(file)),
            Op::Socket(socket) => return self.keep(caller.socket(&socket)?),
            Op::Identify(file) => {
                (self.inodes.check_store(caller.view).and_then(|()| caller.identify(&file)), None)
            }
            Op::Change(Change { name, attribute }) if handle == 0 => {
                let subject = caller.subject(&name.unwrap_or_default())?;
                let change = || caller.change(&subject, attribute);
                (self.copies.around_change(*caller, &subject, attribute, change), None)
            }
            op if handle == 0 => (caller.on_name(op), None),
            op => {
                let file = self.files.get_mut(&handle).ok_or(Errno::BADF)?;
                (
                    on_file(&mut self.copies, caller, file, op),
                    file.socket.is_some().then(|| file.grant.clone()),
                )
            }
        };
        Ok((Outcome::Performed(reply, grant), None))
    }

    /// Opens a file, unless what it has to read may be a secret that its rule does not label.
    fn open(&mut self, caller: RootCaller, open: &Open) -> Result<OpenFile> {
        let (mut file, flags) = (caller.open(open)?, OFlags::from_bits_retain(open.flags.cast_unsigned()));
        let reads = flags & OFlags::ACCMODE != OFlags::WRONLY && !flags.contains(OFlags::PATH);
        let is_new = flags.contains(OFlags::TRUNC) || flags.contains(OFlags::CREATE | OFlags::EXCL);
        if reads && !is_new && file.kind == FileType::RegularFile && !file.grant.has_secret_rule {
            self.inodes.check_store(caller.view)?;
            caller.refuse_backup(&file, &open.path)?;
            caller.screens(&file.grant).then(|| pieces::refuse_later_piece(&file)).transpose()?;
        }
        if reads && caller.screens(&file.grant) && caller.marks(&file.fd, &file.grant) {
            file.cleared = Some(self.copies.allow_read(&file, 0..1)?);
        }
        Ok(file)
    }

    fn keep(&mut self, file: OpenFile) -> Result<Answer> {
        let fd = match file.is_guarded_for_writing() {
            true => open(fd_path(&file.fd), OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?,
            false => file.fd.try_clone()?,
        };
        let (grant, cleared) =
            (file.grant.clone(), file.cleared.clone().filter(|_| !file.is_guarded_for_writing()));
        self.issued += 1;
        self.files.insert(self.issued, file);
        Ok((Outcome::Opened(self.issued, grant, cleared), Some(fd)))
    }
}

fn on_file(copies: &mut Copies, caller: RootCaller, file: &mut OpenFile, op: Op) -> Result<Reply> {
    match op {
        Op::Change(Change { attribute, .. }) => {
            if let Some(Attribute::Length(length)) = attribute {
                file.screen_cut(length)?;
            }
            let subject = file.subject()?;
            copies.around_change(*caller, &subject, attribute, || caller.change(&subject, attribute))
        }
        Op::Read(ref read) if caller.seeks_copies && file.is_read_in_place() => {
            let start = read.offset.map_or_else(|| rustix::fs::tell(&file.fd), Ok)?;
            let range = start..start.saturating_add(read.length.min(MAX_READ));
            copies.allow_read(file, range.clone())?;
            caller.on_file(file, op).and_then(|reply| {
                copies.allow_read(file, range).map_err(Failure::without_retry).and(Ok(reply))
            })
        }
        op => caller.on_file(file, op),
    }
}

impl RootCaller<'_> {
    fn on_name(self, op: Op) -> Result<Reply> {
        match op {
            Op::Stat(name) => self.subject(&name)?.stat(),
            Op::StatFs(name) => self.subject(&name)?.stat_fs(),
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
