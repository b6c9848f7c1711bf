//! The protocol between the main process and the root process: `wire::frame`, on a socket pair for each job.

use std::ffi::OsString;
use std::io::{Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, anyhow, bail};
use criu_glue::{Checkpoint, MappedFile};
use prost::Oneof;
use wire::local::{Call, Empty, Reply};

use crate::resources::Failure;
use crate::{Account, Who};

pub const DONE: Message = Message::Done(Empty {});

#[derive(Oneof)]
pub enum Message {
    /// Any request may be answered by this.
    #[prost(string, tag = 1)]
    Failure(String),
    #[prost(message, tag = 2)]
    Done(Empty),

    /// Starts a conversation of `Call`s, each answered by its `Outcome`, and `Forget`s.
    #[prost(message, tag = 3)]
    Calls(Empty),
    #[prost(message, tag = 4)]
    Call(Request),
    #[prost(message, tag = 5)]
    Outcome(Outcome),
    #[prost(uint64, tag = 6)]
    Forget(u64),

    /// Asks whether there is a CRIU that works.
    #[prost(message, tag = 7)]
    Criu(Empty),
    /// Carries a proof, unless it is about a twin. `Done` carries the page map.
    #[prost(message, tag = 8)]
    Pagemap(Sender),

    /// Carries a clone's proof, and is not answered. The clone dies with the conversation.
    #[prost(message, tag = 9)]
    Clone(Sender),
    /// Answered by a checkpoint.
    #[prost(message, tag = 10)]
    Dump(Empty),
    /// A checkpoint is any number of these two, and then `Done`. Each `File` carries its descriptor.
    #[prost(message, tag = 11)]
    Image(Image),
    #[prost(message, tag = 12)]
    File(File),

    /// Carries the twin's socket, and is followed by a checkpoint. The twin dies with the conversation.
    #[prost(message, tag = 13)]
    Restore(Empty),
    /// The twin's pid.
    #[prost(int32, tag = 14)]
    Restored(i32),
    #[prost(int32, tag = 15)]
    Signal(i32),
    /// Carries a connection for the twin's child. On that, `Done` says that the twin may fork, and `Restored` that it has.
    #[prost(message, tag = 20)]
    Fork(Empty),

    /// An address for peers to dial. `Done` carries the listener.
    #[prost(string, tag = 16)]
    Listen(String),

    /// Answered by `Sources`, which carries the key's file. After any `Listen`, `Done` puts it into force.
    #[prost(message, tag = 17)]
    Reload(Empty),
    /// `policy::Sources`, as JSON.
    #[prost(string, tag = 18)]
    Sources(String),

    /// A path, answered by `Facts` with JSON.
    #[prost(string, tag = 19)]
    Facts(String),
}

#[derive(prost::Message)]
struct Frame {
    #[prost(
        oneof = "Message",
        tags = "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20"
    )]
    message: Option<Message>,
}

/// The handle in the call is the number from an earlier `Outcome`, or 0.
#[derive(prost::Message)]
pub struct Request {
    #[prost(message, required, tag = 1)]
    pub who: Who,
    #[prost(message, required, tag = 2)]
    pub call: Call,
}

#[derive(prost::Message)]
pub struct Outcome {
    #[prost(message, required, tag = 1)]
    pub reply: Reply,
    /// Of a file that is new, or whose grant may have narrowed.
    #[prost(string, optional, tag = 2)]
    pub grant: Option<String>,
    /// Of a new file, whose descriptor this carries.
    #[prost(uint64, tag = 3)]
    pub number: u64,
    /// The name of a file whose guard wants the call logged first.
    #[prost(string, optional, tag = 4)]
    pub unlogged: Option<String>,
}

/// Who sent a proof, unless it was root or the user who started Spry.
#[derive(prost::Message)]
pub struct Sender {
    #[prost(message, optional, tag = 1)]
    pub user: Option<Account>,
}

/// The bytes of the image follow unframed, since they may be more than any message holds.
#[derive(prost::Message)]
pub struct Image {
    #[prost(string, tag = 1)]
    name: String,
    #[prost(uint64, tag = 2)]
    size: u64,
}

#[derive(prost::Message)]
pub struct File {
    #[prost(bytes, tag = 1)]
    path: Vec<u8>,
    #[prost(uint32, tag = 2)]
    mode: u32,
}

pub struct Connection(pub UnixStream);

impl Connection {
    pub fn send(&self, message: Message, fd: Option<BorrowedFd>) -> Result<()> {
        wire::frame::send(self.0.as_fd(), &Frame { message: Some(message) }, fd).map_err(lost)
    }

    /// A failure that the other end reports is the error.
    pub fn receive(&self) -> Result<(Message, Option<OwnedFd>)> {
        match wire::frame::receive(self.0.as_fd()).map_err(lost)? {
            (Frame { message: Some(Message::Failure(reason)) }, _) => bail!(reason),
            (Frame { message }, fd) => Ok((message.ok_or_else(unexpected_message)?, fd)),
        }
    }

    pub fn ask(&self, message: Message, fd: Option<BorrowedFd>) -> Result<(Message, Option<OwnedFd>)> {
        self.send(message, fd)?;
        self.receive()
    }

    pub fn report(&self, error: &anyhow::Error) {
        // If this fails, nobody is left to tell.
        let _ = self.send(Message::Failure(format!("{error:#}")), None);
    }

    pub fn send_checkpoint(&self, images: Vec<criu_glue::Image>, files: &[MappedFile]) -> Result<()> {
        for criu_glue::Image { name, bytes } in images {
            self.send(Message::Image(Image { name, size: bytes.len() as u64 }), None)?;
            (&self.0).write_all(&bytes).map_err(lost)?;
        }
        for MappedFile { path, mode, file } in files {
            let path = path.clone().into_os_string().into_vec();
            self.send(Message::File(File { path, mode: *mode }), Some(file.as_fd()))?;
        }
        self.send(DONE, None)
    }

    pub fn receive_checkpoint(&self) -> Result<Checkpoint> {
        let (mut images, mut files) = (Vec::new(), Vec::new());
        loop {
            match self.receive()? {
                (Message::Image(Image { name, size }), _) => {
                    let mut bytes = Vec::new();
                    bytes.try_reserve_exact(size as usize).context("there is no memory for the images")?;
                    // If it is cut short, so is the next message.
                    (&self.0).take(size).read_to_end(&mut bytes).map_err(lost)?;
                    images.push(criu_glue::Image { name, bytes });
                }
                (Message::File(File { path, mode }), fd) => {
                    let path = OsString::from_vec(path).into();
                    files.push(MappedFile { path, mode, file: carried(fd)?.into() });
                }
                (Message::Done(_), _) => return Ok(Checkpoint { images, files }),
                _ => return Err(unexpected_message()),
            }
        }
    }
}

/// The kernel drops a descriptor that the receiver has no room for.
pub fn carried(fd: Option<OwnedFd>) -> Result<OwnedFd> {
    fd.context("Spry has run out of descriptors; raise its limit")
}

pub fn unexpected_message() -> anyhow::Error {
    anyhow!("one of Spry's processes spoke out of turn; start Spry again")
}

fn lost(error: std::io::Error) -> anyhow::Error {
    anyhow!("Spry lost touch with one of its processes: {error}")
}

impl From<Failure> for Outcome {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Unlogged(name) => Self { unlogged: Some(name), ..Self::default() },
            failure => Self { reply: failure.into(), ..Self::default() },
        }
    }
}
