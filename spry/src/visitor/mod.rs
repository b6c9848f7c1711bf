//! A visiting process: one task, which does as home's messages say, in order.
//!
//! The task owns all that this domain keeps for the process: its twin and its snapshot (this is the
//! vault). Its mailbox closes when the process ends or the link does. The task then finishes
//! what was sent before, forks included, and drops everything.

mod mailbox;
mod plant;
mod store;
mod twin;

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use wire::local::request::Kind as Request;
use wire::local::response::Kind as Response;
use wire::local::{self, Empty};
use wire::peer::{Move, Plant, envelope::Kind};

pub use self::mailbox::Visitors;
use self::mailbox::{Event, Mailbox};
pub use self::store::{Hash, Store};
use self::twin::Twin;
use crate::domain::{Domain, failure};
use crate::resources::Handles;

struct Visitor {
    domain: Arc<Domain>,
    mailbox: Mailbox,
    twin: Option<Twin>,
    /// Shared with relatives until either leaves another. It is wiped when freed, as all of Spry's heap is.
    snapshot: Arc<Vec<u8>>,
    handles: Arc<Handles>,
}

impl Visitor {
    fn new(domain: Arc<Domain>, handles: Arc<Handles>, mailbox: Mailbox) -> Self {
        Self { domain, mailbox, twin: None, snapshot: Arc::default(), handles }
    }

    fn spawn(mut self) {
        tokio::spawn(async move {
            while let Some(event) = self.idle().await {
                self.handle(event).await;
            }
        });
    }

    /// Waits for home. An idle twin has nothing to say, so whatever comes from it is its end.
    async fn idle(&mut self) -> Option<Event> {
        if let Some(twin) = &mut self.twin {
            tokio::select! {
                biased;
                _ = twin.receive() => self.twin = None,
                event = self.mailbox.next() => return event,
            }
        }
        self.mailbox.next().await
    }

    async fn handle(&mut self, event: Event) {
        let answer = match event {
            Event::Plant(plant) => self.plant(plant).await,
            Event::Move(arrival) => self.visit(arrival).await,
            Event::Fork(mailbox) => {
                let child = Self::new(self.domain.clone(), self.handles.clone(), *mailbox);
                return Self { snapshot: self.snapshot.clone(), ..child }.spawn();
            }
            Event::Exec => return (self.twin, self.snapshot) = (None, Arc::default()),
            // These crossed with the answer that ended their planting or visit.
            Event::Piece(_) | Event::Recall => return,
        };
        self.mailbox.answer(answer.unwrap_or_else(|error| Kind::Failure(failure(&error))));
    }

    async fn plant(&mut self, plant: Plant) -> Result<Kind> {
        self.twin = None;
        let planted = plant::receive(&self.domain, &mut self.mailbox, plant).await;
        let name = &self.domain.name;
        self.twin = Some(planted.map_err(|error| error.context(format!("{name} cannot plant a twin")))?);
        Ok(Kind::Planted(Empty {}))
    }

    /// Lets the twin run until it leaves. A visit that ends in any other way costs the twin its life.
    async fn visit(&mut self, Move { domain, delta }: Move) -> Result<Kind> {
        let Some(mut twin) = self.twin.take() else { return Ok(Kind::NoTwin(Empty {})) };
        // A twin acts on nothing less than a whole move.
        if twin.send(Response::Move(local::Move { domain, delta, snapshot: Vec::new() }), None).await.is_err()
        {
            return Ok(Kind::NoTwin(Empty {}));
        }
        let local::Move { domain, delta, snapshot } = self.attend(&mut twin).await?;
        self.snapshot = Arc::new(snapshot);
        self.twin = Some(twin);
        Ok(Kind::Move(Move { domain, delta }))
    }

    /// Answers a running twin's requests, and returns its departure.
    async fn attend(&mut self, twin: &mut Twin) -> Result<local::Move> {
        loop {
            let request = tokio::select! {
                biased;
                recall = self.mailbox.recall() => {
                    recall?;
                    twin.recall();
                    continue;
                }
                request = twin.receive() => request?,
            };
            match request {
                Request::Move(departure) => return Ok(departure),
                Request::Stop(failure) => bail!(failure.message),
                Request::Call(call) => {
                    let reply = self.domain.call(&self.handles, call).await;
                    twin.send(Response::Reply(reply), None).await?;
                }
                Request::Fetch(_) => twin.send(Response::Snapshot(self.snapshot.to_vec()), None).await?,
                Request::Seal(parcel) => {
                    let sealed = channel::parcel::seal(
                        &self.domain.key,
                        self.domain.key_of(&parcel.domain)?,
                        &parcel.data,
                    )?;
                    twin.send(Response::Snapshot(sealed), None).await?;
                }
                Request::Unseal(parcel) => {
                    let content = channel::parcel::unseal(
                        &self.domain.key,
                        self.domain.key_of(&parcel.domain)?,
                        &parcel.data,
                    )
                    .with_context(|| {
                        format!("cannot open bytes from {}; check its key in both policies", parcel.domain)
                    })?;
                    twin.send(Response::Snapshot(content), None).await?;
                }
                Request::Pagemap(_) => twin.send_pagemap(Response::Done(Empty {})).await?,
                Request::Hello(_)
                | Request::Plant(_)
                | Request::Fork(_)
                | Request::Exec(_)
                | Request::Reserve(_)
                | Request::Settle(_)
                | Request::Identify(_)
                | Request::Stdin(_)
                | Request::Claim(_)
                | Request::Forward(_)
                | Request::Recall(_) => {
                    bail!("the twin in {} made a request that only a process at home may", self.domain.name)
                }
            }
        }
    }
}
