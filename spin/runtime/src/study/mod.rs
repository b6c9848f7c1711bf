//! `spin --study`: recording, for `spin explain`, where secrets come from and which functions handle them.
//!
//! What a twin touches is its owner's business, so this runs only where one machine has every domain.
//!
//! While the process has any label it stays tracked, and every function with a symbol is hooked. A call's
//! *inputs* are the labelled bytes that its arguments point to on entry, and its *outputs* those that are
//! labelled only on return. Each quarter of a secret gets a spare label bit when it is read, so the ordinary
//! rules show which *parts* of it any byte depends on. Notes hold names, sizes and verdicts, and no value.

mod arity;
mod judge;
mod makers;

use std::collections::BTreeSet;
use std::ops::Range;

use explain::{Output, Verdict};
use serde_json::{Map, Value, json};
use taint::layout::PROGRAM_END;
use taint::regs::{self, RAX};
use taint::{Label, Run};

use crate::guest::migration::report::Note;
use crate::guest::study::{Function, StudiedCall};
use crate::guest::task::ARGUMENTS;
use crate::guest::{Task, stack};
use crate::platform::sys::extent;
use crate::secrets::PARTS;
use crate::trace;

/// The size of a cipher's block. The last part of a secret starts no sooner, so no one block has them all.
const BLOCK: u64 = 16;
/// So many arguments count against a function even if it seems to have fewer.
const USUAL_ARITY: usize = 3;
/// How many notes a twin keeps for home during one visit.
const MOST_NOTES: usize = 1 << 14;
/// How many of the calls around it a note names.
const MOST_CALLERS: usize = 16;

/// Notes a read from a resource, and marks the parts of the secret that it put in `buffers`.
pub fn on_read(task: &mut Task, call: &str, path: &[u8], buffers: &[Range<u64>]) {
    if !task.is_studying() {
        return;
    }
    let process = &mut *task.process;
    let runs = process.memory.runs_in(buffers.iter().cloned());
    let secrets = process.secrets.names_in(&runs);
    if let Some(tags) = process.memory.engine.labels.tags.as_mut().filter(|_| !runs.is_empty()) {
        buffers.iter().for_each(|part| tags.clear(part.clone()));
    }
    // A part's bit would make an address labelled again.
    if secrets.iter().all(|name| !process.view.secrets[name].public_addresses) {
        let (total, mut before) = (runs.iter().map(|run| run.length).sum::<u64>(), 0);
        let edges = [0, total / 4, total / 2, (total * 3 / 4).max(BLOCK).min(total), total];
        for run in &runs {
            for (index, part) in edges.windows(2).enumerate() {
                let place = |edge: u64| run.start + edge.saturating_sub(before).min(run.length);
                let bit = 1 << (PARTS.trailing_zeros() as usize + index) & process.secrets.part_bits();
                process.label(place(part[0])..place(part[1]), Label(run.label.0 | bit));
            }
            before += run.length;
        }
    }
    if !secrets.is_empty() {
        let resource = if path.is_empty() { "a socket".into() } else { String::from_utf8_lossy(path) };
        note_once(task, "read", json!({ "secrets": secrets, "call": call, "resource": resource }), true);
    }
}

/// Notes the labelled bytes for which a system call is about to be refused.
pub fn on_offence(task: &mut Task, runs: &[Run]) {
    if task.process.study.is_on() {
        let (secrets, mixed) = (task.process.secrets.names_in(runs), judge::are_mixed(task, runs));
        note_once(task, "offence", json!({ "secrets": secrets, "mixed": mixed }), false);
    }
}

/// Notes which function made the value that an instruction has stopped for.
pub fn on_obstacle(task: &mut Task, label: Label) {
    if let Some(cause) = makers::cause(task, label) {
        note(task, "cause", json!(cause), false);
    }
}

/// Notes where in the program a move starts.
pub fn on_move(task: &mut Task, to: &str, cause: &str) {
    if task.process.study.is_on() {
        note_once(task, "depart", json!({ "to": to, "cause": cause, "inside": callers(task, 4) }), true);
    }
}

/// The thread is at a hook, which may be a function's entry, a return address, or both.
pub fn on_hook(task: &mut Task) {
    if !task.is_studying() {
        return;
    }
    let (rip, sp, since) = (task.cpu.rip, task.sp(), makers::tick(task));
    // Frames below the stack pointer have returned just now, or were abandoned.
    while let Some(call) = task.studied.pop_if(|call| call.sp < sp || (call.sp, call.entry) == (sp, rip)) {
        if (call.return_address, call.sp + 8) == (rip, sp) {
            makers::on_return(task, &call);
            on_return(task, &call);
        }
    }
    let (memory, study) = (&task.process.memory, &task.process.study);
    let Some(function) = study.by_entry.get(&rip).filter(|_| memory.is_public(&extent(sp, 8))) else {
        return;
    };
    let Ok(return_address) = memory.load(sp) else { return };
    let mut call = StudiedCall { entry: rip, sp, return_address, since, ..StudiedCall::default() };
    for (position, register) in ARGUMENTS.into_iter().enumerate() {
        let argument = if memory.is_public(&regs::gpr(register)) { task.cpu.gpr[register] } else { 0 };
        let input = live_runs(task, argument, 1);
        if input.is_empty() {
            call.arguments[position] = argument;
            continue;
        }
        let code = memory.bytes(&function.code).ok().filter(|_| memory.is_public(&function.code));
        let arity = arity::guess(&code.unwrap_or_default());
        call.mixed_input |= position < arity.max(USUAL_ARITY) && judge::are_mixed(task, &input);
        if position < arity {
            call.secrets.extend(task.process.secrets.names_in(&input));
        }
    }
    task.process.memory.hook(return_address);
    makers::on_entry(task, rip);
    task.studied.push(call);
}

