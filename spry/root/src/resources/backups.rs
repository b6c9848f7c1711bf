//! Knows a backup of a secret file by its name, and so whatever it holds and however old it is.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use spry_common::resources::{Located, OpenFile, Result, normal, placed, raw, shown};
use spry_common::{fd_path, is_plain_secret};

use super::privilege::RootCaller;

/// What editors, package managers, compressors and people put before and after a name. The first that fits counts.
#[rustfmt::skip]
const BACKUPS: [(&str, &str); 26] = [
    ("#", "#"), (".", ".swp"), (".", ".swo"), (".", ".un~"), ("", "~"), ("", ".save"),
    ("", ".bak"), ("", ".backup"), ("", ".old"), ("", ".orig"), ("", ".new"), ("", ".tmp"), ("", ".copy"),
    ("", ".dpkg-old"), ("", ".dpkg-bak"), ("", ".ucf-old"), ("", ".rpmsave"),
    ("", ".gz"), ("", ".bz2"), ("", ".xz"), ("", ".zst"), ("", ".lz4"), ("", ".br"), ("", ".zip"), ("", ".tar"), ("", ".tgz"),
];

/// A name without its outermost mark of a backup, which may be a number or a date, as in `.1`, `.~2~` or `.2026-01-31`.
fn stem(name: &[u8]) -> Option<&[u8]> {
    let mut marked = BACKUPS
        .iter()
        .filter_map(|(before, after)| name.strip_prefix(before.as_bytes())?.strip_suffix(after.as_bytes()));
    let numbered = || {
        let (stem, extension) = name.split_at(name.iter().rposition(|&byte| byte == b'.')?);
        extension[1..].iter().all(|byte| matches!(byte, b'0'..=b'9' | b'-' | b'_' | b'~')).then_some(stem)
    };
    marked.next().or_else(numbered).filter(|stem| !matches!(*stem, b"" | b"." | b".."))
}

impl RootCaller<'_> {
    /// Checks a regular file that has been opened for reading, as `name`.
    pub(super) fn refuse_backup(self, file: &OpenFile, name: &[u8]) -> Result<()> {
        if !self.screens(&file.grant) {
            return Ok(());
        }
        let real = std::fs::read_link(fd_path(&file.fd))?;
        let given = placed(&file.grant.rule, &normal(Path::new(OsStr::from_bytes(name))));
        let Some(original) = [&real, &given].into_iter().find_map(|name| self.backed_up(name)) else {
            return Ok(());
        };
        Err(file.grant.refuse(format!(
            "it is named as a backup of the secret file {}; its owner can remove it, give it a rule with `secret:`, \
             or let it out with `expose_private_keys: true`",
            shown(&original)
        )))
    }

    /// Checks a rename or a link. A backup is known only by its name, so it may not get another kind.
    pub(super) fn keep_backup_known(self, from: &Located, to: &Located) -> Result<()> {
        match self.backed_up(&from.target).filter(|_| self.screens(&from.grant)) {
            Some(original) if self.backed_up(&to.target).is_none() => Err(from.grant.refuse(format!(
                "it is named as a backup of the secret file {}, which {} is not; only its owner can rename it",
                shown(&original),
                to.grant.name
            ))),
            _ => Ok(()),
        }
    }

    fn has_sought_rule(self, name: &Path) -> bool {
        self.view.rule_for_path(raw(name)).is_some_and(|rule| self.view.serves(rule) && is_plain_secret(rule))
    }

    fn backed_up(self, name: &Path) -> Option<PathBuf> {
        let stems = std::iter::successors(stem(name.file_name()?.as_bytes()), |last| stem(last));
        stems.map(|stem| name.with_file_name(OsStr::from_bytes(stem))).find(|it| self.has_sought_rule(it))
    }
}
