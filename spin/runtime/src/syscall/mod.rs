//! System calls. Every one takes the same road:
//!
//! 1. its row in the table;
//! 2. the check that no labelled byte is among its inputs, other than data that a Spry is to judge;
//! 3. the program's own seccomp filters, and then the table's refusal, if it has one;
//! 4. a Spry, if it names a resource that the policy does, after a move to the owner unless it is forwarded;
//! 5. whichever copy is running, if any can answer it;
//! 6. at home, and within `default: deny`: the runtime, if it keeps that state, or else the kernel.
//!
//! A busy call that is sure to end in the kernel at home may take [the fast path](fast_path) instead.

#![expect(non_upper_case_globals, reason = "libc spells system calls as the kernel does")]

mod checks;
mod emulated;
mod fast_path;
mod kernel;
mod paths;
mod reload;
mod remote;

use std::ops::Range;

use fastpath::ARGUMENTS;
use libc::*;
use syscalls::Effects;
use taint::regs::{self, RAX};

pub use self::checks::check_inherited_descriptors;
pub use self::emulated::{Handover, RESUME, erase_first_stack};
pub use self::fast_path::{new_fast_path, open_fast_path};
pub use self::remote::{follow_up, hand_over_stdin, resume_call};
use crate::events::{Event, announce};
use crate::guest::action::stop;
use crate::guest::files::Forwarding;
use crate::guest::served_call::{Next, Resolution, Stall};
use crate::guest::{Action, Process, Step, Task};
use crate::platform::signal::Info;
use crate::platform::stub::{self, AUDIT_ARCH_X86_64};
use crate::platform::sys::{self, Errno, Sys, extent, subtract};
use crate::secrets::{Class, Content};
use crate::{secrets, signals, visit};

const SYSCALL_LENGTH: u64 = 2;

pub struct Call {
    pub number: i64,
    pub arguments: [u64; 6],
    pub effects: Effects,
    /// From home, if the process has moved for this call, or from the stall that it resumes.
    resolution: Option<Resolution>,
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
#[derive(derive_more::From)]
pub enum Detour {
    #[from]
    Failed(Errno),
    /// Make it again, once signals have been dealt with.
    Again,
    /// Make it again at home, for this cause.
    Home(String),
    /// It is unfinished, and is to be seen through at home.
    Stall(Stall),
    /// The registers are as they should be, and the run loop may have something to do.
    Ended(Step),
}

impl From<Next> for Detour {
    fn from(next: Next) -> Detour {
        Detour::Stall(Stall { done: 0, next })
    }
}

impl From<Action> for Detour {
    fn from(action: Action) -> Detour {
        Detour::Ended(Err(action))
    }
}

pub type Outcome<T = u64> = Result<T, Detour>;

/// Native code made a system call, perhaps by a 32-bit instruction.
pub fn handle_trap(task: &mut Task, trap: &Info) -> Step {
    if (trap.rest[0] >> 32) as u32 != AUDIT_ARCH_X86_64 {
        return stop("`int 0x80` makes a 32-bit system call, which Spin does not run");
    }
    if trap.errno == stub::MADE {
        return fast_path::end_fastpath_call(task, sys::decode(trap.rest[1] as i64));
    }
    // A twin's code must stay as it is at home.
    if trap.errno != stub::TAKEN && !task.process.is_abroad() {
        let process = &mut *task.process;
        process.stubs.count(task.cpu.rip - SYSCALL_LENGTH, task.cpu.gpr[RAX], &mut process.memory);
    }
    handle(task)
}

/// The thread has just executed `syscall`.
pub fn handle(task: &mut Task) -> Step {
    let outcome = dispatch(task);
    end_call(task, outcome)
}

/// The number of the call that the thread is making.
fn call_number(task: &Task) -> i64 {
    i64::from(task.cpu.gpr[RAX] as i32)
}

pub fn call_name(task: &Task) -> &'static str {
    syscalls::name(call_number(task) as u64)
}

fn end_call(task: &mut Task, outcome: Outcome) -> Step {
    let [fd, buffer, _, flags, mapped, offset] = ARGUMENTS.map(|register| task.cpu.gpr[register]);
    match (call_number(task), &outcome) {
        (SYS_read | SYS_pread64, &Ok(length)) => {
            task.process.warn_of_key(fd as i32, &[extent(buffer, length)])
        }
        (SYS_readv | SYS_preadv | SYS_preadv2 | SYS_vmsplice, &Ok(length)) if task.process.can_move() => {
            let buffers = describe(task).0.effects.written(length as i64, &task.process.memory);
            task.process.warn_of_key(fd as i32, &buffers);
        }
        (SYS_mmap, Ok(_)) if flags as i32 & MAP_ANONYMOUS == 0 => {
            task.process.warn_of_mapped_key(mapped as i32, offset)
        }
        _ => {}
    }
    conclude(task, outcome)
}

