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
mod sites;
mod strings;

use std::ops::Range;
use std::rc::Rc;

use summary::{Function, Machine, Target};
use taint::Run;
use taint::regs::{self, R8, R9, RAX, RCX, RDI, RDX, RSI};
use wire::delta::{Extent, OpenCall};

use self::sites::Site;
pub use self::sites::Sites;
use crate::machine::sys::{extent, overlap, subtract};
use crate::memory::Memory;
use crate::task::Task;

pub const ARGUMENTS: [usize; 6] = [RDI, RSI, RDX, RCX, R8, R9];
/// More instructions than any `longjmp` takes to load its stack pointer.
const UNWINDING_STEPS: u32 = 512;

/// The foreign bytes that must be readable before a hook can be dealt with.
type Needs = Vec<Run>;

/// Whether a function is to run, or the thread has gone elsewhere.
enum Entered {
    Yes,
    No,
}

/// Evaluates a summary's expressions for one call.
struct Operands<'a> {
    memory: &'a Memory,
    call: &'a OpenCall,
    result: Option<u64>,
    needs: Needs,
    met_label: bool,
    /// What is worked out on entry travels with the call, so most of it may not come from a secret.
    reads_secrets: bool,
}

impl<'a> Operands<'a> {
    /// On entry there is no `result`.
    fn new(memory: &'a Memory, call: &'a OpenCall, result: Option<u64>) -> Self {
        Operands {
            memory,
            call,
            result,
            needs: Vec::new(),
            met_label: false,
            reads_secrets: result.is_some(),
        }
    }

    /// On entry, for finding an input whose labels alone matter.
    fn for_input(memory: &'a Memory, call: &'a OpenCall) -> Self {
        Operands { reads_secrets: true, ..Self::new(memory, call, None) }
    }

    /// Whether these places can be read here. If not, they are needed.
    fn are_here(&mut self, places: Range<u64>) -> bool {
        let foreign = self.memory.labels().union(places.clone()).is_foreign();
        if foreign {
            self.needs.extend(self.memory.labels().runs(places));
        }
        !foreign
    }

    fn holds(&mut self, function: &Function) -> bool {
        function.when.as_ref().is_none_or(|condition| condition.eval(self).is_some_and(|value| value != 0))
    }

    /// Where a target is. Memory must be mapped, which also bounds a size that is nonsense.
    fn places(&mut self, target: &Target) -> Option<Range<u64>> {
        match target {
            Target::Return(size) => self.result.map(|_| extent(regs::gpr(RAX).start, *size)),
            Target::Memory { at, size } => self.region(at, size),
        }
    }

    fn region(&mut self, at: &summary::Expr, size: &summary::Expr) -> Option<Range<u64>> {
        Some(extent(at.eval(self)?, size.eval(self)?)).filter(|range| self.memory.mappings.covers(range))
    }
}

impl Machine for Operands<'_> {
    fn argument(&mut self, position: usize) -> Option<u64> {
        self.call.arguments.get(position).copied().filter(|_| self.call.hidden >> position & 1 == 0)
    }

    fn result(&mut self) -> Option<u64> {
        self.result.filter(|_| self.are_here(regs::gpr(RAX)))
    }

    fn load(&mut self, address: u64, size: usize) -> Option<u64> {
        if !self.memory.labels().union(extent(address, size as u64)).is_public() {
            self.met_label = true;
            if !self.reads_secrets {
                return None;
            }
        }
        let mut bytes = [0; 8];
        self.memory.read(address, &mut bytes[..size]).ok()?;
        self.are_here(extent(address, size as u64)).then(|| u64::from_le_bytes(bytes))
    }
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
        if let Some(site) = self.process.sites.at(rip) {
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

    fn open_sites(&self) -> impl Iterator<Item = Rc<Site>> {
        self.calls.iter().filter_map(|call| self.process.sites.at(call.entry))
    }

    /// Until such a call returns, its frames hold unlabelled traces of secrets. So the thread neither
    /// heeds a recall nor gives way to a thread that might move the process.
    pub fn is_scrubbing(&self) -> bool {
        self.is_inside(|rule| rule.function.scrub)
    }

    /// Whether any open call has a rule that passes a test.
    fn is_inside(&self, test: impl Fn(&sites::Rule) -> bool) -> bool {
        self.open_sites().any(|site| site.rules.iter().any(&test))
    }

    /// The functions of a site that apply, given which calls are open around it.
    fn applicable<'a>(&self, site: &'a Site) -> Vec<&'a sites::Rule> {
        let is_within = |rule: &sites::Rule| self.calls.iter().any(|call| rule.outer.contains(&call.entry));
        site.rules.iter().filter(|rule| rule.function.within.is_empty() || is_within(rule)).collect()
    }

    /// A call that has only its arguments filled in, of which the labelled ones are hidden.
    fn arguments(&self) -> OpenCall {
        let mut call = OpenCall { arguments: Vec::with_capacity(ARGUMENTS.len()), ..OpenCall::default() };
        for (position, register) in ARGUMENTS.into_iter().enumerate() {
            let is_public = self.process.memory.labels().union(regs::gpr(register)).is_public();
            call.arguments.push(if is_public { self.cpu.gpr[register] } else { 0 });
            call.hidden |= u32::from(!is_public) << position;
        }
        call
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
        if rules.is_empty() {
            return Ok(Entered::Yes);
        }
        self.publish_inputs(&rules)?;
        let mut call = OpenCall { entry, sp, return_address, lowest_sp: sp, ..self.arguments() };
        if let Some((secrets, result)) =
            rules.iter().find_map(|rule| self.refusal(rule, &call)).transpose()?
        {
            self.refuse(
                &site.symbols[0],
                format!("its input holds {secrets}, whose `release:` list does not cover it"),
            );
            self.turn_away(&call, result);
            return Ok(Entered::No);
        }
        if let Some((needs, result)) = rules.iter().find_map(|rule| self.absent_input(rule, &call)) {
            if let Err((peer, reason)) = self.seek_bytes(&needs, false) {
                self.report_outage(&site.symbols[0], &peer, reason);
                self.turn_away(&call, result);
            }
            return Ok(Entered::No);
        }
        self.note_sources(&rules, &mut call)?;
        let memory = &self.process.memory;
        let mut operands = Operands::new(memory, &call, None);
        let (mut room, mut freed) = (Vec::new(), Vec::new());
        for sites::Rule { function, .. } in &rules {
            let withheld = function.withhold.iter().flat_map(|withhold| &withhold.output);
            room.extend(function.release.iter().chain(withheld).filter_map(|target| operands.places(target)));
            if let Some(block) = function.frees.as_ref().filter(|_| operands.holds(function)) {
                freed.extend(operands.region(&block.at, &block.size));
            }
        }
        call.room = extents(room);
        // The owner's policy may release what this domain's would only withhold.
        call.noted_stale =
            rules.iter().any(|rule| !rule.function.release.is_empty() || rule.function.withhold.is_some());
        if call.noted_stale {
            let runs = memory.labels().all_runs().into_iter().filter(|run| run.start < regs::ALL.start);
            call.stale = extents(runs.map(|run| run.places()));
        }
        freed.into_iter().for_each(|block| self.erase_freed(block));
        if rules.iter().any(|rule| rule.function.unwinds) && !self.calls.is_empty() {
            self.unwinding = UNWINDING_STEPS;
        }
        if rules.iter().any(|rule| rule.function.acts_on_return()) {
            self.process.memory.hook(return_address);
            self.calls.push(call);
        }
        if rules.iter().any(|rule| rule.function.isolates) {
            self.hook_allocators(true);
        }
        Ok(Entered::Yes)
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
