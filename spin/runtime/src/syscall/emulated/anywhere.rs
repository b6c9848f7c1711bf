//! Calls that are answered wherever the process is, and so never move it.

use libc::*;

use super::mapping;
use crate::guest::Task;
use crate::platform::sys::{self, Sys, extent};
use crate::syscall::Call;

const NANOSECONDS: u64 = 1_000_000_000;

pub fn answer_anywhere(task: &mut Task, call: &Call) -> Option<Sys> {
    let [first, second, ..] = call.arguments;
    let (abroad, threaded) = (task.process.is_abroad(), task.process.is_threaded());
    // A twin's vDSO has no data, and would give zero for a coarse clock.
    let coarse = if abroad { CLOCK_REALTIME } else { CLOCK_REALTIME_COARSE };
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
        SYS_getrandom if abroad => {
            memory.open(&extent(first, second));
            // SAFETY: the kernel writes to the program's buffer only.
            let filled = unsafe { sys::raw(call.number as u64, &call.arguments) };
            filled.inspect(|&length| memory.clear_labels(extent(first, length)))
        }
        // With no other thread, nothing can be waiting. `pthread_once` wakes regardless.
        SYS_futex if abroad && !threaded && call.int(1) == FUTEX_WAKE | FUTEX_PRIVATE_FLAG => Ok(0),
        SYS_mmap | SYS_munmap | SYS_mprotect | SYS_mremap | SYS_madvise | SYS_brk
            if abroad && mapping::is_anonymous(task, call) =>
        {
            mapping::change_mapping(task, call)
        }
        _ => return None,
    })
}
