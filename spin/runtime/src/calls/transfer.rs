//! Reading and writing a Spry's resource. This is where labels enter and leave the process.

use std::ops::Range;

use libc::*;
use wire::delta::Descriptor;
use wire::local::call::Op;
use wire::local::{Read, Reply, Write};

use super::{Call, Detour, Outcome};
use crate::machine::sys::{Errno, Sys, extent, overlap};
use crate::memory::READ_WRITE;
use crate::task::Task;

/// The most that one message to or from Spry carries.
const PIECE: u64 = 1 << 20;

/// Any of the calls that read or write, in one shape.
pub struct Transfer {
    writes: bool,
    buffers: Vec<Range<u64>>,
    offset: Option<u64>,
    flags: i32,
}

/// The parts of `buffers` that hold the bytes at `wanted` of the whole, each with its offset in `wanted`.
fn slice(buffers: &[Range<u64>], wanted: Range<u64>) -> Vec<(usize, Range<u64>)> {
    let mut next = 0;
    let part = |buffer: &Range<u64>| {
        let position = extent(next, buffer.end - buffer.start);
        next = position.end;
        let common = overlap(&position, &wanted)?;
        Some((
            (common.start - wanted.start) as usize,
            extent(buffer.start + common.start - position.start, common.end - common.start),
        ))
    };
    buffers.iter().filter_map(part).collect()
}

impl Task {
    pub(super) fn transfer(&self, call: &Call) -> Option<Sys<Transfer>> {
        let (memory, [_, address, count, fourth, ..]) = (&self.process.memory, call.arguments);
        let vector = |address: u64, count: u64| -> Sys<Vec<Range<u64>>> {
            let entries = (count <= UIO_MAXIOV as u64).then_some(0..count).ok_or(Errno::INVAL)?;
            entries
                .map(|index| {
                    memory
                        .load(address.wrapping_add(16 * index))
                        .map(|[base, length]: [u64; 2]| extent(base, length))
                })
                .collect()
        };
        let single = || Ok(vec![extent(address, count)]);
        let (buffers, offset, flags) = match call.number {
            SYS_read | SYS_write => (single(), None, 0),
            SYS_pread64 | SYS_pwrite64 => (single(), Some(fourth), 0),
            SYS_readv | SYS_writev => (vector(address, count), None, 0),
            SYS_preadv | SYS_pwritev | SYS_preadv2 | SYS_pwritev2 => {
                (vector(address, count), Some(fourth).filter(|&at| at != u64::MAX), 0)
            }
            SYS_recvfrom | SYS_sendto => (single(), None, call.int(3)),
            SYS_recvmsg | SYS_sendmsg => (
                memory.load(address.wrapping_add(16)).and_then(|[at, count]: [u64; 2]| vector(at, count)),
                None,
                call.int(2),
            ),
            _ => return None,
        };
        let writes = matches!(
            call.number,
            SYS_write | SYS_pwrite64 | SYS_writev | SYS_pwritev | SYS_pwritev2 | SYS_sendto | SYS_sendmsg
        );
        Some(buffers.map(|buffers| Transfer { writes, buffers, offset, flags }))
    }

    /// The bytes that a call writes to a Spry's resource, unless they double as its vector.
    pub(super) fn payload(&self, call: &Call) -> Vec<Range<u64>> {
        let remote = self.process.descriptors.contains_key(&call.int(0));
        let Some(Ok(Transfer { writes: true, buffers, .. })) = remote.then(|| self.transfer(call)).flatten()
        else {
            return Vec::new();
        };
        let header = extent(call.arguments[1], size_of::<msghdr>() as u64);
        let describing = match call.number {
            SYS_write | SYS_pwrite64 | SYS_sendto => return buffers,
            SYS_sendmsg => vec![self.process.memory.load(header.start + 16).unwrap_or(0), header.start],
            _ => vec![header.start],
        };
        let lengths = [16 * buffers.len() as u64, header.end - header.start];
        let describing: Vec<_> =
            describing.into_iter().zip(lengths).map(|(start, length)| extent(start, length)).collect();
        buffers
            .into_iter()
            .flat_map(|buffer| crate::machine::sys::subtract(buffer, describing.iter().cloned()))
            .collect()
    }

