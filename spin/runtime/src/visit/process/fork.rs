//! Giving a forked child a fork of its parent's twin, which spares it a planting.
//!
//! The child goes on with its parent's record of written pages, so its first move is a delta against what the
//! parent's twin has. The owner has that twin fork when the move comes. If the twin has gone or run again by then,
//! the move finds no twin, and the child plants one.

use std::os::fd::OwnedFd;

use anyhow::{Context, Result};

use crate::guest::Task;
use crate::memory::pages::Pages;
use crate::platform::descriptors::Own;
use crate::platform::sys::syscall;
use crate::platform::tricks::Trick;
use crate::spry;

/// At home, just before a fork. Says whether the child can use the twins.
pub fn prepare_fork(task: &mut Task) -> bool {
    let process = &mut *task.process;
    process.role.home().peers.twins().next().is_some()
        && !process.is_threaded()
        && Trick::TwinForking.is_on()
        && process.memory.note_writes().is_ok()
}

/// At home, in the child. `pages` is the parent's record, if [`prepare_fork`] agreed.
pub fn inherit_twins(task: &mut Task, pages: Option<Pages>) {
    let memory = &mut task.process.memory;
    if pages.is_none_or(|pages| spry::fetch_pagemap().and_then(|()| memory.resume_watching(pages)).is_err()) {
        memory.stop_watching();
        task.process.role.forget_twins();
    }
}

/// In an idle twin, which has written nothing since it left. The child takes `connection`.
pub(super) fn fork_twin(task: &mut Task, connection: Option<OwnedFd>) -> Result<()> {
    let connection = connection.context("the twin has no descriptor free")?;
    // SAFETY: a plain fork of a process with one thread. The first process of the namespace reaps the child.
    if unsafe { syscall!(libc::SYS_clone, libc::CLONE_PARENT | libc::SIGCHLD, 0) }? != 0 {
        return Ok(());
    }
    Own::Spry.set(connection)?;
    task.tcb.arm()?;
    let pages = task.process.memory.stop_watching().context("writes are not watched")?;
    spry::hello(Own::Pagemap)?;
    task.process.memory.resume_watching(pages)
}
