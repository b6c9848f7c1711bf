//! One label for each byte of memory and of the registers.
//!
//! Memory labels are bytes in the shadow, a read-only mapping of zeros in which only *admitted* pages
//! are writable: a page that is not admitted has no labels. Register labels are [`shapes`]. A foreign
//! byte also has an entry in [`origins`].

mod origins;
pub(crate) mod shapes;
pub(crate) mod tags;

use crate::layout::{Mapping, PAGE, PROGRAM_END, SHADOW, page_of};
use crate::regs;
use derive_more::{BitOr, BitOrAssign};
use origins::Origins;
use rustc_hash::FxHashSet;
use shapes::Shapes;
use std::collections::BTreeSet;
use std::io;
use std::ops::Range;
use tags::Tags;

/// The pages of a range up to this size are looked up one by one.
const FEW: u64 = 8 * PAGE;
const LINE: usize = 64;

/// Zero is public. Bits 0 to 6 are secrets that may be read here. [`Label::FOREIGN`] stands alone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, BitOr, BitOrAssign)]
pub struct Label(pub u8);

impl Label {
    pub const PUBLIC: Self = Self(0);
    /// A hole: the value is in another domain.
    pub const FOREIGN: Self = Self(0x80);

    pub fn is_public(self) -> bool {
        self == Self::PUBLIC
    }

    /// For a union, whether any part is foreign.
    pub fn is_foreign(self) -> bool {
        self.0 & Self::FOREIGN.0 != 0
    }

    pub(crate) fn of(labels: &[u8]) -> Self {
        Self(labels.iter().fold(0, |union, label| union | label))
    }
}

/// Where a foreign byte's value is kept. Within a run, origins count up by one.
pub type Origin = u64;

/// Consecutive places with one label.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    pub start: u64,
    pub length: u64,
    pub label: Label,
    /// Of the first byte; 0 unless foreign.
    pub origin: Origin,
}

impl Run {
    /// With no origin.
    pub fn over(places: Range<u64>, label: Label) -> Run {
        Run { start: places.start, length: places.end - places.start, label, origin: 0 }
    }

    pub fn places(&self) -> Range<u64> {
        self.start..self.start + self.length
    }

    /// Adds this run to ascending `runs`, as part of the last if it continues it.
    fn append_to(self, runs: &mut Vec<Run>) {
        match runs.last_mut() {
            Some(last)
                if last.places().end == self.start
                    && self.start != regs::ALL.start
                    && last.label == self.label
                    && (!self.label.is_foreign() || last.origin.wrapping_add(last.length) == self.origin) =>
            {
                last.length += self.length;
            }
            _ => runs.push(self),
        }
    }
}

/// Every range here is a range of places. What is neither program memory nor a register is public.
pub struct Labels {
    shadow: Mapping,
    admitted: BTreeSet<u64>,
    /// The same pages by number, for looking up a few at a time.
    numbers: FxHashSet<u64>,
    /// Admitted since the engine last looked. Code there may now be labelled.
    pub(crate) newly_admitted: Vec<u64>,
    has_admitted: bool,
    origins: Origins,
    pub(crate) shapes: Shapes,
    /// Secrets that addresses, masks and counts may reveal.
    pub(crate) public_addresses: Label,
    /// Secrets for which a store's address, or that of a pointer that is loaded, counts as a branch.
    pub(crate) branching_addresses: Label,
    /// A label that guards no secret. It follows loads as usual, and never stops a store.
    pub(crate) lax: Label,
    /// Secrets that control flow may not depend on just now.
    pub(crate) forbidden_branches: Label,
    /// The bit that marks [text](crate::step::text), if one does.
    pub(crate) text: Label,
    /// They are kept only if this is set before anything is labelled.
    pub tags: Option<Tags>,
}