fn conclude(task: &mut Task, outcome: Outcome) -> Step {
    let step = match outcome {
        Ok(result) => return give_result(task, Ok(result)),
        Err(Detour::Failed(errno)) => return give_result(task, Err(errno)),
        Err(Detour::Ended(step)) => return step,
        Err(Detour::Again) => Ok(()),
        Err(Detour::Home(cause)) => Err(Action::GoHome(cause)),
        Err(Detour::Stall(stall)) => Err(Action::Block(stall)),
    };
    task.cpu.rip -= SYSCALL_LENGTH;
    step
}

fn give_result(task: &mut Task, result: Sys) -> Step {
    task.process.migration.note_progress();
    task.set_register(RAX, sys::encode(result) as u64);
    Ok(())
}

/// The call in the thread's registers, and the table's reason for refusing it, if it has one.
fn describe(task: &Task) -> (Call, Option<Errno>) {
    let (number, arguments) = (call_number(task), ARGUMENTS.map(|register| task.cpu.gpr[register]));
    let described = syscalls::describe(number as u64, &arguments, &task.process.memory);
    let refusal = described.as_ref().err().map(|refusal| Errno::from_raw_os_error(refusal.errno));
    let effects = described.unwrap_or_default();
    (Call { number, arguments, effects, resolution: None, rewritten: Vec::new(), forwarding: None }, refusal)
}

fn dispatch(task: &mut Task) -> Outcome {
    reload::follow_policy(task)?;
    let resolution = task.process.migration.resolution.take();
    check_inputs(task, "a system call", [extent(regs::gpr(RAX).start, 4)])?;
    let (mut call, refusal) = describe(task);
    call.resolution = resolution;
    gather_inputs(task, &call)?;
    let buffers = || call.effects.reads.iter().chain(&call.effects.writes);
    if call.resolution.is_none() && buffers().any(|buffer| remote::is_out_of_reach(task, buffer)) {
        return Err(Detour::Home(task.process.migration.need_shared_memory()));
    }
    checks::refuse_resident_input(task, &call)?;
    let payload = check(task, &mut call)?;
    checks::filter(task, &call)?;
    refusal.map_or(Ok(()), Err)?;
    call.keep_out_of_runtime()?;
    emulated::hide_own_descriptors(task, &call)?;
    checks::refuse_other_input(task, &call)?;
    if !task.process.is_abroad() {
        remote::before_sharing(task, call.number);
    }
    if visit::mutes(task, call.number, call.int(0)) {
        return Err(Errno::AGAIN.into());
    }
    let Some(target) = paths::route(task, &mut call)? else {
        return without_spry(task, &call, payload, checks::confine);
    };
    let name = target.resolution.paths.first().filter(|_| !task.process.is_abroad()).cloned();
    let served = remote::serve(task, &call, target);
    let finish = move |task: &mut Task, outcome| match outcome {
        Err(Detour::Failed(remote::OUTAGE)) => {
            remote::fall_back(task, &mut call, name)?;
            without_spry(task, &call, payload, |_, _| Ok(()))
        }
        Ok(_) | Err(Detour::Ended(Ok(()))) => {
            name.inspect(|name| remote::note_reached(task, &call, name));
            outcome
        }
        _ => outcome,
    };
    match served {
        Ok(outcome) => finish(task, outcome),
        Err(departure) => departure.then(task, finish),
    }
}

/// Goes to whichever domain has kept back an unlabelled input of a call. That domain then meets the same call, and sends it.
fn gather_inputs(task: &mut Task, call: &Call) -> Outcome<()> {
    let process = &mut *task.process;
    let registers = ARGUMENTS.into_iter().zip(call.effects.widths);
    let registers = registers.map(|(register, width)| extent(regs::gpr(register).start, width.into()));
    let inputs = &mut process.migration.call_inputs;
    inputs.clear();
    inputs.extend(registers.chain(call.effects.reads.iter().cloned()));
    let is_kept_back = |class: &Class| {
        !matches!(class.content, Content::Labelled { .. }) && class.holder != process.view.domain
    };
    if !process.secrets.classes.iter().any(is_kept_back) {
        return Ok(());
    }
    let mut runs = inputs.iter().flat_map(|places| process.memory.labels().runs(places.clone()));
    let Some(run) = runs.find(|run| process.secrets.class(run).is_some_and(is_kept_back)) else {
        return Ok(());
    };
    task.cpu.rip -= SYSCALL_LENGTH;
    Err(Detour::Ended(visit::go_to_bytes(task, &[run])))
}

