//! Performs system calls on this domain's resources, for its own processes and for visitors.
//!
//! A name is judged once, when it is opened: the result is a [`grant::Grant`], which stays with the open file
//! and says how to label reads and which writes to allow.
//!
//! The root process makes the calls that name a resource (`opener`), and passes descriptors to the main
//! process (`relay`), which makes nearly all the rest.
//!
//! No call waits for another party. One that would says what for, and the process waits at home, where its
//! signals and its other threads are. Disk files are read and written in place, on the event loop.

mod attributes;
mod directories;
mod facts;
mod file;
mod grant;
mod guards;
mod handles;
mod inodes;
mod keys;
mod locate;
mod locks;
mod logging;
mod opener;
mod paths;
mod relay;
mod screen;
mod sockets;
mod stand_ins;
mod stdin;
#[cfg(test)]
mod tests;
mod updates;
mod user;

use std::sync::Arc;

use policy::{Act, View};
use rustix::event::PollFlags;
use rustix::io::Errno;
use wire::local::call::Op;
use wire::local::{Call, Reply};

pub use self::facts::facts;
use self::file::OpenFile;
pub use self::handles::Handles;
use self::handles::Table;
use self::inodes::Inodes;
pub use self::opener::Opener;
pub use self::relay::is_by_name;
use crate::account::Account;
use crate::controls::Controls;
use crate::keys::Keys;
use crate::root::{Calls, Outcome};
use crate::rules::{Current, Rules};

pub struct Resources {
    rules: Arc<Current>,
    controls: Arc<Controls>,
    root: Arc<Calls>,
    pub keys: Keys,
}

/// Who makes a call.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Who {
    /// It is at home, and this is not: it gets the reply just as it is.
    #[prost(bool, tag = 1)]
    pub forwarded: bool,
    /// At home, its user, unless that is root or the one who started Spry.
    #[prost(message, optional, tag = 2)]
    pub user: Option<Account>,
    /// The key of the host that it comes from, and for a twin, its program's digest.
    #[prost(bytes, tag = 3)]
    pub host: Vec<u8>,
    #[prost(bytes, tag = 4)]
    pub program: Vec<u8>,
    /// The files for which the call is in the audit log.
    #[prost(string, repeated, tag = 5)]
    pub logged: Vec<String>,
}

/// Who is asking, and under which policy.
#[derive(Clone, Copy)]
struct Caller<'a> {
    /// With files as programs name them.
    named: &'a View,
    /// With files as this host names them.
    view: &'a View,
    who: &'a Who,
    visitor: bool,
    /// This is the root process.
    in_root: bool,
    /// There, what is known of protected files by inode, and the rules again.
    inodes: Option<(&'a Inodes, &'a Arc<Rules>)>,
}

enum Failure {
    Os(Errno),
    /// `EACCES`, with the cause and remedy.
    Refused(String),
    /// The error for a caller that does not block, and the events for one that does to wait for.
    Blocked(Errno, PollFlags),
    /// Nothing was done, since a guard wants each access to this file logged first.
    Unlogged(String),
    /// The file is open, but its secret is used by calls, so it gets no handle.
    Withheld(Box<stand_ins::Withheld>),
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
            Failure::Unlogged(_) | Failure::Withheld(_) => failed(Errno::ACCESS),
            Failure::Refused(refusal) => Reply { refusal, ..failed(Errno::ACCESS) },
            Failure::Blocked(errno, events) => Reply { wait: Some(events.bits().into()), ..failed(errno) },
        }
    }
}

impl From<Failure> for Outcome {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Unlogged(name) => Self { unlogged: Some(name), ..Self::default() },
            failure => Self { reply: failure.into(), ..Self::default() },
        }
    }
}

/// The reverse, in the main process.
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

impl Resources {
    pub fn new(rules: Arc<Current>, controls: Arc<Controls>, root: Calls) -> Self {
        Self { rules, controls, root: Arc::new(root), keys: Keys::new() }
    }

    /// Whatever the call does to the readiness of any file is announced before it returns.
    pub async fn call(&self, handles: &Handles, who: &Who, Call { handle, op }: Call) -> Reply {
        let result = match op {
            None => Err(Errno::NOSYS.into()),
            Some(op) => self.log_and_attempt(handles, who, handle, op).await,
        };
        let result = match result {
            Err(Failure::Withheld(file)) => self.stand_in(who, *file).await,
            other => other,
        };
        let name = || handles.table().get(handle).map(|file| file.grant.name.clone()).unwrap_or_default();
        self.controls.screen(who, name, result.unwrap_or_else(Reply::from)).await
    }

