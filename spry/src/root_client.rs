//! The main process's client of the root process, whose code is in `spry-root`. Each job has a [`Connection`].

use std::fs::File;
use std::net::{Shutdown, TcpListener};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use channel::SecretKey;
use criu_glue::{Checkpoint, Image, MappedFile, RootFile};
use policy::Sources;
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, geteuid, pidfd_open};
use serde::de::DeserializeOwned;
use spry_common::protocol::{
    Connection, CopyAnswer, CopyQuestion, Job, Outcome, ResourceRequest, TwinRequest, carried,
};
use spry_common::resources::Failure;
use spry_common::{Account, Current, Locked, Origin, STEP, Who, poll_one};
use tokio::io::Interest;
use wire::local::call::Op;

use crate::identity::read_key;
use crate::inode_list::InodeList;
use crate::tasks::blocking;

#[derive(Clone)]
pub struct Root {
    control: Arc<Connection>,
    /// The root process's pidfd, or `None` if its code runs on a thread.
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
            spry_root::run(theirs, rules, origin);
        };
        Ok(Self::new(ours, Some(pidfd_open(child, PidfdFlags::empty())?)))
    }

    pub fn within(rules: Current, origin: Option<Origin>) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        std::thread::Builder::new().spawn(|| spry_root::serve(&Connection(theirs), rules, origin))?;
        Ok(Self::new(ours, None))
    }

    fn new(control: UnixStream, process: Option<OwnedFd>) -> Self {
        let user = geteuid().as_raw();
        Self { control: Arc::new(Connection(control)), process: process.map(Arc::new), user }
    }

    /// Waits for the root process to die, or to be given up.
    pub async fn lost(&self) -> anyhow::Error {
        let watched =
            self.control.0.try_clone().and_then(|it| crate::connection::watch(it, Interest::READABLE));
        match watched {
            Ok(watched) => drop(watched.readable().await),
            Err(error) => return error.into(),
        }
        anyhow::anyhow!("the root process has died or hung, and every twin is gone; start Spry again")
    }

    /// Ends the root process, and gives it a moment to end the twins.
    pub fn end(&self) {
        let _ = self.control.0.shutdown(Shutdown::Both);
        if let Some(process) = &self.process {
            poll_one(process, PollFlags::IN, 2 * spry_root::SHUTDOWN_GRACE);
        }
    }

    fn connect(&self) -> Result<Connection> {
        let (ours, theirs) = new_connection()?;
        self.control.send((), Some(theirs.as_fd()))?;
        Ok(ours)
    }

    /// `kept` is from [`InodeList::keep`].
    pub fn calls(&self, kept: Option<(Arc<InodeList>, UnixStream)>) -> Result<Calls> {
        let (connection, (inodes, store)) = (self.connect()?, kept.unzip());
        connection.send(Job::Resources, store.as_ref().map(AsFd::as_fd))?;
        Ok(Calls { connection: Mutex::new(connection), control: self.control.clone(), inodes })
    }

    pub async fn check_criu(self) -> Result<()> {
        blocking("checking CRIU", move || self.connect()?.ask(Job::Criu, None)).await
    }

    /// Listens at one of this domain's addresses in the policy, whose port may be a privileged one.
    pub fn listen(&self, address: &str) -> Result<TcpListener> {
        Ok(self.connect()?.ask_for_descriptor(Job::Listen(address.to_owned()), None)?.into())
    }

    /// Blocks.
    pub fn propose(&self, origin: &Origin) -> Result<(Proposal, policy::Policy, SecretKey)> {
        let connection = self.connect()?;
        connection.send(Job::Reload, None)?;
        let (sources, key) = connection.receive::<String>()?;
        let key = read_key(File::from(carried(key)?)).with_context(|| origin.key.display().to_string())?;
        Ok((Proposal(connection), serde_json::from_str::<Sources>(&sources)?.load()?, key))
    }

    /// What an attestation says of a file. Blocks.
    pub fn facts(&self, path: &str) -> Result<serde_json::Value> {
        Ok(serde_json::from_str(&self.connect()?.ask::<String>(Job::Facts(path.to_owned()), None)?)?)
    }

    /// The page map of whoever made `proof`: a process that has changed its user cannot open its own. Blocks.
    pub fn pagemap(&self, proof: Option<OwnedFd>, user: Option<Account>) -> Result<OwnedFd> {
        self.connect()?.ask_for_descriptor(Job::Pagemap(user), proof.as_ref().map(AsFd::as_fd))
    }

    pub fn take_clone(&self, proof: Option<BorrowedFd>, user: Option<Account>) -> Result<CloneProcess> {
        let connection = self.connect()?;
        connection.send(Job::Clone(user), proof)?;
        Ok(CloneProcess(connection))
    }

    /// Blocks. The files and the socket must be the main process's own.
    pub fn restore(&self, images: Vec<Image>, files: &[RootFile], socket: &Path) -> Result<TwinProcess> {
        let open = |path: &Path| {
            let opened = File::options().read(true).custom_flags(libc::O_PATH).open(path);
            opened.with_context(|| format!("cannot open {}", path.display()))
        };
        let opened = |RootFile { path, mode, content }: &RootFile| {
            Ok(MappedFile { path: path.clone(), mode: *mode, file: open(content)? })
        };
        let (files, socket) = (files.iter().map(opened).collect::<Result<Vec<_>>>()?, open(socket)?);
        let connection = self.connect()?;
        connection.send(Job::Restore, Some(socket.as_fd()))?;
        connection.send_checkpoint(images, &files)?;
        TwinProcess::receive(connection)
    }
}

