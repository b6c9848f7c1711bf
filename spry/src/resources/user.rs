//! Whose permissions a call has.

use policy::Rule;

use super::{Caller, Failure, Result};
use crate::account::Account;

impl Caller<'_> {
    /// Runs `work`, which must not wait. An ordinary user at home acts as itself, and anyone else as the
    /// rule's `user:`.
    pub fn act_for<T: Send>(self, rule: &Rule, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let refuse = |user: &str, why: &str| {
            Failure::Refused(format!("{}: cannot act as user {user}: {why}", rule.resource))
        };
        let (name, account) = match (&self.who.user, &rule.user) {
            _ if !self.in_root => return work(),
            (Some(user), _) if !self.visitor => (user.uid.to_string(), Some(user.clone())),
            (_, Some(user)) => (user.clone(), Account::look_up(user)),
            (_, None) => return work(),
        };
        let account = account.ok_or_else(|| refuse(&name, "there is none; create it, or change `user:`"))?;
        account.act(work).map_err(|_| refuse(&name, "Spry lacks the privilege; start it as root"))?
    }
}
