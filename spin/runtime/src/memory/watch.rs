//! Asking the kernel which pages have been written: userfaultfd's asynchronous write-protection, and
//! PAGEMAP_SCAN.
//!
//! The kernel calls any page written that is present and not protected. That includes anonymous memory that
//! has only been read for the first time, which must not be reported, since a secret may have chosen it.
//! Such memory is mapped to the kernel's shared zero page, as long as the read does not get a huge page. But
//! so is a part of a huge page that the program has zeroed, once the kernel splits it. So a scan lists what
//! is mapped to the zero page separately, and the caller decides by whether it ever held anything.

use std::mem::offset_of;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use taint::layout::PROGRAM_END;

use crate::machine::descriptors::Own;
use crate::machine::sys::{Errno, Sys, syscall};

const UFFD_USER_MODE_ONLY: i32 = 1;
const UFFDIO_API: u64 = 0xc018_aa3f;
const UFFDIO_REGISTER: u64 = 0xc020_aa00;
const UFFDIO_UNREGISTER: u64 = 0x8010_aa01;
const UFFDIO_WRITEPROTECT: u64 = 0xc018_aa06;
const FEATURE_WP_UNPOPULATED: u64 = 1 << 13;
const FEATURE_WP_ASYNC: u64 = 1 << 15;
const REGISTER_MODE_WP: u64 = 2;
const WRITEPROTECT_MODE_WP: u64 = 1;

const PAGEMAP_SCAN: u64 = 0xc060_6610;
const IS_WATCHED: u64 = 1;
const IS_WRITTEN: u64 = 2;
const IS_FILE: u64 = 4;
const IS_PRESENT: u64 = 8;
const IS_SWAPPED: u64 = 16;
const IS_ZERO_PAGE: u64 = 32;

const PR_SET_MEMORY_MERGE: i32 = 67;

/// Pages that are present and not protected. Each list is ascending.
#[derive(Default)]
pub struct Scan {
    pub written: Vec<Range<u64>>,
    /// Mapped to the shared zero page.
    pub zero: Vec<Range<u64>>,
}

/// Stops the kernel from merging equal pages, which a process may inherit, as from systemd's `MemoryKSM`.
/// It would replace pages with no write, and in a file's mapping too.
pub fn forbid_merging() {
    // SAFETY: it changes no contents. It fails on a kernel that cannot merge pages.
    let _ = unsafe { syscall!(libc::SYS_prctl, PR_SET_MEMORY_MERGE, 0, 0, 0, 0) };
}

/// From now on no fault gets a transparent huge page. One for a read would look written: always if the huge
/// zero page is turned off, and otherwise before Linux 6.16. A twin's Spry has done this for it.
pub fn forbid_huge_pages() -> Sys<()> {
    rustix::thread::disable_transparent_huge_pages(true)
}

fn control(role: Own, request: u64, argument: &mut [u64]) -> Sys {
    let fd = role.get().ok_or(Errno::BADF)?.as_raw_fd();
    // SAFETY: each caller passes the structure that its request takes.
    unsafe { syscall!(libc::SYS_ioctl, fd, request, argument.as_mut_ptr()) }
}

/// Does nothing if it is open.
pub fn open() -> Sys<()> {
    if Own::WriteFaults.get().is_some() {
        return Ok(());
    }
    // SAFETY: the call makes a descriptor, which nothing else owns.
    let fd = unsafe {
        OwnedFd::from_raw_fd(syscall!(libc::SYS_userfaultfd, libc::O_CLOEXEC | UFFD_USER_MODE_ONLY)? as i32)
    };
    Own::WriteFaults.set(fd)?;
    let api = &mut [0xaa, FEATURE_WP_ASYNC | FEATURE_WP_UNPOPULATED, 0];
    control(Own::WriteFaults, UFFDIO_API, api).map(drop).inspect_err(|_| Own::WriteFaults.close())
}

pub fn add(range: &Range<u64>) -> Sys<()> {
    let request = &mut [range.start, range.end - range.start, REGISTER_MODE_WP, 0];
    control(Own::WriteFaults, UFFDIO_REGISTER, request).map(drop)
}

pub fn remove(range: &Range<u64>) -> Sys<()> {
    control(Own::WriteFaults, UFFDIO_UNREGISTER, &mut [range.start, range.end - range.start]).map(drop)
}

/// Protects every page of a file's mapping, present or not, and gives those written so far. Telling a
/// file's clean pages apart at each scan instead would cost a cache miss a page.
pub fn protect_file(range: &Range<u64>) -> Sys<Vec<Range<u64>>> {
    let written = scan(range.clone(), IS_FILE, false)?.written;
    protect(range).map(|()| written)
}

/// Has pages count as unwritten.
pub fn protect(range: &Range<u64>) -> Sys<()> {
    let request = &mut [range.start, range.end - range.start, WRITEPROTECT_MODE_WP];
    control(Own::WriteFaults, UFFDIO_WRITEPROTECT, request).map(drop)
}

/// How many page faults the process has had. Each first write to a protected page is one, the kernel's too.
pub fn faults() -> Sys {
    let mut usage = [0u64; size_of::<libc::rusage>() / 8];
    // SAFETY: the kernel writes one `rusage`.
    unsafe { syscall!(libc::SYS_getrusage, libc::RUSAGE_SELF, usage.as_mut_ptr()) }?;
    Ok(usage[offset_of!(libc::rusage, ru_minflt) / 8] + usage[offset_of!(libc::rusage, ru_majflt) / 8])
}

/// The pages written since they were last protected; protects them if asked.
pub fn written(protect: bool) -> Sys<Scan> {
    scan(0..PROGRAM_END, 0, protect)
}

fn scan(Range { mut start, end }: Range<u64>, none_of: u64, protect: bool) -> Sys<Scan> {
    let (mut regions, mut scan) = ([[0u64; 3]; 256], Scan::default());
    let (all_of, any_of) = (IS_WATCHED | IS_WRITTEN | none_of, IS_PRESENT | IS_SWAPPED);
    while start < end {
        let (vector, capacity) = (regions.as_mut_ptr() as u64, regions.len() as u64);
        let mut request =
            [96, protect.into(), start, end, 0, vector, capacity, 0, none_of, all_of, any_of, IS_ZERO_PAGE];
        let found = control(Own::Pagemap, PAGEMAP_SCAN, &mut request)? as usize;
        for &[start, end, categories] in &regions[..found] {
            if categories & IS_ZERO_PAGE == 0 { &mut scan.written } else { &mut scan.zero }.push(start..end);
        }
        start = request[4];
    }
    Ok(scan)
}
