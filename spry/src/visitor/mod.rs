//! A visiting process: one task, which plants a twin and then does as home's messages say, in order.
//!
//! The task ends when home ends the conversation or the link closes, and the twin goes with it. The snapshot
//! stays in the vault, for the next twin.

mod code;
mod effects;
mod mailbox;
mod plant;
mod pool;
mod revocation;
mod store;
mod trace;
mod twin;
mod vault;
mod warden;

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use wire::local::request::Kind as Request;
use wire::local::response::Kind as Response;
use wire::local::{self, Empty, Receipt, Reply};
use wire::peer::{Move, Plant, envelope::Kind};

pub use self::code::{Code, is_elf};
use self::effects::Effects;
use self::mailbox::Mailbox;
pub use self::mailbox::Visitors;
use self::pool::Pool;
pub use self::revocation::enforce as enforce_revocations;
pub use self::store::{Hash, Store, hex};
pub use self::trace::Trace;
use self::twin::Twin;
pub use self::vault::Vault;
use crate::domain::{Domain, failure};
use crate::peers::Link;
use crate::resources::{Handles, Who};

/// What the visitors from one of home's hosts share.
struct Guests {
    domain: Arc<Domain>,
    link: Arc<Link>,
    handles: Arc<Handles>,
    vault: Vault,
    pool: Pool,
}

impl Guests {
    fn who(&self) -> Who {
        Who { host: self.link.key.0.into(), ..Who::default() }
    }

    /// Counts a request of home's that came to nothing.
    fn fail(&self, cause: &str) {
        self.link.counters.failures.record(cause);
    }

    /// Counts a reply that is a refusal.
    fn noting_refusal(&self, reply: Reply) -> Reply {
        if !reply.refusal.is_empty() {
            self.fail(&reply.refusal);
        }
        reply
    }

    fn who_is(&self, twin: &Twin) -> Who {
        Who { program: twin.clearance.code.digest().into(), ..self.who() }
    }
}

struct Visitor {
    guests: Arc<Guests>,
    mailbox: Mailbox,
    twin: Option<Twin>,
    /// The twin has yet to run, so it has none of the snapshot.
    is_new: bool,
    /// The secrets that its host could not have when the twin was planted.
    barred: BTreeSet<String>,
    /// Of the latest visit.
    effects: Effects,
}

/// How a visit ends if the twin does not leave. It costs the twin its life.
#[expect(clippy::large_enum_variant, reason = "a visit has at most one")]
enum Mishap {
    /// What to tell home.
    Told(Kind),
    Abandoned,
}

impl From<anyhow::Error> for Mishap {
    fn from(error: anyhow::Error) -> Self {
        Self::Told(Kind::Failure(failure(&error)))
    }
}

fn lost(error: anyhow::Error) -> Mishap {
    Mishap::Told(Kind::Lost(failure(&error)))
}

impl Visitor {
    fn spawn(guests: Arc<Guests>, mut mailbox: Mailbox, plant: Plant) {
        tokio::spawn(async move {
            match plant::receive(&guests, &mut mailbox, plant).await {
                Ok(mut twin) => {
                    twin.census = guests.link.twins.clone();
                    guests.link.counters.plantings.add();
                    mailbox.answer(Kind::Planted(Empty {}));
                    let barred = guests.barred();
                    Self {
                        guests,
                        mailbox,
                        twin: Some(twin),
                        is_new: true,
                        barred,
                        effects: Effects::default(),
                    }
                    .run()
                    .await;
                }
                Err(error) => {
                    let error = error.context(format!("{} cannot plant a twin", guests.domain.name));
                    let cause = failure(&error);
                    guests.fail(&cause.message);
                    mailbox.answer(Kind::Failure(cause));
                }
            }
        });
    }

    async fn run(mut self) {
        while let Some(letter) = self.idle().await {
            let before = self.guests.link.counters.failures.count();
            let outcome = match letter {
                Kind::Move(arrival) => self.visit(arrival).await,
                Kind::Abandon(_) => Err(Mishap::Abandoned),
                // It crossed with the answer that ended its visit.
                _ => continue,
            };
            let failures = &self.guests.link.counters.failures;
            match &outcome {
                // A visit on which something was refused is no success.
                Ok(Kind::Move(_)) if failures.count() == before => failures.succeeded(),
                Ok(Kind::Forgotten(cause)) => {
                    failures.record(&format!(
                        "{} has lost a visitor's bytes: {}",
                        self.guests.domain.name, cause.message
                    ));
                }
                Err(Mishap::Told(Kind::Failure(cause) | Kind::Lost(cause) | Kind::Stop(cause))) => {
                    failures.record(&cause.message);
                }
                Err(_) => {
                    failures.record("home gave up on a visit: it timed out, or its process or link ended")
                }
                Ok(_) => {}
            }
            if outcome.is_err() {
                std::mem::take(&mut self.effects).undo(&self.guests.domain, &self.guests.handles).await;
            }
            if let Ok(answer) | Err(Mishap::Told(answer)) = outcome {
                self.mailbox.answer(answer);
            }
        }
    }

    /// Waits for home. An idle twin has nothing to say, so whatever comes from it is its end.
    async fn idle(&mut self) -> Option<Kind> {
        if let Some(twin) = &mut self.twin {
            let (pool, settings) = (&self.guests.pool, self.guests.domain.settings());
            let dismissal = async {
                if self.is_new {
                    // Its first visit is on the way.
                    tokio::time::sleep(settings.timeout).await;
                }
                pool.dismissal(settings.twins.idle).await;
            };
            tokio::select! {
                biased;
                _ = twin.receive() => self.twin = None,
                () = self.guests.revocation(&self.barred) => self.twin = None,
                () = dismissal => self.twin = None,
                letter = self.mailbox.next() => return letter,
            }
        }
        self.mailbox.next().await
    }

