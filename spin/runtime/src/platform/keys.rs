//! Protection keys, which keep the program's stray writes out of the runtime's memory.
//!
//! Every mapping of the program's has a key, and all else has key 0. Native code runs with key 0 closed to
//! writes, and the runtime with every key open. Where keys cannot be used, none of this happens.

use std::arch::asm;
use std::ops::Range;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::sys::{Sys, syscall};

/// The program's key, or zero.
pub(super) static KEY: AtomicU32 = AtomicU32::new(0);
/// PKRU in native code.
pub(super) const NATIVE_RIGHTS: u32 = 0b10;
/// Earlier kernels write a signal frame with the rights of the code that they interrupt.
const FIRST_KERNEL: [u32; 2] = [6, 12];

/// The kernel updates a thread's rseq area with the thread's own rights, so the runtime must not have one.
static RSEQ_IS_OFF: LazyLock<bool> = LazyLock::new(|| {
    const UNREGISTER: u32 = 1;
    const SIGNATURE: u32 = 0x5305_3053;
    unsafe extern "C" {
        safe static __rseq_offset: isize;
        safe static __rseq_size: u32;
    }
    // SAFETY: the area is this thread's, and the C library does without it once the kernel has cleared it.
    unsafe {
        let area = (libc::pthread_self() as u64).wrapping_add_signed(__rseq_offset as i64);
        __rseq_size == 0 || syscall!(libc::SYS_rseq, area, __rseq_size.max(32), UNREGISTER, SIGNATURE).is_ok()
    }
});

/// Takes a key if this host has them. The process has one thread, and its mappings have yet to get the key.
pub fn start() {
    let host = rustix::system::uname();
    let release = host.release().to_string_lossy();
    let version = release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
    if *RSEQ_IS_OFF && version.ge(FIRST_KERNEL) {
        // SAFETY: a new key is on no memory, and is open to this thread.
        KEY.store(unsafe { syscall!(libc::SYS_pkey_alloc, 0, 0) }.unwrap_or(0) as u32, Relaxed);
    }
}

/// Before a checkpoint. CRIU restores no keys, and the next CPU may have none.
pub fn stop() {
    KEY.store(0, Relaxed);
}

pub fn are_in_use() -> bool {
    KEY.load(Relaxed) != 0
}

/// After a signal, whose handler the kernel starts with the program's key closed.
pub(super) fn open_all() {
    if are_in_use() {
        // SAFETY: the CPU has the instruction, since the kernel gave a key.
        unsafe { asm!("wrpkru", in("eax") 0, in("ecx") 0, in("edx") 0, options(nostack)) };
    }
}

/// `mprotect`, which also makes the range the program's to write.
///
/// # Safety
/// The runtime relies on nothing in the range.
pub unsafe fn protect(range: &Range<u64>, protection: i32) -> Sys<()> {
    let call = if are_in_use() { libc::SYS_pkey_mprotect } else { libc::SYS_mprotect };
    // SAFETY: the caller vouches for the range.
    unsafe { syscall!(call, range.start, range.end - range.start, protection, KEY.load(Relaxed)) }.map(drop)
}
