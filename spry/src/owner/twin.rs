//! A restored twin and its connection.
//!
//! Each planted twin has a listening socket of its own in its root, so whoever connects there is that twin. A forked twin is
//! given its connection.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use criu_glue::{Image, RootFile};
use spry_common::Rules;
use tempfile::TempDir;
use tokio::sync::watch;
use tokio::time::timeout;
use wire::local::request::Kind as Request;
use wire::local::response::Kind as Response;
use wire::local::{Empty, Welcome};

use super::Owner;
use super::code::{Clearance, Code};
use super::pool::TwinPermit;
use super::store::Content;
use super::watchdog::Watchdog;
use crate::connection::Connection;
use crate::peers::LiveCount;
use crate::root_client::TwinProcess;
use crate::state;
use crate::tasks::blocking;

/// How long a twin may take to say hello, or to read a message.
const IO_TIMEOUT: Duration = Duration::from_secs(10);

/// Dropping it kills the twin and removes its files.
pub struct Twin {
    connection: Connection,
    restored: Arc<Restored>,
    pub watchdog: Watchdog,
    pub clearance: Clearance,
    pub live_count: LiveCount,
    /// The rules that the twin was restored under, and the rules in force.
    rules: (Arc<Rules>, watch::Receiver<Arc<Rules>>),
}

impl Twin {
    /// Returns once the twin has been welcomed.
    pub async fn restore(
        owner: &Owner,
        images: Vec<Image>,
        files: Vec<RootFile>,
        code: Code,
        (contents, permit): (Vec<Content>, TwinPermit),
    ) -> Result<Self> {
        let (domain, dir) = (&owner.domain, owner.twin_dir()?);
        let rules = (domain.rules.get(), domain.rules.subscribe());
        // The twin may run as any user. Only it can reach the socket, since the directory is private.
        let listener = state::listen(dir.path(), state::SOCKET).context("cannot make its socket")?;
        let root = domain.root.clone();
        let restore = move || {
            let process = root.restore(images, &files, &dir.path().join(state::SOCKET))?;
            Ok(Restored(Some(Parts { process, files: Arc::new((dir, contents)), _permit: permit })))
        };
        let restored = Arc::new(blocking("the restore", restore).await?);
        let wake = async {
            restored.process().signal(libc::SIGUSR1).map_err(io::Error::other)?;
            Connection::accept(&listener).await
        };
        Self::greet(owner, restored.clone(), wake, Clearance::new(code), rules).await
    }

    /// Has an idle twin make another, for a child of its process. After an error, this one is of no more use.
    pub async fn fork(&mut self, owner: &Owner, permit: TwinPermit) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        self.watchdog.set_visiting(true);
        let (child, files) = (self.restored.process().permit_fork()?, self.restored.parts().files.clone());
        self.send(Response::Fork(Empty {}), Some(theirs.into())).await?;
        let restore = move || Ok(Restored(Some(Parts { process: child()?, files, _permit: permit })));
        let restored = Arc::new(blocking("the fork", restore).await?);
        self.watchdog.set_visiting(false);
        let connection = async { Connection::new(ours.into()) };
        Self::greet(owner, restored, connection, self.clearance.clone(), self.rules.clone()).await
    }

    /// Starts to watch a new twin, and welcomes it.
    async fn greet(
        owner: &Owner,
        restored: Arc<Restored>,
        connection: impl Future<Output = io::Result<Connection>>,
        clearance: Clearance,
        rules: (Arc<Rules>, watch::Receiver<Arc<Rules>>),
    ) -> Result<Self> {
        let (domain, watched) = (&owner.domain, restored.clone());
        let signal = move |signal| _ = watched.process().signal(signal);
        let watchdog = Watchdog::new(domain.settings().twins, restored.process().pid, signal)?;
        let greeting = async {
            let mut connection = connection.await?;
            io::Result::Ok((connection.receive().await?, connection))
        };
        let (hello, connection) = match timeout(IO_TIMEOUT, greeting).await {
            Ok(Ok((Request::Hello(hello), connection))) => (hello, connection),
            Ok(Ok((Request::Stop(failure), _))) => bail!(failure.message),
            _ if let Some(verdict) = watchdog.verdict() => bail!("it {verdict}"),
            _ => bail!("it was restored but did not say hello; check that both hosts have the same release"),
        };
        let live_count = LiveCount::default();
        let mut twin = Self { connection, restored, watchdog, clearance, live_count, rules };
        let welcome = Welcome { tracing: owner.trace.is_some(), ..domain.welcome(hello)? };
        twin.send_pagemap(Response::Welcome(welcome)).await?;
        Ok(twin)
    }

    /// Cancel-safe. Nothing more is heard of a twin once the policy that it goes by has changed.
    pub async fn receive(&mut self) -> Result<Request> {
        let (own, current) = &mut self.rules;
        let domain = &own.named.domain;
        let outdated = async {
            while current.changed().await.is_ok() && own.policy.keeps_twins(&current.borrow().policy, domain)
            {
            }
        };
        tokio::select! {
            biased;
            () = outdated => bail!("{domain}'s policy changed during the visit; try again"),
            request = self.connection.receive() => request.map_err(|error| self.lost(&error)),
        }
    }

    pub async fn send(&self, response: Response, descriptor: Option<OwnedFd>) -> Result<()> {
        let sent = timeout(IO_TIMEOUT, self.connection.send(response, descriptor)).await;
        sent.unwrap_or_else(|elapsed| Err(elapsed.into())).map_err(|error| self.lost(&error))
    }

    pub async fn send_pagemap(&mut self, response: Response) -> Result<()> {
        // Spry knows who the twin is, and has no use for a proof.
        drop(self.connection.descriptor());
        self.send(response, Some(self.restored.process().pagemap()?)).await
    }

    pub fn recall(&self) {
        // This fails only if the twin is dead, which its connection is about to show.
        let _ = self.restored.process().signal(libc::SIGURG);
    }

    fn lost(&self, error: &io::Error) -> anyhow::Error {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        let domain = &self.rules.0.named.domain;
        match error.kind() {
            BrokenPipe | ConnectionReset | UnexpectedEof => {
                anyhow!("the twin in {domain} died during its visit; ask that host's owner what killed it")
            }
            _ => anyhow!("lost touch with the twin in {domain}: {error}"),
        }
    }
}

/// Takes its parts off the event loop to drop them, since that waits for namespaces to go.
struct Restored(Option<Parts>);

/// Dropped in this order.
struct Parts {
    process: TwinProcess,
    /// Its socket and its root's files, which a forked twin shares.
    files: Arc<(TempDir, Vec<Content>)>,
    _permit: TwinPermit,
}

impl Restored {
    fn parts(&self) -> &Parts {
        self.0.as_ref().expect("only `drop` takes the parts")
    }

    fn process(&self) -> &TwinProcess {
        &self.parts().process
    }
}

impl Drop for Restored {
    fn drop(&mut self) {
        let parts = self.0.take();
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            // A runtime that is shutting down drops the closure, and so the parts, at once.
            runtime.spawn_blocking(move || drop(parts));
        }
    }
}
