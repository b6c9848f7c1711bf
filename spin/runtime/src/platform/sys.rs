//! System calls that leave `errno` alone, so that a thread may make them without the process lock.

use std::arch::asm;
use std::ops::Range;

use rangemap::RangeSet;
pub use rustix::io::Errno;
use taint::layout::PAGE;

/// What a system call gives back.
pub type Sys<T = u64> = Result<T, Errno>;

/// Makes a system call from arguments of any integer or pointer type.
macro_rules! syscall {
    ($number:expr $(, $argument:expr)* $(,)?) => {
        $crate::platform::sys::raw($number as u64, &[$($argument as u64),*])
    };
}
pub(crate) use syscall;

/// # Safety
/// The call must not change or unmap memory that Rust code relies on.
pub unsafe fn raw(number: u64, arguments: &[u64]) -> Sys {
    let argument = |index: usize| arguments.get(index).copied().unwrap_or(0);
    let result: i64;
    // SAFETY: the caller vouches for the call; the instruction itself clobbers only rcx and r11.
    unsafe {
        asm!(
            "syscall",
            inlateout("rax") number => result,
            in("rdi") argument(0), in("rsi") argument(1), in("rdx") argument(2),
            in("r10") argument(3), in("r8") argument(4), in("r9") argument(5),
            lateout("rcx") _, lateout("r11") _, options(nostack),
        );
    }
    decode(result)
}

/// Splits the kernel's single return value into result and error.
pub fn decode(result: i64) -> Sys {
    match result {
        -4095..=-1 => Err(Errno::from_raw_os_error(-result as i32)),
        _ => Ok(result as u64),
    }
}

pub fn encode(result: Sys) -> i64 {
    result.map_or_else(|errno| -i64::from(errno.raw_os_error()), |value| value as i64)
}

pub fn pid() -> i32 {
    rustix::process::getpid().as_raw_nonzero().get()
}

pub fn tid() -> i32 {
    rustix::thread::gettid().as_raw_nonzero().get()
}

/// Ends the whole process at once.
pub fn exit(status: i32) -> ! {
    // SAFETY: `_exit` runs no handler and does not return.
    unsafe { libc::_exit(status) }
}

/// Nanoseconds on one of the kernel's clocks.
pub fn now(clock: libc::clockid_t) -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is valid for writing.
    unsafe { libc::clock_gettime(clock, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

pub fn page_of(address: u64) -> u64 {
    address & !(PAGE - 1)
}

/// Rounds up to a page boundary, or to the last one.
pub fn page_up(address: u64) -> u64 {
    page_of(address.saturating_add(PAGE - 1))
}

pub fn extent(start: u64, length: u64) -> Range<u64> {
    start..start.saturating_add(length)
}

/// What two ranges have in common, if anything.
pub fn overlap(a: &Range<u64>, b: &Range<u64>) -> Option<Range<u64>> {
    Some(a.start.max(b.start)..a.end.min(b.end)).filter(|common| !common.is_empty())
}

/// The parts of `range` that none of `holes` covers.
pub fn subtract(range: Range<u64>, holes: impl IntoIterator<Item = Range<u64>>) -> Vec<Range<u64>> {
    RangeSet::from_iter(holes.into_iter().filter_map(|hole| overlap(&hole, &range))).gaps(&range).collect()
}

/// Where two buffers of one length differ.
pub fn differences(before: &[u8], after: &[u8]) -> Vec<Range<usize>> {
    let mut runs: Vec<Range<usize>> = Vec::new();
    // Most of a large buffer is untouched, and whole pieces compare quicker.
    let pieces = (0..before.len()).step_by(256).map(|start| start..before.len().min(start + 256));
    let changed = pieces.filter(|piece| before[piece.clone()] != after[piece.clone()]);
    for index in changed.flatten().filter(|&index| before[index] != after[index]) {
        match runs.last_mut() {
            Some(last) if last.end == index => last.end += 1,
            _ => runs.push(index..index + 1),
        }
    }
    runs
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_changed_bytes_are_given_back_even_across_pieces() {
        let mut after = [0; 600];
        [0, 255, 256, 599].into_iter().for_each(|index| after[index] = 1);
        assert_eq!(differences(&[0; 600], &after), [0..1, 255..257, 599..600]);
    }

    #[test]
    fn holes_may_overlap_and_come_in_any_order() {
        assert_eq!(subtract(0..10, [8..20, 2..4, 3..5]), [0..2, 5..8]);
        assert!(subtract(2..4, [0..3, 3..9]).is_empty());
    }

    #[test]
    fn only_the_last_4095_results_are_errors() {
        assert_eq!([-2, -4096].map(decode), [Err(Errno::NOENT), Ok(-4096i64 as u64)]);
        assert_eq!(encode(Err(Errno::NOENT)), -2);
    }
}
