//! Parcels: one-way messages between two domains that meet only through a third, which cannot read them.
//!
//! A parcel is a Noise K handshake message, which proves the sender's static key and hides nothing from
//! the holder of the recipient's, followed by records. Each says whether it is the last.

use crate::sodium::TAG;
use crate::{Error, PublicKey, SecretKey, builder};

const PROTOCOL: &str = "Noise_K_25519_ChaChaPoly_BLAKE2b";
/// An ephemeral key, and the tag of an empty payload.
const HEADER: usize = 32 + TAG;
const RECORD: usize = u16::MAX as usize;
const CONTENT: usize = RECORD - TAG - 1;

pub fn seal(sender: &SecretKey, recipient: PublicKey, content: &[u8]) -> Result<Vec<u8>, Error> {
    let recipient = recipient.for_exchange().ok_or(Error::WrongKey(recipient))?;
    let mut noise = builder(PROTOCOL, sender)?.remote_public_key(&recipient)?.build_initiator()?;
    let mut record = vec![0; RECORD];
    let length = noise.write_message(&[], &mut record)?;
    let (mut parcel, mut noise) = (record[..length].to_vec(), noise.into_transport_mode()?);
    for start in (0..=content.len()).step_by(CONTENT) {
        let piece = &content[start..content.len().min(start + CONTENT)];
        let length =
            noise.write_message(&[piece, &[u8::from(piece.len() < CONTENT)]].concat(), &mut record)?;
        parcel.extend_from_slice(&record[..length]);
    }
    Ok(parcel)
}

pub fn unseal(recipient: &SecretKey, sender: PublicKey, parcel: &[u8]) -> Result<Vec<u8>, Error> {
    let sender = sender.for_exchange().ok_or(Error::WrongKey(sender))?;
    let mut noise = builder(PROTOCOL, recipient)?.remote_public_key(&sender)?.build_responder()?;
    let (header, records) = parcel.split_at_checked(HEADER).ok_or(Error::Damaged)?;
    let (mut content, mut plain) = (Vec::new(), vec![0; RECORD]);
    noise.read_message(header, &mut plain)?;
    let (mut noise, mut ended) = (noise.into_transport_mode()?, false);
    for record in records.chunks(RECORD) {
        let length = noise.read_message(record, &mut plain)?;
        let (&last, piece) = plain[..length].split_last().ok_or(Error::Damaged)?;
        content.extend_from_slice(piece);
        ended = last == 1;
    }
    if ended { Ok(content) } else { Err(Error::Damaged) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_recipient_opens_a_parcel_and_only_whole() {
        let [alice, bob, home] = [(); 3].map(|()| SecretKey::generate());
        for length in [0, 100, CONTENT, 2 * CONTENT + 1] {
            let content = Vec::from_iter((0..length).map(|index| index as u8));
            let parcel = seal(&alice, bob.public(), &content).unwrap();
            assert_eq!(unseal(&bob, alice.public(), &parcel).unwrap(), content);
            assert!(unseal(&home, alice.public(), &parcel).is_err());
            assert!(unseal(&bob, home.public(), &parcel).is_err());
            for cut in
                [HEADER, HEADER + RECORD, parcel.len() - 1].into_iter().filter(|&cut| cut < parcel.len())
            {
                assert!(unseal(&bob, alice.public(), &parcel[..cut]).is_err());
            }
        }
    }
}
