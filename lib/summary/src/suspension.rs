//! `suspends`: how a call visit inside a library's function can be made to look like a socket with nothing to read.

use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;
use yaml::{Error, Fields, Node};

use crate::values::{failure, object, text};

/// `function`, `reason`, `source` and each of `ends` take a connection as their first argument.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Suspension {
    /// Globs on the file names of the programs that this is safe in, and of the libraries with the functions.
    programs: Vec<String>,
    objects: Vec<String>,
    /// Arguments, or their last components, with which a program behaves otherwise.
    pub unless: Vec<String>,
    /// It takes nothing else, and is called again after it has returned `returns`.
    pub function: String,
    pub returns: i64,
    /// Says why `function` has failed. `reason_returns` means that there is nothing to read yet.
    pub reason: String,
    pub reason_returns: i64,
    /// `read(source(connection), buffer, 1)` reads from the connection's socket.
    pub source: String,
    pub read: String,
    /// These free or reset a connection.
    pub ends: Vec<String>,
    /// Takes no argument, and clears what a failure of `function` has left in the thread.
    pub tidy: String,
}

impl Suspension {
    pub(crate) fn parse(node: &Node) -> Result<Self, Error> {
        let known = ["programs", "unless", "objects", "function", "reason", "source", "read", "ends", "tidy"];
        let fields = node.fields("`suspends`", &known)?;
        for list in ["programs", "objects", "ends"] {
            fields.require(list, "a list of names")?;
        }
        let symbol = |name| text(fields.require(name, "a function's name")?);
        let ((function, returns), (reason, reason_returns)) =
            (answer(&fields, "function")?, answer(&fields, "reason")?);
        Ok(Self {
            programs: fields.each("programs", object)?,
            objects: fields.each("objects", object)?,
            unless: fields.each("unless", text)?,
            function,
            returns,
            reason,
            reason_returns,
            source: symbol("source")?,
            read: symbol("read")?,
            ends: fields.each("ends", text)?,
            tidy: symbol("tidy")?,
        })
    }

    pub fn names_program(&self, file_name: &str) -> bool {
        self.programs.iter().any(|glob| WildMatch::new(glob).matches(file_name))
    }

    pub fn names_object(&self, file_name: &str) -> bool {
        self.objects.iter().any(|glob| WildMatch::new(glob).matches(file_name))
    }

    pub fn symbols(&self) -> impl Iterator<Item = &String> {
        self.ends.iter().chain([&self.function, &self.reason, &self.source, &self.read, &self.tidy])
    }
}

fn answer(fields: &Fields, name: &str) -> Result<(String, i64), Error> {
    let fields =
        fields.require(name, "its `symbol` and `return`")?.fields("a function", &["symbol", "return"])?;
    let symbol = text(fields.require("symbol", "the function's name")?)?;
    Ok((symbol, failure(fields.require("return", "the value that says that there is nothing to read yet")?)?))
}
