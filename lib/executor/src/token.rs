//! Keys in a PKCS#11 token. The key's file has a URI (RFC 7512) in place of the key, and never leaves the owner.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, PoisonError};

use cryptoki::context::{CInitializeArgs, CInitializeFlags, Pkcs11};
use cryptoki::error::{Error as TokenError, RvError};
use cryptoki::mechanism::eddsa::{EddsaParams, EddsaSignatureScheme};
use cryptoki::mechanism::rsa::{PkcsMgfType, PkcsOaepParams, PkcsOaepSource, PkcsPssParams};
use cryptoki::mechanism::{Mechanism, MechanismType};
use cryptoki::object::{Attribute, AttributeType, KeyType, ObjectClass, ObjectHandle};
use cryptoki::session::{Session, UserType};
use cryptoki::slot::Slot;
use cryptoki::types::AuthPin;
use openssl::asn1::Asn1Object;
use openssl::bn::{BigNum, BigNumContext};
use openssl::ec::{EcGroup, EcKey, EcPoint};
use openssl::nid::Nid;
use openssl::pkey::{PKey, Private};
use openssl::rsa::Rsa;
use openssl::sha::sha256;
use percent_encoding::percent_decode;
use summary::binding::digest_size;
use wire::keys::{Parameters, Scheme};
use zeroize::Zeroizing;

use crate::error::Error;
use crate::padding;

const CURVES: [Nid; 8] = [
    Nid::X9_62_PRIME256V1,
    Nid::SECP224R1,
    Nid::SECP384R1,
    Nid::SECP521R1,
    Nid::SECP256K1,
    Nid::BRAINPOOL_P256R1,
    Nid::BRAINPOOL_P384R1,
    Nid::BRAINPOOL_P512R1,
];

pub struct Token {
    module: Pkcs11,
    sessions: HashMap<Slot, Arc<Mutex<Session>>>,
    /// The hashes of files whose PIN was wrong. Home chooses how often a file is opened, and could lock the token.
    rejected: HashSet<[u8; 32]>,
}

pub struct TokenKey {
    session: Arc<Mutex<Session>>,
    handle: ObjectHandle,
    /// An EC point, or an EdDSA public key.
    pub point: Vec<u8>,
}

/// By name, decoded.
type Uri = HashMap<Vec<u8>, Zeroizing<Vec<u8>>>;

impl From<TokenError> for Error {
    fn from(error: TokenError) -> Self {
        match error {
            TokenError::Pkcs11(code, _) => Self::Token(format!("{code:?}")),
            other => Self::Module(other.to_string()),
        }
    }
}

impl Token {
    pub fn load(module: &str) -> Result<Self, Error> {
        let module = Pkcs11::new(module)?;
        module.initialize(CInitializeArgs::new(CInitializeFlags::OS_LOCKING_OK))?;
        Ok(Self { module, sessions: HashMap::new(), rejected: HashSet::new() })
    }

    /// The key that a file names, and a key file that has its public half and made-up secret numbers.
    pub fn open(&mut self, file: &[u8]) -> Result<(TokenKey, Vec<u8>), Error> {
        let uri = parse(file).ok_or(Error::Uri)?;
        let shared = self.log_in(&uri, sha256(file))?;
        let session = shared.lock().unwrap_or_else(PoisonError::into_inner);
        let find = |class| {
            let label = uri.get(&b"object"[..]).map(|it| Attribute::Label(it.to_vec()));
            let id = uri.get(&b"id"[..]).map(|it| Attribute::Id(it.to_vec()));
            let found = session.find_objects(&Vec::from_iter(
                [Attribute::Class(class)].into_iter().chain(label).chain(id),
            ))?;
            <[ObjectHandle; 1]>::try_from(found).map(|[only]| only).map_err(|_| Error::NotOne)
        };
        let handle = find(ObjectClass::PRIVATE_KEY)?;
        let kinds = [
            AttributeType::KeyType,
            AttributeType::Modulus,
            AttributeType::PublicExponent,
            AttributeType::EcParams,
        ];
        let (point, likeness) = match &session.get_attributes(handle, &kinds)?[..] {
            [_, Attribute::Modulus(n), Attribute::PublicExponent(e), ..] => (Vec::new(), rsa_like(n, e)?),
            [Attribute::KeyType(kind), .., Attribute::EcParams(curve)] => {
                let attributes =
                    session.get_attributes(find(ObjectClass::PUBLIC_KEY)?, &[AttributeType::EcPoint])?;
                let [Attribute::EcPoint(encoded)] = &attributes[..] else { return Err(Error::NotOne) };
                // It should be in a DER string, but some tokens leave an EdDSA key bare.
                let point = match &encoded[..] {
                    [4, 0x81, _, point @ ..] | [4, _, point @ ..] if ![32, 57].contains(&encoded.len()) => {
                        point
                    }
                    point => point,
                };
                let likeness = match (*kind, point.len()) {
                    (KeyType::EC_EDWARDS, 32) => PKey::generate_ed25519()?,
                    (KeyType::EC_EDWARDS, 57) => PKey::generate_ed448()?,
                    _ => ec_like(curve, point)?,
                };
                (point.to_vec(), likeness)
            }
            _ => return Err(Error::Algorithm("such".into())),
        };
        Ok((TokenKey { session: shared.clone(), handle, point }, likeness.private_key_to_pem_pkcs8()?))
    }

