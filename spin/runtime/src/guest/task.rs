//! One thread of the program.

use libc::{SA_RESTART, SYS_get_robust_list};
use taint::Cpu;
use taint::layout::{PROGRAM_END, REGISTERS};
use taint::regs::{self, R8, R9, RAX, RCX, RDI, RDX, RSI, RSP};

use super::fibers::{Fiber, Mute};
use super::process::{Activity, Process};
use super::signals::{Handlers, Signals};
use super::sites::{Entry, Site};
use super::study::StudiedCall;
use crate::guest::open_call::{Jump, OpenCall};
use crate::platform::lock::Held;
use crate::platform::signal::{Action, Set};
use crate::platform::sys::{self, Sys, extent, syscall};
use crate::platform::tcb::Tcb;
use crate::secrets::may_read;
use crate::stderr::fatal;

/// Blocks of tracked code between looks at whether to go native or give way.
pub const SLICE: u32 = 1 << 14;

pub struct Task {
    pub process: Held<Process>,
    pub tcb: &'static Tcb,
    pub cpu: Cpu,
    /// As at home, wherever the process is.
    pub tid: i32,
    pub signals: Signals,
    /// Summarised functions that have not returned, outermost first.
    pub calls: Vec<OpenCall>,
    /// Under `--study`, the same for every function.
    pub studied: Vec<StudiedCall>,
    /// The hook at this address has been dealt with, and the next instruction goes through it.
    pub passed_hook: Option<u64>,
    /// Instructions still to be run one at a time, to see which calls a `longjmp` abandons.
    pub unwinding: u32,
    pub jump: Option<Jump>,
    /// The word to clear and wake when the thread ends.
    pub clear_tid: u64,
    /// A page of the program's that holds labelled registers while other threads run.
    pub parking: Option<u64>,
    /// A page of the program's that holds the reply to a call visit, while the library decodes it.
    pub reply_page: Option<u64>,
    /// The calls that it runs on stacks of their own, outermost first.
    pub fibers: Vec<Fiber>,
    /// A binding has asked that the next `malloc` be isolated. It lapses when the thread goes native.
    pub isolates_next: bool,
    pub linger: Linger,
    pub was_tracked: bool,
}

/// How long to stay tracked after touching a guarded page. A fault costs about as much as tracking
/// a few hundred blocks, so each one doubles the stay, and each system call halves it. No clock is
/// involved: the same run takes the same path.
pub struct Linger {
    pub remaining: u32,
    stay: u32,
    /// What is left of a twin's stay, which no system call ends.
    grace: u32,
    visits: u32,
}

impl Linger {
    pub const SHORTEST: u32 = 256;

    const NONE: Linger = Linger { remaining: 0, stay: Self::SHORTEST, grace: 0, visits: 0 };

    /// In a twin. To go native it must lock each guarded page, and to leave, open each again, so a short visit is cheaper
    /// tracked. That takes translation, which pays only if the twin is used again, so the stay grows with each visit.
    pub fn arrived(&mut self) {
        self.grace = self.visits * (SLICE / 4);
        (self.remaining, self.visits) = (self.remaining.max(self.grace), (self.visits + 1).min(8));
    }

    pub fn touched(&mut self) {
        self.remaining = self.stay.max(self.grace);
        self.stay = (self.stay * 2).min(SLICE);
    }

    /// A summarised call is tracked in any case, so its blocks cost a twin none of its stay.
    pub fn spent(&mut self, blocks: u32, is_in_call: bool) {
        self.grace = self.grace.saturating_sub(if is_in_call { 0 } else { blocks });
        self.remaining = self.remaining.saturating_sub(blocks).max(if is_in_call { self.grace } else { 0 });
    }

    pub fn paused(&mut self) {
        self.grace = self.grace.saturating_sub(Self::SHORTEST);
        (self.remaining, self.stay) = (self.grace, (self.stay / 2).max(Self::SHORTEST));
    }
}

/// The registers that carry a function's arguments.
pub const ARGUMENTS: [usize; 6] = [RDI, RSI, RDX, RCX, R8, R9];

impl Task {
    /// Makes the calling thread a task.
    pub fn new(mut process: Held<Process>, tcb: &'static Tcb, cpu: Cpu, mask: Set) -> Sys<Task> {
        tcb.arm()?;
        let tid = sys::tid();
        process.threads.entry(tid).or_default();
        Ok(Task {
            process,
            tcb,
            cpu,
            tid,
            signals: Signals::new(mask),
            calls: Vec::new(),
            studied: Vec::new(),
            passed_hook: None,
            unwinding: 0,
            jump: None,
            clear_tid: 0,
            parking: None,
            reply_page: None,
            fibers: Vec::new(),
            isolates_next: false,
            linger: Linger::NONE,
            was_tracked: false,
        })
    }

