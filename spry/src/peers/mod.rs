//! Finding peers and keeping a link to each.
//!
//! Every link has home at one end. Home dials a domain that has an address, and any other domain dials
//! home. Whoever dials keeps trying, so the order of starting does not matter. Each `Peer` holds either
//! its link or the reason why there is none, which is what a waiting process is told.

mod agreement;
mod capture;
mod link;

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use channel::{Channel, PublicKey, Stream};
use policy::Policy;
use tokio::net::{TcpListener, TcpStream, UnixStream};
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, sleep, timeout};
use wire::peer::Envelope;
use wire::peer::envelope::Kind;

pub use capture::Capture;
pub use link::Link;

use crate::domain::{Domain, failure};
use crate::log;
use crate::visitor::Visitors;

/// How long a process waits for a peer that has no link.
const PATIENCE: Duration = Duration::from_secs(3);
/// The limit for connecting, for the handshake, and for the hellos.
const OPENING: Duration = Duration::from_secs(5);
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// How many callers may be connected before they have proved a key.
const MAX_STRANGERS: usize = 128;

pub struct Peer {
    name: String,
    terms: BTreeMap<String, String>,
    status: watch::Sender<Status>,
}

enum Status {
    Up(Arc<Link>),
    /// Cause and remedy.
    Down(String),
}

impl Peer {
    pub fn new(name: &str, terms: BTreeMap<String, String>) -> Self {
        let absent = format!("{name} has not connected; start its Spry, and check the policy's addresses");
        Self { name: name.to_owned(), terms, status: watch::Sender::new(Status::Down(absent)) }
    }

    /// The link, after a short wait if there is none.
    pub async fn link(&self) -> Result<Arc<Link>> {
        let mut status = self.status.subscribe();
        drop(timeout(PATIENCE, status.wait_for(|status| matches!(status, Status::Up(_)))).await);
        match &*self.status.borrow() {
            Status::Up(link) => Ok(link.clone()),
            Status::Down(reason) => bail!("{reason}"),
        }
    }

    /// Notes why an attempt failed. It never disturbs a working link: anyone can claim a peer's name.
    fn failed(&self, error: &anyhow::Error) {
        let reason = failure(error).message;
        self.status.send_if_modified(|status| match status {
            Status::Down(old) if *old != reason => {
                log(format_args!("{reason}"));
                *old = reason;
                true
            }
            _ => false,
        });
    }

    /// Runs a link over the outcome of a handshake, until it fails.
    async fn serve<S: Stream>(&self, domain: &Arc<Domain>, opened: Result<Channel<S>, channel::Error>) {
        let channel = match self.agree(domain, opened).await {
            Ok(channel) => channel,
            Err(error) => return self.failed(&error),
        };
        let (link, driver) = Link::new(&self.name, channel);
        if let Status::Up(old) = self.status.send_replace(Status::Up(link.clone())) {
            old.close("it connected anew");
        }
        log(format_args!("connected to {}", self.name));
        let capture = domain.capture.as_ref();
        if domain.is_home() {
            let deliver = |envelope: Envelope| {
                let Some(Kind::Ready(ready)) = envelope.kind else { return link.route(envelope) };
                domain.placeholders.announce(Some(&self.name), ready);
                Ok(())
            };
            driver.run(capture, deliver).await;
            domain.placeholders.wake_cut_off();
        } else {
            match Visitors::new(domain.clone(), link.clone()) {
                Ok(mut visitors) => driver.run(capture, |envelope| visitors.deliver(envelope)).await,
                Err(error) => link.close(&format!("{error:#}")),
            }
        }
        let reason = format!("{}; check that its Spry is running", link.loss());
        log(format_args!("{reason}"));
        if matches!(&*self.status.borrow(), Status::Up(current) if !Arc::ptr_eq(current, &link)) {
            return;
        }
        self.status.send_replace(Status::Down(reason));
    }

    async fn agree<S: Stream>(
        &self,
        domain: &Domain,
        opened: Result<Channel<S>, channel::Error>,
    ) -> Result<Channel<S>> {
        let (peer, own) = (&self.name, &domain.name);
        let mut channel = opened.map_err(|error| match error {
            channel::Error::WrongKey(key) => anyhow!(
                "wrong key for {peer}: it has {key}, which is not the one in {own}'s policy; \
                 check with its owner, and correct the policy"
            ),
            channel::Error::Rejected => anyhow!(
                "{peer} does not accept {own}'s key; its policy must give {own} the key {}",
                domain.key.public()
            ),
            error => anyhow!("no handshake with {peer}: {error}; check that the address is its Spry's"),
        })?;
        let hellos = timeout(OPENING, agreement::reach(domain, self, &mut channel)).await;
        hellos.unwrap_or_else(|_| bail!("{peer} did not say hello; check that its Spry is running"))?;
        Ok(channel)
    }
}