fn on_return(task: &mut Task, call: &StudiedCall) {
    let mut secrets = BTreeSet::from_iter(call.secrets.iter().cloned());
    let mut outputs: Vec<Output> = Vec::new();
    for (argument, &start) in call.arguments.iter().enumerate() {
        let runs = live_runs(task, start, judge::LONGEST + 1);
        if let Some(last) = runs.last().filter(|_| !call.arguments[..argument].contains(&start)) {
            secrets.extend(task.process.secrets.names_in(&runs));
            let (size, verdict) = (last.places().end - start, judge::judge(task, &runs, call.mixed_input));
            let size_argument = call.arguments.iter().position(|&at| holds_count(task, at, size));
            outputs.push(Output { argument, size, size_argument, verdict });
        }
    }
    let Some(Function { symbol, object, .. }) = task.process.study.by_entry.get(&call.entry) else {
        return;
    };
    if secrets.is_empty() {
        return;
    }
    let mut fields = json!({ "symbol": symbol, "object": object, "secrets": secrets, "outputs": outputs });
    let Some(output) = outputs.iter().find(|output| output.verdict >= Verdict::Reworked) else {
        return note_once(task, "call", fields, false);
    };
    if task.process.memory.is_public(&regs::gpr(RAX)) {
        let result = task.cpu.gpr[RAX];
        let returns_output = (result == call.arguments[output.argument]).then_some("return != 0");
        fields["success"] = json!(returns_output.or((result as i32 == 1).then_some("i32(return) == 1")));
    }
    // The order and nesting of these calls decide which is suggested, so each is noted.
    fields["inside"] = json!(callers(task, MOST_CALLERS));
    note(task, "call", fields, false);
}

/// The unbroken stretch of a secret's bytes at an address, unless it is in dead stack.
fn live_runs(task: &Task, start: u64, most: u64) -> Vec<Run> {
    let labels = task.process.memory.labels();
    if start >= PROGRAM_END - most || labels.get(start).is_public() || is_dead_stack(task, start) {
        return Vec::new();
    }
    let mut runs = labels.runs(extent(start, most));
    runs.retain(|run| !task.process.secrets.is_withheld(run));
    let first = runs.chunk_by(|run, next| run.places().end == next.start).next();
    first.filter(|runs| runs[0].start == start).unwrap_or_default().to_vec()
}

fn is_dead_stack(task: &Task, address: u64) -> bool {
    let stack = task.process.memory.mappings.at(task.sp());
    stack.is_some_and(|(stack, _)| (stack.start..task.sp()).contains(&address))
}

/// Whether an address holds this count, in public and as a C `int` would.
fn holds_count(task: &Task, address: u64, count: u64) -> bool {
    let memory = &task.process.memory;
    address < PROGRAM_END
        && memory.is_public(&extent(address, 4))
        && memory.load::<u32>(address) == Ok(count as u32)
}

/// The open calls, innermost first.
fn callers(task: &Task, most: usize) -> Vec<&str> {
    let open = task.studied.iter().rev().filter(|call| call.sp >= task.sp());
    let known = open.filter_map(|call| task.process.study.by_entry.get(&call.entry));
    known.map(|function| function.symbol.as_str()).take(most).collect()
}

fn note_once(task: &mut Task, event: &str, fields: Value, with_stack: bool) {
    if task.process.study.noted.insert(fields.to_string()) {
        note(task, event, fields, with_stack);
    }
}

fn note(task: &mut Task, event: &str, mut fields: Value, with_stack: bool) {
    fields["domain"] = json!(task.process.view.domain);
    let stack = if with_stack { stack::backtrace(task) } else { Vec::new() };
    let note = Note { event: event.to_owned(), fields: fields.to_string(), stack };
    match task.process.role.if_twin() {
        None => trace_note(task, &note),
        Some(twin) if twin.report.notes.len() < MOST_NOTES => twin.report.notes.push(note),
        Some(_) => {}
    }
}

/// At home: adds a note to the trace.
pub fn trace_note(task: &Task, Note { event, fields, stack }: &Note) {
    if task.process.study.is_on() {
        let mut fields: Map<String, Value> = serde_json::from_str(fields).unwrap_or_default();
        if !stack.is_empty() {
            fields.insert("function".to_owned(), task.process.objects.describe(stack).into());
        }
        trace::event(task, event, || fields.into());
    }
}
