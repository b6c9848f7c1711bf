//! The keys that a program can make of a credential. Each depends on all of it, so none helps to guess a part.

use base64::Engine;
use base64::alphabet::STANDARD;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use wire::keys::{Encoding, Spelling};
use zeroize::Zeroizing;

pub(crate) const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
/// Shorter text is not taken for an encoding, so that a password's mask says nothing of its alphabet.
pub(crate) const SHORTEST_ENCODED: usize = 16;
const LONGEST_MARGIN: usize = 256;

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &STANDARD,
    GeneralPurposeConfig::new()
        .with_decode_allow_trailing_bits(true)
        .with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

pub(crate) fn is_text(bytes: &[u8]) -> bool {
    str::from_utf8(bytes).is_ok() && bytes.iter().all(|it| it.is_ascii_whitespace() || !it.is_ascii_control())
}

/// Any byte order mark and white space, what they surround, and the white space after that.
pub fn split_margins(text: &[u8]) -> [&[u8]; 3] {
    let rest = text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text).trim_ascii_start();
    let (core, after) = rest.split_at(rest.trim_ascii_end().len());
    [&text[..text.len() - rest.len()], core, after]
}

/// `None` if the value has no such spelling.
pub fn spell(value: &[u8], spelling: &Spelling) -> Option<Zeroizing<Vec<u8>>> {
    let Spelling { before, after, encoding } = spelling;
    let is_margin = |it: &&Vec<u8>| it.len() <= LONGEST_MARGIN && split_margins(it)[1].is_empty();
    match Encoding::try_from(*encoding).ok()? {
        Encoding::Verbatim => {
            [before, after].iter().all(is_margin).then(|| [before, value, after].concat().into())
        }
        encoding => decode(value, encoding),
    }
}

/// Line breaks are passed over, and base64 may have either of its alphabets.
pub(crate) fn decode(text: &[u8], encoding: Encoding) -> Option<Zeroizing<Vec<u8>>> {
    let mut digits = Zeroizing::new(text.to_vec());
    digits.retain(|byte| !b"\r\n".contains(byte));
    let mut bytes = Zeroizing::new(Vec::with_capacity(digits.len()));
    if encoding == Encoding::Hex {
        let digit = |byte: Option<&u8>| char::from(*byte?).to_digit(16);
        for pair in digits.chunks(2) {
            bytes.push((digit(pair.first())? << 4 | digit(pair.get(1))?) as u8);
        }
    } else {
        for (from, to) in [(b'-', b'+'), (b'_', b'/')] {
            digits.iter_mut().filter(|digit| **digit == from).for_each(|digit| *digit = to);
        }
        BASE64.decode_vec(&*digits, &mut bytes).ok()?;
    }
    (digits.len() >= SHORTEST_ENCODED).then_some(bytes)
}