    /// Lets the twin run until it leaves.
    async fn visit(&mut self, Move { domain, delta, kept, next, .. }: Move) -> Result<Kind, Mishap> {
        self.effects = Effects::default();
        let Some(mut twin) = self.twin.take() else { return Ok(Kind::NoTwin(Empty {})) };
        if std::mem::take(&mut self.is_new)
            && let Some(Err(error)) = kept.map(|kept| self.guests.vault.load(kept))
        {
            return Ok(Kind::Forgotten(failure(&error)));
        }
        twin.warden.set_visiting(true);
        // A twin acts on nothing less than a whole move.
        if twin
            .send(Response::Move(local::Move { domain, delta, ..local::Move::default() }), None)
            .await
            .is_err()
        {
            return Ok(Kind::NoTwin(Empty {}));
        }
        let departure = self.attend(&mut twin, kept).await;
        twin.warden.set_visiting(false);
        if let (Err(Mishap::Told(_)), Some(verdict)) = (&departure, twin.warden.verdict()) {
            Err(anyhow!("the twin in {} {verdict}", self.guests.domain.name))?;
        }
        let local::Move { domain, delta, snapshot, .. } = departure?;
        // Home may have given the slot to another twin by now.
        if self.mailbox.is_over() {
            return Err(Mishap::Abandoned);
        }
        let saved = !snapshot.is_empty();
        if saved {
            let Guests { domain, vault, .. } = &*self.guests;
            let written =
                vault.save(next.unwrap_or_default(), &self.guests.purged(twin.clearance.wrap(&snapshot)));
            written.map_err(|error| {
                anyhow!("{} cannot write to its vault: {error}; ask its owner", domain.name)
            })?;
        }
        self.twin = Some(twin);
        self.guests.link.counters.visits.add();
        Ok(Kind::Move(Move { domain, delta, saved, ..Move::default() }))
    }

    /// Answers a running twin's requests, and returns its departure.
    async fn attend(&mut self, twin: &mut Twin, kept: Option<Receipt>) -> Result<local::Move, Mishap> {
        let guests = self.guests.clone();
        let Guests { domain, handles, vault, .. } = &*guests;
        loop {
            let request = tokio::select! {
                biased;
                letter = self.mailbox.next() => {
                    let Some(Kind::Recall(_)) = letter else { return Err(Mishap::Abandoned) };
                    twin.recall();
                    continue;
                }
                () = guests.revocation(&self.barred) => {
                    return Err(lost(anyhow!("{} withdrew a secret during the visit", domain.name)));
                }
                request = twin.receive() => request.map_err(lost)?,
            };
            let response = match request {
                Request::Move(departure) => return Ok(departure),
                Request::Stop(failure) => return Err(Mishap::Told(Kind::Stop(failure))),
                Request::Call(call) => {
                    if !self.effects.allow(domain, handles, &call).await {
                        self.await_consent().await?;
                    }
                    let reply = domain.resources.call(handles, &guests.who_is(twin), call).await;
                    Response::Reply(
                        guests.noting_refusal(twin.clearance.reply(&domain.rules.get().policy, reply)),
                    )
                }
                Request::Release(release) => {
                    let reply = domain.controls.release(&guests.who_is(twin), release).await;
                    Response::Reply(guests.noting_refusal(reply))
                }
                Request::Fetch(_) => {
                    let kept = guests.purged(kept.and_then(|kept| vault.load(kept).ok()).unwrap_or_default());
                    Response::Snapshot(twin.clearance.unwrap(&domain.rules.get().policy, &kept)?)
                }
                Request::Seal(parcel) => {
                    let sealed =
                        channel::parcel::seal(&domain.key(), domain.key_of(&parcel.domain)?, &parcel.data);
                    Response::Snapshot(sealed.map_err(anyhow::Error::from)?)
                }
                Request::Unseal(local::Parcel { domain: sender, data }) => {
                    twin.clearance.allow_parcel(&domain.rules.get().policy, &sender, &domain.name)?;
                    let content = channel::parcel::unseal(&domain.key(), domain.key_of(&sender)?, &data);
                    let cannot =
                        || format!("cannot open bytes from {sender}; check its key in both policies");
                    Response::Snapshot(content.with_context(cannot)?)
                }
                Request::Trace(lines) => {
                    domain.trace.get().inspect(|trace| trace.record(&lines));
                    continue;
                }
                Request::Pagemap(_) => {
                    twin.send_pagemap(Response::Done(Empty {})).await.map_err(lost)?;
                    continue;
                }
                _ => Err(anyhow!(
                    "the twin in {} made a request that only a process at home may",
                    domain.name
                ))?,
            };
            twin.send(response, None).await.map_err(lost)?;
        }
    }

    async fn await_consent(&mut self) -> Result<(), Mishap> {
        self.mailbox.answer(Kind::Acting(Empty {}));
        while !self.effects.consented {
            match self.mailbox.next().await {
                Some(Kind::Consent(_)) => self.effects.consented = true,
                // Home asks again.
                Some(Kind::Recall(_)) => {}
                _ => return Err(Mishap::Abandoned),
            }
        }
        Ok(())
    }
}
