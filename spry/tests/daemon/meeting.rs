//! How two daemons find each other, and what a process is told when they cannot.

use rustix::process::Signal;

use crate::fake::*;
use crate::fixture::*;

#[test]
fn either_may_dial_and_either_may_start_first() {
    for listener in ["cdn", "customer"] {
        let world = World::with_address_for(listener);
        let mut daemons = [world.serve("cdn"), world.serve("customer")];
        assert_eq!(daemons[0].planted().visit(&[], b""), []);
        daemons[0].signal(Signal::TERM);
        daemons[0].wait();
        assert_eq!(world.serve("cdn").planted().visit(&[], b""), []);
    }
}

#[test]
fn an_absent_peer_is_named() {
    let (dialled, dialling) = (World::new(), World::with_address_for("cdn"));
    std::thread::scope(|scope| {
        scope.spawn(|| assert_fails(dialled.serve("cdn").process().plant(), "cannot reach customer at 127."));
        assert_fails(dialling.serve("cdn").process().plant(), "customer has not connected");
    });
}

/// Gives `domain` the policy that `edit` makes, and tries to plant with each domain as the listener.
fn assert_cannot_meet(domain: &str, edit: impl Fn(&World) -> String + Sync, words: &str) {
    let attempt = |listener| {
        let world = World::with_address_for(listener);
        let start = |name| {
            let policy = if name == domain { edit(&world) } else { world.policy.clone() };
            world.start(name, &mut world.serve_command(name, &policy))
        };
        let (_customer, cdn) = (start("customer"), start("cdn"));
        assert_fails(cdn.process().plant(), words);
        let process = cdn.process();
        let (page, _placeholder) = process.reserve("cdn");
        assert_eq!(reply(&process.ask(open(page, &world.path("page")))).result as u64, page, "home goes on");
    };
    std::thread::scope(|scope| {
        scope.spawn(|| attempt("cdn"));
        attempt("customer");
    });
}

#[test]
fn a_peer_with_the_wrong_key_is_named() {
    assert_cannot_meet("cdn", |world| world.policy_with_wrong_key("customer"), "wrong key for customer");
}

#[test]
fn a_peer_that_has_the_wrong_key_for_home_is_named() {
    assert_cannot_meet("customer", |world| world.policy_with_wrong_key("cdn"), "does not accept cdn's key");
}

#[test]
fn a_rule_that_differs_is_named() {
    let unlabelled = |world: &World| world.policy.replace(", secret: token", ", access: migrate");
    assert_cannot_meet("cdn", unlabelled, "the policies disagree on secret of");
}

#[test]
fn a_missing_criu_is_named_with_its_host() {
    for (lacking, words) in [("cdn", "cdn cannot checkpoint"), ("customer", "customer cannot plant")] {
        let world = World::new();
        let [_customer, cdn] = ["customer", "cdn"].map(|name| {
            let mut command = world.serve_command(name, &world.policy);
            world.start(name, command.envs((name == lacking).then_some(("SPRY_CRIU", world.path("absent")))))
        });
        let answer = cdn.process().plant();
        assert_fails(answer.clone(), words);
        assert_fails(answer, "make criu");
    }
}

#[test]
fn a_peer_that_falls_silent_fails_the_move() {
    let mut world = World::new();
    world.policy = world.policy.replace("customer: { key", "customer: { timeout: 3s, key");
    let (customer, cdn) = (world.serve("customer"), world.serve("cdn"));
    let (process, bystander) = (cdn.planted(), cdn.planted());
    customer.signal(Signal::STOP);
    process.depart(&[AWAIT_SIGNAL], b"");
    assert_fails(process.answer(), "3s");
    eventually("the link closes", || cdn.log().contains("lost the link to customer: it has been silent"));
    bystander.depart(&[], b"");
    assert_request_error(bystander.answer(), Next::Retry, "twin");
}
