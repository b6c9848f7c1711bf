//! Reading traces, a little more each time. Messages never quote one: a file given by mistake may be a secret.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use wire::trace::{LONGEST_LINE, VERSION};

use crate::batch::{Line, Packer};

const REMEDY: &str = "give a file that `spin --trace` or `spry serve --trace` wrote";

pub struct Traces {
    sources: Vec<Source>,
    packer: Packer,
}

struct Source {
    path: PathBuf,
    reader: BufReader<File>,
    /// Empty until it is whole.
    first_line: Vec<u8>,
    /// As much of the next line as has been written.
    line: Vec<u8>,
    status: Status,
}

/// What the page says of a file.
#[derive(Clone, Default, PartialEq, Serialize)]
pub struct Status {
    name: String,
    events: u64,
    /// Lines that are not events, or of no process that has started.
    damaged: u64,
    /// The last line is unfinished.
    cut: bool,
    full: bool,
}

impl Traces {
    pub fn open(paths: &[PathBuf]) -> Result<Traces> {
        let sources = paths.iter().map(|path| Source::open(path)).collect::<Result<_>>()?;
        Ok(Traces { sources, packer: Packer::default() })
    }

    /// A batch of all that has been written since the last, if anything has.
    pub fn read(&mut self) -> Result<Option<String>> {
        let before = self.statuses();
        for (index, source) in self.sources.iter_mut().enumerate() {
            source.read(index, &mut self.packer)?;
        }
        let after = self.statuses();
        (after != before).then(|| self.packer.take(&after)).transpose()
    }

    fn statuses(&self) -> Vec<Status> {
        self.sources.iter().map(|source| source.status.clone()).collect()
    }

    /// A domain that nothing visited has an empty trace, but not every domain can.
    pub fn expect_events(&self) -> Result<()> {
        let has_events = self.sources.iter().any(|source| source.status.events > 0);
        ensure!(has_events, "{} has no events; {REMEDY}", self.sources[0].status.name);
        Ok(())
    }

    /// Whether a new run has taken the place of one that has been read.
    pub fn is_replaced(&self) -> bool {
        self.sources.iter().any(|Source { path, first_line, line, .. }| {
            let (then, mut now) = (if first_line.is_empty() { line } else { first_line }, Vec::new());
            let read = File::open(path).and_then(|file| file.take(then.len() as u64).read_to_end(&mut now));
            read.is_ok() && now != *then
        })
    }
}

impl Source {
    fn open(path: &Path) -> Result<Source> {
        let name = path.display().to_string();
        let file = File::open(path).with_context(|| format!("cannot read the trace {name}"))?;
        Ok(Source {
            path: path.to_owned(),
            reader: BufReader::with_capacity(LONGEST_LINE, file),
            first_line: Vec::new(),
            line: Vec::new(),
            status: Status { name, ..Status::default() },
        })
    }

    fn read(&mut self, index: usize, packer: &mut Packer) -> Result<()> {
        loop {
            let room = (LONGEST_LINE - self.line.len()) as u64;
            let read = self.reader.by_ref().take(room).read_until(b'\n', &mut self.line);
            read.with_context(|| format!("cannot read the trace {}", self.status.name))?;
            let is_whole = self.line.ends_with(b"\n");
            self.status.cut = !is_whole && self.line.len() < LONGEST_LINE;
            if self.status.cut {
                self.status.cut = !self.line.is_empty();
                return Ok(());
            }
            self.take_line(index, packer)?;
            if !is_whole {
                self.reader.skip_until(b'\n')?;
            }
            self.line.clear();
        }
    }

    fn take_line(&mut self, index: usize, packer: &mut Packer) -> Result<()> {
        let (line, status) = (serde_json::from_slice::<Line>(&self.line).ok(), &mut self.status);
        if self.first_line.is_empty() {
            let (name, start) = (&status.name, line.as_ref().filter(|line| line.event == "start"));
            let version =
                start.with_context(|| format!("{name}:1: not the start of a trace; {REMEDY}"))?.version;
            ensure!(
                version == VERSION,
                "{name} is a trace of version {version}, not {VERSION}; use the Spin that wrote it"
            );
            self.first_line = self.line.clone();
        }
        match line {
            Some(line) if line.event == "full" => status.full = true,
            line => match line.and_then(|line| packer.add(index, &line)) {
                Some(()) => status.events += 1,
                None => status.damaged += 1,
            },
        }
        Ok(())
    }
}
