//! Following an HMAC that a program computes in pieces, under a credential's stand-in.
//!
//! The pieces are gathered here, and the owner is called once, at the end. A library that makes its own HMAC of two
//! plain hashes is followed too: each starts with the padded key, the inner one yields the whole HMAC, and the
//! outer one yields its input.

use std::rc::Rc;

use sha2::{Digest, Sha256};
use summary::binding::{self, Hash, Hmac, Rounds, Step};
use summary::{Machine, Region};
use wire::keys::{FIRST_BLOCK, LONGEST_INPUT, MAGIC};

use super::answer::{self, Disposition, Handled};
use super::operands::{Operands, TOO_LONG, UNFIT};
use super::{credentials, derived};
use crate::guest::stand_ins::macs::{Context, Key, Keyed, Role, Stream};
use crate::guest::stand_ins::watched::Site;
use crate::guest::{Task, stack};

/// RFC 2104's.
const INNER_PAD: u8 = 0x36;
const OUTER_PAD: u8 = 0x5c;
/// Of SHA-256 and of the hashes before it.
const BLOCK: usize = 64;

pub fn step(task: &mut Task, site: &Rc<Site>, Hmac { step, context }: &Hmac) -> Handled {
    if let (Step::Start { .. }, binding::Context::Ticket(_)) = (step, context) {
        return issue_ticket(task, site);
    }
    let Some(context) = find_context(task, context) else { return Ok(Disposition::Runs) };
    let stream = match step {
        Step::Append(input) => return append(task, site, context, input),
        Step::Finish(hash) => return finish(task, site, context, hash),
        Step::Start { rounds: Some(rounds), .. } if skips_rounds(task, site, context, rounds) => {
            return Ok(answer::fail(task, site));
        }
        Step::Start { scram, .. } => key_of_call(task, site).map(|key| {
            // SCRAM's first results are made up here, so no other caller's HMAC may be taken for one of them.
            let caller = task.process.memory.load(task.sp());
            let is_client =
                caller.is_ok_and(|it| task.process.stand_ins.watched.is_companion(&site.binding, it));
            let scram =
                scram.as_ref().filter(|_| is_client).and_then(|region| Operands::new(task).region(region));
            Stream::Keyed(Keyed { scram, ..Keyed::new(key) })
        }),
        Step::Restart => restarted(task, context),
        Step::Pad(input) => pad(task, context, input),
        Step::Copy(from) => (from.eval(&mut Operands::new(task)))
            .and_then(|from| task.process.stand_ins.macs.stream(Context::Address(from)).cloned()),
        Step::End => None,
    };
    // Only the client is sure to finish through a binding. Any other caller's state must get the key, and so the tripwire.
    let is_answered = match (step, &stream) {
        (Step::Start { scram: Some(_), .. }, Some(Stream::Keyed(keyed))) => keyed.scram.is_some(),
        _ => stream.is_some(),
    };
    task.process.stand_ins.macs.set(context, stream);
    if is_answered { answer::succeed(task, site, Vec::new()) } else { Ok(Disposition::Runs) }
}

fn find_context(task: &Task, context: &binding::Context) -> Option<Context> {
    let operands = &mut Operands::new(task);
    match context {
        binding::Context::Address(address) => address.eval(operands).map(Context::Address),
        binding::Context::Ticket(padded) => {
            let (start, pad) = (padded.eval(operands)?, u64::from_le_bytes([INNER_PAD; 8]));
            let [magic, key, serial] =
                [0, 8, 16].map(|at| Some(operands.load(start.wrapping_add(at), 8)? ^ pad));
            let is_issued =
                magic?.to_le_bytes() == MAGIC && task.process.stand_ins.macs.ticketed.contains_key(&key?);
            is_issued.then_some(Context::Ticket(key?, serial?))
        }
    }
}

fn key_of_call(task: &mut Task, site: &Site) -> Option<Key> {
    let (operands, region) = (&mut Operands::new(task), site.binding.key.as_ref()?);
    let (places, bytes) = (operands.region(region)?, operands.read(region, 2 * credential::LONGEST)?);
    let usable = credentials::usable(&task.process.stand_ins.macs, &bytes);
    let key = usable.or_else(|| credentials::altered(task, places, &bytes))?;
    task.process.stand_ins.taken.insert(key.marker);
    Some(key)
}

/// Whether this start is for the second round of a SCRAM client's PBKDF2, and is to fail.
fn skips_rounds(task: &mut Task, site: &Rc<Site>, context: Context, rounds: &Rounds) -> bool {
    let follows_first = matches!(
        task.process.stand_ins.macs.stream(context),
        Some(Stream::Keyed(Keyed { key: Key { role: Role::Whole, .. }, message: Ok(salt), scram: Some(_) }))
            if salt.ends_with(&FIRST_BLOCK)
    );
    let stack = if follows_first { stack::unwind(task) } else { Vec::new() };
    let is_client = |&it: &u64| task.process.stand_ins.watched.is_companion(&site.binding, it);
    match stack.get(1..=rounds.caller.saturating_add(1)) {
        Some(callers @ [.., outermost]) if callers.iter().all(is_client) => {
            answer::replace_result(task, site, outermost + 1, &rounds.returns).is_some()
        }
        _ => false,
    }
}

