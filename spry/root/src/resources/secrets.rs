//! The fingerprints of this domain's secret files, and of the values that they had earlier.
//!
//! Files with `format: private-key` are left out: their keys are found by their looks, and their certificates are public.

use std::collections::{HashMap, HashSet, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::SystemTime;

use fingerprint::{Fingerprint, Index, START};
use policy::{Access, Format, Rule};
use rustix::fs::{self, Mode, OFlags};
use spry_common::protocol::Value;
use spry_common::resources::{raw, read_up_to};
use spry_common::{Rules, Version};

/// How many bytes are fingerprinted, in all. A file counts for so many at least.
pub const MOST_BYTES: u64 = 16 << 20;
const LEAST_BYTES: u64 = 128;
/// After so many, fingerprints are lean.
const MOST_SPELT_OUT: u64 = 1 << 20;
/// Samples share this many pieces, each within these bounds. A piece counts for so many bytes.
const PIECES: usize = 1 << 16;
const PIECES_OF_ONE: (usize, usize) = (16, 1 << 12);
const PIECE: u64 = 48;
/// A longer file takes a while to fingerprint, so that is done again only when it matters.
const LONG: u64 = 2 * START as u64;
/// How many hashes are kept of earlier values. The oldest go first.
const MOST_EARLIER: usize = 1 << 17;

#[derive(Default)]
pub struct Secrets {
    present: HashMap<PathBuf, Present>,
    earlier: VecDeque<(PathBuf, Fingerprint)>,
    /// The first file for which there was no room.
    unread: Option<PathBuf>,
    /// Absent after a change, until it is next needed.
    sought: Option<Arc<Sought>>,
    generation: u64,
    /// Those of the last listing.
    rules: Weak<Rules>,
    /// A value has come or gone since they were stored.
    pub is_unstored: bool,
}

struct Present {
    print: Arc<Fingerprint>,
    /// What is kept of that once the file has changed.
    sample: Fingerprint,
    /// How many bytes it counts for.
    bytes: u64,
    /// When the file was read, as what, and its version unless a write could have left that as it was.
    read: SystemTime,
    reading: Reading,
    version: Option<Version>,
}

/// What a rule says of its files' fingerprints.
#[derive(PartialEq)]
struct Reading {
    format: Format,
    fields: Vec<String>,
    is_writable: bool,
    is_sampled: bool,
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

    /// Takes in a whole listing of the secret files. A long one that has been read since `needed` is not read again.
    pub fn learn(&mut self, rules: &Arc<Rules>, files: Vec<(PathBuf, Version)>, needed: SystemTime) {
        let rule_of = |name: &Path| rules.on_host.rule_for_path(raw(name)).filter(|it| rules.is_sought(it));
        let mut files = Vec::from_iter(
            files
                .into_iter()
                .filter_map(|(name, version)| Some((Reading::of(rule_of(&name)?), version, name))),
        );
        files.sort_by_key(|(reading, version, _)| (reading.is_sampled, version.size));
        let most = (PIECES / files.len().max(1)).clamp(PIECES_OF_ONE.0, PIECES_OF_ONE.1);
        let (mut last, mut has_changed) = (std::mem::take(&mut self.present), false);
        let (mut used, mut unread) = (0, None);
        for (reading, version, name) in files {
            let is_sampled = reading.is_sampled;
            let will_do = |it: &Present| {
                it.reading == reading
                    && (it.version == Some(version) || version.size > LONG && it.read > needed)
            };
            let old = last.remove(&name);
            let present = match old {
                Some(old) if will_do(&old) && used + old.bytes <= MOST_BYTES => Ok(Some(old)),
                old => {
                    let new = Present::of(&name, reading, version, most, used);
                    let print = new.as_ref().ok().and_then(Option::as_ref).map(|it| &it.print);
                    if old.as_ref().map(|it| &it.print) != print {
                        self.earlier.extend(old.map(|it| (name.clone(), it.sample)));
                        has_changed = true;
                    }
                    new
                }
            };
            let Ok(present) = present else {
                unread = Some(name).filter(|_| !is_sampled);
                break;
            };
            used += present.as_ref().map_or(0, |it| it.bytes);
            self.present.extend(present.map(|it| (name, it)));
        }
        has_changed |= !last.is_empty() || unread != self.unread;
        self.earlier.extend(last.into_iter().map(|(name, it)| (name, it.sample)));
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
            (self.sought, self.generation, self.is_unstored) = (None, self.generation + 1, true);
        }
    }

    fn trim(&mut self) {
        let present: HashSet<_> = self.present.values().map(|it| &it.sample).collect();
        self.earlier.retain(|(_, print)| !present.contains(print));
        let mut size: usize = self.earlier.iter().map(|(_, print)| print.size()).sum();
        while size > MOST_EARLIER {
            size -= self.earlier.pop_front().map_or(size, |(_, print)| print.size());
        }
    }

    pub fn generation(&self) -> u64 {
        self.generation
    }

    pub fn sought(&mut self) -> Arc<Sought> {
        let sought = self.sought.get_or_insert_with(|| {
            let present = self.present.iter().map(|(name, it)| (name.clone(), it.print.clone()));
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

impl Reading {
    fn of(rule: &Rule) -> Self {
        let Rule { format, write: is_writable, sample_for_copies: is_sampled, .. } = *rule;
        Self { format, fields: rule.fields.clone(), is_writable, is_sampled }
    }
}

struct NoRoom;

impl Present {
    /// `None` if the file cannot be read. A sample has `most` pieces, and other files have `used` so many bytes.
    fn of(
        name: &Path,
        reading: Reading,
        version: Version,
        most: usize,
        used: u64,
    ) -> Result<Option<Self>, NoRoom> {
        let (read, is_settled) = (SystemTime::now(), version.time_to_settle().is_zero());
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let Ok(file) = fs::open(name, flags, Mode::empty()) else { return Ok(None) };
        let part = |offset, length| read_up_to(&file, offset, length).unwrap_or_default();
        let (head, of_sample) = (part(0, version.size.min(LONG) as usize), most as u64 * PIECE);
        let is_sampled = version.size > of_sample && (reading.is_sampled || fingerprint::is_binary(&head));
        let bytes = if is_sampled { of_sample } else { version.size };
        let bytes = if reading.is_writable { 0 } else { bytes }.max(LEAST_BYTES);
        let print = match used + bytes {
            total if total > MOST_BYTES => return Err(NoRoom),
            // A visitor that chose the pieces could spell out a file that it may not read, such as a stray key, from the refusals.
            _ if reading.is_writable => Fingerprint::of_start(&head),
            _ if is_sampled => Fingerprint::of_sample(&head, version.size, most, part),
            total => {
                let make = if total > MOST_SPELT_OUT { Fingerprint::lean } else { Fingerprint::of };
                make(&part(0, version.size as usize), reading.format.into(), &reading.fields)
            }
        };
        let (sample, version) = (print.thinned(most), is_settled.then_some(version));
        Ok(Some(Self { print: print.into(), sample, bytes, read, reading, version }))
    }
}
