//! Getting a connection to a Spry.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow};
use policy::Policy;

pub fn local(socket: &Path) -> Result<OwnedFd> {
    let remedy = "start `spry serve`, name its socket with --spry, or try a policy with --policy";
    let unreachable = |error| anyhow!("cannot reach Spry at {}: {error}; {remedy}", socket.display());
    Ok(UnixStream::connect(socket).map_err(unreachable)?.into())
}

/// The directory in which a restarted Spry would make its socket.
pub fn state(socket: &Path) -> Option<PathBuf> {
    Some(socket.canonicalize().ok()?.parent()?.to_owned())
}

/// Starts every domain of a policy on this machine. They end when the program's last process does.
pub fn trial(policy: &Path) -> Result<OwnedFd> {
    let loaded = Policy::load(policy)?;
    let spry = std::env::current_exe()?.with_file_name("spry");
    let (ours, theirs) = UnixStream::pair()?;
    let mut command = Command::new(&spry);
    command.arg("trial").arg("--policy").arg(policy).stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
    loaded.view(&loaded.home).secret_variables().for_each(|name| _ = command.env_remove(name));
    // SAFETY: this process has one thread. The second fork keeps Spry from being the program's child.
    unsafe {
        command.pre_exec(|| match libc::fork() {
            -1 => Err(std::io::Error::last_os_error()),
            0 => {
                // The program's descriptors must close when the program closes them.
                libc::close_range(3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC as i32);
                Ok(())
            }
            _ => libc::_exit(0),
        });
    }
    let mut parent = command
        .spawn()
        .with_context(|| format!("cannot start {}; install spry beside spin", spry.display()))?;
    // Where SIGCHLD is ignored, there is nothing to wait for.
    let _ = parent.wait();
    eprintln!(
        "spin: trying {} with every domain on this machine, which can therefore see every secret",
        policy.display()
    );
    Ok(ours.into())
}
