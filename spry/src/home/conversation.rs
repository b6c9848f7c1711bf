//! Asking a peer about one process, with a deadline.

use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, timeout_at};
use wire::local::Empty;
use wire::local::request_error::Next;
use wire::peer::envelope::Kind;

use super::notices::clip;
use crate::peers::{Host, Link, LiveCount};
use crate::tasks::failure;

/// The slowest that a peer may be at taking in memory, in bytes a second.
const SLOWEST: f64 = (4 << 20) as f64;

/// One twin's life, or one forwarded call. Dropping it has the peer drop the twin.
pub struct Conversation {
    link: Arc<Link>,
    number: u64,
    answers: UnboundedReceiver<Kind>,
    twin: Option<LiveCount>,
}

/// Why there is no answer, with the remedy.
#[derive(derive_more::From)]
pub enum PeerError {
    /// The link or the twin has gone. Another may do better.
    Lost(String),
    /// The peer's `timeout` has passed.
    TimedOut(String),
    /// Another try would fail in the same way.
    #[from]
    Refused(anyhow::Error),
    /// The twin says that the process cannot go on.
    Stopped(String),
}

impl PeerError {
    /// What the process is to do next, and why. A timeout counts against the host.
    pub fn judge(self, host: &Host) -> (Next, String) {
        match self {
            Self::Lost(reason) => (Next::Retry, reason),
            Self::Refused(error) => (Next::Fail, failure(&error).message),
            Self::Stopped(reason) => (Next::Stop, reason),
            Self::TimedOut(reason) => {
                host.strike();
                (Next::Fail, reason)
            }
        }
    }
}

impl Conversation {
    pub fn new(link: Arc<Link>) -> Self {
        let (number, answers) = link.subscribe();
        Self { link, number, answers, twin: None }
    }

    pub fn tell(&mut self, kind: Kind) {
        if matches!(kind, Kind::Plant(_) | Kind::Fork(_)) {
            self.twin = Some(self.link.twins.clone());
        }
        self.link.send(self.number, kind);
    }

    /// A conversation with a fork of this one's twin.
    pub fn fork(&self) -> Self {
        let mut child = Self::new(self.link.clone());
        child.tell(Kind::Fork(self.number));
        child
    }

    pub async fn send_piece(&self, piece: Vec<u8>) -> Result<(), PeerError> {
        if self.is_cut_off() {
            return Err(self.cut_off());
        }
        self.link.send_bulk(self.number, Kind::Piece(piece)).await;
        Ok(())
    }

    /// How long the peer may take over so many bytes of a process.
    pub fn allowance(&self, bytes: u64) -> Duration {
        self.link.timeout + Duration::from_secs_f64(bytes as f64 / SLOWEST)
    }

    /// The peer's next message. Cancel-safe.
    pub async fn answer(&mut self, deadline: Instant) -> Result<Kind, PeerError> {
        self.answer_by(deadline, None).await
    }

    /// The same, for an answer that is never long. No trickle of bytes holds the process for over two timeouts.
    pub async fn short_answer(&mut self, deadline: Instant) -> Result<Kind, PeerError> {
        self.answer_by(deadline, Some(deadline + self.link.timeout)).await
    }

    async fn answer_by(&mut self, mut deadline: Instant, latest: Option<Instant>) -> Result<Kind, PeerError> {
        loop {
            match timeout_at(deadline, self.answers.recv()).await {
                Ok(Some(Kind::Failure(failure))) => {
                    return Err(PeerError::Refused(anyhow!(clip(&failure.message))));
                }
                Ok(Some(Kind::Lost(failure))) => return Err(PeerError::Lost(clip(&failure.message))),
                Ok(Some(Kind::Stop(failure))) => return Err(PeerError::Stopped(clip(&failure.message))),
                Ok(Some(kind)) => return Ok(kind),
                Ok(None) => return Err(self.cut_off()),
                // A long message is arriving, which may be the answer or be ahead of it.
                Err(_) if self.link.is_receiving() && latest.is_none_or(|latest| deadline < latest) => {
                    deadline = Instant::now() + self.link.timeout / 4
                }
                Err(_) => {
                    let Link { peer, timeout, .. } = &*self.link;
                    let reason =
                        format!("{peer} did not answer within {timeout:?}; check its Spry and its `timeout`");
                    return Err(PeerError::TimedOut(reason));
                }
            }
        }
    }

    pub fn is_cut_off(&self) -> bool {
        self.link.is_closed()
    }

    pub fn unexpected_message(&self) -> PeerError {
        anyhow!("{}'s Spry answered out of turn; install the same release on both hosts", self.link.peer)
            .into()
    }

    fn cut_off(&self) -> PeerError {
        if self.link.fell_silent() {
            PeerError::TimedOut(self.link.loss())
        } else {
            PeerError::Lost(self.link.loss())
        }
    }
}

impl Drop for Conversation {
    fn drop(&mut self) {
        self.link.unsubscribe(self.number);
        if self.twin.is_some() {
            self.tell(Kind::End(Empty {}));
        }
    }
}
