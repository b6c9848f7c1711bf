//! Calls whose arguments depend on an opcode, other than `ioctl` and the socket options.

use libc::{EINVAL, ENOSYS, EOPNOTSUPP};

use super::calls::{EPOLL_EVENT, TIME};
use super::reasons::*;
use crate::irregular::{files, sockets, tasks, waiting};
use crate::usage::Arg::{self, *};
use crate::usage::{Opcodes, Row, rows};

/// Rows chosen by the whole `int` at `index`.
pub const fn at(index: usize, unknown: i32, rows: &'static [Row]) -> Opcodes {
    Opcodes { index, mask: u32::MAX, rows, unknown }
}

#[rustfmt::skip]
pub const FCNTL: Opcodes = at(1, EINVAL, rows! {
    1 F_GETFD, 3 F_GETFL, 9 F_GETOWN, 11 F_GETSIG, 1025 F_GETLEASE => takes(Fd, Int);
    1028 F_CREATED_QUERY, 1032 F_GETPIPE_SZ, 1034 F_GET_SEALS => takes(Fd, Int);
    0 F_DUPFD, 2 F_SETFD, 4 F_SETFL, 8 F_SETOWN, 10 F_SETSIG, 1024 F_SETLEASE => takes(Fd, Int, Int);
    1026 F_NOTIFY, 1030 F_DUPFD_CLOEXEC, 1031 F_SETPIPE_SZ, 1033 F_ADD_SEALS => takes(Fd, Int, Int);
    1027 F_DUPFD_QUERY => takes(Fd, Int, Fd);
    5 F_GETLK, 36 F_OFD_GETLK => takes(Fd, Int, With(files::lock_query));
    6 F_SETLK => takes(Fd, Int, Fields(files::LOCK));
    7 F_SETLKW => waits(Fd, Int, Fields(files::LOCK));
    37 F_OFD_SETLK => takes(Fd, Int, Fields(files::DESCRIPTION_LOCK));
    38 F_OFD_SETLKW => waits(Fd, Int, Fields(files::DESCRIPTION_LOCK));
    15 F_SETOWN_EX, 1036 F_SET_RW_HINT => takes(Fd, Int, In(8));
    16 F_GETOWN_EX, 1035 F_GET_RW_HINT => takes(Fd, Int, Out(8));
});

#[rustfmt::skip]
pub const EPOLL_CTL: Opcodes = at(1, EINVAL, rows! {
    1 EPOLL_CTL_ADD, 3 EPOLL_CTL_MOD => takes(Fd, Int, Fd, In(EPOLL_EVENT));
    2 EPOLL_CTL_DEL => takes(Fd, Int, Fd);
});

const KEY: Arg = With(waiting::futex_key);

pub const FUTEX: Opcodes = Opcodes {
    index: 1,
    mask: libc::FUTEX_CMD_MASK as u32,
    unknown: ENOSYS,
    rows: rows! {
        0 FUTEX_WAIT => waits(In(4), Int, Int, In(TIME));
        1 FUTEX_WAKE => takes(KEY, Int, Int);
        3 FUTEX_REQUEUE => takes(KEY, Int, Int, Int, KEY);
        4 FUTEX_CMP_REQUEUE => takes(In(4), Int, Int, Int, KEY, Int);
        5 FUTEX_WAKE_OP => takes(KEY, Int, Int, Int, InOut(4), Int);
        6 FUTEX_LOCK_PI, 13 FUTEX_LOCK_PI2 => waits(InOut(4), Int, Unused, In(TIME));
        7 FUTEX_UNLOCK_PI, 8 FUTEX_TRYLOCK_PI => takes(InOut(4), Int);
        9 FUTEX_WAIT_BITSET => waits(In(4), Int, Int, In(TIME), Unused, Int);
        10 FUTEX_WAKE_BITSET => takes(KEY, Int, Int, Unused, Unused, Int);
        11 FUTEX_WAIT_REQUEUE_PI => waits(In(4), Int, Int, In(TIME), InOut(4));
        12 FUTEX_CMP_REQUEUE_PI => takes(In(4), Int, Int, Int, InOut(4), Int);
    },
};

