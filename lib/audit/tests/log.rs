//! What verifying finds, and what a writer will and will not carry on from.

use std::fs;
use std::path::{Path, PathBuf};

use audit::{Event, Log, Verified, entries, verify};
use channel::SecretKey;
use tempfile::TempDir;

fn key() -> SecretKey {
    "AQIDBAUGBwgJCgsMDQ4PEBESExQVFhcYGRobHB0eHyA=".parse().unwrap()
}

fn release(bytes: u64) -> Event {
    let (event, peer, function) = ("release".into(), "cdn".into(), "EVP_DigestSign".into());
    Event { event, peer, function, secrets: vec!["tls-key".into()], bytes, ..Event::default() }
}

struct Stored {
    _root: TempDir,
    dir: PathBuf,
}

impl Stored {
    fn with(count: u64) -> Self {
        let root = tempfile::tempdir().unwrap();
        let stored = Self { dir: root.path().join("audit"), _root: root };
        let log = stored.writer();
        (1..=count).for_each(|bytes| _ = log.append(release(bytes), &key()).unwrap());
        stored
    }

    fn writer(&self) -> Log {
        Log::new(self.dir.clone())
    }

    fn text(&self) -> String {
        fs::read_to_string(self.dir.join("log")).unwrap()
    }

    fn rewrite(&self, content: impl AsRef<[u8]>) {
        fs::write(self.dir.join("log"), content).unwrap();
    }

    fn verify(&self) -> Result<Verified, String> {
        verify(&self.dir, Some(key().public()), None).map_err(|error| format!("{error:#}"))
    }

    fn refusal(&self) -> String {
        format!("{:#}", self.writer().prepare(&key()).unwrap_err())
    }
}

#[test]
fn a_log_of_version_1_is_read_and_verified() {
    let dir = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples/audit-1");
    let sound = Verified { signer: key().public(), entries: 3, vouched: 3, torn: 0 };
    assert_eq!(verify(&dir, None, None).unwrap(), sound);
    let events = Vec::from_iter(entries(&dir).unwrap().map(|entry| entry.unwrap().event));
    assert_eq!(events, [1, 2, 3].map(release));
}

#[test]
fn another_version_or_signer_is_named() {
    let stored = Stored::with(1);
    let other = SecretKey::generate();
    assert!(
        verify(&stored.dir, Some(other.public()), None).unwrap_err().to_string().contains("is signed by")
    );
    stored.rewrite(stored.text().replacen("\"version\":1", "\"version\":2", 1));
    assert!(stored.verify().unwrap_err().contains("format version 2"));
}

#[test]
fn no_byte_can_change_and_no_end_be_cut_off_unseen() {
    let stored = Stored::with(2);
    let whole = stored.text().into_bytes();
    for index in 0..whole.len() {
        let mut altered = whole.clone();
        altered[index] ^= 1;
        for damaged in [&altered, &whole[..index]] {
            stored.rewrite(damaged);
            assert!(stored.verify().is_err(), "at byte {index}");
        }
    }
    stored.rewrite(whole);
    assert_eq!(stored.verify().unwrap().entries, 2);
}

#[test]
fn the_entry_at_fault_is_named() {
    let (stored, other) = (Stored::with(3), Stored::with(3).text());
    let text = stored.text();
    let [heading, one, two, three] = Vec::from_iter(text.split_inclusive('\n'))[..] else { panic!() };
    let (altered, foreign) =
        (two.replace("\"bytes\":2", "\"bytes\":9"), other.split_inclusive('\n').nth(2).unwrap());
    for (lines, complaint) in [
        (&[heading, one, &altered, three][..], "entry 2 has been altered"),
        (&[heading, one, three], "entry 2 is missing or out of order"),
        (&[heading, two, one, three], "entry 1 is missing or out of order"),
        (&[heading, one, one, two, three], "entry 2 is missing or out of order"),
        (&[heading, one, foreign, three], "from another log"),
        (&[heading, one, two], "it has 2 entries, and once had 3"),
    ] {
        stored.rewrite(lines.concat());
        assert!(stored.verify().unwrap_err().contains(complaint), "{complaint}");
    }
}

