//! How home sees an [errand](crate::syscall::errand) through. Its thread acts for the twin's, and none of the program runs.

use std::time::{Duration, Instant};

use wire::delta::Errand;

use super::home::{admit, follow_report, take_continuation};
use super::shared;
use crate::events::{Event, announce};
use crate::guest::action::{Continuation, stop};
use crate::guest::migration::OnErrand;
use crate::guest::migration::report::Report;
use crate::guest::{Action, Step, Task};
use crate::platform::signal::{self, Set};
use crate::syscall::errand::home::{self as errand, Nature};
use crate::visit::{self, Served};
use crate::{signals, syscall};

/// How long the errands of one visit may wait while they hold up other threads or a handler.
const PATIENCE: Duration = Duration::from_secs(10);

/// The errands of one visit.
pub struct Errands {
    pub peer: String,
    /// What is to be done at the twin's next message, for whatever home last sent it.
    pub then: Continuation,
    pub waited: Duration,
}

impl Errands {
    pub fn serve(&mut self, task: &mut Task, mut errand: Errand, report: Report) -> Served {
        task.process.migration.errand =
            Some(OnErrand { peer: self.peer.clone(), stack: std::mem::take(&mut errand.stack) });
        let served = self.see_through(task, errand, report).unwrap_or_else(|action| match action {
            Action::Stop(reason) => visit::stop(task, &reason),
            _ => visit::stop(task, &self.obstacle("a third domain")),
        });
        task.process.migration.errand = None;
        served
    }

    fn obstacle(&self, need: &str) -> String {
        format!(
            "the call has branched on a secret in {}, and so cannot leave for {need}; {}",
            self.peer,
            visit::REMEDY
        )
    }

    fn see_through(&mut self, task: &mut Task, mut asked: Errand, report: Report) -> Step<Served> {
        if report.stop.is_some() {
            return follow_report(task, &self.peer, report).and(stop("a twin has stopped"));
        }
        if let Some(access) = asked.shared.take() {
            // What sent the process there takes a new place for a sign of progress.
            task.cpu.rip = 0;
            self.catch_up(task, "shared memory", report)?;
            let served = shared::serve(&task.process.memory, access);
            return served.map(Served::Made).or_else(|_| stop(self.obstacle("this use of shared memory")));
        }
        let area = errand::begin(task, &asked)?;
        let mut step = self.catch_up(task, syscall::call_name(task), report);
        let resolution = loop {
            step = match step {
                Ok(()) if errand::has_ended(task) => break None,
                Ok(()) => self.attempt(task),
                Err(Action::Block(stall)) => self.wait_for(task, |task| syscall::resume_call(task, stall)),
                Err(Action::Visit(visit)) if visit.to == self.peer && visit.resolution.is_some() => {
                    self.then = visit.then;
                    break visit.resolution;
                }
                Err(action) => return Err(action),
            }
        };
        let Some(answer) = errand::end(task, area) else { return stop(self.obstacle("a secret of home's")) };
        // The call may have read a private key.
        admit(task, &self.peer)?;
        Ok(resolution.map_or(Served::Made(answer), Served::Resolved))
    }

    /// Does what would have been done if the process had come home.
    fn catch_up(&mut self, task: &mut Task, call: &str, report: Report) -> Step {
        announce(task, Event::Errand { call, peer: &self.peer });
        take_continuation(&mut self.then)(task, Ok(()))?;
        follow_report(task, &self.peer, report)
    }

    fn attempt(&mut self, task: &mut Task) -> Step {
        match errand::nature(task) {
            Nature::IsAboutMask => {
                signals::without_handlers(task, |_| Ok(())).and_then(|()| errand::attempt(task))
            }
            Nature::SendsSignal => self.send_signal(task),
            Nature::MayWait => self.wait_for(task, errand::attempt),
            Nature::IsBrief => signals::without_handlers(task, errand::attempt),
        }
    }

    /// A program may count on a signal that it sends itself being handled at once.
    fn send_signal(&self, task: &mut Task) -> Step {
        let awaited = task.handlers().handled() & !task.signals.mask;
        signals::without_handlers(task, |task| {
            let earlier = signal::pending();
            errand::attempt(task)?;
            let is_for_itself = signal::pending() & !earlier & awaited != Set::default();
            if is_for_itself {
                stop(self.obstacle("the handler of a signal that it has raised"))
            } else {
                Ok(())
            }
        })
    }

    /// A call may be waiting for another thread or a handler to run, and neither can. Otherwise it may wait as long as it likes.
    fn wait_for(&mut self, task: &mut Task, call: impl FnOnce(&mut Task) -> Step) -> Step {
        let mask = task.signals.mask;
        let awaited = task.handlers().handled() & !mask;
        signals::without_handlers(task, |task| {
            let holds_up = task.process.is_threaded() || signal::pending() & awaited != Set::default();
            if !holds_up && (awaited == Set::default() || !errand::can_be_cut_short(task)) {
                // If a signal comes, the call starts again.
                signal::block(mask & !Set::RESERVED);
                return call(task);
            }
            let (left, since) = (PATIENCE.saturating_sub(self.waited), Instant::now());
            let step = signal::with_alarm(left.as_secs() + 1, || call(task));
            if since.elapsed() >= left {
                return stop(
                    self.obstacle("a thread or a handler, though its system calls have waited for 10 s"),
                );
            }
            self.waited += if holds_up { since.elapsed() } else { Duration::ZERO };
            step
        })
    }
}
