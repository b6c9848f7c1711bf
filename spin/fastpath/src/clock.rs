//! The clocks, which the program has no vDSO for.

use libc::*;
use rustix::time::{ClockId, clock_gettime};

use crate::Ride;

const NANOSECONDS: u64 = 1_000_000_000;

/// In nanoseconds. rustix calls the vDSO itself, and that uses no vector register.
pub fn read(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    time.tv_sec as u64 * NANOSECONDS + time.tv_nsec as u64
}

impl Ride<'_> {
    pub(crate) fn tell_time(&self) -> Option<i64> {
        let [first, second, ..] = self.arguments;
        let (address, time, unit) = match first as i32 {
            _ if self.number == SYS_gettimeofday => {
                (first, (second == 0).then(|| read(ClockId::Realtime))?, 1000)
            }
            CLOCK_REALTIME => (second, read(ClockId::Realtime), 1),
            CLOCK_REALTIME_COARSE => (second, read(ClockId::RealtimeCoarse), 1),
            CLOCK_MONOTONIC | CLOCK_MONOTONIC_COARSE => {
                (second, read(ClockId::Monotonic).max(self.fast_path.clock_floor), 1)
            }
            CLOCK_THREAD_CPUTIME_ID | CLOCK_PROCESS_CPUTIME_ID if self.fast_path.is_open(second, 16) => {
                return Some(self.call(self.number, &self.arguments));
            }
            _ => return None,
        };
        let words = [time / NANOSECONDS, time % NANOSECONDS / unit];
        // SAFETY: the destination is the program's.
        let store = || unsafe { (self.fast_path.means.copy)(address as _, words.as_ptr().cast(), 16) };
        (address != 0 && self.fast_path.is_open(address, 16) && store()).then_some(0)
    }
}
