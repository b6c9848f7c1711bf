//! Keeping a program's arguments and environment, which often hold credentials, from its twins.
//!
//! They have no label, so at home they cost nothing and may go anywhere. Programs copy them, so at each move home
//! searches what it is about to send, and the copies become holes, like a secret of home's. A twin that computes with
//! one goes home. If it keeps having to go straight back, the program is using the string together with a peer's
//! secret, and the part that it uses travels from then on. So does a part that a twin asks for where it cannot leave.

mod search;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use policy::View;
use taint::regs;

pub use self::search::Public;
use self::search::{Copy, Part, Strings, WINDOW};
use crate::loader::Program;
use crate::memory::mappings::Watch;
use crate::memory::{Memory, READ_WRITE, watch};
use crate::platform::sys::{Sys, extent, overlap, subtract};

/// How often a twin comes home for one part of a string, with no system call or native code in between.
const MOST_TRIPS: u32 = 4;
/// What is left of a copy travels if it is shorter.
const LEAST_KEPT: usize = 4;
/// Of one part of a string. Any more are likely to be data that it happens to match.
const MOST_COPIES: usize = 64;
/// How much memory is searched at once.
const STRIDE: u64 = 1 << 20;
/// Settings that libraries read wherever they run, and that hold no credential. A final `_` marks a prefix.
const SETTINGS: &str = "PATH HOME PWD SHELL TERM TMPDIR TZ LANG LANGUAGE LC_ LD_ OPENSSL_ GLIBC_TUNABLES";

#[derive(Default)]
pub struct Withheld {
    /// The variables' values, and from `first_argument` on the arguments. One that names a file is emptied.
    texts: Vec<Vec<u8>>,
    first_argument: usize,
    /// The same as of the latest planting. Many a process never moves, so it waits until one does.
    strings: Option<Strings>,
    /// Ascending and disjoint.
    copies: Vec<Copy>,
    trips: BTreeMap<Part, u32>,
    /// The parts that travel, because a twin has needed them.
    given: BTreeSet<Part>,
    /// The latest visit ended for want of one.
    pub was_needed: bool,
}

impl Withheld {
    /// A secret variable is left out, since it has a label. So is a path that a rule names, which its owner is sent.
    pub fn of(program: &Program, view: &View) -> Withheld {
        let variables = program.environment.iter().filter(|entry| view.secret_variable(entry).is_none());
        let values = variables.filter_map(|entry| {
            let (name, value) = entry.split_at(memchr::memchr(b'=', entry)?);
            (!is_setting(name)).then_some(&value[1..])
        });
        let arguments = program.arguments.iter().skip(1).map(Vec::as_slice);
        let is_kept = |text: &&[u8]| {
            text.len() >= WINDOW
                && *text != program.name
                && !(text.starts_with(b"/") && view.rule_for_path(text).is_some())
        };
        let mut texts = Vec::from_iter(values.filter(is_kept).map(Vec::from));
        let first_argument = texts.len();
        texts.extend(arguments.filter(is_kept).map(Vec::from));
        Withheld { texts, first_argument, ..Withheld::default() }
    }

    /// An argument that is the end of this path is a file's name, and no credential.
    pub fn note_opened(&mut self, path: &[u8]) {
        let names_it = |text: &&mut Vec<u8>| {
            path.strip_suffix(&text[..]).is_some_and(|start| matches!(start.last(), None | Some(b'/')))
        };
        self.texts[self.first_argument..].iter_mut().filter(names_it).for_each(Vec::clear);
    }

    pub fn is_empty(&self) -> bool {
        self.texts.iter().all(Vec::is_empty)
    }

    /// Before planting a twin: all private memory that is writable and has contents, the first stack first.
    pub fn all_memory(&mut self, memory: &Memory) -> Sys<Vec<Range<u64>>> {
        // No credential happens to name a file.
        let is_file =
            |string: &&mut Vec<u8>| string.starts_with(b"/") && rustix::fs::lstat(&***string).is_ok();
        self.texts.iter_mut().filter(is_file).for_each(Vec::clear);
        self.strings = (!self.is_empty()).then(|| Strings::new(self.texts.clone()));
        let mut mappings = Vec::from_iter(memory.mappings.iter().filter(|_| self.is_searching()));
        mappings.retain(|(_, mapping)| mapping.watch != Watch::NeverWritable && mapping.allows(READ_WRITE));
        mappings.sort_by_key(|(range, _)| overlap(range, &memory.first_stack).is_none());
        let used = mappings.into_iter().map(|(range, _)| watch::populated(range)).collect::<Sys<Vec<_>>>()?;
        let strides = |all: Range<u64>| {
            all.clone().step_by(STRIDE as usize).map(move |it| it..all.end.min(it + STRIDE))
        };
        Ok(used.into_iter().flatten().flat_map(strides).collect())
    }

    pub fn is_searching(&self) -> bool {
        self.strings.is_some()
    }

