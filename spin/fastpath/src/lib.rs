//! The fast path: a busy call that the runtime would only hand to the kernel is made on the spot.
//!
//! It runs between two instructions of a native thread, so no register has a label and every page with one is
//! locked. It *declines* whatever it cannot see to be plain, and then the call takes the usual road. A check
//! of memory that erred could thus fail a call, but not give the kernel a labelled byte.
//!
//! Only the general registers, the flags and `xmm0` to `xmm15` have been saved, and the thread pointer is the
//! program's. So nothing under [`drive`] may allocate or call the C library, whose routines use wider registers.
#![no_builtins]
#![expect(non_upper_case_globals, reason = "libc spells system calls as the kernel does")]

#[cfg(target_feature = "avx")]
compile_error!("with AVX, the fast path would change the program's registers; build for plain x86-64");

mod bloom;
mod clock;
mod descriptors;
mod names;
mod scanner;

use std::cell::Cell;
use std::ffi::c_void;
use std::rc::Rc;

use libc::*;
use syscalls::Reach;
use taint::layout::{PAGE, PROGRAM_END};
use taint::regs::{R8, R9, R10, RAX, RDI, RDX, RSI};

pub use crate::bloom::BloomFilter;
pub use crate::descriptors::set_special;
pub use crate::scanner::ReadScanner;

/// Page numbers.
pub type Pages = BloomFilter<64>;

/// The usual road does better with more.
const MOST_PAGES: u64 = 128;
const MOST_BUFFERS: u64 = 64;
/// Where a system call's arguments are among the general registers.
pub const ARGUMENTS: [usize; 6] = [RDI, RSI, RDX, R10, R8, R9];

/// The runtime's routines.
#[derive(Clone, Copy)]
pub struct Means {
    /// A system call that gives up when the thread, given last, has a signal.
    pub call: unsafe extern "C" fn(u64, *const [u64; 6], *const c_void) -> i64,
    /// Copies bytes, and says whether both ends could be reached.
    pub copy: unsafe extern "C" fn(*mut u8, *const u8, usize) -> bool,
}

/// All that the fast path knows. A thread takes a fresh copy each time that it goes native.
#[derive(Clone)]
pub struct FastPath {
    means: Means,
    /// By number, the calls that need no more than their row says. The others have none.
    rows: Rc<[Option<Vec<Reach>>]>,
    pub locked: Pages,
    /// All of this may be locked too.
    pub heaps: std::ops::Range<u64>,
    /// The runtime may interrupt a call here to stop the thread, so none may be one that an interruption cuts short.
    pub has_threads: bool,
    /// How each name that has a rule begins, or `None` if names need the usual road.
    pub ruled: Option<Rc<[Vec<u8>]>>,
    /// The root is not a `/proc`, and `open` has not had to leave its mount. What it opens needs no closer look.
    pub stays_on_root: Cell<bool>,
    /// The runtime wants to see each call that has found a file by name.
    pub shows_names: bool,
    /// `stat` may go by the files that it has seen.
    pub caches: bool,
    /// The runtime must see each `epoll_ctl`.
    pub shows_interests: bool,
    pub scanner: Option<ReadScanner>,
    /// When the fast path closes, on the coarse monotonic clock.
    pub until: u64,
    /// The latest monotonic time that the program may have seen.
    pub clock_floor: u64,
    /// How many calls it has seen through.
    pub done: Cell<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u64)]
pub enum Way {
    /// Nothing has happened.
    Declined,
    Done,
    /// The call has been made, and the runtime must see its result.
    Noted,
}

#[derive(Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Verdict {
    pub result: i64,
    pub way: Way,
}

/// One call on its way.
struct Ride<'a> {
    fast_path: &'a FastPath,
    thread: *const c_void,
    number: i64,
    arguments: [u64; 6],
}

