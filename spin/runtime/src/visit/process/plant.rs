//! Planting a twin: a throwaway clone of the redacted process, for CRIU to carry to a peer.
//!
//! The program's memory and registers have no labelled byte by now. The runtime's own memory may:
//! in the held snapshot, the translator's scratch, and the threads' stacks. The clone drops each. The rest of its heap is
//! [kept clear](crate::platform::erasing) of them.

use std::convert::Infallible;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Result, bail};
use rustix::process::Resource;
use taint::Cpu;
use wire::local::Plant;

use super::failure::unfit;
use super::twin::wait_for_visit;
use super::{abandon, delta};
use crate::events::{Event, announce};
use crate::guest::lifecycle::Copied;
use crate::guest::signals::RECALL;
use crate::guest::{Process, Task};
use crate::platform::descriptors::Own;
use crate::platform::lock::Held;
use crate::platform::signal::{self, Action, Set};
use crate::platform::switch;
use crate::platform::sys::{self, syscall};
use crate::platform::tcb::Tcb;
use crate::spry::{self, Ask};

/// How its Spry tells a restored twin to start.
const WAKE: i32 = libc::SIGUSR1;

pub(super) fn plant(task: &mut Task, to: &str) -> Result<()> {
    let since = sys::now(libc::CLOCK_MONOTONIC);
    delta::agree_with(task, to);
    let mask = signal::block(Set::ALL);
    task.signals.stale = true;
    // SAFETY: a plain fork. With no exit signal, the program's `wait` does not see the child.
    let clone =
        task.process.memory.limits.lifted(Resource::Nproc, || unsafe { syscall!(libc::SYS_clone, 0, 0) });
    if clone == Ok(0) {
        become_twin(task, to.to_owned());
    }
    signal::block(mask);
    let clone = clone.map_err(|errno| unfit(std::io::Error::from(errno).into()))?;
    let planted = wait_until_planted(clone).map_err(unfit);
    // SAFETY: the clone is an unreaped child, so its pid is still its own.
    unsafe {
        let _ = syscall!(libc::SYS_kill, clone, libc::SIGKILL);
        let _ = syscall!(libc::SYS_wait4, clone, 0, libc::__WCLONE as u32, 0);
    }
    announce(task, Event::Planted { since });
    planted
}

fn wait_until_planted(clone: u64) -> Result<()> {
    // SAFETY: it takes no pointer.
    let has_asked = || unsafe { syscall!(libc::SYS_getsid, clone) } == Ok(clone);
    let mut was_lost = false;
    let is_alive = || {
        let mut info = signal::Info::new(0, 0, 0);
        let options = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT | libc::__WCLONE;
        // SAFETY: the kernel writes one `Info`.
        unsafe { syscall!(libc::SYS_waitid, libc::P_PID, clone, &raw mut info, options as u32, 0) }?;
        // A child's status follows its pid and its user.
        match (info.code, info.rest[0] as i32) {
            (0, _) => Ok(()),
            // CRIU kills the clone that it has dumped. If it was killed just as it asked, Spry answers by the next look.
            (libc::CLD_KILLED, libc::SIGKILL) if has_asked() || !std::mem::replace(&mut was_lost, true) => {
                Ok(())
            }
            (libc::CLD_EXITED, _) => {
                bail!("the process's clone failed; it may be out of descriptors or memory")
            }
            (_, libc::SIGSYS) => bail!(
                "a seccomp filter killed the process's clone; let the unit's SystemCallFilter allow @system-service, setresuid and setresgid"
            ),
            (_, signal) => bail!("signal {signal} killed the process's clone"),
        }
    };
    spry::await_answer(Duration::from_millis(200), is_alive).map(drop)
}

fn become_twin(task: &mut Task, domain: String) -> ! {
    task.process.forget_waiters();
    // SAFETY: the clone has one thread, and a twin looks at neither its arguments nor its environment.
    unsafe { erase_own_strings() };
    let thread = task.tid;
    let (claim, tcb) = (task.process.claim(), Tcb::new().unwrap_or_else(|_| sys::exit(crate::FAILURE)));
    switch::restart_on(tcb, move || -> Infallible {
        // SAFETY: the task that held the lock was on the stack that has just been abandoned.
        let mut process = unsafe { claim.inherit() };
        tcb.drop_others();
        let fitted = process.fit_to(Copied::Twin, thread).map_err(Into::into);
        let Ok(mut task) = fitted.and_then(|()| shed(&domain)).and_then(|()| wake(process, tcb)) else {
            sys::exit(crate::FAILURE)
        };
        let started = task.process.memory.watch_writes(None).and_then(|_| wait_for_visit(&mut task));
        started.unwrap_or_else(|error| abandon(&mut task, &error));
        (task.process.run)(&mut task)
    })
}

