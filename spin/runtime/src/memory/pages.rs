//! Which memory has changed since an epoch.
//!
//! The kernel says which pages were written (asynchronous write-protection and PAGEMAP_SCAN). Those
//! are compared with a bounded cache of their last contents, which keeps an epoch for each line; a
//! page that is not cached changes as a whole. Busy pages are left unprotected for a while, since
//! comparing a page costs less than a write fault.
//!
//! All of this runs on redacted memory, so neither the cache nor a change depends on a secret.

use anyhow::{Context, Result, ensure};
use std::collections::BTreeMap;
use std::ops::Range;
use taint::layout::{PAGE, PROGRAM_END};
use wire::delta::Page;

use super::Memory;
use super::mappings::{Kind, Mapping, Watch};
use super::watch;
use crate::machine::descriptors::Own;
use crate::machine::sys::{Sys, extent, overlap, subtract};

const LINE: usize = 64;
const LINES: usize = PAGE as usize / LINE;
const CACHED_PAGES: usize = 2048;
/// Written pages are protected again after this many scans, or as soon as there are this many.
const PROTECT_EVERY: u32 = 128;
const MOST_UNPROTECTED: u64 = 384;

type Lines = [[u64; LINE / 8]; LINES];

#[derive(Default)]
pub struct Pages {
    /// When each page last changed. A page that is not here is as it was when watching began.
    changed: BTreeMap<u64, u64>,
    cache: BTreeMap<u64, Box<Cached>>,
    scans: u32,
}

