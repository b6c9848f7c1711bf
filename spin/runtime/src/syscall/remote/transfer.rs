//! Reading and writing a Spry's resource. This is where labels enter and leave the process.

use std::mem::offset_of;
use std::ops::Range;
use std::os::fd::RawFd;

use libc::*;
use syscalls::Family;
use wire::local::call::Op;
use wire::local::{Read, Reply, Write};

use super::{Served, ask, impatient, shared_buffers, simple, sockets};
use crate::events::{Event, announce};
use crate::guest::Task;
use crate::guest::files::{Descriptor, Kind};
use crate::guest::served_call::{Next, Resolution, Stall};
use crate::memory::limits::is_data;
use crate::memory::mappings::PROTECTIONS;
use crate::memory::{READ_WRITE, Span};
use crate::platform::sys::{Errno, Sys, extent, overlap, subtract};
use crate::syscall::{Call, Detour, Outcome, deny, emulated, inputs};
use crate::{signals, visit};

/// The most that one message to or from Spry carries.
pub(super) const PIECE: u64 = 1 << 20;

/// Any of the calls that read or write, in one shape. Of a batch of messages, it is the first.
#[derive(Default)]
pub struct Transfer {
    pub writes: bool,
    pub buffers: Vec<Range<u64>>,
    offset: Option<u64>,
    /// As for `send` or `recv`.
    flags: i32,
    /// Its `struct msghdr`.
    header: Option<u64>,
    has_control: bool,
    /// The memory that says where the buffers are, and where their bytes go.
    describing: Vec<Range<u64>>,
}

impl Transfer {
    fn total(&self) -> u64 {
        self.buffers.iter().fold(0, |sum, buffer| sum.saturating_add(buffer.end - buffer.start))
    }

    /// Whether it waits for ordinary input, if its descriptor blocks.
    pub fn awaits_input(&self) -> bool {
        let is_special = self.flags & (MSG_DONTWAIT | MSG_OOB | MSG_ERRQUEUE) != 0 || self.offset.is_some();
        !self.writes && !is_special && self.total() > 0
    }

    /// The parts of the buffers that the next piece is in, once `done` bytes are.
    pub fn piece(&self, done: u64) -> Vec<Range<u64>> {
        slice(&self.buffers, extent(done, PIECE))
    }
}

/// The parts of `buffers` that hold the bytes at `wanted` of the whole.
fn slice(buffers: &[Range<u64>], wanted: Range<u64>) -> Vec<Range<u64>> {
    let mut next = 0;
    let part = |buffer: &Range<u64>| {
        let position = extent(next, buffer.end - buffer.start);
        next = position.end;
        let common = overlap(&position, &wanted)?;
        Some(extent(buffer.start + (common.start - position.start), common.end - common.start))
    };
    buffers.iter().filter_map(part).collect()
}

pub(super) fn transfer(task: &Task, call: &Call) -> Option<Sys<Transfer>> {
    let [_, address, count, fourth, ..] = call.arguments;
    let single = || Ok(Transfer { buffers: vec![extent(address, count)], ..Transfer::default() });
    let (transfer, offset, flags) = match call.number {
        SYS_read | SYS_write => (single(), None, 0),
        SYS_pread64 | SYS_pwrite64 => (single(), Some(fourth), 0),
        SYS_readv | SYS_writev => (from_vector(task, address, count), None, 0),
        SYS_preadv | SYS_pwritev | SYS_preadv2 | SYS_pwritev2 => {
            (from_vector(task, address, count), Some(fourth).filter(|&at| at != u64::MAX), 0)
        }
        SYS_recvfrom | SYS_sendto => (single(), None, call.int(3)),
        SYS_recvmsg | SYS_sendmsg => (message(task, address), None, call.int(2)),
        SYS_recvmmsg | SYS_sendmmsg if count > 0 => (message(task, address), None, call.int(3)),
        _ => return None,
    };
    Some(transfer.map(|mut transfer| {
        transfer.describing.push(sockets::address_range(task, call));
        Transfer { writes: call.family == Family::Write, offset, flags, ..transfer }
    }))
}

fn from_vector(task: &Task, address: u64, count: u64) -> Sys<Transfer> {
    const ENTRY: u64 = size_of::<iovec>() as u64;
    if count > UIO_MAXIOV as u64 {
        return Err(Errno::INVAL);
    }
    let entry = |index| task.process.memory.load(address.wrapping_add(ENTRY * index));
    let buffers = (0..count).map(|index| entry(index).map(|[base, length]: [u64; 2]| extent(base, length)));
    let describing = vec![extent(address, ENTRY * count)];
    Ok(Transfer { buffers: buffers.collect::<Sys<_>>()?, describing, ..Transfer::default() })
}

fn message(task: &Task, header: u64) -> Sys<Transfer> {
    let [_, _, vector, count, _, control_length]: [u64; 6] = task.process.memory.load(header)?;
    let mut transfer = from_vector(task, vector, count)?;
    transfer.describing.push(extent(header, size_of::<msghdr>() as u64));
    Ok(Transfer { header: Some(header), has_control: control_length > 0, ..transfer })
}

