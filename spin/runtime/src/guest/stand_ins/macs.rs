//! The HMACs that the process is computing under credentials, and the keys that stand for those.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use wire::keys::{Marker, Spelling};

/// No step ends an HMAC that has a ticket. So each time that those have taken this much input, the half that has
/// gone unused longest is forgotten. A step counts as at least `STEP_BYTES`.
const MOST_BYTES: usize = 32 << 20;
const STEP_BYTES: usize = 1 << 10;

/// What stands in for a key that is derived from a credential. It starts as a marker does.
pub type Token = [u8; 32];

#[derive(Default)]
pub struct Macs {
    /// By value: each credential's stand-in, and its decodings.
    pub credentials: HashMap<Vec<u8>, Key>,
    /// By token, or by what a program makes of one.
    pub derived: HashMap<Token, Key>,
    /// By a hash of the login's messages: the hash of the signature that the server must send.
    pub logins: BTreeMap<[u8; 32], [u8; 32]>,
    /// By thread, while it checks a SCRAM server: the memory that holds the server's signature.
    pub login_state: BTreeMap<i32, Range<u64>>,
    /// The keys that tickets name.
    pub ticketed: BTreeMap<u64, Key>,
    streams: BTreeMap<Context, (Stream, u64)>,
    /// Counts steps.
    pub clock: u64,
    /// Since streams were last forgotten.
    appended: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Context {
    Address(u64),
    /// A ticket's key, and its serial number.
    Ticket(u64, u64),
}

/// A key that only a credential's owner has.
#[derive(Clone, Debug, PartialEq)]
pub struct Key {
    pub marker: Marker,
    pub spelling: Spelling,
    pub role: Role,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Role {
    /// The credential itself.
    Whole,
    /// A part of it, or it with more. No owner computes with that.
    Altered,
    /// SigV4's key, after so much of the date, the region, the service and the terminator.
    Sigv4(Vec<Vec<u8>>),
    /// RFC 5802's names.
    SaltedPassword,
    StoredKey {
        client_key: Token,
    },
    ServerKey,
}

#[derive(Clone)]
pub enum Stream {
    /// A plain hash whose input so far may be a padded key.
    Padding(Vec<u8>),
    Keyed(Keyed),
    /// The outer hash of an HMAC that a program makes of two. Its input is the HMAC already.
    Outer(Vec<u8>),
}

#[derive(Clone)]
pub struct Keyed {
    pub key: Key,
    /// Or why it cannot go to the owner.
    pub message: Result<Vec<u8>, &'static str>,
    /// In a SCRAM client, the memory that holds the server's signature.
    pub scram: Option<Range<u64>>,
}

impl Keyed {
    pub fn new(key: Key) -> Self {
        Self { key, message: Ok(Vec::new()), scram: None }
    }
}

impl Macs {
    /// Whether an HMAC's result stands for one of SigV4's keys. SCRAM's stay inside the client that derives them.
    pub fn is_sigv4_token(&self, bytes: &Token) -> bool {
        self.derived.get(bytes).is_some_and(|key| matches!(key.role, Role::Sigv4(_)))
    }

    pub fn stream(&mut self, context: Context) -> Option<&mut Stream> {
        self.clock += 1;
        let (stream, used) = self.streams.get_mut(&context)?;
        *used = self.clock;
        Some(stream)
    }

    pub fn set(&mut self, context: Context, stream: Option<Stream>) {
        self.clock += 1;
        match stream {
            Some(stream) => drop(self.streams.insert(context, (stream, self.clock))),
            None => drop(self.streams.remove(&context)),
        }
    }

    /// Keeps the streams of tickets within bounds, given that one has grown by so many bytes.
    pub fn make_room(&mut self, bytes: usize) {
        self.appended += bytes.max(STEP_BYTES);
        if self.appended < MOST_BYTES {
            return;
        }
        self.appended = 0;
        let tickets = self.streams.range(Context::Ticket(0, 0)..);
        let mut uses = Vec::from_iter(tickets.map(|(_, &(_, used))| used));
        let middle = uses.len() / 2;
        if middle > 0 {
            let median = *uses.select_nth_unstable(middle).1;
            self.streams
                .retain(|context, (_, used)| matches!(context, Context::Address(_)) || *used >= median);
        }
    }
}
