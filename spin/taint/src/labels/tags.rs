//! Where labelled values came from, for `spin --study`. No decision about a secret depends on a tag.
//!
//! A tag means something only while its place is labelled. Translated code keeps no tags, so while they are on,
//! every instruction that meets a label is stepped.

use rustc_hash::FxHashMap;
use std::ops::Range;

/// What is computed from several tagged values gets the least of their tags.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tag {
    /// The runtime has given it this number, which then stays with all that is computed from it.
    Named(usize),
    /// It was computed, or first copied from the secret, at this [time](Tags::now).
    Fresh(u64),
}

#[derive(Default)]
pub struct Tags {
    by_place: FxHashMap<u64, Tag>,
    /// The runtime's clock, which need only tell one call from another.
    pub now: u64,
}

impl Tags {
    pub fn get(&self, place: u64) -> Option<Tag> {
        self.by_place.get(&place).copied()
    }

    pub fn set(&mut self, places: Range<u64>, tag: Tag) {
        self.by_place.extend(places.map(|place| (place, tag)));
    }

    pub fn clear(&mut self, places: Range<u64>) {
        self.by_place.retain(|place, _| !places.contains(place));
    }

    /// Keeps just the tags of these places, each stretch at a new start.
    pub fn relocate(&mut self, moves: &[(Range<u64>, u64)]) {
        let old = std::mem::take(&mut self.by_place);
        for (from, to) in moves {
            let tagged = from.clone().zip(*to..).filter_map(|(from, to)| Some((to, *old.get(&from)?)));
            self.by_place.extend(tagged);
        }
    }

    /// The tag of what is computed from these places.
    pub(crate) fn computed(&self, places: impl Iterator<Item = u64>) -> Tag {
        let named = places.filter_map(|place| self.get(place)).filter(|tag| matches!(tag, Tag::Named(_)));
        named.min().unwrap_or(Tag::Fresh(self.now))
    }
}
