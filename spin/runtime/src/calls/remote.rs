//! Taking a call to the Spry that serves its resource: home prepares an errand, the process moves to the
//! owner unless it is there or the call is forwarded, and the call becomes an operation of `local.proto`.

use std::os::fd::{BorrowedFd, OwnedFd, RawFd};

use libc::*;
use wire::delta::{Descriptor, Errand, Stall};
use wire::local::call::Op;
use wire::local::{self, Forward, Reply};

use super::placeholders::copy_timeouts;
use super::route::Target;
use super::stall::await_input;
use super::{Call, Detour, Outcome};
use crate::machine::sys::{self, Errno, syscall};
use crate::spry::{self, Ask};
use crate::task::Task;

impl Task {
    pub(super) fn remote(&mut self, call: &Call, mut target: Target) -> Outcome {
        if let Some(outcome) = self.answer_without_owner(call) {
            return outcome;
        }
        let is_here = self.stays_for(call, &target.owner);
        if !self.process.is_abroad() {
            self.prepare(call, &mut target)?;
        } else if call.errand.is_none() && (!is_here || self.needs_errand(call)) {
            return Err(Detour::Home(cause(call, &target)));
        }
        if !is_here {
            return self.move_for(call, &target.owner, cause(call, &target), target.errand);
        }
        let outcome = self.perform(call, &target);
        if !self.process.is_abroad() {
            self.conclude_reservation(target.errand.reserved);
            let sequel = std::mem::take(self.sequel());
            self.follow_up(sequel);
        }
        outcome
    }

    fn stays_for(&self, call: &Call, owner: &str) -> bool {
        owner == self.process.view.domain || call.forwarding.is_some()
    }

    /// Calls that are refused, ignored or relayed whatever the resource, and so are not worth a move.
    fn answer_without_owner(&mut self, call: &Call) -> Option<Outcome> {
        Some(Err(match call.number {
            SYS_fadvise64 | SYS_readahead => return Some(Ok(0)),
            SYS_sendfile | SYS_splice | SYS_copy_file_range => return Some(self.relay(call)),
            SYS_tee => self.refuse_relay(call, call.int(0), call.int(1)),
            SYS_ioctl if call.arguments[1] != FIONREAD => Errno::NOTTY.into(),
            SYS_setxattr..=SYS_fremovexattr | SYS_fallocate => Errno::OPNOTSUPP.into(),
            SYS_execve | SYS_execveat => {
                self.deny(call.name(), "a file that a rule names cannot be run".to_owned())
            }
            _ => return None,
        }))
    }

    /// Whether a call on an open file needs something that only home has.
    fn needs_errand(&self, call: &Call) -> bool {
        matches!(call.number, SYS_accept | SYS_accept4) || self.names_unix_path(call)
    }

    /// Does home's part. Reserving comes last, so that nothing can fail and leave a number taken.
    fn prepare(&mut self, call: &Call, Target { owner, open, errand }: &mut Target) -> Outcome<()> {
        let moves = !self.stays_for(call, owner);
        match open {
            Some((fd, descriptor)) if moves && self.is_sure_to_read(call, descriptor) => {
                await_input(*fd, errand.done)?
            }
            Some(_) => {}
            None => errand.umask = umask(),
        }
        if open.is_some() && self.names_address(call) {
            errand.paths = vec![self.address(call)?];
        }
        self.stage(call, open.as_ref().map(|(_, descriptor)| descriptor), moves, errand)?;
        if errand.socket.is_some() || open.as_ref().is_some_and(|(fd, file)| call.reopens(*fd, file)) {
            let reserved = errand.reserved.insert(self.reserve(owner, O_CLOEXEC)?);
            reserved.replaces = Some(call.int(0));
        } else if let Some(flags) = self.opening_flags(call)? {
            let reserved = errand.reserved.insert(self.reserve(owner, flags)?);
            if let Some((listener, _)) = open {
                // Both are sockets, so this cannot fail.
                let _ = copy_timeouts(*listener, reserved.fd);
            }
        }
        Ok(())
    }

