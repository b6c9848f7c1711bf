//! A process at home: one task, which answers its requests one at a time.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::socket::UnixCredentials;
use tokio::sync::watch;
use tokio::time::Instant;
use wire::local::request::Kind as Request;
use wire::local::response::Kind as Response;
use wire::local::{Empty, Forward, Holding, Move, Record, Reply, setback::Next};
use wire::peer::envelope::Kind;

use super::abroad::{Abroad, outage, setback};
use super::conversation::{Conversation, Lapse};
use super::ledger::Entry;
use super::placeholders::Holder;
use super::plant::Seedling;
use super::requests::Requests;
use super::slots::Slot;
use super::users::Seat;
use crate::connection::Connection;
use crate::domain::{Domain, failure};
use crate::log;
use crate::resources::Who;
use crate::root::Throwaway;

const DONE: Response = Response::Done(Empty {});

type Answer = (Response, Option<OwnedFd>);

pub struct Process {
    domain: Arc<Domain>,
    founder: Seat,
    /// `None` if it cannot outlast this Spry.
    entry: Option<Entry>,
    abroad: BTreeMap<String, Abroad>,
    _living: watch::Receiver<()>,
}

impl Process {
    pub fn new(domain: &Arc<Domain>, founder: Seat) -> Self {
        Self {
            domain: domain.clone(),
            founder,
            entry: None,
            abroad: BTreeMap::new(),
            _living: domain.living.subscribe(),
        }
    }

    /// Serves a new process. The greeting brings it its lease.
    pub fn start(mut self, connection: Connection, greeting: Option<Response>) {
        let entered = greeting.as_ref().and_then(|_| {
            let complain =
                |error: &_| log(format_args!("a process will not outlast a restart of Spry: {error}"));
            self.domain.ledger.enter(self.founder.uid).inspect_err(complain).ok()
        });
        let (entry, lease) = entered.unzip();
        self.entry = entry;
        if !self.abroad.is_empty() {
            self.record();
        }
        tokio::spawn(async move {
            if let Some(greeting) = greeting {
                // If it has gone, serving it finds that out.
                let _ = connection.send(greeting, lease).await;
            }
            self.serve(connection).await;
            self.see_out().await;
        });
    }

    pub fn adopt(domain: &Arc<Domain>, entry: Entry, record: Record) {
        let founder = domain.users.seat_regardless(entry.founder);
        let mut process = Self { entry: Some(entry), ..Self::new(domain, founder) };
        for Holding { host, slots } in record.holdings {
            if let Some(host) = domain.peers().values().flatten().find(|known| known.key.0[..] == host) {
                let slots = slots.into_iter().map(|number| Slot::hold(host, number)).collect();
                process.abroad.insert(host.name.clone(), Abroad::new(host.clone(), slots));
            }
        }
        tokio::spawn(process.see_out());
    }

    fn record(&self) {
        let holding = |abroad: &Abroad| Holding {
            host: abroad.host.key.0.into(),
            slots: abroad.slots.iter().map(|slot| slot.number).collect(),
        };
        if let Some(entry) = &self.entry {
            entry
                .write(Record { holdings: self.abroad.values().map(holding).collect(), ..Record::default() });
        }
    }

    /// Serves each connection that the process comes back with, until it ends.
    async fn see_out(mut self) {
        while let Some(entry) = &mut self.entry
            && let Some(connection) = entry.await_return().await
        {
            self.serve(connection).await;
        }
        self.entry.into_iter().for_each(Entry::close);
    }

    async fn serve(&mut self, mut connection: Connection) {
        let rules = self.domain.rules.get();
        let may_travel = self.domain.peers().keys().any(|peer| self.founder.may_use(&rules.policy, peer));
        connection.limit = if may_travel { wire::frame::MAX_LENGTH } else { super::MODEST };
        let mut requests = Requests::new(connection);
        while let Ok((request, sender)) = requests.next().await
            && self.founder.could_be(sender.uid())
        {
            let (response, descriptor) = match self.answer(request, sender, &mut requests).await {
                Ok(Some(answer)) => answer,
                Ok(None) => continue,
                Err(error) => (Response::Failure(failure(&error)), None),
            };
            if requests.connection.send(response, descriptor).await.is_err() {
                break;
            }
        }
        self.abroad.values_mut().for_each(Abroad::uproot);
    }

