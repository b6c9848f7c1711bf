//! Checking an owner's reply to a forwarded call, before the process copies it into the program's memory.
//!
//! The owner may be hostile. It decides what its files hold, and whether a call fails. It does not decide how
//! much of a buffer is written, which descriptor a call makes, or which of home's bytes lose a label.

use policy::View;
use wire::keys::{self, FINGERPRINT, LARGEST_FILE, MAGIC, Marker, StandIn};
use wire::local::call::Op;
use wire::local::{Call, Reply};

/// Of a message from a peer that is passed on to a person.
const LONGEST_LINE: usize = 1024;
/// In one stand-in file.
const MOST_KEYS: usize = 1024;
const LAST_ERRNO: i64 = 4095;
/// Ed448's.
const LONGEST_PUBLIC_KEY: usize = 57;

/// What a reply may hold, worked out before its call is sent.
pub struct Expected {
    data: usize,
    result: Outcome,
    /// For an `open`.
    pub path: Option<Vec<u8>>,
    /// The call opens a file whose secret is used by calls.
    needs_stand_in: bool,
}

enum Outcome {
    Any,
    Exactly(u64),
    AtMost(usize),
    LengthOfData,
}

impl Expected {
    pub fn of(Call { handle, op }: &Call, view: &View) -> Self {
        let name = libc::PATH_MAX as usize;
        let (data, result) = match op {
            Some(Op::Open(_) | Op::Socket(_)) => (name, Outcome::Exactly(*handle)),
            Some(Op::Accept(accepted)) => (name, Outcome::Exactly(*accepted)),
            Some(Op::Read(read)) if read.flags & libc::MSG_TRUNC != 0 => (read.length as usize, Outcome::Any),
            Some(Op::Read(read)) => (read.length as usize, Outcome::LengthOfData),
            Some(Op::ReadDir(room)) => (*room as usize, Outcome::LengthOfData),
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
        Self { data, result, path: open.map(|open| open.path.clone()), needs_stand_in }
    }

    /// `None` if no honest owner would have sent it.
    pub fn vet(&self, reply: Reply, owner: &str, view: &View) -> Option<Reply> {
        let refusal = line(&reply.refusal);
        if reply.result < 0 {
            let wait = reply.wait.filter(|_| !self.needs_stand_in);
            let failed = Reply { result: reply.result, refusal, wait, ..Reply::default() };
            return (reply.result >= -LAST_ERRNO).then_some(failed);
        }
        if let Some(file) = &reply.stand_in {
            return (self.path.is_some() && is_sound(file, owner, view)).then_some(reply);
        }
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
        };
        let is_honest = result_fits
            && !self.needs_stand_in
            && reply.data.len() <= self.data
            && reply.address.len() <= size_of::<libc::sockaddr_storage>()
            && labels.chain(reply.keys.iter().map(|key| &key.secret)).all(is_shared);
        is_honest.then_some(Reply { refusal, ..reply })
    }
}

fn is_sound(keys::File { content, tripwire, keys, status }: &keys::File, owner: &str, view: &View) -> bool {
    let is_key = |key: &StandIn| {
        (key.marker.len(), key.fingerprint.len()) == (size_of::<Marker>(), FINGERPRINT)
            && key.marker.starts_with(&MAGIC)
            && key.public.len() <= LONGEST_PUBLIC_KEY
            && summary::KEY_ALGORITHMS.contains(&&*key.algorithm)
            && view.is_by_calls(&key.secret)
            && view.secrets[&key.secret].readers.contains(owner)
    };
    content.len() <= LARGEST_FILE
        && status.len() == size_of::<libc::stat>()
        && tripwire.is_sorted_by(|one, next| one < next)
        && tripwire.last().is_none_or(|&last| last < content.len() as u64)
        && keys.len() <= MOST_KEYS
        && keys.iter().all(is_key)
}

/// A peer's text, made fit for a terminal and a log.
pub fn line(text: &str) -> String {
    text.chars().take(LONGEST_LINE).map(|it| if it.is_control() { ' ' } else { it }).collect()
}