    /// Whether only input can end the call, as opposed to an error that the owner would give at once.
    fn is_sure_to_read(&self, call: &Call, descriptor: &Descriptor) -> bool {
        if descriptor.listening {
            return matches!(call.number, SYS_accept | SYS_accept4);
        }
        descriptor.socket_type != 0
            && matches!(self.transfer(call), Some(Ok(transfer)) if transfer.awaits_input())
    }

    /// The flags of a call that makes a new descriptor.
    pub(super) fn opening_flags(&self, call: &Call) -> Outcome<Option<i32>> {
        Ok(Some(match call.number {
            SYS_open => call.int(1),
            SYS_openat => call.int(2),
            SYS_openat2 if call.arguments[3] < size_of::<open_how>() as u64 => {
                return Err(Errno::INVAL.into());
            }
            SYS_openat2 => self.process.memory.load(call.arguments[2])?,
            SYS_creat => O_CREAT | O_WRONLY | O_TRUNC,
            SYS_accept => 0,
            SYS_accept4 if call.int(3) & !(SOCK_CLOEXEC | SOCK_NONBLOCK) != 0 => {
                return Err(Errno::INVAL.into());
            }
            SYS_accept4 => call.int(3),
            _ => return Ok(None),
        }))
    }

    /// This domain owns the resource, or the call is forwarded.
    fn perform(&mut self, call: &Call, Target { open, errand, .. }: &Target) -> Outcome {
        match (open, &errand.socket) {
            (Some((fd, file)), _)
                if let Some(reserved) = errand.reserved.filter(|it| it.replaces == Some(*fd)) =>
            {
                let file = self.reopen(call, *fd, file, reserved.handle)?;
                self.on_descriptor(call, *fd, &file, errand)
            }
            (Some((fd, descriptor)), _) => self.on_descriptor(call, *fd, descriptor, errand),
            (None, Some(socket)) => self.on_new_socket(call, socket, errand),
            (None, None) => self.on_name(call, errand),
        }
    }

    pub(super) fn on_descriptor(
        &mut self,
        call: &Call,
        fd: RawFd,
        descriptor: &Descriptor,
        errand: &Errand,
    ) -> Outcome {
        if descriptor.pollable {
            self.touch(fd);
        }
        let is_directory =
            descriptor.flags & (libc::O_DIRECTORY | libc::O_PATH | libc::O_ACCMODE) == libc::O_DIRECTORY;
        let outcome = match self.transfer(call) {
            // Its owner is not asked, since it may have called a key's file a directory.
            Some(Ok(transfer)) if is_directory && !transfer.writes => Err(Errno::ISDIR.into()),
            Some(transfer) => self.carry_out(call, descriptor, errand, transfer?),
            None => match self.on_socket(call, fd, descriptor, errand) {
                Some(outcome) => outcome,
                None => self.on_file(call, fd, descriptor),
            },
        };
        match outcome {
            // A lock is waited for even through a descriptor that does not block.
            Err(Detour::Stall(stall)) if !matches!(call.number, SYS_flock | SYS_fcntl) => {
                Err(Detour::Stall(Stall { fd: Some(fd), ..stall }))
            }
            other => other,
        }
    }

    /// Makes `fd` stand for the file that a reply says is open.
    pub(super) fn adopt(&mut self, call: &Call, fd: RawFd, reply: Reply, known: Descriptor) -> Descriptor {
        let keys = &mut self.process.secrets.keys;
        let new: Vec<_> = reply.keys.into_iter().filter(|key| !keys.contains(key)).collect();
        keys.extend(new);
        // A stand-in has come whole, and home's Spry serves it.
        let forwarding = call.forwarding.clone().filter(|_| reply.stand_in.is_none());
        let descriptor = Descriptor {
            owner: forwarding.as_ref().map_or(&self.process.view.domain, |to| &to.owner).clone(),
            forwarding,
            handle: reply.result as u64,
            pollable: reply.pollable,
            secrets: reply.secrets,
            ..known
        };
        self.process.descriptors.insert(fd, descriptor.clone());
        self.touch(fd);
        descriptor
    }

