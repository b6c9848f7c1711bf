//! The thread control block (TCB): what a thread shares with its signal handler and with other threads.
//!
//! Each thread has one aligned block: the TCB, then the signal stack, then the runtime's stack.
//! The handler finds the TCB by rounding down its stack pointer. Every copy of a register that the
//! runtime makes outside its heap is in such a block, so a clone that drops the blocks holds none.

use std::cell::UnsafeCell;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicU64, Ordering::SeqCst};

use linux_raw_sys::prctl::{PR_SET_SYSCALL_USER_DISPATCH as DISPATCH, PR_SYS_DISPATCH_ON};
use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect, munmap};
use taint::Cpu;
use taint::layout::{PAGE, PROGRAM_END};

use super::keys;
use super::signal::{self, Info};
use super::sys::{self, Sys, syscall};

const BLOCK: u64 = 1 << 20;
/// A page with the program's protection key, where a stub puts two registers until it has opened the rest.
pub(super) const SPILL: Range<u64> = 12 << 10..16 << 10;
pub(super) const SIGNAL_STACK: Range<u64> = 16 << 10..256 << 10;

/// Used only under the process lock, so never contended, not even at `fork`.
static TCBS: Mutex<Vec<&'static Tcb>> = Mutex::new(Vec::new());

#[repr(C)]
pub struct Tcb {
    /// Where the runtime's stack pointer was when the program was entered.
    pub(super) runtime_sp: AtomicU64,
    /// Where a trap saves the program's registers.
    pub(super) cpu: UnsafeCell<*mut Cpu>,
    /// The fast path that a stub tries first, or null.
    pub(super) fast_path: UnsafeCell<*const fastpath::FastPath>,
    /// The result of the call that the fast path made last.
    pub(super) result: UnsafeCell<i64>,
    /// Set by any asynchronous signal: the thread must not block or go native before it has looked.
    pub(super) attention: AtomicU32,
    /// The thread runs the program's own code, or is about to.
    pub(super) native: AtomicBool,
    /// The thread waits in a system call that must be interrupted before the process moves.
    stays_home: AtomicBool,
    /// The kernel zeroes this when the thread ends, and the block is free again.
    pub tid: AtomicI32,
    /// The fault or system call that ended native execution.
    pub(super) trap: UnsafeCell<Option<Info>>,
    /// Asynchronous signals taken from the kernel and not yet given to the program.
    pub(super) caught: AtomicU64,
    pub(super) infos: UnsafeCell<[Info; 64]>,
}

const _: () = assert!(size_of::<Tcb>() as u64 <= SPILL.start);

// SAFETY: other threads use only the atomics; the cells belong to the thread and its handler.
unsafe impl Sync for Tcb {}

