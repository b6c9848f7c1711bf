//! Byte-exact replacements for glibc's vector string functions.
//!
//! glibc's routines load whole vectors, and so compute with whatever lies beside a string. Tracked mode
//! runs these instead, so that a neighbour's secret causes no move and labels no result. They form one
//! position-independent blob, to be copied into the program's address space. Each follows the System V
//! ABI. Those that ignore case may leave the work to the routine that they replace, whose address they expect in `r11`.

use std::ffi::CStr;

std::arch::global_asm!(include_str!("strings.s"), options(raw));

/// One record of the index that the `entry` macro in `strings.s` builds.
#[repr(C)]
struct Entry {
    offset: u16,
    name: [u8; 14],
}

unsafe extern "C" {
    static spin_exact_code: u8;
    static spin_exact_index: Entry;
    safe static spin_exact_code_size: usize;
    safe static spin_exact_index_length: usize;
}

/// The machine code of all the routines.
pub fn code() -> &'static [u8] {
    // SAFETY: `strings.s` puts this many read-only bytes at this symbol.
    unsafe { std::slice::from_raw_parts(&raw const spin_exact_code, spin_exact_code_size) }
}

/// Each glibc symbol that has a replacement, and where that starts in [`code`].
pub fn routines() -> impl Iterator<Item = (&'static str, usize)> {
    // SAFETY: `strings.s` puts this many aligned, read-only records at this symbol.
    let index = unsafe { std::slice::from_raw_parts(&raw const spin_exact_index, spin_exact_index_length) };
    index.iter().filter_map(|entry| {
        Some((CStr::from_bytes_until_nul(&entry.name).ok()?.to_str().ok()?, entry.offset.into()))
    })
}

/// Where the replacement for a glibc symbol starts in [`code`].
pub fn offset(name: &str) -> Option<usize> {
    routines().find_map(|(symbol, offset)| (symbol == name).then_some(offset))
}
