//! Keys as ssh-keygen writes them.

use std::fs;
use std::process::{Command, Stdio};

use base64::prelude::{BASE64_STANDARD, Engine};
use keyfile::{Error, KeyFile};

fn parse(file: &[u8]) -> Result<KeyFile, Error> {
    keyfile::parse(file, None)
}

/// Runs ssh-keygen on a file that holds `key`, or on a new one, and gives the file's text.
fn keygen(arguments: &[&str], key: Option<&str>) -> String {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("key");
    if let Some(key) = key {
        let file = tempfile::NamedTempFile::new_in(&directory).unwrap(); // Only we may read it.
        fs::write(&file, key).unwrap();
        file.persist(&path).unwrap();
    }
    let mut command = Command::new("ssh-keygen");
    let output = command.args(["-N", "", "-f"]).arg(&path).args(arguments).stdin(Stdio::null()).output();
    assert!(output.as_ref().is_ok_and(|output| output.status.success()), "{output:?}");
    fs::read_to_string(path).unwrap()
}

fn body(pem: &str) -> String {
    pem.lines().filter(|line| !line.starts_with('-')).collect()
}

fn armour(bytes: &[u8]) -> String {
    let body = BASE64_STANDARD.encode(bytes);
    format!("-----BEGIN OPENSSH PRIVATE KEY-----\n{body}\n-----END OPENSSH PRIVATE KEY-----\n")
}

/// The runs that the skeleton leaves out, without leading zeros.
fn hidden(pem: &str) -> Vec<Vec<u8>> {
    let public = parse(pem.as_bytes()).unwrap().keys.remove(0).public;
    let marked: Vec<_> = BASE64_STANDARD.decode(body(pem)).unwrap().into_iter().zip(public).collect();
    let runs = marked.split(|&(_, public)| public).filter(|run| !run.is_empty());
    runs.map(|run| run.iter().map(|&(byte, _)| byte).skip_while(|&byte| byte == 0).collect()).collect()
}

#[test]
fn the_secret_numbers_are_those_of_the_same_key_in_pem() {
    // Of PKCS#1's six numbers, OpenSSH keeps the exponent, the coefficient and the primes.
    for (kind, bits, algorithm, kept) in [
        ("rsa", "1024", "rsa", &[0, 5, 1, 2][..]),
        ("ecdsa", "256", "ec", &[0]),
        ("ecdsa", "521", "ec", &[0]),
    ] {
        let key = keygen(&["-t", kind, "-b", bits], None);
        let parsed = parse(key.as_bytes()).unwrap();
        let labelled: String = parsed.secret.into_iter().map(|range| &key[range]).collect();
        assert_eq!((parsed.keys[0].algorithm, &*labelled), (algorithm, body(&key).trim_end_matches('=')));
        let numbers = hidden(&keygen(&["-p", "-m", "PEM"], Some(&key)));
        assert_eq!(hidden(&key), Vec::from_iter(kept.iter().map(|&n| numbers[n].clone())));
    }
}

#[test]
fn only_the_seed_of_an_ed25519_key_is_secret_and_its_public_half_must_fit() {
    let key = keygen(&["-t", "ed25519"], None);
    let parsed = parse(key.as_bytes()).unwrap().keys.remove(0);
    let secret = Vec::from_iter((0..parsed.public.len()).filter(|&at| !parsed.public[at]));
    assert_eq!((parsed.algorithm, secret), ("ed25519", Vec::from_iter(161..193)));

    let bytes = BASE64_STANDARD.decode(body(&key)).unwrap();
    assert!(parse(armour(&bytes).as_bytes()).is_ok());
    for at in [161, 193] {
        let mut changed = bytes.clone();
        changed[at] ^= 1;
        assert_eq!(parse(armour(&changed).as_bytes()), Err(Error::Damaged(1)));
    }
    for length in 0..bytes.len() {
        assert_eq!(parse(armour(&bytes[..length]).as_bytes()), Err(Error::Damaged(1)));
    }
}

#[test]
fn what_is_not_understood_is_refused_by_name() {
    let key = keygen(&["-t", "ed25519"], None);
    let seed = BASE64_STANDARD.encode(&hidden(&key)[0]);
    for (file, error) in [
        (keygen(&["-t", "ed25519", "-a", "1", "-N", "passphrase"], None), Error::Passphrase),
        (keygen(&["-c", "-C", &seed], Some(&key)), Error::StrayKey),
    ] {
        assert_eq!(parse(file.as_bytes()), Err(error));
    }
}
