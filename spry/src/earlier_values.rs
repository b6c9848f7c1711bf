//! The file that keeps the fingerprints of secret files from one Spry to the next.
//!
//! A fingerprint lets its holder test guesses, so the list is sealed under a key that is derived from the domain's. The file
//! is `VERSION`, the domain's public key, and the sealed list.

use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use channel::{PublicKey, SecretKey, rest};
use spry_common::protocol::Value;

use crate::state;

const VERSION: &[u8] = b"spry values 1\n";

pub struct EarlierValues {
    pub path: PathBuf,
    pub key: SecretKey,
}

impl EarlierValues {
    pub fn load(&self) -> Result<Vec<Value>> {
        let bytes = match fs::read(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            read => read?,
        };
        const DAMAGED: &str = "it is damaged, or from a later release";
        let (&public, sealed) =
            bytes.strip_prefix(VERSION).and_then(<[u8]>::split_first_chunk).context(DAMAGED)?;
        let list = rest::Key::derive(&self.key, VERSION).unlock(&[], sealed);
        ensure!(
            list.is_some() || PublicKey(public) == self.key.public(),
            "it is sealed under another key, so start Spry with the old key and change that by a reload"
        );
        list.and_then(|list| postcard::from_bytes(&list).ok()).context(DAMAGED)
    }

    pub fn save(&self, values: &[Value]) -> Result<()> {
        let sealed = rest::Key::derive(&self.key, VERSION).lock(&[], &postcard::to_stdvec(values)?);
        state::replace(&self.path, &[VERSION, &self.key.public().0, &sealed].concat())
    }
}

#[cfg(test)]
mod tests {
    use fingerprint::Index;

    use super::*;

    const SAMPLE: &[u8] = include_bytes!("../tests/samples/values-1");

    fn load(bytes: &[u8], key: &str) -> Result<Vec<Value>> {
        let file = tempfile::NamedTempFile::new()?;
        fs::write(&file, bytes)?;
        EarlierValues { path: file.path().into(), key: key.parse()? }.load()
    }

    #[test]
    fn the_first_version_finds_its_copies_but_only_whole_and_with_its_key() {
        let key = "AQIDBAUGBwgJCgsMDQ4PEBESExQVFhcYGRobHB0eHyA=";
        let values = load(SAMPLE, key).unwrap();
        let index = Index::new(values.iter().map(|value| &value.print));
        let texts = ["It is not.", "It is correct-horse.", "mysql -psunshine", "c3Vuc2hpbmU=", "sunshine"];
        assert_eq!(texts.map(|it| index.find(it.as_bytes())), [None, Some(0), Some(1), Some(1), Some(1)]);
        assert_eq!(values[0].name, "/srv/token");
        assert!(
            load(SAMPLE, &key.replace("AQID", "AAAA"))
                .is_err_and(|it| it.to_string().contains("another key"))
        );
        // The public key only tells damage from a change of key.
        for at in (0..SAMPLE.len()).filter(|at| !(VERSION.len()..VERSION.len() + 32).contains(at)) {
            let mut damaged = SAMPLE.to_vec();
            damaged[at] ^= 1;
            assert!(load(&damaged, key).is_err() && load(&SAMPLE[..at], key).is_err());
        }
    }
}
