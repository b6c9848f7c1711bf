//! Whatever is done to a key file, it is refused, or what stays public holds none of the key.

use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};

#[path = "../../../tests/faults.rs"]
mod faults;

use self::faults::{faults, for_all};

const WORDS: &[&str] =
    &["\n", "\r\n", "=", "-----", "-----END PRIVATE KEY-----\n", "-----BEGIN CERTIFICATE-----\n"];
/// Each writes a key to the file `key`.
const MAKERS: &[&str] = &[
    "openssl genpkey -algorithm RSA -pkeyopt rsa_keygen_bits:1024 -out key",
    "openssl genrsa -traditional -out key 1024",
    "openssl ecparam -genkey -noout -name prime256v1 -out key",
    "openssl genpkey -algorithm Ed25519 -out key",
    "ssh-keygen -N '' -t ed25519 -f key",
    "ssh-keygen -N '' -t ecdsa -f key",
    "ssh-keygen -N '' -t rsa -b 1024 -f key",
];

fn make(command: &str) -> String {
    let directory = tempfile::tempdir().unwrap();
    let output = Command::new("sh").args(["-c", command]).current_dir(&directory).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    std::fs::read_to_string(directory.path().join("key")).unwrap()
}

/// All that a peer is shown of a file, if it is not refused.
fn shown(file: &[u8]) -> Option<Vec<u8>> {
    let parsed = keyfile::parse(file, None).ok()?;
    let mut shown = file.to_vec();
    parsed.secret.into_iter().for_each(|range| shown[range].fill(0));
    for key in parsed.keys {
        assert_eq!(key.skeleton.len(), key.public.len());
        shown.extend(key.skeleton);
    }
    Some(shown)
}

#[test]
fn a_damaged_key_is_refused_or_stays_hidden() {
    for command in MAKERS {
        let pem = make(command);
        let lines = Vec::from_iter(pem.lines());
        let der = BASE64_STANDARD.decode(lines[1..lines.len() - 1].concat()).unwrap();
        let public = keyfile::parse(pem.as_bytes(), None).unwrap().keys.remove(0).public;
        let hidden = der.windows(16).zip(public.windows(16)).filter(|(_, public)| !public.contains(&true));
        let mut pieces = Vec::from_iter(hidden.step_by(8).map(|(piece, _)| piece));
        pieces.extend(lines[1..lines.len() - 1].iter().filter_map(|line| line.as_bytes().get(24..48)));
        let has_key = |bytes: &[u8]| pieces.iter().any(|it| bytes.windows(it.len()).any(|at| at == *it));
        assert!(has_key(&der) && has_key(pem.as_bytes()));

        let mut accepted = 0;
        for_all(400, (0..3, faults()), |(layer, faults)| {
            let file = match layer {
                0 => faults.apply(pem.as_bytes(), WORDS),
                1 => faults.apply(&der, &[]),
                _ => {
                    let body = BASE64_STANDARD.encode(faults.apply(&der, &[]));
                    [lines[0], &body, lines[lines.len() - 1], ""].join("\n").into()
                }
            };
            if let Some(shown) = shown(&file) {
                accepted += 1;
                assert!(!has_key(&shown), "{command}:\n{}", BASE64_STANDARD.encode(&file));
            }
        });
        assert!(accepted > 5, "{command}: only {accepted} were accepted");
    }
}

#[test]
fn a_key_whose_public_point_holds_some_of_its_secret_is_refused() {
    let pem = make("openssl ecparam -genkey -noout -name prime256v1 -out key");
    let mut der =
        BASE64_STANDARD.decode(String::from_iter(pem.lines().filter(|it| !it.starts_with('-')))).unwrap();
    assert!(shown(&der).is_some());
    // The scalar starts at 7, and the point fills the last 65 bytes.
    der.copy_within(7..23, 80);
    assert!(shown(&der).is_none());
}