fn issue_ticket(task: &mut Task, site: &Rc<Site>) -> Handled {
    let Some(key) = key_of_call(task, site) else { return Ok(Disposition::Runs) };
    let macs = &mut task.process.stand_ins.macs;
    // It depends on the marker, so that a stranger who chooses some other HMAC's key cannot forge a ticket.
    let name = u64::from_le_bytes(Sha256::digest(format!("{key:?}")).as_chunks().0[0]);
    macs.ticketed.insert(name, key.clone());
    let serial = macs.clock;
    macs.make_room(0);
    macs.set(Context::Ticket(name, serial), Some(Stream::Keyed(Keyed::new(key))));
    answer::succeed(task, site, [MAGIC, name.to_le_bytes(), serial.to_le_bytes()].concat())
}

fn restarted(task: &mut Task, context: Context) -> Option<Stream> {
    let macs = &mut task.process.stand_ins.macs;
    Some(Stream::Keyed(match (context, macs.stream(context)) {
        (_, Some(Stream::Keyed(keyed))) => {
            Keyed { scram: keyed.scram.clone(), ..Keyed::new(keyed.key.clone()) }
        }
        (Context::Ticket(name, _), _) => Keyed::new(macs.ticketed.get(&name)?.clone()),
        _ => return None,
    }))
}

/// Gathers the first block of a plain hash, and sees whether it is a padded key.
fn pad(task: &mut Task, context: Context, input: &Region) -> Option<Stream> {
    let bytes = Operands::new(task).read(input, BLOCK)?;
    let macs = &mut task.process.stand_ins.macs;
    let block = match macs.stream(context) {
        Some(Stream::Padding(start)) => [&start[..], &bytes].concat(),
        _ => bytes,
    };
    if block.len() < BLOCK {
        return Some(Stream::Padding(block));
    }
    let key_under = |pad: u8| {
        let key = Vec::from_iter(block[..BLOCK].iter().map(|byte| byte ^ pad));
        let shortest = key.iter().rposition(|&byte| byte != 0)? + 1;
        (shortest..=BLOCK).find_map(|length| credentials::usable(macs, &key[..length]))
    };
    let (marker, stream) = match (key_under(INNER_PAD), key_under(OUTER_PAD)) {
        _ if block.len() > BLOCK => return None,
        (Some(key), _) => (key.marker, Stream::Keyed(Keyed::new(key))),
        (_, key) => (key?.marker, Stream::Outer(Vec::new())),
    };
    task.process.stand_ins.taken.insert(marker);
    Some(stream)
}

fn append(task: &mut Task, site: &Rc<Site>, context: Context, input: &Region) -> Handled {
    let bytes = match task.process.stand_ins.macs.stream(context) {
        None | Some(Stream::Padding(_)) => return Ok(Disposition::Runs),
        // It may be a token, which has the tripwire.
        Some(Stream::Outer(_)) => Operands::new(task).read(input, BLOCK).ok_or(UNFIT),
        Some(Stream::Keyed(_)) => Operands::new(task).input(input),
    };
    let macs = &mut task.process.stand_ins.macs;
    let size = bytes.as_ref().map_or(0, Vec::len);
    match (macs.stream(context), bytes) {
        (Some(Stream::Outer(inner)), bytes) => inner.extend(bytes.unwrap_or_default()),
        (Some(Stream::Keyed(Keyed { message: Ok(start), .. })), Ok(bytes))
            if start.len() + size <= LONGEST_INPUT =>
        {
            start.extend(bytes)
        }
        (Some(Stream::Keyed(Keyed { message: message @ Ok(_), .. })), bytes) => {
            *message = bytes.and(Err(TOO_LONG))
        }
        _ => {}
    }
    macs.make_room(size);
    answer::succeed(task, site, Vec::new())
}

fn finish(task: &mut Task, site: &Rc<Site>, context: Context, hash: &Hash) -> Handled {
    let stream = match (task.process.stand_ins.macs.stream(context).cloned(), context) {
        (None, Context::Ticket(..)) => {
            let reason =
                "its input has been forgotten, since thousands of other HMACs have begun; finish each sooner";
            return Err(reason.into());
        }
        (None | Some(Stream::Padding(_)), _) => return Ok(Disposition::Runs),
        (Some(stream), _) => stream,
    };
    let hash = hash.eval(&mut Operands::new(task)).and_then(|nid| Some((nid, binding::digest_size(nid)?)));
    let (nid, size) = hash.ok_or("its hash is not one that calls serve; use SHA-2")?;
    match stream {
        Stream::Outer(mac) if mac.len() == size => answer::succeed(task, site, mac),
        Stream::Keyed(keyed) => derived::finish(task, site, keyed, (nid, size)),
        _ => Err(UNFIT.into()),
    }
}
