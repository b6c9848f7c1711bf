//! One call to a secret's owner. Every operation goes through here.

use wire::keys::{self, Request, StandIn};
use wire::local::request_error::Next;

use crate::guest::Task;
use crate::spry::{self, Ask, RequestError};
use crate::trace;
use crate::visit::{process, report};

/// Why a call has no result, and the remedy.
enum Failure {
    Refused(String),
    /// The owner could not be asked, or its reply had the wrong shape.
    Outage(String),
}

/// Has the owner perform a request for `function`. `shape` vets the reply, which a hostile owner may have chosen.
/// If there is no result, the user has been told why.
pub fn call<T>(
    task: &mut Task,
    function: &str,
    key: &StandIn,
    request: Request,
    shape: impl FnOnce(Vec<u8>) -> Option<T>,
) -> Option<T> {
    let request = Request { path: key.path.clone(), fingerprint: key.fingerprint.clone(), ..request };
    task.process.stand_ins.calls += 1;
    let call = trace::call(task, task.process.stand_ins.calls, key, &request);
    let reply = ask_owner(keys::Call { domain: key.owner.clone(), request: Some(request) });
    let size = reply.as_ref().map_or(0, Vec::len);
    let result = reply.and_then(|reply| {
        let reason =
            format!("{} replied with something that this call cannot give; ask its owner", key.owner);
        shape(reply).ok_or(Failure::Outage(reason))
    });
    let failure = result.as_ref().err().map(|(Failure::Refused(why) | Failure::Outage(why))| &**why);
    trace::reply(task, call, function, size, failure);
    match &result {
        Ok(_) => process::end_outage(task, &key.owner),
        Err(Failure::Refused(reason)) => report::refuse(task, function, reason.clone()),
        Err(Failure::Outage(reason)) => process::report_outage(task, function, &key.owner, reason.clone()),
    }
    result.ok()
}

/// A call that home's Spry lost on its way is made once more, through the next Spry.
fn ask_owner(call: keys::Call) -> Result<Vec<u8>, Failure> {
    let ask = || spry::reply_to(Ask::Perform(call.clone()), None);
    let is_lost =
        |error: &anyhow::Error| error.downcast_ref::<RequestError>().is_some_and(|it| it.next == Next::Retry);
    match ask().or_else(|error| if is_lost(&error) { ask() } else { Err(error) }) {
        Ok((reply, _)) if reply.result >= 0 => Ok(reply.data),
        Ok((reply, _)) => Err(Failure::Refused(reply.refusal)),
        Err(error) => Err(Failure::Outage(format!("{error:#}"))),
    }
}
