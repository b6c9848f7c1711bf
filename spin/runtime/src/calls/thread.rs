//! Threads: starting, and ending.

use libc::*;
use serde_json::json;
use taint::Cpu;
use taint::regs::{self, RAX};

use super::fork::Request;
use crate::machine::gate::Gate;
use crate::machine::lock::Claim;
use crate::machine::signal::{self, Set};
use crate::machine::switch;
use crate::machine::sys::{self, Errno, Sys, extent, syscall};
use crate::process::Process;
use crate::report;
use crate::task::Task;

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
    let mut task = task.unwrap_or_else(|errno| report::fatal(&format!("cannot start a thread: {errno}")));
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
        let emulated = CLONE_SETTLS | CLONE_PARENT_SETTID | CLONE_CHILD_SETTID | CLONE_CHILD_CLEARTID;
        // The child has no signal stack yet.
        signal::block(Set::ALL);
        self.signals.stale = true;
        let birth = Box::into_raw(Box::new(birth));
        let spawned = switch::spawn(gate, request.flags & 0xffff_ffff & !emulated as u64, begin, birth);
        // SAFETY: no thread came to own the box.
        let tid = spawned.inspect_err(|_| drop(unsafe { Box::from_raw(birth) }))? as i32;
        let filters = self.activity().filters.clone();
        if !filters.is_empty() {
            self.process.journey.forget_twins();
        }
        self.process.threads.entry(tid).or_default().filters = filters;
        let _ = request.has(CLONE_PARENT_SETTID).then(|| self.process.memory.store(request.parent_tid, tid));
        Ok(tid as u64)
    }

    pub(super) fn exit_thread(&mut self, status: i32) -> ! {
        if !self.process.is_threaded() {
            self.exit_process(status);
        }
        signal::block(Set::ALL);
        // A signal for the whole process must not end with this thread.
        self.gate
            .caught()
            .iter()
            .for_each(|signal| signal::queue_for_process(&self.gate.take_caught(signal)));
        let process = &mut *self.process;
        process.threads.remove(&self.tid);
        process.memory.clear_labels(regs::ALL);
        let _ = self.parking.map(|page| process.memory.unmap(&extent(page, taint::layout::PAGE)));
        self.calls = Vec::new();
        // The kernel could not reach this word if its page were locked.
        if self.clear_tid != 0 && process.memory.store(self.clear_tid, 0u32).is_ok() {
            // SAFETY: waking writes nothing.
            let _ = unsafe { syscall!(SYS_futex, self.clear_tid, FUTEX_WAKE, 1) };
        }
        self.process.unlocked(|| {
            loop {
                // SAFETY: the thread owns nothing more, and the kernel marks its gate free.
                let _ = unsafe { syscall!(SYS_exit, status) };
            }
        })
    }

    pub(super) fn exit_process(&mut self, status: i32) -> ! {
        self.report_to_vfork_parent();
        self.trace_exit(status & 0xff);
        sys::exit(status)
    }

    pub fn trace_exit(&self, status: i32) {
        self.trace(
            "exit",
            || json!({ "status": status, "tracked_stretches": self.process.tracked_stretches }),
        );
    }
}
