//! The processes that started here: taking each in, and keeping it until it ends.
//!
//! A process is one task, which owns all that home keeps for it. When its connection closes, its twins go.
//! Its snapshots go when its lease shows that it has ended, for until then it may come back.

mod abroad;
mod calls;
mod claims;
mod conversation;
mod hashes;
mod ledger;
mod notices;
mod placeholders;
mod plant;
mod process;
mod requests;
mod slots;
mod users;
mod vet;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tokio::time::timeout;
use wire::local::request::Kind as Request;
use wire::local::response::Kind as Response;

pub use self::calls::StandIns;
pub use self::claims::Claims;
pub use self::hashes::Hashes;
pub use self::ledger::Ledger;
use self::ledger::{Leaseholder, Return};
pub use self::notices::Notices;
pub use self::placeholders::Placeholders;
use self::process::Process;
pub use self::slots::Slots;
pub use self::users::Users;
use crate::connection::Connection;
use crate::domain::{Domain, failure};

/// How long a caller has to say hello.
const GREETING: Duration = Duration::from_secs(30);
/// The largest request from a process that has not been let near a peer. It is room for any call.
const MODEST: usize = 2 << 20;

/// Serves a connection that Spin dialled, if it may start a program here or is one that has come back.
pub async fn admit(domain: Arc<Domain>, mut connection: Connection) {
    let seat = match connection.user().map_err(Into::into).and_then(|user| domain.users.seat(user)) {
        Ok(seat) => seat,
        Err(error) => return drop(connection.send(Response::Failure(failure(&error)), None).await),
    };
    connection.limit = MODEST;
    let Ok(Ok(first)) = timeout(GREETING, connection.receive()).await else { return };
    let lease = connection.descriptor();
    let greet = async {
        let Request::Hello(hello) = first else { bail!("a connection to Spry must start with hello") };
        let Domain { name, home, ledger, .. } = &*domain;
        ensure!(domain.is_home(), "this Spry serves {name}, but programs start at {home}; run spin there");
        let welcome = domain.welcome(hello)?;
        let Some(lease) = lease else { return Ok((welcome, None, false)) };
        let holder = ledger.holder(lease).await.context("Spry does not know this process; start it again")?;
        Ok((welcome, Some(holder), hello.forked))
    };
    match greet.await {
        Ok((welcome, None, _)) => {
            Process::new(&domain, seat).start(connection, Response::Welcome(welcome)).await
        }
        Ok((welcome, Some(Leaseholder::Lost { founder }), _)) => {
            let (home, dir) = (&domain.home, domain.ledger.dir().display());
            let reason = format!(
                "{home}'s ledger has lost this process: {dir} was damaged; reload it if it left bytes with a peer"
            );
            domain.notices.note_stray(connection.sender, &reason);
            let process = Process::new(&domain, domain.users.seat(founder).unwrap_or(seat));
            process.start(connection, Response::Welcome(welcome)).await
        }
        Ok((welcome, Some(Leaseholder::Known(way_back)), true)) => {
            let _ = way_back.send(Return::Forked(connection, welcome)).await;
        }
        Ok((welcome, Some(Leaseholder::Known(way_back)), false)) => {
            if connection.send(Response::Welcome(welcome), None).await.is_ok() {
                let _ = way_back.send(Return::Holder(connection)).await;
            }
        }
        Err(error) => drop(connection.send(Response::Failure(failure(&error)), None).await),
    }
}

/// Serves the first process of a trial.
pub fn start(domain: &Arc<Domain>, connection: Connection) {
    Process::new(domain, domain.users.seat_regardless(domain.root.user)).run(connection);
}

/// Picks up the processes of an earlier Spry. It comes before any link, which would have their slots emptied.
pub fn adopt_survivors(domain: &Arc<Domain>) -> Result<()> {
    domain.ledger.survivors()?.into_iter().for_each(|(entry, record)| Process::adopt(domain, entry, record));
    Ok(())
}
