//! Call visits, as the process sees them.
//!
//! A program that opens a key file reads a *stand-in*: the real public parts, and a marker in place of each secret
//! number. A few of its bytes carry a label, the *tripwire*, so that nothing computed from it can be written out.
//! A summary's *bindings* watch a library's functions for a marker. When the library loads the key, the tripwire
//! is lifted. When it is about to sign, the input goes to the key's owner, and the function returns the reply.

mod operands;
mod sign;
mod tripwire;
mod watched;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use summary::binding::{Binding, Effect};
use wire::keys::{Marker, StandIn, find_marker};

use self::operands::Operands;
use self::watched::Site;
pub use self::watched::Watched;
use crate::spry::{self, Ask};
use crate::task::Task;

/// The most that is searched for a marker. It is room for the encoding of the largest RSA key.
const LARGEST_KEY: u64 = 32 << 10;

#[derive(Default)]
pub struct StandIns {
    pub watched: Watched,
    known: BTreeMap<Marker, StandIn>,
    /// Those that a library with bindings has loaded.
    taken: BTreeSet<Marker>,
    tripwire: tripwire::State,
    /// How many calls this process has made.
    calls: u64,
}

impl Task {
    /// Applies the bindings of the function that the thread is about to enter. True if it is not to run.
    pub fn at_binding(&mut self) -> bool {
        let Some(sites) = self.process.stand_ins.watched.at(self.cpu.rip) else { return false };
        for site in sites.iter() {
            let Some((marker, places)) = self.marker_for(&site.binding) else { continue };
            if self.process.is_abroad() {
                self.go_home(format!("{} with a stand-in", site.symbol));
                return true;
            }
            let has_returned = match self.identify(marker) {
                Some(key) => self.apply(site, &key, places),
                None => self.apply_to_unknown(site),
            };
            if has_returned {
                return true;
            }
        }
        false
    }

    /// Anyone can put what looks like a marker in a number, such as a signature that is to be checked. So it can
    /// fail the call, and must do no more.
    fn apply_to_unknown(&mut self, site: &Site) -> bool {
        let fails = match &site.binding.effect {
            Effect::Takes => {
                let algorithms = summary::KEY_ALGORITHMS.iter().map(|&it| it.to_owned());
                self.watch(algorithms);
                return false;
            }
            Effect::Gives | Effect::Public(_) => return false,
            Effect::Refuse { fails, .. } => *fails,
            Effect::Pads(pads) => pads.fails,
            Effect::Sign(sign) => sign.fails,
        };
        let reason =
            "it would use a copy of a stand-in key that Spry does not know; have it read the key's own file";
        self.refuse(&site.symbol, reason.to_owned());
        self.return_early(fails);
        true
    }

    fn marker_for(&self, binding: &Binding) -> Option<(Marker, Range<u64>)> {
        let mut operands = Operands::new(self);
        let places =
            operands.region(&binding.key).filter(|places| places.end - places.start <= LARGEST_KEY)?;
        let marker = find_marker(&operands.bytes(&places)?)?;
        let holds =
            binding.when.as_ref().is_none_or(|when| when.eval(&mut operands).is_some_and(|it| it != 0));
        holds.then_some((marker, places))
    }

    /// A stand-in that has come from another program is not in this one's table.
    fn identify(&mut self, marker: Marker) -> Option<StandIn> {
        if !self.process.stand_ins.known.contains_key(&marker) {
            let (reply, _) = spry::reply_to(Ask::StandIn(marker.into()), None).ok()?;
            self.learn(&reply.stand_in?.keys);
        }
        self.process.stand_ins.known.get(&marker).cloned()
    }

    /// Remembers stand-ins, and starts to watch the functions that use keys of their kinds.
    pub fn learn(&mut self, keys: &[StandIn]) {
        for key in keys {
            let Ok(marker) = key.marker[..].try_into() else { continue };
            self.process.stand_ins.known.entry(marker).or_insert_with(|| key.clone());
        }
        self.watch(keys.iter().map(|key| key.algorithm.clone()));
    }

    fn watch(&mut self, algorithms: impl Iterator<Item = String>) {
        let process = &mut *self.process;
        process.stand_ins.watched.algorithms.extend(algorithms);
        if process.stand_ins.watched.plant(&mut process.memory) {
            process.sites.relate(&mut process.memory);
            // A twin would take a breakpoint that it did not start with for the program's own.
            process.journey.forget_twins();
        }
    }

    fn apply(&mut self, site: &Site, key: &StandIn, places: Range<u64>) -> bool {
        match &site.binding.effect {
            Effect::Takes => self.lift_tripwire(key),
            Effect::Gives => self.reset_tripwire(key, places),
            Effect::Public(region) => {
                let places = Operands::new(self).region(region);
                if let Some(places) = places.filter(|it| it.end - it.start == key.public.len() as u64) {
                    let _ = self.process.memory.write(places.start, &key.public);
                }
            }
            Effect::Refuse { what, fails } => {
                let reason = format!(
                    "it would {what} with {}, and a call visit only signs; use another key for that",
                    describe(key)
                );
                self.refuse(&site.symbol, reason);
                self.return_early(*fails);
                return true;
            }
            Effect::Pads(pads) => {
                let result = if self.defer_padding(pads).is_some() { pads.succeeds } else { pads.fails };
                self.return_early(result);
                return true;
            }
            Effect::Sign(sign) => {
                self.sign(site, sign, key);
                return true;
            }
        }
        false
    }

    /// Returns from a function that has only just been entered.
    fn return_early(&mut self, result: i64) {
        match self.process.memory.load(self.sp()) {
            Ok(return_address) => self.turn_away(return_address, result),
            Err(_) => self.die(libc::SIGSEGV),
        }
    }
}

/// `the key in /etc/site/tls.key (secret "tls-key" of customer)`
fn describe(StandIn { path, secret, owner, .. }: &StandIn) -> String {
    format!("the key in {} (secret \"{secret}\" of {owner})", String::from_utf8_lossy(path).escape_debug())
}
