//! Declaring the names of domains and secrets, and referring to them.

use std::collections::BTreeMap;

use yaml::{Entry, Node, Result, enumerate};

/// Names end up in messages, traces and file names.
pub fn new_name(Entry { name, place, .. }: &Entry) -> Result<String> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    if name.len() > 64 || name.starts_with(['.', '-']) || !name.chars().all(allowed) {
        return Err(place.error(
            format!("bad name {name:?}"),
            "use up to 64 ASCII letters, digits and `-_.`, and start with a letter or digit",
        ));
    }
    Ok(name.to_string())
}

pub fn declared<T>(node: &Node, kind: &str, known: &BTreeMap<String, T>) -> Result<String> {
    let name = node.text()?;
    let remedy = match known.is_empty() {
        _ if known.contains_key(name) => return Ok(name.to_owned()),
        true => format!("declare it under `{kind}s:`"),
        false => format!("this policy has {}", enumerate(known.keys())),
    };
    Err(node.error(format!("unknown {kind} {name:?}"), remedy))
}
