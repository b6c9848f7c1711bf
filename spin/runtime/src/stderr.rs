//! Spin's messages, on the program's standard error, wherever that now leads.

use crate::machine::{descriptors, sys};

pub fn say(message: &str) {
    wire::trace::write_within_limit(descriptors::program(2), format!("spin: {message}\n").as_bytes());
}

pub fn fatal(message: &str) -> ! {
    say(message);
    sys::exit(crate::FAILURE)
}
