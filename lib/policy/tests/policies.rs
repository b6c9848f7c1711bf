//! Policies as people write them, rightly and wrongly.

use std::net::SocketAddr;

use libc::{SOCK_DGRAM, SOCK_NONBLOCK, SOCK_STREAM};
use policy::{Format, Policy, Role, View, normalise};

const KEY: &str = "mH3kQ9ZxV1bT7uYcR5nLw2PaJd8Ef0GsKi4Oq6XtBvA=";
const OTHER_KEY: &str = "Zr8NcW2yH5uKq0LxT3vBm7AeJ1dGf9SiP4oYn6RkCwE=";

/// Resources start on line 9.
const HEAD: &str = "\
version: 1
home: cdn
domains: { cdn: {}, shop: {}, bank: {} }
secrets:
  tls: { owner: shop, visits: process, release: [openssl/sign] }
  pin: { owner: bank, visits: process, readers: [shop] }
  log: { owner: cdn }
resources:
";

/// Loads `policy.yaml`, which has `hmac.yaml` beside it.
fn load(text: impl AsRef<[u8]>) -> Result<Policy, String> {
    load_with(text, &[])
}

/// The same with more files, whose folders each have a `hmac.yaml` too.
fn load_with(text: impl AsRef<[u8]>, files: &[(&str, &str)]) -> Result<Policy, String> {
    let directory = tempfile::tempdir().unwrap();
    let summary = "version: 1\nwhy: A tag hides its key.\nfunctions: { symbol: HMAC, release: u64(return) }";
    std::fs::write(directory.path().join("hmac.yaml"), summary).unwrap();
    for (name, content) in files {
        let path = directory.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(
            path.with_file_name("hmac.yaml"),
            summary.replace("HMAC", &name.replace(['/', '.'], "_")),
        )
        .unwrap();
        std::fs::write(path, content).unwrap();
    }
    std::fs::write(directory.path().join("policy.yaml"), text).unwrap();
    Policy::load(&directory.path().join("policy.yaml"))
        .map_err(|error| error.to_string().replace(&format!("{}/", directory.path().display()), ""))
}

fn with_rules(rules: &[&str]) -> String {
    rules.iter().fold(HEAD.to_owned(), |text, rule| format!("{text}  - {{ {rule} }}\n"))
}

fn view(rules: &[&str]) -> View {
    let view = load(with_rules(rules)).unwrap().view("cdn");
    let json = view.to_json();
    assert!(view.has_json(&json) && !view.has_json(&json[..json.len() - 1]));
    assert!(!view.has_json(&format!("{json} ")) && !view.has_json(&json.replace("home", "hone")));
    let travelled = View::from_json(&json).unwrap();
    assert_eq!(travelled, view);
    travelled
}

#[track_caller]
fn rejected(text: impl AsRef<[u8]>, line: usize, complaint: &str) {
    let error = load(text).map(drop).unwrap_err();
    assert!(error.starts_with(&format!("policy.yaml:{line}: ")), "{error}");
    assert!(error.contains(complaint) && error.contains("; ") && !error.contains('\n'), "{error}");
    assert!(!error.contains(&KEY[4..20]), "{error}");
}

fn sockaddr(address: &str) -> Vec<u8> {
    let (family, body) = match address.parse() {
        Ok(SocketAddr::V4(v4)) => {
            (libc::AF_INET, [&v4.port().to_be_bytes()[..], &v4.ip().octets(), &[0; 8]].concat())
        }
        Ok(SocketAddr::V6(v6)) => {
            (libc::AF_INET6, [&v6.port().to_be_bytes()[..], &[0; 4], &v6.ip().octets(), &[0; 4]].concat())
        }
        Err(_) => (libc::AF_UNIX, address.into()),
    };
    [(family as u16).to_ne_bytes().into(), body].concat()
}

#[test]
fn the_references_example_loads() {
    let page = include_str!("../../../docs/policy.md");
    let policy = load(page.split("```yaml\n").nth(1).unwrap().split("```").next().unwrap()).unwrap();
    policy.require_keys().unwrap();
    let view = policy.view("customer");
    assert_eq!(view.rule_for_path(b"/etc/site/tls.key").unwrap().format, Format::PrivateKey);
    assert!(!policy.describe().contains("warning"));
}

