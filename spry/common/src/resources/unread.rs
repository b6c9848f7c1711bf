//! Tells the bytes that visitors have written to a FIFO from its owner's, which alone may be compared with a secret.
//!
//! The owner's programs read and write the FIFO outside Spry, so only its content shows whose bytes are next.

use memchr::{memchr_iter, memmem};

/// A write is looked for by so many of its last bytes.
const TAIL: usize = 16;

/// What visitors have written to a FIFO, and may still be in it.
#[derive(Default)]
pub struct Unread {
    bytes: Vec<u8>,
    /// The length of the latest write.
    latest: usize,
}

impl Unread {
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// Follows a write, after which the FIFO has `waiting` bytes.
    pub fn add(&mut self, written: &[u8], waiting: usize) {
        self.bytes.extend(written);
        self.latest = written.len();
        self.take(self.bytes.len().saturating_sub(waiting));
    }

    /// Follows a read.
    pub fn take(&mut self, count: usize) {
        self.bytes = self.bytes.split_off(count.min(self.bytes.len()));
    }

    /// How many of the FIFO's `next` bytes are visitors', of all that are `waiting`. `None` if they may follow the owner's.
    pub fn lead(&mut self, next: &[u8], waiting: usize) -> Option<usize> {
        let (bytes, first) = (&self.bytes, *next.first()?);
        let agrees = |&start: &usize| {
            next.starts_with(&bytes[start..]) || next.len() < waiting && bytes[start..].starts_with(next)
        };
        let gone = memchr_iter(first, bytes).find(agrees).unwrap_or(bytes.len());
        let lead = next.len().min(bytes.len() - gone);
        let tail = &bytes[bytes.len().saturating_sub(self.latest.min(TAIL))..];
        let may_follow =
            || next.len() < waiting && lead < next.len() || memmem::find(&next[lead..], tail).is_some();
        if gone > 0 && may_follow() {
            // Tokens, such as those of `make`, are all alike, and are no copy whoever wrote them.
            return next.iter().all(|&byte| byte == first).then_some(next.len());
        }
        self.take(gone);
        Some(lead)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lead(writes: &[&str], next: &str) -> Option<usize> {
        let mut unread = Unread::default();
        writes.iter().for_each(|it| unread.add(it.as_bytes(), 99));
        unread.lead(next.as_bytes(), next.len())
    }

    #[test]
    fn a_visitors_bytes_are_told_from_those_after_them_but_not_from_those_before() {
        assert_eq!(lead(&["one ", "two "], "one two owner's two "), Some(8));
        assert_eq!(lead(&["one ", "two "], "wo owner's"), Some(3));
        assert_eq!(lead(&["one ", "two "], "owner's"), Some(0));
        assert_eq!(lead(&["one ", "two "], "one owner's two "), None);
        assert_eq!((lead(&["guess"], "owner's guess"), lead(&["-", "+"], "+++")), (None, Some(3)));
    }
}
