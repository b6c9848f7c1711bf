//! Knows the files of secret, guarded and denied rules by inode, and so under every name that they have or get.
//!
//! The root process lists those files. While they are few, it does so again for each question. Otherwise a thread
//! keeps the list fresh, and a question waits for a new one only if its file may just have gained a name. The list
//! also keeps the names that files have lost, since to rename a secret file is not to publish it. A denied name
//! that a file had only while it was being written is not kept.
//!
//! The main process stores the list for the next Spry, and the values of the secret files too. Take `store` before the others.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant, SystemTime};

use policy::{Access, Rule, View};
use rustix::time::{ClockId, clock_gettime};
use spry_common::protocol::{Connection, Remembered, Store};
use spry_common::resources::{Failure, Identity, ProtectedNames, Result, bytes, identity, inode, moved, raw};
use spry_common::{Current, Locked, Rules, Version};
use wire::local::{Inode, Reply};

use super::privilege::RootCaller;
use super::secrets::{Secrets, Sought};

/// Up to this many directory entries are listed for each question.
const FEW: usize = 128;
/// How long a question may wait for a list. The main process gives up a root process that is silent for long.
const MAX_WAIT: Duration = Duration::from_secs(3);
/// The thread rests for this long at least, and for so many times as long as it has listed.
const REST: (Duration, u32) = (Duration::from_secs(1), 100);
/// How many lost names are kept. The oldest go first.
const MOST_LOST: usize = 1 << 16;
/// The device of a file that only an earlier Spry has listed. Its number and time of birth tell it well enough.
const ANY_DEVICE: u64 = u64::MAX;

#[derive(Default)]
pub struct Inodes {
    known: Mutex<Known>,
    secrets: Mutex<Secrets>,
    /// Absent in a trial, and if the stored list could not be read, so that it is not replaced.
    store: Option<Mutex<Connection>>,
    /// Why it could not be read.
    fault: Option<String>,
}

#[derive(Default)]
struct Known {
    /// Each name that a file has had, and when the last listing to find it began.
    names: BTreeMap<(Identity, PathBuf), i64>,
    /// The devices that those files are on, each with the mounts through which the rules reach it.
    mounts: HashSet<(u64, u64)>,
    /// The rules that were last listed, and whether their files are more than a few.
    rules: Weak<Rules>,
    is_large: bool,
    /// When the last whole listing under those rules began.
    listed: Option<i64>,
    /// How long that took, without reading the files.
    took: Duration,
    /// A name has come or gone since the list was stored.
    is_unstored: bool,
}

/// One pass over the protected files.
#[derive(Default)]
struct Listing {
    names: Vec<(Identity, PathBuf)>,
    mounts: HashSet<(u64, u64)>,
    /// Those whose copies are looked for.
    sought: Vec<(PathBuf, Version)>,
    entries: usize,
}

impl Inodes {
    /// Keeps listing, so that a file is known before it is moved, until the result is dropped.
    pub fn watch(rules: Arc<Current>, store: Option<Connection>) -> std::io::Result<Arc<Self>> {
        let inodes = Arc::new(store.map(Self::load).unwrap_or_default());
        let watched = Arc::downgrade(&inodes);
        std::thread::Builder::new().spawn(move || {
            while let Some(inodes) = watched.upgrade() {
                let listed = rules.get();
                inodes.list(&listed, |_| true);
                let end = Instant::now() + inodes.known.locked().took * REST.1;
                inodes.save();
                drop(inodes);
                std::thread::sleep(REST.0);
                while Instant::now() < end && Arc::ptr_eq(&listed, &rules.get()) {
                    std::thread::sleep(REST.0);
                }
            }
        })?;
        Ok(inodes)
    }

