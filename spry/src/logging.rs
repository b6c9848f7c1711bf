//! The log: a line at a time on standard error, in journald's form if that is who reads it.

use std::fmt::Arguments;
use std::io::{self, Write};
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

use spry_common::Locked;

/// How many lines one `Throttle` lets through in each period.
const BURST: u32 = 100;
const PERIOD: Duration = Duration::from_secs(10);

/// As syslog numbers them.
#[derive(Clone, Copy)]
enum Priority {
    Error = 3,
    Warning = 4,
    Info = 6,
}

/// Something that Spry cannot do, or cannot go on after.
pub fn alarm(line: Arguments) {
    write(Priority::Error, line);
}

/// A problem that may pass.
pub fn log(line: Arguments) {
    write(Priority::Warning, line);
}

pub fn inform(line: Arguments) {
    write(Priority::Info, line);
}

/// One source's share of the log, for warnings that others can cause at will.
#[derive(Default)]
pub struct Throttle(Mutex<Option<(Instant, u32)>>);

impl Throttle {
    pub fn log(&self, line: Arguments) {
        let mut period = self.0.locked();
        period.take_if(|(start, _)| start.elapsed() >= PERIOD);
        let (_, lines) = period.get_or_insert_with(|| (Instant::now(), 0));
        *lines = lines.saturating_add(1);
        match *lines {
            ..BURST => log(line),
            BURST => log(format_args!("{line} (for up to {PERIOD:?}, more like this are only counted)")),
            _ => {}
        }
    }
}

/// Unlike `eprintln!`, it survives a reader that has gone.
fn write(priority: Priority, line: Arguments) {
    static IS_JOURNAL: LazyLock<bool> = LazyLock::new(|| {
        let stream = rustix::fs::fstat(io::stderr()).map(|stat| format!("{}:{}", stat.st_dev, stat.st_ino));
        stream.is_ok_and(|stream| std::env::var("JOURNAL_STREAM") == Ok(stream))
    });
    // A peer's words may be in it, and must not start a line of their own.
    let line = line.to_string().replace(char::is_control, " ");
    let line = if *IS_JOURNAL { format!("<{}>{line}\n", priority as u8) } else { format!("spry: {line}\n") };
    let _ = io::stderr().write_all(line.as_bytes());
}
