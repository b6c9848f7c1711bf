//! Declaring the names of domains and secrets, and referring to them.

use std::collections::BTreeMap;

use yaml::{Entry, Error, Node, enumerate};

/// Names end up in messages, traces and file names.
pub fn new_name(Entry { name, place, .. }: &Entry) -> Result<String, Error> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    if name.len() > 64 || name.starts_with(['.', '-']) || !name.chars().all(allowed) {
        return Err(place.error(
            format!("bad name {name:?}"),
            "use up to 64 ASCII letters, digits and `-_.`, and start with a letter or digit",
        ));
    }
    Ok(name.to_string())
}

pub fn declared<T>(node: &Node, kind: &str, known: &BTreeMap<String, T>) -> Result<String, Error> {
    match node.text()? {
        name if known.contains_key(name) => Ok(name.to_owned()),
        name if known.is_empty() => {
            Err(node.error(format!("unknown {kind} {name:?}"), format!("declare it under `{kind}s:`")))
        }
        name => Err(node.error(
            format!("unknown {kind} {name:?}"),
            format!("this policy has {}", enumerate(known.keys())),
        )),
    }
}
