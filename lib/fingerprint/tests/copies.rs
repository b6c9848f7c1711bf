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
    let indexes = [Fingerprint::of, Fingerprint::lean]
        .map(|make| Index::new([make(secret.as_ref(), format, &fields)].iter()));
    move |bytes| {
        let [full, lean] = indexes.each_ref().map(|index| index.find(bytes).is_some());
        assert_eq!(full, lean, "{}", bytes.escape_ascii());
        full
    }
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
fn a_password_that_is_a_word_is_found_alone_or_in_base64() {
    let finds = finder("sunshine\n", "raw", &[]);
    assert!(finds(b"sunshine") && finds(&within("password: c3Vuc2hpbmU=")));
    assert!(!finds(&within("A day of sunshine.")));
    assert!(finder("sunsh1ne\n", "raw", &[])(&within("It is sunsh1ne.")));
}

#[test]
fn such_a_password_is_found_where_text_gives_one() {
    let given = [
        "mysql -uroot -pWORD shop",
        "sshpass -p 'WORD' ssh db",
        "curl -u bob:WORD https://shop",
        "postgres://bob:WORD@db/shop",
        "The password is WORD.",
        "Bob's passphrase for the shop was changed to \"WORD\"",
        "WORD is the root password",
        "PGPASSWORD=WORD psql",
        "<password>WORD</password>",
        "Password:\n  WORD",
        "/login?user=bob&pwd=WORD&next=1",
        "CREATE USER bob IDENTIFIED BY 'WORD';",
    ];
    let settings = format!("{SCRIPT}DB_PASSWORD=sunshine\n");
    for (secret, word) in [("sunshine\n", "sunshine"), ("p@ss1", "p@ss1"), (&settings, "sunshine")] {
        let finds = finder(secret, "raw", &[]);
        for text in given {
            assert!(
                finds(&within(&text.replace("WORD", word).replace(&format!("PASS{word}"), "PASSWORD"))),
                "{text}"
            );
            assert!(!finds(&within(&text.replace("WORD", &format!("{word}s")))), "{text}");
        }
        assert!(!finds(&within(&format!("Forgot your password? Enjoy the {word}. The passage is {word}."))));
    }
    assert!(!finder("password\n", "raw", &[])(b"connect(password=password)"));
}

#[test]
fn a_token_is_found_escaped_and_in_hex() {
    let spellings = |text: &str| {
        let spelt = |form: &dyn Fn(u8) -> String| String::from_iter(text.bytes().map(form));
        let escaped = |form: &dyn Fn(u8) -> String| {
            spelt(&|it| if it.is_ascii_alphanumeric() { char::from(it).into() } else { form(it) })
        };
        let dump = |(line, bytes)| format!("{:08x}: {}  ..face\n", 16 * line, hex::encode(bytes));
        [
            escaped(&|it| format!("%{it:02X}")),
            escaped(&|it| if it == b' ' { "+".into() } else { format!("%{it:02x}") }),
            escaped(&|it| format!("\\u{it:04x}")),
            escaped(&|it| format!("&#{it};")),
            text.replace('&', "&amp;"),
            format!("value{}", hex::encode(text)),
            spelt(&|it| format!("{it:02X}:")),
            spelt(&|it| format!("0x{it:02x}, ")),
            spelt(&|it| format!("\\x{it:02x}")),
            String::from_iter(text.as_bytes().chunks(16).enumerate().map(dump)),
        ]
    };
    for secret in ["fish & chips/4 two=me?", "correct horse battery staple"] {
        let finds = finder(secret, "raw", &[]);
        spellings(secret).iter().for_each(|it| assert!(finds(&within(it)), "{it}"));
        spellings(&secret.replace('s', "z")).iter().for_each(|it| assert!(!finds(&within(it)), "{it}"));
    }
}

