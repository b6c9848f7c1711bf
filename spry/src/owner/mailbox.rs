//! Sorts home's messages by conversation.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use prost::Message;
use spry_common::Who;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, error::SendError, unbounded_channel};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use wire::local::call::Op;
use wire::local::{Read, Reply};
use wire::peer::Envelope;
use wire::peer::envelope::Kind;

use super::visit::TwinTask;
use super::{Owner, Pool, Session, Vault};
use crate::peers::Link;
use crate::resources::Handles;

/// Bytes for one link's unanswered calls. Each counts its request, its longest reply, and [`OVERHEAD`].
const ROOM: usize = 1 << 30;
const OVERHEAD: usize = 16 << 10;
const LONGEST_REPLY: usize = 1 << 20;

/// The twins of one link, and the files that they have open. Dropping it ends them all.
pub struct Dispatcher {
    session: Arc<Session>,
    conversations: HashMap<u64, UnboundedSender<Mail>>,
    /// In bytes, for calls and replies that are under way.
    room: Arc<Semaphore>,
}

impl Dispatcher {
    pub fn new(owner: Arc<Owner>, link: Arc<Link>) -> Result<Self> {
        let (domain, home) = (owner.domain.clone(), link.clone());
        let handles = Handles::new(move |ready| home.send(0, Kind::Ready(ready)))?;
        let vault = Vault::open(&domain.vault(), &domain.key(), link.key)?;
        let pool = Pool::new(domain.settings().twins.most);
        let session = Arc::new(Session { domain, owner, link, handles, vault, pool });
        Ok(Self { session, conversations: HashMap::new(), room: Semaphore::new(ROOM).into() })
    }

    /// Never waits. An error closes the link.
    pub fn deliver(&mut self, Envelope { conversation, kind }: Envelope) -> Result<()> {
        use Kind::{Abandon, Consent, Move, Piece, Recall, Supply};
        let session = &self.session;
        match kind {
            Some(Kind::Plant(_)) if !session.domain.rules.get().policy.moves_to(&session.domain.name) => {
                bail!("it sent a process, which this domain's policy does not ask for")
            }
            Some(Kind::Plant(plant)) => {
                tokio::spawn(TwinTask::plant(session.clone(), self.start(conversation), plant));
            }
            Some(Kind::Fork(parent)) => {
                let parent = self.sender(parent)?.clone();
                if let Err(SendError(Mail::Child(child))) = parent.send(Mail::Child(self.start(conversation)))
                {
                    TwinTask::start(self.session.clone(), child, None, Default::default());
                }
            }
            Some(message @ (Piece(_) | Move(_) | Recall(_) | Consent(_) | Supply(_) | Abandon(_))) => {
                // If the twin's task has ended, it has told home why.
                let _ = self.sender(conversation)?.send(Mail::Message(message));
            }
            Some(Kind::End(_)) => drop(self.conversations.remove(&conversation)),
            Some(Kind::Expect(handle)) => session.handles.expect(handle),
            Some(Kind::Perform(request)) => {
                let (session, room) = (session.clone(), self.make_room(request.encoded_len())?);
                tokio::spawn(async move {
                    let Session { domain, handles, .. } = &*session;
                    let reply = domain.resources.perform(handles, &session.who_forwards(), request).await;
                    if reply.result >= 0 {
                        session.link.counters.calls.add();
                    }
                    session.answer(conversation, reply, room);
                });
            }
            Some(Kind::Forget(handle)) => session.handles.forget(handle),
            Some(Kind::Keep(keep)) => session.vault.keep_only(&keep.slots),
            Some(Kind::Discard(slot)) => session.vault.discard(slot),
            Some(Kind::Call(call)) => {
                let reply_size = match &call.op {
                    Some(Op::Read(Read { length, .. }) | Op::ReadDir(length)) => {
                        LONGEST_REPLY.min(*length as usize)
                    }
                    Some(Op::Open(_)) => LONGEST_REPLY,
                    _ => 0,
                };
                let (session, room) = (session.clone(), self.make_room(call.encoded_len() + reply_size)?);
                tokio::spawn(async move {
                    let handle = call.handle;
                    let reply =
                        session.domain.resources.call(&session.handles, &session.who_forwards(), call).await;
                    if reply.stand_in.is_some() {
                        // Home's Spry serves it from now on.
                        session.handles.forget(handle);
                    }
                    session.answer(conversation, reply, room);
                });
            }
            _ => bail!("it sent a message that home may not send"),
        }
        Ok(())
    }

    fn start(&mut self, conversation: u64) -> Mailbox {
        let (sender, queue) = unbounded_channel();
        self.conversations.insert(conversation, sender);
        Mailbox { link: self.session.link.clone(), conversation, queue }
    }

    fn sender(&self, conversation: u64) -> Result<&UnboundedSender<Mail>> {
        self.conversations.get(&conversation).context("it spoke of a twin that it has not planted")
    }

    /// A host that calls faster than it is answered, or takes no replies, loses its link before it fills memory.
    fn make_room(&self, bytes: usize) -> Result<OwnedSemaphorePermit> {
        let room = self.room.clone().try_acquire_many_owned((bytes + OVERHEAD).try_into()?);
        room.ok().context("it has too many calls unanswered")
    }
}

impl Session {
    /// Who a call is from, if its process has stayed at home.
    fn who_forwards(&self) -> Who {
        Who { forwarded: true, ..self.who() }
    }

    fn answer(&self, conversation: u64, reply: Reply, room: OwnedSemaphorePermit) {
        self.link.counters.failures.succeeded();
        self.link.send_holding(conversation, Kind::Reply(self.noting_refusal(reply)), Some(room));
    }
}

/// One twin's conversation with home.
pub struct Mailbox {
    link: Arc<Link>,
    conversation: u64,
    queue: UnboundedReceiver<Mail>,
}

#[expect(clippy::large_enum_variant, reason = "most are messages")]
pub enum Mail {
    Message(Kind),
    /// A conversation that wants a fork of this twin. Home asks for one only between visits.
    Child(Mailbox),
}

impl Mailbox {
    /// `None` once the conversation has ended. Cancel-safe.
    pub async fn next_mail(&mut self) -> Option<Mail> {
        self.queue.recv().await
    }

    /// The same, during a planting or a visit, which a request for a fork ends.
    pub async fn next(&mut self) -> Option<Kind> {
        if let Mail::Message(message) = self.next_mail().await? { Some(message) } else { None }
    }

    /// Whether home has ended the conversation, though some of its messages may be unread.
    pub fn is_over(&self) -> bool {
        self.queue.is_closed() || self.link.is_closed()
    }

    pub fn answer(&self, kind: Kind) {
        self.link.send(self.conversation, kind);
    }
}
