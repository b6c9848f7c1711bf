//! Key files, and the search for keys in any file.

#![no_main]

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    assert!(keyfile::find_key(file).is_none_or(|start| start < file.len()));
    if let Ok(parsed) = keyfile::parse(file, None) {
        assert!(parsed.secret.iter().all(|range| range.end <= file.len()));
        assert!(parsed.keys.iter().all(|key| key.skeleton.len() == key.public.len()));
    }
});
