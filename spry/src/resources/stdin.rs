//! A program's standard input, which Spin hands over when the policy makes it a secret.
//!
//! Spin sees to it that reading never blocks, but Spry cannot count on that. So the event loop only polls it, and
//! every call is made on a duplicate, off the loop.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::sockopt;
use spry_common::resources::{Caller, Failure, Grant, OpenFile, Result, Socket};
use spry_common::{Locked, Rules, Who};
use wire::local::{Call, Reply};

use super::{Handles, Resources};
use crate::untrusted::{self, Untrusted};

const NAME: &str = "standard input";

/// The duplicate of a standard input, on which calls are made.
pub type Input = Arc<Untrusted<Mutex<OpenFile>>>;

impl Resources {
    /// Serves `fd` as the reserved `handle`.
    pub async fn adopt_stdin(&self, handles: &Handles, handle: u64, fd: Untrusted) -> Reply {
        let (rules, user) = (self.rules.get(), fd.user);
        let open = move |fd: OwnedFd| -> Result<_> {
            let duplicate = Mutex::new(stdin(&rules, fd.try_clone()?)?);
            Ok((Untrusted::new(user, stdin(&rules, fd)?), Arc::new(Untrusted::new(user, duplicate))))
        };
        let opened = fd.apply(open).await;
        let mut table = handles.table();
        let reply = opened.and_then(|(file, input)| table.add_input(handle, file, input));
        table.announce(handle, PollFlags::empty(), false);
        reply.unwrap_or_else(Reply::from)
    }

    /// Like `call`, for a process at home, whose handle may be a standard input's.
    pub async fn call_at_home(&self, handles: &Handles, who: &Who, call: Call) -> Reply {
        let (rules, handle) = (self.rules.get(), call.handle);
        handles.table().follow(&rules);
        let input = handles.table().get(handle).ok().and_then(|served| served.input.clone());
        let Some(input) = input else { return self.call(handles, who, call).await };

        let (user, caller) = (input.user, who.clone());
        let perform = move || {
            let mut file = input.locked();
            Caller::new(&rules, &caller, None).on_file(&mut file, call.op.ok_or(Errno::NOSYS)?)
        };
        let result = untrusted::run(user, perform).await;
        if let Err(Failure::Blocked(_, lacked)) = result {
            // Input may have come since. The program has seen that there was none, and is owed an edge.
            handles.table().announce(handle, lacked, false);
        }
        handles.table().announce(handle, PollFlags::empty(), false);
        handles.table().announce_edges();
        self.controls.screen(who, || NAME.to_owned(), result.unwrap_or_else(Reply::from)).await
    }
}

fn stdin(rules: &Rules, fd: OwnedFd) -> Result<OpenFile> {
    let rule = rules.named.rule_for_stdin().ok_or(Errno::INVAL)?;
    let mut grant = Grant::new(NAME.into(), &rule);
    // To write a secret back to a terminal would be to print it.
    grant.restrict_to_reading();
    let socket = sockopt::socket_type(&fd).ok().map(|kind| Socket::new(policy::Role::Connect, kind));
    Ok(OpenFile { socket, ..OpenFile::new(fd, grant)? })
}
