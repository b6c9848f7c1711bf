//! A set of numbers that may seem to have more than it was given.

#[derive(Clone)]
pub struct Sieve<const WORDS: usize>([u64; WORDS]);

impl<const WORDS: usize> Sieve<WORDS> {
    pub fn may_have(&self, number: u64) -> bool {
        self.0[(number / 64) as usize % WORDS] >> (number % 64) & 1 != 0
    }
}

impl<const WORDS: usize> Default for Sieve<WORDS> {
    fn default() -> Self {
        Self([0; WORDS])
    }
}

impl<const WORDS: usize> FromIterator<u64> for Sieve<WORDS> {
    fn from_iter<I: IntoIterator<Item = u64>>(numbers: I) -> Self {
        let mut sieve = Self::default();
        numbers.into_iter().for_each(|number| sieve.0[(number / 64) as usize % WORDS] |= 1 << (number % 64));
        sieve
    }
}
