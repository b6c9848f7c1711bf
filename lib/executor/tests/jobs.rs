//! The executor's jobs, with keys that OpenSSL makes.

use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use executor::Executor;
use openssl::ec::{EcGroup, EcKey};
use openssl::nid::Nid;
use openssl::pkey::{PKey, Private};
use openssl::rsa::Rsa;
use openssl::symm::Cipher;
use prost::Message;
use wire::keys::job::Kind;
use wire::keys::{Job, Keep, Outcome, Parameters, Request, Scheme, find_marker};

#[path = "../../../tests/faults.rs"]
mod faults;

use self::faults::{faults, for_all, nudge};

fn file(content: &[u8]) -> Option<OwnedFd> {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(content).unwrap();
    Some(file.into())
}

fn perform(executor: &mut Executor, job: Kind, file: Option<OwnedFd>) -> Outcome {
    executor.perform(Job { kind: Some(job) }, file)
}

fn load(executor: &mut Executor, content: &[u8]) -> Outcome {
    perform(executor, Kind::Load(b"salt".into()), file(content))
}

fn request(loaded: &Outcome, scheme: Scheme, input: &[u8]) -> Request {
    let fingerprint = loaded.keys[0].stand_in.clone().unwrap().fingerprint;
    let parameters =
        Some(Parameters { hash: Nid::SHA256.as_raw(), mask_hash: Nid::SHA256.as_raw(), salt: -1 })
            .filter(|_| scheme == Scheme::RsaPss);
    Request { fingerprint, scheme: scheme.into(), input: input.into(), parameters, ..Request::default() }
}

fn keys() -> [(PKey<Private>, Scheme); 3] {
    let curve = EcGroup::from_curve_name(Nid::X9_62_PRIME256V1).unwrap();
    [
        (PKey::from_rsa(Rsa::generate(2048).unwrap()).unwrap(), Scheme::RsaPss),
        (PKey::from_ec_key(EcKey::generate(&curve).unwrap()).unwrap(), Scheme::Ecdsa),
        (PKey::generate_ed448().unwrap(), Scheme::Eddsa),
    ]
}

fn secret_numbers(key: &PKey<Private>) -> Vec<Vec<u8>> {
    match (key.rsa(), key.ec_key()) {
        (Ok(rsa), _) => {
            let factors = [rsa.p(), rsa.q(), rsa.dmp1(), rsa.dmq1(), rsa.iqmp()];
            factors.into_iter().flatten().chain([rsa.d()]).map(|number| number.to_vec()).collect()
        }
        (_, Ok(ec)) => vec![ec.private_key().to_vec()],
        _ => vec![key.raw_private_key().unwrap()],
    }
}

fn has_a_piece(bytes: &[u8], numbers: &[Vec<u8>]) -> bool {
    let pieces = std::collections::HashSet::<_>::from_iter(numbers.iter().flat_map(|it| it.windows(6)));
    bytes.windows(6).any(|window| pieces.contains(window))
}

#[test]
fn a_stand_in_is_a_key_with_a_marker_for_each_secret_number() {
    for (key, _) in keys() {
        let mut executor = Executor::default();
        let real = key.private_key_to_pem_pkcs8_passphrase(Cipher::aes_256_cbc(), b"sesame").unwrap();
        assert!(load(&mut executor, &real).refusal.contains("`password:`"));
        perform(&mut executor, Kind::Password(true), file(b"wrong\nsesame\r\n"));
        let loaded = load(&mut executor, &real);
        assert_eq!(
            perform(&mut executor, Kind::Mask(true), file(b"wrong\nsesame\r\n")).data,
            b"xxxxx\nxxxxxx\r\n"
        );

        let stand_in = PKey::private_key_from_pem_passphrase(&loaded.data, b"xxxxxx").unwrap();
        let marker = loaded.keys[0].stand_in.clone().unwrap().marker;
        assert!(
            secret_numbers(&stand_in)
                .iter()
                .all(|number| find_marker(number).is_some_and(|it| it == *marker))
        );
        assert_eq!(loaded.data.len(), real.len());
        let holds_key =
            |it: &PKey<Private>| has_a_piece(&it.private_key_to_der().unwrap(), &secret_numbers(&key));
        assert!(holds_key(&key) && !holds_key(&stand_in));
    }
}

#[test]
fn a_key_that_is_not_kept_signs_no_more() {
    let mut executor = Executor::default();
    let requests = keys().map(|(key, scheme)| {
        request(&load(&mut executor, &key.private_key_to_der().unwrap()), scheme, &[1; 32])
    });
    perform(&mut executor, Kind::Keep(Keep { fingerprints: vec![requests[1].fingerprint.clone()] }), None);
    let outcomes = requests.map(|request| perform(&mut executor, Kind::Perform(request), None));
    assert_eq!(outcomes.map(|it| (it.unknown, it.data.len())), [(true, 0), (false, 64), (true, 0)]);
}

