//! Alters the images of a real `sleep`. Dumping it needs root.

use std::os::unix::process::CommandExt;
use std::sync::LazyLock;
use std::time::{Duration, Instant};
use std::{fs, iter, thread};

use prost::Message;

#[path = "../../../tests/faults.rs"]
mod faults;

use self::faults::{faults, for_all};
use super::*;
use crate::Criu;

static REAL: LazyLock<(Vec<Image>, Vec<PathBuf>)> = LazyLock::new(|| {
    let detach = || {
        // SAFETY: `exec` is all that is left to do, and it needs no descriptor.
        unsafe { libc::close_range(0, u32::MAX, libc::CLOSE_RANGE_CLOEXEC as i32) };
        Ok(rustix::process::setsid().map(drop)?)
    };
    // SAFETY: the closure makes two system calls, and neither allocates nor locks.
    let mut sleep = unsafe { crate::command("sleep").arg("60").pre_exec(detach).spawn() }.unwrap();
    let (call, asleep) = (format!("/proc/{}/syscall", sleep.id()), format!("{} ", libc::SYS_clock_nanosleep));
    let deadline = Instant::now() + Duration::from_secs(20);
    while !fs::read_to_string(&call).unwrap().starts_with(&asleep) && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(5));
    }
    let checkpoint = Criu::find().unwrap().dump(sleep.id() as i32).unwrap();
    sleep.wait().unwrap();
    (checkpoint.images, checkpoint.files.into_iter().map(|file| file.path).collect())
});

/// Checks the real images, with the one of this kind changed.
fn with(which: &str, change: impl FnOnce(&mut Image)) -> Result<Vec<Image>> {
    let mut images = REAL.0.clone();
    change(images.iter_mut().find(|image| kind(&image.name) == Some(which)).unwrap());
    Ok(check(images, &REAL.1)?.images)
}

fn with_all<M: Message + Default>(which: &str, change: impl FnOnce(&mut Vec<M>)) -> Result<Vec<Image>> {
    with(which, |image| {
        let mut entries = image.all().unwrap();
        change(&mut entries);
        *image = Image::of(&image.name, &entries);
    })
}

fn with_first<M: Message + Default>(which: &str, change: impl FnOnce(&mut M)) -> Result<Vec<Image>> {
    with_all(which, |entries| change(&mut entries[0]))
}

fn with_mapping(change: impl FnOnce(&mut Mapping)) -> Result<Vec<Image>> {
    with_first("mm", |memory: &mut Memory| change(&mut memory.mappings[1]))
}

fn with_runs(change: impl FnOnce(&mut Vec<Run>)) -> Result<Vec<Image>> {
    with("pagemap", |image| {
        let mut runs = image.runs().unwrap().1;
        change(&mut runs);
        *image = Image::of(&image.name, &[PagesId { id: 1 }]).and(&runs);
    })
}

fn with_another(image: Image) -> Result<Vec<Image>> {
    let others = REAL.0.iter().filter(|other| other.name != image.name).cloned();
    Ok(check(others.chain([image.clone()]).collect(), &REAL.1)?.images)
}

#[track_caller]
fn refused<T: std::fmt::Debug>(outcome: Result<T>, cause: &str) {
    let error = outcome.unwrap_err().to_string();
    assert!(error.starts_with("bad checkpoint: ") && error.contains(cause), "{error}");
}

