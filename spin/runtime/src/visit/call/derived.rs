//! The result of an HMAC under a credential, or under a key that is derived from one.
//!
//! SigV4 and SCRAM are chains of HMACs, in which each result but the last is a key. Those keys stay with the owner.
//! The program gets a *token* for each, and the owner is called once, for the whole chain.

use std::ops::Range;
use std::rc::Rc;

use sha2::{Digest, Sha256};
use summary::binding::SHA256;
use wire::keys::{FIRST_BLOCK, MAGIC, Parameters, Request, Scheme};

use super::answer::{self, Handled};
use super::operands::Operands;
use super::{describe, owner};
use crate::guest::Task;
use crate::guest::stand_ins::macs::{Key, Keyed, Role, Token};
use crate::guest::stand_ins::watched::Site;

/// No token can be forgotten, since the program may still have it.
const MOST_TOKENS: usize = 1 << 18;
/// Of logins whose server has yet to answer.
const MOST_LOGINS: usize = 1 << 12;
/// A date, a region, a service and this make SigV4's signing key.
const TERMINATOR: &[u8] = b"aws4_request";
const LONGEST_SCOPE: usize = 64;

/// `hash` is a NID and its size.
pub fn finish(task: &mut Task, site: &Rc<Site>, keyed: Keyed, hash: (i32, usize)) -> Handled {
    let Keyed { key, message, scram } = keyed;
    let message = message?;
    let (is_sha256, is_scram) = (hash.0 == SHA256, hash.0 == SHA256 && scram.is_some());
    let stand_in = task.process.stand_ins.known[&key.marker].clone();
    let call = |task: &mut Task, scheme: Scheme, context: &[Vec<u8>], size: usize| {
        let parameters = Some(Parameters { hash: hash.0, ..Parameters::default() });
        let (input, context, spelling) = (message.clone(), context.into(), Some(key.spelling.clone()));
        let request =
            Request { scheme: scheme.into(), input, context, spelling, parameters, ..Request::default() };
        owner::call(task, &site.symbol, &stand_in, request, |reply| (reply.len() == size).then_some(reply))
    };
    let result = match (&key.role, &message[..]) {
        // PBKDF2 adds up its rounds without carries. The first yields the token, and the rest add nothing to it.
        (Role::Whole, salt) if is_scram && salt.ends_with(&FIRST_BLOCK) && !salt.starts_with(&MAGIC) => {
            Some(issue(task, &key, Role::SaltedPassword).into())
        }
        (Role::Whole, round) if is_scram && (round == [0; 32] || round.starts_with(&MAGIC)) => {
            Some(vec![0; 32])
        }
        (Role::Whole, _) => call(task, Scheme::Hmac, &[], hash.1),
        (Role::SaltedPassword, b"Client Key") if is_scram => {
            let client_key = token(&key, &Role::StoredKey { client_key: Token::default() });
            let stored = Key { role: Role::StoredKey { client_key }, ..key.clone() };
            task.process.stand_ins.macs.derived.insert(Sha256::digest(client_key).into(), stored);
            Some(client_key.into())
        }
        (Role::SaltedPassword, b"Server Key") if is_scram => {
            let token = issue(task, &key, Role::ServerKey);
            task.process.stand_ins.macs.login_state.insert(task.tid, scram.unwrap_or_default());
            Some(token.into())
        }
        // The program adds its ClientKey to this result, to make the proof.
        (Role::StoredKey { client_key }, _) if is_scram => call(task, Scheme::Scram, &[], 64).map(|reply| {
            let ([proof, expected], logins) =
                ([0, 1].map(|it| reply.as_chunks().0[it]), &mut task.process.stand_ins.macs.logins);
            if logins.len() == MOST_LOGINS {
                logins.pop_first();
            }
            logins.insert(Sha256::digest(&message).into(), expected);
            proof.iter().zip(client_key).map(|(proof, key)| proof ^ key).collect()
        }),
        (Role::ServerKey, _) if is_scram => {
            let reason = "the server has not proved that it knows the password; check which server this is";
            Some(server_signature(task, &message).ok_or(reason)?)
        }
        (Role::Sigv4(scope), _) if is_sha256 && scope.len() == 4 => {
            call(task, Scheme::Sigv4, &scope[..3], 32)
        }
        (Role::Sigv4(scope), part)
            if is_sha256 && part.len() <= LONGEST_SCOPE && (scope.len() < 3 || part == TERMINATOR) =>
        {
            return extend_scope(task, site, &key, [&scope[..], std::slice::from_ref(&message)].concat());
        }
        _ => {
            return Err(format!(
                "its key is a part of {}, or is derived from it in a way that no operation covers; use the whole \
                 secret as the key, or ask {} for `visits: process`",
                describe(&stand_in),
                stand_in.owner
            ));
        }
    };
    match result {
        Some(result) => answer::succeed(task, site, result),
        None => Ok(answer::fail(task, site)),
    }
}

/// The same key always has the same token.
fn token(parent: &Key, role: &Role) -> Token {
    let mut token = Token::from(Sha256::digest(format!("{:?}", (parent.marker, &parent.spelling, role))));
    token[..MAGIC.len()].copy_from_slice(&MAGIC);
    token
}

fn issue(task: &mut Task, parent: &Key, role: Role) -> Token {
    let token = token(parent, &role);
    task.process.stand_ins.macs.derived.insert(token, Key { role, ..parent.clone() });
    token
}

fn extend_scope(task: &mut Task, site: &Rc<Site>, parent: &Key, scope: Vec<Vec<u8>>) -> Handled {
    let (role, derived) = (Role::Sigv4(scope), &task.process.stand_ins.macs.derived);
    let is_new = !derived.contains_key(&token(parent, &role));
    if is_new && derived.len() >= MOST_TOKENS {
        return Err("the process has derived too many keys; start it again".into());
    }
    let token = issue(task, parent, role);
    answer::succeed(task, site, token.into())
}

/// The owner releases only a hash of the signature that the server must send, or home could pose as the server. The
/// client has the server's signature by now, so this finds it, for the client to compare with itself.
fn server_signature(task: &mut Task, messages: &[u8]) -> Option<Vec<u8>> {
    let macs = &mut task.process.stand_ins.macs;
    let state: Range<u64> = macs.login_state.remove(&task.tid)?;
    let expected = macs.logins.remove(&<[u8; 32]>::from(Sha256::digest(messages)))?;
    let state = Operands::new(task).bytes(&state)?;
    state.windows(expected.len()).find(|candidate| Sha256::digest(candidate)[..] == expected).map(Vec::from)
}
