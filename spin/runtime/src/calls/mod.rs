//! System calls. Every one takes the same road:
//!
//! 1. its row in the table;
//! 2. the check that no labelled byte is among its inputs, other than data that a Spry is to judge;
//! 3. the program's own seccomp filters, and then the table's refusal, if it has one;
//! 4. a Spry, if it names a resource that the policy does, after a move to the owner unless it is forwarded;
//! 5. whichever copy is running, if any can answer it;
//! 6. at home, and within `default: deny`: the runtime, if it keeps that state, or else the kernel.
//!
//! A busy call that is sure to end in the kernel at home may take [the express lane](lane) instead.

#![expect(non_upper_case_globals, reason = "libc spells system calls as the kernel does")]

mod aliases;
mod bounds;
mod courier;
mod descriptors;
mod environment;
mod exec;
mod files;
mod filter;
mod fork;
mod kernel;
mod lane;
mod limits;
mod local;
mod mapping;
mod names;
mod other_inputs;
mod outage;
mod parents;
mod placeholders;
mod relay;
mod reload;
mod remap;
mod remote;
mod route;
mod shortcuts;
mod sockets;
mod staging;
mod stall;
mod stdin;
mod thread;
mod transfer;
mod vfork;
mod world;

use std::ops::Range;

use express::ARGUMENTS;
use libc::*;
use syscalls::Effects;
use taint::regs::{self, RAX, RDI, RSI};
use wire::delta::{Errand, Forwarding, Stall};

pub use self::environment::erase_first_stack;
pub use self::filter::Filter;
pub use self::lane::new_lane;
pub use self::other_inputs::SecretInput;
pub use self::placeholders::Interest;
pub use self::reload::Edition;
pub use self::shortcuts::Shortcuts;
pub use self::vfork::Window;
use crate::machine::shortcut::{self, AUDIT_ARCH_X86_64};
use crate::machine::signal::Info;
use crate::machine::sys::{self, Errno, extent, subtract};
use crate::secrets;
use crate::task::Task;

const SYSCALL_LENGTH: u64 = 2;

pub struct Call {
    pub number: i64,
    pub arguments: [u64; 6],
    pub effects: Effects,
    /// From home, if the process has moved for this call, or from the stall that it resumes.
    errand: Option<Errand>,
    /// Names that arguments point to in place of the program's.
    rewritten: Vec<Vec<u8>>,
    /// At home, if the call is to go to its resource's owner without the process.
    forwarding: Option<Forwarding>,
}

impl Call {
    fn name(&self) -> &'static str {
        syscalls::name(self.number as u64)
    }

    fn int(&self, position: usize) -> i32 {
        self.arguments[position] as i32
    }

    /// Points an argument to a name of the runtime's.
    fn rename(&mut self, position: usize, mut name: Vec<u8>) {
        name.push(0);
        self.arguments[position] = name.as_ptr() as u64;
        self.rewritten.push(name);
    }

    /// Whether an argument points to such a name.
    fn is_rewritten(&self, position: usize) -> bool {
        self.rewritten.iter().any(|name| name.as_ptr() as u64 == self.arguments[position])
    }

    /// The arguments that follow the names or the descriptor that the call is about.
    fn operands(&self) -> [u64; 3] {
        let last = match (self.effects.paths.last(), self.number) {
            (Some(path), _) => path.position,
            // A descriptor with an empty name.
            (None, SYS_newfstatat | SYS_statx | SYS_faccessat2 | SYS_readlinkat | SYS_fchmodat2) => 1,
            (None, SYS_fchownat | SYS_futimesat | SYS_utimensat) => 1,
            (None, _) => 0,
        };
        std::array::from_fn(|index| self.arguments.get(last + 1 + index).copied().unwrap_or(0))
    }
}

/// Every way for a call to end, other than with a result.
pub enum Detour {
    Failed(Errno),
    /// Make it again, once signals have been dealt with.
    Again,
    /// Make it again at home, for this cause.
    Home(String),
    /// It is unfinished, and is to be seen through at home.
    Stall(Stall),
    /// The registers have been replaced.
    Jumped,
}

impl From<Errno> for Detour {
    fn from(errno: Errno) -> Detour {
        Detour::Failed(errno)
    }
}

pub type Outcome<T = u64> = Result<T, Detour>;

impl Task {
    /// Native code made a system call, perhaps by a 32-bit instruction.
    pub fn trapped_syscall(&mut self, trap: &Info) {
        if (trap.rest[0] >> 32) as u32 != AUDIT_ARCH_X86_64 {
            self.stop("`int 0x80` makes a 32-bit system call, which Spin does not run");
        }
        if trap.errno == shortcut::MADE {
            return self.end_express_call(sys::decode(trap.rest[1] as i64));
        }
        if trap.errno != shortcut::TAKEN {
            let process = &mut *self.process;
            process.shortcuts.count(self.cpu.rip - SYSCALL_LENGTH, self.cpu.gpr[RAX], &mut process.memory);
        }
        self.syscall();
    }

