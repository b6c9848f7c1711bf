//! The root process, which does only what needs privilege, and the main process's hold on it.
//!
//! The main process, which parses all that peers and programs send, has no privilege. For each job it hands
//! the root process a [`Line`], which gets a thread there. Whatever a job holds goes when its line closes, and
//! everything goes when the socket that lines are handed over on does.
//!
//! This file is the main process's side. The others run as root and believe nothing that they can check.
//! Where there is no privilege to drop, or no remote peer, the root "process" is a thread.

mod clones;
mod line;
mod reload;
mod server;
mod twins;

use std::fs::File;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use criu_glue::{Checkpoint, Image, MappedFile, RootFile};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, geteuid, pidfd_open};
use tokio::io::Interest;
use wire::local::{Call, Empty};

pub use self::line::Outcome;
use self::line::{DONE, Line, Request, Sender, Word, carried, out_of_turn};
pub use self::reload::Origin;
pub use self::twins::Checker;
use crate::account::Account;
use crate::domain::STEP;
use crate::resources::Who;
use crate::rules::Current;

#[derive(Clone)]
pub struct Root {
    exchange: Arc<Line>,
    /// A pidfd, if it is a process.
    process: Option<Arc<OwnedFd>>,
    /// Who started Spry.
    pub user: u32,
}

impl Root {
    /// Forks the root process. The caller must have one thread, and nothing open that it should not share.
    pub fn fork(rules: Current, origin: Origin) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        // SAFETY: with one thread, the child has a consistent copy of everything.
        let pid = unsafe { libc::fork() };
        ensure!(pid >= 0, "cannot start the root process: {}", std::io::Error::last_os_error());
        let Some(child) = Pid::from_raw(pid) else {
            drop(ours);
            // The terminal's signals are for the main process, which ends this one in good order.
            let _ = rustix::process::setsid();
            let _ = rustix::thread::set_name(c"spry-root");
            // So is SIGHUP, which `killall` would send to both.
            let _ = nix::sys::signal::SigSet::from(nix::sys::signal::SIGHUP).thread_block();
            server::serve(&Line(theirs), rules, Some(origin));
            std::process::exit(0);
        };
        Ok(Self::new(ours, Some(pidfd_open(child, PidfdFlags::empty())?)))
    }

    pub fn within(rules: Current, origin: Option<Origin>) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        std::thread::Builder::new().spawn(|| server::serve(&Line(theirs), rules, origin))?;
        Ok(Self::new(ours, None))
    }

    fn new(exchange: UnixStream, process: Option<OwnedFd>) -> Self {
        Self { exchange: Arc::new(Line(exchange)), process: process.map(Arc::new), user: geteuid().as_raw() }
    }

    /// Waits for the root process to die, or to be given up.
    pub async fn lost(&self) -> anyhow::Error {
        let watched =
            self.exchange.0.try_clone().and_then(|it| crate::connection::watch(it, Interest::READABLE));
        match watched {
            Ok(watched) => drop(watched.readable().await),
            Err(error) => return error.into(),
        }
        anyhow::anyhow!("the root process has died or hung, and every twin is gone; start Spry again")
    }

    /// Ends the root process, and gives it a moment to end the twins.
    pub fn end(&self) {
        let _ = self.exchange.0.shutdown(Shutdown::Both);
        if let Some(process) = &self.process {
            let mut exit = [rustix::event::PollFd::new(process, rustix::event::PollFlags::IN)];
            let _ = rustix::event::poll(&mut exit, (2 * server::LAST_CALL).try_into().ok().as_ref());
        }
    }

    fn line(&self) -> Result<Line> {
        let (ours, theirs) =
            UnixStream::pair().context("cannot make a socket; raise Spry's limit on descriptors")?;
        // Longer than any step there, so that its own report of one that is overdue comes first.
        ours.set_read_timeout(Some(2 * STEP))?;
        ours.set_write_timeout(Some(2 * STEP))?;
        self.exchange.send(DONE, Some(theirs.as_fd()))?;
        Ok(Line(ours))
    }

    pub fn calls(&self) -> Result<Calls> {
        let line = self.line()?;
        line.send(Word::Calls(Empty {}), None)?;
        Ok(Calls { line: Mutex::new(line), exchange: self.exchange.clone() })
    }

    /// Blocks.
    pub fn check_criu(&self) -> Result<()> {
        self.line()?.ask(Word::Criu(Empty {}), None).map(drop)
    }

    /// Listens at one of this domain's addresses in the policy, whose port may be a privileged one.
    pub fn listen(&self, address: &str) -> Result<std::net::TcpListener> {
        Ok(carried(self.line()?.ask(Word::Listen(address.to_owned()), None)?.1)?.into())
    }

    /// What an attestation says of a file. Blocks.
    pub fn facts(&self, path: &str) -> Result<serde_json::Value> {
        let (Word::Facts(facts), _) = self.line()?.ask(Word::Facts(path.to_owned()), None)? else {
            return Err(out_of_turn());
        };
        Ok(serde_json::from_str(&facts)?)
    }

    /// The page map of whoever made `proof`: a process that has changed its user cannot open its own. Blocks.
    pub fn pagemap(&self, proof: Option<OwnedFd>, user: Option<Account>) -> Result<OwnedFd> {
        carried(self.line()?.ask(Word::Pagemap(Sender { user }), proof.as_ref().map(AsFd::as_fd))?.1)
    }

    pub fn take_clone(&self, proof: Option<BorrowedFd>, user: Option<Account>) -> Result<Throwaway> {
        let line = self.line()?;
        line.send(Word::Clone(Sender { user }), proof)?;
        Ok(Throwaway(line))
    }

    /// Blocks. The files and the socket must be the main process's own.
    pub fn restore(&self, images: Vec<Image>, files: &[RootFile], socket: &Path) -> Result<Twin> {
        let open = |path: &Path| {
            let opened = File::options().read(true).custom_flags(libc::O_PATH).open(path);
            opened.with_context(|| format!("cannot open {}", path.display()))
        };
        let lend = |RootFile { path, mode, content }: &RootFile| {
            Ok(MappedFile { path: path.clone(), mode: *mode, file: open(content)? })
        };
        let (files, socket) = (files.iter().map(lend).collect::<Result<Vec<_>>>()?, open(socket)?);
        let line = self.line()?;
        line.send(Word::Restore(Empty {}), Some(socket.as_fd()))?;
        line.send_checkpoint(images, &files)?;
        let (Word::Restored(pid), _) = line.receive()? else { return Err(out_of_turn()) };
        Ok(Twin { line, pid })
    }
}

