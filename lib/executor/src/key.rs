//! One private key, and signing and decrypting with it. OpenSSL chooses every nonce, salt and blinding factor.

use std::sync::OnceLock;

use keyfile::Private;
use openssl::bn::{BigNum, BigNumContext};
use openssl::ec::{EcGroup, EcKey, EcPoint, PointConversionForm};
use openssl::ecdsa::EcdsaSig;
use openssl::md::{Md, MdRef};
use openssl::nid::Nid;
use openssl::pkey::{self, Id, PKey};
use openssl::pkey_ctx::PkeyCtx;
use openssl::rsa::{Padding, Rsa};
use openssl::sign::{RsaPssSaltlen, Signer};
use wire::keys::{FINGERPRINT, Parameters, Request, Scheme};

use crate::error::Error;
use crate::padding;
use crate::token::TokenKey;

pub struct Key {
    /// With made-up secret numbers, if the key is in a token.
    private: Private,
    in_token: Option<TokenKey>,
    /// Made for the first signature. Decoding takes longer than all else, and a server may load many keys.
    decoded: OnceLock<Result<Decoded, Error>>,
    pub fingerprint: Vec<u8>,
    /// For EdDSA the public key, and for ECDSA the point's x and y.
    pub derived: Vec<u8>,
    /// Of each signature.
    pub size: usize,
}

enum Decoded {
    Rsa(PKey<pkey::Private>, Rsa<pkey::Private>),
    Ecdsa(EcKey<pkey::Private>),
    Eddsa(PKey<pkey::Private>),
}

impl Key {
    pub fn new(private: Private, in_token: Option<TokenKey>) -> Result<Self, Error> {
        let (mut decoded, mut derived) = (OnceLock::new(), Vec::new());
        // What names the key must not depend on how a file spells it.
        let (name, size) = match (private.algorithm, &private.public[..]) {
            ("rsa" | "rsa-pss", [modulus, _]) => {
                let modulus = BigNum::from_slice(modulus)?.to_vec();
                (modulus.clone(), modulus.len())
            }
            ("ec" | "brainpool", [point]) if let [form, coordinates @ ..] = &point[..] => {
                let is_compressed = matches!(form, 2 | 3);
                let x = &coordinates[..coordinates.len() / if is_compressed { 1 } else { 2 }];
                derived = if is_compressed { uncompressed(&private)? } else { coordinates.into() };
                (x.to_vec(), 2 * x.len())
            }
            (name @ ("ed25519" | "ed448"), _) => {
                let id = if name == "ed448" { Id::ED448 } else { Id::ED25519 };
                let key = PKey::private_key_from_raw_bytes(&private.numbers[0], id)?;
                derived =
                    in_token.as_ref().map_or_else(|| key.raw_public_key(), |it| Ok(it.point.clone()))?;
                decoded = Ok(Decoded::Eddsa(key)).into();
                (derived.clone(), 2 * derived.len())
            }
            (other, _) => return Err(Error::Algorithm(other.to_uppercase())),
        };
        let fingerprint = openssl::sha::sha256(&[private.algorithm.as_bytes(), b" ", &name].concat());
        Ok(Self { private, in_token, decoded, fingerprint: fingerprint[..FINGERPRINT].into(), derived, size })
    }

    pub fn algorithm(&self) -> &'static str {
        self.private.algorithm
    }

    pub fn compute(&self, scheme: Scheme, request: &Request) -> Result<Vec<u8>, Error> {
        let (size, options) = (self.size, request.parameters.unwrap_or_default());
        let label = request.context.first().map_or(&[][..], |label| label);
        let bits = self
            .private
            .public
            .first()
            .map_or(Ok(0), |it| BigNum::from_slice(it).map(|it| it.num_bits() as usize))?;
        let input = &match (self.algorithm(), scheme) {
            ("rsa", Scheme::RsaPkcs1) => padding::digest_info(&request.input, options.hash, size)?,
            (kind @ ("rsa" | "rsa-pss"), Scheme::RsaPadded) => {
                padding::check_padded(&request.input, bits, kind == "rsa").map(|()| request.input.clone())?
            }
            ("rsa" | "rsa-pss", Scheme::RsaPss)
            | ("rsa", Scheme::RsaOaep)
            | ("ec" | "brainpool", Scheme::Ecdsa)
            | ("ed25519" | "ed448", Scheme::Eddsa) => request.input.clone(),
            _ => return Err(Error::Scheme),
        };
        if let Some(key) = &self.in_token {
            return key.compute(scheme, options, label, input, bits);
        }
        match (self.decoded.get_or_init(|| decode(&self.private)).as_ref().map_err(Error::clone)?, scheme) {
            (Decoded::Rsa(key, _), Scheme::RsaPss) => pss(key, options, input),
            (Decoded::Rsa(key, _), Scheme::RsaOaep) => oaep(key, options, label, input),
            (Decoded::Rsa(_, rsa), _) => {
                let (mut signature, is_padded) = (vec![0; size], scheme == Scheme::RsaPadded);
                rsa.private_encrypt(
                    input,
                    &mut signature,
                    if is_padded { Padding::NONE } else { Padding::PKCS1 },
                )?;
                Ok(signature)
            }
            (Decoded::Ecdsa(key), _) => {
                let (signature, half) = (EcdsaSig::sign(input, key)?, size as i32 / 2);
                Ok([signature.r().to_vec_padded(half)?, signature.s().to_vec_padded(half)?].concat())
            }
            (Decoded::Eddsa(key), _) => Ok(Signer::new_without_digest(key)?.sign_oneshot_to_vec(input)?),
        }
    }
}

