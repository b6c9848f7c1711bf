//! Which memory has changed since an epoch.
//!
//! The kernel says which pages were written (asynchronous write-protection and PAGEMAP_SCAN). Those
//! are compared with a bounded cache of their last contents, which keeps an epoch for each line; a
//! page that is not cached changes as a whole. Busy pages are left unprotected for a while, since
//! comparing a page costs less than a write fault.
//!
//! All of this runs on redacted memory, so neither the cache nor a change depends on a secret.

use anyhow::{Context, Result};
use std::collections::BTreeMap;
use std::ops::Range;
use taint::layout::PAGE;
use wire::delta::Span;

use super::Memory;
use super::mappings::{Kind, Watch};
use super::watch;
use crate::machine::descriptors::Own;
use crate::machine::sys::{Sys, extent, page_of, page_up, subtract};

const LINE: usize = 64;
const LINES: usize = PAGE as usize / LINE;
const CACHED_PAGES: usize = 2048;
/// Written pages are protected again after this many scans, or as soon as there are this many.
const PROTECT_EVERY: u32 = 128;
const MOST_UNPROTECTED: u64 = 384;

#[derive(Default)]
pub struct Pages {
    /// When each page last changed. A page that is not here is as it was when watching began.
    changed: BTreeMap<u64, u64>,
    cache: BTreeMap<u64, Box<Cached>>,
    scans: u32,
}

struct Cached {
    lines: [[u8; LINE]; LINES],
    epochs: [u64; LINES],
}

impl Pages {
    pub fn forget(&mut self, range: &Range<u64>) {
        while let Some((&page, _)) = self.changed.range(range.clone()).next() {
            self.changed.remove(&page);
            self.cache.remove(&page);
        }
    }

    /// Notes a page's present contents.
    fn observe(&mut self, page: u64, lines: &[[u8; LINE]; LINES], epoch: u64) {
        let Some(cached) = self.cache.get_mut(&page) else {
            self.changed.insert(page, epoch);
            return self.remember(page, Cached { lines: *lines, epochs: [epoch; LINES] });
        };
        if cached.lines != *lines {
            for index in (0..LINES).filter(|&index| cached.lines[index] != lines[index]) {
                cached.epochs[index] = epoch;
            }
            cached.lines = *lines;
            self.changed.insert(page, epoch);
        }
    }

    fn remember(&mut self, page: u64, cached: Cached) {
        if self.cache.len() >= CACHED_PAGES {
            let mut by_age: Vec<u64> = self.cache.keys().copied().collect();
            by_age.sort_by_key(|page| self.changed[page]);
            by_age[..CACHED_PAGES / 2].iter().for_each(|page| _ = self.cache.remove(page));
        }
        self.cache.insert(page, Box::new(cached));
    }
}

impl Memory {
    /// Starts recording writes. `Own::Pagemap` must be this process's.
    pub fn watch_writes(&mut self) -> Result<()> {
        let start = |memory: &mut Memory| {
            watch::open()?;
            memory.watch_new_mappings()?;
            watch::written(true)
        };
        start(self)
            .context("cannot watch for written pages; Spin needs userfaultfd and Linux 6.7 or later")?;
        self.pages = Some(Pages::default());
        Ok(())
    }

