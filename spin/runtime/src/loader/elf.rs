//! Mapping an ELF file's segments.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use object::elf::{self, FileHeader64, ProgramHeader64};
use object::read::elf::{FileHeader, ProgramHeader};
use object::{LittleEndian as Le, ReadCache};
use taint::layout::{PAGE, PROGRAM_END};

use super::Code;
use crate::memory::Memory;
use crate::platform::sys::{Errno, Sys, extent, page_of, page_up};

pub struct Headers {
    file: FileHeader64<Le>,
    segments: Vec<ProgramHeader64<Le>>,
}

pub struct Image {
    /// What was added to the file's addresses.
    pub bias: u64,
    pub entry: u64,
    pub end: u64,
    pub segment_table: u64,
    pub segment_count: u64,
    pub executable_stack: bool,
}

impl Headers {
    /// Fails unless the file is an x86-64 executable.
    pub fn read(file: &File) -> Sys<Headers> {
        let data = &ReadCache::new(file);
        let header = FileHeader64::<Le>::parse(data).map_err(|_| Errno::NOEXEC)?;
        let segments = header.program_headers(Le, data).map_err(|_| Errno::NOEXEC)?.to_vec();
        let runnable = header.e_machine(Le) == elf::EM_X86_64
            && [elf::ET_EXEC, elf::ET_DYN].contains(&header.e_type(Le));
        runnable.then_some(Headers { file: *header, segments }).ok_or(Errno::NOEXEC)
    }

    fn of_type(&self, kind: u32) -> impl Iterator<Item = &ProgramHeader64<Le>> {
        self.segments.iter().filter(move |segment| segment.p_type(Le) == kind)
    }

    pub fn interpreter(&self, file: &File) -> Sys<Option<Vec<u8>>> {
        let Some(segment) = self.of_type(elf::PT_INTERP).next() else { return Ok(None) };
        let mut path = vec![0; segment.p_filesz(Le).min(PAGE) as usize];
        file.read_exact_at(&mut path, segment.p_offset(Le)).map_err(|_| Errno::NOEXEC)?;
        Ok(path.split(|&byte| byte == 0).next().map(<[u8]>::to_vec))
    }
}

/// Maps a file: at its own addresses if it has fixed ones, else near `base`, else wherever it fits.
pub fn map(memory: &mut Memory, file: File, base: Option<u64>, code: &mut Vec<Code>) -> Result<Image> {
    let (headers, file) = (Headers::read(&file)?, Rc::new(file));
    let loads = || headers.of_type(elf::PT_LOAD);
    let low = page_of(loads().map(|segment| segment.p_vaddr(Le)).min().context("it has no segments")?);
    let high = page_up(loads().map(|it| extent(it.p_vaddr(Le), it.p_memsz(Le)).end).fold(low, u64::max));
    let align = loads().map(|it| it.p_align(Le)).filter(|it| it.is_power_of_two()).fold(PAGE, u64::max);
    let start = match base {
        _ if headers.file.e_type(Le) == elf::ET_EXEC => low,
        Some(base) => base & !(align - 1),
        None => memory.mappings.place(high - low, memory.mappings.ceiling)?.start,
    };
    let whole = extent(start, high - low);
    ensure!(
        whole.end <= PROGRAM_END && memory.mappings.is_free(&whole),
        "its addresses are beyond 2^44 or taken"
    );
    let bias = start.wrapping_sub(low);
    for segment in loads() {
        let address = segment.p_vaddr(Le).wrapping_add(bias);
        let (stored, end) =
            (address + segment.p_filesz(Le).min(segment.p_memsz(Le)), address + segment.p_memsz(Le));
        let rights =
            [(elf::PF_R, libc::PROT_READ), (elf::PF_W, libc::PROT_WRITE), (elf::PF_X, libc::PROT_EXEC)];
        let protection =
            rights.iter().filter(|(flag, _)| segment.p_flags(Le) & flag != 0).map(|(_, bit)| bit).sum();
        let (range, offset) = (page_of(address)..page_up(stored), page_of(segment.p_offset(Le)));
        let zeroes = if stored > address { range.end } else { range.start }..page_up(end);
        if stored > address {
            memory.map(range.clone(), protection, libc::MAP_PRIVATE, file.as_raw_fd(), offset)?;
            if end > stored {
                memory.poke(stored, &vec![0; (range.end - stored) as usize])?;
            }
            if protection & libc::PROT_EXEC != 0 {
                code.push(Code { file: file.clone(), range, offset });
            }
        }
        if !zeroes.is_empty() {
            memory.map_anonymous(zeroes, protection)?;
        }
    }
    let table = headers.file.e_phoff(Le);
    let holder = loads().find(|segment| extent(segment.p_offset(Le), segment.p_filesz(Le)).contains(&table));
    Ok(Image {
        bias,
        entry: headers.file.e_entry(Le).wrapping_add(bias),
        end: whole.end,
        segment_table: holder
            .map_or(0, |segment| bias.wrapping_add(segment.p_vaddr(Le) + table - segment.p_offset(Le))),
        segment_count: headers.segments.len() as u64,
        executable_stack: headers
            .of_type(elf::PT_GNU_STACK)
            .any(|segment| segment.p_flags(Le) & elf::PF_X != 0),
    })
}
