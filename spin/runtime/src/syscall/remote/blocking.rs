//! Calls on a Spry's resource that cannot finish yet.
//!
//! No Spry waits for a program. A call that would block *stalls*: the process comes home with the call
//! unfinished, and waits on the placeholder like any thread in the kernel, so that signals interrupt it and
//! other threads run. Then the call is made again, from as far as it had got. None of the program's code
//! runs in between, so no signal can slip in unnoticed.

use std::time::Duration;

use libc::*;
use rustix::event::PollFlags;
use rustix::net::sockopt::{self, Timeout};

use super::placeholders;
use crate::guest::served_call::{Deferred, Next, Resolution, Stall};
use crate::guest::{Action, Step, Task};
use crate::platform::descriptors::{is_nonblocking, poll, program};
use crate::platform::signal::{self, Set};
use crate::platform::switch;
use crate::platform::sys::{Errno, extent, syscall};
use crate::syscall::{Detour, Outcome, SYSCALL_LENGTH, conclude, emulated, home};

/// How long to leave what no kernel announces: a lock coming free, a FIFO's first reader.
const PAUSE: Duration = Duration::from_millis(20);

enum Wake {
    Ready,
    TimedOut,
    Signal,
}

/// At home: does what the latest calls have left to do, wherever they were made.
pub fn follow_up(
    task: &mut Task,
    Deferred { touched, directory, shared, stall, wakes, closed }: Deferred,
) -> Step {
    for word in wakes {
        // The kernel finds a futex that is not private by its page.
        task.process.memory.open(&extent(word, 4));
        for flag in [FUTEX_PRIVATE_FLAG, 0] {
            // SAFETY: waking writes nothing.
            let _ = unsafe { syscall!(SYS_futex, word, FUTEX_WAKE | flag, i32::MAX) };
        }
    }
    touched.into_iter().for_each(|fd| placeholders::settle(task, fd));
    for fd in closed {
        // SAFETY: it is one of the program's placeholders.
        let _ = unsafe { syscall!(SYS_close, fd) };
        emulated::assign(task, fd, None);
    }
    if directory.is_some() {
        task.process.files.directory = directory;
    }
    let stored = shared.iter().try_for_each(|span| task.process.memory.write(span.start, &span.data));
    let stall = stored.map_or(Some(Stall { done: 0, next: Next::Return(Some(Errno::FAULT)) }), |()| stall);
    stall.map_or(Ok(()), |stall| Err(Action::Block(stall)))
}

/// Waits until a stalled call can go on, and makes it again. It may stall once more.
pub fn resume_call(task: &mut Task, Stall { done, next }: Stall) -> Step {
    task.cpu.rip += SYSCALL_LENGTH;
    let ready = match next {
        Next::Wait { fd, events, errno } => wait_out(task, fd, events, errno).map(|()| None),
        Next::Repeat { origin } => Ok(origin),
        Next::Return(None) => return conclude(task, Ok(done)),
        Next::Return(Some(errno)) => Err(errno.into()),
    };
    let outcome = match ready {
        Ok(origin) => {
            task.process.migration.resolution = Some(Resolution { done, origin, ..Resolution::default() });
            home::dispatch(task)
        }
        Err(_) if done > 0 => Ok(done),
        Err(detour) => Err(detour),
    };
    conclude(task, outcome)
}

/// Returns when the call is worth making again, or else says how it ends if it has done nothing yet.
fn wait_out(task: &mut Task, fd: Option<i32>, events: u32, would_block: Errno) -> Outcome<()> {
    if fd.is_some_and(is_nonblocking) {
        return Err(would_block.into());
    }
    let handle = |task: &Task| fd.and_then(|fd| Some(task.process.files.descriptors.get(&fd)?.handle));
    let which = if events & POLLIN as u32 != 0 { Timeout::Recv } else { Timeout::Send };
    let timeout = fd.and_then(|fd| sockopt::socket_timeout(program(fd), which).ok()?);
    let awaited = handle(task);
    let wake = match fd.filter(|_| events != 0) {
        Some(fd) => wait_for(task, fd, events as i16, timeout),
        None => wait_for(task, -1, 0, Some(PAUSE)),
    };
    match wake {
        Wake::TimedOut if events != 0 => Err(would_block.into()),
        Wake::Signal if task.next_handler().is_none() || task.restarts() && timeout.is_none() => {
            Err(Detour::Again)
        }
        Wake::Signal => Err(Errno::INTR.into()),
        // Another thread has closed it.
        _ if handle(task) != awaited => Err(Errno::BADF.into()),
        _ => Ok(()),
    }
}

fn wait_for(task: &mut Task, fd: i32, events: i16, timeout: Option<Duration>) -> Wake {
    let mut asked = pollfd { fd, events, revents: 0 };
    // The kernel counts it down.
    let mut left = timeout.map(|timeout| [timeout.as_secs(), timeout.subsec_nanos().into()]);
    let arguments =
        [&raw mut asked as u64, 1, left.as_mut().map_or(0, |left| left.as_mut_ptr() as u64), 0, 0, 0];
    let tcb = task.tcb;
    loop {
        // The run loop sees to how long an errand may wait.
        if task.process.migration.errand.is_some() && tcb.wants_attention() {
            return Wake::Signal;
        }
        // The runtime's own signals interrupt nothing. `deliver_pending` sees to the rest once the call has ended.
        if tcb.take_attention() | task.signals.stale {
            task.signals.stale = true;
            signal::block(task.signals.mask & !Set::RESERVED);
        }
        if (tcb.caught() & !task.signals.mask).iter().next().is_some() {
            return Wake::Signal;
        }
        // SAFETY: it is a raw system call, in which the kernel writes to the two locals only.
        let polled = unsafe { task.waiting(|| switch::interruptible(tcb, SYS_ppoll as u64, &arguments)) };
        match polled {
            Ok(0) => return Wake::TimedOut,
            Err(Errno::INTR | switch::NOT_STARTED | switch::RESTARTABLE) => {}
            _ => return Wake::Ready,
        }
    }
}

/// Stalls a call that is sure to block, which saves it a trip to be told so.
pub(super) fn await_input(fd: i32, done: u64) -> Outcome<()> {
    let is_empty = poll(program(fd), PollFlags::IN, Some(Duration::ZERO)) == Ok(false);
    if is_empty && !is_nonblocking(fd) {
        return Err(Detour::Stall(Stall { done, next: awaiting(fd, POLLIN) }));
    }
    Ok(())
}

/// For a call that would block until `fd` has one of these events.
pub(super) fn awaiting(fd: i32, events: i16) -> Next {
    Next::Wait { fd: Some(fd), events: events as u32, errno: Errno::AGAIN }
}
