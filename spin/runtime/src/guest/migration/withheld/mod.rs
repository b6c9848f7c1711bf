//! Keeping a program's arguments and environment, which often hold credentials, from its twins.
//!
//! They have no label, so at home they cost nothing and may go anywhere. Programs copy them, so at each move home
//! searches what it is about to send, and the copies become holes, like a secret of home's. A twin that computes with
//! one goes home. If it keeps having to go straight back, the program is using the string together with a peer's
//! secret, and that one string travels from then on.

mod search;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use policy::View;
use taint::regs;

pub use self::search::Public;
use self::search::{Copy, Strings, WINDOW, resident};
use crate::loader::Program;
use crate::memory::mappings::Watch;
use crate::memory::{Memory, READ_WRITE};
use crate::platform::sys::{extent, overlap, subtract};

/// How often a twin comes home for one string, with no system call or native code in between.
const MOST_TRIPS: u32 = 4;
/// What is left of a copy travels if it is shorter.
const LEAST_KEPT: usize = 4;
/// For one string, and as many pieces. Any more are likely to be data that it happens to match.
const MOST_COPIES: usize = 64;
/// Settings that libraries read wherever they run, and that hold no credential. A final `_` marks a prefix.
const SETTINGS: &str = "PATH HOME PWD SHELL TERM TMPDIR TZ LANG LANGUAGE LC_ LD_ OPENSSL_ GLIBC_TUNABLES";

#[derive(Default)]
pub struct Withheld {
    /// The variables' values, and from `first_argument` on the arguments.
    strings: Strings,
    first_argument: usize,
    /// Ascending and disjoint.
    copies: Vec<Copy>,
    /// By string, and by whether they were for a piece of it.
    trips: BTreeMap<(usize, bool), u32>,
    /// The latest visit ended for want of one.
    pub was_needed: bool,
}

impl Withheld {
    /// A secret variable is left out, since it has a label. So is a path that a rule names, which its owner is sent.
    pub fn of(program: &Program, view: &View) -> Withheld {
        // Such a function might read one, and to go home from inside it would show what it had copied by branching.
        let abroad = view.secrets.iter().filter(|(_, secret)| !secret.readers.contains(&view.home));
        let mut summaries = abroad.flat_map(|(name, _)| view.releases(name)).filter(|it| it.is_users());
        if summaries.any(|summary| summary.functions.iter().any(|function| function.branches)) {
            return Withheld::default();
        }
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
        Withheld { strings: Strings::new(texts), first_argument, ..Withheld::default() }
    }

    /// An argument that is the end of this path is a file's name, and no credential.
    pub fn note_opened(&mut self, path: &[u8]) {
        let names_it = |text: &&mut Vec<u8>| {
            path.strip_suffix(&text[..]).is_some_and(|start| matches!(start.last(), None | Some(b'/')))
        };
        self.strings.texts[self.first_argument..].iter_mut().filter(names_it).for_each(Vec::clear);
    }

    pub fn is_empty(&self) -> bool {
        self.strings.is_empty()
    }

    /// Before planting a twin: all private memory that is writable and resident, the first stack first.
    pub fn all_memory(&mut self, memory: &Memory) -> Vec<Range<u64>> {
        // No credential happens to name a file.
        let is_file =
            |string: &&mut Vec<u8>| string.starts_with(b"/") && rustix::fs::lstat(&***string).is_ok();
        self.strings.texts.iter_mut().filter(is_file).for_each(Vec::clear);
        self.strings.index();
        let mut mappings = Vec::from_iter(memory.mappings.iter());
        mappings.retain(|(_, mapping)| mapping.watch != Watch::NeverWritable && mapping.allows(READ_WRITE));
        mappings.sort_by_key(|(range, _)| overlap(range, &memory.first_stack).is_none());
        mappings.into_iter().flat_map(|(range, _)| resident(range)).collect()
    }

