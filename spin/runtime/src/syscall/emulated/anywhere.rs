//! Calls that are answered wherever the process is, and so never move it.

use libc::*;

use crate::guest::Task;
use crate::platform::sys::{self, Sys};
use crate::syscall::Call;

const NANOSECONDS: u64 = 1_000_000_000;

/// `coarse` is the clock to read for a coarse time of day.
pub fn answer_anywhere(task: &mut Task, call: &Call, coarse: clockid_t) -> Option<Sys> {
    let [first, second, ..] = call.arguments;
    let memory = &mut task.process.memory;
    Some(match call.number {
        SYS_getpid => Ok(task.process.pid as u64),
        SYS_gettid => Ok(task.tid as u64),
        SYS_clock_gettime => {
            let time = match call.int(0) {
                CLOCK_REALTIME => sys::now(CLOCK_REALTIME),
                CLOCK_REALTIME_COARSE => sys::now(coarse),
                // The coarse clock is the same one, read less carefully.
                CLOCK_MONOTONIC | CLOCK_MONOTONIC_COARSE => {
                    task.process.migration.monotonic(sys::now(CLOCK_MONOTONIC))
                }
                _ => return None,
            };
            task.process.memory.store(second, [time / NANOSECONDS, time % NANOSECONDS]).map(|()| 0)
        }
        SYS_gettimeofday => {
            let time = sys::now(CLOCK_REALTIME);
            let stored = memory.store_optional(first, [time / NANOSECONDS, time % NANOSECONDS / 1000]);
            stored.and_then(|()| memory.store_optional(second, [0u32; 2])).map(|()| 0)
        }
        SYS_time => {
            let seconds = sys::now(coarse) / NANOSECONDS;
            memory.store_optional(first, seconds).map(|()| seconds)
        }
        _ => return None,
    })
}
