//! `cpu:`, the instruction sets that programs are to keep to, and the settings that tell their libraries so.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use yaml::{Node, Result, enumerate};

/// One instruction set, as /proc/cpuinfo and each library name it. An empty name means that it has none.
#[derive(derive_more::Constructor)]
struct Feature {
    name: &'static str,
    /// The first level that has it.
    level: u8,
    glibc: &'static str,
    /// Its bit in `OPENSSL_ia32cap`.
    openssl: Option<u32>,
    go: &'static str,
}

/// The level of what is in none, and must be asked for by name.
const EXTRA: u8 = u8::MAX;
const LEVELS: [(&str, u8); 3] = [("x86-64-v2", 2), ("x86-64-v3", 3), ("x86-64-v4", 4)];

const FEATURES: &[Feature] = &[
    // Spin itself needs these two.
    Feature::new("xsave", 2, "", Some(58), ""),
    Feature::new("fsgsbase", 2, "", None, ""),
    Feature::new("cx16", 2, "", None, ""),
    Feature::new("lahf_lm", 2, "", None, ""),
    Feature::new("pni", 2, "", Some(32), "sse3"),
    Feature::new("ssse3", 2, "", Some(41), "ssse3"),
    Feature::new("sse4_1", 2, "", Some(51), "sse41"),
    Feature::new("sse4_2", 2, "", Some(52), "sse42"),
    Feature::new("popcnt", 2, "", Some(55), "popcnt"),
    Feature::new("abm", 3, "LZCNT", None, ""),
    Feature::new("avx", 3, "AVX,-AVX_Fast_Unaligned_Load", Some(60), "avx"),
    Feature::new("avx2", 3, "AVX2", Some(64 + 5), "avx2"),
    Feature::new("bmi1", 3, "BMI1", Some(64 + 3), "bmi1"),
    Feature::new("bmi2", 3, "BMI2", Some(64 + 8), "bmi2"),
    Feature::new("f16c", 3, "", None, ""),
    Feature::new("fma", 3, "FMA", Some(44), "fma"),
    Feature::new("movbe", 3, "MOVBE", Some(54), ""),
    // Older releases of Go would complain of their names.
    Feature::new("avx512f", 4, "AVX512F", Some(64 + 16), ""),
    Feature::new("avx512bw", 4, "AVX512BW", Some(64 + 30), ""),
    Feature::new("avx512cd", 4, "AVX512CD", Some(64 + 28), ""),
    Feature::new("avx512dq", 4, "AVX512DQ", Some(64 + 17), ""),
    Feature::new("avx512vl", 4, "AVX512VL", Some(64 + 31), ""),
    Feature::new("adx", EXTRA, "", Some(64 + 19), "adx"),
    Feature::new("aes", EXTRA, "", Some(57), "aes"),
    Feature::new("fma4", EXTRA, "FMA4", None, ""),
    Feature::new("pclmulqdq", EXTRA, "", Some(33), "pclmulqdq"),
    Feature::new("rtm", EXTRA, "RTM", None, ""),
    Feature::new("sha_ni", EXTRA, "", Some(64 + 29), "sha"),
];

/// Gives a variable's value, given the one that it has.
type Setting = fn(&Baseline, &str) -> String;

const SETTINGS: [(&str, Setting); 4] = [
    ("GLIBC_TUNABLES", Baseline::glibc),
    // Lazy binding saves registers in a buffer that is sized for the CPU where the program started.
    ("LD_BIND_NOW", |_, _| "1".to_owned()),
    ("OPENSSL_ia32cap", Baseline::openssl),
    ("GODEBUG", Baseline::go),
];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Baseline {
    level: u8,
    extras: BTreeSet<String>,
}

impl Baseline {
    /// Reads a level, or a list of a level and further instruction sets.
    pub(crate) fn parse(node: &Node) -> Result<Self> {
        let (first, rest) = node.list().split_first().unwrap_or((node, &[]));
        let name = first.text()?;
        let Some(&(_, level)) = LEVELS.iter().find(|(level, _)| *level == name) else {
            let levels = enumerate(LEVELS.map(|(name, _)| name));
            return Err(first.error(format!("unknown CPU level {name:?}"), format!("choose from {levels}")));
        };
        let known = || FEATURES.iter().filter(|set| set.level == EXTRA).map(|set| set.name);
        let extra = |node: &Node| match node.text()? {
            name if known().any(|known| known == name) => Ok(name.to_owned()),
            name => Err(node.error(
                format!("unknown instruction set {name:?}"),
                format!("after the level, choose from {}", enumerate(known())),
            )),
        };
        Ok(Self { level, extras: rest.iter().map(extra).collect::<Result<_, _>>()? })
    }

