//! What a call copies by branching: its *traces*, which have no label.
//!
//! A call gets its permission to branch only when it first needs it, and from then on it has traces. They are erased when
//! it returns or is abandoned. Until then the process goes to no domain that may not read those secrets.

use iced_x86::FlowControl;
use taint::regs::{self, R8, R9, R10, R11, RCX, RDI, RDX, RSI};
use taint::{Cpu, Label};

use super::effects::subjects;
use super::{derive, resident};
use crate::guest::Task;
use crate::guest::open_call::{Jump, JumpKind, OpenCall};

/// What the ABI lets a function that returns an integer leave behind.
const SCRATCH: [usize; 8] = [RCX, RDX, RSI, RDI, R8, R9, R10, R11];
/// The red zone, and the slack in the engine's low-water mark.
const BELOW_LOWEST: u64 = 128 + 256;
/// Beside a resident heap, at least so much stack is erased. How much has been would show how deep a call went.
const SHALLOWEST: u64 = 64 << 10;

/// The secrets on which the summaries of the call at this depth let the thread branch now.
fn permitted(task: &Task, depth: usize) -> Label {
    let (call, around) = (&task.calls[depth], &task.calls[..depth]);
    let rules = task.process.sites.at(call.entry).filter(|_| call.is_running()).into_iter();
    let rules =
        rules.flat_map(|site| &site.rules).filter(|it| it.function.branches && it.applies_inside(around));
    rules.fold(Label::PUBLIC, |label, rule| label | subjects(task, rule))
}

fn traced(task: &Task, depth: usize) -> Label {
    task.process.secrets.label(&task.calls[depth].traces).unwrap_or(Label::PUBLIC)
}

/// Gives the call at this depth traces of some secrets, and says whether any is new. One with `branches: public` leaves none.
fn add(task: &mut Task, depth: usize, secrets: Label) -> bool {
    let new = Label(secrets.0 & task.process.secrets.forbidden_branches.0 & !traced(task, depth).0);
    if !new.is_public() {
        task.calls[depth].traces.extend(task.process.secrets.names(new));
    }
    !new.is_public()
}

/// Forgets the calls whose return addresses have been overwritten, after a jump that no summary told of.
pub fn drop_overrun_calls(task: &mut Task) {
    let is_overrun = |call: &&OpenCall| task.process.memory.load(call.sp) != Ok(call.return_address);
    let running = task.calls.iter().filter(|call| call.is_running() && task.sp() <= call.sp);
    let overrun = Vec::from_iter(running.filter(is_overrun).map(|call| call.sp));
    task.drop_calls(|call| overrun.contains(&call.sp));
}

/// The thread wants to branch on a label, or has had it taken off a value. Says whether that gives it a new permission.
pub fn note_branch(task: &mut Task, label: Label) -> bool {
    let mut is_new = false;
    for depth in 0..task.calls.len() {
        is_new |= add(task, depth, Label(label.0 & permitted(task, depth).0));
    }
    is_new
}

/// Before tracked code runs: the secrets at which a branch is to stop it.
pub fn forbidden_branches(task: &mut Task) -> Label {
    // A resident heap is all traces.
    if let Some((depth, heap)) = resident::outermost(task) {
        let secrets = task.process.secrets.label(task.process.memory.heaps[heap].secrets());
        let secrets = secrets.unwrap_or(Label::PUBLIC);
        add(task, depth, secrets);
        note_branch(task, secrets);
    }
    let depths = (0..task.calls.len()).filter(|&depth| !task.calls[depth].traces.is_empty());
    let allowed = depths.fold(0, |bits, depth| bits | permitted(task, depth).0 & traced(task, depth).0);
    Label(task.process.secrets.forbidden_branches.0 & !allowed)
}

