//! The owner's trace, which has the lines that its twins write of themselves.

use std::fs::File;
use std::os::fd::AsFd;

pub struct Trace(pub File);

impl Trace {
    /// A twin may say anything, but cannot spoil another's line, or take the file far past its limit.
    pub fn record(&self, lines: &[u8]) {
        if lines.ends_with(b"\n") && lines.len() <= wire::trace::LARGEST_BATCH {
            wire::trace::append(self.0.as_fd(), lines);
        }
    }
}
