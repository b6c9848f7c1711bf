//! Length-prefixed messages on a blocking Unix socket, each with at most one descriptor.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use prost::Message;
use prost::bytes::Bytes;
use rustix::io::{Result, retry_on_intr};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, recvmsg, sendmsg,
};

/// The largest message that either end accepts.
pub const MAX_LENGTH: usize = 1 << 30;

/// The length prefix and the message.
pub fn encode(message: &impl Message) -> io::Result<Vec<u8>> {
    let length = checked(message.encoded_len())?;
    let mut bytes = Vec::with_capacity(4 + length);
    bytes.extend_from_slice(&(length as u32).to_le_bytes());
    message.encode(&mut bytes)?;
    Ok(bytes)
}

/// The length that a prefix announces, if it is within the limit.
pub fn length(prefix: [u8; 4]) -> io::Result<usize> {
    checked(u32::from_le_bytes(prefix) as usize)
}

fn checked(length: usize) -> io::Result<usize> {
    if length > MAX_LENGTH {
        return Err(io::Error::other(format!(
            "a message of {length} bytes is over the limit of {MAX_LENGTH}"
        )));
    }
    Ok(length)
}

pub fn send(socket: BorrowedFd, message: &impl Message, mut fd: Option<BorrowedFd>) -> io::Result<()> {
    let bytes = encode(message)?;
    let mut rest = &bytes[..];
    while !rest.is_empty() {
        let sent = retry_on_intr(|| send_some(socket, rest, fd, SendFlags::empty()))?;
        (rest, fd) = (&rest[sent..], None);
    }
    Ok(())
}

/// One `sendmsg`, which raises no SIGPIPE. Gives the count of bytes sent.
pub fn send_some(
    socket: BorrowedFd,
    bytes: &[u8],
    fd: Option<BorrowedFd>,
    flags: SendFlags,
) -> Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if fd.is_some() {
        control.push(SendAncillaryMessage::ScmRights(fd.as_slice()));
    }
    sendmsg(socket, &[IoSlice::new(bytes)], &mut control, flags | SendFlags::NOSIGNAL)
}

/// Fails with `UnexpectedEof` once the other end has closed.
pub fn receive<M: Message + Default>(socket: BorrowedFd) -> io::Result<(M, Option<OwnedFd>)> {
    let mut fd = None;
    let mut prefix = [0; 4];
    fill(socket, &mut prefix, &mut fd)?;
    let mut bytes = vec![0; length(prefix)?];
    fill(socket, &mut bytes, &mut fd)?;
    Ok((M::decode(Bytes::from(bytes))?, fd))
}

fn fill(socket: BorrowedFd, mut buffer: &mut [u8], fd: &mut Option<OwnedFd>) -> io::Result<()> {
    while !buffer.is_empty() {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let received = retry_on_intr(|| {
            recvmsg(socket, &mut [IoSliceMut::new(buffer)], &mut control, RecvFlags::CMSG_CLOEXEC)
        })?;
        if received.bytes == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        if let Some(RecvAncillaryMessage::ScmRights(mut fds)) = control.drain().next() {
            *fd = fds.next();
        }
        buffer = &mut buffer[received.bytes..];
    }
    Ok(())
}
