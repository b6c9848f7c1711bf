//! Finds the secret numbers in a key's encoding.

use der::asn1::{AnyRef, BitStringRef, ObjectIdentifier, OctetStringRef};
use der::{Decode, Reader, SliceReader, Tag, TagNumber, Tagged};
use pkcs8::PrivateKeyInfoRef;

use crate::found::{Fault, Found, ed25519_public};
use crate::{Error, openssh};

/// Reads a key in any encoding: OpenSSH's, PKCS#8, PKCS#1 or SEC 1. No bytes fit two of them.
/// OpenSSL ignores whatever follows a key's DER, so that counts as one more secret number.
pub fn read(bytes: &[u8]) -> Result<Found<'_>, Fault> {
    if openssh::looks_private(bytes) {
        return openssh::read(bytes).and_then(unless_mixed_up);
    }
    let (der, rest) = first_value(bytes)?;
    let tags = Vec::from_iter(sequence(AnyRef::from_der(der)?)?.iter().map(Tagged::tag));
    let mut found = match tags[..] {
        [Tag::Integer, Tag::Sequence, ..] => pkcs8(der),
        [Tag::Integer, Tag::OctetString, ..] => ec(None, der),
        _ if tags == [Tag::Integer; 6] => Err(Fault::Unsupported(Error::Algorithm("DSA".into()))),
        _ => rsa("rsa", der),
    }
    .and_then(unless_mixed_up)?;
    found.numbers.extend(Some(rest).filter(|rest| !rest.is_empty()));
    Ok(found)
}

/// Damage can copy secret bytes into a public number, and leave the encoding whole.
fn unless_mixed_up(found: Found) -> Result<Found, Fault> {
    if crate::stray::spells_a_key(&[], &found.public, &found.numbers) {
        Err(Fault::Malformed)
    } else {
        Ok(found)
    }
}

/// Splits `bytes` after the DER value that it begins with.
pub fn first_value(bytes: &[u8]) -> Result<(&[u8], &[u8]), Fault> {
    Ok(bytes.split_at(SliceReader::new(bytes)?.tlv_bytes()?.len()))
}

/// The fields of the DER sequence that `bytes` begins with.
pub fn fields(bytes: &[u8]) -> Result<Vec<AnyRef<'_>>, Fault> {
    sequence(AnyRef::from_der(first_value(bytes)?.0)?)
}

/// Every private key's DER opens with a one-byte version, and no public one does.
pub fn looks_private(der: &[u8]) -> bool {
    openssh::looks_private(der)
        || fields(der).is_ok_and(|fields| {
            fields.first().is_some_and(|f| f.tag() == Tag::Integer && f.value().len() == 1)
        })
}

fn pkcs8(der: &[u8]) -> Result<Found<'_>, Fault> {
    let info = PrivateKeyInfoRef::from_der(der)?;
    let inner = info.private_key.as_bytes();
    let name = match info.algorithm.oid.to_string().as_str() {
        "1.2.840.113549.1.1.1" => return rsa("rsa", inner),
        "1.2.840.113549.1.1.10" => return rsa("rsa-pss", inner),
        "1.2.840.10045.2.1" => return ec(info.algorithm.parameters, inner),
        "1.3.101.112" => return ed25519(inner),
        "1.3.101.110" => "X25519".into(),
        "1.3.101.111" => "X448".into(),
        "1.3.101.113" => return ed448(inner),
        "1.2.840.10040.4.1" => "DSA".into(),
        other => format!("OID {other}"),
    };
    Err(Fault::Unsupported(Error::Algorithm(name)))
}

/// Version, modulus and public exponent, six secret numbers, and then three for each further prime.
fn rsa<'a>(algorithm: &'static str, der: &'a [u8]) -> Result<Found<'a>, Fault> {
    let mut fields = sequence(AnyRef::from_der(der)?)?;
    match fields.len() {
        9 => {}
        10 => {
            for prime in sequence(fields.remove(9))? {
                fields.extend(sequence(prime)?);
            }
        }
        _ => return Err(Fault::Malformed),
    }
    if fields.iter().any(|field| field.tag() != Tag::Integer) {
        return Err(Fault::Malformed);
    }
    Ok(Found {
        algorithm,
        numbers: fields[3..].iter().map(|field| field.value()).collect(),
        public: vec![fields[1].value(), fields[2].value()],
        ..Found::default()
    })
}

