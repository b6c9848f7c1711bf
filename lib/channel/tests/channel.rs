//! Channels over in-memory pipes, with a wire in the middle that a test can read and alter.

use std::time::Duration;

use channel::{Blake2b, Channel, Error, PublicKey, SecretKey, initiate, respond};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex, split};

type Opened = Result<Channel<DuplexStream>, Error>;

/// The initiator's two handshake messages and its verdict come before its first message.
const FIRST_MESSAGE: usize = 3;

async fn bounded<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(30), future).await.expect("the channel hung")
}

/// Two ends. Each record from the first goes through `tap`, with its number, and becomes what that returns.
fn wire(mut tap: impl FnMut(usize, Vec<u8>) -> Vec<Vec<u8>> + Send + 'static) -> [DuplexStream; 2] {
    let ((near, left), (right, far)) = (duplex(1000), duplex(1000));
    let ((mut from_near, mut to_near), (mut from_far, mut to_far)) = (split(left), split(right));
    let forward = async move {
        for number in 0.. {
            let mut record = vec![0; from_near.read_u16().await?.into()];
            from_near.read_exact(&mut record).await?;
            for record in tap(number, record) {
                to_far.write_u16(record.len() as u16).await?;
                to_far.write_all(&record).await?;
            }
        }
        std::io::Result::Ok(())
    };
    tokio::spawn(async move {
        tokio::select! {
            _ = forward => {}
            _ = tokio::io::copy(&mut from_far, &mut to_near) => {}
        }
    });
    [near, far]
}

fn plain_wire() -> [DuplexStream; 2] {
    duplex(1000).into()
}

/// `pins` are what the initiator and the responder expect of each other.
async fn open_as(
    [near, far]: [DuplexStream; 2],
    keys: &[SecretKey; 2],
    pins: [PublicKey; 2],
) -> (Opened, Opened) {
    let initiator = initiate(near, &keys[0], "cdn", pins[0]);
    let responder = respond(far, &keys[1], |name| (name == "cdn").then_some(pins[1]));
    bounded(async { tokio::join!(initiator, responder) }).await
}

async fn open(ends: [DuplexStream; 2]) -> (Opened, Opened) {
    let keys = keys();
    open_as(ends, &keys, [keys[1].public(), keys[0].public()]).await
}

fn keys() -> [SecretKey; 2] {
    [SecretKey::generate(), SecretKey::generate()]
}

/// Sends `message` from the initiator, and returns the responder's first `count` attempts to receive.
async fn carry(ends: [DuplexStream; 2], message: &[u8], count: usize) -> Vec<Result<Vec<u8>, Error>> {
    let (near, far) = open(ends).await;
    let (mut near, mut far) = (near.unwrap(), far.unwrap());
    let receive = async move {
        let mut received = Vec::new();
        for _ in 0..count {
            received.push(far.receiver.receive().await);
        }
        received
    };
    bounded(async { tokio::join!(near.sender.send(message), receive) }).await.1
}

#[tokio::test]
async fn messages_of_any_size_arrive_whole_both_ways() {
    const FULL: usize = 65535 - 16;
    let (near, far) = open(plain_wire()).await;
    let (mut from, mut to) = (near.unwrap(), far.unwrap());
    for size in [0, 1, FULL - 1, FULL, FULL + 1, 4 * FULL, 4 * FULL + 1, 3 << 20, 2] {
        let message: Vec<u8> = (0..size).map(|index| (index % 251) as u8).collect();
        let both = async { tokio::join!(from.sender.send(&message), to.receiver.receive()) };
        let (sent, received) = bounded(both).await;
        sent.unwrap();
        assert!(received.unwrap() == message, "a message of {size} bytes changed");
        std::mem::swap(&mut from, &mut to);
    }
}

#[tokio::test]
async fn the_wire_shows_neither_the_message_nor_the_name() {
    let (seen, records) = std::sync::mpsc::channel();
    let ends = wire(move |_, record| {
        seen.send(record.clone()).unwrap();
        vec![record]
    });
    let holds = |bytes: &[u8], text: &[u8]| bytes.windows(text.len()).any(|window| window == text);
    let received = carry(ends, b"a delta for cdn", 1).await.remove(0).unwrap();
    let records = records.try_iter().collect::<Vec<_>>();
    assert_eq!(records.len(), FIRST_MESSAGE + 1);
    assert!(holds(&received, b"a delta") && !holds(&records.concat(), b"a delta"));
    assert!(holds(&received, b"cdn") && !holds(&records[1], b"cdn"));
}

#[tokio::test]
async fn a_responder_with_the_wrong_key_is_refused_and_told() {
    let keys = keys();
    let (near, far) = open_as(plain_wire(), &keys, [SecretKey::generate().public(), keys[0].public()]).await;
    assert!(matches!(near, Err(Error::WrongKey(key)) if key == keys[1].public()));
    assert!(matches!(far, Err(Error::Rejected)));
}

