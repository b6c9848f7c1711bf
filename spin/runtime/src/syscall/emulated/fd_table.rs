//! Descriptor numbers, which are all given out by the kernel at home.
//!
//! A descriptor for a Spry's resource is a placeholder there, so `dup`, close-on-exec and limits
//! need no emulation: the table of such descriptors just follows what the kernel did.

use std::os::fd::RawFd;

use libc::*;
use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};

use crate::guest::Task;
use crate::guest::files::Descriptor;
use crate::platform::descriptors::{Own, program};
use crate::platform::sys::{Errno, Sys, subtract, syscall};
use crate::syscall::paths::Target;
use crate::syscall::{Call, Outcome, kernel, remote};
use crate::visit;

pub fn hide_own_descriptors(task: &mut Task, call: &Call) -> Sys<()> {
    if let (SYS_dup2 | SYS_dup3, Some(own)) = (call.number, Own::numbered(call.int(1))) {
        visit::step_aside(task, own)?;
    }
    if call.effects.fds.iter().any(|&fd| Own::numbered(fd).is_some()) { Err(Errno::BADF) } else { Ok(()) }
}

/// The calls that open or close a number.
pub fn renumber(task: &mut Task, call: &Call) -> Outcome {
    let fd = call.int(0);
    let result =
        if call.number == SYS_close_range { close_range(task, call)? } else { kernel::pass(task, call)? };
    match (call.number, call.int(1)) {
        (SYS_close, _) => assign(task, fd, None),
        (SYS_dup | SYS_dup2 | SYS_dup3, _) | (SYS_fcntl, F_DUPFD | F_DUPFD_CLOEXEC) => {
            assign(task, result as RawFd, task.process.files.descriptors.get(&fd).cloned())
        }
        _ => {}
    }
    Ok(result)
}

fn close_range(task: &mut Task, call: &Call) -> Sys {
    let [first, last, flags, ..] = call.arguments;
    if first > last {
        return Err(Errno::INVAL);
    }
    for part in subtract(first..last + 1, Own::open().map(|(_, fd)| fd as u64..fd as u64 + 1)) {
        // SAFETY: the runtime's descriptors are left out.
        unsafe { syscall!(SYS_close_range, part.start, part.end - 1, flags) }?;
    }
    if flags as u32 & CLOSE_RANGE_CLOEXEC == 0 {
        let known = task.process.files.descriptors.keys().copied().chain(task.process.suspensions.sockets());
        let closed = Vec::from_iter(known.filter(|&fd| (first..=last).contains(&(fd as u64))));
        closed.into_iter().for_each(|fd| assign(task, fd, None));
    }
    Ok(0)
}

/// Says what a number now stands for.
pub fn assign(task: &mut Task, fd: RawFd, descriptor: Option<Descriptor>) {
    visit::forget_socket(task, fd);
    match descriptor {
        Some(descriptor) => task.process.files.descriptors.insert(fd, descriptor),
        None => task.process.files.descriptors.remove(&fd),
    };
}

/// Changes what is known of an open file, under each of its numbers.
pub fn update(task: &mut Task, fd: RawFd, change: impl Fn(&mut Descriptor)) {
    let table = &mut task.process.files.descriptors;
    let handle = table.get(&fd).map(|descriptor| descriptor.handle);
    table.values_mut().filter(|descriptor| Some(descriptor.handle) == handle).for_each(change);
    remote::touch(task, fd);
}

/// `F_GETFL` and `F_SETFL`. Of the flags that can change, the owner has `O_APPEND`.
pub fn status_flags(task: &mut Task, call: &Call) -> Outcome {
    let fd = call.int(0);
    let Some(descriptor) = task.process.files.descriptors.get(&fd).cloned() else {
        return kernel::pass(task, call);
    };
    if call.int(1) == F_GETFL {
        return Ok(descriptor.flags as u64 | u64::from((fcntl_getfl(program(fd))? & OFlags::NONBLOCK).bits()));
    }
    fcntl_setfl(program(fd), OFlags::from_bits_retain((call.int(2) & O_NONBLOCK) as u32))?;
    if (descriptor.flags ^ call.int(2)) & O_APPEND == 0 {
        return Ok(0);
    }
    remote::serve(task, call, Target::of_descriptor(call, fd, descriptor))
        .unwrap_or_else(|departure| departure.then(task, |_, outcome| outcome))
}
