use libc::{O_CREAT, O_RDONLY, O_WRONLY};

use super::*;

#[tokio::test]
async fn a_file_is_secret_by_its_name_or_its_target() {
    let mut site =
        Site::new(&["path: ~/pin/**", "path: ~/live/*, secret: a", "path: ~/archive/*, secret: b"]);
    site.put("archive/1", "first");
    site.put("unruled", "second");
    site.link("live/key", "../archive/1");
    site.link("pin/direct", "../archive/1");
    site.link("pin/indirect", "../live/key");
    site.link("pin/directory", "../archive");
    holds(site.contents("live/key").await, "first", &["a", "b"]);
    holds(site.contents("pin/direct").await, "first", &["a", "b"]);
    holds(site.contents("pin/indirect").await, "first", &["a", "b"]);
    holds(site.contents("pin/directory/1").await, "first", &["a", "b"]);

    fs::remove_file(site.path("live/key")).unwrap();
    site.link("live/key", "../unruled");
    holds(site.contents("live/key").await, "second", &["a"]);
    holds(site.call(Op::ReadLink(site.name("live/key"))).await, "../unruled", &[]);
    fails(site.open("live/key", O_RDONLY | libc::O_NOFOLLOW).await, libc::ELOOP);
}

#[tokio::test]
async fn a_name_longer_than_the_kernel_takes_is_refused_at_once() {
    let mut site = Site::new(&["path: ~/t/**"]);
    fails(site.open(&format!("t/{}x", "a/".repeat(500_000)), O_RDONLY).await, libc::ENAMETOOLONG);
}

#[tokio::test]
async fn a_link_gives_no_more_than_the_rules_do() {
    let mut site = Site::new(&["path: ~/t/**, write: true", "path: ~/ro", "path: ~/theirs, owner: home"]);
    for name in ["ro", "theirs", "unruled"] {
        site.put(name, name);
        site.link(&format!("t/{name}"), &format!("../{name}"));
    }
    site.link("t/dangling", "../planted");
    site.link("t/up", "..");
    site.link("t/loop", "loop");
    holds(site.contents("t/ro").await, "ro", &[]);
    refused(site.open("t/ro", O_WRONLY).await, "write: true");
    refused(site.open("t/theirs", O_RDONLY).await, "a resource of home");
    refused(site.open("t/unruled", O_RDONLY).await, "no rule gives");
    refused(site.open("t/up/unruled", O_RDONLY).await, "no rule gives");
    refused(site.open("t/dangling", O_WRONLY | O_CREAT).await, "no rule gives");
    assert!(!site.path("planted").exists());
    fails(site.open("t/loop", O_RDONLY).await, libc::ELOOP);

    site.become_home();
    holds(site.contents("t/unruled").await, "unruled", &[]);
    refused(site.open("t/theirs", O_RDONLY).await, "a resource of home");
}

#[tokio::test]
async fn a_secret_is_not_written_through_a_link_to_an_unlabelled_file() {
    let mut site = Site::new(&["path: ~/out/*, accepts: a", "path: ~/pinned"]);
    site.become_home();
    for name in ["pinned", "unruled"] {
        site.link(&format!("out/{name}"), &format!("../{name}"));
        let handle = ok(site.open(&format!("out/{name}"), O_WRONLY | O_CREAT).await);
        refused(site.call(write(handle, "secret", &["a"])).await, "does not accept");
    }
}

#[tokio::test]
async fn a_rule_covers_its_files_wherever_they_really_are() {
    let mut site = Site::new(&[
        "path: ~/data/**",
        "path: ~/disk/**, write: true",
        "path: ~/keys/*, secret: a",
        "path: ~/current, secret: b",
    ]);
    for name in ["volume/page", "disk/vault/key", "disk/old/1"] {
        site.put(name, "text");
    }
    site.link("data", "volume");
    site.link("keys", "disk/vault");
    site.link("current", "disk/old/1");
    holds(site.contents("data/page").await, "text", &[]);
    holds(site.contents("disk/vault/key").await, "text", &["a"]);
    holds(site.contents("disk/old/1").await, "text", &["b"]);
    refused(site.rename("disk/old", "disk/new").await, "other rules would apply");
}

#[tokio::test]
async fn the_daemons_own_process_is_not_a_resource() {
    let mut site = Site::new(&["path: /proc/**"]);
    refused(site.open("/proc/self/status", O_RDONLY).await, "/proc/PID");
    ok(site.open("/proc/version", O_RDONLY).await);
}
