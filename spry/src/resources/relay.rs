//! Which calls go to the root process, and what comes of them.

use std::path::PathBuf;
use std::sync::Arc;

use policy::Rule;
use rustix::event::PollFlags;
use rustix::fs::{FileType, OFlags};
use rustix::io::Errno;
use spry_common::protocol::Outcome;
use spry_common::resources::{Caller, Failure, Grant, OpenFile, Privilege, Result, Socket, is_unix};
use wire::local::call::Op;
use wire::local::{Call, Change, Inode, Name, Reply};

use super::Unanswered::Failed;
use super::handles::Table;
use super::stand_ins::withhold;
use super::{Attempt, keys};
use crate::root_client::Calls;

/// An open file in the main process.
pub struct Served {
    pub file: OpenFile,
    /// Present if the root process opened the file.
    original: Option<Original>,
}

impl From<OpenFile> for Served {
    fn from(file: OpenFile) -> Self {
        Self { file, original: None }
    }
}

/// The root process's copy of an open file. It is closed by the time that this has been dropped.
struct Original {
    root: Arc<Calls>,
    number: u64,
}

impl Drop for Original {
    fn drop(&mut self) {
        self.root.forget(self.number);
    }
}

/// Whether a call names its resource, rather than having it open.
pub fn is_by_name(op: &Op) -> bool {
    match op {
        Op::Stat(name) | Op::StatFs(name) | Op::Enter(name) => !name.path.is_empty(),
        Op::Change(Change { name, .. }) => name.as_ref().is_some_and(|Name { path, .. }| !path.is_empty()),
        Op::Access(_) | Op::ReadLink(_) | Op::Remove(_) | Op::Make(_) => true,
        Op::Rename(_) | Op::Link(_) | Op::Symlink(_) | Op::Parent(_) | Op::Identify(_) => true,
        _ => false,
    }
}

/// Whether a call on an open file depends on who makes it.
fn needs_root(file: &OpenFile, op: &Op) -> bool {
    match op {
        Op::Change(_) | Op::Enter(_) => true,
        _ if file.is_guarded_for_writing() => true,
        Op::Connect(address) => is_unix(address),
        Op::Write(write) => is_unix(&write.address),
        // Root must see for itself who may be answered.
        Op::Read(_) => file.socket.as_ref().is_some_and(Socket::answers_paths),
        _ => false,
    }
}

/// The main process acts as its own user, and knows no file by inode.
pub struct Unprivileged;

impl Privilege for Unprivileged {
    fn act_for(&self, _: Caller, _: &Rule, work: &mut (dyn FnMut() + Send)) -> Result<()> {
        work();
        Ok(())
    }

    fn protected_names(&self, _: &Inode) -> Result<(Vec<PathBuf>, Vec<PathBuf>)> {
        Ok(Default::default())
    }
}

/// A caller in the main process, with the connection for the calls that need root.
#[derive(Clone, Copy)]
pub struct Relay<'a> {
    pub caller: Caller<'a>,
    pub root: &'a Arc<Calls>,
}

