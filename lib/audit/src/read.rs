//! Listing and verifying a log, which may be growing meanwhile.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use channel::PublicKey;

use crate::line::{Signed, hash};
use crate::{Entry, HEAD, Head, Heading, LOG, VERSION};

/// What is known of a log in which nothing is wrong.
#[derive(Debug, PartialEq)]
pub struct Verified {
    pub signer: PublicKey,
    pub entries: u64,
    /// How many of them a head vouches for. Any that followed those could have been cut off unseen.
    pub vouched: u64,
    /// The length of an unfinished line at the end.
    pub torn: usize,
}

/// Every entry, unverified.
pub fn entries(dir: &Path) -> Result<impl Iterator<Item = Result<Entry>>> {
    let (_, _, lines) = open(dir)?;
    let whole = lines.take_while(|line| !line.as_ref().is_ok_and(|line| is_torn(line)));
    Ok(whole.zip(2..).map(|(line, number): (_, u64)| {
        serde_json::from_slice(&line?).ok().with_context(|| format!("line {number} is not an entry"))
    }))
}

/// Checks the whole log against its head, and against any copy of an earlier head that has been `kept`.
pub fn verify(dir: &Path, expected: Option<PublicKey>, kept: Option<&Path>) -> Result<Verified> {
    // A head is never ahead of a log that is read after it.
    let own = dir.join(HEAD);
    let heads = Vec::from_iter([&*own].into_iter().chain(kept).map(|path| (path, fs::read(path))));
    let (heading, signer, lines) = open(dir)?;
    if let Some(expected) = expected.filter(|&expected| expected != signer) {
        bail!("it is signed by {signer}, not {expected}");
    }
    ensure!(Heading::check(&heading, &signer).is_some(), "its heading has been altered");
    let heads = heads.into_iter().map(|(path, line)| Ok((path, head(path, line, &signer)?)));
    let heads = heads.collect::<Result<Vec<_>>>()?;
    let fits_heads =
        |tip: &Head| match heads.iter().find(|(_, head)| head.entries == tip.entries && head != tip) {
            Some((path, _)) => bail!("{} is of another log, or this one was rolled back", path.display()),
            None => Ok(()),
        };

    let (mut tip, mut torn) = (Head { entries: 0, hash: hash(&heading) }, 0);
    fits_heads(&tip)?;
    for line in lines {
        let (line, due) = (line?, tip.entries + 1);
        if is_torn(&line) {
            torn = line.len();
            break;
        }
        let entry = Entry::check(&line, &signer).with_context(|| format!("entry {due} has been altered"))?;
        ensure!(
            entry.number == due,
            "entry {due} is missing or out of order: entry {} is in its place",
            entry.number
        );
        ensure!(
            entry.previous == tip.hash,
            "entry {due} does not follow the line before it: one is from another log"
        );
        tip = Head { entries: due, hash: hash(&line) };
        fits_heads(&tip)?;
    }
    let vouched = heads.iter().map(|(_, head)| head.entries).max().unwrap_or_default();
    reaches(tip.entries, vouched)?;
    Ok(Verified { signer, entries: tip.entries, vouched, torn })
}

pub(crate) fn reaches(entries: u64, vouched: u64) -> Result<()> {
    ensure!(entries >= vouched, "its end has been cut off: it has {entries} entries, and once had {vouched}");
    Ok(())
}

pub(crate) fn head(path: &Path, line: io::Result<Vec<u8>>, signer: &PublicKey) -> Result<Head> {
    let line = line.with_context(|| format!("cannot read {}", path.display()))?;
    Head::check(&line, signer)
        .with_context(|| format!("{} is not a head that {signer} signed", path.display()))
}

fn is_torn(line: &[u8]) -> bool {
    !line.ends_with(b"\n")
}

/// The heading, the key that it claims, and the other lines, each with its newline.
pub(crate) fn open(
    dir: &Path,
) -> Result<(Vec<u8>, PublicKey, impl Iterator<Item = io::Result<Vec<u8>>> + use<>)> {
    let path = dir.join(LOG);
    let mut file =
        BufReader::new(File::open(&path).with_context(|| format!("cannot read {}", path.display()))?);
    let mut lines = std::iter::from_fn(move || {
        let mut line = Vec::new();
        file.read_until(b'\n', &mut line).map(|length| (length > 0).then_some(line)).transpose()
    });
    let heading = lines.next().transpose()?.unwrap_or_default();
    let fields: serde_json::Value = serde_json::from_slice(&heading).unwrap_or_default();
    if let Some(version) = fields["version"].as_u64().filter(|&version| version != u64::from(VERSION)) {
        bail!("it has format version {version}, and this Spry reads version {VERSION}");
    }
    let signer = fields["key"].as_str().and_then(|key| key.parse().ok()).context("it has no heading")?;
    Ok((heading, signer, lines))
}
