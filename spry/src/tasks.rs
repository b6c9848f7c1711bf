//! Small helpers for the event loop's tasks.

use std::io;
use std::time::Duration;

use anyhow::{Result, anyhow};
use spry_common::STEP;
use tokio::time::{sleep, timeout};
use wire::local::Failure;

/// Does one step of planting off the event loop. A result that comes too late is dropped.
pub async fn blocking<T: Send + 'static>(
    step: &str,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    match timeout(STEP, tokio::task::spawn_blocking(work)).await {
        Ok(result) => result?,
        Err(_) => Err(anyhow!("{step} took over {} seconds; check the host's load", STEP.as_secs())),
    }
}

/// An error and its causes, as one line.
pub fn failure(error: &anyhow::Error) -> Failure {
    Failure { message: format!("{error:#}").replace(char::is_control, " ") }
}

/// The next connection. Accepting fails when descriptors or memory run out, and would fail again at once.
pub async fn accepted<T, F: Future<Output = io::Result<T>>>(accept: impl Fn() -> F) -> T {
    loop {
        match accept().await {
            Ok(connection) => return connection,
            Err(error) => tracing::warn!("cannot accept a connection: {error}"),
        }
        sleep(Duration::from_millis(500)).await;
    }
}
