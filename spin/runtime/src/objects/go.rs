//! The functions of a stripped Go program. Its runtime needs their names, so they stay in a table, the *pclntab*.
//!
//! The layout is that of Go 1.18 and later: `pcHeader` and `moduledata` in Go's `runtime/symtab.go`.

use std::ops::Range;

use memchr::{memchr, memmem};
use object::LittleEndian as Le;
use object::elf::FileHeader64;
use object::read::elf::{SectionHeader, SectionTable};

/// Go 1.18's and Go 1.20's, each followed by the sizes of an instruction and of a pointer.
const MAGICS: [&[u8]; 2] = [b"\xf0\xff\xff\xff\0\0\x01\x08", b"\xf1\xff\xff\xff\0\0\x01\x08"];
/// Positions of words in the header.
const COUNT: usize = 1;
const TEXT: usize = 3;
const NAMES: usize = 4;
const FUNCTIONS: usize = 8;
/// From Go 1.26 on, only this word of the module's data says where the code starts.
const MODULE_TEXT: usize = 22;

fn word(bytes: &[u8], position: usize) -> Option<usize> {
    Some(usize::from_le_bytes(*bytes.as_chunks().0.get(position)?))
}

fn half_word(bytes: &[u8], position: usize) -> Option<usize> {
    Some(u32::from_le_bytes(*bytes.as_chunks().0.get(position)?) as usize)
}

/// Visits each function's name and addresses. `None` if this is no Go program, or its table is damaged.
pub fn each_function<'a>(
    bytes: &'a [u8],
    sections: &SectionTable<'a, FileHeader64<Le>>,
    mut visit: impl FnMut(&str, Range<u64>),
) -> Option<()> {
    let section = |name: &str| sections.section_by_name(Le, name.as_bytes())?.1.data(Le, bytes).ok();
    section(".go.buildinfo")?;
    // The C linker merges the table of a position-independent program into the last of these.
    let holder = [".gopclntab", ".data.rel.ro.gopclntab", ".data.rel.ro"].into_iter().find_map(section)?;
    let table = &holder
        [MAGICS.iter().rev().find_map(|magic| memmem::find(holder, magic).filter(|&at| at % 8 == 0))?..];
    let text =
        word(table, TEXT).filter(|&text| text != 0).or_else(|| word(section(".go.module")?, MODULE_TEXT))?;
    let (names, functions) = (table.get(word(table, NAMES)?..)?, table.get(word(table, FUNCTIONS)?..)?);
    for index in 0..word(table, COUNT)? {
        let address = |index| Some(text.checked_add(half_word(functions, 2 * index)?)? as u64);
        let record = functions.get(half_word(functions, 2 * index + 1)?..)?;
        let name = names.get(half_word(record, 1)?..)?;
        if let Ok(name) = str::from_utf8(&name[..memchr(0, name)?]) {
            visit(name, address(index)?..address(index + 1)?);
        }
    }
    Some(())
}