    pub(super) fn carry_out(&mut self, call: &Call, descriptor: &Descriptor, transfer: Transfer) -> Outcome {
        let total =
            transfer.buffers.iter().fold(0u64, |sum, buffer| sum.saturating_add(buffer.end - buffer.start));
        let (is_socket, waits) = (descriptor.path.is_empty(), transfer.flags & MSG_WAITALL != 0);
        let mut done = 0;
        loop {
            let (length, offset) = ((total - done).min(PIECE), transfer.offset.map(|start| start + done));
            let parts = slice(&transfer.buffers, extent(done, length));
            let (handle, flags) = (descriptor.handle, transfer.flags & !MSG_WAITALL);
            let moved = match transfer.writes {
                true => self.write_piece(call, &parts, Write { handle, offset, flags, ..Write::default() }),
                false => self.read_piece(call, &parts, Read { handle, length, offset, flags }),
            };
            let moved = match moved {
                Err(Detour::Failed(Errno::PIPE)) if done == 0 && flags & MSG_NOSIGNAL == 0 => {
                    return self.broken_pipe();
                }
                Err(_) if done > 0 => break,
                moved => moved?,
            };
            done += moved;
            let goes_on = transfer.writes || waits || moved == length && !is_socket;
            if done >= total || moved == 0 || !goes_on {
                break;
            }
        }
        match call.number {
            SYS_recvfrom if call.arguments[4] != 0 => {
                self.store_address(call.arguments[4], call.arguments[5], &[])?
            }
            SYS_recvmsg => {
                self.process.memory.store(call.arguments[1] + 8, 0u32)?;
                self.process.memory.store(call.arguments[1] + 40, [0u32; 3])?;
            }
            _ => {}
        }
        Ok(done)
    }

    fn broken_pipe(&mut self) -> Outcome {
        self.send_at_home(SIGPIPE);
        Err(Errno::PIPE.into())
    }

    fn write_piece(&mut self, call: &Call, parts: &[(usize, Range<u64>)], mut write: Write) -> Outcome {
        let mut runs = Vec::new();
        for (_, part) in parts {
            write.data.extend(self.process.memory.bytes(part)?);
            runs.extend(self.process.memory.labels().runs(part.clone()));
        }
        // A hole's bytes are in a third domain, so this one may not be given them.
        self.admit_inputs(
            call.name(),
            runs.iter().filter(|run| run.label.is_foreign()).map(taint::Run::places),
        )?;
        write.secrets = self.process.secrets.names_in(&runs).into_iter().collect();
        Ok(self.ask(call, Op::Write(write))?.result as u64)
    }

    fn read_piece(&mut self, call: &Call, parts: &[(usize, Range<u64>)], read: Read) -> Outcome {
        let Reply { result, data, labelled, .. } = self.ask(call, Op::Read(read))?;
        let buffers: Vec<_> = parts.iter().map(|(_, part)| part.clone()).collect();
        let filled = slice(&buffers, 0..data.len() as u64);
        if !filled.iter().all(|(_, part)| self.process.memory.mappings.covers(part)) {
            return Err(Errno::FAULT.into());
        }
        if let Some(run) = labelled.first() {
            if filled.iter().any(|(_, part)| self.process.memory.is_shared(part)) {
                let secrets = crate::secrets::describe(&self.process.view, &run.secrets);
                return Err(
                    self.deny(call.name(), format!("it would put bytes of {secrets} in shared memory"))
                );
            }
            self.process.memory.exclude_native_threads();
        }
        // Part by part, since parts may overlap; and zeroes first, so that no secret is ever unlabelled.
        for (offset, part) in filled {
            self.process.memory.erase(part.clone())?;
            let within = extent(offset as u64, part.end - part.start);
            for run in &labelled {
                let Some(common) = overlap(&extent(run.start, run.length), &within) else { continue };
                let Some(label) = self.process.secrets.label(&run.secrets) else {
                    self.abandon(&crate::spry::unexpected())
                };
                self.process.label(
                    extent(part.start + common.start - within.start, common.end - common.start),
                    label,
                );
            }
            self.process.memory.overwrite(part.start, &data[offset..within.end as usize])?;
        }
        Ok(result as u64)
    }

    /// `mmap` of a Spry's file gives a labelled copy. Writes could never reach the file.
    pub(super) fn map_copy(&mut self, call: &Call, descriptor: &Descriptor) -> Outcome {
        let ([hint, length, .., offset], protection, flags) = (call.arguments, call.int(2), call.int(3));
        if flags & MAP_TYPE != MAP_PRIVATE && protection & PROT_WRITE != 0 {
            return Err(self.deny(
                call.name(),
                "a file that a rule names cannot be mapped shared and writable".to_owned(),
            ));
        }
        let range = self.choose(hint, length, flags)?;
        self.process.memory.map_anonymous(range.clone(), READ_WRITE)?;
        let transfer =
            Transfer { writes: false, buffers: vec![range.clone()], offset: Some(offset), flags: 0 };
        if let Err(detour) = self.carry_out(call, descriptor, transfer) {
            self.process.memory.unmap(&range)?;
            return Err(detour);
        }
        self.process.memory.protect(&range, protection)?;
        Ok(range.start)
    }
}
