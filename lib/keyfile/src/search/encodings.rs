//! Undoes the encodings that a whole key file gets on its travels, so that the result can be searched.

use std::iter::successors;

use base64::Engine;
use memchr::memmem;
use zeroize::Zeroizing;

use crate::pem::{BASE64, is_base64};

/// Says where the first key in the decoded bytes starts.
type Search = fn(&[u8]) -> Option<usize>;

/// Base64 is decoded from wherever this many of its characters stand in a row. A PEM file's first line gives more.
const STRETCH: usize = 32;

/// As Kubernetes keeps a PEM or PKCS#12 file. The bytes may begin anywhere in a run, so each alignment is tried.
pub fn in_base64(bytes: &[u8], search: Search) -> Option<usize> {
    let mut start = 0;
    while let Some(stretch) = bytes.get(start..start + STRETCH) {
        if let Some(last_other) = stretch.iter().rposition(|&byte| !is_base64(byte)) {
            start += last_other + 1;
            continue;
        }
        let (run, rest) = base64_run(&bytes[start..], usize::MAX);
        let found = (0..4).filter_map(|skip| Some(skip + search(&decode_base64(&run[skip..]))? * 4 / 3));
        if let Some(characters) = found.min() {
            return Some(bytes.len() - base64_run(&bytes[start..], characters).1.len());
        }
        start = bytes.len() - rest.len();
    }
    None
}

/// In either byte order, as PowerShell and Notepad save text. The text may be base64, as from `kubectl get secret`.
pub fn in_utf16(bytes: &[u8], search: Search) -> Option<usize> {
    // In base64, PEM's dashes give `LS0t` however they are aligned, and all but the shortest DER begins with `MI`.
    let marks = [&b"P\0R\0I\0V\0"[..], b"L\0S\x000\0t\0", b"M\0I\0"];
    marks.iter().find_map(|mark| memmem::find(bytes, mark))?;
    let search = |text: &[u8]| search(text).into_iter().chain(in_base64(text, search)).min();
    let every_other =
        |first: usize| Zeroizing::new(Vec::from_iter(bytes[first..].iter().step_by(2).copied()));
    (0..2).filter_map(|first| Some(first + 2 * search(&every_other(first))?)).min()
}

/// As in a URL or a web form.
pub fn in_percent_encoding(bytes: &[u8], search: Search) -> Option<usize> {
    ["PRIVATE%20KEY", "PRIVATE+KEY"].iter().find_map(|words| memmem::find(bytes, words.as_bytes()))?;
    let digit = |at: usize| Some(char::from(*bytes.get(at)?).to_digit(16).map(|digit| digit as u8));
    // The byte that is spelt at an offset, and the next offset. An escape that is cut short ends the text.
    let read = |at: usize| match *bytes.get(at)? {
        b'%' => {
            Some(digit(at + 1)?.zip(digit(at + 2)?).map_or((b'%', at + 1), |(a, b)| (a << 4 | b, at + 3)))
        }
        byte => Some((byte, at + 1)),
    };
    let offsets = || successors(Some(0), |&at| Some(read(at)?.1));
    let mut decoded = Zeroizing::new(Vec::with_capacity(bytes.len()));
    decoded.extend(offsets().map_while(read).map(|(byte, _)| byte));
    offsets().nth(search(&decoded)?)
}

/// Up to `most` base64 characters that begin `text`, across line ends, and the text that follows them.
pub fn base64_run(text: &[u8], most: usize) -> (Zeroizing<Vec<u8>>, &[u8]) {
    let (mut lines, mut count, mut rest) = (Vec::new(), 0, text);
    while count < most {
        let length = rest.iter().take(most - count).take_while(|&&byte| is_base64(byte)).count();
        lines.extend(rest.split_off(..length).filter(|line| !line.is_empty()));
        count += length;
        rest = match rest {
            [b'\r' | b'\n', rest @ ..] => rest.trim_ascii_start(),
            [b'\\', b'r' | b'n', rest @ ..] => rest,
            // JSON may escape a slash.
            [b'\\', b'/', ..] => &rest[1..],
            _ => break,
        };
    }
    (Zeroizing::new(lines.concat()), rest)
}

/// A last character that completes no byte is left out.
pub fn decode_base64(run: &[u8]) -> Zeroizing<Vec<u8>> {
    let whole = run.len() - usize::from(run.len() % 4 == 1);
    Zeroizing::new(BASE64.decode(&run[..whole]).unwrap_or_default())
}
