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

use linux_raw_sys::general::*;
use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_REGISTER, UFFDIO_UNREGISTER, UFFDIO_WRITEPROTECT};
use linux_raw_sys::prctl::PR_SET_MEMORY_MERGE;
use taint::layout::PROGRAM_END;

use crate::platform::descriptors::Own;
use crate::platform::sys::{Errno, Sys, syscall};

// Macros in the kernel's headers, which `linux-raw-sys` lacks.
const PAGEMAP_SCAN: u32 = rustix::ioctl::opcode::read_write::<pm_scan_arg>(b'f', 16);
const UFFDIO_WRITEPROTECT_MODE_WP: u64 = 1;

pub const NEEDS: &str = "cannot watch for written pages; Spin needs userfaultfd and Linux 6.7 or later";
const WRITTEN: u32 = PAGE_IS_WPALLOWED | PAGE_IS_WRITTEN;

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

fn control<T>(role: Own, request: u32, argument: &mut T) -> Sys {
    let fd = role.get().ok_or(Errno::BADF)?.as_raw_fd();
    // SAFETY: each caller passes the structure that its request takes.
    unsafe { syscall!(libc::SYS_ioctl, fd, request, std::ptr::from_mut(argument)) }
}

fn span(range: &Range<u64>) -> uffdio_range {
    uffdio_range { start: range.start, len: range.end - range.start }
}

/// Does nothing if it is open.
pub fn open() -> Sys<()> {
    if Own::WriteFaults.get().is_some() {
        return Ok(());
    }
    // SAFETY: the call makes a descriptor, which nothing else owns.
    let fd = unsafe {
        OwnedFd::from_raw_fd(syscall!(libc::SYS_userfaultfd, O_CLOEXEC | UFFD_USER_MODE_ONLY)? as i32)
    };
    Own::WriteFaults.set(fd)?;
    let features = (UFFD_FEATURE_WP_ASYNC | UFFD_FEATURE_WP_UNPOPULATED).into();
    let api = &mut uffdio_api { api: UFFD_API.into(), features, ioctls: 0 };
    control(Own::WriteFaults, UFFDIO_API, api).map(drop).inspect_err(|_| Own::WriteFaults.close())
}

pub fn add(range: &Range<u64>) -> Sys<()> {
    let request =
        &mut uffdio_register { range: span(range), mode: UFFDIO_REGISTER_MODE_WP.into(), ioctls: 0 };
    control(Own::WriteFaults, UFFDIO_REGISTER, request).map(drop)
}

pub fn remove(range: &Range<u64>) -> Sys<()> {
    control(Own::WriteFaults, UFFDIO_UNREGISTER, &mut span(range)).map(drop)
}

/// Protects every page of a file's mapping, present or not, and gives those written so far. Telling a
/// file's clean pages apart at each scan instead would cost a cache miss a page.
pub fn protect_file(range: &Range<u64>) -> Sys<Vec<Range<u64>>> {
    let written = scan(range.clone(), WRITTEN, PAGE_IS_FILE, false)?.written;
    protect(range).map(|()| written)
}

/// Has pages count as unwritten.
pub fn protect(range: &Range<u64>) -> Sys<()> {
    let request = &mut uffdio_writeprotect { range: span(range), mode: UFFDIO_WRITEPROTECT_MODE_WP };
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
    scan(0..PROGRAM_END, WRITTEN, 0, protect)
}

/// The pages of a range that have contents of their own, in memory or in swap. They need not be watched.
pub fn populated(range: Range<u64>) -> Sys<Vec<Range<u64>>> {
    Ok(scan(range, 0, PAGE_IS_FILE, false)?.written)
}

fn scan(Range { start, end }: Range<u64>, all_of: u32, none_of: u32, protect: bool) -> Sys<Scan> {
    let (mut regions, mut scan) = ([page_region { start: 0, end: 0, categories: 0 }; 256], Scan::default());
    let mut request = pm_scan_arg {
        size: size_of::<pm_scan_arg>() as u64,
        flags: if protect { PM_SCAN_WP_MATCHING.into() } else { 0 },
        start,
        end,
        walk_end: 0,
        vec: 0,
        vec_len: regions.len() as u64,
        max_pages: 0,
        category_inverted: none_of.into(),
        category_mask: (all_of | none_of).into(),
        category_anyof_mask: (PAGE_IS_PRESENT | PAGE_IS_SWAPPED).into(),
        return_mask: PAGE_IS_PFNZERO.into(),
    };
    while request.start < end {
        request.vec = regions.as_mut_ptr() as u64;
        let found = control(Own::Pagemap, PAGEMAP_SCAN, &mut request)? as usize;
        for &page_region { start, end, categories } in &regions[..found] {
            if categories == 0 { &mut scan.written } else { &mut scan.zero }.push(start..end);
        }
        request.start = request.walk_end;
    }
    Ok(scan)
}
