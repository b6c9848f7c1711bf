//! The owner's trace, which has the lines that its twins write of themselves.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result};

pub struct Trace(File);

impl Trace {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::options().append(true).create(true).mode(0o600).open(path);
        Ok(Self(file.with_context(|| format!("cannot open {} for the trace", path.display()))?))
    }

    /// A twin may say anything, but cannot spoil another's line, or take the file far past its limit.
    pub fn record(&self, lines: &[u8]) {
        if lines.ends_with(b"\n") && lines.len() <= wire::trace::LARGEST_BATCH {
            wire::trace::append(self.0.as_fd(), lines);
        }
    }
}
