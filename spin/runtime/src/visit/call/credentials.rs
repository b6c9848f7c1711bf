//! Knowing a credential's stand-in when a program uses it as a key. It has no marker, so it is known by its value.

use std::ops::Range;

use memchr::memmem;
use wire::keys::{Encoding, Marker, Spelling, StandIn};

use super::tripwire;
use crate::guest::Task;
use crate::guest::stand_ins::macs::{Key, Macs, Role};

/// What SigV4 puts before the secret, to make its first key.
const SIGV4_PREFIX: &[u8] = b"AWS4";
/// So many bytes in common with a stand-in are no coincidence.
const TELLING: usize = 12;

/// Remembers each key that a program can make of a stand-in.
pub fn learn(macs: &mut Macs, marker: Marker, stand_in: &StandIn) {
    for encoding in [Encoding::Verbatim, Encoding::Hex, Encoding::Base64] {
        let spelling = Spelling { encoding: encoding.into(), ..Spelling::default() };
        if let Some(value) = credential::spell(&stand_in.public, &spelling) {
            macs.credentials.insert(value.to_vec(), Key { marker, spelling, role: Role::Whole });
        }
    }
}

/// The whole of a credential, in any of its spellings.
pub fn whole(macs: &Macs, bytes: &[u8]) -> Option<Key> {
    macs.credentials.get(bytes).cloned().or_else(|| {
        let [before, core, after] = credential::split_margins(bytes);
        let key = macs.credentials.get(core).filter(|key| key.spelling.encoding() == Encoding::Verbatim)?;
        let spelling = Spelling { before: before.into(), after: after.into(), ..Spelling::default() };
        Some(Key { spelling, ..key.clone() })
    })
}

/// A key that the owner can compute with.
pub fn usable(macs: &Macs, bytes: &[u8]) -> Option<Key> {
    let derived = || macs.derived.get(bytes).cloned();
    let sigv4 =
        || Some(Key { role: Role::Sigv4(Vec::new()), ..whole(macs, bytes.strip_prefix(SIGV4_PREFIX)?)? });
    whole(macs, bytes).or_else(derived).or_else(sigv4)
}

/// A part of a credential, a credential with something added, or anything else that is computed from one.
pub fn altered(task: &Task, places: Range<u64>, bytes: &[u8]) -> Option<Key> {
    let has_start_of = |whole: &[u8], part: &[u8]| {
        part.get(..TELLING).is_some_and(|it| credential::is_telling(it) && memmem::find(whole, it).is_some())
    };
    let mut known = task.process.stand_ins.macs.credentials.iter();
    let alike = known.find(|(value, _)| has_start_of(value, bytes) || has_start_of(bytes, value));
    let marker = alike.map(|(_, key)| key.marker).or_else(|| tripwire::source_of(task, places))?;
    Some(Key { marker, spelling: Spelling::default(), role: Role::Altered })
}
