//! A credential's mask has a character for each of its bytes, which says what may stand in for that byte.
//!
//! The owner does not choose the stand-in. Home knows a stand-in by its value, so an owner that chose the value of
//! some other key of home's, such as the zeroes that TLS starts from, would be sent what that key is used on.

use wire::keys::Encoding;
use zeroize::Zeroizing;

use crate::file::line_of;
use crate::spelling::{SHORTEST_ENCODED, decode, is_text};
use crate::{Error, Found, Value};

/// Of one credential, in bytes.
pub const LONGEST: usize = 256 << 10;
const SHORTEST: usize = 6;

const ANY: u8 = b'x';
const LOWER_HEX: u8 = b'f';
const UPPER_HEX: u8 = b'F';
const BINARY: u8 = 0xff;
/// The last digit of base64, whose spare bits must be zero. It stands for itself, as do `=` and line breaks.
const LAST_DIGIT: u8 = b'A';
/// Any binary key may start or end with white space, and hold a zero or a line end. So every stand-in for one does,
/// and a program that trims it or cuts it short, as it would text, is left with a part and is refused.
const SNAGS: &[u8; 4] = b" \0\n\n";

/// What a mask may have as it is, and so all that an owner can choose.
const LITERAL: &[u8] = b"=\r\n \0";

/// Copies a file with each value masked, and with what is doubtful blanked.
pub fn mask(file: &[u8], found: &Found) -> Result<Vec<u8>, Error> {
    let mut masked = Zeroizing::new(file.to_vec());
    found.doubtful.iter().for_each(|place| masked[place.clone()].fill(ANY));
    for value in &found.values {
        let (text, line) = (&mut masked[value.place.clone()], || line_of(file, value.place.start));
        mask_value(text, value);
        if text.len() > LONGEST {
            return Err(Error::TooLong(line()));
        }
        if value.bytes.len() < SHORTEST || !is_mask(text) {
            return Err(Error::TooShort(line()));
        }
    }
    Ok(masked.to_vec())
}

fn mask_value(text: &mut [u8], Value { bytes, field, .. }: &Value) {
    if !is_text(bytes) {
        // A named value is in a text file, whatever its own bytes are.
        text.fill(if field.is_empty() { BINARY } else { ANY });
        if field.is_empty() && text.len() >= SHORTEST {
            let (middle, last) = (text.len() / 2, text.len() - 1);
            [text[0], text[middle], text[middle + 1], text[last]] = *SNAGS;
        }
        return;
    }
    let digit = match decode(bytes, Encoding::Hex) {
        Some(_) if bytes.iter().any(u8::is_ascii_uppercase) => UPPER_HEX,
        Some(_) => LOWER_HEX,
        None => ANY,
    };
    let is_base64 = decode(bytes, Encoding::Base64).is_some();
    let mut digits = Vec::from_iter(
        text.iter_mut().filter(|byte| !(b"\r\n".contains(byte) || **byte == b'=' && is_base64)),
    );
    digits.iter_mut().for_each(|byte| **byte = digit);
    if let count @ SHORTEST_ENCODED.. = digits.len()
        && digit == ANY
        && count % 4 != 0
    {
        *digits[count - 1] = LAST_DIGIT;
    }
}

fn alphabet(mask: u8) -> Option<&'static [u8]> {
    const HIGH_BYTES: [u8; 128] = {
        let (mut bytes, mut index) = ([0; 128], 0);
        while index < bytes.len() {
            bytes[index] = 0x80 + index as u8;
            index += 1;
        }
        bytes
    };
    match mask {
        ANY => Some(b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789"),
        LOWER_HEX => Some(b"0123456789abcdef"),
        UPPER_HEX => Some(b"0123456789ABCDEF"),
        BINARY => Some(&HIGH_BYTES),
        _ => None,
    }
}

/// Whether an honest owner could have sent it. Then its stand-in is no other key by chance.
pub fn is_mask(text: &[u8]) -> bool {
    let count = |characters: &[u8]| text.iter().filter(|byte| characters.contains(byte)).count();
    let (wide, hex, last) = (count(&[ANY, BINARY]), count(&[LOWER_HEX, UPPER_HEX]), count(&[LAST_DIGIT]));
    (wide >= SHORTEST || hex >= SHORTEST_ENCODED)
        && last <= 1
        && wide + hex + last + count(LITERAL) == text.len()
        && text.len() <= LONGEST
}

/// Whether a piece of a stand-in has so many random bytes that no other key would share it.
pub fn is_telling(piece: &[u8]) -> bool {
    piece.iter().filter(|byte| !LITERAL.contains(byte)).count() > SHORTEST
}

/// Makes a stand-in of a mask.
pub fn fill(mask: &mut [u8], random: impl Iterator<Item = u8>) {
    for (byte, random) in mask.iter_mut().zip(random) {
        *byte = alphabet(*byte).map_or(*byte, |digits| digits[usize::from(random) % digits.len()]);
    }
}
