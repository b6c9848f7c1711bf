//! The calls that change the address space.

use std::ops::Range;

use libc::*;
use taint::layout::{PAGE, PROGRAM_END};

use super::remap::remap;
use crate::guest::{Process, Task};
use crate::memory::limits::is_data;
use crate::memory::mappings::{Kind, OnFork, PROTECTIONS};
use crate::memory::{Memory, READ_WRITE, pin};
use crate::platform::descriptors;
use crate::platform::sys::{Errno, Sys, extent, page_of, page_up, syscall};
use crate::syscall::Call;

const LOW_CEILING: u64 = 1 << 31;
/// Has no effect on x86-64.
const PROT_SEM: i32 = 8;
const MAP_ABOVE4G: i32 = 0x80;
/// The flags of `mmap` that the runtime acts on, or that mean nothing.
const PLACING_FLAGS: i32 = MAP_FIXED | MAP_FIXED_NOREPLACE | MAP_32BIT | MAP_ABOVE4G | MAP_GROWSDOWN;
/// The flags that the kernel gets.
const KERNEL_FLAGS: i32 = MAP_TYPE
    | MAP_ANONYMOUS
    | MAP_DENYWRITE
    | MAP_EXECUTABLE
    | MAP_LOCKED
    | MAP_NORESERVE
    | MAP_POPULATE
    | MAP_NONBLOCK
    | MAP_STACK
    | MAP_SYNC;

/// The whole pages that a call names.
pub(super) fn pages(address: u64, length: u64) -> Sys<Range<u64>> {
    let range = extent(address, page_up(length));
    if !address.is_multiple_of(PAGE) {
        return Err(Errno::INVAL);
    }
    if range.end > PROGRAM_END { Err(Errno::NOMEM) } else { Ok(range) }
}

/// The flags with which the kernel is to make a mapping. One that Spin does not know is treated as by a
/// kernel that lacks it.
fn kernel_flags(flags: i32, fd: i32) -> Sys<i32> {
    let file = descriptors::program(fd);
    let status = (flags & MAP_ANONYMOUS == 0).then(|| rustix::fs::fstat(file).ok()).flatten();
    let is_hugetlb = status.is_some_and(|status| status.st_blksize as u64 > PAGE)
        && rustix::fs::fstatfs(file).is_ok_and(|system| system.f_type == HUGETLBFS_MAGIC);
    let is_dev_zero = status.is_some_and(|it| it.st_mode & S_IFMT == S_IFCHR && it.st_rdev == makedev(1, 5));
    match flags & MAP_TYPE {
        // Such memory cannot be locked or watched a page at a time. This is the error for an empty pool.
        _ if is_hugetlb || flags & MAP_HUGETLB != 0 => Err(Errno::NOMEM),
        MAP_SHARED_VALIDATE if flags & !(PLACING_FLAGS | KERNEL_FLAGS) != 0 => Err(Errno::OPNOTSUPP),
        // A private mapping of `/dev/zero` is anonymous memory, and can move only if it is mapped as such.
        MAP_PRIVATE if is_dev_zero => Ok(flags & KERNEL_FLAGS | MAP_ANONYMOUS),
        MAP_PRIVATE | MAP_SHARED | MAP_SHARED_VALIDATE => Ok(flags & KERNEL_FLAGS),
        _ => Err(Errno::INVAL),
    }
}

/// Whether a call concerns only private memory with no file behind it, which a twin can manage.
pub fn is_anonymous(task: &Task, call: &Call) -> bool {
    let [address, length, new_length, _, new_address, _] = call.arguments;
    let plain = |range| !task.process.memory.mappings.any(&range, |mapping| mapping.kind != Kind::Anonymous);
    match call.number {
        SYS_brk => address == 0 || plain(address..task.process.memory.mappings.heap.end),
        SYS_mmap => {
            let flags = call.int(3);
            flags & (MAP_TYPE | MAP_ANONYMOUS) == MAP_PRIVATE | MAP_ANONYMOUS
                && (flags & MAP_FIXED == 0 || plain(extent(address, length)))
        }
        SYS_mremap => plain(extent(address, length.max(1))) && plain(extent(new_address, new_length)),
        SYS_madvise if !matches!(call.int(2), MADV_DONTNEED | MADV_FREE) => false,
        _ => plain(extent(address, length)),
    }
}

