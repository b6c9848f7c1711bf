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
fn public_files_and_talk_of_keys_are_not_keys() {
    for (script, file) in outputs([
        "cat certificate request",
        "base64 certificate",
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
