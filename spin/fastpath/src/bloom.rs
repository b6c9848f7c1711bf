//! A set of numbers that may seem to have more than it was given.

#[derive(Clone)]
pub struct BloomFilter<const WORDS: usize>(pub(crate) [u64; WORDS]);

impl<const WORDS: usize> BloomFilter<WORDS> {
    pub fn may_have(&self, number: u64) -> bool {
        self.0[(number / 64) as usize % WORDS] >> (number % 64) & 1 != 0
    }
}

impl<const WORDS: usize> Default for BloomFilter<WORDS> {
    fn default() -> Self {
        Self([0; WORDS])
    }
}

impl<const WORDS: usize> FromIterator<u64> for BloomFilter<WORDS> {
    fn from_iter<I: IntoIterator<Item = u64>>(numbers: I) -> Self {
        let mut filter = Self::default();
        numbers.into_iter().for_each(|number| filter.0[(number / 64) as usize % WORDS] |= 1 << (number % 64));
        filter
    }
}