/// The bytes that a call writes, and that play no other part in it. Only these may reach a Spry labelled.
pub fn payload(task: &Task, call: &Call) -> Vec<Range<u64>> {
    let Some(Ok(transfer)) = (call.family == Family::Write).then(|| transfer(task, call)).flatten() else {
        return Vec::new();
    };
    let describing = transfer.describing.iter().filter(|range| !range.is_empty());
    transfer.buffers.iter().flat_map(|buffer| subtract(buffer.clone(), describing.clone().cloned())).collect()
}

pub(super) fn carry_out(task: &mut Task, call: &Call, served: Served, transfer: Transfer) -> Outcome {
    let is_socket_call = transfer.header.is_some() || matches!(call.number, SYS_sendto | SYS_recvfrom);
    if is_socket_call && served.file.kind.socket_type().is_none() {
        return Err(Errno::NOTSOCK.into());
    }
    if transfer.writes && transfer.has_control {
        return Err(Errno::OPNOTSUPP.into());
    }
    let mut done = served.resolution.done;
    let ended = move_pieces(task, call, served, &transfer, &mut done);
    match ended.map_err(|detour| if transfer.flags & MSG_DONTWAIT == 0 { detour } else { impatient(detour) })
    {
        Err(Detour::Stall(stall)) => return Err(Detour::Stall(Stall { done, ..stall })),
        Err(Detour::Failed(Errno::PIPE)) if done == 0 && transfer.flags & MSG_NOSIGNAL == 0 => {
            signals::raise_sigpipe(task);
            return Err(Errno::PIPE.into());
        }
        Err(detour) if done == 0 => return Err(detour),
        _ => {}
    }
    if let (SYS_sendmmsg | SYS_recvmmsg, Some(header)) = (call.number, transfer.header) {
        task.process.memory.store(header + offset_of!(mmsghdr, msg_len) as u64, done as u32)?;
        done = 1;
    }
    if task.process.migration.deferred.shared.is_empty() {
        return Ok(done);
    }
    // The program must not go on until home has stored those bytes.
    Err(Detour::Stall(Stall { done, next: Next::Return(None) }))
}

/// Adds to `done` for as long as the kernel would go on.
fn move_pieces(task: &mut Task, call: &Call, on: Served, transfer: &Transfer, done: &mut u64) -> Outcome<()> {
    let (total, file) = (transfer.total(), on.file);
    let is_stream = matches!(file.kind.socket_type(), None | Some(SOCK_STREAM));
    let insists = transfer.writes || transfer.flags & (MSG_WAITALL | MSG_PEEK) == MSG_WAITALL;
    loop {
        let (parts, length) = (transfer.piece(*done), (total - *done).min(PIECE));
        let (offset, flags) = (transfer.offset.map(|start| start.wrapping_add(*done)), transfer.flags);
        let moved = if transfer.writes {
            let address = sockets::destination(task, call, on.resolution)?;
            write_piece(task, call, on, &parts, Write { offset, flags, address, ..Write::default() })?
        } else {
            let mut reply = ask(task, call, file.handle, Op::Read(Read { length, offset, flags }))?;
            if let Some(stand_in) = reply.stand_in.as_ref().filter(|_| !reply.labelled.is_empty())
                && !visit::arms_tripwire(task, &stand_in.keys, &reply).map_err(|reason| deny(task, reason))?
            {
                reply.labelled.clear();
            }
            store_piece(task, &parts, &reply)?;
            let buffers = &slice(&parts, 0..reply.data.len() as u64);
            announce(task, Event::Read { call: call.name(), path: &file.path, buffers });
            store_sender(task, call, transfer, &reply)?;
            reply.result as u64
        };
        *done += moved;
        let has_more = insists || moved == length && file.kind == Kind::File;
        if *done >= total || moved == 0 || !(is_stream && has_more) {
            return Ok(());
        }
        if transfer.buffers.iter().any(|buffer| task.process.memory.lacks_shared(buffer)) {
            // Home stages or stores one piece at a time.
            return Err(Next::Repeat { origin: None }.into());
        }
    }
}

fn write_piece(task: &mut Task, call: &Call, to: Served, parts: &[Range<u64>], mut write: Write) -> Outcome {
    for part in parts {
        write.data.extend(shared_buffers::bytes_or_staged(task, part, to.resolution)?);
    }
    let runs = task.process.memory.runs_in(parts.iter().cloned());
    if visit::ask_home_for(task, &runs) {
        return Err(Detour::home_for(call));
    }
    // Any hole that is left has bytes that this domain may not read, and no rule accepts a stand-in.
    let barred = taint::Label::FOREIGN | task.process.secrets.tripwire();
    let unfit = runs.iter().filter(|run| run.label.0 & barred.0 != 0);
    inputs::refuse_labelled(task, call.name(), unfit.map(taint::Run::places))?;
    write.secrets = task.process.secrets.names_in(&runs).into_iter().collect();
    simple(task, call, to.file.handle, Op::Write(write))
}