/// Starts dialling and listening, as the policy's addresses require.
pub async fn connect(domain: &Arc<Domain>, policy: &Policy) -> Result<()> {
    let address = |name: &str| policy.domains[name].hosts[0].address.clone();
    let mut callers = BTreeMap::new();
    for (name, peer) in &domain.peers {
        let key = PublicKey(policy.domains[name].hosts[0].key.with_context(|| format!("{name} has no key"))?);
        let visited = if domain.is_home() { name } else { &domain.name };
        let home_dials = address(visited).is_some();
        if home_dials == domain.is_home() {
            let address = address(name).with_context(|| no_address(&domain.home, visited))?;
            tokio::spawn(dial(domain.clone(), peer.clone(), address, key));
        } else {
            callers.insert(name.clone(), key);
        }
    }
    if let Some(caller) = callers.keys().next() {
        let address = address(&domain.name).with_context(|| no_address(&domain.name, caller))?;
        let listener = TcpListener::bind(&address).await.with_context(|| {
            format!("cannot listen at {address}; the policy must give {} a free address here", domain.name)
        })?;
        tokio::spawn(listen(domain.clone(), listener, Arc::new(callers)));
    }
    Ok(())
}

fn no_address(one: &str, other: &str) -> String {
    format!("neither {one} nor {other} has an address; give one of them an address in the policy")
}

/// Links two domains that live in this process.
pub fn pair(home: &Arc<Domain>, visited: &Arc<Domain>) -> io::Result<()> {
    let (near, far) = UnixStream::pair()?;
    let (domain, peer, key) = (home.clone(), home.peers[&visited.name].clone(), visited.key.public());
    tokio::spawn(async move {
        peer.serve(&domain, channel::initiate(near, &domain.key, &domain.name, key).await).await;
    });
    let (domain, peer, key) = (visited.clone(), visited.peers[&home.name].clone(), home.key.public());
    tokio::spawn(async move {
        peer.serve(&domain, channel::respond(far, &domain.key, |_| Some(key)).await).await;
    });
    Ok(())
}

async fn dial(domain: Arc<Domain>, peer: Arc<Peer>, address: String, key: PublicKey) {
    let mut pause = FIRST_PAUSE;
    loop {
        let attempt = async {
            let stream = TcpStream::connect(&address).await?;
            stream.set_nodelay(true)?;
            io::Result::Ok(channel::initiate(stream, &domain.key, &domain.name, key).await)
        };
        match timeout(OPENING, attempt).await.unwrap_or_else(|elapsed| Err(elapsed.into())) {
            Ok(opened) => {
                let start = Instant::now();
                peer.serve(&domain, opened).await;
                if start.elapsed() > LONGEST_PAUSE {
                    pause = FIRST_PAUSE;
                }
            }
            Err(error) => peer.failed(&anyhow!(
                "cannot reach {} at {address}: {error}; start its Spry, or correct the policy's address",
                peer.name
            )),
        }
        sleep(pause).await;
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

async fn listen(domain: Arc<Domain>, listener: TcpListener, callers: Arc<BTreeMap<String, PublicKey>>) {
    let strangers = Arc::new(Semaphore::new(MAX_STRANGERS));
    while let Ok(stranger) = strangers.clone().acquire_owned().await {
        let accepted = listener.accept().await;
        let stream = match accepted.and_then(|(stream, _)| stream.set_nodelay(true).map(|()| stream)) {
            Ok(stream) => stream,
            Err(error) => {
                accept_failed(error).await;
                continue;
            }
        };
        let (domain, callers) = (domain.clone(), callers.clone());
        tokio::spawn(async move {
            let mut claimed = None;
            let pinned = |name: &str| {
                let key = *callers.get(name)?;
                claimed = domain.peers.get(name);
                Some(key)
            };
            let opened = timeout(OPENING, channel::respond(stream, &domain.key, pinned)).await;
            drop(stranger);
            if let (Some(peer), Ok(opened)) = (claimed, opened) {
                peer.serve(&domain, opened).await;
            }
        });
    }
}

/// Accepting fails when descriptors or memory run out, and would fail again at once.
pub async fn accept_failed(error: io::Error) {
    log(format_args!("cannot accept a connection: {error}"));
    sleep(LONGEST_PAUSE).await;
}
