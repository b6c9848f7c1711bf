//! Sorts home's messages by conversation.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Result, bail};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use wire::peer::Envelope;
use wire::peer::envelope::Kind;

use super::{Guests, Pool, Vault, Visitor};
use crate::domain::Domain;
use crate::peers::Link;
use crate::resources::{Handles, Who};

/// The twins of one link, and the files that they have open. Dropping it ends them all.
pub struct Visitors {
    guests: Arc<Guests>,
    conversations: HashMap<u64, UnboundedSender<Kind>>,
}

impl Visitors {
    pub fn new(domain: Arc<Domain>, link: Arc<Link>) -> Result<Self> {
        let home = link.clone();
        let handles = Handles::new(move |ready| home.send(0, Kind::Ready(ready)))?;
        let vault = Vault::open(&domain.vault, &domain.key(), link.key)?;
        let pool = Pool::new(domain.settings().twins.most);
        Ok(Self {
            guests: Arc::new(Guests { domain, link, handles, vault, pool }),
            conversations: HashMap::new(),
        })
    }

    /// Never waits. An error closes the link.
    pub fn deliver(&mut self, Envelope { conversation, kind }: Envelope) -> Result<()> {
        let guests = &self.guests;
        match kind {
            Some(Kind::Plant(plant)) => {
                let (sender, letters) = unbounded_channel();
                self.conversations.insert(conversation, sender);
                Visitor::spawn(
                    guests.clone(),
                    Mailbox { link: guests.link.clone(), conversation, letters },
                    plant,
                );
            }
            Some(
                letter @ (Kind::Piece(_)
                | Kind::Move(_)
                | Kind::Recall(_)
                | Kind::Consent(_)
                | Kind::Abandon(_)),
            ) => {
                let Some(sender) = self.conversations.get(&conversation) else {
                    bail!("it spoke of a twin that it has not planted");
                };
                // Its task ends early only after it has reported a failure.
                let _ = sender.send(letter);
            }
            Some(Kind::End(_)) => drop(self.conversations.remove(&conversation)),
            Some(Kind::Expect(handle)) => guests.handles.expect(handle),
            Some(Kind::Forget(handle)) => guests.handles.forget(handle),
            Some(Kind::Keep(keep)) => guests.vault.keep_only(&keep.slots),
            Some(Kind::Discard(slot)) => guests.vault.discard(slot),
            Some(Kind::Call(call)) => {
                let guests = guests.clone();
                tokio::spawn(async move {
                    let who = Who { forwarded: true, ..guests.who() };
                    let reply = guests.domain.resources.call(&guests.handles, &who, call).await;
                    guests.link.counters.failures.succeeded();
                    guests.link.send(conversation, Kind::Reply(guests.noting_refusal(reply)));
                });
            }
            _ => bail!("it sent a message that home may not send"),
        }
        Ok(())
    }
}

/// One twin's conversation with home.
pub struct Mailbox {
    link: Arc<Link>,
    conversation: u64,
    letters: UnboundedReceiver<Kind>,
}

impl Mailbox {
    /// `None` once the conversation has ended. Cancel-safe, as is `piece`.
    pub async fn next(&mut self) -> Option<Kind> {
        self.letters.recv().await
    }

    /// Waits in the middle of a planting.
    pub async fn piece(&mut self) -> Result<Vec<u8>> {
        let Some(Kind::Piece(piece)) = self.next().await else { bail!("home is no longer waiting") };
        Ok(piece)
    }

    /// Whether home has ended the conversation, though some of its letters may be unread.
    pub fn is_over(&self) -> bool {
        self.letters.is_closed() || self.link.is_closed()
    }

    pub fn answer(&self, kind: Kind) {
        self.link.send(self.conversation, kind);
    }
}
