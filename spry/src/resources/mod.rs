//! Performs system calls on this domain's resources, for its own processes and for visitors.
//!
//! A name is judged once, when it is opened: the result is a [`grant::Grant`], which stays with the open file
//! and says how to label reads and which writes to allow.
//!
//! No call waits for another party. One that would says what for, and the process waits at home, where its
//! signals and its other threads are. Disk files are read and written in place, on the event loop.

mod attributes;
mod file;
mod grant;
mod handles;
mod keys;
mod locate;
mod locks;
mod paths;
mod sockets;
mod stdin;
#[cfg(test)]
mod tests;
mod user;

use std::sync::Arc;

use policy::View;
use rustix::event::PollFlags;
use rustix::io::Errno;
use wire::local::call::Op;
use wire::local::{Call, Reply};

pub use handles::Handles;
use handles::Table;

pub struct Resources {
    view: Arc<View>,
    on_host: View,
}

/// Who is asking, and under which policy.
#[derive(Clone, Copy)]
struct Caller<'a> {
    /// With files as programs name them.
    named: &'a View,
    /// With files as this host names them, which differs where a rule has `at`.
    view: &'a View,
    visitor: bool,
    /// It is at home, and this is not.
    forwarded: bool,
}

enum Failure {
    Os(Errno),
    /// `EACCES`, with the cause and remedy.
    Refused(String),
    /// The error for a caller that does not block, and the events for one that does to wait for.
    Blocked(Errno, PollFlags),
}

type Result<T> = std::result::Result<T, Failure>;

impl From<Errno> for Failure {
    fn from(errno: Errno) -> Self {
        Self::Os(errno)
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self::Os(Errno::from_io_error(&error).unwrap_or(Errno::IO))
    }
}

impl From<Failure> for Reply {
    fn from(failure: Failure) -> Self {
        let failed = |errno: Errno| number(-i64::from(errno.raw_os_error()));
        match failure {
            Failure::Os(errno) => failed(errno),
            Failure::Refused(refusal) => Reply { refusal, ..failed(Errno::ACCESS) },
            Failure::Blocked(errno, events) => Reply { wait: Some(events.bits().into()), ..failed(errno) },
        }
    }
}

impl Resources {
    pub fn new(view: Arc<View>) -> Self {
        Self { on_host: view.on_host(), view }
    }

    /// Whatever the call does to the readiness of any file is announced before it returns.
    pub async fn call(&self, handles: &Handles, visitor: bool, call: Call) -> Reply {
        self.caller(visitor, false).serve(handles, call).await.unwrap_or_else(Reply::from)
    }

    /// The same for a process at home, which gets the reply just as it is.
    pub async fn forwarded(&self, handles: &Handles, call: Call) -> Reply {
        self.caller(true, true).serve(handles, call).await.unwrap_or_else(Reply::from)
    }

    fn caller(&self, visitor: bool, forwarded: bool) -> Caller<'_> {
        Caller { named: &self.view, view: &self.on_host, visitor, forwarded }
    }
}

/// Slow, so it runs off the event loop.
async fn sync(handles: &Handles, handle: u64) -> Result<Reply> {
    let fd = handles.table().get(handle)?.fd.try_clone()?;
    Ok(done(tokio::task::spawn_blocking(|| rustix::fs::fsync(fd)).await.unwrap_or(Err(Errno::IO))?))
}

impl Caller<'_> {
    async fn serve(self, handles: &Handles, Call { handle, op }: Call) -> Result<Reply> {
        match op.ok_or(Errno::NOSYS)? {
            Op::Sync(_) => sync(handles, handle).await,
            op => self.perform_and_announce(&mut handles.table(), handle, op),
        }
    }

    fn perform_and_announce(self, table: &mut Table, handle: u64, op: Op) -> Result<Reply> {
        let accepted = if let Op::Accept(accepted) = op { Some(accepted) } else { None };
        let result = self.perform(table, handle, op);
        let lacked = if let Err(Failure::Blocked(_, events)) = result { events } else { PollFlags::empty() };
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
            Err(Failure::Blocked(Errno::AGAIN, _)) if ready.intersects(lacked) => {
                Err(Failure::Blocked(Errno::AGAIN, PollFlags::empty()))
            }
            other => other,
        }
    }

    fn perform(self, table: &mut Table, handle: u64, op: Op) -> Result<Reply> {
        // A write tells home only its count.
        if self.forwarded
            && !matches!(op, Op::Write(_))
            && let Ok(file) = table.get(handle)
        {
            self.keep_from_home(&file.grant)?;
        }
        match op {
            Op::Open(open) => table.add(handle, |_| self.open(&open)),
            Op::Socket(socket) => table.add(handle, |_| Ok((self.socket(&socket)?, Reply::default()))),
            Op::Accept(accepted) => table.add(accepted, |table| table.get(handle)?.accept()),

            Op::Stat(name) => self.subject(table, handle, name)?.stat(),
            Op::StatFs(name) => self.subject(table, handle, name)?.stat_fs(),
            Op::Change(change) => {
                self.change(&self.subject(table, handle, change.name.unwrap_or_default())?, change.attribute)
            }
            Op::Access(access) => self.access(&access),
            Op::Enter(name) => self.subject(table, handle, name)?.enter(),
            Op::ReadLink(path) => self.read_link(&path),
            Op::Remove(remove) => self.remove(&remove),
            Op::Make(make) => self.make(&make),
            Op::Rename(rename) => self.rename(&rename),
            Op::Link(link) => self.link(&link),
            Op::Symlink(link) => self.symlink(&link),

            Op::Read(read) => table.get(handle)?.read(&read),
            Op::Write(write) => self.write(table.get(handle)?, &write),
            Op::Seek(seek) => table.get(handle)?.seek(seek.offset, seek.whence),
            Op::ReadDir(length) => table.get(handle)?.read_dir(length),
            Op::Append(append) => table.get(handle)?.set_append(append),
            Op::Unread(_) => table.get(handle)?.unread(),
            Op::Lock(lock) => table.get(handle)?.lock(&lock),
            Op::Sync(_) => unreachable!("`serve` does this off the event loop"),

            Op::Connect(address) => self.connect(table.get(handle)?, &address),
            Op::Listen(backlog) => table.get(handle)?.listen(backlog),
            Op::Shutdown(how) => table.get(handle)?.shutdown(how),
            Op::Address(of_peer) => table.get(handle)?.address(of_peer),
            Op::SetOption(option) => table.get(handle)?.set_option(&option),
            Op::GetOption(option) => table.get(handle)?.option(&option),
        }
    }
}

fn number(result: i64) -> Reply {
    Reply { result, ..Reply::default() }
}

fn done((): ()) -> Reply {
    number(0)
}

/// A reply whose result is the length of its data.
fn bytes(data: Vec<u8>) -> Reply {
    Reply { result: data.len() as i64, data, ..Reply::default() }
}

/// Says what an attempt that would block is waiting for.
fn awaiting<T>(events: PollFlags, attempt: rustix::io::Result<T>) -> Result<T> {
    attempt
        .map_err(|errno| if errno == Errno::AGAIN { Failure::Blocked(errno, events) } else { errno.into() })
}
