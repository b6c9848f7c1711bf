//! The program's seccomp filters. The kernel's would judge the runtime's calls too, so Spin runs them.

use libc::*;
use serde::{Deserialize, Serialize};

use super::{AUDIT_ARCH_X86_64, Call, Detour, Outcome};
use crate::machine::signal::Info;
use crate::machine::sys::{Errno, Sys, extent, syscall};
use crate::task::Task;

const SYS_SECCOMP: i32 = 1;
const HARMLESS_FLAGS: u64 =
    SECCOMP_FILTER_FLAG_LOG | SECCOMP_FILTER_FLAG_SPEC_ALLOW | SECCOMP_FILTER_FLAG_TSYNC_ESRCH;

/// A classic BPF program.
#[derive(Clone, Serialize, Deserialize)]
pub struct Filter(Vec<u64>);

/// An instruction's opcode and constant.
fn decode(word: u64) -> (u32, u32) {
    (word as u32 & 0xffff, (word >> 32) as u32)
}

/// How many instructions a conditional jump skips.
fn skip(word: u64, taken: bool) -> u32 {
    u32::from((word >> if taken { 16 } else { 24 }) as u8)
}

impl Filter {
    /// What `SECCOMP_MODE_STRICT` allows.
    fn strict() -> Filter {
        let instruction = |code: u32, if_true: u64, operand: u32| {
            u64::from(code) | if_true << 16 | u64::from(operand) << 32
        };
        let allowed = [SYS_read, SYS_write, SYS_exit, SYS_rt_sigreturn].into_iter().zip((1..=4).rev());
        let tests = allowed.map(|(number, skip)| instruction(BPF_JMP | BPF_JEQ, skip, number as u32));
        let verdicts =
            [SECCOMP_RET_KILL_PROCESS, SECCOMP_RET_ALLOW].map(|verdict| instruction(BPF_RET, 0, verdict));
        Filter([instruction(BPF_LD | BPF_ABS, 0, 0)].into_iter().chain(tests).chain(verdicts).collect())
    }

    /// Whether the kernel would accept it: every instruction is one that seccomp has, and all paths return.
    fn is_well_formed(&self) -> bool {
        let fits = |(index, &word): (usize, &u64)| {
            let (code, k) = decode(word);
            let ahead = (self.0.len() - index - 1) as u32;
            let (operation, is_constant) = (code & 0xf0, code & BPF_X == 0);
            match code & 7 {
                _ if code > 0xff => false,
                BPF_LD if code == BPF_LD | BPF_ABS => k < size_of::<seccomp_data>() as u32 && k % 4 == 0,
                BPF_LD | BPF_LDX if code & !7 == BPF_MEM => k < BPF_MEMWORDS as u32,
                BPF_LD | BPF_LDX => matches!(code & !7, BPF_IMM | BPF_LEN),
                BPF_ST | BPF_STX => code & !7 == 0 && k < BPF_MEMWORDS as u32,
                BPF_ALU => match operation {
                    BPF_DIV => !is_constant || k != 0,
                    BPF_LSH | BPF_RSH => !is_constant || k < 32,
                    BPF_NEG => is_constant,
                    _ => matches!(operation, BPF_ADD | BPF_SUB | BPF_MUL | BPF_OR | BPF_AND | BPF_XOR),
                },
                BPF_JMP if code == BPF_JMP | BPF_JA => k < ahead,
                BPF_JMP => {
                    matches!(operation, BPF_JEQ | BPF_JGT | BPF_JGE | BPF_JSET)
                        && skip(word, true).max(skip(word, false)) < ahead
                }
                BPF_RET => matches!(code & !7, BPF_K | BPF_A),
                _ => matches!(code & !7, BPF_TAX | BPF_TXA),
            }
        };
        self.0.iter().enumerate().all(fits)
            && self.0.last().is_some_and(|&last| decode(last).0 & 7 == BPF_RET)
    }

    /// The verdict on a `struct seccomp_data`, unless the program divides by zero.
    fn run(&self, data: &[u32; 16]) -> Option<u32> {
        let (mut a, mut x, mut scratch, mut next) = (0u32, 0u32, [0u32; BPF_MEMWORDS as usize], 0);
        loop {
            let word = *self.0.get(next)?;
            let (code, k) = decode(word);
            let operand = if code & BPF_X != 0 { x } else { k };
            next += 1;
            match code & 7 {
                class @ (BPF_LD | BPF_LDX) => {
                    *(if class == BPF_LD { &mut a } else { &mut x }) = match code & 0xe0 {
                        BPF_ABS => *data.get(k as usize / 4)?,
                        BPF_MEM => *scratch.get(k as usize)?,
                        BPF_LEN => size_of_val(data) as u32,
                        _ => k,
                    }
                }
                BPF_ST => *scratch.get_mut(k as usize)? = a,
                BPF_STX => *scratch.get_mut(k as usize)? = x,
                BPF_ALU => {
                    a = match code & 0xf0 {
                        BPF_ADD => a.wrapping_add(operand),
                        BPF_SUB => a.wrapping_sub(operand),
                        BPF_MUL => a.wrapping_mul(operand),
                        BPF_DIV => a.checked_div(operand)?,
                        BPF_OR => a | operand,
                        BPF_AND => a & operand,
                        BPF_XOR => a ^ operand,
                        BPF_LSH => a.wrapping_shl(operand),
                        BPF_RSH => a.wrapping_shr(operand),
                        BPF_NEG => a.wrapping_neg(),
                        _ => return None,
                    }
                }
                BPF_JMP if code & 0xf0 == BPF_JA => next += k as usize,
                BPF_JMP => {
                    let taken = match code & 0xf0 {
                        BPF_JEQ => a == operand,
                        BPF_JGT => a > operand,
                        BPF_JGE => a >= operand,
                        BPF_JSET => a & operand != 0,
                        _ => return None,
                    };
                    next += skip(word, taken) as usize;
                }
                BPF_RET => return Some(if code & 0x18 == BPF_A { a } else { k }),
                _ if code & 0xf8 == BPF_TAX => x = a,
                _ => a = x,
            }
        }
    }
}

