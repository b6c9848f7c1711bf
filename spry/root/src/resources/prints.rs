//! Fingerprints one secret file: whole, by a sample, or by what has been added since the last time.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use fingerprint::{Fingerprint, START, is_binary};
use policy::{Format, Rule};
use rustix::fs::{self, Mode, OFlags};
use spry_common::Version;
use spry_common::resources::{read_up_to, with_data};

/// How many bytes are fingerprinted, in all. Samples that a rule asks for may have as many again.
pub const MOST_BYTES: u64 = 16 << 20;
/// After so many, fingerprints are lean.
const MOST_SPELT_OUT: u64 = 1 << 20;
/// What a file counts for at least, and what a piece of a sample does.
const LEAST_BYTES: u64 = 128;
const PIECE: u64 = 48;
/// How much of a file is read to tell its kind. A longer text is not fingerprinted again when it grows.
const HEAD: u64 = 2 * START as u64;

pub struct Print {
    pub whole: Arc<Fingerprint>,
    /// What is stored of that for the next Spry.
    pub sample: Fingerprint,
    /// It is the last one, with pieces added.
    pub has_grown: bool,
    /// How many bytes it counts for.
    pub bytes: u64,
    reading: Reading,
    /// Absent while a write could leave it as it is.
    version: Option<Version>,
    /// Of a long text: whether it is lean, and the length and hash of its whole lines.
    lines: Option<(bool, usize, u64)>,
}

/// What a rule says of its files' fingerprints.
#[derive(PartialEq)]
pub struct Reading {
    format: Format,
    fields: Vec<String>,
    is_writable: bool,
    pub is_sampled: bool,
}

/// How many bytes other files have used, and how many pieces a sample may have.
#[derive(Clone, Copy)]
pub struct Room {
    pub used: u64,
    pub pieces: usize,
}

pub enum Failure {
    Unreadable,
    NoRoom,
}

impl Reading {
    pub fn of(rule: &Rule) -> Self {
        let Rule { format, write: is_writable, sample_for_copies: is_sampled, .. } = *rule;
        Self { format, fields: rule.fields.clone(), is_writable, is_sampled }
    }
}

impl Print {
    pub fn is_of(&self, reading: &Reading, version: Version, room: Room) -> bool {
        let fits = reading.is_sampled || room.used + self.bytes <= MOST_BYTES;
        (&self.reading, self.version) == (reading, Some(version)) && fits
    }

    pub fn of(
        name: &Path,
        reading: Reading,
        version: Version,
        room: Room,
        last: Option<&Self>,
    ) -> Result<Self, Failure> {
        let is_settled = version.time_to_settle().is_zero();
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let file = fs::open(name, flags, Mode::empty()).or(Err(Failure::Unreadable))?;
        let start = start_of_text(&file, version.size).filter(|_| !reading.is_writable).unwrap_or(0);
        let size = version.size - start;
        let part = |offset, length| read_up_to(&file, start + offset, length).unwrap_or_default();
        let (head, of_sample) = (part(0, size.min(HEAD) as usize), room.pieces as u64 * PIECE);
        let is_sampled = size > of_sample && (reading.is_sampled || is_binary(&head));
        let bytes = if is_sampled { of_sample } else { size };
        let bytes = if reading.is_writable { 0 } else { bytes }.max(LEAST_BYTES);
        let (mut lines, mut has_grown) = (None, false);
        let whole = match room.used + bytes {
            total if total > MOST_BYTES && !reading.is_sampled => return Err(Failure::NoRoom),
            // A visitor that chose the pieces could spell out a file that it may not read, such as a stray key, from the refusals.
            total if reading.is_writable || total > 2 * MOST_BYTES => Fingerprint::of_start(&head),
            _ if is_sampled => Fingerprint::of_sample(&head, size, room.pieces, part),
            total => {
                let (text, is_lean) = (part(0, size as usize), total > MOST_SPELT_OUT);
                let up_to = |end| {
                    Some((
                        is_lean,
                        end,
                        BuildHasherDefault::<DefaultHasher>::new().hash_one(text.get(..end)?),
                    ))
                };
                if size > HEAD && matches!(reading.format, Format::Raw | Format::Lines) && !is_binary(&head) {
                    lines = text.iter().rposition(|&byte| byte == b'\n').and_then(up_to);
                }
                let intact =
                    last.and_then(|it| Some((it, it.lines?))).filter(|(_, old)| up_to(old.1) == Some(*old));
                has_grown = lines.is_some() && intact.is_some();
                match intact.filter(|_| has_grown) {
                    Some((last, (_, end, _))) => last.whole.with_lines(&text[end..]),
                    None if is_lean => Fingerprint::lean(&text, reading.format.into(), &reading.fields),
                    None => Fingerprint::of(&text, reading.format.into(), &reading.fields),
                }
            }
        };
        let (sample, version) = (whole.thinned(room.pieces), is_settled.then_some(version));
        Ok(Self { whole: whole.into(), sample, has_grown, bytes, reading, version, lines })
    }
}

/// Where a file's text starts, if zeroes come first, as they do in a log that was emptied under its writer.
fn start_of_text(file: &OwnedFd, size: u64) -> Option<u64> {
    let data = with_data(file, 0..size, 1).next()?;
    let head = read_up_to(file, data, (size - data).min(HEAD) as usize).ok()?;
    let zeroes = head.iter().position(|&byte| byte != 0)?;
    (head.len() - zeroes > LEAST_BYTES as usize && !is_binary(&head[zeroes..]))
        .then_some(data + zeroes as u64)
}
