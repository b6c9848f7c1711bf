//! Sorts home's messages by process.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Result, bail};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use wire::peer::envelope::Kind;
use wire::peer::{Envelope, Move, Plant};

use super::Visitor;
use crate::domain::Domain;
use crate::peers::Link;
use crate::resources::Handles;

pub enum Event {
    Plant(Plant),
    Piece(Vec<u8>),
    Move(Move),
    /// The child's mailbox, where its messages wait until the parent has got this far.
    Fork(Box<Mailbox>),
    Exec,
    Recall,
}

/// An event, and the turn that it belongs to.
type Letter = (u64, Event);

/// The processes of one link, and the files that they have open. Dropping it ends them all.
pub struct Visitors {
    domain: Arc<Domain>,
    link: Arc<Link>,
    handles: Arc<Handles>,
    slots: HashMap<u64, UnboundedSender<Letter>>,
}

impl Visitors {
    pub fn new(domain: Arc<Domain>, link: Arc<Link>) -> Result<Self> {
        let home = link.clone();
        let handles = Handles::new(move |ready| home.send(0, 0, Kind::Ready(ready)))?;
        Ok(Self { domain, link, handles, slots: HashMap::new() })
    }

    /// Never waits. An error closes the link.
    pub fn deliver(&mut self, Envelope { process, turn, kind }: Envelope) -> Result<()> {
        let event = match kind {
            Some(Kind::Plant(plant)) => {
                if !self.slots.contains_key(&process) {
                    Visitor::new(self.domain.clone(), self.handles.clone(), self.open(process)).spawn();
                }
                Event::Plant(plant)
            }
            Some(Kind::Piece(piece)) => Event::Piece(piece),
            Some(Kind::Move(arrival)) => Event::Move(arrival),
            Some(Kind::Fork(child)) => Event::Fork(Box::new(self.open(child))),
            Some(Kind::Exec(_)) => Event::Exec,
            Some(Kind::Recall(_)) => Event::Recall,
            Some(Kind::End(_)) => {
                self.slots.remove(&process);
                return Ok(());
            }
            Some(Kind::Expect(handle)) => {
                self.handles.expect(handle);
                return Ok(());
            }
            Some(Kind::Forget(handle)) => {
                self.handles.forget(handle);
                return Ok(());
            }
            Some(Kind::Call(call)) => {
                let (domain, link, handles) = (self.domain.clone(), self.link.clone(), self.handles.clone());
                tokio::spawn(async move {
                    link.send(process, turn, Kind::Reply(domain.forwarded(&handles, call).await));
                });
                return Ok(());
            }
            _ => bail!("it sent a message that home may not send"),
        };
        match self.slots.get(&process).map(|slot| slot.send((turn, event))) {
            Some(Ok(())) => Ok(()),
            _ => bail!("it spoke of a process that has not been here"),
        }
    }

    fn open(&mut self, process: u64) -> Mailbox {
        let (slot, letters) = unbounded_channel();
        self.slots.insert(process, slot);
        Mailbox { link: self.link.clone(), process, letters, held: None, turn: 0 }
    }
}

/// One process's conversation with home.
pub struct Mailbox {
    link: Arc<Link>,
    process: u64,
    letters: UnboundedReceiver<Letter>,
    /// A letter that cut a planting or a visit short, and is next.
    held: Option<Letter>,
    turn: u64,
}

impl Mailbox {
    /// `None` once the process has ended. Cancel-safe, as are `piece` and `recall`.
    pub async fn next(&mut self) -> Option<Event> {
        let (turn, event) = match self.held.take() {
            Some(letter) => letter,
            None => self.letters.recv().await?,
        };
        self.turn = turn;
        Some(event)
    }

    /// Waits in the middle of a planting.
    pub async fn piece(&mut self) -> Result<Vec<u8>> {
        match self.letters.recv().await {
            Some((_, Event::Piece(piece))) => Ok(piece),
            other => self.abandon(other),
        }
    }

    /// Waits in the middle of a visit.
    pub async fn recall(&mut self) -> Result<()> {
        match self.letters.recv().await {
            Some((_, Event::Recall)) => Ok(()),
            other => self.abandon(other),
        }
    }

    fn abandon<T>(&mut self, next: Option<Letter>) -> Result<T> {
        self.held = next;
        bail!("home is no longer waiting")
    }

    pub fn answer(&self, kind: Kind) {
        self.link.send(self.process, self.turn, kind);
    }
}
