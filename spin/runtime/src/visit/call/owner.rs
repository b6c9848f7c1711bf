//! One call to a secret's owner. Every operation goes through here.

use wire::keys::{Request, StandIn};

use super::transport;
use crate::events::{Event, announce};
use crate::guest::Task;
use crate::visit::{process, report};

/// Why a call has no result, and the remedy.
enum Failure {
    Refused(String),
    /// The owner could not be asked, or its reply had the wrong shape.
    Outage(String),
    /// The program has ended the connection that the call was for.
    Cancelled,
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
    let (number, reply) = transport::exchange(task, key, request);
    let reply = match reply {
        Some(Ok(reply)) if reply.result >= 0 => Ok(reply.data),
        Some(Ok(reply)) => Err(Failure::Refused(reply.refusal)),
        Some(Err(error)) => Err(Failure::Outage(format!("{error:#}"))),
        None => Err(Failure::Cancelled),
    };
    let bytes = reply.as_ref().map_or(0, Vec::len);
    let result = reply.and_then(|reply| {
        let reason =
            format!("{} replied with something that this call cannot give; ask its owner", key.owner);
        shape(reply).ok_or(Failure::Outage(reason))
    });
    let failure = result.as_ref().err().map(|failure| match failure {
        Failure::Refused(why) | Failure::Outage(why) => why,
        Failure::Cancelled => "the program has ended the connection",
    });
    announce(task, Event::Reply { number, function, bytes, failure });
    match &result {
        Ok(_) => process::end_outage(task, &key.owner),
        Err(Failure::Refused(reason)) => report::refuse(task, function, reason.clone()),
        Err(Failure::Outage(reason)) => process::report_outage(task, function, &key.owner, reason.clone()),
        Err(Failure::Cancelled) => {}
    }
    result.ok()
}