    /// Notes that a placeholder is to be settled.
    pub(super) fn touch(&mut self, fd: RawFd) {
        let touched = &mut self.sequel().touched;
        if !touched.contains(&fd) {
            touched.push(fd);
        }
    }

    /// The domain whose Spry is to perform a call, now that the process need not move for it.
    fn performer(&self, call: &Call) -> String {
        call.forwarding.as_ref().map_or(&self.process.view.domain, |to| &to.owner).clone()
    }

    /// Has the owner perform an operation. Its refusal is reported, and one that would block stalls.
    pub(super) fn ask(&mut self, call: &Call, handle: u64, op: Op) -> Outcome<Reply> {
        // The owner judges too, but by then it would have seen the bytes.
        if let (Some(to), Op::Write(write)) = (&call.forwarding, &op)
            && let Some(secret) = write.secrets.iter().find(|secret| !to.accepts.contains(secret))
        {
            let reason =
                format!("it would send secret \"{secret}\" to {}; only `accepts:` can allow that", to.owner);
            return Err(self.deny(call.name(), reason));
        }
        self.ask_of(self.performer(call), call, handle, op)
    }

    pub(super) fn ask_of(&mut self, domain: String, call: &Call, handle: u64, op: Op) -> Outcome<Reply> {
        let operation = local::Call { handle, op: Some(op) };
        let request = if domain == self.process.view.domain {
            Ask::Call(operation)
        } else {
            Ask::Forward(Forward { domain: domain.clone(), call: Some(operation) })
        };
        let (mut reply, _) =
            spry::reply_to(request, None).map_err(|error| self.unanswered(&domain, &error))?;
        if !reply.refusal.is_empty() {
            self.refuse(call.name(), std::mem::take(&mut reply.refusal));
        }
        let mut secrets = reply.secrets.iter().chain(reply.labelled.iter().flat_map(|run| &run.secrets));
        if let Some(reason) = secrets.find_map(|it| self.process.sites.objection(it, &self.process.view)) {
            return Err(self.deny(call.name(), reason));
        }
        match (sys::decode(reply.result), reply.wait) {
            (Ok(_), _) => Ok(reply),
            (Err(errno), None) => Err(errno.into()),
            (Err(errno), Some(events)) => {
                Err(Detour::Stall(Stall { events, errno: errno.raw_os_error(), ..Stall::default() }))
            }
        }
    }

    /// For an operation whose result is the call's.
    pub(super) fn simple(&mut self, call: &Call, handle: u64, op: Op) -> Outcome {
        Ok(self.ask(call, handle, op)?.result as u64)
    }

    /// Asks home's Spry something that is not an operation on a resource.
    pub(super) fn consult(&mut self, ask: Ask, fd: Option<BorrowedFd>) -> Outcome<(Reply, Option<OwnedFd>)> {
        let peer = if let Ask::Reserve(owner) = &ask { owner } else { &self.process.view.domain }.clone();
        let (reply, fd) = spry::reply_to(ask, fd).map_err(|error| self.unanswered(&peer, &error))?;
        sys::decode(reply.result)?;
        Ok((reply, fd))
    }
}

/// For a call that has asked not to wait: a stall is its error.
pub fn impatient(detour: Detour) -> Detour {
    match detour {
        Detour::Stall(stall) => Errno::from_raw_os_error(stall.errno).into(),
        other => other,
    }
}

/// For the trace.
fn cause(call: &Call, target: &Target) -> String {
    let name = target.open.as_ref().map(|(_, descriptor)| &descriptor.path).or(target.errand.paths.first());
    let name = name.filter(|name| name.starts_with(b"/"));
    format!("{} {}", call.name(), name.map_or("a socket".into(), |name| String::from_utf8_lossy(name)))
}

fn umask() -> u32 {
    // SAFETY: the mask is put back. Other threads' calls wait for the process lock meanwhile.
    unsafe {
        syscall!(SYS_umask, 0o077).inspect(|&mask| _ = syscall!(SYS_umask, mask)).unwrap_or(0o077) as u32
    }
}
