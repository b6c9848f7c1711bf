//! The record of all that peers have told this domain.

use std::fs::File;
use std::io::Write;

use anyhow::{Context, Result};

/// A file of `wire::frame` frames, each a `wire::peer::Envelope` exactly as it was decrypted.
pub struct Capture(pub File);

impl Capture {
    pub fn record(&self, message: &[u8]) -> Result<()> {
        let frame = [&u32::try_from(message.len())?.to_le_bytes(), message].concat();
        (&self.0).write_all(&frame).context("cannot write the capture")
    }
}
