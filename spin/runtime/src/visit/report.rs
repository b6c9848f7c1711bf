//! Refusals, releases and stops. They are told and traced at home: a twin's travel back in its report.
//! They name secrets, calls and code, and never hold a value from the program's memory.

use serde_json::json;
use wire::delta::{Refusal, Report};
use wire::local::Release;

use super::process;
use crate::guest::Task;
use crate::guest::study::Detail;
use crate::platform::{signal, sys};
use crate::spry::{self, Ask, Incident};
use crate::stderr::say;
use crate::{study, trace};

/// How many refusals and releases a twin keeps for home's trace during one visit.
const MOST_REPORTED: usize = 1024;

/// Ends the process, because going on might leak.
pub fn stop(task: &mut Task, reason: &str) -> ! {
    if task.process.is_abroad() {
        task.process.migration.report.stop = reason.to_owned();
        process::go_home(task, "stop".to_owned());
        sys::exit(crate::FAILURE);
    }
    let function = task.process.objects.describe(&trace::backtrace(task));
    trace::event(task, "stop", || json!({ "reason": reason, "function": function }));
    complain(task, Incident::Stop, "", &format!("stopped in {function}: {reason}"));
    sys::exit(crate::FAILURE)
}

/// Reports a refusal or a stop, and then what may help. `peer` is where it happened, unless that is home.
fn complain(task: &mut Task, kind: Incident, peer: &str, message: &str) {
    say(message);
    spry::notify(kind, peer, message);
    task.process.warn_of_unused_summaries();
    if task.process.study.detail == Detail::Offered {
        task.process.study.detail = Detail::Off;
        say("to learn more, add `--study --trace FILE`, and then run `spin explain FILE`");
    }
}

/// Tells the user why a system call failed.
pub fn refuse(task: &mut Task, call: &str, reason: String) {
    let refusal = Refusal { call: call.to_owned(), reason, stack: trace::backtrace(task) };
    tell_of_refusal(task, &refusal, "", None);
    keep(task, Report { refusals: vec![refusal], ..Report::default() });
}

/// Says whether a release may be made, and reports it either way. Spry has logged it by now, if it is to.
pub fn clear_release(task: &mut Task, release: Release) -> bool {
    if release.secrets.iter().any(|secret| task.process.view.watched.contains(secret)) {
        let refusal = match spry::reply_to(Ask::Release(release.clone()), None) {
            Ok((reply, _)) => (reply.result < 0).then_some(reply.refusal),
            Err(error) if task.process.is_abroad() => process::abandon(task, &error),
            Err(error) => Some(format!("{error:#}")),
        };
        if let Some(reason) = refusal {
            refuse(task, &release.function, reason);
            return false;
        }
    }
    trace_release(task, &release, None);
    keep(task, Report { releases: vec![release], ..Report::default() });
    true
}

/// `epoch` is that of the move that brought word of it.
fn tell_of_refusal(
    task: &mut Task,
    Refusal { call, reason, stack }: &Refusal,
    peer: &str,
    epoch: Option<u64>,
) {
    let function = || task.process.objects.describe(stack);
    trace::event(
        task,
        "refuse",
        || json!({ "call": call, "reason": reason, "function": function(), "epoch": epoch }),
    );
    if !task.process.is_abroad() {
        complain(task, Incident::Refusal, peer, &format!("refused {call} in {}: {reason}", function()));
    }
}

fn trace_release(task: &Task, Release { function, secrets, bytes }: &Release, epoch: Option<u64>) {
    trace::event(
        task,
        "release",
        || json!({ "function": function, "secrets": secrets, "bytes": bytes, "epoch": epoch }),
    );
}

/// In a twin, adds to what home will be told.
fn keep(task: &mut Task, report: Report) {
    if task.process.is_abroad() {
        let kept = &mut task.process.migration.report;
        kept.refusals.extend(report.refusals.into_iter().take(MOST_REPORTED - kept.refusals.len()));
        kept.releases.extend(report.releases.into_iter().take(MOST_REPORTED - kept.releases.len()));
    }
}

/// At home: tells of the releases and refusals that a twin has reported, and of its notes under `--study`.
pub fn tell_of_report(task: &mut Task, peer: &str, report: &Report) {
    report.notes.iter().for_each(|note| study::trace_note(task, note));
    let epoch = Some(task.process.migration.epoch);
    report.releases.iter().for_each(|release| trace_release(task, release, epoch));
    report.refusals.iter().for_each(|refusal| tell_of_refusal(task, refusal, peer, epoch));
}

pub fn die(task: &mut Task, signal: i32) -> ! {
    task.open_robust_locks();
    trace::exit(task, 128 + signal);
    signal::take_default_action(signal);
    // Only the first process of a PID namespace survives that.
    sys::exit(128 + signal)
}
