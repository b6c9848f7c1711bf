//! One open channel to a peer, shared by every process.
//!
//! Any task may queue a message on the `Link`; its `Driver` sends them in order. Bulk data waits its turn
//! outside the queue, so a move is never behind more than one piece of a planting. A link that has
//! closed never reopens: the peer has dropped every twin and file that used it.

use std::collections::HashMap;
use std::convert::Infallible;
use std::fs::File;
use std::io::Write;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use channel::{Channel, PublicKey, Receiver, Sender, Stream};
use prost::Message;
use prost::bytes::Bytes;
use spry_common::Locked;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::{MissedTickBehavior, interval};
use wire::peer::Envelope;
use wire::peer::envelope::Kind;

use super::{Counters, Host, LiveCount};

/// Each end sends four heartbeats within the shorter of their timeouts, and at least this often.
const SLOWEST_BEAT: Duration = Duration::from_secs(1);
const FASTEST_BEAT: Duration = Duration::from_millis(10);

/// A message, with what it holds until it has gone: a turn for bulk data, or room for a reply.
type Queued = (Envelope, Option<OwnedSemaphorePermit>);

pub struct Link {
    pub peer: String,
    pub key: PublicKey,
    pub timeout: Duration,
    /// Shared with the link's host.
    pub counters: Arc<Counters>,
    pub twins: LiveCount,
    queue: UnboundedSender<Queued>,
    bulk: Arc<Semaphore>,
    /// At home: where each conversation's answers go. Empty once the link has closed.
    routes: Mutex<HashMap<u64, UnboundedSender<Kind>>>,
    conversations: AtomicU64,
    /// At the last heartbeat, a long message was on its way in.
    receiving: AtomicBool,
    silent: AtomicBool,
    /// Why the link closed.
    closed: OnceLock<String>,
    closing: Notify,
}

impl Link {
    pub fn new<S>(host: &Host, channel: Channel<S>) -> (Arc<Self>, Driver<S>) {
        let (queue, queued) = unbounded_channel();
        let link = Arc::new(Self {
            peer: host.name.clone(),
            key: host.key,
            timeout: host.timeout(),
            counters: host.counters.clone(),
            twins: LiveCount::default(),
            queue,
            bulk: Arc::new(Semaphore::new(1)),
            routes: Mutex::default(),
            conversations: AtomicU64::new(1),
            receiving: AtomicBool::default(),
            silent: AtomicBool::default(),
            closed: OnceLock::new(),
            closing: Notify::new(),
        });
        (link.clone(), Driver { link, channel, queued })
    }

    /// Queues a message. On a closed link it is dropped: the sender finds out when it waits for an answer.
    pub fn send(&self, conversation: u64, kind: Kind) {
        self.send_holding(conversation, kind, None);
    }

    /// Like `send`, and keeps any permit until the message has gone.
    pub fn send_holding(&self, conversation: u64, kind: Kind, permit: Option<OwnedSemaphorePermit>) {
        let _ = self.queue.send((Envelope { conversation, kind: Some(kind) }, permit));
    }

    /// Like `send`, once the bulk data before it has gone.
    pub async fn send_bulk(&self, conversation: u64, kind: Kind) {
        self.send_holding(conversation, kind, self.bulk.clone().acquire_owned().await.ok());
    }

    /// A new conversation's number, and the peer's messages in it. They end when the link closes.
    pub fn subscribe(&self) -> (u64, UnboundedReceiver<Kind>) {
        let (conversation, (route, answers)) =
            (self.conversations.fetch_add(1, Relaxed), unbounded_channel());
        if !self.is_closed() {
            self.routes.locked().insert(conversation, route);
        }
        (conversation, answers)
    }

    pub fn unsubscribe(&self, conversation: u64) {
        self.routes.locked().remove(&conversation);
    }

