//! `include:`, which spreads a policy over files, so that each host need hold only those that concern it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use yaml::{Fields, Node, Result};

use crate::{Glob, Sources};

/// An included file.
pub struct Part {
    pub root: Node,
    /// Its directory, from the policy's. Empty if they are the same.
    pub folder: PathBuf,
}

/// Reads every file that a policy includes.
pub fn parts(policy: &Fields, sources: &Sources) -> Result<Vec<Part>> {
    let (mut parts, mut seen) = (Vec::new(), BTreeSet::new());
    for node in policy.get("include").map_or(&[][..], Node::list) {
        for name in names(node, sources)? {
            let path = sources.directory().join(&name);
            let Some(real) = sources.real_path(&path) else {
                let cause = format!("there is no file {}", path.display());
                return Err(node.error(cause, "give its path from the policy's directory"));
            };
            if !seen.insert(real) {
                return Err(node.error(format!("{} is included twice", path.display()), "name it once"));
            }
            let folder = name.parent().unwrap_or(Path::new("")).to_owned();
            parts.push(Part { root: sources.yaml(&path)?, folder });
        }
    }
    Ok(parts)
}

/// The files that one item stands for, in order. As in a shell, `*` passes over hidden ones.
fn names(node: &Node, sources: &Sources) -> Result<Vec<PathBuf>> {
    let text = node.text()?.trim_start_matches("./");
    if !text.contains('*') {
        return Ok(vec![text.into()]);
    }
    let (folder, last) = text.split_at(text.rfind('/').map_or(0, |slash| slash + 1));
    let bad = |remedy| node.error(format!("bad pattern {text:?}"), remedy);
    if folder.contains('*') || last.contains("**") {
        return Err(bad("use * in the file's own name only"));
    }
    let pattern = Glob::try_from(format!("/{last}")).map_err(bad)?;
    let place = Path::new(".").join(sources.directory()).join(folder);
    let mut files = sources.list(&place).map_err(|error| {
        node.error(format!("cannot list {text}: {error}"), "give its path from the policy's directory")
    })?;
    files.retain(|file| {
        let file = file.as_os_str().as_encoded_bytes();
        !file.starts_with(b".") && pattern.matches(&[b"/", file].concat())
    });
    if files.is_empty() {
        // Going on without their rules would leave their secrets unlabelled.
        return Err(node.error(format!("no file matches {text}"), "add one, or remove the pattern"));
    }
    files.sort();
    Ok(files.into_iter().map(|file| Path::new(folder).join(file)).collect())
}
