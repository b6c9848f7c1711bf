//! A process at home: one task, which answers its requests one at a time.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use channel::PublicKey;
use nix::sys::socket::UnixCredentials;
use spry_common::Who;
use spry_common::resources::{Failure, number};
use tokio::sync::watch;
use tokio::time::Instant;
use wire::keys;
use wire::local::request::Kind as Request;
use wire::local::request_error::Next;
use wire::local::response::Kind as Response;
use wire::local::{Empty, Forward, Holding, Move, Notice, Record, Reply, notice};
use wire::peer::envelope::Kind;

use super::abroad::{Abroad, fail};
use super::conversation::{Conversation, PeerError};
use super::ledger::{Entry, Return};
use super::notices::{Degradations, clip};
use super::placeholders::Holder;
use super::plant::Dump;
use super::requests::Requests;
use super::slots::Slot;
use super::vet::Expected;
use super::{Home, calls, lines};
use crate::connection::Connection;
use crate::peers::Host;
use crate::root_client::CloneProcess;
use crate::tasks::failure;
use crate::untrusted::Untrusted;
use crate::users::Charge;

const DONE: Response = Response::Done(Empty {});

type Answer = (Response, Option<OwnedFd>);

pub struct Process {
    home: Arc<Home>,
    launcher: Charge,
    /// `None` if the ledger has no entry for the process, which then cannot outlast this Spry.
    entry: Option<Entry>,
    abroad: BTreeMap<String, Abroad>,
    degraded: Degradations,
    _living: watch::Receiver<()>,
}

impl Process {
    pub fn new(home: &Arc<Home>, launcher: Charge) -> Self {
        let (entry, abroad, degraded) = Default::default();
        Self { home: home.clone(), launcher, entry, abroad, degraded, _living: home.living.subscribe() }
    }

    /// Serves a new process. The greeting brings it its lease, so once this returns it can outlast this Spry.
    pub async fn start(mut self, connection: Connection, greeting: Response) {
        let complain = |error: &_| {
            let dir = self.home.ledger.dir().display();
            tracing::warn!(
                "cannot write to the ledger, {dir}: {error}; a process will not outlast this Spry"
            );
        };
        let (entry, lease) = self.home.ledger.enter(self.launcher.uid).inspect_err(complain).ok().unzip();
        self.entry = entry;
        if !self.abroad.is_empty() || !self.degraded.is_empty() {
            self.record();
        }
        // If the process has gone, the first read of its connection fails too.
        let _ = connection.send(greeting, lease).await;
        self.run(connection);
    }

    pub fn run(mut self, connection: Connection) {
        tokio::spawn(async move {
            self.serve(connection).await;
            self.serve_until_exit().await;
        });
    }

    pub fn adopt(home: &Arc<Home>, entry: Entry, record: Record) {
        let launcher = home.domain.users.charge_unchecked(entry.launcher);
        let mut process = Self { entry: Some(entry), ..Self::new(home, launcher) };
        let peers = home.domain.peers();
        for Holding { host, slots, domain: name } in record.holdings {
            let Ok(key) = host[..].try_into().map(PublicKey) else { continue };
            // The policy may lack the host only by mistake, so its slots are held either way.
            let known = peers.values().flatten().find(|known| known.key == key);
            let known = known.filter(|known| name.is_empty() || known.name == name).cloned();
            let host = known.unwrap_or_else(|| Arc::new(Host::former(&name, key)));
            let slots = slots.into_iter().map(|number| Slot::hold(home, key, number)).collect();
            process.abroad.insert(host.name.clone(), Abroad::new(host, slots));
        }
        process.degraded = home.notices.degrade(record.degraded);
        tokio::spawn(process.serve_until_exit());
    }

    fn record(&self) {
        let holding = |(name, abroad): (&String, &Abroad)| Holding {
            host: abroad.slots.first().map_or(abroad.host.key, |slot| slot.host).0.into(),
            slots: abroad.slots.iter().map(|slot| slot.number).collect(),
            domain: name.clone(),
        };
        if let Some(entry) = &self.entry {
            let (holdings, degraded) = (self.abroad.iter().map(holding).collect(), (*self.degraded).clone());
            entry.write(Record { holdings, degraded, ..Record::default() });
        }
    }