/// Version, the secret scalar, and then the curve and the public point, each optional.
fn ec<'a>(outer_curve: Option<AnyRef<'a>>, der: &'a [u8]) -> Result<Found<'a>, Fault> {
    let fields = sequence(AnyRef::from_der(der)?)?;
    let [version, scalar, optional @ ..] = fields.as_slice() else { return Err(Fault::Malformed) };
    let numbered = |number| {
        let tag = Tag::ContextSpecific { constructed: true, number: TagNumber(number) };
        optional
            .iter()
            .find(|field| field.tag() == tag)
            .map(|field| AnyRef::from_der(field.value()))
            .transpose()
    };
    let (curve, point) = (numbered(0)?, numbered(1)?);
    if version.decode_as::<u8>()? > 1
        || scalar.tag() != Tag::OctetString
        || optional.len() != curve.iter().chain(&point).count()
        || curve.zip(outer_curve).is_some_and(|(inner, outer)| inner != outer)
    {
        return Err(Fault::Malformed);
    }
    let algorithm = algorithm_on(curve.or(outer_curve).ok_or(Fault::Malformed)?)?;
    // A library would compute the point in projective form, which is labelled and cannot be predicted.
    let point =
        point.ok_or(Fault::Unsupported(Error::NoPublicPoint))?.decode_as::<BitStringRef>()?.raw_bytes();
    Ok(Found { algorithm, numbers: vec![scalar.value()], public: vec![point], ..Found::default() })
}

/// The curve decides how OpenSSL signs: a key on the SM2 curve makes SM2 signatures.
fn algorithm_on(curve: AnyRef) -> Result<&'static str, Fault> {
    if curve.tag() != Tag::ObjectIdentifier {
        return Err(Fault::Unsupported(Error::ExplicitCurve));
    }
    match curve.decode_as::<ObjectIdentifier>()?.to_string().as_str() {
        // P-192 and P-256.
        "1.2.840.10045.3.1.1" | "1.2.840.10045.3.1.7" => Ok("ec"),
        // secp256k1, P-224, P-384 and P-521.
        "1.3.132.0.10" | "1.3.132.0.33" | "1.3.132.0.34" | "1.3.132.0.35" => Ok("ec"),
        brainpool if brainpool.starts_with("1.3.36.3.3.2.8.1.1.") => Ok("brainpool"),
        "1.2.156.10197.1.301" => Ok("sm2"),
        other => Err(Fault::Unsupported(Error::Curve(format!("OID {other}")))),
    }
}

fn ed25519(der: &[u8]) -> Result<Found<'_>, Fault> {
    let seed = <&OctetStringRef>::from_der(der)?.as_bytes();
    let derived = vec![ed25519_public(seed)?.into()];
    Ok(Found { algorithm: "ed25519", numbers: vec![seed], derived, ..Found::default() })
}

/// Only the executor derives its public key, so it serves for calls alone.
fn ed448(der: &[u8]) -> Result<Found<'_>, Fault> {
    let seed = Some(<&OctetStringRef>::from_der(der)?.as_bytes()).filter(|seed| seed.len() == 57);
    Ok(Found { algorithm: "ed448", numbers: vec![seed.ok_or(Fault::Malformed)?], ..Found::default() })
}

fn sequence(value: AnyRef<'_>) -> Result<Vec<AnyRef<'_>>, Fault> {
    if value.tag() != Tag::Sequence {
        return Err(Fault::Malformed);
    }
    let mut reader = SliceReader::new(value.value())?;
    let mut fields = Vec::new();
    while !reader.is_finished() {
        fields.push(reader.decode()?);
    }
    Ok(fields)
}
