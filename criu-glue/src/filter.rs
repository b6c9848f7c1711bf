//! The system calls that a twin may make: those that Spin's runtime needs abroad. The rest give EPERM.
//!
//! None opens a file, starts a process or a thread, changes a limit, or makes memory that the twin's own
//! counters would miss. It can fork only while [its owner](crate::Twin::permit_fork) traces it.

use std::collections::BTreeMap;
use std::mem::offset_of;

use libc::*;
use linux_raw_sys::general::{
    F_DUPFD_CLOEXEC, F_GETFD, F_SETFD, MADV_DONTDUMP, MADV_DONTNEED, MADV_DONTNEED_LOCKED, MADV_HUGEPAGE,
    MADV_NOHUGEPAGE, MAP_HUGETLB, MAP_PRIVATE, MAP_TYPE, UFFD_USER_MODE_ONLY,
};
use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_REGISTER, UFFDIO_UNREGISTER, UFFDIO_WRITEPROTECT};
use seccompiler::{
    SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule, TargetArch,
};

#[rustfmt::skip]
const ALLOWED: &[i64] = &[
    // Its channel to Spry. The only socket in reach is the one in its root.
    SYS_connect, SYS_read, SYS_write, SYS_recvmsg, SYS_sendmsg, SYS_recvfrom, SYS_sendto, SYS_poll, SYS_ppoll,
    SYS_close,
    // Its memory.
    SYS_brk, SYS_munmap, SYS_mprotect, SYS_mremap, SYS_msync, SYS_pkey_alloc, SYS_pkey_free, SYS_pkey_mprotect,
    SYS_getrusage,
    // Its signals.
    SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_rt_sigtimedwait, SYS_sigaltstack, SYS_restart_syscall,
    // Its thread.
    SYS_getpid, SYS_gettid, SYS_set_tid_address, SYS_arch_prctl, SYS_futex, SYS_sched_yield, SYS_exit,
    SYS_exit_group,
    SYS_clock_gettime, SYS_getrandom, SYS_uname,
];

/// These reach only twins of the same planting, which have its uid. With each is the argument that is the signal. That
/// may not be SIGCONT, since Spry does not watch a twin that it has stopped.
const SIGNALLING: [(i64, u8); 4] =
    [(SYS_kill, 1), (SYS_tgkill, 2), (SYS_rt_sigqueueinfo, 1), (SYS_rt_tgsigqueueinfo, 2)];

/// Comes first. It gives a `clone` with these flags to the tracer, and with no tracer that fails.
#[rustfmt::skip]
const TRACED_FORK: [(u32, u8, u32); 5] = [
    (BPF_LD | BPF_ABS, 0, offset_of!(seccomp_data, nr) as u32),
    (BPF_JMP | BPF_JEQ, 3, SYS_clone as u32),
    (BPF_LD | BPF_ABS, 0, offset_of!(seccomp_data, args) as u32),
    (BPF_JMP | BPF_JEQ, 1, (CLONE_PARENT | SIGCHLD) as u32),
    (BPF_RET, 0, SECCOMP_RET_TRACE),
];

const ALL: u32 = u32::MAX;
const PAGEMAP_SCAN: u32 = 0xc060_6610;
const WRITE_TRACKING: &[u32] =
    &[UFFDIO_API, UFFDIO_REGISTER, UFFDIO_UNREGISTER, UFFDIO_WRITEPROTECT, PAGEMAP_SCAN];
const ADVICE: &[u32] = &[MADV_DONTNEED, MADV_DONTNEED_LOCKED, MADV_DONTDUMP, MADV_HUGEPAGE, MADV_NOHUGEPAGE];

/// A call, one of its arguments, the bits of it that matter, and the values that they may have.
const NARROWED: &[(i64, u8, u32, &[u32])] = &[
    (SYS_socket, 0, ALL, &[AF_UNIX as u32]),
    (SYS_fcntl, 1, ALL, &[F_DUPFD_CLOEXEC, F_GETFD, F_SETFD]),
    (SYS_mmap, 3, MAP_TYPE | MAP_HUGETLB, &[MAP_PRIVATE]),
    (SYS_madvise, 2, ALL, ADVICE),
    (SYS_userfaultfd, 0, UFFD_USER_MODE_ONLY, &[UFFD_USER_MODE_ONLY]),
    (SYS_ioctl, 1, ALL, WRITE_TRACKING),
    (SYS_prctl, 0, ALL, &[linux_raw_sys::prctl::PR_SET_SYSCALL_USER_DISPATCH]),
    // Every hard limit is also the soft one.
    (SYS_prlimit64, 1, ALL, &[RLIMIT_NOFILE]),
];

/// The filter, as the kernel takes it. A call in another architecture's convention kills the twin.
pub fn program() -> Result<Vec<u8>, seccompiler::BackendError> {
    let mut rules: BTreeMap<_, _> = ALLOWED.iter().map(|&call| (call, Vec::new())).collect();
    let rule = |argument, test, value: u32| {
        SeccompRule::new(vec![SeccompCondition::new(argument, SeccompCmpArgLen::Dword, test, value.into())?])
    };
    for &(call, argument, mask, values) in NARROWED {
        let each = values.iter().map(|&value| rule(argument, SeccompCmpOp::MaskedEq(mask.into()), value));
        rules.insert(call, each.collect::<Result<_, _>>()?);
    }
    for (call, argument) in SIGNALLING {
        rules.insert(call, vec![rule(argument, SeccompCmpOp::Ne, SIGCONT as u32)?]);
    }
    let otherwise = SeccompAction::Errno(EPERM as u32);
    let filter = SeccompFilter::new(rules, otherwise, SeccompAction::Allow, TargetArch::x86_64)?;
    let encode = |step: seccompiler::sock_filter| {
        [&step.code.to_le_bytes()[..], &[step.jt, step.jf], &step.k.to_le_bytes()].concat()
    };
    let first = TRACED_FORK.map(|(code, jf, k)| seccompiler::sock_filter { code: code as u16, jt: 0, jf, k });
    Ok(first.into_iter().chain(seccompiler::BpfProgram::try_from(filter)?).flat_map(encode).collect())
}