#[test]
fn a_domain_limits_its_twins() {
    let with = |twins: &str| load(HEAD.replace("shop: {}", &format!("shop: {{ twins: {{ {twins} }} }}")));
    let twins = with("most: 3, idle: 0s, stay: 2m, memory: 512 MiB").unwrap().domains["shop"].twins;
    assert_eq!(
        (twins.most, twins.idle.as_secs(), twins.stay.as_secs(), twins.memory),
        (3, 0, 120, 512 << 20)
    );
    assert_eq!(with("").unwrap().domains["shop"].twins, policy::Twins::default());
    for bad in ["most: 0", "most: 65536", "idle: 5", "stay: 0s", "memory: 1GB", "memory: 99999999999GiB"] {
        let (error, field) = (with(bad).unwrap_err(), bad.split(':').next().unwrap());
        assert!(error.starts_with(&format!("policy.yaml:3: `{field}` ")), "{error}");
    }
}

#[test]
fn a_secret_lists_its_code() {
    let with =
        |owner: &str, code: &str| {
            let rules = with_rules(&["path: /a, owner: cdn, secret: log"]);
            load(rules.replace(
                "log: { owner: cdn",
                &format!("log: {{ owner: {owner}, readers: cdn, code: [{code}]"),
            ))
        };
    let policy = with("shop", &"AB".repeat(32)).unwrap();
    assert_eq!(policy.secrets["log"].code, Some(["ab".repeat(32)].into()));
    assert!(policy.describe().contains("warning: cdn may read log, and `code` binds only twins"));
    for (code, cause) in
        [(String::new(), "is empty"), ("ab".repeat(31), "bad digest"), ("g".repeat(64), "bad digest")]
    {
        assert!(with("shop", &code).unwrap_err().contains(cause));
    }
}

#[test]
fn spellings_of_one_policy_agree() {
    let rules =
        ["path: /a/**, owner: shop, accepts: [pin], write: true", "path: /b, owner: shop, accepts: [pin]"];
    let plain = with_rules(&rules);
    for text in [
        plain.replace('\n', "\r\n"),
        format!("\u{feff}---\n{plain}...\n"),
        plain.replace("[pin]", "pin").replace("[shop]", "shop").replace("[openssl/sign]", "openssl/sign"),
        plain.replace("[shop]", "[bank, shop]").replace("true", "Yes").replace("version: 1", "version: '1'"),
        plain.replace("/a/**", "/a/").replace("/b", "//./b"),
        plain.replace("{ cdn: {}, shop: {}, bank: {} }", "\n  cdn:\n  shop:\n  bank:"),
        format!("{HEAD}- &a {{ {} }}\n- <<: *a\n  path: /b\n  write: no", rules[0]),
    ] {
        assert_eq!(load(&text).unwrap().view("cdn"), view(&rules), "{text}");
    }
}