/// This process's end, and the root process's.
fn new_connection() -> Result<(Connection, UnixStream)> {
    let (ours, theirs) =
        UnixStream::pair().context("cannot make a socket; raise Spry's limit on descriptors")?;
    // Longer than any step in the root process, so that its own report of an overdue step comes first.
    ours.set_read_timeout(Some(2 * STEP))?;
    ours.set_write_timeout(Some(2 * STEP))?;
    Ok((Connection(ours), theirs))
}

/// The connection for calls on resources. They wait only for the disk, so they are made on the event loop.
pub struct Calls {
    connection: Mutex<Connection>,
    control: Arc<Connection>,
    pub inodes: Option<Arc<InodeList>>,
}

impl Calls {
    /// Has the protected files listed now, and the list stored.
    pub fn remember(&self) {
        self.ask::<()>(ResourceRequest::Remember);
    }

    pub fn call(&self, who: &Who, handle: u64, op: Op) -> Result<(Outcome, Option<OwnedFd>), Errno> {
        self.ask(ResourceRequest::Call(Box::new((who.clone(), handle, op)))).ok_or(Errno::IO)
    }

    pub fn ask_of_copies(
        &self,
        who: &Who,
        handle: u64,
        question: CopyQuestion,
    ) -> Result<CopyAnswer, Failure> {
        self.ask(ResourceRequest::Copies(Box::new((who.clone(), handle, question)))).ok_or(Errno::IO)?.0
    }

    pub fn forget(&self, number: u64) {
        self.ask::<()>(ResourceRequest::Forget(number));
    }

    /// After a failure, answers might not match their questions, so the root process is given up.
    fn ask<T: DeserializeOwned>(&self, request: ResourceRequest) -> Option<(T, Option<OwnedFd>)> {
        let connection = self.connection.locked();
        let give_up =
            |_: &_| [&*connection, &self.control].iter().for_each(|it| _ = it.0.shutdown(Shutdown::Both));
        connection.send(request, None).and_then(|()| connection.receive()).inspect_err(give_up).ok()
    }
}

/// A clone that exists to be dumped. Dropping this kills it, so that none outlives a failed planting.
pub struct CloneProcess(Connection);

impl CloneProcess {
    /// Blocks.
    pub fn dump(self) -> Result<Checkpoint> {
        // If the proof was refused, the connection is closed already and the reason is waiting.
        let _ = self.0.send((), None);
        self.0.receive_checkpoint()
    }
}

/// A restored process. Dropping this kills it, and blocks until it has gone.
pub struct TwinProcess {
    connection: Connection,
    pub pid: i32,
}

impl TwinProcess {
    fn receive(connection: Connection) -> Result<Self> {
        Ok(Self { pid: connection.receive()?.0, connection })
    }

    /// Lets the twin fork once. The result blocks until it has, and gives the child.
    pub fn permit_fork(&self) -> Result<impl FnOnce() -> Result<Self> + use<>> {
        let (ours, theirs) = new_connection()?;
        self.connection.ask::<()>(TwinRequest::Fork, Some(theirs.as_fd()))?;
        drop(theirs);
        ours.receive::<()>()?;
        Ok(|| Self::receive(ours))
    }

    pub fn signal(&self, signal: i32) -> Result<()> {
        self.connection.ask(TwinRequest::Signal(signal), None)
    }

    pub fn pagemap(&self) -> Result<OwnedFd> {
        self.connection.ask_for_descriptor(TwinRequest::Pagemap, None)
    }
}

impl Drop for TwinProcess {
    fn drop(&mut self) {
        let _ = self.connection.0.shutdown(Shutdown::Write);
        let _ = self.connection.receive::<()>();
    }
}

/// A policy that root has read. Dropping it leaves the old one in force.
pub struct Proposal(Connection);

impl Proposal {
    pub fn listen(&self, address: &str) -> Result<TcpListener> {
        Ok(self.0.ask_for_descriptor(Some(address), None)?.into())
    }

    pub fn accept(self) -> Result<()> {
        self.0.ask(None::<String>, None)
    }
}
