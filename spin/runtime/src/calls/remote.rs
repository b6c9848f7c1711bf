//! Calls on a resource that a Spry serves: each becomes one of the few operations in `local.proto`.

use std::os::fd::RawFd;

use libc::*;
use wire::delta::{Descriptor, Errand};
use wire::local::call::Op;
use wire::local::{self, Reply, stat};

use super::descriptors::reserve;
use super::route::Target;
use super::{Call, Detour, Outcome};
use crate::machine::sys::{self, Errno, syscall};
use crate::spry;
use crate::task::Task;

impl Task {
    /// Makes the call if this domain owns the resource, and moves to the owner if not.
    pub(super) fn remote(&mut self, call: &Call, mut target: Target) -> Outcome {
        if matches!(call.number, SYS_sendfile | SYS_splice | SYS_tee | SYS_copy_file_range) {
            return Err(self.refuse_relay(call, &target));
        }
        if let Some(flags) = self.opening_flags(call)?
            && target.errand.reserved.is_none()
        {
            if self.process.is_abroad() {
                return Err(self.homeward(call.name()));
            }
            target.errand.reserved = Some(reserve(flags & O_CLOEXEC != 0)?);
        }
        if !self.process.is_abroad() && !target.errand.paths.is_empty() {
            target.errand.umask = self.umask();
        }
        if target.owner != self.process.view.domain {
            let name =
                target.descriptor.as_ref().map(|descriptor| &descriptor.path).or(target.errand.paths.first());
            let name = name
                .filter(|name| name.starts_with(b"/"))
                .map_or("a socket".into(), |name| String::from_utf8_lossy(name));
            let cause = format!("{} {name}", call.name());
            self.process.journey.errand = Some(target.errand);
            return Err(Detour::Move { to: target.owner, cause });
        }
        let result = match &target.descriptor {
            Some(descriptor) => self.on_handle(call, descriptor, &target.errand),
            None => self.on_name(call, &target.errand),
        };
        if !self.process.is_abroad() {
            self.release_unused(target.errand.reserved);
        }
        result
    }

    /// The kernel would move these bytes unseen. Programs fall back on `read` and `write`.
    fn refuse_relay(&mut self, call: &Call, target: &Target) -> Detour {
        let rule = target
            .descriptor
            .as_ref()
            .and_then(|descriptor| self.process.view.rule_for_path(&descriptor.path));
        let secrets = rule.map(policy::Rule::labels).unwrap_or_default();
        if secrets.is_empty() {
            return if call.number == SYS_copy_file_range { Errno::XDEV } else { Errno::INVAL }.into();
        }
        let secrets = crate::secrets::describe(&self.process.view, &secrets);
        self.deny(call.name(), format!("it would move bytes of {secrets} without their labels"))
    }

    /// The flags of a call that makes a new descriptor.
    fn opening_flags(&self, call: &Call) -> Outcome<Option<i32>> {
        Ok(Some(match call.number {
            SYS_open => call.int(1),
            SYS_openat => call.int(2),
            SYS_openat2 => self.process.memory.load(call.arguments[2])?,
            SYS_creat => O_CREAT | O_WRONLY | O_TRUNC,
            SYS_accept => 0,
            SYS_accept4 => call.int(3),
            _ => return Ok(None),
        }))
    }

    fn umask(&self) -> u32 {
        // SAFETY: the mask is put back. Other threads' calls wait for the process lock meanwhile.
        unsafe {
            syscall!(SYS_umask, 0o077).inspect(|&mask| _ = syscall!(SYS_umask, mask)).unwrap_or(0o077) as u32
        }
    }

    /// Asks this domain's Spry. Its refusal is reported, and a negative result is the error.
    pub(super) fn ask(&mut self, call: &Call, op: Op) -> Outcome<Reply> {
        let mut reply = spry::call(op).unwrap_or_else(|error| self.abandon(&error));
        if !reply.refusal.is_empty() {
            self.refuse(call.name(), std::mem::take(&mut reply.refusal));
        }
        match sys::decode(reply.result) {
            Ok(_) => Ok(reply),
            Err(Errno::INTR) if self.process.is_abroad() => Err(self.homeward("recall")),
            Err(errno) => Err(errno.into()),
        }
    }

