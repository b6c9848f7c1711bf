//! Call visits, as the process sees them.
//!
//! A program that opens a key file reads a *stand-in*: the real public parts, and a marker in place of each secret
//! number. A few of its bytes carry a label, the *tripwire*, so that nothing computed from it can be written out.
//! A summary's *bindings* watch a library's functions for a marker. When the library loads the key, the tripwire
//! is lifted from the library's copy. When it is about to sign, the input goes to the key's owner, and the function returns the reply.
//!
//! A credential, such as a password, has no public part and no room for a marker. Its stand-in is random text, all of
//! which has the tripwire for good, and it is known by its value.

mod answer;
mod credentials;
mod derived;
mod hmac;
mod offered;
mod operands;
mod owner;
mod private_key;
mod transport;
mod tripwire;

use std::collections::btree_map::Entry::Vacant;
use std::ops::Range;
use std::rc::Rc;

use summary::CREDENTIAL;
use summary::binding::{Binding, Effect};
use wire::keys::{Marker, StandIn, find_marker};

use self::answer::{Disposition, Handled};
use self::operands::Operands;
pub use self::tripwire::{
    arms_tripwire, inherit_credentials, isolate_copy_by, note_tripwire_users, tripwire_reason,
    warn_of_stand_in,
};
use crate::guest::stand_ins::watched::Site;
use crate::guest::{Action, Process, Step, Task};
use crate::spry::{self, Ask};

/// The most that is searched for a marker. It is room for the encoding of the largest RSA key.
const LARGEST_KEY: u64 = 32 << 10;

/// Applies the bindings of the function that the thread is about to enter. True if it is not to run.
pub fn at_binding(task: &mut Task) -> Step<bool> {
    if answer::finish_deferred(task)? == Disposition::Skipped {
        return Ok(true);
    }
    for site in task.process.stand_ins.watched.at(task.cpu.rip) {
        let binding = &site.binding;
        if binding.when.as_ref().is_some_and(|it| it.eval(&mut Operands::new(task)).unwrap_or(0) == 0) {
            continue;
        }
        if binding.effect == Effect::Isolates {
            tripwire::isolate_copy(task, binding);
            continue;
        }
        let is_by_value = matches!(binding.effect, Effect::Hmac(_) | Effect::Offered(_));
        let marked = if is_by_value { None } else { marker_for(task, binding) };
        // A twin follows nothing, since what it noted would not travel home.
        if task.process.is_abroad() && (is_by_value || marked.is_some()) {
            return Err(Action::GoHome(format!("{} with a stand-in", site.symbol)));
        }
        let handled = match (&binding.effect, marked) {
            (Effect::Hmac(step), _) => hmac::step(task, &site, step),
            (Effect::Offered(offer), _) => offered::call(task, &site, offer),
            (Effect::Parses, _) => Ok(tripwire::begin_parsing(task, &site)),
            (_, None) => Ok(Disposition::Runs),
            (_, Some((marker, places))) => match identify(task, marker) {
                Some(key) => apply(task, &site, &key, places),
                None => apply_to_unknown(task, &site),
            },
        };
        if handled.unwrap_or_else(|reason| answer::refuse(task, &site, reason)) == Disposition::Skipped {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Anyone can put what looks like a marker in a number, such as a signature that is to be checked. So it can
/// fail the call, and must do no more.
fn apply_to_unknown(task: &mut Task, site: &Rc<Site>) -> Handled {
    match &site.binding.effect {
        Effect::Takes => watch(task, summary::KEY_ALGORITHMS.iter().map(|&it| it.to_owned())),
        Effect::Gives | Effect::Public | Effect::Answers => {}
        _ => {
            let reason = "it would use a copy of a stand-in key that Spry does not know; have it read the key's own file";
            return Err(reason.into());
        }
    }
    Ok(Disposition::Runs)
}

fn marker_for(task: &Task, binding: &Binding) -> Option<(Marker, Range<u64>)> {
    let mut operands = Operands::new(task);
    let places =
        operands.region(binding.key.as_ref()?).filter(|places| places.end - places.start <= LARGEST_KEY)?;
    Some((find_marker(&operands.bytes(&places)?)?, places))
}

/// A stand-in that has come from another program is not in this one's table.
fn identify(task: &mut Task, marker: Marker) -> Option<StandIn> {
    if !task.process.stand_ins.known.contains_key(&marker) {
        let (reply, _) = spry::reply_to(Ask::StandIn(marker.into()), None).ok()?;
        learn(task, &reply.stand_in?.keys);
    }
    task.process.stand_ins.known.get(&marker).cloned()
}

/// Remembers stand-ins, and starts to watch the functions that use keys of their kinds.
fn learn(task: &mut Task, keys: &[StandIn]) {
    for key in keys {
        let Ok(marker) = key.marker[..].try_into() else { continue };
        let stand_ins = &mut task.process.stand_ins;
        if let Vacant(place) = stand_ins.known.entry(marker)
            && place.insert(key.clone()).algorithm == CREDENTIAL
        {
            credentials::learn(&mut stand_ins.macs, marker, key);
        }
    }
    watch(task, keys.iter().map(|key| key.algorithm.clone()));
}

fn watch(task: &mut Task, algorithms: impl Iterator<Item = String>) {
    let has_planted = super::suspend::watch_suspendable(task);
    let process = &mut *task.process;
    let watched = &mut process.stand_ins.watched;
    let known = watched.algorithms.len();
    watched.algorithms.extend(algorithms);
    if watched.algorithms.len() > known && watched.plant(&mut process.memory) || has_planted {
        note_breakpoints(process);
    }
}

fn note_breakpoints(process: &mut Process) {
    process.sites.relate(&mut process.memory);
    // A twin would take a breakpoint that it did not start with for the program's own.
    process.role.forget_twins();
}

fn apply(task: &mut Task, site: &Rc<Site>, key: &StandIn, places: Range<u64>) -> Handled {
    match &site.binding.effect {
        Effect::Takes => tripwire::lift_tripwire(task, key, places),
        Effect::Gives if !task.process.stand_ins.watched.is_carrier => {
            let middle = places.start.midpoint(places.end);
            tripwire::reset_tripwire(task, tripwire::marker(key), middle..middle + 1);
        }
        // The owner chose its size. One that does not fit spoils only that owner's key.
        Effect::Public => {
            return answer::succeed(task, site, key.public.clone()).or(Ok(Disposition::Runs));
        }
        Effect::Answers => return answer::succeed(task, site, Vec::new()),
        Effect::Refuse(what) => {
            let key = describe(key);
            return Err(format!("it would {what} with {key}, which no call does; use another key for that"));
        }
        Effect::Pads(usage) => return private_key::defer_padding(task, site, usage),
        Effect::Perform(usage) => return private_key::perform(task, site, usage, key),
        Effect::Parses | Effect::Gives | Effect::Isolates | Effect::Hmac(_) | Effect::Offered(_) => {}
    }
    Ok(Disposition::Runs)
}

/// `the key in /etc/site/tls.key (secret "tls-key" of customer)`
fn describe(StandIn { algorithm, path, secret, owner, .. }: &StandIn) -> String {
    let (kind, path) =
        (if algorithm == CREDENTIAL { CREDENTIAL } else { "key" }, String::from_utf8_lossy(path));
    format!("the {kind} in {} (secret \"{secret}\" of {owner})", path.escape_debug())
}
