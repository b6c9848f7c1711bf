//! `spin view`. It is a program of its own, since `spin` is part of every process and every checkpoint.

#![forbid(unsafe_code)]

mod batch;
mod page;
mod serve;
mod source;

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::{CommandFactory, Parser};

use self::source::Traces;

/// As for every failure of Spin's own.
const FAILURE: u8 = 125;

/// Shows traces on one timeline.
#[derive(Parser)]
#[command(name = "spin view", bin_name = "spin view", version)]
struct Arguments {
    /// Files that `spin --trace` or `spry serve --trace` wrote
    #[arg(required = true, value_name = "TRACE")]
    traces: Vec<PathBuf>,
    /// Write a page that works offline, instead of serving one that follows the traces
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// The port to serve on, at 127.0.0.1 [default: any that is free]
    #[arg(long, conflicts_with = "output")]
    port: Option<u16>,
}

fn main() -> ExitCode {
    manual::offer(Arguments::command);
    Arguments::try_parse().map_or_else(usage, view).unwrap_or_else(|error| {
        eprintln!("spin: {error:#}");
        FAILURE.into()
    })
}

fn usage(error: clap::Error) -> Result<ExitCode> {
    error.print()?;
    Ok(if error.use_stderr() { FAILURE.into() } else { ExitCode::SUCCESS })
}

fn view(Arguments { traces, output, port }: Arguments) -> Result<ExitCode> {
    ensure!(page::is_bundled(), "spin-view was built without its page; build it with `make`");
    match output {
        Some(output) => write(&traces, &output)?,
        None => serve::serve(traces, port.unwrap_or(0))?,
    }
    Ok(ExitCode::SUCCESS)
}

fn write(paths: &[PathBuf], output: &Path) -> Result<()> {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    let is_trace = identity(output).is_some_and(|file| paths.iter().any(|path| identity(path) == Some(file)));
    ensure!(!is_trace, "{} is one of the traces; name another file for the page", output.display());
    let is_free = is_free(output).with_context(|| format!("cannot tell what {} holds", output.display()))?;
    ensure!(
        is_free,
        "{} exists, and is not a page of `spin view`; name another file after -o, or remove that one",
        output.display()
    );
    let mut traces = Traces::open(paths)?;
    let batch = traces.read()?;
    traces.expect_events()?;
    std::fs::write(output, page::render(batch.as_deref())?)
        .with_context(|| format!("cannot write the page {}", output.display()))
}

/// Whether writing there would destroy nothing but an earlier page.
fn is_free(output: &Path) -> Result<bool> {
    // If it cannot be looked up, it is new, or writing will fail and say why.
    let Ok(metadata) = output.metadata() else { return Ok(true) };
    if !metadata.is_file() {
        return Ok(metadata.file_type().is_fifo() || metadata.file_type().is_char_device());
    }
    let mut head = Vec::new();
    File::open(output)?.take(page::HEAD).read_to_end(&mut head)?;
    Ok(head.is_empty() || page::is_page(&head))
}