#[test]
fn a_bad_rule_comes_back_with_its_line() {
    for (rule, complaint) in [
        ("path: /x, owner: shp", "unknown domain \"shp\"; this policy has bank, cdn and shop"),
        ("path: /x, owner: shop, secert: tls", "unknown field \"secert\""),
        ("path: /x, owner: shop, secret: ssl", "unknown secret \"ssl\""),
        ("path: /x, owner: shop, secret: ", "`secret` is empty"),
        ("path: /x, owner: shop, owner: cdn", "already given on line 10"),
        ("path: /x, owner: cdn, secret: tls", "may not read tls"),
        ("path: /x, owner: bank, accepts: tls", "may not read tls"),
        ("path: /x, owner: shop, secret: tls", "add `format: private-key`"),
        ("path: /x, owner: shop, accepts: [tls, tls]", "twice"),
        ("path: /x, owner: shop, write: maybe", "true or false"),
        ("path: /x, owner: shop, format: private-key", "labels nothing"),
        ("path: /x, owner: shop, secret: tls, format: pem", "unknown format"),
        ("path: /x, owner: shop, secret: tls, format: private-key, accepts: pin", "may not be written"),
        ("listen: '*:1', owner: shop, secret: tls, format: private-key", "is for files"),
        ("path: /x, owner: shop, access: copy", "there are migrate, forward and deny"),
        ("path: /x, owner: shop, access: forward, secret: tls", "would send the secret to home"),
        ("path: /x, owner: shop, access: forward, accepts: pin", "cdn, which may not read pin"),
        ("path: /x, owner: creator, access: forward", "name a domain"),
        ("path: /t/site.*, owner: shop, secret: pin, access: deny", "has other access"),
        ("path: /x, owner: cdn, at: /y", "another host"),
        ("listen: '*:1', owner: shop, at: /y", "is for files"),
        ("path: /x, owner: shop, at: y", "absolute path"),
        ("path: /x, owner: shop, at: /y/", "first wildcard"),
        ("path: /x/*.a, owner: shop, at: /y/*.b", "first wildcard"),
        ("path: /x/**, owner: shop, at: /t", "`at` changes how /x/** overlaps /t/*.key on line 9"),
        ("path: /t/**, owner: shop, at: /x", "`at` changes how"),
        ("path: /x", "needs `owner`"),
        ("owner: shop", "names no resource"),
        ("path: /x, listen: '*:1', owner: shop", "more than one"),
        ("path: [/x, /y], owner: shop", "single value"),
        ("path: x, owner: shop", "absolute path"),
        ("path: /x/../y, owner: shop", "without `..`"),
        ("path: '/x/key?.pem', owner: shop", "only * and **"),
        ("path: /t/*.key, owner: cdn", "already has a rule, on line 9"),
        ("path: /t/site.*, owner: cdn", "overlaps /t/*.key on line 9, which has a different owner"),
        ("path: /t/site.*, owner: shop, write: true", "has other settings"),
        ("connect: 'localhost:80', owner: shop", "IP address"),
        ("connect: '0.0.0.0:80', owner: shop", "* for any host"),
        ("connect: '10.0.0.1:70000', owner: shop", "up to 65535"),
        ("connect: 'http://10.0.0.1:80', owner: shop", "tcp://"),
        ("listen: 80, owner: shop", "IP:PORT"),
        ("listen: *:80, owner: shop", "quote"),
    ] {
        rejected(with_rules(&["path: /t/*.key, owner: shop", rule]), 10, complaint);
    }
    rejected(with_rules(&["listen: '*:80', owner: shop", "listen: '[::1]:*', owner: cdn"]), 10, "overlaps");
}

#[test]
fn a_bad_file_comes_back_with_its_line_and_never_a_key() {
    for (from, to, line, complaint) in [
        ("version: 1", "version: 2".into(), 1, "unknown version"),
        ("home: cdn", "home: edge".into(), 2, "unknown domain"),
        ("home: cdn", format!("home: {KEY}"), 2, "unknown domain"),
        ("cdn: {}", format!("cdn: {{ key: {} }}", &KEY[1..]), 3, "bad key"),
        ("cdn: {}", format!("cdn: {{ key:{KEY} }}"), 3, "unknown field"),
        ("cdn: {}", format!("cdn: {{ address: {KEY} }}"), 3, "bad address"),
        ("cdn: {}", "cdn: { address: example.org }".into(), 3, "HOST:PORT"),
        ("{}", format!("{{ key: {KEY} }}"), 3, "same key"),
        ("{}", "{ address: 'a:1' }".into(), 3, "same address"),
        ("bank: {}", "../bank: {}".into(), 3, "bad name"),
        ("openssl/sign", "openssl/sing".into(), 5, "unknown summary \"openssl/sing\""),
        ("openssl/sign", "./absent.yaml".into(), 5, "no summary file"),
        ("bank: {}", "bank: { exclusive: very }".into(), 3, "true or false"),
        ("owner: cdn", "owner: cdn, addresses: open".into(), 7, "there are secret and public"),
        ("openssl/sign", "{ summary: openssl/sign, as: nil }".into(), 5, "unknown secret \"nil\""),
        ("openssl/sign", "{ as: pin }".into(), 5, "needs `summary`"),
        ("openssl/sign", "openssl/sign, { summary: openssl/sign, as: pin }".into(), 5, "twice"),
        ("resources:", "resource:".into(), 8, "unknown field"),
        ("resources:", "---\nresources:".into(), 9, "second YAML document"),
        ("resources:", "\0resources:".into(), 8, "NUL"),
        ("resources:", format!("resources: {}", "[".repeat(99) + &"]".repeat(99)), 8, "nested too deeply"),
        ("resources:", "resources: &a [*a]".into(), 8, "its own anchor"),
        (HEAD, String::new(), 1, "empty"),
        (HEAD, KEY.into(), 1, "not a policy"),
    ] {
        rejected(HEAD.replace(from, &to), line, complaint);
    }
    rejected(b"version: 1\nhome: caf\xe9", 2, "UTF-8");
}

