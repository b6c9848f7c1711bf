//! Finding a thread's callers. No labelled word is read, so that no secret steers the search.

use taint::layout::PROGRAM_END;
use taint::regs::{self, RBP, RSP};

use super::{Task, fibers};
use crate::platform::sys::extent;

const MOST_FRAMES: usize = 64;
/// How many words of the stack are searched for callers.
const STACK_WORDS: u64 = 64;

/// The instruction pointer, then the public words on the stack that point into code. Unlike `unwind`, this
/// needs no file, so a twin can use it. Where the thread is in a call that has branched on a secret, only `--study` shows.
pub fn backtrace(task: &Task) -> Vec<u64> {
    let process = &task.process;
    let hidden = task.traced_call().filter(|_| !process.study.is_on()).map(|call| vec![call.entry]);
    if let Some(stack) = process.migration.errand.as_ref().map(|it| it.stack.clone()).or(hidden) {
        return stack;
    }
    let slots = (0..STACK_WORDS).map(|index| task.sp().wrapping_add(8 * index));
    let public = slots.filter(|&slot| process.memory.is_public(&extent(slot, 8)));
    let words = public.filter_map(|slot| process.memory.load(slot).ok());
    [task.cpu.rip].into_iter().chain(words.filter(|&word| process.objects.at(word).is_some())).collect()
}

/// The instruction pointer, and then an address inside each open call instruction.
/// A twin can open no file, and so has neither tables nor symbols. Home sees the same stacks.
pub fn unwind(task: &Task) -> Vec<u64> {
    if task.process.is_abroad() {
        return Vec::new();
    }
    let (memory, objects) = (&task.process.memory, &task.process.objects);
    let register = |number| memory.is_public(&regs::gpr(number)).then_some(task.cpu.gpr[number]);
    let word =
        |at| (at < PROGRAM_END && memory.is_public(&extent(at, 8))).then(|| memory.load::<u64>(at).ok())?;

    let (mut rsp, mut rbp) = (register(RSP), register(RBP));
    let mut frame_at = objects.frames();
    let callers = std::iter::successors(Some(task.cpu.rip), |&at| {
        let frame = frame_at(at)?;
        let base = if frame.base == gimli::X86_64::RSP { rsp } else { rbp };
        let end = base?.checked_add_signed(frame.size).filter(|&end| Some(end) > rsp)?;
        // A fiber's first frame leads back to its caller's stack.
        if let Some(fiber) = task.fibers.iter().find(|fiber| fibers::top(&fiber.stack) == end) {
            let saved = |register: usize| word(fibers::Frame::Caller.on(&fiber.stack) + 8 * register as u64);
            (rsp, rbp) = (saved(RSP).map(|entry| entry + 8), saved(RBP));
            return fiber.caller.checked_sub(1);
        }
        rsp = Some(end);
        rbp = frame.saved_rbp.map_or(rbp, |offset| word(end.wrapping_add_signed(offset)));
        word(end.checked_sub(8)?)?.checked_sub(1).filter(|&caller| objects.at(caller).is_some())
    });
    callers.take(MOST_FRAMES).collect()
}
