//! How a process proves its pid: the kernel remembers who made a socket pair.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, PidfdFlags, Signal, getpid, pidfd_open, pidfd_send_signal};
use tokio::io::AsyncReadExt;
use tokio::time::timeout;

use crate::domain::STEP;

pub struct Proof {
    pid: Pid,
    socket: tokio::net::UnixStream,
}

impl Proof {
    pub fn new(descriptor: Option<OwnedFd>) -> Result<Self> {
        const NOT_A_PROOF: &str = "the request needs one end of a socket pair that its sender made";
        let socket = UnixStream::from(descriptor.context(NOT_A_PROOF)?);
        // A socket that was dialled or accepted would vouch for whoever is at its other end.
        let ends = [socket.local_addr().context(NOT_A_PROOF)?, socket.peer_addr().context(NOT_A_PROOF)?];
        ensure!(ends.iter().all(|end| end.is_unnamed()), NOT_A_PROOF);
        socket.set_nonblocking(true)?;
        let socket = tokio::net::UnixStream::from_std(socket)?;
        let pid = (socket.peer_cred()?.pid().and_then(Pid::from_raw))
            .context("Spry cannot see the process; run spin in Spry's PID namespace")?;
        ensure!(pid != getpid(), NOT_A_PROOF);
        Ok(Self { pid, socket })
    }

    pub fn pid(&self) -> i32 {
        self.pid.as_raw_pid()
    }

    pub fn into_clone(self) -> Result<Throwaway> {
        let pidfd = pidfd_open(self.pid, PidfdFlags::empty()).context("the clone to be planted has gone")?;
        Ok(Throwaway { proof: self, pidfd })
    }
}

/// A clone that exists to be dumped. Dropping this kills it, so that none outlives a failed planting.
pub struct Throwaway {
    proof: Proof,
    pidfd: OwnedFd,
}

impl Throwaway {
    /// Waits until the clone has closed its descriptors, and returns its pid.
    pub async fn ready(&mut self) -> Result<i32> {
        let read = timeout(STEP, self.proof.socket.read(&mut [0])).await;
        ensure!(matches!(read, Ok(Ok(0))), "the clone to be planted did not close its descriptors");
        Ok(self.proof.pid())
    }
}

impl Drop for Throwaway {
    fn drop(&mut self) {
        // After a dump it is dead already.
        let _ = pidfd_send_signal(&self.pidfd, Signal::KILL);
    }
}
