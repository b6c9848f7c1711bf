//! The system calls, by subject.

use super::ioctl::IOCTL;
use super::opcodes::*;
use super::reasons::*;
use super::socket_options::{GETSOCKOPT, SETSOCKOPT};
use crate::irregular::{files, sockets, tasks, vectors, waiting};
use crate::usage::Arg::{self, *};
use crate::usage::Follow::*;
use crate::usage::{Row, rows};

const STAT: u64 = 144;
const STATX: u64 = 256;
const STATFS: u64 = 120;
const RUSAGE: u64 = 144;
const RLIMIT: u64 = 16;
/// A `timespec` or a `timeval`.
pub const TIME: u64 = 16;
/// An `itimerspec` or an `itimerval`.
const INTERVAL: u64 = 32;
const TIMEX: u64 = 208;
const SIGSET: u64 = 8;
const SIGACTION: u64 = 32;
const SIGINFO: u64 = 128;
/// The part of a `siginfo_t` that the kernel keeps.
const KERNEL_SIGINFO: u64 = 48;
pub const EPOLL_EVENT: u64 = 12;

const SEND_FLAGS: Arg = Without(libc::MSG_ZEROCOPY as u32, &ZERO_COPY);
const SYNC_FLAGS: Arg = Flags((libc::MS_ASYNC | libc::MS_INVALIDATE | libc::MS_SYNC) as u32);
const LOCK_ALL_FLAGS: Arg = Flags((libc::MCL_CURRENT | libc::MCL_FUTURE | libc::MCL_ONFAULT) as u32);
/// `MPOL_MF_STRICT`, `MPOL_MF_MOVE` and `MPOL_MF_MOVE_ALL`.
const NODE_FLAGS: Arg = Flags(0b111);
const FD_SET: Arg = With(waiting::select_set);
const MASK: Arg = With(waiting::mask);
const STRINGS: Arg = With(tasks::strings);

