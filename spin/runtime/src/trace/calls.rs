//! Tracing call visits: a `migrate` event each way, though the process stays at home.

use serde_json::{Value, json};
use wire::keys::StandIn;

use super::now;
use crate::task::Task;

impl Task {
    /// Gives the line, for [`Self::trace_reply`].
    pub fn trace_call(&mut self, number: u64, key: &StandIn, bytes: usize) -> Option<Value> {
        if !self.process.tracer.is_on {
            return None;
        }
        let stack = self.unwind();
        let stack = self.add_stack(now(), &stack);
        let fingerprint = String::from_iter(key.fingerprint.iter().take(4).map(|byte| format!("{byte:02x}")));
        let line = json!({
            "scope": "call", "call": number, "from": self.process.view.home, "to": key.owner,
            "operation": "sign", "secret": key.secret, "key": fingerprint, "cause": format!("sign with {}", key.secret),
            "function": self.process.objects.describe(&[self.cpu.rip]), "stack": stack,
            "bytes": bytes, "pages": 0, "first": false, "labelled": 0,
        });
        self.trace("migrate", || line.clone());
        Some(line)
    }

    pub fn trace_reply(&mut self, call: Option<Value>, function: &str, bytes: usize, failure: Option<&str>) {
        let Some(mut line) = call else { return };
        (line["from"], line["to"]) = (line["to"].take(), line["from"].take());
        (line["bytes"], line["failed"]) = (bytes.into(), failure.into());
        let secrets = [line["secret"].clone()];
        self.trace("migrate", || line);
        if failure.is_none() {
            self.trace("release", || json!({ "function": function, "secrets": secrets, "bytes": bytes }));
        }
    }
}
