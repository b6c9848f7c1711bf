//! A process at home: one task, which answers its requests one at a time.
//!
//! The task owns all that home keeps for the process: an `Abroad` for each domain that it has been to.
//! So when the connection closes, dropping the task ends the process everywhere.

mod abroad;
mod census;
mod claims;
mod hashes;
mod placeholders;
mod plant;
mod proof;
mod requests;

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tokio::time::timeout;
use wire::local::request::Kind as Request;
use wire::local::response::Kind as Response;
use wire::local::{Empty, Forward, Move, Reply};
use wire::peer::{self, envelope::Kind};

use self::abroad::Abroad;
pub use self::census::Census;
use self::census::Number;
pub use self::claims::Claims;
pub use self::hashes::Hashes;
use self::placeholders::Holder;
pub use self::placeholders::Placeholders;
use self::plant::Seedling;
use self::proof::Proof;
use self::requests::Requests;
use crate::connection::{self, Connection};
use crate::domain::{Domain, failure};
use crate::peers::Peer;

const DONE: Response = Response::Done(Empty {});
const NO_TWIN: Response = Response::NoTwin(Empty {});
/// How long a caller has to say hello.
const GREETING: Duration = Duration::from_secs(30);

/// Serves a connection that Spin dialled, if it may start a program here.
pub async fn admit(domain: Arc<Domain>, mut connection: Connection) {
    let Ok(Ok(first)) = timeout(GREETING, connection.receive()).await else { return };
    let welcome = || {
        let (user, own) = (connection.user()?, rustix::process::geteuid());
        ensure!(user == own || user.is_root(), "this Spry serves only root and user {}", own.as_raw());
        let Request::Hello(hello) = first else { bail!("a connection to Spry must start with hello") };
        let Domain { name, home, .. } = &*domain;
        ensure!(domain.is_home(), "this Spry serves {name}, but programs start at {home}; run spin there");
        domain.welcome(hello)
    };
    match welcome() {
        Ok(welcome) => {
            if connection.send(Response::Welcome(welcome), None).await.is_ok() {
                start(&domain, connection);
            }
        }
        Err(error) => drop(connection.send(Response::Failure(failure(&error)), None).await),
    }
}

/// Serves a new program.
pub fn start(domain: &Arc<Domain>, connection: Connection) {
    Process::new(domain, connection).spawn();
}

struct Process {
    domain: Arc<Domain>,
    number: Number,
    requests: Requests,
    abroad: BTreeMap<String, Abroad>,
}

impl Process {
    fn new(domain: &Arc<Domain>, connection: Connection) -> Self {
        Self {
            domain: domain.clone(),
            number: domain.census.enter(),
            requests: Requests::new(connection),
            abroad: BTreeMap::new(),
        }
    }

    fn spawn(mut self) {
        tokio::spawn(async move {
            while let Ok(request) = self.requests.next().await {
                let (response, descriptor) = match self.answer(request).await {
                    Ok(Some(answer)) => answer,
                    Ok(None) => continue,
                    Err(error) => (Response::Failure(failure(&error)), None),
                };
                if self.requests.connection.send(response, descriptor).await.is_err() {
                    break;
                }
            }
        });
    }

    async fn answer(&mut self, request: Request) -> Result<Option<(Response, Option<OwnedFd>)>> {
        if matches!(request, Request::Move(_) | Request::Call(_) | Request::Forward(_)) {
            self.domain.placeholders.sweep();
        }
        Ok(Some(match request {
            Request::Hello(hello) => (Response::Welcome(self.domain.welcome(hello)?), None),
            Request::Pagemap(_) => (DONE, Some(connection::pagemap(self.proof()?.pid())?)),
            Request::Plant(plant) => (self.plant(&plant.domain).await?, None),
            Request::Move(departure) => (self.travel(departure).await?, None),
            Request::Call(call) => {
                (Response::Reply(self.domain.call(&self.domain.handles, call).await), None)
            }
            Request::Forward(forward) => (Response::Reply(self.forward(forward).await?), None),
            Request::Reserve(owner) => self.reserve(&owner).await?,
            Request::Settle(description) => {
                let lent = self.lent()?;
                self.domain.placeholders.settle(&lent, description);
                (reply(Ok(Vec::new())), None)
            }
            Request::Stdin(handle) => {
                let lent = self.lent()?;
                (Response::Reply(self.domain.resources.adopt_stdin(&self.domain.handles, handle, lent)), None)
            }
            Request::Identify(_) => {
                let lent = self.lent()?;
                (reply(Ok(self.domain.placeholders.describe(&lent))), None)
            }
            Request::Claim(claim) => (reply(self.domain.claims.decide(claim).map(String::into_bytes)), None),
            // The process never leaves its labelled bytes with home's Spry: it keeps them itself.
            Request::Fetch(_) => (Response::Snapshot(Vec::new()), None),
            Request::Fork(_) => (DONE, Some(self.fork().context("Spry cannot take another process")?)),
            Request::Exec(_) => {
                self.abroad.values().for_each(|abroad| abroad.tell(Kind::Exec(Empty {})));
                (DONE, None)
            }
            // It crossed with the answer to the move that it was meant for.
            Request::Recall(_) => return Ok(None),
            Request::Stop(_) | Request::Seal(_) | Request::Unseal(_) => {
                bail!("only a twin may ask that of Spry")
            }
        }))
    }

