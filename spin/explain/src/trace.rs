//! The events of a trace, as far as an explanation needs them.

use std::io::{BufRead, Read};

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use wire::trace::{LONGEST_LINE, VERSION};

use crate::cause::Cause;

#[derive(Deserialize)]
#[serde(tag = "event", rename_all = "lowercase")]
pub enum Event {
    Start {
        version: u32,
    },
    Migrate {
        from: String,
        to: String,
        cause: String,
        function: Option<String>,
        bytes: u64,
    },
    Release {
        function: String,
        secrets: Vec<String>,
        bytes: u64,
    },
    Refuse {
        call: String,
        reason: String,
        function: String,
    },
    Stop {
        reason: String,
        function: Option<String>,
    },
    Fault {
        peer: String,
        reason: String,
    },
    Use(Use),
    Exit {},
    Full {},
    // Only `--study` writes the rest.
    Study {},
    Depart {
        domain: String,
        to: String,
        cause: String,
        function: String,
        inside: Vec<String>,
    },
    Read {
        domain: String,
        secrets: Vec<String>,
        call: String,
        resource: String,
        function: String,
    },
    Offence {
        secrets: Vec<String>,
        mixed: bool,
    },
    Call(Call),
    Cause(Cause),
    #[serde(other)]
    Other,
}

/// A file or address of home's that no rule names.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Use {
    pub path: Option<String>,
    pub listen: Option<String>,
    pub connect: Option<String>,
    /// Only its attributes were wanted.
    pub look: bool,
    pub write: bool,
    /// It had to be a new file, so its name may be made up afresh each time.
    pub new: bool,
}

/// A call whose arguments pointed to labelled bytes.
#[derive(Deserialize)]
pub struct Call {
    pub symbol: String,
    pub object: String,
    pub secrets: Vec<String>,
    pub outputs: Vec<Output>,
    /// The calls around it, innermost first.
    #[serde(default)]
    pub inside: Vec<String>,
    /// A condition on the result that held, and that usually means success.
    pub success: Option<String>,
}

/// Bytes that an argument points to, and that the call labelled.
#[derive(Serialize, Deserialize)]
pub struct Output {
    pub argument: usize,
    pub size: u64,
    /// An argument that pointed to that size on return.
    pub size_argument: Option<usize>,
    pub verdict: Verdict,
}

/// What an output is to its secret, from the most revealing to the least.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    /// A copy or an encoding, for all that is known.
    Copy,
    Unsure,
    /// Like a digest, but made from one, which may therefore be a key or a hash's state.
    Reworked,
    /// Every byte depends on all of the secret, and the whole looks like nothing else in memory.
    Digest,
}

pub struct Trace {
    pub events: Vec<Event>,
    /// It is full, or its last line is unfinished.
    pub is_cut: bool,
}

impl Trace {
    /// Messages call it `name`. They never quote it, since a file given by mistake may be a secret.
    pub fn read(name: &str, mut source: impl BufRead) -> Result<Trace> {
        const REMEDY: &str = "give a file that `spin --trace` wrote";
        let (mut events, mut line) = (Vec::new(), Vec::new());
        while source.by_ref().take(LONGEST_LINE as u64).read_until(b'\n', &mut line)? > 0 {
            let is_last = line.len() < LONGEST_LINE && !line.ends_with(b"\n");
            match serde_json::from_slice(&line) {
                Ok(Event::Start { version }) if version != VERSION => {
                    bail!("{name} is a trace of version {version}, not {VERSION}; use the Spin that wrote it")
                }
                Ok(Event::Full {}) => return Ok(Trace { events, is_cut: true }),
                Ok(event) => events.push(event),
                Err(error) if error.is_eof() && line.starts_with(b"{") && is_last => {
                    return Ok(Trace { events, is_cut: true });
                }
                Err(_) => bail!("{name}:{}: not an event of a trace; {REMEDY}", events.len() + 1),
            }
            line.clear();
        }
        if events.is_empty() {
            bail!("{name} is empty; {REMEDY}");
        }
        Ok(Trace { events, is_cut: false })
    }
}
