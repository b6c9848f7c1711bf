//! `execve`: the process runs `spin` afresh, which loads the new program.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::fs::File;
use std::os::fd::AsFd;

use anyhow::anyhow;
use libc::*;
use prost::Message;
use rustix::fs::{CWD, OFlags};
use rustix::io::{FdFlags, fcntl_getfd};
use rustix::process::Resource;
use syscalls::PathArgument;

use super::handover::Handover;
use super::{fd_table, vfork};
use crate::events::{Event, announce};
use crate::guest::Task;
use crate::loader::Program;
use crate::memory::limits::Limits;
use crate::platform::descriptors::{self, Own};
use crate::platform::signal::{self, Set};
use crate::platform::sys::{Errno, Sys};
use crate::syscall::{Call, paths};
use crate::{signals, visit};

/// The kernel's limit on one string.
const LONGEST_STRING: usize = 128 << 10;

/// Its limit on all the strings and their pointers.
fn most_bytes(limits: &Limits) -> usize {
    (limits.soft(Resource::Stack) as usize / 4).clamp(LONGEST_STRING, 6 << 20)
}

/// Returns only to say why the program cannot be run.
pub fn exec(task: &mut Task, call: &Call) -> Errno {
    // All that may fail comes first.
    match Handover::file().and_then(|file| Ok((open_program(task, call)?, file))) {
        Ok((program, file)) => {
            let Err(errno) = hand_over(task, program, &file);
            visit::abandon(task, &anyhow!("cannot run spin again for execve: {errno}"))
        }
        Err(errno) => errno,
    }
}

fn open_program(task: &Task, call: &Call) -> Sys<Program> {
    let [arguments, environment] = call.exec_lists().map(|position| strings(task, call.arguments[position]));
    let (arguments, environment) = (arguments?, environment?);
    let sizes = || arguments.iter().chain(&environment).map(|string| string.len() + 1);
    if sizes().any(|size| size > LONGEST_STRING)
        || sizes().map(|size| size + 8).sum::<usize>() > most_bytes(&task.process.memory.limits)
    {
        return Err(Errno::TOOBIG);
    }
    let (name, file) = match call.effects.paths.first() {
        Some(path) => open_by_name(task, path)?,
        None => open_by_descriptor(call.int(0))?,
    };
    Program::from_file(file, &name, arguments, environment)
}

/// The file, and the name that the program is to know it by.
fn open_by_name(task: &Task, path: &PathArgument) -> Sys<(Vec<u8>, File)> {
    let name = task.process.memory.string(path.address)?;
    let name = paths::spelled_out(task, path.dirfd, &name).unwrap_or(name);
    let flags = if path.follow { OFlags::empty() } else { OFlags::NOFOLLOW };
    if path.dirfd != AT_FDCWD && !name.starts_with(b"/") {
        let file = Program::open_file(descriptors::program(path.dirfd), &name, flags)?;
        return Ok(([format!("/dev/fd/{}/", path.dirfd).as_bytes(), &name].concat(), file));
    }
    // To the kernel, this link leads to `spin`.
    let is_executable = name.starts_with(b"/proc/") && name.ends_with(b"/exe");
    let target = if is_executable { paths::resolve(task, &name, true) } else { name.clone() };
    Ok((name, Program::open_file(CWD, &target, flags)?))
}

fn strings(task: &Task, list: u64) -> Sys<Vec<Vec<u8>>> {
    let entries = if list == 0 { Vec::new() } else { task.process.memory.strings(list)? };
    Ok(entries.into_iter().map(|(_, string)| string).collect())
}

fn hand_over(task: &mut Task, program: Program, file: &File) -> Sys<Infallible> {
    signal::block(Set::ALL);
    signals::return_to_kernel(task, Set::ALL);
    vfork::report_to_vfork_parent(task);
    task.open_robust_locks();
    announce(task, Event::Exec);
    let closes =
        |&fd: &i32| fcntl_getfd(descriptors::program(fd)).is_ok_and(|flags| flags.contains(FdFlags::CLOEXEC));
    Vec::from_iter(task.process.files.descriptors.keys().copied().filter(closes))
        .into_iter()
        .for_each(|fd| fd_table::assign(task, fd, None));
    let (mask, filters) = (task.signals.mask, std::mem::take(&mut task.activity().filters));
    let (stand_ins, strings) =
        (&task.process.stand_ins, program.arguments.iter().chain(&program.environment));
    let passed =
        BTreeSet::from_iter(strings.flat_map(|it| stand_ins.copies(0, it)).map(|(marker, _)| marker));
    let credentials = passed.iter().map(|marker| stand_ins.known[marker].encode_to_vec()).collect();
    let process = task.process.bequeath();
    Handover { program, process, is_first: false, own: Vec::new(), mask, filters, credentials }.restart(file)
}

fn open_by_descriptor(fd: i32) -> Sys<(Vec<u8>, File)> {
    fcntl_getfd(descriptors::program(fd))?;
    let (proc, link) = (Own::Proc.get().ok_or(Errno::NOENT)?, format!("thread-self/fd/{fd}"));
    let file = Program::open_file(proc.as_fd(), link.as_bytes(), OFlags::empty())?;
    Ok((format!("/dev/fd/{fd}").into_bytes(), file))
}
