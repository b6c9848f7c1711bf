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
    SYS_recvmsg, SYS_sendmsg, SYS_pread64, SYS_close,
    SYS_brk, SYS_munmap, SYS_mremap, SYS_madvise,
    // OpenSSL's random generator.
    SYS_getrandom, SYS_getpid, SYS_clock_gettime,
    SYS_futex, SYS_sigaltstack, SYS_restart_syscall, SYS_exit_group,
];

/// Makes every other call of this thread fail with EPERM, for good. The caller must have given up its privileges.
pub fn confine() -> Result<(), Box<dyn Error + Send + Sync>> {
    // OpenSSL reads its configuration and loads its providers at first use.
    openssl::init();
    openssl::rand::rand_priv_bytes(&mut [0])?;

    let mut rules: BTreeMap<_, _> = ALLOWED.iter().map(|&call| (call, Vec::new())).collect();
    let not_code =
        SeccompCondition::new(2, SeccompCmpArgLen::Dword, SeccompCmpOp::MaskedEq(PROT_EXEC as u64), 0)?;
    rules.insert(SYS_mmap, vec![SeccompRule::new(vec![not_code])?]);
    let refusal = SeccompAction::Errno(EPERM as u32);
    let filter = SeccompFilter::new(rules, refusal, SeccompAction::Allow, TargetArch::x86_64)?;
    Ok(seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?)
}
