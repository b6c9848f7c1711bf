//! A publisher's signed update to a guarded file, and `spry sign`, which makes one.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use channel::{Blake2b, PublicKey, Signature};

use crate::identity::read_key;

/// The root process holds an update in memory.
pub const MAX_UPDATE: u64 = 64 << 20;
/// The signature's purpose, which an update starts with.
const UPDATE: &str = "spry update 1";

/// A line with `UPDATE`, the version and the signature, and then the content.
pub struct Update<'a> {
    pub version: u64,
    pub content: &'a [u8],
    signature: Signature,
}

impl<'a> Update<'a> {
    pub fn decode(bytes: &'a [u8]) -> Option<Self> {
        let (line, content) = bytes.split_at(bytes.iter().take(256).position(|&byte| byte == b'\n')? + 1);
        let (version, signature) = str::from_utf8(line).ok()?.strip_prefix(UPDATE)?.trim().split_once(' ')?;
        Some(Self { version: version.parse().ok()?, content, signature: signature.parse().ok()? })
    }

    pub fn is_signed(&self, key: PublicKey, path: &[u8]) -> bool {
        key.verifies(UPDATE, &claim(self.version, self.content, path), &self.signature)
    }
}

fn claim(version: u64, content: &[u8], path: &[u8]) -> Vec<u8> {
    let mut hash = Blake2b::<32>::default();
    hash.update(content);
    [&version.to_le_bytes()[..], &hash.finish(), &policy::normalise(path)].concat()
}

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
        let key = File::open(&self.key)
            .map_err(Into::into)
            .and_then(read_key)
            .context(self.key.display().to_string())?;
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
