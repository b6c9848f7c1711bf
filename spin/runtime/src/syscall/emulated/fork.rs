//! New processes. A child has its parent's labels and snapshots, and a connection of its own.
//! If Spry is away, the child connects when it first needs to.

use std::os::fd::OwnedFd;

use anyhow::anyhow;
use libc::*;
use rustix::pipe::{PipeFlags, pipe_with};
use taint::regs::RSP;

use super::{thread, vfork};
use crate::events::{Event, announce};
use crate::guest::Task;
use crate::guest::lifecycle::Copied;
use crate::memory::Memory;
use crate::memory::pages::Pages;
use crate::platform::descriptors::Own;
use crate::platform::signal::{self, Set};
use crate::platform::sys::{self, Errno, Sys, syscall};
use crate::syscall::{Call, Outcome, call_name};
use crate::{spry, visit};

const CLEAR_SIGHAND: u64 = 1 << 32;
/// The flags about a child's thread pointer and ID words, which the runtime acts on itself.
pub(super) const EMULATED: i32 =
    CLONE_SETTLS | CLONE_PARENT_SETTID | CLONE_CHILD_SETTID | CLONE_CHILD_CLEARTID;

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
    fn of(call: &Call, memory: &Memory) -> Sys<Request> {
        let [flags, stack, parent_tid, child_tid, tls, _] = call.arguments;
        Ok(match call.number {
            SYS_fork => Request { flags: SIGCHLD as u64, ..Request::default() },
            SYS_vfork => Request { flags: (CLONE_VM | CLONE_VFORK | SIGCHLD) as u64, ..Request::default() },
            SYS_clone => {
                Request { flags: flags & 0xffff_ffff, stack, parent_tid, child_tid, pidfd: parent_tid, tls }
            }
            _ => Request::from_structure(memory, call.arguments[0], call.arguments[1] as usize)?,
        })
    }

    /// `clone3`. What `clone` cannot express gets the error of a kernel without it.
    fn from_structure(memory: &Memory, address: u64, size: usize) -> Sys<Request> {
        const FIRST_VERSION: usize = 64;
        let mut fields = [0u64; 11];
        let given = bytemuck::cast_slice_mut(&mut fields).get_mut(..size).filter(|_| size >= FIRST_VERSION);
        memory.read(address, given.ok_or(Errno::INVAL)?)?;
        let [flags, pidfd, child_tid, parent_tid, signal, stack, stack_size, tls, _, chosen_tids, _] = fields;
        if chosen_tids != 0 || (flags & !CLEAR_SIGHAND) >> 32 != 0 || flags & CSIGNAL as u64 != 0 {
            return Err(Errno::NOSYS);
        }
        let stack = stack.wrapping_add(stack_size);
        Ok(Request { flags: flags | signal & CSIGNAL as u64, stack, parent_tid, child_tid, pidfd, tls })
    }

    /// Whether it has any of these flags.
    pub fn has(&self, flags: i32) -> bool {
        self.flags & u64::from(flags as u32) != 0
    }
}

pub fn clone_task(task: &mut Task, call: &Call) -> Outcome {
    let request = Request::of(call, &task.process.memory)?;
    if request.has(CLONE_THREAD) {
        return Ok(thread::spawn_thread(task, &request)?);
    }
    if request.has(CLONE_FILES | CLONE_SIGHAND) || request.has(CLONE_VM) && !request.has(CLONE_VFORK) {
        visit::refuse(task, call.name(), "only threads can share memory, descriptors or signal handlers");
        return Err(Errno::INVAL.into());
    }
    fork(task, &request)
}

fn fork(task: &mut Task, request: &Request) -> Outcome {
    let new_pipe = || pipe_with(PipeFlags::CLOEXEC).map_err(|_| Errno::AGAIN);
    let pipe = request.has(CLONE_VFORK).then(new_pipe).transpose()?;
    // The child's connection takes two descriptors for a moment. If there are none, `fork` must fail here.
    drop(new_pipe()?);
    let connection = spry::fork().map_err(|error| {
        visit::refuse(task, call_name(task), format!("{error:#}"));
        Errno::AGAIN
    })?;
    let flags = request.flags as u32 & !(EMULATED | CLONE_VM | CLONE_VFORK) as u32;
    let mut pidfd = 0i32;
    let keeps_twins = connection.is_some() && !request.has(CLONE_VM) && visit::prepare_fork(task);
    signal::block(Set::ALL);
    task.signals.stale = true;
    // SAFETY: a fork; no other thread is inside the runtime's heap, since this one has the lock.
    let child = unsafe { syscall!(SYS_clone, flags, 0, &raw mut pidfd) }?;
    if child == 0 {
        let pages = task.process.memory.stop_watching().filter(|_| keeps_twins);
        let to_parent = pipe.map(|(_, to_parent)| to_parent);
        if let Err(errno) = become_child(task, request, connection, pages, to_parent) {
            visit::abandon(task, &anyhow!("cannot set up a forked child: {errno}"));
        }
        return Ok(0);
    }
    drop(connection);
    store_id(task, request.has(CLONE_PIDFD), request.pidfd, pidfd);
    store_id(task, request.has(CLONE_PARENT_SETTID), request.parent_tid, child as i32);
    if let Some((from_child, to_parent)) = pipe {
        drop(to_parent);
        vfork::wait_for_vfork_child(task, from_child);
    }
    Ok(child)
}

fn become_child(
    task: &mut Task,
    request: &Request,
    connection: Option<OwnedFd>,
    pages: Option<Pages>,
    parent: Option<OwnedFd>,
) -> Sys<()> {
    task.process.forget_waiters();
    task.tcb.drop_others();
    task.tcb.arm()?;
    task.tcb.take_all(Set::ALL).for_each(drop);
    connection.map_or(Ok(()), spry::forked)?;
    Own::VforkParent.close();
    visit::inherit_twins(task, pages);
    let parent_thread = std::mem::replace(&mut task.tid, sys::tid());
    task.process.fit_to(if request.has(CLONE_VM) { Copied::Vfork } else { Copied::Fork }, parent_thread)?;

    if request.flags & CLEAR_SIGHAND != 0 {
        task.handlers().reset_handled()?;
    }
    if let Some(parent) = parent {
        vfork::become_vfork_child(task, parent)?;
    }
    start_as_requested(task, request);
    announce(task, Event::Forked);
    Ok(())
}

/// What a new process and a new thread both begin with.
pub(super) fn start_as_requested(task: &mut Task, request: &Request) {
    if request.stack != 0 {
        task.set_register(RSP, request.stack);
        task.drop_calls(|_| true);
    }
    if request.has(CLONE_SETTLS) {
        task.cpu.fs_base = request.tls;
    }
    store_id(task, request.has(CLONE_CHILD_SETTID), request.child_tid, task.tid);
    task.clear_tid = if request.has(CLONE_CHILD_CLEARTID) { request.child_tid } else { 0 };
}

/// As in the kernel, the child exists whether or not its ID can be stored.
pub(super) fn store_id(task: &mut Task, wanted: bool, address: u64, id: i32) {
    if wanted {
        let _ = task.process.memory.store(address, id);
    }
}
