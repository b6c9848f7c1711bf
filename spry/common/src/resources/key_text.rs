//! The content of an open file that has a `format`, or is a stand-in.

use std::ops::Range;

use wire::keys;
use zeroize::Zeroizing;

/// The file as it was when opened. Reads come from here, so that bytes and labels cannot drift apart.
pub struct KeyText {
    pub bytes: Zeroizing<Vec<u8>>,
    pub secret: Vec<Range<usize>>,
    /// If this is a stand-in, its keys and status.
    pub stand_in: Option<keys::File>,
}

impl KeyText {
    pub fn of_stand_in(mut file: keys::File) -> Self {
        let tripwire = std::mem::take(&mut file.tripwire);
        let runs = tripwire.chunk_by(|one, next| one + 1 == *next);
        let secret = runs.map(|run| run[0] as usize..run[0] as usize + run.len()).collect();
        Self { bytes: std::mem::take(&mut file.content).into(), secret, stand_in: Some(file) }
    }

    /// Each read of a stand-in comes with these, since the descriptor may have been inherited.
    pub fn stand_in_keys(&self) -> Option<keys::File> {
        self.stand_in.as_ref().map(|file| keys::File { keys: file.keys.clone(), ..keys::File::default() })
    }

    pub fn stand_in_status(&self) -> Option<Vec<u8>> {
        self.stand_in.as_ref().map(|file| file.status.clone())
    }

    pub fn size(&self) -> i64 {
        self.bytes.len() as i64
    }

    /// Up to `length` bytes from `offset`, and which of those are secret.
    pub fn read(&self, offset: u64, length: usize) -> (Vec<u8>, Vec<Range<usize>>) {
        let start = self.bytes.len().min(offset as usize);
        let end = self.bytes.len().min(start + length);
        let clipped = self.secret.iter().map(|run| run.start.clamp(start, end)..run.end.clamp(start, end));
        (self.bytes[start..end].to_vec(), clipped.map(|run| run.start - start..run.end - start).collect())
    }
}
