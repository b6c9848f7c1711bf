//! Who makes a call, under which policy, and in which of the two processes.

use std::path::PathBuf;

use policy::{Access, Act, Rule, View};
use rustix::event::PollFlags;
use rustix::io::{self, Errno};
use wire::local::call::Op;
use wire::local::{Inode, Reply, Write};

use super::{Failure, Grant, KeyText, OpenFile, Result, awaiting, done, number};
use crate::{Rules, Who};

/// What only the root process can do in a call.
pub trait Privilege: Sync {
    /// Runs `work` once, as the user that the call is for, unless that is refused.
    fn act_for(&self, caller: Caller, rule: &Rule, work: &mut (dyn FnMut() + Send)) -> Result<()>;
    fn protected_names(&self, file: &Inode) -> Result<ProtectedNames>;
}

/// The secret, guarded or denied names that a file has now, and those that it has lost.
pub type ProtectedNames = (Vec<PathBuf>, Vec<PathBuf>);

#[derive(Clone, Copy)]
pub struct Caller<'a> {
    /// The policy, with files as programs name them.
    pub named: &'a View,
    /// The policy, with files as this host names them.
    pub view: &'a View,
    pub who: &'a Who,
    /// The calling process started in another domain.
    pub visitor: bool,
    /// As the [`Rules`] have it.
    pub seeks_copies: bool,
    /// `None` in the main process, which acts as its own user, and knows no file by inode.
    privilege: Option<&'a dyn Privilege>,
}

impl<'a> Caller<'a> {
    pub fn new(rules: &'a Rules, who: &'a Who, privilege: Option<&'a dyn Privilege>) -> Self {
        let Rules { named, on_host, seeks_copies, .. } = rules;
        Self {
            named,
            view: on_host,
            who,
            visitor: named.domain != named.home,
            seeks_copies: *seeks_copies,
            privilege,
        }
    }

    pub fn protected_names(self, file: &Inode) -> Result<ProtectedNames> {
        let privilege = self.privilege.filter(|_| file.is_regular());
        privilege.map_or(Ok(Default::default()), |privilege| privilege.protected_names(file))
    }

    /// Runs `work`, which must not wait, with the permissions that the call has under `rule`.
    pub fn act_for<T: Send>(self, rule: &Rule, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let Some(privilege) = self.privilege else { return work() };
        let (mut work, mut result) = (Some(work), None);
        privilege.act_for(self, rule, &mut || result = work.take().map(|work| work()))?;
        result.expect("the work has run")
    }

    pub fn allow_access(self, name: &str, rule: &Rule) -> Result<()> {
        let why = match rule.access {
            Access::Deny => "has `access: deny`; only its owner can change that",
            Access::Migrate if self.who.forwarded => "lacks `access: forward`; use that resource directly",
            Access::Migrate | Access::Forward => return Ok(()),
        };
        Err(Failure::Refused(format!("{name}: it comes under a rule that {why}")))
    }

    /// Refuses a forwarded call on a file that holds a secret which home may not read.
    pub fn check_home_may_read(self, grant: &Grant) -> Result<()> {
        let View { home, secrets, .. } = self.view;
        let is_hidden = |secret: &&String| secrets.get(*secret).is_none_or(|it| !it.readers.contains(home));
        match grant.labels.iter().find(is_hidden) {
            Some(secret) => Err(grant.refuse(format!(
                "it holds secret {secret}, which {home} may not read; use it with `access: migrate`"
            ))),
            None => Ok(()),
        }
    }

    /// Lets through only a rule that this domain owns, or may take as a creator.
    pub fn own(self, name: &str, rule: Option<&'a Rule>) -> Result<&'a Rule> {
        let domain = &self.view.domain;
        let refuse = |why: String| Err(Failure::Refused(format!("{name}: {why}")));
        let Some(rule) = rule else {
            return refuse(format!("no rule gives it; add one to {domain}'s policy"));
        };
        let owner = &rule.owner;
        if !self.view.serves(rule) {
            return refuse(format!(
                "it belongs to {owner}, not {domain}; make the two domains' policies agree"
            ));
        }
        let is_hidden = |secret: &&String| !self.view.secrets[*secret].readers.contains(domain);
        match rule.secret.iter().chain(&rule.accepts).find(is_hidden) {
            None => self.allow_access(name, rule).map(|()| rule),
            Some(secret) => refuse(format!(
                "{domain} would be its owner, but may not read secret {secret}; open it in a domain that may"
            )),
        }
    }

    pub fn on_file(self, file: &mut OpenFile, op: Op) -> Result<Reply> {
        let grant = &file.grant;
        match op {
            Op::Read(_) | Op::ReadDir(_) => self.allow(grant, Act::Read, &[])?,
            Op::Append(false) if file.is_guarded_for_writing() => self.allow(grant, Act::Change, &[])?,
            _ => {}
        }
        match op {
            Op::Stat(_) => match file.key_text.as_ref().and_then(KeyText::stand_in_status) {
                Some(data) => Ok(Reply { data, ..number(0) }),
                None => file.subject()?.stat(),
            },
            Op::StatFs(_) => file.subject()?.stat_fs(),
            Op::Change(change) => self.change(&file.subject()?, change.attribute),
            Op::Enter(_) => self.enter(&file.subject()?),

            Op::Read(read) => file.read(&read),
            Op::Write(write) => self.write(file, &write),
            Op::Seek(seek) => file.seek(seek.offset, seek.whence),
            Op::ReadDir(length) => file.read_dir(length),
            Op::Append(append) => file.set_append(append),
            Op::Unread(_) => file.unread(),
            Op::Lock(lock) => file.lock(&lock),
            Op::Sync(_) => Ok(done(rustix::fs::fsync(&file.fd)?)),

            Op::Connect(address) => self.connect(file, &address),
            Op::Listen(backlog) => file.listen(backlog),
            Op::Shutdown(how) => file.shutdown(how),
            Op::Address(of_peer) => file.address(of_peer),
            Op::SetOption(option) => file.set_option(&option),
            Op::GetOption(option) => file.option(&option),
            _ => Err(Errno::INVAL.into()),
        }
    }

    /// Takes what fits, and returns its count.
    pub fn write(self, file: &mut OpenFile, write: &Write) -> Result<Reply> {
        if file.socket.is_some() && write.offset.is_none() {
            return self.send(file, write);
        }
        file.written = 0..0;
        // A guard that allows only this has seen to it that the file has `O_APPEND`, which overrides any offset.
        self.allow(&file.grant, Act::Append, &write.secrets)?;
        let readable = file.screen_write(write.offset, &write.data)?;
        let written = match write.offset {
            offset if self.marks(&file.fd, &file.grant) => file.write_and_note(offset, &write.data),
            Some(offset) => io::pwrite(&file.fd, &write.data, offset),
            None => io::write(&file.fd, &write.data),
        };
        let written = awaiting(PollFlags::OUT, written)?;
        if let Some((start, size)) = readable {
            file.clear_own_write(size.max(start + written as u64));
        }
        Ok(number(written as i64))
    }
}
