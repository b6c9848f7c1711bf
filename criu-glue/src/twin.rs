//! A process that has been restored, or forked from one that has.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyhow::Result;
use nix::sys::ptrace::{self, Event, Options};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use crate::Doing;
use crate::restore::Keeper;

const TRACED: Options =
    Options::PTRACE_O_TRACESECCOMP.union(Options::PTRACE_O_TRACEFORK).union(Options::PTRACE_O_TRACECLONE);
const LONGEST_EXIT: Timespec = Timespec { tv_sec: 10, tv_nsec: 0 };

/// It dies when this is dropped, or when the process that holds this dies.
#[derive(Debug)]
pub struct Twin {
    pid: Pid,
    process: OwnedFd,
    keeper: Arc<Keeper>,
}

impl Twin {
    pub(crate) fn new(pid: Pid, keeper: Arc<Keeper>) -> Result<Twin> {
        Ok(Twin { pid, process: pidfd_open(pid, PidfdFlags::empty()).to("find the twin")?, keeper })
    }

    /// Its pid in the caller's namespace.
    pub fn pid(&self) -> i32 {
        self.pid.as_raw_pid()
    }

    pub fn signal(&self, signal: i32) -> Result<()> {
        let signal = Signal::from_named_raw(signal).ok_or(Errno::INVAL);
        signal.and_then(|signal| pidfd_send_signal(&self.process, signal)).to("signal the twin")
    }

    /// Lets the twin fork once, and returns the child, which shares its sandbox. `prompt` is called when the twin may
    /// go ahead. This waits until the twin forks or dies. After an error the twin must be dropped, and the thread end.
    pub fn permit_fork(&self, prompt: impl FnOnce()) -> Result<Twin> {
        let parent = nix::unistd::Pid::from_raw(self.pid());
        let trace = || {
            ptrace::seize(parent, TRACED)?;
            // A twin that can be signalled still had its pid.
            pidfd_send_signal(&self.process, Signal::CONT)?;
            prompt();
            let child = await_child(parent)?;
            ptrace::detach(parent, None)?;
            waitpid(child, Some(WaitPidFlag::__WALL))?;
            Ok::<_, std::io::Error>(child)
        };
        let child = trace().to("fork the twin")?;
        let twin = Twin::new(Pid::from_raw(child.as_raw()).expect("it is positive"), self.keeper.clone())?;
        ptrace::detach(child, None).to("start the twin")?;
        Ok(twin)
    }
}

/// Lets a traced process run until it has forked.
fn await_child(parent: nix::unistd::Pid) -> nix::Result<nix::unistd::Pid> {
    const FORKED: [i32; 2] = [Event::PTRACE_EVENT_FORK as i32, Event::PTRACE_EVENT_CLONE as i32];
    loop {
        match waitpid(parent, Some(WaitPidFlag::__WALL))? {
            WaitStatus::PtraceEvent(_, _, event) if FORKED.contains(&event) => {
                return Ok(nix::unistd::Pid::from_raw(ptrace::getevent(parent)? as i32));
            }
            // The child is killed if it is still traced when this thread ends, so no error leaves one unwatched.
            WaitStatus::PtraceEvent(..) => {
                ptrace::setoptions(parent, TRACED | Options::PTRACE_O_EXITKILL)?;
                ptrace::cont(parent, None)?
            }
            WaitStatus::Stopped(_, signal) => ptrace::cont(parent, signal)?,
            _ => return Err(nix::Error::ESRCH),
        }
    }
}

impl Drop for Twin {
    /// Returns once the process has gone.
    fn drop(&mut self) {
        let _ = self.signal(libc::SIGKILL);
        let _ = poll(&mut [PollFd::new(&self.process, PollFlags::IN)], Some(&LONGEST_EXIT));
    }
}
