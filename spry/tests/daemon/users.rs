//! What one user of home's socket cannot do to another, even without Spin's manners.

use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;

use rustix::process::{Gid, Resource, Rlimit, Uid, getrlimit, setrlimit};
use wire::local::claim::Intent;
use wire::local::{Claim, Empty, Plant, Reach, Request};

use crate::fake::*;
use crate::fixture::*;

const ALICE: u32 = 61001;
const BOB: u32 = 61002;

/// Credentials belong to a thread.
pub fn as_user<T: Send>(user: u32, work: impl FnOnce() -> T + Send) -> T {
    let (uid, gid) = (Uid::from_raw(user), Gid::from_raw(user));
    std::thread::scope(|scope| {
        let thread = scope.spawn(|| {
            rustix::thread::set_thread_res_gid(gid, gid, gid).unwrap();
            rustix::thread::set_thread_res_uid(uid, uid, uid).unwrap();
            work()
        });
        thread.join().unwrap()
    })
}

/// Alice may use the customer, and Bob may not.
fn world() -> World {
    let mut world = World::new();
    std::fs::set_permissions(world.path(""), PermissionsExt::from_mode(0o755)).unwrap();
    world.policy = world.policy.replace("  customer: { ", &format!("  customer: {{ users: {ALICE}, "));
    world
}

fn reach() -> Ask {
    Ask::Reach(Reach { domain: "customer".into(), insist: true })
}

#[test]
fn a_handle_cannot_be_worked_out_and_a_claim_is_its_makers_alone() {
    let world = world();
    let cdn = world.serve("cdn");
    let claim = |domain: &str| {
        Ask::Claim(Claim { path: b"/spool/x".into(), domain: domain.into(), intent: Intent::Create.into() })
    };
    let root = cdn.process();
    let (page, placeholder) = root.reserve("cdn");
    root.ask(open(page, &world.path("page")));
    let cookie = rustix::net::sockopt::socket_cookie(&placeholder).unwrap();
    as_user(BOB, || {
        let bob = cdn.process();
        let (own, _placeholder) = bob.reserve("cdn");
        for guess in (own - 200..own + 200).chain([cookie]) {
            assert!(reply(&bob.ask(read(guess, 3))).result < 0);
        }
        assert_eq!(reply(&bob.ask(claim("customer"))).data, b"customer");
        assert_eq!(reply(&bob.ask(claim("cdn"))).data, b"customer");
    });
    assert_eq!(reply(&root.ask(read(page, 3))).data, b"abc");
    assert_eq!(reply(&root.ask(claim("cdn"))).data, b"cdn");
}

#[test]
fn no_process_is_opened_up_for_another_user_or_dumped_unless_it_is_a_clone() {
    let world = world();
    let (cdn, _customer) = (world.serve("cdn"), world.serve("customer"));
    // It vouches for this very process, which is root's.
    let (proof, _) = UnixStream::pair().unwrap();
    let plant = |process: &Process| {
        assert_eq!(process.ask(reach()), DONE);
        process.tell_with(Ask::Plant(Plant { domain: "customer".into() }), Some(&proof));
        process.answer()
    };
    as_user(ALICE, || {
        let alice = cdn.process();
        alice.tell_with(Ask::Pagemap(Empty {}), Some(&proof));
        assert_fails(alice.answer(), "is not user 61001's");
        assert_fails(plant(&alice), "is not user 61001's");
    });
    assert_fails(plant(&cdn.process()), "did not close its descriptors");
}

#[test]
fn a_restart_neither_gives_nor_takes_the_right_to_a_peer() {
    let world = world();
    let (cdn, _customer) = (world.serve("cdn"), world.serve("customer"));
    let lease = || {
        let process = cdn.dial();
        process.tell(HELLO);
        process.answer_with().1.unwrap()
    };
    let (roots, bobs) = (lease(), as_user(BOB, lease));
    drop(cdn);
    let cdn = world.serve("cdn");
    let [root, bob] = [roots, bobs].map(|lease| {
        as_user(BOB, || {
            let process = cdn.dial();
            wire::frame::send(process.0.as_fd(), &Request { kind: Some(HELLO) }, Some(lease.as_fd()))
                .unwrap();
            assert!(matches!(process.answer(), Answer::Welcome(_)));
            process.ask(reach())
        })
    });
    assert_eq!(root, DONE);
    assert_fails(bob, "user 61002 may not use customer");
}

#[test]
fn one_user_cannot_crowd_out_another() {
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();
    let world = world();
    let cdn = world.serve("cdn");
    let crowd = as_user(BOB, || {
        let bob = cdn.process();
        let placeholders = Vec::from_iter((1..2048).map(|_| bob.reserve("cdn")));
        assert_eq!(reply(&bob.ask(Ask::Reserve("cdn".into()))).result, -i64::from(libc::ENFILE));
        assert_fails(bob.ask(Ask::Fork(Empty {})), "has 2048 processes");
        assert_fails(cdn.dial().answer(), "has 2048 processes");
        (bob, placeholders)
    });
    as_user(ALICE, || cdn.process());
    drop(crowd);
    let is_welcome = || {
        let bob = cdn.dial();
        // Spry may have refused it and hung up already.
        let _ = wire::frame::send(bob.0.as_fd(), &Request { kind: Some(HELLO) }, None);
        matches!(bob.answer(), Answer::Welcome(_))
    };
    as_user(BOB, || eventually("Bob is let in again", is_welcome));
}

#[test]
fn a_request_that_root_finishes_or_makes_for_a_user_is_not_roots() {
    let world = world();
    let cdn = world.serve("cdn");
    let frame = wire::frame::encode(&Request { kind: Some(FETCH) }).unwrap();
    let is_answered = |launcher, first_bytes: usize| {
        let mut process = as_user(launcher, || cdn.process());
        as_user(BOB, || (&process.0).write_all(&frame[..first_bytes]).unwrap());
        process.0.write_all(&frame[first_bytes..]).unwrap();
        process.0.read(&mut [0]).is_ok_and(|count| count == 1)
    };
    assert!(is_answered(0, 0) && is_answered(BOB, frame.len()));
    assert!(!is_answered(0, frame.len() - 1) && !is_answered(BOB, 0));
}