/// The thread is above the frames of calls with traces, which `is_left` tells. It got there from this `rip` and stack pointer.
///
/// Only a jump within one stack abandons a call. After any other, a coroutine may come back to it, so its frames must stay.
pub(super) fn leave_calls(task: &mut Task, (from, old_sp): (u64, u64), is_left: impl Fn(&OpenCall) -> bool) {
    let Some(jump) = task.jump else {
        return task.drop_calls(|call| call.left_at.is_none() && is_left(call));
    };
    let has_landed = match jump.kind {
        JumpKind::LandsAt(address) => task.cpu.rip == address,
        JumpKind::Unwinds => {
            task.process.memory.instruction_at(from).flow_control() == FlowControl::IndirectBranch
        }
        JumpKind::Switches => false,
    };
    for depth in (0..task.calls.len()).rev() {
        let call = &task.calls[depth];
        if !is_left(call) {
            continue;
        }
        if has_landed && abandons(task, jump, call) {
            let call = task.calls.remove(depth);
            let _ = derive::label_derived(task, &call);
            // An exception's landing pad is told its type there.
            scrub(task, &call, Some(RDX));
        } else {
            task.calls[depth].left_at.get_or_insert(old_sp);
        }
    }
}

/// Coroutines may switch by `longjmp`, and have their stacks anywhere. But none comes back to a call that has saved no context.
fn abandons(task: &Task, jump: Jump, call: &OpenCall) -> bool {
    let was_inside = jump.from <= call.sp || task.signals.stack.holds(jump.from);
    let is_on_its_stack =
        task.process.memory.mappings.at(call.sp).is_some_and(|(it, _)| it.contains(&task.sp()));
    was_inside && is_on_its_stack && (call.saved_at.is_none() || jump.kind != JumpKind::Unwinds)
}

/// Erases what a call left behind, labelled or not: some of it was copied by branching.
pub(super) fn scrub(task: &mut Task, call: &OpenCall, spared: Option<usize>) {
    task.signals.stale |= task.tcb.caught() != Default::default();
    if !call.traces.is_empty() {
        // It travels, and counts the call's instructions.
        task.unwinding = 0;
    }
    let memory = &mut task.process.memory;
    let (mut flat, blank) = (task.cpu.flatten(), Cpu::new().flatten());
    // The control words belong to the caller, unless a label has spoilt them.
    let spoilt = Vec::from_iter([regs::MXCSR, regs::X87].into_iter().filter(|it| !memory.is_public(it)));
    let scratch = SCRATCH.into_iter().filter(|&it| Some(it) != spared).map(regs::gpr);
    let scratch = scratch.chain([regs::VECTORS, regs::MASKS, regs::STATUS_FLAGS]);
    for places in scratch.chain(spoilt) {
        let offsets = regs::offsets(places.clone());
        flat[offsets.clone()].copy_from_slice(&blank[offsets]);
        memory.clear_labels(places);
    }
    task.cpu.unflatten(&flat);
    erase_frames(task, call);
    // A handler has had the call's registers. Those on the call's own stack have gone with its frames.
    let (sp, is_last) = (task.sp(), task.traced_call().is_none());
    if let Some(stack) = task.signals.traced_stack.take_if(|stack| is_last && !stack.contains(&sp)) {
        let _ = task.process.memory.erase(stack);
    }
}

fn erase_frames(task: &mut Task, call: &OpenCall) {
    let memory = &mut task.process.memory;
    let Some((stack, _)) = memory.mappings.at(call.sp) else { return };
    // It is for the outermost call with the same traces to hide how deep they all went.
    let covers =
        |outer: &OpenCall| !outer.traces.is_empty() && call.traces.iter().all(|it| outer.traces.contains(it));
    let is_inner = task.calls.iter().any(|outer| outer.is_running() && outer.sp >= call.sp && covers(outer));
    let is_first = memory.first_stack.contains(&call.sp) && !task.signals.stack.holds(call.sp);
    let mut depth = call.sp - call.lowest_sp + BELOW_LOWEST;
    if is_first && !is_inner && !call.traces.is_empty() && !memory.heaps.is_empty() {
        depth = depth.next_power_of_two().max(SHALLOWEST);
    }
    let erased = call.sp.saturating_sub(depth).max(stack.start)..call.sp + 8;
    // The calls around it may travel.
    for outer in task
        .calls
        .iter_mut()
        .filter(|it| !is_inner && erased.contains(&it.lowest_sp.saturating_sub(BELOW_LOWEST)))
    {
        outer.lowest_sp = outer.sp.min(call.sp);
    }
    let _ = memory.erase(erased);
}
