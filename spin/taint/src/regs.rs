//! The flat register file: every register byte that can carry a label, at the same offset on any CPU.

use crate::layout::REGISTERS;
use std::ops::Range;

pub const RAX: usize = 0;
pub const RCX: usize = 1;
pub const RDX: usize = 2;
pub const RBX: usize = 3;
pub const RSP: usize = 4;
pub const RBP: usize = 5;
pub const RSI: usize = 6;
pub const RDI: usize = 7;
pub const R8: usize = 8;
pub const R9: usize = 9;
pub const R10: usize = 10;
pub const R11: usize = 11;
pub const R12: usize = 12;
pub const R13: usize = 13;
pub const R14: usize = 14;
pub const R15: usize = 15;

pub const GPRS: Range<u64> = REGISTERS..REGISTERS + 16 * 8;
/// `zmm0` to `zmm31`.
pub const VECTORS: Range<u64> = GPRS.end..GPRS.end + 32 * 64;
/// `k0` to `k7`.
pub const MASKS: Range<u64> = VECTORS.end..VECTORS.end + 8 * 8;
/// One byte, 0 or 1, for each of [`FLAG_BITS`].
pub const FLAGS: Range<u64> = MASKS.end..MASKS.end + FLAG_BITS.len() as u64;
/// The six flags that arithmetic sets.
pub const STATUS_FLAGS: Range<u64> = FLAGS.start..FLAGS.start + 6;
pub const ZERO_FLAG: Range<u64> = FLAGS.start + 3..FLAGS.start + 4;
pub const MXCSR: Range<u64> = FLAGS.end..FLAGS.end + 4;
/// The control word, status word and abridged tags, then eight registers of ten bytes.
pub const X87: Range<u64> = MXCSR.end..MXCSR.end + 5 + 8 * 10;
pub const ALL: Range<u64> = REGISTERS..X87.end;
pub const BYTES: usize = (ALL.end - ALL.start) as usize;

/// In `rflags`.
pub const DIRECTION_FLAG: u64 = 1 << 10;
/// The positions in RFLAGS of CF, PF, AF, ZF, SF, OF, DF, AC and ID.
pub const FLAG_BITS: [u32; 9] = [0, 2, 4, 6, 7, 11, 10, 18, 21];

const fn nth(file: Range<u64>, size: u64, n: usize) -> Range<u64> {
    let start = file.start + size * n as u64;
    assert!(start < file.end);
    start..start + size
}

pub const fn gpr(n: usize) -> Range<u64> {
    nth(GPRS, 8, n)
}

pub const fn vector(n: usize) -> Range<u64> {
    nth(VECTORS, 64, n)
}

pub const fn mask(n: usize) -> Range<u64> {
    nth(MASKS, 8, n)
}

/// Where these places are in [`Cpu::flatten`](crate::Cpu::flatten).
pub const fn offsets(places: Range<u64>) -> Range<usize> {
    (places.start - REGISTERS) as usize..(places.end - REGISTERS) as usize
}
