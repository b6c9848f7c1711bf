//! Comparing one page with what it held, and the form in which the difference travels.
//!
//! A page is 64 lines of eight words. Each line knows when it last changed and in which words, and when it
//! changed before that. A copy that has seen all but the last change is sent those words, and any other the line.

use std::ops::Range;

use wire::delta::Page;

pub const LINE: usize = 64;
const LINES: usize = taint::layout::PAGE as usize / LINE;

type Line = [u64; LINE / 8];
pub type Lines = [Line; LINES];

pub struct Cached {
    lines: Lines,
    latest: [u64; LINES],
    earlier: [u64; LINES],
    words: [u8; LINES],
}

impl Cached {
    /// Any of it may have changed at `epoch`.
    pub fn new(lines: &Lines, epoch: u64) -> Box<Self> {
        Box::new(Self { lines: *lines, latest: [epoch; _], earlier: [epoch; _], words: [!0; _] })
    }

    /// Takes the page's present contents, and says whether they are news.
    pub fn observe(&mut self, present: &Lines, epoch: u64) -> bool {
        let mut changed = false;
        for (index, new) in present.iter().enumerate() {
            let old = &mut self.lines[index];
            if old.iter().zip(new).fold(0, |difference, (old, new)| difference | old ^ new) != 0 {
                // SAFETY: it is a reference. The kernel may be writing there, and the mask must match the copy.
                let new = &unsafe { std::ptr::read_volatile(new) };
                let words =
                    (0..new.len()).fold(0, |words, word| words | u8::from(old[word] != new[word]) << word);
                (*old, changed) = (*new, true);
                self.date(index, words, epoch);
            }
        }
        changed
    }

    pub fn apply(&mut self, change: &Page, epoch: u64) {
        merge(change, &mut self.lines);
        members(change.lines).zip(&change.words).for_each(|(index, &words)| self.date(index, words, epoch));
    }

    fn date(&mut self, index: usize, words: u8, epoch: u64) {
        self.earlier[index] = std::mem::replace(&mut self.latest[index], epoch);
        self.words[index] = words;
    }

    pub fn since(&self, address: u64, base: u64) -> Page {
        let lines = (0..LINES).fold(0, |lines, index| lines | u64::from(self.latest[index] > base) << index);
        let words = |index: usize| if self.earlier[index] > base { !0 } else { self.words[index] };
        select(address, &self.lines, lines, members(lines).map(words).collect())
    }
}

pub fn whole(address: u64, contents: &Lines) -> Page {
    Page { address, lines: !0, words: vec![!0; LINES], data: bytemuck::cast_slice(contents).to_vec() }
}

pub fn select(address: u64, contents: &Lines, lines: u64, words: Vec<u8>) -> Page {
    let mut data = Vec::with_capacity(size(&words));
    for (index, &words) in members(lines).zip(&words) {
        members(words.into()).for_each(|word| data.extend_from_slice(&contents[index][word].to_ne_bytes()));
    }
    Page { address, lines, words, data }
}

pub fn is_well_formed(change: &Page) -> bool {
    change.words.len() == change.lines.count_ones() as usize && change.data.len() == size(&change.words)
}

pub fn merge(change: &Page, into: &mut Lines) {
    let mut data = change.data.as_chunks().0.iter();
    for (index, &words) in members(change.lines).zip(&change.words) {
        members(words.into())
            .zip(&mut data)
            .for_each(|(word, &new)| into[index][word] = u64::from_ne_bytes(new));
    }
}

fn size(words: &[u8]) -> usize {
    words.iter().map(|words| 8 * words.count_ones() as usize).sum()
}

/// The positions of the set bits.
fn members(mut bits: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let position = (bits != 0).then(|| bits.trailing_zeros())?;
        bits &= bits - 1;
        Some(position as usize)
    })
}

/// The stretches of set bits.
pub fn runs(mut bits: u64) -> impl Iterator<Item = Range<usize>> {
    std::iter::from_fn(move || {
        let start = (bits != 0).then(|| bits.trailing_zeros())?;
        let end = start + (bits >> start).trailing_ones();
        bits &= u64::MAX.checked_shl(end).unwrap_or(0);
        Some(start as usize..end as usize)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_of_any_age_is_brought_up_to_date_and_the_newest_by_the_fewest_words() {
        let mut history: Vec<Lines> = vec![[[0; _]; _]];
        let (mut cached, mut relayed) = (Cached::new(&history[0], 0), Cached::new(&history[0], 0));
        for epoch in 1..200 {
            let mut present = history[epoch - 1];
            present[epoch * 7 % 5 * 13][epoch * 3 % 8] = epoch as u64;
            assert!(cached.observe(&present, epoch as u64) && !cached.observe(&present, epoch as u64));
            let latest = cached.since(0, epoch as u64 - 1);
            assert_eq!(latest.data, epoch.to_ne_bytes());
            relayed.apply(&latest, epoch as u64);
            for (base, mut copy) in history.iter().copied().enumerate() {
                let change = relayed.since(0, base as u64);
                merge(&change, &mut copy);
                assert!(is_well_formed(&change) && copy == present);
            }
            history.push(present);
        }
    }
}
