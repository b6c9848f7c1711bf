//! Home's references to places in peers' vaults.
//!
//! A visit reads the snapshot in one *slot* and leaves the next in another, so a visit that is lost costs
//! nothing. A process takes turns with two slots. A child shares its parent's, and a slot that is shared is
//! never written. When the last reference goes, the peer is told to empty the slot; and since that message may
//! be lost, each new link begins with the list of those that are held.
//!
//! A slot belongs to a host's key, whether or not the policy has that key just now. So a key that is mistyped
//! and then put back costs nothing.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};
use std::time::SystemTime;

use channel::PublicKey;
use spry_common::Locked;
use wire::peer::Keep;
use wire::peer::envelope::Kind;

use super::Home;

/// A host's key, and a slot's number there.
type Place = ([u8; 32], u64);

/// The slots that are held, at all hosts.
#[derive(Default)]
pub struct Slots(Mutex<BTreeMap<Place, Weak<Slot>>>);

pub struct Slot {
    home: Arc<Home>,
    pub host: PublicKey,
    pub number: u64,
}

impl Slots {
    pub fn held(&self, host: PublicKey) -> Keep {
        let all = self.0.locked();
        Keep { slots: all.range((host.0, 0)..=(host.0, u64::MAX)).map(|(&(_, number), _)| number).collect() }
    }
}

impl Slot {
    pub fn hold(home: &Arc<Home>, host: PublicKey, number: u64) -> Arc<Self> {
        let mut all = home.slots.0.locked();
        let slot = all.get(&(host.0, number)).and_then(Weak::upgrade);
        let slot = slot.unwrap_or_else(|| Arc::new(Self { home: home.clone(), host, number }));
        all.insert((host.0, number), Arc::downgrade(&slot));
        slot
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.home.slots.0.locked().remove(&(self.host.0, self.number));
        let peers = self.home.domain.peers();
        for link in peers.values().flatten().filter(|host| host.key == self.host).flat_map(|host| host.link())
        {
            link.send(0, Kind::Discard(self.number));
        }
    }
}

/// A number that this host has never given out, before a restart either: it starts from the time of day.
pub fn serial() -> u64 {
    static LATEST: AtomicU64 = AtomicU64::new(0);
    if LATEST.load(Relaxed) == 0 {
        LATEST.store(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64, Relaxed);
    }
    LATEST.fetch_add(1, Relaxed)
}
