//! Home's record of what one peer keeps for one process, and the visits that the process makes there.
//!
//! Home decides whether a visit happened: it did if the process takes its result. A twin changes nothing outside
//! itself until the process consents, so until then a visit can be given up on, however the link behaves,
//! and no second copy is left running to any effect.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use spry_common::Locked;
use tokio::time::{Instant, sleep_until};
use wire::local::request_error::Next;
use wire::local::response::Kind as Response;
use wire::local::{Empty, Move, Receipt, RequestError};
use wire::peer;
use wire::peer::envelope::Kind;

use super::Home;
use super::conversation::{Conversation, PeerError};
use super::plant::Dump;
use super::requests::{OutOfBand, Requests};
use super::slots::{Slot, serial};
use crate::peers::{Host, Link};
use crate::tasks::failure;

/// How long a process goes without another try after a planting has failed.
const PLANT_BACKOFF: Duration = Duration::from_secs(1);

pub struct Abroad {
    pub host: Arc<Host>,
    /// Dropped before the slots, so that it writes to none that has been emptied.
    twin: IdleTwin,
    /// The slots are all at one host. That differs from `host` if their host is down, or has left the policy.
    pub slots: Vec<Arc<Slot>>,
    /// The process has given up the slots that it had at another host.
    has_changed_host: bool,
    /// The link on which the process's latest call began.
    link: Option<Arc<Link>>,
    failed_planting: Option<(Instant, String)>,
}

/// A twin between visits. The children that its process has forked since it last ran share it, and so keep it even if
/// that process exits, as a daemon's first does. Each forks it on its first visit, unless it has run again.
#[derive(Default)]
struct IdleTwin {
    shared: Arc<Mutex<Option<Conversation>>>,
    is_inherited: bool,
}

impl IdleTwin {
    fn new(twin: Conversation) -> Self {
        Self { shared: Arc::new(Some(twin).into()), is_inherited: false }
    }

    fn take(&mut self) -> Option<Conversation> {
        let Self { shared, is_inherited } = std::mem::take(self);
        let mut twin = shared.locked();
        if is_inherited { twin.as_ref().map(Conversation::fork) } else { twin.take() }
    }
}

/// Counts a request that came to nothing at a host, and gives the answer for the process.
pub fn fail(host: &Host, next: Next, reason: String) -> Response {
    host.counters.failures.record(&reason);
    request_error(next, reason)
}

/// The same answer, for what counts as no failure.
fn request_error(next: Next, reason: String) -> Response {
    Response::RequestError(RequestError { next: next.into(), reason })
}

impl Abroad {
    pub fn new(host: Arc<Host>, slots: Vec<Arc<Slot>>) -> Self {
        Self {
            host,
            slots,
            has_changed_host: false,
            link: None,
            twin: IdleTwin::default(),
            failed_planting: None,
        }
    }

    /// What a forked child starts with.
    pub fn inherit(&self) -> Self {
        let twin = IdleTwin { shared: self.twin.shared.clone(), is_inherited: true };
        Self { twin, ..Self::new(self.host.clone(), self.slots.clone()) }
    }

    /// Turns to another host, and keeps the slots for now.
    pub fn turn_to(&mut self, host: &Arc<Host>) {
        if !Arc::ptr_eq(host, &self.host) {
            self.drop_twin();
            (self.host, self.link, self.failed_planting) = (host.clone(), None, None);
        }
    }

    /// Whether its snapshots are at another host than the one that it would visit.
    pub fn is_stranded(&self) -> bool {
        self.slots.first().is_some_and(|slot| slot.host != self.host.key)
    }

    /// Gives up the snapshots at another host, and says whether there were any.
    pub fn settle_here(&mut self) -> bool {
        let is_stranded = self.is_stranded();
        if is_stranded {
            (self.slots, self.has_changed_host) = (Vec::new(), true);
        }
        is_stranded
    }

    /// Fails a visit that would cost a stranded process its snapshots.
    pub fn refuse_if_stranded(&self) -> Option<Response> {
        let slot = self.slots.first().filter(|_| self.is_stranded())?;
        let reason = format!(
            "this process left bytes with {}'s host {}, which the policy no longer has; put that key back, or \
             reload the program",
            self.host.name, slot.host
        );
        Some(fail(&self.host, Next::Fail, reason))
    }

    /// Drops the twin, and keeps the snapshots.
    pub fn drop_twin(&mut self) {
        self.twin = IdleTwin::default();
    }

    pub async fn link(&mut self, insist: bool) -> Result<Arc<Link>> {
        self.link = None;
        Ok(self.link.insert(self.host.await_link(insist).await?).clone())
    }

    /// Whether a twin could be planted now. It spares the process a clone that would come to nothing.
    pub async fn reach(&mut self, insist: bool) -> Result<(), Response> {
        self.refuse_if_stranded().map_or(Ok(()), Err)?;
        // The handle that the call has reserved was lost with that link, so the call must start again.
        if let Some(closed) = self.link.take_if(|link| link.is_closed()) {
            return Err(request_error(Next::Retry, closed.loss()));
        }
        self.link(insist).await.map_err(|error| self.outage(&error))?;
        match &self.failed_planting {
            _ if insist => Ok(()),
            Some((when, reason)) if when.elapsed() < PLANT_BACKOFF => {
                Err(fail(&self.host, Next::Fail, reason.clone()))
            }
            _ => self.host.probe().map_err(|error| self.outage(&error)),
        }
    }

