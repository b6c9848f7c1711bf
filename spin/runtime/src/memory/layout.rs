//! Making one copy's mappings the same as another's.

use std::collections::BTreeSet;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use taint::layout::{PAGE, PROGRAM_END};
use wire::delta;

use super::mappings::{Kind, Mapping, Mappings, PROTECTIONS};
use super::{FRESH, Memory, READ_WRITE, give_key, map_fixed, set_protection};
use crate::platform::keys;
use crate::platform::sys::{Sys, page_of, page_up};

impl Memory {
    pub fn layout(&self) -> delta::Layout {
        let describe = |(range, mapping): (Range<u64>, Mapping)| delta::Mapping {
            start: range.start,
            end: range.end,
            protection: mapping.protection,
            kind: mapping.kind as i32,
            birth: mapping.birth,
        };
        let mappings = self.mappings.iter().map(describe).collect();
        delta::Layout { mappings, brk: self.mappings.heap.end, births: self.mappings.births }
    }

    /// At home: a twin can have changed only anonymous memory.
    pub fn vet_layout(&self, layout: &delta::Layout) -> Result<()> {
        let (table, own) = (table_of(layout)?, table_of(&self.layout())?);
        let backed = |all: &Mappings| Vec::from_iter(all.iter().filter(|(_, it)| it.kind != Kind::Anonymous));
        ensure!(backed(&table) == backed(&own), "it changes a mapping of a file or of shared memory");
        let shape = |(part, it): (Range<u64>, Mapping)| (part, it.protection, it.birth);
        let is_kept = |range| table.parts(range).map(shape).eq(self.mappings.parts(range).map(shape));
        ensure!(
            self.heaps.iter().all(|heap| is_kept(&heap.range)),
            "it changes the mapping of a resident heap"
        );
        ensure!((self.mappings.heap.start..=PROGRAM_END).contains(&layout.brk), "the break is out of range");
        ensure!((self.mappings.births..1 << 63).contains(&layout.births), "its count of mappings is wrong");
        Ok(())
    }

    /// Maps, unmaps and protects until the layout is the given one. New memory is zero.
    pub fn adopt_layout(&mut self, layout: &delta::Layout) -> Result<()> {
        let wanted = table_of(layout)?;
        let both = self.mappings.iter().chain(wanted.iter());
        let edges =
            Vec::from_iter(both.flat_map(|(range, _)| [range.start, range.end]).collect::<BTreeSet<_>>());
        for range in edges.windows(2).map(|pair| pair[0]..pair[1]) {
            let find = |mappings: &Mappings| mappings.at(range.start).map(|(_, mapping)| mapping);
            // A table may run on from a library's file into its zeroed data. If a twin had only that part, a secret
            // index would decide whether it resigns.
            let below = range.start.wrapping_sub(1);
            let missing_below = wanted.at(below).map(|(_, it)| it).filter(|_| self.missing.contains(&below));
            let is_missing = |new: Mapping| match new.kind {
                Kind::Anonymous => {
                    missing_below.is_some_and(|it| it.kind == Kind::File && it.birth < new.birth)
                }
                kind => kind == Kind::File,
            };
            match (find(&self.mappings), find(&wanted)) {
                (None, None) => {}
                (Some(_), None) => self.unmap(&range)?,
                (Some(old), Some(new)) if old.birth == new.birth => {
                    self.adopt_protection(&range, old, new)?
                }
                // Emptied in place, it stays one mapping to the kernel, as `mremap` needs.
                (Some(old), Some(new))
                    if (old.kind, new.kind) == (Kind::Anonymous, Kind::Anonymous) && !is_missing(new) =>
                {
                    self.discard(&range)?;
                    self.adopt_protection(&range, old, new)?;
                    self.mappings.update(&range, |mapping| mapping.birth = new.birth);
                }
                (_, Some(new)) => {
                    let placeholder = new.kind == Kind::Shared || is_missing(new);
                    ensure!(!placeholder || self.lacks_shared, "only home can map a file");
                    let protection = if placeholder { libc::PROT_NONE } else { new.protection };
                    map_fixed(&range, protection, FRESH, -1, 0)?;
                    self.forget(&range);
                    self.missing.extend(is_missing(new).then(|| range.clone()));
                    self.mappings.insert(range.clone(), new);
                    self.pin_new(&range)
                        .context("cannot lock the memory that was mapped there; raise `ulimit -l`")?;
                }
            }
        }
        self.mappings.heap.end = layout.brk;
        self.mappings.births = layout.births;
        Ok(())
    }

    fn adopt_protection(&mut self, range: &Range<u64>, old: Mapping, new: Mapping) -> Sys<()> {
        match old.kind {
            _ if old.protection == new.protection => {}
            kind if kind == Kind::Shared || self.missing.overlaps(range) => {
                self.mappings.update(range, |mapping| mapping.protect(new.protection))
            }
            _ => self.protect(range, new.protection)?,
        }
        Ok(())
    }

    /// A forked twin lacks the files that the child has mapped since, as a server's worker does to look up its user. If
    /// it needs any byte of them, it resigns, and home makes the visit again with a twin that it plants.
    pub fn require_files(&self, range: &Range<u64>) {
        if !range.is_empty() && self.missing.overlaps(range) {
            crate::spry::resign();
        }
    }

    /// In the clone that will be a twin: shared memory stays at home, and so does what `/proc` shows.
    pub fn drop_shared(&mut self) -> Sys<()> {
        (self.lacks_shared, self.title) = (true, None);
        let mut shared = self.mappings.iter().filter(|(_, mapping)| mapping.kind == Kind::Shared);
        shared.try_for_each(|(range, _)| map_fixed(&range, libc::PROT_NONE, FRESH, -1, 0))
    }

    /// In a twin: lets one instruction use the placeholder of a shared mapping.
    pub fn lend_shared(&self, places: &Range<u64>) -> Sys<()> {
        set_protection(&(page_of(places.start)..page_up(places.end)), READ_WRITE)
    }

    pub fn return_shared(&self, places: &Range<u64>) {
        let pages = page_of(places.start)..page_up(places.end);
        map_fixed(&pages, libc::PROT_NONE, FRESH, -1, 0).expect("it was so before");
    }

    /// In a new twin, which has no locked page yet.
    pub fn renew_keys(&self) -> Sys<()> {
        keys::start();
        let mut private = self.mappings.iter().filter(|(_, mapping)| mapping.kind != Kind::Shared);
        private.try_for_each(|(range, mapping)| give_key(&range, mapping.protection))
    }

    /// The birth of the newest private file mapping. A twin planted before it cannot have the file.
    pub fn newest_file(&self) -> u64 {
        let files = self.mappings.iter().filter(|(_, mapping)| mapping.kind == Kind::File);
        files.map(|(_, mapping)| mapping.birth).max().unwrap_or(0)
    }
}

fn table_of(layout: &delta::Layout) -> Result<Mappings> {
    let (mut table, mut floor) = (Mappings::default(), 0);
    for &delta::Mapping { start, end, protection, kind, birth } in &layout.mappings {
        ensure!(end <= PROGRAM_END, "a mapping is outside the program's memory");
        let is_sound = floor <= start && start < end && (start | end) % PAGE == 0;
        let is_sound = is_sound && protection & !PROTECTIONS == 0 && birth <= layout.births;
        let kind = Kind::from_repr(kind).filter(|_| is_sound).context("a mapping is malformed")?;
        table.insert(start..end, Mapping::new(kind, protection, birth));
        floor = end;
    }
    Ok(table)
}
