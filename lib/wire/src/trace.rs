//! What all that write or read a trace agree on. `docs/reference.md` lists its events.

use std::os::fd::BorrowedFd;

use rustix::fs::FileType;
use rustix::process::{Resource, getrlimit};

/// Raised whenever a field changes meaning. Each `start` event has it.
pub const VERSION: u32 = 1;

/// With its line end.
pub const LONGEST_LINE: usize = 64 << 10;

/// The most that a twin sends its Spry at once.
pub const LARGEST_BATCH: usize = 8 * LONGEST_LINE;

/// Nothing is added to a file of this size.
pub const LARGEST_FILE: u64 = 1 << 30;

/// Follows the lines that fill a file.
const FULL: &[u8] = b"{\"event\":\"full\"}\n";

/// Adds whole lines to a trace, in one write, since several processes share it.
pub fn append(file: BorrowedFd, lines: &[u8]) {
    match size(file) {
        Some(LARGEST_FILE..) => {}
        Some(size) if size + lines.len() as u64 >= LARGEST_FILE => {
            write_at_end(file, Some(size), &[lines, FULL].concat())
        }
        size => write_at_end(file, size, lines),
    }
}

/// Writes, unless the limit on file sizes forbids it: SIGXFSZ would end the process.
pub fn write_within_limit(file: BorrowedFd, bytes: &[u8]) {
    write_at_end(file, size(file), bytes);
}

fn write_at_end(file: BorrowedFd, size: Option<u64>, bytes: &[u8]) {
    let limit = getrlimit(Resource::Fsize).current;
    if size.zip(limit).is_none_or(|(size, limit)| size + bytes.len() as u64 <= limit) {
        let _ = rustix::io::write(file, bytes);
    }
}

/// A pipe or a terminal has none.
fn size(file: BorrowedFd) -> Option<u64> {
    let stat = rustix::fs::fstat(file).ok()?;
    FileType::from_raw_mode(stat.st_mode).is_file().then_some(stat.st_size as u64)
}
