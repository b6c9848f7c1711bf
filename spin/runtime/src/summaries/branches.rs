//! Where control flow may depend on a secret: during a call that one of its owner's summaries names for that.

use taint::Label;

use super::effects::subjects;
use crate::guest::Task;

/// The secrets that the thread may not branch on, given the calls that are open.
pub fn forbidden_branches(task: &Task) -> Label {
    let mut forbidden = task.process.secrets.forbidden_branches;
    for (depth, call) in task.calls.iter().enumerate().filter(|(_, call)| call.is_running()) {
        let rules = task.process.sites.at(call.entry).into_iter().flat_map(|site| &site.rules);
        for rule in rules.filter(|rule| rule.function.branches && rule.applies_inside(&task.calls[..depth])) {
            forbidden.0 &= !subjects(task, rule).0;
        }
    }
    forbidden
}
