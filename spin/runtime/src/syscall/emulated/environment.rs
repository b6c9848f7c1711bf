//! Secret environment variables.
//!
//! The value of such a variable is labelled on the first stack of every program, by its name alone, as
//! text whose line ends are public. So `execve` may pass it on under that name, and the handover need not carry labels.
//! A credential's stand-in is known by its value, so it may be passed on anywhere in the arguments or the environment.

use std::ffi::{CStr, c_void};
use std::ops::Range;

use policy::View;
use taint::layout::PAGE;

use crate::guest::{Process, Task};
use crate::platform::sys::{Sys, extent, page_of, subtract, syscall};
use crate::syscall::Call;

/// More than the runtime uses of the kernel's stack, and no more than the gap that the kernel keeps below it.
const FIRST_STACK: u64 = 1 << 20;

unsafe extern "C" {
    /// Where the frames on the kernel's stack end, and its arguments begin.
    static __libc_stack_end: *mut c_void;
}

impl Process {
    /// Labels the secret values in the environment of a program that is about to start at `sp`.
    /// Gives each variable's name, and where its value is.
    pub fn label_environment(&mut self, sp: u64) -> Sys<Vec<(Vec<u8>, Range<u64>)>> {
        let mut labelled = Vec::new();
        if self.view.secret_variables().next().is_none() {
            return Ok(labelled);
        }
        let [_, variables] = self.memory.first_strings(sp)?;
        for (address, entry) in variables {
            if let Some((secret, start)) = self.view.secret_variable(&entry) {
                let label = self.secrets.label_of(|name| name == secret) | self.secrets.text();
                let value = address + start as u64..address + entry.len() as u64;
                for line in policy::lines(&entry[start..]) {
                    self.label(extent(value.start + line.start as u64, line.len() as u64), label);
                }
                labelled.push(([b"$", &entry[..start - 1]].concat(), value));
            }
        }
        Ok(labelled)
    }

    fn without_secret_variables(&self, call: &Call) -> Option<Vec<Range<u64>>> {
        self.view.secret_variables().next()?;
        // The rest is listed afresh, since an argument may point into a value.
        let mut arguments = call.arguments;
        let list = std::mem::take(&mut arguments[call.exec_lists()[1]]);
        let rest = syscalls::describe(call.number as u64, &arguments, &self.memory).ok()?;
        let (mut inputs, entries) =
            (Vec::from_iter(rest.reads.iter().cloned()), self.memory.strings(list).ok()?);
        inputs.push(extent(list, 8 * (entries.len() as u64 + 1)));
        for (address, entry) in entries {
            let whole = extent(address, entry.len() as u64 + 1);
            let value =
                self.view.secret_variable(&entry).map(|(secret, start)| (secret, address + start as u64));
            let kept = value.filter(|&(secret, start)| self.holds_only(secret, start..whole.end));
            inputs.push(address..kept.map_or(whole.end, |(_, start)| start));
        }
        Some(inputs)
    }

    /// Whether a value has no other secret's bytes. To find its end and its line ends is to branch on it, so
    /// unless that is allowed it must be text too.
    fn holds_only(&self, secret: &str, places: Range<u64>) -> bool {
        let runs = self.memory.labels().runs(places);
        self.secrets.names_in(&runs).iter().all(|name| name == secret)
            && !runs.iter().any(|run| run.label.is_foreign())
            && (self.view.secrets[secret].public_branches
                || runs.iter().all(|run| run.label.0 & self.secrets.text().0 != 0))
    }
}

/// What `execve` reads, apart from the values that will keep their labels.
pub fn exec_inputs(task: &Task, call: &Call) -> Vec<Range<u64>> {
    let process = &*task.process;
    let inputs = process.without_secret_variables(call).unwrap_or_else(|| call.effects.reads.to_vec());
    if process.stand_ins.macs.credentials.is_empty() {
        return inputs;
    }
    let lists =
        call.exec_lists().map(|list| process.memory.strings(call.arguments[list]).unwrap_or_default());
    let mut copies = process.stand_ins.places_in(&lists);
    copies.retain(|places| !process.has_secret(places));
    inputs.into_iter().flat_map(|input| subtract(input, copies.iter().cloned())).collect()
}

/// Erases secret values from the stack that the kernel started `spin` on, which every checkpoint includes:
/// from its environment, and from the frames that handled them and the program's other strings.
///
/// # Safety
/// The runtime has one thread, which has left that stack and needs nothing in its frames.
pub unsafe fn erase_first_stack(view: &View) {
    // SAFETY: the kernel's list ends with a null, and its strings are writable. The frames are the caller's
    // to give up, and `madvise` passes over what is not mapped below them.
    unsafe {
        for entry in (0..).map(|index| *libc::environ.add(index)).take_while(|entry| !entry.is_null()) {
            let text = CStr::from_ptr(entry).to_bytes();
            if let Some((_, start)) = view.secret_variable(text) {
                libc::explicit_bzero(entry.add(start).cast(), text.len() - start);
            }
        }
        let end = __libc_stack_end as u64;
        libc::explicit_bzero(page_of(end) as _, (end % PAGE) as usize);
        let _ = syscall!(libc::SYS_madvise, page_of(end) - FIRST_STACK, FIRST_STACK, libc::MADV_DONTNEED);
    }
}
