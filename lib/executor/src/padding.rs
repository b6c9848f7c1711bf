//! Which inputs RSA may sign.
//!
//! RSA signs and decrypts by one operation. Padding alone does not tell the two apart: a peer that chooses half
//! of a padded block can find two blocks whose quotient is any ciphertext, and divide their signatures. Known
//! attacks of that kind need a third of the block. So the peer chooses at most a digest's worth.

use std::ffi::{c_int, c_long};

use openssl::asn1::Asn1Object;
use openssl::hash::MessageDigest;
use openssl::nid::Nid;
use summary::binding::digest_size;
use wire::keys::Parameters;

use crate::error::Error;

/// A DigestInfo for SHA-2 or SHA-3, around the byte that says which. Lengths come before and after.
const NIST_HASH: [&[u8]; 2] = [b"\x30\x0d\x06\x09\x60\x86\x48\x01\x65\x03\x04\x02", b"\x05\x00\x04"];
const PSS_TRAILER: u8 = 0xbc;

unsafe extern "C" {
    fn PKCS1_MGF1(
        mask: *mut u8,
        length: c_long,
        seed: *const u8,
        seed_length: c_long,
        hash: *const openssl_sys::EVP_MD,
    ) -> c_int;
}

/// How many bytes of a block the peer may choose.
fn freedom(modulus: usize) -> usize {
    (modulus * 3 / 10).min(64)
}

/// The NIDs of OAEP's hash and of MGF1's, which is the same unless it is given. A hash that is very short, or has no
/// output, would let nearly any block pass for a padded one.
pub fn oaep_hashes(Parameters { hash, mask_hash, .. }: Parameters) -> Result<[i32; 2], Error> {
    let hashes = [hash, if mask_hash == 0 { hash } else { mask_hash }];
    hashes
        .iter()
        .all(|&nid| digest_size(nid).is_some_and(|size| size >= 20))
        .then_some(hashes)
        .ok_or(Error::Hash)
}

/// What PKCS #1 v1.5 is to pad: the input itself, or if its hash is given, a DigestInfo (RFC 8017, 9.2).
pub fn digest_info(input: &[u8], hash: i32, modulus: usize) -> Result<Vec<u8>, Error> {
    check_digest(input, modulus)?;
    if hash == 0 {
        return Ok(input.into());
    }
    digest_size(hash).filter(|&size| size == input.len()).ok_or(Error::Hash)?;
    let value = |tag: u8, content: &[u8]| [&[tag, content.len() as u8], content].concat();
    let name = Asn1Object::from_str(Nid::from_raw(hash).short_name()?)?;
    let algorithm = value(0x30, &[value(0x06, name.as_slice()), value(0x05, &[])].concat());
    Ok(value(0x30, &[algorithm, value(0x04, input)].concat()))
}

/// For an input that is to be padded as PKCS #1 v1.5 says. `modulus` is in bytes.
fn check_digest(input: &[u8], modulus: usize) -> Result<(), Error> {
    let chosen = digest_in(input).unwrap_or(input);
    if chosen.len() <= freedom(modulus) { Ok(()) } else { Err(Error::NotDigest(freedom(modulus))) }
}

/// The DigestInfo of an older hash is short enough to count whole.
fn digest_in(info: &[u8]) -> Option<&[u8]> {
    let [0x30, length, rest @ ..] = info else { return None };
    let [1..=10, rest @ ..] = rest.strip_prefix(NIST_HASH[0])? else { return None };
    let (&size, digest) = rest.strip_prefix(NIST_HASH[1])?.split_first()?;
    ([length, &size].map(|&it| usize::from(it)) == [info.len() - 2, digest.len()]).then_some(digest)
}

/// For a block that the program has padded. A key for PSS alone does not allow `pkcs1`.
pub fn check_padded(block: &[u8], bits: usize, pkcs1: bool) -> Result<(), Error> {
    let modulus = bits.div_ceil(8);
    let unpadded = block
        .strip_prefix(&[0, 1])
        .filter(|_| pkcs1)
        .and_then(|rest| rest[rest.iter().position(|&byte| byte != 0xff)?..].strip_prefix(&[0]));
    let is_pkcs1 = || unpadded.is_some_and(|input| check_digest(input, modulus).is_ok());
    let hashes = [MessageDigest::sha256, MessageDigest::sha384, MessageDigest::sha512, MessageDigest::sha224];
    let mut hashes = hashes.into_iter().chain([MessageDigest::sha1 as _]);
    let is_short = |salt: usize| salt <= freedom(modulus);
    if block.len() == modulus
        && (is_pkcs1() || hashes.any(|it| salt(block, bits, it()).is_some_and(is_short)))
    {
        return Ok(());
    }
    Err(Error::NotDigest(freedom(modulus)))
}

/// The length of the salt, if a block is PSS with this hash (RFC 8017, 9.1.2). Without the digest, the salt
/// cannot be checked against the block's hash, so it counts as chosen by the peer.
fn salt(block: &[u8], bits: usize, hash: MessageDigest) -> Option<usize> {
    let encoded = if bits % 8 == 1 { block.strip_prefix(&[0])? } else { block };
    let body = encoded.strip_suffix(&[PSS_TRAILER])?;
    let (masked, seed) = body.split_at(body.len().checked_sub(hash.size())?);
    let mut data = vec![0; masked.len()];
    // SAFETY: both pointers come with their own lengths, and the hash is one of the library's static ones.
    let status = unsafe {
        PKCS1_MGF1(data.as_mut_ptr(), data.len() as _, seed.as_ptr(), seed.len() as _, hash.as_ptr())
    };
    data.iter_mut().zip(masked).for_each(|(byte, masked)| *byte ^= masked);
    *data.first_mut().filter(|_| status == 0)? &= 0xff >> (8 * encoded.len() + 1 - bits);
    let separator = data.iter().position(|&byte| byte != 0)?;
    (data[separator] == 1).then(|| data.len() - separator - 1)
}
