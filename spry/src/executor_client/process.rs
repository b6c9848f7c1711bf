//! Starting the executor's process, and giving it one job at a time.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use executor::Duty;
use spry_common::Account;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::process::{Child, Command};
use tokio::time::timeout;
use wire::frame;
use wire::keys::job::Kind;
use wire::keys::{Job, Outcome};

use crate::connection::watch;

/// The longest that one job may take. A password's hash can be slow by design.
const MAX_WAIT: Duration = Duration::from_secs(10);

/// Dropping it kills the process, and so wipes its keys.
pub struct Executor {
    socket: AsyncFd<OwnedFd>,
    _child: Child,
}

impl Executor {
    /// It runs this program afresh, so it has none of Spry's memory: no domain key, and no other secret.
    /// A token's module takes its settings from the environment.
    pub fn start(duty: &Duty) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(MAX_WAIT))?;
        ours.set_write_timeout(Some(MAX_WAIT))?;
        let child = Command::new("/proc/self/exe")
            .arg0("spry")
            .arg("executor")
            .arg(serde_json::to_string(duty)?)
            .env_clear()
            .envs(std::env::vars_os().filter(|_| matches!(duty, Duty::Token(_))))
            .current_dir("/")
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            // The terminal's signals are for the main process.
            .process_group(0)
            .kill_on_drop(true)
            .spawn()?;
        Ok(Self { socket: watch(ours.into(), Interest::READABLE)?, _child: child })
    }

    /// After an error, this executor is of no more use.
    pub async fn perform(&self, job: Kind, file: Option<BorrowedFd<'_>>) -> Result<Outcome> {
        frame::send(self.socket.as_fd(), &Job { kind: Some(job) }, file)?;
        let mut ready = timeout(MAX_WAIT, self.socket.readable()).await.context("it does not answer")??;
        // It sends nothing unasked, so the socket is empty again after this.
        ready.clear_ready();
        Ok(frame::receive(self.socket.as_fd())?.0)
    }
}

/// `spry executor`: confines this process, and serves the socket on standard input.
pub fn run(duty: &str) -> Result<()> {
    let _ = rustix::thread::set_name(c"spry-executor");
    // Only a trial's Spry is still root.
    Account::for_main_process(None)?.as_ref().map(Account::assume).transpose()?;
    let duty = serde_json::from_str(duty)?;
    let executor = executor::Executor::new(&duty);
    executor::confine(matches!(duty, Duty::Token(_)))
        .map_err(|error| anyhow!(error))
        .context("the executor cannot enter its sandbox")?;
    Ok(executor::serve(executor, io::stdin().as_fd())?)
}