    pub fn activity(&mut self) -> &mut Activity {
        self.process.threads.entry(self.tid).or_default()
    }

    pub fn sp(&self) -> u64 {
        self.cpu.gpr[RSP]
    }

    /// Gives a register a public value.
    pub fn set_register(&mut self, register: usize, value: u64) {
        self.cpu.gpr[register] = value;
        self.process.memory.clear_labels(regs::gpr(register));
    }

    pub fn needs_tracking(&self) -> bool {
        self.process.settings.always_track
            || self.is_studying()
            || self.linger.remaining > 0
            || !self.calls.is_empty()
            || self.passed_hook.is_some()
            || self.process.sites.thunks.is_jumping(self.cpu.rip)
            || !self.process.memory.labels().registers_clean()
    }

    /// Copies the registers and their labels to a page, which is made if need be.
    pub fn save_registers(&mut self, parking: &mut Option<u64>) -> Sys<u64> {
        let memory = &mut self.process.memory;
        let page = memory.page_in(parking)?;
        memory.labels_mut().copy(REGISTERS, page, regs::BYTES as u64);
        memory.overwrite(page, &self.cpu.flatten())?;
        Ok(page)
    }

    pub fn unpark(&mut self, page: u64) -> Sys<()> {
        let memory = &mut self.process.memory;
        let mut flat = [0; regs::BYTES];
        memory.read(page, &mut flat)?;
        self.cpu.unflatten(&flat);
        memory.labels_mut().copy(page, REGISTERS, regs::BYTES as u64);
        memory.erase(extent(page, regs::BYTES as u64))
    }

    /// Lets other threads run during `work`, unless the process is abroad and this is an errand.
    ///
    /// # Safety
    /// As for [`Held::unlocked`].
    pub unsafe fn unlocked<R>(&mut self, work: impl FnOnce() -> R) -> R {
        if self.process.migration.errand.is_some() {
            return work();
        }
        if self.traced_call().is_none() {
            // SAFETY: the caller's promise.
            return unsafe { self.parked(work) };
        }
        self.activity().traces = self.calls.iter().flat_map(|call| call.traces.clone()).collect();
        // SAFETY: the caller's promise.
        let result = unsafe { self.parked(work) };
        self.activity().traces.clear();
        result
    }

    /// The same, for `work` that waits for something other than a turn to run.
    ///
    /// # Safety
    /// As for [`Held::unlocked`].
    pub unsafe fn waiting<R>(&mut self, work: impl FnOnce() -> R) -> R {
        self.activity().is_waiting = true;
        // SAFETY: the caller's promise.
        let result = unsafe { self.unlocked(work) };
        self.activity().is_waiting = false;
        result
    }

    /// There is one set of register labels, so labelled registers wait in the program's memory, where a move treats
    /// them like any labelled bytes.
    unsafe fn parked<R>(&mut self, work: impl FnOnce() -> R) -> R {
        if self.process.threads.len() == 1 || self.process.memory.labels().registers_clean() {
            // SAFETY: the caller's promise.
            return unsafe { self.process.unlocked(work) };
        }
        let mut parking = self.parking;
        let page = self
            .save_registers(&mut parking)
            .unwrap_or_else(|errno| fatal(&format!("cannot save registers: {errno}")));
        self.parking = parking;
        self.process.memory.clear_labels(regs::ALL);
        // SAFETY: the caller's promise.
        let result = unsafe { self.process.unlocked(work) };
        self.unpark(page).unwrap_or_else(|errno| fatal(&format!("cannot restore registers: {errno}")));
        result
    }

    /// Whether its reads and writes may have to be kept from the kernel.
    pub fn is_muted(&self) -> bool {
        self.fibers.last().is_some_and(|fiber| fiber.mute != Mute::Nothing)
    }

    /// When a thread ends or execs, the kernel walks its list of robust mutexes and marks each one.
    pub fn open_robust_locks(&mut self) {
        let (mut head, mut size) = (0u64, 0u64);
        // SAFETY: the kernel writes the two words.
        let _ = unsafe { syscall!(SYS_get_robust_list, 0, &raw mut head, &raw mut size) };
        let memory = &self.process.memory;
        if head != 0 && memory.load::<u64>(head).is_ok_and(|first| first != head) {
            memory.open(&(0..PROGRAM_END));
        }
    }

    /// At home.
    pub fn handlers(&mut self) -> &mut Handlers {
        &mut self.process.role.home().handlers
    }