    pub async fn plant(&mut self, dump: impl Future<Output = Result<Dump>>) -> Response {
        self.drop_twin();
        let planting = async {
            let link = self.link.clone().context("a planting must follow `reach`")?;
            let (dump, mut twin) = (dump.await?, Conversation::new(link));
            dump.ship(&mut twin).await.map(|()| twin)
        };
        match planting.await {
            Ok(twin) => {
                self.host.counters.plantings.add();
                self.twin = IdleTwin::new(twin);
                Response::Done(Empty {})
            }
            Err(error) => {
                if let PeerError::Refused(error) = &error {
                    self.failed_planting = Some((Instant::now(), failure(error).message));
                }
                self.judge(error)
            }
        }
    }

    /// Leaves the process with the slot that it names and one to write, and says whether they are new.
    /// Fails if the one that it names is not its own.
    pub fn choose_slots(&mut self, home: &Arc<Home>, kept: Option<Receipt>) -> Option<(Receipt, bool)> {
        let is_kept = |slot: &Arc<Slot>| kept.is_some_and(|kept| kept.slot == slot.number);
        if kept.is_some() && !self.slots.iter().any(is_kept) {
            return None;
        }
        let before = self.slots.len();
        self.slots.retain(|slot| is_kept(slot) || Arc::strong_count(slot) == 1);
        let (spare, serial) =
            (self.slots.iter().find(|slot| !is_kept(slot)).map(|slot| slot.number), serial());
        self.slots.extend(spare.is_none().then(|| Slot::hold(home, self.host.key, serial)));
        let is_new = spare.is_none() || self.slots.len() != before;
        Some((Receipt { slot: spare.unwrap_or(serial), serial }, is_new))
    }

    /// Fails only if the process has gone.
    pub async fn visit(&mut self, leaving: Move, next: Receipt, requests: &mut Requests) -> Result<Response> {
        // How an earlier link ended says nothing of the present one.
        let Some(mut twin) = self.twin.take().filter(|twin| !twin.is_cut_off()) else {
            return Ok(self.no_twin());
        };
        let Move { domain, delta, kept, .. } = leaving;
        let timeout = self.host.timeout();
        let mut deadline = Instant::now() + twin.allowance(delta.len() as u64);
        twin.tell(Kind::Move(peer::Move { domain, delta, kept, next: Some(next), ..peer::Move::default() }));
        let error = loop {
            tokio::select! {
                biased;
                answer = twin.answer(deadline) => match answer {
                    Ok(Kind::Move(peer::Move { domain, delta, saved, .. })) => {
                        self.succeed();
                        self.host.counters.visits.add();
                        self.twin = IdleTwin::new(twin);
                        let kept = saved.then_some(next);
                        return Ok(Response::Move(Move { domain, delta, kept, snapshot: Vec::new() }));
                    }
                    Ok(Kind::NoTwin(_)) => return Ok(self.no_twin()),
                    Ok(Kind::Forgotten(cause)) => return Ok(self.forgotten(&cause.message)),
                    Ok(Kind::Blocked(_)) => {
                        let reason = "a function that has branched on a secret there waits for another thread";
                        return Ok(request_error(Next::Yield, reason.to_owned()));
                    }
                    Ok(Kind::Acting(_)) => {
                        requests.connection.send(Response::Acting(Empty {}), None).await?;
                        while requests.out_of_band().await? != OutOfBand::Consent {}
                        twin.tell(Kind::Consent(Empty {}));
                        deadline = Instant::now() + timeout;
                    }
                    Ok(Kind::Need(need)) => requests.connection.send(Response::Need(need), None).await?,
                    Ok(_) => break twin.unexpected_message(),
                    Err(error) => break error,
                },
                out_of_band = requests.out_of_band() => match out_of_band? {
                    OutOfBand::Supply(bytes) => twin.tell(Kind::Supply(bytes)),
                    _ => twin.tell(Kind::Recall(Empty {})),
                },
                // A long stay is many short ones, so that a twin that is stuck can be told from one that is busy.
                () = sleep_until(Instant::now() + timeout / 4) => twin.tell(Kind::Recall(Empty {})),
            }
        };
        twin.tell(Kind::Abandon(Empty {}));
        Ok(self.judge(error))
    }

    /// What the process is to do about a request that came to nothing.
    pub fn judge(&self, error: PeerError) -> Response {
        let (next, reason) = error.judge(&self.host);
        fail(&self.host, next, reason)
    }

    pub fn outage(&self, error: &anyhow::Error) -> Response {
        fail(&self.host, Next::Fail, failure(error).message)
    }

    /// The host has done as it was asked.
    pub fn succeed(&self) {
        self.host.answered();
        self.host.counters.failures.succeeded();
    }

    /// Not a failure: peers drop twins that are idle. The process reports it if it keeps happening.
    fn no_twin(&self) -> Response {
        let peer = &self.host.name;
        request_error(Next::Retry, format!("{peer} keeps dropping this process's twin; see its Spry's log"))
    }

    /// The host has lost the snapshot that the process named.
    fn forgotten(&self, cause: &str) -> Response {
        let peer = &self.host.name;
        fail(&self.host, Next::Forget, format!("{peer} no longer has what this process left there: {cause}"))
    }

    /// The process has named a snapshot that home does not hold for it.
    pub fn unrecorded(&self, home: &Home) -> Response {
        let (name, peer, ledger) = (&home.domain.name, &self.host.name, home.ledger.dir().display());
        let reason = match self.has_changed_host {
            true => {
                format!("this process has changed to another of {peer}'s hosts, and left bytes at the first")
            }
            false => format!(
                "{name}'s ledger no longer has what this process left with {peer}: {ledger} was damaged, or full \
                 before Spry restarted"
            ),
        };
        fail(&self.host, Next::Forget, reason)
    }
}
