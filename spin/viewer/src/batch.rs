//! Packing events into tables of integers, which a browser reads quickly. `page/src/batch.ts` unpacks them.
//!
//! A *copy* is a process in one domain, from one `start` line on. A *phrase* is a list of strings, sent once.
//! Both are numbered across batches. Times are nanoseconds since the copy's start.
//!
//! Several files may hold one copy, or the start of it. Its nth line is packed from whichever has it first.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

/// In place of a number that the line does not have.
const ABSENT: i64 = -1;

/// What the page says of a file.
#[derive(Clone, Default, PartialEq, Serialize)]
pub struct Status {
    pub name: String,
    pub events: u64,
    /// Lines that are not events, or of no process that has started.
    pub damaged: u64,
    /// Events that were left out, because they had been read before, usually from another file.
    pub repeated: u64,
    /// The last line is unfinished.
    pub cut: bool,
    pub full: bool,
    /// The file lost events after they had been read, and has gained nothing since.
    pub shrunk: bool,
    /// Why its path can no longer be read.
    pub lost: Option<String>,
}

/// The fields of every kind of event, since one flat record parses several times faster than an enum.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Line<'a> {
    #[serde(borrow)]
    pub event: Cow<'a, str>,
    #[serde(borrow)]
    process: Cow<'a, str>,
    pid: i64,
    time: f64,

    pub version: u32,
    domain: String,
    home: String,
    program: String,
    parent: Option<String>,
    wall: f64,

    from: String,
    to: String,
    scope: String,
    epoch: Option<i64>,
    cause: String,
    instruction: String,
    function: String,
    stack: u64,
    bytes: i64,
    pages: i64,
    labelled: i64,
    departing: Option<f64>,
    planting: Option<f64>,
    arriving: Option<f64>,
    abroad: Option<f64>,
    operation: String,
    secret: String,
    key: String,
    failed: Option<String>,

    id: u64,
    frames: Vec<String>,
    seconds: f64,
    tracked: f64,
    #[serde(borrow)]
    secrets: Option<&'a RawValue>,
    /// A system call's name, or the number of a call visit.
    call: Value,
    peer: String,
    reason: String,
    status: i64,
}

#[derive(Default, Deserialize)]
struct Amount {
    bytes: i64,
    pages: i64,
}

#[derive(Default, Serialize)]
struct Batch {
    sources: Vec<Status>,
    copies: Vec<Value>,
    phrases: Vec<Box<RawValue>>,
    moves: Vec<i64>,
    requests: Vec<i64>,
    replies: Vec<i64>,
    runs: Vec<i64>,
    labels: Vec<i64>,
    marks: Vec<i64>,
}

#[derive(Default)]
struct Copy {
    /// The source that it is shown as coming from.
    source: usize,
    domain: String,
    start: f64,
    /// How many of its lines have been read, after the start.
    lines: u64,
    /// How many call visits it has begun. A batch names a call by its place among these.
    calls: i64,
    /// The places of the calls that have no reply yet, by the trace's numbers.
    in_flight: HashMap<u64, i64>,
    /// The call that has just succeeded, to which the next release belongs.
    answered: Option<i64>,
    /// The call that has just failed, and why. The next fault belongs to it, if that has the same reason.
    failed: Option<(i64, String)>,
    /// Their phrases, by the trace's numbers.
    stacks: HashMap<u64, i64>,
    /// Those that its last `labels` line had.
    secrets: BTreeSet<String>,
}

/// How far one source has got through a copy's lines.
struct Cursor {
    copy: usize,
    lines: u64,
}

pub enum Added {
    New,
    Repeat,
}

#[derive(Default)]
pub struct Packer {
    copies: Vec<Copy>,
    /// Places in `copies`, by the process, the domain and the bits of the time in their `start` lines.
    started: HashMap<(String, String, u64), usize>,
    /// For the latest copy of each process, by source.
    cursors: BTreeMap<usize, HashMap<String, Cursor>>,
    /// For a source that repeats another, that other.
    originals: HashMap<usize, usize>,
    phrases: HashMap<String, i64>,
    batch: Batch,
}

fn nanoseconds(seconds: f64) -> i64 {
    (seconds * 1e9).round() as i64
}

impl Packer {
    /// Gives nothing for a line that makes no sense.
    pub fn add(&mut self, source: usize, line: &Line) -> Option<Added> {
        if line.event == "start" && line.version == wire::trace::VERSION {
            return Some(self.start(source, line));
        }
        let cursor = self.cursors.get_mut(&source)?.get_mut(&*line.process)?;
        cursor.lines += 1;
        let (number, copy) = (cursor.copy, &mut self.copies[cursor.copy]);
        if cursor.lines <= copy.lines {
            return Some(Added::Repeat);
        }
        copy.lines = cursor.lines;
        self.pack(number, line).map(|()| Added::New)
    }

