//! Who is calling. The socket is open to all, and a process has two users:
//!
//! - Its *launcher* started the program, or its ancestor. That decides which peers it may use, so a server that
//!   drops its privileges keeps them.
//! - Its *sender* is whoever the kernel says sent the request in hand. Spry acts with that user's permissions.
//!
//! Root and the user who started Spry are *trusted*: they may use every peer, and have no limits.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use nix::sys::socket::UnixCredentials;
use policy::Policy;
use spry_common::{Account, Locked};

/// How many connections and open resources one user may have, together.
const QUOTA: usize = 2048;

pub struct Users {
    starter: u32,
    charges: Mutex<HashMap<u32, usize>>,
}

/// One connection or open resource, charged to a launcher's quota until this is dropped.
pub struct Charge {
    users: Arc<Users>,
    pub uid: u32,
}

impl Users {
    pub fn new(starter: u32) -> Arc<Self> {
        Arc::new(Self { starter, charges: Mutex::default() })
    }

    pub fn trusts(&self, uid: u32) -> bool {
        uid == 0 || uid == self.starter
    }

    pub fn charge(self: &Arc<Self>, uid: u32) -> Result<Charge> {
        let charge = self.charge_unchecked(uid);
        ensure!(
            self.trusts(uid) || self.count(uid, 0) <= QUOTA,
            "user {uid} has {QUOTA} processes and open resources in this Spry already; end some"
        );
        Ok(charge)
    }

    pub fn charge_unchecked(self: &Arc<Self>, uid: u32) -> Charge {
        self.count(uid, 1);
        Charge { users: self.clone(), uid }
    }

    fn count(&self, uid: u32, change: isize) -> usize {
        let mut charges = self.charges.locked();
        let count = charges.remove(&uid).unwrap_or(0).saturating_add_signed(change);
        charges.extend((count > 0).then_some((uid, count)));
        count
    }

    /// Whom to act as for a sender, unless it is trusted. If `/proc` hides it, it gets no other groups.
    pub fn account(&self, sender: UnixCredentials) -> Option<Account> {
        let (uid, pid) = (Some(sender.uid()).filter(|&uid| !self.trusts(uid))?, sender.pid());
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
        let numbers = |field| {
            let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap_or_default();
            Vec::from_iter(line.split_whitespace().filter_map(|number| number.parse::<u32>().ok()))
        };
        // By now the pid may be another user's.
        let groups = if numbers("Uid:").first() == Some(&uid) { numbers("Groups:") } else { Vec::new() };
        Some(Account { uid, gid: sender.gid(), groups })
    }
}

impl Charge {
    pub fn another(&self) -> Result<Self> {
        self.users.charge(self.uid)
    }

    /// Another, for what a process can do without. Half of the quota is kept for what it cannot, such as `fork`.
    pub fn spare(&self) -> Option<Self> {
        let has_room = self.users.trusts(self.uid) || self.users.count(self.uid, 0) < QUOTA / 2;
        has_room.then(|| self.users.charge_unchecked(self.uid))
    }

    /// Whether a process of this launcher's can have become a user. Under Spin, none gains privileges.
    pub fn could_be(&self, uid: u32) -> bool {
        self.users.trusts(self.uid) || !self.users.trusts(uid)
    }

    /// A reload may have taken the right away since the last time.
    pub fn check_use(&self, policy: &Policy, peer: &str) -> Result<()> {
        ensure!(
            !policy.domains.contains_key(peer) || self.may_use(policy, peer),
            "user {} may not use {peer}; add it to that domain's `users:` in home's policy",
            self.uid
        );
        Ok(())
    }

    pub fn may_use(&self, policy: &Policy, peer: &str) -> bool {
        let is_launcher = |user: &String| Account::look_up(user).is_some_and(|user| user.uid == self.uid);
        self.users.trusts(self.uid)
            || policy.domains.get(peer).is_some_and(|peer| peer.users.iter().any(is_launcher))
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.users.count(self.uid, -1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_untrusted_users_have_a_quota_and_a_dropped_charge_frees_its_place() {
        let users = Users::new(1000);
        let fill = |uid| Vec::from_iter((0..=QUOTA).map_while(|_| users.charge(uid).ok()));
        let [root, starter, mut other] = [0, 1000, 1001].map(fill);
        assert_eq!([root.len(), starter.len(), other.len()], [QUOTA + 1, QUOTA + 1, QUOTA]);
        assert!(users.charge(1002).is_ok() && other[0].another().is_err());
        other.pop();
        assert!(other[0].another().is_ok());
    }

    #[test]
    fn no_process_of_an_ordinary_user_can_have_become_a_trusted_one() {
        let users = Users::new(1000);
        let could_be = |launcher| [0, 1000, 1002].map(|uid| users.charge_unchecked(launcher).could_be(uid));
        assert_eq!(could_be(0), [true; 3]);
        assert_eq!(could_be(1001), [false, false, true]);
    }
}
