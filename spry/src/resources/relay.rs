//! The main process's half: which calls go to the root process, and what comes of them.

use std::sync::Arc;

use rustix::fs::{FileType, OFlags};
use rustix::io::Errno;
use wire::local::call::Op;
use wire::local::{Call, Change, Name, Reply};

use super::file::OpenFile;
use super::grant::Grant;
use super::keys::KeyText;
use super::sockets::{Socket, is_unix};
use super::{Caller, Result, outcome};
use crate::root::Calls;

/// The root process's copy of an open file. It is closed by the time that this has been dropped.
pub struct Original {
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

impl Caller<'_> {
    pub(super) fn relay_by_name(self, root: &Calls, op: Op) -> Result<Reply> {
        outcome(root.call(self.who, Call { handle: 0, op: Some(op) })?.0)
    }

    /// What has no original, such as an accepted connection, needs no privilege and gets none.
    pub(super) fn relay_or_perform(self, file: &mut OpenFile, op: Op) -> Result<Reply> {
        let Some(Original { root, number }) = file.original.as_ref().filter(|_| needs_root(file, &op)) else {
            return self.on_file(file, op);
        };
        let (answer, _) = root.call(self.who, Call { handle: *number, op: Some(op) })?;
        if let Some(grant) = &answer.grant {
            file.grant.narrow(&Grant::decode(grant)?);
        }
        outcome(answer)
    }

    /// Has root perform an `open` or a `socket`.
    pub(super) fn obtain(self, root: &Arc<Calls>, op: Op) -> Result<OpenFile> {
        let (answer, fd) = root.call(self.who, Call { handle: 0, op: Some(op.clone()) })?;
        let (number, grant) = (answer.number, answer.grant.clone());
        outcome(answer)?;
        let original = Some(Original { root: root.clone(), number });
        let grant = Grant::decode(&grant.ok_or(Errno::IO)?)?;
        let socket = if let Op::Socket(asked) = &op { Some(Socket::asked_for(asked)?) } else { None };
        Ok(OpenFile { original, socket, ..OpenFile::new(fd.ok_or(Errno::NFILE)?, grant)? })
    }

    /// Key files are parsed here, without privilege.
    pub(super) fn obtain_file(self, root: &Arc<Calls>, open: wire::local::Open) -> Result<(OpenFile, Reply)> {
        let flags = OFlags::from_bits_retain(open.flags.cast_unsigned());
        let mut file = self.withhold(self.obtain(root, Op::Open(open.clone()))?, &open)?;
        let only_reads = !flags.intersects(OFlags::WRONLY | OFlags::RDWR | OFlags::PATH);
        file.awaits_writer = only_reads && file.kind == FileType::Fifo && !flags.contains(OFlags::NONBLOCK);
        self.screen(&mut file)?;
        if file.kind == FileType::Directory {
            let data = file.grant.direct_name.clone();
            return Ok((file, Reply { data, ..Reply::default() }));
        }
        if !(file.grant.holds_keys && only_reads) {
            return Ok((file, Reply::default()));
        }
        let (text, keys) = KeyText::load(self, root, &file)?;
        file.key_text = Some(text);
        Ok((file, Reply { keys, ..Reply::default() }))
    }
}
