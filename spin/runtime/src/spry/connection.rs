//! The connection to Spry, and getting it back when Spry has restarted.
//!
//! A process that forks while Spry is away shares its lease with the child. Whichever of them comes back says so,
//! and gets a lease of its own. Spry keeps the snapshots of the shared lease as they are while anyone holds it.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use rustix::event::PollFlags;
use rustix::fs::{Mode, OFlags, Stat, fstat};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{AddressFamily, Shutdown, SocketAddrUnix, SocketFlags, SocketType};
use wire::frame;
use wire::local::{Hello, Request, Response, request_error::Next};

use super::{Answer, Ask, RequestError, unexpected};
use crate::platform::descriptors::{self, Own, poll};
use crate::platform::signal::{self, Set};
use crate::platform::sys::{self, syscall};

/// A message from Spry, with the descriptor that came with it.
type Heard = (Answer, Option<OwnedFd>);

/// How long Spry may be silent before the process checks on it, and how long it has to answer the check.
pub(super) const STALL: Duration = Duration::from_secs(5);
/// How many checks in a row may be impossible to make.
const MOST_UNCHECKED: u32 = 11;
/// How long the first call that finds Spry gone waits for another.
const RESTART: Duration = Duration::from_secs(2);
/// How long a Spry that was away has to answer a caller that can do without it.
const GLANCE: Duration = Duration::from_millis(250);

/// The last attempt to reconnect failed, so the next does not wait.
static MISSED: AtomicBool = AtomicBool::new(false);

fn socket() -> Own {
    Own::Spry.get().expect("a process always has its Spry")
}

/// Whatever was under way, no answer to it may be taken for another's.
pub fn hang_up() -> anyhow::Error {
    let _ = rustix::net::shutdown(socket(), Shutdown::Both);
    lost()
}

pub(super) fn lost() -> anyhow::Error {
    let reason = "lost the connection to Spry; see its log, and start it again".into();
    RequestError { next: Next::Retry, reason }.into()
}

/// Makes a connection the process's own.
pub fn take_up(connection: OwnedFd) -> sys::Sys<()> {
    if Own::State.get().is_some() {
        bound_waits(connection.as_fd(), 2 * STALL)?;
    }
    Own::Spry.set(connection)
}

pub(super) fn bound_waits(socket: BorrowedFd, bound: Duration) -> sys::Sys<()> {
    set_socket_timeout(socket, Timeout::Recv, Some(bound))?;
    set_socket_timeout(socket, Timeout::Send, Some(bound))
}

pub fn tell(kind: Ask, fd: Option<BorrowedFd>) -> Result<()> {
    frame::send(socket().as_fd(), &Request { kind: Some(kind) }, fd).map_err(|_| hang_up())
}

/// Makes a request, on a new connection if the old one has closed. No Spry has seen it twice.
pub fn ask(kind: Ask, fd: Option<BorrowedFd>) -> Result<Heard> {
    send(kind, fd, await_restart)?;
    await_answer(STALL, || Ok(()))
}

/// Like `ask`, but it does not wait for a Spry that is away.
pub fn ask_if_up(kind: Ask) -> Result<Heard> {
    tell_if_up(kind)?;
    await_answer(STALL, || Ok(()))
}

/// The same, for what is not answered.
pub fn tell_if_up(kind: Ask) -> Result<()> {
    send(kind, None, || reconnect(GLANCE))
}

fn send(kind: Ask, fd: Option<BorrowedFd>, reconnect: impl FnOnce() -> Result<bool>) -> Result<()> {
    let request = Request { kind: Some(kind) };
    if frame::send(socket().as_fd(), &request, fd).is_err() {
        let lost = hang_up();
        if !reconnect()? {
            bail!(RequestError { next: Next::Fail, reason: lost.to_string() });
        }
        frame::send(socket().as_fd(), &request, fd).map_err(|_| hang_up())?;
    }
    Ok(())
}

/// Spry's next message, however long it takes. A failure or a `RequestError` is the error.
pub fn listen() -> Result<Heard> {
    interpret(frame::receive(socket().as_fd()).map_err(|_| hang_up())?)
}

pub(super) fn interpret((response, fd): (Response, Option<OwnedFd>)) -> Result<Heard> {
    match response.kind {
        Some(Answer::Failure(failure)) => bail!(failure.message),
        Some(Answer::RequestError(it)) => bail!(RequestError { next: it.next(), reason: it.reason }),
        Some(answer) => Ok((answer, fd)),
        None => Err(unexpected()),
    }
}

/// The same, for a twin. A thread that waited in `recvmsg` would be woken as Spry read what it had sent.
pub fn await_visit() -> Result<Heard> {
    let _ = poll(socket(), PollFlags::IN, None);
    listen()
}

