//! `sendfile`, `splice` and `copy_file_range`, where either end is a Spry's resource.
//!
//! Home relays one piece a call, by forwarding, so the process visits neither owner. It looks at the
//! source's bytes without taking them, writes them, and then takes as many as were written. So a short
//! write or a stall loses nothing, and the call can simply be made again. Labelled bytes never come this way.

use std::os::fd::RawFd;

use libc::*;
use rustix::fs::{self, FileType, OFlags, SeekFrom};
use rustix::io;
use rustix::net::{self, RecvFlags, SendFlags};
use rustix::pipe::{self, PipeFlags, SpliceFlags};
use wire::local::call::Op;
use wire::local::{Read, Reply, Seek, Write};

use super::transfer::PIECE;
use super::{ask_of, blocking, impatient, touch, waiting_on};
use crate::guest::Task;
use crate::guest::files::{self, Descriptor};
use crate::platform::descriptors::program;
use crate::platform::sys::{Errno, Sys};
use crate::signals;
use crate::syscall::{Call, Detour, Outcome, deny};

/// What a pipe holds. Whatever a stream does not take is fetched again, so its pieces are no larger.
const STREAM_PIECE: u64 = 64 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    File,
    Pipe,
    Socket,
    Device,
}

struct End {
    fd: RawFd,
    /// `None` for one of home's own.
    served: Option<Descriptor>,
    kind: Kind,
    appends: bool,
    /// Where the program keeps the offset that it has given, and its value.
    offset: Option<(u64, u64)>,
}

impl End {
    fn at(&self) -> Option<u64> {
        self.offset.map(|(_, value)| value)
    }

    /// Says what an attempt that would block is waiting for.
    fn awaiting<T>(&self, events: i16, attempt: Sys<T>) -> Outcome<T> {
        attempt.map_err(|errno| match errno {
            Errno::AGAIN => blocking::awaiting(self.fd, events).into(),
            other => other.into(),
        })
    }
}

pub(super) fn relay(task: &mut Task, call: &Call) -> Outcome {
    let (from, to, length, flags) = match (call.number, call.arguments) {
        (SYS_sendfile, [to, from, offset, length, ..]) => ((from, offset), (to, 0), length, 0),
        (_, [from, here, to, there, length, flags]) => ((from, here), (to, there), length, flags as u32),
    };
    let (from, to) = (end(task, from)?, end(task, to)?);
    check(call, &from, &to, flags)?;
    if length == 0 {
        return Ok(0);
    }
    let are_files = from.kind == Kind::File && to.kind == Kind::File;
    let moved = relay_piece(task, &from, &to, length.min(if are_files { PIECE } else { STREAM_PIECE }));
    let deferred = std::mem::take(&mut task.process.migration.deferred);
    blocking::follow_up(task, deferred)?;
    moved.map_err(|detour| if flags & SPLICE_F_NONBLOCK == 0 { detour } else { impatient(detour) })
}

/// The kernel would move a secret's bytes unseen, and no Spry can `tee`. Given these errors, programs fall back on `read`
/// and `write`.
pub(super) fn refuse_relay(task: &mut Task, call: &Call) -> Option<Detour> {
    let (table, from) = (&task.process.files.descriptors, call.source()?);
    let is_served = call.effects.fds.iter().all(|fd| table.contains_key(fd));
    match table.get(&from).filter(|source| !source.secrets.is_empty()) {
        Some(source) if !is_served => {
            let secrets = crate::secrets::describe(&task.process.view, &source.secrets);
            Some(deny(task, format!("it would move bytes of {secrets} without their labels")))
        }
        Some(_) if call.number == SYS_copy_file_range => Some(Errno::XDEV.into()),
        source => (source.is_some() || call.number == SYS_tee).then(|| Errno::INVAL.into()),
    }
}

fn end(task: &Task, (fd, pointer): (u64, u64)) -> Sys<End> {
    let fd = fd as RawFd;
    let served = task.process.files.descriptors.get(&fd).cloned();
    let (kind, appends) = match &served {
        Some(Descriptor { kind: files::Kind::File, flags, .. }) => (Kind::File, flags & O_APPEND != 0),
        Some(Descriptor { kind: files::Kind::Stream, flags, .. }) => (Kind::Pipe, flags & O_APPEND != 0),
        Some(_) => (Kind::Socket, false),
        None if fd < 0 => return Err(Errno::BADF),
        None => {
            let kind = match FileType::from_raw_mode(fs::fstat(program(fd))?.st_mode) {
                FileType::RegularFile => Kind::File,
                FileType::Fifo => Kind::Pipe,
                FileType::Socket => Kind::Socket,
                _ => Kind::Device,
            };
            (kind, fs::fcntl_getfl(program(fd))?.contains(OFlags::APPEND))
        }
    };
    let offset = if pointer == 0 { None } else { Some((pointer, task.process.memory.load(pointer)?)) };
    Ok(End { fd, served, kind, appends, offset })
}

fn relay_piece(task: &mut Task, from: &End, to: &End, length: u64) -> Outcome {
    let data = look(task, from, length)?;
    if data.is_empty() {
        return Ok(0);
    }
    let count = give(task, to, data)?.min(length);
    take(task, from, count)?;
    for (pointer, value) in [from, to].into_iter().filter_map(|end| end.offset) {
        task.process.memory.store(pointer, value.wrapping_add(count))?;
    }
    Ok(count)
}