    /// Hands a message to its conversation, unless that has ended meanwhile.
    pub fn route(&self, Envelope { conversation, kind }: Envelope) -> Result<()> {
        use Kind::{
            Acting, Blocked, Failure, Forgotten, Lost, Move, Need, NoTwin, Planted, Reply, Stop, Want,
        };
        let Some(
            kind @ (Move(_) | Want(_) | Planted(_) | Reply(_) | Acting(_) | Need(_) | NoTwin(_)
            | Forgotten(_) | Blocked(_) | Failure(_) | Lost(_) | Stop(_)),
        ) = kind
        else {
            bail!("it sent a message that only home may send");
        };
        if let Some(route) = self.routes.locked().get(&conversation) {
            let _ = route.send(kind);
        }
        Ok(())
    }

    pub fn is_receiving(&self) -> bool {
        self.receiving.load(Relaxed)
    }

    /// Whether it closed because the peer's timeout passed.
    pub fn fell_silent(&self) -> bool {
        self.silent.load(Relaxed)
    }

    pub fn close(&self, reason: &str) {
        self.closed.get_or_init(|| reason.to_owned());
        self.routes.locked().clear();
        self.closing.notify_one();
    }

    pub fn is_closed(&self) -> bool {
        self.closed.get().is_some()
    }

    /// What to say of a link that has closed.
    pub fn loss(&self) -> String {
        let why = self.closed.get().map_or("it closed", String::as_str);
        format!("lost the link to {}: {why}; check that its Spry is running", self.peer)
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
    let mut is_due = false;
    loop {
        let (envelope, turn) = queued.recv().await.context("nothing can use it")?;
        sender.queue(&envelope.encode_to_vec()).await?;
        // Messages share a packet if they can. The call that uses a handle is about to follow its `expect`.
        is_due |= !matches!(envelope.kind, Some(Kind::Expect(_)));
        if queued.is_empty() && std::mem::take(&mut is_due) {
            sender.flush().await?;
        }
        drop(turn);
    }
}

async fn read<S: Stream>(
    receiver: &mut Receiver<S>,
    link: &Link,
    capture: Option<&Capture>,
    mut deliver: impl FnMut(Envelope) -> Result<()>,
) -> Result<Infallible> {
    let beat = |timeout: Duration| {
        let mut heartbeat = interval((timeout.min(link.timeout) / 4).clamp(FASTEST_BEAT, SLOWEST_BEAT));
        // Time that this Spry spends stalled is not held against the peer.
        heartbeat.set_missed_tick_behavior(MissedTickBehavior::Delay);
        heartbeat
    };
    let (mut heartbeat, mut their_timeout) = (beat(link.timeout), None);
    // Counts of records: at the last heartbeat, and at the end of the last message.
    let (mut progress, mut whole, mut silence) = (receiver.progress(), receiver.progress(), Duration::ZERO);
    loop {
        tokio::select! {
            biased;
            _ = heartbeat.tick() => {
                let is_silent = std::mem::replace(&mut progress, receiver.progress()) == progress;
                link.receiving.store(!is_silent && progress != whole, Relaxed);
                silence = if is_silent { silence + heartbeat.period() } else { Duration::ZERO };
                if silence > link.timeout {
                    link.silent.store(true, Relaxed);
                    bail!("it has been silent for {:?}", link.timeout);
                }
                link.send(0, Kind::Alive(link.timeout.as_millis() as u32));
            }
            message = receiver.receive() => {
                whole = receiver.progress();
                match decode(message?, capture)? {
                    Envelope { kind: Some(Kind::Alive(timeout)), .. } => {
                        if their_timeout.replace(timeout) != Some(timeout) {
                            heartbeat = beat(Duration::from_millis(timeout.into()));
                        }
                    }
                    envelope => deliver(envelope)?,
                }
            }
        }
    }
}

/// The record of all that peers have told this domain: `wire::frame` frames, each an `Envelope` as it was decrypted.
pub struct Capture(pub File);

/// Every message from a peer comes through here, so the capture is complete.
pub fn decode(message: Vec<u8>, capture: Option<&Capture>) -> Result<Envelope> {
    if let Some(capture) = capture {
        let frame = [&u32::try_from(message.len())?.to_le_bytes(), &message[..]].concat();
        (&capture.0).write_all(&frame).context("cannot write the capture")?;
    }
    Envelope::decode(Bytes::from(message)).context("it sent a malformed message")
}