#[rustfmt::skip]
pub const MADVISE: Opcodes = at(2, EINVAL, rows! {
    // These leave the contents of private memory as they are.
    0 MADV_NORMAL, 1 MADV_RANDOM, 2 MADV_SEQUENTIAL, 3 MADV_WILLNEED => takes(Long, Long, Int);
    9 MADV_REMOVE, 13 MADV_UNMERGEABLE, 16 MADV_DONTDUMP, 17 MADV_DODUMP => takes(Long, Long, Int);
    14 MADV_HUGEPAGE, 15 MADV_NOHUGEPAGE, 25 MADV_COLLAPSE => takes(Long, Long, Int);
    20 MADV_COLD, 21 MADV_PAGEOUT, 22 MADV_POPULATE_READ, 23 MADV_POPULATE_WRITE => takes(Long, Long, Int);
    // The runtime carries these out itself.
    4 MADV_DONTNEED, 8 MADV_FREE, 24 MADV_DONTNEED_LOCKED, 12 MADV_MERGEABLE => takes(Long, Long, Int);
    10 MADV_DONTFORK, 11 MADV_DOFORK, 18 MADV_WIPEONFORK, 19 MADV_KEEPONFORK => takes(Long, Long, Int);
    100 MADV_HWPOISON, 102 MADV_GUARD_INSTALL, 103 MADV_GUARD_REMOVE => refuse(ACCESS);
});

/// The bits of a personality that do not change a 64-bit process's mappings behind the runtime's back.
const HARMLESS_PERSONALITY: i32 = 0xff
    | libc::UNAME26
    | libc::ADDR_NO_RANDOMIZE
    | libc::FDPIC_FUNCPTRS
    | libc::ADDR_LIMIT_32BIT
    | libc::SHORT_INODE
    | libc::WHOLE_SECONDS
    | libc::STICKY_TIMEOUTS
    | libc::ADDR_LIMIT_3GB;

pub const PERSONALITY: Opcodes = Opcodes {
    index: 0,
    mask: !HARMLESS_PERSONALITY as u32,
    unknown: EINVAL,
    rows: rows! {
        0 PER_LINUX => takes(Int);
        0xf071ff00 query => by(PERSONALITY_QUERY);
        0x100000 MMAP_PAGE_ZERO, 0x200000 ADDR_COMPAT_LAYOUT, 0x400000 READ_IMPLIES_EXEC => refuse(ACCESS);
    },
};

const PERSONALITY_QUERY: Opcodes = at(0, EINVAL, rows! { 0xffffffff query => takes(Int); });

