//! Restoring, on a thread with namespaces of its own.
//!
//! 1. A private tmpfs on `/run` takes the checked images and the twin's root.
//! 2. The *keeper*, a `cat` reading from the caller, becomes the first process of a new PID namespace. When
//!    the caller goes, so does the keeper, and the kernel kills whatever else is in the namespace.
//! 3. CRIU restores the twin there, confined, and exits. The keeper inherits the twin.
//! 4. The twin's root becomes the mount namespace's, and every other mount is detached.

use std::fs::{self, Permissions};
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};

use anyhow::Result;
use rustix::fs::{CWD, FileType, Mode, OFlags, mknodat};
use rustix::mount::{
    MountFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags, mount, mount_remount, move_mount, open_tree,
    unmount,
};
use rustix::process::{Pid, chdir, pivot_root, umask};
use rustix::thread::UnshareFlags;

use crate::check::{Process, under};
use crate::namespaces::INERT;
use crate::rpc::Job;
use crate::{Criu, Doing, Image, RootFile, Twin, confine, namespaces};

const STAGE: &str = "/run";
const ROOT: &str = "/run/twin";
const SOCKET: &str = "/spry.sock";

impl Criu {
    /// Restores a process in fresh PID, mount, network, IPC and UTS namespaces, as a user of its own, under a
    /// seccomp filter. Its root is read-only, and holds just `files` and, at `/spry.sock`, `socket`.
    ///
    /// The images are checked here, whether or not the caller has checked them. `socket` is made writable
    /// by all: let its directory protect it.
    pub fn restore(&self, images: Vec<Image>, files: &[RootFile], socket: &Path) -> Result<Twin> {
        let paths: Vec<_> = files.iter().map(|file| file.path.clone()).collect();
        let mut process = Process::read(images, &paths)?;
        // In the caller's mount namespace, where its names and descriptors mean something.
        let mut mounts =
            files.iter().map(|f| bind(&f.path, &f.content, f.mode & 0o111)).collect::<Result<Vec<_>>>()?;
        mounts.push(bind(SOCKET.as_ref(), socket, 0o666)?);
        let keeper = namespaces::isolated(|| {
            umask(Mode::from_raw_mode(0o022));
            namespaces::mount_tmpfs(STAGE)?;
            build_root(mounts)?;
            namespaces::unshare(UnshareFlags::NEWPID)?;
            let keeper = Keeper::start(process.pid).to("start the twin's PID namespace")?;
            let filter = confine::impose(&mut process.core, keeper.user())?;
            for Image { name, bytes } in process.write(ROOT.as_ref()).into_iter().chain([filter]) {
                fs::write(Path::new(STAGE).join(&name), bytes).to(format_args!("write {name}"))?;
            }
            self.run(Job::Restore, STAGE.as_ref(), |_| ())?;
            enter_root().to("detach the host's mounts from the twin")?;
            Ok(keeper)
        })?;
        let pid = keeper.only_child().to("find the restored twin")?;
        confine::confirm(pid, keeper.user())?;
        Twin::new(pid, keeper.into())
    }
}

/// A mount of one file, yet to be attached at `target`.
struct Bind {
    target: PathBuf,
    mount: OwnedFd,
}

/// Prepares to show `source` at `path`, and gives it any of the permissions in `needs` that it lacks.
fn bind(path: &Path, source: &Path, needs: u32) -> Result<Bind> {
    let target = under(ROOT.as_ref(), path);
    let open = || -> io::Result<OwnedFd> {
        let mode = fs::metadata(source)?.permissions().mode();
        if mode & needs != needs {
            fs::set_permissions(source, Permissions::from_mode(mode | needs))?;
        }
        Ok(open_tree(CWD, source, OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC)?)
    };
    Ok(Bind { target, mount: open().to(format_args!("open {}", source.display()))? })
}

fn build_root(mounts: Vec<Bind>) -> Result<()> {
    // This also clears the `noexec` that a mount inherits from its source.
    let seal = |path: &Path| mount_remount(path, INERT | MountFlags::BIND | MountFlags::RDONLY, "");
    let attach = |Bind { target, mount }: &Bind| -> io::Result<()> {
        target.parent().map(fs::create_dir_all).transpose()?;
        mknodat(CWD, target, FileType::RegularFile, Mode::empty(), 0)?;
        move_mount(mount, "", CWD, target, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
        Ok(seal(target)?)
    };
    fs::create_dir(ROOT).to("make the twin's root")?;
    namespaces::mount_tmpfs(ROOT)?;
    for bind in &mounts {
        attach(bind).to(format_args!("mount {:?}", bind.target))?;
    }
    seal(ROOT.as_ref()).to("make the twin's root read-only")
}

fn enter_root() -> rustix::io::Result<()> {
    chdir(ROOT)?;
    pivot_root(".", ".")?;
    unmount(".", UnmountFlags::DETACH)
}

#[derive(Debug)]
pub(crate) struct Keeper {
    process: Child,
    lifeline: UnixStream,
}

impl Keeper {
    /// Starts the namespace, whose later processes will be numbered from just above `reserved`.
    fn start(reserved: u32) -> io::Result<Keeper> {
        let reserved = reserved.to_string();
        let set_up = move || {
            mount(c"proc", c"/proc", c"proc", INERT | MountFlags::NOEXEC, None)?;
            let last_pid = rustix::fs::open(c"/proc/sys/kernel/ns_last_pid", OFlags::WRONLY, Mode::empty())?;
            rustix::io::write(last_pid, reserved.as_bytes())?;
            // SAFETY: ignoring a signal installs no handler. It has the kernel reap the twin.
            unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
            Ok(())
        };
        let (lifeline, theirs) = UnixStream::pair()?;
        let theirs = OwnedFd::from(theirs);
        let mut cat = crate::command("cat");
        cat.current_dir("/").stdin(theirs.try_clone()?).stdout(theirs).stderr(Stdio::null());
        // SAFETY: the closure makes only system calls, on constant strings; it neither allocates nor locks.
        let mut keeper = Keeper { process: unsafe { cat.pre_exec(set_up) }.spawn()?, lifeline };
        drop(cat);
        // An echo shows that it has loaded its libraries, which are about to go out of reach.
        keeper.lifeline.write_all(b"\n")?;
        keeper.lifeline.read_exact(&mut [0])?;
        Ok(keeper)
    }

    /// A user that no twin of another planting has, since none has this keeper.
    fn user(&self) -> u32 {
        confine::FIRST_USER + self.process.id()
    }

    fn only_child(&self) -> io::Result<Pid> {
        let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", self.process.id()))?;
        let pid = children.trim().parse().ok().and_then(Pid::from_raw);
        pid.ok_or_else(|| io::Error::other("it exited at once"))
    }
}

impl Drop for Keeper {
    /// Returns once every process in the namespace is gone.
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
