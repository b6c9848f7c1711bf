//! Which calls go to the root process, and what comes of them.

use std::sync::Arc;

use rustix::event::PollFlags;
use rustix::fs::{FileType, OFlags};
use rustix::io::Errno;
use spry_common::protocol::Outcome;
use spry_common::resources::{Caller, Failure, Grant, OpenFile, Result, Socket, is_unix};
use wire::local::call::Op;
use wire::local::{Change, Name, Reply};

use super::Unanswered::Failed;
use super::copies::{Copies, Sought};
use super::handles::Table;
use super::stand_ins::withhold;
use super::stdin::Input;
use super::{Attempt, keys};
use crate::root_client::Calls;

/// An open file in the main process.
pub struct Served {
    pub file: OpenFile,
    /// Present if the root process opened the file.
    original: Option<Original>,
    /// Present for a standard input, which is closed off the event loop.
    pub input: Option<Input>,
}

impl From<OpenFile> for Served {
    fn from(file: OpenFile) -> Self {
        Self { file, original: None, input: None }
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
            op if is_by_name(&op) => Ok(self.relay(0, op, None)?),
            op => Ok(self.relay_or_perform(table.get(handle)?, op)?),
        }
    }

    /// What has no original, such as an accepted connection, needs no privilege and gets none.
    fn relay_or_perform(self, Served { file, original, .. }: &mut Served, op: Op) -> Result<Reply> {
        let &mut Some(Original { number, .. }) = original else { return self.caller.on_file(file, op) };
        self.copies(number).around(file, op, |file, op| match needs_root(file, &op) {
            true => self.relay(number, op, Some(&mut file.grant)),
            false => self.caller.on_file(file, op),
        })
    }

    /// What to search an archive for, besides keys.
    pub(super) fn sought(self, Served { file, original, .. }: &Served, with_prints: bool) -> Result<Sought> {
        original.as_ref().map_or(Ok(Sought::default()), |it| self.copies(it.number).sought(file, with_prints))
    }

    fn copies(&self, number: u64) -> Copies<'_> {
        Copies { caller: self.caller, root: self.root, number }
    }

    /// Has root perform a call that opens nothing. `grant` is that of the open file, which the call may narrow.
    fn relay(self, handle: u64, op: Op, grant: Option<&mut Grant>) -> Result<Reply> {
        let (Outcome::Performed(result, narrowed), _) = self.root.call(self.caller.who, handle, op)? else {
            return Err(Errno::IO.into());
        };
        grant.into_iter().zip(narrowed).for_each(|(grant, narrowed)| grant.narrow(&narrowed));
        result
    }

    /// Has root perform an `open` or a `socket`.
    pub(super) fn obtain(self, op: Op) -> Result<Served> {
        let (number, grant, cleared, fd) = match self.root.call(self.caller.who, 0, op.clone())? {
            (Outcome::Opened(number, grant, cleared), fd) => (number, grant, cleared, fd),
            (Outcome::Performed(result, _), _) => return result.and(Err(Errno::IO.into())),
        };
        let original = Some(Original { root: self.root.clone(), number });
        let socket = if let Op::Socket(asked) = &op { Some(Socket::asked_for(asked)?) } else { None };
        let file = OpenFile { socket, cleared, ..OpenFile::new(fd.ok_or(Errno::NFILE)?, grant)? };
        Ok(Served { file, original, input: None })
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
