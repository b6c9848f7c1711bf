//! Has compressed files and archives searched for private keys, each by a confined process, and remembers the verdicts.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use archive::{Finding, MOST_MEMORY, MOST_SECONDS};
use rustix::process::{Resource, Rlimit, setrlimit};
use spry_common::resources::{Result, Verdict};
use spry_common::{Account, Locked, Version};
use tokio::process::Command;
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};

use super::Handles;

/// How many searches run at once, and how many may be unfinished. Each of those holds a descriptor.
const TURNS: usize = 4;
const MOST_UNFINISHED: usize = 256;
/// When so many verdicts are kept, the cache starts afresh.
const MOST_VERDICTS: usize = 1 << 16;
/// How long a search may take by the clock, on a busy host.
const MAX_TIME: Duration = Duration::from_secs(10 * MOST_SECONDS);

/// A file's version, and the part of its name that bears on its format.
type Key = (Version, &'static str);
/// `None` until the search ends. If it could not be made, the sender is dropped.
type Pending = watch::Receiver<Option<Verdict>>;

pub struct Archives {
    verdicts: Mutex<HashMap<Key, Pending>>,
    turns: Semaphore,
    unfinished: Arc<Semaphore>,
}

impl Archives {
    pub fn new() -> Arc<Self> {
        let unfinished = Arc::new(Semaphore::new(MOST_UNFINISHED));
        Arc::new(Self { verdicts: Mutex::default(), turns: Semaphore::new(TURNS), unfinished })
    }

    /// Gives an open file its verdict, if it needs one. A search that outlasts `patience` goes on for the next call.
    pub async fn judge(self: &Arc<Self>, handles: &Handles, handle: u64, patience: Duration) -> Result<()> {
        let (version, pending) = {
            let mut table = handles.table();
            let Ok(served) = table.get(handle) else { return Ok(()) };
            let Some(version) = served.file.unsearched()? else { return Ok(()) };
            let suffix = if served.file.grant.real.ends_with(".br") { ".br" } else { "" };
            (version, self.pending((version, suffix), &served.file.fd)?)
        };
        let verdict = async { Some(pending?.wait_for(Option::is_some).await.ok().and_then(|it| it.clone())) };
        let verdict = timeout(patience, verdict).await.ok().flatten();
        let mut table = handles.table();
        let file = &mut table.get(handle)?.file;
        let why = match verdict {
            Some(Some(verdict)) => {
                file.verdict = Some((version, verdict));
                return Ok(());
            }
            Some(None) => "it could not be searched for private keys; its owner's Spry has logged why",
            None => "it is still being searched for private keys; try again shortly",
        };
        Err(file.grant.refuse(why))
    }

    /// `None` if too many searches are unfinished.
    fn pending(self: &Arc<Self>, key: Key, file: &OwnedFd) -> io::Result<Option<Pending>> {
        let mut verdicts = self.verdicts.locked();
        if let Some(pending) = verdicts.get(&key) {
            return Ok(Some(pending.clone()));
        }
        let Ok(place) = self.unfinished.clone().try_acquire_owned() else { return Ok(None) };
        let (this, file, (sender, pending)) = (self.clone(), file.try_clone()?, watch::channel(None));
        if verdicts.len() == MOST_VERDICTS {
            verdicts.clear();
        }
        verdicts.insert(key, pending.clone());
        tokio::spawn(async move {
            sleep(key.0.time_to_settle()).await;
            let _held = (place, this.turns.acquire().await);
            match search(file, key.1).await {
                Ok(finding) => drop(sender.send(Some(finding.map_or(Ok(()), |it| Err(explain(it)))))),
                Err(error) => {
                    tracing::warn!("cannot search an archive for private keys: {error:#}");
                    this.verdicts.locked().remove(&key);
                }
            }
        });
        Ok(Some(pending))
    }
}

fn explain(finding: Finding) -> String {
    match finding {
        Finding::Key => finding.to_string(),
        _ => format!("this archive cannot be searched for private keys, since {finding}"),
    }
}

/// The process runs this program afresh, so it has none of Spry's memory.
async fn search(file: OwnedFd, name: &str) -> anyhow::Result<Option<Finding>> {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("spry").args(["search-archive", name]).env_clear().current_dir("/").stdin(file);
    // The terminal's signals are for the main process.
    let mut child = command.stdout(Stdio::null()).process_group(0).kill_on_drop(true).spawn()?;
    let status =
        timeout(MAX_TIME, child.wait()).await.context("it took too long; check the host's load")??;
    match (status.code().map(|code| (code, Finding::from_repr(code))), status.signal()) {
        (Some((0, _)), _) => Ok(None),
        (Some((_, finding @ Some(_))), _) => Ok(finding),
        // A failed allocation aborts, which the sandbox turns into a fault.
        (_, Some(libc::SIGXCPU | libc::SIGABRT | libc::SIGSEGV)) => Ok(Some(Finding::TooCostly)),
        _ => bail!("its process ended with {status}"),
    }
}

/// `spry search-archive`: searches standard input, and exits with the finding's number.
pub fn run_search(name: &str) -> anyhow::Result<()> {
    // Only a trial's Spry is still root.
    Account::for_main_process(None)?.as_ref().map(Account::assume).transpose()?;
    // SAFETY: the bytes may change, or go and raise SIGBUS. Then the file has a new version, so the verdict is not used.
    let file = unsafe { memmap2::MmapOptions::new().map_copy_read_only(&io::stdin()) }?;
    for (resource, most) in [(Resource::Cpu, MOST_SECONDS), (Resource::Data, MOST_MEMORY)] {
        // This fails only where the limit is lower already.
        let _ = setrlimit(resource, Rlimit { current: Some(most), maximum: Some(most + 1) });
    }
    std::panic::set_hook(Box::new(|_| std::process::exit(Finding::Damaged as i32)));
    executor::confine(false)
        .map_err(|error| anyhow!(error).context("the search cannot enter its sandbox"))?;
    std::process::exit(archive::search(&file, name.as_bytes()).map_or_else(|finding| finding as i32, |()| 0))
}
