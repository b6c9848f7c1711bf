//! `spry audit`. It only reads files, so it needs no daemon and no private key.

use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use audit::Verified;
use channel::PublicKey;

use crate::state;

#[derive(clap::Args)]
pub struct Listing {
    /// The state directory of the Spry that keeps the log
    #[arg(long, value_name = "DIR", default_value_os_t = state::default_dir())]
    state: PathBuf,
    /// A log that has been moved out of its state directory
    #[arg(long, value_name = "DIR", conflicts_with = "state")]
    log: Option<PathBuf>,
    /// Check that no entry is altered, missing or out of order, instead of listing them
    #[arg(long)]
    verify: bool,
    /// The public key that must have signed it, as the policy has it
    #[arg(long, value_name = "KEY", requires = "verify")]
    signer: Option<PublicKey>,
    /// An earlier copy of the log's `head` file, which the log must still agree with
    #[arg(long, value_name = "FILE", requires = "verify")]
    head: Option<PathBuf>,
}

impl Listing {
    pub fn run(self) -> Result<()> {
        let dir = self.log.clone().unwrap_or_else(|| self.state.join(state::AUDIT));
        ensure!(
            dir.try_exists().unwrap_or(true),
            "there is no audit log at {}; check --state, and that the domain has `audit: on`",
            dir.display()
        );
        let mut out = BufWriter::new(io::stdout().lock());
        let printed = if self.verify { self.verify(&dir, &mut out) } else { list(&dir, &mut out) };
        match printed.and_then(|()| Ok(out.flush()?)) {
            Err(error) if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe) => {
                Ok(())
            }
            other => other.with_context(|| format!("the audit log at {}", dir.display())),
        }
    }

    fn verify(&self, dir: &Path, out: &mut impl Write) -> Result<()> {
        let Verified { signer, entries, vouched, torn } =
            audit::verify(dir, self.signer, self.head.as_deref())?;
        writeln!(out, "{entries} entries are intact and in order, signed by {signer}")?;
        if self.signer.is_none() {
            writeln!(
                out,
                "note: the log itself names that key; compare it with the policy, or give --signer"
            )?;
        }
        if vouched < entries {
            writeln!(
                out,
                "note: no head vouches yet for those after entry {vouched}, so their end could have been cut off"
            )?;
        }
        if torn > 0 {
            writeln!(out, "note: it ends in {torn} bytes of an unfinished write, as a crash leaves")?;
        }
        Ok(())
    }
}

fn list(dir: &Path, out: &mut impl Write) -> Result<()> {
    audit::entries(dir)?.try_for_each(|entry| Ok(writeln!(out, "{}", entry?)?))
}
