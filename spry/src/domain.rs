//! What all of one domain's tasks share.

use std::collections::BTreeMap;
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use channel::{PublicKey, SecretKey};
use criu_glue::Criu;
use policy::Policy;
use tempfile::TempDir;
use tokio::sync::{OnceCell, watch};
use tokio::time::timeout;
use wire::local::{Call, Failure, Hello, Reply, Welcome};

use crate::home::{Claims, Hashes, Ledger, Placeholders};
use crate::peers::{self, Capture, Peers};
use crate::resources::{Handles, Resources};
use crate::state;
use crate::visitor::{Store, Trace, Vault};

/// The longest that one step of planting may take: a dump, a restore, or the wait for a piece.
pub const STEP: Duration = Duration::from_secs(60);

pub struct Domain {
    pub name: String,
    /// The name of the policy's home.
    pub home: String,
    pub cpu: Option<policy::Baseline>,
    pub key: SecretKey,
    pub policy: Policy,
    pub peers: Peers,
    pub capture: Option<Capture>,
    pub trace: OnceLock<Trace>,
    /// Has one receiver for each process at home.
    pub living: watch::Sender<()>,
    pub ledger: Arc<Ledger>,
    pub vault: PathBuf,
    pub hashes: Hashes,
    pub store: Arc<Store>,
    pub placeholders: Arc<Placeholders>,
    pub claims: Claims,
    /// At home, its own resources that are open. A visitor's are its link's.
    pub handles: Arc<Handles>,
    /// Every domain's, for parcels.
    keys: BTreeMap<String, PublicKey>,
    view: String,
    pub resources: Resources,
    work: PathBuf,
}

impl Domain {
    pub fn new(
        policy: &Policy,
        name: &str,
        key: SecretKey,
        dir: &Path,
        capture: Option<Capture>,
    ) -> Result<Arc<Self>> {
        let (work, vault) = (dir.join(state::WORK), dir.join(state::VAULT));
        let files = work.join("files");
        state::make_private(&files).with_context(|| format!("cannot make {}", files.display()))?;
        let peers = peers::of(policy, name);
        Vault::prune(&vault, peers.values().flatten().map(|host| host.key));
        let view = Arc::new(policy.view(name));
        let placeholders = Placeholders::new()?;
        let listener = placeholders.clone();
        let handles = Handles::new(move |ready| listener.announce(None, ready))?;
        Ok(Arc::new(Self {
            name: name.to_owned(),
            home: policy.home.clone(),
            cpu: policy.cpu.clone(),
            key,
            policy: policy.clone(),
            peers,
            capture,
            trace: OnceLock::new(),
            living: watch::Sender::default(),
            ledger: Ledger::open(dir.join(state::LEDGER))?,
            vault,
            hashes: Hashes::default(),
            store: Store::start(files),
            placeholders,
            claims: Claims::default(),
            handles,
            keys: policy
                .domains
                .iter()
                .filter_map(|(name, domain)| Some((name.clone(), PublicKey(domain.hosts[0].key?))))
                .collect(),
            view: view.to_json(),
            resources: Resources::new(view),
            work,
        }))
    }

    pub fn is_home(&self) -> bool {
        self.name == self.home
    }

    /// Its own entry in the policy.
    pub fn settings(&self) -> &policy::Domain {
        &self.policy.domains[&self.name]
    }

    pub fn key_of(&self, other: &str) -> Result<PublicKey> {
        self.keys
            .get(other)
            .copied()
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
        Ok(Welcome {
            domain: self.name.clone(),
            view: self.view.clone(),
            tracing: self.trace.get().is_some(),
        })
    }

    pub async fn call(&self, handles: &Handles, call: Call) -> Reply {
        self.resources.call(handles, !self.is_home(), call).await
    }

    /// Performs a call whose reply goes to home.
    pub async fn forwarded(&self, handles: &Handles, call: Call) -> Reply {
        self.resources.forwarded(handles, call).await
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

/// Looks for CRIU when it is first needed, and again each time until it is found.
pub async fn criu() -> Result<&'static Criu> {
    static FOUND: OnceCell<Criu> = OnceCell::const_new();
    FOUND.get_or_try_init(|| blocking("checking CRIU", || Ok(Criu::find()?))).await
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
