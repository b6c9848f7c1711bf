//! What a summary does to labels, memory and registers.

use std::collections::BTreeSet;
use std::ops::Range;

use smallvec::SmallVec;
use summary::{Input, Refusal};
use taint::Label;
use taint::regs::{self, RAX};
use wire::local::Release;

use super::operands::{Lack, Needs, Operands};
use super::{applicable, arguments, derive, note_written, traces};
use crate::guest::action::need;
use crate::guest::open_call::{Arguments, OpenCall};
use crate::guest::sites::Entry;
use crate::guest::task::ARGUMENTS;
use crate::guest::{Step, Task};
use crate::platform::sys::{Sys, extent, subtract};
use crate::visit;

/// Where a rule's targets are in one call.
#[derive(Default)]
struct Plan {
    release: Vec<Range<u64>>,
    labelled: Option<Range<u64>>,
    public: Vec<Range<u64>>,
    skeleton: Vec<Range<u64>>,
    withhold: Vec<Range<u64>>,
    /// The fields whose expressions had no value.
    lacks: Vec<(&'static str, Lack)>,
}

/// Applies a call's summaries as it returns: all of them, or none if that needs foreign bytes.
pub(super) fn finish(task: &mut Task, call: &OpenCall) -> Step {
    let Some(site) = task.process.sites.at(call.entry).cloned() else { return Ok(()) };
    let rules = applicable(task, &site);
    let mut operands = Operands::on_return(&task.process.memory, call, task.cpu.gpr[RAX]);
    let plans: Vec<Plan> = rules.iter().map(|rule| plan(rule, call, &mut operands)).collect();
    if !operands.needs.is_empty() {
        return need(&operands.needs);
    }
    derive::label_derived(task, call)?;
    let mut is_refused = false;
    for (rule, plan) in rules.iter().zip(&plans) {
        plan.lacks.iter().for_each(|&(field, lack)| tell_of_lack(task, rule, field, lack));
        if plan.public.is_empty() && plan.skeleton.is_empty() && plan.release.is_empty() {
            continue;
        }
        let chosen = subjects(task, rule);
        plan.public.iter().for_each(|places| unlabel(task, places.clone(), chosen));
        plan.skeleton.iter().for_each(|places| unlabel_skeleton(task, places, chosen));
        is_refused |= !(is_labelled_enough(task, &site.symbols[0], rule, call, plan)
            && release(task, &site.symbols[0], rule, call, plan));
    }
    for (rule, plan) in rules.iter().zip(&plans) {
        if let Some(withhold) = &rule.function.withhold {
            withhold_outputs(task, &site.symbols[0], &plan.withhold, withhold.result, is_refused);
        }
    }
    if let Some(thunk) = site.thunk {
        let address = thunk.bind(task.cpu.gpr[RAX], &mut task.process.memory);
        task.set_register(RAX, address);
    }
    if rules.iter().any(|rule| rule.function.isolates) {
        task.hook_allocators(task.is_isolating());
    }
    if rules.iter().any(|rule| rule.function.scrub) {
        traces::scrub(task, call, None);
    }
    Ok(())
}

/// The secrets that a rule applies to.
pub(super) fn subjects(task: &Task, rule: &Entry) -> Label {
    let (view, secrets) = (&task.process.view, &task.process.secrets);
    secrets.label_of(|secret| rule.always || view.secrets[secret].release.contains(&rule.summary))
}

/// On entry: unlabels the inputs that are only positions, lengths or kinds.
pub(super) fn publish_inputs(task: &mut Task, rules: &[&Entry]) -> Step {
    for rule in rules {
        for input in &rule.function.public_input {
            let mut operands = Operands::for_input(&task.process.memory, arguments(task));
            let places = match input {
                Input::Argument(position) => Some(regs::gpr(ARGUMENTS[*position])),
                Input::Flags => {
                    // The other flags would say more of the values that were compared.
                    let tested = task.process.memory.tested_flags(&task.cpu);
                    tested.into_iter().for_each(|flags| unlabel(task, flags, subjects(task, rule)));
                    continue;
                }
                Input::Memory(region) => operands.region(region),
            };
            let places = places.filter(|places| operands.are_here(places.clone()));
            if !operands.needs.is_empty() {
                return need(&operands.needs);
            }
            operands.lack.into_iter().for_each(|lack| tell_of_lack(task, rule, "public_input", lack));
            places.into_iter().for_each(|places| unlabel(task, places, subjects(task, rule)));
        }
    }
    Ok(())
}

/// Says, once, that a field of the user's own summary has had no effect. A shipped one may count on that.
fn tell_of_lack(task: &mut Task, Entry { summary, function, .. }: &Entry, field: &str, lack: Lack) {
    let symbols = function.symbols.join(" or ");
    let reason = format!("an expression in its `{field}` had no value, since {lack}");
    let entry = format!("the entry of {summary} for {symbols}");
    if task.process.is_users_summary(summary)
        && task.process.sites.lacks.insert((entry.clone(), reason.clone()))
    {
        visit::refuse(task, &entry, reason);
    }
}

/// Takes some secrets off the labels of these places.
fn unlabel(task: &mut Task, places: Range<u64>, secrets: Label) {
    for run in task.process.memory.labels().runs(places).iter().filter(|run| run.label.0 & secrets.0 != 0) {
        relabel(task, run.places(), Label(run.label.0 & !secrets.0));
        traces::note_branch(task, Label(run.label.0 & secrets.0));
    }
}

fn relabel(task: &mut Task, places: Range<u64>, label: Label) {
    match task.process.secrets.without_marks(label) {
        Label::PUBLIC => task.process.memory.clear_labels(places),
        _ => task.process.label(places, label),
    }
}

/// Whether each secret that a call would release has its label on all of the entry's `labelled` region.
/// If not, it says so.
fn is_labelled_enough(task: &mut Task, function: &str, rule: &Entry, call: &OpenCall, plan: &Plan) -> bool {
    if rule.function.labelled.is_none() {
        return true;
    }
    let labels = task.process.memory.labels();
    let released = plan.release.iter().fold(0, |bits, output| bits | labels.union(output.clone()).0);
    let written = plan.labelled.clone().filter(|places| !places.is_empty() && !call.has_stale(places));
    let on_all = written.map_or(0, |places| {
        let runs = labels.runs(places.clone());
        let is_covered = runs.iter().map(|run| run.length).sum::<u64>() == places.end - places.start;
        if is_covered { runs.iter().fold(!0, |bits, run| bits & run.label.0) } else { 0 }
    });
    let lacking = task.process.secrets.names(Label(released & subjects(task, rule).0 & !on_all));
    if lacking.is_empty() {
        return true;
    }
    let secrets = crate::secrets::describe(&task.process.view, &lacking);
    let summary = &rule.summary;
    let reason = format!(
        "its output could give away {secrets}, since a part that {summary} needs to depend on the secret does not; use the library's own code, with no engine or provider that replaces it"
    );
    visit::refuse(task, function, reason);
    false
}

/// False if Spry refuses it, and then the outputs keep their labels.
fn release(task: &mut Task, function: &str, rule: &Entry, call: &OpenCall, plan: &Plan) -> bool {
    let (memory, chosen) = (&task.process.memory, subjects(task, rule));
    // What was labelled in a resident heap has not been noted.
    let outputs = plan.release.iter().filter(|it| call.stale.is_some() && memory.heap_at(it).is_none());
    let written = outputs.flat_map(|output| subtract(output.clone(), call.stale.iter().flatten().cloned()));
    let (mut released, mut changes, mut bytes) = (BTreeSet::new(), Vec::new(), 0);
    for run in memory.runs_in(written) {
        let (view, secrets) = (&task.process.view, &task.process.secrets);
        let names = secrets.names(Label(run.label.0 & chosen.0));
        let renamed = names.iter().filter_map(|name| view.secrets[name].released_as.get(&rule.summary));
        let released_as = Vec::from_iter(renamed.cloned());
        // An output that this domain may not read keeps the label that it has.
        let Some(gained) = secrets.label(&released_as).filter(|_| !names.is_empty()) else { continue };
        changes.push((run.places(), Label(run.label.0 & !chosen.0 | gained.0)));
        released.extend(names);
        bytes += run.length;
    }
    let release = Release { function: function.to_owned(), secrets: Vec::from_iter(released), bytes };
    if bytes > 0 && !visit::clear_release(task, release) {
        return false;
    }
    changes.into_iter().for_each(|(places, label)| relabel(task, places, label));
    true
}

/// Unlabels whatever is exactly the public part of a key, which every domain has been told anyway.
fn unlabel_skeleton(task: &mut Task, places: &Range<u64>, allowed: Label) {
    if task.process.memory.is_public(places) {
        return;
    }
    let Ok(bytes) = task.process.memory.bytes(places) else { return };
    for key in task.process.secrets.keys.clone() {
        let Some(label) = task.process.secrets.label(&[key.secret]) else { continue };
        let label = Label(label.0 & allowed.0);
        let public = || (0..key.public.len()).filter(|&index| key.public[index] != 0);
        if key.derived.contains(&bytes) {
            unlabel(task, places.clone(), label);
        } else if bytes.len() == key.skeleton.len()
            && public().all(|at| bytes.get(at) == key.skeleton.get(at))
        {
            public().for_each(|index| unlabel(task, extent(places.start + index as u64, 1), label));
        }
    }
}

fn withhold_outputs(
    task: &mut Task,
    function: &str,
    outputs: &[Range<u64>],
    result: i64,
    is_explained: bool,
) {
    let runs = task.process.memory.runs_in(outputs.iter().cloned());
    if runs.is_empty() {
        return;
    }
    let secrets = task.process.describe_secrets_in(&runs);
    for places in outputs.iter().filter(|places| places.start < regs::ALL.start) {
        let _ = task.process.memory.erase(places.clone());
    }
    task.set_register(RAX, result as u64);
    if !is_explained {
        let reason = format!("its output comes from {secrets}, whose `release:` list does not cover it");
        visit::refuse(task, function, reason);
    }
}

/// If a rule refuses this call: the secrets in its input, in words, and what the call is to return.
pub(super) fn refusal(
    task: &Task,
    rule: &Entry,
    arguments: Arguments,
) -> Option<Result<(String, i64), Needs>> {
    let (process, Refusal { input, result }) = (&*task.process, rule.function.refuse.as_ref()?);
    let mut operands = Operands::for_input(&process.memory, arguments);
    let runs = match operands.region(input) {
        Some(input) => process.memory.labels().runs(input),
        // Where a label hides which bytes the input is, it may be any.
        None if operands.met_label => process.memory.labels().all_runs(),
        None => return None,
    };
    let mut secrets = process.secrets.names_in(&runs);
    secrets.retain(|name| {
        let lists = |rule: &Entry| process.view.releases(name).any(|listed| listed.name == rule.summary);
        let releases = |rule: &Entry| lists(rule) && !rule.function.release.is_empty();
        (rule.always || lists(rule)) && !task.is_inside(releases)
    });
    // A hole may be all that hides the input, and then the holder can judge.
    (!secrets.is_empty()).then(|| match operands.needs.is_empty() {
        true => Ok((crate::secrets::describe(&process.view, &secrets), *result)),
        false => Err(operands.needs),
    })
}

/// If a rule says how this call fails: the peer's bytes in its input, and what it is to return without them.
pub(super) fn absent_input(task: &Task, rule: &Entry, arguments: Arguments) -> Option<(Needs, i64)> {
    let Refusal { input, result } = rule.function.fails.as_ref()?;
    let mut operands = Operands::for_input(&task.process.memory, arguments);
    operands.region(input).map(|input| operands.are_here(input));
    (!operands.needs.is_empty()).then_some((operands.needs, *result))
}

/// On entry: erases the blocks that are being freed.
pub(super) fn erase_freed(task: &mut Task, rules: &[&Entry], arguments: Arguments) {
    let mut operands = Operands::on_entry(&task.process.memory, arguments);
    let freed = |Entry { function, .. }: &&Entry| {
        let block = function.frees.as_ref().filter(|_| operands.holds(function))?;
        operands.region(block)
    };
    // One block may say where another is.
    let blocks: SmallVec<[_; 2]> = rules.iter().filter_map(freed).collect();
    for block in blocks {
        if erase_block(task, block.clone()).is_ok() {
            note_written(task, &block);
        }
    }
}

/// All of it during a call that scrubs, else its labelled bytes.
fn erase_block(task: &mut Task, block: Range<u64>) -> Sys<()> {
    if task.is_scrubbing() {
        return task.process.memory.erase(block);
    }
    let memory = &mut task.process.memory;
    memory.labels().runs(block).iter().try_for_each(|run| memory.erase(run.places()))
}

fn plan(rule: &Entry, call: &OpenCall, operands: &mut Operands) -> Plan {
    let function = &rule.function;
    let mut plan = Plan::default();
    // As sized on entry if possible: on return, the size may itself be what is withheld.
    for target in function.withhold.iter().flat_map(|withhold| &withhold.output) {
        let start = match target {
            summary::Target::Memory(region) => region.at.eval(operands),
            summary::Target::Return(_) => None,
        };
        let room = call.room.iter().find(|room| Some(room.start) == start).cloned();
        plan.withhold.extend(room.or_else(|| operands.places(target)));
    }
    operands.lack = None;
    let holds = operands.holds(function);
    plan.lacks.extend(operands.lack.take().map(|lack| ("when", lack)));
    if holds {
        let lists =
            [("release", &function.release), ("public", &function.public), ("skeleton", &function.skeleton)];
        [plan.release, plan.public, plan.skeleton] = lists.map(|(field, targets)| {
            let found: Vec<_> = targets.iter().filter_map(|target| operands.places(target)).collect();
            plan.lacks.extend(operands.lack.take().map(|lack| (field, lack)));
            found.into_iter().filter(|places| operands.are_here(places.clone())).collect()
        });
        let labelled = function.labelled.as_ref().and_then(|region| operands.region(region));
        plan.labelled = labelled.filter(|places| operands.are_here(places.clone()));
    }
    plan
}
