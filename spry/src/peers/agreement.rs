//! The hellos: what two domains must agree on before any state moves.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use channel::{Channel, Stream};
use prost::Message;
use wire::peer::envelope::Kind;
use wire::peer::{Envelope, Hello};

use super::{Host, link};
use crate::domain::Domain;

/// The flags in /proc/cpuinfo that name instructions which a program can use. A program chooses its code
/// by what it finds at home, and goes on running that code abroad.
const INSTRUCTION_SETS: &str = "\
    3dnow 3dnowext 3dnowprefetch abm adx aes amx_bf16 amx_fp16 amx_int8 amx_tile avx avx2 avx512_4fmaps \
    avx512_4vnniw avx512_bf16 avx512_bitalg avx512_fp16 avx512_vbmi2 avx512_vnni avx512_vp2intersect \
    avx512_vpopcntdq avx512bw avx512cd avx512dq avx512er avx512f avx512ifma avx512pf avx512vbmi avx512vl \
    avx_ifma avx_vnni bmi1 bmi2 cldemote clflush clflushopt clwb clzero cmov cx16 cx8 f16c fma fma4 fpu \
    fsgsbase fxsr gfni hle lahf_lm misalignsse mmx mmxext movbe movdir64b movdiri mwaitx ospke pclmulqdq \
    pni popcnt rdpid rdpru rdrand rdseed rdtscp rtm serialize sha_ni sse sse2 sse4_1 sse4_2 sse4a ssse3 \
    tbm tsc tsxldtrk vaes vpclmulqdq waitpkg xgetbv1 xop xsave xsavec xsaveopt";

pub async fn reach<S: Stream>(domain: &Domain, peer: &Host, channel: &mut Channel<S>) -> Result<()> {
    let ours = Hello { version: wire::VERSION, cpu_features: cpu_features()?, terms: peer.terms.clone() };
    let exchange = async {
        let envelope = Envelope { kind: Some(Kind::Hello(ours.clone())), ..Envelope::default() };
        channel.sender.send(&envelope.encode_to_vec()).await?;
        match link::decode(&channel.receiver.receive().await?, domain.capture.as_ref())?.kind {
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
    let lacking = at_home.cpu_features.iter().filter(|feature| !abroad.cpu_features.contains(feature));
    let lacking: Vec<_> = lacking.map(String::as_str).collect();
    ensure!(
        lacking.is_empty(),
        "{visited}'s CPU lacks {}, which programs at {home} may use; give {visited} a host that has them",
        lacking.join(", ")
    );
    let value =
        |hello: &Hello, field: &str| hello.terms.get(field).map_or("absent".into(), |v| format!("{v:?}"));
    for field in at_home.terms.keys().chain(abroad.terms.keys()) {
        let (here, there) = (value(at_home, field), value(abroad, field));
        ensure!(
            here == there,
            "the policies disagree on {field}: {here} at {home}, {there} at {visited}; make them agree"
        );
    }
    Ok(())
}

fn cpu_features() -> Result<Vec<String>> {
    let info = std::fs::read_to_string("/proc/cpuinfo").context("cannot read /proc/cpuinfo")?;
    let flags = info.lines().find(|line| line.starts_with("flags")).context("no flags in /proc/cpuinfo")?;
    let flags: BTreeSet<_> = flags.split_whitespace().collect();
    Ok(INSTRUCTION_SETS.split_whitespace().filter(|set| flags.contains(set)).map(String::from).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hello(version: u32, features: &[&str], terms: &[(&str, &str)]) -> Hello {
        Hello {
            version,
            cpu_features: features.iter().map(|&feature| feature.into()).collect(),
            terms: terms.iter().map(|&(field, value)| (field.into(), value.into())).collect(),
        }
    }

    fn complaint(home: Hello, visited: Hello) -> String {
        compare(("cdn", &home), ("customer", &visited)).unwrap_err().to_string()
    }

    #[test]
    fn the_visited_cpu_may_have_more_but_not_less() {
        let (old, new) = (hello(1, &["sse2"], &[]), hello(1, &["avx2", "sse2"], &[]));
        assert!(compare(("cdn", &old), ("customer", &new)).is_ok());
        assert!(complaint(new, old).contains("customer's CPU lacks avx2,"));
    }

    #[test]
    fn versions_must_be_equal() {
        assert!(
            complaint(hello(1, &[], &[]), hello(2, &[], &[])).contains("version 1 and customer speaks 2")
        );
    }

    #[test]
    fn a_term_that_either_side_lacks_is_named() {
        let (with, without) = (hello(1, &[], &[("owner", "cdn")]), hello(1, &[], &[]));
        assert!(
            complaint(with.clone(), without.clone()).contains("owner: \"cdn\" at cdn, absent at customer")
        );
        assert!(complaint(without, with).contains("owner: absent at cdn"));
    }

    #[test]
    fn features_are_instruction_sets_only() {
        let features = cpu_features().unwrap();
        assert!(features.contains(&"sse2".into()) && !features.contains(&"msr".into()));
    }
}
