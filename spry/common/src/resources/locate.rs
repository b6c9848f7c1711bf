//! From the name that a program gave to the file that it means, and what may be done with it.
//!
//! Links are followed here, one at a time, and the rule for every name on the way counts. The kernel is then
//! given the final path and forbidden to follow links, so one that appears meanwhile fails the call.

use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use policy::{Endpoint, Glob, Resource, Role, Rule, View, normalise};
use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use wire::local::Inode;

use super::{Caller, Grant, Result, inode, raw, shown};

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
    /// The target, if it exists.
    pub inode: Option<Inode>,
    ending: Ending,
}

/// How the name given ends, for the kernel to make of it what it does natively.
#[derive(Clone, Copy, PartialEq)]
enum Ending {
    Name,
    Slash,
    SlashDot,
}

impl Ending {
    fn text(self) -> &'static str {
        match self {
            Self::Name => "",
            Self::Slash => "/",
            Self::SlashDot => "/.",
        }
    }
}

/// A path written in a rule that is really somewhere else, as `/var/run` is `/run`.
pub struct Alias<'a> {
    pub written: &'a Path,
    pub real: PathBuf,
}

impl Kind {
    fn rule<'a>(self, view: &'a View, path: &Path) -> Option<&'a Rule> {
        view.rules.iter().find(|rule| self.glob(rule).is_some_and(|glob| glob.matches(raw(path))))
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
    /// For a call that is about a file and not a directory's entry, where a final slash makes a link be followed.
    pub fn look_up(self, path: &[u8], follow: bool) -> Result<Located<'a>> {
        self.locate(Kind::File, path, follow || path.ends_with(b"/"))
    }

    /// `follow` says whether a link in the last component is followed.
    pub fn locate(self, kind: Kind, path: &[u8], follow: bool) -> Result<Located<'a>> {
        if !path.starts_with(b"/") || path.contains(&0) {
            return Err(Errno::INVAL.into());
        }
        let mut endings = [Ending::SlashDot, Ending::Slash].into_iter();
        let ending = endings.find(|it| path.ends_with(it.text().as_bytes())).unwrap_or(Ending::Name);
        let follow = follow || ending == Ending::SlashDot;
        let given = normal(within_limit(Path::new(OsStr::from_bytes(path)))?);
        let name = shown(&given);
        let rule = self.own(&name, kind.rule(self.named, &given))?;
        let (named, given) = (&given, placed(rule, &given));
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
        let inode = inode(&target, false);
        grant.guards = self.guards_of(&names, inode.as_ref())?;
        if target != given && inode.is_some_and(|it| it.is_directory()) {
            grant.direct_name = self.direct_name(named, &target).unwrap_or_default();
        }
        grant.real = shown(&target);
        Ok(Located { caller: self, rule, grant, target, names, inode, ending })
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

    /// The name for a process to remember a directory by, so that it stays there when a link on the way is changed.
    /// There is none if the files inside would come under other rules than by the name `given`.
    pub fn direct_name(self, given: &Path, real: &Path) -> Option<Vec<u8>> {
        let name = self.name_for(real)?;
        let mut globs = self.named.rules.iter().filter_map(Rule::path);
        let is_alike = |glob: &policy::Glob| {
            glob.same_inside(raw(given), raw(&name)) && glob.matches(raw(given)) == glob.matches(raw(&name))
        };
        globs.all(is_alike).then(|| raw(&name).to_vec())
    }

    /// What programs call a directory of this host, given with no links, if one of this domain's rules covers it.
    pub fn name_for(self, real: &Path) -> Option<PathBuf> {
        let written =
            |Alias { written, real: start }| Some(normal(&written.join(real.strip_prefix(start).ok()?)));
        let mut on_host =
            std::iter::once(real.to_owned()).chain(self.aliases(Kind::File).filter_map(written));
        on_host.find_map(|path| {
            self.named.rules.iter().filter(|rule| self.named.serves(rule)).find_map(|rule| {
                let rest = path.strip_prefix(rule.at.as_ref().or(rule.path())?.fixed_part()).ok()?;
                let name = normal(&Path::new(rule.path()?.fixed_part()).join(rest));
                let applies = self.named.rule_for_directory(raw(&name))?;
                (self.named.serves(applies) && placed(applies, &name) == path).then_some(name)
            })
        })
    }
}