    fn log_in(&mut self, uri: &Uri, name: [u8; 32]) -> Result<Arc<Mutex<Session>>, Error> {
        let fits =
            |field: &str, value: &str| uri.get(field.as_bytes()).is_none_or(|it| it[..] == *value.as_bytes());
        let mut slots = self.module.get_slots_with_initialized_token()?;
        slots.retain(|&slot| {
            let token = self.module.get_token_info(slot);
            token.is_ok_and(|it| fits("token", it.label()) && fits("serial", it.serial_number()))
        });
        let [slot] = slots[..] else { return Err(Error::NotOne) };
        if let Some(session) = self.sessions.get(&slot) {
            return Ok(session.clone());
        }
        let session = self.module.open_ro_session(slot)?;
        let pin = uri.get(&b"pin-value"[..]).map(|pin| AuthPin::from(&*String::from_utf8_lossy(pin)));
        match pin
            .map(|pin| (!self.rejected.contains(&name)).then(|| session.login(UserType::User, Some(&pin))))
        {
            Some(None | Some(Err(TokenError::Pkcs11(RvError::PinIncorrect, _)))) => {
                self.rejected.insert(name);
                return Err(Error::Pin);
            }
            outcome => outcome.flatten().transpose()?,
        };
        Ok(self.sessions.entry(slot).or_insert(Arc::new(Mutex::new(session))).clone())
    }
}

fn parse(file: &[u8]) -> Option<Uri> {
    let attributes =
        credential::split_margins(file)[1].strip_prefix(b"pkcs11:")?.split(|byte| b";?&".contains(byte));
    let pairs = attributes.filter(|it| !it.is_empty()).map(|attribute| {
        let (name, value) = attribute.split_at(attribute.iter().position(|&byte| byte == b'=')?);
        Some((name.trim_ascii().to_vec(), Vec::from_iter(percent_decode(&value[1..])).into()))
    });
    pairs.collect()
}

fn rsa_like(modulus: &[u8], exponent: &[u8]) -> Result<PKey<Private>, Error> {
    let (n, e) = (BigNum::from_slice(modulus)?, BigNum::from_slice(exponent)?);
    let size = n.num_bytes() as usize;
    let [d, p, q, dp, dq, inverse] =
        [1, 2, 2, 2, 2, 2].map(|part| BigNum::from_slice(&vec![0xc5; size / part]));
    Ok(PKey::from_rsa(Rsa::from_private_components(n, e, d?, p?, q?, dp?, dq?, inverse?)?)?)
}

/// `curve` is an object identifier in DER.
fn ec_like(curve: &[u8], point: &[u8]) -> Result<PKey<Private>, Error> {
    let is_named = |nid: &Nid| {
        nid.short_name().and_then(Asn1Object::from_str).is_ok_and(|it| curve.get(2..) == Some(it.as_slice()))
    };
    let group =
        EcGroup::from_curve_name(CURVES.into_iter().find(is_named).ok_or(Error::Algorithm("such".into()))?)?;
    let point = EcPoint::from_bytes(&group, point, &mut *BigNumContext::new()?)?;
    Ok(PKey::from_ec_key(EcKey::from_private_components(&group, &*BigNum::from_u32(1)?, &point)?)?)
}

impl TokenKey {
    /// The input has been checked. For RSA, `bits` is the size of the modulus.
    pub fn compute(
        &self,
        scheme: Scheme,
        options: Parameters,
        label: &[u8],
        input: &[u8],
        bits: usize,
    ) -> Result<Vec<u8>, Error> {
        let session = self.session.lock().unwrap_or_else(PoisonError::into_inner);
        let mechanism = match scheme {
            Scheme::RsaPkcs1 => Mechanism::RsaPkcs,
            Scheme::RsaPadded => Mechanism::RsaX509,
            Scheme::RsaPss => {
                let size =
                    digest_size(options.hash).filter(|&size| size == input.len()).ok_or(Error::Hash)?;
                let most = (bits - 1).div_ceil(8).saturating_sub(size + 2);
                // OpenSSL's constants: the digest's length, that unless less fits, or the most that fits.
                let salt = match options.salt {
                    -1 => size,
                    -4 => size.min(most),
                    salt => salt.try_into().unwrap_or(most),
                };
                let (hash_alg, mgf) = (hash(options.hash)?.0, hash(options.mask_hash)?.1);
                Mechanism::RsaPkcsPss(PkcsPssParams { hash_alg, mgf, s_len: (salt as u64).into() })
            }
            Scheme::RsaOaep => {
                let [label_hash, mask_hash] = padding::oaep_hashes(options)?;
                let source = if label.is_empty() {
                    PkcsOaepSource::empty()
                } else {
                    PkcsOaepSource::data_specified(label)
                };
                let mechanism = Mechanism::RsaPkcsOaep(PkcsOaepParams::new(
                    hash(label_hash)?.0,
                    hash(mask_hash)?.1,
                    source,
                ));
                return session.decrypt(&mechanism, self.handle, input).map_err(|_| Error::Decryption);
            }
            Scheme::Ecdsa => Mechanism::Ecdsa,
            Scheme::Eddsa => Mechanism::Eddsa(EddsaParams::new(EddsaSignatureScheme::Pure)),
            _ => return Err(Error::Scheme),
        };
        Ok(session.sign(&mechanism, self.handle, input)?)
    }
}

fn hash(nid: i32) -> Result<(MechanismType, PkcsMgfType), Error> {
    match Nid::from_raw(nid) {
        Nid::SHA1 => Ok((MechanismType::SHA1, PkcsMgfType::MGF1_SHA1)),
        Nid::SHA224 => Ok((MechanismType::SHA224, PkcsMgfType::MGF1_SHA224)),
        Nid::SHA256 => Ok((MechanismType::SHA256, PkcsMgfType::MGF1_SHA256)),
        Nid::SHA384 => Ok((MechanismType::SHA384, PkcsMgfType::MGF1_SHA384)),
        Nid::SHA512 => Ok((MechanismType::SHA512, PkcsMgfType::MGF1_SHA512)),
        _ => Err(Error::Hash),
    }
}
