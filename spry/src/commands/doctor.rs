//! `spin doctor`: tries what the policy needs of this host, and asks the running Spry about its peers.

use std::io::{self, Write};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail, ensure};
use criu_glue::Criu;
use linux_raw_sys::general::{UFFD_API, UFFD_FEATURE_WP_ASYNC, UFFD_USER_MODE_ONLY};
use linux_raw_sys::{ioctl::UFFDIO_API, prctl::PR_SET_SYSCALL_USER_DISPATCH};
use policy::{Baseline, Policy};
use rustix::thread::{CapabilitySet, capabilities};
use wire::places::Places;

use crate::daemon::admin::Target;
use crate::daemon::admin::status::{Peer, Status};
use crate::peers;

const OLDEST_KERNEL: [u32; 2] = [6, 1];
const OLDEST_KERNEL_FOR_MOVING: [u32; 2] = [6, 7];

/// For namespaces, CRIU, and acting as other users.
const CAPABILITIES: CapabilitySet = (CapabilitySet::SYS_ADMIN.union(CapabilitySet::SYS_PTRACE))
    .union(CapabilitySet::SYS_CHROOT.union(CapabilitySet::NET_ADMIN))
    .union(CapabilitySet::SETUID.union(CapabilitySet::SETGID))
    .union(CapabilitySet::CHOWN.union(CapabilitySet::KILL).union(CapabilitySet::DAC_OVERRIDE));

#[derive(clap::Args)]
pub struct Doctor {
    #[command(flatten)]
    target: Target,
    #[arg(long)]
    policy: Option<PathBuf>,
}

/// Prints a line for each check: what it found, or the cause of its failure and the remedy.
pub fn examine(Doctor { target, policy }: Doctor) -> Result<()> {
    let mut failures = 0;
    let mut report = |what: &str, finding: Result<String>| {
        failures += usize::from(finding.is_err());
        let (verdict, detail) =
            finding.map_or_else(|error| ("FAIL", format!("{error:#}")), |found| ("ok", found));
        writeln!(io::stdout(), "{verdict:<4}  {what}: {detail}")
    };
    let status = target.status();
    let policy = match policy {
        Some(path) => Some(Policy::load(&path)?),
        None => Policy::load(&Places::in_use().policy()).ok().filter(|_| status.is_err()),
    };
    // Without a running Spry to ask, this host could be home. Without a policy too, it could need anything.
    let (is_home, moves) = match (&policy, &status) {
        (Some(policy), _) => (true, policy.needs_criu(&policy.home)),
        (None, Ok(status)) => (status.domain == status.home, status.needs_criu),
        (None, Err(_)) => (true, true),
    };
    report("kernel", kernel(if moves { OLDEST_KERNEL_FOR_MOVING } else { OLDEST_KERNEL }))?;
    if is_home || moves {
        report("trapping system calls", dispatch())?;
        report("CPU", cpu())?;
    }
    if moves {
        report("finding written pages", write_protection())?;
        report("privileges", privileges())?;
        report("CRIU", Criu::find().map(|criu| criu.path().display().to_string()))?;
    }
    match status {
        Err(error) => report("Spry", Err(error))?,
        Ok(status) => {
            report("Spry", spry(&status))?;
            let state =
                status.state_error.clone().map_or(Ok("writable".to_owned()), |error| Err(anyhow!(error)));
            report("state directory", state)?;
            for it in &status.peers {
                report(&format!("peer {}", it.name()), peer(it))?;
            }
            // These may be the policy at work, so they fail no check.
            for (what, count, latest) in status.incidents() {
                writeln!(io::stdout(), "note  {what}: {count}, the latest {latest}")?;
            }
        }
    }
    ensure!(failures == 0, "{failures} of the checks failed");
    Ok(())
}

fn kernel(oldest @ [major, minor]: [u32; 2]) -> Result<String> {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let numbers = release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
    ensure!(
        numbers.ge(oldest),
        "Linux {release} is too old; install {major}.{minor} or later, which Debian 12 has in its backports"
    );
    Ok(format!("Linux {release}"))
}

fn dispatch() -> Result<String> {
    // SAFETY: this turns off what is not on.
    let result = unsafe { libc::prctl(PR_SET_SYSCALL_USER_DISPATCH as i32, 0_u64, 0_u64, 0_u64, 0_u64) };
    needs("Syscall User Dispatch", "prctl", "CONFIG_GENERIC_ENTRY", result.into())
}

fn write_protection() -> Result<String> {
    let needs = |result| needs("asynchronous write-protection", "userfaultfd", "CONFIG_USERFAULTFD", result);
    // SAFETY: the call takes only flags.
    let fd = unsafe { libc::syscall(libc::SYS_userfaultfd, libc::O_CLOEXEC | UFFD_USER_MODE_ONLY as i32) };
    needs(fd)?;
    // SAFETY: the descriptor is new.
    let fd = unsafe { OwnedFd::from_raw_fd(fd as i32) };
    let mut api = [UFFD_API, UFFD_FEATURE_WP_ASYNC, 0].map(u64::from);
    // SAFETY: the request takes these three words.
    needs(unsafe { libc::ioctl(fd.as_raw_fd(), UFFDIO_API.into(), api.as_mut_ptr()) }.into())
}

/// Judges the result of the system call that has just been made.
fn needs(feature: &str, call: &str, option: &str, result: i64) -> Result<String> {
    match io::Error::last_os_error() {
        _ if result >= 0 => Ok(feature.to_owned()),
        error if error.kind() == io::ErrorKind::PermissionDenied => {
            bail!(
                "{feature} is forbidden here; allow {call} in the seccomp profile of this container or unit"
            )
        }
        error => bail!("no {feature}: {error}; boot a recent kernel that has {option}"),
    }
}

fn cpu() -> Result<String> {
    let features = peers::cpu::features(None)?;
    let has = |set: &str| features.iter().any(|feature| feature == set);
    if let Some(lacking) = ["xsave", "fsgsbase"].into_iter().find(|set| !has(set)) {
        bail!("it lacks {lacking}; use a newer host, or have the hypervisor pass the host's CPU through");
    }
    Baseline::highest_level(has).map(str::to_owned).context("it is older than x86-64-v2; use a newer host")
}

fn privileges() -> Result<String> {
    ensure!(rustix::process::geteuid().is_root(), "no process can move unless root starts Spry; use sudo");
    let lacking = CAPABILITIES - capabilities(None)?.effective;
    let names = Vec::from_iter(lacking.iter_names().map(|(name, _)| format!("CAP_{name}")));
    ensure!(names.is_empty(), "root lacks {}; grant that to this container or unit", names.join(", "));
    Ok("root".to_owned())
}

fn peer(peer: &Peer) -> Result<String> {
    ensure!(peer.up && !peer.given_up, "{}", peer.condition());
    if let Some(degradation) = peer.degradation() {
        bail!("up, but of no use to {degradation}");
    }
    match &peer.last_failure {
        Some(latest) if peer.failing => bail!("up, but the latest call failed, {latest}"),
        Some(latest) => Ok(format!("up; a call last failed {latest}")),
        None => Ok(peer.condition()),
    }
}

fn spry(Status { version, domain, reload_error, .. }: &Status) -> Result<String> {
    let installed = env!("CARGO_PKG_VERSION");
    ensure!(version == installed, "{version} is running, but {installed} is installed; restart Spry");
    match reload_error {
        Some(error) => bail!("the old policy is still in force: {error}"),
        None => Ok(format!("{version}, serving {domain}")),
    }
}
