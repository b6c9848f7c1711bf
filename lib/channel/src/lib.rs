//! The channel between two Sprys: messages of any size, encrypted and authenticated both ways.
//!
//! The handshake is Noise XX, in which each end proves its static key, and sends the public key that it was
//! derived from. The last handshake message also carries the initiator's name. Each end then compares the
//! proved key with the one that it has pinned and sends its verdict, so that both can say whose key is wrong.
//! Only two approvals make a `Channel`.

mod key;
pub mod parcel;
mod resolver;
pub mod rest;
mod sodium;
mod transport;

use std::io;

use snow::HandshakeState;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

pub use key::{NotAKey, PublicKey, SecretKey, Signature};
pub use sodium::{Blake2b, hash_of, random};
pub use transport::{Channel, Receiver, Sender};

const PROTOCOL: &str = "Noise_XX_25519_ChaChaPoly_BLAKE2b";
const PROLOGUE: &[u8] = b"spry";
/// Bounds what a stranger can make us hold.
const MAX_HANDSHAKE: usize = 1024;
const APPROVED: &[u8] = b"approved";
const REJECTED: &[u8] = b"rejected";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the connection closed")]
    Closed,
    #[error(transparent)]
    Io(io::Error),
    #[error("a message was damaged on the way, or the other end is not Spry")]
    Damaged,
    #[error("a message is over the limit of {} bytes", wire::frame::MAX_LENGTH)]
    TooLong,
    /// The other end proved this key, which is not the pinned one.
    #[error("it has the key {0}")]
    WrongKey(PublicKey),
    /// The other end has pinned some other key than ours.
    #[error("it does not accept this domain's key")]
    Rejected,
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        match error.kind() {
            BrokenPipe | ConnectionReset | UnexpectedEof => Self::Closed,
            _ => Self::Io(error),
        }
    }
}

impl From<snow::Error> for Error {
    fn from(_: snow::Error) -> Self {
        Self::Damaged
    }
}

/// What a channel runs over.
pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static {}
impl<S: AsyncRead + AsyncWrite + Unpin + Send + 'static> Stream for S {}

/// Opens a channel, as `name`, to the holder of `pinned`.
pub async fn initiate<S: Stream>(
    stream: S,
    key: &SecretKey,
    name: &str,
    pinned: PublicKey,
) -> Result<Channel<S>, Error> {
    let mut handshake = Handshake { stream, noise: builder(PROTOCOL, key)?.build_initiator()? };
    handshake.send(&[]).await?;
    let (proved, _) = handshake.receive_key().await?;
    handshake.send(&[&key.public().0, name.as_bytes()].concat()).await?;
    handshake.conclude(proved, Some(pinned)).await
}

/// Answers `initiate`. `pinned` maps the name that the caller claims to the key that it must prove.
pub async fn respond<S: Stream>(
    stream: S,
    key: &SecretKey,
    pinned: impl FnOnce(&str) -> Option<PublicKey>,
) -> Result<Channel<S>, Error> {
    let mut handshake = Handshake { stream, noise: builder(PROTOCOL, key)?.build_responder()? };
    handshake.receive().await?;
    handshake.send(&key.public().0).await?;
    let (proved, name) = handshake.receive_key().await?;
    handshake.conclude(proved, str::from_utf8(&name).ok().and_then(pinned)).await
}

fn builder<'a>(protocol: &str, key: &'a SecretKey) -> Result<snow::Builder<'a>, snow::Error> {
    snow::Builder::with_resolver(protocol.parse()?, Box::new(resolver::Sodium))
        .prologue(PROLOGUE)?
        .local_private_key(&*key.for_exchange)
}

struct Handshake<S> {
    stream: S,
    noise: HandshakeState,
}

impl<S: Stream> Handshake<S> {
    async fn send(&mut self, payload: &[u8]) -> Result<(), Error> {
        let mut record = [0; 2 + MAX_HANDSHAKE];
        let length = self.noise.write_message(payload, &mut record[2..])?;
        record[..2].copy_from_slice(&(length as u16).to_be_bytes());
        Ok(self.stream.write_all(&record[..2 + length]).await?)
    }

    async fn receive(&mut self) -> Result<Vec<u8>, Error> {
        let mut record = [0; MAX_HANDSHAKE];
        let record = record.get_mut(..self.stream.read_u16().await?.into()).ok_or(Error::Damaged)?;
        self.stream.read_exact(record).await?;
        let mut payload = vec![0; record.len()];
        let length = self.noise.read_message(record, &mut payload)?;
        payload.truncate(length);
        Ok(payload)
    }

    /// The key that the other end has just proved, and the rest of its message.
    async fn receive_key(&mut self) -> Result<(PublicKey, Vec<u8>), Error> {
        let payload = self.receive().await?;
        let (&claimed, rest) = payload.split_first_chunk().ok_or(Error::Damaged)?;
        match PublicKey(claimed).for_exchange() {
            Some(derived) if self.noise.get_remote_static() == Some(&derived) => {
                Ok((PublicKey(claimed), rest.to_vec()))
            }
            _ => Err(Error::Damaged),
        }
    }

    async fn conclude(self, proved: PublicKey, pinned: Option<PublicKey>) -> Result<Channel<S>, Error> {
        let mut channel = Channel::new(self.stream, self.noise.into_stateless_transport_mode()?);
        if pinned != Some(proved) {
            // The verdict is a courtesy: the key is wrong whether or not it arrives.
            let _ = channel.sender.send(REJECTED).await;
            return Err(Error::WrongKey(proved));
        }
        // A peer that rejects us may have closed already, and its verdict says more than the failed write.
        let sent = channel.sender.send(APPROVED).await;
        if channel.receiver.receive().await? != APPROVED {
            return Err(Error::Rejected);
        }
        sent.map(|()| channel)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_key_that_is_claimed_but_not_proved_is_refused() {
        let [responder, genuine, mut impostor] = [(); 3].map(|()| SecretKey::generate());
        let own = std::mem::replace(&mut impostor, genuine.clone());
        impostor.for_exchange = own.for_exchange;
        let (near, far) = tokio::io::duplex(MAX_HANDSHAKE);
        let (_, answered) = tokio::join!(
            initiate(near, &impostor, "cdn", responder.public()),
            respond(far, &responder, |_| Some(genuine.public()))
        );
        assert!(matches!(answered, Err(Error::Damaged)));
    }
}
