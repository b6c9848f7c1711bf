//! Dumping a process that has namespaces or a root of its own.
//!
//! CRIU would copy each namespace that it does not share with the process, and a twin must take none along. So the
//! `ns` directories of the process and of CRIU are covered with one whose links lead to the namespaces of whoever
//! follows them. Each mount goes with its process. CRIU does join the process's network namespace, since it talks
//! to the code that it injects over an abstract socket.
//!
//! The cover lacks the cgroup namespace. Where the kernel has that, CRIU makes the process read its own
//! `/proc/self/cgroup`. In a jail that means mounting `/proc` there, which a process without privilege cannot do.

use std::fs;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use rustix::fs::{CWD, symlinkat};
use rustix::mount::{MoveMountFlags, move_mount};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::namespaces::unattached_tmpfs;

/// The namespaces of whoever follows a link here.
const OWN_NAMESPACES: &str = "/proc/thread-self/ns";

pub struct Disguise {
    /// For CRIU's own directory.
    cover: OwnedFd,
    network: OwnedFd,
}

/// Covers the directory of the process at `proc`, unless it has our root and namespaces.
pub fn prepare(proc: &Path) -> io::Result<Option<Disguise>> {
    let is_shared = |own: fs::DirEntry| {
        fs::read_link(own.path()).ok() == fs::read_link(proc.join("ns").join(own.file_name())).ok()
    };
    if fs::read_link(proc.join("root"))? == Path::new("/")
        && fs::read_dir(OWN_NAMESPACES)?.flatten().all(is_shared)
    {
        return Ok(None);
    }
    let network = fs::File::open(proc.join("ns/net"))?.into();
    attach(&cover()?, proc.join("ns"))?;
    Ok(Some(Disguise { cover: cover()?, network }))
}

impl Disguise {
    pub fn put_on(self, criu: &mut Command) {
        let put_on = move || {
            move_into_link_name_space(self.network.as_fd(), Some(LinkNameSpaceType::Network))?;
            attach(&self.cover, c"/proc/self/ns")
        };
        // SAFETY: the closure makes two system calls, and neither allocates nor locks.
        unsafe { criu.pre_exec(put_on) };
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
