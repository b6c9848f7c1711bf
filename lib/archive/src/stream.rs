//! Knows compressed data in a stream. That is refused and not searched, so other bytes must very seldom pass for it.

use std::io::Read;

use flate2::{Decompress, FlushDecompress, Status};
use keyfile::LOOKAHEAD;

use crate::format::UNSUPPORTED;
use crate::{Format, brotli, has_embedded, is_binary};

/// The longest signature that begins at a file's first byte.
const LONGEST_SIGNATURE: usize = 10;
/// Other bytes seldom inflate for so long. A longer head must inflate to its end.
const LEAST_INFLATED: usize = 48;
/// No more of a head is decoded than gives this, and that is then dropped.
const MOST_DECODED: usize = 1 << 16;

/// Whether compressed data starts in the latest read from a stream, which is `window` from `latest` on.
///
/// A short signature counts only where a read begins, since elsewhere it would turn up by chance.
pub fn starts_in_stream(window: &[u8], latest: usize) -> bool {
    let is_unsupported = |at| UNSUPPORTED.iter().any(|signature| window[at..].starts_with(signature));
    has_embedded(window)
        || (latest.saturating_sub(LONGEST_SIGNATURE)..window.len()).any(|at| {
            match Format::signed(&window[at..]) {
                None => at <= latest && is_unsupported(at),
                Some(Format::Ar) => false,
                Some(format) if at <= latest => !format.is_guess(),
                Some(format) => format.is_certain(&window[at..]),
            }
        })
}

/// Whether `head` begins a format that has no sure signature. A writer may have begun there, and did if it `is_first`.
pub fn begins_stream(head: &[u8], is_first: bool) -> bool {
    let head = &head[..head.len().min(LOOKAHEAD)];
    match (Format::signed(head), head) {
        (Some(Format::Zlib), _) if inflates(head) => true,
        // After the dictionary's size come the data's, which is all ones if it is unknown, and a zero.
        (Some(Format::Lzma), [_, _, _, _, _, 255, 255, 255, 255, 255, 255, 255, 255, 0, ..]) => true,
        (Some(Format::Lzma), [_, _, _, low, high, _, _, _, _, _, 0, 0, 0, 0, 1..=255, ..]) if is_first => {
            u16::from_le_bytes([*low, *high]).is_power_of_two()
        }
        _ => brotli::varied_codes(head).is_some_and(|count| {
            is_binary(head) && (count > 1 || is_first && head.len() == LOOKAHEAD || is_whole_brotli(head))
        }),
    }
}

fn inflates(head: &[u8]) -> bool {
    let (mut decoder, mut output) = (Decompress::new(true), Vec::with_capacity(MOST_DECODED));
    let status = decoder.decompress_vec(head, &mut output, FlushDecompress::None);
    status.is_ok_and(|it| it == Status::StreamEnd || decoder.total_in() >= LEAST_INFLATED as u64)
}

/// Whether it ends just where the head does.
fn is_whole_brotli(head: &[u8]) -> bool {
    let ends = |bytes| {
        let mut decoder = brotli_decompressor::Decompressor::new(bytes, LOOKAHEAD).take(MOST_DECODED as u64);
        decoder.read_to_end(&mut Vec::new()).is_ok_and(|count| count < MOST_DECODED)
    };
    ends(head) && !ends(&head[..head.len() - 1])
}
