//! The processes that started here: taking each in, and keeping it until it ends.
//!
//! A process is one task, which owns all that home keeps for it. When its connection closes, its twins go.
//! Its snapshots go when its lease shows that it has ended, for until then it may come back.

mod abroad;
mod calls;
mod claims;
mod conversation;
mod ledger;
mod lines;
mod notices;
mod placeholders;
mod plant;
mod process;
mod requests;
mod slots;
mod vet;

use std::sync::Arc;

use anyhow::{Context, Result};
use channel::Stream;
use spry_common::Hashes;
use tokio::sync::watch;
use wire::local::Hello;
use wire::local::response::Kind as Response;
use wire::peer::Envelope;
use wire::peer::envelope::Kind;

use self::calls::StandIns;
use self::claims::Claims;
use self::ledger::{Leaseholder, Ledger, Return};
pub use self::notices::Notices;
use self::placeholders::Placeholders;
use self::process::Process;
use self::slots::Slots;
use crate::connection::Connection;
use crate::domain::Domain;
use crate::peers::{Driver, Link};
use crate::resources::Handles;
use crate::state;
use crate::tasks::failure;
use crate::users::Charge;

/// The largest request from a process that has not been let near a peer. It is room for any call.
pub const MAX_LOCAL_REQUEST: usize = 2 << 20;

pub struct Home {
    pub domain: Arc<Domain>,
    /// Has one receiver for each process.
    pub living: watch::Sender<()>,
    pub ledger: Arc<Ledger>,
    pub notices: Notices,
    slots: Slots,
    hashes: Hashes,
    placeholders: Arc<Placeholders>,
    claims: Claims,
    stand_ins: StandIns,
    /// Home's own resources that are open.
    handles: Arc<Handles>,
}

impl Home {
    /// Picks up the processes of an earlier Spry. This comes before any link, which would have their slots emptied.
    pub fn new(domain: Arc<Domain>) -> Result<Arc<Self>> {
        let (ledger, placeholders) = (Ledger::open(domain.dir.join(state::LEDGER))?, Placeholders::new()?);
        let listener = placeholders.clone();
        let handles = Handles::new(move |ready| listener.announce(None, ready))?;
        let (living, notices, slots, hashes, claims, stand_ins) = Default::default();
        let home =
            Self { domain, living, ledger, notices, slots, hashes, placeholders, claims, stand_ins, handles };
        let home = Arc::new(home);
        home.ledger.survivors()?.into_iter().for_each(|(entry, record)| Process::adopt(&home, entry, record));
        Ok(home)
    }

    /// Serves the first process of a trial.
    pub fn start(self: &Arc<Self>, connection: Connection) {
        Process::new(self, self.domain.users.charge_unchecked(self.domain.root.user)).run(connection);
    }

    /// Carries an owner's messages until its link closes.
    pub async fn serve_link<S: Stream>(&self, link: &Link, driver: Driver<S>) {
        link.send(0, Kind::Keep(self.slots.held(link.key)));
        let deliver = |envelope: Envelope| {
            let Some(Kind::Ready(ready)) = envelope.kind else { return link.route(envelope) };
            self.placeholders.announce(Some(&link.peer), ready);
            Ok(())
        };
        driver.run(self.domain.capture.as_ref(), deliver).await;
        self.placeholders.wake_cut_off();
    }

    /// Serves a process that has said hello: a new one, or one that has come back with its lease.
    pub async fn greet(self: &Arc<Self>, mut connection: Connection, charge: Charge, hello: Hello) {
        let (domain, lease) = (&self.domain, connection.descriptor());
        tracing::debug!(
            "process {} of user {} has connected",
            connection.sender.pid(),
            connection.sender.uid()
        );
        let identify = async {
            let welcome = domain.welcome(hello)?;
            let Some(lease) = lease else { return anyhow::Ok((welcome, None)) };
            let holder = self.ledger.holder(lease).await;
            Ok((welcome, Some(holder.context("Spry does not know this process; start it again")?)))
        };
        match identify.await {
            Ok((welcome, None)) => {
                Process::new(self, charge).start(connection, Response::Welcome(welcome)).await
            }
            Ok((welcome, Some(Leaseholder::Lost { launcher }))) => {
                let (home, dir) = (&domain.home, self.ledger.dir().display());
                let reason = format!(
                    "{home}'s ledger has lost this process: {dir} was damaged; reload it if it left bytes with a peer"
                );
                self.notices.note_stray(connection.sender, &reason);
                let process = Process::new(self, domain.users.charge(launcher).unwrap_or(charge));
                process.start(connection, Response::Welcome(welcome)).await
            }
            Ok((welcome, Some(Leaseholder::Known(reconnect)))) if hello.forked => {
                let _ = reconnect.send(Return::Forked(connection, welcome)).await;
            }
            Ok((welcome, Some(Leaseholder::Known(reconnect)))) => {
                if connection.send(Response::Welcome(welcome), None).await.is_ok() {
                    let _ = reconnect.send(Return::Holder(connection)).await;
                }
            }
            Err(error) => drop(connection.send(Response::Failure(failure(&error)), None).await),
        }
    }
}
