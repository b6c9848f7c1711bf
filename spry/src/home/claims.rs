//! Which domain made each file under an `owner: creator` rule, so that every process finds it there.
//! Each user has claims of its own.

use std::collections::HashMap;
use std::sync::Mutex;

use rustix::io::{Errno, Result};
use spry_common::Locked;
use wire::local::Claim;
use wire::local::claim::Intent;

const MAX_CLAIMS: usize = 1 << 16;

#[derive(Default)]
pub struct Claims(Mutex<HashMap<u32, HashMap<Vec<u8>, String>>>);

impl Claims {
    /// The domain that the call is to go to.
    pub fn decide(&self, launcher: u32, claim: Claim) -> Result<String> {
        let mut all = self.0.locked();
        let claims = all.entry(launcher).or_default();
        let (intent, Claim { path, domain, .. }) = (claim.intent(), claim);
        if path.len().max(domain.len()) > libc::PATH_MAX as usize {
            return Err(Errno::NAMETOOLONG);
        }
        // What is in a directory is where that directory is.
        let mut ends = (1..=path.len()).filter(|&end| path.get(end).is_none_or(|&byte| byte == b'/'));
        let maker = ends.find_map(|end| claims.get(&path[..end])).cloned();
        match intent {
            Intent::Use => {}
            Intent::Remove => drop(claims.remove(&path)),
            Intent::Create if maker.is_some() => {}
            Intent::Create if claims.len() >= MAX_CLAIMS => return Err(Errno::DQUOT),
            Intent::Create => drop(claims.insert(path, domain.clone())),
        }
        Ok(maker.unwrap_or(domain))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_stays_with_its_creator_until_it_is_removed() {
        let claims = Claims::default();
        let ask = |user, intent: Intent, path: &str, domain: &str| {
            claims
                .decide(user, Claim { path: path.into(), domain: domain.into(), intent: intent.into() })
                .unwrap()
        };
        assert_eq!(ask(1, Intent::Create, "/tmp/a", "shop"), "shop");
        assert_eq!(ask(1, Intent::Create, "/tmp/a/inside", "cdn"), "shop");
        assert_eq!(ask(1, Intent::Use, "/tmp/ab", "cdn"), "cdn");
        assert_eq!(ask(2, Intent::Use, "/tmp/a", "cdn"), "cdn");
        assert_eq!(ask(1, Intent::Remove, "/tmp/a", "cdn"), "shop");
        assert_eq!(ask(1, Intent::Use, "/tmp/a", "cdn"), "cdn");
    }
}
