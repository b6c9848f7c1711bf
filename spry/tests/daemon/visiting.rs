//! Twins, the vault and handles, and how they end.

use std::fs;
use std::io::Write;
use std::os::unix::net::UnixStream;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Signal, kill_process, test_kill_process};
use wire::local::{Empty, Failure, Move};
use wire::peer::{Envelope, envelope::Kind};

use crate::fake::*;
use crate::fixture::*;

const SECRET: &[u8] = b"the labelled bytes that stay behind";

fn start() -> (World, Daemon, Daemon) {
    let world = World::new();
    let (customer, cdn) = (world.serve("customer"), world.serve("cdn"));
    (world, cdn, customer)
}

fn vault(snapshot: &[u8]) -> [Answer; 1] {
    [Answer::Snapshot(snapshot.into())]
}

#[test]
fn a_twin_uses_its_owners_files_and_each_departure_replaces_the_snapshot() {
    let (world, cdn, _customer) = start();
    let process = cdn.process();
    process.depart(&[], b"");
    assert_request_error(process.answer(), Next::Retry, "twin");
    assert_fails(process.ask(Ask::Move(Move { domain: "cdn".into(), ..Move::default() })), "no such peer");
    assert_eq!(process.plant(), DONE);
    let (token, _placeholder) = process.open_abroad(&world.path("token"), b"first");
    let large = vec![7; 3 << 20];
    let answers = process.visit(&[FETCH, read(token, 4)], &large);
    assert_eq!(answers[..1], vault(b"first"));
    assert_eq!(reply(&answers[1]).data, b"0123");
    assert_eq!(reply(&answers[1]).labelled[0].secrets, ["token"]);
    assert!(process.visit(&[FETCH], b"") == vault(&large));
}

#[test]
fn a_snapshot_never_reaches_home_unless_the_twin_sends_it() {
    let (world, cdn, _customer) = start();
    let process = cdn.planted();
    let captured = || holds(&fs::read(world.path("cdn.capture")).unwrap(), SECRET);
    process.visit(&[], SECRET);
    assert!(!captured());
    process.visit(&[FETCH], b"");
    assert!(captured());
}

#[test]
fn mapped_files_travel_once_and_a_new_twin_replaces_the_old() {
    let (world, cdn, customer) = start();
    let process = cdn.planted();
    let first = customer.twins();
    assert_eq!(process.plant(), DONE);
    eventually("the first twin is replaced", || matches!(customer.twins()[..], [twin] if [twin] != *first));
    let wants = frames::<Envelope>(&fs::read(world.path("cdn.capture")).unwrap()).into_iter().filter_map(
        |envelope| if let Some(Kind::Want(want)) = envelope.kind { Some(want.files.len()) } else { None },
    );
    assert!(matches!(wants.collect::<Vec<_>>()[..], [(1..), 0]));
}

#[test]
fn a_child_keeps_the_snapshot_and_handles_of_a_parent_that_exits_at_once() {
    let (world, cdn, _customer) = start();
    let parent = cdn.planted();
    let (token, _placeholder) = parent.open_abroad(&world.path("token"), SECRET);
    let child = parent.fork().fork();
    parent.visit(&[read(token, 4)], b"the parent's next");
    drop(parent);
    child.depart(&[], b"");
    assert_request_error(child.answer(), Next::Retry, "twin");
    assert_eq!(child.plant(), DONE);
    let answers = child.visit(&[FETCH, read(token, 4)], b"");
    assert_eq!(answers[..1], vault(SECRET));
    assert_eq!(reply(&answers[1]).data, b"4567");
}

#[test]
fn exec_drops_the_twin_and_the_snapshot_but_not_the_handles() {
    let (world, cdn, customer) = start();
    let process = cdn.planted();
    let (token, _placeholder) = process.open_abroad(&world.path("token"), SECRET);
    assert_eq!(process.ask(Ask::Exec(Empty {})), DONE);
    customer.await_no_twins();
    eventually("the vault is empty", || customer.vault().is_empty());
    process.depart(&[], b"");
    assert_request_error(process.answer(), Next::Forget, "no longer has");
    process.forget();
    assert_eq!(process.plant(), DONE);
    let answers = process.visit(&[FETCH, read(token, 4)], b"");
    assert_eq!(answers[..1], vault(b""));
    assert_eq!(reply(&answers[1]).data, b"0123");
}

#[test]
fn a_placeholder_is_as_ready_as_its_socket_and_closes_it() {
    let (world, cdn, _customer) = start();
    let process = cdn.planted();
    let (socket, placeholder, mut server) = world.connect(&process, b"");
    let is_readable =
        || poll(&mut [PollFd::new(&placeholder, PollFlags::IN)], Some(&Timespec::default())) == Ok(1);
    let settle = || {
        process.tell_with(Ask::Settle(b"described".into()), Some(&placeholder));
        process.answer();
    };
    settle();
    assert!(!is_readable());
    server.write_all(b"xy").unwrap();
    eventually("the placeholder is readable", is_readable);
    for is_left in [true, false] {
        process.visit(&[read(socket, 1)], b"");
        settle();
        assert_eq!(is_readable(), is_left);
    }
    let other = cdn.process();
    other.tell_with(Ask::Identify(Empty {}), Some(&placeholder));
    assert_eq!(reply(&other.answer()).data, b"described");
    server.shutdown(std::net::Shutdown::Write).unwrap();
    eventually("the placeholder shows the end", is_readable);
    drop(placeholder);
    assert_closes(server);
}

