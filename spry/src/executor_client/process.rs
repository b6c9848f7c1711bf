//! Starting the executor's process, and giving each of its threads one job at a time.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::sync::{Barrier, Mutex, RwLock};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use executor::Duty;
use spry_common::{Account, Locked};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::process::{Child, Command};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use wire::frame;
use wire::keys::job::Kind;
use wire::keys::{Job, Outcome};

use crate::connection::watch;

/// The longest that one job may take. A password's hash can be slow by design.
const MAX_WAIT: Duration = Duration::from_secs(10);

/// More than Spry's one thread can keep busy.
const MOST_THREADS: usize = 64;

/// Dropping it kills the process, and so wipes its keys.
pub struct Executor {
    /// The sockets of the executor's idle threads. `free` has a permit for each.
    sockets: Mutex<Vec<AsyncFd<OwnedFd>>>,
    free: Semaphore,
    _child: Child,
}

impl Executor {
    /// It runs this program afresh, so it has none of Spry's memory: no domain key, and no other secret.
    /// A token's module takes its settings from the environment.
    pub fn start(duty: &Duty) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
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
        let add_thread = |_| {
            let (socket, its) = UnixStream::pair()?;
            socket.set_read_timeout(Some(MAX_WAIT))?;
            socket.set_write_timeout(Some(MAX_WAIT))?;
            frame::send(ours.as_fd(), &Job::default(), Some(its.as_fd()))?;
            watch(socket.into(), Interest::READABLE)
        };
        let sockets =
            (0..duty.threads().min(MOST_THREADS)).map(add_thread).collect::<io::Result<Vec<_>>>()?;
        Ok(Self { free: Semaphore::new(sockets.len()), sockets: sockets.into(), _child: child })
    }

    /// After an error, this executor is of no more use.
    pub async fn perform(&self, job: Kind, file: Option<BorrowedFd<'_>>) -> Result<Outcome> {
        let _turn = self.free.acquire().await?;
        let socket = self.sockets.locked().pop().context("it has lost a thread")?;
        frame::send(socket.as_fd(), &Job { kind: Some(job) }, file)?;
        // It sends nothing unasked, so the socket is empty again after this.
        timeout(MAX_WAIT, socket.readable()).await.context("it does not answer")??.clear_ready();
        let (outcome, _) = frame::receive(socket.as_fd())?;
        self.sockets.locked().push(socket);
        Ok(outcome)
    }
}

/// `spry executor`: serves each socket that comes on standard input on a confined thread, until any of them closes.
pub fn run(duty: &str) -> Result<()> {
    let _ = rustix::thread::set_name(c"spry-executor");
    // Only a trial's Spry is still root.
    Account::for_main_process(None)?.as_ref().map(Account::assume).transpose()?;
    let duty = serde_json::from_str(duty)?;
    let (has_token, executor) = (matches!(duty, Duty::Token(_)), RwLock::new(executor::Executor::new(&duty)));
    let sockets = Vec::from_iter(std::iter::from_fn(|| frame::receive::<Job>(io::stdin().as_fd()).ok()?.1));
    // No thread takes a job until all are confined.
    let confined = Barrier::new(sockets.len());
    let serve = |socket: &OwnedFd| -> ! {
        let served = executor::confine(has_token)
            .map_err(|error| anyhow!(error).context("the executor cannot enter its sandbox"))
            .inspect(|()| _ = confined.wait())
            .and_then(|()| Ok(executor::serve(&executor, socket.as_fd())?));
        std::process::exit(served.inspect_err(|error| eprintln!("spry: {error:#}")).is_err().into())
    };
    let (first, others) = sockets.split_first().context("only Spry may start the executor")?;
    std::thread::scope(|scope| {
        others.iter().for_each(|socket| _ = scope.spawn(|| serve(socket)));
        serve(first)
    })
}
