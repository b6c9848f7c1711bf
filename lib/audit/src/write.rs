//! Appending to a log. An entry is in the kernel's hands when `append` returns, so it outlasts this process.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use channel::SecretKey;
use rustix::fs::{Mode, OFlags, openat, renameat};

use crate::line::{Signed, hash};
use crate::{Entry, Event, HEAD, Head, Heading, LOG, VERSION, read};

const UNFINISHED: &str = "unfinished";
const REMEDY: &str = "see `spry audit --verify`, and move the directory away to start a new log";

/// Touches no file until it is first used. It starts a new log if its directory is moved away, or the key changes.
pub struct Log {
    dir: PathBuf,
    open: Mutex<Option<Open>>,
}

struct Open {
    files: Arc<Files>,
    tip: Head,
    length: u64,
}

struct Files {
    key: SecretKey,
    dir: File,
    log: File,
    inode: (u64, u64),
    /// How many entries the head vouches for. Held while the head is written.
    vouched: Mutex<u64>,
    /// After a failed flush the kernel may drop what was written, and then report success.
    failed: OnceLock<String>,
}

/// An entry that may not be on the disk yet.
pub struct Written(Arc<Files>);

impl Written {
    /// Blocks until the entry is on the disk.
    pub fn sync(&self) -> Result<()> {
        self.0.sync()
    }
}

impl Log {
    pub fn new(dir: PathBuf) -> Self {
        Self { dir, open: Mutex::new(None) }
    }

    /// Opens it, and settles whatever a crash left unsettled.
    pub fn prepare(&self, key: &SecretKey) -> Result<()> {
        self.with(key, |_| Ok(())).and_then(|()| self.settle())
    }

    pub fn append(&self, event: Event, key: &SecretKey) -> Result<Written> {
        self.with(key, |open| open.append(event).map(|()| Written(open.files.clone())))
    }

    /// Blocks until every entry so far is on the disk, and the head says so. Appending goes on meanwhile.
    pub fn settle(&self) -> Result<()> {
        let state = lock(&self.open).as_ref().map(|open| (open.files.clone(), open.tip.clone()));
        state.map_or(Ok(()), |(files, tip)| files.settle(&tip))
    }

    fn with<T>(&self, key: &SecretKey, work: impl FnOnce(&mut Open) -> Result<T>) -> Result<T> {
        let mut slot = lock(&self.open);
        let found = fs::metadata(self.dir.join(LOG)).ok();
        match (&mut *slot, found) {
            (Some(open), Some(found))
                if open.files.inode == (found.dev(), found.ino())
                    && open.files.key.public() == key.public() =>
            {
                ensure!(found.len() == open.length, "something else has changed it; {REMEDY}");
                return work(open);
            }
            // The log has been moved away, or the key has changed. Settling fails if the old directory is gone.
            (Some(open), _) => _ = open.files.settle(&open.tip),
            (None, _) => {}
        }
        *slot = None;
        work(slot.insert(Open::new(&self.dir, key)?))
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        // If this fails, the head names an earlier entry, and the log is still valid.
        let _ = self.settle();
    }
}

