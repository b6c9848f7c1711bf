//! A system call at home, which has the program's descriptors, names and signals.

use std::ops::Range;

use fastpath::ARGUMENTS;
use libc::*;
use syscalls::Family;
use taint::regs::RAX;

use super::call::call_number;
use super::{
    Call, Detour, Outcome, SYSCALL_LENGTH, checks, conclude, deny, emulated, fast_path, inputs, kernel,
    paths, reload, remote,
};
use crate::guest::{Process, Step, Task, exposure};
use crate::platform::descriptors::program;
use crate::platform::signal::Info;
use crate::platform::stub;
use crate::platform::sys::{self, Errno, extent};
use crate::{signals, visit};

/// Native code has made a system call, or the fast path has declined or ended one.
pub fn handle_trap(task: &mut Task, trap: &Info) -> Step {
    if trap.errno == stub::MADE {
        let outcome = fast_path::end_fastpath_call(task, sys::decode(trap.rest[1] as i64));
        return end_call(task, outcome);
    }
    if trap.errno != stub::TAKEN {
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

/// Looks for a private key in what the call has brought into the process.
fn end_call(task: &mut Task, outcome: Outcome) -> Step {
    let [fd, buffer, _, flags, mapped, offset] = ARGUMENTS.map(|register| task.cpu.gpr[register]);
    match (call_number(task), &outcome) {
        (SYS_read | SYS_pread64, &Ok(length)) => {
            exposure::search_read(&mut task.process, fd as i32, &[extent(buffer, length)])
        }
        (SYS_readv | SYS_preadv | SYS_preadv2 | SYS_vmsplice, &Ok(length)) if task.process.can_move() => {
            let buffers = Call::of(task).effects.written(length as i64, &task.process.memory);
            exposure::search_read(&mut task.process, fd as i32, &buffers);
        }
        (SYS_mmap, Ok(_)) if flags as i32 & MAP_ANONYMOUS == 0 => {
            exposure::search_mapped(&mut task.process, mapped as i32, offset)
        }
        _ => {}
    }
    conclude(task, outcome)
}

pub(super) fn dispatch(task: &mut Task) -> Outcome {
    reload::follow_policy(task)?;
    let mut call = inputs::gather(task)?;
    let reads = (call.family == Family::Exec).then(|| emulated::exec_inputs(task, &call));
    let payload = inputs::check(task, &mut call, reads)?;
    if let Some(verdict) = checks::filter(task, &call)? {
        return Err(checks::punish(task, &call, verdict));
    }
    call.check_form()?;
    emulated::hide_own_descriptors(task, &call)?;
    checks::refuse_other_input(task, &call)?;
    if call.shares_files() {
        remote::hand_back_stand_in(task);
    }
    if visit::mutes(task, call.family, call.int(0)) {
        return Err(Errno::AGAIN.into());
    }
    let Some(target) = paths::route(task, &mut call)? else {
        return without_spry(task, &call, payload, checks::confine);
    };
    let name = target.resolution.paths.first().cloned();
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

/// `confine` has the last word before the call is made.
fn without_spry(
    task: &mut Task,
    call: &Call,
    payload: Vec<Range<u64>>,
    confine: fn(&mut Task, &Call) -> Outcome<()>,
) -> Outcome {
    inputs::refuse_labelled(task, call.name(), payload).inspect_err(|_| end_exchange(task, call))?;
    match emulated::answer_anywhere(task, call, CLOCK_REALTIME_COARSE) {
        Some(result) => Ok(result?),
        None => confine(task, call).and_then(|()| perform(task, call)),
    }
}

/// A client such as libpq waits for the answer even to a password that it has failed to send. This gives it an
/// end of file.
fn end_exchange(task: &Task, call: &Call) {
    if call.number == SYS_sendto && task.process.stand_ins.tripwire.is_set() {
        let _ = rustix::net::shutdown(program(call.int(0)), rustix::net::Shutdown::Read);
    }
}

/// Has the runtime make a call if it keeps the state that the call changes, and otherwise the kernel.
fn perform(task: &mut Task, call: &Call) -> Outcome {
    let arguments = call.arguments;
    Ok(match call.number {
        _ if call.family == Family::Map => emulated::change_mapping(task, call)?,
        SYS_shmat => emulated::attach_segment(&mut task.process.memory, arguments)?,
        SYS_shmdt => emulated::detach_segment(&mut task.process.memory, arguments)?,
        SYS_mlockall => emulated::lock_all(&mut task.process.memory, call.int(0))?,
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
            let step = signals::pop_frame(task).unwrap_or_else(|_| visit::die(task, SIGSEGV));
            return Err(Detour::Ended(step));
        }
        _ if call.family == Family::Clone => emulated::clone_task(task, call)?,
        _ if call.family == Family::Exec => return Err(emulated::exec(task, call).into()),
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
        _ if call.family == Family::Open => {
            let fd = kernel::pass(task, call).and_then(|fd| checks::screen_opened(task, fd))?;
            let Process { memory, role, .. } = &mut *task.process;
            let withheld = &mut role.home().withheld;
            if let Some(path) = call.effects.paths.first().filter(|_| withheld.has_arguments()) {
                memory.string(path.address).iter().for_each(|path| withheld.note_opened(path));
            }
            fd
        }
        SYS_pivot_root if checks::has_secret_files(task) => {
            return Err(deny(task, "it would give every secret file a name that has no rule"));
        }
        SYS_pivot_root | SYS_setns => {
            task.process.distrust_fast_path();
            kernel::pass_privately(task, call)?
        }
        SYS_readlink | SYS_readlinkat => paths::read_link(task, call)?,
        SYS_prctl if matches!(call.int(0), PR_SET_DUMPABLE | PR_SET_THP_DISABLE) => {
            kernel::pass_privately(task, call)?
        }
        // A change of credentials resets the dumpable flag to `fs.suid_dumpable`.
        _ if call.family == Family::Credentials => kernel::pass_privately(task, call)?,
        _ => kernel::pass(task, call)?,
    })
}
