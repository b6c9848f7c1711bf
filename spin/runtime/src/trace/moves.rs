//! Tracing moves.

use serde_json::json;
use wire::delta::Delta;

use crate::task::Task;

impl Task {
    /// Call this just after sending a delta, and just before applying one.
    pub fn trace_move(&self, from: &str, to: &str, delta: &Delta, bytes: usize, first: bool) {
        self.trace("migrate", || {
            let labelled: u64 = delta.labelling.iter().flat_map(|labelling| &labelling.runs).map(|run| run.length).sum();
            let function = delta.thread.as_ref().map(|thread| self.process.objects.describe(&[thread.rip]));
            json!({ "from": from, "to": to, "cause": delta.cause, "function": function, "bytes": bytes, "first": first, "labelled": labelled })
        });
    }
}
