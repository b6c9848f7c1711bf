//! Refuses a copy of a secret file that its owner has left under a rule with no secret.
//!
//! A backup is known by its name, and so even after the secret has changed. Any other copy is known by its content.
//! Files with `format: private-key` are left out: their keys are found by search, and their certificates are public.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use policy::{Format, Rule, View};
use rustix::fs::{self, Mode, OFlags};
use spry_common::resources::{Located, OpenFile, Result, normal, placed, raw, resolve, shown};
use spry_common::{Hashes, fd_path};

use super::inodes::Inodes;
use super::privilege::RootCaller;

/// The sizes of the files that are compared. A shorter secret could equal a public file by chance, which would show it.
pub const SIZES: std::ops::RangeInclusive<u64> = 8..=1 << 20;
/// How many secret files of one size a file is compared with.
const MOST_COMPARED: usize = 256;

/// What editors, package managers, compressors and people put before and after a name. The first that fits counts.
#[rustfmt::skip]
const BACKUPS: [(&str, &str); 26] = [
    ("#", "#"), (".", ".swp"), (".", ".swo"), (".", ".un~"), ("", "~"), ("", ".save"),
    ("", ".bak"), ("", ".backup"), ("", ".old"), ("", ".orig"), ("", ".new"), ("", ".tmp"), ("", ".copy"),
    ("", ".dpkg-old"), ("", ".dpkg-bak"), ("", ".ucf-old"), ("", ".rpmsave"),
    ("", ".gz"), ("", ".bz2"), ("", ".xz"), ("", ".zst"), ("", ".lz4"), ("", ".br"), ("", ".zip"), ("", ".tar"), ("", ".tgz"),
];

static HASHES: LazyLock<Hashes> = LazyLock::new(Hashes::default);

/// Whether copies of a rule's files are looked for.
pub fn is_sought(view: &View, rule: &Rule) -> bool {
    view.serves(rule) && rule.secret.is_some() && rule.format != Format::PrivateKey
}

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
    pub(super) fn refuse_copy(self, inodes: &Inodes, file: &OpenFile, name: &[u8]) -> Result<()> {
        if !self.screens(&file.grant) {
            return Ok(());
        }
        let real = std::fs::read_link(fd_path(&file.fd))?;
        let given = placed(&file.grant.rule, &normal(Path::new(OsStr::from_bytes(name))));
        let (what, original) = match [&real, &given].into_iter().find_map(|name| self.backed_up(name)) {
            Some(original) => ("is named as a backup", Some(original)),
            None => ("is a copy", self.copied(inodes, file, &real)?),
        };
        let Some(original) = original else { return Ok(()) };
        Err(file.grant.refuse(format!(
            "it {what} of the secret file {}; its owner can remove it, give it a rule with `secret:`, \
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
        self.view.rule_for_path(raw(name)).is_some_and(|rule| is_sought(self.view, rule))
    }

    fn backed_up(self, name: &Path) -> Option<PathBuf> {
        let stems = std::iter::successors(stem(name.file_name()?.as_bytes()), |last| stem(last));
        stems.map(|stem| name.with_file_name(OsStr::from_bytes(stem))).find(|it| self.has_sought_rule(it))
    }

    fn copied(self, inodes: &Inodes, file: &OpenFile, real: &Path) -> Result<Option<PathBuf>> {
        let originals = inodes.secrets_of_size(fs::fstat(&file.fd)?.st_size.cast_unsigned(), MOST_COMPARED);
        // Whoever could write the file could test guesses at a secret by which of them are refused.
        if originals.is_empty() || !self.visitor || self.visitors_write_around(real) {
            return Ok(None);
        }
        let content = HASHES.of(&file.fd.try_clone()?.into())?;
        let is_same = |name: &PathBuf| {
            let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
            let Ok(original) = fs::open(name, flags, Mode::empty()).map(File::from) else { return false };
            original.metadata().is_ok_and(|it| it.len() == content.0)
                && HASHES.of(&original).ok() == Some(content)
        };
        Ok(originals.into_iter().find(|name| self.has_sought_rule(name) && is_same(name)))
    }

    /// The file's own grant will not do, since a link from a read-only name narrows that.
    fn visitors_write_around(self, real: &Path) -> bool {
        let writable = self.view.rules.iter().filter(|rule| rule.write && self.view.serves(rule));
        writable.filter_map(Rule::path).any(|glob| {
            resolve(glob.fixed_part().as_ref(), true, &mut Vec::new())
                .is_ok_and(|start| real.starts_with(start))
        })
    }
}
