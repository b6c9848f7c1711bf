//! How home sees an [errand](crate::syscall::errand) through. Its thread acts for the twin's, and none of the program runs.

use std::time::{Duration, Instant};

use wire::delta::Errand;

use super::home::{admit, follow_report, take_continuation};
use super::shared;
use crate::events::{Event, announce};
use crate::guest::action::{Continuation, stop};
use crate::guest::migration::report::Report;
use crate::guest::{Action, Step, Task};
use crate::platform::signal;
use crate::syscall::errand::home as errand;
use crate::visit::{self, Served};
use crate::{signals, syscall};

/// How long the errands of one visit may wait, if the process has other threads. They may be waiting for one of those.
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
        task.process.migration.errand = Some(std::mem::take(&mut errand.stack));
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
                Err(Action::Block(stall)) => {
                    signals::without_handlers(task, |task| syscall::resume_call(task, stall))
                }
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
        let ((may_wait, is_about_mask), since) = (errand::nature(task), Instant::now());
        if is_about_mask {
            return signals::without_handlers(task, |_| Ok(())).and_then(|()| errand::attempt(task));
        } else if !may_wait || !task.process.is_threaded() {
            return signals::without_handlers(task, errand::attempt);
        }
        let Some(left) = PATIENCE.checked_sub(self.waited) else {
            return stop(self.obstacle("the other threads, though its system calls have waited for 10 s"));
        };
        let step =
            signal::with_alarm(left.as_secs() + 1, || signals::without_handlers(task, errand::attempt));
        self.waited += since.elapsed();
        step
    }
}