    /// The highest level whose instruction sets all pass a test.
    pub fn highest_level(has: impl Fn(&str) -> bool) -> Option<&'static str> {
        let fits = |level| FEATURES.iter().filter(|set| set.level <= level).all(|set| has(set.name));
        LEVELS.into_iter().rev().find(|&(_, level)| fits(level)).map(|(name, _)| name)
    }

    /// Whether it has an instruction set, as /proc/cpuinfo names it.
    pub fn has(&self, name: &str) -> bool {
        self.allowed().any(|set| set.name == name)
    }

    fn allowed(&self) -> impl Iterator<Item = &'static Feature> {
        FEATURES.iter().filter(|set| set.level <= self.level || self.extras.contains(set.name))
    }

    /// Narrows the settings in an environment, adding those that it lacks. Doing so again changes nothing.
    pub fn impose(&self, environment: &mut Vec<Vec<u8>>) {
        for (variable, setting) in SETTINGS {
            let prefix = format!("{variable}=");
            if !environment.iter().any(|entry| entry.starts_with(prefix.as_bytes())) {
                environment.push(prefix.clone().into());
            }
            for entry in environment.iter_mut() {
                if let Some(value) = entry.strip_prefix(prefix.as_bytes()) {
                    let value = setting(self, &String::from_utf8_lossy(value));
                    *entry = format!("{prefix}{value}").into();
                }
            }
        }
    }

    /// Of several lists of capabilities, glibc heeds the last. In a list, later items win.
    fn glibc(&self, given: &str) -> String {
        const LIST: &str = "glibc.cpu.hwcaps=";
        let denied = FEATURES.iter().filter(|set| !set.glibc.is_empty() && !self.has(set.name));
        let ours = Vec::from_iter(denied.map(|set| format!("-{}", set.glibc))).join(",");
        let theirs = given.rsplit(':').find_map(|tunable| tunable.strip_prefix(LIST)).unwrap_or_default();
        let theirs = theirs.split(',').filter(|item| !ours.split(',').any(|own| own == *item));
        let list = format!("{LIST}{}", join(theirs.chain([&*ours]), ","));
        join(given.split(':').filter(|tunable| !tunable.starts_with(LIST)).chain([&*list]), ":")
    }

    /// Two words, each of which either replaces what CPUID says or, after `~`, clears bits of it.
    fn openssl(&self, given: &str) -> String {
        // The lowest 32 bits are older than any level, and bit 59 is OSXSAVE.
        let bits = self.allowed().filter_map(|set| set.openssl).chain(0..32).chain([59]);
        let allowed = bits.fold(0u128, |all, bit| all | 1 << bit);
        // Where only the first word is given, the second is zero.
        let mut words = given.split(':').chain([if given.is_empty() { "" } else { "0" }]);
        let narrowed = [allowed as u64, (allowed >> 64) as u64].map(|allowed| {
            let word = words.next().filter(|word| !word.is_empty()).unwrap_or("~0");
            match word.strip_prefix('~') {
                Some(cleared) => format!("~{:#x}", c_number(cleared) | !allowed),
                None => format!("{:#x}", c_number(word) & allowed),
            }
        });
        narrowed.join(":")
    }

    /// Later items win, so the user's may still turn a set off.
    fn go(&self, given: &str) -> String {
        let allowed =
            self.allowed().filter(|set| !set.go.is_empty()).map(|set| format!(",cpu.{}=on", set.go));
        let ours = format!("cpu.all=off{}", String::from_iter(allowed));
        let theirs = given.strip_prefix(&ours).unwrap_or(given).split(',');
        let theirs = theirs.filter(|item| !(item.starts_with("cpu.") && item.ends_with("=on")));
        join([&*ours].into_iter().chain(theirs), ",")
    }
}

fn join<'a>(items: impl Iterator<Item = &'a str>, separator: &str) -> String {
    Vec::from_iter(items.filter(|item| !item.is_empty())).join(separator)
}

fn c_number(text: &str) -> u64 {
    let (digits, radix) = match text.as_bytes() {
        [b'0', b'x' | b'X', ..] => (&text[2..], 16),
        [b'0', ..] => (text, 8),
        _ => (text, 10),
    };
    u64::from_str_radix(digits, radix).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn baseline(text: &str) -> Result<Baseline> {
        Baseline::parse(&yaml::parse("cpu", text)?)
    }

    fn imposed(cpu: &str, entry: &str) -> String {
        let (cpu, mut environment) = (baseline(cpu).unwrap(), vec![entry.into()]);
        cpu.impose(&mut environment);
        let once = environment.clone();
        cpu.impose(&mut environment);
        assert_eq!(environment, once);
        String::from_utf8(environment.swap_remove(0)).unwrap()
    }

    #[test]
    fn the_users_own_settings_are_kept_but_cannot_widen_the_baseline() {
        assert_eq!(
            imposed("x86-64-v4", "GLIBC_TUNABLES=glibc.cpu.hwcaps=RTM,-ERMS:glibc.malloc.check=3"),
            "GLIBC_TUNABLES=glibc.malloc.check=3:glibc.cpu.hwcaps=RTM,-ERMS,-FMA4,-RTM"
        );
        assert_eq!(
            imposed("x86-64-v2", "GODEBUG=cpu.avx=on,gctrace=1,cpu.sse3=off"),
            "GODEBUG=cpu.all=off,cpu.sse3=on,cpu.ssse3=on,cpu.sse41=on,cpu.sse42=on,cpu.popcnt=on,\
             gctrace=1,cpu.sse3=off"
        );
        for (given, narrowed) in [
            ("", "~0xe127edfe00000000:~0xfffffffffffffed7"),
            (":~0x20", "~0xe127edfe00000000:~0xfffffffffffffef7"),
            ("~0x200000000000000", "~0xe327edfe00000000:0x0"),
            ("0xffffffffffffffff:0xff", "0x1ed81201ffffffff:0x28"),
        ] {
            let entry = imposed("[x86-64-v3, aes]", &format!("OPENSSL_ia32cap={given}"));
            assert_eq!(entry, format!("OPENSSL_ia32cap={narrowed}"));
        }
    }

    #[test]
    fn unknown_names_are_refused_with_the_known_ones() {
        let complaint = |text| baseline(text).unwrap_err().to_string();
        assert!(complaint("haswell").contains("x86-64-v2, x86-64-v3 and x86-64-v4"));
        assert!(complaint("[x86-64-v3, avx512f]").contains("after the level, choose from adx, aes"));
        assert!(complaint("[]").contains("single value"));
    }
}
