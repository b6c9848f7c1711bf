//! Calls on resources, as far as both processes make them: judging a name by the policy, and using an open file.
//!
//! A name is judged once, when it is opened: the result is a [`Grant`], which stays with the open file
//! and says how to label reads and which writes to allow.
//!
//! No call waits for another party. One that would says what for, and the process waits at home, where its
//! signals and its other threads are.

mod attributes;
mod caller;
mod file;
mod grant;
mod guards;
mod inodes;
mod key_text;
mod locate;
mod locks;
mod lookback;
mod packed;
mod screen;
mod sockets;
mod streams;
mod unread;

use rustix::event::PollFlags;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use wire::local::Reply;

pub use self::{
    attributes::*, caller::*, file::*, grant::*, inodes::*, key_text::*, locate::*, lookback::*, packed::*,
    sockets::*,
};

#[derive(derive_more::From, Serialize, Deserialize)]
pub enum Failure {
    #[from]
    Os(#[serde(with = "errno")] Errno),
    /// `EACCES`, with the cause and remedy.
    Refused(String),
    /// The error for a caller that does not block, and the events for one that does to wait for.
    Blocked(#[serde(with = "errno")] Errno, #[serde(with = "bitflags::serde")] PollFlags),
    /// Nothing was done, since a guard wants each access to this file logged first.
    Unlogged(String),
    /// Nothing was done, since the file has packed data that must be searched first. It has the refusal, if that cannot be.
    Unsearched(String),
    /// Nothing was done but part of a search, which the same call goes on with. It has the refusal, if time runs out.
    Unfinished(String),
}

impl Failure {
    pub fn unfinished(grant: &Grant) -> Self {
        Self::Unfinished(format!("{}: it is still being searched for secrets; try again", grant.name))
    }

    /// For a call that has had its effect, and so cannot be made again.
    pub fn without_retry(self) -> Self {
        if let Self::Unfinished(refusal) = self { Self::Refused(refusal) } else { self }
    }
}

mod errno {
    use super::{Deserialize, Errno};

    pub fn serialize<S: serde::Serializer>(errno: &Errno, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_i32(errno.raw_os_error())
    }

    pub fn deserialize<'a, D: serde::Deserializer<'a>>(from: D) -> Result<Errno, D::Error> {
        i32::deserialize(from).map(Errno::from_raw_os_error)
    }
}

pub type Result<T, E = Failure> = std::result::Result<T, E>;

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self::Refused(format!("{error:#}"))
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self::Os(Errno::from_io_error(&error).unwrap_or(Errno::IO))
    }
}

impl From<Failure> for Reply {
    fn from(failure: Failure) -> Self {
        let failed = |errno: Errno| number(-i64::from(errno.raw_os_error()));
        match failure {
            Failure::Os(errno) => failed(errno),
            Failure::Unlogged(_) => failed(Errno::ACCESS),
            Failure::Refused(refusal) | Failure::Unsearched(refusal) | Failure::Unfinished(refusal) => {
                Reply { refusal, ..failed(Errno::ACCESS) }
            }
            Failure::Blocked(errno, events) => Reply { wait: Some(events.bits().into()), ..failed(errno) },
        }
    }
}

pub fn number(result: i64) -> Reply {
    Reply { result, ..Reply::default() }
}

pub fn done((): ()) -> Reply {
    number(0)
}

/// A reply whose result is the length of its data.
pub fn bytes(data: Vec<u8>) -> Reply {
    Reply { result: data.len() as i64, data, ..Reply::default() }
}

/// Says what an attempt that would block is waiting for.
fn awaiting<T>(events: PollFlags, attempt: rustix::io::Result<T>) -> Result<T> {
    attempt
        .map_err(|errno| if errno == Errno::AGAIN { Failure::Blocked(errno, events) } else { errno.into() })
}
