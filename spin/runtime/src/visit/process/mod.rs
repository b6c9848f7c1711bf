//! Moving the process between home and its twins.
//!
//! Exactly one copy runs. The one that leaves first *redacts* itself: it takes every labelled byte
//! out of its memory and registers. Only then does it look at what has changed, so no bug in
//! comparing or copying pages can send a secret. The one that arrives applies the changes and puts
//! back the labelled bytes that it holds; the rest stay holes.

mod confinement;
mod delta;
mod destination;
mod errand;
mod failure;
mod fork;
mod home;
mod plant;
mod redact;
mod resident;
mod twin;
mod vet;
mod withheld;

use wire::local::Failure;

pub use self::confinement::{
    REMEDY, cannot_leave, check_strays, clear_to_leave, give_up_visit, settle_visit, stop_in_place,
};
pub use self::destination::{bytes_cause, fetch_for_reader, heap_cause, seek_bytes, seek_heap};
pub use self::errand::{Served, send_errand};
pub use self::failure::{end_outage, miss_lost_bytes, report_outage};
pub use self::fork::{inherit_twins, prepare_fork};
pub use self::home::visit_peer;
pub use self::twin::{ask_home_for, go_home};
pub use self::withheld::{fetch_withheld, withheld_places};
use crate::events::{Event, announce};
use crate::guest::Task;
use crate::platform::sys;
use crate::spry::{self, Ask};
use crate::stderr;

/// Ends a process whose state or whose Spry is lost.
pub fn abandon(task: &mut Task, error: &anyhow::Error) -> ! {
    let message = format!("{error:#}");
    if task.process.is_abroad() {
        let _ = spry::tell(Ask::Stop(Failure { message }), None);
        sys::exit(crate::FAILURE);
    }
    announce(task, Event::Stop { reason: &message, function: None });
    stderr::fatal(&message)
}