    async fn attempt(&self, handles: &Handles, who: &Who, handle: u64, op: Op) -> Result<Reply> {
        if matches!(op, Op::Sync(_)) && !handles.table().get(handle)?.is_guarded_for_writing() {
            return sync(handles, handle).await;
        }
        let (rules, mut table) = (self.rules.get(), handles.table());
        table.follow(&rules);
        Caller::new(&rules, who).perform_and_announce(&self.root, &mut table, handle, op)
    }
}

/// Slow, so it runs off the event loop.
async fn sync(handles: &Handles, handle: u64) -> Result<Reply> {
    let fd = handles.table().get(handle)?.fd.try_clone()?;
    Ok(done(tokio::task::spawn_blocking(|| rustix::fs::fsync(fd)).await.unwrap_or(Err(Errno::IO))?))
}

impl<'a> Caller<'a> {
    fn new(Rules { named, on_host, .. }: &'a Rules, who: &'a Who) -> Self {
        Self { named, view: on_host, who, visitor: named.domain != named.home, in_root: false, inodes: None }
    }

    fn in_root(rules: &'a Arc<Rules>, who: &'a Who, inodes: &'a Inodes) -> Self {
        Self { in_root: true, inodes: Some((inodes, rules)), ..Self::new(rules, who) }
    }

    fn perform_and_announce(
        self,
        root: &Arc<Calls>,
        table: &mut Table,
        handle: u64,
        op: Op,
    ) -> Result<Reply> {
        let accepted = if let Op::Accept(accepted) = op { Some(accepted) } else { None };
        let result = self.perform(root, table, handle, op);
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

    fn perform(self, root: &Arc<Calls>, table: &mut Table, handle: u64, op: Op) -> Result<Reply> {
        // A write tells home only its count.
        if self.who.forwarded
            && !matches!(op, Op::Write(_))
            && let Ok(file) = table.get(handle)
            && !file.shows_no_secret
        {
            self.keep_from_home(&file.grant)?;
        }
        match op {
            Op::Open(open) => table.add(handle, |_| self.obtain_file(root, open)),
            Op::Socket(_) => table.add(handle, |_| Ok((self.obtain(root, op)?, Reply::default()))),
            Op::Accept(accepted) => table.add(accepted, |table| table.get(handle)?.accept()),
            op if relay::is_by_name(&op) => self.relay_by_name(root, op),
            op => self.relay_or_perform(table.get(handle)?, op),
        }
    }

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
            Op::Identify(file) => self.identify(&file),
            Op::ReadLink(path) => self.read_link(&path),
            Op::Remove(remove) => self.remove(&remove),
            Op::Make(make) => self.make(&make),
            Op::Rename(rename) => self.rename(&rename),
            Op::Link(link) => self.link(&link),
            Op::Symlink(link) => self.symlink(&link),
            _ => Err(Errno::BADF.into()),
        }
    }

    fn on_file(self, file: &mut OpenFile, op: Op) -> Result<Reply> {
        match op {
            Op::Read(_) | Op::ReadDir(_) => self.allow(&file.grant, Act::Read, &[])?,
            Op::Append(false) if file.is_guarded_for_writing() => {
                self.allow(&file.grant, Act::Change, &[])?
            }
            _ => {}
        }
        match op {
            Op::Stat(_)
                if let Some(status) = file.key_text.as_ref().and_then(keys::KeyText::stand_in_status) =>
            {
                Ok(Reply { data: status, ..number(0) })
            }
            Op::Stat(_) => file.subject()?.stat(),
            Op::StatFs(_) => file.subject()?.stat_fs(),
            Op::Change(change) => self.change(&file.subject()?, change.attribute),
            Op::Enter(_) => self.enter(&file.subject()?),

            Op::Read(read) => file.read(&read),
            Op::Write(write) => self.write(file, &write),
            Op::Seek(seek) => file.seek(seek.offset, seek.whence),
            Op::ReadDir(length) => file.read_dir(length),
            Op::Append(append) => file.set_append(append),
            Op::Unread(_) => file.unread(),
            Op::Lock(lock) => file.lock(&lock),
            Op::Sync(_) => Ok(done(rustix::fs::fsync(&file.fd)?)),

            Op::Connect(address) => self.connect(file, &address),
            Op::Listen(backlog) => file.listen(backlog),
            Op::Shutdown(how) => file.shutdown(how),
            Op::Address(of_peer) => file.address(of_peer),
            Op::SetOption(option) => file.set_option(&option),
            Op::GetOption(option) => file.option(&option),
            _ => Err(Errno::INVAL.into()),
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
