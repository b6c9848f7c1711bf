//! Why calls are refused. Each error is the one that a kernel without the feature, or a caller
//! without the privilege, would get, so that programs take their usual fallback.

use libc::{EINVAL, ENOPROTOOPT, ENOSPC, ENOSYS, EOPNOTSUPP, EPERM};

use crate::Refusal;

const fn because(errno: i32, why: &'static str) -> Refusal {
    Refusal { errno, why }
}

pub const ASYNCHRONOUS: Refusal =
    because(ENOSYS, "the kernel would use the program's memory after the call returns");
pub const ZERO_COPY: Refusal = because(EOPNOTSUPP, ASYNCHRONOUS.why);
pub const ZERO_COPY_OPTION: Refusal = because(ENOPROTOOPT, ASYNCHRONOUS.why);
pub const INSPECTS: Refusal =
    because(EPERM, "it reaches a process's memory or descriptors without their labels");
pub const REMAPS: Refusal =
    because(ENOSYS, "it would change mappings that Spin must be able to guard and move");
pub const ACCESS: Refusal = because(EINVAL, "Spin decides which pages are accessible");
pub const NO_KEYS: Refusal = because(ENOSPC, ACCESS.why);
pub const SEGMENTS: Refusal = because(ENOSYS, "Spin tracks only flat 64-bit code");
pub const SHADOW_STACK: Refusal = because(EOPNOTSUPP, "translated code keeps no shadow stack");
pub const CONTROL: Refusal = because(EINVAL, "it would take control of the process from Spin");
pub const KERNEL: Refusal = because(EPERM, "it runs code in the kernel or drives hardware directly");
pub const NAMELESS: Refusal = because(EPERM, "it opens files without a name that the policy could match");
pub const USE_OLDER: Refusal = because(ENOSYS, "Spin supports the older call that does the same");
pub const ADMINISTERS: Refusal = because(ENOSYS, "its buffers depend on the file system or security module");
pub const KERNEL_ONLY: Refusal = because(ENOSYS, "only the kernel's own trampolines make this call");
pub const GONE: Refusal = because(ENOSYS, "current kernels do not implement it");