impl Open {
    fn new(path: &Path, key: &SecretKey) -> Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        set_aside_if_anothers(path, key)?;
        let (dir, head_path) = (File::open(path)?, path.join(HEAD));
        let head = || read::head(&head_path, fs::read(&head_path), &key.public());
        if !path.join(LOG).try_exists()? {
            let is_new = !head_path.try_exists()? || head().is_ok_and(|head| head.entries == 0);
            ensure!(is_new, "it has been removed; {REMEDY}");
            let heading = Heading { version: VERSION, key: key.public().to_string(), time: now() }.sign(key);
            replace(&dir, HEAD, &Head { entries: 0, hash: hash(&heading) }.sign(key))?;
            replace(&dir, LOG, &heading)?;
            File::open(path.join(".."))?.sync_all()?;
        }
        let log = File::options().read(true).append(true).open(path.join(LOG))?;
        let found = log.metadata()?;
        let (last, length) = last_line(&log, found.len())?;
        let resume = || {
            let (heading, signer, _) = read::open(path)?;
            ensure!(signer == key.public(), "its heading has been altered");
            let entries = match Entry::check(&last, &signer) {
                Some(entry) => entry.number,
                None if last == heading => 0,
                None => bail!("its last entry has been altered"),
            };
            let vouched = head()?.entries;
            read::reaches(entries, vouched).map(|()| (entries, vouched))
        };
        let (entries, vouched) = resume().or_else(|error| bail!("{error:#}; {REMEDY}"))?;
        let inode = (found.dev(), found.ino());
        let files = Arc::new(Files {
            key: key.clone(),
            dir,
            log,
            inode,
            vouched: Mutex::new(vouched),
            failed: OnceLock::new(),
        });
        let mut open = Self { files, tip: Head { entries, hash: hash(&last) }, length };
        if length < found.len() {
            open.files.log.set_len(length)?;
            open.append(Event { event: "torn".into(), bytes: found.len() - length, ..Event::default() })?;
        }
        Ok(open)
    }

    fn append(&mut self, event: Event) -> Result<()> {
        self.files.check()?;
        let number = self.tip.entries + 1;
        let line =
            Entry { number, time: now(), event, previous: self.tip.hash.clone() }.sign(&self.files.key);
        let mut log = &self.files.log;
        // If part of the line cannot be removed, the next append finds the wrong length.
        log.write_all(&line).inspect_err(|_| _ = log.set_len(self.length))?;
        self.tip = Head { entries: number, hash: hash(&line) };
        self.length += line.len() as u64;
        Ok(())
    }
}

impl Files {
    fn check(&self) -> Result<()> {
        self.failed.get().map_or(Ok(()), |error| bail!("{error}; check the disk, and restart Spry"))
    }

    fn sync(&self) -> Result<()> {
        if let Err(error) = self.log.sync_data() {
            self.failed.get_or_init(|| error.to_string());
        }
        self.check()
    }

    fn settle(&self, tip: &Head) -> Result<()> {
        let mut vouched = lock(&self.vouched);
        if *vouched < tip.entries {
            self.sync()?;
            replace(&self.dir, HEAD, &tip.sign(&self.key)).context("cannot write its head")?;
            *vouched = tip.entries;
        }
        Ok(())
    }
}

/// One log has one signer. An earlier key's goes to a directory of its own, as it is.
fn set_aside_if_anothers(dir: &Path, key: &SecretKey) -> io::Result<()> {
    let Ok((heading, signer, _)) = read::open(dir) else { return Ok(()) };
    if signer == key.public() || Heading::check(&heading, &signer).is_none() {
        return Ok(());
    }
    let archive = dir.join(format!("until-{}", now()));
    fs::create_dir(&archive)?;
    let mut present = [HEAD, LOG].into_iter().filter(|name| dir.join(name).exists());
    present.try_for_each(|name| fs::rename(dir.join(name), archive.join(name)))
}

/// Leaves a file with its old content or the new, whenever the power fails.
fn replace(dir: &File, name: &str, content: &[u8]) -> io::Result<()> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC | OFlags::CLOEXEC;
    let mut file = File::from(openat(dir, UNFINISHED, flags, Mode::RUSR | Mode::WUSR)?);
    file.write_all(content)?;
    file.sync_data()?;
    renameat(dir, UNFINISHED, dir, name)?;
    dir.sync_all()
}

/// The last line that has its newline, and where it ends.
fn last_line(file: &File, length: u64) -> io::Result<(Vec<u8>, u64)> {
    let after_newline = |bytes: &[u8]| bytes.iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1);
    let mut window = 4096;
    loop {
        let mut tail = vec![0; length.min(window) as usize];
        let offset = length - tail.len() as u64;
        file.read_exact_at(&mut tail, offset)?;
        let end = after_newline(&tail);
        let start = after_newline(&tail[..end.saturating_sub(1)]);
        if start > 0 || offset == 0 {
            return Ok((tail[start..end].to_vec(), offset + end as u64));
        }
        window *= 2;
    }
}

fn now() -> String {
    humantime::format_rfc3339_micros(SystemTime::now()).to_string()
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
