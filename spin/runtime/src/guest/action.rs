//! What a handler asks of the run loop.
//!
//! No handler moves the process, waits for a Spry's resource or stops the program. It returns an [`Action`], with the
//! thread's registers as they are to be when the program next runs, and the loop of home or of a twin carries it out.
//! Only a fatal signal (`visit::die`) or a failure of Spin's own (`visit::abandon`) ends the process on the spot.

use taint::Run;

use super::Task;
use super::served_call::{Resolution, Stall};
use crate::platform::signal::Info;
use crate::platform::sys::Errno;

/// `Ok` lets the program run on.
pub type Step<T = ()> = Result<T, Action>;

#[derive(derive_more::From)]
pub enum Action {
    /// Wait until the unfinished system call at the instruction pointer can go on, and make it again.
    Block(Stall),
    /// Move to a peer, from home.
    #[from(Visit)]
    Visit(Box<Visit>),
    /// Go on at home, for this cause.
    GoHome(String),
    /// In a twin that cannot leave: have home make the system call at the instruction pointer.
    Errand,
    /// In the same: let the other threads run, since one of them has a lock that this one wants.
    AwaitThread,
    /// Get to where these holes can all be read. If no visit succeeds the process ends, unless `otherwise` says what to do.
    Need { holes: Vec<Run>, otherwise: Option<OnOutage> },
    /// Get to the resident heap with this index, which is away, or end the process.
    NeedHeap(usize),
    /// Deliver a signal that the program's own instruction has raised.
    Fault(Box<Info>),
    /// End the process, since going on might leak. The reason holds no value from the program's memory.
    Stop(String),
}

pub struct Visit {
    pub to: String,
    /// For the trace.
    pub cause: String,
    /// The program cannot go on without the visit, so it waits out the peer's whole timeout.
    pub insist: bool,
    /// What home has worked out for the system call that the process moves for.
    pub resolution: Option<Resolution>,
    /// The process is not to run there: the twin only seals, for this domain, the bytes that this domain may read.
    pub recipient: Option<String>,
    /// The peer has lost the bytes that are wanted, so the visit fails without a move.
    pub is_futile: bool,
    /// Runs at home, once the process is back or has failed to leave.
    pub then: Continuation,
}

/// Takes the peer, and the cause and remedy.
pub type OnOutage = Box<dyn FnOnce(&mut Task, &str, String)>;
pub type Continuation = Box<dyn FnOnce(&mut Task, Result<(), Missed>) -> Step>;

/// A visit has come to nothing. The process is at home, as it was before it set out.
pub enum Missed {
    /// Whatever needed the visit is to be done again.
    Again,
    /// Cause and remedy.
    Down(String),
    /// The peer may be well, but this process lacks something to move with. A system call fails with this error.
    Unfit(Errno, String),
}

impl Visit {
    pub fn new(
        to: String,
        cause: String,
        then: impl FnOnce(&mut Task, Result<(), Missed>) -> Step + 'static,
    ) -> Visit {
        Visit {
            to,
            cause,
            insist: false,
            resolution: None,
            recipient: None,
            is_futile: false,
            then: Box::new(then),
        }
    }
}

pub fn need<T>(holes: &[Run]) -> Step<T> {
    Err(Action::Need { holes: holes.to_vec(), otherwise: None })
}

pub fn stop<T>(reason: impl Into<String>) -> Step<T> {
    Err(Action::Stop(reason.into()))
}