    /// The handler that is about to run, if one is.
    pub fn next_handler(&self) -> Option<Action> {
        let unblocked = self.tcb.caught() & !self.signals.mask;
        let handlers = &self.process.role.if_home()?.handlers;
        unblocked.iter().map(|signal| handlers.get(signal)).find(|action| action.handler > Action::IGNORE)
    }

    /// Whether a restartable call that a signal has just interrupted is to be made again.
    pub fn restarts(&self) -> bool {
        self.next_handler().is_none_or(|action| action.has(SA_RESTART))
    }

    pub fn is_studying(&self) -> bool {
        self.process.study.is_on() && self.process.memory.labels().has_admitted()
    }

    /// Returns from a function that has only just been entered.
    pub fn turn_away(&mut self, return_address: u64, result: i64) {
        self.set_register(RAX, result as u64);
        self.return_to(return_address);
    }

    /// The same, with the result that is in place.
    pub fn return_to(&mut self, return_address: u64) {
        (self.cpu.rip, self.cpu.gpr[regs::RSP]) = (return_address, self.sp() + 8);
    }

    pub fn is_isolating(&self) -> bool {
        self.isolates_next || self.is_inside(|rule| rule.function.isolates)
    }

    /// Only tracked code stops at `malloc`, so the thread stays tracked for long enough to get there.
    pub fn isolate_next_block(&mut self) {
        (self.isolates_next, self.linger.remaining) = (true, 4 * SLICE);
        self.hook_allocators(true);
    }

    /// That block has been asked for, or never will be.
    pub fn end_isolating_next(&mut self) {
        if std::mem::take(&mut self.isolates_next) {
            self.linger.remaining = 0;
            self.hook_allocators(self.is_isolating());
        }
    }

    pub fn hook_allocators(&mut self, hooked: bool) {
        let process = &mut *self.process;
        let is_toggled = |entry: &&u64| process.sites.at(**entry).is_some_and(|site| site.aligned.is_some());
        for &entry in process.sites.allocators.iter().filter(is_toggled) {
            let hooked = hooked || !process.memory.heaps.is_empty();
            if hooked { process.memory.hook(entry) } else { process.memory.unhook(entry) }
        }
    }

    /// Until such a call returns, its frames hold unlabelled traces of secrets.
    pub fn is_scrubbing(&self) -> bool {
        self.open_sites().any(|site| site.scrubs)
    }

    /// Whether the thread may heed a recall, or give way to one that might move the process. In a call that scrubs it
    /// does so only to wait for a lock, whether by a futex or by spinning, since the call could not end otherwise.
    pub fn may_pause(&mut self) -> bool {
        !self.is_scrubbing() || self.process.is_threaded() && self.process.memory.is_spinning(&self.cpu)
    }

    /// The outermost open call that has branched on a secret.
    pub fn traced_call(&self) -> Option<&OpenCall> {
        self.calls.iter().find(|call| !call.traces.is_empty())
    }

    /// Whether an open call has traces of a secret that a domain may not read.
    pub fn must_hide_from(&self, domain: &str) -> bool {
        !may_read(&self.process.view, domain, self.calls.iter().flat_map(|call| &call.traces))
    }

    /// In a twin: whether the process must stay until a call has ended.
    pub fn is_confined(&self) -> bool {
        self.process.is_abroad() && self.must_hide_from(&self.process.view.home)
    }

    /// Forgets calls that will not be seen to end. Nothing can erase their traces now.
    pub fn drop_calls(&mut self, is_over: impl FnMut(&mut OpenCall) -> bool) {
        let dropped = self.calls.extract_if(.., is_over);
        self.process.migration.stray_traces.extend(dropped.flat_map(|call| call.traces));
    }

    pub fn open_sites(&self) -> impl Iterator<Item = &Site> {
        self.calls.iter().filter_map(|call| self.process.sites.at(call.entry)).map(|site| &**site)
    }

    /// Whether any open call has a rule that passes a test.
    pub fn is_inside(&self, test: impl Fn(&Entry) -> bool) -> bool {
        self.open_sites().any(|site| site.rules.iter().any(&test))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn faults_lengthen_a_tracked_stay_and_system_calls_shorten_it() {
        let mut linger = Linger::NONE;
        (0..20).for_each(|_| linger.touched());
        assert_eq!(linger.remaining, SLICE);
        (0..20).for_each(|_| linger.paused());
        assert_eq!(linger.remaining, 0);
        linger.touched();
        assert_eq!(linger.remaining, Linger::SHORTEST);
    }
}
