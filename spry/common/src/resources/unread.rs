//! Keeps what visitors have written to a FIFO from being compared with a secret, since a refusal would confirm a guess.
//!
//! The owner's programs read and write the FIFO outside Spry, so only its content shows whose bytes are next.

use std::collections::HashSet;

use keyfile::LOOKAHEAD;

/// No copy is shorter.
const SHORTEST: usize = 6;
/// No text has it, and so it parts what is on either side.
const BLANK: u8 = 0xff;

/// What visitors have written to a FIFO, that may still be in it or among the last bytes that were read.
#[derive(Default)]
pub struct Unread(Vec<u8>);

impl Unread {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Follows a write, after which the FIFO has `waiting` bytes.
    pub fn add(&mut self, written: &[u8], waiting: usize) {
        self.0.extend(written);
        self.0.drain(..self.0.len().saturating_sub(waiting + LOOKAHEAD));
    }

    /// Blanks whatever visitors may have written of the last bytes that were read, and of the next of those that are `waiting`.
    pub fn blank(&self, [last, next]: [Vec<u8>; 2], waiting: usize) -> [Vec<u8>; 2] {
        if self.is_empty() {
            return [last, next];
        } else if self.0[self.0.len().saturating_sub(waiting)..].starts_with(&next) {
            return [Vec::new(), vec![BLANK; next.len()]];
        }
        let (theirs, bytes) =
            (HashSet::<_>::from_iter(self.0.windows(SHORTEST)), [&last[..], &next].concat());
        let mut blanked = bytes.clone();
        for (at, _) in bytes.windows(SHORTEST).enumerate().filter(|(_, it)| theirs.contains(it)) {
            blanked[at..at + SHORTEST].fill(BLANK);
        }
        let next = blanked.split_off(last.len());
        [blanked, next]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn left(writes: &[&str], last: &str, next: &str) -> String {
        let mut unread = Unread::default();
        writes.iter().for_each(|it| unread.add(it.as_bytes(), 99));
        let left = unread.blank([last.into(), next.into()], next.len()).concat();
        String::from_utf8_lossy(&left).replace(char::REPLACEMENT_CHARACTER, "_")
    }

    #[test]
    fn a_guess_is_blanked_wherever_it_is_and_the_owners_bytes_are_not() {
        assert_eq!(left(&["hun", "ter22"], "", "hunter22"), "________");
        assert_eq!(left(&["hunter22+hunter22"], "", "+hunter22+hunter22"), "_".repeat(18));
        assert_eq!(left(&["hunter22"], "hunt", "er22 and more"), "________ and more");
        assert_eq!(left(&["get abc"], "", "correct horse"), "correct horse");
    }
}
