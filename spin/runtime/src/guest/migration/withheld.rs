//! Keeping a program's arguments and environment, which often hold credentials, from its twins.
//!
//! They have no label, so at home they cost nothing and may go anywhere. Programs copy them as they start, so before
//! planting a twin, home searches its memory for them. At each move what is left of the copies becomes holes,
//! like a secret of home's. A twin that computes with one goes home. If it keeps having to go straight back, the
//! program is using the string together with a peer's secret, and that one string travels from then on.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use memchr::memmem::Finder;
use policy::View;
use taint::layout::PAGE;

use crate::loader::Program;
use crate::memory::mappings::Watch;
use crate::memory::{Memory, READ_WRITE};
use crate::platform::sys::{extent, overlap, subtract, syscall};

/// How often a twin comes home for one string, with no system call or native code in between.
const MOST_TRIPS: u32 = 4;
/// A copy is found by so many bytes at its end, since freeing a block overwrites its start. Shorter strings travel.
const TAIL: usize = 8;
/// What is left of a copy travels if it is shorter.
const LEAST_KEPT: usize = 4;
/// For one string. Any more are likely to be data that it happens to match.
const MOST_COPIES: usize = 64;
/// How much memory is searched at once.
const STRIDE: u64 = 1 << 20;
/// Settings that libraries read wherever they run, and that hold no credential. A final `_` marks a prefix.
const SETTINGS: &str = "PATH HOME PWD SHELL TERM TMPDIR TZ LANG LANGUAGE LC_ LD_ OPENSSL_ GLIBC_TUNABLES";

/// Memory that held a part of a string, when it was found.
#[derive(Clone)]
struct Copy {
    places: Range<u64>,
    /// Which string, and where its first byte is or would be.
    index: usize,
    base: u64,
}

