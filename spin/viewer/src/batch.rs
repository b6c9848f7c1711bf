//! Packing events into tables of integers, which a browser reads quickly. `page/src/batch.ts` unpacks them.
//!
//! A *copy* is a process in one domain, from one `start` line on. A *phrase* is a list of strings, sent once.
//! Both are numbered across batches. Times are nanoseconds since the copy's start.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::source::Status;

/// In place of a number that the line does not have.
const ABSENT: i64 = -1;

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

    id: u64,
    frames: Vec<String>,
    seconds: f64,
    tracked: f64,
    #[serde(borrow)]
    secrets: Option<&'a RawValue>,
    call: String,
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
    runs: Vec<i64>,
    labels: Vec<i64>,
    marks: Vec<i64>,
}

struct Copy {
    number: i64,
    start: f64,
    /// Their phrases, by the trace's numbers.
    stacks: HashMap<u64, i64>,
    /// Those that its last `labels` line had.
    secrets: BTreeSet<String>,
}

#[derive(Default)]
pub struct Packer {
    /// The latest of each process, by source.
    copies: BTreeMap<usize, HashMap<String, Copy>>,
    count: i64,
    phrases: HashMap<String, i64>,
    batch: Batch,
}

fn nanoseconds(seconds: f64) -> i64 {
    (seconds * 1e9).round() as i64
}

impl Packer {
    /// Gives nothing for a line that makes no sense.
    pub fn add(&mut self, source: usize, line: &Line) -> Option<()> {
        let Packer { copies, count, phrases, batch } = self;
        let Line { event, process, function, reason, .. } = line;
        if event == "start" && line.version == wire::trace::VERSION {
            let Line { pid, time, domain, home, program, parent, wall, .. } = line;
            batch.copies.push(json!({
                "source": source, "process": process, "pid": pid, "time": time, "wall": wall,
                "domain": domain, "home": home, "program": program, "parent": parent,
            }));
            let copy =
                Copy { number: *count, start: *time, stacks: HashMap::new(), secrets: BTreeSet::new() };
            copies.entry(source).or_default().insert(process.to_string(), copy);
            *count += 1;
            return Some(());
        }
        let copy = copies.get_mut(&source)?.get_mut(&**process)?;
        let (number, time, epoch) =
            (copy.number, nanoseconds(line.time - copy.start), line.epoch.unwrap_or(ABSENT));
        let mut phrase = |words: &[&str]| {
            let next = phrases.len() as i64;
            *phrases.entry(serde_json::to_string(words).expect("strings are JSON")).or_insert_with_key(
                |text| {
                    batch.phrases.push(RawValue::from_string(text.clone()).expect("it has just been made"));
                    next
                },
            )
        };
        let mut mark = |subject: &str| {
            batch.marks.extend([number, time, epoch, phrase(&[event, subject, function, reason]), line.bytes])
        };
        match &**event {
            "migrate" => {
                let what = phrase(&[&line.from, &line.to, &line.cause, &line.instruction, function]);
                let stack = copy.stacks.get(&line.stack).copied().unwrap_or(ABSENT);
                batch.moves.extend([
                    number,
                    time,
                    line.epoch?,
                    what,
                    stack,
                    line.bytes,
                    line.pages,
                    line.labelled,
                ]);
                let times = [line.departing, line.planting, line.arriving, line.abroad];
                batch.moves.extend(times.map(|seconds| seconds.map_or(ABSENT, nanoseconds)));
            }
            "stack" => {
                _ = copy
                    .stacks
                    .insert(line.id, phrase(&Vec::from_iter(line.frames.iter().map(|frame| &**frame))))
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
            "release" => mark(&serde_json::from_str::<Vec<String>>(line.secrets?.get()).ok()?.join(", ")),
            "refuse" => mark(&line.call),
            "fault" => mark(&line.peer),
            "stop" => mark(""),
            "exit" => mark(&line.status.to_string()),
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