/// Drops what the kernel holds that cannot travel, and tells Spry that the clone may be dumped.
fn shed(domain: &str) -> Result<()> {
    crate::platform::keys::stop();
    // CRIU can read the limits only of a process that has one user and one group.
    let (user, group) = (rustix::process::geteuid(), rustix::process::getegid());
    rustix::thread::set_thread_res_gid(group, group, group)?;
    rustix::thread::set_thread_res_uid(user, user, user)?;
    // Spry dumps an ordinary user's process only if it cannot turn into a privileged one meanwhile.
    rustix::thread::set_no_new_privs(true)?;
    // CRIU cannot dump a directory that has been removed. A jail's root may be closed to its prisoner.
    let _ = rustix::process::chdir("/");
    // The program may have left no descriptor free.
    Own::open().filter(|&(role, _)| role != Own::Spry).for_each(|(role, _)| role.close());
    close_all_but(Own::Spry.get().ok_or(sys::Errno::BADF)?.as_fd())?;
    // Spry dumps the clone when `ready` closes, so that must be the last descriptor to go.
    let (proof, ready) = UnixStream::pair()?;
    spry::tell(Ask::Plant(Plant { domain: domain.to_owned() }), Some(proof.as_fd()))?;
    drop(proof);
    // This also shows the parent that Spry has been asked.
    rustix::process::setsid()?;
    // One sent to the program's process group must not wake the clone. Ignoring a signal discards it.
    signal::mirror(WAKE, &Action { handler: Action::IGNORE, ..Action::default() })?;
    signal::mirror(WAKE, &Action::default())?;
    Own::Spry.close();
    drop(ready);
    Ok(())
}

/// Erases the arguments and environment that the kernel started `spin` with, which include the program's. It
/// leaves pieces of them in registers.
///
/// # Safety
/// Nothing else is using them.
unsafe fn erase_own_strings() {
    // SAFETY: the kernel put the count of arguments and then their list just before the environment's. Each list
    // ends with a null, and the strings are writable.
    unsafe {
        let variables = (0..).map(|index| *libc::environ.add(index)).take_while(|string| !string.is_null());
        let earlier = (0..).map(|passed| (passed, *libc::environ.sub(passed + 2)));
        let arguments =
            earlier.take_while(|&(passed, word)| word as usize != passed).map(|(_, string)| string);
        variables
            .chain(arguments)
            .for_each(|string| libc::explicit_bzero(string.cast(), libc::strlen(string)));
    }
}

fn close_all_but(kept: BorrowedFd) -> sys::Sys<()> {
    let kept = kept.as_raw_fd() as u32;
    // SAFETY: in the clone, nothing that owns another descriptor is used or dropped again.
    unsafe {
        syscall!(libc::SYS_close_range, kept + 1, u32::MAX, 0)?;
        kept.checked_sub(1).map(|below| syscall!(libc::SYS_close_range, 0, below, 0)).transpose()?;
    }
    Ok(())
}

/// Sleeps through the dump and the restore, and joins the new domain.
fn wake(mut process: Held<Process>, tcb: &'static Tcb) -> Result<Task> {
    signal::wait_for(WAKE);
    taint::measure_cpu();
    process.memory.renew_keys()?;
    Own::Spry.set(UnixStream::connect(wire::TWIN_SOCKET)?)?;
    let (view, is_traced) = spry::hello(Own::Pagemap)?;
    let Process { sites, view: homes, .. } = &mut *process;
    sites.compare(homes, &view);
    process.adopt(view);
    process.memory.is_private = true;
    signal::mirror(RECALL, &Action { handler: u64::MAX, ..Action::default() })?;
    let mut task = Task::new(process, tcb, Cpu::new(), Set::default())?;
    announce(&mut task, Event::Woken { is_traced });
    Ok(task)
}
