//! Undoes escapes and hex, wherever bytes have them. Base64 is usually [sought as it is](crate::print) instead.

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use memchr::{memchr_iter, memchr2_iter, memchr3_iter};

use crate::print::{ANCHOR, squeezed};

/// So much is taken on each side of an escape, which has room for a piece.
const AROUND: usize = 80;
/// The shortest piece has so many digits in hex.
const LEAST_DIGITS: usize = 16;
/// How many digits a line of `xxd`, `hexdump -C` or `od -tx1` has.
const DUMP_DIGITS: usize = 32;
const LONGEST_REFERENCE: usize = "&#x0010FFFF;".len();
const ENTITIES: [(&[u8], u8); 5] =
    [(b"amp;", b'&'), (b"lt;", b'<'), (b"gt;", b'>'), (b"quot;", b'"'), (b"apos;", b'\'')];

/// All that `bytes` spell in these ways, joined.
pub fn decoded(bytes: &[u8]) -> Vec<u8> {
    let mut plain = Vec::new();
    unescape(bytes, &mut plain, |text| escape(text).map(|(byte, length)| ([byte], length)));
    read_hex(bytes, &mut plain);
    read_dump(bytes, &mut plain);
    plain
}

/// The text around each escape, with characters in UTF-8 and C's escapes undone too, if that is another reading.
/// Both are needed: `\u00fc` may stand for a byte, and a secret may itself have `\x41`.
pub fn in_utf8(bytes: &[u8]) -> Option<Vec<u8>> {
    let other = |text: &[u8]| {
        let character = character(text).map(|(it, length)| (it.to_string().into_bytes(), length));
        character.or_else(|| c_escape(text).map(|(byte, length)| (vec![byte], length)))
    };
    let usual = |text: &[u8]| escape(text).map(|(byte, length)| (vec![byte], length));
    let differs = |text: &[u8]| other(text).is_some_and(|it| Some(it) != usual(text));
    memchr2_iter(b'\\', b'&', bytes).any(|at| differs(&bytes[at..])).then(|| {
        let mut plain = Vec::new();
        unescape(bytes, &mut plain, |text| other(text).or_else(|| usual(text)));
        plain
    })
}

/// What `bytes` spell in base64 at any alignment, and as a web form, which has a plus for each space.
pub fn respelt(bytes: &[u8]) -> Vec<u8> {
    let (mut plain, text) = (Vec::new(), squeezed(bytes));
    let runs = text.split(|byte| !byte.is_ascii_alphanumeric() && !b"+/".contains(byte));
    for digits in runs.filter(|run| run.len() > ANCHOR).flat_map(|run| (0..4).map(|shift| &run[shift..])) {
        let (groups, rest) = digits.as_chunks::<4>();
        let mut last = *b"AAAA";
        last[..rest.len()].copy_from_slice(rest);
        for part in [groups.as_flattened(), &last] {
            STANDARD_NO_PAD.decode_vec(part, &mut plain).expect("these are whole groups of digits");
        }
    }
    if bytes.contains(&b'+') {
        plain.extend(bytes.iter().map(|&byte| if byte == b'+' { b' ' } else { byte }));
    }
    plain
}

/// Adds the text around each escape. `read` gives what one stands for, and its length.
fn unescape<T: AsRef<[u8]>>(bytes: &[u8], plain: &mut Vec<u8>, read: impl Fn(&[u8]) -> Option<(T, usize)>) {
    let mut done = None;
    for at in memchr3_iter(b'%', b'\\', b'&', bytes) {
        // A surrogate pair has a second backslash.
        if Some(at) < done {
            continue;
        }
        let Some((meaning, length)) = read(&bytes[at..]) else { continue };
        let between = &bytes[done.unwrap_or(at.saturating_sub(AROUND))..at];
        let (after_last, rest) = between.split_at(between.len().min(AROUND));
        plain.extend(after_last);
        plain.extend(&rest[rest.len().saturating_sub(AROUND)..]);
        plain.extend(meaning.as_ref());
        done = Some(at + length);
    }
    plain.extend(bytes[done.unwrap_or(bytes.len())..].iter().take(AROUND));
}

/// The byte that is escaped at the start of `text`, as URLs, JSON and XML do it, and the escape's length.
fn escape(text: &[u8]) -> Option<(u8, usize)> {
    let byte = |high: &u8, low: &u8| Some(digit(*high)? << 4 | digit(*low)?);
    match text {
        [b'%', high, low, ..] => Some((byte(high, low)?, 3)),
        [b'\\', b'u', b'0', b'0', high, low, ..] | [b'&', b'#', b'x', high, low, b';', ..] => {
            Some((byte(high, low)?, 6))
        }
        [b'&', b'#', tens @ b'0'..=b'9', units @ b'0'..=b'9', b';', ..] => {
            Some(((tens - b'0') * 10 + (units - b'0'), 5))
        }
        [b'&', name @ ..] => {
            ENTITIES.iter().find(|it| name.starts_with(it.0)).map(|(name, byte)| (*byte, 1 + name.len()))
        }
        _ => None,
    }
}

