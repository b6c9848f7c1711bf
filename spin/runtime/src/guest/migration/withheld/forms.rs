//! The forms in which programs keep an argument or a variable.

use std::cell::RefCell;
use std::collections::BTreeSet;

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use fingerprint::passwords;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};

/// A copy is found by so many characters.
pub const WINDOW: usize = 8;
/// A shorter text is found only whole, and only if it has so many.
pub const SHORT: usize = 4;
/// The size of a `wchar_t`.
pub const WIDEST: usize = 4;
/// A shorter part of a value is not taken for base64.
const LEAST_DIGITS: usize = 16;

/// What URL encoders escape: by RFC 3986, but for slashes as Python does, and as JavaScript does.
const RESERVED: AsciiSet = NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
static ESCAPED: [AsciiSet; 3] = [
    RESERVED,
    RESERVED.remove(b'/'),
    RESERVED.remove(b'!').remove(b'*').remove(b'\'').remove(b'(').remove(b')'),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// Of so many bytes each.
    Characters(usize),
    /// It may have any byte, as a decoded key does.
    Binary,
}

impl Kind {
    pub const NARROW: Kind = Kind::Characters(1);

    pub fn width(self) -> usize {
        if let Kind::Characters(width) = self { width } else { 1 }
    }

    /// What a copy is looked up by, given the low bytes of its first characters. Each kind has keys of its own.
    pub fn key(self, word: u64) -> u64 {
        let number = if self == Kind::Binary { 0 } else { self.width() as u64 };
        word ^ number.wrapping_mul(0x9e37_79b9_7f4a_7c15)
    }
}

/// One form of one string. It is empty if it is not sought.
pub struct Text {
    pub bytes: Vec<u8>,
    pub kind: Kind,
    /// So many bytes at its start only help to find it, and travel.
    pub context: usize,
    /// The number of the text that is the string itself.
    pub source: usize,
}

impl Text {
    /// A value that is too short to be found alone is sought after its `name`.
    pub fn original(name: &[u8], value: &[u8], source: usize) -> Text {
        let name = if value.len() < SHORT { name } else { b"" };
        Text { bytes: [name, value].concat(), kind: Kind::NARROW, context: name.len(), source }
    }

    pub fn value(&self) -> &[u8] {
        self.bytes.get(self.context..).unwrap_or_default()
    }

    /// Each spelling of the value, of what it decodes to, and of the passwords in those.
    pub fn other_forms(&self) -> impl Iterator<Item = Text> + use<> {
        let mut values = BTreeSet::from([self.value().to_vec()]);
        for step in [decodings, passwords_in, decodings] {
            values.extend(Vec::from_iter(values.iter().flat_map(|value| step(value))));
        }
        let spell = |value: &Vec<u8>| match value == self.value() || is_text(value) {
            true => spellings(value),
            // A big number has its bytes the other way round.
            false => {
                vec![(Kind::Binary, value.clone()), (Kind::Binary, value.iter().rev().copied().collect())]
            }
        };
        let mut forms = BTreeSet::from_iter(values.iter().filter(|it| it.len() >= SHORT).flat_map(spell));
        forms.retain(|(kind, bytes)| (*kind, bytes) != (self.kind, &self.bytes));
        let source = self.source;
        forms.into_iter().map(move |(kind, bytes)| Text { bytes, kind, context: 0, source })
    }

    /// How many bytes must match. A big-endian copy lacks the last character's zeroes.
    pub fn least_copy(&self) -> usize {
        self.bytes.len().min(WINDOW * self.kind.width()).saturating_sub(self.kind.width() - 1)
    }

    /// The low bytes of each window's characters, as a word, with its offset. A short text is one window.
    pub fn windows(&self) -> impl Iterator<Item = (u64, usize)> {
        let width = self.kind.width();
        let least = if self.kind == Kind::Binary { WINDOW } else { SHORT };
        let windows = self.bytes.windows(self.bytes.len().clamp(least * width, WINDOW * width));
        // Small numbers and padding are everywhere.
        let is_rare =
            |window: &[u8]| self.kind != Kind::Binary || BTreeSet::from_iter(window).len() > WINDOW / 2;
        let windows = windows.enumerate().step_by(width).filter(move |(_, window)| is_rare(window));
        windows.map(move |(offset, window)| (low_bytes(window, width), offset))
    }
}

fn is_text(bytes: &[u8]) -> bool {
    str::from_utf8(bytes).is_ok_and(|text| !text.trim_end().contains(char::is_control))
}

/// From base64 in either alphabet, from hex, and from escapes such as a URL's.
fn decodings(value: &[u8]) -> Vec<Vec<u8>> {
    let digits = Vec::from_iter(value.iter().filter_map(|&byte| match byte {
        b'\r' | b'\n' => None,
        b'-' => Some(b'+'),
        b'_' => Some(b'/'),
        _ => Some(byte),
    }));
    let runs = digits.split(|byte| !byte.is_ascii_alphanumeric() && !b"+/".contains(byte));
    let runs = runs.filter(|run| run.len() >= LEAST_DIGITS.min(digits.len().saturating_sub("==".len())));
    runs.flat_map(|run| BASE64_STANDARD_NO_PAD.decode(run)).chain([fingerprint::decoded(value)]).collect()
}

