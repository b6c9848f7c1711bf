//! The forms in which programs keep an argument or a variable.

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};

/// A copy is found by so many characters.
pub const WINDOW: usize = 8;
/// The size of a `wchar_t`.
pub const WIDE: usize = 4;
/// Where the code points of ASCII end, and those of Unicode.
pub const ASCII: u32 = 0x80;
pub const UNICODE: u32 = 0x11_0000;
/// How many forms each string has.
pub const FORMS: usize = 5;

/// One form of one string. It is empty if it is not sought.
#[derive(Default)]
pub struct Text {
    pub bytes: Vec<u8>,
    /// So many bytes at its start only help to find it, and travel.
    pub context: usize,
    pub is_wide: bool,
}

impl Text {
    /// The string as it is, in wide characters as Python keeps its arguments, and in base64 at each alignment, as in a
    /// login's header. A value that is too short to be found alone is sought after its `name`, in that form only.
    pub fn forms(name: &[u8], value: &[u8]) -> [Text; FORMS] {
        let narrow = |bytes| Text { bytes, ..Text::default() };
        if value.len() < WINDOW {
            let mut forms = <[Text; FORMS]>::default();
            forms[0] = Text { context: name.len(), ..narrow([name, value].concat()) };
            return forms;
        }
        // Python keeps a byte that is no UTF-8 as a lone surrogate.
        let characters = value.utf8_chunks().flat_map(|chunk| {
            let strays = chunk.invalid().iter().map(|&byte| 0xdc00 | u32::from(byte));
            chunk.valid().chars().map(u32::from).chain(strays)
        });
        let wide = characters.flat_map(u32::to_le_bytes).collect();
        // The digits at either end depend on the neighbours too.
        let encoded = |before: usize| {
            let digits = BASE64_STANDARD_NO_PAD.encode([&[0; 2][..before], value].concat());
            narrow(digits.as_bytes()[(before * 4).div_ceil(3)..(before + value.len()) * 4 / 3].into())
        };
        [narrow(value.into()), Text { is_wide: true, ..narrow(wide) }, encoded(0), encoded(1), encoded(2)]
    }

    /// Each window of characters, as a word, with its offset.
    pub fn windows(&self) -> impl Iterator<Item = (u64, usize)> {
        let width = if self.is_wide { WIDE } else { 1 };
        let all = self.bytes.windows(WINDOW * width).enumerate().step_by(width);
        all.filter_map(|(offset, it)| {
            Some((if self.is_wide { narrowed(it, UNICODE).ok()? } else { word(it) }, offset))
        })
    }
}

pub fn word(window: &[u8]) -> u64 {
    bytemuck::pod_read_unaligned(window)
}

/// The low byte of each wide character in a window, or else the position of the last that is zero or not below `end`.
pub fn narrowed(window: &[u8], end: u32) -> Result<u64, usize> {
    window.as_chunks::<WIDE>().0.iter().enumerate().try_rfold(0, |word, (position, &character)| {
        let is_text = (1..end).contains(&u32::from_le_bytes(character));
        if is_text { Ok(word << 8 | u64::from(character[0])) } else { Err(position) }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_in_its_base64_whatever_surrounds_it() {
        let forms = Text::forms(b"", b"hunter2222");
        for (before, form) in ["abc", "a", "ab"].into_iter().zip(&forms[2..]) {
            let header = BASE64_STANDARD_NO_PAD.encode(format!("{before}hunter2222~"));
            assert!(form.bytes.len() >= 12 && header.contains(str::from_utf8(&form.bytes).unwrap()));
        }
        assert_eq!(forms[1].windows().nth(2), Some((word(b"nter2222"), 8)));
        assert_eq!(Text::forms(b"", b"\xe9t\xe9-2222")[1].bytes[..8], [0xe9, 0xdc, 0, 0, b't', 0, 0, 0]);
    }
}