/// The same for a character, in JSON, YAML or XML.
fn character(text: &[u8]) -> Option<(char, usize)> {
    let unit = |at: usize| Some(number(text.get(at..at + 6)?.strip_prefix(b"\\u")?, 16)? as u16);
    let reference = |start: usize, radix| {
        let end = text.iter().take(LONGEST_REFERENCE).position(|&byte| byte == b';')?;
        Some((char::from_u32(number(&text[start..end], radix)?)?, end + 1))
    };
    match text {
        [b'\\', b'u', ..] => {
            let character = char::decode_utf16([0, 6].into_iter().map_while(unit)).next()?.ok()?;
            Some((character, 6 * character.len_utf16()))
        }
        [b'\\', b'U', ..] => Some((char::from_u32(number(text.get(2..10)?, 16)?)?, 10)),
        [b'&', b'#', b'x' | b'X', ..] => reference(3, 16),
        [b'&', b'#', ..] => reference(2, 10),
        _ => None,
    }
}

/// The same for a byte, as C's strings and servers' logs have it.
fn c_escape(text: &[u8]) -> Option<(u8, usize)> {
    let value = match text.first_chunk::<4>()? {
        [b'\\', b'x', digits @ ..] => number(digits, 16),
        [b'\\', digits @ ..] => number(digits, 8),
        _ => None,
    };
    Some((value?.try_into().ok()?, 4))
}

fn number(digits: &[u8], radix: u32) -> Option<u32> {
    u32::from_str_radix(str::from_utf8(digits).ok()?, radix).ok()
}

/// Adds each run of hex, which may have separators, as in `61:62`, `\x61\x62` or `0x61, 0x62`.
fn read_hex(bytes: &[u8], plain: &mut Vec<u8>) {
    let is_other = |byte: &u8| DIGITS[usize::from(*byte)] == OTHER;
    let (mut start, mut digits) = (0, Vec::new());
    while let Some(stretch) = bytes.get(start..start + LEAST_DIGITS) {
        if let Some(last) = stretch.iter().rposition(is_other) {
            start += last + 1;
            continue;
        }
        let run = bytes[start..].split(is_other).next().unwrap_or_default();
        digits.clear();
        for part in run.split_inclusive(|&byte| byte == b'x') {
            digits.extend(part.strip_suffix(b"0x").unwrap_or(part).iter().copied().filter_map(digit));
        }
        if digits.len() >= LEAST_DIGITS {
            // The run may begin with the last letters of a word.
            plain.extend(paired(&digits).chain(paired(&digits[1..])));
        }
        start += run.len();
    }
}

/// Adds the bytes of each line that begins with an offset.
fn read_dump(bytes: &[u8], plain: &mut Vec<u8>) {
    for start in std::iter::once(0).chain(memchr_iter(b'\n', bytes).map(|end| end + 1)) {
        let offset = bytes[start..].iter().take(9).take_while(|byte| byte.is_ascii_hexdigit()).count();
        if let (6..=8, [b':', b' ', line @ ..] | [b' ', line @ ..]) = (offset, &bytes[start + offset..]) {
            let digits = line.iter().filter(|&&byte| byte != b' ').map_while(|&byte| digit(byte));
            plain.extend(paired(&Vec::from_iter(digits.take(DUMP_DIGITS))));
        }
    }
}

fn paired(digits: &[u8]) -> impl Iterator<Item = u8> {
    digits.as_chunks().0.iter().map(|[high, low]| high << 4 | low)
}

const SEPARATOR: u8 = 16;
const OTHER: u8 = 17;
/// The value of each hex digit.
const DIGITS: [u8; 256] = {
    let (mut table, mut byte) = ([OTHER; 256], 0);
    while byte < table.len() {
        table[byte] = match ((byte as u8 as char).to_digit(16), byte as u8) {
            (Some(value), _) => value as u8,
            (_, b' ' | b'\t' | b'\r' | b'\n' | b':' | b',' | b'-' | b'\\' | b'x') => SEPARATOR,
            _ => OTHER,
        };
        byte += 1;
    }
    table
};

fn digit(byte: u8) -> Option<u8> {
    Some(DIGITS[usize::from(byte)]).filter(|&value| value < SEPARATOR)
}
