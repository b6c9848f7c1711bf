//! Whatever is done to a shipped summary, it is refused by line, or can be sent to a process and evaluated.

use summary::{Machine, Summary};

#[path = "../../../tests/faults.rs"]
mod faults;

use self::faults::{faults, for_all, nudge};

const SAMPLES: &[&str] = &[
    include_str!("../../../policies/openssl/sign.yaml"),
    include_str!("../../../policies/libc/heap.yaml"),
    include_str!("../../../policies/libc/base64.yaml"),
    include_str!("../../../policies/njs/response.yaml"),
];
#[rustfmt::skip]
const WORDS: &[&str] = &[
    "(", ")", "[", "]", "-", "!", " << ", " * ", "é", "arg9", "return", "0x", "99999999999999999999", ": ", "\n  - ",
];

/// Everything is this number, and all memory is zero.
struct Constant(u64);

impl Machine for Constant {
    fn argument(&mut self, position: usize) -> Option<u64> {
        assert!(position < 6);
        Some(self.0)
    }

    fn result(&mut self) -> Option<u64> {
        Some(self.0)
    }

    fn load(&mut self, _: u64, _: usize) -> Option<u64> {
        Some(0)
    }
}

#[test]
fn a_damaged_summary_is_refused_by_line_or_is_usable() {
    let mut accepted = 0;
    for_all(3000, (0..SAMPLES.len(), faults(), nudge()), |(sample, faults, nudge)| {
        let lines = SAMPLES[sample].lines();
        let sample = Vec::from_iter(lines.filter(|line| !line.trim_start().starts_with('#'))).join("\n");
        let text = faults.apply(sample.as_bytes(), WORDS);
        match Summary::parse("mine", "mine.yaml", &String::from_utf8_lossy(&text)) {
            Ok(summary) => {
                accepted += 1;
                let json = serde_json::to_string(&summary).unwrap();
                assert_eq!(serde_json::from_str::<Summary>(&json).unwrap(), summary);
                for condition in summary.functions.iter().flat_map(|function| &function.when) {
                    assert!(condition.eval(&mut Constant(nudge.apply(0))).is_some());
                }
            }
            Err(error) => {
                let message = error.to_string();
                assert!(message.starts_with("mine.yaml:") && message.contains("; "), "{message}");
                assert!(!message.contains(char::is_control), "{message:?}");
            }
        }
    });
    assert!(accepted > 100, "only {accepted} were accepted");
}
