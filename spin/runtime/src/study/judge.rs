//! Telling a digest of a secret from a copy or an encoding of it. Doubt counts against it.
//!
//! Labels are the main evidence: in a copy, a substitution, hex, base64 or a cipher's output, some byte
//! depends on only a part of the secret. But labels err on the side of spreading, so values must agree.

use std::collections::HashSet;

use explain::Verdict;
use taint::Run;
use taint::layout::PROGRAM_END;

use super::is_dead_stack;
use crate::guest::Task;
use crate::secrets::PARTS;

/// The sizes of a SHA-1 digest, which is more than a cipher's block, and of an RSA-4096 signature.
const SHORTEST: u64 = 20;
pub(super) const LONGEST: u64 = 512;
/// So many bytes in a row do not match by chance.
const WINDOW: usize = 8;

/// Whether every byte depends on every part of a secret.
pub(super) fn are_mixed(task: &Task, runs: &[Run]) -> bool {
    runs.iter().all(|run| task.process.secrets.parts(run) == PARTS)
}

/// Judges the adjacent runs that a call has just labelled.
pub(super) fn judge(task: &Task, output: &[Run], mixed_input: bool) -> Verdict {
    let (memory, secrets) = (&task.process.memory, &task.process.secrets);
    if !are_mixed(task, output) {
        return Verdict::Copy;
    }
    let places = output[0].start..output[output.len() - 1].places().end;
    let can_judge = (SHORTEST..=LONGEST).contains(&(places.end - places.start))
        && !memory.labels().union(places.clone()).is_foreign()
        && secrets.names_in(output).len() == 1;
    let Some(bytes) = memory.bytes(&places).ok().filter(|_| can_judge) else { return Verdict::Unsure };
    if !looks_random(&bytes) {
        return Verdict::Copy;
    }
    let others = [0..places.start, places.end..PROGRAM_END].map(|rest| memory.labels().runs(rest)).concat();
    let (traces, mut verdict) =
        (traces(&bytes), if mixed_input { Verdict::Reworked } else { Verdict::Digest });
    for other in others.chunk_by(|run, next| run.places().end == next.start) {
        let places = other[0].start..other[other.len() - 1].places().end;
        if is_dead_stack(task, places.start)
            || !resembles(&traces, &memory.bytes(&places).unwrap_or_default())
        {
            continue;
        }
        // A copy of a digest may be harmless, but this call did not make it.
        verdict = verdict.min(if are_mixed(task, other) { Verdict::Unsure } else { Verdict::Copy });
    }
    verdict
}

/// Neither text nor a few values repeated. One random string of 20 bytes in a million is taken for either.
fn looks_random(bytes: &[u8]) -> bool {
    let distinct = bytes.iter().collect::<HashSet<_>>().len();
    !bytes.is_ascii() && distinct >= (bytes.len() * 5 / 8).min(128)
}

/// What survives of a window when a constant is xored into each byte, and when one is added.
fn differences(window: &[u8]) -> [Vec<u8>; 2] {
    [|a, b| a ^ b, u8::wrapping_sub].map(|minus| window.iter().map(|&byte| minus(byte, window[0])).collect())
}

/// The differences of every window, forwards and backwards.
fn traces(bytes: &[u8]) -> HashSet<Vec<u8>> {
    let reversed: Vec<u8> = bytes.iter().rev().copied().collect();
    bytes.windows(WINDOW).chain(reversed.windows(WINDOW)).flat_map(differences).collect()
}

fn resembles(traces: &HashSet<Vec<u8>>, bytes: &[u8]) -> bool {
    bytes.windows(WINDOW).flat_map(differences).any(|window| traces.contains(&window))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn digest(text: &str) -> Vec<u8> {
        <sha2::Sha256 as sha2::Digest>::digest(text).to_vec()
    }

    #[test]
    fn text_and_repetition_are_no_digest() {
        assert!(looks_random(&digest("a")));
        assert!(
            !looks_random(b"abcdefghijklmnopqrstuvwxyz012345") && !looks_random(&[0xfe, 0x81].repeat(16))
        );
    }

    #[test]
    fn a_copy_is_recognised_reversed_or_under_a_constant() {
        let known = traces(&digest("a"));
        let changed = |change: fn(u8) -> u8| Vec::from_iter(digest("a").into_iter().map(change));
        assert!(resembles(&known, &changed(|byte| byte ^ 0x5c)[9..]));
        assert!(resembles(&known, &changed(|byte| byte.wrapping_add(77))));
        assert!(resembles(&known, &Vec::from_iter(digest("a").into_iter().rev())));
        assert!(!resembles(&known, &digest("b")));
    }
}
