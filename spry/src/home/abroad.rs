//! Home's hold on what one peer keeps for one process: a twin and a snapshot.

use std::sync::Arc;

use anyhow::{Result, anyhow, bail, ensure};
use tokio::sync::mpsc::UnboundedReceiver;
use wire::local::Empty;
use wire::peer::envelope::Kind;
use wire::peer::{Envelope, Move};

use crate::peers::Link;

/// Dropping it has the peer forget the process.
pub struct Abroad {
    link: Arc<Link>,
    process: u64,
    answers: UnboundedReceiver<Envelope>,
    /// The request that is waiting for its answer. Answers to earlier ones, which were given up, are skipped.
    turn: u64,
    /// Whether the process or an ancestor has run there, and so may refer to a snapshot or handles.
    visited: bool,
}

impl Abroad {
    pub fn new(link: Arc<Link>, process: u64) -> Self {
        Self { answers: link.subscribe(process), link, process, turn: 0, visited: false }
    }

    pub fn fork(&self, child: u64) -> Self {
        self.tell(Kind::Fork(child));
        let mut forked = Self::new(self.link.clone(), child);
        forked.visited = self.visited;
        forked
    }

    pub fn peer(&self) -> &str {
        &self.link.peer
    }

    pub fn is_cut_off(&self) -> bool {
        self.link.is_closed()
    }

    /// Fails if the process may refer to something that the peer no longer has. On a new link, its
    /// holes would have nothing to fill them and its files would be closed.
    pub fn ensure_intact(&self) -> Result<()> {
        ensure!(!(self.visited && self.is_cut_off()), self.lost());
        Ok(())
    }

    /// Sends a message that has no answer.
    pub fn tell(&self, kind: Kind) {
        self.link.send(self.process, self.turn, kind);
    }

    pub fn ask(&mut self, kind: Kind) {
        self.turn += 1;
        self.tell(kind);
    }

    pub fn visit(&mut self, departure: Move) {
        self.visited = true;
        self.ask(Kind::Move(departure));
    }

    pub async fn send_piece(&self, piece: Vec<u8>) -> Result<()> {
        ensure!(!self.is_cut_off(), self.lost());
        self.link.send_bulk(self.process, self.turn, Kind::Piece(piece)).await;
        Ok(())
    }

    /// The peer's next message in this turn. Cancel-safe. It waits for as long as the peer is alive.
    pub async fn answer(&mut self) -> Result<Kind> {
        while let Some(Envelope { turn, kind, .. }) = self.answers.recv().await {
            match kind {
                Some(Kind::Failure(failure)) if turn == self.turn => bail!(failure.message),
                Some(kind) if turn == self.turn => return Ok(kind),
                _ => {}
            }
        }
        bail!(self.lost())
    }

    pub fn out_of_turn(&self) -> anyhow::Error {
        anyhow!("{}'s Spry answered out of turn; install the same release on both hosts", self.peer())
    }

    fn lost(&self) -> String {
        let loss = self.link.loss();
        format!("{loss}; what this process kept there is gone, so restart it once that Spry is running")
    }
}

impl Drop for Abroad {
    fn drop(&mut self) {
        self.link.unsubscribe(self.process);
        self.tell(Kind::End(Empty {}));
    }
}
