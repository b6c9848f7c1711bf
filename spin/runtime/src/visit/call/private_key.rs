//! Signing and decrypting by a call. The owner gets the input and nothing else. Its reply, once it has the shape
//! that the process's own copy of the key allows, is written to the output and nowhere else.

use std::rc::Rc;

use der::Encode;
use der::asn1::UintRef;
use prost::Message;
use summary::binding::{Hash, KeyUse, Scheme};
use wire::keys::{self, MAGIC, Parameters, Request, StandIn};

use super::answer::{self, Disposition, Handled};
use super::operands::{Operands, UNFIT};
use super::owner;
use crate::guest::Task;
use crate::guest::stand_ins::watched::Site;

/// Above the order of any curve, for a library that makes room for whatever it is given.
const ANY_ORDER: [u8; 66] = [0xff; _];

/// Answers a function that pads for PSS. Its output gets the request that the signing which follows is to make.
pub fn defer_padding(task: &mut Task, site: &Rc<Site>, usage: &KeyUse) -> Handled {
    let (request, modulus) = request(task, usage)?;
    let mut block = [&MAGIC[..], &request.encode_length_delimited_to_vec()].concat();
    block.extend(std::iter::repeat_n(0, modulus.len().checked_sub(block.len()).ok_or(UNFIT)?));
    answer::succeed(task, site, block)
}

/// Answers a function that signs or decrypts.
pub fn perform(task: &mut Task, site: &Rc<Site>, usage: &KeyUse, key: &StandIn) -> Handled {
    if answer::is_under_way(task, site) {
        return Ok(Disposition::Runs);
    }
    let (request, bound) = request(task, usage)?;
    if super::transport::suspends(task, key, &request) {
        return Ok(Disposition::Skipped);
    }
    let is_raw = !site.binding.answer.numbers.is_empty();
    let vet = |reply: Vec<u8>| {
        // Not every binding has the order to go by, but r and s are as long as the point's x and y.
        let result = shape(usage.scheme, reply.clone(), &bound)
            .filter(|_| usage.scheme != Scheme::Ecdsa || reply.len() == key.public.len())?;
        Some(if is_raw { reply } else { result })
    };
    match owner::call(task, &site.symbol, key, request, vet) {
        Some(mut result) if usage.words => {
            result.reverse();
            result.resize(result.len().next_multiple_of(8), 0);
            answer::succeed(task, site, result)
        }
        Some(result) => answer::succeed(task, site, result),
        None => Ok(answer::fail(task, site)),
    }
}

/// The request, and the number that bounds its result.
fn request(task: &Task, usage: &KeyUse) -> Result<(Request, Vec<u8>), &'static str> {
    let operands = &mut Operands::new(task);
    let bound = match (&usage.bound, usage.scheme) {
        (None, _) => Some(ANY_ORDER.into()),
        (Some(public), Scheme::Eddsa) => operands.read(public, ANY_ORDER.len()),
        (Some(number), _) => operands.number(number),
    };
    let (bound, mut input) = (bound.ok_or(UNFIT)?, operands.input(&usage.input)?);
    if usage.words {
        input.truncate(bound.len());
        input.reverse();
    }
    if let Some(deferred) = input.strip_prefix(&MAGIC).filter(|_| usage.scheme == Scheme::RsaPadded) {
        return Ok((Request::decode_length_delimited(deferred).map_err(|_| UNFIT)?, bound));
    }
    let scheme = match usage.scheme {
        Scheme::RsaPkcs1 => keys::Scheme::RsaPkcs1,
        Scheme::RsaPss => keys::Scheme::RsaPss,
        Scheme::RsaPadded => keys::Scheme::RsaPadded,
        Scheme::RsaOaep => keys::Scheme::RsaOaep,
        Scheme::Ecdsa => keys::Scheme::Ecdsa,
        Scheme::Eddsa => keys::Scheme::Eddsa,
    };
    let parameters = usage.hash.as_ref().map(|hash| parameters(operands, usage, hash)).transpose()?;
    let context = usage.label.iter().map(|label| operands.input(label)).collect::<Result<_, _>>()?;
    Ok((Request { scheme: scheme.into(), input, parameters, context, ..Request::default() }, bound))
}

fn parameters(operands: &mut Operands, usage: &KeyUse, hash: &Hash) -> Result<Parameters, &'static str> {
    let [hash, mask_hash] = [hash, usage.mask_hash.as_ref().unwrap_or(hash)]
        .map(|hash| hash.eval(operands).ok_or("its hash is not one that calls serve; use SHA-2"));
    let salt = usage.salt.as_ref().map_or(Some(0), |salt| salt.eval(operands)).ok_or(UNFIT)?;
    Ok(Parameters { hash: hash?, mask_hash: mask_hash?, salt: salt as i32 })
}

/// The least, which is with SHA-1. A program may leave no room for it.
const OAEP_PADDING: usize = 42;

/// The result as the library returns it, unless that could overrun the room that `bound` implies.
fn shape(scheme: Scheme, reply: Vec<u8>, bound: &[u8]) -> Option<Vec<u8>> {
    match scheme {
        Scheme::RsaPkcs1 | Scheme::RsaPss | Scheme::RsaPadded => {
            (reply.len() == bound.len()).then_some(reply)
        }
        Scheme::RsaOaep => (reply.len() + OAEP_PADDING <= bound.len()).then_some(reply),
        Scheme::Eddsa => (reply.len() == 2 * bound.len()).then_some(reply),
        Scheme::Ecdsa => {
            let (r, s) = reply.split_at(reply.len() / 2);
            let below_order = |half| {
                let number = UintRef::new(half).ok()?;
                ((number.as_bytes().len(), number.as_bytes()) < (bound.len(), bound)).then_some(number)
            };
            [below_order(r)?, below_order(s)?].to_der().ok().filter(|_| r.len() == s.len() && !r.is_empty())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_reply_is_longer_than_the_key_allows() {
        let decrypts = |length| shape(Scheme::RsaOaep, vec![1; length], &[1; 256]).is_some();
        assert_eq!([0, 214, 215].map(decrypts), [true, true, false]);
        let order = [0x01, 0x80, 0x00];
        let ecdsa = |reply: &[u8]| shape(Scheme::Ecdsa, reply.to_vec(), &order);
        assert_eq!(
            ecdsa(&[0, 0x80, 1, 1, 0x7f, 0xff]).unwrap(),
            [0x30, 10, 2, 3, 0, 0x80, 1, 2, 3, 1, 0x7f, 0xff]
        );
        for reply in [&[][..], &[1, 0x80, 0, 0, 0, 1], &[0, 0, 1, 0xff, 0, 0], &[1; 8], &[0, 0, 1]] {
            assert_eq!(ecdsa(reply), None, "{reply:?}");
        }
        for (scheme, size) in [(Scheme::RsaPkcs1, 3), (Scheme::RsaPadded, 3), (Scheme::Eddsa, 6)] {
            let fits = |length: &usize| shape(scheme, vec![1; *length], &order).is_some();
            assert_eq!(Vec::from_iter((0..10).filter(fits)), [size]);
        }
    }
}