    fn start(&mut self, source: usize, line: &Line) -> Added {
        let Line { process, pid, time, domain, home, program, parent, wall, .. } = line;
        let identity = (process.to_string(), domain.clone(), time.to_bits());
        let copy = *self.started.entry(identity).or_insert(self.copies.len());
        self.cursors.entry(source).or_default().insert(process.to_string(), Cursor { copy, lines: 0 });
        if let Some(original) = self.copies.get(copy) {
            self.originals.insert(source, original.source);
            return Added::Repeat;
        }
        let source = self.originals.get(&source).copied().unwrap_or(source);
        self.batch.copies.push(json!({
            "source": source, "process": process, "pid": pid, "time": time, "wall": wall,
            "domain": domain, "home": home, "program": program, "parent": parent,
        }));
        self.copies.push(Copy { source, domain: domain.clone(), start: *time, ..Copy::default() });
        Added::New
    }

    fn pack(&mut self, number: usize, line: &Line) -> Option<()> {
        let Packer { copies, phrases, batch, .. } = self;
        let (Line { event, function, reason, .. }, copy) = (line, &mut copies[number]);
        let (number, time, epoch) =
            (number as i64, nanoseconds(line.time - copy.start), line.epoch.unwrap_or(ABSENT));
        let mut phrase = |words: &[&str]| {
            let next = phrases.len() as i64;
            *phrases.entry(serde_json::to_string(words).expect("strings are JSON")).or_insert_with_key(
                |text| {
                    batch.phrases.push(RawValue::from_string(text.clone()).expect("it has just been made"));
                    next
                },
            )
        };
        let mut mark = |subject: &str, call: Option<i64>| {
            let what = phrase(&[event, subject, function, reason]);
            batch.marks.extend([number, time, epoch, call.unwrap_or(ABSENT), what, line.bytes])
        };
        let stack = copy.stacks.get(&line.stack).copied().unwrap_or(ABSENT);
        match &**event {
            "migrate" if line.scope == "call" && line.from == copy.domain => {
                copy.in_flight.insert(line.call.as_u64()?, copy.calls);
                copy.calls += 1;
                let what =
                    phrase(&[&line.to, &line.cause, function, &line.operation, &line.secret, &line.key]);
                batch.requests.extend([number, time, what, stack, line.bytes]);
            }
            "migrate" if line.scope == "call" => {
                let call = copy.in_flight.remove(&line.call.as_u64()?)?;
                copy.answered = line.failed.is_none().then_some(call);
                copy.failed = line.failed.clone().map(|reason| (call, reason));
                let failure = line.failed.as_ref().map_or(ABSENT, |reason| phrase(&[reason]));
                let abroad = line.abroad.map_or(ABSENT, nanoseconds);
                batch.replies.extend([number, call, time, line.bytes, abroad, failure]);
            }
            "migrate" => {
                let what = phrase(&[&line.from, &line.to, &line.cause, &line.instruction, function]);
                let Line { bytes, pages, labelled, .. } = *line;
                batch.moves.extend([number, time, line.epoch?, what, stack, bytes, pages, labelled]);
                let times = [line.departing, line.planting, line.arriving, line.abroad];
                batch.moves.extend(times.map(|seconds| seconds.map_or(ABSENT, nanoseconds)));
            }
            "stack" => {
                let frames = Vec::from_iter(line.frames.iter().map(String::as_str));
                copy.stacks.insert(line.id, phrase(&frames));
            }
            "run" => batch.runs.extend([number, time, nanoseconds(line.seconds), nanoseconds(line.tracked)]),
            "labels" => {
                let mut amounts: BTreeMap<String, Amount> = serde_json::from_str(line.secrets?.get()).ok()?;
                let earlier = std::mem::replace(&mut copy.secrets, amounts.keys().cloned().collect());
                earlier.into_iter().for_each(|secret| _ = amounts.entry(secret).or_default());
                for (secret, Amount { bytes, pages }) in amounts {
                    batch.labels.extend([number, time, phrase(&[&secret]), bytes, pages]);
                }
            }
            "release" => {
                let secrets: Vec<String> = serde_json::from_str(line.secrets?.get()).ok()?;
                mark(&secrets.join(", "), copy.answered.take().filter(|_| line.epoch.is_none()))
            }
            "refuse" => mark(line.call.as_str().unwrap_or_default(), None),
            "fault" => {
                mark(&line.peer, copy.failed.take().filter(|(_, why)| why == reason).map(|(call, _)| call))
            }
            "stop" => mark("", None),
            "exit" => mark(&line.status.to_string(), None),
            "omitted" | "start" => return None,
            _ => {}
        }
        Some(())
    }

    /// All that has been added since the last time, as JSON.
    pub fn take(&mut self, sources: &[Status]) -> Result<String> {
        Ok(serde_json::to_string(&Batch { sources: sources.to_vec(), ..std::mem::take(&mut self.batch) })?)
    }
}