struct Cached {
    lines: Lines,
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
    fn observe(&mut self, page: u64, lines: &Lines, epoch: u64) {
        let Some(cached) = self.cache.get_mut(&page) else {
            self.changed.insert(page, epoch);
            return self.remember(page, Cached { lines: *lines, epochs: [epoch; LINES] });
        };
        let mut changed = false;
        for ((old, new), dated) in cached.lines.iter_mut().zip(lines).zip(&mut cached.epochs) {
            if old.iter().zip(new).fold(0, |difference, (old, new)| difference | old ^ new) != 0 {
                (*old, *dated, changed) = (*new, epoch, true);
            }
        }
        if changed {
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
        for page in written.into_iter().chain(already_written).flat_map(|range| range.step_by(PAGE as usize))
        {
            self.with_lines(page, |lines| pages.observe(page, lines, epoch))?;
        }
        self.pages = Some(pages);
        Ok(())
    }

    /// Looks at a page's contents, in place where that cannot fault.
    fn with_lines<R>(&self, page: u64, look: impl FnOnce(&Lines) -> R) -> Sys<R> {
        let is_plain = |mapping: Mapping| mapping.kind == Kind::Anonymous && mapping.allows(libc::PROT_READ);
        if self.mappings.at(page).is_some_and(|(_, mapping)| is_plain(mapping)) {
            self.open(&extent(page, PAGE));
            // SAFETY: the page is mapped, readable and open, and no thread of the program runs during a move.
            // The kernel may be filling a buffer there, and then the next scan reports the page again.
            return Ok(look(unsafe { &*(page as *const Lines) }));
        }
        let mut lines: Lines = [[0; _]; _];
        self.peek(page, bytemuck::cast_slice_mut(&mut lines))?;
        Ok(look(&lines))
    }

    pub fn changes_since(&self, base: u64) -> Result<Vec<Page>> {
        let pages = self.pages.as_ref().context("writes are not watched")?;
        let change = |address: u64| match pages.cache.get(&address) {
            Some(cached) => {
                let lines = (0..LINES)
                    .filter(|&line| cached.epochs[line] > base)
                    .fold(0, |set, line| set | 1 << line);
                Ok(Page { address, lines, data: select(&cached.lines, lines) })
            }
            None => self.with_lines(address, |lines| Page {
                address,
                lines: !0,
                data: bytemuck::cast_slice(lines).to_vec(),
            }),
        };
        let newer = pages.changed.iter().filter(|&(_, &epoch)| epoch > base);
        Ok(newer.map(|(&address, _)| change(address)).collect::<Sys<_>>()?)
    }

    /// At home: a twin cannot have written to a file's read-only pages, though it may repeat what they hold.
    pub fn vet_changes(&self, changes: &[Page]) -> Result<()> {
        for change in changes {
            ensure!(change.address < PROGRAM_END, "it changes memory outside the program's");
            ensure!(
                change.address % PAGE == 0 && change.data.len() == LINE * change.lines.count_ones() as usize,
                "a changed page is malformed"
            );
            if self.mappings.at(change.address).is_some_and(|(_, mapping)| mapping.is_read_only_file()) {
                let present = self.with_lines(change.address, |lines| select(lines, change.lines));
                ensure!(present.as_ref() == Ok(&change.data), "it changes file-backed code or constants");
            }
        }
        Ok(())
    }

    /// Writes another copy's changes, except to the buffers that the kernel may be filling.
    pub fn apply_changes(&mut self, changes: &[Page], epoch: u64, busy: &[Range<u64>]) -> Result<()> {
        self.watch_new_mappings()?;
        let mut pages = self.pages.take().context("writes are not watched")?;
        let mut settled = Vec::new();
        for change in changes {
            let whole = extent(change.address, PAGE);
            let mapped = self.mappings.at(whole.start).filter(|_| change.address % PAGE == 0);
            let (_, mapping) = mapped.context("a changed page does not exist")?;
            ensure!(mapping.kind != Kind::Shared, "a change is outside private memory");
            let busy = Vec::from_iter(busy.iter().filter_map(|buffer| overlap(buffer, &whole)));
            let before = pages.changed.insert(whole.start, epoch).unwrap_or(0);
            // A busy page may hold bytes that no other copy has seen, so it cannot be what to compare with.
            if busy.is_empty() {
                if !pages.cache.contains_key(&whole.start) {
                    pages.remember(
                        whole.start,
                        Cached {
                            lines: self.with_lines(whole.start, |lines| *lines)?,
                            epochs: [before; LINES],
                        },
                    );
                }
                settled.push(whole.start);
            }
            self.apply_page(change, epoch, pages.cache.get_mut(&whole.start).map(Box::as_mut), &busy)?;
            if mapping.allows(libc::PROT_EXEC) {
                self.engine.invalidate(whole);
            }
        }
        // More pages than the cache keeps would look changed, and go straight back.
        if changes.len() > CACHED_PAGES / 2 {
            for run in settled.chunk_by(|page, next| page + PAGE == *next) {
                // It fails only on memory that is not watched, which never looks changed.
                let _ = watch::protect(&extent(run[0], run.len() as u64 * PAGE));
            }
        }
        self.pages = Some(pages);
        Ok(())
    }

    fn apply_page(
        &self,
        change: &Page,
        epoch: u64,
        mut cached: Option<&mut Cached>,
        busy: &[Range<u64>],
    ) -> Result<()> {
        let mut rest = &change.data[..];
        for run in runs(change.lines) {
            let data = rest.split_off(..run.len() * LINE).context("a changed page is cut short")?;
            let range = extent(change.address + (run.start * LINE) as u64, data.len() as u64);
            let write = |part: &Range<u64>| {
                self.poke(
                    part.start,
                    &data[(part.start - range.start) as usize..(part.end - range.start) as usize],
                )
            };
            match busy {
                [] => write(&range),
                _ => subtract(range.clone(), busy.iter().cloned()).iter().try_for_each(write),
            }
            .context("a change is outside private memory")?;
            if let Some(cached) = &mut cached {
                cached.epochs[run.clone()].fill(epoch);
                bytemuck::cast_slice_mut(&mut cached.lines[run]).copy_from_slice(data);
            }
        }
        Ok(())
    }
}

/// The bytes of the lines whose bits are set.
fn select(lines: &Lines, chosen: u64) -> Vec<u8> {
    let mut data = Vec::with_capacity(LINE * chosen.count_ones() as usize);
    runs(chosen).for_each(|run| data.extend_from_slice(bytemuck::cast_slice(&lines[run])));
    data
}

/// The stretches of set bits.
fn runs(mut bits: u64) -> impl Iterator<Item = Range<usize>> {
    std::iter::from_fn(move || {
        let start = (bits != 0).then(|| bits.trailing_zeros())?;
        let end = start + (bits >> start).trailing_ones();
        bits &= u64::MAX.checked_shl(end).unwrap_or(0);
        Some(start as usize..end as usize)
    })
}
