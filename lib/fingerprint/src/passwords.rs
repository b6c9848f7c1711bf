//! Finds the places where text gives a password. One that may be an ordinary word is sought only there.

use std::ops::RangeInclusive;
use std::sync::LazyLock;

use aho_corasick::{AhoCorasick, MatchKind};
use memchr::{memchr_iter, memrchr};

/// The lengths of such a password.
pub const LENGTHS: RangeInclusive<usize> = 4..=15;
/// How far a password may be from the word that announces it.
const REACH: usize = 64;

/// Each of these is in the name of a credential.
const STEMS: [&str; 5] = ["pass", "pwd", "secret", "token", "identified by"];
/// The options of `mysql`, `sshpass`, `zip`, `redis-cli` and `ldapsearch`.
const OPTIONS: [&str; 4] = [" -p", " -P", " -a", " -w"];
/// `curl`'s, which `user:password` follows.
const USER_OPTIONS: [&str; 2] = [" -u", " --user"];
/// What may come between the name and the password, after other words.
const LINKS: [&[u8]; 6] = [b" is", b" was", b" to", b" now", b":", b"="];

static CUES: LazyLock<AhoCorasick> = LazyLock::new(|| {
    let capitalised = |stem: &str| stem[..1].to_uppercase() + &stem[1..];
    let stems = STEMS.into_iter().flat_map(|stem| [stem.to_owned(), stem.to_uppercase(), capitalised(stem)]);
    let others = OPTIONS.into_iter().chain(USER_OPTIONS).map(String::from);
    // Only a leftmost search uses vector instructions.
    let mut builder = AhoCorasick::builder();
    builder.match_kind(MatchKind::LeftmostFirst).build(stems.chain(others)).expect("the patterns are few")
});

/// Calls `test` with each whole word that stands where a password does, until it gives something.
pub fn find_map<T>(bytes: &[u8], test: impl Fn(&[u8]) -> Option<T>) -> Option<T> {
    let starting = |text: &[u8]| {
        let ends_word = |&end: &usize| !text.get(end).is_some_and(is_in_word);
        LENGTHS.filter(ends_word).find_map(|end| test(text.get(..end)?))
    };
    let following = |text: &[u8]| {
        let skipped = text.iter().take(REACH).take_while(|byte| b" \t\r\n:=>\"'`*".contains(byte)).count();
        starting(&text[skipped..])
    };
    let preceding = |at: usize| &bytes[at.saturating_sub(REACH)..at];
    let in_url = |before: &[u8]| test(&before[memrchr(b':', before)? + 1..]);
    let announced = CUES.find_iter(bytes).find_map(|cue| {
        let (before, after) = (preceding(cue.start()), &bytes[cue.end()..]);
        let near = &after[..after.len().min(REACH)];
        let ends_sentence = |&at: &usize| matches!(near[at..], [b'\n', ..] | [b'.' | b'?' | b'!', b' ', ..]);
        let line = &near[..(0..near.len()).find(ends_sentence).unwrap_or(near.len())];
        let is_one_of = |cues: &[&str]| cues.iter().any(|it| it.as_bytes() == &bytes[cue.range()]);
        if is_one_of(&OPTIONS) {
            following(after)
        } else if is_one_of(&USER_OPTIONS) {
            let login = line.trim_ascii_start();
            let end = login.iter().position(|byte| b" :".contains(byte))?;
            starting(login[end..].strip_prefix(b":")?)
        } else {
            let name = line.iter().take_while(|byte| is_in_word(byte)).count();
            let is_ending = |it: &&str| line[..name].eq_ignore_ascii_case(it.as_bytes());
            ["", "wd", "word", "phrase", "code"].iter().find(|it| is_ending(it))?;
            let links = (name..=line.len()).filter(|&at| LINKS.iter().any(|it| line[..at].ends_with(it)));
            let is_apart =
                |&at: &usize| !after[at..].first().is_some_and(is_in_word) || !is_in_word(&line[at - 1]);
            let mut starts = links.filter(is_apart).chain([name]);
            starts.find_map(|at| following(&after[at..])).or_else(|| test(named_first(before)?))
        }
    });
    announced.or_else(|| memchr_iter(b'@', bytes).map(preceding).find_map(in_url))
}

/// The first word of "WORD is the" or "WORD as your", at the end of `text`.
fn named_first(text: &[u8]) -> Option<&[u8]> {
    let mut words = text.rsplit(|byte| b" \t\r\n\"'`".contains(byte)).filter(|word| !word.is_empty());
    words.by_ref().take(4).find(|word| matches!(*word, b"is" | b"as"))?;
    words.next()
}

fn is_in_word(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || *byte == b'_'
}
