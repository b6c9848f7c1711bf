//! A visiting process: one task, which plants or forks a twin, and then does as home's messages say, in order.
//!
//! The task ends when home ends the conversation or the link closes, and the twin goes with it. The snapshot
//! stays in the vault, for the next twin.

use std::collections::BTreeSet;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use wire::local::request::Kind as Request;
use wire::local::response::Kind as Response;
use wire::local::{self, Empty, Receipt};
use wire::peer::envelope::Kind;
use wire::peer::{Move, Plant};

use super::effects::Effects;
use super::mailbox::{Mail, Mailbox};
use super::twin::Twin;
use super::{Session, plant};
use crate::tasks::failure;

pub struct TwinTask {
    session: Arc<Session>,
    mailbox: Mailbox,
    twin: Option<Twin>,
    /// The twin has yet to have a visit.
    is_new: bool,
    /// Home is on an errand for it, and the process would not outlive it.
    is_waiting: bool,
    /// The secrets that its host could not have when the twin was planted.
    barred: BTreeSet<String>,
    /// What the latest visit has done.
    effects: Effects,
    /// When there was last no room for a fork of the twin.
    crowded: Option<Instant>,
}

/// How a visit ends if the twin does not leave. The twin is then killed.
#[expect(clippy::large_enum_variant, reason = "a visit has at most one")]
enum VisitError {
    /// What to tell home.
    Report(Kind),
    Abandoned,
}

impl From<anyhow::Error> for VisitError {
    fn from(error: anyhow::Error) -> Self {
        Self::Report(Kind::Failure(failure(&error)))
    }
}

fn lost(error: anyhow::Error) -> VisitError {
    VisitError::Report(Kind::Lost(failure(&error)))
}

impl TwinTask {
    pub(super) async fn plant(session: Arc<Session>, mut mailbox: Mailbox, plant: Plant) {
        match plant::receive(&session.owner, &session.pool, &mut mailbox, plant).await {
            Ok(twin) => {
                session.link.counters.plantings.add();
                tracing::debug!("planted a twin for {}", session.link.peer);
                mailbox.answer(Kind::Planted(Empty {}));
                Self::start(session.clone(), mailbox, Some(twin), session.barred());
            }
            Err(error) => {
                let cause = failure(&error.context(format!("{} cannot plant a twin", session.domain.name)));
                session.link.counters.failures.record(&cause.message);
                mailbox.answer(Kind::Failure(cause));
            }
        }
    }

    /// Starts the task. One that has no twin answers each visit with `NoTwin`.
    pub(super) fn start(
        session: Arc<Session>,
        mailbox: Mailbox,
        mut twin: Option<Twin>,
        barred: BTreeSet<String>,
    ) {
        twin.iter_mut().for_each(|twin| twin.live_count = session.link.twins.clone());
        tokio::spawn(
            Self {
                session,
                mailbox,
                twin,
                is_new: true,
                is_waiting: false,
                barred,
                effects: Effects::default(),
                crowded: None,
            }
            .run(),
        );
    }

    /// If this fails, home plants a twin for the child.
    async fn fork(&mut self) -> Option<Twin> {
        let Session { domain, owner, pool, link, .. } = &*self.session;
        let settings = domain.settings();
        // A list of code must be checked against all that the child has mapped.
        let parent = self.twin.as_mut().filter(|it| !it.clearance.is_bound(&domain.rules.get().policy))?;
        // This twin is not idle meanwhile, so it cannot be the one to make room, and its own visits must not wait long.
        if settings.twins.most == 1 || self.crowded.is_some_and(|since| since.elapsed() < settings.timeout) {
            return None;
        }
        let reserved = pool.reserve(settings.timeout / 4).await;
        let (_turn, permit) = reserved.inspect_err(|_| self.crowded = Some(Instant::now())).ok()?;
        let child = parent.fork(owner, permit).await;
        match &child {
            Ok(_) => tracing::debug!("forked a twin for {}", link.peer),
            Err(error) => {
                tracing::warn!("cannot fork a twin for {}: {error:#}", link.peer);
                self.twin = None;
            }
        }
        child.ok()
    }

