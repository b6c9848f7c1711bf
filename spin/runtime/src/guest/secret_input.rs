//! The identity of a secret standard input, by which other descriptors for it are recognised.

use std::io::IsTerminal;
use std::os::fd::RawFd;

use libc::*;
use rustix::fs::{FileType, OFlags, Stat, fcntl_getfl, fstat};
use serde::{Deserialize, Serialize};

use crate::platform::descriptors::program;
use crate::platform::sys::syscall;

const TIOCGDEV: u64 = 0x8004_5432;

/// The file that `spin` was given as its secret standard input.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct SecretInput {
    pub identity: Identity,
    /// The program may have descriptors that can read it, so every read is checked.
    pub is_shared: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Identity {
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

    pub fn of_inode(stat: &Stat) -> Identity {
        Identity::Inode(stat.st_dev, stat.st_ino)
    }
}

pub fn is_readable(flags: OFlags) -> bool {
    !flags.intersects(OFlags::WRONLY | OFlags::PATH)
}

impl SecretInput {
    /// Describes descriptor 0, before Spry takes it.
    pub fn new() -> Option<SecretInput> {
        let input = SecretInput { identity: Identity::of(0)?, is_shared: false };
        let is_terminal = matches!(input.identity, Identity::Terminal(_));
        Some(SecretInput { is_shared: is_terminal || input.is_read_by(1) || input.is_read_by(2), ..input })
    }

    pub fn is_read_by(&self, fd: RawFd) -> bool {
        Identity::of(fd) == Some(self.identity) && fcntl_getfl(program(fd)).is_ok_and(is_readable)
    }
}
