//! Chooses the parts of a secret file that would give a copy away.
//!
//! A password or a token is *telling*: one is enough. A line of a script is not, since ordinary files have some of the
//! same lines, so a copy needs many, or a run of rare ones. A password that may be an ordinary word is sought only
//! where text [gives one](crate::passwords). A value is never cut up, or a guess at a part of it could be tested.

use std::ops::Range;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use memchr::memmem;

use crate::{passwords, rarity};

/// In base64, this is 64 characters.
pub const LONGEST: usize = 48;
const SHORTEST_PASSWORD: usize = 8;
const SHORTEST_LINE: usize = 12;
const SHORTEST_RANDOM: usize = 16;
/// A file of one line, or of binary data, is a single value up to this size.
const LONGEST_VALUE: usize = 256;
/// A copy has over half of a file's common pieces, by size, but within these bounds.
const ENOUGH_TEXT: (usize, usize) = (64, 2 << 10);
const ENOUGH_BINARY: (usize, usize) = (64, MOST_ENOUGH);
pub const MOST_ENOUGH: usize = 16 << 10;

/// How the names of credentials end. The first five are for passwords.
const NAMES: [&str; 9] =
    ["pass", "passwd", "password", "passphrase", "pwd", "secret", "token", "key", "bearer"];
const COMMENTS: [&str; 4] = ["#", "//", "--", ";"];
const BLOCK_COMMENTS: [(&str, &str); 2] = [("/*", "*/"), ("<!--", "-->")];
/// What stands where a password would, in programs and manuals.
#[rustfmt::skip]
const PLACEHOLDERS: [&str; 12] = [
    "true", "false", "none", "null", "string", "required", "optional", "value", "name", "file", "user", "username",
];

#[derive(Default)]
pub struct Pieces<'a> {
    pub telling: Vec<Vec<u8>>,
    /// Each with its rarity.
    pub common: Vec<(&'a [u8], u8)>,
    pub words: Vec<Vec<u8>>,
    bounds: (usize, usize),
}

impl<'a> Pieces<'a> {
    /// `format` and `fields` are as a rule has them.
    pub fn of(file: &'a [u8], format: &str, fields: &[String]) -> Self {
        let mut pieces = Self::default();
        let parsed = credential::find(file, format, fields).ok().filter(|_| format != "raw");
        let is_short = file.len() <= LONGEST_VALUE;
        if let Some(found) = parsed {
            for value in found.values {
                pieces.add_value(&value.bytes);
                pieces.add_field(file, value.place);
            }
        } else if is_binary(file) || is_short && str::from_utf8(file).is_err() {
            pieces.add_binary(file);
        } else if let [_, text, _] = credential::split_margins(file)
            && is_short
            && !text.contains(&b'\n')
        {
            pieces.add_value(text);
            pieces.add_credentials(text);
        } else {
            pieces.add_text(file);
        }
        pieces
    }

    pub fn of_text(text: &'a [u8]) -> Self {
        let mut pieces = Self::default();
        pieces.add_text(text);
        pieces
    }

    /// How many bytes of common pieces make a copy, of `total` that are sought.
    pub fn enough(&self, total: usize) -> usize {
        (total / 2 + 1).clamp(self.bounds.0, self.bounds.1).min(total).max(1)
    }

    /// The end is taken, since tokens of one kind begin alike.
    fn tell(&mut self, piece: &[u8]) {
        self.telling.push(piece[piece.len().saturating_sub(LONGEST)..].to_vec());
    }

    fn add_value(&mut self, value: &[u8]) {
        if is_distinctive(value) {
            self.tell(value);
            words(value).filter(|word| is_random(word)).for_each(|word| self.tell(word));
        } else if !value.is_empty() {
            self.add_word(value);
            // It may be an ordinary word, but its base64 is none.
            for end in [&b""[..], b"\n"] {
                self.tell(STANDARD.encode([value, end].concat()).as_bytes());
            }
        }
    }

    fn add_word(&mut self, word: &[u8]) {
        let is_stock = NAMES.iter().chain(&PLACEHOLDERS).any(|it| word.eq_ignore_ascii_case(it.as_bytes()));
        if passwords::LENGTHS.contains(&word.len()) && !is_stock {
            self.words.push(word.to_vec());
        }
    }

