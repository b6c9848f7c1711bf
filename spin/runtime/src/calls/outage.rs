//! Calls on a peer's resource while that peer cannot be reached.

use std::os::fd::RawFd;

use libc::*;
use policy::Rule;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use wire::delta::stall::Next;
use wire::delta::{Descriptor, Errand, Stall};
use wire::local::{Open, call::Op};

use super::{Call, Detour, Outcome, SYSCALL_LENGTH};
use crate::machine::descriptors::program;
use crate::machine::sys::Errno;
use crate::moves::Missed;
use crate::process::Process;
use crate::spry::Setback;
use crate::task::Task;

pub const OUTAGE: Errno = Errno::HOSTDOWN;

impl Call {
    /// Whether it appends to a file that went with a link or a Spry. Only such a file has no position to lose.
    pub(super) fn reopens(&self, fd: RawFd, file: &Descriptor) -> bool {
        let is_log = !file.pollable && file.flags & (O_ACCMODE | O_APPEND) == O_WRONLY | O_APPEND;
        let is_cut_off = || {
            let placeholder = program(fd);
            poll(&mut [PollFd::new(&placeholder, PollFlags::empty())], Some(&Timespec::default())) == Ok(1)
        };
        matches!(self.number, SYS_write | SYS_writev) && is_log && is_cut_off()
    }
}

impl Task {
    /// Opens a file again by its name, for the same descriptor.
    pub(super) fn reopen(
        &mut self,
        call: &Call,
        fd: RawFd,
        file: &Descriptor,
        handle: u64,
    ) -> Outcome<Descriptor> {
        let open = Open { path: file.path.clone(), flags: file.flags, mode: 0 };
        let reply = self.ask(call, handle, Op::Open(open)).map_err(|detour| match detour {
            Detour::Failed(Errno::NOENT) => Errno::STALE.into(),
            other => other,
        })?;
        Ok(self.adopt(call, fd, reply, file.clone()))
    }
    /// Moves to where a call is to be made again, or else says how it ends here.
    pub(super) fn move_for(&mut self, call: &Call, to: &str, cause: String, errand: Errand) -> Outcome {
        let (done, origin) = (errand.done, errand.origin.clone());
        self.process.journey.errand = Some(errand);
        self.cpu.rip -= SYSCALL_LENGTH;
        let Err(missed) = self.try_travel(to, cause, false) else { return Err(Detour::Jumped) };
        self.cpu.rip += SYSCALL_LENGTH;
        let (errno, reason) = match missed {
            Missed::Again => {
                return Err(Detour::Stall(Stall {
                    next: Next::Repeat.into(),
                    done,
                    origin,
                    ..Stall::default()
                }));
            }
            Missed::Down(reason) => (OUTAGE, reason),
            Missed::Unfit(errno, reason) => (errno, reason),
        };
        self.report_outage(call.name(), to, reason);
        if done > 0 { Ok(done) } else { Err(errno.into()) }
    }

    /// The error for a call whose request to Spry came to nothing. Any but a setback ends the process.
    pub(super) fn unanswered(&mut self, peer: &str, error: &anyhow::Error) -> Errno {
        match error.downcast_ref::<Setback>().filter(|_| !self.process.is_abroad()) {
            Some(setback) => self.report_outage(self.call_name(), peer, setback.reason.clone()),
            None => self.abandon(error),
        }
        OUTAGE
    }

    /// Points a call that only reads a file, named as its rule has it, to the rule's `fallback`.
    pub(super) fn fall_back(&mut self, call: &mut Call, name: Option<Vec<u8>>) -> Outcome<()> {
        let opening = self.opening_flags(call)?;
        let only_reads = match opening {
            Some(flags) => flags & (O_ACCMODE | O_CREAT | O_TRUNC) == O_RDONLY,
            None => matches!(
                call.number,
                SYS_stat
                    | SYS_lstat
                    | SYS_newfstatat
                    | SYS_statx
                    | SYS_access
                    | SYS_faccessat
                    | SYS_faccessat2
            ),
        };
        let rule =
            name.as_ref().and_then(|name| self.process.view.rule_for_path(name)).filter(|_| only_reads);
        let (Some(Rule { owner, fallback: Some(fallback), .. }), [argument]) =
            (rule, &call.effects.paths[..])
        else {
            return Err(OUTAGE.into());
        };
        call.rename(argument.position, fallback.clone().into_bytes());
        if let Some(name) = name.filter(|_| opening.is_some()) {
            let file = String::from_utf8_lossy(&name);
            let reason = format!("the fallback for {file} was read; reload the program once {owner} is up");
            let owner = owner.clone();
            self.process.journey.degradations.add(&owner, Some(&name), reason);
        }
        Ok(())
    }

    /// At home, after a call on a name has got through to the name's owner.
    pub(super) fn note_reached(&mut self, call: &Call, name: &[u8]) {
        let opens = matches!(call.number, SYS_open | SYS_openat | SYS_openat2);
        let Process { view, journey, .. } = &mut *self.process;
        if let Some(rule) = view.rule_for_path(name).filter(|_| opens) {
            journey.degradations.reopened(&rule.owner, name);
        }
    }
}
