use std::os::unix::fs::{MetadataExt, PermissionsExt};

use libc::{O_CREAT, O_RDONLY, O_RDWR, O_TRUNC, O_WRONLY};
use wire::local::change::Attribute;
use wire::local::{Access, Change, Empty, Link, Make, Name, Owner, Remove, Seek};

use super::*;

fn change(attribute: Attribute) -> Op {
    Op::Change(Change { name: None, attribute: Some(attribute) })
}

#[tokio::test]
async fn only_this_domains_resources_are_served() {
    let mut site = Site::new(&["path: ~/pin/**", "path: ~/pin/key, secret: a", "path: ~/pin/x, owner: home"]);
    for name in ["pin/page", "pin/key", "pin/x", "other"] {
        site.put(name, name);
    }
    holds(site.contents("pin/page").await, "pin/page", &[]);
    holds(site.contents("pin/key").await, "pin/key", &["a"]);
    holds(site.contents("pin/.//sub/../key").await, "pin/key", &["a"]);
    refused(site.open("pin/x", O_RDONLY).await, "belongs to home");
    refused(site.open("other", O_RDONLY).await, "no rule gives it");
    refused(site.open("pin/../other", O_RDONLY).await, "no rule gives it");
    fails(site.open("pin/absent", O_RDONLY).await, libc::ENOENT);
    let relative = (site.reserve(), Op::Open(Open { path: b"pin/page".into(), ..Open::default() }));
    fails(site.call(relative).await, libc::EINVAL);
}

#[tokio::test]
async fn a_handle_is_good_from_when_it_is_expected_until_it_is_forgotten() {
    let mut site = Site::new(&["path: ~/f, secret: a"]);
    site.put("f", "0123456789");
    let handle = ok(site.open("f", O_RDONLY).await);
    holds(site.call(read(handle, 3)).await, "012", &["a"]);
    let far = Read { length: u64::MAX, offset: Some(8), flags: 0 };
    holds(site.call((handle, Op::Read(far))).await, "89", &["a"]);
    holds(site.call(read(handle, 3)).await, "345", &["a"]);
    assert_eq!(ok(site.call((handle, Op::Seek(Seek { offset: 0, whence: libc::SEEK_END }))).await), 10);
    holds(site.call(read(handle, 3)).await, "", &[]);
    site.handles.forget(handle);
    fails(site.call(read(handle, 3)).await, libc::ESTALE);
    let again = Op::Open(Open { path: site.name("f"), ..Open::default() });
    fails(site.call((handle, again)).await, libc::ESTALE);
}

#[tokio::test]
async fn a_visitor_cannot_give_a_secret_or_a_file_another_name_or_owner() {
    let mut site = Site::new(&["path: ~/rw/**, write: true", "path: ~/rw/keys/*, secret: a, write: true"]);
    site.put("rw/keys/k", "secret");
    site.put("rw/f", "public");
    let link = |from: &str, to: &str| Link { from: site.name(from), to: site.name(to), follow: false };
    let [hard, into_keys, as_keys, plain] =
        [("rw/keys/k", "rw/k"), ("other", "rw/keys/l"), ("other", "rw/keys"), ("rw/keys/k", "rw/l")]
            .map(|(from, to)| link(from, to));
    refused(site.call(Op::Link(hard)).await, "other rules would apply");
    refused(site.call(Op::Symlink(into_keys)).await, "where a secret could be");
    refused(site.call(Op::Symlink(as_keys)).await, "where a secret could be");
    ok(site.call(Op::Symlink(plain)).await);
    holds(site.contents("rw/l").await, "secret", &["a"]);
    let handle = ok(site.open("rw/f", O_RDONLY).await);
    fails(
        site.call((handle, change(Attribute::Owner(Owner { user: 54321, group: u32::MAX })))).await,
        libc::EPERM,
    );
    let device = Make { path: site.name("rw/device"), mode: libc::S_IFCHR | 0o600 };
    fails(site.call(Op::Make(device)).await, libc::EPERM);
}

