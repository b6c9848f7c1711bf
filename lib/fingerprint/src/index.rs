//! Looks for the pieces of many secret files in one pass.

use std::collections::{HashMap, HashSet};

use rustc_hash::FxHashMap;

use crate::print::{ANCHOR_BITS, Fingerprint, Spelling, anchor, hash, squeezed, start};
use crate::rarity::EXCERPT;
use crate::{encodings, passwords};

/// The table of anchors has this many entries for each that is used, so that few bytes get further than it.
const SPARSENESS: usize = 16;
const SMALLEST_TABLE: usize = 1 << 11;
/// An excerpt is a run of one file's pieces, with no longer gap than this, which short lines could fill.
const GAP: usize = 24;

pub struct Index {
    /// By the first bits of an anchor, a bit for each length that a piece with that anchor has.
    lengths: Vec<u64>,
    /// A bit for each whole anchor, which spares most of the rest a hash.
    anchors: Vec<u64>,
    /// By a piece's hash, the last of its holders.
    pieces: FxHashMap<u64, u32>,
    holders: Vec<Holder>,
    /// By size, the hashes of whole files.
    wholes: HashMap<usize, HashMap<u64, usize>>,
    words: HashMap<u64, usize>,
    enough: Vec<usize>,
    has_lean: bool,
}

/// A file that has a piece, and what that counts for there.
struct Holder {
    file: u32,
    piece: u32,
    weight: u32,
    rarity: u8,
    /// The one before it with the same piece, if that number is in range.
    previous: u32,
}

/// What has been found of one file.
#[derive(Default)]
struct Tally {
    weight: usize,
    /// The rarity of the latest run, and where that ends.
    run: usize,
    end: usize,
}

impl Index {
    pub fn new<'a>(files: impl Iterator<Item = &'a Fingerprint> + Clone) -> Self {
        let count: usize = files.clone().map(Fingerprint::size).sum();
        let size = (count * SPARSENESS).next_power_of_two().clamp(SMALLEST_TABLE, 1 << ANCHOR_BITS);
        let (wholes, words, enough) = Default::default();
        let mut index = Self {
            lengths: vec![0; size],
            anchors: vec![0; (1 << ANCHOR_BITS) / 64],
            pieces: FxHashMap::with_capacity_and_hasher(count, Default::default()),
            holders: Vec::with_capacity(count),
            wholes,
            words,
            enough,
            has_lean: false,
        };
        for (number, file) in files.enumerate() {
            index.enough.push(file.enough);
            if let Some((size, hash)) = file.whole {
                index.wholes.entry(size).or_default().insert(hash, number);
            }
            index.add(number, file, None);
        }
        index
    }

    /// Takes in the pieces that a file has [gained](Fingerprint::with_lines) since it was as `before`.
    pub fn add(&mut self, number: usize, file: &Fingerprint, before: Option<&Fingerprint>) {
        let (words, spellings) = before.map_or((0, 0), |it| (it.words.len(), it.spellings.len()));
        self.has_lean |= file.is_lean();
        self.words.extend(file.words[words..].iter().map(|&word| (word, number)));
        for &Spelling { anchor, length, hash, piece, weight, rarity } in &file.spellings[spellings..] {
            let slot = (anchor >> self.shift()) as usize;
            self.lengths[slot] |= 1 << (length - 1);
            self.anchors[anchor as usize / 64] |= 1 << (anchor % 64);
            let previous = self.pieces.insert(hash, self.holders.len() as u32).unwrap_or(u32::MAX);
            self.holders.push(Holder { file: number as u32, piece, weight, rarity, previous });
        }
    }

    fn shift(&self) -> u32 {
        ANCHOR_BITS - self.lengths.len().ilog2()
    }

    /// The number of a file of which `bytes` hold a copy. The time that this takes depends on the secrets.
    pub fn find(&self, bytes: &[u8]) -> Option<usize> {
        let search = |bytes: &[u8]| {
            self.find_same(bytes).or_else(|| self.find_word(bytes)).or_else(|| self.find_pieces(bytes))
        };
        let search = |bytes: &[u8]| {
            search(bytes).or_else(|| search(&self.has_lean.then(|| encodings::respelt(bytes))?))
        };
        search(bytes)
            .or_else(|| search(&encodings::decoded(bytes)))
            .or_else(|| search(&encodings::in_utf8(bytes)?))
    }

    /// The number of a file that has just these bytes, or begins as they do if it is long.
    pub fn find_same(&self, bytes: &[u8]) -> Option<usize> {
        let whole = start(bytes);
        self.wholes.get(&whole.len())?.get(&hash(whole)).copied()
    }

    fn find_word(&self, bytes: &[u8]) -> Option<usize> {
        if self.words.is_empty() {
            return None;
        }
        passwords::find_map(bytes, |word| self.words.get(&hash(word)).copied())
    }

    fn find_pieces(&self, bytes: &[u8]) -> Option<usize> {
        if self.pieces.is_empty() {
            return None;
        }
        let (text, shift) = (squeezed(bytes), self.shift());
        let (mut met, mut seen, mut tallies) = (HashSet::new(), HashSet::new(), HashMap::<_, Tally>::new());
        for (at, first) in text.array_windows().enumerate() {
            let anchor = anchor(first) as usize;
            let mut lengths = self.lengths[anchor >> shift];
            while lengths != 0 && self.anchors[anchor / 64] & 1 << (anchor % 64) != 0 {
                let end = at + lengths.trailing_zeros() as usize + 1;
                lengths &= lengths - 1;
                // Thousands of files may have a piece that the bytes have thousands of times.
                let last = text
                    .get(at..end)
                    .map(hash)
                    .and_then(|it| self.pieces.get(&it).filter(|_| met.insert(it)));
                let holder = |number: u32| self.holders.get(number as usize);
                let holders =
                    std::iter::successors(last.and_then(|&it| holder(it)), |it| holder(it.previous));
                for &Holder { file, weight, rarity, .. } in
                    holders.filter(|it| seen.insert((it.file, it.piece)))
                {
                    let file = file as usize;
                    let tally = tallies.entry(file).or_default();
                    tally.weight += weight as usize;
                    // Pieces that overlap are parts of lines that begin alike.
                    if at >= tally.end {
                        tally.run = usize::from(rarity) + if at <= tally.end + GAP { tally.run } else { 0 };
                        tally.end = end;
                    }
                    if tally.weight >= self.enough[file] || tally.run >= EXCERPT {
                        return Some(file);
                    }
                }
            }
        }
        None
    }
}
