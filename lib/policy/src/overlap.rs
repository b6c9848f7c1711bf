//! Comparing two patterns by what they match.

/// How two sets of resources meet: whether anything is in both, in the left alone, in the right alone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Overlap {
    pub both: bool,
    pub only_left: bool,
    pub only_right: bool,
}

impl Overlap {
    pub const DISJOINT: Self = Self { both: false, only_left: true, only_right: true };

    pub fn note(&mut self, in_left: bool, in_right: bool) {
        self.both |= in_left && in_right;
        self.only_left |= in_left && !in_right;
        self.only_right |= in_right && !in_left;
    }
}
