//! Messages on an open channel.
//!
//! A record is a big-endian u16 length and a Noise message. A message is any number of full records and
//! then one that is not full, so the tags vouch for its length too. Each direction counts its records, and
//! the count is the nonce: a record that is lost, repeated or out of order fails to decrypt.

use std::ops::Range;
use std::sync::Arc;

use snow::StatelessTransportState;
use tokio::io::{AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf};

use crate::sodium::TAG;
use crate::{Error, Stream};

const HEADER: usize = 2;
/// The plaintext in a full record.
const FULL: usize = u16::MAX as usize - TAG;
/// Room for four full records: a message up to this size takes one write.
const BUFFER: usize = 4 * (HEADER + FULL + TAG);

pub struct Channel<S> {
    pub sender: Sender<S>,
    pub receiver: Receiver<S>,
}

impl<S: Stream> Channel<S> {
    pub(crate) fn new(stream: S, noise: StatelessTransportState) -> Self {
        let (input, output) = tokio::io::split(stream);
        let noise = Arc::new(noise);
        Self {
            sender: Sender { output, noise: noise.clone(), records: 0, buffer: vec![0; BUFFER], filled: 0 },
            receiver: Receiver {
                input,
                noise,
                records: 0,
                buffer: vec![0; BUFFER],
                unread: 0..0,
                message: Vec::new(),
                limit: wire::frame::MAX_LENGTH,
            },
        }
    }
}

pub struct Sender<S> {
    output: WriteHalf<S>,
    noise: Arc<StatelessTransportState>,
    records: u64,
    buffer: Vec<u8>,
    filled: usize,
}

impl<S: Stream> Sender<S> {
    /// If this fails or is cancelled, the channel is of no more use.
    pub async fn send(&mut self, message: &[u8]) -> Result<(), Error> {
        self.queue(message).await?;
        self.flush().await
    }

    pub async fn flush(&mut self) -> Result<(), Error> {
        Ok(self.output.write_all(&self.buffer[..std::mem::take(&mut self.filled)]).await?)
    }

    /// Like `send`, but the end of the message may stay here until the next `flush`.
    pub async fn queue(&mut self, message: &[u8]) -> Result<(), Error> {
        if message.len() > wire::frame::MAX_LENGTH {
            return Err(Error::TooLong);
        }
        let (full, last) = message.split_at(message.len() / FULL * FULL);

        for plain in full.chunks(FULL).chain([last]) {
            if self.filled + HEADER + plain.len() + TAG > BUFFER {
                self.flush().await?;
            }
            let (header, sealed) = self.buffer[self.filled..].split_at_mut(HEADER);
            let length = self.noise.write_message(self.records, plain, sealed)?;
            header.copy_from_slice(&(length as u16).to_be_bytes());
            self.records += 1;
            self.filled += HEADER + length;
        }
        Ok(())
    }
}

pub struct Receiver<S> {
    input: ReadHalf<S>,
    noise: Arc<StatelessTransportState>,
    records: u64,
    buffer: Vec<u8>,
    unread: Range<usize>,
    /// The plaintext so far of a message whose last record has yet to come.
    message: Vec<u8>,
    /// The longest message to accept.
    pub limit: usize,
}

impl<S: Stream> Receiver<S> {
    /// Cancel-safe. After an error, the channel is of no more use.
    pub async fn receive(&mut self) -> Result<Vec<u8>, Error> {
        loop {
            match self.open_record()? {
                Some(FULL) => {}
                Some(_) => return Ok(std::mem::take(&mut self.message)),
                None => self.fill().await?,
            }
        }
    }

    /// How many records have arrived. It rises even in the middle of a long message.
    pub fn progress(&self) -> u64 {
        self.records
    }

    /// Adds the next record to `message`, if all of it is here, and returns its plaintext's length.
    fn open_record(&mut self) -> Result<Option<usize>, Error> {
        let Some((header, rest)) = self.buffer[self.unread.clone()].split_first_chunk() else {
            return Ok(None);
        };
        let Some(sealed) = rest.get(..u16::from_be_bytes(*header).into()) else { return Ok(None) };
        let length = sealed.len().checked_sub(TAG).ok_or(Error::Damaged)?;
        let start = self.message.len();
        if start + length > self.limit {
            return Err(Error::TooLong);
        }
        self.message.resize(start + length, 0);
        self.noise.read_message(self.records, sealed, &mut self.message[start..])?;
        self.records += 1;
        self.unread.start += HEADER + sealed.len();
        Ok(Some(length))
    }

    async fn fill(&mut self) -> Result<(), Error> {
        self.buffer.copy_within(self.unread.clone(), 0);
        self.unread = 0..self.unread.len();
        match self.input.read(&mut self.buffer[self.unread.end..]).await? {
            0 => return Err(Error::Closed),
            count => self.unread.end += count,
        }
        Ok(())
    }
}