#[test]
fn a_domain_reads_at_most_seven_secrets() {
    let with = |count| {
        let more: String =
            (0..count).map(|n| format!("  s{n}: {{ owner: shop, visits: process }}\n")).collect();
        HEAD.replace("resources:\n", &more)
    };
    assert_eq!(load(with(5)).unwrap().secrets.len(), 8);
    rejected(with(6), 13, "more than 7 secrets that shop may read");
}

#[test]
fn a_users_summary_keeps_the_name_written() {
    let view = load(HEAD.replace("openssl/sign", "./hmac.yaml")).unwrap().view("shop");
    let releases: Vec<_> = view.releases("tls").map(|s| (&*s.name, &*s.functions[0].symbols[0])).collect();
    assert_eq!(releases, [("./hmac.yaml", "HMAC")]);
    assert_eq!(view.releases("pin").count(), 0);
}

#[test]
fn serving_needs_keys_and_a_way_to_meet() {
    let check = |cdn: &str, shop: &str| {
        let text =
            format!("version: 1\nhome: cdn\ndomains:\n  cdn: {{ key: {KEY}, {cdn} }}\n  shop: {{ {shop} }}");
        load(text).unwrap().require_keys().map_err(|error| error.to_string())
    };
    let key = format!("key: {OTHER_KEY}");
    assert!(check("address: 'cdn.example:1'", "").unwrap_err().contains(":5: domain shop has no key"));
    assert!(check("", &key).unwrap_err().contains(":5: neither shop nor cdn has an address"));
    assert_eq!(check("address: 'cdn.example:1'", &key), Ok(()));
    assert_eq!(check("", &format!("{key}, address: '[::1]:1'")), Ok(()));
}

#[test]
fn a_secret_rule_wins_and_then_the_most_specific() {
    let mut rules = [
        "path: /srv/**, owner: shop",
        "path: /srv/*/cache/**, owner: cdn",
        "path: /srv/a/cache/ledger, owner: bank",
        "path: /keys/**/*.key, owner: shop, secret: tls, format: private-key",
        "path: /keys/pin.key, owner: bank, secret: pin",
        "path: /keys/public.key, owner: cdn",
    ];
    for _ in 0..2 {
        let view = view(&rules);
        for (path, expected) in [
            ("/srv", Some("/srv/**")),
            ("/srv/a/b/cache/x", Some("/srv/**")),
            ("/srv/a/cache/x", Some("/srv/*/cache/**")),
            ("/srv/a/cache/ledger", Some("/srv/a/cache/ledger")),
            ("/keys/a/b/.key", Some("/keys/**/*.key")),
            ("/keys/public.key", Some("/keys/**/*.key")),
            ("/keys/pin.key", Some("/keys/pin.key")),
            ("/keys/a.key.txt", None),
            ("/srvx", None),
            ("/", None),
        ] {
            let found = view.rule_for_path(path.as_bytes()).map(|rule| rule.resource.to_string());
            assert_eq!(found.as_deref(), expected, "{path}");
        }
        rules.reverse();
    }
}

#[test]
fn paths_normalise_by_spelling_alone() {
    for (path, normal) in
        [("/a//b/./c/", "/a/b/c"), ("/a/b/../../../c", "/c"), ("/..", "/"), ("/a/...", "/a/...")]
    {
        assert_eq!(normalise(path.as_bytes()), normal.as_bytes());
    }
}

