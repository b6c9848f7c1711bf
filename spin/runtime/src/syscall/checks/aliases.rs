//! Ways to a secret, guarded or denied file on home's own host that do not go through the name in its rule.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Read;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use libc::*;
use policy::Rule;
use rustix::fs::{AtFlags, Dir, FileType, OFlags, Stat};
use wire::local::call::Op;
use wire::local::{self, Inode};

use super::bounds::memory_behind;
use super::other_inputs;
use crate::guest::Task;
use crate::guest::secret_input::is_readable;
use crate::platform::descriptors::{self, Own};
use crate::platform::sys::Sys;
use crate::secrets;
use crate::spry::{self, Ask};
use crate::syscall::paths::{self, Obstacle, read_answer};
use crate::syscall::{Call, Outcome, deny};

/// Hashes of the files that Spry has found to be ordinary, each with its path and with a time that soon passes.
static ORDINARY: [AtomicU64; 64] = [const { AtomicU64::new(0) }; 64];

/// A protected name of the file that is `name` in `directory`, and whose path is `path`.
///
/// Only home's Spry can tell, since it may list what the program may not, and remembers what has been moved.
pub fn name_by_inode(
    task: &Task,
    directory: BorrowedFd,
    name: &[u8],
    path: &[u8],
) -> Result<Option<Vec<u8>>, Obstacle> {
    let view = &task.process.view;
    if !view.rules.iter().any(|rule| view.serves(rule) && rule.protects() && rule.path().is_some()) {
        return Ok(None);
    }
    let found = Inode::at(directory, name, AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW);
    let Some(file) = found.ok().filter(Inode::is_regular) else { return Ok(None) };
    let mut hasher = DefaultHasher::new();
    (file, path, task.process.role.if_home().map(|home| home.policy_version.due())).hash(&mut hasher);
    let (hash, slot) = (hasher.finish(), &ORDINARY[hasher.finish() as usize % ORDINARY.len()]);
    if slot.load(Relaxed) == hash {
        return Ok(None);
    }
    let question = Ask::Call(local::Call { handle: 0, op: Some(Op::Identify(file)) });
    match read_answer(&view.domain, spry::reply_if_up(question)) {
        Ok(reply) if !reply.data.is_empty() => return Ok(Some(reply.data)),
        Ok(_) => {}
        // A program keeps the use of its own files while Spry is down, unless they have or had another name.
        Err(Obstacle::Unanswered(..)) if file.links <= 1 && was_never_protected(&file) => {}
        Err(Obstacle::Refused(why)) => {
            let path = String::from_utf8_lossy(path);
            return Err(Obstacle::Refused(format!("{}: {why}", path.escape_debug())));
        }
        Err(obstacle) => return Err(obstacle),
    }
    slot.store(hash, Relaxed);
    Ok(None)
}

/// By the list that Spry has left, if it can be read.
fn was_never_protected(file: &Inode) -> bool {
    let (opened, mut list) = (Own::State.open_file(wire::PROTECTED_NAME, OFlags::RDONLY), Vec::new());
    opened.is_ok_and(|mut file| file.read_to_end(&mut list).is_ok())
        && !list.as_chunks().0.contains(&Inode::listed(file.number, file.born))
}

/// The name that one of the `chosen` secret rules has for a file, which is at `path` with no links.
///
/// A rule for one file knows it by its inode, so under a hard link or a bind mount too. A rule with
/// wildcards knows its directory by where that really is.
pub fn secret_name_of(task: &Task, path: &[u8], chosen: impl Fn(&Rule) -> bool) -> Option<Vec<u8>> {
    let secret = task.process.view.rules.iter().filter(|rule| chosen(rule) && rule.protects());
    let identity = |path: &[u8]| rustix::fs::stat(path).ok().map(|file: Stat| (file.st_dev, file.st_ino));
    let this = std::cell::LazyCell::new(|| identity(path));
    secret.filter_map(Rule::path).find_map(|glob| {
        let fixed = glob.fixed_part().as_bytes();
        let name = if glob.fixed_part() == glob.as_str() {
            identity(fixed).filter(|&secret| *this == Some(secret)).map(|_| fixed.to_vec())?
        } else {
            [fixed, path.strip_prefix(&*paths::resolve(task, fixed, true))?].concat()
        };
        glob.matches(&name).then_some(name)
    })
}