/// The source's next bytes, which stay there.
fn look(task: &mut Task, from: &End, length: u64) -> Outcome<Vec<u8>> {
    let offset = match from.at() {
        None if from.kind == Kind::File => Some(advance(task, from, 0)?),
        given => given,
    };
    if let Some(served) = &from.served {
        let reply = ask_end(task, from.fd, served, Op::Read(Read { length, offset, flags: MSG_PEEK }))?;
        // A socket may have gained a label since it was opened.
        return if reply.labelled.is_empty() { Ok(reply.data) } else { Err(Errno::INVAL.into()) };
    }
    let (source, mut data) = (program(from.fd), vec![0; length as usize]);
    let count = match offset {
        Some(offset) => io::pread(source, &mut data[..], offset),
        None if from.kind == Kind::Socket => {
            net::recv(source, &mut data[..], RecvFlags::PEEK | RecvFlags::DONTWAIT).map(|(count, _)| count)
        }
        None => {
            let (copy, inlet) = pipe::pipe_with(PipeFlags::CLOEXEC)?;
            pipe::tee(source, inlet, data.len(), SpliceFlags::NONBLOCK)
                .and_then(|_| io::read(copy, &mut data[..]))
        }
    };
    data.truncate(from.awaiting(POLLIN, count)?);
    Ok(data)
}

/// Writes what fits without waiting.
fn give(task: &mut Task, to: &End, data: Vec<u8>) -> Outcome {
    if let Some(served) = &to.served {
        let write = Write { data, offset: to.at(), ..Write::default() };
        let written = ask_end(task, to.fd, served, Op::Write(write));
        if let Err(Detour::Failed(Errno::PIPE)) = written {
            signals::raise_sigpipe(task);
        }
        return Ok(written?.result as u64);
    }
    let sink = program(to.fd);
    let count = match (to.kind, to.at()) {
        (_, Some(offset)) => io::pwrite(sink, &data, offset),
        (Kind::Socket, _) => net::send(sink, &data, SendFlags::DONTWAIT),
        (Kind::Pipe, _) => {
            let (outlet, copy) = pipe::pipe_with(PipeFlags::CLOEXEC)?;
            fs::fcntl_setfl(&copy, OFlags::NONBLOCK)?;
            let count = io::write(copy, &data)?;
            pipe::splice(outlet, None, sink, None, count, SpliceFlags::NONBLOCK)
        }
        _ => io::write(sink, &data),
    };
    Ok(to.awaiting(POLLOUT, count)? as u64)
}

/// Removes from the source the bytes that have been written.
fn take(task: &mut Task, from: &End, count: u64) -> Outcome<()> {
    match &from.served {
        _ if from.offset.is_some() => {}
        _ if from.kind == Kind::File => _ = advance(task, from, count)?,
        // Only another reader can have emptied it, and the bytes have gone out regardless.
        Some(served) => {
            _ = ask_end(task, from.fd, served, Op::Read(Read { length: count, ..Read::default() }))
        }
        None if from.kind == Kind::Socket => {
            _ = net::recv(program(from.fd), &mut vec![0; count as usize][..], RecvFlags::DONTWAIT)
        }
        None => {
            let (_outlet, bin) = pipe::pipe_with(PipeFlags::CLOEXEC)?;
            _ = pipe::splice(program(from.fd), None, bin, None, count as usize, SpliceFlags::NONBLOCK);
        }
    }
    Ok(())
}

/// Moves a file's position on, and returns it.
fn advance(task: &mut Task, file: &End, by: u64) -> Outcome {
    let Some(served) = &file.served else {
        return Ok(fs::seek(program(file.fd), SeekFrom::Current(by as i64))?);
    };
    let seek = Seek { offset: by as i64, whence: SEEK_CUR };
    Ok(ask_end(task, file.fd, served, Op::Seek(seek))?.result as u64)
}

fn ask_end(task: &mut Task, fd: RawFd, served: &Descriptor, op: Op) -> Outcome<Reply> {
    if served.kind != files::Kind::File {
        touch(task, fd);
    }
    waiting_on(fd, ask_of(task, &served.owner, served.handle, op))
}

/// Fails as the kernel would for such ends, and for a source whose bytes cannot be looked at.
fn check(call: &Call, from: &End, to: &End, flags: u32) -> Sys<()> {
    if [from, to].iter().any(|end| end.offset.is_some() && matches!(end.kind, Kind::Pipe | Kind::Socket)) {
        return Err(Errno::SPIPE);
    }
    let fits = match call.number {
        SYS_copy_file_range if to.appends => return Err(Errno::BADF),
        SYS_copy_file_range => from.kind == Kind::File && to.kind == Kind::File && flags == 0,
        SYS_sendfile => from.kind == Kind::File || from.kind == Kind::Socket && to.kind == Kind::Pipe,
        _ => (from.kind == Kind::Pipe || to.kind == Kind::Pipe) && SpliceFlags::from_bits(flags).is_some(),
    };
    let is_opaque = from.kind == Kind::Device || from.kind == Kind::Pipe && from.served.is_some();
    if !fits || is_opaque || to.appends && to.kind != Kind::Pipe { Err(Errno::INVAL) } else { Ok(()) }
}
