//! A summary is refused in one line, or survives being sent to a process.

#![no_main]

use summary::Summary;

libfuzzer_sys::fuzz_target!(|text: &str| {
    match Summary::parse("mine", "mine.yaml", text) {
        Ok(summary) => {
            let json = serde_json::to_string(&summary).unwrap();
            assert_eq!(serde_json::from_str::<Summary>(&json).unwrap(), summary);
        }
        Err(error) => assert!(!error.to_string().contains(char::is_control)),
    }
});
