//! The admin socket of a running Spry, and its client: one [`Request`], answered by one value, both in JSON.

pub mod metrics;
pub mod status;

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use spry_common::{STEP, fd_path};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::timeout;

use self::status::Status;
use super::reload::Reloader;
use crate::domain::Domain;
use crate::state;
use crate::tasks::{accepted, blocking, failure};

/// The purpose of an attestation's signature.
pub const ATTESTATION: &str = "spry attestation 1";
/// How long a caller may take to ask, or to read the answer.
const IO_TIMEOUT: Duration = Duration::from_secs(5);

const OTHER_RELEASE: &str = "the running Spry is another release; restart it";

#[derive(Serialize, Deserialize)]
pub enum Request {
    Status,
    Reload,
    Attest { path: String, nonce: String },
}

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
        self.ask(Request::Reload, 2 * STEP)
    }

    pub fn status(&self) -> Result<Status> {
        self.ask(Request::Status, 2 * IO_TIMEOUT)
    }

    pub fn ask<T: DeserializeOwned>(&self, request: Request, limit: Duration) -> Result<T> {
        let exchange = || {
            // The directory's path may be longer than a socket address holds.
            let dir = File::options().read(true).custom_flags(libc::O_PATH).open(&self.state)?;
            let mut socket = std::os::unix::net::UnixStream::connect(fd_path(&dir).join(state::CONTROL))?;
            socket.set_read_timeout(Some(limit))?;
            socket.write_all(json!(request).to_string().as_bytes())?;
            socket.shutdown(std::net::Shutdown::Write)?;
            io::read_to_string(socket)
        };
        let dir = self.state.display();
        let answer = exchange().map_err(|error| match error.kind() {
            ErrorKind::PermissionDenied => anyhow!("the Spry at {dir} answers only its operator; use sudo"),
            ErrorKind::WouldBlock => {
                anyhow!("the Spry at {dir} does not answer; see its log, and restart it")
            }
            _ => {
                anyhow!("no Spry is running at {dir}: {error}; start it, or name its directory with --state")
            }
        })?;
        let answer: Result<T, String> = serde_json::from_str(&answer).ok().context(OTHER_RELEASE)?;
        answer.map_err(anyhow::Error::msg)
    }
}

pub async fn serve(listener: UnixListener, reloader: Arc<Reloader>) {
    loop {
        tokio::spawn(handle(accepted(|| listener.accept()).await.0, reloader.clone()));
    }
}

async fn handle(mut socket: UnixStream, reloader: Arc<Reloader>) {
    let answer = answer(&mut socket, &reloader).await.map_err(|error| failure(&error).message);
    let _ = timeout(IO_TIMEOUT, socket.write_all(json!(answer).to_string().as_bytes())).await;
}

async fn answer(socket: &mut UnixStream, reloader: &Reloader) -> Result<Value> {
    let (mut request, user) = (String::new(), socket.peer_cred()?.uid());
    timeout(IO_TIMEOUT, socket.take(16 << 10).read_to_string(&mut request)).await??;
    ensure!(reloader.role.domain().users.trusts(user), "Spry answers only its operator; use sudo");
    match serde_json::from_str(&request).ok().context(OTHER_RELEASE)? {
        Request::Status => Ok(json!(Status::of(reloader))),
        Request::Reload => reloader.reload().await.map(|()| Value::Null),
        Request::Attest { path, nonce } => attest(reloader.role.domain(), path, nonce).await,
    }
}

/// The answer to `spry attest`: a line of JSON, and a line with its signature.
async fn attest(domain: &Domain, path: String, nonce: String) -> Result<Value> {
    let root = domain.root.clone();
    let mut facts = blocking("hashing the file", move || root.facts(&path)).await?;
    facts["nonce"] = nonce.into();
    facts["domain"] = domain.name.clone().into();
    facts["time"] = humantime::format_rfc3339_seconds(SystemTime::now()).to_string().into();
    let statement = facts.to_string();
    Ok(format!("{statement}\n{}\n", domain.key().sign(ATTESTATION, statement.as_bytes())).into())
}
