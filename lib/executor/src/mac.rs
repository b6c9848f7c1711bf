//! Operations under a credential. Each is keyed by all of it, and releases no key that is derived from it.

use std::sync::Mutex;

use openssl::base64::decode_block;
use openssl::hash::MessageDigest;
use openssl::nid::Nid;
use openssl::pkcs5::pbkdf2_hmac;
use openssl::pkey::PKey;
use openssl::sha::sha256;
use openssl::sign::Signer;
use wire::keys::{FIRST_BLOCK, Request, Scheme, Spelling};
use zeroize::Zeroizing;

use crate::error::Error;

/// RFC 7677 asks for the first, which slows guessing. The second bounds the time that one call takes.
const ITERATIONS: std::ops::RangeInclusive<usize> = 4096..=1_000_000;
/// HOTP's counter, which may well be 1, is too short to be a salt and a block's number.
const COUNTER: usize = 8;

type Secret = Zeroizing<Vec<u8>>;

/// A credential's latest salted password, with all that it was made from but the credential. A server keeps its salt, so
/// most logins need no slow hash.
#[derive(Default)]
pub struct Salted(Mutex<Option<(Recipe, Zeroizing<[u8; 32]>)>>);

type Recipe = (Option<Spelling>, Vec<u8>, usize);

pub fn compute(value: &[u8], latest: &Salted, scheme: Scheme, request: &Request) -> Result<Vec<u8>, Error> {
    let key =
        credential::spell(value, &request.spelling.clone().unwrap_or_default()).ok_or(Error::Spelling)?;
    let input = &request.input[..];
    match scheme {
        Scheme::Hmac if input.len() > COUNTER && input.ends_with(&FIRST_BLOCK) => Err(Error::Derivation),
        Scheme::Hmac => {
            let nid = Some(request.parameters.unwrap_or_default().hash)
                .filter(|&it| summary::binding::digest_size(it).is_some());
            let hash = nid.and_then(|nid| MessageDigest::from_nid(Nid::from_raw(nid))).ok_or(Error::Hash)?;
            Ok(hmac(hash, &key, input)?.to_vec())
        }
        Scheme::Sigv4 => sigv4(&key, &request.context, input),
        Scheme::Scram => scram(&key, latest, request),
        _ => Err(Error::Scheme),
    }
}

fn hmac(hash: MessageDigest, key: &[u8], message: &[u8]) -> Result<Secret, Error> {
    Ok(Signer::new(hash, &*PKey::hmac(key)?)?.sign_oneshot_to_vec(message)?.into())
}

fn hmac_sha256(key: &[u8], message: &[u8]) -> Result<Secret, Error> {
    hmac(MessageDigest::sha256(), key, message)
}

/// Amazon SES makes an SMTP password by the same chain, with the date 11111111.
fn sigv4(secret: &[u8], scope: &[Vec<u8>], string_to_sign: &[u8]) -> Result<Vec<u8>, Error> {
    let [date, region, service] = scope else { return Err(Error::Scope) };
    let is_date = date.len() == 8 && date.starts_with(b"2") && date.iter().all(u8::is_ascii_digit);
    let is_name = |name: &[u8]| name.len() <= 64 && name.iter().all(u8::is_ascii_graphic);
    if !(is_date && is_name(region) && is_name(service)) {
        return Err(Error::Scope);
    }
    let mut key = Secret::new([b"AWS4", secret].concat());
    for message in [date, region, service, &b"aws4_request"[..], string_to_sign] {
        key = hmac_sha256(&key, message)?;
    }
    Ok(key.to_vec())
}

/// RFC 5802, section 3. Only a hash of the server's signature is released, which serves to check one, not to make one.
fn scram(password: &[u8], Salted(latest): &Salted, request: &Request) -> Result<Vec<u8>, Error> {
    let messages = &request.input;
    let (salt, iterations) = salt_of(messages).ok_or(Error::Login)?;
    let recipe = (request.spelling.clone(), salt, iterations);
    let known = latest.lock().expect("a panic aborts").clone().filter(|(its, _)| *its == recipe);
    let salted = known.map_or_else(|| salt_password(password, &recipe.1, iterations), |(_, it)| Ok(it))?;
    *latest.lock().expect("a panic aborts") = Some((recipe, salted.clone()));
    let client_key = hmac_sha256(&*salted, b"Client Key")?;
    let client_signature = hmac_sha256(&*Zeroizing::new(sha256(&client_key)), messages)?;
    let server_signature = hmac_sha256(&hmac_sha256(&*salted, b"Server Key")?, messages)?;
    let proof = client_key.iter().zip(client_signature.iter()).map(|(key, signature)| key ^ signature);
    Ok(proof.chain(sha256(&server_signature)).collect())
}

fn salt_password(password: &[u8], salt: &[u8], iterations: usize) -> Result<Zeroizing<[u8; 32]>, Error> {
    // As in PostgreSQL, a password that SASLprep refuses is used as it is.
    let prepared = str::from_utf8(password).ok().and_then(|text| stringprep::saslprep(text).ok());
    let prepared = prepared.map(|text| Secret::new(text.into_owned().into())).filter(|it| !it.is_empty());
    let (password, mut salted) = (prepared.as_ref().map_or(password, |it| it), Zeroizing::new([0; 32]));
    pbkdf2_hmac(password, salt, iterations, MessageDigest::sha256(), &mut *salted)?;
    Ok(salted)
}

/// The salt and the count of iterations, from the server's first message.
fn salt_of(messages: &[u8]) -> Option<(Vec<u8>, usize)> {
    let attribute = |name| str::from_utf8(messages).ok()?.split(',').find_map(|it| it.strip_prefix(name));
    let iterations = attribute("i=")?.parse().ok().filter(|count| ITERATIONS.contains(count))?;
    Some((decode_block(attribute("s=")?).ok()?, iterations))
}
