//! Which memory has changed since an epoch.
//!
//! The kernel says which pages were written (asynchronous write-protection and PAGEMAP_SCAN). Those
//! are compared with a bounded cache of their last contents, which keeps an epoch for each line; a
//! page that is not cached changes as a whole. Busy pages are left unprotected for a while, since
//! comparing a page costs less than a write fault. While there is no fault, the kernel need not be asked again.
//!
//! All of this runs on redacted memory, so neither the cache nor a change depends on a secret.

use anyhow::{Context, Result, ensure};
use prost::bytes::BytesMut;
use rangemap::RangeSet;
use std::collections::BTreeMap;
use std::ops::Range;
use taint::layout::{PAGE, PROGRAM_END};
use wire::delta::Page;

use super::Memory;
use super::heap::Place;
use super::lines::{self, Cached, Lines};
use super::mappings::{Kind, Watch};
use super::watch;
use crate::platform::descriptors::Own;
use crate::platform::sys::{self, Sys, extent, overlap, subtract};
use crate::platform::tricks::Trick;

const CACHED_PAGES: usize = 2048;
/// After this many moves, written pages are protected again, and pages without labels are retired.
const RENEW_EVERY: u32 = 512;
/// Written pages are also protected as soon as there are this many.
const MOST_UNPROTECTED: u64 = 384;

/// A page that is in neither map is as it was when watching began.
#[derive(Default)]
pub struct Pages {
    /// With the epoch of each one's last change.
    cached: BTreeMap<u64, (u64, Box<Cached>)>,
    evicted: BTreeMap<u64, u64>,
    /// No evicted page has changed since. There may be millions, and most moves need not look at them.
    newest_evicted: u64,
    /// The anonymous pages that held data when watching began, ascending, and the latest birth of a mapping then.
    first_pages: Vec<Range<u64>>,
    first_births: u64,
    departures: u32,
    scan_period: Option<u64>,
    /// The pages that are not protected, and when that was so, in faults, changes to mappings and periods.
    unprotected: Vec<Range<u64>>,
    scanned_at: Option<[u64; 3]>,
    /// The version of the mappings when none was left to watch.
    watched_at: Option<u64>,
    /// Pages that were found written at a fork, which the kernel may not report again.
    pending: RangeSet<u64>,
}

impl Pages {
    pub fn forget(&mut self, range: &Range<u64>) {
        self.cached.extract_if(range.clone(), |_, _| true).for_each(drop);
        self.evicted.extract_if(range.clone(), |_, _| true).for_each(drop);
        if !range.is_empty() {
            self.pending.remove(range.clone());
        }
    }

    /// At first it comes sooner, to leave out what was used only once.
    fn is_due_for_renewal(&self) -> bool {
        self.departures.is_multiple_of(RENEW_EVERY) || matches!(self.departures, 4 | 32)
    }

    /// The addresses of a page and of its cached copy.
    fn ahead(&self, page: u64) -> [u64; 2] {
        [page, self.cached.get(&page).map_or(page, |(_, cached)| std::ptr::from_ref(&**cached) as u64)]
    }

    /// Notes a page's present contents. `next` is the one that will follow.
    fn observe(&mut self, page: u64, lines: &Lines, epoch: u64, next: u64) {
        let ahead = self.ahead(next);
        match self.cached.get_mut(&page) {
            Some((changed, cached)) => {
                *changed = if cached.observe(lines, epoch, ahead) { epoch } else { *changed }
            }
            None => self.remember(page, lines, epoch),
        }
    }

    fn remember(&mut self, page: u64, lines: &Lines, epoch: u64) {
        if self.cached.len() >= CACHED_PAGES {
            let mut by_age = Vec::from_iter(self.cached.iter().map(|(&page, &(changed, _))| (changed, page)));
            by_age.sort_unstable();
            by_age[..CACHED_PAGES / 2].iter().for_each(|&(changed, page)| self.evict(page, changed));
        }
        self.evicted.remove(&page);
        self.cached.insert(page, (epoch, Cached::new(lines, epoch)));
    }