#[test]
fn what_no_clone_has_is_refused_by_name() {
    refused(with_all("pstree", |tree: &mut Vec<Family>| tree.push(tree[0].clone())), "2 processes");
    refused(with_first("pstree", |family: &mut Family| family.threads.push(7)), "2 threads");
    refused(with_first("pstree", |family: &mut Family| family.pid = 1), "its pid, 1,");
    refused(with_first("ids", |ids: &mut Ids| ids.mnt = Some(99)), "a mnt namespace");
    refused(with_first("ids", |ids: &mut Ids| ids.user = Some(99)), "a user namespace");
    refused(with_first("ids", |ids: &mut Ids| ids.net = None), "a net namespace");
    refused(with_another(Image::of("fdinfo-2.img", &[Empty {}])), "open descriptors");
    for name in
        ["mountpoints-9.img", "cgroup.img", "netns-9.img", "remap-fpath.img", "seccomp.img", "core-1.img"]
    {
        refused(with_another(Image { name: name.into(), bytes: Vec::new() }), &format!("image {name:?}"));
    }
    refused(with("fs", |image| image.bytes[5] ^= 1), "wrong magic number");

    refused(with_first("core", |core: &mut Core| core.cpu.registers.cs = 0x23), "not an x86-64 process");
    refused(with_first("core", |core: &mut Core| core.cpu.floats.xmm.clear()), "floating-point registers");
    refused(with_first("core", |core: &mut Core| core.task.actions.truncate(3)), "3 signal actions");

    refused(with_first("files", |file: &mut File| file.kind = 5), "socket, pipe or other special file");
    refused(
        with_first("files", |file: &mut File| *file = regular(1, "/etc/motd".as_ref(), None)),
        "/etc/motd",
    );
    refused(with_all("files", |files: &mut Vec<File>| files.push(files[0].clone())), "two of its files");
    refused(with_first("fs", |directories: &mut Directories| directories.root = 1), "root directory");
    refused(with_first("mm", |memory: &mut Memory| memory.executable = 99), "its executable");

    for (bit, name) in
        [(7, "a shared file"), (8, "shared memory"), (10, "System V"), (11, "a socket"), (13, "AIO")]
    {
        refused(with_mapping(|mapping| mapping.kind |= 1 << bit), name);
    }
    refused(with_mapping(|mapping| mapping.kind |= 1 << 30), "unknown kind");
    for flag in [libc::MAP_SHARED, libc::MAP_LOCKED, libc::MAP_POPULATE, libc::MAP_HUGETLB] {
        refused(with_mapping(|mapping| mapping.flags |= flag as u32), "shared, locked or otherwise special");
    }
    refused(with_mapping(|mapping| mapping.protection = 1 << 24), "unknown protection");
    refused(with_mapping(|mapping| mapping.start = 0), "the mapping at 0x0 is out of range");
    refused(with_mapping(|mapping| mapping.end = 1 << 47), "out of range");
    refused(with_mapping(|mapping| mapping.start -= 4096), "overlaps another");
    refused(with_mapping(|mapping| mapping.file = 99), "a file that is not listed");

    refused(with_runs(|runs| runs[0].start = 0x1_0000), "outside every mapping");
    refused(with_runs(|runs| runs[0].flags = Some(1)), "in another checkpoint");
    refused(with_runs(|runs| runs.swap(0, 1)), "out of order");
    refused(with("pages", |image| image.bytes.truncate(4096)), "4096 bytes of pages");
}

#[test]
fn what_the_owner_decides_makes_no_difference() {
    let unaltered = with("core", |_| ()).unwrap();
    let demanding = with_first("core", |Core { task, thread, cpu, .. }: &mut Core| {
        let all = vec![u32::MAX; 2];
        thread.credentials =
            Credentials { uid: 7, groups: vec![6], ambient: all, secure_bits: 4, ..Default::default() };
        (thread.nice, thread.scheduler) = (Some(-20), Some(libc::SCHED_FIFO as u32));
        (thread.seccomp_mode, thread.seccomp_filter) = (Some(2), Some(9));
        task.limits.limits = vec![Limit { soft: u64::MAX, hard: u64::MAX }; 16];
        (task.oom_score_adj, task.personality) = (Some(-1000), libc::MMAP_PAGE_ZERO as u32);
        task.timers.real.left_us = 1;
        cpu.registers.flags |= 0x100;
    });
    assert_eq!(demanding.unwrap(), unaltered);
    assert_eq!(with_first("mm", |memory: &mut Memory| memory.dumpable = Some(1)).unwrap(), unaltered);
    assert_eq!(with_first("fs", |directories: &mut Directories| directories.working = 1).unwrap(), unaltered);
    let writable = |file: &mut File| file.regular.as_mut().unwrap().open_flags = libc::O_RDWR as u32;
    assert_eq!(with_first("files", writable).unwrap(), unaltered);
    let eager = |mapping: &mut Mapping| {
        (mapping.descriptor, mapping.open_flags) = (3, Some(libc::O_RDWR as u32));
        mapping.advice = mapping.advice.map(|advice| advice | 1 << libc::MADV_POPULATE_WRITE);
    };
    assert_eq!(with_mapping(eager).unwrap(), unaltered);

    // The thread's entry goes on, with a restartable sequence (field 15), which would redirect CRIU.
    let undeclared = with("core", |image| {
        let more = [5 << 3 | 2, 8, 15 << 3 | 2, 6, 1 << 3, 64, 2 << 3, 32, 3 << 3, 1];
        let length = (image.bytes.len() - 12 + more.len()) as u32;
        image.bytes[8..12].copy_from_slice(&length.to_le_bytes());
        image.bytes.extend(more);
    });
    assert_eq!(undeclared.unwrap(), unaltered);
}

