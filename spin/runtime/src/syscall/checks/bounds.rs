//! Keeping the kernel from memory that the program itself cannot reach.

use std::ops::Range;
use std::os::fd::RawFd;

use rustix::fs::{FileType, Mode, PROC_SUPER_MAGIC, SeekFrom};
use taint::layout::PROGRAM_END;

use crate::platform::descriptors;
use crate::platform::sys::{Errno, Sys, overlap};
use crate::syscall::Call;

/// Above this, the kernel refuses an address itself.
const RUNTIME: Range<u64> = PROGRAM_END..1 << 56;

impl Call {
    /// Gives the table's refusal, if it has one. And to the program, nothing is mapped where the runtime lives.
    pub fn check_form(&self) -> Sys<()> {
        self.refusal.map_or(Ok(()), Err)?;
        let mut buffers = self.effects.reads.iter().chain(&self.effects.writes);
        if buffers.any(|buffer| overlap(buffer, &RUNTIME).is_some()) { Err(Errno::FAULT) } else { Ok(()) }
    }
}

/// If a descriptor is for `/proc/PID/mem`, which ignores locks: what to say.
pub(super) fn memory_behind(fd: RawFd) -> Option<String> {
    is_process_memory(fd)
        .then(|| format!("descriptor {fd} is for /proc/PID/mem, which gives bytes without their labels"))
}

/// A mount can give the file any name, but no other writable one in `/proc` takes so high an offset.
fn is_process_memory(fd: RawFd) -> bool {
    let file = descriptors::program(fd);
    let is_candidate = rustix::fs::fstat(file).is_ok_and(|stat| {
        let is_file = FileType::from_raw_mode(stat.st_mode).is_file();
        is_file && stat.st_size == 0 && Mode::from_raw_mode(stat.st_mode).contains(Mode::WUSR)
    });
    is_candidate
        && rustix::fs::fstatfs(file).is_ok_and(|system| system.f_type == PROC_SUPER_MAGIC)
        && rustix::fs::seek(file, SeekFrom::Start(1 << 63)).is_ok()
}
