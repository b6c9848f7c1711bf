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

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::os::fd::BorrowedFd;

use explain::{Output, Verdict};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use taint::layout::PROGRAM_END;
use taint::regs::{self, RAX};
use taint::{Label, Run};
use wire::delta::{Note, Report, StudiedCall};

use crate::machine::sys::extent;
use crate::memory::Memory;
use crate::objects::Object;
use crate::secrets::PARTS;
use crate::summaries::ARGUMENTS;
use crate::task::Task;

/// The size of a cipher's block. The last part of a secret starts no sooner, so no one block has them all.
const BLOCK: u64 = 16;
/// So many arguments count against a function even if it seems to have fewer.
const USUAL_ARITY: usize = 3;
/// How many of the calls around it a note names.
const MOST_CALLERS: usize = 16;

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum Detail {
    #[default]
    Off,
    /// The first refusal is to say that `--study` exists.
    Offered,
    Studied,
}

#[derive(Default)]
pub struct Study {
    pub detail: Detail,
    by_entry: BTreeMap<u64, Function>,
    noted: BTreeSet<String>,
}

struct Function {
    symbol: String,
    object: String,
    code: Range<u64>,
}

impl Study {
    pub fn is_on(&self) -> bool {
        self.detail == Detail::Studied
    }

    /// Hooks the functions of newly mapped code.
    pub fn hook(&mut self, object: &Object, file: BorrowedFd, memory: &mut Memory) {
        if !self.is_on() {
            return;
        }
        self.by_entry.retain(|entry, _| !object.range.contains(entry));
        object.each_function(file, |symbol| {
            let old = self.by_entry.get(&symbol.range.start);
            // A name with a dot is a fragment or a variant that the compiler made.
            let is_plain = !symbol.is_ifunc && !symbol.name.contains('.');
            if is_plain && old.is_none_or(|old| symbol.name.len() < old.symbol.len()) {
                memory.hook(symbol.range.start);
                let function =
                    Function { symbol: symbol.name.to_owned(), object: object.name(), code: symbol.range };
                self.by_entry.insert(function.code.start, function);
            }
        });
    }
}

impl Task {
    pub fn is_studying(&self) -> bool {
        self.process.study.is_on() && self.process.memory.labels().has_admitted()
    }

