//! Seeded damage to sample inputs, for the parsers' property tests.
//!
//! `MUTATE_SEED` picks other damage, and `MUTATE_SCALE` multiplies the number of cases.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

pub use fastrand::Rng;

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|value| value.parse().expect("a number"))
}

/// Runs `check` with a generator for each case, and names the case that panics.
pub fn cases(count: u64, mut check: impl FnMut(&mut Rng)) {
    let (seed, scale) = (setting("MUTATE_SEED").unwrap_or(0), setting("MUTATE_SCALE").unwrap_or(1));
    for case in 0..count * scale {
        let mut rng = Rng::with_seed(seed << 32 | case);
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| check(&mut rng))) {
            eprintln!("in case {case} with MUTATE_SEED={seed}");
            resume_unwind(panic);
        }
    }
}

/// The sample with up to three faults. `words` are those that mean something to its parser.
pub fn bytes(rng: &mut Rng, sample: &[u8], words: &[&str]) -> Vec<u8> {
    let mut bytes = sample.to_vec();
    for _ in 0..rng.usize(1..=3) {
        let [place, other] = [(); 2].map(|()| {
            let start = rng.usize(..=bytes.len());
            start..bytes.len().min(start + rng.usize(..=1 << 5) / rng.usize(1..=8))
        });
        let word = rng.choice(words).map_or(Vec::new(), |word| word.as_bytes().to_vec());
        match rng.u8(..8) {
            0 => bytes.truncate(place.start),
            1 => _ = bytes.drain(place),
            2 => _ = bytes.splice(place.start..place.start, bytes[other].to_vec()),
            3 => _ = bytes.splice(place.start..place.start, word),
            4 => _ = bytes.splice(place, word),
            5 => bytes[place].fill([0, 0x7f, 0x80, 0xff][rng.usize(..4)]),
            _ => bytes[place].iter_mut().take(1).for_each(|byte| *byte ^= 1 << rng.u8(..8)),
        }
    }
    bytes
}

/// A number near this one, or near a power of two.
pub fn number(rng: &mut Rng, value: u64) -> u64 {
    let base = if rng.bool() { value } else { 1u64.checked_shl(rng.u32(..=64)).unwrap_or(0) };
    base.wrapping_add_signed(rng.i64(-2..=2) * [1, 64, 4096][rng.usize(..3)])
}
