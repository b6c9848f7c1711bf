//! The stored sample of a policy, damage to it, and policies that are too large.

use std::path::Path;
use std::time::Duration;

use policy::{Access, Format, Policy, View};

#[path = "../../../tests/faults.rs"]
mod faults;

use self::faults::{faults, for_all};

const SAMPLE: &str = include_str!("samples/version-1.yaml");
#[rustfmt::skip]
const WORDS: &[&str] = &[
    "\n", "\n  ", "- ", ": ", ", ", "[", "]", "{", "}", "\"", "#", "*", "**", "/", "..", "é", "~", "*key", "<<: ", "cdn",
    "shop", "tls", "creator", "99999999999999999999", ", at: /a/*", ", listen: \"[::]:1\"", ", fallback: /a",
];

fn load(text: &[u8], path: &Path) -> Result<Policy, String> {
    std::fs::write(path, text).unwrap();
    Policy::load(path).map_err(|error| error.to_string())
}

#[test]
fn the_stored_sample_means_what_it_did() {
    let policy = load(SAMPLE.as_bytes(), tempfile::NamedTempFile::new().unwrap().path()).unwrap();
    let view = policy.view("cdn");
    let rule = |path: &str| view.rule_for_path(path.as_bytes()).unwrap();
    assert_eq!(policy.domains["shop"].timeout, Duration::from_secs(3));
    assert!(view.exclusive.contains("shop") && view.cpu.as_ref().unwrap().has("aes"));
    assert_eq!(view.secrets["tls"].operations, [policy::Operation::Sign].into());
    assert!(view.secrets["prices"].public_addresses && view.secrets["prices"].readers.contains("cdn"));
    assert_eq!(rule("/etc/shop/old/2020/a.key").format, Format::PrivateKey);
    assert_eq!(rule("/srv/shop/prices.csv").secret.as_deref(), Some("prices"));
    assert_eq!((rule("/srv/shop/a").access, rule("/srv/shop/a").write), (Access::Forward, true));
}

#[test]
fn a_damaged_policy_is_refused_by_line_or_is_usable() {
    let (file, mut accepted) = (tempfile::NamedTempFile::new().unwrap(), 0);
    for_all(400, faults(), |faults| match load(&faults.apply(SAMPLE.as_bytes(), WORDS), file.path()) {
        Ok(policy) => {
            accepted += 1;
            assert!(policy.describe().to_string().contains(&policy.home));
            for domain in policy.domains.keys() {
                let view = policy.view(domain);
                assert_eq!(policy.terms(domain, &policy.home), policy.terms(&policy.home, domain));
                assert_eq!(View::from_json(&view.to_json()).unwrap().on_host(), view.on_host());
            }
        }
        Err(message) => {
            let rest = message.strip_prefix(&format!("{}:", file.path().display())).unwrap();
            assert!(rest.starts_with(|c: char| c.is_ascii_digit()) && rest.contains("; "), "{message}");
            assert!(!rest.contains(char::is_control), "{message:?}");
        }
    });
    assert!(accepted > 10, "only {accepted} were accepted");
}

#[test]
fn beyond_each_limit_comes_a_refusal() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let lines = |count, line: fn(usize) -> String| String::from_iter((0..count).map(line));
    let head = "version: 1\nhome: a\ndomains: {a: {}}\nresources:\n";
    let tangled = |n| format!("- {{ owner: a, path: \"/**{n}{}\" }}\n", "/*".repeat(16));
    for (text, complaint) in [
        (" ".repeat(17 << 20), "larger than 16 MiB"),
        ("[".repeat(99) + &"]".repeat(99), "at most 32 levels"),
        (lines(200_000, |n| format!("k{n}:\n")), "more than 200000 values"),
        (
            "a0: &a0 [x]\n".to_owned() + &lines(30, |n| format!("a{0}: &a{0} [*a{n}, *a{n}]\n", n + 1)),
            "200000 values",
        ),
        (
            head.to_owned() + &lines(4097, |n| format!("- {{ owner: a, path: /{n} }}\n")),
            "more than 4096 rules",
        ),
        (head.to_owned() + &lines(50, tangled), "too intricate"),
    ] {
        let message = load(text.as_bytes(), file.path()).unwrap_err();
        assert!(message.contains(complaint), "{message}");
    }
}