    fn evict(&mut self, page: u64, changed: u64) {
        self.cached.remove(&page);
        self.evicted.insert(page, changed);
        self.newest_evicted = self.newest_evicted.max(changed);
    }
}

impl Memory {
    /// Starts recording writes. `Own::Pagemap` must be this process's. A debugger's write is no fault of the
    /// process's, so it is found only by a scan, of which there is one in each `scan_period` nanoseconds with a move.
    /// Gives the pages that have been written so far.
    pub fn watch_writes(&mut self, scan_period: Option<u64>) -> Result<Vec<Range<u64>>> {
        let of_files = watch::open().and_then(|()| self.watch_new_mappings()).context(watch::NEEDS)?;
        let first_pages = watch::written(true).context(watch::NEEDS)?.written;
        let first_births = self.mappings.births;
        let written = [&of_files[..], &first_pages].concat();
        self.pages = Some(Pages { first_pages, first_births, scan_period, ..Pages::default() });
        Ok(written)
    }

    /// In a forked child, which the kernel does not watch. Gives the record so far.
    pub fn stop_watching(&mut self) -> Option<Pages> {
        Own::WriteFaults.close();
        Own::Pagemap.close();
        self.change_watch(Watch::On, Watch::Wanted);
        self.pages.take()
    }

    /// Before a fork whose child is to go on with the record. No other thread may write in between.
    pub fn note_writes(&mut self) -> Result<()> {
        let (mut pages, fresh) = self.take_pages()?;
        let written = self.scan(&pages, false);
        pages.pending.extend(fresh.into_iter().chain(written.iter().flatten().cloned()));
        self.pages = Some(pages);
        Ok(written.map(drop)?)
    }

    /// In that child, before anything has written to the program's memory. `Own::Pagemap` must be its own.
    pub fn resume_watching(&mut self, pages: Pages) -> Result<()> {
        self.watch_writes(None)?;
        self.pages = Some(Pages { scanned_at: None, ..pages });
        Ok(())
    }

    /// Before `mremap`. The kernel would join a watched range to its new neighbour, and then stop
    /// watching both.
    pub fn pause_watching(&mut self, range: &Range<u64>) -> Sys<()> {
        for (part, mapping) in self.mappings.within(range) {
            if mapping.watch == Watch::On {
                watch::remove(&part)?;
                self.mappings.update(&part, |mapping| mapping.watch = Watch::Wanted);
            }
        }
        Ok(())
    }

    fn change_watch(&mut self, from: Watch, to: Watch) -> Vec<Range<u64>> {
        let found = self.mappings.iter().filter(|(_, mapping)| mapping.watch == from);
        let ranges: Vec<_> = found.map(|(range, _)| range).collect();
        ranges.iter().for_each(|range| self.mappings.update(range, |mapping| mapping.watch = to));
        ranges
    }

    /// Gives the pages of those mappings that `watch::written` will not.
    fn watch_new_mappings(&mut self) -> Sys<Vec<Range<u64>>> {
        let mut written = Vec::new();
        for range in self.change_watch(Watch::Wanted, Watch::On) {
            watch::add(&range)?;
            if self.mappings.any(&range, |mapping| mapping.kind == Kind::File) {
                written.extend(watch::protect_file(&range)?);
            }
        }
        Ok(written)
    }

    /// Before a move, while the labels are in place: now and then drops what only earlier work needed.
    pub fn tidy(&mut self) {
        if self.pages.as_ref().is_some_and(Pages::is_due_for_renewal) {
            self.retire_clean_pages();
        }
    }

    /// The pages that may have been written since the last call.
    pub fn written_pages(&mut self) -> Result<Vec<Range<u64>>> {
        let (mut pages, mut written) = self.take_pages()?;
        written.extend(self.written(&mut pages)?);
        if !pages.pending.is_empty() {
            pages.pending.extend(written);
            written = std::mem::take(&mut pages.pending).into_iter().collect();
        }
        self.pages = Some(pages);
        Ok(written)
    }

