//! Going on when a peer cannot be visited.
//!
//! A visit counts only once its result has arrived. Until then home can take back what it redacted and stand
//! where it stood, unless it has consented to something that cannot be undone.

use anyhow::{Context, Result, anyhow};
use serde_json::json;
use wire::delta::Delta;
use wire::local::setback::Next;

use crate::spry::Setback;
use crate::stderr;
use crate::task::Task;

/// Before a domain's name, as the holder of bytes that it has lost.
pub const LOST: &str = "lost by ";
/// How many visits to one domain may come to nothing in a row.
const ATTEMPTS: u32 = 4;

/// The process is at home, as it was before it set out.
pub enum Missed {
    /// Whatever needed the visit is to be done again.
    Again,
    /// Cause and remedy.
    Down(String),
}

impl Task {
    /// Undoes `depart`.
    pub(super) fn turn_back(&mut self, to: &str, delta: Delta, error: &anyhow::Error) -> Result<()> {
        let is_lost = error.downcast_ref::<Setback>().is_some_and(|setback| setback.next == Next::Forget);
        let (process, mut labelling) = (&mut *self.process, delta.labelling.unwrap_or_default());
        for class in labelling.classes.iter_mut().filter(|class| class.holder == to) {
            if class.parcel.is_empty() && is_lost {
                class.holder = format!("{LOST}{to}");
            } else if !class.parcel.is_empty() && class.sealer.is_empty() {
                class.holder = process.view.domain.clone();
            }
        }
        if is_lost {
            process.journey.receipts.remove(to);
        }
        process.journey.others.remove(to);
        process.journey.report = delta.report.unwrap_or_default();
        // The thread's own registers were never redacted: the delta has a copy.
        process.refill(labelling, &mut self.cpu.flatten())?;
        let thread = delta.thread.context("the registers are missing")?;
        (self.calls, self.studied) = (thread.calls, thread.studied);
        Ok(())
    }

    /// Decides what comes of an error on the way to a peer. Any but a setback ends the process.
    pub fn missed(&mut self, to: &str, error: &anyhow::Error) -> Missed {
        let Some(Setback { next, reason }) = error.downcast_ref() else { self.abandon(error) };
        let attempts = self.process.journey.attempts.entry(to.to_owned()).or_default();
        *attempts += 1;
        match next {
            Next::Retry | Next::Forget if *attempts < ATTEMPTS => Missed::Again,
            Next::Retry | Next::Forget | Next::Fail => {
                *attempts = 0;
                Missed::Down(reason.clone())
            }
            Next::Stop => self.abandon(&anyhow!("the visit to {to} failed: {reason}")),
        }
    }

    /// Says why a call fails, unless the last message said the same. An outage would otherwise flood the log.
    pub fn report_outage(&mut self, call: &str, peer: &str, reason: String) {
        self.trace("fault", || json!({ "call": call, "peer": peer, "reason": reason }));
        if self.process.journey.outages.get(peer) != Some(&reason) {
            stderr::say(&format!("{call} fails without {peer}: {reason}"));
            self.process.journey.outages.insert(peer.to_owned(), reason);
        }
    }
}
