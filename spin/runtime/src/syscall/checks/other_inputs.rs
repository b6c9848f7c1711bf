//! Other ways to the bytes of a secret standard input or variable, which would give them with no label.
//!
//! A file or a pipe is refused when it is opened. A terminal or a socket is refused when it is read, since
//! programs hold it open for writing too, as standard output or `/dev/tty`.

use std::os::fd::RawFd;

use rustix::fs::{OFlags, PROC_SUPER_MAGIC};

use crate::guest::Task;
use crate::guest::secret_input::{Identity, is_readable};
use crate::platform::descriptors::{self, program};
use crate::secrets;
use crate::syscall::{Call, Outcome, deny, paths};

/// Refuses a call that would read the secret standard input through another descriptor, or open it by a
/// name, even one that has a rule.
pub fn refuse_other_input(task: &mut Task, call: &Call) -> Outcome<()> {
    let Some(input) = task.process.files.secret_input else {
        return Ok(());
    };
    let reads = input.is_shared && call.source().is_some_and(|fd| input.is_read_by(fd));
    let opens = call.effects.paths.first().is_some_and(|path| {
        let flags = call.opening_flags(&task.process.memory).ok().flatten();
        let file = || rustix::fs::stat(&*paths::absolute(task, path).ok()?).ok();
        flags.is_some_and(|flags| is_readable(OFlags::from_bits_retain(flags as u32)))
            && file().is_some_and(|file| Identity::of_inode(&file) == input.identity)
    });
    if reads || opens { Err(deny(task, input_problem(task))) } else { Ok(()) }
}

/// If the kernel would give a secret input or variable through a new descriptor: what to say.
pub(super) fn input_behind(task: &Task, fd: RawFd) -> Option<String> {
    let is_input =
        task.process.files.secret_input.is_some_and(|input| !input.is_shared && input.is_read_by(fd));
    if is_input { Some(input_problem(task)) } else { variable_behind(task, fd) }
}

fn input_problem(task: &Task) -> String {
    let view = &task.process.view;
    let secrets = secrets::describe(view, &view.rule_for_stdin().and_then(|rule| rule.secret));
    format!(
        "it is another way to standard input, and would give {secrets} without its label; \
         have the program read descriptor 0"
    )
}

/// `/proc/PID/environ` of a process outside Spin, such as the shell that ran it, has the secret variables.
fn variable_behind(task: &Task, fd: RawFd) -> Option<String> {
    let (file, view) = (program(fd), &task.process.view);
    view.secret_variables().next()?;
    rustix::fs::fstatfs(file).ok().filter(|system| system.f_type == PROC_SUPER_MAGIC)?;
    descriptors::path_of(file).ok().filter(|path| path.ends_with(b"/environ"))?;
    // The runtime's heap erases what it frees.
    let (mut environment, mut piece) = (Vec::new(), vec![0; 1 << 16]);
    while let Ok(length @ 1..) = rustix::io::pread(file, &mut piece[..], environment.len() as u64) {
        environment.extend_from_slice(&piece[..length]);
    }
    let (secret, _) = environment.split(|&byte| byte == 0).find_map(|entry| view.secret_variable(entry))?;
    let secrets = secrets::describe(view, &[secret.to_owned()]);
    Some(format!(
        "descriptor {fd} is for the environment of a process outside Spin, and would give {secrets} without \
         its label; have the program use its own environment"
    ))
}