    async fn run(mut self) {
        while let Some(mail) = self.idle().await {
            let before = self.session.link.counters.failures.counter.count();
            let outcome = match mail {
                Mail::Message(Kind::Move(arrival)) => self.visit(arrival).await,
                Mail::Message(Kind::Abandon(_)) => Err(VisitError::Abandoned),
                // Home sent this before it got the answer that ended the visit.
                Mail::Message(_) => continue,
                Mail::Child(mailbox) if mailbox.is_over() => continue,
                Mail::Child(mailbox) => {
                    Self::start(self.session.clone(), mailbox, self.fork().await, self.barred.clone());
                    continue;
                }
            };
            let failures = &self.session.link.counters.failures;
            match &outcome {
                // A visit on which something was refused is no success.
                Ok(Kind::Move(_)) if failures.counter.count() == before => failures.succeeded(),
                Ok(Kind::Forgotten(cause)) => {
                    let own = &self.session.domain.name;
                    failures.record(&format!("{own} has lost a visitor's bytes: {}", cause.message));
                }
                Err(VisitError::Report(Kind::Failure(cause) | Kind::Lost(cause) | Kind::Stop(cause))) => {
                    failures.record(&cause.message);
                }
                Err(VisitError::Abandoned) => {
                    failures.record("home gave up on a visit: it timed out, or its process or link ended")
                }
                Ok(_) | Err(VisitError::Report(_)) => {}
            }
            if outcome.is_err() {
                std::mem::take(&mut self.effects).undo(&self.session.domain, &self.session.handles).await;
            }
            if let Ok(answer) | Err(VisitError::Report(answer)) = outcome {
                self.mailbox.answer(answer);
            }
        }
    }

    /// Waits for home. An idle twin must send nothing, so it is dropped if it does.
    async fn idle(&mut self) -> Option<Mail> {
        if let Some(twin) = &mut self.twin {
            let (pool, settings) = (&self.session.pool, self.session.domain.settings());
            let eviction = async {
                if self.is_new || self.is_waiting {
                    // Its next visit is on the way.
                    tokio::time::sleep(settings.timeout).await;
                }
                pool.await_eviction(settings.twins.idle).await;
            };
            tokio::select! {
                biased;
                _ = twin.receive() => self.twin = None,
                () = self.session.revocation(&self.barred) => self.twin = None,
                () = eviction => self.twin = None,
                mail = self.mailbox.next_mail() => return mail,
            }
        }
        self.mailbox.next_mail().await
    }

    /// Lets the twin run until it leaves.
    async fn visit(&mut self, Move { domain, delta, kept, next, .. }: Move) -> Result<Kind, VisitError> {
        (self.effects, self.is_waiting) = (Effects::default(), false);
        let Some(mut twin) = self.twin.take() else { return Ok(Kind::NoTwin(Empty {})) };
        if std::mem::take(&mut self.is_new)
            && let Some(Err(error)) = kept.map(|kept| self.session.vault.load(kept))
        {
            return Ok(Kind::Forgotten(failure(&error)));
        }
        twin.watchdog.set_visiting(true);
        // A twin acts on nothing less than a whole move.
        let arrival = local::Move { domain, delta, ..local::Move::default() };
        if twin.send(Response::Move(arrival), None).await.is_err() {
            return Ok(Kind::NoTwin(Empty {}));
        }
        let departure = self.serve(&mut twin, kept).await;
        twin.watchdog.set_visiting(false);
        if let (Err(VisitError::Report(_)), Some(verdict)) = (&departure, twin.watchdog.verdict()) {
            Err(anyhow!("the twin in {} {verdict}", self.session.domain.name))?;
        }
        let local::Move { domain, delta, snapshot, .. } = departure?;
        // Home may have given the slot to another twin by now.
        if self.mailbox.is_over() {
            return Err(VisitError::Abandoned);
        }
        let saved = !snapshot.is_empty();
        if saved {
            let Session { domain, vault, .. } = &*self.session;
            let written =
                vault.save(next.unwrap_or_default(), &self.session.purged(twin.clearance.wrap(&snapshot)));
            written.map_err(|error| {
                anyhow!("{} cannot write to its vault: {error}; ask its owner", domain.name)
            })?;
        }
        self.twin = Some(twin);
        self.session.link.counters.visits.add();
        Ok(Kind::Move(Move { domain, delta, saved, ..Move::default() }))
    }