/// The options that take four `Long`s insist that the spare ones are zero.
#[rustfmt::skip]
pub const PRCTL: Opcodes = at(0, EINVAL, rows! {
    3 PR_GET_DUMPABLE, 7 PR_GET_KEEPCAPS, 13 PR_GET_TIMING, 21 PR_GET_SECCOMP => takes(Int);
    27 PR_GET_SECUREBITS, 30 PR_GET_TIMERSLACK => takes(Int);
    31 PR_TASK_PERF_EVENTS_DISABLE, 32 PR_TASK_PERF_EVENTS_ENABLE => takes(Int);
    1 PR_SET_PDEATHSIG, 4 PR_SET_DUMPABLE, 8 PR_SET_KEEPCAPS, 14 PR_SET_TIMING => takes(Int, Long);
    23 PR_CAPBSET_READ, 24 PR_CAPBSET_DROP, 28 PR_SET_SECUREBITS, 29 PR_SET_TIMERSLACK => takes(Int, Long);
    36 PR_SET_CHILD_SUBREAPER, 0x59616d61 PR_SET_PTRACER => takes(Int, Long);
    2 PR_GET_PDEATHSIG, 25 PR_GET_TSC, 37 PR_GET_CHILD_SUBREAPER => takes(Int, Out(4));
    40 PR_GET_TID_ADDRESS => takes(Int, Out(8));
    15 PR_SET_NAME => takes(Int, With(tasks::task_name));
    16 PR_GET_NAME => takes(Int, Out(16));
    22 PR_SET_SECCOMP => by(SECCOMP_MODES);
    33 PR_MCE_KILL, 34 PR_MCE_KILL_GET, 47 PR_CAP_AMBIENT, 66 PR_GET_MDWE => takes(Int, Long, Long, Long, Long);
    38 PR_SET_NO_NEW_PRIVS, 39 PR_GET_NO_NEW_PRIVS => takes(Int, Long, Long, Long, Long);
    41 PR_SET_THP_DISABLE, 42 PR_GET_THP_DISABLE => takes(Int, Long, Long, Long, Long);
    52 PR_GET_SPECULATION_CTRL, 53 PR_SET_SPECULATION_CTRL => takes(Int, Long, Long, Long, Long);
    57 PR_SET_IO_FLUSHER, 58 PR_GET_IO_FLUSHER => takes(Int, Long, Long, Long, Long);
    0x53564d41 PR_SET_VMA => by(SET_VMA);
    26 PR_SET_TSC, 35 PR_SET_MM, 59 PR_SET_SYSCALL_USER_DISPATCH, 65 PR_SET_MDWE => refuse(CONTROL);
});

const SET_VMA: Opcodes =
    at(1, EINVAL, rows! { 0 PR_SET_VMA_ANON_NAME => takes(Int, Long, Long, Long, Text); });

#[rustfmt::skip]
const SECCOMP_MODES: Opcodes = at(1, EINVAL, rows! {
    1 SECCOMP_MODE_STRICT => takes(Int, Long);
    2 SECCOMP_MODE_FILTER => takes(Int, Long, With(sockets::filter));
});

#[rustfmt::skip]
pub const SECCOMP: Opcodes = at(0, EINVAL, rows! {
    0 SECCOMP_SET_MODE_STRICT => takes(Int, Int, Long);
    1 SECCOMP_SET_MODE_FILTER => takes(Int, Int, With(sockets::filter));
    2 SECCOMP_GET_ACTION_AVAIL => takes(Int, Int, In(4));
    3 SECCOMP_GET_NOTIF_SIZES => takes(Int, Int, Out(6));
});

#[rustfmt::skip]
pub const ARCH_PRCTL: Opcodes = at(0, EINVAL, rows! {
    0x1001 ARCH_SET_GS, 0x1002 ARCH_SET_FS, 0x1023 ARCH_REQ_XCOMP_PERM => takes(Int, Long);
    0x1003 ARCH_GET_FS, 0x1004 ARCH_GET_GS => takes(Int, Out(8));
    0x1021 ARCH_GET_XCOMP_SUPP, 0x1022 ARCH_GET_XCOMP_PERM => takes(Int, Out(8));
    0x1011 ARCH_GET_CPUID => takes(Int);
    0x1012 ARCH_SET_CPUID, 0x2003 ARCH_MAP_VDSO_64, 0x4002 ARCH_ENABLE_TAGGED_ADDR => refuse(CONTROL);
    0x5001 ARCH_SHSTK_ENABLE => refuse(SHADOW_STACK);
});

#[rustfmt::skip]
pub const KCMP: Opcodes = at(2, EINVAL, rows! {
    0 KCMP_FILE => takes(Int, Int, Int, Int, Int);
    1 KCMP_VM, 2 KCMP_FILES, 3 KCMP_FS, 4 KCMP_SIGHAND, 5 KCMP_IO, 6 KCMP_SYSVSEM => takes(Int, Int, Int);
    7 KCMP_EPOLL_TFD => takes(Int, Int, Int, Int, In(12));
});

