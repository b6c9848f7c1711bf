//! Checking an owner's reply to a forwarded call, before the process copies it into the program's memory.
//!
//! The owner may be hostile. It decides what its files hold, and whether a call fails. It does not decide how
//! much of a buffer is written, which descriptor a call makes, or which of home's bytes lose a label.

use std::ffi::CStr;
use std::mem::offset_of;

use policy::{CREATOR, View, normalise};
use wire::keys::{self, FINGERPRINT, LARGEST_FILE, MAGIC, Marker, StandIn};
use wire::local::call::Op;
use wire::local::{Call, Reply};

use super::notices::clip;
use crate::resources::is_by_name;

/// In one stand-in file.
const MOST_KEYS: usize = 1024;
const LAST_ERRNO: i64 = 4095;
/// A point on P-521.
const LONGEST_PUBLIC_KEY: usize = 132;
const LONGEST_FIELD: usize = 1024;

/// What a reply may hold, worked out before its call is sent.
pub struct Expected {
    data: usize,
    result: Outcome,
    /// The path, if the call is an `open`.
    pub path: Option<Vec<u8>>,
    /// The call opens a file whose secret is used by calls.
    needs_stand_in: bool,
    /// The call opens for writing, which no directory allows.
    writes: bool,
    /// An honest owner may take its time, or say that the call would block.
    pub may_wait: bool,
    /// The data is a directory's name.
    gives_name: bool,
}

enum Outcome {
    Any,
    Exactly(u64),
    AtMost(usize),
    LengthOfData,
    Entries,
}

impl Expected {
    pub fn of(Call { handle, op }: &Call, view: &View) -> Self {
        let name = libc::PATH_MAX as usize;
        let (data, result) = match op {
            Some(Op::Open(_) | Op::Socket(_)) => (name, Outcome::Exactly(*handle)),
            Some(Op::Accept(accepted)) => (name, Outcome::Exactly(*accepted)),
            Some(Op::Read(read)) if read.flags & libc::MSG_TRUNC != 0 => (read.length as usize, Outcome::Any),
            Some(Op::Read(read)) => (read.length as usize, Outcome::LengthOfData),
            Some(Op::ReadDir(room)) => (*room as usize, Outcome::Entries),
            Some(Op::Write(write)) => (0, Outcome::AtMost(write.data.len())),
            Some(Op::Stat(_)) => (size_of::<libc::stat>(), Outcome::Exactly(0)),
            Some(Op::StatFs(_)) => (size_of::<libc::statfs>(), Outcome::Exactly(0)),
            Some(Op::Lock(_)) => (size_of::<libc::flock>(), Outcome::Any),
            Some(Op::GetOption(option)) => (option.room as usize, Outcome::Any),
            _ => (name, Outcome::Any),
        };
        let open = if let Some(Op::Open(open)) = op { Some(open) } else { None };
        let reads = open.filter(|open| open.flags & (libc::O_PATH | libc::O_DIRECTORY) == 0);
        let secret = reads.and_then(|open| view.rule_for_path(&open.path)?.secret.as_ref());
        let needs_stand_in = secret.is_some_and(|secret| view.is_by_calls(secret));
        let may_wait = !needs_stand_in && !op.as_ref().is_some_and(is_by_name);
        let gives_name = matches!(op, Some(Op::Open(_) | Op::Enter(_)));
        let writes = open.is_some_and(|open| open.flags & libc::O_ACCMODE != libc::O_RDONLY);
        let path = open.map(|open| open.path.clone());
        Self { data, result, path, needs_stand_in, writes, may_wait, gives_name }
    }

    /// `None` if no honest owner would have sent it.
    pub fn vet(&self, mut reply: Reply, owner: &str, view: &View) -> Option<Reply> {
        let refusal = clip(&reply.refusal);
        if reply.result < 0 {
            let wait = reply.wait.filter(|_| self.may_wait);
            let failed = Reply { result: reply.result, refusal, wait, ..Reply::default() };
            return (reply.result >= -LAST_ERRNO).then_some(failed);
        }
        if let Some(file) = &reply.stand_in {
            return (self.path.is_some() && is_sound(file, owner, view)).then_some(reply);
        }
        if self.needs_stand_in {
            // Only a directory comes with no stand-in, and the process will not read one.
            (reply.flags, reply.pollable) = (libc::O_DIRECTORY, false);
        }
        let is_owners = |name: &[u8]| {
            view.rule_for_directory(&normalise(name))
                .is_some_and(|rule| [owner, CREATOR].contains(&&*rule.owner))
        };
        if self.gives_name && !is_owners(&reply.data) {
            reply.data.clear();
        }
        reply.secrets.retain(|name| view.secrets.contains_key(name));
        let is_shared = |name: &String| {
            let readers = view.secrets.get(name).map(|secret| &secret.readers);
            readers.is_some_and(|readers| readers.contains(owner) && readers.contains(&view.home))
        };
        let labels = reply.labelled.iter().flat_map(|run| &run.secrets);
        let result_fits = match self.result {
            Outcome::Any => true,
            Outcome::Exactly(result) => reply.result as u64 == result,
            Outcome::AtMost(most) => reply.result as usize <= most,
            Outcome::LengthOfData => reply.result as usize == reply.data.len(),
            Outcome::Entries => reply.result as usize == reply.data.len() && are_entries(&reply.data),
        };
        let is_honest = result_fits
            && !(self.needs_stand_in && self.writes)
            && reply.data.len() <= self.data
            && reply.address.len() <= size_of::<libc::sockaddr_storage>()
            && labels.chain(reply.keys.iter().map(|key| &key.secret)).all(is_shared);
        is_honest.then_some(Reply { refusal, ..reply })
    }
}