    /// Serves each connection that the process comes back with, until it ends.
    async fn serve_until_exit(mut self) {
        while let Some(entry) = &mut self.entry
            && let Some(returned) = entry.await_return().await
        {
            match returned {
                Return::Holder(connection) => self.serve(connection).await,
                Return::Forked(connection, welcome) => match self.child() {
                    Ok(child) => _ = tokio::spawn(child.start(connection, Response::Welcome(welcome))),
                    Err(error) => _ = connection.send(Response::Failure(failure(&error)), None).await,
                },
            }
        }
        self.entry.into_iter().for_each(Entry::close);
    }

    async fn serve(&mut self, mut connection: Connection) {
        let rules = self.home.domain.rules.get();
        let may_travel =
            self.home.domain.peers().keys().any(|peer| self.launcher.may_use(&rules.policy, peer));
        connection.limit = if may_travel { wire::frame::MAX_LENGTH } else { super::MAX_LOCAL_REQUEST };
        let mut requests = Requests::new(connection);
        while let Ok((request, sender)) = requests.next().await
            && self.launcher.could_be(sender.uid())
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
        self.abroad.values_mut().for_each(Abroad::drop_twin);
        for (request, sender) in requests.leftovers() {
            if let Request::Notice(notice) = request {
                self.take_notice(sender, &notice);
            }
        }
    }

    async fn answer(
        &mut self,
        request: Request,
        sender: UnixCredentials,
        requests: &mut Requests,
    ) -> Result<Option<Answer>> {
        let (home, domain) = (&*self.home, &*self.home.domain);
        if matches!(request, Request::Move(_) | Request::Call(_) | Request::Forward(_)) {
            home.placeholders.sweep();
        }

        let user = || domain.users.account(sender);
        let mut descriptor =
            || requests.connection.descriptor().context("Spry has run out of descriptors; raise its limit");
        let response = match request {
            Request::Hello(hello) => Response::Welcome(domain.welcome(hello)?),
            Request::Pagemap(_) => {
                let (root, user) = (domain.root.clone(), user());
                let proof = Untrusted::new(sender.uid(), descriptor().ok().map(Untrusted::into_inner));
                let pagemap = proof.apply(move |proof| root.pagemap(proof, user)).await?;
                return Ok(Some((DONE, Some(pagemap))));
            }
            Request::Reach(reach) if !domain.rules.get().policy.moves_to(&reach.domain) => {
                let (home, peer) = (&domain.name, &reach.domain);
                let reason = format!("{home}'s policy moves no process to {peer}; start the program again");
                fail(&self.choose(peer, false)?.host, Next::Fail, reason)
            }
            Request::Reach(reach) => {
                self.choose(&reach.domain, false)?.reach(reach.insist).await.err().unwrap_or(DONE)
            }
            Request::Plant(plant) => {
                let clone = domain.root.take_clone(descriptor().ok().as_ref().map(AsFd::as_fd), user())?;
                self.plant(&plant.domain, clone, requests).await?
            }
            Request::Move(departure) => self.travel(departure, requests).await?,
            Request::Call(call) => {
                let who = Who { user: user(), ..domain.who() };
                Response::Reply(domain.resources.call_at_home(&home.handles, &who, call).await)
            }
            Request::Release(release) => {
                Response::Reply(domain.controls.release(&domain.who(), release).await)
            }
            Request::Forward(forward) => self.forward(forward).await?,
            Request::Perform(call) => lines::perform(home, &self.launcher, call).await?,
            Request::Line(_) => {
                let line =
                    self.launcher.spare().and_then(|charge| lines::open(self.home.clone(), charge).ok());
                return Ok(Some((DONE, line)));
            }
            Request::StandIn(marker) => {
                let key = home.stand_ins.find(&marker);
                let stand_in = key.map(|key| keys::File { keys: vec![key], ..Default::default() });
                Response::Reply(Reply { stand_in, ..Reply::default() })
            }
            Request::Reserve(owner) => return self.reserve(&owner).await.map(Some),
            Request::Settle(description) => {
                home.placeholders.settle(descriptor()?, description);
                reply(Ok(Vec::new()))
            }
            Request::Stdin(handle) => {
                Response::Reply(domain.resources.adopt_stdin(&home.handles, handle, descriptor()?).await)
            }
            Request::Identify(_) => reply(Ok(home.placeholders.describe(descriptor()?))),
            Request::Claim(claim) => {
                reply(home.claims.decide(self.launcher.uid, claim).map(String::into_bytes))
            }
            // The process never leaves its labelled bytes with home's Spry: it keeps them itself.
            Request::Fetch(_) => Response::Snapshot(Vec::new()),
            Request::Fork(_) => {
                let socket = self.fork().await.context("Spry cannot take another process")?;
                return Ok(Some((DONE, Some(socket))));
            }
            Request::Exec(_) => {
                let (abroad, degraded) =
                    (std::mem::take(&mut self.abroad), std::mem::take(&mut self.degraded));
                if !abroad.is_empty() || !degraded.is_empty() {
                    self.record();
                }
                DONE
            }
            Request::Notice(notice) => {
                self.take_notice(sender, &notice);
                return Ok(None);
            }
            Request::Degraded(degraded) => {
                self.degrade(degraded.reasons);
                return Ok(None);
            }
            // The process sent this before it got the answer to its move.
            Request::Recall(_) | Request::Consent(_) | Request::Supply(_) => return Ok(None),
            Request::Stop(_)
            | Request::Resign(_)
            | Request::Blocked(_)
            | Request::Errand(_)
            | Request::Need(_)
            | Request::Seal(_)
            | Request::Unseal(_)
            | Request::Trace(_) => {
                bail!("only a twin may ask that of Spry")
            }
        };
        Ok(Some((response, None)))
    }

