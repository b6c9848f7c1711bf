//! Register labels, in a form that translated code tests or sets with one instruction.
//!
//! The register file is cut into *slots*, mostly one for each register. A *shape* is the number given to
//! one pattern of labels over a slot's bytes; shape 0 is all public. The current shape of each slot is
//! at [`address`].

use super::intersect;
use crate::layout::{CONTEXT, Mapping, PAGE, REGISTERS};
use crate::regs;
use rustc_hash::FxHashMap;
use std::io;
use std::ops::Range;

pub type Shape = u32;
/// One bit for each slot. The first sixteen are the general registers.
pub type Slots = u128;
type Pattern = [u8; 64];

pub const SLOTS: usize = 77;
const CURRENT: u64 = CONTEXT - PAGE;

/// The places in a slot.
pub const fn places(slot: usize) -> Range<u64> {
    match slot {
        0..16 => regs::gpr(slot),
        // SSE keeps all but the low 16 bytes. In one slot with those, its results would depend on the old shape.
        16..48 => {
            let Range { start, end } = regs::vector((slot - 16) / 2);
            if slot.is_multiple_of(2) { start..start + 16 } else { start + 16..end }
        }
        48..64 => regs::vector(slot - 32),
        64..72 => regs::mask(slot - 64),
        72 => regs::STATUS_FLAGS,
        73 => regs::STATUS_FLAGS.end..regs::FLAGS.end,
        74 => regs::MXCSR,
        75 => regs::X87.start..regs::X87.start + 64,
        _ => regs::X87.start + 64..regs::X87.end,
    }
}

static SLOT_AT: [u8; regs::BYTES] = {
    let mut table = [0; regs::BYTES];
    let (mut offset, mut slot) = (0, 0);
    while offset < regs::BYTES {
        if REGISTERS + offset as u64 == places(slot).end {
            slot += 1;
        }
        table[offset] = slot as u8;
        offset += 1;
    }
    table
};

/// The slots that hold any of these places.
pub fn touching(range: Range<u64>) -> Slots {
    let range = intersect(&range, &regs::ALL);
    if range.is_empty() {
        return 0;
    }
    let offsets = regs::offsets(range);
    (2 << SLOT_AT[offsets.end - 1]) - (1 << SLOT_AT[offsets.start])
}

/// The positions of the bits that are set, ascending.
pub fn each(bits: impl Into<u128>) -> impl Iterator<Item = usize> {
    let mut bits = bits.into();
    std::iter::from_fn(move || {
        let lowest = (bits != 0).then(|| bits.trailing_zeros() as usize)?;
        bits &= bits - 1;
        Some(lowest)
    })
}

/// Where translated code finds a slot's shape.
pub fn address(slot: usize) -> u64 {
    CURRENT + (slot * size_of::<Shape>()) as u64
}

pub struct Shapes {
    _current: Mapping,
    patterns: Vec<Pattern>,
    numbers: FxHashMap<Pattern, Shape>,
}

impl Shapes {
    pub fn new() -> io::Result<Self> {
        let current = Mapping::new(CURRENT, PAGE, libc::PROT_READ | libc::PROT_WRITE)?;
        Ok(Self { _current: current, patterns: vec![[0; 64]], numbers: FxHashMap::default() })
    }

    pub fn current(&self) -> &[Shape; SLOTS] {
        // SAFETY: `self` owns the mapping, and translated code runs only while `self` is borrowed mutably.
        unsafe { &*(CURRENT as *const _) }
    }

    pub fn current_mut(&mut self) -> &mut [Shape; SLOTS] {
        // SAFETY: `self` owns the mapping, which is writable.
        unsafe { &mut *(CURRENT as *mut _) }
    }

    pub fn are_public(&self) -> bool {
        self.current().iter().fold(0, |all, shape| all | shape) == 0
    }

    pub fn get(&self, slot: usize) -> &[u8] {
        &self.patterns[self.current()[slot] as usize][..regs::offsets(places(slot)).len()]
    }

    pub fn set(&mut self, slot: usize, labels: &[u8]) {
        let mut pattern = [0; 64];
        pattern[..labels.len()].copy_from_slice(labels);
        self.current_mut()[slot] = self.number(pattern);
    }

    /// How many shapes have a number.
    pub fn count(&self) -> usize {
        self.patterns.len()
    }

    /// Forgets the shapes that no slot has now. No translation may outlive this.
    pub fn renumber(&mut self) {
        let old = std::mem::replace(&mut self.patterns, vec![[0; 64]]);
        self.numbers = FxHashMap::default();
        for slot in 0..SLOTS {
            self.current_mut()[slot] = self.number(old[self.current()[slot] as usize]);
        }
    }

    /// Shows `visit` each labelled slot's part of the range.
    pub(super) fn visit(&self, range: Range<u64>, mut visit: impl FnMut(u64, &[u8])) {
        for slot in each(touching(range.clone())).filter(|&slot| self.current()[slot] != 0) {
            let (start, part) = part(slot, &range);
            visit(start, &self.get(slot)[part]);
        }
    }

    /// Lets `edit` change each slot's part of the range.
    pub(super) fn edit(&mut self, range: Range<u64>, mut edit: impl FnMut(u64, &mut [u8])) {
        for slot in each(touching(range.clone())) {
            let mut pattern = self.patterns[self.current()[slot] as usize];
            let (start, part) = part(slot, &range);
            edit(start, &mut pattern[part]);
            self.current_mut()[slot] = self.number(pattern);
        }
    }

    fn number(&mut self, pattern: Pattern) -> Shape {
        if pattern == [0; 64] {
            return 0;
        }
        *self.numbers.entry(pattern).or_insert_with(|| {
            self.patterns.push(pattern);
            (self.patterns.len() - 1) as Shape
        })
    }
}

/// The first place of `range` within a slot, and the slot's bytes that it covers.
fn part(slot: usize, range: &Range<u64>) -> (u64, Range<usize>) {
    let whole = places(slot);
    let part = intersect(&whole, range);
    (part.start, (part.start - whole.start) as usize..(part.end - whole.start) as usize)
}
