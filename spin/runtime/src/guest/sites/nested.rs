//! Sites that apply only within other calls. Outside those, their hooks are idle.

use std::rc::Rc;

use rustc_hash::FxHashMap;
use taint::Engine;

use super::Site;
use crate::guest::open_call::OpenCall;
use crate::memory::Memory;

/// One bit for each site. Any more than fit are never idle.
type Set = u128;

#[derive(Default)]
pub struct Nested {
    /// By bit.
    entries: Vec<u64>,
    /// By the entry of an outer function, the sites that apply within it.
    inner: FxHashMap<u64, Set>,
    idle: Set,
    /// The entry and return address of each call that was open when `idle` was worked out.
    open: Option<Vec<(u64, u64)>>,
}

impl Nested {
    pub fn reset(&mut self, sites: &FxHashMap<u64, Rc<Site>>, memory: &mut Memory) {
        self.rest(0, &mut memory.engine);
        *self = Nested::default();
        let is_nested = |site: &Site| {
            site.aligned.is_none() && site.rules.iter().all(|rule| !rule.function.within.is_empty())
        };
        // One with a breakpoint has a binding too, which applies anywhere.
        let nested =
            sites.iter().filter(|&(&entry, site)| is_nested(site) && !memory.patches.is_breakpoint(entry));
        for ((&entry, site), bit) in nested.zip(0..Set::BITS) {
            self.entries.push(entry);
            for &outer in site.rules.iter().flat_map(|rule| &rule.outer) {
                *self.inner.entry(outer).or_default() |= 1 << bit;
            }
        }
    }

    /// Lets tracked code run through the sites that do not apply while just these calls are open.
    pub fn follow(&mut self, calls: &[OpenCall], engine: &mut Engine) {
        let ends = calls.iter().map(|call| (call.entry, call.return_address));
        if self.open.as_ref().is_some_and(|open| ends.clone().eq(open.iter().copied())) {
            return;
        }
        self.open = Some(ends.collect());
        let needed_by = |call: &OpenCall| {
            // One function may end with a call where the next begins.
            let returns_to =
                self.entries.iter().position(|&entry| entry == call.return_address).map_or(0, |bit| 1 << bit);
            self.inner.get(&call.entry).unwrap_or(&0) | returns_to
        };
        self.rest(!calls.iter().fold(0, |all, call| all | needed_by(call)), engine);
    }

    fn rest(&mut self, idle: Set, engine: &mut Engine) {
        let changed = std::mem::replace(&mut self.idle, idle) ^ idle;
        if changed != 0 {
            for (bit, &entry) in self.entries.iter().enumerate().filter(|(bit, _)| changed >> bit & 1 != 0) {
                engine.set_idle(entry, idle >> bit & 1 != 0);
            }
        }
    }
}
