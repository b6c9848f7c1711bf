//! Noticing that a privately mapped file has changed.
//!
//! The pages of such a mapping that the program has not written follow the file, with no write for a delta to
//! record. A twin has a copy of the file as it was at planting, so after a change a new twin is needed. Programs
//! and libraries are left out, so most processes have no file to look at.

use std::collections::BTreeSet;
use std::io::{self, Read};

use rustix::fs::OFlags;
use taint::layout::PROGRAM_END;

use crate::platform::descriptors::Own;

/// The files that were mapped at the last planting, by path.
#[derive(Default)]
pub struct MappedFiles(Vec<(Vec<u8>, Stamp)>);

#[derive(PartialEq)]
struct Stamp {
    inode: (u64, u64),
    /// The size, and the time of the last change.
    version: (i64, i64, u64),
}

impl Stamp {
    fn of(path: &[u8]) -> Option<Stamp> {
        let file = rustix::fs::stat(path).ok()?;
        Some(Stamp {
            inode: (file.st_dev, file.st_ino),
            version: (file.st_size, file.st_ctime, file.st_ctime_nsec),
        })
    }
}

impl MappedFiles {
    pub fn list() -> io::Result<MappedFiles> {
        let mut maps = Vec::new();
        Own::Proc.open_file("thread-self/maps", OFlags::RDONLY)?.read_to_end(&mut maps)?;
        let (mut data, mut code) = (BTreeSet::new(), BTreeSet::new());
        for (path, is_executable) in maps.split(|&byte| byte == b'\n').filter_map(private_file) {
            if is_executable { &mut code } else { &mut data }.insert(path);
        }
        let stamped = data.difference(&code).filter_map(|&path| Some((path.to_vec(), Stamp::of(path)?)));
        Ok(MappedFiles(stamped.collect()))
    }

    /// A file that has been replaced has not changed: the mapping keeps the old one.
    pub fn have_changed(&self) -> bool {
        self.0
            .iter()
            .any(|(path, then)| Stamp::of(path).is_some_and(|now| now.inode == then.inode && now != *then))
    }
}

/// For a line of `/proc/PID/maps` with one of the program's private file mappings: the path, and whether the
/// mapping is executable.
fn private_file(line: &[u8]) -> Option<(&[u8], bool)> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let (start, _) = str::from_utf8(fields.next()?).ok()?.split_once('-')?;
    let (access, path) = (fields.next()?, fields.nth(3)?.trim_ascii_start());
    let is_programs = u64::from_str_radix(start, 16).ok()? < PROGRAM_END;
    (is_programs && access.ends_with(b"p") && path.starts_with(b"/")).then(|| (path, access.contains(&b'x')))
}
