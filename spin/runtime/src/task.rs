//! One thread of the program, and the loop that runs it in one mode or the other.

use taint::layout::{PAGE, REGISTERS};
use taint::regs::{self, RSP};
use taint::{Cpu, Exit};
use wire::delta::{OpenCall, Stall, StudiedCall};

use crate::machine::gate::Gate;
use crate::machine::lock::Held;
use crate::machine::shortcut::{self, SYS_USER_DISPATCH};
use crate::machine::signal::{Info, Set};
use crate::machine::switch;
use crate::machine::sys::{self, Sys, extent};
use crate::memory::READ_WRITE;
use crate::process::{Activity, Process};
use crate::secrets;
use crate::signals::Signals;

/// Blocks of tracked code between looks at whether to go native or give way.
const SLICE: u32 = 1 << 14;
const SEGV_ACCERR: i32 = 2;

pub struct Task {
    pub process: Held<Process>,
    pub gate: &'static Gate,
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
    /// The word to clear and wake when the thread ends.
    pub clear_tid: u64,
    /// A page of the program's that holds labelled registers while other threads run.
    pub parking: Option<u64>,
    /// A page of the program's that holds the reply to a call visit, while the library decodes it.
    pub reply_page: Option<u64>,
    /// The system call at the instruction pointer is unfinished.
    pub stall: Option<Stall>,
    linger: Linger,
    was_tracked: bool,
}

/// How long to stay tracked after touching a guarded page. A fault costs about as much as tracking
/// a few hundred blocks, so each one doubles the stay, and each system call halves it. No clock is
/// involved: the same run takes the same path.
struct Linger {
    remaining: u32,
    stay: u32,
}

impl Linger {
    const SHORTEST: u32 = 256;

    fn touched(&mut self) {
        self.remaining = self.stay;
        self.stay = (self.stay * 2).min(SLICE);
    }

    fn spent(&mut self, blocks: u32) {
        self.remaining = self.remaining.saturating_sub(blocks);
    }

    fn paused(&mut self) {
        *self = Linger { remaining: 0, stay: (self.stay / 2).max(Self::SHORTEST) };
    }
}

