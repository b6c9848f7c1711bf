//! Dumping. We open each mapped file through `/proc` and tell CRIU that it is external, so one that has been
//! deleted or replaced, or is in another mount namespace, is no special case. The images are then
//! given the paths of the twin's root.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Component, Path, PathBuf};
use std::{io, process::Command};

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{AtFlags, CWD, FileType, Gid, Statx, StatxFlags, Uid, statx};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use rustix::thread::{CapabilitySet, capabilities, set_thread_res_gid, set_thread_res_uid};

use crate::check::regular;
use crate::image::{self, MemfdInode, Memory};
use crate::namespaces::unattached_tmpfs;
use crate::rpc::Job;
use crate::{Checkpoint, Criu, Doing, Image, MappedFile, disguise};

/// Marks a mapping of a memfd.
const MEMFD: u32 = 1 << 14;
const UNFIT: &str = "cannot dump the process";

impl Criu {
    /// Dumps a process that leads its own session and has no descriptors, in any namespaces that the caller can see.
    /// The process is killed, whether or not the dump succeeds.
    pub fn dump(&self, pid: i32) -> Result<Checkpoint> {
        let id = Pid::from_raw(pid.max(0)).context(format!("{UNFIT}: {pid} is not a pid"))?;
        let process = pidfd_open(id, PidfdFlags::empty()).to(format_args!("find process {pid}"))?;
        let checkpoint = self.take_checkpoint(pid, &process);
        // After a good dump CRIU has killed it already.
        let _ = pidfd_send_signal(process, Signal::KILL);
        checkpoint
    }

    fn take_checkpoint(&self, pid: i32, process: &OwnedFd) -> Result<Checkpoint> {
        let proc = PathBuf::from(format!("/proc/{pid}"));
        let mapped = mapped_files(&proc).to(format_args!("open the files that process {pid} has mapped"))?;
        let owner = owner_to_imitate(&proc).to(format_args!("read the owner of process {pid}"))?;

        let scratch = unattached_tmpfs().to("make a tmpfs for the images")?;
        let dir = PathBuf::from(format!("/proc/self/fd/{}", scratch.as_raw_fd()));
        let names = external_names(&proc, &mapped).to(format_args!("name the files of process {pid}"))?;
        let external = names.keys().cloned().collect();
        let disguise =
            disguise::prepare(&proc).to(format_args!("prepare to dump process {pid} in its namespaces"))?;
        // Its user can make the steps above slow, and have another process take the pid meanwhile.
        let ended = poll(&mut [PollFd::new(process, PollFlags::IN)], Some(&Timespec::default()));
        ensure!(ended == Ok(0), "{UNFIT}: process {pid} has ended");
        self.run(Job::Dump { pid, external }, &dir, |criu| {
            disguise.into_iter().for_each(|disguise| disguise.put_on(criu));
            owner.into_iter().for_each(|owner| imitate(criu, owner));
        })?;

        tidy(read_images(&dir).to("read CRIU's images")?, mapped, &names)
    }
}

fn describe(link: &Path) -> io::Result<Statx> {
    Ok(statx(CWD, link, AtFlags::empty(), StatxFlags::BASIC_STATS | StatxFlags::MNT_ID)?)
}

fn external_name(file: &Statx) -> String {
    format!("file[{:x}:{:x}]", file.stx_mnt_id, file.stx_ino)
}

/// Every name that CRIU may have for a file, each with the one that the file's own mount gives it.
type Names = BTreeMap<String, String>;

/// Names the process's mapped files, root and working directory. CRIU takes a file on a mount that it does not have,
/// such as a container's, to be on whichever of its own overlay mounts shows the same file at that path.
fn external_names(proc: &Path, mapped: &BTreeMap<String, MappedFile>) -> io::Result<Names> {
    let mounts = fs::read("/proc/thread-self/mountinfo")?;
    let mounts = String::from_utf8_lossy(&mounts);
    let overlays = mounts.lines().filter(|line| line.contains(" - overlay "));
    let overlays =
        Vec::from_iter(overlays.filter_map(|line| Some(line.split(' ').nth(4)?.replace("\\040", " "))));
    let files = mapped.values().map(|it| PathBuf::from(format!("/proc/self/fd/{}", it.file.as_raw_fd())));
    let identity = |file: &Statx| (file.stx_dev_major, file.stx_dev_minor, file.stx_ino);
    let mut names = Names::new();
    for link in files.chain([proc.join("root"), proc.join("cwd")]) {
        let (file, path) = (describe(&link)?, fs::read_link(&link)?);
        let inside = path.strip_prefix("/").unwrap_or(&path);
        let others = overlays.iter().filter_map(|mount| describe(&Path::new(mount).join(inside)).ok());
        for other in others.filter(|other| identity(other) == identity(&file)) {
            names.entry(external_name(&other)).or_insert_with(|| external_name(&file));
        }
        names.insert(external_name(&file), external_name(&file));
    }
    Ok(names)
}

