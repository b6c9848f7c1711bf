//! Making a bound function give a result to its caller, or fail.
//!
//! The runtime cannot allocate as a library does. So an answer may first make a tail call to the library's allocator,
//! or let the function itself run and make room. The rest of the answer, its *epilogue*, is then done at a breakpoint
//! on the caller's return address. No frame is added, which Go's collector would not understand.

use std::rc::Rc;

use summary::binding::{Answer, Convention, Effect, Fails, First, Number};
use summary::{Expr, Name};
use taint::layout::PAGE;
use taint::regs::{R14, RSP};

use super::operands::{Operands, UNFIT, argument_registers, result_registers};
use crate::guest::action::stop;
use crate::guest::stand_ins::watched::Site;
use crate::guest::stand_ins::{Epilogue, Flow};
use crate::guest::{Process, Step, Task, stack};
use crate::platform::sys::extent;
use crate::visit::report;

/// Zeroes after the copy of a result. To Go, they are an empty value of type `any`.
const TRAILER: [u8; 16] = [0; _];

/// What becomes of the function that the thread is about to enter.
#[derive(Clone, Copy, PartialEq)]
pub enum Disposition {
    Runs,
    /// The thread has returned from it, or has gone elsewhere.
    Skipped,
}

/// The error is why the call is to be refused.
pub type Handled = Result<Disposition, String>;

fn flow(task: &Task, convention: Convention) -> Flow {
    match convention {
        Convention::C => Flow::Thread(task.tid),
        Convention::Go => Flow::Goroutine(task.cpu.gpr[R14]),
    }
}

/// Whether this call has had its answer. A Go function is entered a second time if it has had to grow its stack.
pub fn is_under_way(task: &Task, site: &Rc<Site>) -> bool {
    let Process { memory, stand_ins, .. } = &*task.process;
    let epilogue = |address| stand_ins.epilogues.get(&(flow(task, site.convention), address));
    site.convention == Convention::Go
        && memory.load(task.sp()).ok().and_then(epilogue).is_some_and(|it| Rc::ptr_eq(&it.site, site))
}

/// Answers as the binding says.
pub fn succeed(task: &mut Task, site: &Rc<Site>, result: Vec<u8>) -> Handled {
    Ok(give(task, site, &site.binding.answer, result).ok_or(UNFIT)?)
}

pub fn refuse(task: &mut Task, site: &Rc<Site>, reason: impl Into<String>) -> Disposition {
    report::refuse(task, &site.symbol, reason);
    fail(task, site)
}

/// The user has been told why.
pub fn fail(task: &mut Task, site: &Rc<Site>) -> Disposition {
    let entry = match &site.binding.fails {
        Fails::Never => None,
        Fails::With { text, answer } => give(task, site, answer, text.clone().into()),
        Fails::Caller { returns, .. } => fail_caller(task, site, returns),
    };
    entry.unwrap_or_else(|| {
        report::stop(task, &format!("{} has no way to fail, and would give a wrong result", site.symbol))
    })
}

fn fail_caller(task: &mut Task, site: &Rc<Site>, returns: &Expr) -> Option<Disposition> {
    let [_, caller, next, ..] = stack::unwind(task)[..] else { return None };
    task.process.objects.at(caller).filter(|object| site.binding.fails.is_by_caller_in(&object.name()))?;
    replace_result(task, site, next + 1, returns)?;
    leave(task)
}

/// Replaces the result of the open call that will return to an address.
pub fn replace_result(task: &mut Task, site: &Rc<Site>, address: u64, returns: &Expr) -> Option<()> {
    await_return(task, address, epilogue(task, site, &Answer::returning(returns.clone()), Vec::new()))
}

/// Has `finish_deferred` see the return of a function that has only just been entered.
pub fn await_own_return(task: &mut Task, site: &Rc<Site>) -> Option<()> {
    let epilogue = epilogue(task, site, &Answer::default(), Vec::new());
    await_return(task, task.process.memory.load(task.sp()).ok()?, epilogue)
}

fn epilogue(task: &Task, site: &Rc<Site>, answer: &Answer, result: Vec<u8>) -> Epilogue {
    let entry = Operands::new(task).registers();
    Epilogue { site: site.clone(), answer: answer.clone(), start: task.cpu.rip, entry, result, reply: None }
}

/// `None` if the call's arguments do not fit the answer. The thread is then still at the function's entry.
pub fn give(task: &mut Task, site: &Rc<Site>, answer: &Answer, result: Vec<u8>) -> Option<Disposition> {
    let prefix =
        answer.prefix.as_ref().map_or(Some(Vec::new()), |it| Operands::new(task).read(it, usize::MAX))?;
    let mut epilogue = epilogue(task, site, answer, [prefix, result].concat());
    let is_zero = |it: &Expr| it.eval(&mut Operands::answering(task, &epilogue, false)) == Some(0);
    let is_due = |first: &&First| first.unless.as_ref().is_none_or(is_zero);
    let Some(First { call, arguments, .. }) = answer.first.as_ref().filter(is_due) else {
        conclude(task, &epilogue, false)?;
        return if answer.returns.is_some() { leave(task) } else { Some(Disposition::Runs) };
    };
    if arguments.iter().any(|argument| argument.contains(&Expr::Named(Name::Reply))) {
        epilogue.reply = Some(stage(task, site.convention, &epilogue.result)?);
    }
    let helper =
        if call.is_empty() { None } else { Some(*call.iter().find_map(|name| site.helpers.get(name))?) };
    let arguments = evaluate(arguments, &mut Operands::answering(task, &epilogue, false))?;
    if answer.has_epilogue() {
        await_return(task, task.process.memory.load(task.sp()).ok()?, epilogue)?;
    }
    set_registers(task, argument_registers(site.convention), arguments);
    task.cpu.rip = helper.unwrap_or(task.cpu.rip);
    Some(if helper.is_some() { Disposition::Skipped } else { Disposition::Runs })
}

