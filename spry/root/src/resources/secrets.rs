//! The fingerprints of this domain's secret files, and of the values that they had earlier.
//!
//! Files with `format: private-key` are left out: their keys are found by their looks, and their certificates are public.

use std::collections::{HashMap, HashSet, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use fingerprint::{Fingerprint, Index};
use policy::{Access, Format, Rule};
use rustix::fs::{self, Mode, OFlags};
use spry_common::protocol::Value;
use spry_common::resources::{raw, read_up_to};
use spry_common::{Rules, Version};

/// The smallest files come first.
const MOST_FILES: usize = 1 << 14;
/// The files share this many pieces, each within these bounds.
const PIECES: usize = 1 << 16;
const PIECES_OF_ONE: (usize, usize) = (16, 1 << 12);
/// How much of a file is read for each piece that it may have.
const BYTES_FOR_A_PIECE: usize = 256;
/// How many hashes are kept of earlier values. The oldest go first.
const MOST_EARLIER: usize = 1 << 17;

#[derive(Default)]
pub struct Secrets {
    present: HashMap<PathBuf, Present>,
    earlier: VecDeque<(PathBuf, Fingerprint)>,
    /// Absent after a change, until it is next needed.
    sought: Option<Arc<Sought>>,
    generation: u64,
    /// Those of the last listing.
    rules: Weak<Rules>,
    /// A value has come or gone since they were stored.
    pub is_unstored: bool,
}

struct Present {
    print: Fingerprint,
    /// What that was made from. It is absent while a write could leave the version as it is.
    source: Option<(Version, Format, Vec<String>, bool)>,
}

/// All the fingerprints, as they were at one time.
pub struct Sought {
    pub generation: u64,
    pub names: Vec<PathBuf>,
    /// The first so many are present values.
    pub present: usize,
    pub prints: Vec<Fingerprint>,
    pub index: Index,
}

impl Secrets {
    /// Whatever was stored is an earlier value, until a file is seen to have it still.
    pub fn stored(values: Vec<Value>) -> Self {
        Self { earlier: values.into_iter().map(|it| (it.name.into(), it.print)).collect(), ..Self::default() }
    }

    pub fn to_store(&self) -> Vec<Value> {
        let present = self.present.iter().map(|(name, it)| (name.clone(), it.print.clone()));
        self.earlier
            .iter()
            .cloned()
            .chain(present)
            .map(|(name, print)| Value { name: name.into(), print })
            .collect()
    }

    /// Takes in a whole listing of the secret files.
    pub fn learn(&mut self, rules: &Arc<Rules>, mut files: Vec<(PathBuf, Version)>) {
        files.sort_by_key(|(_, version)| version.size);
        files.truncate(MOST_FILES);
        let most = (PIECES / files.len().max(1)).clamp(PIECES_OF_ONE.0, PIECES_OF_ONE.1);
        let rule_of = |name: &Path| rules.on_host.rule_for_path(raw(name)).filter(|it| rules.is_sought(it));
        let (mut last, mut has_changed) = (std::mem::take(&mut self.present), false);
        for (name, version) in files {
            let Some(rule) = rule_of(&name) else { continue };
            let source = Some((version, rule.format, rule.fields.clone(), rule.write));
            if last.get(&name).is_some_and(|it| it.source == source) {
                self.present.extend(last.remove_entry(&name));
                continue;
            }
            let source = source.filter(|_| version.time_to_settle().is_zero());
            let Some(print) = fingerprint(&name, rule, version, most) else { continue };
            if last.get(&name).is_some_and(|it| it.print == print) {
                last.remove(&name);
            } else {
                has_changed = true;
            }
            self.present.insert(name, Present { print, source });
        }
        has_changed |= !last.is_empty();
        self.earlier.extend(last.into_iter().map(|(name, it)| (name, it.print)));
        if !std::mem::replace(&mut self.rules, Arc::downgrade(rules)).ptr_eq(&self.rules) {
            // A file that the policy has made public is so with all its past.
            let is_open = |rule: &Rule| rule.secret.is_none() && rule.access != Access::Deny;
            let count = self.earlier.len();
            self.earlier.retain(|(name, _)| {
                !(rules.on_host.rule_for_path(raw(name)).is_some_and(is_open) && name.exists())
            });
            has_changed |= self.earlier.len() != count;
        }
        if has_changed {
            self.trim();
            (self.sought, self.generation, self.is_unstored) = (None, self.generation + 1, true);
        }
    }

    fn trim(&mut self) {
        let present: HashSet<_> = self.present.values().map(|it| &it.print).collect();
        self.earlier.retain(|(_, print)| !present.contains(print));
        let mut size: usize = self.earlier.iter().map(|(_, print)| print.size()).sum();
        while size > MOST_EARLIER {
            size -= self.earlier.pop_front().map_or(size, |(_, print)| print.size());
        }
    }

    pub fn sought(&mut self) -> Arc<Sought> {
        let sought = self.sought.get_or_insert_with(|| {
            let present = self.present.iter().map(|(name, it)| (name.clone(), it.print.clone()));
            let (names, prints): (_, Vec<_>) = present.chain(self.earlier.iter().cloned()).unzip();
            Arc::new(Sought {
                generation: self.generation,
                names,
                present: self.present.len(),
                index: Index::new(prints.iter()),
                prints,
            })
        });
        sought.clone()
    }
}

fn fingerprint(name: &Path, rule: &Rule, version: Version, most: usize) -> Option<Fingerprint> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = fs::open(name, flags, Mode::empty()).ok()?;
    let bytes = read_up_to(&file, 0, (version.size as usize).min(most * BYTES_FOR_A_PIECE)).ok()?;
    let print = Fingerprint::of(&bytes, rule.format.into(), &rule.fields, most);
    // A visitor that chose the pieces could spell out a file that it may not read, such as a stray key, from the refusals.
    Some(if rule.write { print.whole_only() } else { print })
}