/// The parts that a program may cut out, and that could be too short to be found as parts: what ends `--pin=WORD` or
/// `bob:WORD`, and what [text gives as a password](passwords).
fn passwords_in(value: &[u8]) -> Vec<Vec<u8>> {
    let found = RefCell::new(Vec::new());
    let note = |word: &[u8]| {
        found.borrow_mut().extend(passwords::LENGTHS.contains(&word.len()).then(|| word.to_vec()));
        None::<()>
    };
    if !value.contains(&b' ') {
        let marks = [memchr::memchr(b'=', value), memchr::memrchr(b':', value)];
        marks.into_iter().flatten().find_map(|at| note(&value[at + 1..]));
    }
    passwords::find_map(&[b" ", value].concat(), note);
    found.into_inner()
}

/// As it is; in characters of each width, as Python and Java keep strings; in hex; escaped as in a URL; in base64 at
/// each alignment, as in a login's header; and with a 1 before each character, as bash keeps what it expands in quotes.
fn spellings(value: &[u8]) -> Vec<(Kind, Vec<u8>)> {
    let in_width = |width| {
        // Python keeps a byte that is no UTF-8 as a lone surrogate.
        let characters = value.utf8_chunks().flat_map(|chunk| {
            let strays = chunk.invalid().iter().map(|&byte| 0xdc00 | u32::from(byte));
            chunk.valid().chars().map(u32::from).chain(strays)
        });
        (
            Kind::Characters(width),
            characters.flat_map(|it| it.to_le_bytes().into_iter().take(width)).collect(),
        )
    };
    // The digits at either end depend on the neighbours too.
    let in_base64 = |before: usize| {
        let digits = BASE64_STANDARD_NO_PAD.encode([&[0; 2][..before], value].concat());
        digits[(before * 4).div_ceil(3)..(before + value.len()) * 4 / 3].to_owned()
    };
    let escaped = ESCAPED.each_ref().map(|set| percent_encode(value, set).to_string());
    let others = [escaped[0].replace("%20", "+"), hex::encode(value), hex::encode_upper(value)];
    let encoded = escaped.into_iter().chain(others).chain((0..3).map(in_base64)).map(String::into_bytes);
    let is_first = |byte: u8| byte & 0xc0 != 0x80;
    let quoted =
        value.iter().flat_map(|&byte| is_first(byte).then_some(1).into_iter().chain([byte])).collect();
    let narrow = encoded.chain([quoted, value.to_vec()]).map(|bytes| (Kind::NARROW, bytes));
    narrow.chain([1, 2, WIDEST].map(in_width)).collect()
}

/// The low byte of each of the first characters, as a word.
pub fn low_bytes(text: &[u8], width: usize) -> u64 {
    text.iter().step_by(width).take(WINDOW).rfold(0, |word, &byte| word << 8 | u64::from(byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn forms(value: &[u8]) -> Vec<Text> {
        Text::original(b"", value, 0).other_forms().collect()
    }

    #[test]
    fn a_value_is_in_its_base64_whatever_surrounds_it() {
        for before in ["abc", "a", "ab"] {
            let header = BASE64_STANDARD_NO_PAD.encode(format!("{before}hunter2222~"));
            let is_in = |form: &Text| memchr::memmem::find(header.as_bytes(), &form.bytes).is_some();
            assert!(forms(b"hunter2222").iter().any(|form| form.bytes.len() >= 12 && is_in(form)));
        }
    }

    #[test]
    fn a_wide_form_has_the_windows_of_a_narrow_one() {
        let widest = |value| forms(value).into_iter().find(|it| it.kind.width() == WIDEST).unwrap();
        assert_eq!(widest(b"hunter2222").windows().nth(2), Some((u64::from_le_bytes(*b"nter2222"), 8)));
        assert_eq!(Vec::from_iter(widest(b"hunter").windows()), [(u64::from_le_bytes(*b"hunter\0\0"), 0)]);
        assert_eq!(widest(b"\xe9t\xe9-2222").bytes[..8], [0xe9, 0xdc, 0, 0, b't', 0, 0, 0]);
    }

    #[test]
    fn a_short_password_is_taken_out_of_what_surrounds_it() {
        let has = |value: &str| forms(value.as_bytes()).iter().any(|form| form.bytes == b"k7#q");
        let logins = [
            "-pk7#q",
            "--pin=k7#q",
            "bob:k7#q",
            "db://bob:k7%23q@host/x",
            "Pwd=k7#q; Id=bob",
            "Ym9iOms3I3E=",
        ];
        assert_eq!(logins.map(has), [true; 6]);
        assert!(!has("print k7#q now"));
    }
}
