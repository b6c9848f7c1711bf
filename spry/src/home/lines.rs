//! A process's lines: connections that carry only call visits, so that many can be in flight at once.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use anyhow::{Context, Result};
use wire::keys::Call;
use wire::local::request::Kind as Request;
use wire::local::response::Kind as Response;

use super::{Home, MAX_LOCAL_REQUEST, calls};
use crate::connection::Connection;
use crate::tasks::failure;
use crate::users::Charge;

/// Serves a new line until it closes, and gives its other end.
pub fn open(home: Arc<Home>, launcher: Charge) -> Result<OwnedFd> {
    let (ours, theirs) = UnixStream::pair()?;
    let mut connection = Connection::new(ours.into())?;
    connection.limit = MAX_LOCAL_REQUEST;
    tokio::spawn(async move {
        while let Ok(Request::Perform(call)) = connection.receive().await
            && launcher.could_be(connection.sender.uid())
        {
            let response = perform(&home, &launcher, call).await;
            let response = response.unwrap_or_else(|error| Response::Failure(failure(&error)));
            if connection.send(response, None).await.is_err() {
                break;
            }
        }
    });
    Ok(theirs.into())
}

pub async fn perform(
    home: &Home,
    launcher: &Charge,
    Call { domain: owner, request }: Call,
) -> Result<Response> {
    launcher.check_use(&home.domain.rules.get().policy, &owner)?;
    let hosts = home.domain.peers().get(&owner).cloned();
    let hosts = hosts.with_context(|| format!("the policy no longer has {owner}; go on without it"))?;
    Ok(calls::perform(&hosts, request.unwrap_or_default()).await)
}