    fn proof(&mut self) -> Result<Proof> {
        Proof::new(self.requests.connection.descriptor())
    }

    fn peer(&self, name: &str) -> Result<Arc<Peer>> {
        let peer = self.domain.peers.get(name).cloned();
        peer.with_context(|| format!("cannot visit {name:?}: the policy has no such peer"))
    }

    /// The peers get the fork before anything that either process says afterwards, so there is no need to
    /// wait for them.
    fn fork(&self) -> Result<OwnedFd> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut child = Self::new(&self.domain, Connection::new(ours.into())?);
        let forked = |(name, abroad): (&String, &Abroad)| (name.clone(), abroad.fork(child.number.get()));
        child.abroad = self.abroad.iter().map(forked).collect();
        child.spawn();
        Ok(theirs.into())
    }

    fn lent(&mut self) -> Result<OwnedFd> {
        self.requests.connection.descriptor().context("Spry has run out of descriptors; raise its limit")
    }

    async fn reserve(&self, owner: &str) -> Result<(Response, Option<OwnedFd>)> {
        let holder = if owner == self.domain.name {
            Holder::Here(self.domain.handles.clone())
        } else {
            Holder::Peer(self.peer(owner)?.link().await.with_context(|| format!("cannot move to {owner}"))?)
        };
        Ok(match self.domain.placeholders.reserve(holder) {
            Ok((handle, fd)) => {
                (Response::Reply(Reply { result: handle as i64, ..Reply::default() }), Some(fd))
            }
            Err(errno) => (reply(Err(errno)), None),
        })
    }

    /// It waits for as long as the peer is alive, since no call blocks there.
    async fn forward(&self, Forward { domain, call }: Forward) -> Result<Reply> {
        let link = self.peer(&domain)?.link().await.with_context(|| format!("cannot reach {domain}"))?;
        let number = self.domain.census.enter();
        let mut answers = link.subscribe(number.get());
        link.send(number.get(), 0, Kind::Call(call.unwrap_or_default()));
        let answer = answers.recv().await;
        link.unsubscribe(number.get());
        match answer.with_context(|| format!("{}; start its Spry again", link.loss()))?.kind {
            Some(Kind::Reply(reply)) => Ok(reply),
            _ => bail!("{domain}'s Spry answered out of turn; install the same release on both hosts"),
        }
    }

    async fn plant(&mut self, name: &str) -> Result<Response> {
        let clone = self.proof()?.into_clone()?;
        let peer = self.peer(name)?;
        if let Some(abroad) = self.abroad.get(name) {
            abroad.ensure_intact()?;
        }
        let planting = async {
            let link = peer.link().await?;
            let seedling = Seedling::dump(&self.domain, clone).await?;
            if self.abroad.get(name).is_none_or(Abroad::is_cut_off) {
                self.abroad.insert(name.to_owned(), Abroad::new(link, self.number.get()));
            }
            seedling.ship(self.abroad.get_mut(name).expect("it was inserted above")).await
        };
        tokio::select! {
            planted = planting => planted.map(|()| DONE),
            error = self.requests.closed() => Err(error),
        }
    }

    async fn travel(&mut self, Move { domain, delta, .. }: Move) -> Result<Response> {
        self.peer(&domain)?;
        let Some(abroad) = self.abroad.get_mut(&domain) else { return Ok(NO_TWIN) };
        abroad.ensure_intact()?;
        if abroad.is_cut_off() {
            return Ok(NO_TWIN);
        }
        abroad.visit(peer::Move { domain: domain.clone(), delta });
        loop {
            tokio::select! {
                biased;
                answer = abroad.answer() => return match answer? {
                    Kind::Move(peer::Move { domain, delta }) => {
                        Ok(Response::Move(Move { domain, delta, snapshot: Vec::new() }))
                    }
                    Kind::NoTwin(_) => Ok(NO_TWIN),
                    _ => Err(abroad.out_of_turn()),
                },
                recall = self.requests.recall() => {
                    recall?;
                    abroad.tell(Kind::Recall(Empty {}));
                }
            }
        }
    }
}

fn reply(data: rustix::io::Result<Vec<u8>>) -> Response {
    Response::Reply(match data {
        Ok(data) => Reply { data, ..Reply::default() },
        Err(errno) => Reply { result: -i64::from(errno.raw_os_error()), ..Reply::default() },
    })
}
