//! Finds a private key among the bytes of any file, such as a backup, a bundle of certificates or an archive.
//!
//! A key is known by its start, which comes before any of its secret numbers. So it is found even while it is
//! being written, and however the bytes are cut short. Text that only mentions keys is not taken for one.
//!
//! The search takes linear time: each candidate looks only a bounded way around it, and each encoding is undone once.

mod encodings;

use memchr::{memchr_iter, memmem};

pub use self::encodings::{base64_run, decode_base64};
use crate::pem::is_base64;

/// No key is longer in any spelling, so no byte of one lies further than this from its start.
pub const LONGEST_KEY: usize = 32 << 10;
/// How many bytes from the start of a key [`find_key`] may need. With fewer, it errs towards finding one.
pub const LOOKAHEAD: usize = 4 << 10;

/// The shortest key has 64 base64 characters. Examples in manuals are cut off sooner than this.
const LEAST_BASE64: usize = 48;
/// Room for the headers, such as `DEK-Info:`, between a `BEGIN` line and the base64.
const HEADERS: usize = 512;

/// The longest that an armour's label is before the words `PRIVATE KEY`, from `BEGIN` on.
const LABEL: usize = 45;
/// The secret members of a JSON Web Key, which come in any order.
const JWK_SECRETS: [&str; 6] = [r#""d""#, r#""p""#, r#""q""#, r#""dp""#, r#""dq""#, r#""qi""#];

const INTEGER: u8 = 0x02;
const OCTET_STRING: u8 = 0x04;
const OID: u8 = 0x06;
const SEQUENCE: u8 = 0x30;

/// How the OIDs of password-based encryption begin: PKCS#5's, PKCS#12's, and that of Java's key stores.
const CIPHERS: [&[u8]; 3] = [
    b"\x2a\x86\x48\x86\xf7\x0d\x01\x05",
    b"\x2a\x86\x48\x86\xf7\x0d\x01\x0c\x01",
    b"\x2b\x06\x01\x04\x01\x2a\x02",
];

/// Where the first private key in `bytes` starts, encrypted or not.
pub fn find_key(bytes: &[u8]) -> Option<usize> {
    let decoders = [encodings::in_base64, encodings::in_utf16, encodings::in_percent_encoding];
    decoders.iter().filter_map(|search| search(bytes, unencoded)).chain(unencoded(bytes)).min()
}

fn unencoded(bytes: &[u8]) -> Option<usize> {
    let first = |marker: &str, is_key: &dyn Fn(&[u8], &[u8]) -> bool| {
        memmem::find_iter(bytes, marker).find(|&at| is_key(&bytes[..at], &bytes[at + marker.len()..]))
    };
    let found = [
        memchr_iter(SEQUENCE, bytes).find(|&at| is_der(&bytes[at..])),
        memchr_iter(b'M', bytes).find(|&at| is_der_in_base64(&bytes[..at], &bytes[at..])),
        first("PRIVATE", &is_armour),
        // What `openssl pkey -text` prints.
        first("priv", &|_, after| {
            [&b":"[..], b"ateExponent:"].iter().filter_map(|it| after.strip_prefix(*it)).any(is_hex_dump)
        }),
        // PuTTY's format.
        first("Private-Lines: ", &|_, after| {
            after.first().is_some_and(u8::is_ascii_digit) && has_base64(after)
        }),
        memmem::find(bytes, b"\"kty\"").and_then(|_| {
            JWK_SECRETS.iter().filter_map(|name| first(name, &|_, after| is_json_number(after))).min()
        }),
    ];
    found.into_iter().flatten().min()
}

/// Whether a run of base64 starts here with a key, however soon it is cut short.
fn is_der_in_base64(before: &[u8], text: &[u8]) -> bool {
    // It may follow an escaped line end, whose last letter is base64 too.
    let starts_run = !before.last().is_some_and(|&byte| is_base64(byte)) || before.ends_with(b"\\n");
    // A sequence's tag and length give `M` and one of these letters.
    if !starts_run || !matches!(text, [b'M', b'C'..=b'I', ..]) {
        return false;
    }
    let (run, rest) = base64_run(text, 256);
    (rest.is_empty() || run.len() >= LEAST_BASE64) && is_der(&decode_base64(&run))
}

/// Whether the word `PRIVATE` is in the first line of PEM, or of OpenPGP's or SSH2's armour.
fn is_armour(before: &[u8], after: &[u8]) -> bool {
    // A web form writes a space as a plus.
    let [b' ' | b'+', b'K', b'E', b'Y', after @ ..] = after else { return false };
    let near = &before[before.len().saturating_sub(LABEL)..];
    let label = near.rsplit(|&byte| byte == b'-').next().unwrap_or_default().trim_ascii_start();
    let rest = after.get(1..).and_then(|it| it.strip_prefix(b"BLOCK")).unwrap_or(after).trim_ascii_start();
    let dashes = rest.iter().take_while(|&&byte| byte == b'-').count();
    label.starts_with(b"BEGIN") && dashes >= 4 && has_base64(&rest[dashes..])
}

/// Whether a key's worth of base64 starts soon, before any `END` line, or may be about to.
fn has_base64(text: &[u8]) -> bool {
    let near = &text[..text.len().min(HEADERS)];
    let end = memmem::find(near, b"----").unwrap_or(near.len());
    let mut at = 0;
    while let Some(skipped) = near[..end].iter().skip(at).position(|&byte| is_base64(byte)) {
        at += skipped;
        let (run, rest) = base64_run(&text[at..], HEADERS);
        let kinds = [u8::is_ascii_lowercase, u8::is_ascii_uppercase, u8::is_ascii_digit];
        let is_key = run.len() >= LEAST_BASE64 && kinds.iter().all(|kind| run.iter().any(kind));
        if is_key || run.len() < LEAST_BASE64 && rest.is_empty() && text[..at].trim_ascii().is_empty() {
            return true;
        }
        at = text.len() - rest.len();
    }
    false
}

/// Whether `text` begins with a line end, and bytes in hex with colons between them.
fn is_hex_dump(text: &[u8]) -> bool {
    let fits = |(at, byte): (usize, &u8)| if at % 3 == 2 { *byte == b':' } else { byte.is_ascii_hexdigit() };
    let digits = text.trim_ascii_start();
    matches!(text, [b'\r' | b'\n', ..]) && !digits.is_empty() && digits.iter().take(24).enumerate().all(fits)
}

/// Whether the value after a member's name is a number of 256 bits or more, in base64url.
fn is_json_number(text: &[u8]) -> bool {
    let value =
        text.trim_ascii_start().strip_prefix(b":").and_then(|it| it.trim_ascii_start().strip_prefix(b"\""));
    let is_digit = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_".contains(byte);
    value.is_some_and(|value| !value.is_empty() && value.iter().take(42).all(is_digit))
}

/// If `bytes` begins with a value that has this tag: the length that it claims, and all that follows its header.
/// A DER library will not do, since the value may be cut short.
fn header(tag: u8, bytes: &[u8]) -> Option<(usize, &[u8])> {
    match bytes.strip_prefix(&[tag])? {
        [length @ ..=0x7f, rest @ ..] | [0x81, length, rest @ ..] => Some((usize::from(*length), rest)),
        [0x82, high, low, rest @ ..] => Some((usize::from(u16::from_be_bytes([*high, *low])), rest)),
        _ => None,
    }
}

/// Whether `bytes` begins as a key does in PKCS#8, encrypted or not, PKCS#1, SEC 1, or DSA's traditional form.
fn is_der(bytes: &[u8]) -> bool {
    let Some((size, fields)) = header(SEQUENCE, bytes) else { return false };
    // An algorithm and then an octet string, with the algorithm's OID.
    let wrapped = |fields| {
        let (length, algorithm) = header(SEQUENCE, fields)?;
        let (octets, _) = header(OCTET_STRING, algorithm.get(length..)?)?;
        (octets >= 22 && length + octets < size).then_some(header(OID, algorithm)?.1)
    };
    let Some([version @ (0 | 1), fields @ ..]) = fields.strip_prefix(&[INTEGER, 1]) else {
        return wrapped(fields).is_some_and(|oid| CIPHERS.iter().any(|cipher| oid.starts_with(cipher)));
    };
    if let Some((modulus, _)) = header(INTEGER, fields) {
        return modulus >= 64 && (2 * modulus..6 * modulus).contains(&size);
    }
    if let Some((scalar @ 20..=72, rest)) = header(OCTET_STRING, fields) {
        // The curve or the public point follows, if anything does.
        return *version == 1
            && (size == scalar + 5
                || size > scalar + 5 && matches!(rest.get(scalar), None | Some(0xa0 | 0xa1)));
    }
    wrapped(fields).is_some()
}
