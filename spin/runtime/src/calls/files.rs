//! Calls on a Spry's files, other than reading and writing.

use std::os::fd::RawFd;

use libc::*;
use wire::delta::{Descriptor, Errand};
use wire::local::call::Op;
use wire::local::change::Attribute;
use wire::local::{
    Access, Change, Empty, Link, Lock, Make, Name, Open, Owner, Remove, Rename, Reply, Seek, Times,
};

use super::remote::impatient;
use super::{Call, Outcome};
use crate::machine::sys::{Errno, Sys, extent};
use crate::task::Task;

/// What `F_GETFL` reports of a file's opening flags, besides `O_NONBLOCK`.
const STATUS_FLAGS: i32 = O_ACCMODE | O_APPEND | O_DIRECTORY | O_NOATIME | O_NOFOLLOW | O_PATH | O_SYNC;
/// `O_LARGEFILE`, which the kernel adds and the C library calls zero.
const LARGE_FILE: i32 = 0o100000;
/// The fields of a `struct flock` that say what is to be locked.
const LOCK_FIELDS: [std::ops::Range<u64>; 2] = [0..4, 8..24];

impl Task {
    pub(super) fn on_name(&mut self, call: &Call, errand: &Errand) -> Outcome {
        let path = errand.paths.first().cloned().ok_or(Errno::INVAL)?;
        let second_path = || errand.paths.get(1).cloned().ok_or(Errno::INVAL);
        let follow = call.effects.paths.first().is_some_and(|argument| argument.follow);
        let operand = call.operands()[0] as u32;
        let op = match call.number {
            SYS_open | SYS_openat | SYS_openat2 | SYS_creat => return self.open(call, path, errand),
            SYS_unlink | SYS_rmdir | SYS_unlinkat => {
                let directory = call.number == SYS_rmdir || operand as i32 & AT_REMOVEDIR != 0;
                Op::Remove(Remove { path, directory })
            }
            SYS_mkdir | SYS_mkdirat => {
                Op::Make(Make { path, mode: S_IFDIR | operand & !S_IFMT & !errand.umask })
            }
            SYS_mknod | SYS_mknodat => {
                let kind = match operand & S_IFMT {
                    0 => S_IFREG,
                    S_IFDIR => return Err(Errno::PERM.into()),
                    kind => kind,
                };
                Op::Make(Make { path, mode: kind | operand & !errand.umask })
            }
            SYS_rename | SYS_renameat | SYS_renameat2 if operand & !RENAME_NOREPLACE == 0 => {
                Op::Rename(Rename { from: path, to: second_path()?, no_replace: operand != 0 })
            }
            SYS_renameat2 => return Err(Errno::INVAL.into()),
            SYS_link | SYS_linkat => Op::Link(Link { from: path, to: second_path()?, follow }),
            SYS_symlink | SYS_symlinkat => {
                Op::Symlink(Link { from: self.process.memory.string(call.arguments[0])?, to: path, follow })
            }
            _ => return self.on_attributes(call, 0, Name { path: path.clone(), no_follow: !follow }, path),
        };
        self.simple(call, 0, op)
    }

    fn open(&mut self, call: &Call, path: Vec<u8>, errand: &Errand) -> Outcome {
        let (flags, operands) = (self.opening_flags(call)?.unwrap_or_default(), call.operands());
        let mode = match call.number {
            SYS_creat => operands[0],
            SYS_openat2 => match self.process.memory.load::<[u64; 3]>(operands[0])? {
                [_, mode, 0] => mode,
                // The owner cannot honour limits on resolving. Programs then fall back on `openat`.
                _ => return Err(Errno::NOSYS.into()),
            },
            _ => operands[1],
        };
        let reserved = errand.reserved.ok_or(Errno::INVAL)?;
        let open = Open { path: path.clone(), flags, mode: mode as u32 & !errand.umask };
        let reply = self.ask(call, reserved.handle, Op::Open(open))?;
        let path = name_to_keep(&reply, &path);
        let flags = (flags | reply.flags & O_DIRECTORY) & STATUS_FLAGS
            | if flags & O_PATH == 0 { LARGE_FILE } else { 0 };
        self.adopt(call, reserved.fd, reply, Descriptor { path, flags, ..Descriptor::default() });
        Ok(reserved.fd as u64)
    }

    pub(super) fn on_file(&mut self, call: &Call, fd: RawFd, descriptor: &Descriptor) -> Outcome {
        let (handle, [_, first, second, ..]) = (descriptor.handle, call.arguments);
        match (call.number, call.int(1)) {
            (SYS_mmap, _) => self.map_copy(call, descriptor),
            (SYS_lseek, _) => {
                self.simple(call, handle, Op::Seek(Seek { offset: first as i64, whence: call.int(2) }))
            }
            (SYS_getdents64, _) => self.fill(call, handle, Op::ReadDir(second), first),
            (SYS_fsync | SYS_fdatasync | SYS_syncfs | SYS_sync_file_range, _) => {
                self.simple(call, handle, Op::Sync(Empty {}))
            }
            (SYS_ioctl, _) => {
                let unread = self.simple(call, handle, Op::Unread(Empty {}))?;
                Ok(self.process.memory.store(second, unread as i32).map(|()| 0)?)
            }
            (SYS_flock, operation) => {
                let locked = self.simple(call, handle, Op::Lock(Lock { operation, record: Vec::new() }));
                if operation & LOCK_NB == 0 { locked } else { locked.map_err(impatient) }
            }
            (SYS_fcntl, F_GETLK | F_SETLK | F_SETLKW | F_OFD_GETLK | F_OFD_SETLK | F_OFD_SETLKW) => {
                self.lock_record(call, handle)
            }
            (SYS_fcntl, F_SETFL) => {
                let append = call.int(2) & O_APPEND;
                self.ask(call, handle, Op::Append(append != 0))?;
                let flags = descriptor.flags & !O_APPEND | append;
                self.update(fd, |descriptor| descriptor.flags = flags);
                Ok(0)
            }
            (SYS_fcntl, _) => Err(Errno::INVAL.into()),
            _ => self.on_attributes(call, handle, Name::default(), descriptor.path.clone()),
        }
    }

