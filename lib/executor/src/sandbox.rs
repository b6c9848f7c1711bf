//! What the executor's process may ask of the kernel: its socket, the files that it is sent, and memory.

use std::collections::BTreeMap;
use std::error::Error;

use libc::*;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
    TargetArch,
};

#[rustfmt::skip]
const ALLOWED: &[i64] = &[
    SYS_ppoll, SYS_recvmsg, SYS_sendmsg, SYS_pread64, SYS_close,
    SYS_brk, SYS_munmap, SYS_mremap, SYS_madvise,
    // OpenSSL's random generator.
    SYS_getrandom, SYS_getpid, SYS_clock_gettime,
    SYS_futex, SYS_sigaltstack, SYS_restart_syscall, SYS_exit_group,
];

/// A token's module needs files, threads and sockets. It is kept only from other programs and their memory.
const DENIED_TO_TOKENS: &[i64] =
    &[SYS_execve, SYS_execveat, SYS_ptrace, SYS_process_vm_readv, SYS_process_vm_writev, SYS_pidfd_getfd];

/// Makes every other call of this thread fail with EPERM, for good. The caller must have given up its privileges.
pub fn confine(has_token: bool) -> Result<(), Box<dyn Error + Send + Sync>> {
    // OpenSSL reads its configuration and loads its providers at first use.
    openssl::init();
    openssl::rand::rand_priv_bytes(&mut [0])?;

    let mut rules: BTreeMap<_, _> = ALLOWED.iter().map(|&call| (call, Vec::new())).collect();
    let not_code =
        SeccompCondition::new(2, SeccompCmpArgLen::Dword, SeccompCmpOp::MaskedEq(PROT_EXEC as u64), 0)?;
    let not_code = vec![SeccompRule::new(vec![not_code])?];
    rules.extend([(SYS_mmap, not_code.clone()), (SYS_mprotect, not_code)]);
    let refusal = SeccompAction::Errno(EPERM as u32);
    let filter = if has_token {
        let denied = DENIED_TO_TOKENS.iter().map(|&call| (call, Vec::new())).collect();
        SeccompFilter::new(denied, SeccompAction::Allow, refusal, TargetArch::x86_64)?
    } else {
        SeccompFilter::new(rules, refusal, SeccompAction::Allow, TargetArch::x86_64)?
    };
    Ok(seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?)
}
