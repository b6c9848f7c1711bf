//! Performs system calls on this domain's resources, for its own processes and for visitors.
//!
//! The root process makes the calls that name a resource, and passes descriptors to this process (`relay`), which
//! makes nearly all the rest. Disk files are read and written in place, on the event loop.

mod archives;
mod copies;
mod handles;
mod keys;
mod logging;
mod relay;
mod stand_ins;
mod stdin;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use spry_common::resources::{Caller, Failure, Result, done};
use spry_common::{Current, Rules, Who};
use wire::local::call::Op;
use wire::local::change::Attribute;
use wire::local::{Call, Change, Reply};

use self::archives::Archives;
pub use self::archives::run_search;
pub use self::handles::Handles;
use self::relay::Relay;
pub use self::relay::is_by_name;
use crate::controls::Controls;
use crate::executor_client::Keys;
use crate::root_client::Calls;

pub struct Resources {
    rules: Arc<Current>,
    controls: Arc<Controls>,
    pub root: Arc<Calls>,
    archives: Arc<Archives>,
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
        Self { rules, controls, root: Arc::new(root), archives: Archives::new(), keys: Keys::new() }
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
        if needs_verdict(handles, handle, &op) {
            self.judge_archive(handles, who, handle).await?;
        }
        let opens = matches!(op, Op::Open(_));
        let on_content = matches!(op, Op::Read(_) | Op::Write(_) | Op::Change(_)) && !is_by_name(&op);
        let reply = match self.persevere(handles, who, handle, &op).await {
            Err(Unanswered::Failed(Failure::Unsearched(_))) if on_content => {
                handles.table().get(handle)?.file.note_embedded();
                self.judge_archive(handles, who, handle).await?;
                self.persevere(handles, who, handle, &op).await?
            }
            result => result?,
        };
        // Programs explain a failure to open better than one to read.
        if opens && !handles.table().get(handle)?.file.only_writes {
            let judged = self.judge_archive(handles, who, handle).await;
            let allowed = judged.and_then(|()| handles.table().get(handle)?.file.allow_packed());
            allowed.inspect_err(|_| handles.forget(handle))?;
        }
        Ok(reply)
    }

    /// Makes a call, and serves others between the parts of a long search.
    async fn persevere(&self, handles: &Handles, who: &Who, handle: u64, op: &Op) -> Attempt<Reply> {
        let start = Instant::now();
        loop {
            let result = {
                let (rules, mut table) = (self.rules.get(), handles.table());
                table.follow(&rules);
                self.relay(&rules, who).perform_and_announce(&mut table, handle, op.clone())
            };
            match result {
                Err(Unanswered::Failed(Failure::Unfinished(_))) if start.elapsed() < self.patience() => {}
                result => return result,
            }
            tokio::task::yield_now().await;
        }
    }

    async fn judge_archive(&self, handles: &Handles, who: &Who, handle: u64) -> Result<()> {
        self.archives.judge(handles, self.relay(&self.rules.get(), who), handle, self.patience()).await
    }

    /// Well within the time after which home would take this host to be down.
    fn patience(&self) -> Duration {
        let rules = self.rules.get();
        rules.policy.domains[&rules.named.domain].timeout * 3 / 4
    }

    fn relay<'a>(&'a self, rules: &'a Rules, who: &'a Who) -> Relay<'a> {
        Relay { caller: Caller::new(rules, who, None), root: &self.root }
    }
}

/// Whether a call reads, overwrites or cuts a file, which for an archive depends on what is packed in it.
fn needs_verdict(handles: &Handles, handle: u64, op: &Op) -> bool {
    match op {
        Op::Read(_) => true,
        Op::Change(Change { attribute: Some(Attribute::Length(1..)), .. }) => {
            handles.table().get(handle).is_ok_and(|served| served.file.has_embedded)
        }
        Op::Write(write) => handles.table().get(handle).is_ok_and(|served| {
            matches!(served.file.place_of_write(write.offset), Ok(Some((start, size))) if start < size)
        }),
        _ => false,
    }
}

/// Slow, so it runs off the event loop.
async fn sync(handles: &Handles, handle: u64) -> Result<Reply> {
    let fd = handles.table().get(handle)?.file.fd.try_clone()?;
    Ok(done(tokio::task::spawn_blocking(|| rustix::fs::fsync(fd)).await.unwrap_or(Err(Errno::IO))?))
}
