//! YAML values that remember their line, so that every complaint reads `file:line: cause; remedy`.
//!
//! Scalars stay text until the schema asks for a type. Aliases and merge keys are resolved while loading.

#![forbid(unsafe_code)]

mod error;
mod load;

use std::rc::Rc;
use std::time::{Duration, SystemTime};

pub use error::{Error, Place, Result, enumerate};
pub use load::{parse, read_text};

#[derive(Clone, Debug)]
pub struct Node {
    pub place: Place,
    /// The field that holds this value, for messages.
    field: Rc<str>,
    value: Value,
}

#[derive(Clone, Debug)]
enum Value {
    Empty,
    Text(Rc<str>),
    List(Rc<[Node]>),
    Map(Rc<[Entry]>),
}

/// One `name: value` of a mapping.
#[derive(Clone, Debug)]
pub struct Entry {
    pub name: Rc<str>,
    /// Where the name is; a block value starts further down.
    pub place: Place,
    pub value: Node,
}

/// A mapping whose field names have been checked.
pub struct Fields<'a> {
    node: &'a Node,
    entries: &'a [Entry],
    what: &'static str,
}

impl Node {
    pub fn error(&self, cause: impl std::fmt::Display, remedy: impl std::fmt::Display) -> Error {
        self.place.error(cause, remedy)
    }

    pub fn text(&self) -> Result<&str> {
        match &self.value {
            Value::Text(text) if !text.trim().is_empty() => Ok(text),
            Value::Text(_) | Value::Empty => {
                Err(self.error(format!("`{}` is empty", self.field), "give it a value"))
            }
            Value::List(_) | Value::Map(_) => Err(self.error(
                format!("`{}` takes a single value", self.field),
                "give just one, in quotes if it holds brackets, braces or \": \"",
            )),
        }
    }

    pub fn boolean(&self) -> Result<bool> {
        match self.text()?.to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" => Ok(true),
            "false" | "no" | "off" => Ok(false),
            other => Err(self.error(format!("`{}` is {other:?}", self.field), "write true or false")),
        }
    }

    /// What `read` makes of the text. If it makes nothing, the error quotes the text.
    pub fn value<T>(&self, remedy: &str, read: impl FnOnce(&str) -> Option<T>) -> Result<T> {
        let text = self.text()?;
        read(text).ok_or_else(|| self.error(format!("`{}` is {text:?}", self.field), remedy))
    }

    /// The value of the choice that the text names. `what` completes "unknown ...".
    pub fn choice<T: Copy>(&self, what: &str, choices: &[(&str, T)]) -> Result<T> {
        let (text, names) = (self.text()?, || enumerate(choices.iter().map(|(name, _)| name)));
        let chosen = choices.iter().find(|(name, _)| *name == text).map(|&(_, value)| value);
        chosen.ok_or_else(|| self.error(format!("unknown {what} {text:?}"), format!("there are {}", names())))
    }

    pub fn duration(&self) -> Result<Duration> {
        self.value("write a time such as 500ms, 2s or 10m", |text| humantime::parse_duration(text).ok())
    }

    /// A moment in UTC. A day stands for its start.
    pub fn date(&self) -> Result<SystemTime> {
        self.value("write a day or a moment in UTC, such as 2030-01-31 or 2030-01-31T12:00:00Z", |text| {
            let midnight = if text.contains(':') { "" } else { "T00:00:00Z" };
            humantime::parse_rfc3339(&format!("{text}{midnight}")).ok()
        })
    }

    /// The items of a list. Any other value stands for a list of one, and no value for a list of none.
    pub fn list(&self) -> &[Node] {
        match &self.value {
            Value::Empty => &[],
            Value::List(items) => items,
            Value::Text(_) | Value::Map(_) => std::slice::from_ref(self),
        }
    }

    pub fn is_text(&self) -> bool {
        matches!(self.value, Value::Text(_))
    }

    /// The entries of a mapping whose names the author chooses.
    pub fn entries(&self) -> Result<&[Entry]> {
        match &self.value {
            Value::Empty => Ok(&[]),
            Value::Map(entries) => Ok(entries),
            Value::Text(_) | Value::List(_) => {
                Err(self.error(format!("`{}` is not a mapping", self.field), "write `name: value` pairs"))
            }
        }
    }

    /// The fields of `what` ("a rule"), which must all be `known`.
    pub fn fields(&self, what: &'static str, known: &[&str]) -> Result<Fields<'_>> {
        let entries = self.entries().map_err(|_| {
            let remedy = format!("write `field: value` pairs, from {}", enumerate(known));
            self.error(format!("this is not {what}"), remedy)
        })?;
        match entries.iter().find(|entry| !known.contains(&&*entry.name)) {
            Some(Entry { name, place, .. }) => {
                Err(place
                    .error(format!("unknown field {name:?}"), format!("{what} has {}", enumerate(known))))
            }
            None => Ok(Fields { node: self, entries, what }),
        }
    }
}

impl<'a> Fields<'a> {
    pub fn get(&self, name: &str) -> Option<&'a Node> {
        self.entries.iter().find(|entry| &*entry.name == name).map(|entry| &entry.value)
    }

    /// A field that must be there; `meaning` completes "add `name:` with ...".
    pub fn require(&self, name: &str, meaning: &str) -> Result<&'a Node> {
        self.get(name).ok_or_else(|| {
            self.node.error(format!("{} needs `{name}`", self.what), format!("add `{name}:` with {meaning}"))
        })
    }

    /// Reads a field if it is there.
    pub fn optional<T>(&self, name: &str, read: impl FnOnce(&'a Node) -> Result<T>) -> Result<Option<T>> {
        self.get(name).map(read).transpose()
    }

    /// Reads each item of a list, which may be absent.
    pub fn each<T>(&self, name: &str, read: impl FnMut(&'a Node) -> Result<T>) -> Result<Vec<T>> {
        self.get(name).map_or(&[][..], Node::list).iter().map(read).collect()
    }

    /// A switch that is off unless given.
    pub fn flag(&self, name: &str) -> Result<bool> {
        Ok(self.optional(name, Node::boolean)?.unwrap_or(false))
    }

    /// Checks that `version` is there, and is the one that this software reads.
    pub fn version(&self, supported: u32) -> Result<()> {
        let node = self.require("version", &format!("the value {supported}"))?;
        match node.text()? {
            text if text.parse() == Ok(f64::from(supported)) => Ok(()),
            text => Err(node.error(
                format!("unknown version {text:?}"),
                format!("this software reads version {supported}"),
            )),
        }
    }
}
