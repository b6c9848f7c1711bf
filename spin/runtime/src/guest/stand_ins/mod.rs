//! The stand-in keys that the process has read, and which of them have the tripwire.

mod excerpts;
pub mod macs;
pub mod watched;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;

use memchr::memmem;
use summary::CREDENTIAL;
use summary::binding::Answer;
use wire::keys::{Marker, StandIn};

use self::excerpts::Excerpts;
use self::macs::Macs;
use self::watched::{Site, Watched};
use crate::memory::Strings;
use crate::platform::sys::extent;

#[derive(Default)]
pub struct StandIns {
    pub watched: Watched,
    pub known: BTreeMap<Marker, StandIn>,
    /// Those that a library with bindings has loaded, or used.
    pub taken: BTreeSet<Marker>,
    pub tripwire: State,
    /// How many calls this process has made.
    pub calls: u64,
    pub macs: Macs,
    /// By flow, and the address that is to be returned to.
    pub epilogues: BTreeMap<(Flow, u64), Epilogue>,
    /// By goroutine, what a thread's `reply_page` is for C. Go reuses goroutines, so these do not pile up.
    pub reply_pages: BTreeMap<u64, Option<u64>>,
}

impl StandIns {
    /// Each exact copy of a credential's stand-in in bytes that are at `address`.
    pub fn copies(&self, address: u64, bytes: &[u8]) -> Vec<(Marker, Range<u64>)> {
        let credentials = self.known.iter().filter(|(_, key)| key.algorithm == CREDENTIAL);
        let copies = credentials.flat_map(|(&marker, StandIn { public, .. })| {
            memmem::find_iter(bytes, public)
                .map(move |at| (marker, extent(address + at as u64, public.len() as u64)))
        });
        copies.collect()
    }

    /// The places of such copies in a program's arguments and environment.
    pub fn places_in(&self, lists: &[Strings; 2]) -> Vec<Range<u64>> {
        let copies = lists.iter().flatten().flat_map(|(address, string)| self.copies(*address, string));
        copies.map(|(_, places)| places).collect()
    }
}

/// What makes a call and gets its result.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Flow {
    Thread(i32),
    /// By the address of its record. It may change threads, and its stack may move.
    Goroutine(u64),
}

/// What is left of a binding's answer, for when a function returns.
pub struct Epilogue {
    pub site: Rc<Site>,
    pub answer: Answer,
    /// The function's first instruction.
    pub start: u64,
    /// The general registers, on entry.
    pub entry: [u64; 16],
    pub result: Vec<u8>,
    /// Where a copy of the result is.
    pub reply: Option<u64>,
}

#[derive(Default)]
pub struct State {
    /// The private keys whose bytes have the label.
    pub armed: BTreeSet<Marker>,
    /// The credentials that have been read, whose bytes always have it.
    pub credentials: BTreeSet<Marker>,
    /// The private keys that were read last, and the places that had the label before.
    pub latest: Option<(Vec<Marker>, Vec<Range<u64>>)>,
    /// The places that had the label when a library last began to parse.
    pub programs_own: Vec<Range<u64>>,
    /// It has begun to, and has not taken a key since.
    pub is_parsing: bool,
    /// Of the private keys' files that the program has read with the label.
    pub excerpts: Excerpts,
    /// Those of them that are in OpenSSH's format, which most libraries leave to the program to parse.
    pub in_openssh_format: BTreeSet<Marker>,
    /// Copies that were known by those have kept the label.
    pub has_copies: bool,
    /// While a library parses natively: `programs_own`, and the bytes around them.
    pub set_aside: Vec<(Range<u64>, Vec<u8>)>,
    /// The files whose code has handled those bytes, for the message.
    pub users: BTreeSet<String>,
    /// Why a stand-in was last refused, if one has been.
    pub refusal: Option<String>,
    /// The user has been told of a refusal of any kind.
    pub has_other_cause: bool,
}

impl State {
    pub fn is_set(&self) -> bool {
        !self.armed.is_empty() || !self.credentials.is_empty() || self.outlives_loading()
    }

    /// Whether something of a key that has been loaded may still have the label.
    pub fn outlives_loading(&self) -> bool {
        self.has_copies || !self.programs_own.is_empty()
    }
}