impl Located<'_> {
    pub fn open(&self, flags: OFlags, mode: Mode) -> Result<OwnedFd> {
        let mut path = self.target.clone().into_os_string();
        path.push(self.ending.text());
        self.caller.act_for(self.rule, || open_without_links(path.as_ref(), flags, mode))
    }

    /// Of the directory's entry, which may be a link.
    pub fn file_type(&self) -> Result<FileType> {
        let open = || open_without_links(&self.target, OFlags::PATH | OFlags::NOFOLLOW, Mode::empty());
        Ok(FileType::from_raw_mode(rustix::fs::fstat(self.caller.act_for(self.rule, open)?)?.st_mode))
    }

    /// Runs a call that takes a directory and a name in it, as the rule's user.
    pub fn in_parent<T: Send>(&self, call: impl FnOnce(&OwnedFd, &OsStr) -> Result<T> + Send) -> Result<T> {
        self.caller.act_for(self.rule, || {
            let (parent, name) = match self.target.parent().zip(self.target.file_name()) {
                Some((parent, name)) if self.ending != Ending::SlashDot => {
                    (parent, [name, self.ending.text().as_ref()].join(OsStr::new("")))
                }
                _ => (&*self.target, ".".into()),
            };
            let directory = open_without_links(parent, OFlags::PATH | OFlags::DIRECTORY, Mode::empty())?;
            call(&directory, &name)
        })
    }
}

fn open_without_links(path: &Path, flags: OFlags, mode: Mode) -> Result<OwnedFd> {
    Ok(rustix::fs::openat2(CWD, path, flags | OFlags::CLOEXEC, mode, ResolveFlags::NO_SYMLINKS)?)
}

/// Follows the links in `path`, and adds to `names` what the whole path becomes after each.
/// A component that is missing or cannot be examined is left for the kernel to complain of, unless `..` removes it.
pub fn resolve(path: &Path, follow: bool, names: &mut Vec<PathBuf>) -> Result<PathBuf> {
    let mut path = path.to_owned();
    'restart: for _ in 0..=MAX_LINKS {
        let mut resolved = PathBuf::new();
        let mut rest = within_limit(&path)?.components();
        while let Some(component) = rest.next() {
            if component == Component::ParentDir {
                std::fs::metadata(resolved.join("."))?;
            }
            let next = normal(&resolved.join(component));
            if (follow || rest.clone().next().is_some())
                && let Ok(link) = std::fs::read_link(&next)
            {
                // Taking the link apart loses a final slash.
                if raw(&link).ends_with(b"/") && matches!(rustix::fs::stat(&next), Err(Errno::NOTDIR)) {
                    return Err(Errno::NOTDIR.into());
                }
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
pub fn within_limit(path: &Path) -> Result<&Path> {
    if path.as_os_str().len() < libc::PATH_MAX as usize { Ok(path) } else { Err(Errno::NAMETOOLONG.into()) }
}

pub fn normal(path: &Path) -> PathBuf {
    OsStr::from_bytes(&normalise(raw(path))).into()
}

/// `/proc/self` would be Spry, whose memory holds every secret of the domain.
pub fn is_of_a_process(path: &Path) -> bool {
    let inside = raw(path).strip_prefix(b"/proc/");
    inside.and_then(<[u8]>::first).is_some_and(u8::is_ascii_digit)
}

pub fn placed(rule: &Rule, name: &Path) -> PathBuf {
    OsStr::from_bytes(&rule.place(raw(name))).into()
}
