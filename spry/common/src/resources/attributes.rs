//! Reading and changing what a file has besides its content, by name or by handle alike.

use std::os::fd::OwnedFd;

use policy::Act;
use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Timespec, Timestamps, Uid};
use rustix::io::Errno;
use wire::local::change::Attribute;
use wire::local::{Inode, Owner, Reply, Times};

use super::{Caller, Grant, KeyText, OpenFile, Result, done};
use crate::fd_path;

/// The file that a call is about.
pub struct Subject {
    pub fd: OwnedFd,
    pub grant: Grant,
    /// It was named, and `fd` is only a path.
    pub named: bool,
    /// For a file that is served from a [`KeyText`], the size of that.
    pub size: Option<i64>,
}

impl OpenFile {
    pub fn subject(&self) -> Result<Subject> {
        let size = self.key_text.as_ref().map(KeyText::size);
        Ok(Subject { fd: self.fd.try_clone()?, grant: self.grant.clone(), named: false, size })
    }
}

impl Caller<'_> {
    pub fn change(self, subject: &Subject, attribute: Option<Attribute>) -> Result<Reply> {
        let (Subject { fd, grant, .. }, attribute) = (subject, attribute.ok_or(Errno::INVAL)?);
        let mut grant = grant.clone();
        self.restrict_by_inode(&mut grant, &Inode::at(fd, "", AtFlags::EMPTY_PATH)?)?;
        self.allow(&grant, Act::Change, &[])?;
        let resize = |fd: &OwnedFd, length| -> Result<()> {
            self.screen_length(fd, &grant, length, !subject.named)?;
            Ok(fs::ftruncate(fd, length)?)
        };
        let change = || match attribute {
            Attribute::Mode(_) if FileType::from_raw_mode(fs::fstat(fd)?.st_mode).is_symlink() => {
                Err(Errno::OPNOTSUPP.into())
            }
            Attribute::Mode(mode) => Ok(fs::chmod(fd_path(fd), self.mode(mode))?),
            Attribute::Owner(owner) => Ok(self.change_owner(fd, owner)?),
            Attribute::Times(times) => Ok(fs::utimensat(fd, "", &timestamps(times), AtFlags::EMPTY_PATH)?),
            Attribute::Length(length) if subject.named => {
                let flags = OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
                let open = |access| fs::open(fd_path(fd), flags | access, Mode::empty());
                resize(&open(OFlags::RDWR).or_else(|_| open(OFlags::WRONLY))?, length)
            }
            Attribute::Length(length) => resize(fd, length),
        };
        self.act_for(&grant.rule, || change().map(done))
    }

    /// Checks what `chdir` would. The data is the name to remember the directory by, if not the one given.
    pub fn enter(self, subject: &Subject) -> Result<Reply> {
        let search = || fs::accessat(&subject.fd, ".", fs::Access::EXEC_OK, AtFlags::EACCESS);
        self.act_for(&subject.grant.rule, || {
            Ok(Reply { data: subject.grant.direct_name.clone(), ..done(search()?) })
        })
    }

    /// A visitor may not make a file that runs with the owner's privileges.
    pub fn mode(self, asked: u32) -> Mode {
        Mode::from_raw_mode(asked & if self.visitor { 0o1777 } else { 0o7777 })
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
}

fn timestamps(times: Times) -> Timestamps {
    Timestamps {
        last_access: Timespec { tv_sec: times.accessed, tv_nsec: times.accessed_nanoseconds },
        last_modification: Timespec { tv_sec: times.modified, tv_nsec: times.modified_nanoseconds },
    }
}
