//! An owner's signed statement about a file: `spry attest` and `spry verify`.

use std::io::{self, Read, Write};

use anyhow::{Context, Result, ensure};
use channel::PublicKey;
use serde_json::Value;
use spry_common::STEP;

use super::sign::absolute;
use crate::daemon::admin::{ATTESTATION, Request, Target};

#[derive(clap::Args)]
pub struct Attest {
    /// The file, as programs name it
    #[arg(value_parser = absolute)]
    path: String,
    /// What the verifier chose, to know that the statement is fresh
    #[arg(long, value_name = "TEXT")]
    nonce: String,
    #[command(flatten)]
    spry: Target,
}

impl Attest {
    pub fn run(self) -> Result<()> {
        let request = Request::Attest { path: self.path, nonce: self.nonce };
        Ok(io::stdout().write_all(self.spry.ask::<String>(request, 3 * STEP)?.as_bytes())?)
    }
}

#[derive(clap::Args)]
pub struct Verify {
    /// The file that it should be about
    #[arg(value_parser = absolute)]
    path: String,
    /// What the owner was asked to include
    #[arg(long, value_name = "TEXT")]
    nonce: String,
    /// The owner's public key, as in the policy
    #[arg(long, value_name = "KEY")]
    signer: PublicKey,
}

impl Verify {
    pub fn run(self) -> Result<()> {
        const FORGED: &str =
            "this is not a statement that the key signed; ask its owner for one from `spry attest`";
        let text = io::read_to_string(io::stdin().take(1 << 20)).context(FORGED)?;
        let (statement, signature) = text.trim_end().split_once('\n').context(FORGED)?;
        let signature = signature.parse().ok().context(FORGED)?;
        ensure!(self.signer.verifies(ATTESTATION, statement.as_bytes(), &signature), FORGED);
        let facts: Value = serde_json::from_str(statement)?;
        ensure!(facts["path"] == self.path, "the statement is about another file; ask for a new one");
        let is_fresh = facts["nonce"] == self.nonce;
        ensure!(is_fresh, "the statement has another nonce, so it may be old; ask for a new one");
        Ok(writeln!(io::stdout(), "{facts:#}")?)
    }
}
