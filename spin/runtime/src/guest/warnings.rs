//! Warning of what a policy seems to have missed: a key with no label, or a summary with no function.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::LazyLock;

use memchr::memmem::Finder;
use policy::{Access, Visits};
use rustix::fs::FileType;
use rustix::io::pread;
use summary::Function;

use super::process::Process;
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

/// What has been said already.
#[derive(Default)]
pub struct Warnings {
    /// Where the process has read a private key with no label. It may not move while there is any.
    key_sources: BTreeSet<KeySource>,
    /// By summary, and position in it.
    functions: BTreeSet<(String, usize)>,
    /// Each entry of a summary that has had an expression with no value, and why.
    pub lacks: BTreeSet<(String, String)>,
    buffer: Vec<u8>,
    /// The program has run under a policy with no moves, and so nothing looked at what it read.
    pub has_unsearched_reads: bool,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum KeySource {
    File(String),
    Pipe,
}

impl KeySource {
    fn name(&self) -> &str {
        if let Self::File(path) = self { path } else { "a pipe" }
    }

    fn remedy(&self, home: &str) -> String {
        let path = if let Self::File(path) = self { format!("{path:?}") } else { "FILE".to_owned() };
        let first = if *self == Self::Pipe { "have the program read it from a file, and " } else { "" };
        format!(
            "{first}add `{{ path: {path}, owner: {home}, secret: own-key, format: private-key }}` to `resources`, and \
             `own-key: {{ owner: {home}, release: [sign] }}` to `secrets`"
        )
    }
}

impl Process {
    /// Why the process may not move to a peer, if it has read a private key that has no label.
    pub fn exposed_key_reason(&self, peer: &str) -> Option<String> {
        if self.warnings.has_unsearched_reads {
            let cause =
                "it started under a policy with no process visits, and may hold a private key with no label";
            return Some(format!("{cause}, which {peer} would see; start the program again"));
        }
        let source = self.warnings.key_sources.first()?;
        let (name, remedy) = (source.name(), source.remedy(&self.view.home));
        Some(format!("it has read a private key from {name} with no label, which {peer} would see; {remedy}"))
    }

    pub fn can_move(&self) -> bool {
        let view = &self.view;
        let moving = view.secrets.values().filter(|secret| secret.visits == Visits::Process);
        view.rules.iter().any(|rule| rule.owner != view.home && rule.access == Access::Migrate)
            || moving.flat_map(|secret| &secret.readers).any(|reader| *reader != view.home)
    }

    /// The reads that `warn_of_key` must be shown, if any.
    pub fn scanner(&self) -> Option<fastpath::ReadScanner> {
        self.can_move().then(|| fastpath::ReadScanner::new(SMALLEST_KEY..SEARCHED, DER_SEQUENCE, HEADING))
    }

    /// Spry searches the resources that it serves.
    fn is_searched(&self, fd: i32) -> bool {
        self.can_move() && !self.is_abroad() && !self.files.descriptors.contains_key(&fd)
    }

    /// Looks at what `read` or one of its kin has just put in these buffers.
    pub fn warn_of_key(&mut self, fd: i32, buffers: &[Range<u64>]) {
        if buffers.iter().map(|buffer| buffer.end - buffer.start).sum::<u64>() < SMALLEST_KEY
            || !self.is_searched(fd)
        {
            return;
        }
        let (memory, bytes) = (&self.memory, &mut self.warnings.buffer);
        for buffer in buffers {
            let done = bytes.len();
            let part = extent(buffer.start, (buffer.end - buffer.start).min(SEARCHED - done as u64));
            if let Some(heap) = memory.absent_heap_at(&part) {
                let write = memory.heaps[heap].writes.iter().rfind(|write| write.start == part.start);
                bytes.extend(write.iter().flat_map(|write| &write.data).take(part.count()));
            } else if memory.labels().union(part.clone()).is_public() {
                bytes.resize(done + part.count(), 0);
                let _ = memory.read(buffer.start, &mut bytes[done..]);
            }
        }
        self.search_buffer(fd);
    }

    /// Looks at the start of a file that has been mapped, since a twin gets all of it, and at the start of the mapping.
    /// A library's own test keys are no one's secret.
    pub fn warn_of_mapped_key(&mut self, fd: i32, offset: u64) {
        let file = descriptors::program(fd);
        let is_file =
            || rustix::fs::fstat(file).is_ok_and(|it| FileType::from_raw_mode(it.st_mode).is_file());
        let mut magic = [0; 4];
        if !self.is_searched(fd)
            || !is_file()
            || pread(file, &mut magic, 0).is_ok_and(|_| magic == *b"\x7fELF")
        {
            return;
        }
        for start in BTreeSet::from([0, offset]) {
            self.warnings.buffer.resize(SEARCHED as usize, 0);
            let _ = pread(file, &mut self.warnings.buffer[..], start);
            self.search_buffer(fd);
        }
    }

    fn search_buffer(&mut self, fd: i32) {
        let bytes = &mut self.warnings.buffer;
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
            path if self.view.rules.iter().any(|rule| rule.fallback.as_ref() == Some(&path)) => return,
            path if path.starts_with('/') => KeySource::File(path),
            path if path.starts_with("pipe:") => KeySource::Pipe,
            // What a socket receives is traffic, with which any client could ground a server.
            _ => return,
        };
        if self.warnings.key_sources.insert(source.clone()) {
            let name = source.name();
            say(&format!(
                "warning: {name} looks like a private key, and no rule labels it, so this process will stop if it has to move"
            ));
        }
    }

    /// Reports the entries of the user's own summaries that have matched nothing: those for an object that
    /// has just been loaded, or else all of them. A shipped summary that is listed is checked on loading only.
    pub fn warn_of_summaries(&mut self, loaded: Option<&str>) {
        let is_due = |function: &Function| {
            loaded.is_none_or(|name| function.object.is_some() && function.matches_object(name))
        };
        let is_listed = |name| self.view.secrets.values().any(|secret| secret.release.contains(name));
        let summaries = self.view.summaries.iter();
        for summary in
            summaries.filter(|summary| summary.is_users() || loaded.is_some() && is_listed(&summary.name))
        {
            for (index, function) in summary.functions.iter().enumerate() {
                if !is_due(function)
                    || self.sites.has(function)
                    || self.sites.is_for_another_build(function)
                    || !self.warnings.functions.insert((summary.name.clone(), index))
                {
                    continue;
                }
                let symbols = function.symbols.join(" or ");
                let cause = match (loaded, &function.object) {
                    (Some(name), _) => format!("{name} has no function {symbols}"),
                    (None, Some(object)) => format!("no {object} with {symbols} has been loaded"),
                    (None, None) => format!("nothing loaded has a function {symbols}"),
                };
                say(&format!(
                    "warning: an entry of the summary {} matches nothing: {cause}; correct its `object` or `symbol`",
                    summary.name
                ));
            }
        }
    }

    /// At a refusal or the end, when a summary that has not matched is too late. A process that has had
    /// no secret, such as a shell that starts the program, needed none.
    pub fn warn_of_unused_summaries(&mut self) {
        if self.is_private || self.secrets.classes.iter().any(|class| !class.secrets.is_empty()) {
            self.warn_of_summaries(None);
        }
    }
}

/// A heading that a line of base64 follows, unlike one that a program merely mentions.
fn has_pem_key(bytes: &[u8]) -> bool {
    PEM_HEADING.find_iter(bytes).any(|at| {
        let body = bytes[at + PEM_HEADING.needle().len()..].trim_ascii_start();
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
