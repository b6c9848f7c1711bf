//! Other ways to the bytes of a secret standard input or variable, which would give them with no label.
//!
//! A file or a pipe is refused when it is opened. A terminal or a socket is refused when it is read, since
//! programs hold it open for writing too, as standard output or `/dev/tty`.

use std::io::IsTerminal;
use std::os::fd::RawFd;

use libc::*;
use rustix::fs::{FileType, OFlags, PROC_SUPER_MAGIC, Stat, fcntl_getfl, fstat};
use serde::{Deserialize, Serialize};

use super::{Call, Outcome};
use crate::machine::descriptors::{self, program};
use crate::machine::sys::syscall;
use crate::secrets;
use crate::task::Task;

const TIOCGDEV: u64 = 0x8004_5432;

/// The file that `spin` was given as its secret standard input.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct SecretInput {
    identity: Identity,
    /// The program may have descriptors that can read it, so every read is checked.
    pub is_shared: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Identity {
    /// By its device number, which is the same through `/dev/tty`.
    Terminal(u32),
    Inode(u64, u64),
}

impl Identity {
    /// `None` for a device such as `/dev/null`, which gives its readers nothing in common.
    fn of(fd: RawFd) -> Option<Identity> {
        let stat = fstat(program(fd)).ok()?;
        if FileType::from_raw_mode(stat.st_mode) != FileType::CharacterDevice {
            return Some(Identity::of_inode(&stat));
        }
        let mut device = 0u32;
        // SAFETY: a terminal's driver writes one integer.
        let is_known = program(fd).is_terminal()
            && unsafe { syscall!(SYS_ioctl, fd, TIOCGDEV, &raw mut device) }.is_ok();
        is_known.then_some(Identity::Terminal(device))
    }

    fn of_inode(stat: &Stat) -> Identity {
        Identity::Inode(stat.st_dev, stat.st_ino)
    }
}

fn is_readable(flags: OFlags) -> bool {
    !flags.intersects(OFlags::WRONLY | OFlags::PATH)
}

impl SecretInput {
    /// Describes descriptor 0, before Spry takes it.
    pub(super) fn new() -> Option<SecretInput> {
        let input = SecretInput { identity: Identity::of(0)?, is_shared: false };
        let is_terminal = matches!(input.identity, Identity::Terminal(_));
        Some(SecretInput { is_shared: is_terminal || input.is_read_by(1) || input.is_read_by(2), ..input })
    }

    pub(super) fn is_read_by(&self, fd: RawFd) -> bool {
        Identity::of(fd) == Some(self.identity) && fcntl_getfl(program(fd)).is_ok_and(is_readable)
    }
}

/// The descriptor that a call takes data from.
fn source(call: &Call) -> Option<RawFd> {
    match call.number {
        SYS_read | SYS_pread64 | SYS_readv | SYS_preadv | SYS_preadv2 => Some(call.int(0)),
        SYS_recvfrom | SYS_recvmsg | SYS_recvmmsg => Some(call.int(0)),
        SYS_splice | SYS_tee | SYS_copy_file_range => Some(call.int(0)),
        SYS_sendfile => Some(call.int(1)),
        SYS_mmap => call.effects.fds.first().copied(),
        _ => None,
    }
}

impl Task {
    /// Refuses a call that would read the secret standard input through another descriptor, or open it by a
    /// name, even one that has a rule.
    pub(super) fn refuse_other_input(&mut self, call: &Call) -> Outcome<()> {
        let Some(input) = self.process.secret_input.filter(|_| !self.process.is_abroad()) else {
            return Ok(());
        };
        let reads = input.is_shared && source(call).is_some_and(|fd| input.is_read_by(fd));
        let opens = call.effects.paths.first().is_some_and(|path| {
            let flags = self.opening_flags(call).ok().flatten();
            let file = || rustix::fs::stat(&*self.absolute(path).ok()?).ok();
            flags.is_some_and(|flags| is_readable(OFlags::from_bits_retain(flags as u32)))
                && file().is_some_and(|file| Identity::of_inode(&file) == input.identity)
        });
        if reads || opens { Err(self.deny(call.name(), self.input_problem())) } else { Ok(()) }
    }

    /// If the kernel would give a secret input or variable through a new descriptor: what to say.
    pub(super) fn input_behind(&self, fd: RawFd) -> Option<String> {
        let is_input =
            self.process.secret_input.is_some_and(|input| !input.is_shared && input.is_read_by(fd));
        if is_input { Some(self.input_problem()) } else { self.variable_behind(fd) }
    }

    fn input_problem(&self) -> String {
        let view = &self.process.view;
        let secrets = secrets::describe(view, &view.rule_for_stdin().and_then(|rule| rule.secret));
        format!(
            "it is another way to standard input, and would give {secrets} without its label; \
             have the program read descriptor 0"
        )
    }

    /// `/proc/PID/environ` of a process outside Spin, such as the shell that ran it, has the secret variables.
    fn variable_behind(&self, fd: RawFd) -> Option<String> {
        let (file, view) = (program(fd), &self.process.view);
        view.secret_variables().next()?;
        rustix::fs::fstatfs(file).ok().filter(|system| system.f_type == PROC_SUPER_MAGIC)?;
        descriptors::path_of(file).ok().filter(|path| path.ends_with(b"/environ"))?;
        // The runtime's heap erases what it frees.
        let (mut environment, mut piece) = (Vec::new(), vec![0; 1 << 16]);
        while let Ok(length @ 1..) = rustix::io::pread(file, &mut piece[..], environment.len() as u64) {
            environment.extend_from_slice(&piece[..length]);
        }
        let (secret, _) =
            environment.split(|&byte| byte == 0).find_map(|entry| view.secret_variable(entry))?;
        let secrets = secrets::describe(view, &[secret.to_owned()]);
        Some(format!(
            "descriptor {fd} is for the environment of a process outside Spin, and would give {secrets} without \
             its label; have the program use its own environment"
        ))
    }
}
