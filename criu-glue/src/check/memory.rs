//! A twin's mappings and pages.
//!
//! CRIU maps and fills them as root, from code that it hides in a gap between them. It finds the gap only if
//! they are in order and apart.
//!
//! It would also parse the peer's vDSO, and write wherever the symbols there pointed. So the vDSO and its data
//! become plain memory. With its data zero, the vDSO asks the kernel for every clock but the coarse ones.

use anyhow::Result;
use libc::{MAP_ANONYMOUS, MAP_GROWSDOWN, MAP_NORESERVE, MAP_PRIVATE};

use super::{Files, require};
use crate::image::{Mapping, Memory, Run};

const PAGE: u64 = 4096;
/// Only root may map lower.
const ADDRESSES: std::ops::RangeInclusive<u64> = 0x1_0000..=(1 << 47) - PAGE;

const REGULAR: u32 = 1;
const STACK: u32 = 1 << 1;
const VSYSCALL: u32 = 1 << 2;
const VDSO: u32 = 1 << 3;
const HEAP: u32 = 1 << 5;
const PRIVATE_FILE: u32 = 1 << 6;
const PRIVATE_ANONYMOUS: u32 = 1 << 9;
const VDSO_DATA: u32 = 1 << 12;
const KINDS: u32 = REGULAR | STACK | VDSO | HEAP | PRIVATE_FILE | PRIVATE_ANONYMOUS | VDSO_DATA;
const OTHER_KINDS: [(u32, &str); 7] = [
    (1 << 10, "System V shared memory"),
    (1 << 7, "a shared file"),
    (1 << 8, "shared memory"),
    (1 << 11, "a socket"),
    (1 << 13, "an AIO ring"),
    (1 << 14, "a memfd"),
    (1 << 15, "a shadow stack"),
];

const FLAGS: u32 = (MAP_PRIVATE | MAP_ANONYMOUS | MAP_GROWSDOWN | MAP_NORESERVE) as u32;
const ADVICE: u64 = 1 << libc::MADV_DONTDUMP | 1 << libc::MADV_HUGEPAGE | 1 << libc::MADV_NOHUGEPAGE;
const PRESENT: u32 = 1 << 2;

pub fn file_of(mapping: &Mapping) -> Option<u32> {
    (mapping.kind & PRIVATE_FILE != 0).then_some(mapping.file as u32)
}

pub fn private_mappings(mut memory: Memory, files: &Files) -> Result<Memory> {
    let is_file = |id| files.get(&id).is_some_and(|(path, _)| path != "/");
    require!(is_file(memory.executable), "its executable is not among its files");
    memory.dumpable = Some(0);
    // A read that gets a huge page looks like a write, which would tell home where a secret was an index.
    memory.no_huge_pages = Some(true);
    // Any user can read a process's arguments in `/proc`, and the program may store a secret over them.
    (memory.end_args, memory.end_env) = (memory.start_args, memory.start_env);
    memory.mappings.retain(|mapping| mapping.kind & VSYSCALL == 0);
    require!(!memory.mappings.is_empty(), "it has no mappings");
    let mut reached = 0;
    for mapping in &mut memory.mappings {
        let Mapping { start, end, offset, protection, flags, kind, advice, .. } = *mapping;
        let at = format_args!("the mapping at {start:#x}");
        let other = OTHER_KINDS.iter().find(|(bit, _)| kind & bit != 0);
        require!(kind & !KINDS == 0, "{at} is {}", other.map_or("of an unknown kind", |(_, name)| name));
        require!(flags & !FLAGS == 0, "{at} is shared, locked or otherwise special (flags {flags:#x})");
        require!(protection <= 7, "{at} has the unknown protection {protection:#x}");
        require!(
            ADDRESSES.contains(&start)
                && ADDRESSES.contains(&end)
                && start < end
                && (start | end) % PAGE == 0,
            "{at} is out of range"
        );
        require!(start >= reached, "{at} overlaps another, or is out of order");
        reached = end;
        let backing = match file_of(mapping) {
            Some(id) => {
                require!(is_file(id), "{at} is of a file that is not listed");
                let flags = flags & MAP_NORESERVE as u32;
                Mapping { kind: PRIVATE_FILE, flags, file: id.into(), offset, ..Mapping::default() }
            }
            None => {
                Mapping { kind: PRIVATE_ANONYMOUS, flags: flags | MAP_ANONYMOUS as u32, ..Mapping::default() }
            }
        };
        *mapping = Mapping {
            start,
            end,
            protection,
            flags: backing.flags | MAP_PRIVATE as u32,
            kind: backing.kind | REGULAR,
            descriptor: -1,
            advice: advice.map(|advice| advice & ADVICE),
            open_flags: Some(libc::O_RDONLY as u32),
            ..backing
        };
    }
    Ok(memory)
}

/// Checks that the runs are in order, lie within `mappings`, and add up to `size` bytes.
pub fn mapped_runs(mut runs: Vec<Run>, mappings: &[Mapping], size: u64) -> Result<Vec<Run>> {
    let (mut reached, mut total, mut mappings) = (0, 0, mappings.iter().peekable());
    for run in &mut runs {
        let (start, pages) = (run.start, run.more_pages.unwrap_or(run.pages.into()));
        let at = format_args!("the pages at {start:#x}");
        require!(run.flags.is_some_and(|flags| flags & PRESENT != 0), "{at} are in another checkpoint");
        require!(
            start >= reached && start % PAGE == 0 && (1..=u32::MAX.into()).contains(&pages),
            "{at} are out of order or of range"
        );
        reached = start;
        while reached - start < pages * PAGE {
            while mappings.next_if(|mapping| mapping.end <= reached).is_some() {}
            let end = mappings.peek().filter(|mapping| mapping.start <= reached).map(|mapping| mapping.end);
            require!(end.is_some(), "{at} lie outside every mapping");
            reached = end.unwrap_or_default().min(start + pages * PAGE);
        }
        total += pages * PAGE;
        *run = Run { start, pages: pages as u32, flags: Some(PRESENT), more_pages: None };
    }
    require!(total == size && size > 0, "it has {size} bytes of pages, and places for {total}");
    Ok(runs)
}