impl Relay<'_> {
    pub(super) fn perform_and_announce(self, table: &mut Table, handle: u64, op: Op) -> Attempt<Reply> {
        let accepted = if let Op::Accept(accepted) = op { Some(accepted) } else { None };
        let result = self.perform(table, handle, op);
        let lacked =
            if let Err(Failed(Failure::Blocked(_, events))) = result { events } else { PollFlags::empty() };
        if !lacked.is_empty() {
            // However soon that ends, the program has seen it, and is owed an edge.
            table.announce(handle, lacked, false);
        }
        let ready = table.announce(handle, PollFlags::empty(), false);
        if let Some(accepted) = accepted {
            table.announce(accepted, PollFlags::empty(), false);
        }
        table.announce_edges();
        match result {
            // To wait for what seems ready already would be to spin.
            Err(Failed(Failure::Blocked(Errno::AGAIN, _))) if ready.intersects(lacked) => {
                Err(Failure::Blocked(Errno::AGAIN, PollFlags::empty()).into())
            }
            other => other,
        }
    }

    fn perform(self, table: &mut Table, handle: u64, op: Op) -> Attempt<Reply> {
        // A write tells home only its count.
        if self.caller.who.forwarded
            && !matches!(op, Op::Write(_))
            && let Ok(Served { file, .. }) = table.get(handle)
            && !file.shows_no_secret
        {
            self.caller.check_home_may_read(&file.grant)?;
        }
        match op {
            Op::Open(open) => table.add(handle, |_| self.obtain_file(open)),
            Op::Socket(_) => table.add(handle, |_| Ok((self.obtain(op)?, Reply::default()))),
            Op::Accept(accepted) => table.add(accepted, |table| Ok(table.get(handle)?.file.accept()?)),
            op if is_by_name(&op) => {
                Ok(outcome(self.root.call(self.caller.who, Call { handle: 0, op: Some(op) })?.0)?)
            }
            op => Ok(self.relay_or_perform(table.get(handle)?, op)?),
        }
    }

    /// What has no original, such as an accepted connection, needs no privilege and gets none.
    fn relay_or_perform(self, Served { file, original }: &mut Served, op: Op) -> Result<Reply> {
        let Some(Original { number, .. }) = original.as_ref().filter(|_| needs_root(file, &op)) else {
            return self.caller.on_file(file, op);
        };
        let (answer, _) = self.root.call(self.caller.who, Call { handle: *number, op: Some(op) })?;
        if let Some(grant) = &answer.grant {
            file.grant.narrow(&Grant::decode(grant)?);
        }
        outcome(answer)
    }

    /// Has root perform an `open` or a `socket`.
    pub(super) fn obtain(self, op: Op) -> Result<Served> {
        let (answer, fd) = self.root.call(self.caller.who, Call { handle: 0, op: Some(op.clone()) })?;
        let (number, grant) = (answer.number, answer.grant.clone());
        outcome(answer)?;
        let original = Some(Original { root: self.root.clone(), number });
        let grant = Grant::decode(&grant.ok_or(Errno::IO)?)?;
        let socket = if let Op::Socket(asked) = &op { Some(Socket::asked_for(asked)?) } else { None };
        Ok(Served { file: OpenFile { socket, ..OpenFile::new(fd.ok_or(Errno::NFILE)?, grant)? }, original })
    }

    /// Key files are parsed here, without privilege.
    fn obtain_file(self, open: wire::local::Open) -> Attempt<(Served, Reply)> {
        let flags = OFlags::from_bits_retain(open.flags.cast_unsigned());
        let mut served = withhold(self.caller, self.obtain(Op::Open(open.clone()))?, &open)?;
        let file = &mut served.file;
        let only_reads = !flags.intersects(OFlags::WRONLY | OFlags::RDWR | OFlags::PATH);
        file.awaits_writer = only_reads && file.kind == FileType::Fifo && !flags.contains(OFlags::NONBLOCK);
        self.caller.screen(file, flags)?;
        if file.kind == FileType::Directory {
            let data = file.grant.direct_name.clone();
            return Ok((served, Reply { data, ..Reply::default() }));
        }
        if !(file.grant.is_parsed() && only_reads) {
            return Ok((served, Reply::default()));
        }
        let (text, keys) = keys::load(self, file)?;
        file.key_text = Some(text);
        Ok((served, Reply { keys, ..Reply::default() }))
    }
}

/// The root process's answer, as a result.
fn outcome(Outcome { reply, unlogged, .. }: Outcome) -> Result<Reply> {
    if let Some(name) = unlogged {
        return Err(Failure::Unlogged(name));
    }
    let errno = match reply.result {
        0.. => return Ok(reply),
        _ if !reply.refusal.is_empty() => return Err(Failure::Refused(reply.refusal)),
        result => Errno::from_raw_os_error(-result as i32),
    };
    let blocked = |events| Failure::Blocked(errno, PollFlags::from_bits_truncate(events as u16));
    Err(reply.wait.map_or(errno.into(), blocked))
}
