//! Where `tracing`'s events go: a line each on standard error, in journald's form if that is who reads it.
//!
//! `error` is for what Spry cannot do or cannot go on after, and `warn` for a problem that may pass.

use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{fmt, io};

use spry_common::Locked;
use tracing::{Event, Level, debug, warn};
use tracing_subscriber::Registry;
use tracing_subscriber::fmt::format::{DefaultFields, Writer};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};

/// How many lines one `Throttle` lets through in each period.
const BURST: u32 = 100;
const PERIOD: Duration = Duration::from_secs(10);

pub fn start(level: Level) {
    let stream = rustix::fs::fstat(io::stderr()).map(|stat| format!("{}:{}", stat.st_dev, stat.st_ino));
    let is_journal = stream.is_ok_and(|stream| std::env::var("JOURNAL_STREAM") == Ok(stream));
    // To report that standard error has gone would be to panic.
    let builder = tracing_subscriber::fmt().log_internal_errors(false).with_writer(io::stderr);
    builder.with_max_level(level).event_format(Line { is_journal }).init();
}

struct Line {
    is_journal: bool,
}

type Context<'a> = FmtContext<'a, Registry, DefaultFields>;

impl FormatEvent<Registry, DefaultFields> for Line {
    fn format_event(&self, context: &Context, mut out: Writer, event: &Event) -> fmt::Result {
        // Syslog's priorities.
        let prefix = match *event.metadata().level() {
            _ if !self.is_journal => "spry: ",
            Level::ERROR => "<3>",
            Level::WARN => "<4>",
            Level::INFO => "<6>",
            _ => "<7>",
        };
        let mut text = String::new();
        context.format_fields(Writer::new(&mut text), event)?;
        // A peer's words may be in it, and must not start a line of their own.
        writeln!(out, "{prefix}{}", text.replace(char::is_control, " "))
    }
}

/// One source's share of the log, for warnings that others can cause at will.
#[derive(Default)]
pub struct Throttle(Mutex<Option<(Instant, u32)>>);

impl Throttle {
    pub fn warn(&self, line: &str) {
        let mut period = self.0.locked();
        period.take_if(|(start, _)| start.elapsed() >= PERIOD);
        let (_, lines) = period.get_or_insert_with(|| (Instant::now(), 0));
        *lines = lines.saturating_add(1);
        match *lines {
            ..BURST => warn!("{line}"),
            BURST => warn!("{line} (for up to {PERIOD:?}, more like this are only counted)"),
            _ => debug!("{line}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn logged(is_journal: bool, level: Level, log: impl FnOnce()) -> String {
        let file = tempfile::NamedTempFile::new().unwrap();
        let builder = tracing_subscriber::fmt().with_writer(file.reopen().unwrap()).with_max_level(level);
        tracing::subscriber::with_default(builder.event_format(Line { is_journal }).finish(), log);
        std::fs::read_to_string(file.path()).unwrap()
    }

    #[test]
    fn an_event_is_one_line_with_its_priority() {
        let log = || {
            tracing::error!("one\n<3>forged");
            debug!("two");
        };
        assert_eq!(logged(true, Level::DEBUG, log), "<3>one <3>forged\n<7>two\n");
        assert_eq!(logged(false, Level::INFO, log), "spry: one <3>forged\n");
    }

    #[test]
    fn a_flood_is_cut_short_except_for_debugging() {
        let flood = || {
            let throttle = Throttle::default();
            (0..3 * BURST).for_each(|_| throttle.warn("again"));
        };
        assert_eq!(logged(false, Level::INFO, flood).lines().count(), BURST as usize);
        assert_eq!(logged(false, Level::DEBUG, flood).lines().count(), 3 * BURST as usize);
    }
}
