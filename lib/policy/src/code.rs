//! `code:`, the digests of the files whose code may read a secret.

use std::collections::BTreeSet;

use yaml::{Node, Result};

use crate::Secret;

/// Each is BLAKE2b-256, in lower-case hexadecimal.
pub type Digests = BTreeSet<String>;

pub(crate) fn parse(node: &Node) -> Result<Digests> {
    let remedy = "paste what `spry digest PROGRAM` prints";
    let digest = |node: &Node| match node.text()? {
        text if text.len() == 64 && text.bytes().all(|digit| digit.is_ascii_hexdigit()) => {
            Ok(text.to_ascii_lowercase())
        }
        _ => Err(node.error("bad digest: it is not 64 hexadecimal digits", remedy)),
    };
    match node.list() {
        [] => Err(node.error("`code` is empty", remedy)),
        digests => digests.iter().map(digest).collect(),
    }
}

/// Home is not bound by a list: it runs the program itself.
pub(crate) fn warning(name: &str, secret: &Secret, home: &str) -> Option<String> {
    match (secret.readers.contains(home), secret.code.is_some()) {
        (false, false) if !secret.is_by_calls() => Some(format!(
            "any program that {home} sends may read {name}; add `code:` to it, from `spry digest PROGRAM`"
        )),
        (true, true) => Some(format!("{home} may read {name}, and `code` binds only twins")),
        _ => None,
    }
}
