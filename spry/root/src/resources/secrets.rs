//! The fingerprints of this domain's secret files, and of the values that they had earlier.
//!
//! Files with `format: private-key` are left out: their keys are found by their looks, and their certificates are public.

use std::collections::{HashMap, HashSet, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::SystemTime;

use fingerprint::{Fingerprint, Index};
use policy::{Access, Rule};
use spry_common::protocol::Value;
use spry_common::resources::raw;
use spry_common::{Rules, Version};

use super::prints::{Failure, Print, Reading, Room};

/// Samples share this many pieces, each within these bounds.
const PIECES: usize = 1 << 16;
const PIECES_OF_ONE: (usize, usize) = (16, 1 << 12);
/// How many hashes are kept of earlier values. The oldest go first, but those of a credential, which has this few, go last.
const MOST_EARLIER: usize = 1 << 17;
const FEW: usize = 1 << 8;

#[derive(Default)]
pub struct Secrets {
    present: HashMap<PathBuf, Print>,
    earlier: VecDeque<(PathBuf, Fingerprint)>,
    /// The first file for which there was no room.
    unread: Option<PathBuf>,
    /// Absent after a change other than growth, until it is next needed.
    sought: Option<Arc<Sought>>,
    pub generation: u64,
    /// Those of the last listing, and when that began.
    rules: Weak<Rules>,
    listed: Option<SystemTime>,
    /// A value has come or gone since they were stored.
    pub is_unstored: bool,
}

/// All the fingerprints, as they were at one time.
pub struct Sought {
    pub generation: u64,
    pub names: Vec<PathBuf>,
    /// The first so many are present values.
    pub present: usize,
    pub prints: Vec<Arc<Fingerprint>>,
    pub index: Index,
    /// A secret file that has no fingerprint, so that any file may be a copy.
    pub unread: Option<PathBuf>,
}

impl Secrets {
    /// Whatever was stored is an earlier value, until a file is seen to have it still.
    pub fn stored(values: Vec<Value>) -> Self {
        Self { earlier: values.into_iter().map(|it| (it.name.into(), it.print)).collect(), ..Self::default() }
    }

    pub fn to_store(&self) -> Vec<Value> {
        let present = self.present.iter().map(|(name, it)| (name.clone(), it.sample.clone()));
        self.earlier
            .iter()
            .cloned()
            .chain(present)
            .map(|(name, print)| Value { name: name.into(), print })
            .collect()
    }

    pub fn were_listed_after(&self, rules: &Arc<Rules>, time: SystemTime) -> bool {
        // The clock may have been set back since.
        self.rules.ptr_eq(&Arc::downgrade(rules))
            && self.listed.is_some_and(|it| time < it && it <= SystemTime::now())
    }

    /// Takes in a whole listing of the secret files, unless it has been overtaken by one that `began` later.
    pub fn learn(&mut self, rules: &Arc<Rules>, files: Vec<(PathBuf, Version)>, began: SystemTime) {
        if self.were_listed_after(rules, began) {
            return;
        }
        self.listed = Some(began);
        let rule_of = |name: &Path| rules.on_host.rule_for_path(raw(name)).filter(|it| rules.is_sought(it));
        let mut files = Vec::from_iter(
            files
                .into_iter()
                .filter_map(|(name, version)| Some((Reading::of(rule_of(&name)?), version, name))),
        );
        files.sort_by_key(|(reading, version, _)| (reading.is_sampled, version.size));
        let pieces = (PIECES / files.len().max(1)).clamp(PIECES_OF_ONE.0, PIECES_OF_ONE.1);
        let (mut last, mut has_changed, mut has_grown) = (std::mem::take(&mut self.present), false, false);
        let (mut room, mut unread) = (Room { used: 0, pieces }, None);
        for (reading, version, name) in files {
            let print = match last.remove(&name) {
                Some(old) if old.is_of(&reading, version, room) => Ok(old),
                old => {
                    let new = Print::of(&name, reading, version, room, old.as_ref());
                    match new.as_ref().ok() {
                        new if new.map(|it| &it.whole) == old.as_ref().map(|it| &it.whole) => {}
                        Some(Print { has_grown: true, .. }) => has_grown = true,
                        _ => {
                            self.earlier.extend(old.map(|it| (name.clone(), kept(it))));
                            has_changed = true;
                        }
                    }
                    new
                }
            };
            match print {
                Ok(print) => {
                    room.used += print.bytes;
                    self.present.insert(name, print);
                }
                Err(Failure::Unreadable) => {}
                Err(Failure::NoRoom) => {
                    unread = Some(name);
                    break;
                }
            }
        }
        has_changed |= !last.is_empty() || unread != self.unread;
        self.earlier.extend(last.into_iter().map(|(name, it)| (name, kept(it))));
        self.unread = unread;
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
            self.sought = None;
        }
        if has_changed || has_grown {
            (self.generation, self.is_unstored) = (self.generation + 1, true);
        }
    }

    fn trim(&mut self) {
        let present: HashSet<_> = self.present.values().flat_map(|it| [&it.sample, &it.whole]).collect();
        self.earlier.retain(|(_, print)| !present.contains(print));
        let mut size: usize = self.earlier.iter().map(|(_, print)| print.size()).sum();
        for least in [FEW, 0] {
            self.earlier.retain(|(_, print)| {
                let goes = size > MOST_EARLIER && print.size() > least;
                size -= if goes { print.size() } else { 0 };
                !goes
            });
        }
    }

    /// Adds to an index what the files have gained. That is much quicker than making it again.
    fn catch_up(&self, mut sought: Arc<Sought>) -> Option<Arc<Sought>> {
        if sought.generation != self.generation {
            let Sought { generation, names, present, prints, index, .. } = Arc::get_mut(&mut sought)?;
            for (number, (name, print)) in names.iter().zip(prints).take(*present).enumerate() {
                let now = &self.present.get(name)?.whole;
                index.add(number, now, Some(print));
                *print = now.clone();
            }
            *generation = self.generation;
        }
        Some(sought)
    }

    pub fn sought(&mut self) -> Arc<Sought> {
        self.sought = self.sought.take().and_then(|sought| self.catch_up(sought));
        let sought = self.sought.get_or_insert_with(|| {
            let present = self.present.iter().map(|(name, it)| (name.clone(), it.whole.clone()));
            let earlier = self.earlier.iter().map(|(name, print)| (name.clone(), Arc::new(print.clone())));
            let (names, prints): (_, Vec<_>) = present.chain(earlier).unzip();
            Arc::new(Sought {
                generation: self.generation,
                names,
                present: self.present.len(),
                index: Index::new(prints.iter().map(Arc::as_ref)),
                prints,
                unread: self.unread.clone(),
            })
        });
        sought.clone()
    }
}

/// What is remembered of a file that has changed or gone.
fn kept(print: Print) -> Fingerprint {
    match print.whole.size() {
        size if size <= MOST_EARLIER / 2 => Arc::unwrap_or_clone(print.whole),
        _ => print.whole.thinned(MOST_EARLIER / 16),
    }
}
