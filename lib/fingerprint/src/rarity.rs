//! Judges how unlikely a piece of text is to be in another file by chance.
//!
//! One sentence or one record is rare enough to be an excerpt. Programs share their idioms, so it takes several lines of one.

use std::collections::HashSet;

use memchr::memmem;

/// The rarity of the shortest excerpt.
pub const EXCERPT: usize = 128;
/// What a letter of a sentence or a record counts for. One of a program counts for 1.
const PLAIN: usize = 4;
/// A sentence or a record has so many words or fields at least.
const LEAST_FIELDS: usize = 4;
/// A longer line is judged by its start.
const LONGEST_LINE: usize = 256;

/// How the lines begin that many programs share, though they are long.
#[rustfmt::skip]
const STOCK_STARTS: [&str; 12] = [
    "import ", "from ", "use ", "using ", "package ", "require", "include ", "export {", "<?", "<!", "<meta ", "<link ",
];
/// And what they contain.
const STOCK_PARTS: [&str; 4] = ["://", "require(", "bcdefg", "__esModule"];
const LICENCE_WORDS: [&str; 6] = ["licens", "licenc", "copyright", "warrant", "redistribut", "free software"];
/// A licence is known by one of those within so many lines.
const NEARBY: usize = 3;

/// The rarity of a piece of one of a text's lines, which counts the letters and digits of its different words.
pub fn of(piece: &[u8], lines: &[&[u8]], number: usize) -> u8 {
    let nearby = &lines[number.saturating_sub(NEARBY)..lines.len().min(number + 1 + NEARBY)];
    let nearby = Vec::from_iter(nearby.iter().map(|line| &line[..line.len().min(LONGEST_LINE)]));
    let line = &lines[number][..lines[number].len().min(LONGEST_LINE)];
    let is_stock = STOCK_STARTS.iter().any(|it| line.starts_with(it.as_bytes()))
        || has_any(line, &STOCK_PARTS)
        || has_any(&nearby.concat().to_ascii_lowercase(), &LICENCE_WORDS);
    let words: HashSet<_> = piece.split(|byte| byte.is_ascii() && !byte.is_ascii_alphanumeric()).collect();
    let letters: usize = words.iter().map(|word| word.len()).sum();
    if is_stock { 0 } else { (letters * of_letter(line)).try_into().unwrap_or(u8::MAX) }
}

fn of_letter(line: &[u8]) -> usize {
    let fields =
        line.split(|byte| b" \t,;|".contains(byte)).filter(|it| it.iter().any(u8::is_ascii_alphanumeric));
    let symbols = line.iter().filter(|byte| b"()[]{}<>=_\\`*&/".contains(byte)).count();
    let is_code = symbols * 20 > line.len() || line.ends_with(b";") || memmem::find(line, b"\": ").is_some();
    if fields.count() >= LEAST_FIELDS && !is_code { PLAIN } else { 1 }
}

fn has_any(text: &[u8], parts: &[&str]) -> bool {
    parts.iter().any(|part| memmem::find(text, part.as_bytes()).is_some())
}