impl Task {
    pub(super) fn filter(&mut self, call: &Call) -> Outcome<()> {
        let filters = self.process.threads.get(&self.tid).map_or(&[][..], |thread| &thread.filters);
        if filters.is_empty() {
            return Ok(());
        }
        let identity = u64::from(AUDIT_ARCH_X86_64) << 32 | u64::from(call.number as u32);
        let [a, b, c, d, e, f] = call.arguments;
        let data = bytemuck::cast([identity, self.cpu.rip, a, b, c, d, e, f]);
        let verdicts =
            filters.iter().rev().map(|filter| filter.run(&data).unwrap_or(SECCOMP_RET_KILL_PROCESS));
        let verdict = verdicts
            .min_by_key(|verdict| (verdict & SECCOMP_RET_ACTION_FULL) as i32)
            .unwrap_or(SECCOMP_RET_ALLOW);
        let detail = (verdict & SECCOMP_RET_DATA) as i32;
        match verdict & SECCOMP_RET_ACTION_FULL {
            SECCOMP_RET_ALLOW | SECCOMP_RET_LOG => Ok(()),
            SECCOMP_RET_ERRNO => {
                self.set_register(taint::regs::RAX, -detail.min(4095) as u64);
                Err(Detour::Jumped)
            }
            SECCOMP_RET_TRACE | SECCOMP_RET_USER_NOTIF => Err(Errno::NOSYS.into()),
            _ if self.process.is_abroad() => Err(Detour::Home(call.name().to_owned())),
            SECCOMP_RET_TRAP => {
                let mut info = Info::new(SIGSYS, SYS_SECCOMP, self.cpu.rip);
                (info.errno, info.rest[0]) = (detail, identity);
                self.fault(info);
                Err(Detour::Jumped)
            }
            SECCOMP_RET_KILL_THREAD if self.process.is_threaded() => self.exit_thread(0),
            _ => self.die(SIGSYS),
        }
    }

    pub(super) fn seccomp(&mut self, operation: i32, flags: i32, argument: u64) -> Outcome {
        let (memory, flags) = (&self.process.memory, u64::from(flags as u32));
        let filter = match operation as u32 {
            SECCOMP_SET_MODE_STRICT => Filter::strict(),
            SECCOMP_SET_MODE_FILTER if flags & !(HARMLESS_FLAGS | SECCOMP_FILTER_FLAG_TSYNC) == 0 => {
                let (length, code): (u16, u64) = (memory.load(argument)?, memory.load(argument + 8)?);
                if !(1..=BPF_MAXINSNS as u16).contains(&length) {
                    return Err(Errno::INVAL.into());
                }
                may_install_filter()?;
                Filter(bytemuck::pod_collect_to_vec(&memory.bytes(&extent(code, 8 * u64::from(length)))?))
            }
            SECCOMP_GET_ACTION_AVAIL if memory.load::<u32>(argument)? != SECCOMP_RET_USER_NOTIF => {
                return Ok(0);
            }
            _ => return Err(Errno::INVAL.into()),
        };
        if !filter.is_well_formed() {
            return Err(Errno::INVAL.into());
        }
        self.activity().filters.push(filter);
        if flags & SECCOMP_FILTER_FLAG_TSYNC != 0 {
            let filters = self.activity().filters.clone();
            self.process.threads.values_mut().for_each(|thread| thread.filters = filters.clone());
        }
        // A twin has the filters that it was planted with.
        self.process.journey.forget_twins();
        Ok(0)
    }

    pub(super) fn seccomp_prctl(&mut self, call: &Call) -> Outcome {
        match call.int(0) {
            PR_GET_SECCOMP => {
                Ok(if self.activity().filters.is_empty() { 0 } else { SECCOMP_MODE_FILTER.into() })
            }
            _ if call.int(1) as u32 == SECCOMP_MODE_STRICT => {
                self.seccomp(SECCOMP_SET_MODE_STRICT as i32, 0, 0)
            }
            _ if call.int(1) as u32 == SECCOMP_MODE_FILTER => {
                self.seccomp(SECCOMP_SET_MODE_FILTER as i32, 0, call.arguments[2])
            }
            _ => Err(Errno::INVAL.into()),
        }
    }
}

fn may_install_filter() -> Sys<()> {
    // SAFETY: the call only asks.
    let no_new_privileges = unsafe { syscall!(SYS_prctl, PR_GET_NO_NEW_PRIVS) }? == 1;
    let administrator =
        rustix::thread::capabilities(None)?.effective.contains(rustix::thread::CapabilitySet::SYS_ADMIN);
    if no_new_privileges || administrator { Ok(()) } else { Err(Errno::ACCESS) }
}
