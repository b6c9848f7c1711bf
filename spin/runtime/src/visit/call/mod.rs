//! Call visits, as the process sees them.
//!
//! A program that opens a key file reads a *stand-in*: the real public parts, and a marker in place of each secret
//! number. A few of its bytes carry a label, the *tripwire*, so that nothing computed from it can be written out.
//! A summary's *bindings* watch a library's functions for a marker. When the library loads the key, the tripwire
//! is lifted. When it is about to sign, the input goes to the key's owner, and the function returns the reply.

mod operands;
mod owner;
mod sign;
mod tripwire;

use std::ops::Range;

use summary::binding::{Binding, Effect};
use wire::keys::{Marker, StandIn, find_marker};

use self::operands::Operands;
pub use self::tripwire::{arms_tripwire, note_tripwire_users, tripwire_reason, warn_of_stand_in};
use super::report;
use crate::guest::stand_ins::watched::Site;
use crate::guest::{Action, Step, Task};
use crate::spry::{self, Ask};

/// The most that is searched for a marker. It is room for the encoding of the largest RSA key.
const LARGEST_KEY: u64 = 32 << 10;

/// Applies the bindings of the function that the thread is about to enter. True if it is not to run.
pub fn at_binding(task: &mut Task) -> Step<bool> {
    let Some(sites) = task.process.stand_ins.watched.at(task.cpu.rip) else { return Ok(false) };
    for site in sites.iter() {
        let Some((marker, places)) = marker_for(task, &site.binding) else { continue };
        if task.process.is_abroad() {
            return Err(Action::GoHome(format!("{} with a stand-in", site.symbol)));
        }
        let has_returned = match identify(task, marker) {
            Some(key) => apply(task, site, &key, places),
            None => apply_to_unknown(task, site),
        };
        if has_returned {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Anyone can put what looks like a marker in a number, such as a signature that is to be checked. So it can
/// fail the call, and must do no more.
fn apply_to_unknown(task: &mut Task, site: &Site) -> bool {
    let fails = match &site.binding.effect {
        Effect::Takes => {
            let algorithms = summary::KEY_ALGORITHMS.iter().map(|&it| it.to_owned());
            watch(task, algorithms);
            return false;
        }
        Effect::Gives | Effect::Public(_) => return false,
        Effect::Refuse { fails, .. } => *fails,
        Effect::Pads(pads) => pads.fails,
        Effect::Sign(sign) => sign.fails,
    };
    let reason =
        "it would use a copy of a stand-in key that Spry does not know; have it read the key's own file";
    report::refuse(task, &site.symbol, reason.to_owned());
    return_early(task, fails);
    true
}

fn marker_for(task: &Task, binding: &Binding) -> Option<(Marker, Range<u64>)> {
    let mut operands = Operands::new(task);
    let places = operands.region(&binding.key).filter(|places| places.end - places.start <= LARGEST_KEY)?;
    let marker = find_marker(&operands.bytes(&places)?)?;
    let holds = binding.when.as_ref().is_none_or(|when| when.eval(&mut operands).is_some_and(|it| it != 0));
    holds.then_some((marker, places))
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
        task.process.stand_ins.known.entry(marker).or_insert_with(|| key.clone());
    }
    watch(task, keys.iter().map(|key| key.algorithm.clone()));
}

fn watch(task: &mut Task, algorithms: impl Iterator<Item = String>) {
    let process = &mut *task.process;
    process.stand_ins.watched.algorithms.extend(algorithms);
    if process.stand_ins.watched.plant(&mut process.memory) {
        process.sites.relate(&mut process.memory);
        // A twin would take a breakpoint that it did not start with for the program's own.
        process.migration.forget_twins();
    }
}

fn apply(task: &mut Task, site: &Site, key: &StandIn, places: Range<u64>) -> bool {
    match &site.binding.effect {
        Effect::Takes => tripwire::lift_tripwire(task, key),
        Effect::Gives => tripwire::reset_tripwire(task, key, places),
        Effect::Public(region) => {
            let places = Operands::new(task).region(region);
            if let Some(places) = places.filter(|it| it.end - it.start == key.public.len() as u64) {
                let _ = task.process.memory.write(places.start, &key.public);
            }
        }
        Effect::Refuse { what, fails } => {
            let reason = format!(
                "it would {what} with {}, and a call visit only signs; use another key for that",
                describe(key)
            );
            report::refuse(task, &site.symbol, reason);
            return_early(task, *fails);
            return true;
        }
        Effect::Pads(pads) => {
            let result = if sign::defer_padding(task, pads).is_some() { pads.succeeds } else { pads.fails };
            return_early(task, result);
            return true;
        }
        Effect::Sign(sign) => {
            sign::sign(task, site, sign, key);
            return true;
        }
    }
    false
}

/// Returns from a function that has only just been entered.
fn return_early(task: &mut Task, result: i64) {
    match task.process.memory.load(task.sp()) {
        Ok(return_address) => task.turn_away(return_address, result),
        Err(_) => report::die(task, libc::SIGSEGV),
    }
}

/// `the key in /etc/site/tls.key (secret "tls-key" of customer)`
fn describe(StandIn { path, secret, owner, .. }: &StandIn) -> String {
    format!("the key in {} (secret \"{secret}\" of {owner})", String::from_utf8_lossy(path).escape_debug())
}
