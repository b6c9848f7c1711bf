//! Telling a copy of a key's file from a copy of one of its numbers.
//!
//! An *excerpt* is the bytes around a byte that has the tripwire, as they are in the file or as its base64 decodes. It
//! is longer than the numbers that libraries keep in the file's byte order, so no loaded key contains one.

use std::collections::BTreeSet;
use std::ops::Range;

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use memchr::memmem;

use crate::memory::Memory;

/// To each side: more than half of Ed448's seed.
const BYTES: usize = 33;
const DIGITS: usize = BYTES * 4 / 3;
/// An Ed25519 key's whole encoding has 48 bytes, and its seed 32.
const SHORTEST: usize = 40;

#[derive(Default)]
pub struct Excerpts(BTreeSet<Vec<u8>>);

impl Excerpts {
    /// `at` is a place in a piece of a stand-in's file.
    pub fn add(&mut self, piece: &[u8], at: usize) {
        let Some((before, after)) = piece.split_at_checked(at) else { return };
        let verbatim = piece[at.saturating_sub(BYTES)..piece.len().min(at + BYTES)].to_vec();
        let mut text = digits(before.iter().rev());
        text.reverse();
        text.extend(digits(after.iter()));
        // Any of the first four digits may begin a group. What the other three decode to is never found.
        let decoded = (0..4).filter_map(|start| {
            BASE64_STANDARD_NO_PAD.decode(text.get(start..)?.as_chunks::<4>().0.as_flattened()).ok()
        });
        self.0.extend(decoded.chain([verbatim]).filter(|excerpt| excerpt.len() >= SHORTEST));
    }

    /// Whether these places are in a copy of an excerpt. The answer decides only whether they keep the tripwire.
    pub fn surround(&self, places: &Range<u64>, memory: &Memory) -> bool {
        let Some((mapped, _)) = memory.mappings.at(places.start) else { return false };
        let reach = 2 * BYTES as u64;
        let wide = places.start.saturating_sub(reach)..places.end + reach;
        let around = match memory.mappings.covers(&wide) {
            true => wide,
            false => wide.start.max(mapped.start)..wide.end.min(mapped.end),
        };
        let Ok(mut bytes) = memory.bytes(&around) else { return false };
        // A neighbour may be a real secret, whose value must decide nothing.
        let own = memory.labels().union(places.clone());
        for run in memory.labels().runs(around.clone()).iter().filter(|run| run.label != own) {
            let Range { start, end } = run.places();
            bytes[(start - around.start) as usize..(end - around.start) as usize].fill(0);
        }
        let is_here = |start: u64, length: u64| start < places.end && places.start < start + length;
        self.0.iter().any(|excerpt| {
            memmem::find_iter(&bytes, excerpt)
                .any(|at| is_here(around.start + at as u64, excerpt.len() as u64))
        })
    }
}

/// The first base64 digits, across line ends.
fn digits<'a>(text: impl Iterator<Item = &'a u8>) -> Vec<u8> {
    let text = text.copied().filter(|byte| !byte.is_ascii_whitespace());
    text.take_while(|byte| byte.is_ascii_alphanumeric() || b"+/".contains(byte)).take(DIGITS).collect()
}