#[test]
fn a_peer_chooses_no_more_than_a_digest_of_an_rsa_block() {
    let sha512 = b"\x30\x51\x30\x0d\x06\x09\x60\x86\x48\x01\x65\x03\x04\x02\x03\x05\x00\x04\x40";
    let info = [&sha512[..], &[7; 64]].concat();
    for (bits, longest, takes_sha512) in [(1024, 38, false), (2048, 64, true)] {
        let mut executor = Executor::default();
        let loaded = load(&mut executor, &Rsa::generate(bits).unwrap().private_key_to_der().unwrap());
        let mut signs = |input: &[u8]| {
            !perform(&mut executor, Kind::Perform(request(&loaded, Scheme::RsaPkcs1, input)), None)
                .data
                .is_empty()
        };
        assert!(signs(&vec![7; longest]) && !signs(&vec![7; longest + 1]));
        assert_eq!(signs(&info), takes_sha512);
        assert!(!signs(&[&info[..], &[7]].concat()) && !signs(&[&[0x31], &info[1..]].concat()));
    }
}

#[test]
fn damaged_requests_are_refused_or_signed() {
    let (mut executor, keys) = (Executor::default(), keys());
    let numbers = Vec::from_iter(keys.iter().flat_map(|(key, _)| secret_numbers(key)));
    let mut samples = Vec::new();
    for (key, scheme) in &keys {
        let loaded = load(&mut executor, &key.private_key_to_der().unwrap());
        let padded = [&[0, 1][..], &[0xff; 221], &[0], &[7; 32]].concat();
        samples.extend([request(&loaded, *scheme, &[7; 32]), request(&loaded, Scheme::RsaPadded, &padded)]);
    }
    let mut signed = 0;
    let cases = (0..samples.len(), 0..4, faults(), -1..7, [nudge(), nudge(), nudge()]);
    for_all(3000, cases, |(sample, part, faults, scheme, nudges)| {
        let mut request = samples[sample].clone();
        match part {
            0 => request.input = faults.apply(&request.input, &[]),
            1 => request.scheme = scheme,
            2 => {
                let [hash, mask_hash, salt] =
                    [(0, 672), (1, 672), (2, 32)].map(|(at, it)| nudges[at].apply(it) as i32);
                request.parameters = Some(Parameters { hash, mask_hash, salt });
            }
            _ => request = Request::decode(&*faults.apply(&request.encode_to_vec(), &[])).unwrap_or_default(),
        }
        let outcome = perform(&mut executor, Kind::Perform(request), None);
        assert!(outcome.data.is_empty() == (outcome.unknown || !outcome.refusal.is_empty()));
        assert!(!has_a_piece(&outcome.encode_to_vec(), &numbers));
        signed += usize::from(!outcome.data.is_empty());
    });
    assert!(signed > 300, "{signed}");
}

#[test]
fn damaged_files_are_refused_or_give_a_stand_in_of_their_size() {
    let files =
        keys().map(|(key, _)| [key.private_key_to_pem_pkcs8().unwrap(), key.private_key_to_der().unwrap()]);
    for_all(1000, (0..files.as_flattened().len(), faults()), |(sample, faults)| {
        let sample = &files.as_flattened()[sample];
        let damaged = faults.apply(sample, &["\n", "=", "-----"]);
        let loaded = load(&mut Executor::default(), &damaged);
        assert_eq!(loaded.data.len(), if loaded.refusal.is_empty() { damaged.len() } else { 0 });
    });
}

/// A filter binds only the thread that sets it.
#[test]
fn a_confined_executor_signs_but_reaches_nothing() {
    let (ours, theirs) = UnixStream::pair().unwrap();
    let (report, attempts) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        let attempt = || {
            // SAFETY: signal 0 only asks whether the process could be signalled.
            let signals = unsafe { libc::kill(libc::getpid(), 0) } == 0;
            [std::fs::File::open("/").is_ok(), UnixStream::pair().is_ok(), signals]
        };
        let before = attempt();
        executor::confine(false).unwrap();
        report.send([before, attempt()]).unwrap();
        executor::serve(&Default::default(), theirs.as_fd()).unwrap();
        // The filter would not let the thread end.
        loop {
            std::thread::park();
        }
    });
    assert_eq!(attempts.recv().unwrap(), [[true; 3], [false; 3]]);
    let ask = |job, file: Option<OwnedFd>| {
        wire::frame::send(ours.as_fd(), &Job { kind: Some(job) }, file.as_ref().map(AsFd::as_fd)).unwrap();
        wire::frame::receive::<Outcome>(ours.as_fd()).unwrap().0
    };
    let seed = PKey::generate_ed25519().unwrap().private_key_to_der().unwrap();
    let loaded = ask(Kind::Load(Vec::new()), file(&seed));
    assert_eq!(ask(Kind::Perform(request(&loaded, Scheme::Eddsa, b"")), None).data.len(), 64);
}
