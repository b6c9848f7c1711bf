//! Calls on a Spry's files, other than reading and writing.

use std::os::fd::RawFd;

use libc::*;
use syscalls::Family;
use wire::local::call::Op;
use wire::local::change::Attribute;
use wire::local::{
    Access, Change, Empty, Link, Lock, Make, Name, Open, Owner, Remove, Rename, Reply, Seek, Times,
};

use super::{adopt, ask, impatient, simple, transfer};
use crate::guest::Task;
use crate::guest::files::Descriptor;
use crate::guest::served_call::Resolution;
use crate::platform::sys::{Errno, Sys, extent};
use crate::syscall::{Call, Outcome, emulated};

/// What `F_GETFL` reports of a file's opening flags, besides `O_NONBLOCK`.
const STATUS_FLAGS: i32 = O_ACCMODE | O_APPEND | O_DIRECTORY | O_NOATIME | O_NOFOLLOW | O_PATH | O_SYNC;
/// `O_LARGEFILE`, which the kernel adds and the C library calls zero.
const LARGE_FILE: i32 = 0o100000;
/// The fields of a `struct flock` that say what is to be locked.
const LOCK_FIELDS: [std::ops::Range<u64>; 2] = [0..4, 8..24];

pub(super) fn on_name(task: &mut Task, call: &Call, resolution: &Resolution) -> Outcome {
    let path = resolution.paths.first().cloned().ok_or(Errno::INVAL)?;
    let second_path = || resolution.paths.get(1).cloned().ok_or(Errno::INVAL);
    let follow = call.effects.paths.first().is_some_and(|argument| argument.follow);
    let operand = call.operands()[0] as u32;
    let op = match call.number {
        _ if call.family == Family::Open => return open(task, call, path, resolution),
        _ if call.family == Family::Remove => {
            let directory = call.number == SYS_rmdir || operand as i32 & AT_REMOVEDIR != 0;
            Op::Remove(Remove { path, directory })
        }
        SYS_mkdir | SYS_mkdirat => {
            Op::Make(Make { path, mode: S_IFDIR | operand & !S_IFMT & !resolution.umask })
        }
        SYS_mknod | SYS_mknodat => {
            let kind = match operand & S_IFMT {
                0 => S_IFREG,
                S_IFDIR => return Err(Errno::PERM.into()),
                kind => kind,
            };
            Op::Make(Make { path, mode: kind | operand & !resolution.umask })
        }
        SYS_rename | SYS_renameat | SYS_renameat2 if operand & !RENAME_NOREPLACE == 0 => {
            Op::Rename(Rename { from: path, to: second_path()?, no_replace: operand != 0 })
        }
        SYS_renameat2 => return Err(Errno::INVAL.into()),
        SYS_link | SYS_linkat => Op::Link(Link { from: path, to: second_path()?, follow }),
        SYS_symlink | SYS_symlinkat => {
            Op::Symlink(Link { from: task.process.memory.string(call.arguments[0])?, to: path, follow })
        }
        _ => return on_attributes(task, call, 0, Name { path: path.clone(), no_follow: !follow }, path),
    };
    simple(task, call, 0, op)
}

fn open(task: &mut Task, call: &Call, path: Vec<u8>, resolution: &Resolution) -> Outcome {
    let (flags, operands) = (call.opening_flags(&task.process.memory)?.unwrap_or_default(), call.operands());
    let mode = match call.number {
        SYS_creat => operands[0],
        SYS_openat2 => match task.process.memory.load::<[u64; 3]>(operands[0])? {
            [_, mode, 0] => mode,
            // The owner cannot honour limits on resolving. Programs then fall back on `openat`.
            _ => return Err(Errno::NOSYS.into()),
        },
        _ => operands[1],
    };
    let reserved = resolution.reserved.ok_or(Errno::INVAL)?;
    let open = Open { path: path.clone(), flags, mode: mode as u32 & !resolution.umask };
    let reply = ask(task, call, reserved.handle, Op::Open(open))?;
    let path = name_to_keep(&reply, &path);
    let flags =
        (flags | reply.flags & O_DIRECTORY) & STATUS_FLAGS | if flags & O_PATH == 0 { LARGE_FILE } else { 0 };
    adopt(task, call, reserved.fd, reply, Descriptor { path, flags, ..Descriptor::default() });
    Ok(reserved.fd as u64)
}

pub(super) fn on_file(task: &mut Task, call: &Call, fd: RawFd, descriptor: &Descriptor) -> Outcome {
    let (handle, [_, first, second, ..]) = (descriptor.handle, call.arguments);
    match (call.number, call.int(1)) {
        (SYS_mmap, _) => transfer::map_copy(task, call, fd, descriptor),
        (SYS_lseek, _) => {
            simple(task, call, handle, Op::Seek(Seek { offset: first as i64, whence: call.int(2) }))
        }
        (SYS_getdents64, _) => fill(task, call, handle, Op::ReadDir(second), first),
        (SYS_fsync | SYS_fdatasync | SYS_syncfs | SYS_sync_file_range, _) => {
            simple(task, call, handle, Op::Sync(Empty {}))
        }
        (SYS_ioctl, _) => {
            let unread = simple(task, call, handle, Op::Unread(Empty {}))?;
            Ok(task.process.memory.store(second, unread as i32).map(|()| 0)?)
        }
        (SYS_flock, operation) => {
            let locked = simple(task, call, handle, Op::Lock(Lock { operation, record: Vec::new() }));
            if operation & LOCK_NB == 0 { locked } else { locked.map_err(impatient) }
        }
        (SYS_fcntl, F_GETLK | F_SETLK | F_SETLKW | F_OFD_GETLK | F_OFD_SETLK | F_OFD_SETLKW) => {
            lock_record(task, call, handle)
        }
        (SYS_fcntl, F_SETFL) => {
            let append = call.int(2) & O_APPEND;
            ask(task, call, handle, Op::Append(append != 0))?;
            let flags = descriptor.flags & !O_APPEND | append;
            emulated::update(task, fd, |descriptor| descriptor.flags = flags);
            Ok(0)
        }
        (SYS_fcntl, _) => Err(Errno::INVAL.into()),
        _ => on_attributes(task, call, handle, Name::default(), descriptor.path.clone()),
    }
}

