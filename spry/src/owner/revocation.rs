//! Taking a secret back from a host that may no longer have it, and leaving it the others.
//!
//! The host's twins end. The secret's spans are taken out of each snapshot, and the next twin finds holes there
//! that nothing can fill.

use std::collections::BTreeSet;
use std::sync::Arc;

use prost::Message;
use wire::delta::Snapshot;

use super::code::split;
use super::{Session, Vault};
use crate::domain::Domain;

/// Purges the vault and the executor now, and again at each reload and expiry. That includes hosts that have left the policy.
pub async fn enforce(domain: Arc<Domain>) {
    loop {
        let change = domain.controls.change();
        for host in Vault::homes(&domain.vault()) {
            let barred = domain.controls.barred(host);
            if !barred.is_empty() {
                match Vault::open(&domain.vault(), &domain.key(), host) {
                    Ok(vault) => vault.revise(|kept| purge(kept, &barred)),
                    Err(error) => tracing::warn!("cannot wipe revoked secrets: {error:#}"),
                }
            }
        }
        domain.resources.keys.purge(&domain.rules.get(), &domain.controls).await;
        change.await;
    }
}

impl Session {
    pub(super) fn barred(&self) -> BTreeSet<String> {
        self.domain.controls.barred(self.link.key)
    }

    /// Returns once this host is barred from any secret besides these.
    pub(super) async fn revocation(&self, before: &BTreeSet<String>) {
        loop {
            let change = self.domain.controls.change();
            if !self.barred().is_subset(before) {
                return;
            }
            change.await;
        }
    }

    /// For a snapshot on its way into the vault or out of it, which `enforce` may have missed.
    pub(super) fn purged(&self, kept: Vec<u8>) -> Vec<u8> {
        purge(&kept, &self.barred()).unwrap_or(kept)
    }
}

/// `None` if there is nothing to take out.
fn purge(kept: &[u8], barred: &BTreeSet<String>) -> Option<Vec<u8>> {
    let (names, snapshot) = (!barred.is_empty()).then(|| split(kept))?;
    let Snapshot { spans, labels, secrets, mut withdrawn, mut heaps } = Snapshot::decode(snapshot).ok()?;
    let present = labels.iter().fold(0, |all, label| all | label);
    let mut mask = 0;
    for (bit, secret) in (0..u8::BITS).map(|bit| 1 << bit).zip(&secrets) {
        if present & bit != 0 && barred.contains(secret) {
            mask |= bit;
            withdrawn.push(secret.clone());
        }
    }
    let (spans, labels) = spans.into_iter().zip(labels).filter(|(_, label)| label & mask == 0).unzip();
    let dropped =
        Vec::from_iter(heaps.extract_if(.., |heap| heap.secrets.iter().any(|it| barred.contains(it))));
    withdrawn
        .extend(dropped.iter().flat_map(|heap| &heap.secrets).filter(|it| barred.contains(*it)).cloned());
    let rest = Snapshot { spans, labels, secrets, withdrawn, heaps };
    (mask != 0 || !dropped.is_empty()).then(|| [names, &rest.encode_to_vec()].concat())
}

#[cfg(test)]
mod tests {
    use wire::delta::{Heap, Span};

    use super::*;

    #[test]
    fn bytes_that_mix_a_revoked_secret_with_another_go_too() {
        let spans = Vec::from_iter((0..3).map(|start| Span { start, data: vec![7] }));
        let (labels, secrets) = (vec![0b01, 0b10, 0b11], ["a", "b", "c"].map(String::from).into());
        let whole = Snapshot { spans: spans.clone(), labels, secrets, ..Snapshot::default() };
        let without = |kept: &[u8], secret: &str| purge(kept, &[secret.to_owned()].into());
        let read = |kept: &[u8]| Snapshot::decode(kept.strip_prefix(b"a b\n").unwrap()).unwrap();

        let rest = without(&[b"a b\n", &whole.encode_to_vec()[..]].concat(), "a").unwrap();
        assert_eq!(read(&rest).spans, spans[1..2]);
        assert_eq!((without(&rest, "a"), without(&rest, "c")), (None, None));
        let none = read(&without(&rest, "b").unwrap());
        assert!(none.spans.is_empty() && none.withdrawn == ["a", "b"]);
    }

    #[test]
    fn a_resident_heap_goes_with_its_secret() {
        let heaps =
            ["a", "b"].map(|secret| Heap { secrets: vec![secret.into()], data: vec![7], ..Heap::default() });
        let whole = Snapshot { heaps: heaps.to_vec(), ..Snapshot::default() };
        let rest = purge(&[b"\n", &whole.encode_to_vec()[..]].concat(), &["a".to_owned()].into()).unwrap();
        let rest = Snapshot::decode(&rest[1..]).unwrap();
        assert!(rest.heaps == heaps[1..] && rest.withdrawn == ["a"]);
    }
}
