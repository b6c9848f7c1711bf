//! `spry sign`, which makes a signed update to a guarded file.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use spry_common::update::{MAX_UPDATE, UPDATE, claim};

use crate::identity::read_key;

#[derive(clap::Args)]
pub struct Sign {
    /// The file that it is to replace, as programs name it
    #[arg(value_parser = absolute)]
    path: String,
    /// It cannot replace a higher one
    #[arg(long, value_name = "NUMBER")]
    version: u64,
    /// The publisher's private key, from `spry keygen`
    #[arg(long, value_name = "FILE")]
    key: PathBuf,
}

impl Sign {
    pub fn run(self) -> Result<()> {
        let key = File::open(&self.key).map_err(Into::into).and_then(read_key);
        let key = key.context(self.key.display().to_string())?;
        let mut content = Vec::new();
        io::stdin().take(MAX_UPDATE + 1).read_to_end(&mut content)?;
        ensure!(content.len() as u64 <= MAX_UPDATE, "an update may have up to {} MiB", MAX_UPDATE >> 20);
        let signature = key.sign(UPDATE, &claim(self.version, &content, self.path.as_bytes()));
        writeln!(io::stdout(), "{UPDATE} {} {signature}", self.version)?;
        Ok(io::stdout().write_all(&content).and_then(|()| io::stdout().flush())?)
    }
}

pub fn absolute(path: &str) -> Result<String, &'static str> {
    if path.starts_with('/') { Ok(path.to_owned()) } else { Err("give an absolute path") }
}