/// Steps 5 and 6. `confine` has the last word before the call is made at home.
fn without_spry(
    task: &mut Task,
    call: &Call,
    payload: Vec<Range<u64>>,
    confine: fn(&mut Task, &Call) -> Outcome<()>,
) -> Outcome {
    // Only home knows whether an address has a rule.
    if !(task.process.is_abroad() && remote::names_address(task, call)) {
        check_inputs(task, call.name(), payload).inspect_err(|_| end_exchange(task, call))?;
    }
    match emulated::answer_anywhere(task, call) {
        Some(result) => Ok(result?),
        None if task.process.is_abroad() => Err(Detour::Home(call.name().to_owned())),
        None => confine(task, call).and_then(|()| at_home(task, call)),
    }
}

/// Refuses a call with labelled input. The data that it writes is returned unchecked, since if it is
/// for a Spry's resource, that Spry is the judge.
fn check(task: &mut Task, call: &mut Call) -> Outcome<Vec<Range<u64>>> {
    // The unused part of a register may be left over from a secret. No one is to see it.
    for (argument, width) in call.arguments.iter_mut().zip(call.effects.widths) {
        *argument &= u64::MAX.checked_shr(64 - 8 * u32::from(width)).unwrap_or(0);
    }
    let labels = task.process.memory.labels();
    if labels.registers_clean()
        && call.effects.reads.iter().all(|buffer| labels.union(buffer.clone()).is_public())
    {
        return Ok(Vec::new());
    }
    let used = ARGUMENTS.into_iter().zip(call.effects.widths);
    let registers = used.map(|(register, width)| extent(regs::gpr(register).start, width.into()));
    // A size or a status that a stand-in has steered is no copy of it.
    let is_secret = |places: &Range<u64>| !task.process.secrets.has_no_secret(labels.union(places.clone()));
    let registers = Vec::from_iter(registers.filter(is_secret)).into_iter();
    let payload = remote::payload(task, call);
    let exec_inputs = task.process.exec_inputs(call);
    let reads = exec_inputs.as_deref().unwrap_or(&call.effects.reads);
    let memory = reads.iter().flat_map(|buffer| subtract(buffer.clone(), payload.iter().cloned()));
    let in_memory = |buffer: Range<u64>| buffer.start.min(regs::ALL.start)..buffer.end.min(regs::ALL.start);
    let checked = check_inputs(task, call.name(), registers.chain(memory.map(in_memory)));
    if checked.is_err() && matches!(call.number, SYS_exit | SYS_exit_group) {
        stop("its exit status is labelled")?;
    }
    checked.map(|()| payload.into_iter().map(in_memory).collect())
}

/// A client such as libpq waits for the answer even to a password that it has failed to send. This gives it an
/// end of file.
fn end_exchange(task: &Task, call: &Call) {
    if call.number == SYS_sendto && task.process.stand_ins.tripwire.is_set() && !task.process.is_abroad() {
        let _ = rustix::net::shutdown(
            crate::platform::descriptors::program(call.int(0)),
            rustix::net::Shutdown::Read,
        );
    }
}

fn check_inputs(task: &mut Task, call: &str, inputs: impl IntoIterator<Item = Range<u64>>) -> Outcome<()> {
    let labels = task.process.memory.labels();
    let labelled = inputs.into_iter().filter(|places| !labels.union(places.clone()).is_public());
    let runs: Vec<_> = labelled.flat_map(|places| labels.runs(places)).collect();
    if runs.is_empty() {
        return Ok(());
    }
    announce(task, Event::Offence(&runs));
    if runs.iter().all(|run| task.process.secrets.has_no_secret(run.label)) {
        let reason = visit::tripwire_reason(task);
        return Err(reason.map_or(Errno::ACCESS.into(), |reason| deny(task, call, reason)));
    }
    let secrets = secrets::describe(&task.process.view, &task.process.secrets.names_in(&runs));
    Err(deny(
        task,
        call,
        format!("it would let out bytes of {secrets}; only `release:` or `accepts:` can allow that"),
    ))
}

