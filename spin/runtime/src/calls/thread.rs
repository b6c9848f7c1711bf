//! Threads: starting, and ending.

use libc::*;
use taint::Cpu;
use taint::layout::{PAGE, PROGRAM_END};
use taint::regs::{self, RAX};

use super::fork::{EMULATED, Request};
use crate::machine::gate::Gate;
use crate::machine::lock::Claim;
use crate::machine::signal::{self, Set};
use crate::machine::switch;
use crate::machine::sys::{self, Errno, Sys, extent, syscall};
use crate::process::Process;
use crate::task::Task;
use crate::{spry, stderr};

/// What a thread is started with. It reads this only once it has the lock.
struct Birth {
    claim: Claim<Process>,
    gate: &'static Gate,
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
    let Birth { gate, cpu, mask, request, parking, .. } = *unsafe { Box::from_raw(birth) };
    let task = Task::new(process, gate, cpu, mask).and_then(|mut task| {
        task.parking = parking;
        parking.map(|page| task.unpark(page)).transpose()?;
        Ok(task)
    });
    let mut task = task.unwrap_or_else(|errno| stderr::fatal(&format!("cannot start a thread: {errno}")));
    task.set_register(RAX, 0);
    task.start_as_requested(&request);
    task.run()
}

impl Task {
    pub(super) fn spawn_thread(&mut self, request: &Request) -> Sys {
        if !request.has(CLONE_FILES) || request.has(CLONE_VFORK | CLONE_PIDFD) {
            return Err(Errno::INVAL);
        }
        // The child's registers are a copy, so its labelled ones go by way of a page of its own.
        let (mut cpu, mut parking) = (self.cpu.clone(), None);
        if !self.process.memory.labels().registers_clean() {
            self.save_registers(&mut parking)?;
            cpu.unflatten(&[0; regs::BYTES]);
        }
        let gate = Gate::new()?;
        let birth = Birth {
            claim: self.process.claim(),
            gate,
            cpu,
            mask: self.signals.mask,
            request: *request,
            parking,
        };
        // The child has no signal stack yet.
        signal::block(Set::ALL);
        self.signals.stale = true;
        let birth = Box::into_raw(Box::new(birth));
        let spawned = switch::spawn(gate, request.flags & 0xffff_ffff & !EMULATED as u64, begin, birth);
        // SAFETY: no thread came to own the box.
        let tid = spawned.inspect_err(|_| drop(unsafe { Box::from_raw(birth) }))? as i32;
        let filters = self.activity().filters.clone();
        if !filters.is_empty() {
            self.process.journey.forget_twins();
        }
        self.process.threads.entry(tid).or_default().filters = filters;
        self.store_id(request.has(CLONE_PARENT_SETTID), request.parent_tid, tid);
        Ok(tid as u64)
    }

    pub(super) fn arch_prctl(&mut self, call: &super::Call) -> super::Outcome {
        const SET_GS: i32 = 0x1001;
        const SET_FS: i32 = 0x1002;
        const GET_FS: i32 = 0x1003;
        const GET_GS: i32 = 0x1004;
        let address = call.arguments[1];
        match call.int(0) {
            SET_FS | SET_GS if address >> 47 != 0 => return Err(Errno::PERM.into()),
            SET_FS => self.cpu.fs_base = address,
            SET_GS => self.cpu.gs_base = address,
            GET_FS => self.process.memory.store(address, self.cpu.fs_base)?,
            GET_GS => self.process.memory.store(address, self.cpu.gs_base)?,
            _ => return self.pass(call),
        }
        Ok(0)
    }

    pub(super) fn exit_thread(&mut self, status: i32) -> ! {
        if !self.process.is_threaded() {
            self.exit_process(status);
        }
        signal::block(Set::ALL);
        // A signal for the whole process must not end with this thread.
        let for_anyone = self.take_all_caught().into_iter().filter(|info| info.code != SI_TKILL);
        for_anyone.for_each(|info| signal::queue_for_process(&info));
        if self.tid == self.process.pid {
            // It is needed for a first visit, and can be opened only while the first thread lives.
            // If Spry is away, it is that visit that fails.
            let _ = spry::fetch_pagemap();
        }
        self.open_robust_locks();
        self.calls = Vec::new();
        let process = &mut *self.process;
        process.threads.remove(&self.tid);
        process.memory.clear_labels(regs::ALL);
        for page in self.parking.into_iter().chain(self.reply_page) {
            let _ = process.memory.unmap(&extent(page, PAGE));
        }
        // The kernel could not reach this word if its page were locked.
        if self.clear_tid != 0 && process.memory.store(self.clear_tid, 0u32).is_ok() {
            // SAFETY: waking writes nothing.
            let _ = unsafe { syscall!(SYS_futex, self.clear_tid, FUTEX_WAKE, 1) };
        }
        self.process.exit(&self.gate.tid, status)
    }

    /// When a thread ends or execs, the kernel walks its list of robust mutexes and marks each one.
    pub fn open_robust_locks(&mut self) {
        let (mut head, mut size) = (0u64, 0u64);
        // SAFETY: the kernel writes the two words.
        let _ = unsafe { syscall!(SYS_get_robust_list, 0, &raw mut head, &raw mut size) };
        let memory = &self.process.memory;
        if head != 0 && memory.load::<u64>(head).is_ok_and(|first| first != head) {
            memory.open(&(0..PROGRAM_END));
        }
    }

    pub(super) fn exit_process(&mut self, status: i32) -> ! {
        self.report_to_vfork_parent();
        self.open_robust_locks();
        self.process.warn_of_unused_summaries();
        if status != 0 {
            self.warn_of_stand_in();
        }
        self.trace_exit(status & 0xff);
        sys::exit(status)
    }
}
