//! `getrlimit`, `setrlimit` and `prlimit`, for [the limits that the runtime keeps](crate::memory::limits).

use libc::*;
use rustix::fs::AtFlags;
use rustix::process::Resource;
use rustix::thread::{CapabilitySet, capabilities};

use crate::guest::Task;
use crate::memory::limits::{Limit, Limits};
use crate::platform::descriptors::Own;
use crate::platform::sys::Errno;
use crate::syscall::{Call, Outcome, kernel};

/// `PROC_USER_INIT_INO`: the inode number of the first user namespace.
const FIRST_USER_NAMESPACE: u64 = 0xefff_fffd;

/// Raising a hard limit needs `CAP_SYS_RESOURCE` in the first user namespace.
fn may_raise_hard_limits() -> bool {
    let namespace = Own::Proc.get().map(|proc| rustix::fs::statat(proc, "self/ns/user", AtFlags::empty()));
    capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_RESOURCE))
        && namespace.and_then(Result::ok).is_none_or(|namespace| namespace.st_ino == FIRST_USER_NAMESPACE)
}

pub fn resource_limit(task: &mut Task, call: &Call) -> Outcome {
    let [first, second, third, fourth, ..] = call.arguments;
    let (pid, number, new, old) = match call.number {
        SYS_getrlimit => (0, first, None, Some(second)),
        SYS_setrlimit => (0, first, Some(second), None),
        _ => (call.int(0), second, (third != 0).then_some(third), (fourth != 0).then_some(fourth)),
    };
    let process = &mut *task.process;
    let is_own = pid == 0 || pid == process.pid || process.threads.contains_key(&pid);
    let Some(resource) = Limits::kept(number as u32).filter(|_| is_own) else {
        return kernel::pass(task, call);
    };
    let before = process.memory.limits.get(resource);
    if let Some(address) = new {
        let limit @ [soft, hard]: Limit = process.memory.load(address)?;
        if soft > hard {
            return Err(Errno::INVAL.into());
        }
        if hard > before[1] && !may_raise_hard_limits() {
            return Err(Errno::PERM.into());
        }
        process.memory.limits.set(resource, limit)?;
        // A twin maps memory under the limits that it was planted with.
        if matches!(resource, Resource::As | Resource::Data) && soft != before[0] {
            process.role.forget_twins();
        }
    }
    old.into_iter().try_for_each(|address| process.memory.store(address, before))?;
    Ok(0)
}
