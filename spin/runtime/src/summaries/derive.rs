//! Labelling what a function copies by branching.
//!
//! Such a function's output holds a secret with no label until the call returns. So the call starts
//! only where its whole input can be read, and whatever cannot be worked out stops the process.

use std::collections::BTreeSet;
use std::ops::Range;

use taint::{Label, Run};

use super::operands::Operands;
use crate::guest::action::{need, stop};
use crate::guest::open_call::{Arguments, OpenCall};
use crate::guest::sites::Entry;
use crate::guest::{Step, Task};
use crate::platform::sys::subtract;
use crate::secrets;

/// On entry: which secrets a call's inputs hold, and where its outputs are.
pub(super) fn derivation(
    task: &mut Task,
    rules: &[&Entry],
    arguments: Arguments,
) -> Step<(Vec<String>, Vec<Range<u64>>)> {
    let (memory, known) = (&task.process.memory, &task.process.secrets);
    let mut operands = Operands::for_input(memory, arguments);
    let (mut sources, mut outputs, mut is_known) = (BTreeSet::new(), Vec::new(), true);
    for derives in rules.iter().filter_map(|rule| rule.function.derives.as_ref()) {
        let input = operands.region(&derives.input);
        let Some(input) = input.filter(|input| operands.are_here(input.clone())) else {
            is_known = false;
            continue;
        };
        let names = known.names_in(&memory.labels().runs(input));
        if !names.is_empty() {
            let output = Operands::on_entry(memory, arguments).region(&derives.output);
            let output = output.filter(|output| !memory.is_shared(output));
            is_known &= output.is_some();
            outputs.extend(output);
            sources.extend(names);
        }
    }
    if !operands.needs.is_empty() {
        return need(&operands.needs);
    }
    if !is_known {
        return stop("a summary's `derives` names memory that is unmapped, shared or at a secret address");
    }
    Ok((Vec::from_iter(sources), outputs))
}

/// On return: adds those secrets to the outputs' labels.
pub(super) fn label_derived(task: &mut Task, call: &OpenCall) -> Step {
    let Some(label) = task.process.secrets.label(&call.sources) else {
        let secrets = secrets::describe(&task.process.view, &call.sources);
        return stop(format!("a function that copies {secrets} by branching moved before it returned"));
    };
    for output in call.derived.iter().cloned() {
        let runs = task.process.memory.labels().runs(output.clone());
        let unlabelled = subtract(output, runs.iter().map(Run::places));
        unlabelled.into_iter().for_each(|places| task.process.label(places, label));
        for run in runs.iter().filter(|run| !run.label.is_foreign()) {
            task.process.label(run.places(), Label(run.label.0 | label.0));
        }
    }
    Ok(())
}