    /// The thread has just executed `syscall`.
    pub fn syscall(&mut self) {
        let outcome = self.dispatch();
        self.end_call(outcome);
    }

    /// The number of the call that the thread is making.
    fn call_number(&self) -> i64 {
        i64::from(self.cpu.gpr[RAX] as i32)
    }

    fn call_name(&self) -> &'static str {
        syscalls::name(self.call_number() as u64)
    }

    fn end_call(&mut self, outcome: Outcome) {
        if let (SYS_read | SYS_pread64, Ok(length)) = (self.call_number(), &outcome) {
            self.process.warn_of_key(self.cpu.gpr[RDI] as i32, self.cpu.gpr[RSI], *length);
        }
        self.conclude(outcome);
    }

    fn conclude(&mut self, outcome: Outcome) {
        match outcome {
            Ok(result) => self.set_register(RAX, result),
            Err(Detour::Failed(errno)) => self.set_register(RAX, sys::encode(Err(errno)) as u64),
            Err(Detour::Again) => self.cpu.rip -= SYSCALL_LENGTH,
            Err(Detour::Home(cause)) => {
                self.cpu.rip -= SYSCALL_LENGTH;
                self.process.journey.habits.leaving(true);
                self.go_home(cause);
            }
            Err(Detour::Stall(stall)) => {
                self.cpu.rip -= SYSCALL_LENGTH;
                self.begin_stall(stall);
            }
            Err(Detour::Jumped) => {}
        }
    }

    fn dispatch(&mut self) -> Outcome {
        self.follow_policy();
        let errand = self.process.journey.errand.take();
        let number = self.call_number();
        let arguments = ARGUMENTS.map(|register| self.cpu.gpr[register]);
        self.admit_inputs("a system call", [extent(regs::gpr(RAX).start, 4)])?;
        let described = syscalls::describe(number as u64, &arguments, &self.process.memory);
        let (refusal, effects) = (described.as_ref().err().copied(), described.unwrap_or_default());
        let mut call = Call { number, arguments, effects, errand, rewritten: Vec::new(), forwarding: None };
        let buffers = || call.effects.reads.iter().chain(&call.effects.writes);
        if call.errand.is_none() && buffers().any(|buffer| self.is_out_of_reach(buffer)) {
            return Err(Detour::Home(self.process.journey.need_shared_memory()));
        }
        let payload = self.check(&mut call)?;
        self.filter(&call)?;
        if let Some(refusal) = refusal {
            return Err(Errno::from_raw_os_error(refusal.errno).into());
        }
        call.keep_out_of_runtime()?;
        self.hide_own_descriptors(&call)?;
        self.refuse_other_input(&call)?;
        let target = self.route(&mut call)?;
        let has_rule = target.is_some();
        if let Some(target) = target {
            self.process.journey.habits.needed_here();
            let name = target.errand.paths.first().filter(|_| !self.process.is_abroad()).cloned();
            match self.remote(&call, target) {
                Err(Detour::Failed(outage::OUTAGE)) => self.fall_back(&mut call, name)?,
                outcome @ (Ok(_) | Err(Detour::Jumped)) => {
                    name.inspect(|name| self.note_reached(&call, name));
                    return outcome;
                }
                outcome => return outcome,
            }
        }
        // Only home knows whether an address has a rule.
        if !(self.process.is_abroad() && self.names_address(&call)) {
            self.admit_inputs(call.name(), payload)?;
        }
        match self.answer_anywhere(&call) {
            Some(result) => Ok(result?),
            None if self.process.is_abroad() => Err(Detour::Home(call.name().to_owned())),
            None if has_rule => self.at_home(&call),
            None => self.confine(&call).and_then(|()| self.at_home(&call)),
        }
    }

    /// Refuses a call with labelled input. The data that it writes is returned unchecked, since if it is
    /// for a Spry's resource, that Spry is the judge.
    fn check(&mut self, call: &mut Call) -> Outcome<Vec<Range<u64>>> {
        // The unused part of a register may be left over from a secret. No one is to see it.
        for (argument, width) in call.arguments.iter_mut().zip(call.effects.widths) {
            *argument &= u64::MAX.checked_shr(64 - 8 * u32::from(width)).unwrap_or(0);
        }
        let labels = self.process.memory.labels();
        if labels.registers_clean()
            && call.effects.reads.iter().all(|buffer| labels.union(buffer.clone()).is_public())
        {
            return Ok(Vec::new());
        }
        let used = ARGUMENTS.into_iter().zip(call.effects.widths);
        let registers = used.map(|(register, width)| extent(regs::gpr(register).start, width.into()));
        // A size or a status that a stand-in has steered is no copy of it.
        let is_secret =
            |places: &Range<u64>| !self.process.secrets.has_no_secret(labels.union(places.clone()));
        let registers = Vec::from_iter(registers.filter(is_secret)).into_iter();
        let payload = self.payload(call);
        let exec_inputs = self.process.exec_inputs(call);
        let reads = exec_inputs.as_deref().unwrap_or(&call.effects.reads);
        let memory = reads.iter().flat_map(|buffer| subtract(buffer.clone(), payload.iter().cloned()));
        let in_memory =
            |buffer: Range<u64>| buffer.start.min(regs::ALL.start)..buffer.end.min(regs::ALL.start);
        let admitted = self.admit_inputs(call.name(), registers.chain(memory.map(in_memory)));
        if admitted.is_err() && matches!(call.number, SYS_exit | SYS_exit_group) {
            self.stop("its exit status is labelled");
        }
        admitted.map(|()| payload.into_iter().map(in_memory).collect())
    }

    fn admit_inputs(&mut self, call: &str, inputs: impl IntoIterator<Item = Range<u64>>) -> Outcome<()> {
        let labels = self.process.memory.labels();
        let labelled = inputs.into_iter().filter(|places| !labels.union(places.clone()).is_public());
        let runs: Vec<_> = labelled.flat_map(|places| labels.runs(places)).collect();
        if runs.is_empty() {
            return Ok(());
        }
        self.study_offence(&runs);
        if runs.iter().all(|run| self.process.secrets.has_no_secret(run.label)) {
            let reason = self.tripwire_reason();
            return Err(self.deny(call, reason));
        }
        let secrets = secrets::describe(&self.process.view, &self.process.secrets.names_in(&runs));
        Err(self.deny(
            call,
            format!("it would let out bytes of {secrets}; only `release:` or `accepts:` can allow that"),
        ))
    }

    fn deny(&mut self, call: &str, reason: String) -> Detour {
        self.refuse(call, reason);
        Errno::ACCESS.into()
    }

    fn at_home(&mut self, call: &Call) -> Outcome {
        let arguments = call.arguments;
        Ok(match call.number {
            SYS_mmap | SYS_munmap | SYS_mprotect | SYS_mremap | SYS_madvise | SYS_brk => {
                self.change_mapping(call)?
            }
            SYS_shmat => self.attach_segment(arguments)?,
            SYS_shmdt => self.detach_segment(arguments)?,
            SYS_mlockall => self.lock_all(call.int(0))?,
            SYS_mlock | SYS_mlock2 | SYS_munlock => {
                self.process.memory.open(&extent(arguments[0], arguments[1]));
                self.pass(call)?
            }
            SYS_getrlimit | SYS_setrlimit | SYS_prlimit64 => self.resource_limit(call)?,
            SYS_rt_sigaction => self.sigaction(arguments)?,
            SYS_rt_sigprocmask if self.process.is_threaded() && !self.may_change_mask() => {
                return Err(Detour::Again);
            }
            SYS_rt_sigprocmask => self.sigprocmask(arguments)?,
            SYS_rt_sigpending => self.sigpending(arguments)?,
            SYS_rt_sigtimedwait if let Some(signal) = self.take_awaited(arguments)? => signal,
            SYS_sigaltstack => self.sigaltstack(arguments)?,
            SYS_rt_sigreturn => {
                self.pop_frame().unwrap_or_else(|_| self.die(SIGSEGV));
                return Err(Detour::Jumped);
            }
            SYS_fork | SYS_vfork | SYS_clone | SYS_clone3 => self.clone_task(call)?,
            SYS_execve | SYS_execveat => return Err(self.exec(call).into()),
            SYS_exit => self.exit_thread(call.int(0)),
            SYS_exit_group => self.exit_process(call.int(0)),
            SYS_set_tid_address => {
                self.clear_tid = arguments[0];
                self.tid as u64
            }
            SYS_arch_prctl => self.arch_prctl(call)?,
            SYS_seccomp => self.seccomp(call.int(0), call.int(1), arguments[2])?,
            SYS_prctl if matches!(call.int(0), PR_SET_SECCOMP | PR_GET_SECCOMP) => {
                self.seccomp_prctl(call)?
            }
            SYS_fcntl if matches!(call.int(1), F_GETFL | F_SETFL) => self.status_flags(call)?,
            SYS_epoll_ctl => self.control_epoll(call)?,
            SYS_recvmsg | SYS_recvmmsg => self.receive_messages(call)?,
            SYS_chdir | SYS_fchdir => self.change_directory(call)?,
            SYS_getcwd => self.working_directory(call)?,
            SYS_close | SYS_close_range | SYS_dup | SYS_dup2 | SYS_dup3 | SYS_fcntl => self.renumber(call)?,
            SYS_chroot => self.chroot(call)?,
            SYS_open | SYS_openat | SYS_openat2 | SYS_creat => {
                self.pass(call).and_then(|fd| self.screen_opened(fd))?
            }
            SYS_pivot_root if self.has_secret_files() => {
                return Err(self.deny(
                    call.name(),
                    "it would give every secret file a name that has no rule".to_owned(),
                ));
            }
            SYS_pivot_root | SYS_setns => {
                self.process.lane.stays_on_root.set(false);
                self.pass_privately(call)?
            }
            SYS_readlink | SYS_readlinkat => self.read_link(call)?,
            _ if kernel::may_end_privacy(call) => self.pass_privately(call)?,
            _ => self.pass(call)?,
        })
    }
}
