//! The program's signals: handlers, masks and alternate stacks, all virtual.
//!
//! The real mask and dispositions follow the program's, so the kernel still chooses the thread,
//! queues what is blocked and takes default actions. A signal that has a handler is caught by the
//! runtime and given to the program between two of its instructions, always at home.

mod cause;
mod frame;
mod requests;

use libc::{SA_NODEFER, SA_RESETHAND, SA_RESTART, SIGSEGV};
use wire::delta::Fault;

use self::frame::AltStack;
use crate::machine::signal::{self, Action, Info, Set};
use crate::machine::sys::{self, Sys, extent};
use crate::task::Task;

/// How its Spry tells a twin that the process is wanted at home.
pub const RECALL: i32 = libc::SIGURG;

pub struct Handlers([Action; 64]);

impl Default for Handlers {
    fn default() -> Handlers {
        Handlers([Action::default(); 64])
    }
}

impl Handlers {
    pub fn get(&self, signal: i32) -> Action {
        self.0[signal as usize - 1]
    }

    pub fn set(&mut self, signal: i32, action: Action) -> Sys<()> {
        signal::mirror(signal, &action)?;
        self.0[signal as usize - 1] = action;
        Ok(())
    }

    /// Starts from what `execve` keeps: which signals are ignored.
    pub fn inherit(&mut self, also_ignored: Set) -> Sys<()> {
        (!Set::UNBLOCKABLE).iter().try_for_each(|signal| {
            let handler =
                if also_ignored.contains(signal) { Action::IGNORE } else { signal::action(signal).handler };
            self.0[signal as usize - 1].handler = handler;
            if Set::RESERVED.contains(signal) { signal::mirror(signal, &self.get(signal)) } else { Ok(()) }
        })
    }

    pub fn ignored(&self) -> Set {
        let ignored = Set::ALL.iter().filter(|&signal| self.get(signal).handler == Action::IGNORE);
        ignored.fold(Set::default(), |set, signal| set | Set::of(signal))
    }

    pub fn reset_handled(&mut self) -> Sys<()> {
        let handled: Vec<_> =
            Set::ALL.iter().filter(|&signal| self.get(signal).handler > Action::IGNORE).collect();
        handled.into_iter().try_for_each(|signal| self.set(signal, Action::default()))
    }
}

pub struct Signals {
    pub mask: Set,
    /// The mask to go back to after a call such as `sigsuspend` has been interrupted under another.
    pub interrupted_mask: Option<Set>,
    /// The real mask may differ from the program's.
    pub stale: bool,
    stack: AltStack,
}

impl Signals {
    pub fn new(mask: Set) -> Signals {
        Signals { mask, interrupted_mask: None, stale: true, stack: AltStack::NONE }
    }

    pub fn set_mask(&mut self, mask: Set) {
        let mask = mask & !Set::UNBLOCKABLE;
        self.stale |= std::mem::replace(&mut self.mask, mask) != mask;
    }

    pub fn on_alternate_stack(&self, sp: u64) -> bool {
        self.stack.holds(sp)
    }
}

impl Task {
    /// Deals with whatever signals have come. Runs between any two stretches of the program.
    pub fn attend(&mut self) {
        while self.gate.take_attention() | std::mem::take(&mut self.signals.stale) {
            if self.process.is_abroad() {
                self.heed_recall();
                continue;
            }
            for signal in self.gate.caught().iter() {
                if !self.signals.mask.contains(signal) {
                    self.deliver(self.gate.take_caught(signal));
                }
            }
            if let Some(mask) = self.signals.interrupted_mask.take() {
                self.signals.mask = mask;
            }
            self.signals.stale = false;
            signal::block(self.signals.mask & !Set::RESERVED);
            // Blocked since it was caught: the kernel must have it, for `sigwait` and `signalfd`.
            self.return_to_kernel(self.signals.mask & !Set::RESERVED);
        }
    }

    pub fn return_to_kernel(&mut self, signals: Set) {
        (self.gate.caught() & signals)
            .iter()
            .for_each(|signal| signal::queue(self.tid, &self.gate.take_caught(signal)));
    }

    pub fn take_all_caught(&mut self) -> Vec<Info> {
        self.gate.caught().iter().map(|signal| self.gate.take_caught(signal)).collect()
    }

    fn heed_recall(&mut self) {
        signal::block(!(Set::RESERVED | Set::of(RECALL)));
        // The call that the process came for never blocks here, and a signal must find it begun.
        let is_free = !self.is_scrubbing() && self.process.journey.errand.is_none();
        if self.gate.caught().contains(RECALL) && is_free || self.process.journey.report.sent != 0 {
            self.go_home("recall".to_owned());
        }
    }

    /// The handler that is about to run, if one is.
    pub fn next_handler(&self) -> Option<Action> {
        let unblocked = self.gate.caught() & !self.signals.mask;
        let mut actions = unblocked.iter().map(|signal| self.process.handlers.get(signal));
        actions.find(|action| action.handler > Action::IGNORE).filter(|_| !self.process.is_abroad())
    }

    /// Whether a restartable call that a signal has just interrupted is to be made again.
    pub fn restarts(&self) -> bool {
        self.next_handler().is_none_or(|action| action.has(SA_RESTART))
    }

    /// The program's own instruction faulted.
    pub fn fault(&mut self, info: Info) {
        let memory = &self.process.memory;
        if self.process.is_abroad() {
            if info.signal == SIGSEGV && memory.is_shared(&extent(info.address, 1)) {
                let cause = self.process.journey.need_shared_memory();
                return self.go_home(cause);
            }
            let address = if self.address_label(&info).is_public() { info.address } else { 0 };
            self.process.journey.report.fault = Some(Fault { signal: info.signal, code: info.code, address });
            return self.go_home("fault".to_owned());
        }
        if self.signals.mask.contains(info.signal)
            || self.process.handlers.get(info.signal).handler <= Action::IGNORE
        {
            self.die(info.signal);
        }
        self.deliver(info);
    }

    /// Sends the thread a signal, as the kernel does along with an error.
    pub fn send_at_home(&mut self, signal: i32) {
        if self.process.is_abroad() {
            self.process.journey.report.sent = signal;
            self.signals.stale = true;
        } else {
            signal::queue(self.tid, &Info::new(signal, libc::SI_USER, 0));
        }
    }

    pub fn die(&mut self, signal: i32) -> ! {
        self.open_robust_locks();
        self.trace_exit(128 + signal);
        signal::take_default_action(signal);
        // Only the first process of a PID namespace survives that.
        sys::exit(128 + signal)
    }

    fn deliver(&mut self, info: Info) {
        let action = self.process.handlers.get(info.signal);
        match action.handler {
            Action::IGNORE => return,
            Action::DEFAULT => return signal::take_default_action(info.signal),
            _ => {}
        }
        let return_mask = self.signals.interrupted_mask.take().unwrap_or(self.signals.mask);
        if self.push_frame(&info, &action, return_mask).is_err() {
            return match info.signal {
                SIGSEGV => self.die(SIGSEGV),
                _ => self.fault(Info::new(SIGSEGV, libc::SI_KERNEL, 0)),
            };
        }
        let itself = if action.has(SA_NODEFER) { Set::default() } else { Set::of(info.signal) };
        self.signals.set_mask(self.signals.mask | Set(action.mask) | itself);
        if action.has(SA_RESETHAND) {
            let _ = self.process.handlers.set(info.signal, Action { handler: Action::DEFAULT, ..action });
        }
    }
}
