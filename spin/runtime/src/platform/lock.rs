//! The one lock of a process. A running thread may take it ahead of those that sleep, since handing it to a sleeper
//! for each system call would have every thread queue. But none starves: a tracked thread gives way, and
//! a sleeper is passed over only a few times.
//!
//! All threads share the runtime's single block of thread-local storage and its single-threaded C
//! heap. That is sound because a thread without the lock neither allocates nor touches `errno`.

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicI32, AtomicPtr, AtomicU32, Ordering::SeqCst};

use rustix::thread::futex;

use super::sys::syscall;

/// One while a thread has the lock.
static TAKEN: AtomicU32 = AtomicU32::new(1);
static WAITERS: AtomicU32 = AtomicU32::new(0);
/// The waiters that others have got ahead of too often. While there is one, no thread does.
static HUNGRY: AtomicU32 = AtomicU32::new(0);
/// How many times a waiter has got the lock, and how many threads wait for that to happen again.
static TURNS: AtomicU32 = AtomicU32::new(0);
static YIELDERS: AtomicU32 = AtomicU32::new(0);
/// Most holders are done within so many checks.
const SPINS: u32 = 200;
/// How often a waiter may be woken in vain before it is hungry.
const PATIENCE: u32 = 4;
/// The ID word of a thread that has released the lock but still needs it, until the kernel zeroes that.
static ENDING: AtomicPtr<AtomicI32> = AtomicPtr::new(std::ptr::null_mut());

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

    /// If a thread is waiting: work for [`unlocked`](Self::unlocked) that lasts until one has had the lock.
    pub fn turn_of_another(&self) -> Option<impl FnOnce() + use<T>> {
        let turns = TURNS.load(SeqCst);
        self.is_wanted().then_some(move || await_turn_after(turns))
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
        WAITERS.load(SeqCst) > 0
    }

    /// In a forked child: the threads that were queueing do not exist here.
    pub fn forget_waiters(&mut self) {
        [&WAITERS, &HUNGRY, &YIELDERS].into_iter().for_each(|count| count.store(0, SeqCst));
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

fn await_turn_after(turns: u32) {
    YIELDERS.fetch_add(1, SeqCst);
    while TURNS.load(SeqCst) == turns {
        let _ = futex::wait(&TURNS, futex::Flags::PRIVATE, turns, None);
    }
    YIELDERS.fetch_sub(1, SeqCst);
}

fn acquire() {
    let turns = TURNS.load(SeqCst);
    if HUNGRY.load(SeqCst) > 0 {
        await_turn_after(turns);
    }
    let try_once = || TAKEN.load(SeqCst) == 0 && TAKEN.swap(1, SeqCst) == 0;
    if !(0..SPINS).inspect(|_| std::hint::spin_loop()).any(|_| try_once()) {
        WAITERS.fetch_add(1, SeqCst);
        let mut losses = 0;
        while !try_once() {
            losses += 1;
            HUNGRY.fetch_add((losses == PATIENCE).into(), SeqCst);
            // Any error means "look again".
            let _ = futex::wait(&TAKEN, futex::Flags::PRIVATE, 1, None);
        }
        HUNGRY.fetch_sub((losses >= PATIENCE).into(), SeqCst);
        WAITERS.fetch_sub(1, SeqCst);
        TURNS.fetch_add(1, SeqCst);
        if YIELDERS.load(SeqCst) > 0 {
            let _ = futex::wake(&TURNS, futex::Flags::PRIVATE, i32::MAX as u32);
        }
    }
    outlast_ending_thread()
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
    TAKEN.store(0, SeqCst);
    if WAITERS.load(SeqCst) > 0 {
        let _ = futex::wake(&TAKEN, futex::Flags::PRIVATE, 1);
    }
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