    /// Answers a running twin's requests, and returns its departure.
    async fn serve(&mut self, twin: &mut Twin, kept: Option<Receipt>) -> Result<local::Move, VisitError> {
        let session = self.session.clone();
        let Session { domain, owner, handles, vault, .. } = &*session;
        loop {
            let request = tokio::select! {
                biased;
                message = self.mailbox.next() => {
                    let Some(Kind::Recall(_)) = message else { return Err(VisitError::Abandoned) };
                    twin.recall();
                    continue;
                }
                () = session.revocation(&self.barred) => {
                    return Err(lost(anyhow!("{} withdrew a secret during the visit", domain.name)));
                }
                request = twin.receive() => request.map_err(lost)?,
            };
            let response = match request {
                Request::Move(departure) => return Ok(departure),
                Request::Errand(errand) => {
                    self.is_waiting = true;
                    return Ok(errand);
                }
                Request::Blocked(_) => return Err(VisitError::Report(Kind::Blocked(Empty {}))),
                Request::Resign(_) => return Err(VisitError::Report(Kind::NoTwin(Empty {}))),
                Request::Stop(failure) => return Err(VisitError::Report(Kind::Stop(failure))),
                Request::Call(call) => {
                    if !self.effects.allow(domain, handles, &call).await {
                        let Kind::Consent(_) = self.ask_home(Kind::Acting(Empty {})).await? else {
                            return Err(VisitError::Abandoned);
                        };
                        self.effects.consented = true;
                    }
                    let reply = domain.resources.call(handles, &session.who_is(twin), call).await;
                    let reply = twin.clearance.reply(&domain.rules.get().policy, reply);
                    Response::Reply(session.noting_refusal(reply))
                }
                Request::Need(need) => match self.ask_home(Kind::Need(need)).await? {
                    Kind::Supply(bytes) => Response::Snapshot(bytes),
                    _ => return Err(VisitError::Abandoned),
                },
                Request::Release(release) => {
                    let reply = domain.controls.release(&session.who_is(twin), release).await;
                    Response::Reply(session.noting_refusal(reply))
                }
                Request::Fetch(_) => {
                    let kept =
                        session.purged(kept.and_then(|kept| vault.load(kept).ok()).unwrap_or_default());
                    Response::Snapshot(twin.clearance.unwrap(&domain.rules.get().policy, &kept)?)
                }
                Request::Seal(parcel) => {
                    let sealed =
                        channel::parcel::seal(&domain.key(), owner.key_of(&parcel.domain)?, &parcel.data);
                    Response::Snapshot(sealed.map_err(anyhow::Error::from)?)
                }
                Request::Unseal(local::Parcel { domain: sender, data }) => {
                    twin.clearance.allow_parcel(&domain.rules.get().policy, &sender, &domain.name)?;
                    let content = channel::parcel::unseal(&domain.key(), owner.key_of(&sender)?, &data);
                    let cannot =
                        || format!("cannot open bytes from {sender}; check its key in both policies");
                    Response::Snapshot(content.with_context(cannot)?)
                }
                Request::Trace(lines) => {
                    // A twin may say anything, but cannot spoil another's line, or take the file far past its limit.
                    let is_sound = lines.ends_with(b"\n") && lines.len() <= wire::trace::LARGEST_BATCH;
                    if let Some(trace) = owner.trace.as_ref().filter(|_| is_sound) {
                        wire::trace::append(trace.0.as_fd(), &lines);
                    }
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

    async fn ask_home(&mut self, question: Kind) -> Result<Kind, VisitError> {
        self.mailbox.answer(question);
        loop {
            match self.mailbox.next().await.ok_or(VisitError::Abandoned)? {
                // Home repeats its recalls, so this one can be dropped.
                Kind::Recall(_) => {}
                answer => return Ok(answer),
            }
        }
    }
}
