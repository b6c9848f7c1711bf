//! What a peer would see of the process's unlabelled memory, and must not: a private key, or another peer's data.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::LazyLock;

use keyfile::{LOOKAHEAD, find_key};
use memchr::memmem::Finder;
use policy::View;
use rustix::fs::FileType;
use rustix::io::pread;

use super::process::Process;
use crate::memory::Strings;
use crate::platform::descriptors;
use crate::platform::sys::extent;
use crate::stderr::say;

/// How much of each read is searched: enough for a key after a chain of certificates.
const SEARCHED: u64 = 16 << 10;
/// The size of an Ed25519 key in DER.
const SMALLEST_KEY: u64 = 48;

const DER_SEQUENCE: u8 = 0x30;
const HEADING: &[u8] = b"PRIVATE KEY-----";

static PEM_HEADING: LazyLock<Finder> = LazyLock::new(|| Finder::new(HEADING));

#[derive(Default)]
pub struct Exposure {
    /// Where the process has read a private key with no label.
    key_sources: BTreeSet<KeySource>,
    /// The program has run under a policy with no moves, and so nothing looked at what it read.
    pub has_unsearched_reads: bool,
    /// Every domain that this memory has been in, a parent's visits included.
    visited: BTreeSet<String>,
    buffer: Vec<u8>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, derive_more::Display)]
enum KeySource {
    File(String),
    #[display("a pipe")]
    Pipe,
    #[display("an argument")]
    Argument,
    #[display("the variable {_0:?}")]
    Variable(String),
}

impl KeySource {
    fn remedy(&self, home: &str) -> String {
        let path = if let Self::File(path) = self { format!("{path:?}") } else { "FILE".to_owned() };
        let first = match self {
            Self::File(_) => "",
            Self::Variable(_) => "unset it, or have the program read it from a file, and ",
            _ => "have the program read it from a file, and ",
        };
        format!(
            "{first}add `{{ path: {path}, owner: {home}, secret: own-key, format: private-key }}` to `resources`, and \
             `own-key: {{ owner: {home}, release: [sign] }}` to `secrets`"
        )
    }
}

impl Exposure {
    /// Notes that the process is about to move to a peer, or says why it may not.
    pub fn admit(&mut self, peer: &str, view: &View) -> Result<(), String> {
        if self.has_unsearched_reads {
            let cause =
                "it started under a policy with no process visits, and may hold a private key with no label";
            return Err(format!("{cause}, which {peer} would see; start the program again"));
        }
        if let Some(source) = self.key_sources.first() {
            let remedy = source.remedy(&view.home);
            return Err(format!(
                "it has read a private key from {source} with no label, which {peer} would see; {remedy}"
            ));
        }
        self.visited.insert(peer.to_owned());
        match self.visited.iter().find(|other| *other != peer) {
            Some(other) if !self.visited.is_disjoint(&view.exclusive) => Err(format!(
                "it needs {peer} after visiting {other}, and each would see the other's unlabelled data; give each a process \
                 of its own, or set `exclusive: false` on both, in home's policy and in theirs"
            )),
            _ => Ok(()),
        }
    }

    fn search_buffer(&mut self, fd: i32, view: &View) {
        let bytes = &mut self.buffer;
        let is_key = has_pem_key(bytes) || is_der_key(bytes);
        // The runtime's memory goes to every twin, even after the program has erased its own copy.
        bytes.fill(0);
        bytes.clear();
        if !is_key {
            return;
        }
        let path = descriptors::path_of(descriptors::program(fd)).unwrap_or_default();
        let source = match String::from_utf8_lossy(&path).into_owned() {
            // A fallback is a placeholder, which no rule may name.
            path if view.rules.iter().any(|rule| rule.fallback.as_ref() == Some(&path)) => return,
            path if path.starts_with('/') => KeySource::File(path),
            path if path.starts_with("pipe:") => KeySource::Pipe,
            // What a socket receives is traffic, with which any client could ground a server.
            _ => return,
        };
        self.note_key(source);
    }

    /// Looks at a new program's arguments and environment. Those are withheld, but a key that is parsed from one would not be.
    pub fn search_strings(&mut self, [arguments, variables]: &[Strings; 2], view: &View) {
        // The zeroes say that no more of a key is to come.
        let is_key = |value: &[u8]| {
            value.len() as u64 >= SMALLEST_KEY && find_key(&[value, &[0; LOOKAHEAD]].concat()).is_some()
        };
        if arguments.iter().any(|(_, argument)| is_key(argument)) {
            self.note_key(KeySource::Argument);
        }
        for (_, entry) in variables.iter().filter(|(_, entry)| view.secret_variable(entry).is_none()) {
            if let Some(at) = memchr::memchr(b'=', entry).filter(|at| is_key(&entry[at + 1..])) {
                self.note_key(KeySource::Variable(String::from_utf8_lossy(&entry[..at]).into()));
            }
        }
    }

