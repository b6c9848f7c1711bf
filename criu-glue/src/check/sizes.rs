//! What can be refused from names and sizes alone, before any content has arrived.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::Result;

use super::require;
use crate::image;

const MIB: u64 = 1 << 20;
const MOST_IMAGES: usize = 16;
/// Of any image but the pages. It has room for the 65,530 mappings that Linux allows by default.
const LARGEST_IMAGE: u64 = 4 * MIB;
pub const MOST_FILES: usize = 1024;
const MOST_FILE_BYTES: u64 = 4096 * MIB;
const LONGEST_PATH: usize = 1024;

/// Takes the names and sizes of a checkpoint's images and files, and the bytes of memory that it may fill.
pub fn check_sizes<'a>(
    images: impl ExactSizeIterator<Item = (&'a str, u64)>,
    files: impl ExactSizeIterator<Item = (&'a Path, u64)>,
    memory: u64,
) -> Result<()> {
    require!(images.len() <= MOST_IMAGES, "it has {} images, and the limit is {MOST_IMAGES}", images.len());
    require!(files.len() <= MOST_FILES, "it maps {} files, and the limit is {MOST_FILES}", files.len());
    let (mut names, mut pages) = (BTreeSet::new(), 0u64);
    for (name, size) in images {
        image::magic(name)?;
        require!(names.insert(name), "it has {name} twice");
        if image::kind(name) == Some("pages") {
            pages = pages.saturating_add(size);
        } else {
            require!(size <= LARGEST_IMAGE, "{name} is over the limit of {} MiB", LARGEST_IMAGE / MIB);
        }
    }
    require!(
        pages <= memory,
        "its memory is {} MiB, and the limit is {} MiB; the owner can raise `memory` under `twins`",
        pages.div_ceil(MIB),
        memory / MIB
    );
    let (mut paths, mut total) = (BTreeSet::new(), 0u64);
    for (path, size) in files {
        let bytes = path.as_os_str().as_bytes();
        require!(bytes.len() <= LONGEST_PATH, "a path is over the limit of {LONGEST_PATH} bytes");
        let is_name = |part: &[u8]| !matches!(part, b"" | b"." | b"..") && !part.contains(&0);
        require!(
            bytes.strip_prefix(b"/").is_some_and(|inside| inside.split(|&byte| byte == b'/').all(is_name)),
            "the path {path:?} must be absolute and free of `..`"
        );
        require!(paths.insert(path), "it has {path:?} twice");
        total = total.saturating_add(size);
        require!(total <= MOST_FILE_BYTES, "{path:?} takes its files over {} MiB", MOST_FILE_BYTES / MIB);
    }
    Ok(())
}
