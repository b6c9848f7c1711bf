//! Applying summaries at the boundaries of functions.
//!
//! A summarised function is hooked at its entry. If anything is to happen on return, the thread
//! records an open call, hooks the return address, and stays tracked until it gets there. Open calls
//! travel with the thread, but what they may release is looked up in the domain where they return.

mod allocator;
mod derive;
mod effects;
mod operands;
mod resident;
mod strings;
#[cfg(test)]
mod tests;
pub mod traces;

use std::ops::Range;

use iced_x86::{Mnemonic, Register};
use smallvec::SmallVec;

pub use self::allocator::restart_allocator;
use self::operands::Operands;
pub use self::resident::current_heap;
pub use self::strings::restart_string_function;
pub use self::traces::{drop_overrun_calls, forbidden_branches, note_branch};
use crate::events::{Event, announce};
use crate::guest::action::{need, stop};
use crate::guest::open_call::{Arguments, Jump, JumpKind, OpenCall};
use crate::guest::sites::{Entry, Site};
use crate::guest::task::ARGUMENTS;
use crate::guest::{Action, Step, Task};
use crate::platform::sys::{extent, subtract};
use crate::visit;

/// More instructions than any `longjmp` takes to load its stack pointer.
const UNWINDING_STEPS: u32 = 512;

/// Most hooks in a resident call are the allocator's. Says whether this is one, and has been answered with no more ado.
pub fn at_allocator(task: &mut Task) -> Step<bool> {
    if task.process.memory.heaps.is_empty() || task.process.study.is_on() {
        return Ok(false);
    }
    let function = task.process.sites.at(task.cpu.rip).and_then(|site| site.allocator);
    function.map_or(Ok(false), |function| allocator::answer(task, function))
}

/// The thread is at a function's entry, at a return address, or both.
pub fn at_hook(task: &mut Task) -> Step {
    let (rip, sp) = (task.cpu.rip, task.sp());
    let has_heap = !task.process.memory.heaps.is_empty();
    if has_heap && resident::catch_up(task).or_else(|_| stop("a postponed call has no stack to run on"))? {
        return Ok(());
    }
    // One that was left and kept for its traces may be over, and then this return is another's.
    let is_kept = |call: &OpenCall| call.left_at.is_some() && !call.traces.is_empty();
    while let Some(call) = task.calls.pop_if(|it| (it.return_address, it.sp + 8) == (rip, sp) && !is_kept(it))
    {
        if let step @ Err(_) = effects::finish(task, &call) {
            task.calls.push(call);
            return step;
        }
    }
    announce(task, Event::Hook);
    if visit::at_suspendable(task)? || visit::at_binding(task)? {
        return Ok(());
    }
    let runs = match task.process.sites.at(rip).cloned() {
        Some(site)
            if let Some(function) = site.allocator
                && has_heap
                && allocator::answer(task, function)? =>
        {
            false
        }
        Some(site) if let Some(memalign) = site.aligned.filter(|_| task.is_isolating()) => {
            task.end_isolating_next();
            !allocator::allocate_whole_pages(task, memalign)
        }
        Some(site) => enter(task, &site)?,
        None => true,
    };
    if runs {
        task.passed_hook = Some(rip);
    }
    Ok(())
}

/// The instruction has been stopped. If it is a branch that a summary allows, its flags become public, and it can run.
pub fn allow_branch(task: &mut Task) -> Step<bool> {
    let Some(site) = task.process.sites.at(task.cpu.rip).cloned() else { return Ok(false) };
    let flags = |task: &Task| task.process.memory.labels().runs(taint::regs::STATUS_FLAGS);
    let (before, mut rules) = (flags(task), applicable(task, &site));
    rules.retain(|rule| rule.function.is_one_branch());
    effects::publish_inputs(task, &rules)?;
    Ok(flags(task) != before)
}

/// The functions of a site that apply, given which calls are open around it.
fn applicable<'a>(task: &Task, site: &'a Site) -> SmallVec<[&'a Entry; 8]> {
    site.rules.iter().filter(|rule| rule.applies_inside(&task.calls)).collect()
}