    fn simple(&mut self, call: &Call, op: Op) -> Outcome {
        Ok(self.ask(call, op)?.result as u64)
    }

    /// Makes `fd` stand for the handle that a reply brings.
    fn adopt(&mut self, fd: RawFd, reply: Reply, path: Vec<u8>) -> u64 {
        let known = &mut self.process.secrets.keys;
        let new: Vec<_> = reply.keys.into_iter().filter(|key| !known.contains(key)).collect();
        known.extend(new);
        let descriptor =
            Descriptor { owner: self.process.view.domain.clone(), handle: reply.result as u64, path };
        self.process.descriptors.insert(fd, descriptor);
        fd as u64
    }

    fn on_name(&mut self, call: &Call, errand: &Errand) -> Outcome {
        let path = errand.paths.first().cloned().ok_or(Errno::INVAL)?;
        // The arguments after the name, wherever that is.
        let address = call.effects.paths.first().map(|argument| argument.address);
        let position = usize::from(address.is_some() && Some(call.arguments[0]) != address);
        let [first, second] = [1, 2].map(|offset| call.arguments[position + offset]);
        let no_follow = call.effects.paths.first().is_some_and(|argument| !argument.follow);
        match call.number {
            SYS_open | SYS_openat | SYS_openat2 | SYS_creat => {
                let flags = self.opening_flags(call)?.unwrap_or_default();
                let mode = match call.number {
                    SYS_creat => first as u32,
                    SYS_openat2 => self.process.memory.load(first + 8)?,
                    _ => second as u32,
                };
                let open = local::Open { path: path.clone(), flags, mode: mode & !errand.umask };
                let reply = self.ask(call, Op::Open(open))?;
                Ok(self.adopt(errand.reserved(), reply, path))
            }
            SYS_stat | SYS_lstat | SYS_newfstatat | SYS_statx => {
                self.stat(call, stat::Target::Path(path), no_follow)
            }
            SYS_access | SYS_faccessat | SYS_faccessat2 => {
                self.simple(call, Op::Access(local::Access { path, mode: first as u32 }))
            }
            SYS_readlink | SYS_readlinkat => {
                let target = self.ask(call, Op::ReadLink(path))?.data;
                let shown = &target[..target.len().min(second as usize)];
                self.process.memory.write(first, shown)?;
                Ok(shown.len() as u64)
            }
            SYS_unlink | SYS_rmdir | SYS_unlinkat => {
                let directory = call.number == SYS_rmdir || first as i32 & AT_REMOVEDIR != 0;
                self.simple(call, Op::Remove(local::Remove { path, directory }))
            }
            SYS_mkdir | SYS_mkdirat => {
                self.simple(call, Op::MakeDir(local::MakeDir { path, mode: first as u32 & !errand.umask }))
            }
            SYS_renameat2 if call.int(4) != 0 => Err(Errno::INVAL.into()),
            SYS_rename | SYS_renameat | SYS_renameat2 => self.simple(
                call,
                Op::Rename(local::Rename {
                    from: path,
                    to: errand.paths.get(1).cloned().ok_or(Errno::INVAL)?,
                }),
            ),
            SYS_connect | SYS_bind => {
                let socket = local::Socket { r#type: errand.socket_type, address: path };
                let reply = self.ask(
                    call,
                    if call.number == SYS_bind { Op::Bind(socket) } else { Op::Connect(socket) },
                )?;
                self.adopt(call.int(0), reply, Vec::new());
                Ok(0)
            }
            SYS_execve | SYS_execveat => {
                Err(self.deny(call.name(), "a file that a rule names cannot be run".to_owned()))
            }
            _ => Err(Errno::OPNOTSUPP.into()),
        }
    }

    fn on_handle(&mut self, call: &Call, descriptor: &Descriptor, errand: &Errand) -> Outcome {
        let (handle, [_, first, second, ..]) = (descriptor.handle, call.arguments);
        if let Some(transfer) = self.transfer(call) {
            return self.carry_out(call, descriptor, transfer?);
        }
        match call.number {
            SYS_mmap => self.map_copy(call, descriptor),
            SYS_fstat | SYS_newfstatat | SYS_statx => self.stat(call, stat::Target::Handle(handle), false),
            SYS_lseek => {
                self.simple(call, Op::Seek(local::Seek { handle, offset: first as i64, whence: call.int(2) }))
            }
            SYS_getdents64 => {
                let reply = self
                    .ask(call, Op::ReadDir(local::Read { handle, length: second, ..Default::default() }))?;
                self.process.memory.write(first, &reply.data)?;
                Ok(reply.result as u64)
            }
            SYS_ftruncate => self.simple(call, Op::Truncate(local::Truncate { handle, length: first })),
            SYS_fsync | SYS_fdatasync => self.simple(call, Op::Sync(handle)),
            SYS_fadvise64 | SYS_readahead | SYS_setsockopt => Ok(0),
            SYS_fcntl if matches!(call.int(1), F_GETFL | F_SETFL) => {
                let set = (call.int(1) == F_SETFL).then_some(call.int(2));
                self.simple(call, Op::StatusFlags(local::StatusFlags { handle, set }))
            }
            SYS_ioctl if first == FIONBIO => {
                let old =
                    self.simple(call, Op::StatusFlags(local::StatusFlags { handle, set: None }))? as i32;
                let new = if self.process.memory.load::<i32>(second)? == 0 {
                    old & !O_NONBLOCK
                } else {
                    old | O_NONBLOCK
                };
                self.simple(call, Op::StatusFlags(local::StatusFlags { handle, set: Some(new) }))
            }
            SYS_ioctl => Err(Errno::NOTTY.into()),
            SYS_listen => self.simple(call, Op::Listen(local::Listen { handle, backlog: call.int(1) })),
            SYS_shutdown => self.simple(call, Op::Shutdown(local::Shutdown { handle, how: call.int(1) })),
            SYS_accept | SYS_accept4 => {
                let reply = self.ask(call, Op::Accept(local::Accept { handle, flags: call.int(3) }))?;
                let stored = self.store_address(first, second, &reply.data);
                let fd = self.adopt(errand.reserved(), reply, Vec::new());
                stored.map(|()| fd)
            }
            SYS_getsockname | SYS_getpeername => {
                let reply =
                    self.ask(call, Op::Name(local::Name { handle, peer: call.number == SYS_getpeername }))?;
                self.store_address(first, second, &reply.data).map(|()| 0)
            }
            _ => Err(Errno::OPNOTSUPP.into()),
        }
    }

    pub(super) fn store_address(&mut self, buffer: u64, length: u64, address: &[u8]) -> Outcome<()> {
        if buffer != 0 {
            let room: u32 = self.process.memory.load(length)?;
            self.process.memory.write(buffer, &address[..address.len().min(room as usize)])?;
            self.process.memory.store(length, address.len() as u32)?;
        }
        Ok(())
    }

    fn stat(&mut self, call: &Call, target: stat::Target, no_follow: bool) -> Outcome {
        let status = self.ask(call, Op::Stat(local::Stat { target: Some(target), no_follow }))?.data;
        let memory = &mut self.process.memory;
        match call.number {
            SYS_statx => memory.store(
                call.arguments[4],
                extended(bytemuck::try_pod_read_unaligned(&status).map_err(|_| Errno::IO)?),
            )?,
            SYS_newfstatat => memory.write(call.arguments[2], &status)?,
            _ => memory.write(call.arguments[1], &status)?,
        }
        Ok(0)
    }
}

/// A `struct statx` with the contents of a `struct stat`, both as words.
fn extended(status: [u64; 18]) -> [u64; 32] {
    let [device, inode, links, mode_and_uid, gid, special, size, block_size, blocks, times @ ..] = status;
    let pair = |low: u64, high: u64| low & 0xffff_ffff | high << 32;
    let numbers = |device| pair(major(device).into(), minor(device).into());
    let mut words = [0; 32];
    words[0] = pair(STATX_BASIC_STATS.into(), block_size);
    words[2..7].copy_from_slice(&[
        pair(links, mode_and_uid >> 32),
        pair(gid, mode_and_uid & 0xffff),
        inode,
        size,
        blocks,
    ]);
    // Accessed, born, changed, modified; from accessed, modified, changed.
    words[8..16].copy_from_slice(&[times[0], times[1], 0, 0, times[4], times[5], times[2], times[3]]);
    words[16..18].copy_from_slice(&[numbers(special), numbers(device)]);
    words
}