/// Makes the call that is in the `registers`, if it is plain.
///
/// # Safety
/// The fast path is up to date, and `thread` is what its means expect.
pub unsafe extern "C" fn drive(
    fast_path: &FastPath,
    registers: &[u64; 16],
    thread: *const c_void,
) -> Verdict {
    let arguments = ARGUMENTS.map(|register| registers[register]);
    let ride = Ride { fast_path, thread, number: registers[RAX] as i64, arguments };
    match ride.make() {
        Some(result) if ride.is_noteworthy(result) => Verdict { result, way: Way::Noted },
        Some(result) => {
            fast_path.done.set(fast_path.done.get() + 1);
            Verdict { result, way: Way::Done }
        }
        None => Verdict { result: 0, way: Way::Declined },
    }
}

impl FastPath {
    /// A closed fast path, for the `plain` calls.
    pub fn new(means: Means, plain: &[i64]) -> FastPath {
        let numbers = 0..=plain.iter().copied().max().unwrap_or(0);
        let row = |number| syscalls::outline(number as u64).filter(|_| plain.contains(&number));
        // The first reading looks for the vDSO.
        clock::read(rustix::time::ClockId::MonotonicCoarse);
        FastPath {
            means,
            rows: numbers.map(row).collect(),
            locked: Pages::default(),
            heaps: 0..0,
            has_threads: false,
            ruled: None,
            stays_on_root: Cell::new(false),
            shows_names: false,
            caches: false,
            shows_interests: true,
            scanner: None,
            until: 0,
            clock_floor: 0,
            done: Cell::new(0),
        }
    }

    /// Whether the kernel may be pointed at these bytes.
    fn is_open(&self, start: u64, length: u64) -> bool {
        let Some(end) = start.checked_add(length).filter(|&end| end <= PROGRAM_END) else { return false };
        length <= MOST_PAGES * PAGE
            && (end <= self.heaps.start || self.heaps.end <= start)
            && !(start / PAGE..end.div_ceil(PAGE)).any(|page| self.locked.may_have(page))
    }

    fn is_kernels(&self, descriptor: u64) -> bool {
        descriptor as i32 >= 0 && !descriptors::may_be_special(descriptor)
    }

    /// Fetches bytes of the program's.
    ///
    /// # Safety
    /// There is room for them at `to`.
    unsafe fn fetch(&self, to: *mut u8, from: u64, length: usize) -> Option<()> {
        // SAFETY: the source is the program's.
        (self.is_open(from, length as u64) && unsafe { (self.means.copy)(to, from as _, length) })
            .then_some(())
    }

    fn are_open(&self, vector: u64, count: u64) -> bool {
        let is_open = |index: u64| {
            let mut buffer = [0u64; 2];
            // SAFETY: two words fit.
            let fetched =
                unsafe { self.fetch(buffer.as_mut_ptr().cast(), vector.saturating_add(16 * index), 16) };
            fetched.is_some() && self.is_open(buffer[0], buffer[1])
        };
        count <= MOST_BUFFERS && (0..count).all(is_open)
    }
}

