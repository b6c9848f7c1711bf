//! `log: true` in a guard: each access is in the audit log before it happens.
//!
//! Only the root process can tell which file a name means. So a call is tried, comes back undone if a guard wants
//! a file logged, and is then made again.

use audit::Event;
use rustix::io::Errno;
use spry_common::Who;
use spry_common::resources::Failure;
use wire::local::call::Op;
use wire::local::{Call, Reply};

use super::Unanswered::Failed;
use super::{Attempt, Handles, Resources};

/// More than any call concerns, unless links change under it.
const MOST_FILES: usize = 8;

impl Resources {
    pub(super) async fn attempt_logged(&self, handles: &Handles, who: &Who, call: Call) -> Attempt<Reply> {
        let (handle, op) = (call.handle, call.op.ok_or(Errno::NOSYS)?);
        if !self.rules.get().logs_access {
            return self.attempt(handles, who, handle, op).await;
        }
        let (mut who, (function, bytes)) = (who.clone(), describe(&op));
        let event = |event: &str, resource: &String| {
            let (event, function, resource) = (event.into(), function.into(), resource.clone());
            Event { event, function, resource, bytes, ..Event::default() }
        };
        loop {
            match self.attempt(handles, &who, handle, op.clone()).await {
                Err(Failed(Failure::Unlogged(resource))) if who.logged.len() < MOST_FILES => {
                    self.controls.record(&who, event("access", &resource)).await?;
                    who.logged.push(resource);
                }
                refused @ Err(Failed(Failure::Refused(_))) => {
                    for resource in &who.logged {
                        // The attempt is on record, and refused whether or not this is.
                        let _ = self.controls.record(&who, event("refuse", resource)).await;
                    }
                    return refused;
                }
                result => return result,
            }
        }
    }
}

/// The call's name, and how many bytes it asks to move.
fn describe(op: &Op) -> (&'static str, u64) {
    match op {
        Op::Read(read) => ("read", read.length),
        Op::Write(write) => ("write", write.data.len() as u64),
        Op::Open(_) => ("open", 0),
        Op::ReadDir(_) => ("list", 0),
        Op::Make(_) => ("make", 0),
        Op::Remove(_) => ("remove", 0),
        Op::Rename(_) => ("rename", 0),
        Op::Link(_) | Op::Symlink(_) => ("link", 0),
        _ => ("change", 0),
    }
}