fn hash(nid: i32) -> Result<&'static MdRef, Error> {
    Md::from_nid(Nid::from_raw(nid)).ok_or(Error::Hash)
}

/// Every bad ciphertext gets the same refusal, since telling them apart is enough to decrypt any other (Manger's attack).
fn oaep(
    key: &PKey<pkey::Private>,
    options: Parameters,
    label: &[u8],
    ciphertext: &[u8],
) -> Result<Vec<u8>, Error> {
    let (mut context, mut plaintext) = (PkeyCtx::new(key)?, Vec::new());
    let [label_hash, mask_hash] = padding::oaep_hashes(options)?;
    context.decrypt_init()?;
    context.set_rsa_padding(Padding::PKCS1_OAEP)?;
    context.set_rsa_oaep_md(hash(label_hash)?)?;
    context.set_rsa_mgf1_md(hash(mask_hash)?)?;
    if !label.is_empty() {
        context.set_rsa_oaep_label(label)?;
    }
    context.decrypt_to_vec(ciphertext, &mut plaintext).map_err(|_| Error::Decryption)?;
    Ok(plaintext)
}

fn uncompressed(private: &Private) -> Result<Vec<u8>, Error> {
    let Decoded::Ecdsa(key) = decode(private)? else { return Err(Error::Scheme) };
    let form = PointConversionForm::UNCOMPRESSED;
    Ok(key.public_key().to_bytes(key.group(), form, &mut *BigNumContext::new()?)?.split_off(1))
}

fn pss(key: &PKey<pkey::Private>, options: Parameters, digest: &[u8]) -> Result<Vec<u8>, Error> {
    let (mut context, mut signature) = (PkeyCtx::new(key)?, Vec::new());
    context.sign_init()?;
    context.set_rsa_padding(Padding::PKCS1_PSS)?;
    context.set_signature_md(hash(options.hash)?)?;
    context.set_rsa_mgf1_md(hash(options.mask_hash)?)?;
    context.set_rsa_pss_saltlen(RsaPssSaltlen::custom(options.salt))?;
    context.sign_to_vec(digest, &mut signature)?;
    Ok(signature)
}

fn decode(private: &Private) -> Result<Decoded, Error> {
    let key = match &private.der {
        Some(der) => PKey::private_key_from_der(der)?,
        None => from_openssh(private)?,
    };
    Ok(match private.algorithm {
        "rsa" | "rsa-pss" => Decoded::Rsa(key.clone(), key.rsa()?),
        _ => Decoded::Ecdsa(key.ec_key()?),
    })
}

/// OpenSSL does not read OpenSSH's encoding, so the key is put together from its numbers.
fn from_openssh(Private { public, numbers, .. }: &Private) -> Result<PKey<pkey::Private>, Error> {
    let secret = |bytes: &[u8]| {
        let mut number = BigNum::new_secure()?;
        number.copy_from_slice(bytes)?;
        number.set_const_time();
        Ok::<_, Error>(number)
    };
    let mut scratch = BigNumContext::new_secure()?;
    match (&public[..], &numbers[..]) {
        ([n, e], [d, q_inverse, p, q]) => {
            let mut exponent = |prime| {
                let (mut order, mut exponent) = (secret(prime)?, secret(&[])?);
                order.sub_word(1)?;
                exponent.nnmod(&*secret(d)?, &order, &mut scratch)?;
                Ok::<_, Error>(exponent)
            };
            let (n, e, dp, dq) = (BigNum::from_slice(n)?, BigNum::from_slice(e)?, exponent(p)?, exponent(q)?);
            let (d, p, q, q_inverse) = (secret(d)?, secret(p)?, secret(q)?, secret(q_inverse)?);
            Ok(PKey::from_rsa(Rsa::from_private_components(n, e, d, p, q, dp, dq, q_inverse)?)?)
        }
        ([point], [scalar]) => {
            // It has three curves, and never compresses a point.
            let group = EcGroup::from_curve_name(match point.len() {
                65 => Nid::X9_62_PRIME256V1,
                97 => Nid::SECP384R1,
                _ => Nid::SECP521R1,
            })?;
            let point = EcPoint::from_bytes(&group, point, &mut scratch)?;
            Ok(PKey::from_ec_key(EcKey::from_private_components(&group, &*secret(scalar)?, &point)?)?)
        }
        _ => Err(Error::Scheme),
    }
}