#[derive(Default)]
pub struct Withheld {
    /// One that is to travel after all is empty.
    strings: Vec<Vec<u8>>,
    /// Ascending and disjoint.
    copies: Vec<Copy>,
    /// By string.
    trips: BTreeMap<usize, u32>,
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
            text.len() >= TAIL
                && *text != program.name
                && !(text.starts_with(b"/") && view.rule_for_path(text).is_some())
        };
        Withheld {
            strings: values.chain(arguments).filter(is_kept).map(Vec::from).collect(),
            ..Withheld::default()
        }
    }

    /// Looks for the strings in all private memory that is writable and resident, the first stack first.
    pub fn search(&mut self, memory: &Memory) {
        // No credential happens to name a file.
        let is_file =
            |string: &&mut Vec<u8>| string.starts_with(b"/") && rustix::fs::lstat(&***string).is_ok();
        self.strings.iter_mut().filter(is_file).for_each(Vec::clear);
        if self.strings.iter().all(Vec::is_empty) {
            return;
        }
        let mut mappings = Vec::from_iter(memory.mappings.iter());
        mappings.retain(|(_, mapping)| mapping.watch != Watch::NeverWritable && mapping.allows(READ_WRITE));
        mappings.sort_by_key(|(range, _)| overlap(range, &memory.first_stack).is_none());
        let mut found = vec![Vec::new(); self.strings.len()];
        let mut searched = 0;
        for stretch in mappings.iter().flat_map(|(range, _)| resident(range.clone())) {
            // A tail may begin in the stretch before.
            let is_joined = std::mem::replace(&mut searched, stretch.end) == stretch.start;
            let stretch = stretch.start - if is_joined { TAIL as u64 } else { 0 }..stretch.end;
            let bytes = public_bytes(memory, &stretch);
            for (string, copies) in self.strings.iter().zip(&mut found).filter(|(it, _)| !it.is_empty()) {
                let tail = Finder::new(&string[string.len() - TAIL..]);
                let ends = tail.find_iter(&bytes).map(|at| stretch.start + (at + TAIL) as u64);
                let matches = ends.map(|end| copy_ending_at(memory, end, string));
                let is_ended = |copy: &Range<u64>| public_bytes(memory, &extent(copy.end, 1)) == [0];
                let is_copy =
                    |copy: &Range<u64>| copy.end - copy.start == string.len() as u64 || is_ended(copy);
                copies.extend(matches.filter(is_copy).take(MOST_COPIES - copies.len()));
            }
        }
        let copy = |index: usize, places: Range<u64>| Copy {
            index,
            base: places.end.wrapping_sub(self.strings[index].len() as u64),
            places,
        };
        let numbered = found.into_iter().enumerate();
        self.copies =
            numbered.flat_map(|(index, all)| all.into_iter().map(move |it| copy(index, it))).collect();
        // Where one string ends another, the longer match is kept.
        self.copies.sort_by_key(|copy| (copy.places.start, std::cmp::Reverse(copy.places.end)));
        self.copies.dedup_by(|next, last| {
            next.places.start = next.places.start.max(last.places.end);
            next.places.is_empty()
        });
    }

    /// What is left of the copies, ascending, but for those that a system call is using. A program changes a part of
    /// one when it frees it or splits it into words.
    pub fn intact(&self, memory: &Memory, busy: &[Range<u64>]) -> Vec<Range<u64>> {
        let is_free = |Copy { places, .. }: &&Copy| {
            !memory.is_shared(places)
                && memory.heap_at(places).is_none_or(|heap| !memory.heaps[heap].is_here())
                && busy.iter().all(|buffer| overlap(buffer, places).is_none())
        };
        let remains = |Copy { places, index, base }: &Copy| {
            let string = self.strings[*index].iter().skip(places.start.wrapping_sub(*base) as usize);
            let pairs = places.clone().zip(public_bytes(memory, places).into_iter().zip(string));
            let same = Vec::from_iter(pairs.filter(|(_, (now, then))| now == *then).map(|(place, _)| place));
            let stretches = same.chunk_by(|place, next| place + 1 == *next);
            // Other data often matches a few bytes.
            let stretches = stretches.filter(|it| it.len() >= LEAST_KEPT.min(places.clone().count()));
            Vec::from_iter(stretches.map(|it| extent(it[0], it.len() as u64)))
        };
        self.copies.iter().filter(is_free).flat_map(remains).collect()
    }

    /// Adds the copies that a twin has made of holes, each given by its source and its new places.
    pub fn follow(&mut self, moved: impl Iterator<Item = (u64, Range<u64>)>) {
        let new = moved.filter_map(|(source, places)| {
            let old = self.copies.iter().find(|copy| copy.places.contains(&source))?;
            Some(Copy {
                index: old.index,
                base: old.base.wrapping_add(places.start).wrapping_sub(source),
                places,
            })
        });
        let new =
            Vec::from_iter(new.take((MOST_COPIES * self.strings.len()).saturating_sub(self.copies.len())));
        if !new.is_empty() {
            let rest = |old: &Copy| {
                let parts = subtract(old.places.clone(), new.iter().map(|copy| copy.places.clone()));
                Vec::from_iter(parts.into_iter().map(|places| Copy { places, ..*old }))
            };
            self.copies = self.copies.iter().flat_map(rest).chain(new.iter().cloned()).collect();
            self.copies.sort_by_key(|copy| copy.places.start);
        }
    }

    /// A twin has come home for the holes from these places, if any. A string travels once that keeps happening.
    pub fn note_needs(&mut self, places: &[u64]) {
        let has_one = |copy: &&Copy| places.iter().any(|place| copy.places.contains(place));
        let needed = BTreeSet::from_iter(self.copies.iter().filter(has_one).map(|copy| copy.index));
        self.was_needed = !needed.is_empty();
        for index in needed {
            let trips = self.trips.entry(index).or_default();
            *trips += 1;
            if *trips == MOST_TRIPS {
                self.strings[index].clear();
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

/// As much of the end of `string` as memory has just before `end`.
fn copy_ending_at(memory: &Memory, end: u64, string: &[u8]) -> Range<u64> {
    let mut start = end.saturating_sub(string.len() as u64);
    while !memory.mappings.covers(&(start..end)) {
        start = (start + 1).next_multiple_of(PAGE);
    }
    let bytes = public_bytes(memory, &(start..end));
    end - bytes.iter().rev().zip(string.iter().rev()).take_while(|(a, b)| a == b).count() as u64..end
}

/// With zeroes, which no string has, for labelled bytes. So no match depends on a secret.
fn public_bytes(memory: &Memory, range: &Range<u64>) -> Vec<u8> {
    let mut bytes = memory.bytes(range).unwrap_or_default();
    for run in memory.labels().runs(extent(range.start, bytes.len() as u64)) {
        bytes[(run.start - range.start) as usize..][..run.length as usize].fill(0);
    }
    bytes
}

/// The parts of a mapping that are in memory, none longer than [`STRIDE`].
fn resident(range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    range.clone().step_by(STRIDE as usize).flat_map(move |start| {
        let length = STRIDE.min(range.end - start);
        // If the kernel cannot say, all of them are searched.
        let mut pages = vec![1u8; (length / PAGE) as usize];
        // SAFETY: the kernel writes one byte for each page.
        let _ = unsafe { syscall!(libc::SYS_mincore, start, length, pages.as_mut_ptr()) };
        let present = Vec::from_iter((0..pages.len()).filter(|&page| pages[page] & 1 != 0));
        let stretch = |run: &[usize]| extent(start + run[0] as u64 * PAGE, run.len() as u64 * PAGE);
        Vec::from_iter(present.chunk_by(|page, next| page + 1 == *next).map(stretch))
    })
}
