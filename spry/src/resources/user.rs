//! Acting as the `user:` of a rule.

use std::ffi::CString;

use nix::unistd::{User, getgrouplist};
use policy::Rule;
use rustix::io::Errno;
use rustix::process::{Gid, Uid, geteuid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use super::{Failure, Result};

struct Identity {
    uid: Uid,
    gid: Gid,
    groups: Vec<Gid>,
}

/// Runs `work`, which must not wait, with the permissions of the rule's user.
///
/// Credentials belong to a thread, so one is made for the purpose and none has to be given back. Its real
/// uid stays Spry's, or that user could signal the daemon.
pub fn act_for<T: Send>(rule: &Rule, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let Some(user) = &rule.user else { return work() };
    let refuse = |why: &str| Failure::Refused(format!("{}: cannot act as user {user}: {why}", rule.resource));
    let identity = look_up(user).ok_or_else(|| refuse("there is none; create it, or change `user:`"))?;
    if identity.uid == geteuid() {
        return work();
    }
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, || {
            set_thread_groups(&identity.groups)
                .and_then(|()| set_thread_res_gid(None, identity.gid, None))
                .and_then(|()| set_thread_res_uid(None, identity.uid, None))
                .map_err(|_| refuse("Spry lacks the privilege; start it as root, or remove `user:`"))?;
            work()
        })?;
        thread.join().unwrap_or(Err(Errno::IO.into()))
    })
}

/// A number needs no account: its group is then the same number.
fn look_up(user: &str) -> Option<Identity> {
    let number = user.parse::<u32>().ok().filter(|&number| number != u32::MAX);
    let account =
        number.map_or_else(|| User::from_name(user), |number| User::from_uid(number.into())).ok()?;
    let Some(User { name, uid, gid, .. }) = account else {
        return number.map(|id| Identity {
            uid: Uid::from_raw(id),
            gid: Gid::from_raw(id),
            groups: Vec::new(),
        });
    };
    let groups = getgrouplist(&CString::new(name).ok()?, gid).ok()?;
    Some(Identity {
        uid: Uid::from_raw(uid.as_raw()),
        gid: Gid::from_raw(gid.as_raw()),
        groups: groups.iter().map(|group| Gid::from_raw(group.as_raw())).collect(),
    })
}
