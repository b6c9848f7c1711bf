//! The forms in which programs keep an argument or a variable.

use std::cell::RefCell;
use std::collections::BTreeSet;

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use fingerprint::passwords;

/// A copy is found by so many characters.
pub const WINDOW: usize = 8;
/// A shorter text is found only whole, and only if it has so many.
pub const SHORT: usize = 4;
/// The size of a `wchar_t`.
pub const WIDEST: usize = 4;
/// Where the code points of ASCII end, and those of Unicode.
pub const ASCII: u32 = 0x80;
pub const UNICODE: u32 = 0x11_0000;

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
            false => vec![(Kind::Binary, value.clone())],
        };
        let mut forms = BTreeSet::from_iter(values.iter().filter(|it| it.len() >= SHORT).flat_map(spell));
        forms.retain(|(kind, bytes)| (*kind, bytes) != (self.kind, &self.bytes));
        let source = self.source;
        forms.into_iter().map(move |(kind, bytes)| Text { bytes, kind, context: 0, source })
    }

    /// How many bytes must match.
    pub fn least_copy(&self) -> usize {
        self.bytes.len().min(WINDOW * self.kind.width())
    }

    /// The words by which a copy is looked up, with their offsets.
    pub fn keys(&self) -> impl Iterator<Item = (u64, usize)> {
        let width = self.kind.width();
        let is_short = self.bytes.len() < WINDOW * width && self.kind != Kind::Binary;
        let (length, count) = if is_short { (SHORT, 1) } else { (WINDOW, usize::MAX) };
        let windows = self.bytes.windows(length * width).enumerate().step_by(width).take(count);
        windows.filter_map(move |(offset, window)| {
            let key = match self.kind {
                // Small numbers and padding are everywhere.
                Kind::Binary => (BTreeSet::from_iter(window).len() > WINDOW / 2).then(|| word(window)),
                Kind::Characters(1) => narrowed::<1>(window, UNICODE).ok(),
                Kind::Characters(2) => narrowed::<2>(window, UNICODE).ok(),
                Kind::Characters(_) => narrowed::<WIDEST>(window, UNICODE).ok(),
            };
            Some((key?, offset))
        })
    }
}

fn is_text(bytes: &[u8]) -> bool {
    str::from_utf8(bytes).is_ok_and(|text| !text.trim_end().contains(char::is_control))
}

/// From base64 in either alphabet, from hex, and from escapes such as a URL's.
pub fn decodings(value: &[u8]) -> Vec<Vec<u8>> {
    let digits = value.iter().filter_map(|&byte| match byte {
        b'=' | b'\r' | b'\n' => None,
        b'-' => Some(b'+'),
        b'_' => Some(b'/'),
        _ => Some(byte),
    });
    let from_base64 = BASE64_STANDARD_NO_PAD.decode(Vec::from_iter(digits));
    from_base64.into_iter().chain([fingerprint::decoded(value)]).collect()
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

/// As it is; in characters of each width, as Python and Java keep strings; in hex; escaped as in a URL; and in base64 at
/// each alignment, as in a login's header.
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
    const ESCAPED: &percent_encoding::AsciiSet =
        &percent_encoding::NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
    let escaped = percent_encoding::percent_encode(value, ESCAPED).to_string();
    let encoded =
        [hex::encode(value), hex::encode_upper(value), escaped].into_iter().chain((0..3).map(in_base64));
    let narrow = encoded.map(String::into_bytes).chain([value.to_vec()]).map(|bytes| (Kind::NARROW, bytes));
    narrow.chain([1, 2, WIDEST].map(in_width)).collect()
}

pub fn word(window: &[u8]) -> u64 {
    bytemuck::pod_read_unaligned(window)
}

/// The low byte of each character in a window, or else the position of the last that is zero or not below `end`.
pub fn narrowed<const WIDTH: usize>(window: &[u8], end: u32) -> Result<u64, usize> {
    window.as_chunks::<WIDTH>().0.iter().enumerate().try_rfold(0, |word, (position, character)| {
        let code = character.iter().rfold(0, |code, &byte| code << 8 | u32::from(byte));
        if (1..end).contains(&code) { Ok(word << 8 | u64::from(character[0])) } else { Err(position) }
    })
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
    fn a_wide_form_has_the_keys_of_a_narrow_one() {
        let widest = |value| forms(value).into_iter().find(|it| it.kind.width() == WIDEST).unwrap();
        assert_eq!(widest(b"hunter2222").keys().nth(2), Some((word(b"nter2222"), 8)));
        assert_eq!(Vec::from_iter(widest(b"hunter").keys()), [(word(b"hunt\0\0\0\0"), 0)]);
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
