//! Checks a peer's images, and writes new ones for CRIU.
//!
//! CRIU runs as root and believes its images, so it gets none of the peer's. We read from them what a
//! sleeping process needs (registers, signal handlers, mappings and pages) and write a fresh set. What no
//! honest clone has is refused by name. What it may have but the owner decides, such as credentials, limits,
//! scheduling and timers, is left behind. Nothing here touches the system.

mod memory;
mod sizes;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

pub use self::sizes::check_sizes;
use crate::Image;
use crate::image::*;

const X86_64: u32 = 1;
const ALIVE: u32 = 1;
const SKIP_NETWORK_LOCK: u32 = 2;
pub const REGULAR_FILE: u32 = 1;
const PIDS: std::ops::Range<u32> = 2..1 << 22;
/// Every signal but SIGKILL and SIGSTOP.
const ACTIONS: usize = 62;
const USER_CODE: u64 = 0x33;
const USER_DATA: u64 = 0x2b;
const ARITHMETIC_FLAGS: u64 = 0xcd5;

/// Refuses the checkpoint unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        anyhow::ensure!($condition, "bad checkpoint: {}", format_args!($($message)+))
    };
}
use require;

#[derive(Debug)]
pub struct Checked {
    pub images: Vec<Image>,
    /// The files that are mapped as code.
    pub executable: BTreeSet<PathBuf>,
}

/// Checks the images of a twin whose root will hold `paths`. It needs no privilege.
pub fn check(images: Vec<Image>, paths: &[PathBuf]) -> Result<Checked> {
    let process = Process::read(images, paths)?;
    let code = process.memory.mappings.iter().filter(|m| m.protection & libc::PROT_EXEC as u32 != 0);
    let executable = code.filter_map(memory::file_of).map(|id| process.files[&id].0.clone()).collect();
    Ok(Checked { images: process.write(Path::new("/")), executable })
}

/// By id, each file's path and size.
type Files = BTreeMap<u32, (PathBuf, Option<u64>)>;

/// All that is kept of a peer's images.
pub(crate) struct Process {
    pub pid: u32,
    pub core: Core,
    memory: Memory,
    runs: Vec<Run>,
    pages: Vec<u8>,
    files: Files,
    /// The id among `files` of `/`.
    root: u32,
}

impl Process {
    pub fn read(images: Vec<Image>, paths: &[PathBuf]) -> Result<Process> {
        let sizes = images.iter().map(|image| (&*image.name, image.bytes.len() as u64));
        check_sizes(sizes, paths.iter().map(|path| (&**path, 0)), u64::MAX)?;
        let mut images: BTreeMap<_, _> =
            images.into_iter().map(|image| (image.name.clone(), image)).collect();
        let mut take =
            |name: String| images.remove(&name).context(format!("bad checkpoint: {name} is missing"));

        let pid = lone_pid(take("pstree.img".into())?.all()?)?;
        share_namespaces(take("inventory.img".into())?.only()?, take(format!("ids-{pid}.img"))?.only()?)?;
        let core = plain_core(take(format!("core-{pid}.img"))?.only()?)?;
        let files = listed_files(take("files.img".into())?.all()?, paths)?;
        let Directories { root, .. } = take(format!("fs-{pid}.img"))?.only()?;
        require!(files.get(&root).is_some_and(|(path, _)| path == "/"), "its root directory is not /");
        let memory = memory::private_mappings(take(format!("mm-{pid}.img"))?.only()?, &files)?;
        let (pages, runs) = take(format!("pagemap-{pid}.img"))?.runs()?;
        let pages = take(pages)?.bytes;
        let runs = memory::mapped_runs(runs, &memory.mappings, pages.len() as u64)?;

        for (name, image) in images {
            require!(kind(&name) == Some("fdinfo"), "unexpected image {name:?}");
            require!(image.all::<Empty>()?.is_empty(), "it has open descriptors");
        }
        Ok(Process { pid, core, memory, runs, pages, files, root })
    }

