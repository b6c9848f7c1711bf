//! Stored messages, which must go on meaning the same until the version is raised.

use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use prost::Message;
use wire::delta::{Delta, mapping};
use wire::local::call::Op;
use wire::peer::Envelope;
use wire::peer::envelope::Kind;

/// Gives frames until one is refused.
fn read(bytes: &[u8]) -> (Vec<Envelope>, String) {
    let (mut sender, receiver) = UnixStream::pair().unwrap();
    sender.write_all(bytes).unwrap();
    drop(sender);
    let mut envelopes = Vec::new();
    loop {
        match wire::frame::receive(receiver.as_fd()) {
            Ok((envelope, _)) => envelopes.push(envelope),
            Err(error) => return (envelopes, error.to_string()),
        }
    }
}

#[test]
fn the_stored_conversation_means_what_it_did() {
    let (envelopes, _) = read(include_bytes!("samples/version-4.frames"));
    assert_eq!(Vec::from_iter(envelopes.iter().map(|it| it.conversation)), [0, 4, 4, 4, 5]);
    let kinds = Vec::from_iter(envelopes.into_iter().flat_map(|envelope| envelope.kind));
    let [Kind::Hello(hello), Kind::Plant(plant), Kind::Want(want), Kind::Move(step), Kind::Call(call)] =
        &kinds[..]
    else {
        panic!("{kinds:?}")
    };
    assert_eq!(
        (hello.version, &*hello.cpu_features[0], &*hello.terms["home"]),
        (wire::VERSION, "avx2", "cdn")
    );
    assert_eq!((&*plant.images[0].name, plant.files[0].mode, want.files[0]), ("core-1.img", 0o755, 0));
    assert!(matches!(&call.op, Some(Op::Open(open)) if (&*open.path, open.flags) == (b"/key", 2)));

    let delta = Delta::decode(&*step.delta).unwrap();
    assert_eq!(delta.encode_to_vec(), step.delta);
    let (thread, labelling) = (delta.thread.unwrap(), delta.labelling.unwrap());
    assert_eq!((delta.epoch, delta.base, thread.rip, thread.tid, thread.calls[0].sp), (2, 1, 4096, 7, 32));
    assert_eq!(delta.layout.unwrap().mappings[0].kind(), mapping::Kind::File);
    assert_eq!(
        (delta.pages[0].lines, delta.pages[0].zeroed, &*delta.pages[0].data),
        (6, 4, &b"one word"[..])
    );
    assert_eq!(thread.registers.unwrap().data, &b"register"[..]);
    assert_eq!((&*labelling.classes[0].holder, labelling.runs[0].shift), ("shop", -4));
    assert_eq!((delta.descriptors[&3].handle, delta.report.unwrap().stop()), (11, "why"));
}

#[test]
fn a_frame_that_is_too_long_or_cut_short_is_refused() {
    let length = wire::frame::MAX_LENGTH as u32 + 1;
    assert!(read(&length.to_le_bytes()).1.contains("over the limit"));
    let sample = include_bytes!("samples/version-4.frames");
    assert_eq!(read(&sample[..sample.len() - 1]).0.len(), 4);
}

#[test]
fn a_message_that_nests_too_deeply_is_refused() {
    // Field 99, as a group that is never closed.
    let groups = [0x9b, 0x06].repeat(10_000);
    assert!(Envelope::decode(&*groups).unwrap_err().to_string().contains("recursion limit"));
}