    fn load(store: Connection) -> Self {
        let entry = |Remembered { number, born, seen, name }| {
            (((ANY_DEVICE, number, born), OsStr::from_bytes(&name).into()), seen)
        };
        match store.receive::<(Vec<_>, _)>() {
            Ok(((names, values), _)) => {
                let known = Known { names: names.into_iter().map(entry).collect(), ..Known::default() };
                let secrets = Secrets::stored(values).into();
                Self { known: known.into(), secrets, store: Some(store.into()), fault: None }
            }
            Err(error) => Self { fault: Some(error.to_string()), ..Self::default() },
        }
    }

    /// Stores each list that has changed, or could not be stored before. The main process reports a failure. Nothing is
    /// refused for it, since the lists in memory are whole.
    fn save(&self) {
        let Some(store) = self.store.as_ref().map(Locked::locked) else { return };
        if std::mem::take(&mut self.known.locked().is_unstored) {
            let names = Vec::from_iter(self.known.locked().names.iter().map(
                |(&((_, number, born), ref name), &seen)| Remembered {
                    number,
                    born,
                    seen,
                    name: raw(name).into(),
                },
            ));
            let has_failed = store.ask::<()>(Store::Names(names), None).is_err();
            self.known.locked().is_unstored |= has_failed;
        }
        if std::mem::take(&mut self.secrets.locked().is_unstored) {
            let values = self.secrets.locked().to_store();
            let has_failed = store.ask::<()>(Store::Values(values), None).is_err();
            self.secrets.locked().is_unstored |= has_failed;
        }
    }

    /// Brings the stored list up to date, as far as there is time.
    pub fn remember(&self, rules: &Arc<Rules>) {
        let deadline = Instant::now() + MAX_WAIT;
        self.list(rules, |_| Instant::now() < deadline);
        self.save();
    }

    /// Refuses if the stored list could not be read, since any file may then be a secret one that is forgotten.
    pub fn check_store(&self, view: &View) -> Result<()> {
        let hides = || view.rules.iter().any(|rule| view.serves(rule) && rule.protects());
        match self.fault.as_ref().filter(|_| hides()) {
            Some(fault) => Err(Failure::Refused(format!("{}'s Spry {fault}", view.domain))),
            None => Ok(()),
        }
    }

    pub fn generation(&self) -> u64 {
        self.secrets.locked().generation
    }

    /// The secrets that could be in bytes which were there by the time `written`. `None` if they are too many to list now.
    pub fn sought_in(&self, rules: &Arc<Rules>, written: SystemTime) -> Option<Arc<Sought>> {
        if !self.list_if_few(rules) && !self.secrets.locked().were_listed_after(rules, written) {
            let (mut listing, began, deadline) =
                (Listing::default(), SystemTime::now(), Instant::now() + MAX_WAIT);
            listing.add_rules(rules, |rule| rules.is_sought(rule), &|_| Instant::now() < deadline)?;
            self.secrets.locked().learn(rules, listing.sought, began);
        }
        Some(self.secrets.locked().sought())
    }

    /// Says whether the files were few enough to list.
    fn list_if_few(&self, rules: &Arc<Rules>) -> bool {
        let is_large = Some(self.known.locked()).is_some_and(|known| known.is_for(rules) && known.is_large);
        !is_large && self.list(rules, |entries| entries <= FEW)
    }

