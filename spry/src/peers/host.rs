//! One Spry of another domain: its link or the reason why there is none, and whether to wait for it.
//!
//! Waiting for a host that is down holds up everything else that the process serves. So each wait in vain is
//! a *strike*, and after two the host is given up on: calls fail at once until a probe succeeds. Dialling is
//! the probe of a host that has no link. Over a link, it is one visit in each `timeout`.
//!
//! Replicas share a key. Home has a `Host` for each of an owner's, so that a call fails over from one to the next. An
//! owner asks nothing of home, so it has one `Host` for all of home's, with a link to each.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use channel::PublicKey;
use spry_common::Locked;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use super::{Counters, Failures, Link};

/// How long a call that may fail waits for a link, unless the timeout is shorter.
const MAX_WAIT: Duration = Duration::from_secs(2);
const STRIKES: u32 = 2;

pub struct Host {
    /// The name of the host's domain.
    pub name: String,
    pub key: PublicKey,
    /// At home: which of an owner's replicas it is, and the address that it is using.
    pub replica: Option<usize>,
    pub dialled: Mutex<Option<SocketAddr>>,
    pub counters: Arc<Counters>,
    status: watch::Sender<Status>,
    standing: Mutex<Standing>,
}

struct Status {
    /// Oldest first.
    links: Vec<Arc<Link>>,
    /// Cause and remedy, for when there is none.
    reason: String,
}

/// How long to wait for a host, and whether to wait at all.
struct Standing {
    timeout: Duration,
    /// The policy no longer has the host.
    is_retired: bool,
    strikes: u32,
    /// When the last strike was, or the last probe began.
    latest: Instant,
}

impl Host {
    pub fn new(name: &str, key: PublicKey, replica: Option<usize>, timeout: Duration) -> Self {
        let absent = format!("{name} has not connected; start its Spry, and check the policy's addresses");
        Self {
            name: name.to_owned(),
            key,
            replica,
            dialled: Mutex::default(),
            counters: Arc::new(Counters { failures: Failures::new(name), ..Counters::default() }),
            status: watch::Sender::new(Status { links: Vec::new(), reason: absent }),
            standing: Standing { timeout, is_retired: false, strikes: 0, latest: Instant::now() }.into(),
        }
    }

    /// A host that the policy had under an earlier Spry.
    pub fn former(name: &str, key: PublicKey) -> Self {
        let host = Self::new(name, key, None, Duration::ZERO);
        host.retire();
        host
    }

    pub fn timeout(&self) -> Duration {
        self.standing.locked().timeout
    }

    pub fn is_given_up(&self) -> bool {
        self.standing.locked().strikes >= STRIKES
    }

    pub fn is_retired(&self) -> bool {
        self.standing.locked().is_retired
    }

    /// Ends the link, so that the next is made under the new policy. The slots stay.
    pub fn renew(&self, timeout: Duration) {
        self.standing.locked().timeout = timeout;
        self.links().iter().for_each(|link| link.close("the policy has changed"));
    }

    pub fn retire(&self) {
        self.links().iter().for_each(|link| link.close("the policy no longer has it"));
        let mut standing = self.standing.locked();
        (standing.is_retired, standing.strikes) = (true, STRIKES);
    }

    pub fn links(&self) -> Vec<Arc<Link>> {
        self.status.borrow().links.clone()
    }

    /// The link as things stand, or why there is none.
    pub fn link(&self) -> Result<Arc<Link>> {
        let Status { links, reason } = &*self.status.borrow();
        match links.iter().max_by_key(|link| !link.is_closed()) {
            _ if self.is_retired() => bail!("the policy no longer has {}; go on without it", self.name),
            Some(link) if link.is_closed() => bail!(link.loss()),
            Some(link) => Ok(link.clone()),
            None => bail!("{reason}"),
        }
    }

    /// The link, after a wait if there is none. A caller that cannot go on without it may `insist`.
    pub async fn await_link(&self, insist: bool) -> Result<Arc<Link>> {
        if self.link().is_err() && (insist || !self.is_given_up()) {
            let limit = if insist { self.timeout() } else { self.timeout().min(MAX_WAIT) };
            let is_up = |status: &Status| status.links.iter().any(|link| !link.is_closed());
            if timeout(limit, self.status.subscribe().wait_for(is_up)).await.is_err() {
                self.strike();
            }
        }
        self.link()
    }

    /// Fails if visits have been timing out, unless it is time for another to try.
    pub fn probe(&self) -> Result<()> {
        let Standing { timeout, strikes, latest, .. } = &mut *self.standing.locked();
        if *strikes >= STRIKES {
            ensure!(
                latest.elapsed() >= *timeout,
                "{} has timed out repeatedly; ask its owner why",
                self.name
            );
            *latest = Instant::now();
        }
        Ok(())
    }

    pub fn strike(&self) {
        let Standing { strikes, latest, .. } = &mut *self.standing.locked();
        (*strikes, *latest) = (strikes.saturating_add(1), Instant::now());
    }

    pub fn answered(&self) {
        self.standing.locked().strikes = 0;
    }

    /// Beyond `most` links, the oldest goes: its other end may have died without a word.
    pub fn connected(&self, link: &Arc<Link>, most: usize) {
        self.status.send_modify(|Status { links, .. }| {
            links.push(link.clone());
            let why = if most == 1 { "it connected anew" } else { "more have connected than its `replicas`" };
            links.drain(..links.len().saturating_sub(most)).for_each(|old| old.close(why));
        });
        self.answered();
        self.counters.links.add();
        self.counters.failures.succeeded();
        tracing::info!("connected to {}", self.name);
    }

    pub fn disconnected(&self, link: &Arc<Link>) {
        let reason = link.loss();
        tracing::warn!("{reason}");
        self.status.send_modify(|status| {
            status.links.retain(|other| !Arc::ptr_eq(other, link));
            status.reason = reason;
        });
    }

    /// Notes why an attempt failed. It never disturbs a working link: anyone can claim a peer's name.
    pub fn failed(&self, reason: String) {
        self.status.send_if_modified(|status| {
            let is_news = status.links.is_empty() && status.reason != reason;
            if is_news {
                tracing::warn!("{reason}");
                status.reason = reason;
            }
            is_news
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_host_is_given_up_after_two_waits_and_probed_once_in_each_timeout() {
        let host = Host::new("shop", PublicKey([1; 32]), None, Duration::from_millis(1));
        for _ in 0..STRIKES {
            assert!(!host.is_given_up());
            assert!(host.await_link(false).await.is_err());
        }
        assert!(host.is_given_up());
        host.renew(Duration::from_secs(3600));
        assert!(host.probe().is_err());
        host.renew(Duration::ZERO);
        assert!(host.probe().is_ok());
        host.answered();
        assert!(!host.is_given_up());
    }
}
