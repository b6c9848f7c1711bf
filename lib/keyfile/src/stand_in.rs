//! A stand-in for a key file: the same size, format and public parts, with a marker for each secret number.
//!
//! It starts as the file with every secret byte blanked, and each key's encoding is rebuilt from its skeleton.
//! So no secret byte is ever copied into it.

use std::ops::Range;

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use zeroize::Zeroizing;

use crate::found::{Found, place};
use crate::pem::{self, Kind};
use crate::{Error, encrypted, key, openssh};

/// A base64 digit, so that a blanked block is still well formed.
const BLANK: u8 = b'A';
/// What each character of a password becomes.
const MASK: u8 = b'x';

pub struct StandIn {
    pub file: Vec<u8>,
    /// Offsets in the file, ascending. Whatever uses a key computes with one of these bytes.
    pub tripwire: Vec<usize>,
}

/// One key, for whoever is to sign with it.
pub struct Private {
    /// As a summary's `keys` spells it.
    pub algorithm: &'static str,
    /// Unless its encoding is OpenSSH's.
    pub der: Option<Zeroizing<Vec<u8>>>,
    /// RSA's modulus and exponent, or an EC key's point.
    pub public: Vec<Vec<u8>>,
    /// In the order of the encoding.
    pub numbers: Vec<Zeroizing<Vec<u8>>>,
}

/// `mark` takes each key, and gives its marker. `passwords` is as for [`parse`](crate::parse), and an encrypted
/// key's stand-in opens with what [`mask_passwords`] makes of that.
pub fn stand_in<const N: usize, E: From<Error>>(
    file: &[u8],
    passwords: Option<&[u8]>,
    mut mark: impl FnMut(Private) -> Result<[u8; N], E>,
) -> Result<StandIn, E> {
    let mut copy = Zeroizing::new(file.to_vec());
    crate::parse(file, passwords)?.secret.into_iter().for_each(|secret| copy[secret].fill(BLANK));
    let mut stand_in = StandIn { file: copy.to_vec(), tripwire: Vec::new() };
    if key::looks_private(file) {
        return forge(file, &mut mark);
    }
    let is_key = |block: &pem::Block| block.kind == Kind::Private || key::looks_private(&block.der);
    for block in pem::split(file)?.blocks {
        let forged = if encrypted::is_envelope(&block.der) {
            let opened = encrypted::open(&block.der, passwords.ok_or(Error::Encrypted)?)?;
            let plain = forge(opened.plaintext.as_bytes(), &mut mark)?;
            let (file, start) =
                opened.reseal(&block.der, &vec![MASK; opened.password_length], &plain.file)?;
            // A byte of ciphertext decides the plaintext's byte at the same place, and some that follow.
            StandIn { file, tripwire: plain.tripwire.iter().map(|at| start + at).collect() }
        } else if is_key(&block) {
            forge(&block.der, &mut mark)?
        } else {
            continue;
        };
        let places = Vec::from_iter(block.characters.into_iter().flatten());
        let digits = BASE64_STANDARD_NO_PAD.encode(&forged.file);
        places.iter().zip(digits.bytes()).for_each(|(&at, digit)| stand_in.file[at] = digit);
        stand_in.tripwire.extend(forged.tripwire.iter().map(|at| places[at * 4 / 3]));
    }
    Ok(stand_in)
}

/// A password file's stand-in, whose lines are as long as the real ones.
pub fn mask_passwords(passwords: &[u8]) -> StandIn {
    let mut stand_in = StandIn { file: Vec::new(), tripwire: Vec::new() };
    for line in passwords.split_inclusive(|&byte| byte == b'\n') {
        let length = encrypted::password_on(line).len();
        stand_in.tripwire.extend((length > 0).then_some(stand_in.file.len()));
        stand_in.file.extend(std::iter::repeat_n(MASK, length).chain(line[length..].iter().copied()));
    }
    stand_in
}

/// The stand-in for one key's binary encoding.
fn forge<const N: usize, E: From<Error>>(
    encoding: &[u8],
    mark: &mut impl FnMut(Private) -> Result<[u8; N], E>,
) -> Result<StandIn, E> {
    let found = key::read(encoding).map_err(|_| Error::Binary)?;
    if found.numbers.first().is_none_or(|number| number.len() < N) {
        return Err(Error::TooSmall.into());
    }
    let marker = mark(private(encoding, &found))?;
    let mut stand_in = StandIn { file: found.public_part(encoding).skeleton, tripwire: Vec::new() };
    // A loop that branches on an exponent's bits loses their label, but cannot lose the modulus's.
    if let [modulus, _] = found.public[..] {
        stand_in.tripwire.push(middle(place(encoding, modulus)));
    }
    // Anything shorter is not a number, but what follows the key.
    for (index, number) in found.places(encoding).filter(|number| number.len() >= N).enumerate() {
        fill(&mut stand_in.file[number.clone()], &marker, index as u8 % 2);
        stand_in.tripwire.push(middle(number));
    }
    Ok(stand_in)
}

fn private(encoding: &[u8], found: &Found) -> Private {
    Private {
        algorithm: found.algorithm,
        der: (!openssh::looks_private(encoding)).then(|| encoding.to_vec().into()),
        public: found.public.iter().map(|number| number.to_vec()).collect(),
        numbers: found.numbers.iter().map(|number| number.to_vec().into()).collect(),
    }
}

/// Repeats the marker up to the number's end. The start makes it a positive integer in its shortest encoding,
/// and a scalar below any curve's order. A length is odd where a real number needs a zero for its sign.
///
/// Neighbours differ in `parity`. RSA's two primes then differ by a power of two, so each has an inverse modulo the
/// other, which some libraries compute as they load a key.
fn fill(number: &mut [u8], marker: &[u8], parity: u8) {
    number.iter_mut().rev().zip(marker.iter().rev().cycle()).for_each(|(byte, value)| *byte = *value);
    match number.len() - marker.len() {
        0 => {}
        spare if spare % 2 == 1 && spare > 1 => number[..2].copy_from_slice(&[0, 0xc5 + parity]),
        _ => number[0] = 1 + parity,
    }
}

fn middle(range: Range<usize>) -> usize {
    range.start.midpoint(range.end)
}