fn arguments(task: &Task) -> Arguments {
    let is_public = ARGUMENTS.map(|register| task.process.memory.labels().gpr_is_public(register));
    Arguments {
        values: std::array::from_fn(|n| if is_public[n] { task.cpu.gpr[ARGUMENTS[n]] } else { 0 }),
        hidden: (0..ARGUMENTS.len()).fold(0, |hidden, n| hidden | u32::from(!is_public[n]) << n),
    }
}

/// Says whether the function is to run. If not, it has returned already.
fn enter(task: &mut Task, site: &Site) -> Step<bool> {
    let (entry, sp) = (task.cpu.rip, task.sp());
    let memory = &task.process.memory;
    let Some(return_address) = memory.load(sp).ok().filter(|_| memory.is_public(&extent(sp, 8))) else {
        // At an instruction inside a function, the top of the stack may be anything.
        return effects::publish_inputs(task, &applicable(task, site)).map(|()| true);
    };
    // Only a tail call shares a frame with another. Anything else there is over, or is this call.
    task.drop_calls(|call| call.sp == sp && (call.return_address != return_address || call.entry == entry));
    let rules = applicable(task, site);
    if rules.iter().any(|rule| rule.function.branches || rule.function.resident == Some(true)) {
        visit::settle_visit(task)?;
    }
    effects::publish_inputs(task, &rules)?;
    let arguments = arguments(task);
    match rules.iter().find_map(|rule| effects::refusal(task, rule, arguments)) {
        Some(Ok((secrets, result))) => {
            let reason = format!("its input holds {secrets}, whose `release:` list does not cover it");
            visit::refuse(task, &site.symbols[0], reason);
            task.turn_away(return_address, result);
            return Ok(false);
        }
        Some(Err(needs)) => return need(&needs),
        None => {}
    }
    if let Some((needs, result)) = rules.iter().find_map(|rule| effects::absent_input(task, rule, arguments))
    {
        let symbol = site.symbols[0].clone();
        let fail = move |task: &mut Task, peer: &str, reason| {
            visit::report_outage(task, &symbol, peer, reason);
            task.turn_away(return_address, result);
        };
        return Err(Action::Need { holes: needs, otherwise: Some(Box::new(fail)) });
    }
    if !resident::enter(task, &rules)? {
        task.turn_away(return_address, 0);
        return Ok(false);
    }
    let leaves_heap = |rule: &Entry| rule.function.resident == Some(false) && current_heap(task).is_some();
    let opens = rules.iter().any(|rule| rule.function.acts_on_return() || leaves_heap(rule));
    effects::erase_freed(task, &rules, arguments);
    let call = opens.then(|| open_call(task, &rules, arguments, return_address)).transpose()?;
    if !task.calls.is_empty() {
        rules.iter().for_each(|rule| expect_jump(task, rule, arguments));
    }
    if let Some(call) = call {
        task.process.memory.hook(return_address);
        task.calls.push(call);
    }
    if rules.iter().any(|rule| rule.function.isolates) {
        task.hook_allocators(true);
    }
    Ok(true)
}

/// On entry, while calls are open: prepares to see whether this function leaves them.
fn expect_jump(task: &mut Task, Entry { function, .. }: &Entry, arguments: Arguments) {
    let from = task.sp();
    for call in task.calls.iter_mut().filter(|call| function.saves && call.is_running()) {
        call.saved_at = call.saved_at.max(Some(from + 8));
    }
    if function.unwinds || function.switches {
        let kind = if function.switches { JumpKind::Switches } else { JumpKind::Unwinds };
        (task.unwinding, task.jump) = (UNWINDING_STEPS, Some(Jump { from, kind }));
    }
    let memory = &mut task.process.memory;
    let landing =
        function.lands_at.as_ref().and_then(|it| it.eval(&mut Operands::on_entry(memory, arguments)));
    if let Some(address) = landing {
        memory.hook(address);
        task.jump = Some(Jump { from, kind: JumpKind::LandsAt(address) });
    }
}

