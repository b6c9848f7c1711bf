//! What a process at home holds in place of a file or socket that is open in a Spry.
//!
//! A placeholder is one end of a socket pair, and this Spry has the other. So the kernel does two jobs:
//!
//! - **Counting references.** However a placeholder is duplicated, inherited or passed on, its last close
//!   shows here, and the owner is told to close the real thing.
//! - **Waiting.** The placeholder is kept as ready as the real thing, for `poll`, `select` and `epoll`.
//!   It is readable while it holds a *token*, an empty message that reads as the end of a file. It is
//!   writable unless it has sent *ballast* that Spry has not taken.
//!
//! Spry can make a placeholder ready from its own end, and does as soon as the owner says so. Making it
//! unready takes the process's end, which the process sends after each call that may have drained or filled
//! the real thing. Both happen on one thread, against the latest announcement, so no wake-up is lost.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, Shutdown, SocketFlags, SocketType, sockopt};
use spry_common::{Locked, hash_of, poll_one};
use wire::peer::Ready;
use wire::peer::envelope::Kind;

use crate::connection::receive_with_descriptors;
use crate::edges::Edges;
use crate::peers::Link;
use crate::resources::Handles;
use crate::untrusted::{self, Untrusted};
use crate::users::Charge;

/// Enough to fill the smallest send buffer's quarter, beyond which a Unix socket is not writable.
const BALLAST: [u8; 2048] = [0; _];
/// More messages than a placeholder's buffer holds, so only a writer that keeps up is left with some.
const MOST_TAKEN: usize = 64;
const SEND: SendFlags = SendFlags::DONTWAIT.union(SendFlags::NOSIGNAL);

/// Where the real thing is open.
pub enum Holder {
    Here(Arc<Handles>),
    Peer(Arc<Link>),
}

/// By handle. To know a handle is to have the right to use it, at home or abroad, so none can be guessed.
pub struct Placeholders {
    all: Mutex<HashMap<u64, Placeholder>>,
    edges: Edges,
    salt: [u8; 32],
}

struct Placeholder {
    ours: Untrusted,
    holder: Holder,
    _charge: Charge,
    /// What Spin knows of the descriptor, for a process that is sent it.
    description: Vec<u8>,
    /// The readiness that the owner last announced.
    ready: PollFlags,
    /// What has stopped being ready since the process last sent its end, if only for a moment.
    lapsed: PollFlags,
    tokens: usize,
    /// It has been shut down, which cannot be undone.
    ended: bool,
    /// Descriptors have come through it, which Spin never sends.
    has_passed_fds: bool,
}

impl Placeholders {
    pub fn new() -> io::Result<Arc<Self>> {
        let (epoll, salt) = (Edges::epoll()?, channel::random());
        Ok(Arc::new_cyclic(|this: &Weak<Self>| {
            let this = this.clone();
            let edges = Edges::new(epoll, move || this.upgrade().iter().for_each(|this| this.sweep()));
            Self { all: Mutex::default(), edges, salt }
        }))
    }

    /// A keyed hash of the socket's cookie, which the kernel never gives twice. It is positive.
    fn handle(&self, theirs: &OwnedFd) -> rustix::io::Result<u64> {
        let hash = hash_of(&[&self.salt, &sockopt::socket_cookie(theirs)?.to_le_bytes()]);
        Ok(u64::from_le_bytes(*hash.first_chunk().expect("it is longer")) >> 1)
    }

    /// A new handle, which its holder now expects, and the process's end of its placeholder.
    pub fn reserve(&self, holder: Holder, charge: Option<Charge>) -> rustix::io::Result<(u64, OwnedFd)> {
        let _charge = charge.ok_or(rustix::io::Errno::NFILE)?;
        let (ours, theirs) =
            net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        let (ours, handle) = (Untrusted::new(_charge.uid, ours), self.handle(&theirs)?);
        sockopt::set_socket_send_buffer_size(&theirs, 0)?;
        self.edges.add(&ours, handle)?;
        match &holder {
            Holder::Here(handles) => handles.expect(handle),
            Holder::Peer(link) => link.send(0, Kind::Expect(handle)),
        }
        let (ready, lapsed, description) = (PollFlags::OUT, PollFlags::empty(), Vec::new());
        let (tokens, ended, has_passed_fds) = (0, false, false);
        let placeholder =
            Placeholder { ours, holder, _charge, description, ready, lapsed, tokens, ended, has_passed_fds };
        self.all.locked().insert(handle, placeholder);
        Ok((handle, theirs))
    }

    /// Has this domain expect a handle for which a peer has sent a stand-in, and says whether there is such a one.
    pub fn bring_home(&self, handle: u64, peer: &str, handles: &Arc<Handles>) -> bool {
        let mut all = self.all.locked();
        let Some(placeholder) = all.get_mut(&handle).filter(|held| held.holder.peer() == Some(peer)) else {
            return false;
        };
        placeholder.holder = Holder::Here(handles.clone());
        handles.expect(handle);
        true
    }

    /// Records the readiness of a handle, as announced by the peer that holds it, or with `None` by home.
    pub fn announce(&self, peer: Option<&str>, Ready { handle, events, fresh }: Ready) {
        if let Some(placeholder) =
            self.all.locked().get_mut(&handle).filter(|held| held.holder.peer() == peer)
        {
            placeholder.update(PollFlags::from_bits_truncate(events as u16), fresh);
        }
    }

