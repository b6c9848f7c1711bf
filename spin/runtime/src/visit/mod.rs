//! Visits to a peer: by a `call`, or by moving the `process`. `report` has the refusals and stops, which a twin takes home.

mod call;
mod process;
mod report;
mod suspend;

pub use self::call::{
    arms_tripwire, at_binding, inherit_credentials, isolate_copy_by, note_tripwire_users, tripwire_reason,
    warn_of_stand_in,
};
pub use self::process::{
    REMEDY, Served, abandon, ask_home_for, bytes_cause, cannot_leave, check_strays, clear_to_leave,
    fetch_for_reader, fetch_withheld, give_up_visit, go_home, heap_cause, inherit_twins, miss_lost_bytes,
    prepare_fork, report_outage, seek_bytes, seek_heap, send_errand, settle_visit, stop_in_place, visit_peer,
    withheld_places,
};
pub use self::report::{clear_release, die, refuse, stop, tell_of_report};
pub use self::suspend::{at_suspendable, forget_socket, line_for, mutes, step_aside};