    async fn answer(
        &mut self,
        request: Request,
        sender: UnixCredentials,
        requests: &mut Requests,
    ) -> Result<Option<Answer>> {
        let domain = &*self.domain;
        if matches!(request, Request::Move(_) | Request::Call(_) | Request::Forward(_)) {
            domain.placeholders.sweep();
        }

        let user = || domain.users.account(sender);
        let mut lent =
            || requests.connection.descriptor().context("Spry has run out of descriptors; raise its limit");
        let response = match request {
            Request::Hello(hello) => Response::Welcome(domain.welcome(hello)?),
            Request::Pagemap(_) => {
                return Ok(Some((DONE, Some(domain.root.pagemap(lent().ok(), user())?))));
            }
            Request::Reach(reach) => {
                self.choose(&reach.domain, false)?.reach(reach.insist).await.err().unwrap_or(DONE)
            }
            Request::Plant(plant) => {
                let clone = domain.root.take_clone(lent().ok(), user())?;
                self.plant(&plant.domain, clone, requests).await?
            }
            Request::Move(departure) => self.travel(departure, requests).await?,
            Request::Call(call) => {
                let who = Who { user: user(), ..domain.who() };
                Response::Reply(domain.resources.call(&domain.handles, &who, call).await)
            }
            Request::Release(release) => {
                Response::Reply(domain.controls.release(&domain.who(), release).await)
            }
            Request::Forward(forward) => self.forward(forward).await?,
            Request::Reserve(owner) => return self.reserve(&owner).await.map(Some),
            Request::Settle(description) => {
                domain.placeholders.settle(&lent()?, description);
                reply(Ok(Vec::new()))
            }
            Request::Stdin(handle) => {
                Response::Reply(domain.resources.adopt_stdin(&domain.handles, handle, lent()?))
            }
            Request::Identify(_) => reply(Ok(domain.placeholders.describe(&lent()?))),
            Request::Claim(claim) => {
                reply(domain.claims.decide(self.founder.uid, claim).map(String::into_bytes))
            }
            // The process never leaves its labelled bytes with home's Spry: it keeps them itself.
            Request::Fetch(_) => Response::Snapshot(Vec::new()),
            Request::Fork(_) => {
                return Ok(Some((DONE, Some(self.fork().context("Spry cannot take another process")?))));
            }
            Request::Exec(_) => {
                if !std::mem::take(&mut self.abroad).is_empty() {
                    self.record();
                }
                DONE
            }
            // It crossed with the answer to the move that it was meant for.
            Request::Recall(_) | Request::Consent(_) => return Ok(None),
            Request::Stop(_) | Request::Seal(_) | Request::Unseal(_) | Request::Trace(_) => {
                bail!("only a twin may ask that of Spry")
            }
        };
        Ok(Some((response, None)))
    }

    /// The host of a domain that the process uses. It changes to one that is up only if it has nothing to lose,
    /// or is `opening` something, as a server does when it reloads its keys.
    fn choose(&mut self, name: &str, opening: bool) -> Result<&mut Abroad> {
        let peers = self.domain.peers();
        // A process that has used a domain meets its removal as an outage.
        let former = self.abroad.get(name).map(|abroad| [abroad.host.clone()]);
        let hosts = peers.get(name).map(Vec::as_slice).or(former.as_ref().map(|host| &host[..]));
        let hosts = hosts.with_context(|| format!("cannot visit {name:?}: the policy has no such peer"))?;
        self.check_user(name)?;
        let abroad =
            self.abroad.entry(name.to_owned()).or_insert_with(|| Abroad::new(hosts[0].clone(), Vec::new()));
        if !hosts.iter().any(|host| Arc::ptr_eq(host, &abroad.host)) {
            *abroad = Abroad::new(hosts[0].clone(), Vec::new());
        }
        if (opening || abroad.slots.is_empty())
            && abroad.host.link().is_err()
            && let Some(other) = hosts.iter().find(|host| host.link().is_ok())
        {
            *abroad = Abroad::new(other.clone(), Vec::new());
        }
        Ok(abroad)
    }

