//! Judges how unlikely a piece of text is to be in another file by chance.
//!
//! One sentence or one record is rare enough to be an excerpt. Programs share their idioms, so it takes several lines of one.

use std::sync::LazyLock;

use aho_corasick::AhoCorasick;

/// The rarity of the shortest excerpt.
pub const EXCERPT: usize = 128;
/// What a letter of a sentence or a record counts for. One of a program counts for 1.
const PLAIN: u8 = 4;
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

static STOCK: LazyLock<AhoCorasick> = LazyLock::new(|| {
    let mut builder = AhoCorasick::builder();
    builder
        .ascii_case_insensitive(true)
        .build(LICENCE_WORDS.iter().chain(&STOCK_PARTS))
        .expect("the patterns are few")
});

/// What a letter counts for in each of a text's lines.
pub fn of_letters(lines: &[&[u8]]) -> Vec<u8> {
    let starts = || lines.iter().map(|line| &line[..line.len().min(LONGEST_LINE)]);
    let mut values = Vec::from_iter(starts().map(of_letter));
    for (number, line) in starts().enumerate() {
        for found in STOCK.find_iter(line) {
            let reach = if found.pattern().as_usize() < LICENCE_WORDS.len() { NEARBY } else { 0 };
            values[number.saturating_sub(reach)..lines.len().min(number + 1 + reach)].fill(0);
        }
    }
    values
}

/// The rarity of a piece, which counts the letters and digits of its different words.
pub fn of(piece: &[u8], of_letter: u8) -> u8 {
    let mut words = Vec::from_iter(piece.split(|byte| byte.is_ascii() && !byte.is_ascii_alphanumeric()));
    words.sort_unstable();
    words.dedup();
    words.iter().fold(0_u8, |sum, word| sum.saturating_add((word.len() as u8).saturating_mul(of_letter)))
}

fn of_letter(line: &[u8]) -> u8 {
    if STOCK_STARTS.iter().any(|it| line.starts_with(it.as_bytes())) {
        return 0;
    }
    let fields =
        line.split(|byte| b" \t,;|".contains(byte)).filter(|it| it.iter().any(u8::is_ascii_alphanumeric));
    let symbols = line.iter().filter(|byte| b"()[]{}<>=_\\`*&/".contains(byte)).count();
    let is_code =
        symbols * 20 > line.len() || line.ends_with(b";") || line.windows(3).any(|it| it == b"\": ");
    if fields.count() >= LEAST_FIELDS && !is_code { PLAIN } else { 1 }
}
