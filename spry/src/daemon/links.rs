//! Finding peers' hosts and keeping a link to each.
//!
//! Every link has one of home's hosts at one end. It dials a host that has an address, and any other host
//! dials it. Whoever dials keeps trying, so the order of starting does not matter.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use channel::{Channel, SecretKey, Stream};
use policy::Policy;
use spry_common::{Locked, Rules};
use tokio::net::{TcpListener, TcpStream, UnixStream, lookup_host};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, timeout};

use super::agreement;
use super::role::Role;
use crate::domain::Domain;
use crate::owner::Dispatcher;
use crate::peers::{self, Host, Link, Peers};
use crate::tasks::{accepted, failure};

/// The limit for connecting, for the handshake, and for the hellos.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// How many callers may be connected before they have proved a key.
const MAX_UNAUTHENTICATED: usize = 128;

/// The outcome of a handshake.
type Opened<S> = Result<Channel<S>, channel::Error>;

/// Links two domains that live in this process.
pub fn pair(home: &Role, visited: &Role) -> io::Result<()> {
    let (near, far) = UnixStream::pair()?;
    let (role, host) = (home.clone(), home.domain().peers()[&visited.domain().name][0].clone());
    tokio::spawn(async move {
        let domain = role.domain();
        let opened = channel::initiate(near, &domain.key(), &domain.name, host.key).await;
        serve(&role, &domain.rules.get(), &host, opened).await;
    });
    let (role, host) = (visited.clone(), visited.domain().peers()[&home.domain().name][0].clone());
    tokio::spawn(async move {
        let domain = role.domain();
        let opened = channel::respond(far, &domain.key(), |_| Some(host.key)).await;
        serve(&role, &domain.rules.get(), &host, opened).await;
    });
    Ok(())
}

