//! Performs system calls on this domain's resources, for its own processes and for visitors.
//!
//! The root process makes the calls that name a resource, and passes descriptors to this process (`relay`), which
//! makes nearly all the rest. Disk files are read and written in place, on the event loop.

mod handles;
mod keys;
mod logging;
mod relay;
mod stand_ins;
mod stdin;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use rustix::io::Errno;
use spry_common::resources::{Caller, Failure, Result, done};
use spry_common::{Current, Rules, Who};
use wire::local::call::Op;
use wire::local::{Call, Reply};

pub use self::handles::Handles;
use self::relay::Relay;
pub use self::relay::is_by_name;
use crate::controls::Controls;
use crate::executor_client::Keys;
use crate::root_client::Calls;

pub struct Resources {
    rules: Arc<Current>,
    controls: Arc<Controls>,
    root: Arc<Calls>,
    pub keys: Keys,
}

/// Why an attempt at a call has brought no reply.
enum Unanswered {
    Failed(Failure),
    /// The file is open, but its secret is used by calls, so it gets no handle.
    Withheld(Box<stand_ins::Withheld>),
}

type Attempt<T> = Result<T, Unanswered>;

impl<E: Into<Failure>> From<E> for Unanswered {
    fn from(failure: E) -> Self {
        Self::Failed(failure.into())
    }
}

impl Resources {
    pub fn new(rules: Arc<Current>, controls: Arc<Controls>, root: Calls) -> Self {
        Self { rules, controls, root: Arc::new(root), keys: Keys::new() }
    }

    /// Whatever the call does to the readiness of any file is announced before it returns.
    pub async fn call(&self, handles: &Handles, who: &Who, call: Call) -> Reply {
        let handle = call.handle;
        let result = match self.attempt_logged(handles, who, call).await {
            Ok(reply) => Ok(reply),
            Err(Unanswered::Failed(failure)) => Err(failure),
            Err(Unanswered::Withheld(file)) => self.stand_in(who, *file).await,
        };
        let name = || handles.table().get(handle).map(|it| it.file.grant.name.clone()).unwrap_or_default();
        self.controls.screen(who, name, result.unwrap_or_else(Reply::from)).await
    }

    async fn attempt(&self, handles: &Handles, who: &Who, handle: u64, op: Op) -> Attempt<Reply> {
        if matches!(op, Op::Sync(_)) && !handles.table().get(handle)?.file.is_guarded_for_writing() {
            return Ok(sync(handles, handle).await?);
        }
        let (rules, mut table) = (self.rules.get(), handles.table());
        table.follow(&rules);
        self.relay(&rules, who).perform_and_announce(&mut table, handle, op)
    }

    fn relay<'a>(&'a self, rules: &'a Rules, who: &'a Who) -> Relay<'a> {
        Relay { caller: Caller::new(rules, who, None), root: &self.root }
    }
}

/// Slow, so it runs off the event loop.
async fn sync(handles: &Handles, handle: u64) -> Result<Reply> {
    let fd = handles.table().get(handle)?.file.fd.try_clone()?;
    Ok(done(tokio::task::spawn_blocking(|| rustix::fs::fsync(fd)).await.unwrap_or(Err(Errno::IO))?))
}
