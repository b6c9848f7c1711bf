//! Keeping a program's arguments and environment, which often hold credentials, from its twins.
//!
//! They have no label, so at home they cost nothing and may go anywhere. Programs copy them, so at each move home
//! searches what it is about to send, and the copies become holes, like a secret of home's. A twin that computes with
//! one goes home. If it keeps having to go straight back, the program is using the string together with a peer's
//! secret, and the part that it uses travels from then on. So does a part that a twin asks for where it cannot leave.

mod forms;
mod search;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use policy::View;
use taint::regs;

use self::forms::Text;
pub use self::search::Public;
use self::search::{Copy, Index, MARGIN, Part};
use crate::memory::mappings::{Mapping, Watch};
use crate::memory::{Memory, Strings, watch};
use crate::platform::sys::{Sys, extent, overlap, subtract};

/// How often a twin comes home for one part of a string, with no system call or native code in between.
const MOST_TRIPS: u32 = 4;
/// What is left of a copy travels if it is shorter.
const LEAST_KEPT: usize = 4;
/// How much memory is searched at once.
const STRIDE: u64 = 1 << 20;
/// Settings that libraries read wherever they run, and that hold no credential.
const SETTINGS: &str = "PATH HOME PWD SHELL TERM TMPDIR TZ LANG LANGUAGE LC_ALL LC_COLLATE LC_CTYPE LC_MESSAGES \
    LC_NUMERIC LC_TIME LD_BIND_NOW LD_LIBRARY_PATH LD_PRELOAD OPENSSL_CONF OPENSSL_ia32cap GLIBC_TUNABLES";
/// Values that are no credentials, and that programs and requests are full of.
const KEYWORDS: &str = "true false none null auto stdin stdout stderr syslog debug info warn error";

#[derive(Default)]
pub struct Withheld {
    /// Each argument, then each value, and from the first planting on, their other forms. Those of a file's name are emptied.
    texts: Vec<Text>,
    arguments: usize,
    has_all_forms: bool,
    /// An index of `texts`. It is built at each planting, and so never in a process that does not move.
    index: Option<Index>,
    /// After a search, ascending and disjoint.
    copies: Vec<Copy>,
    trips: BTreeMap<Part, u32>,
    /// The parts that travel, because a twin has needed them.
    given: BTreeSet<Part>,
    /// The latest visit ended for want of one.
    pub was_needed: bool,
}

impl Withheld {
    /// Takes a new program's `name`, and its strings with their addresses. A secret variable is left out, since it has a
    /// label. So is a path that a rule names, which its owner is sent.
    pub fn of(name: &[u8], [arguments, variables]: &[Strings; 2], view: &View) -> Withheld {
        let mut withheld = Withheld::default();
        let is_named =
            |value: &[u8]| value == name || value.starts_with(b"/") && view.rule_for_path(value).is_some();
        let is_kept = |value: &[u8]| !(value.is_empty() || is_keyword(value) || is_named(value));
        for (address, argument) in arguments.iter().skip(1).filter(|(_, it)| is_kept(it)) {
            withheld.add(*address, b"", argument);
        }
        withheld.arguments = withheld.texts.len();
        for (address, entry) in variables.iter().filter(|(_, entry)| view.secret_variable(entry).is_none()) {
            let (name, value) = entry.split_at(memchr::memchr(b'=', entry).map_or(0, |at| at + 1));
            if is_kept(value) && !is_setting(name) {
                withheld.add(address + name.len() as u64, name, value);
            }
        }
        withheld
    }

    /// The original needs no search, however short it is.
    fn add(&mut self, address: u64, name: &[u8], value: &[u8]) {
        let index = self.texts.len();
        self.texts.push(Text::original(name, value, index));
        let base = address - self.texts[index].context as u64;
        self.copies.push(Copy { places: extent(address, value.len() as u64), index, base });
    }

    /// An argument that is the end of this path is a file's name, and no credential.
    pub fn note_opened(&mut self, path: &[u8]) {
        self.forget(self.arguments, |argument| {
            path.strip_suffix(argument).is_some_and(|start| matches!(start.last(), None | Some(b'/')))
        });
    }

    /// Stops withholding those of the first `count` strings that pass a test.
    fn forget(&mut self, count: usize, test: impl Fn(&[u8]) -> bool) {
        for index in 0..self.texts.len() {
            let source = &self.texts[self.texts[index].source];
            if source.bytes.is_empty() || index < count && source.source == index && test(source.value()) {
                self.texts[index].bytes.clear();
            }
        }
    }

    pub fn has_arguments(&self) -> bool {
        self.texts[..self.arguments].iter().any(|text| !text.bytes.is_empty())
    }

