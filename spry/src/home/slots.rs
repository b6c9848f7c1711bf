//! Home's references to places in peers' vaults.
//!
//! A visit reads the snapshot in one *slot* and leaves the next in another, so a visit that is lost costs
//! nothing. A process takes turns with two slots. A child shares its parent's, and a slot that is shared is
//! never written. When the last reference goes, the peer is told to empty the slot; and since that message may
//! be lost, each new link begins with the list of those that are held.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::SystemTime;

use wire::peer::{Keep, envelope::Kind};

use crate::peers::Host;

/// The slots that are held at one host.
#[derive(Default)]
pub struct Slots(Mutex<BTreeMap<u64, Weak<Slot>>>);

pub struct Slot {
    pub host: Arc<Host>,
    pub number: u64,
}

impl Slots {
    pub fn held(&self) -> Keep {
        Keep { slots: self.all().keys().copied().collect() }
    }

    fn all(&self) -> MutexGuard<'_, BTreeMap<u64, Weak<Slot>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Slot {
    pub fn hold(host: &Arc<Host>, number: u64) -> Arc<Self> {
        let mut all = host.slots.all();
        let slot = all.get(&number).and_then(Weak::upgrade);
        let slot = slot.unwrap_or_else(|| Arc::new(Self { host: host.clone(), number }));
        all.insert(number, Arc::downgrade(&slot));
        slot
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.host.slots.all().remove(&self.number);
        if let Ok(link) = self.host.link() {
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
