//! The process's conversation with its own domain's Spry. See `local.proto`.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use policy::View;
use rustix::event::{PollFd, PollFlags, poll};
pub use wire::local::request::Kind as Ask;
pub use wire::local::response::Kind as Answer;
use wire::local::{Empty, Hello, Parcel, Reply, Request, Response};

use crate::machine::descriptors::Own;

const LOST: &str = "lost the connection to Spry; see its log, and start it again";

fn socket() -> BorrowedFd<'static> {
    Own::Spry.get().expect("a process always has its Spry")
}

pub fn tell(kind: Ask, fd: Option<BorrowedFd>) -> Result<()> {
    wire::frame::send(socket(), &Request { kind: Some(kind) }, fd).map_err(|_| anyhow!(LOST))
}

/// Spry's next message. A failure that it reports is the error.
pub fn listen() -> Result<(Answer, Option<OwnedFd>)> {
    let (response, fd): (Response, _) = wire::frame::receive(socket()).map_err(|_| anyhow!(LOST))?;
    match response.kind {
        Some(Answer::Failure(failure)) => bail!(failure.message),
        Some(answer) => Ok((answer, fd)),
        None => Err(unexpected()),
    }
}

/// Whether Spry has something to say, within a time or before a signal.
pub fn is_speaking(within: Duration) -> bool {
    let timeout = within.try_into().ok();
    poll(&mut [PollFd::new(&socket(), PollFlags::IN)], timeout.as_ref()).is_ok_and(|ready| ready > 0)
}

pub fn unexpected() -> anyhow::Error {
    anyhow!("Spry sent an unexpected message; install the same version of spin and spry")
}

fn ask(kind: Ask, fd: Option<BorrowedFd>) -> Result<(Answer, Option<OwnedFd>)> {
    tell(kind, fd)?;
    listen()
}

/// Opens the conversation. A twin is given its pagemap too.
pub fn hello() -> Result<View> {
    let (Answer::Welcome(welcome), pagemap) = ask(Ask::Hello(Hello { version: wire::VERSION }), None)? else {
        return Err(unexpected());
    };
    pagemap.map(|fd| Own::Pagemap.set(fd)).transpose()?;
    View::from_json(&welcome.view).map_err(|_| unexpected())
}

/// Gets `/proc/self/pagemap`, which a process that has changed its user may not open.
pub fn fetch_pagemap() -> Result<()> {
    if Own::Pagemap.get().is_some() {
        return Ok(());
    }
    let (proof, _other) = UnixStream::pair().context("a first visit needs descriptors; raise `ulimit -n`")?;
    let (_, pagemap) = ask(Ask::Pagemap(Empty {}), Some(proof.as_fd()))?;
    Ok(Own::Pagemap.set(pagemap.ok_or_else(unexpected)?)?)
}

/// For the requests that are answered by a `Reply`.
pub fn reply_to(kind: Ask, fd: Option<BorrowedFd>) -> Result<(Reply, Option<OwnedFd>)> {
    match ask(kind, fd)? {
        (Answer::Reply(reply), fd) => Ok((reply, fd)),
        _ => Err(unexpected()),
    }
}

/// The labelled bytes that this process last left in this domain.
pub fn fetch_snapshot() -> Result<Vec<u8>> {
    bytes(Ask::Fetch(Empty {}))
}

pub fn seal(recipient: &str, data: Vec<u8>) -> Result<Vec<u8>> {
    bytes(Ask::Seal(Parcel { domain: recipient.to_owned(), data }))
}

pub fn unseal(sender: &str, data: Vec<u8>) -> Result<Vec<u8>> {
    bytes(Ask::Unseal(Parcel { domain: sender.to_owned(), data }))
}

fn bytes(request: Ask) -> Result<Vec<u8>> {
    match ask(request, None)? {
        (Answer::Snapshot(snapshot), _) => Ok(snapshot),
        _ => Err(unexpected()),
    }
}

/// A connection for a child. Every domain has counted the child's references when this returns.
pub fn fork() -> Result<OwnedFd> {
    ask(Ask::Fork(Empty {}), None)?.1.context("no descriptor is free for a child's connection to Spry")
}

pub fn exec() -> Result<()> {
    ask(Ask::Exec(Empty {}), None).map(drop)
}