#[test]
fn sockets_match_in_every_spelling() {
    let view = view(&[
        "connect: '127.0.0.1:*', owner: shop",
        "connect: 'tcp://127.0.0.1:80', owner: bank",
        "connect: 'udp://[::1]:53', owner: bank",
        "listen: '*:443', owner: shop",
        "connect: 'unix:/run/*.sock', owner: shop",
        "connect: 'unix:@bus', owner: bank",
    ]);
    assert!(view.rules.iter().all(|rule| rule.path().is_none()));
    for (role, kind, address, owner) in [
        (Role::Connect, SOCK_STREAM, "127.0.0.1:81", Some("shop")),
        (Role::Connect, SOCK_STREAM | SOCK_NONBLOCK, "127.0.0.1:80", Some("bank")),
        (Role::Connect, SOCK_STREAM, "[::ffff:127.0.0.1]:80", Some("bank")),
        (Role::Connect, SOCK_STREAM, "0.0.0.0:80", Some("bank")),
        (Role::Connect, SOCK_DGRAM, "127.0.0.1:80", None),
        (Role::Connect, SOCK_DGRAM, "[::1]:53", Some("bank")),
        (Role::Listen, SOCK_STREAM, "127.0.0.1:80", None),
        (Role::Listen, SOCK_STREAM, "[::]:443", Some("shop")),
        (Role::Connect, SOCK_STREAM, "/run/x/../db.sock\0junk", Some("shop")),
        (Role::Connect, SOCK_STREAM, "\0bus", Some("bank")),
        (Role::Connect, SOCK_STREAM, "", None),
    ] {
        let rule = view.rule_for_socket(role, kind, &sockaddr(address));
        assert_eq!(rule.map(|rule| &*rule.owner), owner, "{address:?}");
    }
    assert_eq!(view.rule_for_socket(Role::Connect, SOCK_STREAM, &sockaddr("127.0.0.1:80")[..7]), None);
}

#[test]
fn two_domains_compare_only_what_concerns_both() {
    let text = with_rules(&[
        "path: /shop/**, owner: shop, user: www",
        "path: /shop/cache, owner: cdn",
        "path: /shop/key, owner: shop, secret: tls, format: private-key",
        "path: /bank, owner: bank, write: true",
    ]);
    let terms = |from, to| load(text.replace(from, to)).unwrap().terms("cdn", "shop");
    let agreed = load(&text).unwrap().terms("shop", "cdn");
    for (from, to) in [("www", "nobody"), ("/bank", "/vault"), ("[openssl/sign]", "[]"), ("log:", "diary:")] {
        assert_eq!(terms(from, to), agreed, "{from}");
    }
    for (from, to, field) in [
        ("secret: tls", "secret: pin", "secret of /shop/key"),
        ("cache, owner: cdn", "cache, owner: shop", "owner of /shop/cache"),
        ("release: [openssl/sign]", "readers: cdn", "readers of secret tls"),
    ] {
        assert_ne!(terms(from, to)[field], agreed[field]);
    }
}

#[test]
fn the_readers_of_a_secret_agree_on_its_releases() {
    let terms = |release| load(HEAD.replace("readers: [shop]", release)).unwrap().terms("cdn", "shop");
    let choices =
        ["", "release: ./hmac.yaml", "release: { summary: ./hmac.yaml, as: log }", "addresses: public"];
    let all = choices.map(|choice| format!("readers: [shop], {choice}"));
    let distinct: std::collections::BTreeSet<_> = all.iter().map(|choice| terms(choice)).collect();
    assert_eq!(distinct.len(), choices.len());
}

#[test]
fn the_description_says_who_sees_what_and_warns() {
    let rules = [
        "path: /k/*, owner: shop, secret: tls, format: private-key",
        "path: /k/a, owner: cdn",
        "path: /tmp, owner: bank, accepts: pin",
    ];
    let description = load(with_rules(&rules)).unwrap().describe();
    for words in [
        "owns /k/*: its private keys are secret tls; visitors may only read",
        "Secret tls, owned by shop\n  seen by shop\n  hidden from bank and cdn",
        "openssl/sign shows everyone the output of",
        "warning: no rule has `secret: log`",
        "warning: /k/a never applies",
        "warning: /tmp is a directory",
        "visitors cannot write to it",
    ] {
        assert!(description.contains(words), "{words:?} in {description}");
    }
}

