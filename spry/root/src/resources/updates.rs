//! Replacing a file whose guard has `signed_by`.
//!
//! The update is copied before it is checked, so nobody who has it open can alter what is installed. The version
//! is an extended attribute of the new file, so the one `rename` changes both.

use std::fs::{File, Permissions};
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};

use channel::PublicKey;
use policy::Act;
use rustix::fs::{self, AtFlags, Mode, OFlags, XattrFlags};
use rustix::io::Errno;
use spry_common::fd_path;
use spry_common::resources::{Failure, Located, Result, done};
use spry_common::update::{MAX_UPDATE, Update};
use wire::local::{Rename, Reply};

use super::privilege::RootCaller;

const VERSION: &str = "user.spry.version";
const READING: OFlags = OFlags::RDONLY.union(OFlags::NONBLOCK).union(OFlags::NOCTTY);

impl RootCaller<'_> {
    pub(super) fn update(self, rename: &Rename, from: &Located, to: &Located) -> Result<Reply> {
        self.allow(&to.grant, Act::Update, &[])?;
        self.allow(&from.grant, Act::Read, &[])?;
        if !from.grant.labels_like(&to.grant) {
            let why = format!("it is not as secret as {}; put it elsewhere", to.grant.name);
            return Err(from.grant.refuse(why));
        }
        let old = match to.open(READING, Mode::empty()) {
            Err(Failure::Os(Errno::NOENT)) => None,
            Ok(_) if rename.no_replace => return Err(Errno::EXIST.into()),
            other => Some(File::from(other?)),
        };
        let mut bytes = Vec::new();
        File::from(from.open(READING, Mode::empty())?).take(2 * MAX_UPDATE).read_to_end(&mut bytes)?;

        let mut keys = to.grant.guards.iter().filter_map(|guard| guard.signed_by);
        let update = Update::decode(&bytes)
            .filter(|update| keys.all(|key| update.is_signed(PublicKey(key), &rename.to)));
        let why = "the update is not signed for this path by the key in its guard; make it with `spry sign`";
        let update = update.ok_or_else(|| to.grant.refuse(why))?;
        let present = old.as_ref().map_or(Ok(0), version)?;
        if update.version < present {
            let why = format!("it is at version {present}, and the update is an older one");
            return Err(to.grant.refuse(why));
        }
        match to.in_parent(|parent, name| install(parent, name, &update, old.as_ref())) {
            Err(Failure::Os(Errno::OPNOTSUPP)) => {
                Err(to.grant.refuse("its file system has no extended attributes for its version; move it"))
            }
            other => other,
        }?;
        // The update has taken effect, whether or not its carrier can be removed.
        let _ = from.in_parent(|parent, name| Ok(fs::unlinkat(parent, name, AtFlags::empty())?));
        Ok(done(()))
    }
}

/// A file that its owner put there has version 0.
pub fn version(file: &File) -> Result<u64> {
    let mut text = [0; 20];
    match fs::fgetxattr(file, VERSION, &mut text) {
        Err(Errno::NODATA | Errno::OPNOTSUPP) => Ok(0),
        length => Ok(String::from_utf8_lossy(&text[..length?]).parse().map_err(|_| Errno::IO)?),
    }
}

fn install(parent: &OwnedFd, name: &std::ffi::OsStr, update: &Update, old: Option<&File>) -> Result<()> {
    let directory = fd_path(parent);
    let mut new = tempfile::NamedTempFile::with_prefix_in(".spry-", &directory)?;
    new.write_all(update.content)?;
    fs::fsetxattr(&new, VERSION, update.version.to_string().as_bytes(), XattrFlags::CREATE)?;
    let old = old.map(File::metadata).transpose()?;
    old.as_ref().map(|old| fchown(&new, Some(old.uid()), Some(old.gid()))).transpose()?;
    new.as_file().set_permissions(old.map_or(Permissions::from_mode(0o644), |old| old.permissions()))?;
    new.as_file().sync_all()?;
    new.persist(directory.join(name)).map_err(|failed| failed.error)?;
    Ok(File::open(directory)?.sync_all()?)
}