    /// Wakes whoever waits for a peer that has gone, so that their next call finds out.
    pub fn wake_cut_off(&self) {
        for placeholder in self.all.locked().values_mut() {
            if matches!(&placeholder.holder, Holder::Peer(link) if link.is_closed()) {
                placeholder.update(PollFlags::IN | PollFlags::OUT | PollFlags::HUP, true);
            }
        }
    }

    /// Uses the process's end to make a placeholder exactly as ready as the real thing.
    pub fn settle(&self, theirs: Untrusted, description: Vec<u8>) {
        self.with(theirs, |placeholder, theirs| {
            placeholder.description = description;
            placeholder.lower(theirs);
            placeholder.raise(false);
        });
    }

    /// Empty unless the descriptor is a placeholder.
    pub fn describe(&self, theirs: Untrusted) -> Vec<u8> {
        self.with(theirs, |placeholder, _| placeholder.description.clone()).unwrap_or_default()
    }

    /// If the descriptor is a placeholder, it is closed by the time that this returns, so the process's own `close`
    /// is the last. That cannot block, since only Spry has sent it anything.
    fn with<T>(&self, theirs: Untrusted, work: impl FnOnce(&mut Placeholder, &OwnedFd) -> T) -> Option<T> {
        let mut all = self.all.locked();
        let placeholder = all.get_mut(&self.handle(&theirs).ok()?)?;
        Some(work(placeholder, &theirs.into_inner()))
    }

    /// Closes what no process holds any more. A call that follows a `close` must find it done.
    pub fn sweep(&self) {
        let mut all = self.all.locked();
        for handle in self.edges.take() {
            let Some(placeholder) = all.get_mut(&handle) else { continue };
            if !placeholder.is_closed() {
                placeholder.take_ballast();
                continue;
            }
            match &placeholder.holder {
                Holder::Here(handles) => handles.forget(handle),
                Holder::Peer(link) => link.send(0, Kind::Forget(handle)),
            }
            self.edges.remove(&placeholder.ours);
            all.remove(&handle);
        }
    }
}

impl Holder {
    fn peer(&self) -> Option<&str> {
        match self {
            Self::Here(_) => None,
            Self::Peer(link) => Some(&link.peer),
        }
    }
}

impl Placeholder {
    fn update(&mut self, ready: PollFlags, fresh: bool) {
        let risen = ready - self.ready;
        self.lapsed |= self.ready - ready;
        self.ready = ready;
        self.raise(fresh || risen.contains(PollFlags::IN));
    }

    /// With `fresh`, an edge-triggered waiter is woken even if the placeholder was readable already.
    fn raise(&mut self, fresh: bool) {
        if self.ready.contains(PollFlags::IN) && (fresh || self.tokens == 0) {
            self.tokens += usize::from(net::send(&self.ours, &[], SEND).is_ok());
        }
        self.take_ballast();
        if self.ready.intersects(PollFlags::RDHUP | PollFlags::HUP) {
            let how = if self.ready.contains(PollFlags::HUP) { Shutdown::Both } else { Shutdown::Write };
            if !self.ended || how == Shutdown::Both && !self.is_hung_up() {
                self.ended = net::shutdown(&self.ours, how).is_ok();
            }
        }
    }

    /// What lapsed and has returned is lowered too: raising it again is the edge that a waiter is owed.
    fn lower(&mut self, theirs: &OwnedFd) {
        let unready = std::mem::replace(&mut self.lapsed, PollFlags::empty()) | !self.ready;
        let kept = usize::from(self.ended || !unready.contains(PollFlags::IN));
        while self.tokens > kept {
            let _ = net::recv(theirs, &mut [0_u8; 1], RecvFlags::DONTWAIT);
            self.tokens -= 1;
        }
        if unready.contains(PollFlags::OUT)
            && poll_one(theirs, PollFlags::OUT, Duration::ZERO).contains(PollFlags::OUT)
        {
            let _ = net::send(theirs, &BALLAST, SEND);
        }
    }

    /// Also discards whatever a process outside Spin writes to a placeholder.
    fn take_ballast(&mut self) {
        for _ in 0..MOST_TAKEN {
            if !self.ready.contains(PollFlags::OUT)
                || self.has_passed_fds && untrusted::is_backed_up(self.ours.user)
            {
                return;
            }
            let mut descriptors = Vec::new();
            // Descriptors must be taken, or the kernel would close them on this thread.
            if !matches!(receive_with_descriptors(&self.ours, &mut [0], &mut descriptors), Ok((1.., _))) {
                return;
            }
            self.has_passed_fds |= !descriptors.is_empty();
        }
    }

    fn is_hung_up(&self) -> bool {
        poll_one(&self.ours, PollFlags::OUT, Duration::ZERO).contains(PollFlags::HUP)
    }

    /// Spry's own shutdown looks like a close too, but then a token still waits at the other end.
    fn is_closed(&self) -> bool {
        let mut unread = 0_i32;
        // SAFETY: this request stores one integer.
        let measured = unsafe { libc::ioctl(self.ours.as_raw_fd(), libc::TIOCOUTQ, &raw mut unread) } == 0;
        // While it frees the last token and wakes us, the kernel holds on to one unit of the count.
        self.is_hung_up() && (!self.ended || measured && unread <= 1)
    }
}