#[test]
fn a_writer_does_not_cover_up_a_cut() {
    let stored = Stored::with(3);
    stored.rewrite(String::from_iter(stored.text().split_inclusive('\n').take(3)));
    assert!(stored.refusal().contains("cut off"));
    fs::remove_file(stored.dir.join("head")).unwrap();
    assert!(stored.refusal().contains("cannot read") && stored.verify().unwrap_err().contains("cannot read"));

    let stored = Stored::with(1);
    let log = stored.writer();
    log.append(release(2), &key()).unwrap();
    stored.rewrite("");
    assert!(
        log.append(release(3), &key()).err().unwrap().to_string().contains("something else has changed it")
    );
    fs::remove_file(stored.dir.join("log")).unwrap();
    assert!(log.append(release(3), &key()).err().unwrap().to_string().contains("has been removed"));
}

#[test]
fn only_a_head_kept_elsewhere_shows_that_both_files_were_rolled_back() {
    let stored = Stored::with(1);
    let (head, kept) = (stored.dir.join("head"), stored.dir.with_file_name("kept"));
    let old = (stored.text(), fs::read(&head).unwrap());
    stored.writer().append(release(2), &key()).unwrap();
    fs::copy(&head, &kept).unwrap();
    let against_kept = || verify(&stored.dir, None, Some(&kept)).map_err(|error| error.to_string());
    assert!(against_kept().is_ok());
    stored.rewrite(old.0);
    fs::write(&head, old.1).unwrap();
    assert!(stored.verify().is_ok() && against_kept().unwrap_err().contains("cut off"));
    stored.writer().append(release(2), &key()).unwrap();
    assert!(against_kept().unwrap_err().contains("rolled back"));
}

#[test]
fn a_torn_write_is_not_tampering_and_the_log_goes_on() {
    for torn in ["{\"number\":3,\"ti".to_owned(), "\0".repeat(20_000)] {
        let stored = Stored::with(2);
        stored.rewrite(stored.text() + &torn);
        assert_eq!(stored.verify().unwrap().torn, torn.len());
        assert_eq!(entries(&stored.dir).unwrap().map(Result::unwrap).count(), 2);
        stored.writer().append(release(3), &key()).unwrap().sync().unwrap();
        assert_eq!(stored.verify(), Ok(Verified { signer: key().public(), entries: 4, vouched: 4, torn: 0 }));
        let noted = entries(&stored.dir).unwrap().nth(2).unwrap().unwrap().event;
        assert_eq!((&*noted.event, noted.bytes), ("torn", torn.len() as u64));
    }
}

#[test]
fn the_head_catches_up_after_a_crash() {
    let stored = Stored::with(1);
    let crashed = std::mem::ManuallyDrop::new(stored.writer());
    crashed.append(release(2), &key()).unwrap();
    assert_eq!(stored.verify().unwrap().vouched, 1);
    let next = stored.writer();
    next.prepare(&key()).unwrap();
    assert_eq!(stored.verify().unwrap().vouched, 2);
}

#[test]
fn a_directory_that_is_moved_away_is_complete_and_a_new_log_begins() {
    let stored = Stored::with(1);
    let (log, archive) = (stored.writer(), stored.dir.with_file_name("archive"));
    log.append(release(2), &key()).unwrap();
    assert_eq!(stored.verify().unwrap().vouched, 1);
    fs::rename(&stored.dir, &archive).unwrap();
    log.append(release(3), &key()).unwrap();
    assert_eq!(verify(&archive, None, None).unwrap().vouched, 2);
    assert_eq!(stored.verify().unwrap().entries, 1);
}

#[test]
fn a_new_key_sets_the_old_log_aside() {
    let (stored, new) = (Stored::with(1), SecretKey::generate());
    let log = stored.writer();
    log.append(release(2), &key()).unwrap();
    log.append(release(3), &new).unwrap();
    assert_eq!(verify(&stored.dir, Some(new.public()), None).unwrap().entries, 1);
    let old = fs::read_dir(&stored.dir).unwrap().map(|file| file.unwrap().path()).find(|path| path.is_dir());
    assert_eq!(verify(&old.unwrap(), Some(key().public()), None).unwrap().vouched, 2);
}

#[test]
fn a_name_cannot_forge_a_line_of_the_listing() {
    let stored = Stored::with(0);
    stored.writer().append(Event { resource: "/a\n2\tb\x1b".into(), ..release(1) }, &key()).unwrap();
    let listed = entries(&stored.dir).unwrap().next().unwrap().unwrap().to_string();
    assert!(
        listed.ends_with("\trelease\ttls-key\tEVP_DigestSign\t1\t/a\\n2\\tb\\u{1b}\tcdn\t-\t-\t-"),
        "{listed}"
    );
}