/// Leaves a snapshot and stays abroad, then checks that `end` leaves the customer with nothing.
fn assert_cleans_up(end: impl FnOnce((Process, UnixStream), &World, Daemon) -> Daemon) {
    let (world, cdn, customer) = start();
    let process = cdn.planted();
    let (_, placeholder, server) = world.connect(&process, SECRET);
    process.depart(&[FETCH, AWAIT_SIGNAL], b"");
    assert!(matches!(&customer.vault()[..], [file] if file.len() > SECRET.len() && !holds(file, SECRET)));
    assert!(customer.memory_holds(b"customer.capture"), "the search finds what is there");
    assert_eq!(customer.twins().len(), 1);
    let _cdn = end((process, placeholder), &world, cdn);
    assert_closes(server);
    customer.await_no_twins();
    eventually("the vault is empty", || customer.vault().is_empty());
    assert!(!customer.memory_holds(SECRET));
}

#[test]
fn the_end_of_a_process_ends_it_everywhere() {
    assert_cleans_up(|process, _, cdn| {
        drop(process);
        cdn
    });
}

#[test]
fn so_does_its_end_while_its_spry_is_away() {
    assert_cleans_up(|process, world, cdn| {
        drop(cdn);
        drop(process);
        world.serve("cdn")
    });
}

#[test]
fn a_peer_that_restarts_has_its_snapshots_but_not_its_twins() {
    let (world, cdn, mut customer) = start();
    let process = cdn.planted();
    let (_, placeholder, _server) = world.connect(&process, SECRET);
    process.depart(&[AWAIT_SIGNAL], b"");
    let twin = customer.twins()[0];
    customer.signal(Signal::TERM);
    assert_request_error(process.answer(), Next::Retry, "lost the link to customer");
    let patience = PATIENCE.try_into().unwrap();
    assert_eq!(
        poll(&mut [PollFd::new(&placeholder, PollFlags::IN)], Some(&patience)),
        Ok(1),
        "a waiter wakes"
    );
    assert!(customer.wait().success());
    assert!(test_kill_process(twin).is_err());

    let _customer = world.serve("customer");
    let child = process.fork();
    assert_eq!(child.plant(), DONE);
    assert_eq!(child.visit(&[FETCH], b""), vault(SECRET));
}

#[test]
fn a_twin_that_dies_idle_can_be_replanted_with_its_snapshot() {
    let (_world, cdn, customer) = start();
    let process = cdn.planted();
    process.visit(&[], SECRET);
    kill_process(customer.twins()[0], Signal::KILL).unwrap();
    customer.await_no_twins();
    process.depart(&[], b"");
    assert_request_error(process.answer(), Next::Retry, "twin");
    assert_eq!(process.plant(), DONE);
    assert_eq!(process.visit(&[FETCH], b""), vault(SECRET));
}

#[test]
fn a_twin_that_dies_stops_or_oversteps_fails_the_move() {
    let (_world, cdn, customer) = start();
    let stop = Ask::Stop(Failure { message: "cannot go on".into() });
    let fork = Ask::Fork(Empty {});
    for (step, next, words) in [
        (DIE, Next::Retry, "twin in customer died"),
        (stop, Next::Stop, "cannot go on"),
        (fork, Next::Fail, "only a process at home"),
    ] {
        let process = cdn.planted();
        process.depart(&[step], b"");
        assert_request_error(process.answer(), next, words);
        customer.await_no_twins();
    }
}

#[test]
fn a_recall_signals_the_twin() {
    let (_world, cdn, _customer) = start();
    let process = cdn.planted();
    process.depart(&[AWAIT_SIGNAL], SECRET);
    process.tell(RECALL);
    assert_eq!(process.arrive(), []);

    // One that comes too late is not answered, and does not touch the next visit.
    process.tell(RECALL);
    assert_eq!(process.visit(&[FETCH], b""), vault(SECRET));
}

#[test]
fn a_lingering_visitor_holds_up_no_other() {
    let (_world, cdn, _customer) = start();
    let lingering = cdn.planted();
    lingering.depart(&[AWAIT_SIGNAL], b"");
    std::thread::scope(|scope| {
        for number in 0..3 {
            let cdn = &cdn;
            scope.spawn(move || {
                let process = cdn.planted();
                process.visit(&[], &[number]);
                (0..50).for_each(|_| assert_eq!(process.visit(&[FETCH], &[number]), vault(&[number])));
            });
        }
    });
    lingering.tell(RECALL);
    assert_eq!(lingering.arrive(), []);
}
