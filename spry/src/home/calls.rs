//! Home's side of call visits: taking in stand-ins, and carrying each call to a host that has the key.
//!
//! A call leaves nothing at the owner, and signing twice does no harm. So any host may answer, and a call that is
//! lost on one is tried on the next.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex};

use spry_common::{Locked, hash_of};
use tokio::time::Instant;
use wire::keys::{self, LONGEST_RESULT, MAGIC, Marker, Request, StandIn};
use wire::local::Reply;
use wire::local::request_error::Next;
use wire::local::response::Kind as Response;
use wire::peer::envelope::Kind;

use super::Home;
use super::abroad::fail;
use super::conversation::{Conversation, PeerError};
use super::notices::clip;
use crate::peers::Host;

/// How many stand-ins are remembered for one owner. Then all are forgotten, except by the processes that read them.
const MOST_STAND_INS: usize = 1 << 16;

/// The stand-ins that have been read here, by owner and marker, for a process that has been given a copy of one.
#[derive(Default)]
pub struct StandIns(Mutex<HashMap<String, HashMap<Vec<u8>, StandIn>>>);

impl StandIns {
    pub fn find(&self, marker: &[u8]) -> Option<StandIn> {
        let owners = self.0.locked();
        owners.values().find_map(|known| known.get(marker)).cloned()
    }

    fn add(&self, key: &StandIn) {
        let mut owners = self.0.locked();
        let known = owners.entry(key.owner.clone()).or_default();
        if known.len() == MOST_STAND_INS {
            known.clear();
        }
        known.insert(key.marker.clone(), key.clone());
    }
}

/// Fills in a credential's mask, which has been vetted, and gives it a marker that its owner does not know. Both
/// stay the same for as long as this Spry runs.
fn choose_stand_in(key: &mut StandIn, content: &mut [u8]) {
    static SALT: LazyLock<[u8; 32]> = LazyLock::new(channel::random);
    let mask = &mut content[key.start as usize..key.end as usize];
    let seed = hash_of(&[
        &*SALT,
        format!("{:?}", (&key.owner, &key.path, &key.fingerprint, key.version)).as_bytes(),
        mask,
    ]);
    credential::fill(mask, (0u64..).flat_map(|block| hash_of(&[&seed, &block.to_le_bytes()])));
    key.marker = [&MAGIC, &seed[..size_of::<Marker>() - MAGIC.len()]].concat();
    key.public = mask.into();
}

/// Serves, as `handle`, the stand-in that an owner has sent for a file.
pub fn take_in(home: &Home, owner: &str, handle: u64, path: &[u8], mut file: keys::File) -> Reply {
    for key in &mut file.keys {
        (key.owner, key.path) = (owner.to_owned(), path.to_owned());
        if key.algorithm == summary::CREDENTIAL {
            choose_stand_in(key, &mut file.content);
            file.tripwire.extend(key.start..key.end);
        } else {
            home.stand_ins.add(key);
        }
    }
    file.tripwire.sort_unstable();
    file.tripwire.dedup();
    match home.domain.rules.get().named.rule_for_path(path) {
        Some(rule) if home.placeholders.bring_home(handle, owner, &home.handles) => {
            home.domain.resources.adopt_stand_in(handle, &home.handles, rule, file)
        }
        _ => Reply { result: -i64::from(libc::ESTALE), ..Reply::default() },
    }
}

/// Answers with the result, the owner's refusal, or why no host could be asked. `hosts` is not empty.
pub async fn perform(hosts: &[Arc<Host>], request: Request) -> Response {
    if hosts.iter().all(|host| host.link().is_err()) {
        await_any(hosts).await;
    }
    let mut order = Vec::from_iter(hosts);
    order.sort_by_key(|host| (host.link().is_err(), host.counters.failures.is_failing()));
    // The first host to fail was the likeliest to work, so its failure says most.
    let mut first_failure = None;
    for (index, host) in order.into_iter().enumerate() {
        if index > 0 && host.link().is_err() {
            break;
        }
        match ask(host, &request).await {
            Ok(reply) if reply.result >= 0 => {
                host.counters.failures.succeeded();
                host.counters.calls.add();
                return Response::Reply(reply);
            }
            Ok(reply) => {
                host.counters.failures.record(&reply.refusal);
                if reply.result != -i64::from(libc::ENOKEY) {
                    return Response::Reply(reply);
                }
                first_failure.get_or_insert(Response::Reply(reply));
            }
            Err(error) => _ = first_failure.get_or_insert(fail(host, Next::Fail, error.judge(host).1)),
        }
    }
    first_failure.expect("the first host is always asked")
}

async fn await_any(hosts: &[Arc<Host>]) {
    let mut waits = tokio::task::JoinSet::new();
    for host in hosts {
        let host = host.clone();
        waits.spawn(async move { host.await_link(false).await.is_ok() });
    }
    while let Some(Ok(false)) = waits.join_next().await {}
}

async fn ask(host: &Host, request: &Request) -> Result<Reply, PeerError> {
    let mut conversation = Conversation::new(host.link()?);
    host.probe()?;
    conversation.tell(Kind::Perform(request.clone()));
    match conversation.short_answer(Instant::now() + host.timeout()).await? {
        Kind::Reply(Reply { result, data, refusal, .. }) if data.len() <= LONGEST_RESULT => {
            host.answered();
            let refusal = if result < 0 && refusal.is_empty() { "it gave no reason" } else { &refusal };
            Ok(Reply { result, data, refusal: clip(refusal), ..Reply::default() })
        }
        _ => Err(conversation.unexpected_message()),
    }
}