    fn lock_record(&mut self, call: &Call, handle: u64) -> Outcome {
        let (operation, address) = (call.int(1), call.arguments[2]);
        // Field by field, since labels in the padding went unchecked.
        let mut record = vec![0; size_of::<flock>()];
        for field in LOCK_FIELDS {
            self.process.memory.read(
                address.wrapping_add(field.start),
                &mut record[field.start as usize..field.end as usize],
            )?;
        }
        let asked = self.ask(call, handle, Op::Lock(Lock { operation, record }));
        let reply =
            if matches!(operation, F_SETLKW | F_OFD_SETLKW) { asked } else { asked.map_err(impatient) }?;
        if matches!(operation, F_GETLK | F_OFD_GETLK) {
            self.process.memory.write(address, &reply.data)?;
        }
        Ok(0)
    }

    /// The calls that take a name or a descriptor alike. Either way, the file is at `path`.
    fn on_attributes(&mut self, call: &Call, handle: u64, name: Name, path: Vec<u8>) -> Outcome {
        let [first, second, third, ..] = call.operands();
        let attribute = match call.number {
            SYS_stat | SYS_lstat | SYS_fstat | SYS_newfstatat => {
                return self.fill(call, handle, Op::Stat(name), first);
            }
            SYS_statfs | SYS_fstatfs => return self.fill(call, handle, Op::StatFs(name), first),
            SYS_statx => {
                let status = self.ask(call, handle, Op::Stat(name))?.data;
                let status = bytemuck::try_pod_read_unaligned(&status).map_err(|_| Errno::IO)?;
                return Ok(self.process.memory.store(third, extended(status)).map(|()| 0)?);
            }
            SYS_access | SYS_faccessat | SYS_faccessat2 => {
                return self.simple(call, 0, Op::Access(Access { path, mode: first as u32 }));
            }
            SYS_readlink | SYS_readlinkat => {
                let mut target = self.ask(call, 0, Op::ReadLink(path))?.data;
                target.truncate(second as usize);
                return Ok(self.process.memory.write(first, &target).map(|()| target.len() as u64)?);
            }
            SYS_chdir | SYS_fchdir => {
                let reply = self.ask(call, handle, Op::Enter(name))?;
                self.sequel().directory = Some(name_to_keep(&reply, &path));
                return Ok(0);
            }
            SYS_chmod | SYS_fchmod | SYS_fchmodat | SYS_fchmodat2 => Attribute::Mode(first as u32),
            SYS_chown | SYS_fchown | SYS_lchown | SYS_fchownat => {
                Attribute::Owner(Owner { user: first as u32, group: second as u32 })
            }
            SYS_utime | SYS_utimes | SYS_futimesat | SYS_utimensat => {
                Attribute::Times(self.times(call, first)?)
            }
            SYS_truncate | SYS_ftruncate => Attribute::Length(first),
            _ => return Err(Errno::OPNOTSUPP.into()),
        };
        self.simple(call, handle, Op::Change(Change { name: Some(name), attribute: Some(attribute) }))
    }

    /// For an operation whose data is the call's output.
    fn fill(&mut self, call: &Call, handle: u64, op: Op, buffer: u64) -> Outcome {
        let reply = self.ask(call, handle, op)?;
        self.process.memory.write(buffer, &reply.data)?;
        Ok(reply.result as u64)
    }

    /// The times of access and of modification, from any of the three ways to give them.
    fn times(&self, call: &Call, address: u64) -> Sys<Times> {
        let memory = &self.process.memory;
        let time = |index: u64| -> Sys<[i64; 2]> {
            let size = if call.number == SYS_utime { 8 } else { 16 };
            let at = extent(address, index * size).end;
            Ok(match call.number {
                _ if address == 0 => [0, UTIME_NOW],
                SYS_utime => [memory.load(at)?, 0],
                SYS_utimensat => match memory.load::<[i64; 2]>(at)? {
                    // Labels on the seconds went unchecked.
                    [_, special @ (UTIME_NOW | UTIME_OMIT)] => [0, special],
                    time => time,
                },
                _ => {
                    memory.load(at).map(|[seconds, micro]: [i64; 2]| [seconds, micro.saturating_mul(1000)])?
                }
            })
        };
        let ([accessed, accessed_nanoseconds], [modified, modified_nanoseconds]) = (time(0)?, time(1)?);
        Ok(Times { accessed, accessed_nanoseconds, modified, modified_nanoseconds })
    }
}

/// What to call a file that has been opened or entered. For a directory, its owner may give a name with no links.
fn name_to_keep(reply: &Reply, given: &[u8]) -> Vec<u8> {
    policy::normalise(if reply.data.is_empty() { given } else { &reply.data })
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
