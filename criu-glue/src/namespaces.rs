//! Namespaces that belong to one short-lived thread and its children, and vanish with the last of them.

use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::{io, panic, thread};

use anyhow::Result;
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags, MountPropagationFlags, fsconfig_create, fsmount,
    fsopen, mount, mount_change,
};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use rustix::thread::{UnshareFlags, unshare_unsafe};

use crate::Doing;

/// For a mount on which set-user-ID bits and device files have no effect.
pub const INERT: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);

/// Runs `work` on a new thread, with a private copy of the mounts and fresh network, IPC and UTS namespaces.
pub fn isolated<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let enter = || {
        unshare(UnshareFlags::NEWNS | UnshareFlags::NEWNET | UnshareFlags::NEWIPC | UnshareFlags::NEWUTS)?;
        mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
            .to("make mounts private")?;
        raise_loopback().to("bring up the loopback interface")?;
        work()
    };
    thread::scope(|scope| {
        let thread = thread::Builder::new().spawn_scoped(scope, enter).to("start a thread")?;
        thread.join().unwrap_or_else(|payload| panic::resume_unwind(payload))
    })
}

/// With `NEWPID`, this thread's next child is the first process of a new PID namespace, which later children join.
pub fn unshare(namespaces: UnshareFlags) -> Result<()> {
    // SAFETY: only `FILES` could invalidate a descriptor.
    unsafe { unshare_unsafe(namespaces - UnshareFlags::FILES) }
        .to("make namespaces, which needs CAP_SYS_ADMIN")
}

pub fn mount_tmpfs(at: impl AsRef<Path>) -> Result<()> {
    let at = at.as_ref();
    mount("tmpfs", at, "tmpfs", INERT, c"mode=755").to(format_args!("mount a tmpfs on {}", at.display()))
}

/// A file system that is mounted nowhere, and lasts as long as its descriptor.
pub fn unattached_tmpfs() -> rustix::io::Result<OwnedFd> {
    let tmpfs = fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_create(&tmpfs)?;
    fsmount(&tmpfs, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())
}

/// CRIU's probes of the kernel need it.
fn raise_loopback() -> io::Result<()> {
    let socket = socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    let mut request = libc::ifreq {
        ifr_name: std::array::from_fn(|i| b"lo".get(i).map_or(0, |&c| c as libc::c_char)),
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags: libc::IFF_UP as libc::c_short },
    };
    // SAFETY: SIOCSIFFLAGS takes one `ifreq`, and `request` outlives the call.
    nix::Error::result(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &mut request) })?;
    Ok(())
}