    /// A reload may have taken the right away since the last time.
    fn check_user(&self, peer: &str) -> Result<()> {
        let policy = &self.domain.rules.get().policy;
        ensure!(
            !policy.domains.contains_key(peer) || self.founder.may_use(policy, peer),
            "user {} may not use {peer}; add it to that domain's `users:` in home's policy",
            self.founder.uid
        );
        Ok(())
    }

    fn fork(&self) -> Result<OwnedFd> {
        let (ours, theirs) = UnixStream::pair()?;
        let shared = |(name, abroad): (&String, &Abroad)| {
            (name.clone(), Abroad::new(abroad.host.clone(), abroad.slots.clone()))
        };
        let child = Self {
            abroad: self.abroad.iter().map(shared).collect(),
            ..Self::new(&self.domain, self.founder.another()?)
        };
        child.start(Connection::new(ours.into())?, Some(DONE));
        Ok(theirs.into())
    }

    async fn reserve(&mut self, owner: &str) -> Result<Answer> {
        let holder = if owner == self.domain.name {
            Holder::Here(self.domain.handles.clone())
        } else {
            match self.choose(owner, true)?.link(false).await {
                Ok(link) => Holder::Peer(link),
                Err(error) => return Ok((outage(&error), None)),
            }
        };
        Ok(match self.domain.placeholders.reserve(holder, self.founder.another().ok()) {
            Ok((handle, fd)) => {
                (Response::Reply(Reply { result: handle as i64, ..Reply::default() }), Some(fd))
            }
            Err(errno) => (reply(Err(errno)), None),
        })
    }

    /// The call may have been performed even if no answer comes, so it is never sent twice.
    async fn forward(&mut self, Forward { domain, call }: Forward) -> Result<Response> {
        let abroad = self.choose(&domain, false)?;
        let mut conversation =
            match abroad.link(false).await.and_then(|link| abroad.host.probe().map(|()| link)) {
                Ok(link) => Conversation::new(link),
                Err(error) => return Ok(outage(&error)),
            };
        conversation.tell(Kind::Call(call.unwrap_or_default()));
        Ok(match conversation.answer(Instant::now() + abroad.host.timeout()).await {
            Ok(Kind::Reply(reply)) => {
                abroad.host.answered();
                Response::Reply(reply)
            }
            Ok(_) => abroad.judge(conversation.out_of_turn()),
            Err(Lapse::Lost(reason)) => setback(Next::Fail, reason),
            Err(lapse) => abroad.judge(lapse),
        })
    }

    async fn plant(&mut self, name: &str, clone: Throwaway, requests: &mut Requests) -> Result<Response> {
        let domain = self.domain.clone();
        let abroad = self.abroad.get_mut(name).context("a planting must follow `reach`")?;
        tokio::select! {
            planted = abroad.plant(Seedling::dump(&domain, clone)) => Ok(planted),
            error = requests.closed() => Err(error),
        }
    }

    async fn travel(&mut self, departure: Move, requests: &mut Requests) -> Result<Response> {
        let name = departure.domain.clone();
        self.check_user(&name)?;
        if !self.abroad.contains_key(&name) {
            self.choose(&name, false)?;
        }
        let abroad = self.abroad.get_mut(&name).expect("it has been chosen");
        let Some((next, is_new)) = abroad.choose_slots(departure.kept) else { return Ok(abroad.forgotten()) };
        if is_new {
            self.record();
        }
        self.abroad.get_mut(&name).expect("it has been chosen").visit(departure, next, requests).await
    }
}

fn reply(data: rustix::io::Result<Vec<u8>>) -> Response {
    Response::Reply(match data {
        Ok(data) => Reply { data, ..Reply::default() },
        Err(errno) => Reply { result: -i64::from(errno.raw_os_error()), ..Reply::default() },
    })
}