    /// The lines that a move would find changed if nothing were redacted.
    pub fn changed_lines(&mut self, busy: &[Range<u64>]) -> Result<Vec<Range<u64>>> {
        let (mut pages, fresh) = self.take_pages()?;
        pages.pending.extend(fresh);
        let mut changed = Vec::new();
        let looked = self.list_unprotected(&mut pages).and_then(|()| {
            let written = Vec::from_iter(pages.unprotected.iter().chain(pages.pending.iter()).cloned());
            self.look_at(&written, busy, |page, lines, next| {
                let cached = pages.cached.get(&page);
                let differing = cached.map_or(!0, |(_, it)| it.differing(lines, pages.ahead(next)));
                changed.extend(lines::runs(differing).map(|run| lines::places(page, &run)));
            })
        });
        self.pages = Some(pages);
        Ok(looked.map(|()| changed)?)
    }

    /// Dates the changes in those pages to `epoch`. The kernel may be filling the `busy` buffers.
    pub fn collect_changes(&mut self, written: &[Range<u64>], epoch: u64, busy: &[Range<u64>]) -> Result<()> {
        let mut pages = self.pages.take().context("writes are not watched")?;
        self.look_at(written, busy, |page, lines, next| pages.observe(page, lines, epoch, next))?;
        self.pages = Some(pages);
        Ok(())
    }

    /// The place and value of each word in those pages that is in a range, and is not known to be unchanged. Ascending.
    pub fn new_words_within(
        &self,
        range: &Range<u64>,
        written: &[Range<u64>],
        busy: &[Range<u64>],
    ) -> Sys<Vec<(u64, u64)>> {
        let mut found = Vec::new();
        self.look_at(written, busy, |page, lines, _| {
            let old = || self.pages.as_ref()?.cached.get(&page).map(|(_, it)| it.lines().as_flattened());
            for (index, &word) in lines.as_flattened().iter().enumerate() {
                if word.wrapping_sub(range.start) < range.end - range.start
                    && old().is_none_or(|old| old[index] != word)
                {
                    found.push((page + 8 * index as u64, word));
                }
            }
        })?;
        found.retain(|&(place, _)| busy.iter().all(|buffer| overlap(buffer, &extent(place, 8)).is_none()));
        found.sort_unstable();
        found.dedup();
        Ok(found)
    }

    /// Shows `look` each page that travels: its address, its contents, and the address of the next.
    fn look_at(
        &self,
        ranges: &[Range<u64>],
        busy: &[Range<u64>],
        mut look: impl FnMut(u64, &Lines, u64),
    ) -> Sys<()> {
        let parts = ranges.iter().flat_map(|range| self.mappings.parts(range));
        let parts = parts.filter(|(_, mapping)| mapping.watch != Watch::NeverWritable);
        let each =
            parts.flat_map(|(part, mapping)| part.step_by(PAGE as usize).map(move |page| (page, mapping)));
        let mut each = each.peekable();
        while let Some((page, mapping)) = each.next() {
            let next = each.peek().map_or(page, |&(next, _)| next);
            let (whole, mut observe) = (extent(page, PAGE), |lines: &Lines| look(page, lines, next));
            let is_plain = mapping.kind == Kind::Anonymous && mapping.allows(libc::PROT_READ);
            if is_plain && busy.iter().all(|buffer| overlap(buffer, &whole).is_none()) {
                self.open(&whole);
                // SAFETY: the page is mapped, readable and open, and neither a thread nor the kernel is using it.
                observe(unsafe { &*(page as *const Lines) });
            } else {
                // If the kernel writes meanwhile, the next scan reports the page again.
                self.with_lines(page, observe)?;
            }
        }
        Ok(())
    }

