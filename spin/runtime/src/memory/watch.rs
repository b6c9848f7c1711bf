//! Asking the kernel which pages have been written: userfaultfd's asynchronous write-protection, and
//! PAGEMAP_SCAN.
//!
//! The kernel calls any page written that is present and not protected, which includes one that has
//! only been read for the first time. Such a page must not be reported, since a secret may have chosen it.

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
    let written = scan(range.clone(), IS_FILE | IS_ZERO_PAGE, false)?;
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
pub fn written(protect: bool) -> Sys<Vec<Range<u64>>> {
    scan(0..PROGRAM_END, IS_ZERO_PAGE, protect)
}

fn scan(Range { mut start, end }: Range<u64>, none_of: u64, protect: bool) -> Sys<Vec<Range<u64>>> {
    let (mut regions, mut ranges) = ([[0u64; 3]; 256], Vec::new());
    let (all_of, any_of) = (IS_WATCHED | IS_WRITTEN | none_of, IS_PRESENT | IS_SWAPPED);
    while start < end {
        let (vector, capacity) = (regions.as_mut_ptr() as u64, regions.len() as u64);
        let mut request =
            [96, protect.into(), start, end, 0, vector, capacity, 0, none_of, all_of, any_of, IS_WRITTEN];
        let found = control(Own::Pagemap, PAGEMAP_SCAN, &mut request)? as usize;
        ranges.extend(regions[..found].iter().map(|&[start, end, _]| start..end));
        start = request[4];
    }
    Ok(ranges)
}
