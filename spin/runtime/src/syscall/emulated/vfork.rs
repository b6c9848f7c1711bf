//! `vfork`: a fork whose parent waits, since two processes cannot share one runtime.
//!
//! The child's public changes to the live part of the parent's stack are copied back, which is how
//! `posix_spawn` and its like report that `execve` failed. Nothing else is. The waiting thread alone
//! uses that stack, but other threads go on using the heap and globals, with locks that do not reach
//! the child: merging its changes there would corrupt them.

use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::os::fd::OwnedFd;

use crate::guest::Task;
use crate::guest::role::Window;
use crate::memory::Memory;
use crate::platform::descriptors::Own;
use crate::platform::sys::Sys;

/// How much of the parent's stack a child may report through.
const WINDOW: u64 = 16 << 10;

/// The bytes of a range, without the labelled ones: a copy of those would outlive a redaction.
fn public_bytes(memory: &Memory, range: &Range<u64>) -> Vec<Option<u8>> {
    let mut bytes = memory.bytes(range).unwrap_or_default();
    let runs = if bytes.is_empty() { Vec::new() } else { memory.labels().runs(range.clone()) };
    let hidden = || runs.iter().flat_map(|run| run.places()).map(|place| (place - range.start) as usize);
    hidden().for_each(|index| bytes[index] = 0);
    let mut public = Vec::from_iter(bytes.into_iter().map(Some));
    hidden().for_each(|index| public[index] = None);
    public
}

pub(super) fn become_vfork_child(task: &mut Task, to_parent: OwnedFd) -> Sys<()> {
    let (sp, memory) = (task.sp(), &task.process.memory);
    let range = sp..memory.mappings.at(sp).map_or(sp, |(stack, _)| stack.end.min(sp + WINDOW));
    let window = Window { before: public_bytes(memory, &range), range };
    task.process.role.home().vfork_window = Some(window);
    Own::VforkParent.set(to_parent)
}

/// In a child that is about to exit or exec. The parent goes on when the pipe closes.
/// Each changed byte is sent as one word: its value in the low byte, and its address above that.
pub(super) fn report_to_vfork_parent(task: &mut Task) {
    let (Some(window), Some(pipe)) = (task.process.role.home().vfork_window.take(), Own::VforkParent.take())
    else {
        return;
    };
    let now = public_bytes(&task.process.memory, &window.range);
    let changed = window.range.zip(now.into_iter().zip(window.before)).filter(|(_, (now, then))| now != then);
    let changes = changed.filter_map(|(address, (now, _))| Some(address << 8 | u64::from(now?)));
    let mut pipe = File::from(pipe);
    let _ = pipe.write_all(&Vec::from_iter(changes.flat_map(u64::to_ne_bytes)));
    // Left to close with the exit or exec, which the parent must not run ahead of.
    std::mem::forget(pipe);
}

pub(super) fn wait_for_vfork_child(task: &mut Task, from_child: OwnedFd) {
    let (mut piece, mut report) = ([0; 4096], Vec::new());
    // SAFETY: rustix makes the system call itself, without `errno`.
    let mut read = |piece: &mut [u8]| unsafe { task.waiting(|| rustix::io::read(&from_child, piece)) };
    while let Ok(length @ 1..) = read(&mut piece) {
        report.extend(&piece[..length]);
    }
    for change in report.as_chunks().0.iter().copied().map(u64::from_ne_bytes) {
        let _ = task.process.memory.store(change >> 8, change as u8);
    }
}
