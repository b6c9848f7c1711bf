//! Looks for a key in the parts of a file that would stay public.
//!
//! The file's own keys are sought by value: any eight bytes in a row, raw or in hex or base64, however
//! they are punctuated. Other keys, such as an old one that was commented out, are known only by their looks.

use zeroize::Zeroizing;

use crate::pem::is_base64;

/// What `openssl pkey -text`, PEM, PuTTY and JWK write beside a private key, in lower case.
const MARKERS: &[&[u8]] =
    &[b"private key-----", b"private-key: (", b"privateexponent", b"priv:", b"private-lines:", b"\"d\":"];

/// `lines` is the text outside every block, `blocks` the decoded public ones, and `numbers` the secrets.
pub fn spells_a_key(lines: &[&[u8]], blocks: &[&[u8]], numbers: &[&[u8]]) -> bool {
    let text = Zeroizing::new(lines.concat());
    let pieces = Pieces::of(numbers);
    lines.iter().any(|line| looks_like_a_key(line))
        || blocks.iter().any(|block| pieces.found_in(block, 8, |byte| Some(byte.into())))
        || pieces.found_in(&text, 8, |byte| Some(byte.into()))
        || pieces.found_in(&text, 4, |byte| char::from(byte).to_digit(16))
        || pieces.found_in(&without_hex_prefixes(&text), 4, |byte| char::from(byte).to_digit(16))
        || pieces.found_in(&text, 6, base64_digit)
}

fn looks_like_a_key(line: &[u8]) -> bool {
    let has = |marker: &&[u8]| line.windows(marker.len()).any(|window| window.eq_ignore_ascii_case(marker));
    let mixed_case =
        |run: &[u8]| run.iter().any(u8::is_ascii_lowercase) && run.iter().any(u8::is_ascii_uppercase);
    MARKERS.iter().any(has)
        || line.split(|&byte| !is_base64(byte)).any(|run| run.len() >= 64 && mixed_case(run))
        || line.split(|byte| !byte.is_ascii_digit()).any(|run| run.len() >= 56)
}

/// Drops the zero of each `0x`, which would pass for a digit.
fn without_hex_prefixes(text: &[u8]) -> Zeroizing<Vec<u8>> {
    let mut kept = Zeroizing::new(Vec::with_capacity(text.len()));
    kept.extend(text.windows(2).filter(|pair| *pair != b"0x").map(|pair| pair[0]));
    kept
}

fn base64_digit(byte: u8) -> Option<u32> {
    Some(u32::from(match byte {
        b'A'..=b'Z' => byte - b'A',
        b'a'..=b'z' => byte - b'a' + 26,
        b'0'..=b'9' => byte - b'0' + 52,
        b'+' | b'-' => 62,
        b'/' | b'_' => 63,
        _ => return None,
    }))
}

/// Every eight bytes in a row of the secret numbers, in both byte orders, sorted.
struct Pieces(Zeroizing<Vec<u64>>);

impl Pieces {
    fn of(numbers: &[&[u8]]) -> Self {
        let mut pieces =
            Zeroizing::new(Vec::with_capacity(numbers.iter().map(|number| 2 * number.len()).sum()));
        for piece in numbers.iter().flat_map(|number| number.array_windows()) {
            pieces.extend([u64::from_be_bytes(*piece), u64::from_le_bytes(*piece)]);
        }
        pieces.sort_unstable();
        Self(pieces)
    }

    /// Reads `text` as digits of `bits` bits, skipping whatever is not one.
    fn found_in(&self, text: &[u8], bits: u32, digit: impl Fn(u8) -> Option<u32>) -> bool {
        let mut window = 0;
        text.iter().filter_map(|&byte| digit(byte)).any(|digit| {
            window = window << bits | u64::from(digit);
            self.0.binary_search(&window).is_ok()
        })
    }
}
