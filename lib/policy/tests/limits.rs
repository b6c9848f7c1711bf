//! A secret's limits and a domain's `audit`, as written and as described.

use std::time::{Duration, SystemTime};

use policy::{Policy, Rate};

const KEY: &str = "AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQE=";

fn load(shop: &str, limits: &str) -> Result<Policy, String> {
    let text = format!(
        "version: 1\nhome: cdn\ndomains: {{ cdn: {{ key: '{KEY}' }}, shop: {{ {shop} }} }}\n\
         secrets: {{ tls: {{ owner: shop, visits: process, {limits} }} }}\nresources: {{ path: /k, owner: shop, secret: tls }}"
    );
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    Policy::load(file.path()).map_err(|error| error.to_string())
}

#[test]
fn each_control_is_described_and_is_its_owners_business_alone() {
    let plain = load("", "").unwrap();
    assert!(plain.view("shop").watched.is_empty());
    for (shop, limits, words) in [
        ("audit: on", "", "outlasts a crash of Spry, but not"),
        ("audit: sync", "", "even a loss of power"),
        ("", "peers: cdn", "used only by processes from cdn"),
        ("", "peers: shop", "warning: no process can use tls: it does not list"),
        ("", "rate: 5000/10m", "limited to 5000 in any 10m"),
        ("", "max_output: 512", "more than 512 bytes"),
        ("", "expires: 2999-01-31", "usable until 2999-01-31T00:00:00Z"),
        ("", "expires: 2001-01-31T12:00:00Z", "warning: no process can use tls: it expired"),
        ("", "revoked: true", "revoked: no process may use it"),
    ] {
        let policy = load(shop, limits).unwrap();
        assert!(policy.describe().contains(words) && !plain.describe().contains(words), "{words}");
        assert!(policy.view("shop").watched.contains("tls") && policy.view("cdn").watched.is_empty());
        assert_eq!(policy.terms("cdn", "shop"), plain.terms("cdn", "shop"));
    }
    let shared = load("audit: on", "readers: cdn").unwrap().describe();
    assert!(shared.contains("shop can neither log nor limit what is done with tls in cdn"));
}

#[test]
fn a_secret_is_barred_from_its_expiry_on_and_to_hosts_that_are_not_listed() {
    let policy = load("", &format!("expires: 1970-01-02, peers: '{KEY}', rate: 3/s")).unwrap();
    let (limits, end) = (&policy.secrets["tls"].limits, SystemTime::UNIX_EPOCH + Duration::from_secs(86_400));
    let before = end - Duration::from_nanos(1);
    assert_eq!(limits.bar("cdn", &[1; 32], before), None);
    assert!(limits.bar("cdn", &[1; 32], end).is_some() && limits.bar("cdn", &[2; 32], before).is_some());
    assert_eq!(limits.rate, Some(Rate { count: 3, period: Duration::from_secs(1) }));
}

#[test]
fn a_bad_value_gets_its_line_and_a_remedy() {
    let stranger = format!("peers: '{}'", KEY.replace("AQEB", "AgIC"));
    for (limits, complaint) in [
        ("peers: []", "revoked: true"),
        ("peers: cnd", "unknown domain"),
        (&stranger, "no host has this key"),
        ("rate: 100", "such as 100/s"),
        ("rate: 0/s", "such as 100/s"),
        ("rate: 5/0s", "such as 100/s"),
        ("rate: 2000000/s", "from 1 to 1000000"),
        ("rate: 5/fortnight", "such as 100/s"),
        ("max_output: 0", "a number of bytes"),
        ("max_output: -1", "a number of bytes"),
        ("expires: 2030-02-30", "such as 2030-01-31"),
        ("expires: 2030-01-31T12:00:00+02:00", "in UTC"),
        ("expires: soon", "such as 2030-01-31"),
        ("revoked: maybe", "true or false"),
    ] {
        let error = load("", limits).unwrap_err();
        assert!(error.contains(":4: ") && error.contains(complaint), "{error}");
    }
    assert!(load("audit: always", "").unwrap_err().contains("there are off, on and sync"));
}
