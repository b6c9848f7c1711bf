//! Drafting a closed world from what a program used.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};

use crate::trace::{Event, Trace, Use};

impl Trace {
    /// YAML to add to a policy.
    pub fn allowances(&self) -> Result<String> {
        ensure!(
            !self.is_cut,
            "this trace is cut short, so a list would lack what came later; record a shorter run"
        );
        let uses = self.events.iter().filter_map(|it| if let Event::Use(it) = it { Some(it) } else { None });
        let uses = Vec::from_iter(uses);
        let paths = BTreeSet::from_iter(uses.iter().filter_map(|used| used.path.as_deref()));
        let made_up =
            BTreeSet::from_iter(uses.iter().filter(|used| used.new).filter_map(|used| used.path.as_ref()));
        let mut entries = BTreeMap::<_, bool>::new();
        for Use { path, listen, connect, look, write, .. } in &uses {
            let is_on_the_way = |path: &str| {
                let inside = format!("{}/", path.trim_end_matches('/'));
                let next = paths.range(&*inside..).find(|&&other| other != path);
                next.is_some_and(|other| other.starts_with(&inside))
            };
            let entry = match (path, listen, connect) {
                (Some(path), ..) if *look && is_on_the_way(path) => continue,
                (Some(path), ..) if made_up.contains(&path) => {
                    ("path", format!("{}/*", path.rsplit_once('/').unwrap_or_default().0))
                }
                (Some(path), ..) => ("path", path.clone()),
                (_, Some(address), _) => ("listen", address.clone()),
                (.., Some(address)) => ("connect", address.clone()),
                _ => continue,
            };
            *entries.entry(entry).or_default() |= write;
        }
        let mut yaml =
            "# A draft from one run: narrow each `*`, and add what other runs need.\ndefault: deny\nallow:\n"
                .to_owned();
        for ((field, name), write) in entries {
            let (name, write) = (serde_json::to_string(&name)?, if write { ", write: true" } else { "" });
            yaml += &format!("  - {{ {field}: {name}{write} }}\n");
        }
        Ok(yaml)
    }
}
