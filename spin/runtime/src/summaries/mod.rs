//! Applying summaries at the boundaries of functions.
//!
//! A summarised function is hooked at its entry. If anything is to happen on return, the thread
//! records an open call, hooks the return address, and stays tracked until it gets there. Open calls
//! travel with the thread, but what they may release is looked up in the domain where they return.

mod derive;
mod effects;
mod isolate;
mod leaf;
mod nested;
mod operands;
mod sites;
mod strings;

use std::ops::Range;

use smallvec::SmallVec;
use taint::Run;
use taint::layout::PROGRAM_END;
use wire::delta::{Extent, OpenCall};

pub use self::operands::ARGUMENTS;
use self::operands::{Arguments, Needs, Operands};
pub use self::sites::Sites;
use self::sites::{Rule, Site};
use crate::machine::sys::{extent, overlap, subtract};
use crate::task::Task;

/// More instructions than any `longjmp` takes to load its stack pointer.
const UNWINDING_STEPS: u32 = 512;

/// Whether a function is to run, or the thread has gone elsewhere.
enum Entered {
    Yes,
    No,
}

fn range(extent: &Extent) -> Range<u64> {
    extent.start..extent.end
}

/// Whether any of these places still has a label from before the call. The list is ascending.
fn has_stale(call: &OpenCall, places: &Range<u64>) -> bool {
    let first = call.stale.partition_point(|stale| stale.end <= places.start);
    call.stale.get(first).is_some_and(|stale| overlap(&range(stale), places).is_some())
}

fn extents(ranges: impl IntoIterator<Item = Range<u64>>) -> Vec<Extent> {
    ranges.into_iter().map(|range| Extent { start: range.start, end: range.end }).collect()
}

impl Task {
    /// The thread is at a function's entry, at a return address, or both.
    pub fn at_hook(&mut self) {
        let (rip, sp) = (self.cpu.rip, self.sp());
        let was_inside = !self.calls.is_empty();
        while let Some(call) = self.calls.pop_if(|call| (call.return_address, call.sp + 8) == (rip, sp)) {
            if let Err(needs) = self.finish(&call) {
                self.calls.push(call);
                return self.go_to_bytes(&needs);
            }
        }
        let is_done = was_inside && self.process.is_abroad() && !self.needs_tracking();
        // Where the process is decides who owns what it creates, so that must not depend on a habit.
        if is_done && !self.process.view.has_creator_rules() && self.process.journey.habits.leaves_at(rip) {
            return self.go_home("work done".to_owned());
        }
        self.study_hook();
        if self.at_binding() {
            return;
        }
        if let Some(site) = self.process.sites.at(rip).cloned() {
            match site.aligned {
                Some(memalign) if self.is_isolating() => return self.allocate_whole_pages(memalign),
                _ => match self.enter(&site) {
                    Ok(Entered::Yes) => {}
                    Ok(Entered::No) => return,
                    Err(needs) => return self.go_to_bytes(&needs),
                },
            }
        }
        self.passed_hook = Some(rip);
    }

    /// Until such a call returns, its frames hold unlabelled traces of secrets. So the thread neither
    /// heeds a recall nor gives way to a thread that might move the process.
    pub fn is_scrubbing(&self) -> bool {
        self.open_sites().any(|site| site.scrubs)
    }

    fn open_sites(&self) -> impl Iterator<Item = &Site> {
        self.calls.iter().filter_map(|call| self.process.sites.at(call.entry)).map(|site| &**site)
    }

    /// Whether any open call has a rule that passes a test.
    fn is_inside(&self, test: impl Fn(&Rule) -> bool) -> bool {
        self.open_sites().any(|site| site.rules.iter().any(&test))
    }

