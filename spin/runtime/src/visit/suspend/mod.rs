//! Suspending a call visit, so that an event loop serves others meanwhile.
//!
//! A summary's `suspends` names a function, such as `SSL_do_handshake`, that may report "nothing to read yet" and be
//! called again. Each call of it runs on a *fiber*: a stack of its own. When a binding inside it has sent a call visit:
//!
//! 1. The thread reads from the connection, by the library's own function, and Spin fails that read with EAGAIN. This
//!    *probe* shows which socket the connection has, and has the program wait for that socket.
//! 2. The call's line takes the socket's place in the program's epolls, and the function returns "nothing to read yet".
//! 3. The reply makes the line readable, so the program calls the function again. The socket gets its place back, and
//!    the fiber goes on from the binding's breakpoint, which now finds the reply.
//!
//! To the program the connection is merely silent. If the program ends the connection first, the fiber is *cancelled*:
//! it runs to its end with the call failed and the socket muted, and so frees what it holds.
//!
//! Whatever Spin calls on a fiber returns to the suspendable function's own entry, which has a breakpoint. The stack
//! pointer tells such a return from a call.

mod epoll;
mod stack;

use std::os::fd::RawFd;

use summary::Suspension;
use syscalls::Family;
use taint::regs::{RAX, RDI};

pub use self::epoll::{forget_socket, line_for, step_aside};
use self::stack::{CALLEE_SAVED, EVERY_REGISTER};
use crate::guest::fibers::{Fate, Fiber, Frame, Mute, Pending, Stage, Suspended, top};
use crate::guest::{Action, Process, Step, Task};
use crate::platform::sys::Sys;
use crate::platform::tricks::Trick;
use crate::stderr;

/// The functions that end a connection lose their breakpoints after so many calls with nothing suspended.
const CALM_ENDS: u32 = 64;

/// Starts to watch the suspendable function, now that the process has a stand-in. True if that has planted breakpoints.
pub fn watch_suspendable(task: &mut Task) -> bool {
    let process = &mut *task.process;
    let state = &process.suspensions;
    let Some(summary) = state.summary.as_ref().filter(|_| !state.is_ready && Trick::Suspension.is_on())
    else {
        return false;
    };
    if !summary.symbols().all(|name| state.entries.contains_key(name)) {
        return false;
    }
    let planted = (summary.ends.iter().chain([&summary.reason, &summary.function]))
        .try_for_each(|name| process.memory.plant_breakpoint(state.entries[name]));
    let reason = state.entries[&summary.reason];
    process.suspensions.is_ready = planted.and_then(|()| arm(process, reason, false)).is_ok();
    true
}

fn summary(task: &Task) -> &Suspension {
    task.process.suspensions.summary.as_ref().expect("it is ready")
}

fn entry(task: &Task, name: impl Fn(&Suspension) -> &String) -> u64 {
    task.process.suspensions.entries[name(summary(task))]
}

/// The thread is at a hook. True if it has gone elsewhere, and the function is not to run.
pub fn at_suspendable(task: &mut Task) -> Step<bool> {
    let (state, rip) = (&task.process.suspensions, task.cpu.rip);
    if !state.is_ready {
        return Ok(false);
    }
    let (is_function, is_end) =
        (rip == entry(task, |it| &it.function), summary(task).ends.iter().any(|it| state.entries[it] == rip));
    let has_gone = match () {
        // Fibers are known only at home.
        () if task.process.is_abroad() && (is_function || is_end) => {
            return Err(Action::GoHome("a suspendable function".to_owned()));
        }
        () if is_function => at_function(task),
        () if is_end => cancel(task),
        () if rip == entry(task, |it| &it.reason) => give_reason(task),
        () => Ok(false),
    };
    Ok(has_gone.unwrap_or_else(broken))
}

fn broken<T>(errno: crate::platform::sys::Errno) -> T {
    stderr::fatal(&format!(
        "cannot switch to a suspended call's stack ({errno}); the program may have unmapped it"
    ))
}

fn at_function(task: &mut Task) -> Sys<bool> {
    let (sp, connection) = (task.sp(), task.cpu.gpr[RDI]);
    if let Some(fiber) = task.fibers.pop_if(|fiber| fiber.awaited.0 == sp) {
        return on_return(task, fiber).map(|()| true);
    }
    let Some(suspended) = task.process.suspensions.suspended.get(&connection) else {
        return start(task, connection).map(|()| false);
    };
    let caller = task.process.memory.load(sp)?;
    if suspended.line().is_some_and(|line| !line.is_answered()) {
        would_block(task, connection, caller)?;
    } else {
        resume(task, connection, |fiber, _| fiber.caller = caller)?;
    }
    Ok(true)
}

