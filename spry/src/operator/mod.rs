//! What an operator asks of a running Spry, over a socket of its own: a word, answered by one JSON value.

pub mod doctor;
pub mod metrics;
mod status;

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::timeout;

use self::status::Status;
use crate::attest::Attest;
use crate::domain::{STEP, failure};
use crate::reload::Reloader;
use crate::{peers, state};

/// How long a caller may take to ask, or to read the answer.
const PROMPTLY: Duration = Duration::from_secs(5);

/// A running Spry.
#[derive(clap::Args)]
pub struct Target {
    /// Spry's state directory
    #[arg(long, value_name = "DIR", default_value_os_t = state::default_dir())]
    state: PathBuf,
}

impl Target {
    pub fn show_status(&self, json: bool) -> Result<()> {
        let status = self.status()?;
        let text = if json { format!("{:#}\n", json!(status)) } else { status.to_string() };
        Ok(io::stdout().write_all(text.as_bytes())?)
    }

    pub fn reload(&self) -> Result<()> {
        self.ask("reload", 2 * STEP)
    }

    fn status(&self) -> Result<Status> {
        self.ask("status", 2 * PROMPTLY)
    }

    pub fn ask<T: DeserializeOwned>(&self, word: &str, patience: Duration) -> Result<T> {
        let converse = || {
            // The directory's path may be longer than a socket address holds.
            let dir = File::options().read(true).custom_flags(libc::O_PATH).open(&self.state)?;
            let path = format!("/proc/self/fd/{}/{}", dir.as_raw_fd(), state::CONTROL);
            let mut socket = std::os::unix::net::UnixStream::connect(path)?;
            socket.set_read_timeout(Some(patience))?;
            socket.write_all(word.as_bytes())?;
            socket.shutdown(std::net::Shutdown::Write)?;
            io::read_to_string(socket)
        };
        let dir = self.state.display();
        let answer = converse().map_err(|error| match error.kind() {
            ErrorKind::PermissionDenied => anyhow!("the Spry at {dir} answers only its operator; use sudo"),
            ErrorKind::WouldBlock => {
                anyhow!("the Spry at {dir} does not answer; see its log, and restart it")
            }
            _ => {
                anyhow!("no Spry is running at {dir}: {error}; start it, or name its directory with --state")
            }
        })?;
        let answer: Result<T, String> =
            serde_json::from_str(&answer).ok().context("the running Spry is another release; restart it")?;
        answer.map_err(anyhow::Error::msg)
    }
}

pub async fn serve(listener: UnixListener, reloader: Arc<Reloader>) {
    loop {
        match listener.accept().await {
            Ok((socket, _)) => drop(tokio::spawn(attend(socket, reloader.clone()))),
            Err(error) => peers::accept_failed(error).await,
        }
    }
}

async fn attend(mut socket: UnixStream, reloader: Arc<Reloader>) {
    let answer = answer(&mut socket, &reloader).await.map_err(|error| failure(&error).message);
    let _ = timeout(PROMPTLY, socket.write_all(json!(answer).to_string().as_bytes())).await;
}

async fn answer(socket: &mut UnixStream, reloader: &Reloader) -> Result<Value> {
    let (mut word, user) = (String::new(), socket.peer_cred()?.uid());
    timeout(PROMPTLY, socket.take(16 << 10).read_to_string(&mut word)).await??;
    ensure!(reloader.domain.users.trusts(user), "Spry answers only its operator; use sudo");
    match &*word {
        "status" => Ok(json!(Status::of(reloader))),
        "reload" => reloader.reload().await.map(|()| Value::Null),
        _ if let Some(request) = word.strip_prefix("attest ") => {
            Attest::answer(&reloader.domain, request).await
        }
        _ => bail!("the running Spry is another release; restart it"),
    }
}
