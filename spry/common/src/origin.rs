//! Where the policy and the key are read from, at the start and at each reload.

use std::fs::File;
use std::path::PathBuf;

use anyhow::{Result, anyhow};

/// What `spry serve` reads again at a reload.
#[derive(Clone, clap::Args)]
pub struct Origin {
    /// The policy
    #[arg(long, value_name = "FILE", default_value = "/etc/spry/policy.yaml")]
    pub policy: PathBuf,
    /// This host's private key, from `spry keygen`
    #[arg(long, value_name = "FILE", default_value = "/etc/spry/key")]
    pub key: PathBuf,
}

impl Origin {
    pub fn open_key(&self) -> Result<File> {
        let path = self.key.display();
        File::open(&self.key)
            .map_err(|error| anyhow!("{path}: {error}; make a key with `spry keygen`, or name it with --key"))
    }
}
