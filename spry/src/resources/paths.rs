//! Calls that name a file.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use policy::Rule;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;
use wire::local::{Access, MakeDir, Open, PublicKey, Remove, Rename, Reply};

use super::file::{OpenFile, stat_reply};
use super::keys::KeyText;
use super::locate::{Kind, Located};
use super::{Caller, Failure, Result, bytes, done};

/// How often to look again for what the kernel cannot announce, such as a FIFO's first reader.
pub const RETRY: Duration = Duration::from_millis(10);

/// The flags that reach the kernel. `O_ASYNC` would signal Spry, and `O_DIRECT` constrain its buffers.
const PASSED_ON: i32 = libc::O_ACCMODE
    | libc::O_APPEND
    | libc::O_CREAT
    | libc::O_DIRECTORY
    | libc::O_EXCL
    | libc::O_NOATIME
    | libc::O_NOFOLLOW
    | libc::O_SYNC
    | libc::O_TRUNC;

impl<'a> Caller<'a> {
    pub async fn open(self, open: &Open) -> Result<(OpenFile, Vec<PublicKey>)> {
        let asked = OFlags::from_bits_retain(open.flags.cast_unsigned());
        let flags = if asked.contains(OFlags::PATH) {
            asked & (OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW)
        } else if asked.contains(OFlags::TMPFILE) {
            return Err(Errno::OPNOTSUPP.into());
        } else {
            OFlags::from_bits_retain((open.flags & PASSED_ON).cast_unsigned())
                | OFlags::NONBLOCK
                | OFlags::NOCTTY
        };
        let follow = !flags.contains(OFlags::NOFOLLOW) && !flags.contains(OFlags::CREATE | OFlags::EXCL);
        let located = self.locate(Kind::File, &open.path, follow)?;
        let grant = &located.grant;
        if flags.intersects(OFlags::WRONLY | OFlags::RDWR | OFlags::CREATE | OFlags::TRUNC) {
            grant.allow_write(self.visitor, &[])?;
        }
        if grant.holds_keys && flags.contains(OFlags::RDWR) {
            return Err(
                grant.refuse("a private-key file cannot change while it is read; open it one way only")
            );
        }
        let mode = if flags.contains(OFlags::CREATE) { self.mode(open.mode) } else { Mode::empty() };
        let nonblocking = asked.contains(OFlags::NONBLOCK);
        let fd = loop {
            match located.open(flags, mode) {
                Err(Failure::Os(Errno::NXIO)) if !nonblocking && located.file_type()? == FileType::Fifo => {}
                other => break other?,
            }
            tokio::time::sleep(RETRY).await;
        };
        let mut file = OpenFile::new(fd, located.grant, nonblocking)?;
        let readable = !flags.intersects(OFlags::WRONLY | OFlags::PATH) && file.kind != FileType::Directory;
        if !(file.grant.holds_keys && readable) {
            return Ok((file, Vec::new()));
        }
        let (text, keys) = KeyText::load(self.view, &file)?;
        file.key_text = Some(text);
        Ok((file, keys))
    }

    pub fn stat(self, path: &[u8], follow: bool) -> Result<Reply> {
        Ok(stat_reply(&self.locate(Kind::File, path, follow)?.stat()?))
    }

    pub fn access(self, access: &Access) -> Result<Reply> {
        let mode = fs::Access::from_bits(access.mode).ok_or(Errno::INVAL)?;
        let located = self.locate(Kind::File, &access.path, true)?;
        let flags = AtFlags::EACCESS | AtFlags::SYMLINK_NOFOLLOW;
        located.in_parent(|parent, name| Ok(fs::accessat(parent, name, mode, flags)?))?;
        if mode.contains(fs::Access::WRITE_OK) {
            // A question deserves an answer, not a complaint.
            located.grant.allow_write(self.visitor, &[]).map_err(|_| Errno::ACCESS)?;
        }
        Ok(done(()))
    }

    pub fn read_link(self, path: &[u8]) -> Result<Reply> {
        let located = self.locate(Kind::File, path, false)?;
        located.in_parent(|parent, name| Ok(bytes(fs::readlinkat(parent, name, [])?.into_bytes())))
    }

    pub fn remove(self, remove: &Remove) -> Result<Reply> {
        let flags = if remove.directory { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        self.to_change(&remove.path)?
            .in_parent(|parent, name| Ok(fs::unlinkat(parent, name, flags)?))
            .map(done)
    }

    pub fn make_dir(self, make: &MakeDir) -> Result<Reply> {
        let mode = self.mode(make.mode);
        self.to_change(&make.path)?.in_parent(|parent, name| Ok(fs::mkdirat(parent, name, mode)?)).map(done)
    }

    pub fn rename(self, rename: &Rename) -> Result<Reply> {
        let (from, to) = (self.to_change(&rename.from)?, self.to_change(&rename.to)?);
        let may_have_contents = matches!(from.file_type()?, FileType::Directory | FileType::Symlink);
        if !from.grant.labels_like(&to.grant) || may_have_contents && !self.same_rules_inside(&from, &to) {
            let why = format!("other rules would apply to it as {}; copy it instead", to.grant.name);
            return Err(from.grant.refuse(why));
        }
        if from.rule.user != to.rule.user {
            // As between file systems, so that `mv` falls back to copying.
            return Err(Errno::XDEV.into());
        }
        from.in_parent(|old, old_name| to.in_parent(|new, name| Ok(fs::renameat(old, old_name, new, name)?)))
            .map(done)
    }

    /// Whether each file in a directory keeps its labels, owner and protection if the directory moves.
    fn same_rules_inside(self, from: &Located, to: &Located) -> bool {
        let protects = |rule: &&Rule| {
            !rule.labels().is_empty() || rule.owner != self.view.domain || self.visitor && !rule.write
        };
        let raw = |path: &'_ Path| path.as_os_str().as_bytes().to_owned();
        let alike = |old: &Path, new: &Path| {
            let mut globs = self.view.rules.iter().filter(protects).filter_map(Rule::path);
            globs.all(|glob| glob.same_inside(&raw(old), &raw(new)))
        };
        let covered = |these: &Located, those: &Located| {
            these.names.iter().all(|this| those.names.iter().any(|that| alike(this, that)))
        };
        covered(from, to)
            && covered(to, from)
            && !self
                .aliases(Kind::File)
                .any(|alias| [from, to].iter().any(|end| alias.real.starts_with(&end.target)))
    }

    fn to_change(self, path: &[u8]) -> Result<Located<'a>> {
        let located = self.locate(Kind::File, path, false)?;
        located.grant.allow_write(self.visitor, &[])?;
        Ok(located)
    }

    /// A visitor may not make a file that runs with the owner's privileges.
    fn mode(self, asked: u32) -> Mode {
        Mode::from_raw_mode(asked & if self.visitor { 0o1777 } else { 0o7777 })
    }
}

impl Located<'_> {
    fn stat(&self) -> Result<fs::Stat> {
        Ok(fs::fstat(self.open(OFlags::PATH | OFlags::NOFOLLOW, Mode::empty())?)?)
    }

    fn file_type(&self) -> Result<FileType> {
        Ok(FileType::from_raw_mode(self.stat()?.st_mode))
    }
}
