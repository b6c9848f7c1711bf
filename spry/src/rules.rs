//! The policy in force. The main process and the root process each have one copy, in a [`Current`].

use std::sync::Arc;

use policy::{Policy, View};
use tokio::sync::watch;

/// The policy as one domain applies it.
pub struct Rules {
    pub policy: Policy,
    /// With files as programs name them.
    pub named: View,
    /// With files as this host names them, which differs where a rule has `at`.
    pub on_host: View,
}

/// Whoever uses the rules takes them afresh for each request.
pub struct Current(watch::Sender<Arc<Rules>>);

impl Current {
    pub fn new(policy: &Policy, domain: &str) -> Self {
        let named = policy.view(domain);
        Self(watch::Sender::new(Arc::new(Rules { policy: policy.clone(), on_host: named.on_host(), named })))
    }

    pub fn get(&self) -> Arc<Rules> {
        self.0.borrow().clone()
    }

    /// Hears of each reload from now on.
    pub fn subscribe(&self) -> watch::Receiver<Arc<Rules>> {
        self.0.subscribe()
    }
}