/// Like `listen`, for as long as Spry is alive. `meanwhile` runs after each `slice` of waiting, and each signal.
pub fn await_answer(slice: Duration, mut meanwhile: impl FnMut() -> Result<()>) -> Result<Heard> {
    let mut watchdog = Watchdog::new();
    while poll(socket(), PollFlags::IN, Some(slice)) != Ok(true) {
        meanwhile()?;
        watchdog.check()?;
    }
    listen()
}

/// Tells a Spry that is slow to answer from one that has hung.
pub(super) struct Watchdog {
    checked: Instant,
    unchecked: u32,
}

impl Watchdog {
    pub fn new() -> Watchdog {
        Watchdog { checked: Instant::now(), unchecked: 0 }
    }

    pub fn check(&mut self) -> Result<()> {
        if self.checked.elapsed() >= STALL && Own::State.get().is_some() {
            match dial(STALL).map(|probe| greet(probe.as_fd(), None)) {
                Some(Some(_)) => self.unchecked = 0,
                // The process may merely be out of descriptors.
                None if self.unchecked < MOST_UNCHECKED => self.unchecked += 1,
                _ => return Err(hang_up()),
            }
            self.checked = Instant::now();
        }
        Ok(())
    }
}

/// Reconnects, after a wait for a new Spry unless the last wait was in vain.
fn await_restart() -> Result<bool> {
    let may_wait = lease().is_some() && Own::State.get().is_some() && !MISSED.swap(true, Relaxed);
    let deadline = Instant::now() + if may_wait { RESTART } else { Duration::ZERO };
    while !reconnect(STALL)? {
        if Instant::now() >= deadline {
            return Ok(false);
        }
        let _ = rustix::thread::nanosleep(&rustix::time::Timespec { tv_sec: 0, tv_nsec: 20_000_000 });
    }
    Ok(true)
}

fn lease() -> Option<Own> {
    Own::Lease.get().or(Own::SharedLease.get())
}

/// Presents the lease to a new Spry, if there is one.
fn reconnect(patience: Duration) -> Result<bool> {
    let Some((lease, connection)) = lease().and_then(|lease| Some((lease, dial(patience)?))) else {
        return Ok(false);
    };
    match greet(connection.as_fd(), Some(lease.as_fd())) {
        Some((Answer::Welcome(_), own_lease)) => {
            // Without one, the process goes on sharing, and is a new one again after the next restart.
            if own_lease.is_some_and(|lease| Own::Lease.set(lease).is_ok()) {
                Own::SharedLease.close();
            }
            MISSED.store(false, Relaxed);
            Ok(take_up(connection).is_ok())
        }
        Some((Answer::Failure(failure), _)) => {
            bail!(RequestError { next: Next::Fail, reason: failure.message })
        }
        _ => Ok(false),
    }
}

fn greet(connection: BorrowedFd, lease: Option<BorrowedFd>) -> Option<Heard> {
    let forked = lease.is_some() && Own::Lease.get().is_none();
    let hello = Request { kind: Some(Ask::Hello(Hello { version: wire::VERSION, forked })) };
    frame::send(connection, &hello, lease).ok()?;
    let (response, gift) = frame::receive::<Response>(connection).ok()?;
    Some((response.kind?, gift))
}

/// Follows the state directory if it has been removed and made again, under the same name and by the same user.
fn find_state() -> Option<Own> {
    let old = Own::State.get()?;
    let successor = |old_status: Stat| {
        let name = descriptors::path_of(old).ok()?;
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let new = rustix::fs::open(name.strip_suffix(b" (deleted)")?, flags, Mode::empty()).ok()?;
        (fstat(&new).ok()?.st_uid == old_status.st_uid).then_some(new)
    };
    if let Some(new) = fstat(old).ok().filter(|status| status.st_nlink == 0).and_then(successor) {
        Own::State.set(new).ok()?;
    }
    Own::State.get()
}

/// The socket may be out of sight since a `chroot`, and there is no `connectat`. So a clone goes there.
fn dial(patience: Duration) -> Option<OwnedFd> {
    let (state, name) = (find_state()?, SocketAddrUnix::new(wire::SOCKET_NAME).ok()?);
    let socket =
        rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None).ok()?;
    bound_waits(socket.as_fd(), patience).ok()?;
    let (mask, mut status) = (signal::block(Set::ALL), -1);
    // SAFETY: a plain fork. With no exit signal, the program's `wait` does not see the child.
    match unsafe { syscall!(libc::SYS_clone, 0, 0) } {
        Ok(0) => {
            let connected =
                rustix::process::fchdir(state).and_then(|()| rustix::net::connect(&socket, &name));
            sys::exit(connected.is_err().into())
        }
        Ok(clone) => {
            // SAFETY: the kernel writes one integer.
            let _ = unsafe { syscall!(libc::SYS_wait4, clone, &raw mut status, libc::__WCLONE as u32, 0) };
        }
        Err(_) => {}
    }
    signal::block(mask);
    (status == 0).then_some(socket)
}