    /// Also watches any new mappings, and gives their pages as `watch_new_mappings` does.
    fn take_pages(&mut self) -> Result<(Pages, Vec<Range<u64>>)> {
        let mut pages = self.pages.take().context("writes are not watched")?;
        let is_stale = pages.watched_at != Some(self.mappings.version);
        let written = if is_stale { self.watch_new_mappings()? } else { Vec::new() };
        pages.watched_at = Some(self.mappings.version);
        Ok((pages, written))
    }

    fn list_unprotected(&self, pages: &mut Pages) -> Sys<()> {
        let period = pages.scan_period.map_or(0, |period| sys::now(libc::CLOCK_MONOTONIC_COARSE) / period);
        let now = watch::faults()
            .ok()
            .filter(|_| Trick::ScanSkipping.is_on())
            .map(|faults| [faults, self.mappings.version, period]);
        if std::mem::replace(&mut pages.scanned_at, now) != now || now.is_none() {
            pages.unprotected = self.scan(pages, false)?;
        }
        Ok(())
    }

    /// The pages that may have been written since the last call.
    fn written(&self, pages: &mut Pages) -> Sys<Vec<Range<u64>>> {
        self.list_unprotected(pages)?;
        pages.departures += 1;
        let count: u64 = pages.unprotected.iter().map(|range| (range.end - range.start) / PAGE).sum();
        if count > MOST_UNPROTECTED || pages.is_due_for_renewal() {
            pages.scanned_at = None;
            return self.scan(pages, true);
        }
        Ok(pages.unprotected.clone())
    }

    /// Asks the kernel for the unprotected pages. One that is mapped to the zero page counts only if another
    /// copy may have other bytes there. That depends on earlier writes, and never on what has been read.
    fn scan(&self, pages: &Pages, protect: bool) -> Sys<Vec<Range<u64>>> {
        let watch::Scan { mut written, zero } = watch::written(protect)?;
        for range in zero {
            let changed = pages.cached.range(range.clone()).map(|(page, _)| page);
            let changed = changed.chain(pages.evicted.range(range.clone()).map(|(page, _)| page));
            written.extend(changed.map(|&page| extent(page, PAGE)));
            let skipped = pages.first_pages.partition_point(|first| first.end <= range.start);
            let first = pages.first_pages[skipped..].iter().map_while(|first| overlap(first, &range));
            let parts = first.flat_map(|first| self.mappings.parts(&first).collect::<Vec<_>>());
            written.extend(parts.filter(|(_, it)| it.birth <= pages.first_births).map(|(part, _)| part));
        }
        Ok(written)
    }

    /// Looks at a copy of a page's contents.
    fn with_lines<R>(&self, page: u64, look: impl FnOnce(&Lines) -> R) -> Sys<R> {
        let mut lines: Lines = [[0; _]; _];
        self.peek(page, bytemuck::cast_slice_mut(&mut lines))?;
        Ok(look(&lines))
    }

    pub fn changes_since(&self, base: u64) -> Result<Vec<Page>> {
        let pages = self.pages.as_ref().context("writes are not watched")?;
        let cached = pages.cached.iter().filter(|(_, (changed, _))| *changed > base);
        let mut room = BytesMut::new();
        let mut changes =
            Vec::from_iter(cached.map(|(&address, (_, cached))| cached.since(address, base, &mut room)));
        if pages.newest_evicted > base {
            for (&address, _) in pages.evicted.iter().filter(|&(_, &changed)| changed > base) {
                changes
                    .push(self.with_lines(address, |contents| lines::whole(address, contents, &mut room))?);
            }
            changes.sort_by_key(|change| change.address);
        }
        Ok(changes)
    }

