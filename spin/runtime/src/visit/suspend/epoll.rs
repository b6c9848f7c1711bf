//! Putting a suspended call's line in its socket's place, in the program's epolls.
//!
//! The line carries the socket's own `data`, so the kernel reports the reply as input on that connection, to the right
//! thread, edge-triggered or not. The socket is in no epoll meanwhile, so no client can make the loop spin.

use std::os::fd::{AsRawFd, RawFd};

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLLET, EPOLLIN, EPOLLONESHOT, EPOLLOUT};

use crate::guest::Task;
use crate::guest::fibers::Suspended;
use crate::guest::files::{Files, Interest, control};
use crate::platform::descriptors::{Own, is_nonblocking};
use crate::platform::sys::Sys;

/// A program that would block on the socket expects no "nothing to read yet".
pub fn can_wait_for(task: &Task, socket: RawFd) -> bool {
    is_nonblocking(socket)
        && !task.process.files.descriptors.contains_key(&socket)
        && !task.process.suspensions.sockets().any(|other| other == socket)
}

/// The line that stands for a socket, and the part of an interest in that socket which holds for the line.
pub fn line_for(task: &mut Task, socket: RawFd, interest: Interest) -> Option<(RawFd, Interest)> {
    Some((task.process.suspensions.on_socket(socket)?.line()?.as_raw_fd(), for_line(interest)))
}

/// A program that waits only to write is woken at once, and then learns that it should wait to read.
fn for_line(mut interest: Interest) -> Interest {
    let unwanted = if i32::from(interest[0]) & EPOLLIN != 0 { EPOLLOUT } else { 0 };
    let kept = ((EPOLLIN | EPOLLOUT | EPOLLET | EPOLLONESHOT) & !unwanted).to_ne_bytes();
    interest.iter_mut().zip(kept).for_each(|(byte, mask)| *byte &= mask);
    interest
}

pub fn swap_in_line(files: &Files, suspended: &mut Suspended) {
    let Some(line) = suspended.line().map(AsRawFd::as_raw_fd) else { return };
    exchange(files, suspended.socket, suspended.socket, Some(line), for_line);
    suspended.is_swapped = true;
}

pub fn swap_out_line(files: &Files, suspended: &mut Suspended) {
    if let Some(line) = suspended.line().filter(|_| suspended.is_swapped) {
        exchange(files, suspended.socket, line.as_raw_fd(), Some(suspended.socket), |interest| interest);
    }
    suspended.is_swapped = false;
}

/// Frees the number of one of the runtime's descriptors. An epoll knows a line by its number.
pub fn step_aside(task: &mut Task, own: Own) -> Sys<()> {
    let process = &mut *task.process;
    let has_it =
        |it: &&mut Suspended| it.is_swapped && it.line().map(AsRawFd::as_raw_fd) == Some(own.as_raw_fd());
    let Some(suspended) = process.suspensions.suspended.values_mut().find(has_it) else {
        return own.step_aside();
    };
    swap_out_line(&process.files, suspended);
    let moved = own.step_aside();
    swap_in_line(&process.files, suspended);
    moved
}

/// The program is closing a descriptor, and so expects no more events for it.
pub fn forget_socket(task: &mut Task, socket: RawFd) {
    let process = &mut *task.process;
    if let Some(suspended) = process.suspensions.on_socket(socket) {
        suspended.is_swapped = false;
        suspended.line().inspect(|line| exchange(&process.files, socket, line.as_raw_fd(), None, |it| it));
    }
}

/// Puts `new` for `old` in each epoll that the program has put `socket` in.
fn exchange(files: &Files, socket: RawFd, old: RawFd, new: Option<RawFd>, adapt: fn(Interest) -> Interest) {
    for (&(_, epoll), &interest) in files.interests.range((socket, 0)..(socket + 1, 0)) {
        // A note may be of an earlier descriptor with this number. Only the kernel knows.
        if let (Ok(_), Some(new)) = (control(epoll, EPOLL_CTL_DEL, old, interest), new) {
            // Should the kernel be out of memory, the connection ends at the program's own timeout.
            let _ = control(epoll, EPOLL_CTL_ADD, new, adapt(interest));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_is_watched_for_writing_only_if_it_would_otherwise_never_be_reported() {
        let interest = |events: i32| [events.to_ne_bytes(), [7; 4], [8; 4]].concat().try_into().unwrap();
        assert_eq!(
            for_line(interest(EPOLLIN | EPOLLOUT | libc::EPOLLRDHUP | EPOLLET)),
            interest(EPOLLIN | EPOLLET)
        );
        assert_eq!(for_line(interest(EPOLLOUT)), interest(EPOLLOUT));
    }
}
