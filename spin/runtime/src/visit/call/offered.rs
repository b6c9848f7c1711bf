//! Calling a function that its owner offers. The process's own arguments decide where the reply goes, and how much.

use std::rc::Rc;

use summary::binding::Answer;
use summary::{Argument, Expr, Machine, Offer, Region};
use taint::regs;
use wire::keys::{LONGEST_INPUT, LONGEST_RESULT, Request, Scheme};

use super::answer::{self, Disposition};
use super::operands::{Operands, SECRET_INPUT, TOO_LONG, UNFIT};
use super::{credentials, owner};
use crate::guest::Task;
use crate::guest::stand_ins::watched::Site;
use crate::guest::task::ARGUMENTS;

pub fn call(task: &mut Task, site: &Rc<Site>, offer: &Offer) -> Disposition {
    let operands = &mut Operands::new(task);
    let places = site.binding.key.as_ref().and_then(|it| operands.region(it));
    let places = places.filter(|it| it.end - it.start <= 2 * credential::LONGEST as u64).unwrap_or_default();
    let secret = operands.bytes(&places).unwrap_or_default();
    let Some(key) = credentials::whole(&task.process.stand_ins.macs, &secret) else {
        return match credentials::altered(task, places, &secret) {
            Some(_) => answer::refuse(
                task,
                site,
                "it is given a part of its secret, or something computed from that; pass all of it",
            ),
            None => Disposition::Runs,
        };
    };
    task.process.stand_ins.taken.insert(key.marker);
    let numbers = &mut offer.numbers(|position| Operands::new(task).argument(position));
    let size = offer.reply_size(numbers).filter(|&size| size <= LONGEST_RESULT as u64);
    let (context, size) = match (arguments(task, offer, &numbers.0), size) {
        (Ok(context), Some(size)) => (context, size),
        (Err(reason), _) => return answer::refuse(task, site, reason),
        (_, None) => return answer::refuse(task, site, "its output is over 64 KiB; ask for less"),
    };
    let (function, spelling) = (offer.symbol.clone(), Some(key.spelling));
    let request =
        Request { scheme: Scheme::Function.into(), function, context, spelling, ..Request::default() };
    let stand_in = task.process.stand_ins.known[&key.marker].clone();
    let vet = |reply: Vec<u8>| (reply.len() as u64 == size).then_some(reply);
    let Some(reply) = owner::call(task, &site.symbol, &stand_in, request, vet) else {
        return answer::fail(task, site);
    };
    let outputs = offer.outputs(numbers).unwrap_or_default();
    deliver(task, site, &outputs, &reply).unwrap_or_else(|| answer::refuse(task, site, UNFIT))
}

/// What the owner is sent of each argument.
fn arguments(task: &Task, offer: &Offer, numbers: &[Option<u64>]) -> Result<Vec<Vec<u8>>, &'static str> {
    let (operands, mut all) = (&mut Operands::new(task), Vec::new());
    for (position, argument) in offer.arguments.iter().enumerate() {
        let at = Expr::Argument(position);
        let is_public = || task.process.memory.labels().union(regs::gpr(ARGUMENTS[position])).is_public();
        all.push(match argument {
            Argument::Number(_) => {
                numbers[position].filter(|_| is_public()).ok_or(SECRET_INPUT)?.to_le_bytes().into()
            }
            Argument::String => operands.input(&Region { size: Expr::Length(at.clone().into()), at })?,
            Argument::In(size) => {
                let size = size.eval(&mut summary::Numbers(numbers.into())).ok_or(SECRET_INPUT)?;
                operands.input(&Region { at, size: Expr::Integer(size) })?
            }
            Argument::Out(_) | Argument::Secret(_) => Vec::new(),
        });
    }
    if all.iter().map(Vec::len).sum::<usize>() > LONGEST_INPUT { Err(TOO_LONG) } else { Ok(all) }
}

/// An output that the caller does not want has a null pointer.
fn deliver(task: &mut Task, site: &Rc<Site>, outputs: &[(usize, u64)], reply: &[u8]) -> Option<Disposition> {
    let (result, mut rest) = reply.split_first_chunk()?;
    for &(position, size) in outputs {
        let bytes = rest.split_off(..size as usize)?;
        if let address @ 1.. = Operands::new(task).argument(position)? {
            task.process.memory.write(address, bytes).ok()?;
        }
    }
    answer::give(task, site, &Answer::returning(Expr::Integer(u64::from_le_bytes(*result))), Vec::new())
}
