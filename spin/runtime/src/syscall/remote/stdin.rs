//! A secret standard input. Home's Spry takes the file and leaves a placeholder at 0, so from the program's
//! first instruction it is like any other secret resource.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use anyhow::{Context, Result, bail, ensure};
use policy::Rule;
use rustix::fs::{FileType, OFlags, Stat, fcntl_getfl, fcntl_setfl, fstat};
use rustix::net::{getpeername, sockopt};

use super::placeholders;
use crate::guest::Task;
use crate::guest::files::{Descriptor, Kind};
use crate::guest::secret_input::SecretInput;
use crate::platform::descriptors::{Own, program};
use crate::platform::sys::{self, syscall};
use crate::spry::{self, Ask};
use crate::syscall::checks::open_descriptors;
use crate::syscall::emulated;

/// Does nothing unless standard input is open and a secret.
pub fn hand_over_stdin(task: &mut Task) -> Result<()> {
    let (Some(Rule { owner, .. }), Ok(stat)) = (task.process.view.rule_for_stdin(), fstat(program(0))) else {
        return Ok(());
    };
    task.process.files.secret_input = SecretInput::new();
    task.process.files.secret_input.iter().try_for_each(refuse_copies)?;
    let flags = fcntl_getfl(program(0))?;
    let file = for_spry(&stat, flags)?;
    let socket_type = sockopt::socket_type(&file).ok().map(|kind| kind.as_raw() as i32);

    let (reserved, placeholder) = spry::reply_to(Ask::Reserve(owner.clone()), None)?;
    let placeholder = placeholder.context("no descriptor is free for standard input; raise `ulimit -n`")?;
    let handle = reserved.result as u64;
    let (reply, _) = spry::reply_to(Ask::Stdin(handle), Some(file.as_fd()))?;
    sys::decode(reply.result).context("Spry cannot take standard input; give it as a pipe or a file")?;
    fcntl_setfl(&placeholder, flags & OFlags::NONBLOCK)?;
    // SAFETY: descriptor 0 is the program's, which has not started.
    unsafe { syscall!(libc::SYS_dup3, placeholder.as_raw_fd(), 0, 0) }?;

    let flags = (flags - OFlags::NONBLOCK).bits() as i32;
    let (kind, secrets) = (Kind::new(reply.pollable, socket_type), reply.secrets);
    let known = Descriptor { owner, handle, kind, flags, secrets, ..Descriptor::default() };
    emulated::assign(task, 0, Some(known));
    placeholders::settle(task, 0);
    Ok(())
}

/// Standard output and error are let be, since a terminal or a connection is usually all three. Reading from
/// those is refused later.
fn refuse_copies(input: &SecretInput) -> Result<()> {
    for fd in open_descriptors()?.into_iter().filter(|&fd| fd > 2 && Own::numbered(fd).is_none()) {
        ensure!(
            !input.is_read_by(fd),
            "descriptor {fd} would give the secret on standard input without its label; close it with {fd}<&-"
        );
    }
    Ok(())
}

/// Standard input in a form that Spry never has to wait for. Its own flags are shared with whoever started
/// `spin`, and must not change, so a pipe or a terminal is opened afresh.
fn for_spry(stat: &Stat, flags: OFlags) -> Result<OwnedFd> {
    let kind = FileType::from_raw_mode(stat.st_mode);
    if kind == FileType::Socket && getpeername(program(0)).is_err() {
        bail!(
            "standard input is a socket with no other end; have the program bind it, under a `listen:` rule"
        );
    }
    if !matches!(kind, FileType::Fifo | FileType::CharacterDevice) {
        return Ok(rustix::io::dup(program(0))?);
    }
    let reopen = |access| Own::Proc.open_file("self/fd/0", access | OFlags::NONBLOCK | OFlags::NOCTTY);
    let file = reopen(flags & OFlags::ACCMODE).context(
        "cannot open standard input again for Spry; give it as a file, or as a pipe of this user's",
    )?;
    if kind == FileType::Fifo {
        // A FIFO shows its end only to a reader that has seen a writer, and the real one may have gone.
        let _ = reopen(OFlags::WRONLY);
    }
    Ok(file.into())
}
