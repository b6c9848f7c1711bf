//! Performs system calls on this domain's resources, for its own processes and for visitors.
//!
//! A name is judged once, when it is opened: the result is a [`Grant`], which stays with the open file and
//! says how to label reads and which writes to allow.
//!
//! A call waits only before it has had any effect, so dropping it is the same as `EINTR`. Two things follow.
//! Disk files are read and written in place, on the event loop. And a write to a socket or FIFO takes what
//! fits and returns its count, even for a program that would block until the end.

mod file;
mod grant;
mod keys;
mod locate;
mod paths;
mod sockets;
#[cfg(test)]
mod tests;
mod user;

use std::collections::BTreeMap;
use std::sync::Arc;

use policy::View;
use rustix::io::Errno;
use wire::local::call::Op;
use wire::local::stat::Target;
use wire::local::{Call, Reply, Stat};
use zeroize::Zeroizing;

use file::OpenFile;

/// Keeps one process from using up the daemon's descriptors.
const MAX_HANDLES: usize = 4096;

pub struct Resources {
    view: Arc<View>,
}

/// One process's open files. A clone shares them, as a forked child does.
#[derive(Clone, Default)]
pub struct Handles {
    files: BTreeMap<u64, Arc<OpenFile>>,
    last: u64,
}

/// Who is asking, and under which policy.
#[derive(Clone, Copy)]
struct Caller<'a> {
    view: &'a View,
    visitor: bool,
}

enum Failure {
    Os(Errno),
    /// `EACCES`, with the cause and remedy.
    Refused(String),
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

impl Resources {
    pub fn new(view: Arc<View>) -> Self {
        Self { view }
    }

    /// The reply's data may be secret: erase it once it is sent.
    pub async fn call(&self, handles: &mut Handles, visitor: bool, call: Call) -> Reply {
        let caller = Caller { view: &self.view, visitor };
        let failed = |errno: Errno| number(-i64::from(errno.raw_os_error()));
        let Some(op) = call.op else { return failed(Errno::NOSYS) };
        match caller.perform(handles, op).await {
            Ok(reply) => reply,
            Err(Failure::Os(errno)) => failed(errno),
            Err(Failure::Refused(refusal)) => Reply { refusal, ..failed(Errno::ACCESS) },
        }
    }
}

impl Caller<'_> {
    async fn perform(self, handles: &mut Handles, op: Op) -> Result<Reply> {
        let opens = matches!(op, Op::Open(_) | Op::Connect(_) | Op::Bind(_) | Op::Accept(_));
        if opens && handles.files.len() >= MAX_HANDLES {
            return Err(Errno::MFILE.into());
        }
        match op {
            Op::Open(open) => {
                let (file, keys) = self.open(&open).await?;
                Ok(Reply { keys, ..handles.add(file) })
            }
            Op::Stat(Stat { target: Some(Target::Path(path)), no_follow }) => self.stat(&path, !no_follow),
            Op::Access(access) => self.access(&access),
            Op::ReadLink(path) => self.read_link(&path),
            Op::Remove(remove) => self.remove(&remove),
            Op::MakeDir(make) => self.make_dir(&make),
            Op::Rename(rename) => self.rename(&rename),

            Op::Read(read) => handles.get(read.handle)?.read(&read).await,
            Op::Write(mut write) => {
                let data = Zeroizing::new(std::mem::take(&mut write.data));
                let file = handles.get(write.handle)?;
                file.grant.allow_write(self.visitor, &write.secrets)?;
                file.write(&data, write.offset, write.flags).await
            }
            Op::Truncate(truncate) => {
                let file = handles.get(truncate.handle)?;
                file.grant.allow_write(self.visitor, &[])?;
                file.truncate(truncate.length)
            }
            Op::Seek(seek) => handles.get(seek.handle)?.seek(seek.offset, seek.whence),
            Op::Stat(Stat { target: Some(Target::Handle(handle)), .. }) => handles.get(handle)?.stat(),
            Op::Stat(Stat { target: None, .. }) => Err(Errno::INVAL.into()),
            Op::ReadDir(read) => handles.get(read.handle)?.read_dir(read.length),
            Op::Sync(handle) => handles.get(handle)?.sync().await,
            Op::StatusFlags(flags) => handles.get(flags.handle)?.status_flags(flags.set),

            Op::Connect(socket) => Ok(handles.add(self.connect(&socket).await?)),
            Op::Bind(socket) => Ok(handles.add(self.bind(&socket)?)),
            Op::Listen(listen) => handles.get(listen.handle)?.listen(listen.backlog),
            Op::Accept(accept) => {
                let (file, data) = handles.get(accept.handle)?.accept(accept.flags).await?;
                Ok(Reply { data, ..handles.add(file) })
            }
            Op::Shutdown(shutdown) => handles.get(shutdown.handle)?.shutdown(shutdown.how),
            Op::Name(name) => handles.get(name.handle)?.name(name.peer),
        }
    }
}

impl Handles {
    /// The file closes once no process has a handle for it.
    pub fn forget(&mut self, handle: u64) {
        self.files.remove(&handle);
    }

    fn get(&self, handle: u64) -> Result<&OpenFile> {
        Ok(self.files.get(&handle).ok_or(Errno::BADF)?)
    }

    fn add(&mut self, file: OpenFile) -> Reply {
        self.last += 1;
        self.files.insert(self.last, Arc::new(file));
        number(self.last.cast_signed())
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
