//! Keeps a twin to its owner's limits on memory and time, whatever the rest of Spry is waiting for.
//!
//! No resource limit can bound memory, since the runtime reserves terabytes, so a task reads what the twin
//! really uses. A twin must not run between visits: after a moment it is stopped, and from then on
//! costs nothing to watch.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use policy::Twins;
use spry_common::Locked;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

const ROUND: Duration = Duration::from_millis(20);
/// Long enough that a twin in steady use is never stopped.
const STOP_AFTER: Duration = Duration::from_secs(1);

/// Dropping it ends the watch.
pub struct Watchdog {
    watch: Arc<Watch>,
    _task: JoinSet<()>,
}

struct Watch {
    signal: Box<dyn Fn(i32) + Send + Sync>,
    state: Mutex<State>,
    arrival: Notify,
}

struct State {
    is_visiting: bool,
    since: Instant,
    is_stopped: bool,
    verdict: Option<String>,
}

impl Watchdog {
    pub fn new(limits: Twins, pid: i32, signal: impl Fn(i32) + Send + Sync + 'static) -> Result<Self> {
        let status = File::open(format!("/proc/{pid}/status"))
            .context("cannot watch it; check that /proc is mounted without `hidepid`")?;
        let state = State { is_visiting: false, since: Instant::now(), is_stopped: false, verdict: None };
        let watch = Arc::new(Watch { signal: Box::new(signal), state: state.into(), arrival: Notify::new() });
        Ok(Self { _task: JoinSet::from_iter([watch.clone().keep(limits, status)]), watch })
    }

    /// Says that a visit starts or ends.
    pub fn set_visiting(&self, is_visiting: bool) {
        let mut state = self.watch.state.locked();
        (state.is_visiting, state.since) = (is_visiting, Instant::now());
        if std::mem::take(&mut state.is_stopped) {
            (self.watch.signal)(libc::SIGCONT);
            self.watch.arrival.notify_one();
        }
    }

    /// Why it killed the twin, if it did.
    pub fn verdict(&self) -> Option<String> {
        self.watch.state.locked().verdict.clone()
    }
}

impl Watch {
    async fn keep(self: Arc<Self>, limits: Twins, status: File) {
        let mut text = vec![0; 2048];
        let verdict = loop {
            sleep(ROUND).await;
            let length = match status.read_at(&mut text, 0) {
                Ok(length) => length,
                Err(error) if error.raw_os_error() == Some(libc::ESRCH) => return,
                Err(error) => break format!("could not be watched: {error}"),
            };
            match self.inspect(&limits, &String::from_utf8_lossy(&text[..length])) {
                Ok(true) => self.arrival.notified().await,
                Ok(false) => {}
                Err(verdict) => break verdict,
            }
        };
        self.state.locked().verdict = Some(verdict);
        (self.signal)(libc::SIGKILL);
    }

    /// Whether the twin is safely stopped, or else which limit it has broken.
    fn inspect(&self, limits: &Twins, status: &str) -> Result<bool, String> {
        let field =
            |name: &str| status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next());
        let used =
            ["RssAnon:", "VmSwap:", "VmPTE:"].iter().filter_map(|name| field(name)?.parse::<u64>().ok());
        let mut state = self.state.locked();
        if used.sum::<u64>() > limits.memory >> 10 {
            let limit = limits.memory >> 20;
            return Err(format!("used over {limit} MiB; the owner can raise `memory` under `twins`"));
        }
        if state.is_visiting && state.since.elapsed() > limits.stay {
            return Err(format!("stayed over {:?}; the owner can raise `stay` under `twins`", limits.stay));
        }
        if state.is_visiting || state.since.elapsed() < STOP_AFTER {
            return Ok(false);
        }
        // A twin could cancel the signal before it takes effect, so we look again.
        let has_stopped = state.is_stopped && field("State:") == Some("T");
        if !has_stopped {
            state.is_stopped = true;
            (self.signal)(libc::SIGSTOP);
        }
        Ok(has_stopped)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_twin_is_held_to_its_memory_and_stay_and_is_stopped_when_idle() {
        let limits = Twins { memory: 10 << 20, stay: STOP_AFTER, ..Twins::default() };
        let inspect = |is_visiting, elapsed, status: &str| {
            let (signals, sent) = std::sync::mpsc::channel();
            let state =
                State { is_visiting, since: Instant::now() - elapsed, is_stopped: false, verdict: None };
            let signal = Box::new(move |signal| signals.send(signal).unwrap());
            let watch = Watch { signal, state: state.into(), arrival: Notify::new() };
            (watch.inspect(&limits, status), Vec::from_iter(sent.try_iter()))
        };
        let long = 2 * STOP_AFTER;
        assert_eq!(inspect(true, Duration::ZERO, "RssAnon: 10240 kB"), (Ok(false), vec![]));
        assert!(
            inspect(true, Duration::ZERO, "RssAnon: 10240 kB\nVmSwap: 4 kB")
                .0
                .unwrap_err()
                .contains("10 MiB")
        );
        assert!(inspect(true, long, "").0.unwrap_err().contains("`stay`"));
        assert_eq!(inspect(false, long, "State: T"), (Ok(false), vec![libc::SIGSTOP]));
    }
}
