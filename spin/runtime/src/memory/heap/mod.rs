//! Resident heaps: where the blocks of a summary's `resident` functions come from.
//!
//! A heap is ordinary memory until the process has a secret that lists its summary. From then on it stays in the domain
//! where that happened, labelled or not, and other copies of the process have inaccessible pages in its place.
//!
//! A heap is locked and opened as a whole, whatever its labels. So native code never gets far with one of its blocks,
//! which the C library's allocator would not recognise.

mod blocks;

use std::cell::Cell;
use std::ops::Range;

use taint::Run;
use taint::layout::PAGE;

pub use self::blocks::Blocks;
use super::mappings::Watch;
use super::{FRESH, Memory, READ_WRITE, Span, map_fixed, set_protection};
use crate::platform::sys::{Sys, extent, overlap, subtract};

const SIZE: u64 = 256 << 20;
const SHELF: u64 = 16 << 20;
/// How far below other mappings a heap is. A word that has the upper half of any other pointer is then not taken for one into it.
const DISTANCE: u64 = 0x6a7 << 32;
/// `pop rax; ret`
const RESUME: [u8; 2] = [0x58, 0xc3];

pub struct Heap {
    pub summary: String,
    pub range: Range<u64>,
    pub place: Place,
    /// While it is away, what system calls have written to it since the last move.
    pub writes: Vec<Span>,
    pub(super) is_locked: Cell<bool>,
}

#[derive(Clone, PartialEq)]
pub enum Place {
    /// It has met no secret, and travels with the process.
    Everywhere,
    /// It stays here, for these secrets.
    Here(Vec<String>),
    /// The class with this number says where it is.
    Away(u32),
}

impl Heap {
    /// Ordinary memory, for the heap's holes while the process is away from it.
    pub fn shelf(&self) -> Range<u64> {
        self.range.start - SHELF..self.range.start
    }

    /// Those for which it stays here.
    pub fn secrets(&self) -> &[String] {
        if let Place::Here(secrets) = &self.place { secrets } else { &[] }
    }

    /// A page of ordinary memory, for the calls that wait until the process is next with the heap.
    pub fn queue(&self) -> u64 {
        self.shelf().start - PAGE
    }

    /// Code that takes a result from the stack, and returns it.
    pub fn resume(&self) -> u64 {
        self.queue() - PAGE
    }

    pub fn is_away(&self) -> bool {
        matches!(self.place, Place::Away(_))
    }

    pub fn is_here(&self) -> bool {
        matches!(self.place, Place::Here(_))
    }

    pub(super) fn lock(&self) -> Sys<()> {
        if self.is_locked.replace(true) { Ok(()) } else { set_protection(&self.range, libc::PROT_NONE) }
    }

    pub(super) fn open(&self) {
        self.is_locked.set(false);
        set_protection(&self.range, READ_WRITE).expect("restoring a protection splits no mapping");
    }
}

impl Memory {
    /// At home. It takes the place of any earlier heap of that summary for new blocks.
    pub fn add_heap(&mut self, summary: String) -> Sys<()> {
        let area = self.mappings.place(2 * PAGE + SHELF + SIZE, self.mappings.ceiling - DISTANCE)?;
        self.map_anonymous(area.clone(), READ_WRITE)?;
        self.write(area.start, &RESUME)?;
        self.protect(&extent(area.start, PAGE), libc::PROT_READ | libc::PROT_EXEC)?;
        self.exclude_native_threads();
        let range = area.end - SIZE..area.end;
        self.heaps.push(Heap {
            summary,
            range,
            place: Place::Everywhere,
            writes: Vec::new(),
            is_locked: false.into(),
        });
        Ok(())
    }

    /// The number of the heap that a summary's functions allocate from.
    pub fn heap_of(&self, summary: &str) -> Option<usize> {
        self.heaps.iter().rposition(|heap| heap.summary == summary)
    }

    /// The number of a heap that has any of these places.
    pub fn heap_at(&self, places: &Range<u64>) -> Option<usize> {
        self.heaps.iter().position(|heap| overlap(&heap.range, places).is_some())
    }

    /// The same, if that heap is away.
    pub fn absent_heap_at(&self, places: &Range<u64>) -> Option<usize> {
        self.heap_at(places).filter(|&heap| self.heaps[heap].is_away())
    }

    /// The labelled runs among some places, but for those in the heaps that pass a test.
    pub fn runs_outside(&self, places: Range<u64>, test: impl Fn(&Heap) -> bool) -> Vec<Run> {
        self.runs_in(subtract(places, self.heaps.iter().filter(|it| test(it)).map(|it| it.range.clone())))
    }

    /// Ascending.
    pub fn labelled_outside_heaps(&self) -> Vec<Range<u64>> {
        let outside =
            subtract(0..taint::layout::PROGRAM_END, self.heaps.iter().map(|heap| heap.range.clone()));
        outside.into_iter().flat_map(|places| self.labels().labelled(places)).collect()
    }

    /// From now on no delta has any of a heap's pages.
    pub fn keep_heap(&mut self, index: usize, secrets: Vec<String>) {
        let range = self.heaps[index].range.clone();
        if !self.heaps[index].is_here() {
            // If the kernel goes on reporting writes, `Watch` is what counts.
            let _ = self.pause_watching(&range);
            self.mappings.update(&range, |mapping| mapping.watch = Watch::NeverWritable);
            self.pages.iter_mut().for_each(|pages| pages.forget(&range));
        }
        self.heaps[index].place = Place::Here(secrets);
    }

    /// Drops this copy of a heap, if there is one.
    pub fn vacate_heap(&mut self, index: usize, place: Place) -> Sys<()> {
        let range = self.heaps[index].range.clone();
        if !self.heaps[index].is_away() {
            map_fixed(&range, libc::PROT_NONE, FRESH, -1, 0)?;
            self.forget(&range);
            self.mappings.update(&range, |mapping| mapping.watch = Watch::NeverWritable);
        }
        self.heaps[index].place = place;
        self.heaps[index].lock()
    }

    /// In the clone that will be a twin. Its first delta says where each heap is.
    pub fn drop_heaps(&mut self) -> Sys<()> {
        for index in 0..self.heaps.len() {
            if self.heaps[index].place != Place::Everywhere {
                self.vacate_heap(index, Place::Everywhere)?;
                self.heaps[index].open();
            }
        }
        Ok(())
    }
}
