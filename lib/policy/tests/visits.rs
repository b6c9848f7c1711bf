//! `visits`, and the defaults and refusals that follow from it.

use policy::{Access, Operation, Policy, TRIPWIRE, Visits};

const KEY: &str = "{ path: /k, owner: shop, secret: s, format: private-key }";

fn load(secret: &str, rules: &str) -> Result<Policy, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    let head = "version: 1\nhome: cdn\ndomains: { cdn: {}, shop: {}, bank: {} }";
    let text = format!("{head}\nsecrets: {{ s: {{ owner: shop, {secret} }} }}\nresources: [{rules}]");
    std::fs::write(&file, text).unwrap();
    Policy::load(file.path()).map_err(|error| error.to_string())
}

#[test]
fn a_key_is_used_by_calls_unless_its_secret_says_otherwise() {
    for release in ["sign", "openssl/sign", "[openssl/sign, openssl/encrypted-key]"] {
        let policy = load(&format!("release: {release}"), KEY).unwrap();
        let view = policy.view("cdn");
        assert_eq!(view.secrets["s"].operations, [Operation::Sign].into());
        assert!(view.is_by_calls("s") && view.secrets.contains_key(TRIPWIRE));
        assert_eq!((view.rules[0].access, policy.moves_to("shop")), (Access::Forward, false));
        assert!(view.summaries_for("s").all(|summary| summary.name.starts_with("libc/")));
    }
    let policy = load("release: sign, visits: process", KEY).unwrap();
    let view = policy.view("cdn");
    assert!(view.secrets["s"].release == ["openssl/sign"] && !view.secrets.contains_key(TRIPWIRE));
    assert_eq!((view.rules[0].access, policy.moves_to("shop")), (Access::Migrate, true));
    assert!(policy.needs_criu("cdn") && !policy.needs_criu("bank"));
}

#[test]
fn a_resource_moves_the_process_only_on_request() {
    for (access, moves) in [("", false), (", access: forward", false), (", access: migrate", true)] {
        assert_eq!(
            load("", &format!("{{ path: /a, owner: bank{access} }}")).unwrap().moves_to("bank"),
            moves
        );
    }
    let shared = load("readers: cdn", "{ path: /a, owner: shop, secret: s }").unwrap();
    assert!(shared.secrets["s"].visits == Visits::Needless && !shared.moves_to("shop"));
}

#[test]
fn what_calls_cannot_do_is_an_error_that_says_what_moving_gives_away() {
    for (secret, rule) in [
        ("release: openssl/tickets", KEY),
        ("release: { summary: openssl/sign, as: s }", KEY),
        ("addresses: public", KEY),
        ("", "{ path: /a, owner: shop, secret: s }"),
        ("", "{ listen: '*:1', owner: shop, secret: s }"),
        ("", "{ path: /a, owner: shop, accepts: s }"),
        ("", "{ path: /k, owner: shop, secret: s, format: private-key, access: migrate }"),
        ("", "{ path: /k, owner: creator, secret: s, format: private-key }"),
    ] {
        let error = load(secret, rule).unwrap_err();
        let remedy =
            "add `visits: process` to s in both policies: shop then sees the process's unlabelled memory";
        assert!(error.contains(remedy) && error.contains("cdn can extract s"), "{error}");
        load(&format!("visits: process, {secret}"), rule).unwrap();
    }
}

#[test]
fn what_would_weaken_a_call_is_refused() {
    let code = format!("code: '{}'", "0".repeat(64));
    for (secret, rule, complaint) in [
        ("", &*KEY.replace('}', ", write: true }"), "remove `write`"),
        (&code, KEY, "`code` binds twins"),
        ("visits: process, release: hmac", "", "only a call serves hmac"),
        ("release: hmac, regions: eu-west-1", "", "limits `aws/sigv4`"),
        ("release: hmac", "{ path: /a, owner: shop, secret: s, format: ini }", "list their names"),
        ("release: hmac", "{ path: /a, owner: shop, secret: s, fields: key }", "named values"),
        ("release: hmac", "{ path: /a, owner: shop, secret: s, write: true }", "remove `write`"),
        ("visits: process", &*KEY.replace('}', ", token: /m.so }"), "only by calls"),
        ("visits: call, readers: cdn", KEY, "which may read this one"),
        ("visits: both", KEY, "there are call and process"),
    ] {
        assert!(load(secret, rule).unwrap_err().contains(complaint), "{complaint}");
    }
}

#[test]
fn peers_compare_visits() {
    let terms = |secret| load(secret, KEY).unwrap().terms("cdn", "shop");
    assert_eq!(terms("release: sign"), terms("release: openssl/sign, visits: call"));
    assert_ne!(terms("")["`visits` of secret s"], terms("visits: process")["`visits` of secret s"]);
}

#[test]
fn check_says_what_each_side_sees() {
    let [by_calls, by_moving] =
        ["", ", visits: process"].map(|it| load(&format!("release: sign{it}"), KEY).unwrap().describe());
    for said in ["cdn sees the public key, and can have anything signed", "shop sees each call's input"] {
        assert!(by_calls.contains(said) && !by_moving.contains(said), "{said}");
    }
    for said in ["cdn chooses the code that meets the secret", "shop can see all of the process", "warning"] {
        assert!(by_moving.contains(said) && !by_calls.contains(said), "{said}");
    }
}