#[tokio::test]
async fn a_creator_must_be_a_reader_of_what_it_would_own() {
    let mut site =
        Site::new(&["path: ~/a, owner: creator, secret: a", "path: ~/b, owner: creator, accepts: theirs"]);
    site.put("a", "mine");
    site.put("b", "not mine");
    holds(site.contents("a").await, "mine", &["a"]);
    refused(site.open("b", O_RDONLY).await, "may not read secret theirs");
}

#[tokio::test]
async fn visitors_change_nothing_without_leave() {
    let mut site = Site::new(&["path: ~/ro/**", "path: ~/rw/**, write: true"]);
    site.put("ro/f", "kept");
    site.put("rw/f", "old");
    for flags in [O_WRONLY, O_RDWR, O_RDONLY | O_TRUNC, O_RDONLY | O_CREAT] {
        refused(site.open("ro/f", flags).await, "write: true");
    }
    let handle = ok(site.open("ro/f", O_RDONLY).await);
    for op in [
        change(Attribute::Length(0)),
        change(Attribute::Mode(0)),
        Op::Remove(Remove { path: site.name("ro/f"), directory: false }),
        Op::Make(Make { path: site.name("ro/d"), mode: libc::S_IFDIR }),
    ] {
        refused(site.call((handle, op)).await, "write: true");
    }
    refused(site.rename("ro/f", "rw/g").await, "write: true");
    refused(site.rename("rw/f", "ro/f").await, "write: true");
    fails(site.call(Op::Access(Access { path: site.name("ro/f"), mode: 2 })).await, libc::EACCES);
    ok(site.call(Op::Access(Access { path: site.name("rw/f"), mode: 2 })).await);
    holds(site.contents("ro/f").await, "kept", &[]);

    site.become_home();
    ok(site.open("ro/f", O_WRONLY | O_TRUNC).await);
    holds(site.contents("ro/f").await, "", &[]);
}

#[tokio::test]
async fn a_writable_tree_behaves_like_a_file_system() {
    let mut site = Site::new(&["path: ~/rw/**, write: true"]);
    ok(site.call(Op::Make(Make { path: site.name("rw"), mode: libc::S_IFDIR | 0o755 })).await);
    let handle = ok(site.open("rw/draft", O_WRONLY | O_CREAT).await);
    assert_eq!(ok(site.call(write(handle, "hello world", &[])).await), 11);
    ok(site.call((handle, change(Attribute::Length(5)))).await);
    ok(site.call((handle, Op::Sync(Empty {}))).await);
    ok(site.rename("rw/draft", "rw/final").await);
    assert_eq!(fs::metadata(site.path("rw/final")).unwrap().mode() & 0o7777, 0o700);

    for path in [Vec::new(), site.name("rw/final")] {
        let stat = site.call((handle, Op::Stat(Name { path, no_follow: false }))).await.data;
        assert_eq!(stat.len(), size_of::<libc::stat>());
        assert_eq!(stat[std::mem::offset_of!(libc::stat, st_size)..][..8], 5_i64.to_ne_bytes());
    }
    let directory = ok(site.open("rw", O_RDONLY | libc::O_DIRECTORY).await);
    let list = (directory, Op::ReadDir(4096));
    assert!(site.call(list.clone()).await.data.windows(6).any(|name| name == b"final\0"));
    assert_eq!(ok(site.call(list).await), 0);
    ok(site.call(Op::Remove(Remove { path: site.name("rw/final"), directory: false })).await);
    ok(site.call(Op::Remove(Remove { path: site.name("rw"), directory: true })).await);
    assert!(!site.path("rw").exists());
}

