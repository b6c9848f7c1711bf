//! `execve`: the process runs `spin` afresh, which loads the new program.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::os::fd::AsRawFd;

use libc::*;
use rustix::fs::{CWD, MemfdFlags, OFlags};
use rustix::io::{FdFlags, fcntl_getfd};

use super::Call;
use crate::loader::Program;
use crate::machine::descriptors::{self, Own};
use crate::machine::signal::{self, Set};
use crate::machine::sys::{Errno, Sys, syscall};
use crate::start::{Handover, RESUME};
use crate::task::Task;

/// The kernel's limits on one string, and on all with the usual stack size.
const LONGEST_STRING: usize = 128 << 10;
const MOST_BYTES: usize = 2 << 20;

impl Task {
    /// Returns only to say why the program cannot be run.
    pub(super) fn exec(&mut self, call: &Call) -> Errno {
        match self.open_program(call) {
            Ok(program) => {
                let Err(errno) = self.hand_over(program);
                self.stop(&format!("cannot run spin again for execve: {errno}"))
            }
            Err(errno) => errno,
        }
    }

    fn open_program(&self, call: &Call) -> Sys<Program> {
        let lists = if call.number == SYS_execve { 1 } else { 2 };
        let (arguments, environment) =
            (self.strings(call.arguments[lists])?, self.strings(call.arguments[lists + 1])?);
        let sizes = || arguments.iter().chain(&environment).map(|string| string.len() + 1);
        if sizes().any(|size| size > LONGEST_STRING)
            || sizes().map(|size| size + 8).sum::<usize>() > MOST_BYTES
        {
            return Err(Errno::TOOBIG);
        }
        let (name, file) = match call.effects.paths.first() {
            Some(path) => {
                let name = self.process.memory.string(path.address)?;
                let flags = if path.follow { OFlags::empty() } else { OFlags::NOFOLLOW };
                match path.dirfd {
                    _ if name.starts_with(b"/proc/") && name.ends_with(b"/exe") => {
                        (name.clone(), Program::open_file(CWD, &self.resolve(&name, true), flags)?)
                    }
                    _ if path.dirfd == AT_FDCWD || name.starts_with(b"/") => {
                        (name.clone(), Program::open_file(CWD, &name, flags)?)
                    }
                    fd => (
                        [format!("/dev/fd/{fd}/").as_bytes(), &name].concat(),
                        Program::open_file(descriptors::program(fd), &name, flags)?,
                    ),
                }
            }
            None => {
                let (proc, fd) = (Own::Proc.get().ok_or(Errno::NOENT)?, call.int(0));
                fcntl_getfd(descriptors::program(fd))?;
                let file = Program::open_file(proc, format!("self/fd/{fd}").as_bytes(), OFlags::empty())?;
                (format!("/dev/fd/{fd}").into_bytes(), file)
            }
        };
        Program::from_file(file, &name, arguments, environment)
    }

    fn strings(&self, list: u64) -> Sys<Vec<Vec<u8>>> {
        let (memory, mut strings) = (&self.process.memory, Vec::new());
        while let Some(address @ 1..) =
            (list != 0).then(|| memory.load(list + 8 * strings.len() as u64)).transpose()?
        {
            strings.push(memory.string(address)?);
        }
        Ok(strings)
    }

    fn hand_over(&mut self, program: Program) -> Sys<std::convert::Infallible> {
        signal::block(Set::ALL);
        self.return_to_kernel(Set::ALL);
        self.report_to_vfork_parent();
        let closes = |&fd: &i32| {
            fcntl_getfd(descriptors::program(fd)).is_ok_and(|flags| flags.contains(FdFlags::CLOEXEC))
        };
        Vec::from_iter(self.process.descriptors.keys().copied().filter(closes))
            .into_iter()
            .for_each(|fd| self.assign(fd, None));
        self.process.memory.stop_watching();
        let own: Vec<_> = Own::open().filter(|&(role, _)| role != Own::VforkParent).collect();
        own.iter().try_for_each(|(role, _)| role.keep_across_exec(true))?;
        let filters = std::mem::take(&mut self.activity().filters);
        let process = &mut *self.process;
        let handover = Handover {
            program,
            view: process.view.clone(),
            always_track: process.always_track,
            own,
            descriptors: std::mem::take(&mut process.descriptors),
            root: std::mem::take(&mut process.root),
            mask: self.signals.mask,
            ignored: process.handlers.ignored(),
            filters,
        };
        let file = File::from(rustix::fs::memfd_create("spin-handover", MemfdFlags::empty())?);
        let mut writer = BufWriter::new(&file);
        serde_json::to_writer(&mut writer, &handover)
            .ok()
            .and_then(|()| writer.flush().ok())
            .ok_or(Errno::NOMEM)?;
        let words =
            [String::from("spin"), RESUME.to_owned(), file.as_raw_fd().to_string()].map(|word| word + "\0");
        let arguments = [words[0].as_ptr(), words[1].as_ptr(), words[2].as_ptr(), std::ptr::null()];
        let binary = Own::Binary.get().ok_or(Errno::BADF)?.as_raw_fd();
        // SAFETY: the strings and both lists end as they must. On success nothing here is left.
        let result = unsafe {
            syscall!(
                SYS_execveat,
                binary,
                c"".as_ptr(),
                arguments.as_ptr(),
                &raw const arguments[3],
                AT_EMPTY_PATH
            )
        };
        Err(result.err().unwrap_or(Errno::INVAL))
    }
}
