//! Path patterns: `*` stops at `/`, and `**` does not. As a whole component, `**` may also stand for no
//! component, so `/a/**` covers `/a` itself and `/a/**/b` covers `/a/b`.
//!
//! A pattern is a literal prefix and then a small automaton, whose set of live positions is one integer.
//! Matching takes linear time and allocates nothing. Running two automata side by side decides exactly
//! whether one pattern contains or overlaps another.

use std::collections::{BTreeSet, HashSet};

use derive_more::{Display, Into};
use serde::{Deserialize, Serialize};

use crate::overlap::Overlap;

#[derive(Clone, Debug, Display, Into, PartialEq, Eq, Serialize, Deserialize)]
#[display("{text}")]
#[serde(try_from = "String", into = "String")]
pub struct Glob {
    #[into]
    text: String,
    /// How many bytes of `text` come before the first token.
    prefix: usize,
    tokens: Vec<Token>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Token {
    Byte(u8),
    Star,
    DoubleStar,
    /// The `/**` that follows may be skipped.
    Optional,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum State {
    /// This many bytes of the prefix have matched.
    Prefix(usize),
    /// Bit n is set if token n may come next.
    Tokens(u128),
}

/// Comparing patterns can take exponential time. Past this many states, neither counts as more specific.
const MAX_STATES: usize = 100_000;
/// A pattern that has this many states of its own is refused.
const MAX_OWN_STATES: usize = 1000;

impl Glob {
    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// The leading directories that hold no wildcard, or the whole path if it has none.
    pub fn fixed_part(&self) -> &str {
        let end = self.text.find('*').map(|star| self.text[..star].rfind('/').unwrap_or(0));
        &self.text[..end.unwrap_or(self.text.len())]
    }

    pub fn matches(&self, path: &[u8]) -> bool {
        self.run(path).is_some_and(|state| self.accepts(state))
    }

    /// Whether the same names match inside directory `a` as inside `b`. It may err towards `false`.
    pub fn same_inside(&self, a: &[u8], b: &[u8]) -> bool {
        self.inside(a) == self.inside(b)
    }

    /// Whether any name inside a directory matches. It may err towards `true`.
    pub fn may_match_inside(&self, directory: &[u8]) -> bool {
        self.inside(directory) != State::Tokens(0)
    }

    fn inside(&self, directory: &[u8]) -> State {
        self.run(directory).map_or(State::Tokens(0), |state| self.step(state, b'/'))
    }

    fn run(&self, path: &[u8]) -> Option<State> {
        let prefix = &self.text.as_bytes()[..self.prefix];
        match path.strip_prefix(prefix) {
            Some(rest) => {
                Some(rest.iter().fold(self.after(self.prefix), |state, &byte| self.step(state, byte)))
            }
            None => prefix.starts_with(path).then_some(State::Prefix(path.len())),
        }
    }

    pub(crate) fn compare(&self, other: &Self) -> Overlap {
        let (mine, theirs) = (&self.text.as_bytes()[..self.prefix], &other.text.as_bytes()[..other.prefix]);
        if !mine.starts_with(theirs) && !theirs.starts_with(mine) {
            return Overlap::DISJOINT;
        }
        // NUL is in no pattern, so it stands for every byte that neither names.
        let alphabet: BTreeSet<u8> = self.text.bytes().chain(other.text.bytes()).chain([b'/', 0]).collect();
        let mut overlap = Overlap::default();
        let mut seen = HashSet::new();
        let mut pending = vec![(self.after(0), other.after(0), false)];
        while let Some((left, right, after_slash)) = pending.pop() {
            if seen.len() > MAX_STATES {
                return Overlap { both: true, ..Overlap::DISJOINT };
            }
            // Only normalised paths count: neither the whole nor any component is empty.
            if !after_slash && !seen.is_empty() {
                overlap.note(self.accepts(left), other.accepts(right));
            }
            for &byte in alphabet.iter().filter(|&&byte| !(after_slash && byte == b'/')) {
                let next = (self.step(left, byte), other.step(right, byte), byte == b'/');
                if seen.insert(next) {
                    pending.push(next);
                }
            }
        }
        // The root is the one path that ends with a slash.
        overlap.note(self.matches(b"/"), other.matches(b"/"));
        overlap
    }

    fn is_intricate(&self) -> bool {
        let alphabet: BTreeSet<u8> = self.text.bytes().chain([0]).collect();
        let (mut seen, mut pending) = (HashSet::new(), vec![self.after(self.prefix)]);
        while let Some(state) = pending.pop().filter(|_| seen.len() < MAX_OWN_STATES) {
            pending.extend(
                alphabet.iter().map(|&byte| self.step(state, byte)).filter(|&next| seen.insert(next)),
            );
        }
        seen.len() >= MAX_OWN_STATES
    }

    fn after(&self, matched: usize) -> State {
        if matched < self.prefix { State::Prefix(matched) } else { self.skip_empty(1) }
    }

    fn step(&self, state: State, byte: u8) -> State {
        match state {
            State::Prefix(n) if self.text.as_bytes()[n] == byte => self.after(n + 1),
            State::Prefix(_) | State::Tokens(0) => State::Tokens(0),
            State::Tokens(live) => {
                let moves = self.tokens.iter().enumerate().filter(|(n, _)| live >> n & 1 == 1);
                self.skip_empty(moves.fold(0, |next, (n, token)| match *token {
                    Token::Byte(expected) if expected == byte => next | 2 << n,
                    Token::Star if byte != b'/' => next | 1 << n,
                    Token::DoubleStar => next | 1 << n,
                    _ => next,
                }))
            }
        }
    }

    /// Adds the positions that wildcards reach by matching nothing.
    fn skip_empty(&self, live: u128) -> State {
        State::Tokens(self.tokens.iter().enumerate().fold(live, |live, (n, token)| match token {
            _ if live >> n & 1 == 0 => live,
            Token::Byte(_) => live,
            Token::Star | Token::DoubleStar => live | 1 << (n + 1),
            Token::Optional => live | 1 << (n + 1) | 1 << (n + 3),
        }))
    }

    fn accepts(&self, state: State) -> bool {
        matches!(state, State::Tokens(live) if live >> self.tokens.len() & 1 == 1)
    }
}

impl TryFrom<String> for Glob {
    /// What to change.
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let mut prefix = text.find('*').unwrap_or(text.len());
        if prefix < text.len() && text[..prefix].ends_with('/') {
            prefix -= 1;
        }
        let mut tokens = Vec::new();
        let mut rest = &text.as_bytes()[prefix..];
        loop {
            let (next, length): (&[Token], usize) = match rest {
                [] => break,
                [b'/', b'*', b'*'] | [b'/', b'*', b'*', b'/', ..] => {
                    (&[Token::Optional, Token::Byte(b'/'), Token::DoubleStar], 3)
                }
                [b'*', b'*', ..] => (&[Token::DoubleStar], 2),
                [b'*', ..] => (&[Token::Star], 1),
                [byte, ..] => (&[Token::Byte(*byte)], 1),
            };
            tokens.extend_from_slice(next);
            rest = &rest[length..];
        }
        if tokens.len() >= u128::BITS as usize {
            return Err("use at most 120 characters from the first * on");
        }
        Ok(Self { text, prefix, tokens })
    }
}

/// Removes `.`, `..` and spare slashes from an absolute path, without looking at any file.
pub fn normalise(path: &[u8]) -> Vec<u8> {
    // Most are normal already. With no early exit, this compiles to vector code.
    let pairs = path.iter().zip(path.iter().skip(1));
    let is_suspect =
        pairs.fold(false, |found, (&byte, &next)| found | (byte == b'/') & matches!(next, b'.' | b'/'));
    if !is_suspect && path.starts_with(b"/") && !path.ends_with(b"/") {
        return path.to_vec();
    }
    let mut normal = Vec::with_capacity(path.len());
    for component in path.split(|&byte| byte == b'/') {
        match component {
            b"" | b"." => {}
            b".." => normal.truncate(normal.iter().rposition(|&byte| byte == b'/').unwrap_or(0)),
            name => {
                normal.push(b'/');
                normal.extend_from_slice(name);
            }
        }
    }
    if normal.is_empty() {
        normal.push(b'/');
    }
    normal
}

/// Reads a path as a policy spells it. A final slash means the whole tree. The error says what to change.
pub(crate) fn path_pattern(text: &str) -> Result<Glob, &'static str> {
    if !text.starts_with('/') {
        return Err("give an absolute path, which starts with /");
    }
    if text.split('/').any(|component| component == "..") {
        return Err("write it without `..`");
    }
    // Taken literally, a shell's wildcard would match nothing, and leave a secret unlabelled.
    if text.contains(['?', '[', '{', '$']) || text.contains(char::is_control) {
        return Err("only * and ** are wildcards, so use * in place of ?, [, {, $ or a control character");
    }
    let tree = if text.ends_with('/') && !text.ends_with("**/") { "**" } else { "" };
    let normal = String::from_utf8_lossy(&normalise(format!("{text}{tree}").as_bytes())).into_owned();
    let glob = Glob::try_from(normal)?;
    if glob.is_intricate() { Err("it is too intricate, so use fewer wildcards after **") } else { Ok(glob) }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The meaning of a pattern, by backtracking.
    fn slow_match(pattern: &[u8], path: &[u8]) -> bool {
        let mut splits = (0..=path.len()).map(|n| path.split_at(n));
        match pattern {
            [] => path.is_empty(),
            [b'/', b'*', b'*', rest @ ..] if matches!(rest, [] | [b'/', ..]) && slow_match(rest, path) => {
                true
            }
            [b'*', b'*', rest @ ..] => splits.any(|(_, tail)| slow_match(rest, tail)),
            [b'*', rest @ ..] => splits.any(|(head, tail)| !head.contains(&b'/') && slow_match(rest, tail)),
            [byte, rest @ ..] => path.first() == Some(byte) && slow_match(rest, &path[1..]),
        }
    }