/// The process's executable and mapped files, under CRIU's names for external files.
fn mapped_files(proc: &Path) -> io::Result<BTreeMap<String, MappedFile>> {
    let mut files = BTreeMap::new();
    let mappings = fs::read_dir(proc.join("map_files"))?.map(|entry| Ok::<_, io::Error>(entry?.path()));
    for link in mappings.chain([Ok(proc.join("exe"))]) {
        let link = link?;
        let stat = describe(&link)?;
        let (name, mode) = (external_name(&stat), u32::from(stat.stx_mode));
        if FileType::from_raw_mode(mode) == FileType::RegularFile && !files.contains_key(&name) {
            let target = fs::read_link(&link)?;
            let target = target.as_os_str().as_bytes();
            let path = Path::new(OsStr::from_bytes(target.strip_suffix(b" (deleted)").unwrap_or(target)));
            // A memfd's name is any string at all.
            let path = path.components().filter(|part| *part != Component::ParentDir).collect();
            files.insert(name, MappedFile { path, mode: mode & 0o777, file: File::open(&link)? });
        }
    }
    Ok(files)
}

/// Gives the files their paths in the twin's root, memfds among them, and drops what no twin needs.
fn tidy(
    mut images: Vec<Image>,
    mut mapped: BTreeMap<String, MappedFile>,
    names: &Names,
) -> Result<Checkpoint> {
    let of_kind = |kind| images.iter().filter(move |image| image::kind(&image.name) == Some(kind));
    let memfds: Vec<MemfdInode> = of_kind("memfd").next().map_or(Ok(Vec::new()), Image::all)?;
    let pages = of_kind("pagemap").next().map(Image::runs).transpose()?.unwrap_or_default().0;
    images.retain(|image| match image::kind(&image.name) {
        Some("memfd" | "pagemap-shmem" | "seccomp" | "timens" | "tty-info") => false,
        Some("pages") => image.name == pages,
        _ => true,
    });

    let mut files = Vec::new();
    let mut place = |file: image::File| {
        let (name, size) = match (file.regular, file.memfd) {
            // It can only be the process's root or its working directory.
            (Some(found), _) if found.mode.map(FileType::from_raw_mode) == Some(FileType::Directory) => {
                return Ok(regular(file.id, Path::new("/"), None));
            }
            (Some(found), _) => (String::from_utf8_lossy(&found.path).into_owned(), found.size),
            (_, memfd) => {
                let inode =
                    memfd.and_then(|memfd| memfds.iter().find(|inode| inode.id == memfd.inode_id.into()));
                let is_it = |file: &MappedFile| {
                    let number = file.file.metadata().map(|metadata| metadata.ino() as u32).ok();
                    file.path.as_os_str().as_bytes().starts_with(b"/memfd:")
                        && number == inode.map(|inode| inode.number)
                };
                let name = mapped.iter().find(|(_, file)| is_it(file)).map(|(name, _)| name.clone());
                (name.unwrap_or_else(|| "a descriptor or shared memory".into()), None)
            }
        };
        Ok(regular(file.id, &adopt(names.get(&name).unwrap_or(&name), &mut mapped, &mut files)?, size))
    };
    for image in &mut images {
        if image.name == "files.img" {
            let placed = image.all()?.into_iter().map(&mut place).collect::<Result<Vec<_>>>()?;
            *image = Image::of(&image.name, &placed);
        } else if image::kind(&image.name) == Some("mm") {
            let mut memory: Memory = image.only()?;
            memory.mappings.iter_mut().for_each(|mapping| mapping.kind &= !MEMFD);
            *image = Image::of(&image.name, &[memory]);
        }
    }
    Ok(Checkpoint { images, files })
}

/// Moves the file that an image calls `name` into `files`, under a path that no other has, and returns that.
fn adopt(
    name: &str,
    mapped: &mut BTreeMap<String, MappedFile>,
    files: &mut Vec<MappedFile>,
) -> Result<PathBuf> {
    let unmapped = || format!("{UNFIT}: it uses {name}, which is not a mapped regular file");
    let mut file = mapped.remove(name).with_context(unmapped)?;
    while files.iter().any(|other| other.path == file.path) {
        file.path.as_mut_os_string().push("~");
    }
    let path = file.path.clone();
    files.push(file);
    Ok(path)
}

/// Without CAP_SYS_RESOURCE, CRIU can read a process's limits only if its own real ids are that process's.
fn owner_to_imitate(proc: &Path) -> io::Result<Option<(Uid, Gid)>> {
    let owner = fs::metadata(proc)?;
    let capable = capabilities(None)?.effective.contains(CapabilitySet::SYS_RESOURCE);
    Ok((!capable).then(|| (Uid::from_raw(owner.uid()), Gid::from_raw(owner.gid()))))
}

fn imitate(criu: &mut Command, (user, group): (Uid, Gid)) {
    let set_real_ids = move || {
        set_thread_res_gid(group, Gid::ROOT, Gid::ROOT)?;
        Ok(set_thread_res_uid(user, Uid::ROOT, Uid::ROOT)?)
    };
    // SAFETY: the closure makes two system calls, and neither allocates nor locks.
    unsafe { criu.pre_exec(set_real_ids) };
}

fn read_images(dir: &Path) -> io::Result<Vec<Image>> {
    let mut images = Vec::new();
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        if let Some(name) = entry.file_name().into_string().ok().filter(|name| name.ends_with(".img")) {
            images.push(Image { name, bytes: fs::read(entry.path())? });
        }
    }
    Ok(images)
}
