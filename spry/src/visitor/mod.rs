//! A visiting process: one task, which does as home's messages say, in order.
//!
//! The task owns all that this domain keeps for the process: its twin, its snapshot (this is the vault)
//! and its handles. Its mailbox closes when the process ends or the link does. The task then finishes
//! what was sent before, forks included, and drops everything.

mod mailbox;
mod plant;
mod store;
mod twin;

use std::sync::Arc;

use anyhow::{Result, bail};
use wire::local::request::Kind as Request;
use wire::local::response::Kind as Response;
use wire::local::{self, Empty, Forget};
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
    handles: Handles,
}

impl Visitor {
    fn new(domain: Arc<Domain>, mailbox: Mailbox) -> Self {
        Self { domain, mailbox, twin: None, snapshot: Arc::default(), handles: Handles::default() }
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
                let (snapshot, handles) = (self.snapshot.clone(), self.handles.clone());
                return Self { snapshot, handles, ..Self::new(self.domain.clone(), *mailbox) }.spawn();
            }
            Event::Exec => return (self.twin, self.snapshot) = (None, Arc::default()),
            Event::Forget(handle) => return self.handles.forget(handle),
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
        // Once recalled, the twin is on its way home, and no later call may hold it up either.
        let mut recalled = false;
        loop {
            let request = tokio::select! {
                biased;
                recall = self.mailbox.recall() => {
                    recall?;
                    recalled = true;
                    twin.recall();
                    continue;
                }
                request = twin.receive() => request?,
            };
            match request {
                Request::Move(departure) => return Ok(departure),
                Request::Stop(failure) => bail!(failure.message),
                Request::Call(call) => {
                    let recall = async {
                        if !recalled {
                            tokio::select! {
                                recall = self.mailbox.recall() => recall?,
                                error = twin.death() => return Err(error),
                            }
                            recalled = true;
                            twin.recall();
                        }
                        Ok(())
                    };
                    let reply = self.domain.call(&mut self.handles, call, recall).await?;
                    twin.send(Response::Reply(reply), None).await?;
                }
                Request::Fetch(_) => twin.send(Response::Snapshot(self.snapshot.to_vec()), None).await?,
                Request::Pagemap(_) => twin.send_pagemap(Response::Done(Empty {})).await?,
                Request::Forget(forget) => self.forget(forget),
                Request::Hello(_)
                | Request::Plant(_)
                | Request::Fork(_)
                | Request::Exec(_)
                | Request::Recall(_) => {
                    bail!("the twin in {} made a request that only a process at home may", self.domain.name)
                }
            }
        }
    }

    fn forget(&mut self, forget: Forget) {
        if forget.domain == self.domain.name {
            self.handles.forget(forget.handle);
        } else {
            self.mailbox.answer(Kind::Forget(forget));
        }
    }
}
