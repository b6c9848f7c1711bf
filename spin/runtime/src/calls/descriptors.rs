//! Descriptor numbers, which are all given out by the kernel at home.
//!
//! A descriptor for a Spry's resource is a placeholder there, so `dup`, close-on-exec and limits
//! need no emulation: the table of such descriptors just follows what the kernel did.

use std::os::fd::{IntoRawFd, RawFd};

use libc::*;
use rustix::fs::{MemfdFlags, SealFlags};
use wire::delta::Descriptor;
use wire::local::Forget;

use super::{Call, Outcome};
use crate::machine::descriptors::Own;
use crate::machine::sys::{Errno, Sys, subtract, syscall};
use crate::spry::{self, Ask};
use crate::task::Task;

/// What `/proc/self/fd` shows a placeholder as.
pub const PLACEHOLDER: &str = "spin-remote";

/// Takes the lowest free number. Whoever is passed the placeholder cannot write to it.
pub fn reserve(close_on_exec: bool) -> Sys<RawFd> {
    let flags = if close_on_exec { MemfdFlags::CLOEXEC } else { MemfdFlags::empty() };
    let placeholder = rustix::fs::memfd_create(PLACEHOLDER, flags | MemfdFlags::ALLOW_SEALING)?;
    rustix::fs::fcntl_add_seals(&placeholder, SealFlags::GROW | SealFlags::WRITE)?;
    Ok(placeholder.into_raw_fd())
}

impl Task {
    pub(super) fn hide_own_descriptors(&mut self, call: &Call) -> Sys<()> {
        if self.process.is_abroad() {
            return Ok(());
        }
        if let (SYS_dup2 | SYS_dup3, Some(own)) = (call.number, Own::numbered(call.int(1))) {
            own.step_aside()?;
        }
        if call.effects.fds.iter().any(|&fd| Own::numbered(fd).is_some()) { Err(Errno::BADF) } else { Ok(()) }
    }

    /// The calls that open or close a number.
    pub(super) fn renumber(&mut self, call: &Call) -> Outcome {
        let fd = call.int(0);
        let result = if call.number == SYS_close_range { self.close_range(call)? } else { self.pass(call)? };
        match (call.number, call.int(1)) {
            (SYS_close, _) => self.assign(fd, None),
            (SYS_dup | SYS_dup2 | SYS_dup3, _) | (SYS_fcntl, F_DUPFD | F_DUPFD_CLOEXEC) => {
                self.assign(result as RawFd, self.process.descriptors.get(&fd).cloned())
            }
            _ => {}
        }
        Ok(result)
    }

    fn close_range(&mut self, call: &Call) -> Sys {
        let [first, last, flags, ..] = call.arguments;
        if first > last {
            return Err(Errno::INVAL);
        }
        for part in subtract(first..last + 1, Own::open().map(|(_, fd)| fd as u64..fd as u64 + 1)) {
            // SAFETY: the runtime's descriptors are left out.
            unsafe { syscall!(SYS_close_range, part.start, part.end - 1, flags) }?;
        }
        if flags as u32 & CLOSE_RANGE_CLOEXEC == 0 {
            let closed = self.process.descriptors.keys().filter(|&&fd| (first..=last).contains(&(fd as u64)));
            Vec::from_iter(closed.copied()).into_iter().for_each(|fd| self.assign(fd, None));
        }
        Ok(0)
    }

    /// Says what a number now stands for, and lets go of a handle that no number stands for any more.
    pub(super) fn assign(&mut self, fd: RawFd, descriptor: Option<Descriptor>) {
        let table = &mut self.process.descriptors;
        let old = match descriptor {
            Some(descriptor) => table.insert(fd, descriptor),
            None => table.remove(&fd),
        };
        if let Some(old) = old.filter(|old| !table.values().any(|other| other == old)) {
            let told = spry::tell(Ask::Forget(Forget { domain: old.owner, handle: old.handle }), None);
            told.unwrap_or_else(|error| self.abandon(&error));
        }
    }

    /// Gives back a number that was reserved for a descriptor, unless the descriptor came to be.
    pub fn release_unused(&mut self, reserved: Option<RawFd>) {
        if let Some(fd) = reserved.filter(|fd| !self.process.descriptors.contains_key(fd)) {
            // SAFETY: the placeholder was never given to the program.
            let _ = unsafe { syscall!(SYS_close, fd) };
        }
    }
}