    /// In a forked child, which the kernel does not watch.
    pub fn stop_watching(&mut self) {
        self.pages = None;
        Own::WriteFaults.close();
        Own::Pagemap.close();
        self.change_watch(Watch::On, Watch::Wanted);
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

    /// Dates everything written since the last call to `epoch`.
    pub fn collect_changes(&mut self, epoch: u64) -> Result<()> {
        let already_written = self.watch_new_mappings()?;
        let mut pages = self.pages.take().context("writes are not watched")?;
        pages.scans += 1;
        let mut written = watch::written(false)?;
        let count: u64 = written.iter().map(|range| (range.end - range.start) / PAGE).sum();
        if count > MOST_UNPROTECTED || pages.scans.is_multiple_of(PROTECT_EVERY) {
            written = watch::written(true)?;
        }
        let mut lines = [[0; LINE]; LINES];
        for page in written.into_iter().chain(already_written).flat_map(|range| range.step_by(PAGE as usize))
        {
            self.peek(page, lines.as_flattened_mut())?;
            pages.observe(page, &lines, epoch);
        }
        self.pages = Some(pages);
        Ok(())
    }

    pub fn changes_since(&self, base: u64) -> Result<Vec<Span>> {
        let pages = self.pages.as_ref().context("writes are not watched")?;
        let mut spans: Vec<Span> = Vec::new();
        let mut add = |start: u64, data: &[u8]| match spans.last_mut() {
            Some(last) if last.start + last.data.len() as u64 == start => last.data.extend_from_slice(data),
            _ => spans.push(Span { start, data: data.to_vec() }),
        };
        for (&page, _) in pages.changed.iter().filter(|&(_, &epoch)| epoch > base) {
            if let Some(cached) = pages.cache.get(&page) {
                let newer = (0..LINES).filter(|&index| cached.epochs[index] > base);
                newer.for_each(|index| add(page + (index * LINE) as u64, &cached.lines[index]));
            } else {
                let mut whole = [0; PAGE as usize];
                self.peek(page, &mut whole)?;
                add(page, &whole);
            }
        }
        Ok(spans)
    }

    /// Writes another copy's changes, except to the buffers that the kernel may be filling.
    pub fn apply_changes(&mut self, spans: &[Span], epoch: u64, busy: &[Range<u64>]) -> Result<()> {
        self.watch_new_mappings()?;
        let mut pages = self.pages.take().context("writes are not watched")?;
        for span in spans {
            let range = extent(span.start, span.data.len() as u64);
            let data = |part: &Range<u64>| {
                &span.data[(part.start - range.start) as usize..(part.end - range.start) as usize]
            };
            for part in subtract(range.clone(), busy.iter().cloned()) {
                self.poke(part.start, data(&part)).context("a change is outside private memory")?;
            }
            for page in (page_of(range.start)..range.end).step_by(PAGE as usize) {
                let part = range.start.max(page)..range.end.min(page + PAGE);
                let before = pages.changed.insert(page, epoch).unwrap_or(0);
                if !pages.cache.contains_key(&page) {
                    let mut cached = Cached { lines: [[0; LINE]; LINES], epochs: [before; LINES] };
                    self.peek(page, cached.lines.as_flattened_mut())?;
                    if busy.iter().any(|buffer| buffer.start < page + PAGE && page < buffer.end) {
                        // What was read may hold bytes that no other copy has seen.
                        continue;
                    }
                    pages.remember(page, cached);
                }
                let cached = pages.cache.get_mut(&page).expect("just cached");
                let within = (part.start - page) as usize..(part.end - page) as usize;
                cached.epochs[within.start / LINE..within.end.div_ceil(LINE)].fill(epoch);
                cached.lines.as_flattened_mut()[within].copy_from_slice(data(&part));
            }
            if self.mappings.at(range.start).is_some_and(|(_, mapping)| mapping.allows(libc::PROT_EXEC)) {
                self.engine.invalidate(range);
            }
        }
        // More pages than the cache keeps would look changed, and go straight back.
        if spans.len() + spans.iter().map(|span| span.data.len()).sum::<usize>() / PAGE as usize
            > CACHED_PAGES / 2
        {
            let whole = |range: Range<u64>| page_of(range.start)..page_up(range.end);
            let written = spans.iter().map(|span| whole(extent(span.start, span.data.len() as u64)));
            for range in written.flat_map(|range| subtract(range, busy.iter().cloned().map(whole))) {
                // It fails only on memory that is not watched, which never looks changed.
                let _ = watch::protect(&range);
            }
        }
        self.pages = Some(pages);
        Ok(())
    }
}
