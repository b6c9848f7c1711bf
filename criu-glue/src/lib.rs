//! Dumps a process with CRIU and restores it as a twin.
//!
//! A checkpoint is CRIU's images and the files that the process had mapped. Both halves work in
//! memory-backed mounts that only they can see, so nothing reaches a disk or outlives a crash.
//! Every call blocks, may run beside others, and may be made from a thread that then exits.

mod check;
mod confine;
mod disguise;
mod dump;
mod filter;
mod image;
mod namespaces;
mod restore;
mod rpc;
mod twin;

use std::ffi::OsStr;
use std::fmt::Display;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, io};

use anyhow::{Result, anyhow, ensure};

pub use check::{Checked, check, check_sizes};
pub use twin::Twin;

const OLDEST_VERSION: (u32, u32) = (4, 1);

/// The file in which CRIU keeps what it has learnt about the kernel.
const KERNEL_FACTS: &str = "criu.kdat";

/// The remedy for a CRIU that is missing or does not work.
const BUILD_ONE: &str = "run `make criu` to build one that works, or set SPRY_CRIU to its path";

/// Says what a failed system call was for.
trait Doing<T> {
    fn to(self, action: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Doing<T> for Result<T, E> {
    fn to(self, action: impl Display) -> Result<T> {
        self.map_err(|cause| anyhow!("cannot {action}: {}", cause.into()))
    }
}

#[derive(Debug)]
pub struct Checkpoint {
    pub images: Vec<Image>,
    pub files: Vec<MappedFile>,
}

/// One of CRIU's image files. `Debug` leaves out the bytes, which are a process's memory.
#[derive(Clone, derive_more::Debug, PartialEq)]
#[debug("{name} ({} bytes)", bytes.len())]
pub struct Image {
    pub name: String,
    pub bytes: Vec<u8>,
}

/// A file that the dumped process had mapped.
#[derive(Debug)]
pub struct MappedFile {
    /// Its name in the twin's root. On this host, the name may by now be gone or hold something else.
    pub path: PathBuf,
    /// Permission bits.
    pub mode: u32,
    pub file: File,
}

/// A file of a twin's root.
#[derive(Clone, Debug)]
pub struct RootFile {
    pub path: PathBuf,
    pub mode: u32,
    /// The file on this host that the twin sees, read-only, at `path`. It gains `mode`'s execute bits.
    pub content: PathBuf,
}

/// A CRIU that works on this machine.
#[derive(Clone, Debug)]
pub struct Criu {
    program: PathBuf,
    /// Given to every run: probing is slow, and fails once CRIU's real uid is not root's.
    kernel_facts: Vec<u8>,
}

impl Criu {
    /// Takes `$SPRY_CRIU` if it is set. Otherwise takes the first `criu` that works, looking beside the
    /// running executable, then in `$PATH`, then in the `sbin` directories.
    pub fn find() -> Result<Criu> {
        let user = rustix::process::geteuid().as_raw();
        ensure!(
            user == 0,
            "CRIU needs root, and this is uid {user}; run Spry as root, for example with sudo"
        );
        if let Some(program) = env::var_os("SPRY_CRIU") {
            return Criu::at(program.as_ref());
        }
        let beside = env::current_exe().ok().and_then(|exe| exe.parent().map(Path::to_owned));
        let path = env::var_os("PATH").unwrap_or_default();
        let sbin = ["/usr/local/sbin", "/usr/sbin", "/sbin"].map(PathBuf::from);
        let directories = beside.into_iter().chain(env::split_paths(&path)).chain(sbin);
        let mut first_error = None;
        for program in directories.map(|dir| dir.join("criu")).filter(|p| p.is_absolute() && p.is_file()) {
            match Criu::at(&program) {
                Ok(criu) => return Ok(criu),
                Err(error) => first_error.get_or_insert(error),
            };
        }
        Err(first_error.unwrap_or_else(|| anyhow!("CRIU is not installed; {BUILD_ONE}")))
    }

    /// Takes `program`, if it is recent enough and passes `criu check`.
    pub fn at(program: &Path) -> Result<Criu> {
        let unusable = |why: String| anyhow!("the CRIU at {} {why}; {BUILD_ONE}", program.display());
        let program = std::path::absolute(program).map_err(|e| unusable(format!("cannot run: {e}")))?;
        let run = |argument| {
            criu_command(&program).arg(argument).output().map_err(|e| unusable(format!("cannot run: {e}")))
        };
        let (major, minor) = OLDEST_VERSION;
        let output = run("--version")?;
        if !output.status.success() {
            let complaint = String::from_utf8_lossy(&output.stderr);
            return Err(unusable(format!("cannot run ({}): {}", output.status, complaint.trim())));
        } else if version(&output.stdout) < Some(OLDEST_VERSION) {
            return Err(unusable(format!("is not version {major}.{minor} or later")));
        }
        let kernel_facts = namespaces::isolated(|| {
            namespaces::mount_tmpfs("/run")?;
            let check = run("check")?;
            if !check.status.success() {
                let cause = rpc::cause(&check.stderr).unwrap_or_else(|| check.status.to_string());
                return Err(unusable(format!("fails `criu check`: {cause}")));
            }
            fs::read(Path::new("/run").join(KERNEL_FACTS)).to("read what `criu check` found")
        })?;
        Ok(Criu { program, kernel_facts })
    }

    pub fn path(&self) -> &Path {
        &self.program
    }
}

/// A command that inherits nothing from the caller's environment.
fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
    command
}

/// The same for CRIU, which would also take options from the host's `/etc/criu`. Those could run scripts on a twin,
/// send its pages elsewhere, or write its images to a disk.
fn criu_command(program: &Path) -> Command {
    let mut command = command(program);
    command.arg("--no-default-config");
    command
}

/// Reads `Version: 4.1.1`.
fn version(output: &[u8]) -> Option<(u32, u32)> {
    let line = std::str::from_utf8(output).ok()?.lines().next()?;
    let mut numbers = line.strip_prefix("Version: ")?.split('.').map(|n| n.parse().ok());
    Some((numbers.next()??, numbers.next()??))
}
