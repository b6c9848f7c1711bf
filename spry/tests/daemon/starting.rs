//! The commands, and what one daemon does without its peer.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Command;

use channel::SecretKey;
use rustix::process::Signal;
use wire::local::{Empty, Hello};

use crate::fake::*;
use crate::fixture::*;

#[track_caller]
fn assert_refuses(world: &World, command: &mut Command, words: &str) {
    let mut daemon = world.launch("refused", command);
    assert_eq!(daemon.wait().code(), Some(1));
    let log = daemon.log();
    assert!(log.contains(words) && log.lines().count() == 1, "{log}");
}

#[test]
fn keygen_and_pubkey_print_one_line_each() {
    let world = World::new();
    let line = String::from_utf8(spry().arg("keygen").output().unwrap().stdout).unwrap();
    fs::write(world.path("new.key"), &line).unwrap();
    let public = spry().arg("pubkey").stdin(File::open(world.path("new.key")).unwrap()).output().unwrap();
    assert_eq!(public.stdout, format!("{}\n", line.parse::<SecretKey>().unwrap().public()).as_bytes());
    assert_ne!(spry().arg("keygen").output().unwrap().stdout, line.as_bytes());
    assert_refuses(&world, spry().arg("pubkey").stdin(File::open(world.path("page")).unwrap()), "not a key");
}

#[test]
fn serve_refuses_a_wrong_key_an_unknown_domain_and_a_busy_directory() {
    let world = World::new();
    let wrong = world.policy_with_wrong_key("cdn");
    assert_refuses(&world, &mut world.serve_command("cdn", &wrong), "cdn.key is not the key");
    assert_refuses(&world, &mut world.serve_command("cnd", &world.policy), "has cdn, customer");
    let first = world.serve("cdn");
    assert_refuses(&world, &mut world.serve_command("cdn", &world.policy), "another Spry is using");
    first.process();
}

#[test]
fn a_daemon_takes_over_from_one_that_crashed_and_leaves_nothing() {
    let world = World::new();
    drop(world.serve("cdn"));
    for signal in [Signal::TERM, Signal::INT] {
        let mut cdn = world.serve("cdn");
        let _process = cdn.process();
        cdn.signal(signal);
        assert!(cdn.wait().success());
        assert!(["spry.sock", "spry.work"].iter().all(|name| !cdn.state.join(name).exists()));
    }
}

#[test]
fn only_a_hello_of_this_version_at_home_is_welcomed() {
    let world = World::new();
    let (cdn, customer) = (world.serve("cdn"), world.serve("customer"));
    assert_fails(cdn.dial().ask(Ask::Hello(Hello { version: 0, forked: false })), "version 0");
    assert_fails(cdn.dial().ask(FETCH), "must start with hello");
    assert_fails(customer.dial().ask(HELLO), "programs start at cdn");
}

#[test]
fn a_malformed_request_ends_that_connection_alone() {
    let world = World::new();
    let cdn = world.serve("cdn");
    let bystander = cdn.process();
    for bytes in [&[255; 4][..], &[0; 4], &[2, 0, 0, 0, 255, 255]] {
        let mut process = cdn.process();
        process.0.write_all(bytes).unwrap();
        assert_eq!(process.0.read(&mut [0]).unwrap(), 0);
    }
    assert_eq!(bystander.ask(FETCH), Answer::Snapshot(Vec::new()));
}

#[test]
fn the_pagemap_is_that_of_whoever_made_the_proof() {
    let world = World::new();
    let cdn = world.serve("cdn");
    let process = cdn.process();
    process.tell_with(Ask::Pagemap(Empty {}), Some(&UnixStream::pair().unwrap().0));
    let pagemap = process.answer_with().1.unwrap();
    let path = fs::read_link(format!("/proc/self/fd/{}", pagemap.as_raw_fd())).unwrap();
    assert_eq!(path.to_str().unwrap(), format!("/proc/{}/pagemap", std::process::id()));
    for not_a_proof in [None, Some(&process.0), Some(&process.fork().0)] {
        process.tell_with(Ask::Pagemap(Empty {}), not_a_proof);
        assert_fails(process.answer(), "socket pair that its sender made");
    }
}

#[test]
fn a_child_shares_its_parents_open_files_at_home() {
    let world = World::new();
    let cdn = world.serve("cdn");
    let parent = cdn.process();
    let (page, placeholder) = parent.reserve("cdn");
    parent.ask(open(page, &world.path("page")));
    let (child, inherited) = (parent.fork(), placeholder.try_clone().unwrap());
    assert_eq!(reply(&parent.ask(read(page, 3))).data, b"abc");
    drop((parent, placeholder));
    assert_eq!(reply(&child.ask(read(page, 3))).data, b"def");
    drop(inherited);
    // Another test's fork may hold a copy for a moment.
    eventually("the file closes", || reply(&child.ask(read(page, 3))).result == -i64::from(libc::ESTALE));
}

#[test]
fn a_trial_serves_every_domain_until_the_last_process_ends() {
    let world = World::new();
    let (policy, temporary) = (world.path("trial.yaml"), world.path("tmp"));
    let domains = "version: 1\nhome: cdn\ndomains: { cdn: {}, customer: {}, third: {} }\n";
    fs::write(&policy, format!("{domains}resources: {{ path: /a, owner: customer, access: migrate }}"))
        .unwrap();
    fs::create_dir(&temporary).unwrap();
    let (ours, theirs) = UnixStream::pair().unwrap();
    let mut trial = world.launch(
        "trial",
        (spry().args(["trial", "--policy"]).arg(policy).arg("--capture").arg(world.path("capture")))
            .env("TMPDIR", &temporary)
            .stdin(OwnedFd::from(theirs)),
    );
    let parent = Process::new(ours);
    assert_eq!(parent.plant(), DONE);
    parent.visit(&[], b"left by the parent");
    let child = parent.fork();
    drop(parent);
    assert_eq!(child.plant(), DONE);
    assert_eq!(child.visit(&[FETCH], b""), [Answer::Snapshot(b"left by the parent".into())]);
    assert_eq!(temporary.read_dir().unwrap().count(), 1);
    drop(child);
    assert!(trial.wait().success());
    assert_eq!((trial.log().as_str(), temporary.read_dir().unwrap().count()), ("", 0));
    assert!(holds(&fs::read(world.path("capture")).unwrap(), b"left by the parent"), "the twin sent it home");
}