#[test]
fn a_domain_shares_a_process_only_if_it_and_home_agree_to() {
    let apart = HEAD.replace("shop: {}", "shop: { exclusive: false }");
    let shared = load(apart.replace("bank: {}", "bank: { exclusive: false }")).unwrap();
    let apart = load(apart).unwrap();
    assert!(apart.view("cdn").exclusive.contains("bank") && !shared.view("cdn").exclusive.contains("bank"));
    assert_ne!(apart.terms("cdn", "bank"), shared.terms("cdn", "bank"));
    assert_eq!(apart.terms("cdn", "shop"), shared.terms("cdn", "shop"));
    assert!(shared.describe().contains("bank and shop see each other's traffic"));
    assert!(
        !apart.describe().contains("each other's") && apart.describe().contains("visits no other domain")
    );
}

#[test]
fn addresses_are_secret_unless_a_secret_says_otherwise() {
    for (field, public) in [("", false), (", addresses: secret", false), (", addresses: public", true)] {
        let policy = load(HEAD.replace("owner: cdn", &format!("owner: cdn{field}"))).unwrap();
        assert_eq!(policy.secrets["log"].public_addresses, public);
        assert!(!policy.secrets["pin"].public_addresses);
        assert_eq!(policy.describe().contains("its addresses are public"), public);
    }
}

#[test]
fn a_release_may_name_the_secret_that_its_output_becomes() {
    let with =
        |to| load(HEAD.replace("openssl/sign", &format!("{{ summary: ./hmac.yaml, as: {to} }}"))).unwrap();
    let policy = with("pin");
    assert_eq!(policy.secrets["tls"].release, ["./hmac.yaml"]);
    assert_eq!(policy.secrets["tls"].released_as["./hmac.yaml"], "pin");
    assert!(policy.describe().contains("./hmac.yaml shows bank and shop the output of HMAC"));
    assert!(!policy.describe().contains("no rule has `secret: pin`"));
    assert_eq!(policy.terms("cdn", "shop"), load(HEAD).unwrap().terms("cdn", "shop"));
    assert!(with("log").describe().contains("warning: no reader of tls may read log"));
}

/// It includes on line 5.
const FRAME: &str =
    "version: 1\nhome: cdn\ndomains: { cdn: {} }\nresources: { path: /cdn, owner: cdn }\ninclude: ";

fn tenant(name: &str) -> String {
    format!(
        "domains: {{ {name}: {{}} }}\nsecrets: {{ {name}-key: {{ owner: {name}, visits: process, release: ./hmac.yaml }} }}\n\
         resources:\n- {{ path: /{name}, owner: {name}, secret: {name}-key }}\n"
    )
}

#[test]
fn a_tenant_with_only_its_own_file_agrees_with_home() {
    let (shop, bank, text) = (tenant("shop"), tenant("bank"), format!("{FRAME}t/*.yml"));
    let files = [("t/shop.yml", &*shop), ("t/bank.yml", &bank), ("t/.draft.yml", "]"), ("t/bank.yml~", "]")];
    let (home, own) = (load_with(&text, &files).unwrap(), load_with(&text, &files[..1]).unwrap());
    assert_eq!(home.view("cdn").rule_for_path(b"/bank").unwrap().owner, "bank");
    assert_eq!(home.terms("cdn", "shop"), own.terms("shop", "cdn"));
    assert!(!own.view("shop").to_json().contains("bank"));
}

#[test]
fn an_included_files_summaries_are_beside_it() {
    let files = [("a/shop.yml", &*tenant("shop")), ("b/bank.yml", &tenant("bank"))];
    let view = load_with(format!("{FRAME}[a/shop.yml, ./b/bank.yml]"), &files).unwrap().view("cdn");
    for (secret, symbol) in [("shop-key", "a_shop_yml"), ("bank-key", "b_bank_yml")] {
        assert_eq!(Vec::from_iter(view.releases(secret).map(|s| &*s.functions[0].symbols[0])), [symbol]);
    }
}

