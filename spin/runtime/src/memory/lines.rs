//! Comparing one page with what it held, and the form in which the difference travels.
//!
//! A page is 64 lines of eight words. Each line knows when it last changed and in which words, and when it
//! changed before that. A copy that has seen all but the last change is sent those words, and any other the line.

use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
use std::ops::Range;

use prost::bytes::BytesMut;
use wire::delta::Page;

pub const LINE: usize = 64;
const LINES: usize = taint::layout::PAGE as usize / LINE;

/// Enough for the changes of a usual move.
const ROOM: usize = 32 << 10;

type Line = [u64; LINE / 8];
pub type Lines = [Line; LINES];

#[repr(C, align(64))]
pub struct Cached {
    lines: Lines,
    words: [u8; LINES],
    /// For each line, the epochs of its last two changes.
    dates: [[u64; 2]; LINES],
    /// The same for the whole page, and which lines its last change was in.
    page_dates: [u64; 2],
    latest_lines: u64,
}

impl Cached {
    /// Any of it may have changed at `epoch`.
    pub fn new(lines: &Lines, epoch: u64) -> Box<Self> {
        let dates = [epoch; 2];
        Box::new(Self {
            lines: *lines,
            words: [!0; _],
            dates: [dates; _],
            page_dates: dates,
            latest_lines: !0,
        })
    }

    /// A bit for each line that has changed. Waiting for memory is most of the work, so it also starts to fetch the
    /// two pages at `ahead`, which need not be valid.
    pub fn differing(&self, present: &Lines, ahead: [u64; 2]) -> u64 {
        let mut changed = 0;
        for (index, (old, new)) in self.lines.iter().zip(present).enumerate() {
            // SAFETY: a prefetch is only a hint, and every x86-64 CPU has it.
            ahead
                .into_iter()
                .for_each(|page| unsafe { _mm_prefetch((page as usize + index * LINE) as _, _MM_HINT_T0) });
            changed |=
                u64::from(old.iter().zip(new).fold(0, |all, (old, new)| all | old ^ new) != 0) << index;
        }
        changed
    }

    /// Takes the page's present contents, and says whether they are news.
    pub fn observe(&mut self, present: &Lines, epoch: u64, ahead: [u64; 2]) -> bool {
        let changed = self.differing(present, ahead);
        for index in members(changed) {
            // SAFETY: it is a reference. The kernel may be writing there, and the mask must match the copy.
            let (old, new) = (&mut self.lines[index], unsafe { std::ptr::read_volatile(&present[index]) });
            let words = differing(old, &new);
            *old = new;
            self.date(index, words, epoch);
        }
        self.date_page(changed, epoch);
        changed != 0
    }

    pub fn lines(&self) -> &Lines {
        &self.lines
    }

    pub fn apply(&mut self, change: &Page, epoch: u64) {
        merge(change, &mut self.lines);
        members(change.lines).zip(&change.words).for_each(|(index, &words)| self.date(index, words, epoch));
        self.date_page(change.lines, epoch);
    }

    fn date(&mut self, index: usize, words: u8, epoch: u64) {
        (self.dates[index], self.words[index]) = ([epoch, self.dates[index][0]], words);
    }

    fn date_page(&mut self, lines: u64, epoch: u64) {
        if lines != 0 {
            (self.page_dates, self.latest_lines) = ([epoch, self.page_dates[0]], lines);
        }
    }

    /// `room` lends the memory for the result.
    pub fn since(&self, address: u64, base: u64, room: &mut BytesMut) -> Page {
        if (self.page_dates[1]..self.page_dates[0]).contains(&base) {
            return select(address, &self.lines, self.latest_lines, |index| self.words[index], room);
        }
        let lines =
            (0..LINES).fold(0, |lines, index| lines | u64::from(self.dates[index][0] > base) << index);
        let words = |index: usize| if self.dates[index][1] > base { !0 } else { self.words[index] };
        select(address, &self.lines, lines, words, room)
    }
}

/// Where some lines of a page are.
pub fn places(page: u64, lines: &Range<usize>) -> Range<u64> {
    page + (lines.start * LINE) as u64..page + (lines.end * LINE) as u64
}

pub fn whole(address: u64, contents: &Lines, room: &mut BytesMut) -> Page {
    select(address, contents, !0, |_| !0, room)
}

/// Up to a page of bytes, as a change to zeroes.
pub fn pack(bytes: &[u8]) -> Page {
    let mut contents: Lines = [[0; _]; _];
    bytemuck::cast_slice_mut(&mut contents)[..bytes.len()].copy_from_slice(bytes);
    let words = |index: usize| differing(&contents[index], &[0; _]);
    let lines =
        (0..bytes.len().div_ceil(LINE)).fold(0, |lines, index| lines | u64::from(words(index) != 0) << index);
    select(0, &contents, lines, words, &mut BytesMut::with_capacity(LINES + size_of::<Lines>()))
}

