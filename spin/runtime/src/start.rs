//! Starting a program: the first one from the command line, and each later one from `execve`.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::fs::File;
use std::io::{BufReader, Seek, Write};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{MemfdFlags, Mode, OFlags};
use rustix::process::Resource;
use serde::{Deserialize, Serialize};
use taint::Cpu;
use wire::delta::Descriptor;

use crate::calls::{Filter, SecretInput, erase_first_stack};
use crate::loader::Program;
use crate::machine::descriptors::Own;
use crate::machine::gate::Gate;
use crate::machine::lock::Held;
use crate::machine::signal::{self, Set};
use crate::machine::switch;
use crate::machine::sys::{Errno, Sys, syscall};
use crate::memory::limits::Limits;
use crate::process::Process;
use crate::study::Detail;
use crate::task::Task;
use crate::{spry, stderr};

/// The hidden option with which `spin` runs itself for `execve`. Its value is a descriptor.
pub const RESUME: &str = "--resume";

pub struct Options {
    /// A connection to this domain's Spry.
    pub spry: OwnedFd,
    /// Where its socket is, if another Spry may take its place.
    pub state: Option<PathBuf>,
    pub trace: Option<File>,
    pub always_track: bool,
    pub detail: Detail,
}

/// All that outlives `execve`, and is not the kernel's to keep.
#[derive(Serialize, Deserialize)]
pub struct Handover {
    pub program: Program,
    pub view: policy::View,
    pub always_track: bool,
    pub detail: Detail,
    /// The program is the one on the command line.
    pub is_first: bool,
    pub own: Vec<(Own, RawFd)>,
    pub descriptors: BTreeMap<RawFd, Descriptor>,
    pub root: Vec<u8>,
    pub directory: Option<Vec<u8>>,
    pub mask: Set,
    /// Signals that the program ignores, though the runtime handles them.
    pub ignored: Set,
    pub filters: Vec<Filter>,
    pub limits: Limits,
    pub secret_input: Option<SecretInput>,
}

impl Handover {
    pub fn file() -> Sys<File> {
        rustix::fs::memfd_create("spin-handover", MemfdFlags::empty()).map(File::from)
    }

    /// Runs `spin` afresh, which reads this from `file`.
    pub fn restart(mut self, mut file: &File) -> Sys<std::convert::Infallible> {
        self.own = Own::open().collect();
        self.own.iter().try_for_each(|(role, _)| role.keep_across_exec(true))?;
        let json = serde_json::to_vec(&self).map_err(|_| Errno::INVAL)?;
        self.limits
            .lifted(Resource::Fsize, || file.write_all(&json))
            .map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))?;
        // The runtime's own C library travels too.
        let mut settings = Vec::new();
        self.view.cpu.iter().for_each(|baseline| baseline.impose(&mut settings));
        let words = ["spin", RESUME, &file.as_raw_fd().to_string()].map(Vec::from).to_vec();
        let strings = [words, settings].map(|list| Vec::from_iter(list.into_iter().flat_map(CString::new)));
        let [arguments, environment] = strings
            .each_ref()
            .map(|list| Vec::from_iter(list.iter().map(|string| string.as_ptr()).chain([std::ptr::null()])));
        let (binary, flags) = (Own::Binary.get().ok_or(Errno::BADF)?.as_raw_fd(), libc::AT_EMPTY_PATH);
        // SAFETY: the strings and both lists end as they must. On success nothing here is left.
        let result = unsafe {
            syscall!(
                libc::SYS_execveat,
                binary,
                c"".as_ptr(),
                arguments.as_ptr(),
                environment.as_ptr(),
                flags
            )
        };
        Err(result.err().unwrap_or(Errno::INVAL))
    }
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
    let handover = Handover {
        program,
        view,
        always_track: options.always_track,
        detail: options.detail,
        is_first: true,
        own: Vec::new(),
        descriptors: BTreeMap::new(),
        root: Vec::new(),
        directory: None,
        mask: signal::block(Set::ALL),
        ignored: Set::default(),
        filters: Vec::new(),
        limits,
        secret_input: None,
    };
    if handover.view.cpu.is_some() {
        return Handover::file().and_then(|file| handover.restart(&file)).context("cannot run spin again");
    }
    begin(handover)
}

/// Becomes the program that the previous one asked `execve` for.
pub fn resume(handover: RawFd) -> Result<std::convert::Infallible> {
    // SAFETY: the previous runtime left this descriptor for us alone.
    let mut file = unsafe { File::from_raw_fd(handover) };
    file.rewind().with_context(|| format!("{RESUME} is for Spin's own use"))?;
    let handover: Handover = serde_json::from_reader(BufReader::new(file))?;
    handover.own.iter().try_for_each(|&(role, number)| role.inherit(number))?;
    spry::exec();
    begin(handover)
}

fn begin(handover: Handover) -> Result<std::convert::Infallible> {
    let Handover {
        mut program,
        is_first,
        view,
        always_track,
        detail,
        descriptors,
        root,
        directory,
        mask,
        ignored,
        filters,
        limits,
        secret_input,
        ..
    } = handover;
    std::panic::set_hook(Box::new(stderr::internal_error));
    view.cpu.iter().for_each(|baseline| baseline.impose(&mut program.environment));
    let mut process = Held::new(Process::new(view, always_track)?);
    process.descriptors = descriptors;
    process.root = root;
    process.memory.limits = limits;
    process.secret_input = secret_input;
    process.study.detail = detail;
    process.directory = directory;
    process.fit_lane_to_view();
    process.handlers.inherit(ignored)?;
    let gate = Gate::new()?;
    switch::restart_on(gate, move || {
        let mut task = Task::new(process, gate, Cpu::new(), mask).unwrap_or_else(|errno| {
            stderr::fatal(&format!("cannot trap system calls ({errno}); Spin needs Linux 6.7 or later"))
        });
        task.trace_program(&program.name);
        if is_first && task.process.study.is_on() {
            task.trace("study", Default::default);
        }
        if is_first {
            task.check_inherited_descriptors();
        }
        // Loading touches the program's memory, which may fault.
        signal::block(!Set::FAULTS);
        task.cpu = task.process.load(program).unwrap_or_else(|error| task.abandon(&error));
        let sp = task.sp();
        for (name, value) in
            task.process.label_environment(sp).unwrap_or_else(|errno| task.abandon(&errno.into()))
        {
            task.study_read("execve", &name, &[value]);
        }
        if is_first {
            task.hand_over_stdin().unwrap_or_else(|error| task.abandon(&error));
        }
        task.activity().filters = filters;
        // SAFETY: the program has not started, and all that this closure brought from that stack is used up.
        unsafe { erase_first_stack(&task.process.view) };
        task.run()
    })
}