impl Labels {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self {
            shadow: Mapping::new(SHADOW, PROGRAM_END, libc::PROT_READ)?,
            admitted: BTreeSet::new(),
            numbers: FxHashSet::default(),
            newly_admitted: Vec::new(),
            has_admitted: false,
            origins: Origins::default(),
            shapes: Shapes::new()?,
            public_addresses: Label::PUBLIC,
            branching_addresses: Label::PUBLIC,
            lax: Label::PUBLIC,
            forbidden_branches: Label::PUBLIC,
            text: Label::PUBLIC,
            tags: None,
        })
    }

    pub fn get(&self, place: u64) -> Label {
        self.union(place..place.saturating_add(1))
    }

    pub fn union(&self, range: Range<u64>) -> Label {
        let mut union = Label::PUBLIC;
        self.visit(range, |_, labels| union |= Label::of(labels));
        union
    }

    /// The runs that are not public, ascending.
    pub fn runs(&self, range: Range<u64>) -> Vec<Run> {
        let mut runs = Vec::new();
        self.visit(range, |mut start, mut labels| {
            while let Some(&first) = labels.first() {
                let length = leading(labels, first);
                let run = Run { start, length: length as u64, label: Label(first), origin: 0 };
                if run.label.is_foreign() {
                    self.origins.runs(run.places()).for_each(|run| run.append_to(&mut runs));
                } else if !run.label.is_public() {
                    run.append_to(&mut runs);
                }
                (start, labels) = (start + run.length, &labels[length..]);
            }
        });
        runs
    }

    /// The places that are not public, ascending. That is quicker to tell than their labels and origins.
    pub fn labelled(&self, range: Range<u64>) -> Vec<Range<u64>> {
        let mut found = Vec::<Range<u64>>::new();
        self.visit(range, |start, labels| {
            let (lines, rest) = labels.as_chunks::<LINE>();
            let mut last = [0; LINE];
            last[..rest.len()].copy_from_slice(rest);
            for (line, start) in lines.iter().chain([&last]).zip((start..).step_by(LINE)) {
                let mut bits = labelled_bits(line);
                while bits != 0 {
                    // Adding the lowest bit clears the lowest run of ones, and sets the bit after it.
                    let (first, carried) =
                        (bits.trailing_zeros(), bits.wrapping_add(bits & bits.wrapping_neg()));
                    let places = start + u64::from(first)..start + u64::from(carried.trailing_zeros());
                    match found.last_mut() {
                        Some(last) if last.end == places.start => last.end = places.end,
                        _ => found.push(places),
                    }
                    bits &= carried;
                }
            }
        });
        found
    }

    /// Memory, then registers.
    pub fn all_runs(&self) -> Vec<Run> {
        self.runs(0..regs::ALL.end)
    }

    /// Replaces labels, admitting pages as needed.
    pub fn set(&mut self, run: Run) {
        if run.label.is_public() || run.length == 0 {
            return self.clear(run.places());
        }
        let places = run.places();
        assert!(places.end <= regs::ALL.end, "only the program's memory and registers can be labelled");
        let label = if run.label.is_foreign() { Label::FOREIGN } else { run.label };
        let memory = intersect(&places, &(0..PROGRAM_END));
        if !memory.is_empty() {
            (page_of(memory.start)..memory.end).step_by(PAGE as usize).for_each(|page| self.admit(page));
            self.shadow_mut(memory).fill(label.0);
        }
        self.shapes.edit(places.clone(), |_, labels| labels.fill(label.0));
        if label.is_foreign() {
            self.origins.insert(places, run.origin);
        }
    }

    pub fn clear(&mut self, range: Range<u64>) {
        let union = self.union(range.clone());
        if union.is_public() {
            return;
        }
        let mut rest = range.clone();
        while let Some(part) = self.first_admitted(&rest) {
            rest.start = part.end;
            let labels = self.shadow_mut(part);
            // An untouched shadow page costs no memory.
            if leading(labels, 0) < labels.len() {
                labels.fill(0);
            }
        }
        self.shapes.edit(range.clone(), |_, labels| labels.fill(0));
        if union.is_foreign() {
            self.origins.remove(range);
        }
    }

    /// Copies labels and origins as `memmove` copies bytes.
    pub fn copy(&mut self, from: u64, to: u64, length: u64) {
        let runs = self.runs(from..from.saturating_add(length));
        self.clear(to..to.saturating_add(length));
        for run in runs {
            self.set(Run { start: run.start - from + to, ..run });
        }
    }

    /// Lets the page at this address hold labels.
    pub fn admit(&mut self, page: u64) {
        let page = page_of(page);
        if self.numbers.insert(page / PAGE) {
            self.admitted.insert(page);
            self.has_admitted = true;
            self.newly_admitted.push(page);
            self.shadow.protect(SHADOW + page..SHADOW + page + PAGE, libc::PROT_READ | libc::PROT_WRITE);
        }
    }

    pub fn admitted(&self) -> &BTreeSet<u64> {
        &self.admitted
    }

    /// Whether any page has ever been admitted.
    pub fn has_admitted(&self) -> bool {
        self.has_admitted
    }

    /// Whether any part of the range is on an admitted page.
    pub fn admits(&self, range: Range<u64>) -> bool {
        self.first_admitted(&range).is_some()
    }

    /// Undoes [`admit`](Self::admit). Any label left in the page is dropped.
    pub fn retire(&mut self, page: u64) {
        let page = page_of(page);
        if self.numbers.remove(&(page / PAGE)) {
            self.admitted.remove(&page);
            self.shadow.discard(SHADOW + page..SHADOW + page + PAGE);
            self.shadow.protect(SHADOW + page..SHADOW + page + PAGE, libc::PROT_READ);
            self.origins.remove(page..page + PAGE);
        }
    }

    pub fn page_is_clean(&self, page: u64) -> bool {
        self.union(page_of(page)..page_of(page) + PAGE).is_public()
    }

    pub fn gpr_is_public(&self, register: usize) -> bool {
        self.shapes.current()[register] == 0
    }

    pub fn registers_clean(&self) -> bool {
        self.shapes.are_public()
    }

    /// What counts of a label when it is on an address, a mask or a count.
    pub(crate) fn as_address(&self, label: Label) -> Label {
        Label(self.computed(label).0 & !self.public_addresses.0)
    }

    /// What counts of a label when control flow depends on it.
    pub(crate) fn as_branch(&self, label: Label) -> Label {
        Label(label.0 & self.forbidden_branches.0)
    }

    /// The label of whatever is computed from bytes with this one.
    pub fn computed(&self, label: Label) -> Label {
        Label(label.0 & !self.text.0)
    }

    pub(crate) fn is_text(&self, label: Label) -> bool {
        label.0 & self.text.0 != 0
    }

    /// The same, for deciding whether an instruction may run.
    pub(crate) fn as_obstacle(&self, label: Label) -> Label {
        Label(self.as_choice(label).0 & !self.lax.0)
    }

    /// What counts of a label on the address of a store, or of a pointer that is loaded.
    pub(crate) fn as_choice(&self, label: Label) -> Label {
        Label(self.as_address(label).0 & !(self.branching_addresses.0 & !self.forbidden_branches.0))
    }

    /// The labels of memory at `address`, which may be any number at all.
    pub(crate) fn read_memory(&self, address: u64, labels: &mut [u8]) {
        labels.fill(0);
        for part in self.admitted_parts(address..address.saturating_add(labels.len() as u64)) {
            labels[(part.start - address) as usize..(part.end - address) as usize]
                .copy_from_slice(self.shadow(part));
        }
    }

    /// Sets the labels of memory at `address`. Those that fall outside admitted pages must be public.
    pub(crate) fn write_memory(&mut self, address: u64, labels: &[u8]) {
        let mut rest = address..address.saturating_add(labels.len() as u64);
        while let Some(part) = self.first_admitted(&rest) {
            rest.start = part.end;
            let new = &labels[(part.start - address) as usize..(part.end - address) as usize];
            self.shadow_mut(part).copy_from_slice(new);
        }
    }

    /// Calls `visit` with the first place and the labels of each stretch that may hold any, ascending.
    fn visit(&self, range: Range<u64>, mut visit: impl FnMut(u64, &[u8])) {
        let mut visit_part = |part: Range<u64>| visit(part.start, self.shadow(part));
        if range.end.saturating_sub(range.start) <= FEW {
            self.admitted_parts(range.clone()).for_each(visit_part);
        } else {
            let pages = self.admitted.range(page_of(range.start)..range.end);
            pages.for_each(|&page| visit_part(intersect(&range, &(page..page + PAGE))));
        }
        if range.end > regs::ALL.start {
            self.shapes.visit(range, visit);
        }
    }

    fn admitted_parts(&self, mut rest: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        std::iter::from_fn(move || self.first_admitted(&rest).inspect(|part| rest.start = part.end))
    }

    /// The first part of a range that is on one admitted page.
    fn first_admitted(&self, range: &Range<u64>) -> Option<Range<u64>> {
        let end = range.end.min(PROGRAM_END);
        let page = match end.checked_sub(range.start)? {
            0 => return None,
            1..=FEW => (range.start / PAGE..end.div_ceil(PAGE)).find(|it| self.numbers.contains(it))? * PAGE,
            _ => *self.admitted.range(page_of(range.start)..range.end).next()?,
        };
        Some(intersect(range, &(page..page + PAGE)))
    }

    fn shadow(&self, range: Range<u64>) -> &[u8] {
        assert!(range.start <= range.end && range.end <= PROGRAM_END);
        // SAFETY: the whole shadow is readable, and translated code runs only while `self` is borrowed mutably.
        unsafe { std::slice::from_raw_parts((SHADOW + range.start) as _, (range.end - range.start) as usize) }
    }

    /// The range must be admitted.
    fn shadow_mut(&mut self, range: Range<u64>) -> &mut [u8] {
        assert!(range.start <= range.end && range.end <= PROGRAM_END);
        // SAFETY: the range is in the shadow, which `self` owns; each caller takes it from admitted pages.
        unsafe {
            std::slice::from_raw_parts_mut((SHADOW + range.start) as _, (range.end - range.start) as usize)
        }
    }
}

