//! Which domain a call's resource belongs to.
//!
//! A rule applies to a path if it matches the name as given, made absolute, or what that name leads
//! to on this host. Only home can resolve names, so it sends its findings along as an errand.

use std::collections::VecDeque;

use libc::*;
use policy::{Role, normalise};
use syscalls::PathArgument;
use wire::delta::{Descriptor, Errand};

use super::descriptors::PLACEHOLDER;
use super::{Call, Outcome};
use crate::machine::descriptors::{self, Own};
use crate::machine::sys::{Errno, Sys, extent};
use crate::task::Task;

const LINK_LIMIT: usize = 40;
const PATH_OFFSET: usize = size_of::<sa_family_t>();

/// A resource that a Spry serves.
pub struct Target {
    pub owner: String,
    /// If the call names it by descriptor.
    pub descriptor: Option<Descriptor>,
    /// If the call names it by path or address.
    pub errand: Errand,
}

/// Calls that are about a descriptor's number, which the placeholder can answer.
fn concerns_number(call: &Call) -> bool {
    match call.number {
        SYS_close | SYS_dup | SYS_dup2 | SYS_dup3 | SYS_epoll_ctl => true,
        SYS_fcntl => matches!(call.int(1), F_DUPFD | F_DUPFD_CLOEXEC | F_GETFD | F_SETFD),
        SYS_ioctl => matches!(call.arguments[1], FIOCLEX | FIONCLEX),
        _ => false,
    }
}

impl Task {
    pub(super) fn route(&mut self, call: &Call) -> Outcome<Option<Target>> {
        let (process, errand) = (&mut *self.process, Errand::default());
        if process.view.rules.is_empty() {
            return Ok(None);
        }
        let sent = process.journey.errand.take();
        let mut named = call.effects.fds.iter().filter_map(|fd| process.descriptors.get(fd));
        if let Some(descriptor) = named.next().filter(|_| !concerns_number(call)).cloned() {
            let errand = sent.unwrap_or(errand);
            return Ok(Some(Target {
                owner: descriptor.owner.clone(),
                descriptor: Some(descriptor),
                errand,
            }));
        }
        if process.is_abroad() {
            return Ok(sent.map(|errand| Target {
                owner: process.view.domain.clone(),
                descriptor: None,
                errand,
            }));
        }
        match call.number {
            SYS_connect => Ok(self.route_address(call, Role::Connect)?),
            SYS_bind => Ok(self.route_address(call, Role::Listen)?),
            _ => self.route_paths(call),
        }
    }

    fn route_paths(&mut self, call: &Call) -> Outcome<Option<Target>> {
        let mut found = Vec::new();
        for argument in &call.effects.paths {
            // A name that cannot be read or placed gets its error from the kernel.
            let Ok(name) = self.absolute(argument) else { return Ok(None) };
            let resolved = self.resolve(&name, argument.follow);
            if is_process_memory(&resolved) && !self.process.view.secrets.is_empty() {
                return Err(
                    self.deny(call.name(), "/proc/PID/mem gives bytes without their labels".to_owned())
                );
            }
            found.push(self.owner_of(normalise(&name)).or_else(|| self.owner_of(resolved)));
        }
        let owners: Vec<_> =
            found.iter().map(|found| found.as_ref().map(|(owner, _)| owner.clone())).collect();
        match owners.as_slice() {
            [first, second] if first != second => Err(Errno::XDEV.into()),
            [Some(owner), ..] => {
                let errand = Errand {
                    paths: found.into_iter().flatten().map(|(_, path)| path).collect(),
                    ..Errand::default()
                };
                Ok(Some(Target { owner: owner.clone(), descriptor: None, errand }))
            }
            _ => Ok(None),
        }
    }

    /// The owner of a path under the process's root, and the path as rules name it.
    fn owner_of(&self, path: Vec<u8>) -> Option<(String, Vec<u8>)> {
        let path = if self.process.root.is_empty() {
            path
        } else {
            normalise(&[&*self.process.root, &path].concat())
        };
        Some((self.process.view.rule_for_path(&path)?.owner.clone(), path))
    }