fn store_piece(task: &mut Task, parts: &[Range<u64>], reply: &Reply) -> Outcome<()> {
    let Reply { data, labelled, stand_in, .. } = reply;
    let filled = slice(parts, 0..data.len() as u64);
    if !filled.iter().all(|part| task.process.memory.mappings.covers(part)) {
        return Err(Errno::FAULT.into());
    }
    if let Some(run) = labelled.first() {
        shared_buffers::keep_out_of_shared_memory(task, &filled, &run.secrets)?;
        task.process.memory.exclude_native_threads();
    }
    let has_credentials =
        stand_in.iter().flat_map(|it| &it.keys).any(|key| key.algorithm == summary::CREDENTIAL);
    let mark = if has_credentials { task.process.secrets.credential() } else { taint::Label::PUBLIC };
    let mut offset = 0;
    // Part by part, since parts may overlap; and zeroes first, so that no secret is ever unlabelled.
    for part in filled {
        let within = extent(offset, part.end - part.start);
        let bytes = &data[within.start as usize..within.end as usize];
        offset = within.end;
        if task.process.memory.lacks_shared(&part) {
            task.process.migration.deferred.shared.push(Span { start: part.start, data: bytes.to_vec() });
            continue;
        }
        if task.process.memory.absent_heap_at(&part).is_some() {
            if !labelled.is_empty() {
                let reason = "it would read a secret into a resident heap that is in another domain; read it before the call";
                return Err(deny(task, reason));
            }
            task.process.memory.write(part.start, bytes)?;
            continue;
        }
        task.process.memory.erase(part.clone())?;
        for run in labelled {
            let Some(common) = overlap(&extent(run.start, run.length), &within) else { continue };
            let Some(label) = task.process.secrets.label(&run.secrets) else {
                visit::abandon(task, &crate::spry::unexpected())
            };
            let label = if run.text { label | task.process.secrets.text() } else { label | mark };
            task.process
                .label(extent(part.start + common.start - within.start, common.end - common.start), label);
        }
        task.process.memory.overwrite(part.start, bytes)?;
    }
    Ok(())
}

/// Stores what a receiving call gives besides its data. No control message is ever among that.
fn store_sender(task: &mut Task, call: &Call, transfer: &Transfer, reply: &Reply) -> Sys<()> {
    let (buffer, length) = match transfer.header {
        Some(header) => {
            let field = |offset: usize| header + offset as u64;
            task.process.memory.store(field(offset_of!(msghdr, msg_controllen)), 0_u64)?;
            task.process.memory.store(field(offset_of!(msghdr, msg_flags)), reply.flags)?;
            (task.process.memory.load(header)?, field(offset_of!(msghdr, msg_namelen)))
        }
        None if call.number == SYS_recvfrom => (call.arguments[4], call.arguments[5]),
        None => return Ok(()),
    };
    if buffer == 0 { Ok(()) } else { sockets::store_cut(task, buffer, length, &reply.address) }
}

/// `mmap` of a Spry's file gives a labelled copy. It would follow no later write, so it must be private.
pub(super) fn map_copy(task: &mut Task, call: &Call, fd: RawFd, file: &Descriptor) -> Outcome {
    let ([hint, length, .., offset], protection, flags) = (call.arguments, call.int(2), call.int(3));
    if file.kind != Kind::File {
        return Err(Errno::NODEV.into());
    }
    if flags & MAP_TYPE != MAP_PRIVATE {
        let reason = "a file that a rule names cannot be mapped shared, since the mapping would not follow the file; \
            have the program read it, or map it with MAP_PRIVATE";
        return Err(deny(task, reason));
    }
    let range = emulated::choose(&task.process.memory, hint, length, flags)?;
    task.process.memory.check_limits(&range, is_data(true, protection), &(0..0))?;
    task.process.memory.map_anonymous(range.clone(), READ_WRITE)?;
    let transfer = Transfer { buffers: vec![range.clone()], offset: Some(offset), ..Transfer::default() };
    let served = Served { fd, file, resolution: &Resolution::default() };
    if let Err(detour) = carry_out(task, call, served, transfer) {
        task.process.memory.unmap(&range)?;
        return Err(detour);
    }
    task.process.memory.protect(&range, protection & PROTECTIONS)?;
    Ok(range.start)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_piece_takes_up_the_buffers_where_the_last_ended() {
        let buffers = vec![100..110, 500..500, 50..60, 1000..1000 + PIECE];
        assert_eq!(slice(&buffers, 5..12), [105..110, 50..52]);
        let transfer = Transfer { buffers, ..Transfer::default() };
        assert_eq!(transfer.piece(15), [55..60, 1000..995 + PIECE]);
        assert!(transfer.piece(transfer.total()).is_empty());
    }
}
