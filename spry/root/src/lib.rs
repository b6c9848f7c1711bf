//! Spry's root process, which does only what needs privilege. Of Spry's code, it runs this crate and `spry-common`.
//!
//! The main process, which parses all that peers and programs send, has no privilege. For each job it passes the
//! root process a new [`Connection`], which gets a thread here. Whatever a job holds is released when its connection
//! closes, and the process exits when the control connection, on which the others are passed, does.
//!
//! Nothing here believes the main process where it can check. Where there is no privilege to drop, or no remote
//! peer, [`serve`] runs on a thread of the main process instead.

mod clones;
mod reload;
mod resources;
mod twins;

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, ensure};
use criu_glue::Criu;
use rustix::thread::{UnshareFlags, unshare_unsafe};
use spry_common::protocol::{Connection, Job, ResourceRequest, carried};
use spry_common::{Current, Locked, Origin, Rules, STEP};

use self::resources::{Opener, facts};
pub use self::twins::check_images;

/// How long jobs may take to wind up once the main process has gone. Twins die with this process anyway.
pub const SHUTDOWN_GRACE: Duration = Duration::from_secs(1);

/// The whole life of the root process, from just after the fork.
pub fn run(socket: UnixStream, rules: Current, origin: Origin) -> ! {
    // The terminal's signals are for the main process, which ends this one in good order.
    let _ = rustix::process::setsid();
    let _ = rustix::thread::set_name(c"spry-root");
    // So is SIGHUP, which `killall` would send to both.
    let _ = nix::sys::signal::SigSet::from(nix::sys::signal::SIGHUP).thread_block();
    serve(&Connection(socket), rules, Some(origin));
    std::process::exit(0)
}

/// Returns when the main process has gone.
pub fn serve(control: &Connection, rules: Current, origin: Option<Origin>) {
    let (rules, (busy, idle)) = (Arc::new(rules), mpsc::channel());
    while let Ok(((), fd)) = control.receive() {
        // If a connection gets no descriptor or no thread, it closes, and only its job fails.
        let Some(connection) = fd.map(|fd| Connection(fd.into())) else { continue };
        let (rules, origin, busy): (_, _, Sender<()>) = (rules.clone(), origin.clone(), busy.clone());
        let _ = std::thread::Builder::new().spawn(move || {
            handle(&connection, &rules, origin.as_ref()).unwrap_or_else(|error| connection.report(&error));
            drop(busy);
        });
    }
    drop(busy);
    let _ = idle.recv_timeout(SHUTDOWN_GRACE);
}

fn handle(connection: &Connection, rules: &Arc<Current>, origin: Option<&Origin>) -> Result<()> {
    match connection.receive()? {
        // A trial has no next Spry to store anything for.
        (Job::Resources, store) => perform_calls(
            connection,
            rules,
            origin.map(|_| carried(store)).transpose()?.map(UnixStream::from),
        ),
        (Job::Criu, _) => criu().and_then(|_| connection.send((), None)),
        (Job::Listen(address), _) => connection.send((), Some(listen(&rules.get(), &address)?.as_fd())),
        (Job::Reload, _) => reload::handle(connection, rules, origin),
        (Job::Facts(path), _) => connection.send(facts(&rules.get(), &path)?.to_string(), None),
        (Job::Pagemap(user), proof) => clones::send_pagemap(connection, proof, user),
        (Job::Clone(user), proof) => clones::handle(connection, proof, user),
        (Job::Restore, socket) => twins::handle(connection, &rules.get(), carried(socket)?),
    }
}

fn perform_calls(connection: &Connection, rules: &Arc<Current>, store: Option<UnixStream>) -> Result<()> {
    // SAFETY: this affects no descriptor. It gives the thread its own umask, where the kernel allows.
    let _ = unsafe { unshare_unsafe(UnshareFlags::FS) };
    if let Some(store) = &store {
        store.set_read_timeout(Some(STEP)).and_then(|()| store.set_write_timeout(Some(STEP)))?;
    }
    let mut opener = Opener::new(rules.clone(), store.map(Connection))?;
    loop {
        match connection.receive()?.0 {
            ResourceRequest::Call(request) => {
                let (outcome, fd) = opener.call(&request.0, request.1, request.2);
                connection.send(outcome, fd.as_ref().map(AsFd::as_fd))?;
            }
            ResourceRequest::Copies(request) => {
                connection.send(opener.answer(&request.0, request.1, request.2), None)?;
            }
            ResourceRequest::Remember => {
                opener.remember();
                connection.send((), None)?;
            }
            ResourceRequest::Forget(number) => {
                opener.forget(number);
                connection.send((), None)?;
            }
        }
    }
}

fn listen(Rules { policy, named, .. }: &Rules, address: &str) -> Result<TcpListener> {
    let policy::Domain { hosts, replicas, .. } = &policy.domains[&named.domain];
    ensure!(hosts.iter().any(|host| host.address.as_deref() == Some(address)), "it is not in the policy");
    if *replicas == 1 {
        return Ok(TcpListener::bind(address)?);
    }
    // The address names them all, so each listens on every interface.
    let port = address.rsplit(':').next().unwrap_or_default().parse()?;
    let everywhere = [(Ipv6Addr::UNSPECIFIED, port).into(), SocketAddr::from((Ipv4Addr::UNSPECIFIED, port))];
    Ok(TcpListener::bind(&everywhere[..])?)
}

/// Looks for CRIU when it is first needed, and again each time until it is found.
fn criu() -> Result<Arc<Criu>> {
    static FOUND: Mutex<Option<Arc<Criu>>> = Mutex::new(None);
    let mut found = FOUND.locked();
    let criu = found.take().map_or_else(|| Criu::find().map(Arc::new), Ok)?;
    Ok(found.insert(criu).clone())
}