/// A bit for each label that is not public.
fn labelled_bits(line: &[u8; LINE]) -> u64 {
    use std::arch::x86_64::{__m128i, _mm_cmpeq_epi8, _mm_movemask_epi8, _mm_or_si128, _mm_setzero_si128};
    // SAFETY: any bytes make a vector, and every x86-64 CPU has SSE2.
    unsafe {
        let [a, b, c, d] = std::mem::transmute::<[u8; LINE], [__m128i; 4]>(*line);
        let bits = |part| u64::from(!_mm_movemask_epi8(_mm_cmpeq_epi8(part, _mm_setzero_si128())) as u16);
        match bits(_mm_or_si128(_mm_or_si128(a, b), _mm_or_si128(c, d))) {
            0 => 0,
            _ => bits(a) | bits(b) << 16 | bits(c) << 32 | bits(d) << 48,
        }
    }
}

/// How many of the first `labels` equal `label`.
fn leading(labels: &[u8], label: u8) -> usize {
    /// It has no branch inside a block, so it is done in vectors.
    fn skip<const N: usize>(labels: &[u8], label: u8) -> usize {
        let is_uniform = |block: &&[u8; N]| block.iter().fold(0, |all, other| all | other ^ label) == 0;
        N * labels.as_chunks::<N>().0.iter().take_while(is_uniform).count()
    }
    // Most runs are short.
    let mut count = skip::<16>(&labels[..labels.len().min(64)], label);
    if count == 64 {
        count += skip::<128>(&labels[count..], label);
        count += skip::<16>(&labels[count..], label);
    }
    count + labels[count..].iter().take_while(|&&other| other == label).count()
}

fn intersect(a: &Range<u64>, b: &Range<u64>) -> Range<u64> {
    a.start.max(b.start)..a.end.min(b.end)
}