    /// Before planting a twin: all private data that has been written, the first stack first.
    pub fn all_memory(&mut self, memory: &Memory) -> Sys<Vec<Range<u64>>> {
        // A string that is the path of an existing file is taken to be no credential.
        self.forget(self.texts.len(), |string| string.starts_with(b"/") && rustix::fs::lstat(string).is_ok());
        if !std::mem::replace(&mut self.has_all_forms, true) {
            self.texts.extend(Vec::from_iter(self.texts.iter().flat_map(Text::other_forms)));
        }
        self.index = Index::of(&self.texts);
        let mut mappings = Vec::from_iter(memory.mappings.iter().filter(|_| self.is_searching()));
        let is_code = |it: &Mapping| it.allows(libc::PROT_EXEC) && !it.allows(libc::PROT_WRITE);
        mappings.retain(|(_, mapping)| mapping.watch != Watch::NeverWritable && !is_code(mapping));
        mappings.sort_by_key(|(range, _)| overlap(range, &memory.first_stack).is_none());
        let used = mappings.into_iter().map(|(range, _)| watch::populated(range)).collect::<Sys<Vec<_>>>()?;
        let strides = |all: Range<u64>| {
            all.clone().step_by(STRIDE as usize).map(move |it| it..all.end.min(it + STRIDE))
        };
        Ok(used.into_iter().flatten().flat_map(strides).collect())
    }

    pub fn is_searching(&self) -> bool {
        self.index.is_some()
    }

    /// Keeps what is left of the known copies, and adds those in the registers and in some stretches of memory.
    pub fn search(&mut self, public: &Public, stretches: Vec<Range<u64>>) {
        let mut copies = Vec::from_iter(self.copies.iter().flat_map(|copy| self.remains(public, copy)));
        let is_whole = |it: &&Copy| it.part() == (it.index, 0, self.texts[it.index].bytes.len());
        let mut whole = Vec::from_iter(copies.iter().filter(is_whole).map(|copy| copy.places.clone()));
        whole.sort_by_key(|places| places.start);
        let mut searched = 0;
        for mut stretch in [regs::GPRS, regs::VECTORS].into_iter().chain(stretches) {
            let Some(index) = &self.index else { break };
            // A window may begin in the stretch before.
            if std::mem::replace(&mut searched, stretch.end) == stretch.start {
                stretch.start -= MARGIN;
            }
            index.find(&self.texts, public, &stretch, &whole, &mut copies);
        }
        copies.retain(|copy| !self.travels(copy.part()));
        // Where two overlap, the longer is kept.
        copies.sort_by_key(|copy| (copy.places.start, std::cmp::Reverse(copy.places.end)));
        copies.dedup_by(|next, last| {
            next.places.start = next.places.start.max(last.places.end);
            next.places.is_empty()
        });
        self.copies = copies;
    }

    fn travels(&self, (index, start, end): Part) -> bool {
        self.texts[index].bytes.is_empty()
            || self.given.range((index, 0, 0)..=(index, start, usize::MAX)).any(|given| end <= given.2)
    }

    /// What a copy held. Its string is no longer known if it has turned out to name a file.
    fn text_of(&self, copy: &Copy) -> &[u8] {
        let (index, start, end) = copy.part();
        self.texts[index].bytes.get(start..end).unwrap_or_default()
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
        let least = LEAST_KEPT * self.texts[copy.index].kind.width();
        let stretches = same.chunk_by(|place, next| place + 1 == *next).filter(|it| it.len() >= least);
        stretches.map(|it| Copy { places: extent(it[0], it.len() as u64), ..*copy }).collect()
    }

    /// The places that are to be holes, ascending, as of the last search. A system call is using the `busy` ones.
    pub fn holes(&self, memory: &Memory, busy: &[Range<u64>]) -> Vec<Range<u64>> {
        let is_free = |places: &Range<u64>| {
            !memory.is_shared(places)
                && memory.heap_at(places).is_none_or(|heap| !memory.heaps[heap].is_here())
                && busy.iter().all(|buffer| overlap(buffer, places).is_none())
        };
        // A labelled byte passes for one of the zeroes in a wide character.
        let unlabelled = |places: Range<u64>| subtract(places.clone(), memory.labels().labelled(places));
        self.copies.iter().map(|copy| copy.places.clone()).filter(is_free).flat_map(unlabelled).collect()
    }

    /// Adds the copies that a twin has made of holes, each given by its source and its new places.
    pub fn follow(&mut self, moved: impl Iterator<Item = (u64, Range<u64>)>) {
        let new = Vec::from_iter(moved.filter_map(|(source, places)| {
            let old = self.copies.get(self.copies.partition_point(|copy| copy.places.end <= source));
            let old = old.filter(|copy| copy.places.contains(&source))?;
            Some(Copy { base: old.base.wrapping_add(places.start).wrapping_sub(source), places, ..*old })
        }));
        self.copies.extend(new);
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

fn is_keyword(value: &[u8]) -> bool {
    KEYWORDS.split(' ').any(|keyword| value.eq_ignore_ascii_case(keyword.as_bytes()))
}

/// Takes a name with its `=`.
fn is_setting(name: &[u8]) -> bool {
    SETTINGS.split(' ').any(|setting| name.strip_suffix(b"=") == Some(setting.as_bytes()))
}
