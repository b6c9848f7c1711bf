//! Whether programs that start on one CPU can go on running on another.
//!
//! A program chooses its code by what it finds at home, or by what `cpu:` leaves of that.

use std::arch::x86_64::__cpuid_count;
use std::collections::BTreeSet;

use anyhow::{Context, Result, bail};
use policy::Baseline;

/// The flags in /proc/cpuinfo that name instructions which a program can use.
const INSTRUCTION_SETS: &str = "\
    3dnow 3dnowext 3dnowprefetch abm adx aes amx_bf16 amx_fp16 amx_int8 amx_tile avx avx2 avx512_4fmaps \
    avx512_4vnniw avx512_bf16 avx512_bitalg avx512_fp16 avx512_vbmi2 avx512_vnni avx512_vp2intersect \
    avx512_vpopcntdq avx512bw avx512cd avx512dq avx512er avx512f avx512ifma avx512pf avx512vbmi avx512vl \
    avx_ifma avx_vnni bmi1 bmi2 cldemote clflush clflushopt clwb clzero cmov cx16 cx8 f16c fma fma4 fpu \
    fsgsbase fxsr gfni hle lahf_lm misalignsse mmx mmxext movbe movdir64b movdiri mwaitx ospke pclmulqdq \
    pni popcnt rdpid rdpru rdrand rdseed rdtscp rtm serialize sha_ni sse sse2 sse4_1 sse4_2 sse4a ssse3 \
    tbm tsc tsxldtrk vaes vpclmulqdq waitpkg xgetbv1 xop xsave xsavec xsaveopt";

/// Starts the entry that says where `xsave` puts the registers that glibc's lazy binding saves.
const LAYOUT: &str = "xsave-layout";
const SAVED_COMPONENTS: [u32; 5] = [2, 3, 5, 6, 7];

/// What this host has, or as much of it as a baseline lets programs use.
pub fn features(baseline: Option<&Baseline>) -> Result<Vec<String>> {
    let info = std::fs::read_to_string("/proc/cpuinfo").context("cannot read /proc/cpuinfo")?;
    let flags = info.lines().find(|line| line.starts_with("flags")).context("no flags in /proc/cpuinfo")?;
    let flags: BTreeSet<_> = flags.split_whitespace().collect();
    let sets = INSTRUCTION_SETS.split_whitespace().filter(|set| flags.contains(set)).map(String::from);
    let offsets = SAVED_COMPONENTS.map(|component| __cpuid_count(0xd, component).ebx);
    let all = sets.chain([format!("{LAYOUT}{offsets:?}")]);
    Ok(all.filter(|feature| baseline.is_none_or(|baseline| baseline.has(feature))).collect())
}

pub fn compare((home, used): (&str, &[String]), (visited, had): (&str, &[String])) -> Result<()> {
    let missing = used.iter().filter(|feature| !had.contains(feature)).map(String::as_str);
    let (layouts, sets): (Vec<_>, Vec<_>) = missing.partition(|feature| feature.starts_with(LAYOUT));
    let problem = match (&*sets, &*layouts) {
        ([], []) => return Ok(()),
        ([], _) => format!("lays out saved registers differently from {home}'s"),
        _ => format!("lacks {}, which programs at {home} may use", sets.join(", ")),
    };
    match Baseline::highest_level(|set| had.iter().any(|feature| feature == set)) {
        Some(level) => bail!("{visited}'s CPU {problem}; put `cpu: {level}` in {home}'s policy"),
        None => bail!("{visited}'s CPU {problem}; give {visited} a newer host"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const V2: &str = "xsave fsgsbase cx16 lahf_lm pni ssse3 sse4_1 sse4_2 popcnt";

    fn verdict(used: &str, had: &str) -> String {
        let [used, had] = [used, had].map(|sets| Vec::from_iter(sets.split(' ').map(String::from)));
        compare(("cdn", &used), ("customer", &had)).map_or_else(|error| error.to_string(), |()| "ok".into())
    }

    #[test]
    fn the_visited_cpu_may_have_more_but_not_less() {
        assert_eq!(verdict("popcnt", V2), "ok");
        assert_eq!(
            verdict("avx2 popcnt", V2),
            "customer's CPU lacks avx2, which programs at cdn may use; put `cpu: x86-64-v2` in cdn's policy"
        );
        assert!(verdict(V2, "popcnt").ends_with("give customer a newer host"));
    }

    #[test]
    fn another_xsave_layout_needs_a_baseline() {
        let intel = format!("{V2} {LAYOUT}[576,0,1088,1152,1664]");
        assert!(verdict(&format!("{V2} {LAYOUT}[576,0,832,896,1408]"), &intel).contains("lays out saved"));
        assert_eq!(verdict(V2, &intel), "ok");
    }

    #[test]
    fn features_are_instruction_sets_only() {
        let features = features(None).unwrap();
        assert!(features.contains(&"sse2".into()) && !features.contains(&"msr".into()));
    }
}