    /// Keeps what is left of the known copies, and adds those in the registers and in some stretches of memory.
    pub fn search(&mut self, public: &Public, stretches: Vec<Range<u64>>) {
        let mut copies = Vec::from_iter(self.copies.iter().flat_map(|copy| self.remains(public, copy)));
        let mut bases = vec![[BTreeSet::new(), BTreeSet::new()]; self.strings.texts.len()];
        let mut has_room = |copy: &Copy| {
            let bases = &mut bases[copy.index][usize::from(copy.is_piece)];
            bases.contains(&copy.base) || bases.len() < MOST_COPIES && bases.insert(copy.base)
        };
        copies.iter().for_each(|copy| _ = has_room(copy));
        let is_whole = |it: &&Copy| it.places == extent(it.base, self.strings.texts[it.index].len() as u64);
        let whole = Vec::from_iter(copies.iter().filter(is_whole).map(|copy| copy.places.clone()));
        let mut searched = 0;
        for mut stretch in [regs::GPRS, regs::VECTORS].into_iter().chain(stretches) {
            // A window may begin in the stretch before.
            if std::mem::replace(&mut searched, stretch.end) == stretch.start {
                stretch.start -= WINDOW as u64;
            }
            let passed = whole.partition_point(|copy| copy.end <= stretch.start);
            let known = whole[passed..].iter().map_while(|copy| overlap(copy, &stretch));
            for part in subtract(stretch.clone(), known) {
                self.strings.find(public, &part, |copy| copies.extend(Some(copy).filter(&mut has_room)));
            }
        }
        // Where two overlap, the longer is kept.
        copies.sort_by_key(|copy| (copy.places.start, std::cmp::Reverse(copy.places.end), copy.is_piece));
        copies.dedup_by(|next, last| {
            next.places.start = next.places.start.max(last.places.end);
            next.places.is_empty()
        });
        self.copies = copies;
    }

    /// A program changes a part of a copy when it frees it or splits it into words.
    fn remains(&self, public: &Public, copy: &Copy) -> Vec<Copy> {
        let Copy { places, index, base, .. } = copy;
        let text = self.strings.texts[*index].get(places.start.wrapping_sub(*base) as usize..);
        let (text, bytes) = (text.unwrap_or_default(), public.bytes(places));
        if text.starts_with(&bytes) {
            return vec![copy.clone()];
        }
        let pairs = places.clone().zip(bytes.iter().zip(text));
        let same = Vec::from_iter(pairs.filter(|(_, (now, then))| now == then).map(|(place, _)| place));
        // Other data often matches a few bytes.
        let stretches = same.chunk_by(|place, next| place + 1 == *next).filter(|it| it.len() >= LEAST_KEPT);
        stretches.map(|it| Copy { places: extent(it[0], it.len() as u64), ..*copy }).collect()
    }

    /// The places that are to be holes, ascending, as of the last search. A system call is using the `busy` ones.
    pub fn holes(&self, memory: &Memory, busy: &[Range<u64>]) -> Vec<Range<u64>> {
        let is_free = |Copy { places, index, is_piece, .. }: &&Copy| {
            !memory.is_shared(places)
                && memory.heap_at(places).is_none_or(|heap| !memory.heaps[heap].is_here())
                && busy.iter().all(|buffer| overlap(buffer, places).is_none())
                && self.trips.get(&(*index, *is_piece)).is_none_or(|&trips| trips < MOST_TRIPS)
        };
        // Once every string travels, nothing is searched, and the copies are out of date.
        self.copies
            .iter()
            .filter(|_| !self.is_empty())
            .filter(is_free)
            .map(|copy| copy.places.clone())
            .collect()
    }

    /// Adds the copies that a twin has made of holes, each given by its source and its new places.
    pub fn follow(&mut self, moved: impl Iterator<Item = (u64, Range<u64>)>) {
        let new = moved.filter_map(|(source, places)| {
            let old = self.copies.iter().find(|copy| copy.places.contains(&source))?;
            Some(Copy { base: old.base.wrapping_add(places.start).wrapping_sub(source), places, ..*old })
        });
        let new = Vec::from_iter(
            new.take((MOST_COPIES * self.strings.texts.len()).saturating_sub(self.copies.len())),
        );
        if !new.is_empty() {
            let rest = |old: &Copy| {
                let parts = subtract(old.places.clone(), new.iter().map(|copy| copy.places.clone()));
                Vec::from_iter(parts.into_iter().map(|places| Copy { places, ..*old }))
            };
            self.copies = self.copies.iter().flat_map(rest).chain(new.iter().cloned()).collect();
            self.copies.sort_by_key(|copy| copy.places.start);
        }
    }

    /// A twin has come home for the holes from these places, if any. Once that keeps happening a string travels, or for
    /// the moment its pieces do.
    pub fn note_needs(&mut self, places: &[u64]) {
        let has_one = |copy: &&Copy| places.iter().any(|place| copy.places.contains(place));
        let needed =
            BTreeSet::from_iter(self.copies.iter().filter(has_one).map(|it| (it.index, it.is_piece)));
        self.was_needed = !needed.is_empty();
        for (index, is_piece) in needed {
            let trips = self.trips.entry((index, is_piece)).or_default();
            *trips += 1;
            if *trips == MOST_TRIPS && !is_piece {
                self.strings.texts[index].clear();
            }
        }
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
