//! Threads: starting, and ending.

use libc::*;
use taint::Cpu;
use taint::layout::PAGE;
use taint::regs::{self, RAX};

use super::fork::{self, EMULATED, Request};
use super::vfork;
use crate::events::{Event, announce};
use crate::guest::{Process, Task};
use crate::platform::lock::Claim;
use crate::platform::signal::{self, Set};
use crate::platform::switch;
use crate::platform::sys::{self, Errno, Sys, extent, syscall};
use crate::platform::tcb::Tcb;
use crate::syscall::{Call, Outcome, kernel};
use crate::{spry, stderr, visit};

/// What a thread is started with. It reads this only once it has the lock.
struct Birth {
    claim: Claim<Process>,
    tcb: &'static Tcb,
    cpu: Cpu,
    mask: Set,
    request: Request,
    /// Where its labelled registers wait, if it has any.
    parking: Option<u64>,
}

extern "C" fn begin(birth: *mut Birth) -> ! {
    // SAFETY: the parent gave up this box. Its claim is taken first, since freeing needs the lock.
    let process = unsafe { (&raw const (*birth).claim).read() }.wait();
    // SAFETY: as above; a claim has no destructor, so its copy here is inert.
    let Birth { tcb, cpu, mask, request, parking, .. } = *unsafe { Box::from_raw(birth) };
    let task = Task::new(process, tcb, cpu, mask).and_then(|mut task| {
        task.parking = parking;
        parking.map(|page| task.unpark(page)).transpose()?;
        Ok(task)
    });
    let mut task = task.unwrap_or_else(|errno| stderr::fatal(&format!("cannot start a thread: {errno}")));
    task.set_register(RAX, 0);
    fork::start_as_requested(&mut task, &request);
    (task.process.run)(&mut task)
}

pub(super) fn spawn_thread(task: &mut Task, request: &Request) -> Sys {
    if !request.has(CLONE_FILES) || request.has(CLONE_VFORK | CLONE_PIDFD) {
        return Err(Errno::INVAL);
    }
    // The child's registers are a copy, so its labelled ones go by way of a page of its own.
    let (mut cpu, mut parking) = (task.cpu.clone(), None);
    if !task.process.memory.labels().registers_clean() {
        task.save_registers(&mut parking)?;
        cpu.unflatten(&[0; regs::BYTES]);
    }
    let tcb = Tcb::new()?;
    let birth =
        Birth { claim: task.process.claim(), tcb, cpu, mask: task.signals.mask, request: *request, parking };
    // The child has no signal stack yet.
    signal::block(Set::ALL);
    task.signals.stale = true;
    let birth = Box::into_raw(Box::new(birth));
    let spawned = switch::spawn(tcb, request.flags & 0xffff_ffff & !EMULATED as u64, begin, birth);
    // SAFETY: no thread came to own the box.
    let tid = spawned.inspect_err(|_| drop(unsafe { Box::from_raw(birth) }))? as i32;
    let filters = task.activity().filters.clone();
    if !filters.is_empty() {
        task.process.role.forget_twins();
    }
    task.process.threads.entry(tid).or_default().filters = filters;
    fork::store_id(task, request.has(CLONE_PARENT_SETTID), request.parent_tid, tid);
    Ok(tid as u64)
}

pub fn arch_prctl(task: &mut Task, call: &Call) -> Outcome {
    const SET_GS: i32 = 0x1001;
    const SET_FS: i32 = 0x1002;
    const GET_FS: i32 = 0x1003;
    const GET_GS: i32 = 0x1004;
    let address = call.arguments[1];
    match call.int(0) {
        SET_FS | SET_GS if address >> 47 != 0 => return Err(Errno::PERM.into()),
        SET_FS => task.cpu.fs_base = address,
        SET_GS => task.cpu.gs_base = address,
        GET_FS => task.process.memory.store(address, task.cpu.fs_base)?,
        GET_GS => task.process.memory.store(address, task.cpu.gs_base)?,
        _ => return kernel::pass(task, call),
    }
    Ok(0)
}

pub fn exit_thread(task: &mut Task, status: i32) -> ! {
    if !task.process.is_threaded() {
        exit_process(task, status);
    }
    signal::block(Set::ALL);
    // A signal for the whole process must not end with this thread.
    let for_anyone = task.tcb.take_all(Set::ALL).filter(|info| info.code != SI_TKILL);
    for_anyone.for_each(|info| signal::queue_for_process(&info));
    if task.tid == task.process.pid {
        // A first visit needs the page map, which can be opened only while the first thread lives.
        // If Spry cannot be reached now, that visit will fail.
        let _ = spry::fetch_pagemap();
    }
    task.open_robust_locks();
    task.drop_calls(|_| true);
    task.calls = Vec::new();
    let process = &mut *task.process;
    process.threads.remove(&task.tid);
    process.memory.clear_labels(regs::ALL);
    for page in task.parking.into_iter().chain(task.reply_page) {
        let _ = process.memory.unmap(&extent(page, PAGE));
    }
    // The kernel could not reach this word if its page were locked.
    if task.clear_tid != 0 && process.memory.store(task.clear_tid, 0u32).is_ok() {
        // SAFETY: waking writes nothing.
        let _ = unsafe { syscall!(SYS_futex, task.clear_tid, FUTEX_WAKE, 1) };
    }
    task.process.exit(&task.tcb.tid, status)
}

pub fn exit_process(task: &mut Task, status: i32) -> ! {
    vfork::report_to_vfork_parent(task);
    task.open_robust_locks();
    task.process.warn_of_unused_summaries();
    if status != 0 {
        visit::warn_of_stand_in(task);
    }
    // Some programs ignore a write that fails, as Java's `System.out` does.
    let lacks_output = task.process.stand_ins.tripwire.refusal.is_some();
    let status = if status & 0xff == 0 && lacks_output { crate::FAILURE } else { status };
    announce(task, Event::Exit(status & 0xff));
    sys::exit(status)
}
