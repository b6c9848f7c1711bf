//! Opening, listing, locking and mapping files.

use crate::call::{Call, PATH_MAX, field};
use crate::output::{Extent, When};

/// `l_type`, `l_whence`, `l_start` and `l_len` of a `flock`.
pub const LOCK: &[(u64, u64)] = &[(0, 4), (8, 16)];
/// The same with `l_pid`, which must be zero for a lock on an open file description.
pub const DESCRIPTION_LOCK: &[(u64, u64)] = &[(0, 4), (8, 20)];

fn open_follows(flags: u64) -> bool {
    let exclusive = libc::O_CREAT | libc::O_EXCL;
    flags as i32 & libc::O_NOFOLLOW == 0 && flags as i32 & exclusive != exclusive
}

/// A path followed by open flags and a mode, which counts only if a file may be created.
pub fn opened(call: &mut Call, index: usize) {
    call.path(index, open_follows(call.arg(index + 1)), false);
    if !call.has(index + 1, (libc::O_CREAT | (libc::O_TMPFILE & !libc::O_DIRECTORY)) as u32) {
        call.ignore(index + 2);
    }
}

/// A path followed by an `open_how`.
pub fn opened_how(call: &mut Call, index: usize) {
    let flags = call.load(call.arg(index + 1), 0, 8).unwrap_or(0);
    call.path(index, open_follows(flags), false);
}

/// The path of `readlinkat`, which may be empty without a flag.
pub fn link(call: &mut Call, index: usize) {
    call.path(index, false, true);
}

/// The path of `futimesat`: null means the descriptor itself.
pub fn touched(call: &mut Call, index: usize) {
    call.path(index, true, call.arg(index) == 0);
}

/// The path of `utimensat`.
pub fn touched_at(call: &mut Call, index: usize) {
    let may_be_empty = call.arg(index) == 0 || call.has(3, libc::AT_EMPTY_PATH as u32);
    call.path(index, !call.has(3, libc::AT_SYMLINK_NOFOLLOW as u32), may_be_empty);
}

/// Two `timespec`s, whose seconds are ignored beside `UTIME_NOW` or `UTIME_OMIT`.
pub fn file_times(call: &mut Call, index: usize) {
    for time in [0, 16].map(|offset| field(call.arg(index), offset)) {
        match call.load(time, 8, 8).map(|nanoseconds| nanoseconds as i64) {
            Some(libc::UTIME_NOW | libc::UTIME_OMIT) => call.read(field(time, 8), 8),
            _ => call.read(time, 16),
        }
    }
}

/// The buffer of `getdents`.
pub fn old_entries(call: &mut Call, index: usize) {
    call.output(call.arg(index), call.arg(index + 1), When::SUCCESS, Extent::Entries { name: 18 });
}

/// The buffer of `getdents64`.
pub fn entries(call: &mut Call, index: usize) {
    call.output(call.arg(index), call.arg(index + 1), When::SUCCESS, Extent::Entries { name: 19 });
}

/// The `flock` of `F_GETLK`, which gets an `l_pid` only if another lock is in the way.
pub fn lock_query(call: &mut Call, index: usize) {
    let lock = call.arg(index);
    call.fields(lock, if call.arg(1) == libc::F_OFD_GETLK as u64 { DESCRIPTION_LOCK } else { LOCK });
    call.may_write(lock, 32);
    call.output(field(lock, 24), 4, When::SUCCESS, Extent::Unless { at: lock, value: libc::F_UNLCK as u64 });
}

/// The descriptor of `mmap`.
pub fn mapped(call: &mut Call, index: usize) {
    if call.has(3, libc::MAP_ANONYMOUS as u32) {
        call.ignore(index);
    } else {
        call.fd(call.arg(index) as i32);
    }
}

/// The flags of `mremap`, which say whether a new address follows.
pub fn remap_flags(call: &mut Call, index: usize) {
    if !call.has(index, (libc::MREMAP_FIXED | libc::MREMAP_DONTUNMAP) as u32) {
        call.ignore(index + 1);
    }
}

/// The vector of `mincore`: a byte a page.
pub fn residency(call: &mut Call, index: usize) {
    call.write(call.arg(index), call.arg(1).div_ceil(4096));
}

/// The source of `mount`, which is a path when an existing tree is bound or moved.
pub fn mount_source(call: &mut Call, index: usize) {
    if call.has(3, (libc::MS_BIND | libc::MS_MOVE) as u32) {
        call.path(index, true, false);
    } else {
        call.string(call.arg(index), PATH_MAX);
    }
}

/// A `file_handle`, which starts with the capacity of its last field.
pub fn handle(call: &mut Call, index: usize) {
    let handle = call.arg(index);
    let capacity = call.load(handle, 0, 4).unwrap_or(0);
    call.read(handle, 4);
    call.write(handle, 8);
    call.output(field(handle, 8), capacity, When::SUCCESS, Extent::Stored { at: handle, skip: 0 });
}

/// A `file_clone_range`, which starts with the source's descriptor.
pub fn clone_range(call: &mut Call, index: usize) {
    call.read(call.arg(index), 32);
    if let Some(source) = call.load(call.arg(index), 0, 4) {
        call.fd(source as i32);
    }
}

/// A `fiemap`, followed by room for `fm_extent_count` extents.
pub fn extent_map(call: &mut Call, index: usize) {
    let map = call.arg(index);
    call.fields(map, &[(0, 20), (24, 4)]);
    call.may_write(map, 32 + 56 * call.load(map, 24, 4).unwrap_or(0));
    call.write(field(map, 20), 4);
}

/// The name of `mq_open`, followed by flags and by a mode and attributes that count only with `O_CREAT`.
pub fn queue(call: &mut Call, index: usize) {
    call.string(call.arg(index), PATH_MAX);
    if call.has(1, libc::O_CREAT as u32) {
        call.fields(call.arg(3), &[(8, 16)]);
    } else {
        call.ignore(2);
        call.ignore(3);
    }
}

/// The mount's ID from `name_to_handle_at`, which a flag widens.
pub fn mount_id(call: &mut Call, index: usize) {
    const AT_HANDLE_MNT_ID_UNIQUE: u32 = 1;
    call.write(call.arg(index), if call.has(index + 1, AT_HANDLE_MNT_ID_UNIQUE) { 8 } else { 4 });
}
