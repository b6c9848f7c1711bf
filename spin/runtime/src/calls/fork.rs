//! New processes. A child has its parent's labels and snapshots, a connection of its own, and no twins.
//!
//! `vfork` is a fork whose parent waits, since two processes cannot share one runtime. The child's
//! changes to the live part of the parent's stack are copied back, which is how `posix_spawn` and
//! its like report that `execve` failed.

use std::io::Write;
use std::ops::Range;
use std::os::fd::OwnedFd;

use libc::*;
use rustix::pipe::{PipeFlags, pipe_with};
use taint::regs::RSP;

use super::{Call, Outcome};
use crate::machine::descriptors::Own;
use crate::machine::signal::{self, Set};
use crate::machine::sys::{self, Errno, Sys, syscall};
use crate::memory::mappings::OnFork;
use crate::spry;
use crate::task::Task;

const CLEAR_SIGHAND: u64 = 1 << 32;
/// How much of the parent's stack a `vfork` child may report through.
const VFORK_WINDOW: u64 = 16 << 10;

/// Any of the calls that make a process or thread, in one shape.
#[derive(Clone, Copy, Default)]
pub struct Request {
    /// With the exit signal in the low byte.
    pub flags: u64,
    pub stack: u64,
    pub parent_tid: u64,
    pub child_tid: u64,
    pub pidfd: u64,
    pub tls: u64,
}

impl Request {
    pub fn has(&self, flag: i32) -> bool {
        self.flags & u64::from(flag as u32) != 0
    }
}

/// In a `vfork` child: part of the parent's stack, as it was.
pub struct Window {
    range: Range<u64>,
    before: Vec<u8>,
}

impl Task {
    pub(super) fn clone_task(&mut self, call: &Call) -> Outcome {
        let [flags, stack, parent_tid, child_tid, tls, _] = call.arguments;
        let request = match call.number {
            SYS_fork => Request { flags: SIGCHLD as u64, ..Request::default() },
            SYS_vfork => Request { flags: (CLONE_VM | CLONE_VFORK | SIGCHLD) as u64, ..Request::default() },
            SYS_clone => {
                Request { flags: flags & 0xffff_ffff, stack, parent_tid, child_tid, pidfd: parent_tid, tls }
            }
            _ => {
                let mut fields = [0u64; 11];
                let known = bytemuck::cast_slice_mut::<_, u8>(&mut fields)
                    .get_mut(..stack as usize)
                    .filter(|bytes| bytes.len() >= 64);
                self.process.memory.read(flags, known.ok_or(Errno::INVAL)?)?;
                let [flags, pidfd, child_tid, parent_tid, signal, stack, size, tls, _, chosen_tids, _] =
                    fields;
                if chosen_tids != 0 || (flags & !CLEAR_SIGHAND) >> 32 != 0 {
                    return Err(Errno::NOSYS.into());
                }
                Request {
                    flags: flags | signal & 0xff,
                    stack: stack.wrapping_add(size),
                    parent_tid,
                    child_tid,
                    pidfd,
                    tls,
                }
            }
        };
        if request.has(CLONE_THREAD) {
            return Ok(self.spawn_thread(&request)?);
        }
        if request.has(CLONE_FILES | CLONE_SIGHAND) || request.has(CLONE_VM) && !request.has(CLONE_VFORK) {
            self.refuse(
                call.name(),
                "only threads can share memory, descriptors or signal handlers".to_owned(),
            );
            return Err(Errno::INVAL.into());
        }
        self.fork(&request)
    }

    fn fork(&mut self, request: &Request) -> Outcome {
        let connection = spry::fork().unwrap_or_else(|error| self.abandon(&error));
        let pipe = request.has(CLONE_VFORK).then(|| pipe_with(PipeFlags::CLOEXEC)).transpose()?;
        let emulated = CLONE_VM
            | CLONE_VFORK
            | CLONE_SETTLS
            | CLONE_PARENT_SETTID
            | CLONE_CHILD_SETTID
            | CLONE_CHILD_CLEARTID;
        let mut pidfd = 0i32;
        signal::block(Set::ALL);
        self.signals.stale = true;
        // SAFETY: a fork; no other thread is inside the runtime's heap, since this one has the lock.
        let child =
            unsafe { syscall!(SYS_clone, request.flags as u32 & !emulated as u32, 0, &raw mut pidfd) }?;
        if child == 0 {
            let started = self.become_child(request, connection, pipe.map(|(_, parent)| parent));
            return started
                .map(|()| 0)
                .or_else(|errno| self.stop(&format!("cannot set up a forked child: {errno}")));
        }
        drop(connection);
        let memory = &mut self.process.memory;
        // As in the kernel, the child exists whether or not these can be written.
        let _ = request.has(CLONE_PIDFD).then(|| memory.store(request.pidfd, pidfd));
        let _ = request.has(CLONE_PARENT_SETTID).then(|| memory.store(request.parent_tid, child as i32));
        if let Some((from_child, to_parent)) = pipe {
            drop(to_parent);
            self.wait_for_vfork_child(from_child);
        }
        Ok(child)
    }

