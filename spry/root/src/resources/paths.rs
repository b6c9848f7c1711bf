//! Calls that name a file.

use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use policy::{Act, Glob, Rule};
use rustix::event::PollFlags;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, RenameFlags};
use rustix::io::Errno;
use spry_common::resources::{Failure, Kind, Located, OpenFile, Result, Subject, bytes, done, raw, resolve};
use wire::local::{Access, Inode, Link, Make, Name, Open, Remove, Rename, Reply};

use super::privilege::RootCaller;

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

impl<'a> RootCaller<'a> {
    pub fn open(self, open: &Open) -> Result<OpenFile> {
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
        let mut located = self.look_up(&open.path, follow)?;
        let has_content = !flags.contains(OFlags::PATH);
        if let Some(file) = located.inode.filter(|_| has_content) {
            self.restrict_by_inode(&mut located.grant, &file)?;
        }
        let grant = &located.grant;
        let writes = flags.intersects(OFlags::WRONLY | OFlags::RDWR);
        if flags.contains(OFlags::TRUNC) || writes && !flags.contains(OFlags::APPEND) {
            self.allow(grant, Act::Change, &[])?;
        } else if writes || flags.contains(OFlags::CREATE) {
            self.allow(grant, Act::Append, &[])?;
        }
        if !flags.contains(OFlags::PATH) && flags & OFlags::ACCMODE != OFlags::WRONLY {
            self.allow(grant, Act::Read, &[])?;
        }
        if grant.is_parsed() && flags.contains(OFlags::RDWR) {
            return Err(
                grant.refuse("a file with a `format` cannot change while it is read; open it one way only")
            );
        }
        let creates = flags.contains(OFlags::CREATE);
        let mode = if creates { self.mode(open.mode) - grant.closed_modes() } else { Mode::empty() };
        let blocks = !asked.contains(OFlags::NONBLOCK);
        // A write is searched for what it would change, so the descriptor reads too if its user may.
        let is_searched = flags & OFlags::ACCMODE == OFlags::WRONLY
            && self.screens(grant)
            && located.inode.is_none_or(|it| it.is_regular());
        let both_ways = || located.open((flags - OFlags::WRONLY) | OFlags::RDWR, mode).ok();
        let open = || is_searched.then(both_ways).flatten().map_or_else(|| located.open(flags, mode), Ok);
        let fd = match with_umask(0, open) {
            // The kernel cannot announce a FIFO's first reader.
            Err(Failure::Os(Errno::NXIO)) if blocks && located.file_type()? == FileType::Fifo => {
                return Err(Failure::Blocked(Errno::NXIO, PollFlags::empty()));
            }
            other => other?,
        };
        // Another file may have taken the name meanwhile.
        let opened = Inode::at(&fd, "", AtFlags::EMPTY_PATH)?;
        if has_content && located.inode != Some(opened) {
            self.restrict_by_inode(&mut located.grant, &opened)?;
        }
        let mut file = OpenFile::new(fd, located.grant)?;
        // Any other file is read, and so screened, by the main process.
        if file.is_guarded_for_writing() {
            self.screen(&mut file, flags)?;
        }
        Ok(file)
    }

    pub fn access(self, access: &Access) -> Result<Reply> {
        let mode = fs::Access::from_bits(access.mode).ok_or(Errno::INVAL)?;
        let located = self.locate(Kind::File, &access.path, true)?;
        let flags = AtFlags::EACCESS | AtFlags::SYMLINK_NOFOLLOW;
        located.in_parent(|parent, name| Ok(fs::accessat(parent, name, mode, flags)?))?;
        for (asked, act) in [(fs::Access::READ_OK, Act::Read), (fs::Access::WRITE_OK, Act::Append)] {
            if mode.contains(asked) {
                // `access` gets a plain error, since a refusal would be reported to the user.
                self.judge(&located.grant, act, &[]).map_err(|_| Errno::ACCESS)?;
            }
        }
        Ok(done(()))
    }

    pub fn read_link(self, path: &[u8]) -> Result<Reply> {
        let located = self.look_up(path, false)?;
        located.in_parent(|parent, name| Ok(bytes(fs::readlinkat(parent, name, [])?.into_bytes())))
    }

