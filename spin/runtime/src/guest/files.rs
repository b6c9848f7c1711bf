//! The program's descriptors and directories, as far as the kernel's view of them is not the whole story.

use std::collections::BTreeMap;
use std::os::fd::RawFd;

use serde::{Deserialize, Serialize};

use super::secret_input::SecretInput;
use crate::codec::{Wire, fields, given};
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
}

/// A descriptor whose file or socket is open in a Spry.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Descriptor {
    pub owner: String,
    pub handle: u64,
    pub kind: Kind,
    /// Empty for a socket, and for standard input.
    pub path: Vec<u8>,
    /// What `F_GETFL` gives, less `O_NONBLOCK`.
    pub flags: i32,
    /// Those that it may hold.
    pub secrets: Vec<String>,
    pub forwarding: Option<Forwarding>,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    /// It is always ready, as a regular file or a directory is.
    #[default]
    File,
    /// A FIFO, or a device that can be polled.
    Stream,
    /// With its `SO_TYPE`.
    Socket(i32),
    Listener(i32),
}

impl Kind {
    pub fn new(pollable: bool, socket_type: Option<i32>) -> Kind {
        socket_type.map_or(if pollable { Kind::Stream } else { Kind::File }, Kind::Socket)
    }

    pub fn socket_type(self) -> Option<i32> {
        if let Kind::Socket(kind) | Kind::Listener(kind) = self { Some(kind) } else { None }
    }

    pub fn listening(self) -> Kind {
        self.socket_type().map_or(self, Kind::Listener)
    }
}

/// What home knows of a peer's resource whose rule has `access: forward`.
#[derive(Clone, Serialize, Deserialize)]
pub struct Forwarding {
    pub owner: String,
    pub accepts: Vec<String>,
}

fields! {
    Descriptor { owner, handle, path, flags, secrets; forwarding }
    to_wire(it) {
        pollable: it.kind != Kind::File,
        socket_type: it.kind.socket_type().unwrap_or(0),
        listening: matches!(it.kind, Kind::Listener(_)),
    }
    from_wire(it) {
        kind: match Kind::new(it.pollable, given(it.socket_type)) { kind if it.listening => kind.listening(), kind => kind },
    }
}
fields! { Forwarding { owner, accepts } }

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_descriptor_survives_a_move() {
        for kind in
            [Kind::File, Kind::Stream, Kind::Socket(libc::SOCK_DGRAM), Kind::Listener(libc::SOCK_STREAM)]
        {
            let sent = Descriptor { kind, ..Descriptor::default() }.to_wire();
            assert!(Descriptor::from_wire(sent).unwrap().kind == kind);
        }
    }
}