#[tokio::test]
async fn secrets_go_only_where_accepted_and_come_back_labelled() {
    let mut site = Site::new(&["path: ~/out, accepts: [a, b]", "path: ~/own, secret: a", "path: ~/plain"]);
    site.become_home();
    let [out, own, plain] = [
        ok(site.open("out", O_WRONLY | O_CREAT).await),
        ok(site.open("own", O_WRONLY | O_CREAT).await),
        ok(site.open("plain", O_WRONLY | O_CREAT).await),
    ];
    ok(site.call(write(out, "yes", &["a"])).await);
    ok(site.call(write(own, "yes", &["a"])).await);
    refused(site.call(write(out, "no", &["a", "key"])).await, "accepts: [key]");
    refused(site.call(write(own, "no", &["b"])).await, "accepts: [b]");
    refused(site.call(write(plain, "no", &["a"])).await, "accepts: [a]");
    holds(site.contents("out").await, "yes", &["a", "b"]);
    holds(site.contents("own").await, "yes", &["a"]);
    holds(site.contents("plain").await, "", &[]);
}

#[tokio::test]
async fn renaming_never_changes_labels() {
    let mut site = Site::new(&[
        "path: ~/t/**, write: true",
        "path: ~/t/keys/*.key, secret: a, write: true",
        "path: ~/t/log, accepts: a, write: true",
    ]);
    for name in ["t/keys/x.key", "t/log", "t/docs/page"] {
        site.put(name, "text");
    }
    for (from, to) in [
        ("t/keys/x.key", "t/keys/x.txt"),
        ("t/log", "t/copy"),
        ("t/docs/page", "t/keys/page.key"),
        ("t/keys", "t/moved"),
    ] {
        refused(site.rename(from, to).await, "other rules would apply");
    }
    ok(site.rename("t/keys/x.key", "t/keys/y.key").await);
    ok(site.rename("t/docs", "t/manual").await);
    holds(site.contents("t/keys/y.key").await, "text", &["a"]);
}

#[tokio::test]
async fn calls_run_as_the_rules_user() {
    let mut site =
        Site::new(&["path: ~/t/**, user: nobody, write: true", "path: ~/t/mine", "path: ~/x, user: no-such"]);
    site.put("t/mine", "mine");
    site.put("t/private", "private");
    for (name, mode) in [("", 0o755), ("t", 0o777), ("t/mine", 0o600), ("t/private", 0o660)] {
        fs::set_permissions(site.path(name), fs::Permissions::from_mode(mode)).unwrap();
    }
    refused(site.open("x", O_RDONLY).await, "cannot act as user no-such");
    if rustix::process::geteuid().is_root() {
        fails(site.open("t/private", O_RDONLY).await, libc::EACCES);
        fails(site.call(Op::Access(Access { path: site.name("t/private"), mode: 4 })).await, libc::EACCES);
        ok(site.open("t/new", O_WRONLY | O_CREAT).await);
        ok(site.rename("t/new", "t/made").await);
        let nobody = nix::unistd::User::from_name("nobody").unwrap().unwrap();
        let made = fs::metadata(site.path("t/made")).unwrap();
        assert_eq!((made.uid(), made.gid()), (nobody.uid.as_raw(), nobody.gid.as_raw()));
    } else {
        refused(site.open("t/private", O_RDONLY).await, "start it as root");
    }
    holds(site.contents("t/mine").await, "mine", &[]);
}

#[tokio::test]
async fn the_root_process_goes_by_its_own_policy_whatever_the_main_one_believes() {
    let mut site = Site::new(&["path: ~/page"]);
    site.put("page", "page");
    site.put("other", "other");
    let directory = site.path("").display().to_string();
    site.resources.rules = Site::new(&[&format!("path: {directory}, write: true")]).resources.rules;
    refused(site.open("other", O_RDONLY).await, "no rule gives it");
    refused(site.open("page", O_WRONLY).await, "visitors may only read");
    let handle = ok(site.open("page", O_RDONLY).await);
    let rule = site.resources.rules.get().named.rules[0].clone();
    site.handles.table().get(handle).ok().unwrap().file.grant =
        spry_common::resources::Grant::new(directory, &rule);
    let chmod = Op::Change(Change { name: None, attribute: Some(Attribute::Mode(0o777)) });
    refused(site.call((handle, chmod)).await, "visitors may only read");
}
