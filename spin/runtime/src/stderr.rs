//! Spin's messages, on the program's standard error, wherever that now leads.

use crate::machine::{descriptors, sys};
use crate::spry::{self, Incident};

pub fn say(message: &str) {
    wire::trace::write_within_limit(descriptors::program(2), format!("spin: {message}\n").as_bytes());
}

/// At home. Spry logs it too, since a daemon's standard error often leads nowhere.
pub fn fatal(message: &str) -> ! {
    say(message);
    spry::notify(Incident::Stop, "", message);
    sys::exit(crate::FAILURE)
}
