//! The record of all that peers have told this domain.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result};

/// A file of `wire::frame` frames, each a `wire::peer::Envelope` exactly as it was decrypted.
pub struct Capture(File);

impl Capture {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::options().append(true).create(true).mode(0o600).open(path);
        Ok(Self(file.with_context(|| format!("cannot open {} for the capture", path.display()))?))
    }

    pub fn record(&self, message: &[u8]) -> Result<()> {
        let frame = [&u32::try_from(message.len())?.to_le_bytes(), message].concat();
        (&self.0).write_all(&frame).context("cannot write the capture")
    }
}
