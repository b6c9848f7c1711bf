//! The program's seccomp filters. The kernel's would judge the runtime's calls too, so Spin runs them.

use libc::*;

use crate::guest::seccomp::Filter;
use crate::guest::{Action, Task};
use crate::platform::signal::Info;
use crate::platform::stub::AUDIT_ARCH_X86_64;
use crate::platform::sys::{Errno, Sys, extent};
use crate::syscall::{Call, Detour, Outcome, emulated};
use crate::visit;

const SYS_SECCOMP: i32 = 1;
const HARMLESS_FLAGS: u64 =
    SECCOMP_FILTER_FLAG_LOG | SECCOMP_FILTER_FLAG_SPEC_ALLOW | SECCOMP_FILTER_FLAG_TSYNC_ESRCH;

/// Gives any verdict that takes a signal or ends a thread, which only home can [carry out](punish).
pub fn filter(task: &mut Task, call: &Call) -> Outcome<Option<u32>> {
    let filters = task.process.threads.get(&task.tid).map_or(&[][..], |thread| &thread.filters);
    if filters.is_empty() {
        return Ok(None);
    }
    let [a, b, c, d, e, f] = call.arguments;
    let data = bytemuck::cast([identity(call), task.cpu.rip, a, b, c, d, e, f]);
    let verdicts = filters.iter().rev().map(|filter| filter.run(&data).unwrap_or(SECCOMP_RET_KILL_PROCESS));
    let verdict = verdicts
        .min_by_key(|verdict| (verdict & SECCOMP_RET_ACTION_FULL) as i32)
        .unwrap_or(SECCOMP_RET_ALLOW);
    match verdict & SECCOMP_RET_ACTION_FULL {
        SECCOMP_RET_ALLOW | SECCOMP_RET_LOG => Ok(None),
        SECCOMP_RET_ERRNO => {
            task.set_register(taint::regs::RAX, -((verdict & SECCOMP_RET_DATA).min(4095) as i32) as u64);
            Err(Detour::Ended(Ok(())))
        }
        SECCOMP_RET_TRACE | SECCOMP_RET_USER_NOTIF => Err(Errno::NOSYS.into()),
        _ => Ok(Some(verdict)),
    }
}

/// The first word of `struct seccomp_data`.
fn identity(call: &Call) -> u64 {
    u64::from(AUDIT_ARCH_X86_64) << 32 | u64::from(call.number as u32)
}

/// Carries out a verdict that traps or kills.
pub fn punish(task: &mut Task, call: &Call, verdict: u32) -> Detour {
    match verdict & SECCOMP_RET_ACTION_FULL {
        SECCOMP_RET_TRAP => {
            let mut info = Info::new(SIGSYS, SYS_SECCOMP, task.cpu.rip);
            (info.errno, info.rest[0]) = ((verdict & SECCOMP_RET_DATA) as i32, identity(call));
            Action::Fault(info.into()).into()
        }
        SECCOMP_RET_KILL_THREAD if task.process.is_threaded() => emulated::exit_thread(task, 0),
        _ => visit::die(task, SIGSYS),
    }
}

pub fn seccomp(task: &mut Task, operation: i32, flags: i32, argument: u64) -> Outcome {
    let (memory, flags) = (&task.process.memory, u64::from(flags as u32));
    let filter = match operation as u32 {
        SECCOMP_SET_MODE_STRICT => Filter::strict(),
        SECCOMP_SET_MODE_FILTER if flags & !(HARMLESS_FLAGS | SECCOMP_FILTER_FLAG_TSYNC) == 0 => {
            let (length, code): (u16, u64) = (memory.load(argument)?, memory.load(argument + 8)?);
            if !(1..=BPF_MAXINSNS as u16).contains(&length) {
                return Err(Errno::INVAL.into());
            }
            may_install_filter()?;
            Filter(bytemuck::pod_collect_to_vec(&memory.bytes(&extent(code, 8 * u64::from(length)))?))
        }
        SECCOMP_GET_ACTION_AVAIL if memory.load::<u32>(argument)? != SECCOMP_RET_USER_NOTIF => {
            return Ok(0);
        }
        _ => return Err(Errno::INVAL.into()),
    };
    if !filter.is_well_formed() {
        return Err(Errno::INVAL.into());
    }
    task.activity().filters.push(filter);
    if flags & SECCOMP_FILTER_FLAG_TSYNC != 0 {
        let filters = task.activity().filters.clone();
        task.process.threads.values_mut().for_each(|thread| thread.filters = filters.clone());
        task.process.distrust_fast_path();
    }
    // A twin has the filters that it was planted with.
    task.process.role.forget_twins();
    Ok(0)
}

pub fn seccomp_prctl(task: &mut Task, call: &Call) -> Outcome {
    match call.int(0) {
        PR_GET_SECCOMP => Ok(if task.activity().filters.is_empty() { 0 } else { SECCOMP_MODE_FILTER.into() }),
        _ if call.int(1) as u32 == SECCOMP_MODE_STRICT => seccomp(task, SECCOMP_SET_MODE_STRICT as i32, 0, 0),
        _ if call.int(1) as u32 == SECCOMP_MODE_FILTER => {
            seccomp(task, SECCOMP_SET_MODE_FILTER as i32, 0, call.arguments[2])
        }
        _ => Err(Errno::INVAL.into()),
    }
}

fn may_install_filter() -> Sys<()> {
    let no_new_privileges = rustix::thread::no_new_privs()?;
    let administrator =
        rustix::thread::capabilities(None)?.effective.contains(rustix::thread::CapabilitySet::SYS_ADMIN);
    if no_new_privileges || administrator { Ok(()) } else { Err(Errno::ACCESS) }
}