/// Whether [`pack`] could have made this of so many bytes.
pub fn is_packed(change: &Page, length: usize) -> bool {
    let reach = u64::BITS - change.lines.leading_zeros();
    change.address == 0 && reach as usize <= length.div_ceil(LINE) && is_well_formed(change)
}

pub fn unpack<const N: usize>(change: &Page) -> [u8; N] {
    let mut contents: Lines = [[0; _]; _];
    merge(change, &mut contents);
    *bytemuck::cast_slice(&contents).first_chunk().expect("no more than a page")
}

fn differing(old: &Line, new: &Line) -> u8 {
    (0..new.len()).fold(0, |words, word| words | u8::from(old[word] != new[word]) << word)
}

fn select(
    address: u64,
    contents: &Lines,
    lines: u64,
    words: impl Fn(usize) -> u8,
    room: &mut BytesMut,
) -> Page {
    if room.capacity() < LINES + size_of::<Lines>() {
        *room = BytesMut::with_capacity(ROOM);
    }
    room.extend(members(lines).map(words));
    let (words, mut zeroed) = (room.split().freeze(), 0);
    for (index, &words) in members(lines).zip(&words) {
        let values = || members(words.into()).map(|word| contents[index][word]);
        if values().all(|value| value == 0) {
            zeroed |= 1 << index;
        } else {
            values().for_each(|value| room.extend_from_slice(&value.to_ne_bytes()));
        }
    }
    Page { address, lines, words, data: room.split().freeze(), zeroed }
}

pub fn is_well_formed(change: &Page) -> bool {
    let with_data =
        members(change.lines).zip(&change.words).filter(|(index, _)| change.zeroed >> index & 1 == 0);
    change.words.len() == change.lines.count_ones() as usize
        && change.zeroed & !change.lines == 0
        && change.data.len() == with_data.map(|(_, words)| 8 * words.count_ones() as usize).sum::<usize>()
}

pub fn merge(change: &Page, into: &mut Lines) {
    let mut data = change.data.as_chunks().0.iter();
    for (index, &words) in members(change.lines).zip(&change.words) {
        let (line, words) = (&mut into[index], members(words.into()));
        if change.zeroed >> index & 1 != 0 {
            words.for_each(|word| line[word] = 0);
        } else {
            words.zip(&mut data).for_each(|(word, &new)| line[word] = u64::from_ne_bytes(new));
        }
    }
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
    fn zeroes_take_no_room() {
        let (mut contents, room): (Lines, _) = ([[7; _]; _], &mut BytesMut::new());
        let (mut copy, mut cached) = (contents, Cached::new(&contents, 0));
        (contents[1], contents[2][3], contents[4][0], contents[4][1]) = ([0; _], 0, 0, 9);
        cached.observe(&contents, 1, [0; 2]);
        let change = cached.since(0, 0, room);
        assert_eq!((change.lines, change.zeroed, change.data.len()), (0b10110, 0b110, 16));
        merge(&change, &mut copy);
        assert!(is_well_formed(&change) && copy == contents);
        assert!(!is_well_formed(&Page { zeroed: 0b111, ..change.clone() }));
        assert!(!is_well_formed(&Page { zeroed: 0b10, ..change }));

        let bytes: [u8; 203] = std::array::from_fn(|index| u8::from(index % 101 == 0));
        assert_eq!((pack(&bytes).data.len(), unpack(&pack(&bytes))), (24, bytes));
    }

    #[test]
    fn a_copy_of_any_age_is_brought_up_to_date_and_the_newest_by_the_fewest_words() {
        let mut history: Vec<Lines> = vec![[[0; _]; _]];
        let (mut cached, mut relayed) = (Cached::new(&history[0], 0), Cached::new(&history[0], 0));
        for epoch in 1..200 {
            let mut present = history[epoch - 1];
            present[epoch * 7 % 5 * 13][epoch * 3 % 8] = epoch as u64;
            assert!(
                cached.observe(&present, epoch as u64, [0; 2])
                    && !cached.observe(&present, epoch as u64, [0; 2])
            );
            let latest = cached.since(0, epoch as u64 - 1, &mut BytesMut::new());
            assert_eq!(*latest.data, epoch.to_ne_bytes());
            relayed.apply(&latest, epoch as u64);
            for (base, mut copy) in history.iter().copied().enumerate() {
                let change = relayed.since(0, base as u64, &mut BytesMut::new());
                merge(&change, &mut copy);
                assert!(is_well_formed(&change) && copy == present);
            }
            history.push(present);
        }
    }
}