    /// Lists for as long as `may_go_on` allows, given the count of entries. Says whether that was to the end.
    fn list(&self, rules: &Arc<Rules>, may_go_on: impl Fn(usize) -> bool) -> bool {
        // Files are stamped by this clock.
        let now = clock_gettime(ClockId::RealtimeCoarse);
        let began = now.tv_sec * 1_000_000_000 + now.tv_nsec;
        let (mut listing, start) = (Listing::default(), SystemTime::now());
        let is_whole = listing.add_rules(rules, Rule::protects, &may_go_on).is_some();
        let took = start.elapsed().unwrap_or_default();
        if is_whole {
            self.secrets.locked().learn(rules, listing.sought, start);
        }

        let mut known = self.known.locked();
        if !known.is_for(rules) {
            (known.rules, known.listed) = (Arc::downgrade(rules), None);
        }
        let previous = known.listed;
        if is_whole {
            (known.listed, known.took) = (Some(began), took);
            known.mounts.clear();
        }
        known.is_large = listing.entries > FEW;
        known.mounts.extend(listing.mounts);
        let found = listing.names.len();
        for ((device, number, born), name) in listing.names {
            let mut key = ((ANY_DEVICE, number, born), name);
            let was_stored = known.names.remove(&key).is_some();
            key.0.0 = device;
            known.is_unstored |= known.names.insert(key, began).is_none() && !was_stored;
        }
        let count = known.names.len();
        if is_whole && previous != Some(began) {
            // A name that has just been lost is judged now, since the file may be renamed again.
            known.names.retain(|(file, name), time| {
                Some(*time) != previous || !was_temporary(&rules.on_host, name, *file)
            });
        }
        if is_whole && known.names.len() > found + MOST_LOST {
            let mut times = Vec::from_iter(known.names.values().copied());
            let cut = times.len() - found - MOST_LOST / 2;
            let oldest = *times.select_nth_unstable(cut).1;
            known.names.retain(|_, time| *time >= oldest);
        }
        known.is_unstored |= known.names.len() != count;
        is_whole
    }

    pub fn names_of(&self, rules: &Arc<Rules>, file: &Inode) -> Result<ProtectedNames> {
        if !self.list_if_few(rules) && self.known.locked().may_lack(file) {
            let deadline = Instant::now() + MAX_WAIT;
            if !self.list(rules, |_| Instant::now() < deadline) {
                return Err(Failure::Refused(format!(
                    "the file has other names, and {} has too many secret, guarded or denied files to search \
                     for them now; try again, or narrow the wildcards of those rules",
                    rules.named.domain
                )));
            }
        }
        let this = identity(file);
        let known = self.known.locked();
        let names = Vec::from_iter([this, (ANY_DEVICE, this.1, this.2)].into_iter().flat_map(|file| {
            let from_here = known.names.range((file, PathBuf::new())..).map(|(key, _)| key);
            from_here.take_while(move |key| key.0 == file).map(|key| key.1.clone())
        }));
        drop(known);
        let (present, mut lost): (Vec<_>, Vec<_>) = names.into_iter().partition(|name| leads_to(name, this));
        lost.retain(|name| !was_temporary(&rules.on_host, name, this));
        Ok((present, lost))
    }
}

impl Known {
    fn is_for(&self, rules: &Arc<Rules>) -> bool {
        std::ptr::eq(self.rules.as_ptr(), Arc::as_ptr(rules))
    }

    /// Whether a hard link or a bind mount may have given a file a protected name since the last listing.
    fn may_lack(&self, file: &Inode) -> bool {
        let is_shared =
            |&(device, mount): &(u64, u64)| device == file.device && (file.links > 1 || mount != file.mount);
        self.listed.is_none_or(|listed| file.changed >= listed) && self.mounts.iter().any(is_shared)
    }
}

impl Listing {
    fn add_rules(
        &mut self,
        rules: &Rules,
        is_listed: impl Fn(&Rule) -> bool,
        may_go_on: &dyn Fn(usize) -> bool,
    ) -> Option<()> {
        let view = &rules.on_host;
        let protected = view.rules.iter().filter(|rule| view.serves(rule) && is_listed(rule));
        let mut directories = Vec::new();
        for (rule, glob) in protected.filter_map(|rule| Some((rule, rule.path()?))) {
            let start = PathBuf::from(if glob.fixed_part().is_empty() { "/" } else { glob.fixed_part() });
            self.entries += 1;
            directories.extend(self.add(rules, rule, start, true).map(|directory| (rule, glob, directory)));
        }
        while let Some((rule, glob, directory)) = directories.pop() {
            for entry in std::fs::read_dir(directory).into_iter().flatten().map_while(std::io::Result::ok) {
                self.entries += 1;
                may_go_on(self.entries).then_some(())?;
                let (path, Ok(kind)) = (entry.path(), entry.file_type()) else { continue };
                if !kind.is_dir() && !kind.is_symlink() && !glob.matches(raw(&path)) {
                    continue;
                }
                // A secret rule gives whatever its names lead to. Under `**`, links could lead round in circles.
                let is_endless = || glob.as_str().contains("**") && path.is_dir();
                let follow = kind.is_symlink() && !rule.labels().is_empty() && !is_endless();
                directories
                    .extend(self.add(rules, rule, path, follow).map(|directory| (rule, glob, directory)));
            }
        }
        Some(())
    }

