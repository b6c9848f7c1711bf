//! The program's descriptors and directories, as far as the kernel's view of them is not the whole story.

use std::collections::BTreeMap;
use std::os::fd::RawFd;

use serde::{Deserialize, Serialize};
use wire::delta::Descriptor;

use super::secret_input::SecretInput;
use crate::platform::sys::{Sys, syscall};

/// An `epoll_ctl` that is to hold for a placeholder too, or a suspended call's line, should one take the socket's place.
pub type Interest = [u8; size_of::<libc::epoll_event>()];

#[derive(Default, Serialize, Deserialize)]
pub struct Files {
    /// The program's descriptors whose files are open in a Spry. At home each has a placeholder.
    pub descriptors: BTreeMap<RawFd, Descriptor>,
    /// What the program last asked of each epoll for each descriptor, by descriptor and then epoll.
    #[serde(skip)]
    pub interests: BTreeMap<(RawFd, RawFd), Interest>,
    /// The working directory as rules name it, if a Spry has it.
    pub directory: Option<Vec<u8>>,
    /// Where `chroot` has put the root, in the names that rules use. Empty if it has not moved.
    pub root: Vec<u8>,
    /// What `/proc/self/exe` would be.
    pub executable: Vec<u8>,
    pub secret_input: Option<SecretInput>,
    #[serde(skip)]
    pub stand_in: Option<LocalStandIn>,
}

/// The stand-in that was opened last, while home reads it without Spry.
pub struct LocalStandIn {
    pub handle: u64,
    pub file: wire::keys::File,
    pub position: u64,
}

pub fn control(epoll: RawFd, operation: i32, fd: RawFd, interest: Interest) -> Sys {
    // SAFETY: the kernel reads one `epoll_event`.
    unsafe { syscall!(libc::SYS_epoll_ctl, epoll, operation, fd, interest.as_ptr()) }
}
