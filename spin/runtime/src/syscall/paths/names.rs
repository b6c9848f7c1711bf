//! What a name means: the working directory, the root, and links.
//!
//! The kernel at home cannot enter a Spry's directory, so the runtime remembers when the process has.

use std::collections::VecDeque;
use std::os::fd::AsFd;

use libc::*;
use policy::normalise;
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use syscalls::PathArgument;

use super::parents::{self, Obstacle, ending};
use crate::guest::Task;
use crate::platform::descriptors::{self, Own};
use crate::platform::sys::{Errno, Sys};
use crate::syscall::{Call, Outcome, kernel};

pub(super) const LINK_LIMIT: usize = 40;

pub fn absolute(task: &Task, argument: &PathArgument) -> Sys<Vec<u8>> {
    place(task, argument.dirfd, &task.process.memory.string(argument.address)?)
}

/// An absolute name, with no `..` wherever a rule could depend on that.
pub fn place(task: &Task, directory: i32, name: &[u8]) -> Sys<Vec<u8>> {
    let joined = join(task, directory, name)?;
    match parents::settle_parents(task, &joined) {
        Err(Obstacle::AtHome) => Ok(joined),
        settled => Ok(settled?.name),
    }
}

/// An absolute name, in which `name` is as it was given.
pub(super) fn join(task: &Task, directory: i32, name: &[u8]) -> Sys<Vec<u8>> {
    let base = match served_directory(task, directory) {
        _ if name.is_empty() => return Err(Errno::NOENT),
        // Labels beyond the limit went unchecked.
        _ if name.len() >= PATH_MAX as usize => return Err(Errno::NAMETOOLONG),
        _ if name.starts_with(b"/") => return Ok(name.to_vec()),
        Some(path) => path.to_vec(),
        None if directory == AT_FDCWD => rustix::process::getcwd(Vec::new())?.into_bytes(),
        None => descriptors::path_of(descriptors::program(directory))?,
    };
    if !base.starts_with(b"/") {
        return Err(Errno::NOTDIR);
    }
    Ok([&base, &b"/"[..], name].concat())
}

/// The path of a descriptor or of the working directory, if a Spry has it.
pub(super) fn served_directory(task: &Task, directory: i32) -> Option<&[u8]> {
    let path = match directory {
        AT_FDCWD => task.process.files.directory.as_ref()?,
        fd => &task.process.files.descriptors.get(&fd)?.path,
    };
    Some(match path.strip_prefix(&*task.process.files.root) {
        Some([]) if !path.is_empty() => b"/",
        inside => inside.unwrap_or(path),
    })
}

/// A name as the kernel at home must be given it: absolute, if it starts in or leads through a Spry's directory.
pub fn spelled_out(task: &Task, directory: i32, name: &[u8]) -> Option<Vec<u8>> {
    let settled = parents::settle_parents(task, &join(task, directory, name).ok()?).ok()?;
    let starts_there = served_directory(task, directory).is_some() && !name.starts_with(b"/");
    (starts_there || settled.is_for_runtime)
        .then(|| [&normalise(&settled.name), ending(&settled.name)].concat())
}

/// A path under the process's root, as rules name it.
pub fn outside_root(task: &Task, path: &[u8]) -> Vec<u8> {
    let inside = normalise(path);
    if task.process.files.root.is_empty() {
        inside
    } else {
        normalise(&[&*task.process.files.root, &inside].concat())
    }
}

/// Follows the links in an absolute path as far as this host has them.
pub fn resolve(task: &Task, path: &[u8], follow_last: bool) -> Vec<u8> {
    resolve_until(task, path, follow_last, false)
}

