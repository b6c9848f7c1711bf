//! From the name that a program gave to the file that it means, and what may be done with it.
//!
//! Links are followed here, one at a time, and the rule for every name on the way counts. The kernel is then
//! given the final path and forbidden to follow links, so one that appears meanwhile fails the call.

use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use policy::{Endpoint, Glob, Resource, Role, Rule, View, normalise};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use super::grant::Grant;
use super::{Caller, Result};

/// The kernel's limit.
const MAX_LINKS: usize = 40;

/// Which rules apply to a path.
#[derive(Clone, Copy)]
pub enum Kind {
    File,
    Socket(Role),
}

pub struct Located<'a> {
    caller: Caller<'a>,
    /// The rule for the name given.
    pub rule: &'a Rule,
    pub grant: Grant,
    /// Free of links, but for a last component that was not to be followed.
    pub target: PathBuf,
    /// The name given, the target, and every other name that the file is known to have.
    pub names: Vec<PathBuf>,
}

/// A path written in a rule that is really somewhere else, as `/var/run` is `/run`.
pub struct Alias<'a> {
    written: &'a Path,
    pub real: PathBuf,
}

impl Kind {
    fn rule<'a>(self, view: &'a View, path: &Path) -> Option<&'a Rule> {
        let path = path.as_os_str().as_bytes();
        view.rules.iter().find(|rule| self.glob(rule).is_some_and(|glob| glob.matches(path)))
    }

    fn glob(self, rule: &Rule) -> Option<&Glob> {
        match (self, &rule.resource) {
            (Self::File, Resource::Path(glob)) => Some(glob),
            (Self::Socket(role), Resource::Socket(its, Endpoint::Unix(glob))) if role == *its => Some(glob),
            _ => None,
        }
    }
}

impl<'a> Caller<'a> {
    /// `follow` says whether a link in the last component is followed.
    pub fn locate(self, kind: Kind, path: &[u8], follow: bool) -> Result<Located<'a>> {
        if !path.starts_with(b"/") || path.contains(&0) {
            return Err(Errno::INVAL.into());
        }
        let given = normal(within_limit(Path::new(OsStr::from_bytes(path)))?);
        let name = given.display().to_string().escape_debug().to_string();
        let rule = self.own(&name, kind.rule(self.named, &given))?;
        let given = PathBuf::from(OsStr::from_bytes(&rule.place(given.as_os_str().as_bytes())));
        let mut grant = Grant::new(name, rule);

        let mut names = vec![given.clone()];
        let target = self.act_for(rule, || resolve(&given, follow, &mut names))?;
        if names.iter().any(|name| is_of_a_process(name)) {
            return Err(grant.refuse("files under /proc/PID are never served; name another file"));
        }
        let mut final_names = vec![target.clone()];
        for Alias { written, real } in self.aliases(kind) {
            final_names.extend(target.strip_prefix(real).map(|rest| normal(&written.join(rest))));
        }
        let target_has_rule = final_names.iter().any(|name| kind.rule(self.view, name).is_some());
        names.extend(final_names);

        for other in names.iter().filter_map(|name| kind.rule(self.view, name)) {
            if other.owner != rule.owner {
                let owner = &other.owner;
                return Err(
                    grant.refuse(format!("it links to a resource of {owner}; use that one's own name"))
                );
            }
            self.allow_access(&grant.name, other)?;
            grant.restrict(other);
        }
        if !target_has_rule {
            if self.visitor && rule.secret.is_none() {
                return Err(grant.refuse("it links to a file that no rule gives; its owner can add one"));
            }
            grant.restrict_to_reading();
        }
        grant.guards = self.guards_of(&names, &target);
        grant.real = target.display().to_string().escape_debug().to_string();
        Ok(Located { caller: self, rule, grant, target, names })
    }

    /// A rule covers its directory wherever that really is. A secret or guarded file's rule also covers its target.
    pub fn aliases(self, kind: Kind) -> impl Iterator<Item = Alias<'a>> {
        self.view.rules.iter().filter(move |rule| self.view.serves(rule)).filter_map(move |rule| {
            let glob = kind.glob(rule)?;
            let mut written = Path::new(glob.fixed_part());
            if rule.secret.is_none() && rule.guard.is_none() && glob.fixed_part() == glob.as_str() {
                written = written.parent()?;
            }
            let real = resolve(written, true, &mut Vec::new()).ok()?;
            (written.is_absolute() && real != written).then_some(Alias { written, real })
        })
    }
}

impl Located<'_> {
    pub fn open(&self, flags: OFlags, mode: Mode) -> Result<OwnedFd> {
        self.caller.act_for(self.rule, || open_without_links(&self.target, flags, mode))
    }

    /// Runs a call that takes a directory and a name in it, as the rule's user.
    pub fn in_parent<T: Send>(&self, call: impl FnOnce(&OwnedFd, &OsStr) -> Result<T> + Send) -> Result<T> {
        self.caller.act_for(self.rule, || {
            let parent = self.target.parent().unwrap_or(&self.target);
            let directory = open_without_links(parent, OFlags::PATH | OFlags::DIRECTORY, Mode::empty())?;
            call(&directory, self.target.file_name().unwrap_or(".".as_ref()))
        })
    }
}

fn open_without_links(path: &Path, flags: OFlags, mode: Mode) -> Result<OwnedFd> {
    Ok(rustix::fs::openat2(CWD, path, flags | OFlags::CLOEXEC, mode, ResolveFlags::NO_SYMLINKS)?)
}

/// Follows the links in `path`, and adds to `names` what the whole path becomes after each.
/// A component that is missing or cannot be examined is left for the kernel to complain of.
pub fn resolve(path: &Path, follow: bool, names: &mut Vec<PathBuf>) -> Result<PathBuf> {
    let mut path = path.to_owned();
    'restart: for _ in 0..=MAX_LINKS {
        let mut resolved = PathBuf::new();
        let mut rest = within_limit(&path)?.components();
        while let Some(component) = rest.next() {
            let next = normal(&resolved.join(component));
            if (follow || rest.clone().next().is_some())
                && let Ok(link) = std::fs::read_link(&next)
            {
                path = resolved.join(link).components().chain(rest).collect();
                names.push(normal(&path));
                continue 'restart;
            }
            resolved = next;
        }
        return Ok(resolved);
    }
    Err(Errno::LOOP.into())
}

/// The kernel's own. Resolving takes time that grows with the square of the length.
fn within_limit(path: &Path) -> Result<&Path> {
    if path.as_os_str().len() < libc::PATH_MAX as usize { Ok(path) } else { Err(Errno::NAMETOOLONG.into()) }
}

fn normal(path: &Path) -> PathBuf {
    OsStr::from_bytes(&normalise(path.as_os_str().as_bytes())).into()
}

/// `/proc/self` would be Spry, whose memory holds every secret of the domain.
fn is_of_a_process(path: &Path) -> bool {
    let inside = path.as_os_str().as_bytes().strip_prefix(b"/proc/");
    inside.and_then(<[u8]>::first).is_some_and(u8::is_ascii_digit)
}