#[test]
fn a_password_beyond_ascii_is_found_escaped() {
    let spellings = |text: &str| {
        let characters = |form: &dyn Fn(char) -> String| {
            String::from_iter(
                text.chars()
                    .map(|it| if it.is_alphanumeric() && it.is_ascii() { it.into() } else { form(it) }),
            )
        };
        let bytes =
            |form: &dyn Fn(u8) -> String| characters(&|it| it.to_string().bytes().map(form).collect());
        [
            characters(&|it| {
                it.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect()
            }),
            characters(&|it| format!("\\U{:08X}", u32::from(it))),
            characters(&|it| format!("&#{};", u32::from(it))),
            characters(&|it| format!("&#x{:X};", u32::from(it))),
            bytes(&|it| format!("%{it:02X}")),
            bytes(&|it| format!("\\u{it:04x}")),
            bytes(&|it| format!("\\x{it:02X}")),
            bytes(&|it| format!("\\{it:03o}")),
        ]
    };
    for secret in ["Gehe1me-Tür-2027", "cost5€{or}more", "our🔑is4you", "пароль-4-site", "curly{4}tilde~"]
    {
        let finds = finder(secret, "raw", &[]);
        spellings(secret).iter().for_each(|it| assert!(finds(&within(it)), "{it}"));
        spellings(&secret.replace(['e', 'y'], "z"))
            .iter()
            .for_each(|it| assert!(!finds(&within(it)), "{it}"));
    }
    assert!(finder(r"back\x41slash&more", "raw", &[])(&within(r"back\x41slash&amp;more")));
    assert!(!finder(TOKEN, "raw", &[])(
        br"\ud83d \udd11\ud83d\u0041 &#x110000; &#99999999999; &#; \777 \U0001 \x4"
    ));
}

#[test]
fn a_sentence_a_record_or_a_few_lines_of_code_are_an_excerpt_and_an_idiom_is_not() {
    let rare = [
        "The merger with Acme closes on 3 March, at 41.50 a share.",
        "4711,Alice Example,alice@corp.example,120000,1984-03-02",
        "const discount = loyalty[customer.region] * seasonal(today);
         if (basket.weight > courier.limit) { surcharge += heavyFee; }
         const rebate = partners.includes(referrer) ? kickback : 0;
         return Math.round(subtotal * discount + surcharge - rebate);",
    ];
    let stock = [
        "for (let index = 0; index < arguments.length; index++) {",
        "import { readFileSync, writeFileSync, existsSync } from 'node:fs'",
        "This program is free software, and comes with no warranty of any kind.",
    ];
    let filler = String::from_iter((0..99).map(|line| format!("padding.line({line});\n")));
    let finds = finder(rare.join(&format!("\n{filler}")) + "\n" + &filler + &stock.join("\n"), "raw", &[]);
    rare.iter().for_each(|it| assert!(finds(&within(it)), "{it}"));
    assert!(!finds(&within(&stock.join("\n"))));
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

fn records(count: u64) -> Vec<String> {
    Vec::from_iter(
        (0..count).map(|n| format!("{n}, customer {}, owes {} since March\n", n * 7919, n * 104_729)),
    )
}

#[test]
fn any_record_of_a_long_file_is_an_excerpt_though_it_has_a_control_character() {
    let records = records(50_000);
    let finds = finder(records.concat() + "\x07", "raw", &[]);
    assert!(records[1000..].iter().step_by(97).all(|record| finds(&within(record))));
    assert!(!finds(&within("7, customer 8, owes 9 since March, and no more than that")));
}

#[test]
fn a_sample_finds_a_long_part_from_anywhere() {
    let noise = (0..1_u64 << 18).flat_map(|n| twox_hash::XxHash3_64::oneshot(&n.to_le_bytes()).to_le_bytes());
    for file in [records(50_000).concat().into_bytes(), noise.collect()] {
        let read = |offset, length| Vec::from_iter(file[offset as usize..].iter().copied().take(length));
        let index =
            Index::new([Fingerprint::of_sample(&file[..1 << 17], file.len() as u64, 4096, read)].iter());
        assert!(file.chunks_exact(50_000).all(|part| index.find(part).is_some()));
        assert!(index.find(&Vec::from_iter(file.iter().rev().copied())).is_none());
    }
}

#[test]
fn a_long_file_is_known_by_its_start_unless_that_is_padding() {
    let finds =
        |file: &[u8]| Index::new([Fingerprint::of_start(file)].iter()).find(&file[..100_000]).is_some();
    assert!(finds(records(9999).concat().as_bytes()) && !finds(&[0; 200_000]));
}
