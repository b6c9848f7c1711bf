//! What is kept of a system call on a Spry's resource while the process moves or waits for it.

use std::os::fd::RawFd;

use anyhow::{Context, Result};
use wire::delta::{self, stall};
use wire::local::Socket;

use crate::codec::{Wire, fields, given};
use crate::memory::Span;
use crate::platform::descriptors::Own;
use crate::platform::sys::Errno;

/// What home has worked out for the call.
#[derive(Clone, Default)]
pub struct Resolution {
    /// The call's names as rules have them, or its `struct sockaddr`.
    pub paths: Vec<Vec<u8>>,
    pub reserved: Option<Reservation>,
    /// The request for a socket that the owner is to make first, in place of the program's.
    pub socket: Option<Socket>,
    pub umask: u32,
    /// What the call writes from a shared mapping.
    pub staged: Vec<Span>,
    /// As in the [`Stall`] that this resumes.
    pub done: u64,
    pub origin: Option<String>,
}

/// The placeholder for a file that is about to be opened.
#[derive(Clone, Copy)]
pub struct Reservation {
    pub fd: RawFd,
    pub handle: u64,
    /// The descriptor whose number it is to take.
    pub replaces: Option<RawFd>,
}

/// What such calls leave for home to do.
#[derive(Default)]
pub struct Deferred {
    /// Descriptors that are new, or may have been drained or filled.
    pub touched: Vec<RawFd>,
    /// The new working directory.
    pub directory: Option<Vec<u8>>,
    /// What was read into a shared mapping.
    pub shared: Vec<Span>,
    pub stall: Option<Stall>,
    /// The futexes whose waiters are to be woken.
    pub wakes: Vec<u64>,
    /// Files that the program has closed.
    pub closed: Vec<RawFd>,
}

/// A call that is unfinished. If it goes no further, it returns the bytes that it has `done`, unless there are none.
pub struct Stall {
    pub done: u64,
    pub next: Next,
}

pub enum Next {
    /// Make it again once `fd` shows `events`, or with no events, after a pause. It fails with `errno` if `fd` does
    /// not block, or times out.
    Wait { fd: Option<RawFd>, events: u32, errno: Errno },
    /// Make it again at once. `origin` is the peer where the program made it, for `owner: creator`.
    Repeat { origin: Option<String> },
    /// End it, with the error to give if it has done nothing.
    Return(Option<Errno>),
}

fields! {
    Resolution { paths, socket, umask, done; reserved, staged }
    to_wire(it) { origin: it.origin.clone().unwrap_or_default(), }
    from_wire(it) { origin: given(it.origin), }
}
fields! { Reservation { fd, handle, replaces } }
fields! { Deferred { touched, directory, wakes, closed; shared, stall } }

impl Wire for Stall {
    type Message = delta::Stall;
    fn to_wire(&self) -> delta::Stall {
        let (next, fd, events, errno, origin) = match &self.next {
            &Next::Wait { fd, events, errno } => (stall::Next::Wait, fd, events, Some(errno), None),
            Next::Repeat { origin } => (stall::Next::Repeat, None, 0, None, origin.clone()),
            &Next::Return(errno) => (stall::Next::Return, None, 0, errno, None),
        };
        let (errno, origin) = (errno.map_or(0, Errno::raw_os_error), origin.unwrap_or_default());
        delta::Stall { next: next.into(), fd, events, done: self.done, errno, origin }
    }
    fn from_wire(delta::Stall { next, fd, events, done, errno, origin }: delta::Stall) -> Result<Stall> {
        let is_sound =
            (0..4096).contains(&errno) && fd.is_none_or(|fd| fd >= 0 && Own::numbered(fd).is_none());
        let next = stall::Next::try_from(next).ok().filter(|_| is_sound);
        let errno = || given(errno).map(Errno::from_raw_os_error);
        let next = match next.context("an unfinished system call is malformed")? {
            stall::Next::Wait => Next::Wait { fd, events, errno: errno().unwrap_or(Errno::PERM) },
            stall::Next::Repeat => Next::Repeat { origin: given(origin) },
            stall::Next::Return => Next::Return(errno()),
        };
        Ok(Stall { done, next })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stall_survives_a_move_unless_it_is_malformed() {
        let blank = delta::Stall { done: 5, ..delta::Stall::default() };
        let wait = delta::Stall { fd: Some(0), events: 1, errno: libc::EAGAIN, ..blank.clone() };
        let repeat = delta::Stall { next: stall::Next::Repeat.into(), origin: "cdn".into(), ..blank.clone() };
        for stall in
            [wait.clone(), repeat.clone(), delta::Stall { next: stall::Next::Return.into(), ..blank }]
        {
            assert_eq!(Stall::from_wire(stall.clone()).unwrap().to_wire(), stall);
        }
        assert!(Stall::from_wire(delta::Stall { next: 3, ..wait.clone() }).is_err());
        assert!(Stall::from_wire(delta::Stall { errno: 4096, ..wait }).is_err());
        assert!(Stall::from_wire(delta::Stall { fd: Some(-1), ..repeat }).is_err());
    }
}
