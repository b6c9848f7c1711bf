//! The hellos: what two domains must agree on before any state moves.

use anyhow::{Context, Result, bail, ensure};
use channel::{Channel, Stream};
use policy::{ANY, Policy};
use prost::Message;
use wire::peer::envelope::Kind;
use wire::peer::{Envelope, Hello};

use crate::domain::Domain;
use crate::peers::{Host, cpu, decode};

/// The longest message on a link that no process crosses. A call carries up to 1 MiB of data.
const LONGEST_CALL: usize = 4 << 20;

pub async fn reach<S: Stream>(
    domain: &Domain,
    policy: &Policy,
    peer: &Host,
    channel: &mut Channel<S>,
) -> Result<()> {
    // A call runs none of the program's code at the owner, so any two CPUs will do.
    let cpu_features = match policy.moves_to(&domain.name) || policy.moves_to(&peer.name) {
        true => cpu::features(policy.cpu.as_ref().filter(|_| domain.is_home()))?,
        false => Vec::new(),
    };
    if cpu_features.is_empty() {
        channel.receiver.limit = LONGEST_CALL;
    }
    let ours = Hello { version: wire::VERSION, cpu_features, terms: policy.terms(&domain.name, &peer.name) };
    let exchange = async {
        let envelope = Envelope { kind: Some(Kind::Hello(ours.clone())), ..Envelope::default() };
        channel.sender.send(&envelope.encode_to_vec()).await?;
        match decode(channel.receiver.receive().await?, domain.capture.as_ref())?.kind {
            Some(Kind::Hello(theirs)) => Ok(theirs),
            _ => bail!("its first message is something else"),
        }
    };
    let theirs = exchange.await.with_context(|| format!("no hello from {}", peer.name))?;
    let (ours, theirs) = ((&*domain.name, &ours), (&*peer.name, &theirs));
    if domain.is_home() { compare(ours, theirs) } else { compare(theirs, ours) }
}

fn compare((home, at_home): (&str, &Hello), (visited, abroad): (&str, &Hello)) -> Result<()> {
    ensure!(
        at_home.version == abroad.version,
        "{home} speaks protocol version {} and {visited} speaks {}; install the same release on both",
        at_home.version,
        abroad.version
    );
    let value =
        |hello: &Hello, field: &str| hello.terms.get(field).map_or("absent".into(), |v| format!("{v:?}"));
    let is_open =
        |field: &&String| [at_home, abroad].iter().any(|it| it.terms.get(*field).is_some_and(|it| it == ANY));
    for field in at_home.terms.keys().chain(abroad.terms.keys()).filter(|field| !is_open(field)) {
        let (here, there) = (value(at_home, field), value(abroad, field));
        ensure!(
            here == there,
            "the policies disagree on {field}: {here} at {home}, {there} at {visited}; make them agree"
        );
    }
    cpu::compare((home, &at_home.cpu_features), (visited, &abroad.cpu_features))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hello(version: u32, terms: &[(&str, &str)]) -> Hello {
        Hello {
            version,
            cpu_features: Vec::new(),
            terms: terms.iter().map(|&(field, value)| (field.into(), value.into())).collect(),
        }
    }

    fn complaint(home: Hello, visited: Hello) -> String {
        compare(("cdn", &home), ("customer", &visited)).unwrap_err().to_string()
    }

    #[test]
    fn versions_must_be_equal() {
        assert!(complaint(hello(1, &[]), hello(2, &[])).contains("version 1 and customer speaks 2"));
    }

    #[test]
    fn a_term_that_either_side_lacks_is_named() {
        let (with, without) = (hello(1, &[("owner", "cdn")]), hello(1, &[]));
        assert!(
            complaint(with.clone(), without.clone()).contains("owner: \"cdn\" at cdn, absent at customer")
        );
        assert!(complaint(without, with).contains("owner: absent at cdn"));
    }
}
