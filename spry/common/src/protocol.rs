//! The protocol between the main process and the root process, on a socket pair for each job.
//!
//! Both run the same binary, so a message is any Rust value, in `postcard`'s encoding and a `wire::frame`. It may
//! carry one descriptor. A request is answered by `()` unless its comment says otherwise, or else by an error's text.

use std::ffi::OsString;
use std::io::{Read, Write};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use criu_glue::{Checkpoint, Image, MappedFile};
use fingerprint::Fingerprint;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use wire::local::{Reply, call::Op};

use crate::resources::{Cleared, Failure, Grant};
use crate::{Account, Version, Who};

pub const OUT_OF_TURN: &str = "one of Spry's processes spoke out of turn; start Spry again";

/// The first message on a connection. An account is the sender's of a proof, unless Spry trusts that user.
#[derive(Serialize, Deserialize)]
pub enum Job {
    /// Not answered. Any number of [`ResourceRequest`]s follow. Except in a trial, it carries a connection on which the
    /// main process sends the [`Remembered`] files and the [`Value`]s that are stored, and then takes each [`Store`].
    Resources,
    /// Asks whether there is a CRIU that works.
    Criu,
    /// An address for peers to dial. The answer carries the listener.
    Listen(String),
    /// Answered by `policy::Sources` as JSON, which carries the key's file. Then each `Some(address)` is answered
    /// like `Listen`, and `None` puts the policy into force.
    Reload,
    /// A path, answered by JSON.
    Facts(String),
    /// Carries a proof. The answer carries the page map.
    Pagemap(Option<Account>),
    /// Carries a clone's proof. A later `()` is answered by a checkpoint. The clone dies with the connection.
    Clone(Option<Account>),
    /// Carries the twin's socket, and is followed by a checkpoint. It is answered by the twin's pid, and any number
    /// of [`TwinRequest`]s follow. The twin dies with the connection.
    Restore,
}

#[derive(Serialize, Deserialize)]
pub enum ResourceRequest {
    /// Answered by an [`Outcome`]. The number is an open file's, or 0 for a call that names its resource.
    Call(Box<(Who, u64, Op)>),
    Forget(u64),
    /// Lists the protected files, and has the list stored.
    Remember,
    /// About an open file. It is answered by a [`CopyAnswer`] or a [`Failure`].
    Copies(Box<(Who, u64, CopyQuestion)>),
}

#[derive(Serialize, Deserialize)]
pub enum CopyQuestion {
    /// Whether these bytes may be read.
    Read(Range<u64>),
    /// Whether the next bytes of a FIFO may be read. The last that were read come first.
    Stream([Vec<u8>; 2]),
    /// Whether a visitor may change `length` bytes, at an offset or else where a write would go. `unpacked` is the version, if
    /// any, in which nothing secret is packed.
    Claim { offset: Option<u64>, length: u64, unpacked: Option<Version> },
    /// Follows a claim, and the write that it was for.
    Wrote { claimed: u64, written: Range<u64> },
    /// What to search an archive for.
    Sought { with_prints: bool },
}

#[derive(Serialize, Deserialize)]
pub enum CopyAnswer {
    Cleared(Cleared),
    /// The file's size.
    Claimed(u64),
    Done,
    /// The generation changes with the fingerprints. The bytes before `from` are a visitor's.
    Sought {
        generation: u64,
        from: u64,
        prints: Vec<Arc<Fingerprint>>,
    },
}

/// A name that a protected file has had. Its device is left out, since a reboot may give that another number.
#[derive(Serialize, Deserialize)]
pub struct Remembered {
    pub number: u64,
    pub born: i64,
    /// When the last listing to find it began.
    pub seen: i64,
    pub name: Vec<u8>,
}

/// What a secret file holds, or once held.
#[derive(Clone, Serialize, Deserialize)]
pub struct Value {
    pub name: OsString,
    pub print: Fingerprint,
}

/// A list to store in place of the last one.
#[derive(Serialize, Deserialize)]
pub enum Store {
    Names(Vec<Remembered>),
    /// The oldest come first.
    Values(Vec<Value>),
}

