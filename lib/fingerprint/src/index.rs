//! Looks for the pieces of many secret files in one pass.

use std::collections::{HashMap, HashSet};

use crate::print::{ANCHOR_BITS, Fingerprint, anchor, hash, squeezed};

/// The table of anchors has this many entries for each that is used, so that few bytes get further than it.
const SPARSENESS: usize = 16;
const SMALLEST_TABLE: usize = 1 << 11;

pub struct Index {
    /// By the first bits of an anchor, a bit for each length that a piece with that anchor has.
    lengths: Vec<u64>,
    /// A bit for each whole anchor, which spares most of the rest a hash.
    anchors: Vec<u64>,
    /// By hash: the file, the piece and its weight.
    pieces: HashMap<u64, Vec<(usize, u32, u32)>>,
    /// By size, the hashes of whole files.
    wholes: HashMap<usize, HashMap<u64, usize>>,
    enough: Vec<usize>,
}

impl Index {
    pub fn new<'a>(files: impl Iterator<Item = &'a Fingerprint> + Clone) -> Self {
        let count: usize = files.clone().map(Fingerprint::size).sum();
        let size = (count * SPARSENESS).next_power_of_two().clamp(SMALLEST_TABLE, 1 << ANCHOR_BITS);
        let (pieces, wholes, enough) = Default::default();
        let mut index = Self {
            lengths: vec![0; size],
            anchors: vec![0; (1 << ANCHOR_BITS) / 64],
            pieces,
            wholes,
            enough,
        };
        for (number, file) in files.enumerate() {
            index.enough.push(file.enough);
            if let Some((size, hash)) = file.whole {
                index.wholes.entry(size).or_default().insert(hash, number);
            }
            for it in &file.spellings {
                let slot = (it.anchor >> index.shift()) as usize;
                index.lengths[slot] |= 1 << (it.length - 1);
                index.anchors[it.anchor as usize / 64] |= 1 << (it.anchor % 64);
                index.pieces.entry(it.hash).or_default().push((number, it.piece, it.weight));
            }
        }
        index
    }

    fn shift(&self) -> u32 {
        ANCHOR_BITS - self.lengths.len().ilog2()
    }

    /// The number of a file of which `bytes` hold a copy. The time that this takes depends on the secrets.
    pub fn find(&self, bytes: &[u8]) -> Option<usize> {
        let whole = bytes.trim_ascii();
        let same = self.wholes.get(&whole.len()).and_then(|hashes| hashes.get(&hash(whole)));
        if same.is_some() || self.pieces.is_empty() {
            return same.copied();
        }
        let (text, shift) = (squeezed(bytes), self.shift());
        let (mut met, mut seen, mut weights) = (HashSet::new(), HashSet::new(), HashMap::new());
        for (at, first) in text.array_windows().enumerate() {
            let anchor = anchor(first) as usize;
            let mut lengths = self.lengths[anchor >> shift];
            while lengths != 0 && self.anchors[anchor / 64] & 1 << (anchor % 64) != 0 {
                let candidate = text.get(at..=at + lengths.trailing_zeros() as usize);
                lengths &= lengths - 1;
                // Thousands of files may have a piece that the bytes have thousands of times.
                let holders =
                    candidate.map(hash).and_then(|it| self.pieces.get(&it).filter(|_| met.insert(it)));
                for &(file, piece, weight) in holders.into_iter().flatten() {
                    let total = weights.entry(file).or_insert(0);
                    *total += if seen.insert((file, piece)) { weight as usize } else { 0 };
                    if *total >= self.enough[file] {
                        return Some(file);
                    }
                }
            }
        }
        None
    }
}
