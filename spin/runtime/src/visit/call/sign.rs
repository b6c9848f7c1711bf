//! Signing by a call. The owner gets the input and nothing else. Its reply, once it has the shape that
//! the process's own copy of the key allows, is written to the output and nowhere else.

use der::Encode;
use der::asn1::UintRef;
use prost::Message;
use summary::binding::{self, Output, Pads, Scheme};
use taint::layout::PAGE;
use taint::regs::{RDI, RDX, RSI};
use wire::keys::{self, LONGEST_INPUT, MAGIC, Parameters, StandIn};

use super::operands::Operands;
use super::owner::{self, Failure};
use super::return_early;
use crate::guest::Task;
use crate::guest::stand_ins::watched::Site;
use crate::memory::READ_WRITE;
use crate::visit::report;

/// Answers a function that pads for PSS. Its output gets the request that the signing which follows is to make.
pub(super) fn defer_padding(task: &mut Task, pads: &Pads) -> Option<()> {
    let mut operands = Operands::new(task);
    let input = operands.region(&pads.input)?;
    let [hash, mask_hash, salt] = [&pads.hash, &pads.mask_hash, &pads.salt].map(|it| it.eval(&mut operands));
    let parameters =
        Some(Parameters { hash: hash? as i32, mask_hash: mask_hash? as i32, salt: salt? as i32 });
    let (output, size) = (pads.output.eval(&mut operands)?, operands.number(&pads.modulus)?.len());
    let Some(input) = operands.bytes(&input) else {
        report::refuse(task, "padding a signature", SECRET_INPUT.to_owned());
        return None;
    };
    let request =
        keys::Request { scheme: keys::Scheme::RsaPss.into(), input, parameters, ..keys::Request::default() };
    let mut block = [&MAGIC[..], &request.encode_length_delimited_to_vec()].concat();
    block.extend(std::iter::repeat_n(0, size.checked_sub(block.len())?));
    task.process.memory.write(output, &block).ok()
}

/// Answers a function that signs.
pub(super) fn sign(task: &mut Task, site: &Site, sign: &binding::Sign, key: &StandIn) {
    let unfit = |reason: &str| Failure::Refused(reason.to_owned());
    let delivered = request(task, sign, key).map_err(unfit).and_then(|(request, bound)| {
        let signature =
            owner::call(task, &site.symbol, key, request, |reply| shape(sign.scheme, reply, &bound))?;
        return_signature(task, site, &sign.output, &signature).ok_or_else(|| unfit(UNFIT))
    });
    if let Err(failure) = delivered {
        failure.report(task, &site.symbol, key);
        return_early(task, sign.fails);
    }
}

/// The request, and the number that bounds its signature.
fn request(
    task: &Task,
    sign: &binding::Sign,
    key: &StandIn,
) -> Result<(keys::Request, Vec<u8>), &'static str> {
    let mut operands = Operands::new(task);
    let input = operands.region(&sign.input).ok_or(UNFIT)?;
    if input.end - input.start > LONGEST_INPUT as u64 {
        return Err("its input is over 1 MiB; sign a digest of it");
    }
    if !task.process.memory.labels().union(input.clone()).is_public() {
        return Err(SECRET_INPUT);
    }
    let input = operands.bytes(&input).ok_or(UNFIT)?;
    let scheme = match sign.scheme {
        Scheme::RsaPkcs1 => keys::Scheme::RsaPkcs1,
        Scheme::RsaPadded => keys::Scheme::RsaPadded,
        Scheme::Ecdsa => keys::Scheme::Ecdsa,
        Scheme::Eddsa => keys::Scheme::Eddsa,
    };
    let request = match input.strip_prefix(&MAGIC).filter(|_| sign.scheme == Scheme::RsaPadded) {
        Some(deferred) => keys::Request::decode_length_delimited(deferred).map_err(|_| UNFIT)?,
        None => keys::Request { scheme: scheme.into(), input, ..keys::Request::default() },
    };
    let bound = match sign.scheme {
        Scheme::Eddsa => operands.region(&sign.bound).and_then(|places| operands.bytes(&places)),
        _ => operands.number(&sign.bound),
    };
    let (path, fingerprint) = (key.path.clone(), key.fingerprint.clone());
    Ok((keys::Request { path, fingerprint, ..request }, bound.ok_or(UNFIT)?))
}

fn return_signature(task: &mut Task, site: &Site, output: &Output, signature: &[u8]) -> Option<()> {
    let Output::Buffer { at, length, succeeds } = output else {
        return decode(task, site.decoder?, signature);
    };
    let mut operands = Operands::new(task);
    let at = at.eval(&mut operands)?;
    let length = length.as_ref().map_or(Some(0..0), |region| operands.region(region))?;
    let size = (signature.len() as u64).to_le_bytes();
    task.process.memory.write(at, signature).ok()?;
    task.process.memory.write(length.start, size.get(..(length.end - length.start) as usize)?).ok()?;
    return_early(task, succeeds.unwrap_or(signature.len() as i64));
    Some(())
}

/// Makes a tail call to `decoder(NULL, &pointer, length)`, with the pointer and the bytes in the thread's page.
fn decode(task: &mut Task, decoder: u64, signature: &[u8]) -> Option<()> {
    let memory = &mut task.process.memory;
    let page = match task.reply_page {
        Some(page) => page,
        None => *task.reply_page.insert(memory.allocate(PAGE, READ_WRITE).ok()?.start),
    };
    memory.write(page, &[&(page + 8).to_le_bytes(), signature].concat()).ok()?;
    task.set_register(RDI, 0);
    task.set_register(RSI, page);
    task.set_register(RDX, signature.len() as u64);
    task.cpu.rip = decoder;
    Some(())
}

const SECRET_INPUT: &str =
    "its input is labelled, and the key's owner would see it; sign only what is public, or release it first";
const UNFIT: &str = "its arguments do not fit the summary's binding; check the library's version";

/// The signature as the library returns it, unless that could overrun the room that `bound` implies.
fn shape(scheme: Scheme, reply: Vec<u8>, bound: &[u8]) -> Option<Vec<u8>> {
    match scheme {
        Scheme::RsaPkcs1 | Scheme::RsaPadded => (reply.len() == bound.len()).then_some(reply),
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
