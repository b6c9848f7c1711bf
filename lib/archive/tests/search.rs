//! What `tests/test_archives.py` has no tool to make, or too many cases to try.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{Cursor, Write};

use archive::{Finding, Format, HEAD, Sought, begins_stream, has_embedded, starts_in_stream};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use fingerprint::{Fingerprint, Index};
use flate2::{Compression, write::GzEncoder};
use sevenz_rust2::{ArchiveEntry, ArchiveWriter};

const KEY: &[u8] = b"-----BEGIN PRIVATE KEY-----
MC4CAQAwBQYDK2VwBCIEIAbCdEfGhIjKlMnOpQrStUvWxYz0123456789aBcDeFg
-----END PRIVATE KEY-----
";

fn search(file: &[u8], name: &[u8]) -> Result<(), Finding> {
    archive::search(file, name, None)
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn seven_zip(members: &[&[u8]]) -> Vec<u8> {
    let mut writer = ArchiveWriter::new(Cursor::new(Vec::new())).unwrap();
    for (number, member) in members.iter().enumerate() {
        writer.push_archive_entry(ArchiveEntry::new_file(&number.to_string()), Some(*member)).unwrap();
    }
    writer.finish().unwrap().into_inner()
}

#[test]
fn each_member_of_a_7z_file_is_searched() {
    let clean = seven_zip(&[b"one", b"two"]);
    assert_eq!(search(&clean, b""), Ok(()));
    assert_eq!(search(&clean[..clean.len() - 1], b""), Err(Finding::Damaged));
    assert_eq!(search(&seven_zip(&[b"one", KEY, b"three"]), b""), Err(Finding::Key));
    assert_eq!(search(&gzip(&seven_zip(&[&gzip(KEY)])), b""), Err(Finding::Key));
}

#[test]
fn a_key_is_found_and_a_mention_is_not_wherever_the_search_pauses() {
    let mention = b"-----BEGIN PRIVATE KEY-----\n...\n-----END PRIVATE KEY-----\n";
    for pause in [248 << 10, 252 << 10, 256 << 10] {
        for before in (pause - 100..pause + 10).step_by(9) {
            let file = |text: &[u8]| gzip(&[&vec![b' '; before], text, &[b' '; 9000]].concat());
            assert_eq!(search(&file(KEY), b""), Err(Finding::Key));
            assert_eq!(search(&file(mention), b""), Ok(()));
        }
    }
}

#[test]
fn no_cut_and_no_flipped_bit_after_the_signature_lets_a_key_pass() {
    let file = gzip(KEY);
    for at in 3..file.len() {
        let mut damaged = file.clone();
        damaged[at] ^= 4;
        assert!(search(&damaged, b"").is_err() && search(&file[..at], b"").is_err());
    }
}

#[test]
fn compressed_data_is_noticed_in_a_stream_however_that_is_divided() {
    let stream = [&b"some text that comes first\n"[..], &gzip(KEY)].concat();
    for size in 1..stream.len() {
        let mut reads = (0..stream.len()).step_by(size);
        let stop = reads.find(|&at| starts_in_stream(&stream[..stream.len().min(at + size)], at));
        assert!(stop.is_some_and(|at| at <= 27 + 10));
    }
    assert!(!starts_in_stream(b"text, and by chance \x28\xb5\x2f\xfd, and \x1f\x8b\x08 too, and more", 0));
}

#[test]
fn an_embedded_archive_is_searched_as_far_as_it_goes() {
    let within = |packed: &[u8]| [b"#!/bin/sh\n", packed, b"and more"].concat();
    let cut = &gzip(&[KEY, &[b' '; 999]].concat());
    for packed in [&seven_zip(&[KEY]), &cut[..cut.len() - 9], STANDARD.encode(seven_zip(&[KEY])).as_bytes()] {
        assert_eq!(search(&within(packed), b""), Err(Finding::Key));
        assert_eq!(search(&within(&packed[..30]), b""), Ok(()));
    }
    assert!(!has_embedded(b"H4sI, BZh and /EmbeddedFile are only mentioned in this stream of words"));
}

#[test]
fn noise_is_seldom_taken_for_brotli() {
    let mut state = 1_u64;
    let noise = Vec::from_iter((0..100_000).map(|_| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 56) as u8
    }));
    assert!(noise.windows(HEAD).filter(|head| Format::of(head, b"") == Some(Format::Brotli)).count() < 30);
}

#[test]
fn noise_does_not_begin_a_stream_even_with_zlibs_signature() {
    let mut noise = Vec::from_iter(
        (0..1_u64 << 16).flat_map(|n| BuildHasherDefault::<DefaultHasher>::new().hash_one(n).to_le_bytes()),
    );
    assert!(!noise.windows(4096).any(|head| begins_stream(head, false)));
    for head in noise.chunks_exact_mut(HEAD) {
        head[..2].copy_from_slice(b"\x78\x9c");
        assert!(!begins_stream(head, false));
    }
}

#[test]
fn only_what_is_asked_is_compared_with_a_secret() {
    let index = Index::new([Fingerprint::of(b"hunter22", "raw", &[])].iter());
    let (copy, clean) = (gzip(b"It is hunter22."), gzip(b"It is not."));
    let search =
        |file: [&[u8]; 2], from| archive::search(&file.concat(), b"", Some(Sought { index: &index, from }));
    assert_eq!(search([&copy, &clean], 0), Err(Finding::Copy));
    assert_eq!(search([&copy, &clean], copy.len()), Ok(()));
    assert_eq!(search([&clean, &copy], clean.len()), Err(Finding::Copy));
}