#[test]
fn an_error_names_the_file_that_has_it() {
    let shop = tenant("shop");
    for (include, from, to, complaint) in [
        ("t/*.yml", "owner: shop, secret", "owner: shp, secret", "t/a.yml:4: unknown domain"),
        ("t/*.yml", "/shop", "/cdn", "t/a.yml:4: /cdn already has a rule, on line 4 of policy.yaml;"),
        ("t/*.yml", "shop: {}", "cdn: {}", "t/a.yml:1: cdn is already declared on line 3 of policy.yaml;"),
        ("t/*.yml", "resources:", "home: shop\nresources:", "t/a.yml:3: unknown field \"home\""),
        ("t/*.yml", "resources:", "include: b\nresources:", "t/a.yml:3: unknown field \"include\""),
        ("t/*.yml", "resources:", "\0", "t/a.yml:3: "),
        ("t/b.yml", "", "", "policy.yaml:5: there is no file t/b.yml;"),
        ("t/*.json", "", "", "policy.yaml:5: no file matches"),
        ("u/*.yml", "", "", "policy.yaml:5: cannot list u/*.yml"),
        ("'*/a.yml'", "", "", "policy.yaml:5: bad pattern"),
        ("[t/a.yml, t/*.yml]", "", "", "policy.yaml:5: t/a.yml is included twice"),
        ("policy.yaml", "", "", "policy.yaml:1: unknown field \"version\""),
    ] {
        let error =
            load_with(format!("{FRAME}{include}"), &[("t/a.yml", &shop.replace(from, to))]).unwrap_err();
        assert!(error.starts_with(complaint), "{error}");
    }
}

#[test]
fn at_replaces_the_part_before_any_wildcard() {
    for (fields, named, placed) in [
        ("path: /a/key, at: /b/tls.key", "/a/key", "/b/tls.key"),
        ("path: /a/, at: /b/c/", "/a/x/y", "/b/c/x/y"),
        ("path: /a/**, at: /b/**", "/a", "/b"),
        ("path: /a/site-*.key, at: /b", "/a/site-1.key", "/b/site-1.key"),
        ("path: /a/**, at: /", "/a/x", "/x"),
        ("path: /*.key, at: /b", "/x.key", "/b/x.key"),
    ] {
        let view = load(with_rules(&[&format!("{fields}, owner: shop")])).unwrap().view("shop");
        assert_eq!(view.rules[0].place(named.as_bytes()), placed.as_bytes(), "{fields}");
        assert!(view.on_host().rule_for_path(placed.as_bytes()).is_some(), "{fields}");
    }
}

#[test]
fn peers_agree_on_forwarding_but_not_on_at() {
    let terms =
        |more| load(with_rules(&[&format!("path: /a, owner: shop{more}")])).unwrap().terms("cdn", "shop");
    assert_eq!(terms(", at: /b"), terms(""));
    assert_ne!(terms(", access: migrate"), terms(""));
}

#[test]
fn a_domain_has_one_host_or_several() {
    let with = |entry: &str| format!("version: 1\nhome: cdn\ndomains:\n  shop: {{}}\n  cdn: {entry}\n");
    let two =
        format!("{{ timeout: 1s 500ms, hosts: [{{ key: {KEY} }}, {{ address: \"edge.example:7401\" }}] }}");
    let cdn = &load(with(&two)).unwrap().domains["cdn"];
    assert_eq!((cdn.hosts.len(), cdn.timeout.as_millis()), (2, 1500));
    rejected(with("{ hosts: [] }"), 5, "`hosts` is empty");
    rejected(with(&format!("{{ key: {KEY}, hosts: {{ key: {OTHER_KEY} }} }}")), 5, "has `hosts` too");
    rejected(with(&format!("{{ hosts: [{{ key: {KEY} }}, {{ key: {KEY} }}] }}")), 5, "another of its hosts");
    rejected(with("{ timeout: 5 }"), 5, "write a time such as");
    rejected(with("{ timeout: 0s }"), 5, "out of range");
}

#[test]
fn a_fallback_is_a_plain_file_at_home() {
    let policy = load(with_rules(&["path: /t/*, owner: shop, fallback: /spare"])).unwrap();
    assert_eq!(policy.view("cdn").rules[0].fallback.as_deref(), Some("/spare"));
    rejected(
        with_rules(&["path: /t/*, owner: shop, fallback: /x/../t/spare"]),
        9,
        "is under the rule for /t/*",
    );
    rejected(with_rules(&["path: /t/*, owner: shop, fallback: spare"]), 9, "absolute path");
    rejected(with_rules(&["path: /t/*, owner: cdn, fallback: /spare"]), 9, "for a peer's files");
}
