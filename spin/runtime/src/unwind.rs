//! Finding a function's caller, from the tables that exceptions use.

use std::ops::Range;

use gimli::{
    BaseAddresses, CfaRule, EhFrame, EhFrameHdr, EndianSlice, FrameDescriptionEntry, LittleEndian, Pointer,
    Register, RegisterRule, UnwindContext, UnwindSection, X86_64,
};
use object::LittleEndian as Le;
use object::elf::{self, FileHeader64, ProgramHeader64};
use object::read::elf::{FileHeader, ProgramHeader};

/// Where a frame ends at one instruction. The return address is its last word.
#[derive(Clone, Copy)]
pub struct Frame {
    /// `rsp` or `rbp`.
    pub base: Register,
    /// From the base to the end.
    pub size: i64,
    /// From the end to the caller's `rbp`, unless the register still has it.
    pub saved_rbp: Option<i64>,
}

impl Frame {
    /// For code that has no tables, as Go's and most generated code.
    pub const CHAINED: Frame = Frame { base: X86_64::RBP, size: 16, saved_rbp: Some(-16) };

    /// For the instruction at an offset in an ELF file. There is none for the outermost frame, nor for one
    /// that takes other registers to find.
    pub fn at(file: &[u8], offset: u64) -> Option<Frame> {
        let segments = FileHeader64::<Le>::parse(file).ok()?.program_headers(Le, file).ok()?;
        let code = loads(segments).find(|load| offset.wrapping_sub(load.p_offset(Le)) < load.p_filesz(Le))?;
        let address = code.p_vaddr(Le).wrapping_add(offset.wrapping_sub(code.p_offset(Le)));
        let Some((tables, bases, entry)) = entry_for(file, segments, address) else {
            return Some(Frame::CHAINED);
        };
        let mut context = UnwindContext::new();
        let Ok(row) = entry.unwind_info_for_address(&tables, &bases, &mut context, address) else {
            return Some(Frame::CHAINED);
        };

        let CfaRule::RegisterAndOffset { register: base @ (X86_64::RSP | X86_64::RBP), offset: size } =
            *row.cfa()
        else {
            return None;
        };
        let saved = |register| match row.register(register) {
            Some(RegisterRule::Offset(offset)) => Some(offset),
            _ => None,
        };
        (saved(X86_64::RA) == Some(-8)).then(|| Frame { base, size, saved_rbp: saved(X86_64::RBP) })
    }
}

pub fn loads(segments: &[ProgramHeader64<Le>]) -> impl Iterator<Item = &ProgramHeader64<Le>> {
    segments.iter().filter(|segment| segment.p_type(Le) == elf::PT_LOAD)
}

/// The rest of the segment that has one of an ELF file's own addresses.
pub fn data_from<'a>(file: &'a [u8], segments: &[ProgramHeader64<Le>], address: u64) -> Option<&'a [u8]> {
    let mut rests = loads(segments)
        .filter_map(|it| it.data(Le, file).ok()?.get(address.checked_sub(it.p_vaddr(Le))? as usize..));
    rests.find(|rest| !rest.is_empty())
}

type Bytes<'a> = EndianSlice<'a, LittleEndian>;

fn entry_for<'a>(
    file: &'a [u8],
    segments: &[ProgramHeader64<Le>],
    address: u64,
) -> Option<(EhFrame<Bytes<'a>>, BaseAddresses, FrameDescriptionEntry<Bytes<'a>>)> {
    let index = segments.iter().find(|segment| segment.p_type(Le) == elf::PT_GNU_EH_FRAME)?;
    let bases = BaseAddresses::default().set_eh_frame_hdr(index.p_vaddr(Le));
    let index = EhFrameHdr::new(index.data(Le, file).ok()?, LittleEndian).parse(&bases, 8).ok()?;
    let Pointer::Direct(start) = index.eh_frame_ptr() else { return None };
    let tables = EhFrame::new(data_from(file, segments, start)?, LittleEndian);
    let bases = bases.set_eh_frame(start);
    let entry = index.table()?.fde_for_address(&tables, &bases, address, EhFrame::cie_from_offset).ok()?;
    Some((tables, bases, entry))
}

/// The function around one of an ELF file's own addresses. There is none for a part that the compiler has moved out of
/// line, such as `main.cold`, which starts with a frame already made.
pub fn function_at(file: &[u8], segments: &[ProgramHeader64<Le>], address: u64) -> Option<Range<u64>> {
    let (tables, bases, entry) = entry_for(file, segments, address)?;
    let mut context = UnwindContext::new();
    let first = entry.unwind_info_for_address(&tables, &bases, &mut context, entry.initial_address()).ok()?;
    let is_entry = *first.cfa() == CfaRule::RegisterAndOffset { register: X86_64::RSP, offset: 8 };
    is_entry.then(|| entry.initial_address()..entry.end_address())
}