#[rustfmt::skip]
pub const KEYCTL: Opcodes = at(0, EOPNOTSUPP, rows! {
    18 KEYCTL_SESSION_TO_PARENT => takes(Int);
    3 KEYCTL_REVOKE, 7 KEYCTL_CLEAR, 14 KEYCTL_SET_REQKEY_KEYRING, 21 KEYCTL_INVALIDATE => takes(Int, Int);
    0 KEYCTL_GET_KEYRING_ID, 5 KEYCTL_SETPERM, 8 KEYCTL_LINK, 9 KEYCTL_UNLINK => takes(Int, Int, Int);
    15 KEYCTL_SET_TIMEOUT, 22 KEYCTL_GET_PERSISTENT => takes(Int, Int, Int);
    4 KEYCTL_CHOWN => takes(Int, Int, Int, Int);
    1 KEYCTL_JOIN_SESSION_KEYRING => takes(Int, Text);
    2 KEYCTL_UPDATE => takes(Int, Int, Reads(3, 1), Long);
    6 KEYCTL_DESCRIBE, 11 KEYCTL_READ, 17 KEYCTL_GET_SECURITY => takes(Int, Int, MayFill(3, 1), Long);
    10 KEYCTL_SEARCH => takes(Int, Int, Text, Text, Int);
});

#[rustfmt::skip]
pub const LANDLOCK_ADD_RULE: Opcodes = at(1, EINVAL, rows! {
    1 LANDLOCK_RULE_PATH_BENEATH => takes(Fd, Int, In(12), Int);
    2 LANDLOCK_RULE_NET_PORT => takes(Fd, Int, In(16), Int);
});

/// The `uid`, `gid` and `mode` of an `ipc64_perm`.
const PERMISSIONS: Arg = Fields(&[(4, 8), (20, 2)]);
/// The same, and `msg_qbytes`.
const QUEUE_SETTINGS: Arg = Fields(&[(4, 8), (20, 2), (88, 8)]);

#[rustfmt::skip]
pub const SHMCTL: Opcodes = at(1, EINVAL, rows! {
    0 IPC_RMID, 11 SHM_LOCK, 12 SHM_UNLOCK => takes(Int, Int);
    1 IPC_SET => takes(Int, Int, PERMISSIONS);
    2 IPC_STAT, 13 SHM_STAT, 15 SHM_STAT_ANY => takes(Int, Int, Out(112));
    3 IPC_INFO => takes(Int, Int, Out(72));
    14 SHM_INFO => takes(Int, Int, Out(48));
});

#[rustfmt::skip]
pub const MSGCTL: Opcodes = at(1, EINVAL, rows! {
    0 IPC_RMID => takes(Int, Int);
    1 IPC_SET => takes(Int, Int, QUEUE_SETTINGS);
    2 IPC_STAT, 11 MSG_STAT, 13 MSG_STAT_ANY => takes(Int, Int, Out(120));
    3 IPC_INFO, 12 MSG_INFO => takes(Int, Int, Out(32));
});

#[rustfmt::skip]
pub const SEMCTL: Opcodes = at(2, EINVAL, rows! {
    0 IPC_RMID => takes(Int, Unused, Int);
    1 IPC_SET => takes(Int, Unused, Int, PERMISSIONS);
    2 IPC_STAT, 18 SEM_STAT, 20 SEM_STAT_ANY => takes(Int, Unused, Int, Out(104));
    3 IPC_INFO, 19 SEM_INFO => takes(Int, Unused, Int, Out(40));
    11 GETPID, 12 GETVAL, 14 GETNCNT, 15 GETZCNT => takes(Int, Int, Int);
    16 SETVAL => takes(Int, Int, Int, Int);
    13 GETALL => takes(Int, Unused, Int, With(tasks::semaphores_out));
    17 SETALL => takes(Int, Unused, Int, With(tasks::semaphores_in));
});