/// The same, but it may stop at the first `..` that comes from a link, and leave the rest as it is.
pub(super) fn resolve_until(task: &Task, path: &[u8], follow_last: bool, stops: bool) -> Vec<u8> {
    if has_no_links(path, follow_last) {
        return normalise(path);
    }
    let split = |path: &[u8]| Vec::from_iter(path.split(|&byte| byte == b'/').map(<[u8]>::to_vec));
    let (mut done, mut rest, mut links) = (Vec::new(), VecDeque::from(split(path)), 0);
    while let Some(component) = rest.pop_front() {
        let parent = done.len();
        match &*component {
            b"" | b"." => continue,
            b".." if stops && links > 0 => {
                return [done, component].into_iter().chain(rest).collect::<Vec<_>>().join(&b'/');
            }
            b".." => {
                done.truncate(done.iter().rposition(|&byte| byte == b'/').unwrap_or(0));
                continue;
            }
            name => done.extend([b"/", name].concat()),
        }
        if (follow_last || !rest.is_empty())
            && links < LINK_LIMIT
            && let Some(target) = link_target(task, &done)
        {
            links += 1;
            done.truncate(if target.starts_with(b"/") { 0 } else { parent });
            split(&target).into_iter().rev().for_each(|component| rest.push_front(component));
        }
    }
    if done.is_empty() { b"/".to_vec() } else { done }
}

/// Where a link leads. Those in `/proc` for what the runtime stands in for lead where they should.
fn link_target(task: &Task, path: &[u8]) -> Option<Vec<u8>> {
    let target = rustix::fs::readlink(path, Vec::new()).ok()?.into_bytes();
    let is_target = |fd: &dyn AsFd| descriptors::path_of(fd).as_ref() == Ok(&target);
    let stand_in = match path.rsplit(|&byte| byte == b'/').next()? {
        b"exe" if Own::Binary.get().is_some_and(|binary| is_target(&binary)) => {
            Some(&*task.process.files.executable)
        }
        b"cwd"
            if path == format!("/proc/{}/cwd", task.process.pid).as_bytes() || path == b"/proc/self/cwd" =>
        {
            served_directory(task, AT_FDCWD)
        }
        name if target.starts_with(b"socket:[") => {
            let fd = str::from_utf8(name).ok().and_then(|name| name.parse().ok());
            fd.filter(|&fd| is_target(&descriptors::program(fd))).and_then(|fd| served_directory(task, fd))
        }
        _ => None,
    };
    Some(stand_in.filter(|path| !path.is_empty()).map_or(target.clone(), <[u8]>::to_vec))
}

pub fn read_link(task: &mut Task, call: &Call) -> Outcome {
    let [buffer, size, ..] = call.operands();
    let path = call.effects.paths.first().and_then(|argument| absolute(task, argument).ok());
    let in_proc = path.filter(|path| path.starts_with(b"/proc/") && size > 0);
    let Some(target) = in_proc.and_then(|path| link_target(task, &path)) else {
        return kernel::pass(task, call);
    };
    let shown = &target[..target.len().min(size as usize)];
    task.process.memory.write(buffer, shown)?;
    Ok(shown.len() as u64)
}

/// `chdir` or `fchdir` to one of home's own directories.
pub fn change_directory(task: &mut Task, call: &Call) -> Outcome {
    kernel::pass(task, call).inspect(|_| task.process.files.directory = None)
}

pub fn working_directory(task: &mut Task, call: &Call) -> Outcome {
    let Some(path) = served_directory(task, AT_FDCWD).map(|path| [path, b"\0"].concat()) else {
        return kernel::pass(task, call);
    };
    if path.len() as u64 > call.arguments[1] {
        return Err(Errno::RANGE.into());
    }
    task.process.memory.write(call.arguments[0], &path)?;
    Ok(path.len() as u64)
}

pub fn chroot(task: &mut Task, call: &Call) -> Outcome {
    let argument = call.effects.paths.first().ok_or(Errno::FAULT)?;
    let new = resolve(task, &absolute(task, argument)?, true);
    task.process.distrust_fast_path();
    kernel::pass(task, call)?;
    task.process.files.root.extend(new.strip_suffix(b"/").unwrap_or(&new));
    Ok(0)
}

/// Asks the kernel in one call, which for anything but a directory does not even leave a descriptor to close.
fn has_no_links(path: &[u8], follow_last: bool) -> bool {
    let last = if follow_last { OFlags::empty() } else { OFlags::NOFOLLOW };
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC | last;
    let opened = rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS);
    matches!(opened, Ok(_) | Err(Errno::NOTDIR | Errno::NOENT))
}
