//! The audit log: a directory with two files of JSON Lines, in which every line is signed.
//!
//! `log` starts with a heading, and each entry after it has a number and the hash of the line before. That shows
//! any change but the loss of its end. `head` names an entry that is known to be on the disk, which shows that.
//! Only a line with its newline counts, so a write that a crash has torn was never an entry.

#![forbid(unsafe_code)]

mod line;
mod read;
mod write;

use std::fmt;

use serde::{Deserialize, Serialize};

pub use read::{Verified, entries, verify};
pub use write::{Log, Written};

const VERSION: u32 = 1;
const LOG: &str = "log";
const HEAD: &str = "head";

/// What happened. A field that does not apply is empty.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Event {
    pub event: String,
    /// The domain that the process is from, and the key of its host.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub peer: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub host: String,
    /// The digest of the twin's code.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub program: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub secrets: Vec<String>,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub function: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub resource: String,
    pub bytes: u64,
    /// For a call, BLAKE2b-256 of what was signed, in hex.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub input: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Entry {
    /// From 1.
    pub number: u64,
    /// As in RFC 3339.
    pub time: String,
    #[serde(flatten)]
    pub event: Event,
    previous: String,
}

#[derive(Serialize, Deserialize)]
struct Heading {
    version: u32,
    key: String,
    time: String,
}

/// The end of a log at some moment: how many entries it had, and the hash of its last line.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Head {
    entries: u64,
    hash: String,
}

impl line::Signed for Heading {
    const PURPOSE: &str = "audit heading";
}

impl line::Signed for Entry {
    const PURPOSE: &str = "audit entry";
}

impl line::Signed for Head {
    const PURPOSE: &str = "audit head";
}

/// Eleven columns with tabs between. A peer chooses some of them, so all are escaped.
impl fmt::Display for Entry {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Event { event, peer, host, program, secrets, function, resource, bytes, input } = &self.event;
        write!(formatter, "{}", self.number)?;
        let (secrets, bytes) = (secrets.join(","), bytes.to_string());
        for column in [&self.time, event, &secrets, function, &bytes, resource, peer, host, program, input] {
            write!(formatter, "\t{}", if column.is_empty() { "-" } else { column }.escape_debug())?;
        }
        Ok(())
    }
}
