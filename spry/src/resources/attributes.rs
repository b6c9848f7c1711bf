//! Reading and changing what a file has besides its content, by name or by handle alike.

use std::os::fd::{AsRawFd, OwnedFd};

use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Timespec, Timestamps, Uid};
use rustix::io::Errno;
use wire::local::change::Attribute;
use wire::local::{Name, Owner, Reply, Times};

use super::grant::Grant;
use super::handles::Table;
use super::keys::KeyText;
use super::locate::Kind;
use super::{Caller, Result, done, user};

/// The file that a call is about.
pub struct Subject {
    fd: OwnedFd,
    grant: Grant,
    /// It was named, and `fd` is only a path.
    named: bool,
    /// Of a private-key file, as it was when opened.
    size: Option<i64>,
}

impl Caller<'_> {
    pub(super) fn subject(self, table: &mut Table, handle: u64, name: Name) -> Result<Subject> {
        if name.path.is_empty() {
            let file = table.get(handle)?;
            let size = file.key_text.as_ref().map(KeyText::size);
            return Ok(Subject { fd: file.fd.try_clone()?, grant: file.grant.clone(), named: false, size });
        }
        let located = self.locate(Kind::File, &name.path, !name.no_follow)?;
        let fd = located.open(OFlags::PATH | OFlags::NOFOLLOW, Mode::empty())?;
        Ok(Subject { fd, grant: located.grant, named: true, size: None })
    }

    pub(super) fn change(self, subject: &Subject, attribute: Option<Attribute>) -> Result<Reply> {
        let (Subject { fd, grant, .. }, attribute) = (subject, attribute.ok_or(Errno::INVAL)?);
        grant.allow_write(self.visitor, &[])?;
        let change = || match attribute {
            Attribute::Mode(_) if subject.file_type()? == FileType::Symlink => Err(Errno::OPNOTSUPP),
            Attribute::Mode(mode) => fs::chmod(subject.link(), self.mode(mode)),
            Attribute::Owner(owner) => self.change_owner(fd, owner),
            Attribute::Times(times) => fs::utimensat(fd, "", &timestamps(times), AtFlags::EMPTY_PATH),
            Attribute::Length(length) if subject.named => {
                let flags = OFlags::WRONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
                fs::ftruncate(fs::open(subject.link(), flags, Mode::empty())?, length)
            }
            Attribute::Length(length) => fs::ftruncate(fd, length),
        };
        user::act_for(&grant.rule, || Ok(done(change()?)))
    }

    /// A visitor's idea of users is not this host's, so it may only confirm the owner that a file has.
    fn change_owner(self, fd: &OwnedFd, Owner { user, group }: Owner) -> rustix::io::Result<()> {
        let stat = fs::fstat(fd)?;
        let user = Some(user).filter(|&user| user != u32::MAX && user != stat.st_uid);
        let group = Some(group).filter(|&group| group != u32::MAX && group != stat.st_gid);
        if self.visitor && user.or(group).is_some() {
            return Err(Errno::PERM);
        }
        fs::chownat(fd, "", user.map(Uid::from_raw), group.map(Gid::from_raw), AtFlags::EMPTY_PATH)
    }
}

impl Subject {
    pub fn stat(&self) -> Result<Reply> {
        let mut stat = fs::fstat(&self.fd)?;
        stat.st_size = self.size.unwrap_or(stat.st_size);
        // SAFETY: `Stat` is x86-64's `struct stat`, all integers with its padding declared as fields, and the
        // kernel filled it. `transmute` checks the size.
        let data: [u8; 144] = unsafe { std::mem::transmute(stat) };
        Ok(Reply { data: data.into(), ..done(()) })
    }

    pub fn stat_fs(&self) -> Result<Reply> {
        // SAFETY: the same holds of `StatFs` and `struct statfs`.
        let data: [u8; 120] = unsafe { std::mem::transmute(fs::fstatfs(&self.fd)?) };
        Ok(Reply { data: data.into(), ..done(()) })
    }

    /// Checks what `chdir` would.
    pub fn enter(&self) -> Result<Reply> {
        let search = || fs::accessat(&self.fd, ".", fs::Access::EXEC_OK, AtFlags::EACCESS);
        user::act_for(&self.grant.rule, || Ok(done(search()?)))
    }

    fn file_type(&self) -> rustix::io::Result<FileType> {
        Ok(FileType::from_raw_mode(fs::fstat(&self.fd)?.st_mode))
    }

    /// A name that leads to this very file, for calls that take no descriptor that is only a path.
    fn link(&self) -> String {
        format!("/proc/self/fd/{}", self.fd.as_raw_fd())
    }
}

fn timestamps(times: Times) -> Timestamps {
    Timestamps {
        last_access: Timespec { tv_sec: times.accessed, tv_nsec: times.accessed_nanoseconds },
        last_modification: Timespec { tv_sec: times.modified, tv_nsec: times.modified_nanoseconds },
    }
}