    /// The functions of a site that apply, given which calls are open around it.
    fn applicable<'a>(&self, site: &'a Site) -> SmallVec<[&'a Rule; 8]> {
        let is_within = |rule: &Rule| self.calls.iter().any(|call| rule.outer.contains(&call.entry));
        site.rules.iter().filter(|rule| rule.function.within.is_empty() || is_within(rule)).collect()
    }

    fn arguments(&self) -> Arguments {
        Arguments::in_registers(&self.cpu, self.process.memory.labels())
    }

    fn enter(&mut self, site: &Site) -> Result<Entered, Needs> {
        let (entry, sp) = (self.cpu.rip, self.sp());
        let memory = &self.process.memory;
        let is_public = |places| memory.labels().union(places).is_public();
        let Some(return_address) = memory.load(sp).ok().filter(|_| is_public(extent(sp, 8))) else {
            return Ok(Entered::Yes);
        };
        // Only a tail call shares a frame with another. Anything else there is over, or is this call.
        self.calls
            .retain(|call| call.sp != sp || (call.return_address == return_address && call.entry != entry));
        let rules = self.applicable(site);
        self.publish_inputs(&rules)?;
        let arguments = self.arguments();
        if let Some((secrets, result)) =
            rules.iter().find_map(|rule| self.refusal(rule, arguments)).transpose()?
        {
            self.refuse(
                &site.symbols[0],
                format!("its input holds {secrets}, whose `release:` list does not cover it"),
            );
            self.turn_away(return_address, result);
            return Ok(Entered::No);
        }
        if let Some((needs, result)) = rules.iter().find_map(|rule| self.absent_input(rule, arguments)) {
            if let Err((peer, reason)) = self.seek_bytes(&needs, false) {
                self.report_outage(&site.symbols[0], &peer, reason);
                self.turn_away(return_address, result);
            }
            return Ok(Entered::No);
        }
        let opens = rules.iter().any(|rule| rule.function.acts_on_return());
        let call = opens.then(|| self.open_call(&rules, arguments, return_address)).transpose()?;
        self.erase_freed(&rules, arguments);
        if rules.iter().any(|rule| rule.function.unwinds) && !self.calls.is_empty() {
            self.unwinding = UNWINDING_STEPS;
        }
        if let Some(call) = call {
            self.process.memory.hook(return_address);
            self.calls.push(call);
        }
        if rules.iter().any(|rule| rule.function.isolates) {
            self.hook_allocators(true);
        }
        Ok(Entered::Yes)
    }

    /// On entry: what must be remembered until the call returns.
    fn open_call(
        &mut self,
        rules: &[&Rule],
        arguments: Arguments,
        return_address: u64,
    ) -> Result<OpenCall, Needs> {
        let (sources, derived) = self.derivation(rules, arguments)?;
        let (memory, entry, sp) = (&self.process.memory, self.cpu.rip, self.sp());
        let mut operands = Operands::on_entry(memory, arguments);
        let outputs = rules.iter().flat_map(|Rule { function, .. }| {
            function.release.iter().chain(function.withhold.iter().flat_map(|withhold| &withhold.output))
        });
        // The owner's policy may release what this domain's would only withhold.
        let noted_stale =
            rules.iter().any(|rule| !rule.function.release.is_empty() || rule.function.withhold.is_some());
        let stale = if noted_stale { memory.labels().runs(0..PROGRAM_END) } else { Vec::new() };
        Ok(OpenCall {
            entry,
            sp,
            return_address,
            lowest_sp: sp,
            arguments: arguments.values.into(),
            hidden: arguments.hidden,
            room: extents(outputs.filter_map(|target| operands.places(target))),
            stale: extents(stale.iter().map(Run::places)),
            noted_stale,
            sources,
            derived,
        })
    }

    /// Whether instructions must run one at a time: to see a `longjmp` land, or to see which of an
    /// output's old labelled bytes the call overwrites.
    pub fn is_stepping(&self) -> bool {
        let watches = |call: &OpenCall| call.room.iter().any(|room| has_stale(call, &range(room)));
        self.unwinding > 0 || self.calls.iter().any(watches)
    }

    /// After any stretch of tracked code: notes the stack it used, and drops the calls it abandoned.
    pub fn update_calls(&mut self, written: Option<Range<u64>>) {
        self.unwinding = self.unwinding.saturating_sub(1);
        let (rip, sp, lowest) = (self.cpu.rip, self.sp(), self.process.memory.engine.lowest_sp());
        let signals = &self.signals;
        self.calls.retain_mut(|call| {
            let same_stack = |sp| signals.on_alternate_stack(sp) == signals.on_alternate_stack(call.sp);
            if same_stack(lowest) {
                call.lowest_sp = call.lowest_sp.min(lowest);
            }
            sp <= call.sp
                || (rip, sp) == (call.return_address, call.sp + 8)
                || signals.on_alternate_stack(sp) && !same_stack(sp)
        });
        written.into_iter().for_each(|written| self.note_written(&written));
    }

    fn note_written(&mut self, written: &Range<u64>) {
        for call in &mut self.calls {
            if has_stale(call, written) {
                call.stale =
                    extents(call.stale.iter().flat_map(|stale| subtract(range(stale), [written.clone()])));
            }
        }
    }

    /// After a move: the calls that came along return here now.
    pub fn hook_returns(&mut self) {
        self.calls.iter().for_each(|call| self.process.memory.hook(call.return_address));
        self.studied.iter().for_each(|call| self.process.memory.hook(call.return_address));
        self.hook_allocators(self.is_isolating());
    }
}
