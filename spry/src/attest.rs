//! An owner's signed statement about a file: `spry attest` and `spry verify`.

use std::io::{self, Read, Write};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use channel::PublicKey;
use serde_json::Value;

use crate::domain::{Domain, STEP, blocking};
use crate::operator::Target;
use crate::update::absolute;

const ATTESTATION: &str = "spry attestation 1";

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
        let request = format!("attest {}", serde_json::json!([self.path, self.nonce]));
        Ok(io::stdout().write_all(self.spry.ask::<String>(&request, 3 * STEP)?.as_bytes())?)
    }

    /// The running Spry's answer: a line of JSON, and a line with its signature.
    pub async fn answer(domain: &Domain, request: &str) -> Result<Value> {
        let ((path, nonce), root): ((String, String), _) =
            (serde_json::from_str(request)?, domain.root.clone());
        let mut facts = blocking("hashing the file", move || root.facts(&path)).await?;
        facts["nonce"] = nonce.into();
        facts["domain"] = domain.name.clone().into();
        facts["time"] = humantime::format_rfc3339_seconds(SystemTime::now()).to_string().into();
        let statement = facts.to_string();
        Ok(format!("{statement}\n{}\n", domain.key().sign(ATTESTATION, statement.as_bytes())).into())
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
        ensure!(
            self.signer.verifies(ATTESTATION, statement.as_bytes(), &signature.parse().ok().context(FORGED)?),
            FORGED
        );
        let facts: Value = serde_json::from_str(statement)?;
        ensure!(facts["path"] == self.path, "the statement is about another file; ask for a new one");
        ensure!(
            facts["nonce"] == self.nonce,
            "the statement has another nonce, so it may be old; ask for a new one"
        );
        Ok(writeln!(io::stdout(), "{facts:#}")?)
    }
}
