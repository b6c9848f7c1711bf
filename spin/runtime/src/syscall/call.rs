//! One system call, and what its arguments mean beyond the buffers and names that [the table](syscalls) lists.

use std::ops::Range;
use std::os::fd::RawFd;

use fastpath::ARGUMENTS;
use libc::*;
use policy::Use;
use syscalls::{Effects, Family};
use taint::regs::{self, RAX};

use crate::guest::Task;
use crate::guest::files::Forwarding;
use crate::guest::served_call::Resolution;
use crate::memory::Memory;
use crate::platform::sys::{Errno, Sys, extent};

pub struct Call {
    pub number: i64,
    pub family: Family,
    pub arguments: [u64; 6],
    pub effects: Effects,
    /// The table's error for it, if it is not to be made.
    pub refusal: Option<Errno>,
    /// From home, if the process has moved for this call, or from the stall that it resumes.
    pub resolution: Option<Resolution>,
    /// At home, if the call is to go to its resource's owner without the process.
    pub forwarding: Option<Forwarding>,
    /// Names that arguments point to in place of the program's.
    rewritten: Vec<Vec<u8>>,
}

/// The number of the call that the thread is making.
pub fn call_number(task: &Task) -> i64 {
    i64::from(task.cpu.gpr[RAX] as i32)
}

pub fn call_name(task: &Task) -> &'static str {
    syscalls::name(call_number(task) as u64)
}

impl Call {
    /// The one in the thread's registers.
    pub fn of(task: &Task) -> Call {
        let (number, arguments) = (call_number(task), ARGUMENTS.map(|register| task.cpu.gpr[register]));
        let described = syscalls::describe(number as u64, &arguments, &task.process.memory);
        Call {
            number,
            family: Family::of(number),
            arguments,
            refusal: described.as_ref().err().map(|refusal| Errno::from_raw_os_error(refusal.errno)),
            effects: described.unwrap_or_default(),
            resolution: None,
            forwarding: None,
            rewritten: Vec::new(),
        }
    }

