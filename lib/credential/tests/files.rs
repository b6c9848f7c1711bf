//! Files as people save them, and what a stand-in shows of each.

use credential::{Error, fill, find, is_mask, mask, spell};
use wire::keys::{Encoding, Spelling};

#[path = "../../../tests/faults.rs"]
mod faults;

use self::faults::{faults, for_all};

const SECRET: &str = "s3cr3t/Value";

fn fields(format: &str) -> Vec<String> {
    if matches!(format, "raw" | "pgpass") { Vec::new() } else { vec!["key".into()] }
}

/// The values, and the masked file. `@` in the text stands for the secret.
fn read(format: &str, text: &str) -> Result<(Vec<String>, String), Error> {
    let file = text.replace('@', SECRET).into_bytes();
    let found = find(&file, format, &fields(format))?;
    let values =
        found.values.iter().map(|it| String::from_utf8_lossy(&it.bytes).replace(SECRET, "@")).collect();
    Ok((values, String::from_utf8_lossy(&mask(&file, &found)?).replace("xxxxxxxxxxxx", "*")))
}

const SAMPLES: [(&str, &str, &[&str], &str); 13] = [
    ("raw", "\u{feff} @\r\n\r\n", &["@"], "\u{feff} *\r\n\r\n"),
    (
        "ini",
        "\u{feff}Key=@\r\n\r\n[b]\r\n\tKEY : @ \r\n",
        &["@", "@"],
        "\u{feff}Key=*\r\n\r\n[b]\r\n\tKEY : * \r\n",
    ),
    ("ini", "id = 1\rkey = \"@\"\rkeys = 2", &["@"], "id = 1\rkey = \"*\"\rkeys = 2"),
    ("ini", "key = @ ; old\n# key = older\n;key=old", &["@"], "key = * ;xxxx\n# key xxxxxxx\n;key=xxx"),
    ("ini", "key = @\nkey old\n  # a note", &["@"], "key = *\nkey xxx\n  # a note"),
    ("env", "A=1\nexport KEY='@$#'\n", &["@$#"], "A=1\nexport KEY='*xx'\n"),
    ("env", "KEY=@#1 # a\nMY_KEY=b", &["@#1"], "KEY=*xx #xx\nMY_KEY=b"),
    ("env", "KEY=\"@\nb=\"\nC=3", &["@\nb="], "KEY=\"*\nxx\"\nC=3"),
    (
        "json",
        "\u{feff}{\"a\": \"key\", \"b\": [{\"KEY\" :\r\n\"@\"}]}",
        &["@"],
        "\u{feff}{\"a\": \"key\", \"b\": [{\"KEY\" :\r\n\"*\"}]}",
    ),
    ("json", r#"{"k\u0065y": "@\"", "key": "@"}"#, &["@\"", "@"], r#"{"k\u0065y": "*xx", "key": "*"}"#),
    ("pgpass", "h:1:d:u:@\r\n\r\n#h:1:d:u:old\n", &["@"], "h:1:d:u:*\r\n\r\n#h:1:d:u:xxx\n"),
    ("pgpass", r"\:\:1:1:d:u:@\: :rest", &["@: "], r"\:\:1:1:d:u:*xxx:xxxx"),
    ("raw", "00112233445566778899AAbb\n", &["00112233445566778899AAbb"], "FFFFFFFFFFFFFFFFFFFFFFFF\n"),
];

#[test]
fn only_the_values_are_masked() {
    for (format, text, values, masked) in SAMPLES {
        let (found, shown) = read(format, text).unwrap();
        assert_eq!(
            (&Vec::from_iter(found.iter().map(|it| &**it))[..], &*shown),
            (values, masked),
            "{text:?}"
        );
    }
}

#[test]
fn what_is_missing_or_doubtful_is_refused() {
    for (format, text, error) in [
        ("ini", "kye = @", Error::Missing("key".into())),
        ("ini", "k\0e\0y\0", Error::NotText),
        ("ini", "key =\n  @", Error::Continued(1)),
        ("ini", "key = @\nurl = a://b:@/", Error::Repeated(2)),
        ("ini", "a = 1\nkey = 12345", Error::TooShort(2)),
        ("env", "KEY=\"@", Error::Continued(1)),
        ("env", "KEY='@''more'", Error::Continued(1)),
        ("env", "KEY=\"$A@\"", Error::Expanded(1)),
        ("json", "{\n\"key\": [\"@\"]}", Error::NotString(2)),
        ("json", "{\"key\": \"@\",\n}", Error::NotJson(2)),
        ("pgpass", "h:1:u:@", Error::NotPgpass(1)),
        ("pgpass", "# none", Error::NoPassword),
        ("raw", "\n", Error::TooShort(2)),
    ] {
        assert_eq!(read(format, text), Err(error), "{text:?}");
    }
}

#[test]
fn a_stand_in_decodes_to_as_many_bytes_as_its_credential() {
    for (text, encoding, size) in [
        ("00ff00ff00ff00ff00ff", Encoding::Hex, 10),
        ("ab+/ab+/ab+/ab+/\nab+/ab8=", Encoding::Base64, 17),
        ("ab-_ab-_ab-_ab-_aQ", Encoding::Base64, 13),
    ] {
        let mut stand_in = mask(text.as_bytes(), &find(text.as_bytes(), "raw", &[]).unwrap()).unwrap();
        fill(&mut stand_in, (0..=255).rev());
        let spelling = Spelling { encoding: encoding.into(), ..Spelling::default() };
        let [real, false_one] = [text.as_bytes(), &stand_in].map(|it| spell(it, &spelling).unwrap());
        assert!(real.len() == size && false_one.len() == size && real != false_one);
    }
}

#[test]
fn an_owner_cannot_choose_a_stand_in() {
    assert!(is_mask(b"xxxxxx") && is_mask(b"xxxxxxA=\r\n") && is_mask(&[b'f'; 16]));
    for mask in [&b"xxxxx"[..], &[0; 32], b"xxxxxxAAAA", b"secretxxxxxx", &[b'f'; 15]] {
        assert!(!is_mask(mask), "{mask:?}");
    }
}

#[test]
fn damaged_files_are_refused_or_show_no_value() {
    let mut masked = 0;
    for_all(5000, (0..SAMPLES.len(), faults()), |(sample, faults)| {
        let (format, text, ..) = SAMPLES[sample];
        let file =
            faults.apply(text.replace('@', SECRET).as_bytes(), &["\n", "\"", "'", "\\", ":", "=", "#", " "]);
        if let Ok(found) = find(&file, format, &fields(format))
            && let Ok(shown) = mask(&file, &found)
        {
            assert!(
                shown.len() == file.len() && found.secret().is_sorted_by(|one, next| one.end <= next.start)
            );
            assert!(found.values.iter().all(|value| is_mask(&shown[value.place.clone()])));
            masked += 1;
        }
    });
    assert!(masked > 500, "{masked}");
}

#[test]
fn a_field_that_is_set_among_other_text_is_refused_or_masked() {
    for line in
        ["export ID=1 KEY=other", "if [ $A = b ]; then KEY=other; fi", ": ${KEY:=other}", "KEY+=other"]
    {
        assert_eq!(read("env", &format!("KEY=@\n{line}\n")), Err(Error::Inline(2)), "{line}");
    }
    for line in ["ID=1 # KEY=other", "# old keys: key=other"] {
        assert!(!read("env", &format!("KEY=@\n{line}\n")).unwrap().1.contains("other"), "{line}");
    }
    assert!(read("env", "KEY=@\nURL=//$KEY:other\nMY-KEY=1").unwrap().1.contains("other"));
    for line in ["KEY=@; export KEY", "export KEY=@ ID=1"] {
        assert_eq!(read("env", line), Err(Error::Unquoted(1)), "{line}");
    }
}
