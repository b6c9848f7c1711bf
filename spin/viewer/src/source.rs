//! Reading traces, a little more each time. Messages never quote one: a file given by mistake may be a secret.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{Mode, OFlags};
use wire::trace::{LONGEST_LINE, VERSION};

use crate::batch::{Added, Line, Packer, Status};

const REMEDY: &str = "give a file that `spin --trace` or `spry serve --trace` wrote";

pub struct Traces {
    sources: Vec<Source>,
    packer: Packer,
    /// The statuses in the last batch.
    reported: Vec<Status>,
}

struct Source {
    path: PathBuf,
    reader: BufReader<File>,
    progress: Progress,
    status: Status,
}

/// Enough of what has been read to tell whether a file still begins with it.
#[derive(Default)]
struct Progress {
    /// Empty until it is whole.
    first_line: Vec<u8>,
    /// The last whole line, or its first `LONGEST_LINE` bytes, and its offset.
    last_line: Vec<u8>,
    last_offset: u64,
    /// As much of the next line as has been written, and its offset.
    line: Vec<u8>,
    offset: u64,
}

impl Traces {
    pub fn open(paths: &[PathBuf]) -> Result<Traces> {
        let sources = paths.iter().map(|path| Source::open(path)).collect::<Result<_>>()?;
        Ok(Traces { sources, packer: Packer::default(), reported: Vec::new() })
    }

    /// A batch of all that has been written since the last, if anything has changed.
    pub fn read(&mut self) -> Result<Option<String>> {
        for (index, source) in self.sources.iter_mut().enumerate() {
            source.read(index, &mut self.packer)?;
        }
        let statuses = Vec::from_iter(self.sources.iter().map(|source| source.status.clone()));
        if statuses == self.reported {
            return Ok(None);
        }
        self.reported = statuses;
        self.packer.take(&self.reported).map(Some)
    }

    /// A domain that nothing visited has an empty trace, but not every domain can.
    pub fn expect_events(&self) -> Result<()> {
        let has_events = self.sources.iter().any(|source| source.status.events > 0);
        ensure!(has_events, "{} has no events; {REMEDY}", self.sources[0].status.name);
        Ok(())
    }

    /// Turns to whichever files the paths now name. If one does not go on from what has been read, this
    /// returns true, and the next batch starts from the beginning of every trace.
    pub fn reopen(&mut self) -> Result<bool> {
        let mut is_replaced = false;
        for source in &mut self.sources {
            is_replaced |= source.reopen()?;
        }
        if is_replaced {
            (self.packer, self.reported) = Default::default();
            self.sources.iter_mut().try_for_each(Source::rewind)?;
        }
        Ok(is_replaced)
    }
}

/// Does not wait for a writer, if the path has become a FIFO.
fn open_regular(path: &Path) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("it is not a file")) }
}

fn holds(file: &File, bytes: &[u8], offset: u64) -> bool {
    let mut found = vec![0; bytes.len()];
    file.read_exact_at(&mut found, offset).is_ok() && found == bytes
}

impl Source {
    fn open(path: &Path) -> Result<Source> {
        let name = path.display().to_string();
        let file = File::open(path).with_context(|| format!("cannot read the trace {name}"))?;
        Ok(Source {
            path: path.to_owned(),
            reader: BufReader::with_capacity(LONGEST_LINE, file),
            progress: Progress::default(),
            status: Status { name, ..Status::default() },
        })
    }

    /// Whether the file differs from what has been read. A longer copy, as rsync makes, does not.
    fn reopen(&mut self) -> Result<bool> {
        let opened = open_regular(&self.path);
        self.status.lost = opened.as_ref().err().map(|error| match error.kind() {
            io::ErrorKind::NotFound => "it has been deleted or moved".to_owned(),
            _ => error.to_string(),
        });
        let Ok(mut file) = opened else { return Ok(false) };
        let Progress { first_line, last_line, last_offset, line, offset } = &self.progress;
        let (position, length) = (offset + line.len() as u64, file.metadata()?.len());
        let is_same_run = holds(&file, first_line, 0);
        let goes_on = is_same_run && holds(&file, last_line, *last_offset) && holds(&file, line, *offset);
        if length != position || !goes_on {
            // A new run empties the file too, but then writes another first line.
            self.status.shrunk = length < position && (is_same_run || length < first_line.len() as u64);
        }
        file.seek(SeekFrom::Start(position))?;
        self.reader = BufReader::with_capacity(LONGEST_LINE, file);
        Ok(!goes_on)
    }

    fn rewind(&mut self) -> io::Result<()> {
        let Status { name, shrunk, lost, .. } = std::mem::take(&mut self.status);
        self.status = Status { name, shrunk, lost, ..Status::default() };
        self.progress = Progress::default();
        self.reader.rewind()
    }

    fn read(&mut self, index: usize, packer: &mut Packer) -> Result<()> {
        loop {
            let line = &mut self.progress.line;
            // A first line that was refused is still here, and is refused again.
            let room = if line.ends_with(b"\n") { 0 } else { (LONGEST_LINE - line.len()) as u64 };
            let read = self.reader.by_ref().take(room).read_until(b'\n', line);
            read.with_context(|| format!("cannot read the trace {}", self.status.name))?;
            let is_whole = line.ends_with(b"\n");
            self.status.cut = !is_whole && line.len() < LONGEST_LINE;
            if self.status.cut {
                self.status.cut = !line.is_empty();
                return Ok(());
            }
            self.take_line(index, packer)?;
            let skipped = if is_whole { 0 } else { self.reader.skip_until(b'\n')? };
            let Progress { last_line, last_offset, line, offset, .. } = &mut self.progress;
            std::mem::swap(last_line, line);
            line.clear();
            *last_offset = *offset;
            *offset += (last_line.len() + skipped) as u64;
        }
    }

    fn take_line(&mut self, index: usize, packer: &mut Packer) -> Result<()> {
        let Progress { first_line, line: text, .. } = &mut self.progress;
        let (line, status) = (serde_json::from_slice::<Line>(text).ok(), &mut self.status);
        if first_line.is_empty() {
            let (name, start) = (&status.name, line.as_ref().filter(|line| line.event == "start"));
            let version =
                start.with_context(|| format!("{name}:1: not the start of a trace; {REMEDY}"))?.version;
            ensure!(
                version == VERSION,
                "{name} is a trace of version {version}, not {VERSION}; use the Spin that wrote it"
            );
            *first_line = text.clone();
        }
        match line {
            Some(line) if line.event == "full" => status.full = true,
            line => match line.and_then(|line| packer.add(index, &line)) {
                Some(Added::New) => status.events += 1,
                Some(Added::Repeat) => status.repeated += 1,
                None => status.damaged += 1,
            },
        }
        Ok(())
    }
}