#[tokio::test]
async fn an_initiator_with_the_wrong_key_is_refused_and_told() {
    let keys = keys();
    let (near, far) = open_as(plain_wire(), &keys, [keys[1].public(), SecretKey::generate().public()]).await;
    assert!(matches!(near, Err(Error::Rejected)));
    assert!(matches!(far, Err(Error::WrongKey(key)) if key == keys[0].public()));
}

#[tokio::test]
async fn a_changed_bit_in_any_opening_record_prevents_the_channel() {
    for target in 0..FIRST_MESSAGE {
        let ends = wire(move |number, mut record| {
            record[5] ^= u8::from(number == target);
            vec![record]
        });
        assert!(open(ends).await.1.is_err(), "record {target}");
    }
}

#[tokio::test]
async fn a_changed_cut_or_missing_record_is_refused() {
    type Alteration = fn(Vec<u8>) -> Vec<Vec<u8>>;
    let alterations: [Alteration; 4] = [
        |record| vec![[&[record[0] ^ 1], &record[1..]].concat()],
        |record| vec![record[..100].to_vec()],
        |record| vec![record[..3].to_vec()],
        |_| vec![],
    ];
    for alter in alterations {
        let ends =
            wire(move |number, record| if number == FIRST_MESSAGE { alter(record) } else { vec![record] });
        assert!(matches!(carry(ends, &[7; 100_000], 1).await[..], [Err(Error::Damaged)]));
    }
}

#[tokio::test]
async fn a_repeated_record_is_refused() {
    let ends = wire(|number, record| vec![record; if number == FIRST_MESSAGE { 2 } else { 1 }]);
    assert!(matches!(carry(ends, b"once", 2).await[..], [Ok(_), Err(Error::Damaged)]));
}

#[tokio::test]
async fn records_out_of_order_are_refused() {
    let mut held = Vec::new();
    let ends = wire(move |number, record| match number {
        FIRST_MESSAGE => {
            held.push(record);
            vec![]
        }
        _ => [vec![record], std::mem::take(&mut held)].concat(),
    });
    assert!(matches!(carry(ends, &[7; 100_000], 1).await[..], [Err(Error::Damaged)]));
}

#[tokio::test]
async fn a_recorded_connection_cannot_be_played_again() {
    let (keys, (seen, records)) = (keys(), std::sync::mpsc::channel());
    let pins = [keys[1].public(), keys[0].public()];
    let ends = wire(move |_, record| {
        seen.send(record.clone()).unwrap();
        vec![record]
    });
    let (near, far) = open_as(ends, &keys, pins).await;
    assert!(near.is_ok() && far.is_ok());
    let [mut player, far] = plain_wire();
    for record in Vec::from_iter(records.try_iter()) {
        player.write_u16(record.len() as u16).await.unwrap();
        player.write_all(&record).await.unwrap();
    }
    assert!(matches!(bounded(respond(far, &keys[1], |_| Some(pins[1]))).await, Err(Error::Damaged)));
}

#[tokio::test]
async fn another_protocol_is_refused() {
    let [mut near, far] = plain_wire();
    near.write_all(b"GET / HTTP/1.1\r\n\r\n").await.unwrap();
    assert!(matches!(bounded(respond(far, &SecretKey::generate(), |_| None)).await, Err(Error::Damaged)));
}

/// The first pair in section 7.1 of RFC 8032.
#[test]
fn keys_are_ed25519_in_base64() {
    let line = "nWGxne/9WmC6hEr0kuwsxERJxWl7MmkZcDusAxyuf2A=";
    let key: SecretKey = format!("{line}\n").parse().unwrap();
    assert_eq!(*key.reveal(), line);
    assert_eq!(key.public().to_string(), "11qYAYKxCrfVS/7TyWQHOg7hcvPapiMlrwIaaPcHURo=");
    for bad in ["", "AAAA", &line[1..], &"A".repeat(44)] {
        assert!(bad.parse::<SecretKey>().is_err());
    }
}

#[test]
fn a_signature_is_good_for_one_key_purpose_and_message() {
    let [key, other] = keys();
    let signature = key.sign("test", b"message").to_string().parse().unwrap();
    assert!(key.public().verifies("test", b"message", &signature));
    assert!(!key.public().verifies("test", b"massage", &signature));
    assert!(!key.public().verifies("rest", b"message", &signature));
    assert!(!other.public().verifies("test", b"message", &signature));
}

/// Appendix A of RFC 7693.
#[test]
fn the_hash_is_blake2b() {
    let mut hasher = Blake2b::<64>::default();
    hasher.update(b"abc");
    assert_eq!(hasher.finish()[..8], [0xba, 0x80, 0xa5, 0x3f, 0x98, 0x1c, 0x4d, 0x0d]);
}
