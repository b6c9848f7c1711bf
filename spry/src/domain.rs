//! The state that a domain has whether it is home or an owner. Each of those roles keeps the rest.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, ensure};
use channel::SecretKey;
use policy::Policy;
use spry_common::{Current, Who};
use tokio::sync::watch;
use wire::local::{Hello, Welcome};

use crate::controls::Controls;
use crate::inode_list::InodeList;
use crate::peers::{self, Capture, Peers};
use crate::resources::Resources;
use crate::root_client::Root;
use crate::state;
use crate::users::Users;

pub struct Domain {
    pub name: String,
    /// The name of the policy's home.
    pub home: String,
    pub rules: Arc<Current>,
    pub controls: Arc<Controls>,
    pub root: Root,
    /// This host's key, and its peers. Both change with the rules.
    roster: watch::Sender<(Arc<SecretKey>, Arc<Peers>)>,
    pub users: Arc<Users>,
    pub capture: Option<Capture>,
    pub resources: Resources,
    /// The state directory.
    pub dir: PathBuf,
}

impl Domain {
    /// `list_dir` is for the lists of secret files and of their values, which a trial does not keep.
    pub fn new(
        policy: &Policy,
        name: &str,
        key: SecretKey,
        root: Root,
        dir: &Path,
        list_dir: Option<&Path>,
        capture: Option<Capture>,
    ) -> Result<Arc<Self>> {
        state::ensure_private(&dir.join(state::FILES))?;
        let peers = peers::of(policy, name, &Peers::new());
        let rules = Arc::new(Current::new(policy, name));
        let controls = Arc::new(Controls::new(rules.clone(), dir.join(state::AUDIT), key.clone()));
        let keep = |list_dir| InodeList::keep(list_dir, (name == policy.home).then_some(dir), key.clone());
        let calls = root.calls(list_dir.map(keep).transpose()?)?;
        Ok(Arc::new(Self {
            name: name.to_owned(),
            home: policy.home.clone(),
            roster: watch::Sender::new((Arc::new(key), Arc::new(peers))),
            capture,
            resources: Resources::new(rules.clone(), controls.clone(), calls),
            controls,
            users: Users::new(root.user),
            rules,
            root,
            dir: dir.to_owned(),
        }))
    }

    /// The directory of the vault. It is looked after even at home, which may once have been an owner.
    pub fn vault(&self) -> PathBuf {
        self.dir.join(state::VAULT)
    }

    pub fn is_home(&self) -> bool {
        self.name == self.home
    }

    /// Its own entry in the policy.
    pub fn settings(&self) -> policy::Domain {
        self.rules.get().policy.domains[&self.name].clone()
    }

    /// Who a call is from, for a process that runs on this host.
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

    pub fn welcome(&self, hello: Hello) -> Result<Welcome> {
        ensure!(
            hello.version == wire::VERSION,
            "spin speaks protocol version {} and {}'s Spry speaks {}; install the same release of both",
            hello.version,
            self.name,
            wire::VERSION
        );
        let view = self.rules.get().named.to_json();
        Ok(Welcome { domain: self.name.clone(), view, tracing: false })
    }
}
