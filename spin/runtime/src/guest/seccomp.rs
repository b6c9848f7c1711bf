//! A seccomp filter of the program's: checking and interpreting classic BPF.

use libc::*;
use serde::{Deserialize, Serialize};

/// A classic BPF program.
#[derive(Clone, Serialize, Deserialize)]
pub struct Filter(pub Vec<u64>);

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
    pub fn strict() -> Filter {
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
    pub fn is_well_formed(&self) -> bool {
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
    pub fn run(&self, data: &[u32; 16]) -> Option<u32> {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn strict_mode_allows_four_calls() {
        let verdict = |number: i64| Filter::strict().run(&std::array::from_fn(|_| number as u32));
        let allowed = (0..500).filter(|&number| verdict(number) == Some(SECCOMP_RET_ALLOW));
        assert_eq!(Vec::from_iter(allowed), [SYS_read, SYS_write, SYS_rt_sigreturn, SYS_exit]);
    }

    #[test]
    fn a_filter_that_could_run_off_its_end_or_its_data_is_malformed() {
        let Filter(sound) = Filter::strict();
        assert!(Filter(sound.clone()).is_well_formed());
        assert!((0..sound.len()).all(|length| !Filter(sound[..length].to_vec()).is_well_formed()));
        assert!(!Filter([&[sound[0] | 64 << 32], &sound[1..]].concat()).is_well_formed());
    }
}