pub const CALLS: &[Row] = rows! {
    // Reading and writing.
    0 read => waits(Fd, Fills(2, 1), Long);
    1 write => waits(Fd, Reads(2, 1), Long);
    17 pread64 => waits(Fd, Fills(2, 1), Long, Long);
    18 pwrite64 => waits(Fd, Reads(2, 1), Long, Long);
    19 readv => waits(Fd, Vector(vectors::scatter), Int);
    20 writev => waits(Fd, Vector(vectors::gather), Int);
    295 preadv => waits(Fd, Vector(vectors::scatter), Int, Long);
    296 pwritev => waits(Fd, Vector(vectors::gather), Int, Long);
    327 preadv2 => waits(Fd, Vector(vectors::scatter), Int, Long, Unused, Int);
    328 pwritev2 => waits(Fd, Vector(vectors::gather), Int, Long, Unused, Int);
    40 sendfile => waits(Fd, Fd, InOut(8), Long);
    275 splice, 326 copy_file_range => waits(Fd, InOut(8), Fd, InOut(8), Long, Int);
    276 tee => waits(Fd, Fd, Long, Int);
    78 getdents => takes(Fd, With(files::old_entries), Int);
    217 getdents64 => takes(Fd, With(files::entries), Int);

    // Descriptors.
    2 open => waits(With(files::opened), Int, Short);
    85 creat => waits(Path(Yes), Short);
    257 openat => waits(Dir, With(files::opened), Int, Short);
    437 openat2 => waits(Dir, With(files::opened_how), Reads(3, 1), Long);
    3 close, 32 dup, 81 fchdir => takes(Fd);
    74 fsync, 75 fdatasync, 306 syncfs => waits(Fd);
    436 close_range => takes(Int, Int, Int);
    33 dup2 => takes(Fd, Fd);
    292 dup3 => takes(Fd, Fd, Int);
    22 pipe => takes(Out(8));
    293 pipe2 => takes(Out(8), Int);
    319 memfd_create => takes(Text, Int);
    8 lseek => takes(Fd, Long, Int);
    16 ioctl => by(IOCTL);
    72 fcntl => by(FCNTL);
    73 flock => waits(Fd, Int);
    77 ftruncate => waits(Fd, Long);
    285 fallocate => waits(Fd, Int, Long, Long);
    187 readahead => waits(Fd, Long, Long);
    221 fadvise64, 277 sync_file_range => waits(Fd, Long, Long, Int);
    451 cachestat => takes(Fd, In(16), Out(40), Int);
    162 sync => waits();

    // Names.
    79 getcwd => takes(Fills(1, 1), Long);
    80 chdir, 161 chroot => takes(Path(Yes));
    82 rename, 86 link => takes(Path(No), Path(No));
    264 renameat => takes(Dir, Path(No), Dir, Path(No));
    316 renameat2 => takes(Dir, Path(No), Dir, Path(No), Int);
    265 linkat => takes(Dir, Path(AtIfAsked(4)), Dir, Path(No), Int);
    83 mkdir => takes(Path(No), Short);
    258 mkdirat => takes(Dir, Path(No), Short);
    133 mknod => takes(Path(No), Short, Int);
    259 mknodat => takes(Dir, Path(No), Short, Int);
    84 rmdir, 87 unlink => takes(Path(No));
    263 unlinkat => takes(Dir, Path(No), Int);
    88 symlink => takes(Text, Path(No));
    266 symlinkat => takes(Text, Dir, Path(No));
    89 readlink => takes(Path(No), Fills(2, 1), Int);
    267 readlinkat => takes(Dir, With(files::link), Fills(3, 1), Int);
    303 name_to_handle_at => takes(Dir, Path(AtIfAsked(4)), With(files::handle), With(files::mount_id), Int);

    // Attributes.
    4 stat => takes(Path(Yes), Out(STAT));
    5 fstat => takes(Fd, Out(STAT));
    6 lstat => takes(Path(No), Out(STAT));
    262 newfstatat => takes(Dir, Path(At(3)), Out(STAT), Int);
    332 statx => takes(Dir, Path(At(2)), Int, Int, Out(STATX));
    137 statfs => takes(Path(Yes), Out(STATFS));
    138 fstatfs => takes(Fd, Out(STATFS));
    136 ustat => takes(Int, Out(32));
    21 access => takes(Path(Yes), Int);
    269 faccessat => takes(Dir, Path(Yes), Int);
    439 faccessat2 => takes(Dir, Path(At(3)), Int, Int);
    76 truncate => waits(Path(Yes), Long);
    90 chmod => takes(Path(Yes), Short);
    91 fchmod => takes(Fd, Short);
    268 fchmodat => takes(Dir, Path(Yes), Short);
    452 fchmodat2 => takes(Dir, Path(At(3)), Short, Int);
    92 chown => takes(Path(Yes), Int, Int);
    93 fchown => takes(Fd, Int, Int);
    94 lchown => takes(Path(No), Int, Int);
    260 fchownat => takes(Dir, Path(At(4)), Int, Int, Int);
    132 utime => takes(Path(Yes), In(16));
    235 utimes => takes(Path(Yes), In(2 * TIME));
    261 futimesat => takes(Dir, With(files::touched), In(2 * TIME));
    280 utimensat => takes(Dir, With(files::touched_at), With(files::file_times), Int);
    188 setxattr => takes(Path(Yes), Text, Reads(3, 1), Long, Int);
    189 lsetxattr => takes(Path(No), Text, Reads(3, 1), Long, Int);
    190 fsetxattr => takes(Fd, Text, Reads(3, 1), Long, Int);
    191 getxattr => takes(Path(Yes), Text, Fills(3, 1), Long);
    192 lgetxattr => takes(Path(No), Text, Fills(3, 1), Long);
    193 fgetxattr => takes(Fd, Text, Fills(3, 1), Long);
    194 listxattr => takes(Path(Yes), Fills(2, 1), Long);
    195 llistxattr => takes(Path(No), Fills(2, 1), Long);
    196 flistxattr => takes(Fd, Fills(2, 1), Long);
    197 removexattr => takes(Path(Yes), Text);
    198 lremovexattr => takes(Path(No), Text);
    199 fremovexattr => takes(Fd, Text);

    // Events.
    7 poll => waits(With(waiting::poll_set), Int, Int);
    271 ppoll => waits(With(waiting::poll_set), Int, InOut(TIME), MASK, Long);
    23 select => waits(Int, FD_SET, FD_SET, FD_SET, InOut(TIME));
    270 pselect6 => waits(Int, FD_SET, FD_SET, FD_SET, InOut(TIME), With(waiting::select_mask));
    213 epoll_create, 291 epoll_create1, 284 eventfd, 294 inotify_init1 => takes(Int);
    233 epoll_ctl => by(EPOLL_CTL);
    232 epoll_wait => waits(Fd, Fills(2, EPOLL_EVENT), Int, Int);
    281 epoll_pwait => waits(Fd, Fills(2, EPOLL_EVENT), Int, Int, MASK, Long);
    441 epoll_pwait2 => waits(Fd, Fills(2, EPOLL_EVENT), Int, In(TIME), MASK, Long);
    290 eventfd2 => takes(Int, Int);
    253 inotify_init => takes();
    254 inotify_add_watch => takes(Fd, Path(Unless(2, libc::IN_DONT_FOLLOW)), Int);
    255 inotify_rm_watch => takes(Fd, Int);
    202 futex => by(FUTEX);
    449 futex_waitv => waits(With(waiting::futex_set), Int, Int, In(TIME), Int);

    // Sockets.
    41 socket => takes(Int, Int, Int);
    53 socketpair => takes(Int, Int, Int, Out(8));
    49 bind => takes(Fd, With(sockets::address), Int);
    42 connect => waits(Fd, With(sockets::address), Int);
    48 shutdown, 50 listen => takes(Fd, Int);
    43 accept => waits(Fd, With(sockets::peer), Long);
    288 accept4 => waits(Fd, With(sockets::peer), Long, Int);
    51 getsockname, 52 getpeername => takes(Fd, Resized, Long);
    44 sendto => waits(Fd, Reads(2, 1), Long, SEND_FLAGS, With(sockets::address), Int);
    45 recvfrom => waits(Fd, Buffer(sockets::received), Long, Int, With(sockets::peer), Long);
    46 sendmsg => waits(Fd, With(sockets::outgoing), SEND_FLAGS);
    47 recvmsg => waits(Fd, With(sockets::incoming), Int);
    307 sendmmsg => waits(Fd, With(sockets::outgoing_batch), Int, SEND_FLAGS);
    299 recvmmsg => waits(Fd, With(sockets::incoming_batch), Int, Int, InOut(TIME));
    54 setsockopt => by(SETSOCKOPT);
    55 getsockopt => by(GETSOCKOPT);

    // Memory.
    9 mmap => takes(Long, Long, Long, Long, IntWith(files::mapped), Long);
    10 mprotect => takes(Long, Long, Long);
    11 munmap, 149 mlock, 150 munlock => takes(Long, Long);
    12 brk => takes(Long);
    25 mremap => takes(Long, Long, Long, With(files::remap_flags), Long);
    26 msync => waits(Long, Long, SYNC_FLAGS);
    28 madvise => by(MADVISE);
    325 mlock2 => takes(Long, Long, Flags(libc::MLOCK_ONFAULT));
    27 mincore => takes(Long, Long, With(files::residency));
    151 mlockall => takes(LOCK_ALL_FLAGS);
    152 munlockall => takes();
    324 membarrier => takes(Int, Int, Int);
    237 mbind => takes(Long, Long, Int, With(tasks::nodes_in::<4>), Long, NODE_FLAGS);
    238 set_mempolicy => takes(Int, With(tasks::nodes_in::<2>), Long);
    239 get_mempolicy => takes(Out(4), With(tasks::nodes_out), Long, Long, Long);
    450 set_mempolicy_home_node => takes(Long, Long, Long, Long);
    256 migrate_pages => takes(Int, Long, With(tasks::nodes_in::<1>), With(tasks::nodes_in::<1>));
    279 move_pages => takes(Int, Long, Reads(1, 8), Reads(1, 4), MayFill(1, 4), NODE_FLAGS);

    // Signals.
    13 rt_sigaction => takes(Int, In(SIGACTION), Out(SIGACTION), Long);
    14 rt_sigprocmask => takes(Int, In(SIGSET), Out(SIGSET), Long);
    15 rt_sigreturn => takes();
    127 rt_sigpending => takes(With(tasks::pending), Long);
    128 rt_sigtimedwait => waits(In(SIGSET), OutIfAny(SIGINFO), In(TIME), Long);
    130 rt_sigsuspend => waits(In(SIGSET), Long);
    34 pause, 219 restart_syscall => waits();
    131 sigaltstack => takes(With(tasks::signal_stack), Out(24));
    62 kill, 200 tkill => takes(Int, Int);
    234 tgkill => takes(Int, Int, Int);
    129 rt_sigqueueinfo => takes(Int, Int, In(KERNEL_SIGINFO));
    297 rt_tgsigqueueinfo => takes(Int, Int, Int, In(KERNEL_SIGINFO));
    424 pidfd_send_signal => takes(Fd, Int, In(KERNEL_SIGINFO), Int);
    282 signalfd => takes(Fd, In(SIGSET), Long);
    289 signalfd4 => takes(Fd, In(SIGSET), Long, Int);

    // Time.
    35 nanosleep => waits(In(TIME), With(waiting::time_left));
    230 clock_nanosleep => waits(Int, Int, In(TIME), With(waiting::clock_time_left));
    96 gettimeofday => takes(Out(TIME), Out(8));
    164 settimeofday => takes(In(TIME), In(8));
    201 time => takes(Out(8));
    227 clock_settime => takes(Int, In(TIME));
    228 clock_gettime, 229 clock_getres => takes(Int, Out(TIME));
    159 adjtimex => takes(InOut(TIMEX));
    305 clock_adjtime => takes(Int, InOut(TIMEX));
    37 alarm, 225 timer_getoverrun, 226 timer_delete => takes(Int);
    36 getitimer, 224 timer_gettime => takes(Int, Out(INTERVAL));
    38 setitimer => takes(Int, In(INTERVAL), Out(INTERVAL));
    222 timer_create => takes(Int, With(tasks::notification), Out(4));
    223 timer_settime => takes(Int, Int, In(INTERVAL), Out(INTERVAL));
    283 timerfd_create => takes(Int, Int);
    286 timerfd_settime => takes(Fd, Int, In(INTERVAL), Out(INTERVAL));
    287 timerfd_gettime => takes(Fd, Out(INTERVAL));

    // Processes and threads.
    56 clone => takes(IntWith(tasks::clone_flags), Long, Long, Long, Long);
    435 clone3 => takes(With(tasks::clone_arguments), Long);
    57 fork => takes();
    58 vfork => waits();
    59 execve => takes(Path(Yes), STRINGS, STRINGS);
    322 execveat => takes(Dir, Path(At(4)), STRINGS, STRINGS, Int);
    60 exit, 231 exit_group => takes(Int);
    61 wait4 => waits(Int, OutIfAny(4), Int, OutIfAny(RUSAGE));
    247 waitid => waits(Int, Int, With(tasks::child_report), Int, MayOut(RUSAGE));
    218 set_tid_address, 272 unshare => takes(Long);
    273 set_robust_list => takes(Long, Long);
    274 get_robust_list => takes(Int, Out(8), Out(8));
    434 pidfd_open => takes(Int, Int);
    308 setns, 448 process_mrelease => takes(Fd, Int);
    312 kcmp => by(KCMP);
    157 prctl => by(PRCTL);
    158 arch_prctl => by(ARCH_PRCTL);
    317 seccomp => by(SECCOMP);
    95 umask => takes(Int);
    135 personality => by(PERSONALITY);
    97 getrlimit => takes(Int, Out(RLIMIT));
    160 setrlimit => takes(Int, In(RLIMIT));
    302 prlimit64 => takes(Int, Int, In(RLIMIT), Out(RLIMIT));
    98 getrusage => takes(Int, Out(RUSAGE));
    100 times => takes(Out(32));

    // Identity.
    39 getpid, 110 getppid, 186 gettid, 111 getpgrp, 112 setsid => takes();
    102 getuid, 104 getgid, 107 geteuid, 108 getegid => takes();
    105 setuid, 106 setgid, 122 setfsuid, 123 setfsgid, 121 getpgid, 124 getsid => takes(Int);
    109 setpgid, 113 setreuid, 114 setregid => takes(Int, Int);
    117 setresuid, 119 setresgid => takes(Int, Int, Int);
    118 getresuid, 120 getresgid => takes(Out(4), Out(4), Out(4));
    115 getgroups => takes(Int, Fills(0, 4));
    116 setgroups => takes(Int, Reads(0, 4));
    125 capget => takes(InOut(8), With(tasks::capabilities_out));
    126 capset => takes(InOut(8), With(tasks::capabilities_in));
    248 add_key => takes(Text, Text, Reads(3, 1), Long, Int);
    249 request_key => waits(Text, Text, Text, Int);
    250 keyctl => by(KEYCTL);
    444 landlock_create_ruleset => takes(Reads(1, 1), Long, Int);
    445 landlock_add_rule => by(LANDLOCK_ADD_RULE);
    446 landlock_restrict_self => takes(Fd, Int);

    // Scheduling.
    24 sched_yield => waits();
    140 getpriority, 252 ioprio_get => takes(Int, Int);
    141 setpriority, 251 ioprio_set => takes(Int, Int, Int);
    142 sched_setparam => takes(Int, In(4));
    143 sched_getparam => takes(Int, Out(4));
    144 sched_setscheduler => takes(Int, Int, In(4));
    145 sched_getscheduler, 146 sched_get_priority_max, 147 sched_get_priority_min => takes(Int);
    148 sched_rr_get_interval => takes(Int, Out(TIME));
    203 sched_setaffinity => takes(Int, Int, Reads(1, 1));
    204 sched_getaffinity => takes(Int, Int, Fills(1, 1));
    314 sched_setattr => takes(Int, With(tasks::scheduling), Int);
    315 sched_getattr => takes(Int, With(tasks::scheduling_out), Int, Int);
    309 getcpu => takes(Out(4), Out(4));

    // System V and POSIX IPC.
    29 shmget => takes(Int, Long, Int);
    30 shmat => takes(Int, Long, Int);
    31 shmctl => by(SHMCTL);
    67 shmdt => takes(Long);
    64 semget => takes(Int, Int, Int);
    65 semop => waits(Int, Reads(2, 6), Int);
    220 semtimedop => waits(Int, Reads(2, 6), Int, In(TIME));
    66 semctl => by(SEMCTL);
    68 msgget => takes(Int, Int);
    69 msgsnd => waits(Int, With(waiting::message_out), Long, Int);
    70 msgrcv => waits(Int, With(waiting::message_in), Long, Long, Int);
    71 msgctl => by(MSGCTL);
    240 mq_open => takes(With(files::queue), Int, Short, Long);
    241 mq_unlink => takes(Text);
    242 mq_timedsend => waits(Fd, Reads(2, 1), Long, Int, In(TIME));
    243 mq_timedreceive => waits(Fd, Fills(2, 1), Long, Out(4), In(TIME));
    244 mq_notify => takes(Fd, With(tasks::notification));
    245 mq_getsetattr => takes(Fd, In(8), Out(64));

    // The machine.
    63 uname => takes(Out(390));
    99 sysinfo => takes(Out(112));
    318 getrandom => takes(Fills(1, 1), Long, Int);
    103 syslog => waits(Int, MayFill(2, 1), Int);
    170 sethostname, 171 setdomainname => takes(Reads(1, 1), Int);
    153 vhangup => takes();
    163 acct, 168 swapoff => takes(Path(Yes));
    167 swapon => takes(Path(Yes), Int);
    155 pivot_root => takes(Path(Yes), Path(Yes));
    165 mount => takes(With(files::mount_source), Path(Yes), Text, Long, Text);
    166 umount2 => takes(Path(Unless(1, libc::UMOUNT_NOFOLLOW as u32)), Int);
    442 mount_setattr => takes(Dir, Path(At(2)), Int, Reads(4, 1), Long);

    // Refused.
    334 rseq, 471 rseq_slice_yield, 278 vmsplice => refuse(ASYNCHRONOUS);
    425 io_uring_setup, 426 io_uring_enter, 427 io_uring_register => refuse(ASYNCHRONOUS);
    206 io_setup, 207 io_destroy, 208 io_getevents, 209 io_submit, 210 io_cancel => refuse(ASYNCHRONOUS);
    333 io_pgetevents => refuse(ASYNCHRONOUS);
    101 ptrace, 310 process_vm_readv, 311 process_vm_writev, 440 process_madvise => refuse(INSPECTS);
    298 perf_event_open, 438 pidfd_getfd => refuse(INSPECTS);
    216 remap_file_pages, 323 userfaultfd, 447 memfd_secret, 462 mseal => refuse(REMAPS);
    329 pkey_mprotect, 331 pkey_free => refuse(ACCESS);
    330 pkey_alloc => refuse(NO_KEYS);
    154 modify_ldt, 205 set_thread_area, 211 get_thread_area => refuse(SEGMENTS);
    453 map_shadow_stack => refuse(SHADOW_STACK);
    175 init_module, 176 delete_module, 313 finit_module, 321 bpf => refuse(KERNEL);
    169 reboot, 246 kexec_load, 320 kexec_file_load, 172 iopl, 173 ioperm => refuse(KERNEL);
    300 fanotify_init, 301 fanotify_mark, 304 open_by_handle_at => refuse(NAMELESS);
    428 open_tree, 429 move_mount, 430 fsopen, 431 fsconfig, 432 fsmount, 433 fspick => refuse(USE_OLDER);
    457 statmount, 458 listmount, 467 open_tree_attr, 470 listns, 139 sysfs => refuse(USE_OLDER);
    454 futex_wake, 455 futex_wait, 456 futex_requeue, 468 file_getattr, 469 file_setattr => refuse(USE_OLDER);
    463 setxattrat, 464 getxattrat, 465 listxattrat, 466 removexattrat => refuse(USE_OLDER);
    179 quotactl, 443 quotactl_fd => refuse(ADMINISTERS);
    459 lsm_get_self_attr, 460 lsm_set_self_attr, 461 lsm_list_modules => refuse(ADMINISTERS);
    335 uretprobe, 336 uprobe => refuse(KERNEL_ONLY);
    134 uselib, 156 _sysctl, 174 create_module, 177 get_kernel_syms, 178 query_module => refuse(GONE);
    180 nfsservctl, 181 getpmsg, 182 putpmsg, 183 afs_syscall, 184 tuxcall, 185 security => refuse(GONE);
    212 lookup_dcookie, 214 epoll_ctl_old, 215 epoll_wait_old, 236 vserver => refuse(GONE);
};