pub fn change_mapping(task: &mut Task, call: &Call) -> Sys {
    let [address, length, new_length, _, new_address, offset] = call.arguments;
    let Process { memory, stubs, .. } = &mut *task.process;
    if call.number != SYS_brk && (call.number != SYS_mmap || call.int(3) & MAP_FIXED != 0) {
        stubs.undo(address, length, memory);
    }
    match call.number {
        SYS_mmap => {
            let (protection, fd) = (call.int(2) & PROTECTIONS, call.int(4));
            let flags = kernel_flags(call.int(3), fd)?;
            let range = choose(memory, address, length, call.int(3))?;
            memory.check_limits(&range, is_data(flags & MAP_TYPE == MAP_PRIVATE, protection), &(0..0))?;
            memory.map(range.clone(), protection, flags, fd, offset)?;
            if protection & PROT_EXEC != 0 && flags & (MAP_TYPE | MAP_ANONYMOUS) == MAP_PRIVATE {
                task.process.note_code(descriptors::program(fd), range.clone(), offset);
            }
            Ok(range.start)
        }
        SYS_munmap if length == 0 => Err(Errno::INVAL),
        SYS_munmap => memory.unmap(&pages(address, length).map_err(|_| Errno::INVAL)?).map(|()| 0),
        SYS_mprotect => mprotect(memory, pages(address, length)?, call.int(2)).map(|()| 0),
        SYS_mremap => remap(memory, pages(address, length)?, page_up(new_length), call.int(3), new_address),
        SYS_madvise => madvise(memory, pages(address, length)?, call.int(2)).map(|()| 0),
        _ => Ok(brk(memory, address)),
    }
}

/// Where `mmap` is to put a mapping.
pub fn choose(Memory { mappings, .. }: &Memory, hint: u64, length: u64, flags: i32) -> Sys<Range<u64>> {
    if length == 0 {
        return Err(Errno::INVAL);
    }
    if flags & (MAP_FIXED | MAP_FIXED_NOREPLACE) != 0 {
        let range = pages(hint, length)?;
        let is_taken = flags & MAP_FIXED_NOREPLACE != 0 && !mappings.is_free(&range);
        return if is_taken { Err(Errno::EXIST) } else { Ok(range) };
    }
    let hinted =
        pages(page_of(hint), length).ok().filter(|range| range.start >= 1 << 16 && mappings.is_free(range));
    let ceiling = if flags & MAP_32BIT != 0 { LOW_CEILING } else { mappings.ceiling };
    hinted.map_or_else(|| mappings.place(page_up(length), ceiling), Ok)
}

fn mprotect(memory: &mut Memory, mut range: Range<u64>, protection: i32) -> Sys<()> {
    if protection & !(PROTECTIONS | PROT_SEM | PROT_GROWSDOWN) != 0 {
        return Err(Errno::INVAL);
    }
    if protection & PROT_GROWSDOWN != 0 {
        range.start = memory.mappings.at(range.start).ok_or(Errno::NOMEM)?.0.start;
    }
    if !memory.mappings.covers(&range) {
        return Err(Errno::NOMEM);
    }
    // One at a time, so that the table is right even if the kernel refuses a later one.
    let mut parts = memory.mappings.within(&range).into_iter();
    parts.try_for_each(|(part, mapping)| {
        memory.check_limits(&part, is_data(mapping.kind != Kind::Shared, protection), &(0..0))?;
        memory.protect(&part, protection & PROTECTIONS)
    })
}

fn madvise(memory: &mut Memory, range: Range<u64>, advice: i32) -> Sys<()> {
    let on_fork = match advice {
        MADV_DONTFORK => Some(OnFork::Drop),
        MADV_WIPEONFORK => Some(OnFork::Wipe),
        MADV_DOFORK | MADV_KEEPONFORK => Some(OnFork::Keep),
        _ => None,
    };
    // Lazily freed pages would change with no write for a twin to hear of, so they go at once.
    let discards = matches!(advice, MADV_DONTNEED | MADV_DONTNEED_LOCKED | MADV_FREE);
    for (part, mapping) in memory.mappings.within(&range) {
        match on_fork {
            Some(on_fork) => memory.mappings.update(&part, |mapping| mapping.on_fork = on_fork),
            None if advice == MADV_FREE && mapping.kind != Kind::Anonymous => return Err(Errno::INVAL),
            // A hint, and merging would change pages with no write and show which are alike.
            None if advice == MADV_MERGEABLE => {}
            None if discards && mapping.kind != Kind::Shared => memory.discard(&part)?,
            None => {
                memory.open(&part);
                // SAFETY: the range is the program's.
                unsafe { syscall!(SYS_madvise, part.start, part.end - part.start, advice) }?;
            }
        }
    }
    if memory.mappings.covers(&range) { Ok(()) } else { Err(Errno::NOMEM) }
}