impl Ride<'_> {
    fn make(&self) -> Option<i64> {
        if clock::read(rustix::time::ClockId::MonotonicCoarse) >= self.fast_path.until {
            return None;
        }
        let is_plain = match self.number {
            SYS_clock_gettime | SYS_gettimeofday => return self.tell_time(),
            SYS_openat => return self.open(),
            SYS_newfstatat => return self.stat(),
            SYS_epoll_ctl => self.is_plain_interest(),
            SYS_accept4 => self.is_plain_accept(),
            SYS_setsockopt => self.is_plain_option(),
            SYS_futex => self.is_plain_futex(),
            _ => self.is_plain()? && !self.may_be_cut_short(),
        };
        is_plain.then(|| self.call(self.number, &self.arguments))
    }

    /// The upper half of an `int` is not cut off, which can only make a buffer seem longer.
    fn is_plain(&self) -> Option<bool> {
        let (fast_path, arguments) = (self.fast_path, &self.arguments);
        let row = fast_path.rows.get(self.number as usize)?.as_ref()?;
        Some(row.iter().zip(arguments).enumerate().all(|(index, (&reach, &value))| match reach {
            Reach::Nothing => true,
            Reach::Descriptor => fast_path.is_kernels(value),
            Reach::Without(bits) => value as u32 & bits == 0,
            Reach::Bytes(size) => fast_path.is_open(value, size.into()),
            Reach::Array(count, unit) => {
                fast_path.is_open(value, arguments[count as usize].saturating_mul(unit.into()))
            }
            Reach::Vector => fast_path.are_open(value, arguments[index + 1]),
            Reach::Unknown => value == 0,
        }))
    }

    fn is_plain_interest(&self) -> bool {
        let (fast_path, [epoll, operation, fd, event, ..]) = (self.fast_path, self.arguments);
        !fast_path.shows_interests
            && matches!(operation as i32, EPOLL_CTL_ADD | EPOLL_CTL_DEL | EPOLL_CTL_MOD)
            && fast_path.is_kernels(epoll)
            && fast_path.is_kernels(fd)
            && fast_path.is_open(event, size_of::<epoll_event>() as u64)
    }

    /// The kernel writes no more than the largest address, whatever length it is given.
    fn is_plain_accept(&self) -> bool {
        let (fast_path, [fd, address, length, ..]) = (self.fast_path, self.arguments);
        fast_path.is_kernels(fd)
            && fast_path.is_open(address, size_of::<sockaddr_storage>() as u64)
            && fast_path.is_open(length, size_of::<socklen_t>() as u64)
    }

    /// The two options that servers set on each connection.
    fn is_plain_option(&self) -> bool {
        let (fast_path, [fd, level, option, value, length, _]) = (self.fast_path, self.arguments);
        matches!((level as i32, option as i32), (IPPROTO_TCP, TCP_NODELAY | TCP_CORK))
            && fast_path.is_kernels(fd)
            && fast_path.is_open(value, length)
    }

    /// Waiting and waking use only the word, and a timeout.
    fn is_plain_futex(&self) -> bool {
        let [word, operation, _, timeout, ..] = self.arguments;
        self.fast_path.is_open(word, 4)
            && match operation as i32 & FUTEX_CMD_MASK {
                FUTEX_WAKE | FUTEX_WAKE_BITSET => true,
                FUTEX_WAIT | FUTEX_WAIT_BITSET => {
                    self.fast_path.is_open(timeout, size_of::<timespec>() as u64)
                }
                _ => false,
            }
    }

    /// A signal ends a blocking write that has begun, and the program would get a short count.
    fn may_be_cut_short(&self) -> bool {
        let [fd, _, _, flags, ..] = self.arguments;
        let blocks =
            || self.call(SYS_fcntl, &[fd, F_GETFL as u64, 0, 0, 0, 0]).max(0) as i32 & O_NONBLOCK == 0;
        self.fast_path.has_threads
            && match self.number {
                SYS_recvfrom => flags as i32 & MSG_WAITALL != 0,
                SYS_sendto => flags as i32 & MSG_DONTWAIT == 0 && blocks(),
                SYS_write | SYS_writev | SYS_pwrite64 | SYS_pwritev | SYS_sendfile => blocks(),
                _ => false,
            }
    }

    fn call(&self, number: i64, arguments: &[u64; 6]) -> i64 {
        // SAFETY: each caller has checked what the arguments point to.
        unsafe { (self.fast_path.means.call)(number as u64, arguments, self.thread) }
    }

    fn is_noteworthy(&self, result: i64) -> bool {
        let (fast_path, buffer) = (self.fast_path, self.arguments[1]);
        match self.number {
            _ if result < 0 => false,
            SYS_openat | SYS_newfstatat if fast_path.shows_names => true,
            SYS_openat => !fast_path.stays_on_root.get() && names::may_be_memory(result),
            SYS_read | SYS_pread64 => {
                fast_path.scanner.as_ref().is_some_and(|it| it.sees(fast_path, buffer, result as u64))
            }
            SYS_readv | SYS_preadv => fast_path.scanner.is_some(),
            _ => false,
        }
    }
}
