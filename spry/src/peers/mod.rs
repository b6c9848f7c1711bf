//! Finding peers' hosts and keeping a link to each.
//!
//! Every link has one of home's hosts at one end. It dials a host that has an address, and any other host
//! dials it. Whoever dials keeps trying, so the order of starting does not matter.

mod agreement;
mod capture;
mod counters;
mod cpu;
mod failures;
mod host;
mod link;
mod roster;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use channel::{Channel, Stream};
use tokio::net::{TcpListener, TcpStream, UnixStream};
use tokio::sync::Semaphore;
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep, timeout};
use wire::peer::Envelope;
use wire::peer::envelope::Kind;

pub use capture::Capture;
pub use counters::{Census, Counters, Latest, Tally};
pub use cpu::features as cpu_features;
pub use host::Host;
pub use link::Link;
pub use roster::{Peers, address, change, door, of};

use crate::domain::{Domain, failure};
use crate::log;
use crate::rules::Rules;
use crate::visitor::Visitors;

/// The limit for connecting, for the handshake, and for the hellos.
const OPENING: Duration = Duration::from_secs(5);
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// How many callers may be connected before they have proved a key.
const MAX_STRANGERS: usize = 128;

/// Links two domains that live in this process.
pub fn pair(home: &Arc<Domain>, visited: &Arc<Domain>) -> io::Result<()> {
    let (near, far) = UnixStream::pair()?;
    let (domain, host) = (home.clone(), home.peers()[&visited.name][0].clone());
    tokio::spawn(async move {
        let opened = channel::initiate(near, &domain.key(), &domain.name, host.key).await;
        serve(&domain, &domain.rules.get(), &host, opened).await;
    });
    let (domain, host) = (visited.clone(), visited.peers()[&home.name][0].clone());
    tokio::spawn(async move {
        let opened = channel::respond(far, &domain.key(), |_| Some(host.key)).await;
        serve(&domain, &domain.rules.get(), &host, opened).await;
    });
    Ok(())
}

/// Dials a host whenever the policy says to, for as long as it has the host.
pub fn dial(domain: &Arc<Domain>, host: &Arc<Host>) {
    tokio::spawn(keep_dialling(domain.clone(), host.clone()));
}

async fn keep_dialling(domain: Arc<Domain>, host: Arc<Host>) {
    let (mut pause, mut reloads) = (FIRST_PAUSE, domain.rules.subscribe());
    while !host.is_retired() {
        let (rules, key) = (reloads.borrow_and_update().clone(), domain.key());
        let Some(address) = roster::number(&rules, &key, &host) else {
            let _ = reloads.changed().await;
            continue;
        };
        let claim = format!("{} {}", domain.name, key.public());
        // A name is looked up anew each time.
        let attempt = async {
            let stream = TcpStream::connect(&address).await?;
            stream.set_nodelay(true)?;
            io::Result::Ok(channel::initiate(stream, &key, &claim, host.key).await)
        };
        match timeout(OPENING, attempt).await.unwrap_or_else(|elapsed| Err(elapsed.into())) {
            Ok(opened) => {
                let start = Instant::now();
                serve(&domain, &rules, &host, opened).await;
                if start.elapsed() > LONGEST_PAUSE {
                    pause = FIRST_PAUSE;
                }
            }
            Err(error) => host.failed(format!(
                "cannot reach {} at {address}: {error}; start its Spry, or correct the policy's address",
                host.name
            )),
        }
        sleep(pause).await;
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

pub fn listen(domain: &Arc<Domain>, listener: TcpListener) -> AbortHandle {
    tokio::spawn(keep_listening(domain.clone(), listener)).abort_handle()
}

async fn keep_listening(domain: Arc<Domain>, listener: TcpListener) {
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
        let (domain, rules, own, peers) = (domain.clone(), domain.rules.get(), domain.key(), domain.peers());
        tokio::spawn(async move {
            let mut claimed = None;
            let pinned = |claim: &str| {
                let (name, key) = claim.split_once(' ')?;
                // Any of the domain's hosts will do for saying that the key is wrong.
                let hosts =
                    peers.get(name)?.iter().filter(|host| roster::number(&rules, &own, host).is_none());
                claimed = hosts.max_by_key(|host| host.key.to_string() == key);
                claimed.map(|host| host.key)
            };
            let opened = timeout(OPENING, channel::respond(stream, &own, pinned)).await;
            drop(stranger);
            if let (Some(host), Ok(opened)) = (claimed, opened) {
                serve(&domain, &rules, host, opened).await;
            }
        });
    }
}

/// Accepting fails when descriptors or memory run out, and would fail again at once.
pub async fn accept_failed(error: io::Error) {
    log(format_args!("cannot accept a connection: {error}"));
    sleep(LONGEST_PAUSE).await;
}

/// Runs a link over the outcome of a handshake that began under `rules`, until it fails.
async fn serve<S: Stream>(
    domain: &Arc<Domain>,
    rules: &Arc<Rules>,
    host: &Host,
    opened: Result<Channel<S>, channel::Error>,
) {
    let channel = match agree(domain, rules, host, opened).await {
        Ok(channel) if Arc::ptr_eq(rules, &domain.rules.get()) => channel,
        // Whoever dialled tries again, under the new policy.
        Ok(_) => return,
        Err(error) => return host.failed(failure(&error).message),
    };
    let (link, driver) = Link::new(host, channel);
    host.connected(&link);
    let capture = domain.capture.as_ref();
    if domain.is_home() {
        link.send(0, Kind::Keep(domain.slots.held(host.key)));
        let deliver = |envelope: Envelope| {
            let Some(Kind::Ready(ready)) = envelope.kind else { return link.route(envelope) };
            domain.placeholders.announce(Some(&host.name), ready);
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
    host.disconnected(&link);
}

async fn agree<S: Stream>(
    domain: &Domain,
    rules: &Rules,
    host: &Host,
    opened: Result<Channel<S>, channel::Error>,
) -> Result<Channel<S>> {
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
    let hellos = timeout(OPENING, agreement::reach(domain, &rules.policy, host, &mut channel)).await;
    hellos.unwrap_or_else(|_| bail!("{peer} did not say hello; check that its Spry is running"))?;
    Ok(channel)
}
