//! The one lock of a process: first come, first served, so a tracked thread cannot starve the rest.
//!
//! All threads share the runtime's single block of thread-local storage and its single-threaded C
//! heap. That is sound because a thread without the lock neither allocates nor touches `errno`.

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicI32, AtomicPtr, AtomicU32, Ordering::SeqCst};

use rustix::thread::futex;

use super::sys::syscall;

static NEXT: AtomicU32 = AtomicU32::new(1);
/// The ID word of a thread that has released the lock but still needs it, until the kernel zeroes that.
static ENDING: AtomicPtr<AtomicI32> = AtomicPtr::new(std::ptr::null_mut());
static SERVING: AtomicU32 = AtomicU32::new(0);

/// The right to use the process's shared state. The first thread starts out holding it.
pub struct Held<T>(NonNull<T>);

/// A way for another thread to get a `Held`.
pub struct Claim<T>(NonNull<T>);

impl<T> Held<T> {
    /// Called once, before there is a second thread.
    pub fn new(value: T) -> Self {
        Self(NonNull::from(Box::leak(Box::new(value))))
    }

    pub fn claim(&self) -> Claim<T> {
        Claim(self.0)
    }

    /// Lets other threads in while `work` runs.
    ///
    /// # Safety
    /// `work` must not allocate, free or use thread-local storage, `errno` included.
    pub unsafe fn unlocked<R>(&mut self, work: impl FnOnce() -> R) -> R {
        release();
        let result = work();
        acquire();
        result
    }

    /// Ends the thread. No other gets the lock until the kernel has done with it and zeroed `tid`.
    pub fn exit(&mut self, tid: &'static AtomicI32, status: i32) -> ! {
        ENDING.store(std::ptr::from_ref(tid).cast_mut(), SeqCst);
        release();
        loop {
            // SAFETY: the thread owns nothing more.
            let _ = unsafe { syscall!(libc::SYS_exit, status) };
        }
    }

    pub fn is_wanted(&self) -> bool {
        NEXT.load(SeqCst).wrapping_sub(SERVING.load(SeqCst)) > 1
    }

    /// In a forked child: the threads that were queueing do not exist here.
    pub fn forget_waiters(&mut self) {
        NEXT.store(SERVING.load(SeqCst).wrapping_add(1), SeqCst);
    }
}

impl<T> Claim<T> {
    pub fn wait(self) -> Held<T> {
        acquire();
        Held(self.0)
    }

    /// # Safety
    /// The `Held` that this came from must never be used or released again.
    pub unsafe fn inherit(self) -> Held<T> {
        Held(self.0)
    }
}

fn acquire() {
    let ticket = NEXT.fetch_add(1, SeqCst);
    loop {
        let serving = SERVING.load(SeqCst);
        if serving == ticket {
            return outlast_ending_thread();
        }
        // Any error means "look again".
        let _ = futex::wait_bitset(&SERVING, futex::Flags::PRIVATE, serving, None, bell(ticket));
    }
}

fn outlast_ending_thread() {
    if ENDING.load(SeqCst).is_null() {
        return;
    }
    // SAFETY: only `exit` stores a pointer, from a static reference, and only the lock's holder takes it.
    let word = unsafe { &*ENDING.swap(std::ptr::null_mut(), SeqCst) };
    while let tid @ 1.. = word.load(SeqCst) {
        // SAFETY: waiting writes nothing.
        let _ = unsafe { syscall!(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAIT, tid, 0) };
    }
}

fn release() {
    let serving = SERVING.fetch_add(1, SeqCst).wrapping_add(1);
    if NEXT.load(SeqCst) != serving {
        let _ = futex::wake_bitset(&SERVING, futex::Flags::PRIVATE, i32::MAX as u32, bell(serving));
    }
}

/// The futex bit that wakes a ticket's holder, and few others.
fn bell(ticket: u32) -> std::num::NonZeroU32 {
    std::num::NonZeroU32::new(1 << (ticket % 32)).expect("one bit is set")
}

impl<T> Deref for Held<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the value is leaked, and a `Held` is usable only while its thread has the lock.
        unsafe { self.0.as_ref() }
    }
}

impl<T> DerefMut for Held<T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as above.
        unsafe { self.0.as_mut() }
    }
}