impl Tcb {
    /// A TCB for a thread that is about to start, which then calls `arm`.
    pub fn new() -> Sys<&'static Tcb> {
        let mut tcbs = TCBS.lock().expect("never contended");
        let tcb = match tcbs.iter().find(|tcb| tcb.tid.load(SeqCst) == 0) {
            Some(free) => free.erase()?,
            None => {
                tcbs.push(Self::allocate()?);
                tcbs[tcbs.len() - 1]
            }
        };
        tcb.tid.store(-1, SeqCst);
        Ok(tcb)
    }

    /// A block whose thread has ended still holds its registers, which may have been labelled.
    fn erase(&'static self) -> Sys<&'static Tcb> {
        // SAFETY: no thread uses the block, and zeroes are a valid TCB but for `trap`.
        unsafe {
            syscall!(libc::SYS_madvise, self.base(), BLOCK, libc::MADV_DONTNEED_LOCKED)?;
            self.trap.get().write(None);
        }
        Ok(self)
    }

    fn allocate() -> Sys<&'static Tcb> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: only the fresh mapping is cut and protected, and zeroes are a valid TCB but for
        // `trap`, which is written here.
        unsafe {
            let wide =
                mmap_anonymous(std::ptr::null_mut(), 2 * BLOCK as usize, access, MapFlags::PRIVATE)? as u64;
            let base = wide.next_multiple_of(BLOCK);
            for spare in sys::subtract(wide..wide + 2 * BLOCK, std::iter::once(base..base + BLOCK)) {
                munmap(spare.start as _, (spare.end - spare.start) as usize)?;
            }
            mprotect((base + SIGNAL_STACK.end) as _, PAGE as usize, MprotectFlags::empty())?;
            let tcb = &*(base as *const Tcb);
            tcb.trap.get().write(None);
            Ok(tcb)
        }
    }

    /// The TCB whose block holds this stack address.
    ///
    /// # Safety
    /// `sp` must be on a stack of a block.
    pub(super) unsafe fn around(sp: u64) -> &'static Tcb {
        // SAFETY: blocks are aligned, and start with their TCB.
        unsafe { &*((sp & !(BLOCK - 1)) as *const Tcb) }
    }

    fn base(&self) -> u64 {
        self as *const Tcb as u64
    }

    pub fn stack_top(&self) -> u64 {
        self.base() + BLOCK
    }

    /// Makes this the calling thread's TCB, and traps the system calls of all code in the
    /// program's range. A forked child must do so again.
    pub fn arm(&self) -> Sys<()> {
        self.tid.store(sys::tid(), SeqCst);
        let stack = [self.base() + SIGNAL_STACK.start, 0, SIGNAL_STACK.end - SIGNAL_STACK.start];
        // SAFETY: the spill page, the signal stack and the ID word are in this block, which outlives the thread.
        unsafe {
            if keys::are_in_use() {
                let spill = self.base() + SPILL.start..self.base() + SPILL.end;
                keys::protect(&spill, libc::PROT_READ | libc::PROT_WRITE)?;
            }
            syscall!(libc::SYS_set_tid_address, self.tid.as_ptr())?;
            syscall!(libc::SYS_sigaltstack, stack.as_ptr(), 0)?;
            syscall!(libc::SYS_prctl, DISPATCH, PR_SYS_DISPATCH_ON, PROGRAM_END, u64::MAX - PROGRAM_END, 0)?;
        }
        Ok(())
    }

    /// In a forked child: unmaps the blocks of all other threads.
    pub fn drop_others(&'static self) {
        let mut tcbs = TCBS.lock().expect("never contended");
        for other in tcbs.drain(..).filter(|other| other.base() != self.base()) {
            // SAFETY: those threads do not exist in this process.
            let _ = unsafe { munmap(other.base() as _, BLOCK as usize) };
        }
        tcbs.push(self);
    }

    /// Whether a signal has come since the last call. If so, the handler has blocked the rest.
    pub fn take_attention(&self) -> bool {
        self.attention.swap(0, SeqCst) != 0
    }

    pub fn wants_attention(&self) -> bool {
        self.attention.load(SeqCst) != 0
    }

    pub fn caught(&self) -> signal::Set {
        signal::Set(self.caught.load(SeqCst))
    }

    pub fn take_caught(&self, signal: i32) -> Info {
        // SAFETY: the handler writes a slot only while its bit is clear, and the bit is set.
        let info = unsafe { (*self.infos.get())[signal as usize - 1] };
        self.caught.fetch_and(!signal::Set::of(signal).0, SeqCst);
        info
    }

    pub fn take_all(&self, signals: signal::Set) -> impl Iterator<Item = Info> {
        (self.caught() & signals).iter().map(|signal| self.take_caught(signal))
    }

    /// Announces, under the process lock, that this thread is going native.
    pub fn going_native(&self) {
        self.native.store(true, SeqCst);
    }

    /// Announces, under the process lock, a wait that must not span a move.
    pub fn stay_home(&self) {
        self.stays_home.store(true, SeqCst);
    }

    pub fn allow_moves(&self) {
        self.stays_home.store(false, SeqCst);
    }
}

/// Returns once no thread runs natively. None can start again while the caller has the process lock.
pub fn stop_native_threads() {
    interrupt(|tcb| &tcb.native);
}

/// Returns once no thread is in a wait that must not span a move.
pub fn prepare_to_move() {
    interrupt(|tcb| &tcb.stays_home);
}

/// Kicks the threads that have a flag set, and waits until each has cleared it.
fn interrupt(flag: impl Fn(&Tcb) -> &AtomicBool) {
    let tcbs = TCBS.lock().expect("never contended");
    let busy = || tcbs.iter().filter(|tcb| flag(tcb).load(SeqCst));
    busy().for_each(|tcb| signal::kick(tcb.tid.load(SeqCst)));
    while busy().next().is_some() {
        rustix::thread::sched_yield();
    }
}
