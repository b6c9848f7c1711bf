//! Telling [the fast path](fastpath) which calls the usual road would simply give to the kernel.
//!
//! Among threads it is open only while no page can have a label and no move can come. Another thread could label a
//! buffer while the kernel waits to use it, and stopping the waiter each time would restart its timeout each time.

use fastpath::FastPath;
use libc::*;
use policy::Rule;

use super::call::call_number;
use super::{Call, Outcome, checks, kernel, remote};
use crate::guest::role::Home;
use crate::guest::{Process, Task, exposure};
use crate::platform::sys::Sys;
use crate::platform::tricks::Trick;
use crate::platform::{switch, tcb};

/// At home, on the kernel's own descriptors, these leave the runtime nothing to do or to remember.
#[rustfmt::skip]
const PLAIN: &[i64] = &[
    SYS_read, SYS_pread64, SYS_readv, SYS_preadv, SYS_recvfrom,
    SYS_write, SYS_pwrite64, SYS_writev, SYS_pwritev, SYS_sendto, SYS_sendfile,
    SYS_lseek, SYS_fstat, SYS_shutdown, SYS_close,
    SYS_epoll_wait, SYS_epoll_pwait, SYS_getpid, SYS_times,
];

pub fn new_fast_path() -> FastPath {
    FastPath::new(switch::MEANS, PLAIN)
}

impl Process {
    /// No page has a label, none but a stand-in's can get one, and the process never moves.
    fn holds_nothing(&mut self) -> bool {
        self.secrets.has_no_secret(self.secrets.label_of(|_| true))
            && !self.can_move()
            && self.memory.heaps.is_empty()
            && self.memory.retire_all()
    }

    /// After a change that threads which are native now must not miss.
    pub fn distrust_fast_path(&mut self) {
        self.role.home().fast_path.stays_on_root.set(false);
        tcb::stop_native_threads();
    }

    pub fn fit_fast_path_to_view(&mut self) {
        let view = &self.view;
        let start = |rule: &Rule| Some(rule.path()?.fixed_part().trim_end_matches('/').as_bytes().to_vec());
        // A file that is protected here is known by its inode too, and a closed world lists what has no rule.
        let by_name_alone = Trick::FastNames.is_on()
            && view.allowed.is_none()
            && !view.rules.iter().any(|rule| view.serves(rule) && rule.protects());
        let (scanner, fast_path) = (self.can_move().then(exposure::scanner), &mut self.role.home().fast_path);
        fast_path.ruled = by_name_alone.then(|| view.rules.iter().filter_map(start).collect());
        fast_path.scanner = scanner;
    }
}

/// The fast path for a thread that is going native at home, if it may use one.
pub fn open_fast_path(task: &mut Task) -> Option<FastPath> {
    let (is_muted, shows_interests) = (task.is_muted(), remote::notes_interests(task));
    let process = &mut *task.process;
    process.publish_descriptors();
    let is_filtered = process.threads.values().any(|thread| !thread.filters.is_empty());
    if is_filtered || is_muted || process.migration.resolution.is_some() {
        return None;
    }
    if process.is_threaded() && !process.holds_nothing() {
        return None;
    }
    if process.files.secret_input.is_some_and(|input| input.is_shared) || !Trick::FastPath.is_on() {
        return None;
    }
    let has_threads = process.is_threaded();
    let Home { fast_path, policy_version, .. } = process.role.home();
    (fast_path.has_threads, fast_path.caches) = (has_threads, Trick::StatCache.is_on());
    fast_path.shows_interests = shows_interests;
    let heaps = process.memory.heaps.iter().map(|heap| heap.range.clone());
    fast_path.heaps = heaps.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or_default();
    // A trace lists the names that are used.
    fast_path.shows_names = process.tracer.is_on;
    // A secret standard input is known by its inode.
    if !process.files.root.is_empty() || process.files.secret_input.is_some() {
        fast_path.ruled = None;
    }
    if fast_path.ruled.is_some() && fast_path.until != policy_version.due() {
        fast_path
            .stays_on_root
            .set(rustix::fs::statfs(c"/").is_ok_and(|root| root.f_type != PROC_SUPER_MAGIC));
    }
    fast_path.locked = process.memory.maybe_locked.clone();
    (fast_path.until, fast_path.clock_floor) = (policy_version.due(), process.migration.monotonic(0));
    Some(fast_path.clone())
}

/// The fast path has made a call, and either a signal has come or the result needs a closer look.
pub(super) fn end_fastpath_call(task: &mut Task, result: Sys) -> Outcome {
    if task.process.role.home().fast_path.shows_names && result.is_ok() {
        checks::confine(task, &Call::of(task)).ok();
    }
    match kernel::after_kernel(task, result, false, None) {
        Ok(fd) if call_number(task) == SYS_openat => checks::screen_opened(task, fd),
        outcome => outcome,
    }
}
