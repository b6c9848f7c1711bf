//! `open` and `stat`, for a name that is absolute, normal, has no rule and passes through no link.
//!
//! The kernel is given the copy of the name that was judged, and is told to follow no link.

use std::arch::asm;

use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use libc::*;

use crate::Ride;

/// With its NUL.
const LONGEST: usize = 512;
/// Aligned pieces of this size never cross a page.
const PIECE: u64 = 64;

/// The errors from here up say how a signal met a call.
const INTERRUPTED: i32 = 512;

type Room = MaybeUninit<[u8; LONGEST + PIECE as usize]>;

/// The files that names with no rule and no link have led to: a hash of the name, and one of the file's status.
static SEEN: [[AtomicU64; 2]; 256] = [const { [const { AtomicU64::new(0) }; 2] }; _];

fn hash(start: u64, words: impl Iterator<Item = u64>) -> u64 {
    words.fold(start, |hash, word| (hash.rotate_left(23) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15))
}

impl Ride<'_> {
    pub(crate) fn open(&self) -> Option<i64> {
        let (mut room, flags) = (Room::uninit(), self.arguments[2] as i32);
        let name = self.name(&mut room).filter(|name| self.is_unruled(name))?;
        if flags & (O_CREAT | O_TMPFILE & !O_DIRECTORY) != 0 {
            return None;
        }
        if self.fast_path.stays_on_root.get() {
            match self.open_directly(name, flags, RESOLVE_NO_XDEV) {
                result if result == -i64::from(EXDEV) => self.fast_path.stays_on_root.set(false),
                result => return as_usual(result),
            }
        }
        as_usual(self.open_directly(name, flags, 0))
    }

    pub(crate) fn stat(&self) -> Option<i64> {
        let [directory, _, buffer, flags, ..] = self.arguments;
        let (mut room, flags) = (Room::uninit(), flags as i32);
        let name =
            self.name(&mut room).filter(|_| self.fast_path.is_open(buffer, size_of::<stat>() as u64))?;
        if name.is_empty() {
            let is_plain = flags == AT_EMPTY_PATH && self.fast_path.is_kernels(directory);
            return is_plain.then(|| quickly(SYS_fstat, directory as i64, buffer));
        }
        if flags & !AT_SYMLINK_NOFOLLOW != 0 || !self.is_unruled(name) {
            return None;
        }
        let mut status = MaybeUninit::<stat>::uninit();
        let result = self.stat_directly(name, flags, &mut status)?;
        // SAFETY: the buffer is the program's, and on success the kernel has filled the local one.
        let store =
            || unsafe { (self.fast_path.means.copy)(buffer as _, status.as_ptr().cast(), size_of::<stat>()) };
        (result < 0 || store()).then_some(result)
    }

    /// `stat` cannot be told to follow no link, so the file is opened first. That is spared if the name leads to
    /// a file that has been reached so since the fast path opened, and has not changed: its status is no news.
    fn stat_directly(&self, name: &[u8], flags: i32, status: &mut MaybeUninit<stat>) -> Option<i64> {
        let tag = hash(self.fast_path.until, name.iter().map(|&byte| byte.into()));
        let ([seen_name, seen_file], place) = (&SEEN[(tag >> 56) as usize], status.as_mut_ptr());
        let sighting = || {
            // SAFETY: it is called only once the kernel has filled the status.
            let file = unsafe { &*place };
            hash(tag, [file.st_dev, file.st_ino, file.st_ctime as u64, file.st_ctime_nsec as u64].into_iter())
        };
        if self.fast_path.caches && seen_name.load(Relaxed) == tag {
            let arguments = [AT_FDCWD as u64, name.as_ptr() as u64, place as u64, flags as u64, 0, 0];
            if self.call(SYS_newfstatat, &arguments) == 0 && sighting() == seen_file.load(Relaxed) {
                return Some(0);
            }
        }
        let last = if flags == 0 { 0 } else { O_NOFOLLOW };
        let fd = as_usual(self.open_directly(name, O_PATH | O_CLOEXEC | last, 0))?;
        if fd < 0 {
            return Some(fd);
        }
        let result = quickly(SYS_fstat, fd, place as u64);
        quickly(SYS_close, fd, 0);
        if result == 0 {
            seen_name.store(tag, Relaxed);
            seen_file.store(sighting(), Relaxed);
        }
        Some(result)
    }

    /// The call's name. Its NUL follows it.
    fn name<'a>(&self, room: &'a mut Room) -> Option<&'a [u8]> {
        let (copy, mut length) = (room.as_mut_ptr().cast::<u8>(), 0);
        while length < LONGEST {
            let from = self.arguments[1].checked_add(length as u64).filter(|&from| from != 0)?;
            let size = (PIECE - from % PIECE) as usize;
            // SAFETY: there is room for one more piece, and the slices have only what was fetched.
            unsafe {
                self.fast_path.fetch(copy.add(length), from, size)?;
                let piece = std::slice::from_raw_parts(copy.add(length), size);
                if let Some(end) = piece.iter().position(|&byte| byte == 0) {
                    return Some(std::slice::from_raw_parts(copy, length + end));
                }
            }
            length += size;
        }
        None
    }

    fn is_unruled(&self, name: &[u8]) -> bool {
        let is_odd =
            name.split(|&byte| byte == b'/').skip(1).any(|part| matches!(part, [] | [b'.'] | [b'.', b'.']));
        // `starts_with` would call the C library.
        let begins =
            |start: &Vec<u8>| start.len() <= name.len() && start.iter().zip(name).all(|(a, b)| a == b);
        name.first() == Some(&b'/')
            && !is_odd
            && self.fast_path.ruled.as_ref().is_some_and(|it| !it.iter().any(begins))
    }

    fn open_directly(&self, name: &[u8], flags: i32, resolve: u64) -> i64 {
        let how = [u64::from(flags as u32), 0, RESOLVE_NO_SYMLINKS | resolve];
        let arguments = [AT_FDCWD as u64, name.as_ptr() as u64, how.as_ptr() as u64, 24, 0, 0];
        self.call(SYS_openat2, &arguments)
    }
}

/// `None` for an error that `openat` or `stat` might not have given, such as that for a link.
fn as_usual(result: i64) -> Option<i64> {
    (result >= 0 || matches!(-result as i32, ENOENT | ENOTDIR | EINTR | INTERRUPTED..)).then_some(result)
}

/// `/proc/PID/mem` ignores locks. Whatever its name, it is an empty file.
pub fn may_be_memory(fd: i64) -> bool {
    let mut status = MaybeUninit::<stat>::uninit();
    quickly(SYS_fstat, fd, status.as_mut_ptr() as u64) != 0 || {
        // SAFETY: the kernel has filled it.
        let status = unsafe { status.assume_init_ref() };
        status.st_mode & S_IFMT == S_IFREG && status.st_size == 0
    }
}

/// `fstat` or `close`, which no signal is to call off.
fn quickly(number: i64, fd: i64, buffer: u64) -> i64 {
    let result;
    // SAFETY: a buffer is a local one or the program's, and only the fast path's own descriptors are closed.
    unsafe {
        asm!("syscall", inlateout("rax") number => result, in("rdi") fd, in("rsi") buffer, out("rcx") _, out("r11") _);
    }
    result
}