    /// Notes a file that the pattern matches, or returns a directory in which it may match some.
    fn add(&mut self, rules: &Rules, rule: &Rule, path: PathBuf, follow: bool) -> Option<PathBuf> {
        let (glob, file) = (rule.path()?, inode(&path, follow)?);
        let is_match = file.is_regular() && glob.matches(raw(&path));
        let is_kernels = path == Path::new("/proc") || path == Path::new("/sys");
        let is_way =
            file.is_directory() && glob.may_match_inside(raw(&path).strip_suffix(b"/").unwrap_or(raw(&path)));
        if is_match || is_way {
            self.mounts.insert((file.device, file.mount));
        }
        if is_match {
            let stat = rules.is_sought(rule).then(|| rustix::fs::stat(&path).ok()).flatten();
            self.sought.extend(stat.map(|stat| (path.clone(), Version::from_stat(&stat))));
            self.names.push((identity(&file), path));
            return None;
        }
        (is_way && !is_kernels).then_some(path)
    }
}

impl RootCaller<'_> {
    /// For a file at home that a program has named by no rule. The data is a protected name of it, if it has one.
    pub(super) fn identify(self, file: &Inode) -> Result<Reply> {
        if self.visitor {
            return Err(rustix::io::Errno::NOSYS.into());
        }
        let (present, lost) = self.protected_names(file)?;
        let is_guarded = |name: &&PathBuf| self.guards().any(|(glob, _)| glob.matches(raw(name)));
        let hidden = self.hiding_rules(&present).next().map(|(name, _)| name);
        if let (None, Some((name, rule))) = (hidden, self.hiding_rules(&lost).next()) {
            return Err(Failure::Refused(moved(name, rule)));
        }
        Ok(bytes(hidden.or(present.iter().find(is_guarded)).map_or(Vec::new(), |name| raw(name).to_vec())))
    }
}

/// Whether a file has lost a name that was denied just for being a temporary one: `.NAME.Ab12Cd`, as rsync writes
/// before it renames to `NAME`, or one with `.tmp` in it.
fn was_temporary(view: &View, name: &Path, file: Identity) -> bool {
    let last = name.file_name().unwrap_or_default().as_bytes();
    let stem = Path::new(OsStr::from_bytes(last.strip_prefix(b".").unwrap_or_default())).file_stem();
    let lasting = match stem.map(|stem| name.with_file_name(stem)).filter(|it| leads_to(it, file)) {
        Some(lasting) if lasting.file_name().is_some_and(|it| it.len() + 1 < last.len()) => lasting,
        // Its new name is unknown, so a plain name in the same directory stands for it.
        _ if last.windows(4).any(|part| part == b".tmp") => name.with_file_name("_"),
        _ => return false,
    };
    let rule = |name: &Path| view.rule_for_path(raw(name));
    rule(name).is_some_and(|rule| rule.labels().is_empty() && rule.access == Access::Deny)
        && rule(&lasting).is_none_or(|rule| rule.labels().is_empty() && rule.access != Access::Deny)
        && !leads_to(name, file)
}

fn leads_to(name: &Path, file: Identity) -> bool {
    inode(name, true).is_some_and(|it| identity(&it) == file)
}
