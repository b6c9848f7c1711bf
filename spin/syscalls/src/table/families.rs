//! Calls that do the same thing in different shapes, such as `open` and `openat`. The runtime's checks go by these.

#![expect(non_upper_case_globals, reason = "libc spells system calls as the kernel does")]

use libc::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// Moves data from its first descriptor to buffers, or the other way.
    Read,
    Write,
    /// Moves data between two descriptors, inside the kernel.
    Relay,
    Open,
    Accept,
    /// Learns the attributes of a named file, or whether it may be used.
    Stat,
    /// Needs only that a name leads somewhere.
    Look,
    /// Learns of a named file's extended attributes or changes.
    Inspect,
    /// Acts on a directory's entry, and so never follows a link there.
    Make,
    Remove,
    Rename,
    /// Changes the mappings of a range that it names, or of the heap.
    Map,
    Clone,
    Exec,
    /// Changes the caller's users, groups, capabilities or namespaces.
    Credentials,
    Other,
}

impl Family {
    pub fn of(number: i64) -> Family {
        match number {
            SYS_read | SYS_pread64 | SYS_readv | SYS_preadv | SYS_preadv2 => Self::Read,
            SYS_recvfrom | SYS_recvmsg | SYS_recvmmsg => Self::Read,
            SYS_write | SYS_pwrite64 | SYS_writev | SYS_pwritev | SYS_pwritev2 => Self::Write,
            SYS_sendto | SYS_sendmsg | SYS_sendmmsg => Self::Write,
            SYS_sendfile | SYS_splice | SYS_tee | SYS_copy_file_range => Self::Relay,
            SYS_open | SYS_openat | SYS_openat2 | SYS_creat => Self::Open,
            SYS_accept | SYS_accept4 => Self::Accept,
            SYS_stat | SYS_lstat | SYS_newfstatat | SYS_statx => Self::Stat,
            SYS_access | SYS_faccessat | SYS_faccessat2 => Self::Stat,
            SYS_statfs | SYS_chdir | SYS_chroot | SYS_readlink | SYS_readlinkat => Self::Look,
            SYS_getxattr | SYS_lgetxattr | SYS_listxattr | SYS_llistxattr | SYS_inotify_add_watch => {
                Self::Inspect
            }
            SYS_mkdir | SYS_mkdirat | SYS_mknod | SYS_mknodat | SYS_symlink | SYS_symlinkat => Self::Make,
            SYS_unlink | SYS_unlinkat | SYS_rmdir => Self::Remove,
            SYS_rename | SYS_renameat | SYS_renameat2 => Self::Rename,
            SYS_mmap | SYS_munmap | SYS_mprotect | SYS_mremap | SYS_madvise | SYS_brk => Self::Map,
            SYS_fork | SYS_vfork | SYS_clone | SYS_clone3 => Self::Clone,
            SYS_execve | SYS_execveat => Self::Exec,
            SYS_setuid | SYS_setreuid | SYS_setresuid | SYS_setfsuid => Self::Credentials,
            SYS_setgid | SYS_setregid | SYS_setresgid | SYS_setfsgid => Self::Credentials,
            SYS_capset | SYS_unshare | SYS_setns => Self::Credentials,
            _ => Self::Other,
        }
    }
}