    /// The host of a domain that the process uses: the one that has its snapshots. It turns to one that is up only if
    /// it has nothing to lose, or is `opening` something, as a server does when it reloads its keys.
    fn choose(&mut self, name: &str, opening: bool) -> Result<&mut Abroad> {
        let peers = self.home.domain.peers();
        // A process that has used a domain meets its removal as an outage.
        let former = self.abroad.get(name).map(|abroad| [abroad.host.clone()]);
        let hosts = peers.get(name).map(Vec::as_slice).or(former.as_ref().map(|host| &host[..]));
        let hosts = hosts.with_context(|| format!("cannot visit {name:?}: the policy has no such peer"))?;
        self.check_user(name)?;
        let abroad =
            self.abroad.entry(name.to_owned()).or_insert_with(|| Abroad::new(hosts[0].clone(), Vec::new()));
        let key = abroad.slots.first().map_or(abroad.host.key, |slot| slot.host);
        // Replicas share a key, and the process's open files are at one of them.
        let with_key = hosts.iter().filter(|host| host.key == key);
        let mut host = with_key.min_by_key(|host| !Arc::ptr_eq(host, &abroad.host)).unwrap_or(&hosts[0]);
        if (opening || abroad.slots.is_empty()) && host.link().is_err() {
            host = hosts.iter().find(|host| host.link().is_ok()).unwrap_or(host);
        }
        abroad.turn_to(host);
        Ok(abroad)
    }

    fn take_notice(&mut self, sender: UnixCredentials, notice: &Notice) {
        self.home.notices.take(self.launcher.uid, sender, notice);
        if notice.kind() == notice::Kind::Stop || self.check_user(&notice.peer).is_err() {
            return;
        }
        let peers = self.home.domain.peers();
        let used = self.abroad.get(&notice.peer).map(|abroad| &abroad.host);
        if let Some(host) = used.or_else(|| peers.get(&notice.peer)?.first()) {
            host.counters.failures.record(&clip(&notice.message));
        }
    }

    fn degrade(&mut self, mut reasons: BTreeMap<String, String>) {
        let peers = self.home.domain.peers();
        reasons.retain(|peer, _| peers.contains_key(peer) && self.check_user(peer).is_ok());
        reasons.values_mut().for_each(|reason| *reason = clip(reason));
        self.degraded = self.home.notices.degrade(reasons);
        self.record();
    }

    fn check_user(&self, peer: &str) -> Result<()> {
        self.launcher.check_use(&self.home.domain.rules.get().policy, peer)
    }

    /// A process that shares this one's snapshots.
    fn child(&self) -> Result<Self> {
        Ok(Self {
            abroad: self.abroad.iter().map(|(name, abroad)| (name.clone(), abroad.inherit())).collect(),
            degraded: self.home.notices.degrade((*self.degraded).clone()),
            ..Self::new(&self.home, self.launcher.another()?)
        })
    }

