//! What a name means: the working directory, the root, and links.
//!
//! The kernel at home cannot enter a Spry's directory, so the runtime remembers when the process has.

use std::collections::VecDeque;
use std::os::fd::AsFd;

use libc::*;
use policy::normalise;
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use syscalls::PathArgument;

use super::parents::{Obstacle, ending};
use super::{Call, Outcome};
use crate::machine::descriptors::{self, Own};
use crate::machine::sys::{Errno, Sys};
use crate::task::Task;

pub const LINK_LIMIT: usize = 40;

impl Task {
    pub(super) fn absolute(&self, argument: &PathArgument) -> Sys<Vec<u8>> {
        self.place(argument.dirfd, &self.process.memory.string(argument.address)?)
    }

    /// An absolute name, with no `..` wherever a rule could depend on that.
    pub(super) fn place(&self, directory: i32, name: &[u8]) -> Sys<Vec<u8>> {
        let joined = self.join(directory, name)?;
        match self.settle_parents(&joined) {
            Err(Obstacle::AtHome) => Ok(joined),
            settled => Ok(settled?.name),
        }
    }

    /// An absolute name, in which `name` is as it was given.
    pub(super) fn join(&self, directory: i32, name: &[u8]) -> Sys<Vec<u8>> {
        let base = match self.served_directory(directory) {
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
    pub(super) fn served_directory(&self, directory: i32) -> Option<&[u8]> {
        let path = match directory {
            AT_FDCWD => self.process.directory.as_ref()?,
            fd => &self.process.descriptors.get(&fd)?.path,
        };
        Some(match path.strip_prefix(&*self.process.root) {
            Some([]) if !path.is_empty() => b"/",
            inside => inside.unwrap_or(path),
        })
    }

    /// A name as the kernel at home must be given it: absolute, if it starts in or leads through a Spry's directory.
    pub(super) fn spelled_out(&self, directory: i32, name: &[u8]) -> Option<Vec<u8>> {
        let settled = self.settle_parents(&self.join(directory, name).ok()?).ok()?;
        let starts_there = self.served_directory(directory).is_some() && !name.starts_with(b"/");
        (starts_there || settled.is_for_runtime)
            .then(|| [&normalise(&settled.name), ending(&settled.name)].concat())
    }

    /// A path under the process's root, as rules name it.
    pub(super) fn outside_root(&self, path: &[u8]) -> Vec<u8> {
        let inside = normalise(path);
        if self.process.root.is_empty() {
            inside
        } else {
            normalise(&[&*self.process.root, &inside].concat())
        }
    }

    /// Follows the links in an absolute path as far as this host has them.
    pub(super) fn resolve(&self, path: &[u8], follow_last: bool) -> Vec<u8> {
        self.resolve_until(path, follow_last, false)
    }

    /// The same, but it may stop at the first `..` that comes from a link, and leave the rest as it is.
    pub(super) fn resolve_until(&self, path: &[u8], follow_last: bool, stops: bool) -> Vec<u8> {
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
                && let Some(target) = self.link_target(&done)
            {
                links += 1;
                done.truncate(if target.starts_with(b"/") { 0 } else { parent });
                split(&target).into_iter().rev().for_each(|component| rest.push_front(component));
            }
        }
        if done.is_empty() { b"/".to_vec() } else { done }
    }

    /// Where a link leads. Those in `/proc` for what the runtime stands in for lead where they should.
    fn link_target(&self, path: &[u8]) -> Option<Vec<u8>> {
        let target = rustix::fs::readlink(path, Vec::new()).ok()?.into_bytes();
        let is_target = |fd: &dyn AsFd| descriptors::path_of(fd).as_ref() == Ok(&target);
        let stand_in = match path.rsplit(|&byte| byte == b'/').next()? {
            b"exe" if Own::Binary.get().is_some_and(|binary| is_target(&binary)) => {
                Some(&*self.process.executable)
            }
            b"cwd"
                if path == format!("/proc/{}/cwd", self.process.pid).as_bytes()
                    || path == b"/proc/self/cwd" =>
            {
                self.served_directory(AT_FDCWD)
            }
            name if target.starts_with(b"socket:[") => {
                let fd = str::from_utf8(name).ok().and_then(|name| name.parse().ok());
                fd.filter(|&fd| is_target(&descriptors::program(fd))).and_then(|fd| self.served_directory(fd))
            }
            _ => None,
        };
        Some(stand_in.filter(|path| !path.is_empty()).map_or(target.clone(), <[u8]>::to_vec))
    }

    pub(super) fn read_link(&mut self, call: &Call) -> Outcome {
        let [buffer, size, ..] = call.operands();
        let path = call.effects.paths.first().and_then(|argument| self.absolute(argument).ok());
        let in_proc = path.filter(|path| path.starts_with(b"/proc/") && size > 0);
        let Some(target) = in_proc.and_then(|path| self.link_target(&path)) else { return self.pass(call) };
        let shown = &target[..target.len().min(size as usize)];
        self.process.memory.write(buffer, shown)?;
        Ok(shown.len() as u64)
    }

    /// `chdir` or `fchdir` to one of home's own directories.
    pub(super) fn change_directory(&mut self, call: &Call) -> Outcome {
        self.pass(call).inspect(|_| self.process.directory = None)
    }

    pub(super) fn working_directory(&mut self, call: &Call) -> Outcome {
        let Some(path) = self.served_directory(AT_FDCWD).map(|path| [path, b"\0"].concat()) else {
            return self.pass(call);
        };
        if path.len() as u64 > call.arguments[1] {
            return Err(Errno::RANGE.into());
        }
        self.process.memory.write(call.arguments[0], &path)?;
        Ok(path.len() as u64)
    }

    pub(super) fn chroot(&mut self, call: &Call) -> Outcome {
        let argument = call.effects.paths.first().ok_or(Errno::FAULT)?;
        let new = self.resolve(&self.absolute(argument)?, true);
        self.pass(call)?;
        self.process.lane.stays_on_root.set(false);
        self.process.root.extend(new.strip_suffix(b"/").unwrap_or(&new));
        Ok(0)
    }
}

/// Asks the kernel in one call, which for anything but a directory does not even leave a descriptor to close.
fn has_no_links(path: &[u8], follow_last: bool) -> bool {
    let last = if follow_last { OFlags::empty() } else { OFlags::NOFOLLOW };
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC | last;
    let opened = rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS);
    matches!(opened, Ok(_) | Err(Errno::NOTDIR | Errno::NOENT))
}
