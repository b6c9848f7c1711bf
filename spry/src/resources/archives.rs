//! Has compressed files and archives searched for secrets, each by a confined process, and remembers the verdicts.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitStatus, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use archive::{Finding, MOST_MEMORY, MOST_SECONDS};
use fingerprint::Index;
use rustix::process::{Resource, Rlimit, setrlimit};
use spry_common::protocol::{Connection, carried};
use spry_common::resources::{Result, Verdict};
use spry_common::{Account, Locked, Version};
use tokio::process::{Child, Command};
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, interval, sleep, timeout, timeout_at};

use super::Handles;
use super::copies::Sought;
use super::relay::{Relay, Served};

/// How many searches run at once, and how many may be unfinished. Each of those holds a descriptor.
const TURNS: usize = 4;
const MOST_UNFINISHED: usize = 256;
/// When so many verdicts are kept, the cache starts afresh.
const MOST_VERDICTS: usize = 1 << 16;
/// How long a search may take by the clock, on a busy host.
const MAX_TIME: Duration = Duration::from_secs(10 * MOST_SECONDS);
/// How often a file is checked for a change while it is searched.
const WATCH: Duration = Duration::from_millis(10);

/// A file's version, the part of its name that bears on its format, and the generation of the secrets.
type Key = (Version, &'static str, u64);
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
    pub async fn judge(
        self: &Arc<Self>,
        handles: &Handles,
        relay: Relay<'_>,
        handle: u64,
        patience: Duration,
    ) -> Result<()> {
        let deadline = Instant::now() + patience;
        let unsearched = handles.table().get(handle).map_or(Ok(None), |served| served.file.unsearched());
        let Some(version) = unsearched? else { return Ok(()) };
        // Until it has settled, a visitor could put a guess in the file after its mark is read, and keep its version.
        let wait = version.time_to_settle();
        if !wait.is_zero() {
            sleep(wait.min(patience)).await;
        }
        let pending = {
            let mut table = handles.table();
            let served = table.get(handle)?;
            if Version::of(&served.file.fd)? != version {
                // The call is refused for want of a verdict.
                return Ok(());
            }
            let suffix = if archive::is_brotli_name(served.file.grant.real.as_bytes()) { ".br" } else { "" };
            let key = (version, suffix, relay.sought(served, false)?.generation);
            if wait > patience { None } else { self.pending(key, relay, served)? }
        };
        let verdict = async { Some(pending?.wait_for(Option::is_some).await.ok().and_then(|it| it.clone())) };
        let verdict = timeout_at(deadline, verdict).await.ok().flatten();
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
    fn pending(self: &Arc<Self>, key: Key, relay: Relay, served: &Served) -> Result<Option<Pending>> {
        let mut verdicts = self.verdicts.locked();
        if let Some(pending) = verdicts.get(&key) {
            return Ok(Some(pending.clone()));
        }
        let Ok(place) = self.unfinished.clone().try_acquire_owned() else { return Ok(None) };
        let (file, sought) = (served.file.fd.try_clone()?, relay.sought(served, true)?);
        let (this, (sender, pending)) = (self.clone(), watch::channel(None));
        if verdicts.len() == MOST_VERDICTS {
            verdicts.clear();
        }
        verdicts.insert(key, pending.clone());
        tokio::spawn(async move {
            let _held = (place, this.turns.acquire().await);
            match search(file, key, sought).await {
                Ok(verdict) => drop(sender.send(Some(verdict))),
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
        Finding::Key | Finding::Copy => finding.to_string(),
        _ => format!("this archive cannot be searched for private keys, since {finding}"),
    }
}

/// The process runs this program afresh, so it has none of Spry's memory.
async fn search(file: OwnedFd, (version, name, _): Key, sought: Sought) -> anyhow::Result<Verdict> {
    let (ours, theirs) = UnixStream::pair()?;
    let mut command = Command::new("/proc/self/exe");
    command
        .arg0("spry")
        .args(["search-archive", name])
        .env_clear()
        .current_dir("/")
        .stdin(OwnedFd::from(theirs));
    // The terminal's signals are for the main process.
    let mut child = command.stdout(Stdio::null()).process_group(0).kill_on_drop(true).spawn()?;
    // If the process ends early, sending must fail, and its status says why.
    drop(command);
    let sent = file.try_clone()?;
    tokio::task::spawn_blocking(move || Connection(ours).send(sought, Some(sent.as_fd())));
    let ended = timeout(MAX_TIME, wait(&mut child, || Version::of(&file) == Ok(version))).await;
    let Some(status) = ended.context("it took too long; check the host's load")?? else {
        return Ok(Err("it changed while it was searched".into()));
    };
    match (status.code().map(|code| (code, Finding::from_repr(code))), status.signal()) {
        (Some((0, _)), _) => Ok(Ok(())),
        (Some((_, Some(finding))), _) => Ok(Err(explain(finding))),
        // A failed allocation aborts, which the sandbox turns into a fault.
        (_, Some(libc::SIGXCPU | libc::SIGABRT | libc::SIGSEGV)) => Ok(Err(explain(Finding::TooCostly))),
        _ => bail!("its process ended with {status}"),
    }
}

/// `None` at the first tick after the file has changed. A visitor may have put a guess in it, so the time at which the
/// search then ends must not show.
async fn wait(child: &mut Child, is_unchanged: impl Fn() -> bool) -> io::Result<Option<ExitStatus>> {
    let mut ticks = interval(WATCH);
    loop {
        tokio::select! {
            status = child.wait() => {
                if is_unchanged() {
                    return status.map(Some);
                }
                ticks.tick().await;
                return Ok(None);
            }
            _ = ticks.tick() => if !is_unchanged() {
                return Ok(None);
            },
        }
    }
}

/// `spry search-archive`: searches the file that is sent on standard input, and exits with the finding's number.
pub fn run_search(name: &str) -> anyhow::Result<()> {
    // Only a trial's Spry is still root.
    Account::for_main_process(None)?.as_ref().map(Account::assume).transpose()?;
    let (sought, file) = Connection(io::stdin().as_fd().try_clone_to_owned()?.into()).receive::<Sought>()?;
    let file = carried(file)?;
    // SAFETY: the bytes may change, or go and raise SIGBUS. Then the file has a new version, so the verdict is not used.
    let file = unsafe { memmap2::MmapOptions::new().map_copy_read_only(&file) }?;
    for (resource, most) in [(Resource::Cpu, MOST_SECONDS), (Resource::Data, MOST_MEMORY)] {
        // This fails only where the limit is lower already.
        let _ = setrlimit(resource, Rlimit { current: Some(most), maximum: Some(most + 1) });
    }
    std::panic::set_hook(Box::new(|_| std::process::exit(Finding::Damaged as i32)));
    executor::confine(false)
        .map_err(|error| anyhow!(error).context("the search cannot enter its sandbox"))?;
    let index = (!sought.prints.is_empty()).then(|| Index::new(sought.prints.iter().map(Arc::as_ref)));
    let sought = index.as_ref().map(|index| archive::Sought { index, from: sought.from as usize });
    std::process::exit(
        archive::search(&file, name.as_bytes(), sought).map_or_else(|finding| finding as i32, |()| 0),
    )
}
