//! Spin's messages, on the program's standard error, wherever that now leads.

use crate::platform::{descriptors, sys};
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

/// For a panic. Spry is not told, since the panic may have come in the middle of a message to it.
pub fn internal_error(panic: &std::panic::PanicHookInfo) {
    let place = panic.location().map(ToString::to_string).unwrap_or_default();
    say(&format!("internal error at {place}: {}", panic.payload_as_str().unwrap_or_default()));
    sys::exit(crate::FAILURE)
}
