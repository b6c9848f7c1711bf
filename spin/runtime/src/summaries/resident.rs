//! Calls that allocate from a [resident heap](crate::memory::heap), and those that can wait for one.

use taint::layout::PAGE;
use taint::regs::{self, RAX, RDI, RSP};

use crate::guest::action::stop;
use crate::guest::sites::Entry;
use crate::guest::{Action, Step, Task};
use crate::platform::sys::{Sys, extent};
use crate::secrets::{Class, Content};

/// A heap's queue starts with its length, and whether it is closed. Then each call has its function and argument.
const QUEUED: u64 = 16;
const MOST_QUEUED: u64 = PAGE / QUEUED - 1;

/// For each open call that says where blocks come from, outermost first: its depth, and its heap if it has one.
fn choices(task: &Task) -> impl DoubleEndedIterator<Item = (usize, Option<usize>)> {
    let calls = task.calls.iter().enumerate().filter(|(_, call)| call.is_running());
    calls.filter_map(|(depth, call)| {
        let rules = task.process.sites.at(call.entry)?.rules.iter();
        let mut rules = rules.filter(|rule| rule.applies_inside(&task.calls[..depth]));
        let (rule, is_resident) = rules.find_map(|rule| Some((rule, rule.function.resident?)))?;
        Some((depth, task.process.memory.heap_of(&rule.summary).filter(|_| is_resident)))
    })
}

/// The heap that the thread allocates from, unless that is the ordinary one.
pub fn current_heap(task: &Task) -> Option<usize> {
    choices(task).next_back()?.1
}

/// The depth and the heap of the outermost resident call.
pub(super) fn outermost(task: &Task) -> Option<(usize, usize)> {
    if task.process.memory.heaps.is_empty() {
        return None;
    }
    choices(task).find_map(|(depth, heap)| Some((depth, heap?)))
}

fn is_lost(task: &Task, heap: usize) -> bool {
    task.process.class_of_heap(heap).is_some_and(|class| class.lost)
}

/// On entry: takes the process to a function's heap. Says whether the function is to run now.
pub(super) fn enter(task: &mut Task, rules: &[&Entry]) -> Step<bool> {
    for Entry { summary, function, .. } in rules {
        if function.resident != Some(true) && function.postpone.is_none() {
            continue;
        }
        let Some(heap) = task.process.memory.heap_of(summary) else {
            return stop(format!("the process has no heap for {summary}; start the program again"));
        };
        let queue = task.process.memory.heaps[heap].queue();
        match function.postpone {
            Some(true) if is_about_lost_heap(task) || postpone(task, heap) == Ok(true) => return Ok(false),
            Some(false) => _ = task.process.memory.store(queue + 8, 1u64),
            _ => {}
        }
        if is_lost(task, heap) && !task.process.is_abroad() {
            // The program may be loading its secret afresh. No twin knows of the new heap.
            task.process.role.forget_twins();
            if let Err(errno) = task.process.memory.add_heap(summary.clone()) {
                return stop(format!("cannot replace the lost heap of {summary}: {errno}"));
            }
        } else if task.process.memory.heaps[heap].is_away() {
            return Err(Action::NeedHeap(heap));
        } else {
            // That spares the function a fault.
            task.process.memory.open(&task.process.memory.heaps[heap].range);
        }
    }
    Ok(true)
}

/// Whether the first argument points to a heap that no visit can bring back.
fn is_about_lost_heap(task: &Task) -> bool {
    let (memory, secrets) = (&task.process.memory, &task.process.secrets);
    let is_lost_pointer = |it: &Class| it.lost && matches!(it.content, Content::Pointers { .. });
    match memory.labels().runs(regs::gpr(RDI)).first() {
        Some(run) => secrets.class(run).is_some_and(is_lost_pointer),
        None => memory.heap_at(&extent(task.cpu.gpr[RDI], 1)).is_some_and(|heap| is_lost(task, heap)),
    }
}

/// Queues the call that has just been entered, if its heap is away and the queue is open. Says whether it has.
fn postpone(task: &mut Task, heap: usize) -> Sys<bool> {
    let (memory, call) = (&mut task.process.memory, [task.cpu.rip, task.cpu.gpr[RDI]]);
    let queue = memory.heaps[heap].queue();
    let [length, is_closed]: [u64; 2] = memory.load(queue)?;
    if !memory.heaps[heap].is_away() || is_closed != 0 || length >= MOST_QUEUED {
        return Ok(false);
    }
    let slot = queue + QUEUED * (length + 1);
    memory.store(slot, call)?;
    memory.labels_mut().copy(regs::gpr(RDI).start, slot + 8, 8);
    memory.store(queue, length + 1).map(|()| true)
}

/// If the outermost resident call has just returned, and another is waiting: enters that one, so that it comes back here
/// with the same result. Says whether it has.
pub(super) fn catch_up(task: &mut Task) -> Sys<bool> {
    let Some((depth, heap)) = outermost(task) else { return Ok(false) };
    let (call, memory) = (&task.calls[depth], &mut task.process.memory);
    let (queue, resume) = (memory.heaps[heap].queue(), memory.heaps[heap].resume());
    if (call.return_address, call.sp + 8) != (task.cpu.rip, task.cpu.gpr[RSP]) || memory.heaps[heap].is_away()
    {
        return Ok(false);
    }
    let length = memory.load::<u64>(queue)?.min(MOST_QUEUED);
    if length == 0 {
        return Ok(false);
    }
    let (frame, first, rest) = (call.sp - 16, queue + QUEUED, QUEUED * (length - 1));
    memory.store(frame, [resume, task.cpu.gpr[RAX], call.return_address])?;
    memory.labels_mut().copy(regs::gpr(RAX).start, frame + 8, 8);
    [task.cpu.rip, task.cpu.gpr[RDI]] = memory.load(first)?;
    memory.labels_mut().copy(first + 8, regs::gpr(RDI).start, 8);
    task.cpu.gpr[RSP] = frame;
    memory.copy(first + QUEUED, first, rest)?;
    memory.erase(extent(first + rest, QUEUED))?;
    memory.store(queue, length - 1).map(|()| true)
}
