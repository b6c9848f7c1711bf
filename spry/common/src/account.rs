//! Users of this host, and becoming one.

use std::ffi::CString;

use anyhow::{Context, Result, ensure};
use nix::unistd::{User, getgrouplist};
use rustix::io::Errno;
use rustix::process::{DumpableBehavior, Gid, Uid, geteuid, set_dumpable_behavior};
use rustix::thread::{
    CapabilitySet, CapabilitySets, remove_capability_from_bounding_set, set_capabilities, set_no_new_privs,
    set_thread_groups, set_thread_res_gid, set_thread_res_uid,
};
use serde::{Deserialize, Serialize};

/// The main process's user where there is no `spry` account. Debian and systemd both leave it unassigned.
const SPARE: &str = "65521";

#[derive(Clone, Serialize, Deserialize)]
pub struct Account {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

impl Account {
    /// By name or number. A number needs no account: its group is then the same number.
    pub fn look_up(user: &str) -> Option<Self> {
        let number = user.parse::<u32>().ok().filter(|&number| number != u32::MAX);
        let entry =
            number.map_or_else(|| User::from_name(user), |number| User::from_uid(number.into())).ok()?;
        let Some(User { name, uid, gid, .. }) = entry else {
            return number.map(|id| Self { uid: id, gid: id, groups: Vec::new() });
        };
        let groups = getgrouplist(&CString::new(name).ok()?, gid).ok()?;
        Some(Self { uid: uid.into(), gid: gid.into(), groups: groups.into_iter().map(u32::from).collect() })
    }

    /// The user that the main process is to become, given `--user`. `None` unless root started Spry.
    pub fn for_main_process(user: Option<&str>) -> Result<Option<Self>> {
        if !geteuid().is_root() {
            ensure!(user.is_none(), "only root can become another user; leave out --user");
            return Ok(None);
        }
        let account =
            user.map_or_else(|| Self::look_up("spry").or_else(|| Self::look_up(SPARE)), Self::look_up);
        let user = user.unwrap_or("spry");
        let account =
            account.with_context(|| format!("there is no user {user}; create it, or change --user"))?;
        ensure!(account.uid != 0 && account.gid != 0, "{user} is privileged; give --user one that is not");
        Ok(Some(account))
    }

    /// Makes the process this user for good, with no other group and no capability. It must have one thread.
    pub fn assume(&self) -> Result<()> {
        let (uid, gid, none) = (Uid::from_raw(self.uid), Gid::from_raw(self.gid), CapabilitySet::empty());
        let assume = || {
            for bit in 0..u64::BITS {
                match remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << bit)) {
                    // The kernel has no more, or root lacks CAP_SETPCAP. None can be gained in any case.
                    Err(Errno::INVAL | Errno::PERM) => break,
                    other => other?,
                }
            }
            set_thread_groups(&[])?;
            set_thread_res_gid(gid, gid, gid)?;
            set_thread_res_uid(uid, uid, uid)?;
            set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })?;
            set_no_new_privs(true)?;
            // Changing user has reset this.
            set_dumpable_behavior(DumpableBehavior::NotDumpable)
        };
        assume().with_context(|| format!("cannot become user {}; choose another with --user", self.uid))
    }

    /// Runs `work`, which must not wait, with this user's permissions.
    ///
    /// Credentials belong to a thread, so one is made for the purpose and none has to be given back. Its real
    /// uid stays Spry's, or that user could signal the daemon.
    pub fn act<T: Send>(&self, work: impl FnOnce() -> T + Send) -> std::io::Result<T> {
        if self.uid == geteuid().as_raw() {
            return Ok(work());
        }
        if self.groups.iter().chain([&self.uid, &self.gid]).any(|&id| id == u32::MAX) {
            // To the kernel it means "no change".
            return Err(Errno::INVAL.into());
        }
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().spawn_scoped(scope, || {
                set_thread_groups(&Vec::from_iter(self.groups.iter().copied().map(Gid::from_raw)))?;
                set_thread_res_gid(None, Gid::from_raw(self.gid), None)?;
                set_thread_res_uid(None, Uid::from_raw(self.uid), None)?;
                Ok(work())
            })?;
            thread.join().unwrap_or(Err(Errno::IO.into()))
        })
    }
}

/// Who makes a call.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Who {
    /// The calling process stayed at home, so the reply goes back to it unchanged.
    pub forwarded: bool,
    /// At home, the calling process's user, unless that is root or the user who started Spry.
    pub user: Option<Account>,
    /// The key of the host that it comes from, and for a twin, its program's digest.
    pub host: Vec<u8>,
    pub program: Vec<u8>,
    /// The files for which the call is in the audit log.
    pub logged: Vec<String>,
}
