//! `log: true` in a guard: each access is in the audit log before it happens.
//!
//! Only the root process can tell which file a name means. So a call is tried, comes back undone if a guard wants
//! it logged, and is then made again.

use audit::Event;
use wire::local::Reply;
use wire::local::call::Op;

use super::{Failure, Handles, Resources, Result, Who};

impl Resources {
    pub(super) async fn log_and_attempt(
        &self,
        handles: &Handles,
        who: &Who,
        handle: u64,
        op: Op,
    ) -> Result<Reply> {
        let spare = self.rules.get().logs_access.then(|| op.clone());
        let (resource, op) = match (self.attempt(handles, who, handle, op).await, spare) {
            (Err(Failure::Unlogged(resource)), Some(op)) => (resource, op),
            (result, _) => return result,
        };
        let (function, bytes) = describe(&op);
        let event =
            Event { event: "access".into(), function: function.into(), resource, bytes, ..Event::default() };
        self.controls
            .record(who, event.clone())
            .await
            .map_err(|error| Failure::Refused(error.to_string()))?;
        let result = self.attempt(handles, &Who { logged: true, ..who.clone() }, handle, op).await;
        if let Err(Failure::Refused(_)) = result {
            // The attempt is on record, and refused whether or not this is.
            let _ = self.controls.record(who, Event { event: "refuse".into(), ..event }).await;
        }
        result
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