#[derive(Serialize, Deserialize)]
pub enum TwinRequest {
    Signal(i32),
    /// The answer carries the page map.
    Pagemap,
    /// Carries a connection for the twin's child. On that, `()` says that the twin may fork, and a pid that it has.
    Fork,
}

#[derive(Serialize, Deserialize)]
pub enum Outcome {
    /// A new file's number and grant, and if it is searched for copies, how far. The message carries its descriptor.
    Opened(u64, Grant, Option<Cleared>),
    /// What came of any other call, or of one that opened nothing. A socket's grant comes too, as it may have narrowed.
    Performed(Result<Reply, Failure>, Option<Grant>),
}

pub struct Connection(pub UnixStream);

impl Connection {
    pub fn send(&self, message: impl Serialize, fd: Option<BorrowedFd>) -> Result<()> {
        wire::frame::send(self.0.as_fd(), &postcard::to_stdvec(&Ok::<_, String>(message))?, fd).map_err(lost)
    }

    pub fn report(&self, error: &anyhow::Error) {
        let message = postcard::to_stdvec(&Err::<(), _>(format!("{error:#}")));
        // If this fails, nobody is left to tell.
        let _ = message.map(|bytes| wire::frame::send(self.0.as_fd(), &bytes, None));
    }

    /// An error that the other end reports is this function's error.
    pub fn receive<T: DeserializeOwned>(&self) -> Result<(T, Option<OwnedFd>)> {
        let (bytes, fd) = wire::frame::receive::<Vec<u8>>(self.0.as_fd()).map_err(lost)?;
        let message: Result<T, String> = postcard::from_bytes(&bytes).ok().context(OUT_OF_TURN)?;
        Ok((message.map_err(anyhow::Error::msg)?, fd))
    }

    pub fn ask<T: DeserializeOwned>(&self, request: impl Serialize, fd: Option<BorrowedFd>) -> Result<T> {
        self.send(request, fd)?;
        Ok(self.receive()?.0)
    }

    pub fn ask_for_descriptor(&self, request: impl Serialize, fd: Option<BorrowedFd>) -> Result<OwnedFd> {
        self.send(request, fd)?;
        carried(self.receive::<()>()?.1)
    }

    /// Sends two lists, each of which `None` ends. An image's bytes follow it unframed, since no frame may hold them.
    pub fn send_checkpoint(&self, images: Vec<Image>, files: &[MappedFile]) -> Result<()> {
        for Image { name, bytes } in images {
            self.send(Some((name, bytes.len())), None)?;
            (&self.0).write_all(&bytes).map_err(lost)?;
        }
        self.send(None::<()>, None)?;
        for MappedFile { path, mode, file } in files {
            self.send(Some((path.as_os_str(), mode)), Some(file.as_fd()))?;
        }
        self.send(None::<()>, None)
    }

    pub fn receive_checkpoint(&self) -> Result<Checkpoint> {
        let (mut images, mut files) = (Vec::new(), Vec::new());
        while let (Some((name, size)), _) = self.receive()? {
            let mut bytes = Vec::new();
            bytes.try_reserve_exact(size).context("there is no memory for the images")?;
            // If it is cut short, so is the next message.
            (&self.0).take(size as u64).read_to_end(&mut bytes).map_err(lost)?;
            images.push(Image { name, bytes });
        }
        while let (Some((path, mode)), fd) = self.receive::<Option<(OsString, _)>>()? {
            files.push(MappedFile { path: path.into(), mode, file: carried(fd)?.into() });
        }
        Ok(Checkpoint { images, files })
    }
}

/// The kernel drops a descriptor that the receiver has no room for.
pub fn carried(fd: Option<OwnedFd>) -> Result<OwnedFd> {
    fd.context("Spry has run out of descriptors; raise its limit")
}

fn lost(error: std::io::Error) -> anyhow::Error {
    anyhow!("Spry lost touch with one of its processes: {error}")
}
