//! Dumping a process that has changed its root.
//!
//! Where the kernel has cgroup namespaces, CRIU makes the process read its own `/proc/self/cgroup`. In a
//! jail that means making a directory and mounting `/proc` there, which a process that has dropped its
//! privileges cannot do. We have no use for cgroups, so we show CRIU a kernel without that namespace: the
//! `ns` directories of the process and of CRIU are covered with one that lacks it. Each mount goes with
//! its process.

use std::fs;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use rustix::fs::{CWD, symlinkat};
use rustix::mount::{MoveMountFlags, move_mount};

use crate::namespaces::unattached_tmpfs;

/// For whoever follows a link here, the namespaces that it shares with the process.
const OWN_NAMESPACES: &str = "/proc/thread-self/ns";

/// The cover for CRIU's own directory.
pub struct Disguise(OwnedFd);

/// Covers the directory of the process at `proc`, if it is in a jail.
pub fn prepare(proc: &Path) -> io::Result<Option<Disguise>> {
    if fs::read_link(proc.join("root"))? == Path::new("/") {
        return Ok(None);
    }
    attach(&cover()?, proc.join("ns"))?;
    Ok(Some(Disguise(cover()?)))
}

impl Disguise {
    pub fn put_on(self, criu: &mut Command) {
        // SAFETY: the closure makes one system call on a constant string, and neither allocates nor locks.
        unsafe { criu.pre_exec(move || attach(&self.0, c"/proc/self/ns")) };
    }
}

fn cover() -> io::Result<OwnedFd> {
    let cover = unattached_tmpfs()?;
    for entry in fs::read_dir(OWN_NAMESPACES)? {
        let entry = entry?;
        if entry.file_name() != "cgroup" {
            symlinkat(entry.path(), &cover, entry.file_name())?;
        }
    }
    Ok(cover)
}

fn attach(cover: &OwnedFd, at: impl rustix::path::Arg) -> io::Result<()> {
    Ok(move_mount(cover, c"", CWD, at, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}
