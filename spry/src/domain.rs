//! What all of one domain's tasks share.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use channel::{PublicKey, SecretKey};
use policy::Policy;
use tempfile::TempDir;
use tokio::sync::watch;
use tokio::time::timeout;
use wire::local::{Failure, Hello, Welcome};

use crate::controls::Controls;
use crate::home::{Claims, Hashes, Ledger, Notices, Placeholders, Slots, StandIns, Users};
use crate::peers::{self, Capture, Peers};
use crate::resources::{Handles, Resources, Who};
use crate::root::Root;
use crate::rules::Current;
use crate::state;
use crate::visitor::{Store, Trace, Vault};

/// The longest that one step of planting may take: a dump, a restore, or the wait for a piece.
pub const STEP: Duration = Duration::from_secs(60);

pub struct Domain {
    pub name: String,
    /// The name of the policy's home.
    pub home: String,
    pub rules: Arc<Current>,
    pub controls: Arc<Controls>,
    pub root: Root,
    /// Its own key, and whom it meets. Both change with the rules.
    roster: watch::Sender<(Arc<SecretKey>, Arc<Peers>)>,
    pub users: Arc<Users>,
    pub capture: Option<Capture>,
    pub trace: OnceLock<Trace>,
    /// Has one receiver for each process at home.
    pub living: watch::Sender<()>,
    pub ledger: Arc<Ledger>,
    pub slots: Slots,
    pub notices: Notices,
    pub vault: PathBuf,
    pub hashes: Hashes,
    pub store: Arc<Store>,
    pub placeholders: Arc<Placeholders>,
    pub claims: Claims,
    pub stand_ins: StandIns,
    /// At home, its own resources that are open. A visitor's are its link's.
    pub handles: Arc<Handles>,
    pub resources: Resources,
    work: PathBuf,
}

impl Domain {
    pub fn new(
        policy: &Policy,
        name: &str,
        key: SecretKey,
        root: Root,
        dir: &Path,
        capture: Option<Capture>,
    ) -> Result<Arc<Self>> {
        let (work, vault) = (dir.join(state::WORK), dir.join(state::VAULT));
        let files = work.join("files");
        state::make_private(&files).with_context(|| format!("cannot make {}", files.display()))?;
        let peers = peers::of(policy, name, &Peers::new());
        Vault::prune(&vault, peers.values().flatten().map(|host| host.key));
        let rules = Arc::new(Current::new(policy, name));
        let controls = Arc::new(Controls::new(rules.clone(), dir.join(state::AUDIT), key.clone()));
        let placeholders = Placeholders::new()?;
        let listener = placeholders.clone();
        let handles = Handles::new(move |ready| listener.announce(None, ready))?;
        Ok(Arc::new(Self {
            name: name.to_owned(),
            home: policy.home.clone(),
            roster: watch::Sender::new((Arc::new(key), Arc::new(peers))),
            capture,
            trace: OnceLock::new(),
            living: watch::Sender::default(),
            ledger: Ledger::open(dir.join(state::LEDGER))?,
            slots: Slots::default(),
            notices: Notices::default(),
            vault,
            hashes: Hashes::default(),
            store: Store::start(files),
            placeholders,
            claims: Claims::default(),
            stand_ins: StandIns::default(),
            handles,
            resources: Resources::new(rules.clone(), controls.clone(), root.calls()?),
            controls,
            users: Users::new(root.user),
            rules,
            root,
            work,
        }))
    }

    pub fn is_home(&self) -> bool {
        self.name == self.home
    }

    /// Its own entry in the policy.
    pub fn settings(&self) -> policy::Domain {
        self.rules.get().policy.domains[&self.name].clone()
    }

    /// A process of its own.
    pub fn who(&self) -> Who {
        Who { host: self.key().public().0.into(), ..Who::default() }
    }

    pub fn key(&self) -> Arc<SecretKey> {
        self.roster.borrow().0.clone()
    }

    pub fn peers(&self) -> Arc<Peers> {
        self.roster.borrow().1.clone()
    }

    pub fn replace_roster(&self, key: SecretKey, peers: Peers) {
        self.roster.send_replace((Arc::new(key), Arc::new(peers)));
    }

    /// For parcels.
    pub fn key_of(&self, other: &str) -> Result<PublicKey> {
        (self.rules.get().policy.domains.get(other).and_then(|other| other.hosts[0].key.map(PublicKey)))
            .with_context(|| format!("{}'s policy has no key for {other}; add that domain to it", self.name))
    }

    pub fn welcome(&self, hello: Hello) -> Result<Welcome> {
        ensure!(
            hello.version == wire::VERSION,
            "spin speaks protocol version {} and {}'s Spry speaks {}; install the same release of both",
            hello.version,
            self.name,
            wire::VERSION
        );
        let view = self.rules.get().named.to_json();
        Ok(Welcome { domain: self.name.clone(), view, tracing: self.trace.get().is_some() })
    }

    /// Why Spry cannot keep its state just now, if it cannot.
    pub fn state_error(&self) -> Option<String> {
        let lasting =
            if self.is_home() { vec![self.ledger.dir().to_owned()] } else { Vault::parts(&self.vault) };
        lasting
            .iter()
            .filter(|dir| dir.exists())
            .chain([&self.work])
            .find_map(|dir| state::fault(dir))
            .or_else(|| self.notices.stray())
    }

    /// A new private directory, which goes when it is dropped.
    pub fn twin_dir(&self) -> Result<TempDir> {
        (tempfile::Builder::new()
            .prefix("twin-")
            .permissions(Permissions::from_mode(0o700))
            .tempdir_in(&self.work))
        .with_context(|| format!("cannot make a directory in {}", self.work.display()))
    }
}

/// Does one step of planting off the event loop. A result that comes too late is dropped.
pub async fn blocking<T: Send + 'static>(
    step: &str,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    match timeout(STEP, tokio::task::spawn_blocking(work)).await {
        Ok(result) => result?,
        Err(_) => Err(anyhow!("{step} took over {} seconds; check the host's load", STEP.as_secs())),
    }
}

/// An error and its causes, as one line.
pub fn failure(error: &anyhow::Error) -> Failure {
    Failure { message: format!("{error:#}").replace(char::is_control, " ") }
}