fn evaluate(expressions: &[Expr], operands: &mut Operands) -> Option<Vec<u64>> {
    expressions.iter().map(|expression| expression.eval(operands)).collect()
}

fn set_registers(task: &mut Task, registers: &[usize], values: Vec<u64>) {
    registers.iter().zip(values).for_each(|(&register, value)| task.set_register(register, value));
}

/// Returns from a function that has only just been entered.
fn leave(task: &mut Task) -> Option<Disposition> {
    task.return_to(task.process.memory.load(task.sp()).ok()?);
    Some(Disposition::Skipped)
}

/// Copies a result to the flow's own page, after a pointer to the copy, and gives the copy's address.
fn stage(task: &mut Task, convention: Convention, result: &[u8]) -> Option<u64> {
    let (flow, process) = (flow(task, convention), &mut *task.process);
    let slot = match flow {
        Flow::Goroutine(goroutine) => process.stand_ins.reply_pages.entry(goroutine).or_default(),
        Flow::Thread(_) => &mut task.reply_page,
    };
    let page = process.memory.page_in(slot).ok()?;
    let content =
        Some([&(page + 8).to_le_bytes(), result, &TRAILER].concat()).filter(|it| it.len() as u64 <= PAGE)?;
    process.memory.write(page, &content).ok().map(|()| page + 8)
}

fn await_return(task: &mut Task, address: u64, epilogue: Epilogue) -> Option<()> {
    let (flow, process) = (flow(task, epilogue.site.convention), &mut *task.process);
    if !process.memory.patches.is_breakpoint(address) {
        process.memory.plant_breakpoint(address).ok()?;
        super::note_breakpoints(process);
    }
    process.stand_ins.epilogues.insert((flow, address), epilogue);
    Some(())
}

/// Finishes an answer, if the thread has just returned to where one waits. If the answer does not fit, the function
/// is entered again, to fail.
pub fn finish_deferred(task: &mut Task) -> Step<Disposition> {
    for convention in [Convention::C, Convention::Go] {
        let place = (flow(task, convention), task.cpu.rip);
        let Some(epilogue) = task.process.stand_ins.epilogues.remove(&place) else { continue };
        let binding = &epilogue.site.binding;
        if binding.effect == Effect::Parses {
            super::tripwire::end_parsing(task);
        }
        // The owner chose a public key's size. One that does not fit spoils only that owner's key.
        if conclude(task, &epilogue, true).is_some() || binding.effect == Effect::Public {
            continue;
        }
        let (sp, return_address) = (task.sp() - 8, task.cpu.rip);
        if epilogue.answer != binding.answer || task.process.memory.store(sp, return_address).is_err() {
            return stop(format!("{} cannot be given its result: {UNFIT}", epilogue.site.symbol));
        }
        (task.cpu.rip, task.cpu.gpr[RSP]) = (epilogue.start, sp);
        return Ok(refuse(task, &epilogue.site, "its result does not fit; ask the key's owner"));
    }
    Ok(Disposition::Runs)
}

/// Writes the result and sets the registers. Nothing is written unless all of it fits.
fn conclude(task: &mut Task, epilogue: &Epilogue, has_returned: bool) -> Option<()> {
    let (Epilogue { answer, result, .. }, mut writes) = (epilogue, Vec::new());
    let operands = &mut Operands::answering(task, epilogue, has_returned);
    if let Some(room) = &answer.room {
        room.eval(operands).filter(|&room| result.len() as u64 <= room)?;
    }
    let mut token = None;
    if let Some(output) = answer.output.as_ref().filter(|_| !result.is_empty()) {
        let output = output.eval(operands)?;
        writes.push((output, result.clone()));
        let parts =
            result.split_last_chunk().filter(|(_, end)| task.process.stand_ins.macs.is_sigv4_token(end));
        token = parts.map(|(prefix, end)| extent(output.wrapping_add(prefix.len() as u64), end.len() as u64));
    }
    if let Some(region) = &answer.length {
        writes.push(count(operands, region, result.len())?);
    }
    let size = result.len().checked_div(answer.numbers.len()).unwrap_or(1).max(1);
    for (Number { words, count: region, room }, digits) in answer.numbers.iter().zip(result.chunks(size)) {
        let mut bytes = Vec::from_iter(digits.iter().copied().skip_while(|&digit| digit == 0));
        bytes.reverse();
        bytes.resize(bytes.len().next_multiple_of(8), 0);
        room.eval(operands).filter(|&room| bytes.len() as u64 / 8 <= room)?;
        writes.extend([count(operands, region, bytes.len() / 8)?, (words.eval(operands)?, bytes)]);
    }
    let returns = evaluate(answer.returns.as_deref().unwrap_or_default(), operands)?;
    writes.iter().try_for_each(|(address, bytes)| task.process.memory.write(*address, bytes).ok())?;
    // A token stands in for a key that is derived from a credential.
    let label = task.process.secrets.stand_in_bits();
    token.into_iter().for_each(|places| task.process.label(places, label));
    set_registers(task, result_registers(epilogue.site.convention), returns);
    Some(())
}

/// The write that stores a count in a region.
fn count(operands: &mut Operands, region: &summary::Region, value: usize) -> Option<(u64, Vec<u8>)> {
    let places = operands.region(region)?;
    Some((places.start, value.to_le_bytes().get(..(places.end - places.start) as usize)?.into()))
}
