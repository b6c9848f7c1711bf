//! What the owner's side decides about a twin. It goes into the images, so CRIU has applied all of it before
//! the twin's first instruction.

use std::fs;

use anyhow::{Result, ensure};
use rustix::process::{Pid, getpriority_process};

use crate::image::{Core, Credentials, Filter, Limit, Seccomp};
use crate::{Doing, Image, filter};

/// Twins' users and groups are numbered from here, in a range that neither distributions nor systemd use.
pub const FIRST_USER: u32 = 2_000_000_000;
const FIRST_TO_BE_KILLED: i32 = 1000;

/// Limits that are not here stay as Spry's are. None of the kernel's can bound memory, since the runtime
/// reserves terabytes: Spry watches that.
const LIMITS: [(u32, u64); 7] = [
    (libc::RLIMIT_CORE, 0),
    (libc::RLIMIT_NOFILE, 64),
    (libc::RLIMIT_MEMLOCK, 0),
    (libc::RLIMIT_SIGPENDING, 64),
    (libc::RLIMIT_MSGQUEUE, 0),
    (libc::RLIMIT_NICE, 0),
    (libc::RLIMIT_RTPRIO, 0),
];

/// Confines the process that `core` describes, and returns the image with its seccomp filter.
pub fn impose(Core { task, thread, .. }: &mut Core, user: u32) -> Result<Image> {
    let none = || vec![0; 2];
    thread.credentials = Credentials {
        uid: user,
        gid: user,
        euid: user,
        egid: user,
        suid: user,
        sgid: user,
        fsuid: user,
        fsgid: user,
        groups: vec![user],
        inheritable: none(),
        permitted: none(),
        effective: none(),
        bounding: none(),
        ambient: none(),
        secure_bits: 0,
        no_new_privs: Some(1),
    };
    (thread.seccomp_mode, thread.seccomp_filter) = (Some(libc::SECCOMP_MODE_FILTER), Some(0));
    thread.scheduler = Some(libc::SCHED_OTHER as u32);
    thread.nice = Some(getpriority_process(None).to("read Spry's priority")?);
    task.oom_score_adj = Some(FIRST_TO_BE_KILLED);
    task.limits.limits = (0..=libc::RLIMIT_RTPRIO).map(limit).collect();
    let program = filter::program().expect("the filter is constant, and tested");
    Ok(Image::of("seccomp.img", &[Seccomp { filters: vec![Filter { program }] }]))
}

fn limit(resource: u32) -> Limit {
    if let Some(&(_, limit)) = LIMITS.iter().find(|(limited, _)| *limited == resource) {
        return Limit { soft: limit, hard: limit };
    }
    let mut ours = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the kernel writes one `rlimit`.
    unsafe { libc::getrlimit(resource, &mut ours) };
    Limit { soft: ours.rlim_cur, hard: ours.rlim_cur }
}

/// Asks the kernel whether CRIU did as the images said.
pub fn confirm(twin: Pid, user: u32) -> Result<()> {
    let status = fs::read_to_string(format!("/proc/{}/status", twin.as_raw_pid())).to("inspect the twin")?;
    let ids = format!("Uid:\t{user}\t{user}\t{user}\t{user}");
    for wanted in [&ids, "CapPrm:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2"] {
        let is_there = status.lines().any(|line| line == wanted);
        ensure!(is_there, "CRIU could not confine the process: its status lacks {wanted:?}");
    }
    Ok(())
}