    pub fn remove(self, remove: &Remove) -> Result<Reply> {
        let flags = if remove.directory { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        let located = self.locate(Kind::File, &remove.path, false)?;
        self.allow_removal(&located)?;
        located.in_parent(|parent, name| Ok(fs::unlinkat(parent, name, flags)?)).map(done)
    }

    pub fn make(self, make: &Make) -> Result<Reply> {
        let is_fifo = FileType::from_raw_mode(make.mode) == FileType::Fifo;
        let act = if is_fifo { Act::Change } else { Act::Append };
        let located = self.to_change(&make.path, act)?;
        let mode = self.mode(make.mode) - located.grant.closed_modes();
        let make = |parent: &OwnedFd, name: &OsStr| match FileType::from_raw_mode(make.mode) {
            FileType::Directory => fs::mkdirat(parent, name, mode),
            kind @ (FileType::Fifo | FileType::RegularFile) => fs::mknodat(parent, name, kind, mode, 0),
            _ => Err(Errno::PERM),
        };
        with_umask(0, || located.in_parent(|parent, name| Ok(done(make(parent, name)?))))
    }

    /// What the link leads to is judged whenever it is followed.
    pub fn symlink(self, link: &Link) -> Result<Reply> {
        let located = self.to_change(&link.to, Act::Change)?;
        self.protect_guarded_paths(&located)?;
        // A secret rule gives whatever its names lead to, so only the owner may say where that is.
        let mut names = located.names.iter().map(|name| raw(name));
        let is_secret = !located.grant.labels.is_empty();
        if self.visitor && (is_secret || names.any(|name| self.view.secret_rule_inside(name).is_some())) {
            let why = "visitors may not make a link where a secret could be; copy the file";
            return Err(located.grant.refuse(why));
        }
        located.in_parent(|parent, name| Ok(done(fs::symlinkat(&link.from[..], parent, name)?)))
    }

    pub fn link(self, link: &Link) -> Result<Reply> {
        let (from, to) = (self.look_up(&link.from, link.follow)?, self.to_change(&link.to, Act::Change)?);
        self.allow(&from.grant, Act::Change, &[])?;
        if let Some(guarded) = [&from, &to].into_iter().find(|end| !end.grant.guards.is_empty()) {
            return Err(guarded.grant.refuse("a guarded file may have only one name; copy it instead"));
        }
        self.allow_new_name(&from, &to)?;
        // The old name stays, and would show whatever is later written to the new one.
        self.keep_screened(&to, &from)?;
        from.in_parent(|old, old_name| {
            to.in_parent(|new, name| Ok(done(fs::linkat(old, old_name, new, name, AtFlags::empty())?)))
        })
    }

    pub fn rename(self, rename: &Rename) -> Result<Reply> {
        let (from, to) =
            (self.to_change(&rename.from, Act::Delete)?, self.locate(Kind::File, &rename.to, false)?);
        if to.grant.guards.iter().any(|guard| guard.signed_by.is_some()) {
            return self.update(rename, &from, &to);
        }
        self.allow(&to.grant, Act::Change, &[])?;
        if to.file_type().is_ok() {
            self.allow_removal(&to)?;
        }
        self.allow_new_name(&from, &to)?;
        let flags = if rename.no_replace { RenameFlags::NOREPLACE } else { RenameFlags::empty() };
        from.in_parent(|old, old_name| {
            to.in_parent(|new, name| Ok(done(fs::renameat_with(old, old_name, new, name, flags)?)))
        })
    }

    fn allow_new_name(self, from: &Located, to: &Located) -> Result<()> {
        let may_have_contents = matches!(from.file_type()?, FileType::Directory | FileType::Symlink);
        if may_have_contents {
            self.protect_guarded_paths(from).and_then(|()| self.protect_guarded_paths(to))?;
        }
        if !from.grant.labels_like(&to.grant)
            || from.grant.guards != to.grant.guards
            || may_have_contents && !self.same_rules_inside(from, to)
        {
            let why = format!("other rules would apply to it as {}; copy it instead", to.grant.name);
            return Err(from.grant.refuse(why));
        }
        self.keep_screened(from, to)?;
        let is_file = from.file_type()? == FileType::RegularFile;
        if is_file {
            self.keep_backup_known(from, to)?;
        }
        // Brotli is known only by its name. A copy is made by reading, and so is searched.
        let is_brotli = |file: &Located| archive::is_brotli_name(raw(&file.target));
        let hides_brotli = is_file && self.screens(&from.grant) && is_brotli(from) && !is_brotli(to);
        if from.rule.user != to.rule.user || hides_brotli {
            // As between file systems, so that `mv` falls back to copying.
            return Err(Errno::XDEV.into());
        }
        Ok(())
    }

    fn keep_screened(self, from: &Located, to: &Located) -> Result<()> {
        if self.screens(&from.grant) && !self.screens(&to.grant) {
            let why = format!("a private key in it would be exposed as {}; copy it instead", to.grant.name);
            return Err(from.grant.refuse(why));
        }
        Ok(())
    }

    /// Whether each file in a directory keeps its labels, owner and protection if the directory moves.
    fn same_rules_inside(self, from: &Located, to: &Located) -> bool {
        let mut exposing =
            self.view.rules.iter().filter(|rule| rule.expose_private_keys).filter_map(Rule::path);
        // Where keys are exposed, a file must come under just the rules that it did.
        let may_expose = exposing.any(|glob| to.names.iter().any(|name| glob.may_match_inside(raw(name))));
        let protects = |rule: &&Rule| {
            let is_denied = rule.access == policy::Access::Deny;
            may_expose
                || is_denied
                || !rule.labels().is_empty()
                || !self.view.serves(rule)
                || self.visitor && !rule.write
        };
        let alike = |old: &Path, new: &Path| {
            let mut globs = self.view.rules.iter().filter(protects).filter_map(Rule::path);
            globs.all(|glob| glob.same_inside(raw(old), raw(new)))
        };
        let covered = |these: &Located, those: &Located| {
            these.names.iter().all(|this| those.names.iter().any(|that| alike(this, that)))
        };
        let is_moved = |real: &Path| [from, to].iter().any(|end| real.starts_with(&end.target));
        covered(from, to) && covered(to, from) && !self.aliases(Kind::File).any(|it| is_moved(&it.real))
    }

    pub(super) fn subject(self, name: &Name) -> Result<Subject> {
        let located = self.look_up(&name.path, !name.no_follow)?;
        let fd = located.open(OFlags::PATH | OFlags::NOFOLLOW, Mode::empty())?;
        Ok(Subject { fd, grant: located.grant, named: true, size: None })
    }

    /// Refuses to put a directory or link at a name, or take one from it, if that could redirect a guarded name.
    pub fn protect_guarded_paths(self, place: &Located) -> Result<()> {
        let leads_through = |glob: &Glob| {
            let mut ways = vec![PathBuf::from(glob.fixed_part())];
            let end = resolve(glob.fixed_part().as_ref(), true, &mut ways).unwrap_or_default();
            place.names.iter().any(|name| {
                glob.may_match_inside(raw(name)) || ways.iter().chain([&end]).any(|way| way.starts_with(name))
            })
        };
        if place.grant.guards.is_empty() && !self.guards().any(|(glob, _)| leads_through(glob)) {
            return Ok(());
        }
        Err(place.grant.refuse("it is on the way to a guarded file; only its owner can move it or link it"))
    }

    fn allow_removal(self, located: &Located) -> Result<()> {
        self.allow(&located.grant, Act::Delete, &[])?;
        if matches!(located.file_type(), Ok(FileType::Symlink)) {
            self.protect_guarded_paths(located)
        } else {
            Ok(())
        }
    }

    fn to_change(self, path: &[u8], act: Act) -> Result<Located<'a>> {
        let located = self.locate(Kind::File, path, false)?;
        self.allow(&located.grant, act, &[])?;
        Ok(located)
    }
}

/// Makes a file under the program's mask rather than Spry's. The opener's thread has a mask of its own.
pub fn with_umask<T>(mask: u32, make: impl FnOnce() -> T) -> T {
    let own = rustix::process::umask(Mode::from_raw_mode(mask));
    let made = make();
    rustix::process::umask(own);
    made
}
