//! Starting a program: the first one from the command line, and each later one from `execve`.

use std::fs::File;
use std::io::{Seek, read_to_string};
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{Mode, OFlags};
use taint::Cpu;

use crate::events::{Event, announce};
use crate::guest::lifecycle::Inherited;
use crate::guest::settings::Settings;
use crate::guest::{Process, Task};
use crate::loader::Program;
use crate::memory::limits::Limits;
use crate::platform::descriptors::Own;
use crate::platform::lock::Held;
use crate::platform::signal::{self, Set};
use crate::platform::switch;
use crate::platform::tcb::Tcb;
use crate::syscall::{self, Handover, RESUME, erase_first_stack};
use crate::{spry, stderr, visit};

pub struct Options {
    /// A connection to this domain's Spry.
    pub spry: OwnedFd,
    /// Where its socket is, if another Spry may take its place.
    pub state: Option<PathBuf>,
    pub trace: Option<File>,
    pub settings: Settings,
}

/// Becomes the program. Returns only if it cannot be started.
pub fn run(program: Program, options: Options) -> Result<std::convert::Infallible> {
    let limits = Limits::take_over();
    let reach = |path: &Path| rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
    Own::Proc.set(reach("/proc".as_ref())?)?;
    Own::Binary.set(reach("/proc/self/exe".as_ref()).context("cannot open /proc/self/exe; mount /proc")?)?;
    options.state.iter().try_for_each(|dir| Own::State.set(reach(dir)?))?;
    spry::take_up(options.spry)?;
    options.trace.map(|file| Own::Trace.set(file)).transpose()?;
    let (view, _) = spry::hello(Own::Lease)?;
    let (files, ignored, own, filters, credentials) = Default::default();
    let process = Inherited { view, settings: options.settings, files, ignored, limits };
    let mask = signal::block(Set::ALL);
    let handover = Handover { program, process, is_first: true, own, mask, filters, credentials };
    if handover.process.view.cpu.is_some() {
        return Handover::file().and_then(|file| handover.restart(&file)).context("cannot run spin again");
    }
    begin(handover)
}

/// Becomes the program that the previous one asked `execve` for.
pub fn resume(handover: RawFd) -> Result<std::convert::Infallible> {
    // SAFETY: the previous runtime left this descriptor for us alone.
    let mut file = unsafe { File::from_raw_fd(handover) };
    file.rewind().with_context(|| format!("{RESUME} is for Spin's own use"))?;
    let handover: Handover = serde_json::from_str(&read_to_string(file)?)?;
    handover.own.iter().try_for_each(|&(role, number)| role.inherit(number))?;
    spry::exec();
    begin(handover)
}

fn begin(handover: Handover) -> Result<std::convert::Infallible> {
    let Handover { mut program, process, is_first, mask, filters, credentials, .. } = handover;
    std::panic::set_hook(Box::new(stderr::internal_error));
    process.view.cpu.iter().for_each(|baseline| baseline.impose(&mut program.environment));
    let mut process = Held::new(Process::new(process, crate::run::run, syscall::new_fast_path())?);
    process.fit_fast_path_to_view();
    let tcb = Tcb::new()?;
    switch::restart_on(tcb, move || {
        let mut task = Task::new(process, tcb, Cpu::new(), mask).unwrap_or_else(|errno| {
            stderr::fatal(&format!("cannot trap system calls ({errno}); Spin needs Linux 6.7 or later"))
        });
        announce(&mut task, Event::Program { name: &program.name, is_first });
        if is_first {
            syscall::check_inherited_descriptors(&task);
        }
        // Loading touches the program's memory, which may fault.
        signal::block(!Set::FAULTS);
        load(&mut task, program, &credentials, is_first)
            .unwrap_or_else(|error| visit::abandon(&mut task, &error));
        task.activity().filters = filters;
        // SAFETY: the program has not started, and all that this closure brought from that stack is used up.
        unsafe { erase_first_stack(&task.process.view) };
        crate::run::run(&mut task)
    })
}

/// Maps the program, and labels the secrets that it starts with.
fn load(task: &mut Task, program: Program, credentials: &[Vec<u8>], is_first: bool) -> Result<()> {
    task.cpu = task.process.load(program)?;
    for (name, value) in task.process.label_environment(task.cpu.gpr[taint::regs::RSP])? {
        announce(task, Event::Read { call: "execve", path: &name, buffers: &[value] });
    }
    visit::inherit_credentials(task, credentials);
    if is_first { syscall::hand_over_stdin(task) } else { Ok(()) }
}
