//! A policy is refused in one line, or gives views that survive being sent to a process.

#![no_main]

use policy::{Policy, View};

libfuzzer_sys::fuzz_target!(|text: &[u8]| {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    match Policy::load(file.path()) {
        Ok(policy) => {
            assert!(policy.describe().contains(&policy.home));
            for view in policy.domains.keys().map(|domain| policy.view(domain)) {
                assert_eq!(View::from_json(&view.to_json()).unwrap().on_host(), view.on_host());
            }
        }
        Err(error) => assert!(!error.to_string().contains(char::is_control)),
    }
});
