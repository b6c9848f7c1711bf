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
mod screen;
mod sockets;
mod streams;

use rustix::event::PollFlags;
use rustix::io::Errno;
use wire::local::Reply;

pub use self::{attributes::*, caller::*, file::*, grant::*, inodes::*, key_text::*, locate::*, sockets::*};

pub enum Failure {
    Os(Errno),
    /// `EACCES`, with the cause and remedy.
    Refused(String),
    /// The error for a caller that does not block, and the events for one that does to wait for.
    Blocked(Errno, PollFlags),
    /// Nothing was done, since a guard wants each access to this file logged first.
    Unlogged(String),
}

pub type Result<T, E = Failure> = std::result::Result<T, E>;

impl From<Errno> for Failure {
    fn from(errno: Errno) -> Self {
        Self::Os(errno)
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
            Failure::Refused(refusal) => Reply { refusal, ..failed(Errno::ACCESS) },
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
