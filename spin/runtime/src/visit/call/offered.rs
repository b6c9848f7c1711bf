//! Calling a function that its owner offers. The process's own arguments decide where the reply goes, and how much.

use std::rc::Rc;

use summary::binding::Answer;
use summary::{Argument, Expr, Machine, Offer, Region};
use taint::regs;
use wire::keys::{LONGEST_INPUT, LONGEST_RESULT, Request, Scheme};

use super::answer::{self, Disposition, Handled};
use super::operands::{Operands, SECRET_INPUT, TOO_LONG, UNFIT};
use super::{credentials, owner};
use crate::guest::Task;
use crate::guest::stand_ins::watched::Site;
use crate::guest::task::ARGUMENTS;

pub fn call(task: &mut Task, site: &Rc<Site>, offer: &Offer) -> Handled {
    let operands = &mut Operands::new(task);
    let places = site.binding.key.as_ref().and_then(|it| operands.region(it));
    let places = places.filter(|it| it.end - it.start <= 2 * credential::LONGEST as u64).unwrap_or_default();
    let secret = operands.bytes(&places).unwrap_or_default();
    let Some(key) = credentials::whole(&task.process.stand_ins.macs, &secret) else {
        let reason = "it is given a part of its secret, or something computed from that; pass all of it";
        return credentials::altered(task, places, &secret)
            .map_or(Ok(Disposition::Runs), |_| Err(reason.into()));
    };
    task.process.stand_ins.taken.insert(key.marker);
    let numbers = &mut offer.numbers(|position| Operands::new(task).argument(position));
    let size = offer.reply_size(numbers).filter(|&size| size <= LONGEST_RESULT as u64);
    let context = arguments(task, offer, &numbers.0)?;
    let size = size.ok_or("its output is over 64 KiB; ask for less")?;
    let (function, spelling) = (offer.symbol.clone(), Some(key.spelling));
    let request =
        Request { scheme: Scheme::Function.into(), function, context, spelling, ..Request::default() };
    let stand_in = task.process.stand_ins.known[&key.marker].clone();
    let vet = |reply: Vec<u8>| (reply.len() as u64 == size).then_some(reply);
    let Some(reply) = owner::call(task, &site.symbol, &stand_in, request, vet) else {
        return Ok(answer::fail(task, site));
    };
    let outputs = offer.outputs(numbers).unwrap_or_default();
    Ok(deliver(task, site, &outputs, &reply).ok_or(UNFIT)?)
}

/// What the owner is sent of each argument.
fn arguments(task: &Task, offer: &Offer, numbers: &[Option<u64>]) -> Result<Vec<Vec<u8>>, &'static str> {
    let (operands, mut all) = (&mut Operands::new(task), Vec::new());
    for (position, argument) in offer.arguments.iter().enumerate() {
        let at = Expr::Argument(position);
        let is_public = || task.process.memory.is_public(&regs::gpr(ARGUMENTS[position]));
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
