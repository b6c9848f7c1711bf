//! Refusals, releases and stops. They are told and traced at home: a twin's travel back in its report.
//! They name secrets, calls and code, and never hold a value from the program's memory.

use wire::local::Release;

use super::process;
use crate::events::{Event, announce};
use crate::guest::migration::report::{Refusal, Report};
use crate::guest::study::Detail;
use crate::guest::{Task, stack};
use crate::platform::{signal, sys};
use crate::spry::{self, Ask, Incident};
use crate::stderr::say;

/// How many refusals and releases a twin keeps for home's trace during one visit.
const MOST_REPORTED: usize = 1024;

/// At home: ends the process, because going on might leak.
pub fn stop(task: &mut Task, reason: &str) -> ! {
    let function = task.process.objects.describe(&stack::backtrace(task));
    announce(task, Event::Stop { reason, function: Some(&function) });
    complain(task, Incident::Stop, "", &format!("stopped in {function}: {reason}"));
    sys::exit(crate::FAILURE)
}

/// Reports a refusal or a stop, and then what may help. `peer` is where it happened, unless that is home.
fn complain(task: &mut Task, kind: Incident, peer: &str, message: &str) {
    say(message);
    spry::notify(kind, peer, message);
    task.process.stand_ins.tripwire.has_other_cause = true;
    task.process.warn_of_unused_summaries();
    // A study explains only process visits.
    if task.process.study.detail == Detail::Offered && task.process.stand_ins.tripwire.refusal.is_none() {
        task.process.study.detail = Detail::Off;
        say("to learn more, add `--study --trace FILE`, and then run `spin explain FILE`");
    }
}

/// Tells the user why a system call failed.
pub fn refuse(task: &mut Task, call: &str, reason: impl Into<String>) {
    let refusal = Refusal { call: call.to_owned(), reason: reason.into(), stack: stack::backtrace(task) };
    tell_of_refusal(task, &refusal, "", None);
    keep(task, refusal, |report| &mut report.refusals);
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
    announce(task, Event::Release { release: &release, epoch: None });
    keep(task, release, |report| &mut report.releases);
    true
}

/// `epoch` is that of the move that brought word of it.
fn tell_of_refusal(task: &mut Task, refusal: &Refusal, peer: &str, epoch: Option<u64>) {
    announce(task, Event::Refusal { refusal, epoch });
    if !task.process.is_abroad() {
        let Refusal { call, reason, stack } = refusal;
        let function = task.process.objects.describe(stack);
        complain(task, Incident::Refusal, peer, &format!("refused {call} in {function}: {reason}"));
    }
}

/// In a twin, adds to what home will be told.
fn keep<T>(task: &mut Task, item: T, list: fn(&mut Report) -> &mut Vec<T>) {
    let kept = task.process.role.if_twin().map(|twin| list(&mut twin.report));
    if let Some(kept) = kept.filter(|kept| kept.len() < MOST_REPORTED) {
        kept.push(item);
    }
}

/// At home: tells of the releases and refusals that a twin has reported, and of its notes under `--study`.
pub fn tell_of_report(task: &mut Task, peer: &str, report: &Report) {
    report.notes.iter().for_each(|note| announce(task, Event::Note(note)));
    let epoch = Some(task.process.migration.epoch);
    report.releases.iter().for_each(|release| announce(task, Event::Release { release, epoch }));
    report.refusals.iter().for_each(|refusal| tell_of_refusal(task, refusal, peer, epoch));
}

pub fn die(task: &mut Task, signal: i32) -> ! {
    task.open_robust_locks();
    announce(task, Event::Exit(128 + signal));
    signal::take_default_action(signal);
    // Only the first process of a PID namespace survives that.
    sys::exit(128 + signal)
}
