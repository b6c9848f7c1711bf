//! Whether a Spry that root has started needs a root process. One that does not gives up root altogether.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use policy::{Access, Policy, Rule};
use rustix::fs::{self, AtFlags, CWD};
use spry_common::{Origin, Rules};

const FIRST_UNPRIVILEGED_PORT: u16 = 1024;

/// Fails, with the first reason, unless the calling thread's user can do all that the rules ask of their domain.
pub fn do_without_root(origin: &Origin, Rules { policy, on_host: view, .. }: &Rules) -> Result<()> {
    ensure!(!policy.needs_criu(&view.domain), "the policy has process visits");
    for rule in view.rules.iter().filter(|rule| view.serves(rule) && rule.access != Access::Deny) {
        let Rule { resource, user, guard, write, .. } = rule;
        ensure!(view.domain != view.home, "it opens {resource} as whichever user asks");
        ensure!(user.is_none() && guard.is_none(), "the rule for {resource} has `user` or `guard`");
        match rule.path().filter(|glob| glob.fixed_part() == glob.as_str() && !write) {
            Some(file) => readable(file.as_str().as_ref())?,
            None => bail!("the rule for {resource} gives more than one file to read"),
        }
    }
    let addresses = policy.domains[&view.domain].hosts.iter().filter_map(|host| host.address.as_ref());
    for address in addresses {
        let port = address.rsplit(':').next().and_then(|port| port.parse().ok());
        ensure!(port >= Some(FIRST_UNPRIVILEGED_PORT), "{address} has a privileged port");
    }
    // A reload reads these again.
    ensure!(Policy::load(&origin.policy).is_ok(), "its user cannot read the policy");
    readable(&origin.key)
}

fn readable(file: &Path) -> Result<()> {
    let access = fs::accessat(CWD, file, fs::Access::READ_OK, AtFlags::EACCESS);
    ensure!(access.is_ok(), "its user cannot read {}", file.display());
    Ok(())
}
