//! A domain is either home or an owner, for as long as its Spry runs.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use tokio::time::timeout;
use wire::local::request::Kind as Request;
use wire::local::response::Kind as Response;

use crate::connection::Connection;
use crate::domain::Domain;
use crate::home::{Home, MAX_LOCAL_REQUEST};
use crate::owner::{Owner, Trace};
use crate::state;
use crate::tasks::failure;

/// How long a caller has to say hello.
const HELLO_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub enum Role {
    Home(Arc<Home>),
    Owner(Arc<Owner>),
}

impl Role {
    pub fn new(domain: Arc<Domain>, trace: Option<Trace>) -> Result<Self> {
        match domain.is_home() {
            true => Home::new(domain).map(Self::Home),
            false => Ok(Self::Owner(Owner::new(domain, trace))),
        }
    }

    pub fn domain(&self) -> &Arc<Domain> {
        match self {
            Self::Home(home) => &home.domain,
            Self::Owner(owner) => &owner.domain,
        }
    }

    pub fn home(&self) -> Option<&Arc<Home>> {
        if let Self::Home(home) = self { Some(home) } else { None }
    }

    /// Why Spry cannot keep its state just now, if it cannot.
    pub fn state_error(&self) -> Option<String> {
        let (domain, home) = (self.domain(), self.home());
        let lasting =
            home.map_or_else(|| state::files(&domain.vault()).collect(), |it| vec![it.ledger.dir().into()]);
        let mut dirs = lasting.into_iter().filter(|dir| dir.exists()).chain([domain.dir.join(state::WORK)]);
        let fault = dirs
            .find_map(|dir| state::fault(&dir))
            .or_else(|| domain.resources.root.inodes.as_ref()?.fault());
        fault.or_else(|| home?.notices.stray())
    }

    /// Serves a connection that Spin dialled, or says why not.
    pub async fn greet(self, mut connection: Connection) {
        let Domain { name, home, users, .. } = &**self.domain();
        connection.limit = MAX_LOCAL_REQUEST;
        let error = match users.charge(connection.user()) {
            Err(error) => error,
            Ok(charge) => match (timeout(HELLO_TIMEOUT, connection.receive()).await, self.home()) {
                (Ok(Ok(Request::Hello(hello))), Some(home)) => {
                    return home.greet(connection, charge, hello).await;
                }
                (Ok(Ok(Request::Hello(_))), None) => {
                    anyhow!("this Spry serves {name}, but programs start at {home}; run spin there")
                }
                (Ok(Ok(_)), _) => anyhow!("a connection to Spry must start with hello"),
                _ => return,
            },
        };
        let _ = connection.send(Response::Failure(failure(&error)), None).await;
    }
}