/// On entry: what must be remembered until the call returns.
fn open_call(task: &mut Task, rules: &[&Entry], arguments: Arguments, return_address: u64) -> Step<OpenCall> {
    let (sources, derived) = derive::derivation(task, rules, arguments)?;
    let (memory, entry, sp) = (&task.process.memory, task.cpu.rip, task.sp());
    let mut operands = Operands::on_entry(memory, arguments);
    let outputs = rules.iter().flat_map(|Entry { function, .. }| {
        function.release.iter().chain(function.withhold.iter().flat_map(|withhold| &withhold.output))
    });
    // The owner's policy may release what this domain's would only withhold.
    let may_release =
        rules.iter().any(|rule| !rule.function.release.is_empty() || rule.function.withhold.is_some());
    Ok(OpenCall {
        entry,
        sp,
        return_address,
        lowest_sp: sp,
        arguments,
        room: outputs.filter_map(|target| operands.places(target)).collect(),
        stale: may_release.then(|| memory.labelled_outside_heaps()),
        sources,
        derived,
        handlers: 0,
        left_at: None,
        saved_at: None,
        traces: Vec::new(),
    })
}

/// Whether instructions must run one at a time: to see a `longjmp` land, or to see which of an
/// output's old labelled bytes the call overwrites.
pub fn is_stepping(task: &Task) -> bool {
    let watches = |call: &OpenCall| call.room.iter().any(|room| call.has_stale(room));
    task.unwinding > 0 || task.calls.iter().any(watches)
}

/// Whether the instruction at an address gives the stack pointer a new value, as opposed to adjusting it.
fn loads_stack_pointer(task: &Task, address: u64) -> bool {
    let instruction = task.process.memory.instruction_at(address);
    (instruction.mnemonic(), instruction.op0_register()) == (Mnemonic::Mov, Register::RSP)
}

/// After any stretch of tracked code, which began with these `rip` and stack pointer: notes the stack it used, and the
/// calls it abandoned, left for a lower stack, or came back to.
pub fn update_calls(task: &mut Task, (from, old_sp): (u64, u64), written: Option<Range<u64>>) {
    let has_jumped = task.unwinding > 0 && loads_stack_pointer(task, from);
    task.unwinding = task.unwinding.saturating_sub(1);
    let (rip, sp, lowest) = (task.cpu.rip, task.sp(), task.process.memory.engine.lowest_sp());
    let handlers = task.signals.stack;
    let same_stack = |call: &OpenCall, sp| handlers.holds(sp) == handlers.holds(call.sp);
    for call in &mut task.calls {
        match call.left_at {
            None if has_jumped && sp < old_sp && call.handlers == 0 => call.left_at = Some(old_sp),
            None if same_stack(call, lowest) => call.lowest_sp = call.lowest_sp.min(lowest),
            Some(left_at) if has_jumped && (left_at..=call.sp).contains(&sp) => call.left_at = None,
            _ => {}
        }
        call.saved_at.take_if(|saved_at| *saved_at < sp && sp <= call.sp);
    }
    let is_left = |call: &OpenCall| {
        sp > call.sp
            && (rip, sp) != (call.return_address, call.sp + 8)
            && (!handlers.holds(sp) || same_stack(call, sp))
    };
    task.calls.retain(|call| !is_left(call) || !call.traces.is_empty());
    if task.calls.iter().any(is_left) {
        traces::leave_calls(task, (from, old_sp), is_left);
    }
    task.jump.take_if(|it| {
        if let JumpKind::LandsAt(address) = it.kind { rip == address } else { task.unwinding == 0 }
    });
    written.into_iter().for_each(|written| note_written(task, &written));
}

fn note_written(task: &mut Task, written: &Range<u64>) {
    for stale in task.calls.iter_mut().filter(|call| call.has_stale(written)).flat_map(|call| &mut call.stale)
    {
        *stale = stale.drain(..).flat_map(|places| subtract(places, [written.clone()])).collect();
    }
}