/// Refuses to move or mount a directory where the secrets inside it would have no rule.
pub fn keep_secrets_in_place(task: &mut Task, call: &Call, paths: &[Vec<u8>]) -> Outcome<()> {
    let [from, to] = paths else { return Ok(()) };
    let swaps = call.number == SYS_renameat2 && call.int(4) as u32 & RENAME_EXCHANGE != 0;
    let exposed = exposed_by(task, from, to).or_else(|| exposed_by(task, to, from).filter(|_| swaps));
    let Some(rule) = exposed else { return Ok(()) };
    let secrets = match rule.labels() {
        labels if labels.is_empty() => "guarded or denied files".to_owned(),
        labels => secrets::describe(&task.process.view, &labels),
    };
    let reason =
        format!("it would take {secrets} out of the rule for {}; change the policy first", rule.resource);
    Err(deny(task, reason))
}

fn exposed_by<'a>(task: &'a Task, from: &[u8], to: &[u8]) -> Option<&'a Rule> {
    let file_type = |path: &[u8]| rustix::fs::stat(path).map(|file| FileType::from_raw_mode(file.st_mode));
    let is_chrooted = !task.process.files.root.is_empty();
    task.process.view.rules.iter().find(|rule| {
        rule.path().is_some_and(|glob| {
            let moves = glob.may_match_inside(from) && !glob.same_inside(from, to) && rule.protects();
            let is_here = || glob.fixed_part().is_empty() || file_type(glob.fixed_part().as_bytes()).is_ok();
            moves && (is_chrooted || file_type(from) == Ok(FileType::Directory) && is_here())
        })
    })
}

/// If the kernel would let the program read a secret through a descriptor of its own: what to say.
pub fn secret_behind(task: &Task, fd: RawFd) -> Option<String> {
    let (file, view) = (descriptors::program(fd), &task.process.view);
    if view.secrets.is_empty() {
        return None;
    }
    if let Some(problem) = memory_behind(fd).or_else(|| other_inputs::input_behind(task, fd)) {
        return Some(problem);
    }
    if !is_readable(rustix::fs::fcntl_getfl(file).ok()?) {
        return None;
    }
    let path = descriptors::path_of(file).ok().filter(|path| path.starts_with(b"/"))?;
    let path = path.strip_suffix(b" (deleted)").unwrap_or(&path);
    // After `chroot`, the kernel gives the whole path of a file that is outside the root.
    let by_inode = match name_by_inode(task, file, b"", path) {
        Ok(name) => name,
        Err(Obstacle::Refused(why)) => return Some(why),
        Err(_) => {
            return Some(format!(
                "descriptor {fd} may be a secret file's, and Spry cannot be asked; start it"
            ));
        }
    };
    let aliases = secret_name_of(task, path, |_| true).into_iter().chain(by_inode);
    let names = aliases.chain([paths::outside_root(task, path), path.to_vec()]);
    let labelled = |name: Vec<u8>| {
        Some((view.rule_for_path(&name).map(Rule::labels).filter(|labels| !labels.is_empty())?, name))
    };
    let (labels, name) = names.into_iter().find_map(labelled)?;
    Some(format!(
        "descriptor {fd} was opened outside Spin, by another name or under an earlier policy, and would give {} without its label; \
         have the program open {} itself",
        secrets::describe(view, &labels),
        String::from_utf8_lossy(&name)
    ))
}

/// Whether a secret's file is on this host, where the kernel could be asked for it.
pub fn has_secret_files(task: &Task) -> bool {
    let view = &task.process.view;
    view.rules.iter().any(|rule| view.serves(rule) && rule.path().is_some() && !rule.labels().is_empty())
}

/// Checks a file that has been opened with no rule, by any name that the runtime could see.
pub fn screen_opened(task: &mut Task, fd: u64) -> Outcome {
    if task.process.view.secrets.is_empty() {
        return Ok(fd);
    }
    let problem = if has_secret_files(task) {
        secret_behind(task, fd as RawFd)
    } else {
        memory_behind(fd as RawFd).or_else(|| other_inputs::input_behind(task, fd as RawFd))
    };
    let Some(problem) = problem else { return Ok(fd) };
    // SAFETY: the program has not been given the descriptor.
    unsafe { rustix::io::close(fd as RawFd) };
    Err(deny(task, problem))
}

/// Stops a program that was started with a secret file open.
pub fn check_inherited_descriptors(task: &Task) {
    if task.process.view.secrets.is_empty() {
        return;
    }
    match open_descriptors().map(|all| all.into_iter().find_map(|fd| secret_behind(task, fd))) {
        Ok(None) => {}
        Ok(Some(problem)) => crate::stderr::fatal(&problem),
        Err(errno) => crate::stderr::fatal(&format!("cannot list /proc/self/fd ({errno}); mount /proc")),
    }
}

pub fn open_descriptors() -> Sys<Vec<RawFd>> {
    let entries = Dir::new(Own::Proc.open_file("self/fd", OFlags::DIRECTORY)?)?.collect::<Sys<Vec<_>>>()?;
    Ok(entries.iter().filter_map(|entry| entry.file_name().to_str().ok()?.parse().ok()).collect())
}
