//! What counts as a copy, and what does not.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE};
use fingerprint::{Fingerprint, Index};

const TOKEN: &str = "ghp_x7Kq2mVb9Lr4Tz8Wc1Nd5Hs3Jf6Yg0PaE";
const LICENCE: &str = "/* Licensed under the Apache License, Version 2.0 (the \"License\"); you may not use
this file except in compliance with the License. You may obtain a copy of the License at
http://www.apache.org/licenses/LICENSE-2.0 and unless required by applicable law or agreed
to in writing, software distributed under the License is distributed on an AS IS basis. */
// Copyright the authors of this script, and of all the others that are in this directory.
import crypto from 'crypto';
const EMPTY = 'e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855';
";
const SCRIPT: &str = "function price(r) {
    const margin = r.args.member ? 1.07 : 1.31;
    const floor = costs[r.args.item] * margin;
    r.return(200, String(Math.max(floor, rival(r) - 0.01)));
}
";

fn finder(secret: impl AsRef<[u8]>, format: &str, fields: &[&str]) -> impl Fn(&[u8]) -> bool {
    let fields = Vec::from_iter(fields.iter().map(ToString::to_string));
    let index = Index::new([Fingerprint::of(secret.as_ref(), format, &fields, 4096)].iter());
    move |bytes| index.find(bytes).is_some()
}

fn within(text: &str) -> Vec<u8> {
    format!("Some notes.\n{text}\nSome more.\n").into()
}

#[test]
fn a_token_is_found_in_any_layout_and_a_part_of_it_is_not() {
    let finds = finder(format!("{TOKEN}\n"), "raw", &[]);
    assert!(finds(&within(&format!("curl -H 'Authorization: {TOKEN}'"))));
    assert!(finds(&Vec::from_iter(TOKEN.encode_utf16().flat_map(u16::to_le_bytes))));
    for before in ["", "a", "ab", "??>"] {
        for engine in [STANDARD, URL_SAFE] {
            let text = engine.encode(format!("{before}{TOKEN}!"));
            assert!(finds(&within(&format!("{}\r\n    {}", &text[..20], &text[20..]))));
        }
    }
    assert!(!finds(&within(&TOKEN[1..])) && !finds(&within(&TOKEN[..TOKEN.len() - 1])));
}

#[test]
fn a_password_that_is_a_word_is_found_only_alone_or_in_base64() {
    let finds = finder("sunshine\n", "raw", &[]);
    assert!(finds(b"sunshine") && finds(&within("password: c3Vuc2hpbmU=")));
    assert!(!finds(&within("A day of sunshine.")));
    assert!(finder("sunsh1ne\n", "raw", &[])(&within("It is sunsh1ne.")));
}

#[test]
fn only_the_secret_fields_count() {
    let file = format!("[default]\nid = AKIA5X7Q2M9B4T8W1N3H\nsecret = {TOKEN}\npassword = postgres\n");
    let finds = finder(&file, "ini", &["secret", "password"]);
    assert!(finds(&within(TOKEN)) && finds(&within("password = postgres")));
    assert!(!finds(&within("[default]\nid = AKIA5X7Q2M9B4T8W1N3H\nsecret =\npassword =\nuser = postgres")));
    assert!(finder(r#"{"key": "one\"two\u0033"}"#, "json", &["key"])(&within("one\"two3")));
}

#[test]
fn an_edited_script_is_found_and_one_with_the_same_boilerplate_is_not() {
    let finds = finder(format!("{LICENCE}{SCRIPT}"), "raw", &[]);
    let edited = format!("{LICENCE}{}", SCRIPT.replace("1.07", "1.09").replace("    ", "\t"));
    assert!(finds(edited.as_bytes()) && finds(STANDARD.encode(&edited).as_bytes()) && finds(&within(SCRIPT)));
    assert!(!finds(format!("{LICENCE}function price(r) {{ r.return(200, 'free'); }}").repeat(9).as_bytes()));
}

#[test]
fn one_credential_of_a_text_file_is_enough_but_its_certificate_is_public() {
    let certificate = "-----BEGIN CERTIFICATE-----\nMIIBx7Kq2mVb9Lr4Tz8Wc1Nd5Hs3Jf6Yg0PaEx7Kq2mVb9Lr4\n-----END CERTIFICATE-----";
    let hashed = "$apr1$Zq3x$k8Jd2Lw9Xc4Vb7Nm1Qs5T0";
    let file =
        format!("{SCRIPT}const API_KEY = '{TOKEN}';\nalice:{hashed}\npassword = hunter22\n{certificate}");
    let finds = finder(file, "lines", &[]);
    assert!([TOKEN, hashed, "hunter22"].iter().all(|it| finds(&within(it))));
    assert!(!finds(certificate.as_bytes()));
}

#[test]
fn web_tokens_with_one_header_are_told_apart() {
    let header = "eyJhbGciOiJIUzI1NiIsInR5cCI6IkpXVCJ9.eyJzdWIiOiIxMjM0NTY3ODkwIn0";
    let finds = finder(format!("{header}.{TOKEN}"), "raw", &[]);
    assert!(finds(&within(TOKEN)) && !finds(&within(&format!("{header}.another"))));
}

#[test]
fn a_binary_key_is_found_in_part_and_in_hex_but_its_padding_is_not() {
    let key = Vec::from_iter((0..48_u8).map(|at| at.wrapping_mul(167)).chain([0; 32]));
    let finds = finder(&key, "raw", &[]);
    assert!(
        finds(&key[16..32]) && finds(&within(&hex::encode(&key))) && finds(&within(&STANDARD.encode(&key)))
    );
    assert!(!finds(&[0; 999]));
}