impl Task {
    /// Makes the calling thread a task.
    pub fn new(mut process: Held<Process>, gate: &'static Gate, cpu: Cpu, mask: Set) -> Sys<Task> {
        gate.arm()?;
        let tid = sys::tid();
        process.threads.entry(tid).or_default();
        Ok(Task {
            process,
            gate,
            cpu,
            tid,
            signals: Signals::new(mask),
            calls: Vec::new(),
            studied: Vec::new(),
            passed_hook: None,
            unwinding: 0,
            clear_tid: 0,
            parking: None,
            reply_page: None,
            stall: None,
            linger: Linger { remaining: 0, stay: Linger::SHORTEST },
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

    pub fn run(mut self) -> ! {
        loop {
            self.finish_call();
            self.attend();
            if self.needs_tracking() || !self.process.allows_native() {
                self.run_tracked();
            } else {
                self.run_native();
            }
        }
    }

    pub fn needs_tracking(&self) -> bool {
        self.process.always_track
            || self.is_studying()
            || self.linger.remaining > 0
            || !self.calls.is_empty()
            || self.passed_hook.is_some()
            || !self.process.memory.labels().registers_clean()
    }

    /// How long to run tracked before thinking again.
    fn budget(&self) -> u32 {
        match self.linger.remaining {
            _ if self.process.always_track || !self.calls.is_empty() => SLICE,
            0 if self.passed_hook.is_some() => 1,
            0 => SLICE / 16,
            remaining => remaining,
        }
    }

    fn run_native(&mut self) {
        if let Err(errno) = self.process.memory.lock() {
            self.stop(&format!("cannot lock pages that hold secrets ({errno}); raise vm.max_map_count"));
        }
        self.was_tracked = false;
        self.trace_mode(false);
        self.gate.going_native();
        let trap = if !self.process.shortcuts.any() {
            // SAFETY: entering the program and returning from it use only the thread's own block.
            unsafe { self.process.unlocked(|| switch::run_native(self.gate, &mut self.cpu)) }
        } else if self.open_lane() {
            // There is no other thread to let in.
            let trap = shortcut::run_native(self.gate, &mut self.cpu, Some(&self.process.lane));
            (0..self.process.lane.done.take().min(SLICE.ilog2().into())).for_each(|_| self.linger.paused());
            trap
        } else {
            // SAFETY: as above.
            unsafe { self.process.unlocked(|| shortcut::run_native(self.gate, &mut self.cpu, None)) }
        };
        // One that steps itself would never get through a stub that always started again.
        if !shortcut::is_stepping(&self.cpu) {
            self.cpu.rip = self.process.shortcuts.outside_stubs(self.cpu.rip);
        }
        let Some(trap) = trap else { return };
        let memory = &self.process.memory;
        match (trap.signal, trap.code) {
            (libc::SIGSYS, SYS_USER_DISPATCH) => {
                self.linger.paused();
                self.trapped_syscall(&trap);
            }
            (libc::SIGTRAP, libc::SI_KERNEL) if memory.patches.is_breakpoint(self.cpu.rip - 1) => {
                self.cpu.rip -= 1;
                self.at_hook();
            }
            // Another thread may have opened the page since. Tracked, the fault comes again if it is real.
            (libc::SIGSEGV, SEGV_ACCERR) if memory.labels().has_admitted() => {
                memory.open(&extent(trap.address, 1));
                self.restart_string_function();
                self.linger.touched();
            }
            _ => self.fault(trap),
        }
    }

    fn run_tracked(&mut self) {
        if !std::mem::replace(&mut self.was_tracked, true) {
            self.process.tracked_stretches += 1;
            self.process.journey.habits.needed_here();
        }
        self.trace_mode(true);
        let budget = self.budget();
        let (stepping, sp) = (self.is_stepping(), self.sp());
        let Process { memory, sites, study, .. } = &mut *self.process;
        if !study.is_on() {
            sites.rest_hooks(&self.calls, memory);
        }
        memory.engine.set_lowest_sp(sp);
        if self.passed_hook.take() == Some(self.cpu.rip) {
            memory.engine.pass_hook();
        }
        let (exit, written) = if stepping {
            memory.step_tracked(&mut self.cpu)
        } else {
            (memory.run_tracked(&mut self.cpu, budget), None)
        };
        self.update_calls(written);
        match exit {
            Exit::Budget => {
                self.linger.spent(if stepping { 1 } else { budget });
                self.give_way();
            }
            Exit::Syscall => {
                self.trace_mode(false);
                self.linger.paused();
                self.syscall();
                self.give_way();
            }
            Exit::Hook => {
                self.linger.spent(Linger::SHORTEST / 4);
                self.at_hook();
                self.give_way();
            }
            Exit::Foreign { needs } => {
                self.go_to_bytes(&needs);
                self.give_way();
            }
            Exit::FirstLabel { page } => self.admit(page),
            Exit::Fault { info, .. } => {
                let info = Info::from(info);
                if info.signal != libc::SIGSEGV || !self.process.memory.open(&extent(info.address, 1)) {
                    self.fault(info);
                }
            }
            // A move would rely on the labels, which may be what it hit.
            Exit::Strayed => self.abandon(&anyhow::anyhow!("the program wrote to Spin's own memory")),
            Exit::Stop { reason, label } => match self.process.secrets.names(label).as_slice() {
                [] => self.stop(&reason),
                names => self.stop(&format!("{reason} ({})", secrets::describe(&self.process.view, names))),
            },
        }
    }

    /// Lets a page have labels, unless other processes or a file would get its bytes.
    fn admit(&mut self, page: u64) {
        if !self.process.memory.is_shared(&extent(page, PAGE)) {
            self.note_tripwire_users();
            self.process.memory.freeze_title(&extent(page, PAGE));
            return self.process.memory.labels_mut().admit(page);
        }
        let names = self.process.secrets.names_in(&self.process.memory.labels().all_runs());
        let secrets = secrets::describe(&self.process.view, &names);
        self.stop(&format!(
            "a store to shared memory would let labelled bytes out (the process has {secrets})"
        ));
    }

    fn give_way(&mut self) {
        if self.process.is_wanted() && !self.is_scrubbing() {
            self.activity().tracking = self.needs_tracking();
            // SAFETY: nothing is done meanwhile.
            unsafe { self.unlocked(|| ()) };
            self.activity().tracking = false;
        }
    }

    /// Lets other threads run during `work`. There is one set of register labels, so labelled
    /// registers wait in the program's memory, where a move treats them like any labelled bytes.
    ///
    /// # Safety
    /// As for [`Held::unlocked`].
    pub unsafe fn unlocked<R>(&mut self, work: impl FnOnce() -> R) -> R {
        if self.process.threads.len() == 1 || self.process.memory.labels().registers_clean() {
            // SAFETY: the caller's promise.
            return unsafe { self.process.unlocked(work) };
        }
        let mut parking = self.parking;
        let page = self
            .save_registers(&mut parking)
            .unwrap_or_else(|errno| self.stop(&format!("cannot save registers: {errno}")));
        self.parking = parking;
        self.process.memory.clear_labels(regs::ALL);
        // SAFETY: the caller's promise.
        let result = unsafe { self.process.unlocked(work) };
        self.unpark(page).unwrap_or_else(|errno| self.stop(&format!("cannot restore registers: {errno}")));
        result
    }

    /// Copies the registers and their labels to a page, which is made if need be.
    pub fn save_registers(&mut self, parking: &mut Option<u64>) -> Sys<u64> {
        let memory = &mut self.process.memory;
        let page = match *parking {
            Some(page) => page,
            None => *parking.insert(memory.allocate(regs::BYTES as u64, READ_WRITE)?.start),
        };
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
}