    pub fn name(&self) -> &'static str {
        syscalls::name(self.number as u64)
    }

    pub fn int(&self, position: usize) -> i32 {
        self.arguments[position] as i32
    }

    /// An argument, less the part of its register that the kernel does not use.
    pub fn used_argument(&self, position: usize) -> u64 {
        let unused = 64 - 8 * u32::from(self.effects.widths[position]);
        self.arguments[position] & u64::MAX.checked_shr(unused).unwrap_or(0)
    }

    /// The parts of its registers that the kernel uses.
    pub fn registers(&self) -> impl Iterator<Item = Range<u64>> + use<> {
        let used = ARGUMENTS.into_iter().zip(self.effects.widths);
        used.map(|(register, width)| extent(regs::gpr(register).start, width.into()))
    }

    /// Points an argument to a name of the runtime's.
    pub fn rename(&mut self, position: usize, mut name: Vec<u8>) {
        name.push(0);
        self.arguments[position] = name.as_ptr() as u64;
        self.rewritten.push(name);
    }

    /// Whether an argument points to such a name.
    pub fn is_rewritten(&self, position: usize) -> bool {
        self.rewritten.iter().any(|name| name.as_ptr() as u64 == self.arguments[position])
    }

    /// The arguments that follow the names or the descriptor that the call is about.
    pub fn operands(&self) -> [u64; 3] {
        let last = match (self.effects.paths.last(), self.number) {
            (Some(path), _) => path.position,
            // A descriptor with an empty name.
            (None, SYS_newfstatat | SYS_statx | SYS_faccessat2 | SYS_readlinkat | SYS_fchmodat2) => 1,
            (None, SYS_fchownat | SYS_futimesat | SYS_utimensat) => 1,
            (None, _) => 0,
        };
        std::array::from_fn(|index| self.arguments.get(last + 1 + index).copied().unwrap_or(0))
    }

    /// The flags of a call that makes a new descriptor.
    pub fn opening_flags(&self, memory: &Memory) -> Sys<Option<i32>> {
        Ok(Some(match self.number {
            SYS_open => self.int(1),
            SYS_openat => self.int(2),
            SYS_openat2 if self.arguments[3] < size_of::<open_how>() as u64 => return Err(Errno::INVAL),
            SYS_openat2 => memory.load(self.arguments[2])?,
            SYS_creat => O_CREAT | O_WRONLY | O_TRUNC,
            SYS_accept => 0,
            SYS_accept4 if self.int(3) & !(SOCK_CLOEXEC | SOCK_NONBLOCK) != 0 => return Err(Errno::INVAL),
            SYS_accept4 => self.int(3),
            _ => return Ok(None),
        }))
    }

    /// What it does to a file that it names. A call that is not known to leave the file as it is counts as writing.
    pub fn use_of(&self, opening_flags: Option<i32>) -> Use {
        match (opening_flags, self.family) {
            (Some(flags), _) if flags & O_PATH != 0 => Use::Look,
            (Some(flags), _) if flags & (O_ACCMODE | O_CREAT | O_TRUNC) == 0 => Use::Read,
            (_, Family::Stat | Family::Look) => Use::Look,
            (_, Family::Inspect | Family::Exec) => Use::Read,
            _ => Use::Write,
        }
    }

    /// The descriptor that it takes data from.
    pub fn source(&self) -> Option<RawFd> {
        match (self.family, self.number) {
            (_, SYS_sendfile) => Some(self.int(1)),
            (Family::Read | Family::Relay, _) => Some(self.int(0)),
            (Family::Map, _) => self.effects.fds.first().copied(),
            _ => None,
        }
    }

    /// The ranges whose present mappings it changes.
    pub fn remapped(&self) -> Vec<Range<u64>> {
        let [address, length, new_length, _, new_address, _] = self.arguments;
        match self.number {
            SYS_mmap if self.int(3) & MAP_FIXED != 0 => vec![extent(address, length)],
            SYS_mremap if self.int(3) & MREMAP_FIXED != 0 => {
                vec![extent(address, length), extent(new_address, new_length)]
            }
            SYS_munmap | SYS_mprotect | SYS_madvise | SYS_mremap => vec![extent(address, length)],
            _ => Vec::new(),
        }
    }

    /// For `execve` and `execveat`: the positions of the argument list and of the environment.
    pub fn exec_lists(&self) -> [usize; 2] {
        if self.number == SYS_execve { [1, 2] } else { [2, 3] }
    }

    /// Whether another process may come to have the caller's open files.
    pub fn shares_files(&self) -> bool {
        matches!(self.family, Family::Clone | Family::Exec)
            || matches!(self.number, SYS_sendmsg | SYS_sendmmsg)
    }

    /// A futex is known by its address, so a copy cannot stand in for it. Its value goes nowhere.
    pub fn is_futex(&self) -> bool {
        matches!(self.number, SYS_futex | SYS_futex_waitv)
    }

    /// The kernel marks such a lock's word while its caller waits, and never lets a signal end the wait.
    pub fn takes_inheriting_lock(&self) -> bool {
        self.number == SYS_futex && matches!(self.int(1) & FUTEX_CMD_MASK, FUTEX_LOCK_PI | FUTEX_LOCK_PI2)
    }

    /// The signal mask that it waits under, if it brings its own.
    pub fn waiting_mask(&self, memory: &Memory) -> Option<u64> {
        let address = match self.number {
            SYS_rt_sigsuspend => self.arguments[0],
            SYS_ppoll => self.arguments[3],
            SYS_epoll_pwait | SYS_epoll_pwait2 => self.arguments[4],
            SYS_pselect6 => memory.load_optional(self.arguments[5]).ok()??,
            _ => return None,
        };
        memory.load_optional(address).ok()?
    }
}