/// Whether `getdents64` could have given these.
fn are_entries(mut data: &[u8]) -> bool {
    const LENGTH: usize = offset_of!(libc::dirent64, d_reclen);
    while let Some(&[low, high]) = data.get(LENGTH..LENGTH + 2) {
        let Some((entry, rest)) = data.split_at_checked(u16::from_le_bytes([low, high]).into()) else {
            break;
        };
        let name = entry.get(offset_of!(libc::dirent64, d_name)..).map(CStr::from_bytes_until_nul);
        match name.and_then(Result::ok).map(CStr::to_bytes) {
            Some(name) if (1..=255).contains(&name.len()) && !name.contains(&b'/') => data = rest,
            _ => break,
        }
    }
    data.is_empty()
}

fn is_sound(keys::File { content, tripwire, keys, status }: &keys::File, owner: &str, view: &View) -> bool {
    let is_credential = |key: &StandIn| {
        key.algorithm == summary::CREDENTIAL
            && content.get(key.start as usize..key.end as usize).is_some_and(credential::is_mask)
    };
    let is_key = |key: &StandIn| {
        (key.marker.len(), key.fingerprint.len()) == (size_of::<Marker>(), FINGERPRINT)
            && key.marker.starts_with(&MAGIC)
            && key.public.len() <= LONGEST_PUBLIC_KEY
            && (summary::KEY_ALGORITHMS.contains(&&*key.algorithm) || is_credential(key))
            && key.field.len() <= LONGEST_FIELD
            && view.is_by_calls(&key.secret)
            && view.secrets[&key.secret].readers.contains(owner)
    };
    content.len() <= LARGEST_FILE
        && status.len() == size_of::<libc::stat>()
        && tripwire.is_sorted_by(|one, next| one < next)
        && tripwire.last().is_none_or(|&last| last < content.len() as u64)
        && keys.len() <= MOST_KEYS
        && keys.windows(2).all(|pair| pair[0].start <= pair[0].end && pair[0].end <= pair[1].start)
        && keys.iter().all(is_key)
}

#[cfg(test)]
mod tests {
    use wire::local::Name;

    use super::*;

    const POLICY: &str = "
version: 1
home: cdn
domains: { cdn: {}, customer: {}, other: {} }
resources:
  - { path: /srv/customer/**, owner: customer }
  - { path: /srv/other/**, owner: other }
";

    fn vet(op: Op, data: &[u8], result: usize) -> Option<Vec<u8>> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, POLICY).unwrap();
        let view = policy::Policy::load(file.path()).unwrap().view("cdn");
        let reply = Reply { result: result as i64, data: data.into(), ..Reply::default() };
        Some(Expected::of(&Call { handle: 0, op: Some(op) }, &view).vet(reply, "customer", &view)?.data)
    }

    #[test]
    fn an_owner_cannot_name_anothers_directory_as_its_own() {
        let enter = |name: &str| {
            let given = Name { path: b"/srv/customer/link".into(), ..Name::default() };
            vet(Op::Enter(given), name.as_bytes(), 0).unwrap()
        };
        assert_eq!(enter("/srv/customer/v2"), b"/srv/customer/v2");
        for name in ["/etc", "/srv/other/v2", "/srv/customer/../../etc"] {
            assert_eq!(enter(name), b"", "{name}");
        }
    }

    #[test]
    fn a_listing_is_one_that_a_kernel_could_give() {
        let passes = |length: u8, name: &[u8]| {
            let entry = [&[0; 16][..], &[length, 0, 0], name].concat();
            vet(Op::ReadDir(99), &entry.repeat(2), 2 * entry.len()).is_some()
        };
        assert!(passes(24, b"a.b\0\0"));
        for (length, name) in
            [(0, b"a.b\0\0"), (99, b"a.b\0\0"), (24, b"../a\0"), (24, b"abcde"), (24, b"\0bcd\0")]
        {
            assert!(!passes(length, name), "{length} {name:?}");
        }
    }
}