fn deny(task: &mut Task, call: &str, reason: impl Into<String>) -> Detour {
    visit::refuse(task, call, reason.into());
    Errno::ACCESS.into()
}

fn at_home(task: &mut Task, call: &Call) -> Outcome {
    let arguments = call.arguments;
    Ok(match call.number {
        SYS_mmap | SYS_munmap | SYS_mprotect | SYS_mremap | SYS_madvise | SYS_brk => {
            emulated::change_mapping(task, call)?
        }
        SYS_shmat => emulated::attach_segment(task, arguments)?,
        SYS_shmdt => emulated::detach_segment(task, arguments)?,
        SYS_mlockall => emulated::lock_all(task, call.int(0))?,
        SYS_munlockall => {
            task.process.memory.pins_new_mappings = false;
            kernel::pass(task, call)?
        }
        SYS_mlock | SYS_mlock2 | SYS_munlock => {
            task.process.memory.open(&extent(arguments[0], arguments[1]));
            kernel::pass(task, call)?
        }
        SYS_getrlimit | SYS_setrlimit | SYS_prlimit64 => emulated::resource_limit(task, call)?,
        SYS_rt_sigaction => signals::sigaction(task, arguments)?,
        SYS_rt_sigprocmask if task.process.is_threaded() && !signals::may_change_mask(task) => {
            return Err(Detour::Again);
        }
        SYS_rt_sigprocmask => signals::sigprocmask(task, arguments)?,
        SYS_rt_sigpending => signals::sigpending(task, arguments)?,
        SYS_rt_sigtimedwait if let Some(signal) = signals::take_awaited(task, arguments)? => signal,
        SYS_sigaltstack => signals::sigaltstack(task, arguments)?,
        SYS_rt_sigreturn => {
            return Err(Detour::Ended(
                signals::pop_frame(task).unwrap_or_else(|_| visit::die(task, SIGSEGV)),
            ));
        }
        SYS_fork | SYS_vfork | SYS_clone | SYS_clone3 => emulated::clone_task(task, call)?,
        SYS_execve | SYS_execveat => return Err(emulated::exec(task, call).into()),
        SYS_exit => emulated::exit_thread(task, call.int(0)),
        SYS_exit_group => emulated::exit_process(task, call.int(0)),
        SYS_set_tid_address => {
            task.clear_tid = arguments[0];
            task.tid as u64
        }
        SYS_arch_prctl => emulated::arch_prctl(task, call)?,
        SYS_seccomp => checks::seccomp(task, call.int(0), call.int(1), arguments[2])?,
        SYS_prctl if matches!(call.int(0), PR_SET_SECCOMP | PR_GET_SECCOMP) => {
            checks::seccomp_prctl(task, call)?
        }
        SYS_fcntl if matches!(call.int(1), F_GETFL | F_SETFL) => emulated::status_flags(task, call)?,
        SYS_epoll_ctl => remote::control_epoll(task, call)?,
        SYS_recvmsg | SYS_recvmmsg => remote::receive_messages(task, call)?,
        SYS_chdir | SYS_fchdir => paths::change_directory(task, call)?,
        SYS_getcwd => paths::working_directory(task, call)?,
        SYS_close | SYS_close_range | SYS_dup | SYS_dup2 | SYS_dup3 | SYS_fcntl => {
            emulated::renumber(task, call)?
        }
        SYS_chroot => paths::chroot(task, call)?,
        SYS_open | SYS_openat | SYS_openat2 | SYS_creat => {
            let fd = kernel::pass(task, call).and_then(|fd| checks::screen_opened(task, fd))?;
            let Process { memory, migration, .. } = &mut *task.process;
            let withheld = &mut migration.home().withheld;
            if let Some(path) = call.effects.paths.first().filter(|_| withheld.has_arguments()) {
                memory.string(path.address).iter().for_each(|path| withheld.note_opened(path));
            }
            fd
        }
        SYS_pivot_root if checks::has_secret_files(task) => {
            return Err(deny(task, call.name(), "it would give every secret file a name that has no rule"));
        }
        SYS_pivot_root | SYS_setns => {
            task.process.distrust_fast_path();
            kernel::pass_privately(task, call)?
        }
        SYS_readlink | SYS_readlinkat => paths::read_link(task, call)?,
        _ if kernel::may_end_privacy(call) => kernel::pass_privately(task, call)?,
        _ => kernel::pass(task, call)?,
    })
}