/// The line for calls on resources. They wait for the disk and nothing else, so they block the event loop.
pub struct Calls {
    line: Mutex<Line>,
    exchange: Arc<Line>,
}

impl Calls {
    pub fn call(&self, who: &Who, call: Call) -> Result<(Outcome, Option<OwnedFd>), Errno> {
        match self.ask(Word::Call(Request { who: who.clone(), call })) {
            Some((Word::Outcome(outcome), fd)) => Ok((outcome, fd)),
            _ => Err(Errno::IO),
        }
    }

    pub fn forget(&self, number: u64) {
        self.ask(Word::Forget(number));
    }

    /// After a failure, answers might not match their questions, so the root process is given up.
    fn ask(&self, word: Word) -> Option<(Word, Option<OwnedFd>)> {
        let line = self.line.lock().unwrap_or_else(PoisonError::into_inner);
        let give_up =
            |_: &_| [&*line, &self.exchange].iter().for_each(|it| _ = it.0.shutdown(Shutdown::Both));
        line.ask(word, None).inspect_err(give_up).ok()
    }
}

/// A clone that exists to be dumped. Dropping this kills it, so that none outlives a failed planting.
pub struct Throwaway(Line);

impl Throwaway {
    /// Blocks.
    pub fn dump(self) -> Result<Checkpoint> {
        // If the proof was refused, the line is closed already and the reason is waiting.
        let _ = self.0.send(Word::Dump(Empty {}), None);
        self.0.receive_checkpoint()
    }
}

/// A restored process. Dropping this kills it, and blocks until it has gone.
pub struct Twin {
    line: Line,
    pub pid: i32,
}

impl Twin {
    pub fn signal(&self, signal: i32) -> Result<()> {
        self.line.ask(Word::Signal(signal), None).map(drop)
    }

    pub fn pagemap(&self) -> Result<OwnedFd> {
        carried(self.line.ask(Word::Pagemap(Sender::default()), None)?.1)
    }
}

impl Drop for Twin {
    fn drop(&mut self) {
        let _ = self.line.0.shutdown(Shutdown::Write);
        let _ = self.line.receive();
    }
}
