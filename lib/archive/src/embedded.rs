//! Knows packed data that is among other bytes, as in a self-extracting script, a disk image, a PDF or cloud-init's YAML.
//!
//! Any file is looked through for these, so each signature is long enough not to turn up in gigabytes of noise.

use std::sync::LazyLock;

use aho_corasick::{AhoCorasick, MatchKind};
use keyfile::{base64_run, decode_base64};
use memchr::memmem;

use crate::Format;

#[derive(Clone, Copy)]
pub(crate) enum Embedded {
    Stream(Format),
    /// One member, since the archive's directory may be anywhere.
    ZipMember,
    Base64,
}

const RAW: [&[u8]; 9] = [
    b"\x1f\x8b\x08",
    b"BZh",
    b"\xfd7zXZ",
    b"LZIP",
    b"\x28\xb5\x2f\xfd",
    b"\x04\x22\x4d\x18",
    b"PK\x03\x04",
    b"7z\xbc\xaf",
    b"PACK\0",
];
/// gzip, bzip2, xz, Zstandard, zip and 7z, and gzip in base64 twice over, as Helm has it in a Kubernetes secret.
const IN_BASE64: [&[u8]; 7] = [b"H4sI", b"Qlpo", b"/Td6WFo", b"KLUv", b"UEsDB", b"N3q8ryc", b"SDRzSU"];
/// The type of an attachment's stream: ISO 32000, section 7.11.4.
const IN_PDF: &[u8] = b"/EmbeddedFile";
/// The longest that the rest of that stream's dictionary is taken to be.
const DICTIONARY: usize = 1 << 10;

static SIGNATURES: LazyLock<AhoCorasick> = LazyLock::new(|| {
    let patterns = RAW.iter().chain(&IN_BASE64).chain([&IN_PDF]);
    // Only a leftmost search uses vector instructions.
    AhoCorasick::builder().match_kind(MatchKind::LeftmostFirst).build(patterns).expect("the patterns are few")
});

/// Whether packed data starts in `bytes`. Nothing is unpacked.
pub fn has_embedded(bytes: &[u8]) -> bool {
    embedded(bytes).next().is_some()
}

/// Whether `bytes` could be from the middle of packed data, since they are binary or else all base64.
pub fn may_be_packed(bytes: &[u8]) -> bool {
    is_binary(bytes)
        || bytes.iter().all(|byte| byte.is_ascii_alphanumeric() || b"+/=\\ \t\r\n".contains(byte))
}

/// Whether `bytes` have a control character that text and terminals do without.
pub fn is_binary(bytes: &[u8]) -> bool {
    // With no early exit, each part is tested by vector instructions.
    let is_odd = |byte: &u8| (*byte < b' ') & !(7..=13).contains(byte) & (*byte != 0x1b);
    bytes.chunks(256).any(|part| part.iter().fold(false, |has, byte| has | is_odd(byte)))
}

/// Each kind of packed data that starts in `bytes`, with all that follows from there.
pub(crate) fn embedded(bytes: &[u8]) -> impl Iterator<Item = (Embedded, &[u8])> {
    SIGNATURES.find_iter(bytes).filter_map(|found| {
        let rest = &bytes[found.start()..];
        match &bytes[found.range()] {
            IN_PDF => attachment(rest).map(|stream| (Embedded::Stream(Format::Zlib), stream)),
            signature if RAW.contains(&signature) => raw(rest).map(|kind| (kind, rest)),
            _ => is_in_base64(rest).then_some((Embedded::Base64, rest)),
        }
    })
}

fn raw(bytes: &[u8]) -> Option<Embedded> {
    let format = Format::signed(bytes).filter(|format| format.is_certain(bytes))?;
    Some(if format == Format::Zip { Embedded::ZipMember } else { Embedded::Stream(format) })
}

fn is_in_base64(text: &[u8]) -> bool {
    let head = decode_base64(&base64_run(text, 32).0);
    raw(&head).or_else(|| raw(&decode_base64(&head))).is_some()
}

fn attachment(dictionary: &[u8]) -> Option<&[u8]> {
    let keyword = memmem::find(&dictionary[..dictionary.len().min(DICTIONARY)], b"stream")?;
    let stream = dictionary[keyword + "stream".len()..].trim_ascii_start();
    (Format::signed(stream) == Some(Format::Zlib)).then_some(stream)
}