/// Dials a host whenever the policy says to, for as long as it has the host.
pub async fn dial(role: Role, host: Arc<Host>) {
    let domain = role.domain();
    let (mut pause, mut reloads) = (FIRST_PAUSE, domain.rules.subscribe());
    while !host.is_retired() {
        let (rules, key) = (reloads.borrow_and_update().clone(), domain.key());
        let Some(address) = peers::dial_address(&rules, &key, &host) else {
            let _ = reloads.changed().await;
            continue;
        };
        let claim = format!("{} {}", domain.name, key.public());
        // A name is looked up anew each time.
        let attempt = async {
            let stream = connect(domain, &host, &address).await?;
            stream.set_nodelay(true)?;
            io::Result::Ok(channel::initiate(stream, &key, &claim, host.key).await)
        };
        match timeout(CONNECT_TIMEOUT, attempt).await.unwrap_or_else(|elapsed| Err(elapsed.into())) {
            Ok(opened) => {
                let start = Instant::now();
                serve(&role, &rules, &host, opened).await;
                if start.elapsed() > LONGEST_PAUSE {
                    pause = FIRST_PAUSE;
                }
            }
            Err(error) => host.failed(format!(
                "cannot reach {} at {address}: {error}; start its Spry, or correct the policy's address",
                host.name
            )),
        }
        host.dialled.locked().take();
        sleep(pause).await;
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

/// Each replica takes one of the name's addresses that no other is using. It picks at random, which spreads the load.
async fn connect(domain: &Domain, host: &Host, name: &str) -> io::Result<TcpStream> {
    if host.replica.is_none() {
        return TcpStream::connect(name).await;
    }
    let (addresses, peers, random) = (lookup_host(name).await?, domain.peers(), RandomState::new());
    let taken =
        Vec::from_iter(peers.get(&host.name).into_iter().flatten().filter_map(|it| *it.dialled.locked()));
    let free = addresses.filter(|it| !taken.contains(it)).min_by_key(|it| random.hash_one(it));
    let address = free.ok_or_else(|| io::Error::other("that name has fewer addresses than `replicas`"))?;
    host.dialled.locked().replace(address);
    TcpStream::connect(address).await
}

pub async fn listen(role: Role, listener: TcpListener) {
    let (domain, handshakes) = (role.domain(), Arc::new(Semaphore::new(MAX_UNAUTHENTICATED)));
    while let Ok(permit) = handshakes.clone().acquire_owned().await {
        let (stream, _) = accepted(|| listener.accept()).await;
        let (role, rules, own, peers) = (role.clone(), domain.rules.get(), domain.key(), domain.peers());
        tokio::spawn(async move {
            let Ok(()) = stream.set_nodelay(true) else { return };
            let mut claimed = None;
            let pinned = |claim: &str| {
                let (name, key) = claim.split_once(' ')?;
                // Any of the domain's hosts will do for saying that the key is wrong.
                let hosts =
                    peers.get(name)?.iter().filter(|host| peers::dial_address(&rules, &own, host).is_none());
                claimed = hosts.max_by_key(|host| host.key.to_string() == key);
                claimed.map(|host| host.key)
            };
            let opened = timeout(CONNECT_TIMEOUT, channel::respond(stream, &own, pinned)).await;
            drop(permit);
            if let (Some(host), Ok(opened)) = (claimed, opened) {
                serve(&role, &rules, host, opened).await;
            }
        });
    }
}

/// Runs a link over the outcome of a handshake that began under `rules`, until it fails.
async fn serve<S: Stream>(role: &Role, rules: &Arc<Rules>, host: &Host, opened: Opened<S>) {
    let domain = role.domain();
    let channel = match agree(role, rules, host, opened).await {
        Ok(channel) if Arc::ptr_eq(rules, &domain.rules.get()) => channel,
        // Whoever dialled tries again, under the new policy.
        Ok(_) => return,
        Err(error) => return host.failed(failure(&error).message),
    };
    let (link, driver) = Link::new(host, channel);
    host.connected(&link, if domain.is_home() { 1 } else { rules.policy.domains[&domain.home].replicas });
    match role {
        Role::Home(home) => home.serve_link(&link, driver).await,
        Role::Owner(owner) => match Dispatcher::new(owner.clone(), link.clone()) {
            Ok(mut dispatcher) => driver.run(domain.capture.as_ref(), |it| dispatcher.deliver(it)).await,
            Err(error) => link.close(&format!("{error:#}")),
        },
    }
    host.disconnected(&link);
}

async fn agree<S: Stream>(role: &Role, rules: &Rules, host: &Host, opened: Opened<S>) -> Result<Channel<S>> {
    let domain = role.domain();
    let (peer, own) = (&host.name, &domain.name);
    let mut channel = opened.map_err(|error| match error {
        channel::Error::WrongKey(key) => anyhow!(
            "wrong key for {peer}: it has {key}, which is not the one in {own}'s policy; \
             check with its owner, and correct the policy"
        ),
        channel::Error::Rejected => anyhow!(
            "{peer} does not accept {own}'s key; its policy must give {own} the key {}",
            domain.key().public()
        ),
        error => anyhow!("no handshake with {peer}: {error}; check that the address is its Spry's"),
    })?;
    let hellos = timeout(CONNECT_TIMEOUT, agreement::reach(domain, &rules.policy, host, &mut channel)).await;
    hellos.unwrap_or_else(|_| bail!("{peer} did not say hello; check that its Spry is running"))?;
    Ok(channel)
}

/// Brings the links into line with the domain's rules, which have just replaced `old`.
pub fn change(role: &Role, old: &Rules, key: SecretKey) {
    let domain = role.domain();
    let (before, old_key, new) = (domain.peers(), domain.key(), domain.rules.get());
    domain.replace_roster(key, peers::of(&new.policy, &domain.name, &before));
    let (after, key) = (domain.peers(), domain.key());
    let has = |peers: &Peers, host| peers.values().flatten().any(|other| Arc::ptr_eq(other, host));
    for host in before.values().flatten() {
        // What a link takes from the policy when it is made. If none of it changes, the link stays.
        let link_parameters = |rules: &Rules, key: &SecretKey| {
            let Policy { domains, cpu, .. } = &rules.policy;
            let ours =
                (key.public(), cpu.clone().filter(|_| domain.is_home()), domains[&domain.name].twins.most);
            let theirs = (peers::dial_address(rules, key, host), domains[&host.name].timeout);
            (ours, theirs, rules.policy.terms(&domain.name, &host.name))
        };
        if !has(&after, host) {
            host.retire();
        } else if link_parameters(old, &old_key) != link_parameters(&new, &key) {
            host.renew(new.policy.domains[&host.name].timeout);
        }
    }
    for host in after.values().flatten().filter(|host| !has(&before, host)) {
        tokio::spawn(dial(role.clone(), host.clone()));
    }
}
