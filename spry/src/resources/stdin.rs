//! A program's standard input, which Spin hands over when the policy makes it a secret.

use std::os::fd::OwnedFd;

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::sockopt;
use wire::local::Reply;

use super::file::OpenFile;
use super::grant::Grant;
use super::sockets::Socket;
use super::{Handles, Resources, Result};

impl Resources {
    /// Serves `fd` as the reserved `handle`. Unless it is a socket, Spin has seen to it that it never blocks.
    pub fn adopt_stdin(&self, handles: &Handles, handle: u64, fd: OwnedFd) -> Reply {
        let mut table = handles.table();
        let reply = table.add(handle, |_| Ok((self.stdin(fd)?, Reply::default())));
        table.announce(handle, PollFlags::empty(), false);
        reply.unwrap_or_else(Reply::from)
    }

    fn stdin(&self, fd: OwnedFd) -> Result<OpenFile> {
        let rule = self.rules.get().named.rule_for_stdin().ok_or(Errno::INVAL)?;
        let mut grant = Grant::new("standard input".into(), &rule);
        // To write a secret back to a terminal would be to print it.
        grant.restrict_to_reading();
        let socket = sockopt::socket_type(&fd).ok().map(|kind| Socket::new(policy::Role::Connect, kind));
        Ok(OpenFile { socket, ..OpenFile::new(fd, grant)? })
    }
}
