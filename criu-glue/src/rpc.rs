//! One request to `criu swrk`. Its messages are in `proto/rpc.proto`.

use std::fs;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Result, bail};
use prost::Message;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};

use crate::{Criu, Doing, KERNEL_FACTS};

include!(concat!(env!("OUT_DIR"), "/criu_rpc.rs"));

const PATIENCE: Duration = Duration::from_secs(60);
const LOG: &str = "criu.log";
const IGNORE_CGROUPS: i32 = 0;
const NO_NETWORK_LOCK: i32 = 3;

pub enum Job {
    /// `external` names the files that CRIU need not look for.
    Dump {
        pid: i32,
        external: Vec<String>,
    },
    Restore,
}

impl Criu {
    /// Runs `job` on the images in `dir`, and waits for CRIU to exit. `prepare` may adjust the command.
    pub(crate) fn run(&self, job: Job, dir: &Path, prepare: impl FnOnce(&mut Command)) -> Result<()> {
        let (action, kind, pid, external) = match job {
            Job::Dump { pid, external } => ("dump", 1, Some(pid), external),
            Job::Restore => ("restore", 2, None, Vec::new()),
        };
        let options = Options {
            // CRIU would look for a descriptor under our pid, which its PID namespace may not show.
            images_dir_fd: -1,
            images_dir: "/proc/self/cwd".into(),
            pid,
            external,
            log_file: LOG.into(),
            manage_cgroups_mode: IGNORE_CGROUPS,
            network_lock: NO_NETWORK_LOCK,
            // CRIU then leaves cgroups and clocks alone, and seeks its kernel facts in $XDG_RUNTIME_DIR.
            unprivileged: true,
        };
        fs::write(dir.join(KERNEL_FACTS), &self.kernel_facts).to("write CRIU's kernel facts")?;
        let (ours, theirs) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)
                .to("make a socket for CRIU")?;
        let mut command = crate::criu_command(&self.program);
        command.args(["swrk", "0"]).current_dir(dir).env("XDG_RUNTIME_DIR", ".");
        prepare(command.stdin(theirs).stdout(Stdio::null()).stderr(Stdio::null()));
        let mut criu = command.spawn().to(format_args!("start {}", self.program.display()))?;
        drop(command); // With its end of the socket, or we would not see CRIU die.

        let response = exchange(ours, &Request { kind, options });
        if response.is_err() {
            criu.kill().to("stop CRIU")?;
        }
        let status = criu.wait().to("wait for CRIU")?;
        let fallback = match response {
            Ok(Response { success: true }) => return Ok(()),
            Err(e) if e.kind() == io::ErrorKind::WouldBlock => format!("no answer in {PATIENCE:?}"),
            _ => status.to_string(),
        };
        let cause = fs::read(dir.join(LOG)).ok().and_then(|log| cause(&log)).unwrap_or(fallback);
        bail!("CRIU could not {action} the process: {cause}")
    }
}

fn exchange(socket: OwnedFd, request: &Request) -> io::Result<Response> {
    let mut socket = UnixStream::from(socket);
    socket.set_read_timeout(Some(PATIENCE))?;
    socket.write_all(&request.encode_to_vec())?;
    let mut packet = [0; 8192];
    let length = socket.read(&mut packet)?;
    Ok(Response::decode(&packet[..length])?)
}

/// The first errors in CRIU's log, on one line. Those after them are only its unwinding.
pub fn cause(log: &[u8]) -> Option<String> {
    let log = String::from_utf8_lossy(log);
    let errors = log.lines().filter_map(|line| Some(line.split_once("Error (")?.1.split_once("): ")?.1));
    // CRIU always tries to raise this limit, and goes on without it.
    let errors: Vec<_> = errors.filter(|error| !error.contains("RLIMIT_NOFILE")).take(2).collect();
    (!errors.is_empty()).then(|| errors.join("; "))
}
