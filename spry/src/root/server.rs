//! The root process's loop, and the jobs that are too small for a file of their own.

use std::net::TcpListener;
use std::os::fd::AsFd;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Result, ensure};
use criu_glue::Criu;
use rustix::thread::{UnshareFlags, unshare_unsafe};

use super::line::{DONE, Line, Request, Word, carried, out_of_turn};
use super::{Origin, clones, reload, twins};
use crate::resources::{Opener, facts};
use crate::rules::{Current, Rules};

/// How long jobs may take to wind up once the main process has gone. Twins die with this process anyway.
pub const LAST_CALL: Duration = Duration::from_secs(1);

/// Returns when the main process has gone.
pub fn serve(exchange: &Line, rules: Current, origin: Option<Origin>) {
    let (rules, (busy, idle)) = (Arc::new(rules), mpsc::channel());
    while let Ok((_, fd)) = exchange.receive() {
        // A line that cannot be taken or given a thread closes, which fails its job alone.
        let Some(line) = fd.map(|fd| Line(fd.into())) else { continue };
        let (rules, origin, busy): (_, _, Sender<()>) = (rules.clone(), origin.clone(), busy.clone());
        let _ = std::thread::Builder::new().spawn(move || {
            converse(&line, &rules, origin.as_ref()).unwrap_or_else(|error| line.report(&error));
            drop(busy);
        });
    }
    drop(busy);
    let _ = idle.recv_timeout(LAST_CALL);
}

fn converse(line: &Line, rules: &Arc<Current>, origin: Option<&Origin>) -> Result<()> {
    match line.receive()? {
        (Word::Calls(_), _) => perform_calls(line, rules),
        (Word::Criu(_), _) => criu().and_then(|_| line.send(DONE, None)),
        (Word::Listen(address), _) => line.send(DONE, Some(listen(&rules.get(), &address)?.as_fd())),
        (Word::Reload(_), _) => reload::attend(line, rules, origin),
        (Word::Facts(path), _) => line.send(Word::Facts(facts(&rules.get(), &path)?.to_string()), None),
        (Word::Pagemap(sender), proof) => clones::send_pagemap(line, proof, sender.user),
        (Word::Clone(sender), proof) => clones::attend(line, proof, sender.user),
        (Word::Restore(_), socket) => twins::attend(line, &rules.get(), carried(socket)?),
        _ => Err(out_of_turn()),
    }
}

fn perform_calls(line: &Line, rules: &Arc<Current>) -> Result<()> {
    // SAFETY: this affects no descriptor. It gives the thread its own umask, where the kernel allows.
    let _ = unsafe { unshare_unsafe(UnshareFlags::FS) };
    let mut opener = Opener::new(rules.clone())?;
    loop {
        match line.receive()?.0 {
            Word::Call(Request { who, call }) => {
                let (outcome, fd) = opener.call(&who, call);
                line.send(Word::Outcome(outcome), fd.as_ref().map(AsFd::as_fd))?;
            }
            Word::Forget(number) => {
                opener.forget(number);
                line.send(DONE, None)?;
            }
            _ => return Err(out_of_turn()),
        }
    }
}

pub fn listen(Rules { policy, named, .. }: &Rules, address: &str) -> Result<TcpListener> {
    let hosts = &policy.domains[&named.domain].hosts;
    ensure!(hosts.iter().any(|host| host.address.as_deref() == Some(address)), "it is not in the policy");
    Ok(TcpListener::bind(address)?)
}

/// Looks for CRIU when it is first needed, and again each time until it is found.
pub fn criu() -> Result<Arc<Criu>> {
    static FOUND: Mutex<Option<Arc<Criu>>> = Mutex::new(None);
    let mut found = FOUND.lock().unwrap_or_else(PoisonError::into_inner);
    let criu = found.take().map_or_else(|| Criu::find().map(Arc::new), Ok)?;
    Ok(found.insert(criu).clone())
}