/// Moves a call that is about to begin to a fiber, if it can have one.
fn start(task: &mut Task, connection: u64) -> Sys<()> {
    // An open summarised call is known by its place on the stack.
    let is_plain = task.calls.is_empty() && task.process.memory.labels().registers_clean();
    let caller = task.process.memory.load(task.sp())?;
    // The summary vouches for the program, and not for a module that uses the library in its own way.
    let is_vouched_for = task.process.objects.at(caller).is_some_and(|object| {
        summary(task).names_program(&object.name()) || summary(task).names_object(&object.name())
    });
    let Some(stack) = (is_plain && is_vouched_for).then(|| stack::take(task)).flatten() else {
        return Ok(());
    };
    stack::save(task, &stack, Frame::Caller)?;
    let function = task.cpu.rip;
    let awaited = (stack::call(task, top(&stack), function, function)?, Stage::Running);
    task.fibers.push(Fiber {
        connection,
        stack,
        awaited,
        mute: Mute::Nothing,
        caller,
        stopped: None,
        fate: Fate::MaySuspend,
    });
    Ok(())
}

/// Has a fiber call one of the summary's functions, below the present stack pointer.
fn call(task: &mut Task, mut fiber: Fiber, function: u64, stage: Stage) -> Sys<()> {
    fiber.awaited = (stack::call(task, task.sp() & !15, function, entry(task, |it| &it.function))?, stage);
    task.fibers.push(fiber);
    Ok(())
}

/// Whether a call that the thread made now would be suspended.
pub fn may_suspend(task: &Task) -> bool {
    let is_free = |fiber: &Fiber| fiber.fate == Fate::MaySuspend && fiber.stopped.is_none();
    let is_on = |fiber: &Fiber| fiber.stack.contains(&task.sp());
    // A program that has never used epoll would never hear of the reply.
    task.fibers.last().is_some_and(|it| is_free(it) && is_on(it))
        && task.calls.is_empty()
        && !task.process.files.interests.is_empty()
}

/// At a bound function's entry, after [`may_suspend`]. The thread will be here again when it can have the reply.
pub fn suspend(task: &mut Task, pending: Pending) {
    keep_pending(task, pending);
    let fiber = task.fibers.pop().expect("it may be suspended");
    let begun = stack::save(task, &fiber.stack, Frame::Fiber).and_then(|()| {
        task.set_register(RDI, fiber.connection);
        call(task, fiber, entry(task, |it| &it.source), Stage::FindingSource)
    });
    begun.unwrap_or_else(broken)
}

/// Leaves a call that is not to be suspended after all for [`take_pending`].
pub fn keep_pending(task: &mut Task, pending: Pending) {
    task.fibers.last_mut().expect("it may be suspended").stopped = Some((task.cpu.rip, pending));
}

/// The call that the thread's fiber made when it was last at this bound function, if it has been here.
pub fn take_pending(task: &mut Task) -> Option<Pending> {
    let rip = task.cpu.rip;
    Some(task.fibers.last_mut()?.stopped.take_if(|(entry, _)| *entry == rip)?.1)
}

/// The same, if its line has gone with home's Spry, and it may be suspended again.
pub fn take_lost(task: &mut Task) -> Option<Pending> {
    let (_, pending) = task.fibers.last().filter(|it| it.fate == Fate::MaySuspend)?.stopped.as_ref()?;
    matches!(&pending.line, Ok(Some(line)) if line.is_lost()).then(|| take_pending(task))?
}

pub fn is_cancelled(task: &Task) -> bool {
    task.fibers.last().is_some_and(|fiber| fiber.fate == Fate::Cancelled)
}

fn on_return(task: &mut Task, mut fiber: Fiber) -> Sys<()> {
    match (fiber.awaited.1, fiber.mute) {
        (Stage::FindingSource, _) => {
            stack::pass_probe_arguments(task, &fiber.stack);
            fiber.mute = Mute::Next;
            call(task, fiber, entry(task, |it| &it.read), Stage::Probing)
        }
        (Stage::Probing, Mute::Socket(socket)) if epoll::can_wait_for(task, socket) => {
            park(task, fiber, socket)
        }
        (Stage::Probing, _) => {
            // A byte that came from a buffer cannot be put back.
            fiber.fate = if task.cpu.gpr[RAX] as i32 > 0 { Fate::Cancelled } else { Fate::Blocks };
            fiber.mute = Mute::Nothing;
            go_on(task, fiber)
        }
        (Stage::Running, Mute::Socket(_)) => call(task, fiber, entry(task, |it| &it.tidy), Stage::Tidying),
        (Stage::Running, _) => {
            stack::load(task, &fiber.stack, Frame::Caller, CALLEE_SAVED)?;
            task.return_to(fiber.caller);
            stack::give_back(task, fiber.stack);
            Ok(())
        }
        // The thread is at the entry of the function that ends the connection, which now finds nothing suspended.
        (Stage::Tidying, _) => {
            stack::load(task, &fiber.stack, Frame::Caller, EVERY_REGISTER)?;
            task.cpu.rip = fiber.caller;
            stack::give_back(task, fiber.stack);
            Ok(())
        }
    }
}

