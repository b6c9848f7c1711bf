//! The stand-in keys that the process has read, and which of them have the tripwire.

pub mod watched;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use wire::keys::{Marker, StandIn};

use self::watched::Watched;

#[derive(Default)]
pub struct StandIns {
    pub watched: Watched,
    pub known: BTreeMap<Marker, StandIn>,
    /// Those that a library with bindings has loaded.
    pub taken: BTreeSet<Marker>,
    pub tripwire: State,
    /// How many calls this process has made.
    pub calls: u64,
}

#[derive(Default)]
pub struct State {
    /// The stand-ins whose bytes have the label.
    pub armed: BTreeSet<Marker>,
    /// The stand-ins that were read last, and the places that had the label before.
    pub latest: Option<(Vec<Marker>, Vec<Range<u64>>)>,
    /// The files whose code has handled those bytes, for the message.
    pub users: BTreeSet<String>,
    /// An output has been refused.
    pub is_explained: bool,
}