    /// A value as the file spells it. One that may be an ordinary word is sought with what comes before it.
    fn add_field(&mut self, file: &[u8], place: Range<usize>) {
        let line = file[..place.start].iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1);
        let named = &file[line.max(place.start.saturating_sub(SHORTEST_LINE))..place.end];
        if is_distinctive(&file[place.clone()]) {
            self.tell(&file[place]);
        } else if place.len() >= SHORTEST_PASSWORD / 2 && named.len() >= SHORTEST_LINE {
            self.tell(named);
        }
    }

    fn add_binary(&mut self, file: &'a [u8]) {
        let is_varied = |piece: &&[u8]| {
            let firsts = piece.iter().enumerate().filter(|(at, byte)| !piece[..*at].contains(byte));
            firsts.count() > piece.len() / 2
        };
        self.bounds = ENOUGH_BINARY;
        if file.len() > LONGEST_VALUE {
            return self.common.extend(file.chunks_exact(LONGEST).filter(is_varied).map(|it| (it, 0)));
        }
        file.chunks_exact(SHORTEST_RANDOM).filter(is_varied).for_each(|piece| self.tell(piece));
    }

    /// Comments are left out, as licences are, and so are certificates, which are public.
    fn add_text(&mut self, file: &'a [u8]) {
        self.bounds = ENOUGH_TEXT;
        let (mut is_public, mut comment) = (false, None);
        let lines = Vec::from_iter(file.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii));
        for (&line, of_letter) in lines.iter().zip(rarity::of_letters(&lines)) {
            if line.starts_with(b"-----") {
                let labels = [&b"CERTIFICATE-----"[..], b"PUBLIC KEY-----", b"PARAMETERS-----"];
                is_public = line.starts_with(b"-----BEGIN") && labels.iter().any(|it| line.ends_with(it));
            } else if !is_public {
                self.add_credentials(line);
                let starts_with = |mark: &str| line.starts_with(mark.as_bytes());
                comment = comment.or(BLOCK_COMMENTS.into_iter().find(|(start, _)| starts_with(start)));
                let code = match comment {
                    Some((_, end)) => memmem::find(line, end.as_bytes()).map(|at| &line[at + end.len()..]),
                    None => Some(line).filter(|_| !COMMENTS.into_iter().any(starts_with)),
                };
                comment.take_if(|_| code.is_some());
                let pieces = code.unwrap_or_default().chunks(LONGEST).filter(|it| it.len() >= SHORTEST_LINE);
                self.common.extend(pieces.map(|piece| (piece, rarity::of(piece, of_letter))));
            }
        }
    }

    /// Takes what follows a name such as `password`. In a line with no spaces, as `htpasswd` writes, it takes whatever
    /// looks random. Elsewhere that may be a well-known constant.
    fn add_credentials(&mut self, line: &[u8]) {
        let is_bare = line.len() <= LONGEST_VALUE && !line.iter().any(|byte| b" \t\"'".contains(byte));
        setting(line).into_iter().for_each(|word| self.add_word(word));
        let mut is_named = false;
        for term in line.split(|byte| b" \t\"'=:,".contains(byte)).filter(|term| !term.is_empty()) {
            if is_named || is_bare || term.len() == line.len() {
                words(term).filter(|word| is_random(word)).for_each(|word| self.tell(word));
            }
            let is_code = matches!(term, [b'$' | b'/', ..]) || term.iter().any(|it| b"()[]{}.;".contains(it));
            if is_named && !is_code && term.iter().any(u8::is_ascii_digit) && is_distinctive(term) {
                self.tell(term);
            }
            let ends_in = |name: &&str| {
                term[term.len().saturating_sub(name.len())..].eq_ignore_ascii_case(name.as_bytes())
            };
            is_named = NAMES.iter().any(ends_in);
        }
    }
}

/// A log's escapes and a stray control character leave it text.
pub fn is_binary(bytes: &[u8]) -> bool {
    let is_odd = |byte: &&u8| byte.is_ascii_control() && !byte.is_ascii_whitespace() && **byte != 0x1b;
    bytes.iter().filter(is_odd).count() > bytes.len() / (LONGEST_VALUE + 1)
}

/// The value in a line that does nothing but set a password, as `DB_PASSWORD=WORD` or `password: "WORD"` does.
fn setting(line: &[u8]) -> Option<&[u8]> {
    let (name, value) = line.split_at(line.iter().position(|byte| b"=:".contains(byte))?);
    let name = name.trim_ascii_end().to_ascii_lowercase();
    let name = name.strip_suffix(b"\"").unwrap_or(&name);
    let mut terms = value[1..].split(|byte| b" \t\"',;".contains(byte)).filter(|term| !term.is_empty());
    let is_word = |word: &&[u8]| word.iter().all(u8::is_ascii_alphanumeric);
    let is_password = NAMES[..5].iter().any(|it| name.ends_with(it.as_bytes()));
    terms.next().filter(|word| is_password && is_word(word) && terms.next().is_none())
}

/// Whether a value is unlikely to be a word or a number that an ordinary file has too.
fn is_distinctive(value: &[u8]) -> bool {
    let is_mixed = value.iter().any(u8::is_ascii_alphabetic) && !value.iter().all(u8::is_ascii_alphabetic);
    let is_varied = value.windows(2).filter(|pair| pair[0] != pair[1]).count() >= SHORTEST_PASSWORD / 2;
    is_varied && value.len() >= if is_mixed { SHORTEST_PASSWORD } else { SHORTEST_RANDOM }
}

fn words(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(|byte| !byte.is_ascii_alphanumeric() && !b"+/_-".contains(byte))
}

/// Whether a word goes between digits, capitals and small letters more often than a name in a program does.
fn is_random(word: &[u8]) -> bool {
    let changes = word.windows(2).filter(|pair| {
        matches!(
            pair,
            [b'0'..=b'9', b'A'..=b'Z' | b'a'..=b'z']
                | [b'A'..=b'Z' | b'a'..=b'z', b'0'..=b'9']
                | [b'a'..=b'z', b'A'..=b'Z']
        )
    });
    // JSON in base64 begins so, and many web tokens have the same header.
    word.len() >= SHORTEST_RANDOM && !word.starts_with(b"eyJ") && changes.count() * 4 >= word.len()
}
