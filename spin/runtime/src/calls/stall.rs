//! Calls on a Spry's resource that cannot finish yet.
//!
//! No Spry waits for a program. A call that would block *stalls*: the process comes home with the call
//! unfinished, and waits on the placeholder like any thread in the kernel, so that signals interrupt it and
//! other threads run. Then the call is made again, from as far as it had got. None of the program's code
//! runs in between, so no signal can slip in unnoticed.

use std::time::Duration;

use libc::*;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::OFlags;
use rustix::net::sockopt::{self, Timeout};
use wire::delta::stall::Next;
use wire::delta::{Errand, Sequel, Stall};

use super::{Detour, Outcome, SYSCALL_LENGTH};
use crate::machine::descriptors::program;
use crate::machine::signal::{self, Set};
use crate::machine::switch;
use crate::machine::sys::Errno;
use crate::task::Task;

/// How long to leave what no kernel announces: a lock coming free, a FIFO's first reader.
const PAUSE: Duration = Duration::from_millis(20);

enum Wake {
    Ready,
    TimedOut,
    Signal,
}

impl Task {
    /// What is left for home to do about the calls made since the process was last there.
    pub(super) fn sequel(&mut self) -> &mut Sequel {
        self.process.journey.report.sequel.get_or_insert_default()
    }

    pub fn follow_up(&mut self, Sequel { touched, directory, shared, stall }: Sequel) {
        touched.into_iter().for_each(|fd| self.settle(fd));
        if directory.is_some() {
            self.process.directory = directory;
        }
        let stored = shared.iter().try_for_each(|span| self.process.memory.write(span.start, &span.data));
        self.stall = if stored.is_ok() { stall } else { Some(failure(Errno::FAULT)) };
    }

    /// The call is unfinished, and the instruction pointer is back at it.
    pub(super) fn begin_stall(&mut self, stall: Stall) {
        if self.process.is_abroad() {
            self.sequel().stall = Some(stall);
            self.go_home(self.call_name().to_owned());
        } else {
            self.stall = Some(stall);
        }
    }

    /// Sees a stalled call through.
    pub fn finish_call(&mut self) {
        while let Some(stall) = self.stall.take() {
            self.cpu.rip += SYSCALL_LENGTH;
            let outcome = match self.wait_out(&stall) {
                Ok(()) => {
                    let Stall { done, origin, .. } = stall;
                    self.process.journey.errand = Some(Errand { done, origin, ..Errand::default() });
                    self.dispatch()
                }
                Err(_) if stall.done > 0 => Ok(stall.done),
                Err(detour) => Err(detour),
            };
            self.conclude(outcome);
        }
    }

    /// Returns when the call is worth making again, or else says how it ends if it has done nothing yet.
    fn wait_out(&mut self, stall: &Stall) -> Outcome<()> {
        let would_block = || Detour::Failed(Errno::from_raw_os_error(stall.errno.clamp(1, 4095)));
        match stall.next() {
            Next::Repeat => return Ok(()),
            Next::Return => return Err(would_block()),
            Next::Wait if stall.fd.is_some_and(is_nonblocking) => return Err(would_block()),
            Next::Wait => {}
        }
        let handle = |task: &Task| stall.fd.and_then(|fd| Some(task.process.descriptors.get(&fd)?.handle));
        let which = if stall.events & POLLIN as u32 != 0 { Timeout::Recv } else { Timeout::Send };
        let timeout = stall.fd.and_then(|fd| sockopt::socket_timeout(program(fd), which).ok()?);
        let awaited = handle(self);
        let wake = match stall.fd.filter(|_| stall.events != 0) {
            Some(fd) => self.wait_for(fd, stall.events as i16, timeout),
            None => self.wait_for(-1, 0, Some(PAUSE)),
        };
        match wake {
            Wake::TimedOut if stall.events != 0 => Err(would_block()),
            Wake::Signal if self.next_handler().is_none() || self.restarts() && timeout.is_none() => {
                Err(Detour::Again)
            }
            Wake::Signal => Err(Errno::INTR.into()),
            // Another thread has closed it.
            _ if handle(self) != awaited => Err(Errno::BADF.into()),
            _ => Ok(()),
        }
    }

    fn wait_for(&mut self, fd: i32, events: i16, timeout: Option<Duration>) -> Wake {
        let mut asked = pollfd { fd, events, revents: 0 };
        // The kernel counts it down.
        let mut left = timeout.map(|timeout| [timeout.as_secs(), timeout.subsec_nanos().into()]);
        let arguments =
            [&raw mut asked as u64, 1, left.as_mut().map_or(0, |left| left.as_mut_ptr() as u64), 0, 0, 0];
        let gate = self.gate;
        loop {
            // The runtime's own signals interrupt nothing. `attend` sees to the rest once the call has ended.
            if gate.take_attention() | self.signals.stale {
                self.signals.stale = true;
                signal::block(self.signals.mask & !Set::RESERVED);
            }
            if (gate.caught() & !self.signals.mask).iter().next().is_some() {
                return Wake::Signal;
            }
            // SAFETY: it is a raw system call, in which the kernel writes to the two locals only.
            let polled =
                unsafe { self.unlocked(|| switch::interruptible(gate, SYS_ppoll as u64, &arguments)) };
            match polled {
                Ok(0) => return Wake::TimedOut,
                Err(Errno::INTR | switch::NOT_STARTED | switch::RESTARTABLE) => {}
                _ => return Wake::Ready,
            }
        }
    }
}

fn failure(errno: Errno) -> Stall {
    Stall { next: Next::Return.into(), errno: errno.raw_os_error(), ..Stall::default() }
}

fn is_nonblocking(fd: i32) -> bool {
    rustix::fs::fcntl_getfl(program(fd)).is_ok_and(|flags| flags.contains(OFlags::NONBLOCK))
}

/// Stalls a call that is sure to block, which saves it a trip to be told so.
pub fn await_input(fd: i32, done: u64) -> Outcome<()> {
    let placeholder = program(fd);
    let is_empty = poll(&mut [PollFd::new(&placeholder, PollFlags::IN)], Some(&Timespec::default())) == Ok(0);
    if is_empty && !is_nonblocking(fd) {
        let stall = Stall { fd: Some(fd), events: POLLIN as u32, errno: EAGAIN, done, ..Stall::default() };
        return Err(Detour::Stall(stall));
    }
    Ok(())
}
