//! One open channel to a peer, shared by every process.
//!
//! Any task may queue a message on the `Link`; its `Driver` sends them in order. Bulk data waits its turn
//! outside the queue, so a move is never behind more than one piece of a planting. A link that has
//! closed never reopens: the peer has forgotten every process that used it.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use channel::{Channel, Receiver, Sender, Stream};
use prost::Message;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::{MissedTickBehavior, interval};
use wire::local::Empty;
use wire::peer::Envelope;
use wire::peer::envelope::Kind;

use super::Capture;

const HEARTBEAT: Duration = Duration::from_secs(1);
/// How many heartbeats the peer may miss. Closing costs every process its state there, so be slow to.
const MAX_MISSED: u32 = 10;

/// A message, with the turn that it holds if it is bulk data.
type Queued = (Envelope, Option<OwnedSemaphorePermit>);

pub struct Link {
    pub peer: String,
    queue: UnboundedSender<Queued>,
    bulk: Arc<Semaphore>,
    /// At home: where each process's answers go. Empty once the link has closed.
    routes: Mutex<HashMap<u64, UnboundedSender<Envelope>>>,
    /// Why the link closed.
    closed: OnceLock<String>,
    closing: Notify,
}

impl Link {
    pub fn new<S>(peer: &str, channel: Channel<S>) -> (Arc<Self>, Driver<S>) {
        let (queue, queued) = unbounded_channel();
        let link = Arc::new(Self {
            peer: peer.to_owned(),
            queue,
            bulk: Arc::new(Semaphore::new(1)),
            routes: Mutex::default(),
            closed: OnceLock::new(),
            closing: Notify::new(),
        });
        (link.clone(), Driver { link, channel, queued })
    }

    /// Queues a message. On a closed link it is dropped: the sender finds out when it waits for an answer.
    pub fn send(&self, process: u64, turn: u64, kind: Kind) {
        let _ = self.queue.send((Envelope { process, turn, kind: Some(kind) }, None));
    }

    /// Like `send`, once the bulk data before it has gone.
    pub async fn send_bulk(&self, process: u64, turn: u64, kind: Kind) {
        let permit = self.bulk.clone().acquire_owned().await.ok();
        let _ = self.queue.send((Envelope { process, turn, kind: Some(kind) }, permit));
    }

    /// The peer's messages about a process. They end when the link closes.
    pub fn subscribe(&self, process: u64) -> UnboundedReceiver<Envelope> {
        let (route, answers) = unbounded_channel();
        if !self.is_closed() {
            self.routes().insert(process, route);
        }
        answers
    }

    pub fn unsubscribe(&self, process: u64) {
        self.routes().remove(&process);
    }

    /// Hands a message to its process, unless that has ended meanwhile.
    pub fn route(&self, envelope: Envelope) -> Result<()> {
        use Kind::{Failure, Move, NoTwin, Planted, Reply, Want};
        let Some(Move(_) | Want(_) | Planted(_) | NoTwin(_) | Failure(_) | Reply(_)) = envelope.kind else {
            bail!("it sent a message that only home may send");
        };
        if let Some(route) = self.routes().get(&envelope.process) {
            let _ = route.send(envelope);
        }
        Ok(())
    }

    pub fn close(&self, reason: &str) {
        self.closed.get_or_init(|| reason.to_owned());
        self.routes().clear();
        self.closing.notify_one();
    }

    pub fn is_closed(&self) -> bool {
        self.closed.get().is_some()
    }

    /// What to say of a link that has closed.
    pub fn loss(&self) -> String {
        format!("lost the link to {}: {}", self.peer, self.closed.get().map_or("it closed", String::as_str))
    }

    fn routes(&self) -> MutexGuard<'_, HashMap<u64, UnboundedSender<Envelope>>> {
        self.routes.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct Driver<S> {
    link: Arc<Link>,
    channel: Channel<S>,
    queued: UnboundedReceiver<Queued>,
}

impl<S: Stream> Driver<S> {
    /// Carries messages both ways until the link closes.
    pub async fn run(mut self, capture: Option<&Capture>, deliver: impl FnMut(Envelope) -> Result<()>) {
        let error = tokio::select! {
            biased;
            () = self.link.closing.notified() => return,
            Err(error) = write(&mut self.channel.sender, &mut self.queued) => error,
            Err(error) = read(&mut self.channel.receiver, &self.link, capture, deliver) => error,
        };
        self.link.close(&format!("{error:#}"));
    }
}

async fn write<S: Stream>(
    sender: &mut Sender<S>,
    queued: &mut UnboundedReceiver<Queued>,
) -> Result<Infallible> {
    loop {
        let (envelope, turn) = queued.recv().await.context("nothing can use it")?;
        sender.send(&envelope.encode_to_vec()).await?;
        drop(turn);
    }
}

async fn read<S: Stream>(
    receiver: &mut Receiver<S>,
    link: &Link,
    capture: Option<&Capture>,
    mut deliver: impl FnMut(Envelope) -> Result<()>,
) -> Result<Infallible> {
    let mut heartbeat = interval(HEARTBEAT);
    // Time that this Spry spends stalled is not held against the peer.
    heartbeat.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let (mut progress, mut missed) = (receiver.progress(), 0);
    loop {
        tokio::select! {
            biased;
            _ = heartbeat.tick() => {
                missed = if progress == receiver.progress() { missed + 1 } else { 0 };
                progress = receiver.progress();
                if missed >= MAX_MISSED {
                    bail!("it has been silent for {} seconds", (HEARTBEAT * missed).as_secs());
                }
                link.send(0, 0, Kind::Alive(Empty {}));
            }
            message = receiver.receive() => match decode(&message?, capture)? {
                Envelope { kind: Some(Kind::Alive(_)), .. } => {}
                envelope => deliver(envelope)?,
            },
        }
    }
}

/// Every message from a peer comes through here, so the capture is complete.
pub fn decode(message: &[u8], capture: Option<&Capture>) -> Result<Envelope> {
    if let Some(capture) = capture {
        capture.record(message)?;
    }
    Envelope::decode(message).context("it sent a malformed message")
}
