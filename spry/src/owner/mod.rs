//! An owner's role: taking the calls and the visiting processes that come from home.

mod code;
mod effects;
mod mailbox;
mod plant;
mod pool;
mod revocation;
mod store;
mod twin;
mod vault;
mod visit;
mod watchdog;

use std::fs::{File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;

use anyhow::{Context, Result};
use channel::PublicKey;
use spry_common::Who;
use tempfile::TempDir;
use wire::local::Reply;

pub use self::code::{Code, is_elf};
pub use self::mailbox::Dispatcher;
use self::pool::Pool;
pub use self::revocation::enforce as enforce_revocations;
use self::store::Store;
use self::twin::Twin;
pub use self::vault::Vault;
use crate::domain::Domain;
use crate::peers::Link;
use crate::resources::Handles;
use crate::state;

/// The owner's trace, which has the lines that its twins write of themselves.
pub struct Trace(pub File);

pub struct Owner {
    pub domain: Arc<Domain>,
    store: Arc<Store>,
    trace: Option<Trace>,
}

impl Owner {
    pub fn new(domain: Arc<Domain>, trace: Option<Trace>) -> Arc<Self> {
        Arc::new(Self { store: Store::start(domain.dir.join(state::FILES)), domain, trace })
    }

    /// A new private directory, which goes when it is dropped.
    fn twin_dir(&self) -> Result<TempDir> {
        let work = self.domain.dir.join(state::WORK);
        let private = Permissions::from_mode(0o700);
        let made = tempfile::Builder::new().prefix("twin-").permissions(private).tempdir_in(&work);
        made.with_context(|| format!("cannot make a directory in {}", work.display()))
    }

    /// Another domain's public key, for sealing and opening parcels.
    fn key_of(&self, other: &str) -> Result<PublicKey> {
        let (rules, own) = (self.domain.rules.get(), &self.domain.name);
        let key = rules.policy.domains.get(other).and_then(|other| other.hosts[0].key.map(PublicKey));
        key.with_context(|| format!("{own}'s policy has no key for {other}; add that domain to it"))
    }
}

/// What all the twins and calls on one link share.
struct Session {
    domain: Arc<Domain>,
    owner: Arc<Owner>,
    link: Arc<Link>,
    handles: Arc<Handles>,
    vault: Vault,
    pool: Pool,
}

impl Session {
    fn who(&self) -> Who {
        Who { host: self.link.key.0.into(), ..Who::default() }
    }

    /// Counts a reply that is a refusal.
    fn noting_refusal(&self, reply: Reply) -> Reply {
        if !reply.refusal.is_empty() {
            self.link.counters.failures.record(&reply.refusal);
        }
        reply
    }

    fn who_is(&self, twin: &Twin) -> Who {
        Who { program: twin.clearance.code.digest().into(), ..self.who() }
    }
}