    fn note_key(&mut self, source: KeySource) {
        if self.key_sources.insert(source.clone()) {
            say(&format!(
                "warning: {source} looks like a private key, and no rule labels it, so this process will stop if it has to move"
            ));
        }
    }
}

/// Picks out the reads that [`search_read`] must be shown.
pub fn scanner() -> fastpath::ReadScanner {
    fastpath::ReadScanner::new(SMALLEST_KEY..SEARCHED, DER_SEQUENCE, HEADING)
}

/// Spry searches the resources that it serves.
fn is_searched(process: &Process, fd: i32) -> bool {
    process.can_move() && !process.files.descriptors.contains_key(&fd)
}

/// Looks at what `read` or one of its kin has just put in these buffers.
pub fn search_read(process: &mut Process, fd: i32, buffers: &[Range<u64>]) {
    let length: u64 = buffers.iter().map(|buffer| buffer.end - buffer.start).sum();
    if length < SMALLEST_KEY || !is_searched(process, fd) {
        return;
    }
    let (memory, exposure) = (&process.memory, &mut process.role.home().exposure);
    let bytes = &mut exposure.buffer;
    for buffer in buffers {
        let done = bytes.len();
        let part = extent(buffer.start, (buffer.end - buffer.start).min(SEARCHED - done as u64));
        if let Some(heap) = memory.absent_heap_at(&part) {
            let write = memory.heaps[heap].writes.iter().rfind(|write| write.start == part.start);
            bytes.extend(write.iter().flat_map(|write| &write.data).take(part.count()));
        } else if memory.is_public(&part) {
            bytes.resize(done + part.count(), 0);
            let _ = memory.read(buffer.start, &mut bytes[done..]);
        }
    }
    exposure.search_buffer(fd, &process.view);
}

/// Looks at the start of a file that has been mapped, since a twin gets all of it, and at the start of the mapping.
/// A library's own test keys are no one's secret.
pub fn search_mapped(process: &mut Process, fd: i32, offset: u64) {
    let file = descriptors::program(fd);
    let is_file = || rustix::fs::fstat(file).is_ok_and(|it| FileType::from_raw_mode(it.st_mode).is_file());
    let mut magic = [0; 4];
    let mut is_elf = || pread(file, &mut magic, 0).is_ok() && magic == *b"\x7fELF";
    if !is_searched(process, fd) || !is_file() || is_elf() {
        return;
    }
    let exposure = &mut process.role.home().exposure;
    for start in BTreeSet::from([0, offset]) {
        exposure.buffer.resize(SEARCHED as usize, 0);
        let _ = pread(file, &mut exposure.buffer[..], start);
        exposure.search_buffer(fd, &process.view);
    }
}

/// A heading that a line of base64 follows, unlike one that a program merely mentions.
fn has_pem_key(bytes: &[u8]) -> bool {
    PEM_HEADING.find_iter(bytes).any(|at| {
        let body = &bytes[at + PEM_HEADING.needle().len()..];
        // JSON and variables spell out the line's end.
        let body = [&b"\\r"[..], b"\\n"].iter().fold(body, |it, end| it.strip_prefix(*end).unwrap_or(it));
        let body = body.trim_ascii_start();
        let is_base64 = |byte: &u8| byte.is_ascii_alphanumeric() || b"+/".contains(byte);
        body.starts_with(b"Proc-Type:") || body.get(..40).is_some_and(|line| line.iter().all(is_base64))
    })
}

/// A sequence that opens as PKCS#8, PKCS#1 or SEC 1 does.
fn is_der_key(bytes: &[u8]) -> bool {
    let [DER_SEQUENCE, rest @ ..] = bytes else { return false };
    let ([0x82, _, _, body @ ..] | [0x81, _, body @ ..] | [..=0x7f, body @ ..]) = rest else {
        return false;
    };
    matches!(body, [2, 1, 0, 0x30, _, 6, ..] | [2, 1, 0, 2, 0x81 | 0x82, ..] | [2, 1, 1, 4, 28..=66, ..])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_told_from_a_mention_of_one() {
        let pem = |body: &str| format!("-----BEGIN PRIVATE KEY-----\r\n{body}");
        assert!(has_pem_key(pem(&"MIGH".repeat(16)).as_bytes()));
        assert!(has_pem_key(pem(&"MIGH".repeat(16)).replace("\r\n", "\\r\\n").as_bytes()));
        assert!(!has_pem_key(pem("is how such a file starts, and base64 follows it").as_bytes()));
        assert!(is_der_key(&[0x30, 0x2e, 2, 1, 0, 0x30, 5, 6, 3]));
        assert!(!is_der_key(&[0x30, 0x82, 1, 0x22, 0x30, 0x0d, 6, 9]));
    }
}