    fn route_address(&mut self, call: &Call, role: Role) -> Sys<Option<Target>> {
        let length = call.arguments[2].min(size_of::<sockaddr_storage>() as u64);
        let mut address = self.process.memory.bytes(&extent(call.arguments[1], length))?;
        // The kernel ignores what follows a path, or the port and address; labels there went unchecked.
        let family = address.first_chunk().map_or(AF_UNSPEC, |&family| u16::from_ne_bytes(family).into());
        match address.split_at_checked(PATH_OFFSET) {
            Some((family_bytes, path))
                if family == AF_UNIX && path.first().is_some_and(|&first| first != 0) =>
            {
                let path = path.split(|&byte| byte == 0).next().unwrap_or_default();
                address = [family_bytes, &normalise(&self.place(AT_FDCWD, path)?), &[0]].concat();
            }
            _ if family == AF_INET => address.iter_mut().skip(8).for_each(|padding| *padding = 0),
            _ => {}
        }
        let socket = descriptors::program(call.int(0));
        let kind = rustix::net::sockopt::socket_type(socket)?.as_raw() as i32;
        let Some(rule) = self.process.view.rule_for_socket(role, kind, &address) else { return Ok(None) };
        let blocking = rustix::fs::fcntl_getfl(socket)?.bits() as i32 & SOCK_NONBLOCK;
        let errand = Errand { paths: vec![address], socket_type: kind | blocking, ..Errand::default() };
        Ok(Some(Target { owner: rule.owner.clone(), descriptor: None, errand }))
    }

    pub(super) fn absolute(&self, argument: &PathArgument) -> Sys<Vec<u8>> {
        self.place(argument.dirfd, &self.process.memory.string(argument.address)?)
    }

    fn place(&self, directory: i32, name: &[u8]) -> Sys<Vec<u8>> {
        let base = match self.process.descriptors.get(&directory) {
            _ if name.is_empty() => return Err(Errno::NOENT),
            _ if name.starts_with(b"/") => return Ok(name.to_vec()),
            Some(descriptor) => self.under_root(descriptor),
            None if directory == AT_FDCWD => rustix::process::getcwd(Vec::new())?.into_bytes(),
            None => descriptors::path_of(descriptors::program(directory))?,
        };
        Ok([&base, &b"/"[..], name].concat())
    }

    fn under_root(&self, descriptor: &Descriptor) -> Vec<u8> {
        descriptor.path.strip_prefix(&*self.process.root).unwrap_or(&descriptor.path).to_vec()
    }

    /// Follows the links in an absolute path as far as this host has them.
    pub(super) fn resolve(&self, path: &[u8], follow_last: bool) -> Vec<u8> {
        let split = |path: &[u8]| Vec::from_iter(path.split(|&byte| byte == b'/').map(<[u8]>::to_vec));
        let (mut done, mut rest, mut links) = (Vec::new(), VecDeque::from(split(path)), 0);
        while let Some(component) = rest.pop_front() {
            let parent = done.len();
            match &*component {
                b"" | b"." => continue,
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

    /// Where a link leads. Those in `/proc` for the executable and for placeholders lead where they should.
    fn link_target(&self, path: &[u8]) -> Option<Vec<u8>> {
        let target = rustix::fs::readlink(path, Vec::new()).ok()?.into_bytes();
        let name = path.rsplit(|&byte| byte == b'/').next()?;
        if name == b"exe"
            && Own::Binary.get().is_some_and(|spin| descriptors::path_of(spin).as_ref() == Ok(&target))
        {
            return Some(self.process.executable.clone());
        }
        if target.strip_prefix(b"/memfd:").is_some_and(|rest| rest.starts_with(PLACEHOLDER.as_bytes())) {
            let descriptor = self.process.descriptors.get(&str::from_utf8(name).ok()?.parse().ok()?);
            return descriptor.map(|descriptor| self.under_root(descriptor));
        }
        Some(target)
    }

    pub(super) fn read_link(&mut self, call: &Call) -> Outcome {
        let [buffer, size] =
            [0, 1].map(|offset| call.arguments[offset + if call.number == SYS_readlink { 1 } else { 2 }]);
        let path = call.effects.paths.first().and_then(|argument| self.absolute(argument).ok());
        let Some(target) = path
            .filter(|path| path.starts_with(b"/proc/") && size > 0)
            .and_then(|path| self.link_target(&path))
        else {
            return self.pass(call);
        };
        let shown = &target[..target.len().min(size as usize)];
        self.process.memory.write(buffer, shown)?;
        Ok(shown.len() as u64)
    }

    pub(super) fn chroot(&mut self, call: &Call) -> Outcome {
        let new = self.resolve(&self.absolute(&call.effects.paths[0])?, true);
        self.pass(call)?;
        self.process.root.extend(new.strip_suffix(b"/").unwrap_or(&new));
        Ok(0)
    }
}

fn is_process_memory(path: &[u8]) -> bool {
    path.starts_with(b"/proc/") && path.ends_with(b"/mem")
}