    /// Keeps what is left of the known copies, and adds those in the registers and in some stretches of memory.
    pub fn search(&mut self, public: &Public, stretches: Vec<Range<u64>>) {
        let Some(strings) = &self.strings else { return self.copies.clear() };
        let mut copies = Vec::from_iter(self.copies.iter().flat_map(|copy| self.remains(public, copy)));
        let is_whole = |it: &&Copy| it.part() == (it.index, 0, strings.texts[it.index].len());
        let whole = Vec::from_iter(copies.iter().filter(is_whole).map(|copy| copy.places.clone()));
        let (mut searched, mut new) = (0, BTreeMap::<Part, BTreeSet<u64>>::new());
        for mut stretch in [regs::GPRS, regs::VECTORS].into_iter().chain(stretches) {
            // A window may begin in the stretch before.
            if std::mem::replace(&mut searched, stretch.end) == stretch.start {
                stretch.start -= WINDOW as u64;
            }
            let passed = whole.partition_point(|copy| copy.end <= stretch.start);
            let known = whole[passed..].iter().map_while(|copy| overlap(copy, &stretch));
            for part in subtract(stretch.clone(), known) {
                strings.find(public, &part, |copy| {
                    let same = copies.iter().filter(|it| it.part() == copy.part()).map(|it| it.base);
                    let bases = new.entry(copy.part()).or_insert_with(|| same.collect());
                    if bases.len() < MOST_COPIES && bases.insert(copy.base) {
                        copies.push(copy);
                    }
                });
            }
        }
        // Where two overlap, the longer is kept.
        copies.sort_by_key(|copy| (copy.places.start, std::cmp::Reverse(copy.places.end)));
        copies.dedup_by(|next, last| {
            next.places.start = next.places.start.max(last.places.end);
            next.places.is_empty()
        });
        copies.retain(|copy| !self.travels(copy.part()));
        self.copies = copies;
    }

    fn travels(&self, (index, start, end): Part) -> bool {
        self.texts[index].is_empty()
            || self.given.range((index, 0, 0)..=(index, start, usize::MAX)).any(|given| end <= given.2)
    }

    /// What a copy held. Its string is no longer known if it has turned out to name a file.
    fn text_of(&self, copy: &Copy) -> &[u8] {
        let (index, start, end) = copy.part();
        self.texts[index].get(start..end).unwrap_or_default()
    }

    /// A program changes a part of a copy when it frees it or splits it into words.
    fn remains(&self, public: &Public, copy: &Copy) -> Vec<Copy> {
        let (text, bytes) = (self.text_of(copy), public.bytes(&copy.places));
        if text == bytes {
            return vec![copy.clone()];
        }
        let pairs = copy.places.clone().zip(bytes.iter().zip(text));
        let same = Vec::from_iter(pairs.filter(|(_, (now, then))| now == then).map(|(place, _)| place));
        // Other data often matches a few bytes.
        let stretches = same.chunk_by(|place, next| place + 1 == *next).filter(|it| it.len() >= LEAST_KEPT);
        stretches.map(|it| Copy { places: extent(it[0], it.len() as u64), ..*copy }).collect()
    }

    /// The places that are to be holes, ascending, as of the last search. A system call is using the `busy` ones.
    pub fn holes(&self, memory: &Memory, busy: &[Range<u64>]) -> Vec<Range<u64>> {
        let is_free = |places: &Range<u64>| {
            !memory.is_shared(places)
                && memory.heap_at(places).is_none_or(|heap| !memory.heaps[heap].is_here())
                && busy.iter().all(|buffer| overlap(buffer, places).is_none())
        };
        self.copies.iter().map(|copy| copy.places.clone()).filter(is_free).collect()
    }

    /// Adds the copies that a twin has made of holes, each given by its source and its new places.
    pub fn follow(&mut self, moved: impl Iterator<Item = (u64, Range<u64>)>) {
        let new = moved.filter_map(|(source, places)| {
            let old = self.copies.iter().find(|copy| copy.places.contains(&source))?;
            Some(Copy { base: old.base.wrapping_add(places.start).wrapping_sub(source), places, ..*old })
        });
        let new =
            Vec::from_iter(new.take((MOST_COPIES * self.texts.len()).saturating_sub(self.copies.len())));
        if !new.is_empty() {
            let rest = |old: &Copy| {
                let parts = subtract(old.places.clone(), new.iter().map(|copy| copy.places.clone()));
                Vec::from_iter(parts.into_iter().map(|places| Copy { places, ..*old }))
            };
            self.copies = self.copies.iter().flat_map(rest).chain(new.iter().cloned()).collect();
            self.copies.sort_by_key(|copy| copy.places.start);
        }
    }

    fn parts_at(&self, places: &[u64]) -> BTreeSet<Part> {
        let has_one = |copy: &&Copy| places.iter().any(|place| copy.places.contains(place));
        self.copies.iter().filter(has_one).map(Copy::part).collect()
    }

    /// A twin has come home for the holes from these places, if any. Once that keeps happening, their parts travel.
    pub fn note_needs(&mut self, places: &[u64]) {
        let needed = self.parts_at(places);
        self.was_needed = !needed.is_empty();
        for part in needed {
            let trips = self.trips.entry(part).or_default();
            *trips += 1;
            self.given.extend((*trips == MOST_TRIPS).then_some(part));
        }
    }

    /// A twin cannot leave, and needs the holes from these places. Gives the place and bytes of each copy of their parts,
    /// which travel from now on.
    pub fn give(&mut self, places: &[u64]) -> impl Iterator<Item = (u64, &[u8])> {
        self.given.extend(self.parts_at(places));
        let given = self.copies.iter().filter(|copy| self.travels(copy.part()));
        given.map(|copy| (copy.places.start, self.text_of(copy)))
    }

    /// The program has work at home, and has not merely come for a string.
    pub fn note_progress(&mut self) {
        self.trips.clear();
    }
}

fn is_setting(name: &[u8]) -> bool {
    let fits = |setting: &[u8]| name == setting || setting.ends_with(b"_") && name.starts_with(setting);
    SETTINGS.split(' ').map(str::as_bytes).any(fits)
}
