//! Searches compressed files and archives for private keys, and for copies of other secrets.
//!
//! `format` knows them by their first bytes, `embedded` among other bytes, and `stream` in a FIFO, which is safe in any
//! process. `search` runs decoders on any amount of untrusted data, so it belongs in a process that has no privilege, has
//! limits on its time and memory, and may crash.

#![forbid(unsafe_code)]

mod brotli;
mod cpio;
mod embedded;
mod format;
mod frames;
mod search;
mod stream;

pub use self::embedded::{has_embedded, is_binary, may_be_packed};
pub use self::format::{Format, HEAD, is_brotli_name};
pub use self::search::{Sought, search};
pub use self::stream::{begins_stream, starts_in_stream};

/// The most that one file may unpack to, counting every layer.
pub const MOST_BYTES: u64 = 1 << 30;
/// The most formats inside one another. A `.tar.gz` has two.
pub const MOST_LAYERS: usize = 8;
/// The most processor time for one file.
pub const MOST_SECONDS: u64 = 60;
/// The most memory for one file.
pub const MOST_MEMORY: u64 = 512 << 20;

/// Why a file is not shown to be free of secrets. The number is the searching process's exit status.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr, thiserror::Error)]
#[repr(i32)]
pub enum Finding {
    #[error("it holds a private key")]
    Key = 10,
    #[error("it holds a copy of a secret file")]
    Copy,
    #[error("it is damaged or unfinished, or holds an archive that is")]
    Damaged,
    #[error("it is encrypted, or packed by a method that Spry lacks")]
    Unsupported,
    #[error("it unpacks to more than {} GiB", MOST_BYTES >> 30)]
    TooLarge,
    #[error("it has more than {MOST_LAYERS} layers of packing")]
    TooDeep,
    #[error("it takes more than {MOST_SECONDS} seconds or {} MiB of memory to unpack", MOST_MEMORY >> 20)]
    TooCostly,
}

impl From<std::io::Error> for Finding {
    fn from(error: std::io::Error) -> Self {
        match error.kind() {
            std::io::ErrorKind::OutOfMemory => Self::TooCostly,
            std::io::ErrorKind::Unsupported => Self::Unsupported,
            _ => Self::Damaged,
        }
    }
}