fn lock_record(task: &mut Task, call: &Call, handle: u64) -> Outcome {
    let (operation, address) = (call.int(1), call.arguments[2]);
    // Field by field, since labels in the padding went unchecked.
    let mut record = vec![0; size_of::<flock>()];
    for field in LOCK_FIELDS {
        task.process
            .memory
            .read(address.wrapping_add(field.start), &mut record[field.start as usize..field.end as usize])?;
    }
    let asked = ask(task, call, handle, Op::Lock(Lock { operation, record }));
    let reply = if matches!(operation, F_SETLKW | F_OFD_SETLKW) { asked } else { asked.map_err(impatient) }?;
    if matches!(operation, F_GETLK | F_OFD_GETLK) {
        task.process.memory.write(address, &reply.data)?;
    }
    Ok(0)
}

/// The calls that take a name or a descriptor alike. Either way, the file is at `path`.
fn on_attributes(task: &mut Task, call: &Call, handle: u64, name: Name, path: Vec<u8>) -> Outcome {
    let [first, second, third, ..] = call.operands();
    let attribute = match call.number {
        SYS_stat | SYS_lstat | SYS_fstat | SYS_newfstatat => {
            return fill(task, call, handle, Op::Stat(name), first);
        }
        SYS_statfs | SYS_fstatfs => return fill(task, call, handle, Op::StatFs(name), first),
        SYS_statx => {
            let status = ask(task, call, handle, Op::Stat(name))?.data;
            let status = bytemuck::try_pod_read_unaligned(&status).map_err(|_| Errno::IO)?;
            return Ok(task.process.memory.store(third, extended(status)).map(|()| 0)?);
        }
        SYS_access | SYS_faccessat | SYS_faccessat2 => {
            return simple(task, call, 0, Op::Access(Access { path, mode: first as u32 }));
        }
        SYS_readlink | SYS_readlinkat => {
            let mut target = ask(task, call, 0, Op::ReadLink(path))?.data;
            target.truncate(second as usize);
            return Ok(task.process.memory.write(first, &target).map(|()| target.len() as u64)?);
        }
        SYS_chdir | SYS_fchdir => {
            let reply = ask(task, call, handle, Op::Enter(name))?;
            task.process.migration.deferred.directory = Some(name_to_keep(&reply, &path));
            return Ok(0);
        }
        SYS_chmod | SYS_fchmod | SYS_fchmodat | SYS_fchmodat2 => Attribute::Mode(first as u32),
        SYS_chown | SYS_fchown | SYS_lchown | SYS_fchownat => {
            Attribute::Owner(Owner { user: first as u32, group: second as u32 })
        }
        SYS_utime | SYS_utimes | SYS_futimesat | SYS_utimensat => Attribute::Times(times(task, call, first)?),
        SYS_truncate | SYS_ftruncate => Attribute::Length(first),
        _ => return Err(Errno::OPNOTSUPP.into()),
    };
    simple(task, call, handle, Op::Change(Change { name: Some(name), attribute: Some(attribute) }))
}

/// For an operation whose data is the call's output.
fn fill(task: &mut Task, call: &Call, handle: u64, op: Op, buffer: u64) -> Outcome {
    let reply = ask(task, call, handle, op)?;
    task.process.memory.write(buffer, &reply.data)?;
    Ok(reply.result as u64)
}

/// The times of access and of modification, from any of the three ways to give them.
fn times(task: &Task, call: &Call, address: u64) -> Sys<Times> {
    let memory = &task.process.memory;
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
            _ => memory.load(at).map(|[seconds, micro]: [i64; 2]| [seconds, micro.saturating_mul(1000)])?,
        })
    };
    let ([accessed, accessed_nanoseconds], [modified, modified_nanoseconds]) = (time(0)?, time(1)?);
    Ok(Times { accessed, accessed_nanoseconds, modified, modified_nanoseconds })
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
    let (mode, uid) = (mode_and_uid & 0xffff, mode_and_uid >> 32);
    words[2..7].copy_from_slice(&[pair(links, uid), pair(gid, mode), inode, size, blocks]);
    // Accessed, born, changed, modified; from accessed, modified, changed.
    words[8..16].copy_from_slice(&[times[0], times[1], 0, 0, times[4], times[5], times[2], times[3]]);
    words[16..18].copy_from_slice(&[numbers(special), numbers(device)]);
    words
}
