//! Keys are found in whatever file they are put, before any secret byte, and nothing else is taken for one.

use std::process::Command;

use keyfile::{LOOKAHEAD, find_key};

const PREPARE: &str = "
    openssl genrsa -out rsa 1024
    openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out ec
    openssl genpkey -algorithm Ed25519 -out ed
    openssl req -new -key rsa -subj /CN=example -out request
    openssl x509 -req -in request -key rsa -set_serial 1 -out certificate
";

/// Each script's output, from a directory with those files.
fn outputs<const N: usize>(scripts: [&str; N]) -> [(&str, Vec<u8>); N] {
    let directory = tempfile::tempdir().unwrap();
    let run = |script: &str| {
        let output = Command::new("sh").args(["-ec", script]).current_dir(&directory).output().unwrap();
        assert!(output.status.success(), "{script}: {output:?}");
        output.stdout
    };
    run(PREPARE);
    scripts.map(|script| (script, run(script)))
}

#[test]
fn a_key_is_found_in_every_usual_form() {
    for (script, file) in outputs([
        "cat certificate rsa",
        "sed 's/$/\\r/' ec",
        "sed 's/^/# /' ed",
        "sed 's/^/    /' ec",
        "tr '\\n' ' ' < rsa",
        "sed 's,$,\\\\n,; s,/,\\\\/,g' ec | tr -d '\\n'",
        "sed 's/PRIVATE KEY/CERTIFICATE/' rsa",
        "grep -v KEY ed",
        "cat certificate ec | base64",
        "(echo Bag Attributes; cat ed) | base64",
        "(echo a; cat ed) | base64 -w0 | tail -c +2",
        "(for n in $(seq 60); do cat certificate; done; cat ec) | base64",
        "openssl pkcs12 -export -inkey rsa -in certificate -passout pass: | base64",
        "iconv -t UTF-16 ed",
        "sed 's/$/\\r/' ec | iconv -t UTF-16BE",
        "sed 's/+/%2B/g; s,/,%2F,g; s/=/%3D/g; s/ /%20/g; s/$/%0A/' ed | tr -d '\\n'",
        "sed 's/+/%2b/g; s,/,%2f,g; s/ /+/g; s/$/%0d%0a/' ec | tr -d '\\n'",
        "openssl rsa -in rsa -traditional -aes128 -passout pass:word",
        "openssl pkey -in ec -aes128 -passout pass:word",
        "openssl rsa -in rsa -traditional -outform DER",
        "openssl ec -in ec -outform DER",
        "openssl ec -in ec -outform DER -no_public",
        "openssl dsaparam -genkey -noout 1024 | openssl dsa -outform DER",
        "openssl pkey -in ed -outform DER",
        "openssl genpkey -algorithm Ed448 -outform DER",
        "openssl pkcs8 -topk8 -in rsa -nocrypt -outform DER",
        "openssl pkcs8 -topk8 -in ec -passout pass:word -outform DER",
        "openssl pkcs12 -export -inkey rsa -in certificate -passout pass:",
        "openssl pkcs12 -export -inkey rsa -in certificate -passout pass: -keypbe PBE-SHA1-3DES",
        "openssl pkey -in rsa -text -noout",
        "openssl pkey -in ec -text -noout",
        "ssh-keygen -q -N '' -t ed25519 -f ssh; cat ssh",
        "tar c certificate ed request",
        "printf '{\"d\": \"%s\", \"kty\": \"OKP\"}' $(openssl rand 32 | basenc --base64url | tr -d =)",
        "echo 'Private-Lines: 1'; openssl rand -base64 36",
        "printf -- '-----BEGIN PGP PRIVATE KEY BLOCK-----\\nComment: mine\\n\\n'; openssl rand -base64 99",
    ]) {
        let padding = [b' '; LOOKAHEAD];
        assert!(find_key(&file).is_some(), "{script}");
        assert_eq!(
            find_key(&[&padding, &file[..], &padding].concat()),
            find_key(&file).map(|at| at + LOOKAHEAD)
        );
    }
}

