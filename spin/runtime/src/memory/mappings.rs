//! The table of the program's mappings. Spin places them itself, from this table alone, so an
//! address that is free in one domain is free in all.

use std::ops::Range;

use rangemap::RangeMap;
use wire::delta::mapping;

use crate::platform::sys::{Errno, Sys, overlap};

/// The lowest address that a mapping is placed at.
const FLOOR: u64 = 1 << 16;
pub const PROTECTIONS: i32 = libc::PROT_READ | libc::PROT_WRITE | libc::PROT_EXEC;

#[derive(Clone, Copy, PartialEq)]
pub struct Mapping {
    pub protection: i32,
    pub kind: Kind,
    /// Distinct for each time that memory got new contents other than by being written to.
    pub birth: u64,
    pub watch: Watch,
    pub on_fork: OnFork,
}

#[derive(Clone, Copy, PartialEq, strum::FromRepr)]
#[repr(i32)]
pub enum Kind {
    Anonymous = mapping::Kind::Anonymous as i32,
    File = mapping::Kind::File as i32,
    Shared = mapping::Kind::Shared as i32,
}

/// Whether the kernel is to record writes to a private mapping.
#[derive(Clone, Copy, PartialEq)]
pub enum Watch {
    NeverWritable,
    Wanted,
    On,
}

/// `madvise`'s wishes for children. The kernel is not told, since a twin is a child too.
#[derive(Clone, Copy, PartialEq)]
pub enum OnFork {
    Keep,
    Wipe,
    Drop,
}

impl Mapping {
    pub fn new(kind: Kind, protection: i32, birth: u64) -> Mapping {
        let mut mapping =
            Mapping { protection, kind, birth, watch: Watch::NeverWritable, on_fork: OnFork::Keep };
        mapping.protect(protection);
        mapping
    }

    pub fn protect(&mut self, protection: i32) {
        // `mmap` ignores other bits.
        self.protection = protection & PROTECTIONS;
        if self.allows(libc::PROT_WRITE) {
            self.note_written();
        }
    }

    pub fn note_written(&mut self) {
        if self.kind != Kind::Shared && self.watch == Watch::NeverWritable {
            self.watch = Watch::Wanted;
        }
    }

    pub fn allows(&self, access: i32) -> bool {
        self.protection & access == access
    }

    pub fn is_read_only_file(&self) -> bool {
        self.kind == Kind::File && !self.allows(libc::PROT_WRITE)
    }
}

#[derive(Default)]
pub struct Mappings {
    /// Equal neighbours are joined. A range that is inserted or removed must not be empty.
    table: RangeMap<u64, Mapping>,
    /// New mappings go below this address.
    pub ceiling: u64,
    /// From the start of the heap to the program's break.
    pub heap: Range<u64>,
    pub births: u64,
    /// Raised by every change.
    pub version: u64,
}

impl Mappings {
    pub fn next_birth(&mut self) -> u64 {
        self.births += 1;
        self.births
    }

    pub fn at(&self, address: u64) -> Option<(Range<u64>, Mapping)> {
        self.table.get_key_value(&address).map(|(range, &mapping)| (range.clone(), mapping))
    }

    pub fn iter(&self) -> impl Iterator<Item = (Range<u64>, Mapping)> {
        self.table.iter().map(|(range, &mapping)| (range.clone(), mapping))
    }

    /// The mapped parts of a range.
    pub fn within(&self, range: &Range<u64>) -> Vec<(Range<u64>, Mapping)> {
        self.parts(range).collect()
    }

    pub fn parts(&self, range: &Range<u64>) -> impl Iterator<Item = (Range<u64>, Mapping)> {
        self.table.overlapping(range).filter_map(|(whole, &mapping)| Some((overlap(whole, range)?, mapping)))
    }

    pub fn is_free(&self, range: &Range<u64>) -> bool {
        self.parts(range).next().is_none()
    }

    pub fn covers(&self, range: &Range<u64>) -> bool {
        self.table.gaps(range).next().is_none()
    }

    pub fn any(&self, range: &Range<u64>, test: impl Fn(&Mapping) -> bool) -> bool {
        self.parts(range).any(|(_, mapping)| test(&mapping))
    }

    /// The highest free range of this length that ends at or below `ceiling`.
    pub fn place(&self, length: u64, mut ceiling: u64) -> Sys<Range<u64>> {
        for (&Range { start, end }, _) in self.table.overlapping(0..ceiling).rev() {
            if ceiling.saturating_sub(end) >= length {
                break;
            }
            ceiling = start;
        }
        let start = ceiling.checked_sub(length).filter(|&start| start >= FLOOR).ok_or(Errno::NOMEM)?;
        Ok(start..ceiling)
    }

    pub fn remove(&mut self, range: &Range<u64>) {
        self.version += 1;
        self.table.remove(range.clone());
    }

    pub fn insert(&mut self, range: Range<u64>, mapping: Mapping) {
        self.version += 1;
        self.table.insert(range, mapping);
    }

    pub fn update(&mut self, range: &Range<u64>, change: impl Fn(&mut Mapping)) {
        for (part, mut mapping) in self.within(range) {
            change(&mut mapping);
            self.insert(part, mapping);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ranges(mappings: &Mappings) -> Vec<Range<u64>> {
        mappings.iter().map(|(range, _)| range).collect()
    }

    #[test]
    fn a_change_splits_a_mapping_and_undoing_it_joins_the_parts() {
        let mut mappings = Mappings::default();
        mappings.insert(0x10000..0x14000, Mapping::new(Kind::Anonymous, 3, 1));
        mappings.update(&(0x11000..0x12000), |mapping| mapping.protect(1));
        assert_eq!(ranges(&mappings), [0x10000..0x11000, 0x11000..0x12000, 0x12000..0x14000]);
        mappings.update(&(0x11000..0x12000), |mapping| mapping.protect(3));
        assert_eq!(mappings.at(0x11000).map(|(range, _)| range), Some(0x10000..0x14000));
    }

    #[test]
    fn placement_takes_the_highest_gap_that_fits() {
        let mut mappings = Mappings::default();
        mappings.insert(0x20000..0x30000, Mapping::new(Kind::File, 1, 1));
        mappings.insert(0x31000..0x50000, Mapping::new(Kind::File, 1, 2));
        assert_eq!(mappings.place(0x1000, 0x40000), Ok(0x30000..0x31000));
        assert_eq!(mappings.place(0x2000, 0x40000), Ok(0x1e000..0x20000));
        assert_eq!(mappings.place(0x11000, 0x40000), Err(Errno::NOMEM));
    }
}
