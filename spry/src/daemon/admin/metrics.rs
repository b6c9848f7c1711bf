//! The status in Prometheus's text format, at `/metrics`, and a probe's answer at `/ready`.

use std::sync::Arc;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::IO_TIMEOUT;
use super::status::{Peer, Status};
use crate::daemon::reload::Reloader;
use crate::tasks::accepted;

const MAX_CLIENTS: usize = 16;
const LONGEST_REQUEST: u64 = 8 << 10;

/// Name, help and value. A name that ends in `_total` is a counter's.
type Metric<T> = (&'static str, &'static str, fn(&T) -> u64);

const OWN: [Metric<Status>; 5] = [
    ("processes", "Processes that started here and have not ended.", |it| it.processes),
    ("reload_failed", "Whether the latest reload left the old policy in force.", |it| {
        it.reload_error.is_some().into()
    }),
    ("state_failed", "Whether the state directory is full or cannot be written.", |it| {
        it.state_error.is_some().into()
    }),
    ("stops_total", "Processes that Spin has stopped.", |it| it.stops),
    ("refusals_total", "Calls that Spin has refused.", |it| it.refusals),
];
const OF_PEERS: [Metric<Peer>; 11] = [
    ("peer_up", "Whether there is a link to the host.", |it| it.up.into()),
    ("peer_connected", "Links to the host, or to the replicas of home that share its key.", |it| {
        it.connected
    }),
    ("peer_given_up", "Whether calls that need the host fail without waiting.", |it| it.given_up.into()),
    ("calls_total", "Call visits that brought a result.", |it| it.calls),
    ("twins", "Twins on the link.", |it| it.twins),
    ("moves_total", "Moves, there and back, of visits that were completed.", |it| it.moves),
    ("plantings_total", "Twins planted.", |it| it.plantings),
    ("failures_total", "Plantings, visits and calls that failed or were refused.", |it| it.failures),
    ("peer_failing", "Whether nothing has succeeded since the latest failure.", |it| it.failing.into()),
    ("degraded_processes", "Processes that have read a fallback, or need bytes that are lost.", |it| {
        it.degraded
    }),
    ("links_total", "Links made.", |it| it.links),
];

pub async fn serve(listener: TcpListener, reloader: Arc<Reloader>) {
    let clients = Arc::new(Semaphore::new(MAX_CLIENTS));
    while let Ok(turn) = clients.clone().acquire_owned().await {
        let answer = answer(accepted(|| listener.accept()).await.0, reloader.clone());
        tokio::spawn(async { drop((timeout(IO_TIMEOUT, answer).await, turn)) });
    }
}

async fn answer(mut stream: TcpStream, reloader: Arc<Reloader>) -> std::io::Result<()> {
    let mut lines = BufReader::new((&mut stream).take(LONGEST_REQUEST)).lines();
    let request = lines.next_line().await?.unwrap_or_default();
    while lines.next_line().await?.is_some_and(|header| !header.is_empty()) {}
    let (code, body) = match Vec::from_iter(request.split([' ', '?']))[..] {
        ["GET", "/metrics", ..] => ("200 OK", render(&Status::of(&reloader))),
        ["GET", "/ready", ..] if Status::of(&reloader).is_ready() => ("200 OK", "Ready.\n".to_owned()),
        ["GET", "/ready", ..] => {
            ("503 Service Unavailable", "A peer is down; see `spry status`.\n".to_owned())
        }
        _ => ("404 Not Found", "Spry serves only GET /metrics and GET /ready.\n".to_owned()),
    };
    let (kind, length) = ("text/plain; version=0.0.4", body.len());
    let head = format!("HTTP/1.0 {code}\r\nContent-Type: {kind}\r\nContent-Length: {length}");
    stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).await
}

/// No name or key has a character that a label would have to escape.
fn render(status: &Status) -> String {
    let labels = |Peer { domain, key, replica, .. }: &Peer| {
        let replica = replica.map(|number| format!(",replica=\"{number}\"")).unwrap_or_default();
        format!("{{peer=\"{domain}\",key=\"{key}\"{replica}}}")
    };
    let peers = Vec::from_iter(status.peers.iter().map(|peer| (labels(peer), peer)));
    let own = OWN.map(|metric| family(metric, &[(String::new(), status)]));
    own.concat() + &OF_PEERS.map(|metric| family(metric, &peers)).concat()
}

fn family<T>((name, help, value): Metric<T>, samples: &[(String, &T)]) -> String {
    let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
    let samples = samples.iter().map(|(labels, it)| format!("spry_{name}{labels} {}\n", value(it)));
    format!("# HELP spry_{name} {help}\n# TYPE spry_{name} {kind}\n{}", String::from_iter(samples))
}