    async fn fork(&self) -> Result<OwnedFd> {
        let (ours, theirs) = UnixStream::pair()?;
        self.child()?.start(Connection::new(ours.into())?, DONE).await;
        Ok(theirs.into())
    }

    async fn reserve(&mut self, owner: &str) -> Result<Answer> {
        let holder = if owner == self.home.domain.name {
            Holder::Here(self.home.handles.clone())
        } else {
            let abroad = self.choose(owner, true)?;
            let link = match abroad.link(false).await {
                Ok(link) => link,
                Err(error) => return Ok((abroad.outage(&error), None)),
            };
            if abroad.settle_here() {
                self.record();
            }
            Holder::Peer(link)
        };
        Ok(match self.home.placeholders.reserve(holder, self.launcher.another().ok()) {
            Ok((handle, fd)) => (Response::Reply(number(handle as i64)), Some(fd)),
            Err(errno) => (reply(Err(errno)), None),
        })
    }

    /// The call may have been performed even if no answer comes, so it is never sent twice.
    async fn forward(&mut self, Forward { domain, call }: Forward) -> Result<Response> {
        let (home, call) = (self.home.clone(), call.unwrap_or_default());
        let (rules, abroad) = (home.domain.rules.get(), self.choose(&domain, false)?);
        let (handle, expected) = (call.handle, Expected::of(&call, &rules.named));
        let mut conversation =
            match abroad.link(false).await.and_then(|link| abroad.host.probe().map(|()| link)) {
                Ok(link) => Conversation::new(link),
                Err(error) => return Ok(abroad.outage(&error)),
            };
        conversation.tell(Kind::Call(call));
        let deadline = Instant::now() + abroad.host.timeout();
        let answer = match expected.may_wait {
            true => conversation.answer(deadline).await,
            false => conversation.short_answer(deadline).await,
        };
        Ok(match answer {
            Ok(Kind::Reply(reply)) => {
                let Some(mut reply) = expected.vet(reply, &domain, &rules.named) else {
                    let reason = format!("{domain}'s reply does not fit the call; ask its owner");
                    return Ok(fail(&abroad.host, Next::Fail, reason));
                };
                if let Some((file, path)) = reply.stand_in.take().zip(expected.path) {
                    reply = calls::take_in(&home, &domain, handle, &path, file);
                }
                abroad.succeed();
                if !reply.refusal.is_empty() {
                    abroad.host.counters.failures.record(&reply.refusal);
                }
                Response::Reply(reply)
            }
            Ok(_) => abroad.judge(conversation.unexpected_message()),
            Err(PeerError::Lost(reason)) => fail(&abroad.host, Next::Fail, reason),
            Err(error) => abroad.judge(error),
        })
    }

    async fn plant(&mut self, name: &str, clone: CloneProcess, requests: &mut Requests) -> Result<Response> {
        let home = self.home.clone();
        let abroad = self.abroad.get_mut(name).context("a planting must follow `reach`")?;
        tokio::select! {
            planted = abroad.plant(Dump::dump(&home, clone)) => Ok(planted),
            error = requests.closed() => Err(error),
        }
    }

    async fn travel(&mut self, departure: Move, requests: &mut Requests) -> Result<Response> {
        let name = departure.domain.clone();
        self.check_user(&name)?;
        if self.abroad.get(&name).is_none_or(|abroad| abroad.host.is_retired() || abroad.is_stranded()) {
            self.choose(&name, false)?;
        }
        let abroad = self.abroad.get_mut(&name).expect("it has been chosen");
        if let Some(refusal) = abroad.refuse_if_stranded() {
            return Ok(refusal);
        }
        let Some((next, is_new)) = abroad.choose_slots(&self.home, departure.kept) else {
            return Ok(abroad.unrecorded(&self.home));
        };
        if is_new {
            self.record();
        }
        self.abroad.get_mut(&name).expect("it has been chosen").visit(departure, next, requests).await
    }
}

fn reply(data: rustix::io::Result<Vec<u8>>) -> Response {
    Response::Reply(match data {
        Ok(data) => Reply { data, ..Reply::default() },
        Err(errno) => Failure::from(errno).into(),
    })
}
