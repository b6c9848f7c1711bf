//! Tracing call visits: a `migrate` event each way, though the process stays at home.

use prost::Message;
use serde_json::json;
use wire::keys::{Request, StandIn};

use super::{event, now, stack};
use crate::guest::Task;
use crate::guest::stack::unwind;

pub fn call(task: &mut Task, number: u64, key: &StandIn, request: &Request) {
    if !task.process.tracer.is_on {
        return;
    }
    let stack = unwind(task);
    let stack = stack::add_stack(task, now(), &stack);
    let fingerprint = String::from_iter(key.fingerprint.iter().take(4).map(|byte| format!("{byte:02x}")));
    let (operation, bytes) = (request.operation(), request.encoded_len());
    let line = json!({
        "scope": "call", "call": number, "from": task.process.view.home, "to": key.owner,
        "operation": operation, "secret": key.secret, "key": fingerprint, "cause": format!("{operation} with {}", key.secret),
        "function": task.process.objects.describe(&[task.cpu.rip]), "stack": stack,
        "bytes": bytes, "pages": 0, "first": false, "labelled": 0,
    });
    event(task, "migrate", || line.clone());
    task.process.tracer.calls.insert(number, line);
}

pub fn reply(task: &mut Task, number: u64, function: &str, bytes: usize, failure: Option<&str>) {
    let Some(mut line) = task.process.tracer.calls.remove(&number) else { return };
    (line["from"], line["to"]) = (line["to"].take(), line["from"].take());
    (line["bytes"], line["failed"]) = (bytes.into(), failure.into());
    let secrets = [line["secret"].clone()];
    event(task, "migrate", || line);
    if failure.is_none() {
        event(task, "release", || json!({ "function": function, "secrets": secrets, "bytes": bytes }));
    }
}