    /// At home: a twin cannot have written to a file's read-only pages, though it may repeat what they hold.
    pub fn vet_changes(&self, changes: &[Page]) -> Result<()> {
        for change in changes {
            ensure!(change.address < PROGRAM_END, "it changes memory outside the program's");
            ensure!(
                change.address % PAGE == 0 && lines::is_well_formed(change),
                "a changed page is malformed"
            );
            if self.mappings.at(change.address).is_some_and(|(_, mapping)| mapping.is_read_only_file()) {
                let is_same = |contents: &Lines| {
                    let mut changed = *contents;
                    lines::merge(change, &mut changed);
                    changed == *contents
                };
                ensure!(
                    self.with_lines(change.address, is_same) == Ok(true),
                    "it changes file-backed code or constants"
                );
            }
        }
        Ok(())
    }

    /// Writes another copy's changes, except to the buffers that the kernel may be filling.
    pub fn apply_changes(&mut self, changes: &[Page], epoch: u64, busy: &[Range<u64>]) -> Result<()> {
        let (mut pages, _) = self.take_pages()?;
        let (mut settled, mut scratch): (_, Lines) = (Vec::new(), [[0; _]; _]);
        for change in changes {
            if self.missing.contains(&change.address) {
                continue;
            }
            let whole = extent(change.address, PAGE);
            let mapped = self.mappings.at(whole.start).filter(|_| change.address % PAGE == 0);
            let (_, mapping) = mapped.context("a changed page does not exist")?;
            ensure!(mapping.kind != Kind::Shared, "a change is outside private memory");
            let heap = self.heap_at(&whole).map(|heap| &self.heaps[heap].place);
            ensure!(heap.is_none_or(|place| *place == Place::Everywhere), "it changes a resident heap");
            let busy = Vec::from_iter(busy.iter().filter_map(|buffer| overlap(buffer, &whole)));
            // A busy page may hold bytes that no other copy has seen, so it cannot be what to compare with.
            if busy.is_empty() {
                if !pages.cached.contains_key(&whole.start) {
                    let before = pages.evicted.get(&whole.start).copied().unwrap_or(0);
                    self.with_lines(whole.start, |lines| pages.remember(whole.start, lines, before))?;
                }
                settled.push(whole.start);
            }
            match pages.cached.get_mut(&whole.start) {
                Some((changed, cached)) => {
                    *changed = epoch;
                    cached.apply(change, epoch);
                }
                None => pages.evict(whole.start, epoch),
            }
            if busy.is_empty() && mapping.kind == Kind::Anonymous && mapping.allows(super::READ_WRITE) {
                self.open(&whole);
                // SAFETY: the page is mapped, writable and open, and neither a thread nor the kernel is using it.
                lines::merge(change, unsafe { &mut *(whole.start as *mut Lines) });
            } else {
                self.apply_page(change, &mut scratch, &busy).context("a change is outside private memory")?;
            }
            if mapping.allows(libc::PROT_EXEC) {
                self.engine.invalidate(whole);
            }
        }
        // More pages than the cache keeps would look changed, and go straight back.
        if changes.len() > CACHED_PAGES / 2 {
            pages.scanned_at = None;
            for run in settled.chunk_by(|page, next| page + PAGE == *next) {
                // It fails only on memory that is not watched, which never looks changed.
                let _ = watch::protect(&extent(run[0], run.len() as u64 * PAGE));
            }
        }
        self.pages = Some(pages);
        Ok(())
    }

    fn apply_page(&self, change: &Page, scratch: &mut Lines, busy: &[Range<u64>]) -> Sys<()> {
        let place = |run: &Range<usize>| lines::places(change.address, run);
        for run in lines::runs(change.lines) {
            self.peek(place(&run).start, bytemuck::cast_slice_mut(&mut scratch[run]))?;
        }
        lines::merge(change, scratch);
        let bytes: &[u8] = bytemuck::cast_slice(scratch);
        let offset = |address| (address - change.address) as usize;
        let write = |part: Range<u64>| self.poke(part.start, &bytes[offset(part.start)..offset(part.end)]);
        lines::runs(change.lines).try_for_each(|run| match busy {
            [] => write(place(&run)),
            _ => subtract(place(&run), busy.iter().cloned()).into_iter().try_for_each(write),
        })
    }
}