#[test]
fn only_mapped_code_is_executable() {
    let Checked { executable, .. } = check(REAL.0.clone(), &REAL.1).unwrap();
    assert_eq!(executable, REAL.1.iter().cloned().collect());
    let data =
        with_first("mm", |memory: &mut Memory| memory.mappings.iter_mut().for_each(|m| m.protection = 1));
    assert!(check(data.unwrap(), &REAL.1).unwrap().executable.is_empty());
}

#[test]
fn sizes_and_names_are_refused_before_any_content() {
    let image = |name, size| check_sizes(iter::once((name, size)), iter::empty(), 1 << 30);
    let file = |path: &str, size| check_sizes(iter::empty(), iter::once((path.as_ref(), size)), 0);
    assert!(image("pages-1.img", 1 << 30).is_ok() && image("mm-2.img", 4 << 20).is_ok());
    assert!(file("/lib/..so", 4 << 30).is_ok());
    refused(image("pages-1.img", (1 << 30) + 1), "1025 MiB, and the limit is 1024 MiB");
    refused(image("mm-2.img", (4 << 20) + 1), "mm-2.img is over the limit of 4 MiB");
    refused(check_sizes(iter::repeat_n(("fs.img", 0), 17), iter::empty(), 0), "17 images");
    refused(check_sizes(iter::repeat_n(("fs.img", 0), 2), iter::empty(), 0), "fs.img twice");
    refused(check_sizes(iter::empty(), iter::repeat_n(("/a".as_ref(), 0), 1025), 0), "1025 files");
    refused(check_sizes(iter::empty(), iter::repeat_n(("/a".as_ref(), 0), 2), 0), "\"/a\" twice");
    refused(file("/big", u64::MAX), "\"/big\" takes its files over 4096 MiB");
    refused(file(&"/a".repeat(513), 0), "1024 bytes");
    for path in ["", "/", "a", "/a/", "//a", "/a/./b", "/a/../b", "/a\0b"] {
        refused(file(path, 0), "must be absolute");
    }
}

/// Whatever is done to the bytes, the check does not panic, and what it lets through is harmless and passes
/// again unchanged.
#[test]
fn damaged_images_are_refused_or_made_harmless() {
    let mut passed = 0;
    let kinds = ["core", "files", "fs", "ids", "inventory", "mm", "mm", "pagemap", "pstree"];
    for_all(4000, (0..kinds.len(), faults()), |(which, faults)| {
        let Ok(images) = with(kinds[which], |image| image.bytes = faults.apply(&image.bytes, &[])) else {
            return;
        };
        passed += 1;
        assert_eq!(check(images.clone(), &REAL.1).unwrap().images, images);
        let find = |which| images.iter().find(|image| kind(&image.name) == Some(which)).unwrap();
        assert_eq!(find("core").only::<Core>().unwrap().thread.credentials, Credentials::default());
        let mappings = find("mm").only::<Memory>().unwrap().mappings;
        assert!(mappings.iter().flat_map(|mapping| [mapping.start, mapping.end]).is_sorted());
        assert!(
            mappings
                .iter()
                .all(|m| [0x41, 0x201].contains(&m.kind) && m.flags & 0xf == 2 && m.descriptor == -1)
        );
        for Run { start, pages, .. } in find("pagemap").runs().unwrap().1 {
            let mut pages = (0..pages.into()).map(|page: u64| start + page * 4096);
            assert!(
                pages.all(|page| mappings.iter().any(|mapping| (mapping.start..mapping.end).contains(&page)))
            );
        }
    });
    assert!((200..3800).contains(&passed), "{passed} passed");
}
