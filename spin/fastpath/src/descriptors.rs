//! The descriptors that are not simply the kernel's. Threads share the set, since one may use what another has opened.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::BloomFilter;

const WORDS: usize = 64;

static SPECIAL: [AtomicU64; WORDS] = [const { AtomicU64::new(0) }; WORDS];

/// A descriptor that is in both the old set and the new is never missing meanwhile.
pub fn set_special(descriptors: impl Iterator<Item = u64>) {
    let BloomFilter::<WORDS>(words) = descriptors.collect();
    let changed = SPECIAL.iter().zip(words).filter(|(old, new)| old.load(Relaxed) != *new);
    changed.for_each(|(old, new)| old.store(new, Relaxed));
}

pub(crate) fn may_be_special(descriptor: u64) -> bool {
    SPECIAL[(descriptor / 64) as usize % WORDS].load(Relaxed) >> (descriptor % 64) & 1 != 0
}
