//! The state of suspended calls. [`visit::suspend`](crate::visit) says how they work.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::os::fd::{BorrowedFd, RawFd};

use policy::View;
use summary::Suspension;
use wire::keys::Call;

use crate::objects::Object;
use crate::spry::{Line, Lines};

/// A call visit that has been sent, or has failed on the way.
pub struct Pending {
    pub sent: std::time::Instant,
    pub call: Call,
    /// `Ok(None)` if it has no line, and so is yet to go by the process's main connection.
    pub line: anyhow::Result<Option<Line>>,
    /// Its place among the process's calls, from 1.
    pub number: u64,
}

/// One call of a suspendable function, on a stack of its own.
pub struct Fiber {
    /// The function's first argument.
    pub connection: u64,
    pub stack: Range<u64>,
    /// What is to happen when the thread returns to the runtime with this stack pointer.
    pub awaited: (u64, Stage),
    pub mute: Mute,
    /// Where the function's caller goes on.
    pub caller: u64,
    /// The entry of the bound function at which it has stopped, with that function's call.
    pub stopped: Option<(u64, Pending)>,
    pub fate: Fate,
}

/// The size of the general registers.
pub const SAVED: u64 = 16 * 8;

/// Whose registers wait at the end of a fiber's stack.
#[derive(Clone, Copy)]
pub enum Frame {
    Caller = 1,
    Fiber = 2,
}

impl Frame {
    pub fn on(self, stack: &Range<u64>) -> u64 {
        stack.end - self as u64 * SAVED
    }
}

/// Where a fiber's calls begin: below both frames, and a byte for the probe to read into.
pub fn top(stack: &Range<u64>) -> u64 {
    Frame::Fiber.on(stack) - 16
}

#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    Running,
    FindingSource,
    Probing,
    Tidying,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Fate {
    MaySuspend,
    /// The connection cannot be waited for, so its calls block.
    Blocks,
    /// The program is ending the connection, so its calls fail.
    Cancelled,
}

/// Which reads and writes fail with EAGAIN, and never reach the kernel.
#[derive(Clone, Copy, PartialEq)]
pub enum Mute {
    Nothing,
    /// The next, whose descriptor then takes this one's place.
    Next,
    Socket(RawFd),
}

pub struct Suspended {
    pub fiber: Fiber,
    pub socket: RawFd,
    /// The line stands for the socket in the program's epolls.
    pub is_swapped: bool,
    /// The program has yet to ask why the function has failed.
    pub owes_reason: bool,
}

#[derive(Default)]
pub struct Suspensions {
    /// The summary that names this program, and the entries of its functions, as far as they are loaded.
    pub summary: Option<Suspension>,
    pub entries: HashMap<String, u64>,
    /// All of those are loaded, and the ones that need a breakpoint have it.
    pub is_ready: bool,
    /// By connection.
    pub suspended: BTreeMap<u64, Suspended>,
    /// How many times in a row a function that ends a connection has found none suspended.
    pub calm_ends: u32,
    pub spare_stacks: Vec<Range<u64>>,
    pub lines: Lines,
    /// Those whose latest reply came at once.
    pub quick_owners: BTreeSet<String>,
}

impl Suspensions {
    /// Takes the summary that names the program, if there is one.
    pub fn choose(&mut self, view: &View, executable: &[u8], arguments: &[Vec<u8>]) {
        let name = |path: &[u8]| {
            String::from_utf8_lossy(path.rsplit(|&byte| byte == b'/').next().unwrap_or_default()).into_owned()
        };
        let mut summaries = view.summaries.iter().filter_map(|summary| summary.suspends.as_ref());
        let summary = summaries.find(|it| it.names_program(&name(executable)));
        self.summary =
            summary.filter(|it| !arguments.iter().any(|word| it.unless.contains(&name(word)))).cloned();
    }

    /// Looks through newly mapped code.
    pub fn find(&mut self, object: &Object, file: BorrowedFd) {
        let sought = self.summary.as_ref().filter(|it| !self.is_ready && it.names_object(&object.name()));
        if let Some(summary) = sought {
            object.each_function(file, |symbol| {
                if summary.symbols().any(|name| name == symbol.name) {
                    self.entries.entry(symbol.name.to_owned()).or_insert(symbol.range.start);
                }
            });
        }
    }

    /// The sockets whose calls are suspended.
    pub fn sockets(&self) -> impl Iterator<Item = RawFd> {
        self.suspended.values().filter(|it| it.is_swapped).map(|it| it.socket)
    }

    pub fn on_socket(&mut self, socket: RawFd) -> Option<&mut Suspended> {
        self.suspended.values_mut().find(|it| it.is_swapped && it.socket == socket)
    }
}

impl Suspended {
    pub fn line(&self) -> Option<&Line> {
        self.fiber.stopped.as_ref()?.1.line.as_ref().ok()?.as_ref()
    }
}
