//! Refusals, releases and stops. They are told and traced at home: a twin's travel back in its report.
//! They name secrets, calls and code, and never hold a value from the program's memory.

use serde_json::{Map, Value, json};
use wire::delta::{Note, Refusal, Report};
use wire::local::Release;

use crate::machine::signal::Info;
use crate::machine::sys;
use crate::spry::{self, Ask, Incident};
use crate::stderr::say;
use crate::study::Detail;
use crate::task::Task;

/// How many refusals and releases a twin keeps for home's trace during one visit.
const MOST_REPORTED: usize = 1024;
/// The same for the notes of `--study`.
const MOST_NOTES: usize = 1 << 14;

impl Task {
    /// Ends the process, because going on might leak.
    pub fn stop(&mut self, reason: &str) -> ! {
        if self.process.is_abroad() {
            self.process.journey.report.stop = reason.to_owned();
            self.go_home("stop".to_owned());
            sys::exit(crate::FAILURE);
        }
        let function = self.process.objects.describe(&self.stack());
        self.trace("stop", || json!({ "reason": reason, "function": function }));
        self.complain(Incident::Stop, "", &format!("stopped in {function}: {reason}"));
        sys::exit(crate::FAILURE)
    }

    /// Reports a refusal or a stop, and then what may help. `peer` is where it happened, unless that is home.
    fn complain(&mut self, kind: Incident, peer: &str, message: &str) {
        say(message);
        spry::notify(kind, peer, message);
        self.process.warn_of_unused_summaries();
        if self.process.study.detail == Detail::Offered {
            self.process.study.detail = Detail::Off;
            say("to learn more, add `--study --trace FILE`, and then run `spin explain FILE`");
        }
    }

    /// Tells the user why a system call failed.
    pub fn refuse(&mut self, call: &str, reason: String) {
        let refusal = Refusal { call: call.to_owned(), reason, stack: self.stack() };
        self.tell_of_refusal(&refusal, "", None);
        self.keep(Report { refusals: vec![refusal], ..Report::default() });
    }

    /// Says whether a release may be made, and reports it either way. Spry has logged it by now, if it is to.
    pub fn clear_release(&mut self, release: Release) -> bool {
        if release.secrets.iter().any(|secret| self.process.view.watched.contains(secret)) {
            let refusal = match spry::reply_to(Ask::Release(release.clone()), None) {
                Ok((reply, _)) => (reply.result < 0).then_some(reply.refusal),
                Err(error) if self.process.is_abroad() => self.abandon(&error),
                Err(error) => Some(format!("{error:#}")),
            };
            if let Some(reason) = refusal {
                self.refuse(&release.function, reason);
                return false;
            }
        }
        self.trace_release(&release, None);
        self.keep(Report { releases: vec![release], ..Report::default() });
        true
    }

    /// `epoch` is that of the move that brought word of it.
    fn tell_of_refusal(&mut self, Refusal { call, reason, stack }: &Refusal, peer: &str, epoch: Option<u64>) {
        let function = || self.process.objects.describe(stack);
        self.trace(
            "refuse",
            || json!({ "call": call, "reason": reason, "function": function(), "epoch": epoch }),
        );
        if !self.process.is_abroad() {
            self.complain(Incident::Refusal, peer, &format!("refused {call} in {}: {reason}", function()));
        }
    }

    fn trace_release(&self, Release { function, secrets, bytes }: &Release, epoch: Option<u64>) {
        self.trace(
            "release",
            || json!({ "function": function, "secrets": secrets, "bytes": bytes, "epoch": epoch }),
        );
    }

    /// In a twin, adds to what home will be told.
    fn keep(&mut self, report: Report) {
        if self.process.is_abroad() {
            let kept = &mut self.process.journey.report;
            kept.refusals.extend(report.refusals.into_iter().take(MOST_REPORTED - kept.refusals.len()));
            kept.releases.extend(report.releases.into_iter().take(MOST_REPORTED - kept.releases.len()));
            kept.notes.extend(report.notes.into_iter().take(MOST_NOTES - kept.notes.len()));
        }
    }

    /// Acts on a peer's report at home, or keeps it until the process gets there.
    pub fn take_report(&mut self, peer: &str, report: Report) {
        if self.process.is_abroad() {
            return self.keep(report);
        }
        if let Some(sequel) = report.sequel {
            self.follow_up(sequel);
        }
        for Note { event, fields, stack } in report.notes.iter().filter(|_| self.process.study.is_on()) {
            let mut fields: Map<String, Value> = serde_json::from_str(fields).unwrap_or_default();
            if !stack.is_empty() {
                fields.insert("function".to_owned(), self.process.objects.describe(stack).into());
            }
            self.trace(event, || fields.into());
        }
        let epoch = Some(self.process.journey.epoch);
        report.releases.iter().for_each(|release| self.trace_release(release, epoch));
        report.refusals.iter().for_each(|refusal| self.tell_of_refusal(refusal, peer, epoch));
        if !report.stop.is_empty() {
            self.stop(&report.stop);
        }
        if report.sent == libc::SIGPIPE {
            self.send_at_home(report.sent);
        }
        if let Some(wanted) = report.wanted {
            self.fetch_for_reader(wanted);
        }
        if let Some(fault) = report.fault.filter(|fault| (1..=64).contains(&fault.signal)) {
            self.fault(Info::new(fault.signal, fault.code, fault.address));
        }
    }
}