#[test]
fn a_key_that_is_being_written_is_found_before_its_first_secret_byte() {
    for (script, file) in outputs([
        "cat rsa",
        "cat ed",
        "openssl ec -in ec",
        "openssl rsa -in rsa -traditional -outform DER",
        "openssl pkcs8 -topk8 -in ec -nocrypt -outform DER",
        "openssl ec -in ec -outform DER",
        "openssl pkey -in ed -outform DER",
    ]) {
        let first = keyfile::parse(&file, None).unwrap().secret[0].start;
        for length in first + 1..=file.len() {
            assert!(find_key(&file[..length]).is_some_and(|start| start <= first), "{script}: {length}");
        }
    }
}

#[test]
fn the_start_of_an_encoded_key_is_before_its_body_and_near_it() {
    let [(_, chain), (_, whole)] = outputs([
        "for n in $(seq 60); do cat certificate; done | base64",
        "(for n in $(seq 60); do cat certificate; done; cat ed) | base64",
    ]);
    for cut in 0..8 {
        let start = cut + find_key(&whole[cut..]).unwrap();
        assert!((chain.len() - 8..chain.len() + 24).contains(&start), "{start} of {}", chain.len());
    }
    assert_eq!(find_key(b"a%20b=-----BEGIN%20PRIVATE%20KEY-----%0AMHcC%2"), Some(19));
}

#[test]
fn a_json_web_key_starts_at_its_first_secret_member() {
    let number = "A".repeat(43);
    for first in ["d", "p", "q", "dp", "dq", "qi"] {
        let key = format!(r#"{{"{first}": "{number}", "kty": "RSA", "d": "{number}"}}"#);
        assert_eq!(find_key(key.as_bytes()), Some(1), "{first}");
    }
    assert_eq!(find_key(format!(r#"{{"kty": "RSA", "n": "{number}", "e": "AQAB"}}"#).as_bytes()), None);
}

/// A search that went over the file again for each of these would take hours.
#[test]
fn many_false_starts_are_searched_once() {
    let member = format!(r#""d": "{}", "#, "_".repeat(43));
    for line in ["no PRIVATE KEY found\n", "LS0tLS1CRUdJT\n", "LS0tLS1CRUdJT ", r#""kty": "d", "#, &member] {
        assert_eq!(find_key(line.repeat((2 << 20) / line.len()).as_bytes()), None, "{line}");
    }
}

#[test]
fn public_files_and_talk_of_keys_are_not_keys() {
    for (script, file) in outputs([
        "cat certificate request",
        "base64 certificate",
        "iconv -t UTF-16 certificate",
        "echo 'Look for -----BEGIN PRIVATE KEY----- in it.' | iconv -t UTF-16",
        "echo 'GET /search?q=-----BEGIN%20PRIVATE%20KEY-----&page=2 HTTP/1.1'",
        "openssl x509 -in certificate -text",
        "openssl x509 -in certificate -outform DER",
        "openssl req -in request -outform DER",
        "openssl crl2pkcs7 -nocrl -certfile certificate -outform DER",
        "echo text | openssl cms -sign -signer certificate -inkey rsa -outform DER",
        "echo text | openssl cms -encrypt -outform DER certificate",
        "openssl pkey -in ec -pubout -text",
        "openssl rsa -in rsa -RSAPublicKey_out -outform DER",
        "openssl genpkey -genparam -algorithm DH -pkeyopt group:ffdhe2048",
        "openssl ecparam -name prime256v1 -param_enc explicit -outform DER",
        "head -c 60 rsa; echo ...; tail -n 1 rsa; cat certificate",
        "echo 'A key starts with -----BEGIN PRIVATE KEY----- and has many lines of base64 after that one'",
        "echo '{\"d\": \"Monday\", \"kty\": \"RSA\"}'",
        "cat $(command -v ssh-keygen) /usr/lib/x86_64-linux-gnu/libcrypto.so.3",
        "head -c 4000000 /dev/zero | openssl enc -aes-128-ctr -K 00 -iv 00",
        "head -c 4000000 /dev/zero | openssl enc -aes-128-ctr -K 00 -iv 00 -base64",
    ]) {
        assert_eq!(find_key(&file), None, "{script}");
    }
}