    /// Notes a read from a resource, and marks the parts of the secret that it put in `buffers`.
    pub fn study_read(&mut self, call: &str, path: &[u8], buffers: &[Range<u64>]) {
        if !self.is_studying() {
            return;
        }
        let process = &mut *self.process;
        let runs: Vec<Run> =
            buffers.iter().flat_map(|part| process.memory.labels().runs(part.clone())).collect();
        let secrets = process.secrets.names_in(&runs);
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
            self.note_once("read", json!({ "secrets": secrets, "call": call, "resource": resource }), true);
        }
    }

    /// Notes the labelled bytes for which a system call is about to be refused.
    pub fn study_offence(&mut self, runs: &[Run]) {
        if self.process.study.is_on() {
            let (secrets, mixed) = (self.process.secrets.names_in(runs), self.are_mixed(runs));
            self.note_once("offence", json!({ "secrets": secrets, "mixed": mixed }), false);
        }
    }

    /// Notes where in the program a move starts.
    pub fn study_move(&mut self, to: &str, cause: &str) {
        if self.process.study.is_on() {
            self.note_once("depart", json!({ "to": to, "cause": cause, "inside": self.callers(4) }), true);
        }
    }

    /// The thread is at a hook, which may be a function's entry, a return address, or both.
    pub fn study_hook(&mut self) {
        if !self.is_studying() {
            return;
        }
        let (rip, sp) = (self.cpu.rip, self.sp());
        // Frames below the stack pointer have returned just now, or were abandoned.
        while let Some(call) = self.studied.pop_if(|call| call.sp < sp || (call.sp, call.entry) == (sp, rip))
        {
            if (call.return_address, call.sp + 8) == (rip, sp) {
                self.study_return(&call);
            }
        }
        let (memory, study) = (&self.process.memory, &self.process.study);
        let is_public = |places| memory.labels().union(places).is_public();
        let Some(function) = study.by_entry.get(&rip).filter(|_| is_public(extent(sp, 8))) else { return };
        let Ok(return_address) = memory.load(sp) else { return };
        let mut call = StudiedCall { entry: rip, sp, return_address, ..StudiedCall::default() };
        for (position, register) in ARGUMENTS.into_iter().enumerate() {
            let argument = if is_public(regs::gpr(register)) { self.cpu.gpr[register] } else { 0 };
            let input = self.live_runs(argument, 1);
            call.arguments.push(if input.is_empty() { argument } else { 0 });
            if input.is_empty() {
                continue;
            }
            let code = memory.bytes(&function.code).ok().filter(|_| is_public(function.code.clone()));
            let arity = arity::guess(&code.unwrap_or_default());
            call.mixed_input |= position < arity.max(USUAL_ARITY) && self.are_mixed(&input);
            if position < arity {
                call.secrets.extend(self.process.secrets.names_in(&input));
            }
        }
        self.process.memory.hook(return_address);
        self.studied.push(call);
    }

    fn study_return(&mut self, call: &StudiedCall) {
        let mut secrets = BTreeSet::from_iter(call.secrets.iter().cloned());
        let mut outputs: Vec<Output> = Vec::new();
        for (argument, &start) in call.arguments.iter().enumerate() {
            let runs = self.live_runs(start, judge::LONGEST + 1);
            if let Some(last) = runs.last().filter(|_| !call.arguments[..argument].contains(&start)) {
                secrets.extend(self.process.secrets.names_in(&runs));
                let (size, verdict) = (last.places().end - start, self.judge(&runs, call.mixed_input));
                let size_argument = call.arguments.iter().position(|&at| self.holds_count(at, size));
                outputs.push(Output { argument, size, size_argument, verdict });
            }
        }
        let Some(Function { symbol, object, .. }) = self.process.study.by_entry.get(&call.entry) else {
            return;
        };
        if secrets.is_empty() {
            return;
        }
        let mut fields =
            json!({ "symbol": symbol, "object": object, "secrets": secrets, "outputs": outputs });
        let Some(output) = outputs.iter().find(|output| output.verdict >= Verdict::Reworked) else {
            return self.note_once("call", fields, false);
        };
        if self.process.memory.labels().union(regs::gpr(RAX)).is_public() {
            let result = self.cpu.gpr[RAX];
            let returns_output = (result == call.arguments[output.argument]).then_some("return != 0");
            fields["success"] = json!(returns_output.or((result as i32 == 1).then_some("i32(return) == 1")));
        }
        // The order and nesting of these calls decide which is suggested, so each is noted.
        fields["inside"] = json!(self.callers(MOST_CALLERS));
        self.note("call", fields, false);
    }

    /// The unbroken stretch of labelled bytes at an address, unless it is in dead stack.
    fn live_runs(&self, start: u64, most: u64) -> Vec<Run> {
        let labels = self.process.memory.labels();
        if start >= PROGRAM_END - most || labels.get(start).is_public() || self.is_dead_stack(start) {
            return Vec::new();
        }
        let runs = labels.runs(extent(start, most));
        runs.chunk_by(|run, next| run.places().end == next.start).next().unwrap_or_default().to_vec()
    }

    fn is_dead_stack(&self, address: u64) -> bool {
        let stack = self.process.memory.mappings.at(self.sp());
        stack.is_some_and(|(stack, _)| (stack.start..self.sp()).contains(&address))
    }

    /// Whether an address holds this count, in public and as a C `int` would.
    fn holds_count(&self, address: u64, count: u64) -> bool {
        let memory = &self.process.memory;
        address < PROGRAM_END
            && memory.labels().union(extent(address, 4)).is_public()
            && memory.load::<u32>(address) == Ok(count as u32)
    }

    /// The open calls, innermost first.
    fn callers(&self, most: usize) -> Vec<&str> {
        let open = self.studied.iter().rev().filter(|call| call.sp >= self.sp());
        let known = open.filter_map(|call| self.process.study.by_entry.get(&call.entry));
        known.map(|function| function.symbol.as_str()).take(most).collect()
    }

    fn note_once(&mut self, event: &str, fields: Value, with_stack: bool) {
        if self.process.study.noted.insert(fields.to_string()) {
            self.note(event, fields, with_stack);
        }
    }

    fn note(&mut self, event: &str, mut fields: Value, with_stack: bool) {
        fields["domain"] = json!(self.process.view.domain);
        let stack = if with_stack { self.stack() } else { Vec::new() };
        let note = Note { event: event.to_owned(), fields: fields.to_string(), stack };
        self.take_report("", Report { notes: vec![note], ..Report::default() });
    }
}
