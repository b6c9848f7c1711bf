//! Knows a compressed file or an archive by its signature.

use crate::{brotli, cpio};

/// How many of a file's first bytes [`Format::of`] needs.
pub const HEAD: usize = 265;

/// What is packed, or kept out of order, in a way that no decoder here undoes.
pub(crate) const UNSUPPORTED: [&[u8]; 19] = [
    b"Rar!\x1a\x07",
    b"\xed\xab\xee\xdb", // RPM
    b"\x1f\x9d\x90",     // compress
    b"\x89LZO\0",
    b"MSCF\0\0\0\0", // A cabinet
    b"MSWIM\0\0\0",
    b"xar!\0\x1c",
    b"LRZI\0",
    b"7kSt\xa0\x31\x83\xd3", // zpaq
    b"\xff\x06\0\0sNaPpY",
    b"PGDMP\x01",        // pg_dump's own format
    b"\x45\x3d\xcd\x28", // cramfs
    b"\x3a\xff\x26\xed", // Android's sparse image
    b"QFI\xfb",          // qcow
    b"KDMV",             // VMDK
    b"COWD\x01\0",       // VMDK, as ESXi has it
    b"conectix\0",       // VHD
    b"vhdxfile",
    b"<<< Oracle", // VDI
];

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
    /// RAR, an RPM package, SquashFS, a virtual disk or the like.
    Unsupported,
    Zlib,
    Lzma,
    Brotli,
    Cpio,
}

impl Format {
    /// Brotli has no signature, so it is known by the file's name or else by its header.
    pub fn of(head: &[u8], name: &[u8]) -> Option<Self> {
        if UNSUPPORTED.iter().any(|signature| head.starts_with(signature)) {
            return Some(Self::Unsupported);
        }
        let signed = Self::signed(head);
        match head.get(257..HEAD) {
            _ if signed.is_some_and(|format| !format.is_guess()) => signed,
            Some(b"ustar\x0000" | b"ustar  \0") => Some(Self::Tar),
            _ if is_brotli_name(name) && !head.is_empty() => Some(Self::Brotli),
            _ => signed.or_else(|| brotli::starts(head).then_some(Self::Brotli)),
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
            [b'h', b's', b'q', b's', _, _, _, 0, ..] => Self::Unsupported,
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

    /// Whether so much of the header that begins `bytes` is right that it is not there by chance.
    pub(crate) fn is_certain(self, bytes: &[u8]) -> bool {
        match self {
            // The flags, and the writer's effort and system: RFC 1952, section 2.3.1.
            Self::Gzip => matches!(bytes[3..], [..32, _, _, _, _, 0 | 2 | 4, ..20 | 255, ..]),
            // The version that is needed to unpack it.
            Self::Zip => matches!(bytes[4..], [..64, 0, ..]),
            // No dictionary, and no reserved bit: RFC 8878, section 3.1.1.1.1.
            Self::Zstd => matches!(bytes, [0x28, _, _, _, flags, ..] if flags & 0x1b == 0),
            // The version, and the size of a block.
            Self::Lz4 => matches!(bytes[4..], [0x40..0x80, 0x40 | 0x50 | 0x60 | 0x70, ..]),
            _ => matches!(self, Self::Bzip2 | Self::Xz | Self::Lzip | Self::SevenZip | Self::GitPack),
        }
    }
}

/// Whether a path's last name has Brotli's suffix, perhaps before those of a backup, as `app.js.br.old` does.
pub fn is_brotli_name(path: &[u8]) -> bool {
    let name = path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    let mut suffixes = name.split(|&byte| byte == b'.').skip(1);
    suffixes.any(|it| {
        matches!(it.split(|byte| !byte.is_ascii_alphabetic()).next(), Some(b"br" | b"tbr" | b"brotli"))
    })
}