    /// Every normalised path with up to `length` characters of `alphabet` after its first slash.
    fn paths(alphabet: &str, length: usize) -> Vec<String> {
        let longer = |paths: &Vec<String>| {
            Some(paths.iter().flat_map(|path| alphabet.chars().map(move |c| format!("{path}{c}"))).collect())
        };
        let all = std::iter::successors(Some(vec!["/".to_owned()]), longer).take(length + 1).flatten();
        all.filter(|path| normalise(path.as_bytes()) == path.as_bytes()).collect()
    }

    #[test]
    fn matching_and_comparing_agree_with_brute_force() {
        let names = paths("ab/", 7);
        let globs = paths("a*/", 4).into_iter().map(|text| Glob::try_from(text).unwrap());
        let table: Vec<(Glob, Vec<bool>)> = globs
            .map(|glob| {
                let row =
                    names.iter().map(|name| slow_match(glob.text.as_bytes(), name.as_bytes())).collect();
                (glob, row)
            })
            .collect();
        for (left, in_left) in &table {
            assert!(
                names.iter().zip(in_left).all(|(name, &is)| left.matches(name.as_bytes()) == is),
                "{left}"
            );
            for (right, in_right) in &table {
                let mut expected = Overlap::default();
                in_left.iter().zip(in_right).for_each(|(&l, &r)| expected.note(l, r));
                assert_eq!(left.compare(right), expected, "{left} and {right}");
            }
        }
    }
}
