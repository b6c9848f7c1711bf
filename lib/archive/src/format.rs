//! Knows a compressed file or an archive by its signature.

use crate::cpio;

/// How many of a file's first bytes [`Format::of`] needs.
pub const HEAD: usize = 265;
/// The longest signature that begins at a file's first byte.
const LONGEST_SIGNATURE: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Gzip,
    Bzip2,
    Xz,
    Lzip,
    Zstd,
    Lz4,
    Zip,
    SevenZip,
    Tar,
    Ar,
    GitPack,
    /// RAR, `compress`, `lzop`, a cabinet, an RPM package or SquashFS.
    Unsupported,
    Zlib,
    Lzma,
    Brotli,
    Cpio,
}

impl Format {
    /// Brotli has no signature, so it is known by the file's name.
    pub fn of(head: &[u8], name: &[u8]) -> Option<Self> {
        let signed = Self::signed(head);
        match head.get(257..HEAD) {
            _ if signed.is_some_and(|format| !format.is_guess()) => signed,
            Some(b"ustar\x0000" | b"ustar  \0") => Some(Self::Tar),
            _ if name.ends_with(b".br") && !head.is_empty() => Some(Self::Brotli),
            _ => signed,
        }
    }

    pub(crate) fn signed(head: &[u8]) -> Option<Self> {
        Some(match head {
            [0x1f, 0x8b, 8, ..] => Self::Gzip,
            [b'B', b'Z', b'h', b'1'..=b'9', b'1', b'A', b'Y', b'&', b'S', b'Y', ..] => Self::Bzip2,
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Self::Xz,
            [b'L', b'Z', b'I', b'P', 1, ..] => Self::Lzip,
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Self::Zstd,
            [4, 0x22, 0x4d, 0x18, ..] | [2, 0x21, 0x4c, 0x18, ..] => Self::Lz4,
            [b'P', b'K', 3, 4, ..] | [b'P', b'K', 7 | b'0', 8 | b'0', b'P', b'K', 3, 4, ..] => Self::Zip,
            [b'7', b'z', 0xbc, 0xaf, 0x27, 0x1c, ..] => Self::SevenZip,
            [b'!', b'<', b'a', b'r', b'c', b'h', b'>', b'\n', ..] => Self::Ar,
            [b'P', b'A', b'C', b'K', 0, 0, 0, 2 | 3, ..] => Self::GitPack,
            [b'R', b'a', b'r', b'!', 0x1a, 7, ..]
            | [0xed, 0xab, 0xee, 0xdb, ..]
            | [b'h', b's', b'q', b's', _, _, _, 0, ..]
            | [0x1f, 0x9d, 0x90, ..]
            | [0x89, b'L', b'Z', b'O', 0, ..]
            | [b'M', b'S', b'C', b'F', 0, 0, 0, 0, ..] => Self::Unsupported,
            [0x78, 1 | 0x5e | 0x9c | 0xda, ..] => Self::Zlib,
            [0x5d, 0, 0, ..] => Self::Lzma,
            [0xc7 | b'0', ..] if cpio::layout(head).is_some() => Self::Cpio,
            _ => return None,
        })
    }

    /// Whether ordinary files often look like this, so that one which does not unpack is no cause for refusal.
    pub(crate) fn is_guess(self) -> bool {
        matches!(self, Self::Zlib | Self::Lzma | Self::Brotli | Self::Cpio)
    }
}

/// Whether compressed data starts in the latest read from a stream, which is `window` from `latest` on.
///
/// A short signature counts only where a read begins, since elsewhere it would turn up by chance.
pub fn starts_in_stream(window: &[u8], latest: usize) -> bool {
    (latest.saturating_sub(LONGEST_SIGNATURE)..window.len()).any(|at| match Format::signed(&window[at..]) {
        None | Some(Format::Ar) => false,
        Some(format) if at <= latest => !format.is_guess(),
        // The flags, and the writer's effort and system: RFC 1952, section 2.3.1.
        Some(Format::Gzip) => matches!(window[at + 3..], [..32, _, _, _, _, 0 | 2 | 4, ..20 | 255, ..]),
        // The version that is needed to unpack it.
        Some(Format::Zip) => matches!(window[at + 4..], [..64, 0, ..]),
        Some(format) => matches!(format, Format::Bzip2 | Format::Xz | Format::SevenZip),
    })
}
