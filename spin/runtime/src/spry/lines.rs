//! More connections to Spry, each of which carries one call visit at a time.
//!
//! A call on a line of its own holds up neither the process's other requests nor its other calls, and the line is a
//! descriptor that an event loop can wait for.

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::time::Duration;

use anyhow::{Result, bail};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::RecvFlags;
use wire::frame;
use wire::keys::Call;
use wire::local::{Empty, Reply, Request};

use super::connection::{STALL, Watchdog, ask, bound_waits, interpret, lost};
use super::{Answer, Ask, unexpected};
use crate::platform::descriptors::{self, Own, program};

/// Each takes one of the program's descriptors.
const MOST_IDLE: usize = 64;

/// Dropping it abandons its call.
pub struct Line(Own);

#[derive(Default)]
pub struct Lines {
    idle: Vec<Line>,
}

impl Lines {
    /// Sends a call. `None` if no line can be had, though Spry is there.
    pub fn send(&mut self, call: &Call) -> Result<Option<Line>> {
        let request = Request { kind: Some(Ask::Perform(call.clone())) };
        // An idle line may lead to a Spry that has gone.
        while let Some(line) = self.idle.pop() {
            if frame::send(line.0.as_fd(), &request, None).is_ok() {
                return Ok(Some(line));
            }
        }
        let Some(line) = Own::new_line() else { return Ok(None) };
        let (Answer::Done(_), Some(socket)) = ask(Ask::Line(Empty {}), None)? else { return Ok(None) };
        if bound_waits(socket.as_fd(), 2 * STALL).and_then(|()| line.set(socket)).is_err() {
            return Ok(None);
        }
        let line = Line(line);
        frame::send(line.0.as_fd(), &request, None).map_err(|_| lost())?;
        Ok(Some(line))
    }

    /// Takes the answer from a line that has one.
    pub fn receive(&mut self, line: Line) -> Result<Reply> {
        let message = frame::receive(line.0.as_fd()).map_err(|_| lost())?;
        if self.idle.len() < MOST_IDLE {
            self.idle.push(line);
        }
        let (Answer::Reply(reply), _) = interpret(message)? else { bail!(unexpected()) };
        Ok(reply)
    }

    /// In a copy of the process. The lines that other threads were using are closed too.
    pub fn close_all(&mut self) {
        self.idle.clear();
        Own::lines().for_each(Own::close);
    }
}

impl Line {
    pub fn is_answered(&self) -> bool {
        self.is_answered_within(Duration::ZERO)
    }

    fn is_answered_within(&self, patience: Duration) -> bool {
        descriptors::poll(self.0, PollFlags::IN, Some(patience)) == Ok(true)
    }

    /// Waits until it is answered, `other` is readable, or the time is up.
    pub fn is_answered_before(&self, other: RawFd, patience: Duration) -> bool {
        let other = program(other);
        let mut both = [PollFd::new(&self.0, PollFlags::IN), PollFd::new(&other, PollFlags::IN)];
        poll(&mut both, patience.try_into().ok().as_ref()).is_ok() && both[0].revents() == PollFlags::IN
    }

    /// Whether Spry has closed it with no answer.
    pub fn is_lost(&self) -> bool {
        let peeked = rustix::net::recv(self.0, &mut [0; 1], RecvFlags::PEEK | RecvFlags::DONTWAIT);
        matches!(peeked, Ok((0, _)) | Err(Errno::CONNRESET))
    }

    /// Waits for as long as Spry is alive. `unlocked` runs each stretch of the wait, which allocates nothing.
    pub fn await_answer(&self, mut unlocked: impl FnMut(&dyn Fn() -> bool) -> bool) -> Result<()> {
        let mut watchdog = Watchdog::new();
        while !unlocked(&|| self.is_answered_within(Duration::from_secs(1))) {
            watchdog.check()?;
        }
        Ok(())
    }
}

impl AsRawFd for Line {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        self.0.close();
    }
}