fn park(task: &mut Task, mut fiber: Fiber, socket: RawFd) -> Sys<()> {
    let (connection, caller) = (fiber.connection, fiber.caller);
    stack::load(task, &fiber.stack, Frame::Caller, CALLEE_SAVED)?;
    fiber.mute = Mute::Nothing;
    let mut suspended = Suspended { fiber, socket, is_swapped: false, owes_reason: false };
    epoll::swap_in_line(&task.process.files, &mut suspended);
    task.process.suspensions.suspended.insert(connection, suspended);
    if std::mem::take(&mut task.process.suspensions.calm_ends) >= CALM_ENDS {
        arm_ends(task, true)?;
    }
    would_block(task, connection, caller)
}

/// Returns from the suspendable function, as if there were nothing to read.
fn would_block(task: &mut Task, connection: u64, caller: u64) -> Sys<()> {
    task.process.suspensions.suspended.entry(connection).and_modify(|it| it.owes_reason = true);
    task.turn_away(caller, summary(task).returns);
    let reason = entry(task, |it| &it.reason);
    task.process.memory.arm_breakpoint(reason, true)
}

/// Every request of an established connection calls this function, so its breakpoint is armed no longer than it must be.
fn give_reason(task: &mut Task) -> Sys<bool> {
    let (rip, sp, process) = (task.cpu.rip, task.sp(), &mut *task.process);
    let suspended = &mut process.suspensions.suspended;
    let Some(asked) = suspended.get_mut(&task.cpu.gpr[RDI]) else {
        if !suspended.values().any(|it| it.owes_reason) && !process.is_abroad() {
            arm(process, rip, false)?;
        }
        return Ok(false);
    };
    asked.owes_reason = false;
    let caller = process.memory.load(sp)?;
    task.turn_away(caller, summary(task).reason_returns);
    Ok(true)
}

fn arm_ends(task: &mut Task, is_armed: bool) -> Sys<()> {
    let ends = Vec::from_iter(summary(task).ends.iter().map(|name| task.process.suspensions.entries[name]));
    ends.into_iter().try_for_each(|end| arm(&mut task.process, end, is_armed))
}

/// A function that a summary or a binding also names keeps its breakpoint.
fn arm(process: &mut Process, entry: u64, is_armed: bool) -> Sys<()> {
    let is_shared = process.sites.at(entry).is_some() || process.stand_ins.watched.has(entry);
    process.memory.arm_breakpoint(entry, is_armed || is_shared)
}

/// At the entry of a function that ends a connection.
fn cancel(task: &mut Task) -> Sys<bool> {
    let (connection, rip) = (task.cpu.gpr[RDI], task.cpu.rip);
    let state = &mut task.process.suspensions;
    if !state.suspended.contains_key(&connection) {
        if state.suspended.is_empty() && state.calm_ends < CALM_ENDS {
            state.calm_ends += 1;
            if state.calm_ends == CALM_ENDS {
                arm_ends(task, false)?;
            }
        }
        return Ok(false);
    }
    let doom = |fiber: &mut Fiber, socket| {
        (fiber.caller, fiber.fate, fiber.mute) = (rip, Fate::Cancelled, Mute::Socket(socket))
    };
    resume(task, connection, doom).map(|()| true)
}

/// Goes on with a suspended fiber, in place of the call that the thread is about to begin.
fn resume(task: &mut Task, connection: u64, prepare: impl FnOnce(&mut Fiber, RawFd)) -> Sys<()> {
    let process = &mut *task.process;
    let mut suspended = process.suspensions.suspended.remove(&connection).expect("it is suspended");
    epoll::swap_out_line(&process.files, &mut suspended);
    let Suspended { mut fiber, socket, .. } = suspended;
    prepare(&mut fiber, socket);
    stack::save(task, &fiber.stack, Frame::Caller)?;
    go_on(task, fiber)
}

fn go_on(task: &mut Task, mut fiber: Fiber) -> Sys<()> {
    stack::load(task, &fiber.stack, Frame::Fiber, EVERY_REGISTER)?;
    task.cpu.rip = fiber.stopped.as_ref().expect("it has stopped").0;
    fiber.awaited = (top(&fiber.stack), Stage::Running);
    task.fibers.push(fiber);
    Ok(())
}

/// Whether a system call, with its first argument, is a read or write that is to fail with EAGAIN.
pub fn mutes(task: &mut Task, family: Family, fd: RawFd) -> bool {
    let Some(Fiber { mute, .. }) = task.fibers.last_mut() else { return false };
    if family == Family::Read && *mute == Mute::Next {
        *mute = Mute::Socket(fd);
    }
    *mute == Mute::Socket(fd) && matches!(family, Family::Read | Family::Write)
}
