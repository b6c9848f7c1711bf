//! What root does to a process at home: open its page map, or dump its clone.
//!
//! Either takes a *proof*, one end of a socket pair, since the kernel remembers who made the pair. A clone
//! must also have closed every descriptor, as no process that is still at work has.

use std::fs::{self, File};
use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use criu_glue::MappedFile;
use nix::sys::socket::getsockopt;
use nix::sys::socket::sockopt::{PeerCredentials, PeerPidfd};
use rustix::event::PollFlags;
use rustix::fs::{Access, AtFlags, CWD, accessat};
use rustix::process::{Signal, pidfd_send_signal};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use spry_common::protocol::Connection;
use spry_common::{Account, STEP, fd_path, poll_one};

use crate::criu;

const NOT_A_PROOF: &str = "the request needs one end of a socket pair that its sender made";

struct Proof {
    socket: UnixStream,
    pid: i32,
    pidfd: OwnedFd,
    /// The ordinary user who sent it, and whose process it must be.
    user: Option<Account>,
}

impl Proof {
    fn new(connection: &Connection, descriptor: Option<OwnedFd>, user: Option<Account>) -> Result<Self> {
        let socket = UnixStream::from(descriptor.context(NOT_A_PROOF)?);
        // A socket that was dialled or accepted would vouch for whoever is at its other end.
        let ends = [socket.local_addr().context(NOT_A_PROOF)?, socket.peer_addr().context(NOT_A_PROOF)?];
        ensure!(ends.iter().all(|end| end.is_unnamed()), NOT_A_PROOF);
        let pid = getsockopt(&socket, PeerCredentials)?.pid();
        ensure!(pid > 0, "Spry cannot see the process; run Spry in its PID namespace, or in one around that");
        let main = getsockopt(&connection.0, PeerCredentials)?.pid();
        ensure!(pid != main && pid.cast_unsigned() != std::process::id(), NOT_A_PROOF);
        let pidfd = getsockopt(&socket, PeerPidfd).context("the process has gone")?;
        let proof = Self { socket, pid, pidfd, user };
        proof.confirm()?;
        Ok(proof)
    }

    /// Checks that the pid is still that process's, and the process the sender's. Returns its status.
    fn confirm(&self) -> Result<String> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid)).unwrap_or_default();
        ensure!(poll_one(&self.pidfd, PollFlags::IN, Duration::ZERO).is_empty(), "the process has gone");
        if let Some(Account { uid, .. }) = self.user {
            let own = format!("Uid:\t{uid}\t{uid}\t{uid}\t{uid}");
            ensure!(status.lines().any(|line| line == own), "process {} is not user {uid}'s", self.pid);
        }
        Ok(status)
    }

    fn into_clone(mut self) -> Result<Clone> {
        self.socket.set_nonblocking(false)?;
        self.socket.set_read_timeout(Some(STEP))?;
        let closed = matches!(self.socket.read(&mut [0]), Ok(0));
        let has_none =
            || fs::read_dir(format!("/proc/{}/fd", self.pid)).is_ok_and(|mut it| it.next().is_none());
        ensure!(closed && has_none(), "the clone to be planted did not close its descriptors");
        // Without this, the clone could turn into a set-user-ID program between here and the dump.
        let is_settled = self.confirm()?.lines().any(|line| line == "NoNewPrivs:\t1");
        ensure!(is_settled || self.user.is_none(), "the clone to be planted could still gain privileges");
        Ok(Clone(self))
    }
}

/// A process that was forked to be dumped. Dropping this kills it.
struct Clone(Proof);

impl Drop for Clone {
    fn drop(&mut self) {
        // After a dump it is dead already.
        let _ = pidfd_send_signal(&self.0.pidfd, Signal::KILL);
    }
}

pub fn send_pagemap(connection: &Connection, proof: Option<OwnedFd>, user: Option<Account>) -> Result<()> {
    let proof = Proof::new(connection, proof, user)?;
    let pagemap = pagemap(proof.pid)?;
    proof.confirm()?;
    connection.send((), Some(pagemap.as_fd()))
}

/// Opens it without `CAP_SYS_ADMIN`, which would make it show physical addresses.
pub fn pagemap(pid: i32) -> Result<File> {
    let (path, all) = (format!("/proc/{pid}/pagemap"), capabilities(None)?);
    let mut fewer = all;
    fewer.effective.remove(CapabilitySet::SYS_ADMIN);
    set_capabilities(None, fewer)?;
    let file = File::open(&path);
    set_capabilities(None, all)?;
    file.with_context(|| format!("Spry cannot open {path}; run it as root"))
}

pub fn handle(connection: &Connection, proof: Option<OwnedFd>, user: Option<Account>) -> Result<()> {
    let clone = Proof::new(connection, proof, user)?.into_clone()?;
    connection.receive::<()>()?;
    let criu = criu()?;
    clone.0.confirm()?;
    let checkpoint = criu.dump(clone.0.pid)?;
    if let Some(user) = &clone.0.user {
        user.act(|| checkpoint.files.iter().try_for_each(refuse_unreadable_program))??;
    }
    connection.send_checkpoint(checkpoint.images, &checkpoint.files)
}

/// `execve` is the one way to map a file without ever being able to read it. Whether the user may run it goes by
/// its mode, since the kernel's answer depends on a mount that the user may control.
fn refuse_unreadable_program(MappedFile { path, file, mode }: &MappedFile) -> Result<()> {
    let is_allowed =
        accessat(CWD, fd_path(file), Access::READ_OK, AtFlags::EACCESS).is_ok() || mode & 0o011 == 0;
    ensure!(is_allowed, "its user may not read {}, so cannot send it to a peer", path.display());
    Ok(())
}