    /// Images for a twin whose files are under `directory`.
    pub fn write(self, directory: &Path) -> Vec<Image> {
        let Process { pid, core, memory, runs, pages, files, root } = self;
        let ids = |id| Ids { memory: id, descriptors: id, directories: id, handlers: id, ..Ids::default() };
        let inventory = Inventory {
            version: 2,
            descriptors_by_id: Some(true),
            ids: Some(ids(1)),
            namespaces_by_id: Some(true),
            network_lock: Some(SKIP_NETWORK_LOCK),
            plugins: Some(Empty {}),
        };
        let family = Family { pid, parent: 0, group: pid, session: pid, threads: vec![pid] };
        let files = files.into_iter().map(|(id, (path, size))| regular(id, &under(directory, &path), size));
        vec![
            Image::of("inventory.img", &[inventory]),
            Image::of("pstree.img", &[family]),
            Image::of(format!("ids-{pid}.img"), &[ids(2)]),
            Image::of(format!("core-{pid}.img"), &[core]),
            Image::of("files.img", &files.collect::<Vec<_>>()),
            Image::of(format!("fs-{pid}.img"), &[Directories { working: root, root }]),
            Image::of(format!("mm-{pid}.img"), &[memory]),
            Image::of(format!("pagemap-{pid}.img"), &[PagesId { id: 1 }]).and(&runs),
            Image { name: "pages-1.img".into(), bytes: pages },
        ]
    }
}

/// Where an absolute path lies if `directory` is the root.
pub(crate) fn under(directory: &Path, path: &Path) -> PathBuf {
    directory.components().chain(path.components().skip(1)).collect()
}

/// An entry that has CRIU open a file for reading, and do no more.
pub(crate) fn regular(id: u32, path: &Path, size: Option<u64>) -> File {
    let regular = Regular { id, path: path.as_os_str().as_bytes().into(), size, ..Regular::default() };
    File { kind: REGULAR_FILE, id, regular: Some(regular), memfd: None }
}

fn lone_pid(tree: Vec<Family>) -> Result<u32> {
    require!(tree.len() == 1, "it holds {} processes, not one", tree.len());
    let Family { pid, threads, .. } = &tree[0];
    require!(threads.len() == 1, "it holds {} threads, not one", threads.len());
    require!(PIDS.contains(pid), "its pid, {pid}, is out of range");
    Ok(*pid)
}

fn share_namespaces(inventory: Inventory, process: Ids) -> Result<()> {
    let namespaces = |Ids { pid, net, ipc, uts, mnt, user, cgroup, time, .. }| {
        ["pid", "net", "ipc", "uts", "mnt", "user", "cgroup", "time"]
            .into_iter()
            .zip([pid, net, ipc, uts, mnt, user, cgroup, time])
    };
    for ((name, ours), (_, criu)) in namespaces(process).zip(namespaces(inventory.ids.unwrap_or_default())) {
        require!(ours == criu, "it has a {name} namespace of its own");
    }
    Ok(())
}

/// Keeps the registers and the handling of signals, which matter only once the twin runs.
fn plain_core(Core { architecture, mut cpu, task, thread }: Core) -> Result<Core> {
    let Cpu { registers, floats, .. } = &mut cpu;
    require!(architecture == X86_64 && registers.cs == USER_CODE, "it is not an x86-64 process");
    require!(
        (floats.st.len(), floats.xmm.len()) == (32, 64) && floats.mxcsr <= 0xffff,
        "its floating-point registers are malformed"
    );
    require!(task.actions.len() == ACTIONS, "it has {} signal actions, not {ACTIONS}", task.actions.len());
    let flags = registers.flags & ARITHMETIC_FLAGS;
    *registers = Registers { flags, ss: USER_DATA, ds: 0, es: 0, fs: 0, gs: 0, ..*registers };
    let name = task.name.into_iter().filter(u8::is_ascii_graphic).take(15).collect();
    let task = Task { state: ALIVE, name, blocked: task.blocked, actions: task.actions, ..Task::default() };
    let thread = Thread { blocked: thread.blocked, signal_stack: thread.signal_stack, ..Thread::default() };
    Ok(Core { architecture, cpu, task, thread })
}

fn listed_files(entries: Vec<File>, paths: &[PathBuf]) -> Result<Files> {
    let mut files = Files::new();
    for File { kind, id, regular, .. } in entries {
        let Some(Regular { path, size, .. }) = regular.filter(|_| kind == REGULAR_FILE) else {
            bail!("bad checkpoint: it uses a socket, pipe or other special file");
        };
        let path = Path::new(OsStr::from_bytes(&path));
        require!(
            path == "/" || paths.iter().any(|other| other == path),
            "the mapped file {path:?} is missing"
        );
        require!(files.insert(id, (path.into(), size)).is_none(), "two of its files have the id {id}");
        require!(files.len() <= 2 * sizes::MOST_FILES, "it names its files too many times");
    }
    Ok(files)
}
