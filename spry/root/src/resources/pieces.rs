//! Knows a later piece of an archive, as `split`, `zip -s` or `7z -v` makes it, by the first piece beside it.
//!
//! Nothing in such a piece says how it is packed, so it cannot be searched.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use archive::{Format, has_embedded, is_binary, may_be_packed};
use rustix::fs::{self, Mode, OFlags};
use spry_common::resources::{OpenFile, Result, read_up_to, refuse_packed, shown};
use spry_common::{Version, fd_path};

/// How much is looked at of a later piece, and of the first.
const SAMPLE: usize = 1 << 10;
const START: usize = 32 << 10;
/// The last piece from `split -n` is longer than the others, by less than their number.
const EXCESS: u64 = 4 << 10;
const WIDEST_COUNTER: usize = 5;

/// Checks a regular file that has been opened for reading.
pub fn refuse_later_piece(file: &OpenFile) -> Result<()> {
    let (real, size) = (std::fs::read_link(fd_path(&file.fd))?, Version::of(&file.fd)?.size);
    let name = real.file_name().unwrap_or_default().as_bytes();
    // A file in `/proc`, which a read may consume, has no size.
    let start = read_up_to(&file.fd, 0, SAMPLE.min(size as usize)).unwrap_or_default();
    // A piece that has a signature is searched for itself.
    if start.is_empty() || !may_be_packed(&start) || Format::of(&start, b"").is_some() {
        return Ok(());
    }
    let firsts = first_names(name).filter(|first| first != name);
    match firsts
        .map(|it| real.with_file_name(OsStr::from_bytes(&it)))
        .find(|it| is_first(it, size, is_binary(&start)))
    {
        Some(first) => Err(refuse_packed(
            &file.grant,
            &format!(
                "it is a later piece of the archive {}, so it cannot be searched for private keys",
                shown(&first)
            ),
        )),
        None => Ok(()),
    }
}

/// The names that the first piece could have. The counter ends the name, or comes before an extension.
fn first_names(name: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    let ends = name.iter().rposition(|&byte| byte == b'.').into_iter().chain([name.len()]);
    let counted = ends.flat_map(move |end| {
        let (stem, extension) = name.split_at(end);
        (2..=WIDEST_COUNTER.min(end)).flat_map(move |width| {
            let (prefix, counter) = stem.split_at(end - width);
            // GNU's counters grow, from `yz` to `zaaa` and from `89` to `9000`.
            let is_grown = width == 4 && matches!(counter[0], b'z' | b'9');
            let mut firsts = Vec::new();
            if counter.iter().all(u8::is_ascii_lowercase) {
                firsts.extend(["a".repeat(width)].into_iter().chain(is_grown.then(|| "aa".into())));
            }
            if counter.iter().all(u8::is_ascii_hexdigit) {
                firsts.extend(
                    [0, 1].map(|it| format!("{it:0width$}")).into_iter().chain(is_grown.then(|| "00".into())),
                );
            }
            firsts.into_iter().map(move |first| [prefix, first.as_bytes(), extension].concat())
        })
    });
    counted.chain(name.strip_suffix(b".zip").map(|stem| [stem, b".z01"].concat()))
}

fn is_first(path: &Path, later_size: u64, is_later_binary: bool) -> bool {
    let fits = path.symlink_metadata().is_ok_and(|it| it.is_file() && later_size < it.len() + EXCESS);
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let start = || read_up_to(&fs::open(path, flags, Mode::empty())?, 0, START);
    let is_packed = |start: &[u8]| Format::of(start, b"").is_some() || has_embedded(start);
    fits && start().is_ok_and(|start| is_packed(&start) && (is_later_binary || !is_binary(&start)))
}
