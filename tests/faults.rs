//! Strategies that damage a valid sample, for the property tests of several crates.

#![allow(dead_code, reason = "each crate uses some")]

use std::cell::RefCell;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{RngSeed, TestRunner, contextualize_config};

/// Runs `check` on the same cases each time, unless `PROPTEST_RNG_SEED` or `PROPTEST_CASES` asks for others.
pub fn for_all<S: Strategy>(cases: u32, strategy: S, check: impl FnMut(S::Value)) {
    let config = ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        ..Default::default()
    };
    let check = RefCell::new(check);
    let outcome = TestRunner::new(contextualize_config(config)).run(&strategy, |value| {
        check.borrow_mut()(value);
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
}

#[derive(Clone, Debug)]
enum Fault {
    Truncate,
    Delete,
    /// Inserts some of the sample's own bytes.
    Repeat(Index),
    Insert(Index),
    Replace(Index),
    Fill(u8),
    Flip(u8),
}

/// Up to three faults, each with its place and length.
#[derive(Clone, Debug)]
pub struct Faults(Vec<(Fault, Index, usize)>);

pub fn faults() -> impl Strategy<Value = Faults> {
    let fault = prop_oneof![
        1 => Just(Fault::Truncate),
        1 => Just(Fault::Delete),
        1 => any::<Index>().prop_map(Fault::Repeat),
        1 => any::<Index>().prop_map(Fault::Insert),
        1 => any::<Index>().prop_map(Fault::Replace),
        1 => prop::sample::select(&[0, 0x7f, 0x80, 0xff][..]).prop_map(Fault::Fill),
        2 => (0..8_u8).prop_map(Fault::Flip),
    ];
    vec((fault, any::<Index>(), prop_oneof![3 => 0..=6_usize, 1 => 0..=32_usize]), 1..=3).prop_map(Faults)
}

impl Faults {
    /// `words` are those that mean something to the sample's parser.
    pub fn apply(&self, sample: &[u8], words: &[&str]) -> Vec<u8> {
        let mut bytes = sample.to_vec();
        let word = |index: &Index| {
            words.get(index.index(words.len().max(1))).map_or(Vec::new(), |it| it.bytes().collect())
        };
        for (fault, start, length) in &self.0 {
            let size = bytes.len();
            let range = |start: &Index| start.index(size + 1)..size.min(start.index(size + 1) + length);
            let place = range(start);
            match fault {
                Fault::Truncate => bytes.truncate(place.start),
                Fault::Delete => _ = bytes.drain(place),
                Fault::Repeat(other) => {
                    _ = bytes.splice(place.start..place.start, bytes[range(other)].to_vec())
                }
                Fault::Insert(index) => _ = bytes.splice(place.start..place.start, word(index)),
                Fault::Replace(index) => _ = bytes.splice(place, word(index)),
                Fault::Fill(byte) => bytes[place].fill(*byte),
                Fault::Flip(bit) => bytes[place].iter_mut().take(1).for_each(|byte| *byte ^= 1 << bit),
            }
        }
        bytes
    }
}

/// Moves a number a little, or to near a power of two.
#[derive(Clone, Copy, Debug)]
pub struct Nudge(Option<u32>, i64);

pub fn nudge() -> impl Strategy<Value = Nudge> {
    (prop::option::of(0..=64_u32), -2..=2_i64, prop::sample::select(&[1, 64, 4096][..]))
        .prop_map(|(power, steps, step)| Nudge(power, steps * step))
}

impl Nudge {
    pub fn apply(self, value: u64) -> u64 {
        self.0.map_or(value, |power| 1_u64.checked_shl(power).unwrap_or(0)).wrapping_add_signed(self.1)
    }
}