    fn become_child(&mut self, request: &Request, connection: OwnedFd, parent: Option<OwnedFd>) -> Sys<()> {
        self.process.forget_waiters();
        self.gate.drop_others();
        self.gate.arm()?;
        self.gate.caught().iter().for_each(|signal| _ = self.gate.take_caught(signal));
        Own::Spry.set(connection)?;
        Own::VforkParent.close();
        let activity = std::mem::take(self.activity());
        let process = &mut *self.process;
        (process.pid, self.tid) = (sys::pid(), sys::tid());
        process.threads = [(self.tid, activity)].into();
        process.tracked_stretches = 0;
        process.journey.forget_twins();
        process.memory.stop_watching();
        for (range, mapping) in Vec::from_iter(process.memory.mappings.iter()) {
            match mapping.on_fork {
                OnFork::Drop if !request.has(CLONE_VM) => process.memory.unmap(&range)?,
                OnFork::Wipe if !request.has(CLONE_VM) => process.memory.discard(&range)?,
                _ => {}
            }
        }
        if request.flags & CLEAR_SIGHAND != 0 {
            process.handlers.reset_handled()?;
        }
        if let Some(parent) = parent {
            Own::VforkParent.set(parent)?;
            let sp = self.cpu.gpr[RSP];
            let range =
                sp..process.memory.mappings.at(sp).map_or(sp, |(stack, _)| stack.end.min(sp + VFORK_WINDOW));
            process.vfork_window = process.memory.bytes(&range).ok().map(|before| Window { range, before });
            // What the copy holds would outlive a redaction.
            if let Some(Window { range, before }) = &mut process.vfork_window {
                for run in process.memory.labels().runs(range.clone()) {
                    before[(run.start - range.start) as usize..][..run.length as usize].fill(0);
                }
            }
        }
        self.start_as_requested(request);
        Ok(())
    }

    /// What a new process and a new thread both begin with.
    pub(super) fn start_as_requested(&mut self, request: &Request) {
        if request.stack != 0 {
            self.set_register(RSP, request.stack);
            self.calls.clear();
        }
        if request.has(CLONE_SETTLS) {
            self.cpu.fs_base = request.tls;
        }
        let _ =
            request.has(CLONE_CHILD_SETTID).then(|| self.process.memory.store(request.child_tid, self.tid));
        self.clear_tid = if request.has(CLONE_CHILD_CLEARTID) { request.child_tid } else { 0 };
    }

    /// In a `vfork` child that is about to exit or exec: sends the public bytes that it changed.
    pub(super) fn report_to_vfork_parent(&mut self) {
        let (Some(Window { range, before }), Some(pipe)) =
            (&self.process.vfork_window, Own::VforkParent.get())
        else {
            return;
        };
        let memory = &self.process.memory;
        let now = memory.bytes(range).unwrap_or_default();
        let changed =
            range.clone().zip(now.into_iter().zip(before)).filter(|(_, (now, before))| now != *before);
        let public = changed.filter(|&(address, _)| memory.labels().get(address).is_public());
        let records: Vec<u64> = public.map(|(address, (byte, _))| address << 8 | u64::from(byte)).collect();
        let _ = pipe
            .try_clone_to_owned()
            .and_then(|pipe| std::fs::File::from(pipe).write_all(bytemuck::cast_slice(&records)));
    }

    fn wait_for_vfork_child(&mut self, pipe: OwnedFd) {
        let (pipe, mut piece, mut report) = (std::fs::File::from(pipe), [0; 4096], Vec::new());
        while let Ok(length @ 1..) = self.unlocked(|| rustix::io::read(&pipe, &mut piece)) {
            report.extend(&piece[..length]);
        }
        for record in report.as_chunks().0.iter().map(|&record| u64::from_ne_bytes(record)) {
            let _ = self.process.memory.store(record >> 8, record as u8);
        }
    }
}
