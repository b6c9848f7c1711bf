//! Telling [the express lane](express) which calls the usual road would simply give to the kernel.
//!
//! Only a process with one thread has a lane. Another thread could label a buffer while the kernel waits to
//! read it, and stopping the waiter would cut its call short.

use express::Lane;
use libc::*;
use policy::Rule;

use crate::machine::descriptors::Own;
use crate::machine::switch;
use crate::machine::sys::Sys;
use crate::process::Process;
use crate::task::Task;

/// At home, on the kernel's own descriptors, these leave the runtime nothing to do or to remember.
#[rustfmt::skip]
const PLAIN: &[i64] = &[
    SYS_read, SYS_pread64, SYS_readv, SYS_preadv, SYS_recvfrom,
    SYS_write, SYS_pwrite64, SYS_writev, SYS_pwritev, SYS_sendto, SYS_sendfile,
    SYS_lseek, SYS_fstat, SYS_shutdown, SYS_close,
    SYS_epoll_wait, SYS_epoll_pwait, SYS_getpid,
];

pub fn new_lane() -> Lane {
    Lane::new(switch::MEANS, PLAIN)
}

impl Process {
    pub fn fit_lane_to_view(&mut self) {
        let view = &self.view;
        let start = |rule: &Rule| Some(rule.path()?.fixed_part().trim_end_matches('/').as_bytes().to_vec());
        // A file that is protected here is known by its inode too, and a closed world lists what has no rule.
        let by_name_alone =
            view.allowed.is_none() && !view.rules.iter().any(|rule| view.serves(rule) && rule.protects());
        self.lane.ruled = by_name_alone.then(|| view.rules.iter().filter_map(start).collect());
        self.lane.lookout = self.lookout();
    }
}

impl Task {
    /// Brings the lane up to date for a thread that is going native, and says whether it may be used.
    pub fn open_lane(&mut self) -> bool {
        let process = &mut *self.process;
        let is_filtered = process.threads.values().any(|thread| !thread.filters.is_empty());
        if process.is_abroad() || process.is_threaded() || is_filtered || process.journey.errand.is_some() {
            return false;
        }
        if process.secret_input.is_some_and(|input| input.is_shared) {
            return false;
        }
        let lane = &mut process.lane;
        // A trace lists the names that are used, and a secret standard input is known by its inode.
        if !process.root.is_empty() || process.tracer.is_on || process.secret_input.is_some() {
            lane.ruled = None;
        }
        if lane.ruled.is_some() && lane.until != process.edition.due() {
            lane.stays_on_root
                .set(rustix::fs::statfs(c"/").is_ok_and(|root| root.f_type != PROC_SUPER_MAGIC));
        }
        let special = process.descriptors.keys().copied().chain(Own::open().map(|(_, fd)| fd));
        lane.special = special.map(|fd| fd as u64).collect();
        lane.locked = process.memory.maybe_locked.clone();
        (lane.until, lane.clock_floor) = (process.edition.due(), process.journey.monotonic(0));
        true
    }

    /// The lane has made a call, and either a signal has come or the result needs a closer look.
    pub(super) fn end_express_call(&mut self, result: Sys) {
        let outcome = match self.after_kernel(result, false, None) {
            Ok(fd) if self.call_number() == SYS_openat => self.screen_opened(fd),
            outcome => outcome,
        };
        self.end_call(outcome);
    }
}
