//! One end of a link between two Sprys, for tests that play a hostile peer. It makes the handshake, and then
//! passes messages between the link and its standard streams, each after a little-endian 32-bit length.
//!
//! ```text
//! pipe KEY_FILE PEER_KEY ADDRESS        waits for the peer
//! pipe KEY_FILE PEER_KEY ADDRESS NAME   dials it, as the domain NAME
//! ```

use std::io::{Read, Write, stdin, stdout};

use anyhow::{Result, bail};
use channel::{Channel, PublicKey, SecretKey};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let [key, peer, address, name @ ..] = &arguments[..] else { bail!("too few arguments") };
    let (key, peer): (SecretKey, PublicKey) = (std::fs::read_to_string(key)?.parse()?, peer.parse()?);
    let Channel { mut sender, mut receiver } = match name {
        [name] => {
            let claim = format!("{name} {}", key.public());
            channel::initiate(TcpStream::connect(address).await?, &key, &claim, peer).await?
        }
        _ => {
            channel::respond(TcpListener::bind(address).await?.accept().await?.0, &key, |_| Some(peer))
                .await?
        }
    };
    let (queue, mut queued) = mpsc::channel(1);
    std::thread::spawn(move || -> Result<()> {
        loop {
            let mut length = [0; 4];
            stdin().read_exact(&mut length)?;
            let mut message = vec![0; u32::from_le_bytes(length) as usize];
            stdin().read_exact(&mut message)?;
            queue.blocking_send(message)?;
        }
    });
    loop {
        tokio::select! {
            message = queued.recv() => match message {
                Some(message) => sender.send(&message).await?,
                None => return Ok(()),
            },
            message = receiver.receive() => {
                let message = message?;
                stdout().write_all(&[&(message.len() as u32).to_le_bytes(), &message[..]].concat())?;
                stdout().flush()?;
            }
        }
    }
}
