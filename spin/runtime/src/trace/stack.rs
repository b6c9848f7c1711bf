//! Tracing where the program is.

use iced_x86::{Decoder, DecoderOptions};
use serde_json::json;
use taint::LONGEST_INSTRUCTION;

use super::{add_line, fingerprint};
use crate::guest::Task;

/// Of a frame's name. C++ has longer ones.
const MOST_CHARACTERS: usize = 240;
/// How many stacks a process remembers having written.
const MOST_STACKS: usize = 1 << 12;

/// The name of the next instruction, if it is public and from a file.
pub(super) fn instruction(task: &Task) -> Option<String> {
    let (memory, rip) = (&task.process.memory, task.cpu.rip);
    let places = rip..(rip + LONGEST_INSTRUCTION as u64).min(task.process.objects.at(rip)?.range.end);
    let code = memory.bytes(&places).ok().filter(|_| memory.is_public(&places))?;
    Some(format!("{:?}", Decoder::new(64, &code, DecoderOptions::NONE).decode().mnemonic()).to_lowercase())
}

/// Writes a stack out, unless it has been, and gives its number.
pub(super) fn add_stack(task: &mut Task, time: u64, stack: &[u64]) -> u64 {
    let paths = stack.iter().map(|&address| task.process.objects.at(address).map(|object| &object.path));
    let id = fingerprint((&task.process.tracer.process, stack, Vec::from_iter(paths)));
    let written = &mut task.process.tracer.stacks;
    if written.len() == MOST_STACKS {
        written.clear();
    }
    if written.insert(id) {
        let name =
            |&address| task.process.objects.describe(&[address]).chars().take(MOST_CHARACTERS).collect();
        let frames: Vec<String> = stack.iter().map(name).collect();
        add_line(task, "stack", time, json!({ "id": id, "frames": frames }));
    }
    id
}
