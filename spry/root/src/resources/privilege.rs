//! What only the root process can do in a call: act as another user, and know a file's other names.

use std::sync::Arc;

use policy::Rule;
use spry_common::resources::{Caller, Failure, Privilege, ProtectedNames, Result};
use spry_common::{Account, Rules, Who};
use wire::local::Inode;

use super::inodes::Inodes;

pub struct Privileged {
    pub rules: Arc<Rules>,
    pub inodes: Arc<Inodes>,
}

/// A caller in the root process. Calls that name a resource are methods of this type alone.
#[derive(Clone, Copy, derive_more::Deref)]
pub struct RootCaller<'a>(Caller<'a>);

impl Privileged {
    pub fn caller<'a>(&'a self, who: &'a Who) -> RootCaller<'a> {
        RootCaller(Caller::new(&self.rules, who, Some(self)))
    }
}

impl Privilege for Privileged {
    /// An ordinary user at home acts as itself, and anyone else as the rule's `user:`.
    fn act_for(&self, caller: Caller, rule: &Rule, work: &mut (dyn FnMut() + Send)) -> Result<()> {
        let refuse = |user: &str, why: &str| {
            Failure::Refused(format!("{}: cannot act as user {user}: {why}", rule.resource))
        };
        let (name, account) = match (&caller.who.user, &rule.user) {
            (Some(user), _) if !caller.visitor => (user.uid.to_string(), Some(user.clone())),
            (_, Some(user)) => (user.clone(), Account::look_up(user)),
            (_, None) => {
                work();
                return Ok(());
            }
        };
        let account = account.ok_or_else(|| refuse(&name, "there is none; create it, or change `user:`"))?;
        account.act(work).map_err(|_| refuse(&name, "Spry lacks the privilege; start it as root"))
    }

    fn protected_names(&self, file: &Inode) -> Result<ProtectedNames> {
        self.inodes.names_of(&self.rules, file)
    }
}
