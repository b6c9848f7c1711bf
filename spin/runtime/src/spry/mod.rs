//! The process's conversation with its own domain's Spry. See `local.proto`.

mod connection;
mod lines;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, anyhow};
use policy::View;
pub use wire::local::notice::Kind as Incident;
pub use wire::local::request::Kind as Ask;
pub use wire::local::response::Kind as Answer;
use wire::local::{Empty, Hello, Notice, Reach, Reply, request_error::Next};

use self::connection::{ask, ask_if_up, hang_up, listen};
pub use self::connection::{await_answer, await_visit, take_up, tell, tell_if_up};
pub use self::lines::{Line, Lines};
use crate::platform::descriptors::Own;
use crate::platform::sys::{Errno, Sys};

/// A request that came to nothing because of a peer, or because Spry has gone. The process may outlive it.
#[derive(Debug, thiserror::Error)]
#[error("{reason}")]
pub struct RequestError {
    pub next: Next,
    pub reason: String,
}

pub fn unexpected() -> anyhow::Error {
    anyhow!("Spry sent an unexpected message; install the same version of spin and spry")
}

/// Opens the conversation. With the welcome comes a descriptor: the lease at home, and a twin's pagemap.
/// Gives the policy, and whether twins are traced here.
pub fn hello(gift: Own) -> Result<(View, bool)> {
    let hello = Ask::Hello(Hello { version: wire::VERSION, forked: false });
    let (Answer::Welcome(welcome), fd) = ask(hello, None)? else { return Err(unexpected()) };
    fd.map(|fd| gift.set(fd)).transpose()?;
    Ok((View::from_json(&welcome.view).map_err(|_| unexpected())?, welcome.tracing))
}

/// Fails unless a twin could be planted in a domain now.
pub fn reach(domain: &str, insist: bool) -> Result<()> {
    ask(Ask::Reach(Reach { domain: domain.to_owned(), insist }), None).map(drop)
}

/// At home: has Spry log and count what the user is being told. `peer` may be empty.
pub fn notify(kind: Incident, peer: &str, message: &str) {
    if Own::Spry.get().is_some() {
        let program =
            rustix::thread::name().map(|name| name.to_string_lossy().into_owned()).unwrap_or_default();
        let (peer, message) = (peer.to_owned(), message.to_owned());
        let _ = tell_if_up(Ask::Notice(Notice { kind: kind.into(), message, program, peer }));
    }
}

/// Ends a twin, and has its visit count for nothing.
pub fn resign() -> ! {
    let _ = tell(Ask::Resign(Empty {}), None);
    crate::platform::sys::exit(0)
}

/// Gets `/proc/self/pagemap`, which a process that has changed its user may not open.
pub fn fetch_pagemap() -> Result<()> {
    if Own::Pagemap.get().is_some() {
        return Ok(());
    }
    let (proof, other) = UnixStream::pair()?;
    drop(other);
    let (_, pagemap) = ask(Ask::Pagemap(Empty {}), Some(proof.as_fd()))?;
    drop(proof);
    // The kernel drops a descriptor that the process has no room for.
    Ok(Own::Pagemap.set(pagemap.ok_or(std::io::Error::from(Errno::MFILE))?).map_err(std::io::Error::from)?)
}

/// For the requests that are answered by a `Reply`.
pub fn reply_to(kind: Ask, fd: Option<BorrowedFd>) -> Result<(Reply, Option<OwnedFd>)> {
    let (Answer::Reply(reply), fd) = ask(kind, fd)? else { return Err(unexpected()) };
    Ok((reply, fd))
}

/// The same, but it does not wait for a Spry that is away.
pub fn reply_if_up(kind: Ask) -> Result<Reply> {
    let (Answer::Reply(reply), _) = ask_if_up(kind)? else { return Err(unexpected()) };
    Ok(reply)
}

/// For the requests that are answered by bytes: a snapshot, or a parcel that has been sealed or opened.
pub fn bytes(request: Ask) -> Result<Vec<u8>> {
    let (Answer::Snapshot(snapshot), _) = ask(request, None)? else { return Err(unexpected()) };
    Ok(snapshot)
}

/// A connection for a child. Every domain has counted the child's references when this returns.
/// If Spry is away there is none, and the child is to share the parent's lease and its closed connection.
pub fn fork() -> Result<Option<OwnedFd>> {
    match ask_if_up(Ask::Fork(Empty {})) {
        Ok((_, connection)) => {
            connection.context("no descriptor is free for a child's connection to Spry").map(Some)
        }
        Err(error) if error.is::<RequestError>() => {
            hang_up();
            Own::Lease.reassign(Own::SharedLease);
            Ok(None)
        }
        Err(error) => Err(error),
    }
}

/// In the child: exchanges the parent's connection and lease for its own.
pub fn forked(connection: OwnedFd) -> Sys<()> {
    Own::Lease.close();
    Own::SharedLease.close();
    take_up(connection)?;
    listen().ok().and_then(|(_, lease)| lease).map_or(Ok(()), |lease| Own::Lease.set(lease))
}

/// If Spry is not there to hear it, the old program's snapshots stay until the process ends.
pub fn exec() {
    let _ = ask_if_up(Ask::Exec(Empty {}));
}