fn brk(memory: &mut Memory, wanted: u64) -> u64 {
    let heap = memory.mappings.heap.clone();
    let (old, new) = (page_up(heap.end), page_up(wanted));
    let moved = match new.cmp(&old) {
        _ if wanted < heap.start || new > PROGRAM_END => false,
        std::cmp::Ordering::Less => memory.unmap(&(new..old)).is_ok(),
        std::cmp::Ordering::Equal => true,
        std::cmp::Ordering::Greater => {
            let anonymous = MAP_PRIVATE | MAP_ANONYMOUS;
            memory.mappings.is_free(&(old..new))
                && memory.check_limits(&(old..new), true, &(0..0)).is_ok()
                && memory.map(old..new, READ_WRITE, anonymous, -1, 0).is_ok()
        }
    };
    if moved {
        memory.mappings.heap.end = wanted;
        memory.mappings.version += 1;
    }
    memory.mappings.heap.end
}

/// `mlockall` would take in the runtime's terabytes of shadow, so the program's mappings are locked one by one.
pub fn lock_all(memory: &mut Memory, flags: i32) -> Sys {
    if flags & (MCL_CURRENT | MCL_FUTURE) == 0 {
        return Err(Errno::INVAL);
    }
    // With no pages, this asks only whether the process may lock any.
    pin(&(0..0))?;
    if flags & MCL_CURRENT != 0 {
        memory.open(&(0..PROGRAM_END));
        memory.mappings.iter().try_for_each(|(range, _)| pin(&range))?;
    }
    memory.pins_new_mappings = flags & MCL_FUTURE != 0;
    Ok(0)
}

pub fn attach_segment(memory: &mut Memory, [id, address, flags, ..]: [u64; 6]) -> Sys {
    let flags = flags as i32 & (SHM_RDONLY | SHM_RND | SHM_REMAP | SHM_EXEC);
    // SAFETY: the structure is plain data, and the kernel fills it.
    let size = unsafe {
        let mut status: shmid_ds = std::mem::zeroed();
        syscall!(SYS_shmctl, id, IPC_STAT, &raw mut status)?;
        status.shm_segsz as u64
    };
    let placement = if flags & SHM_REMAP != 0 { MAP_FIXED } else { MAP_FIXED_NOREPLACE };
    let address = if flags & SHM_RND != 0 { page_of(address) } else { address };
    let range =
        choose(memory, address, size, if address == 0 { 0 } else { placement }).map_err(|_| Errno::INVAL)?;
    memory.check_limits(&range, false, &(0..0))?;
    // SAFETY: the range is the program's.
    unsafe { syscall!(SYS_shmat, id, range.start, flags | SHM_REMAP) }?;
    let protection = if flags & SHM_RDONLY != 0 { PROT_READ } else { READ_WRITE };
    let executable = if flags & SHM_EXEC != 0 { PROT_EXEC } else { 0 };
    memory.record(range.clone(), Kind::Shared, protection | executable);
    crate::memory::give_key(&range, protection | executable)?;
    memory.pin_new(&range)?;
    Ok(range.start)
}

pub fn detach_segment(memory: &mut Memory, [address, ..]: [u64; 6]) -> Sys {
    let (_, segment) = memory.mappings.at(address).ok_or(Errno::INVAL)?;
    // SAFETY: the address is in one of the program's mappings.
    unsafe { syscall!(SYS_shmdt, address) }?;
    let parts: Vec<_> =
        memory.mappings.iter().filter(|(_, mapping)| mapping.birth == segment.birth).collect();
    parts.iter().try_for_each(|(part, _)| memory.unmap(part)).map(|()| 0)
}
