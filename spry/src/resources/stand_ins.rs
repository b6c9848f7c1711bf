//! Files whose secret is used by calls.
//!
//! At the owner, such a file never gets a handle. Opening it hands it to the executor, and the reply is the whole
//! stand-in. At home, Spry serves that stand-in as a file of its own, so the owner has no say in how it is read.

use std::fs::File;
use std::io::Write;
use std::mem::offset_of;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use audit::Event;
use policy::{Format, Rule, TRIPWIRE};
use rustix::event::PollFlags;
use rustix::fs::{self, FileType, MemfdFlags, OFlags, SealFlags};
use rustix::io::Errno;
use spry_common::resources::{Caller, Failure, Grant, KeyText, OpenFile, Result, bytes};
use spry_common::{Rules, Who, hash_of};
use summary::Argument;
use summary::binding::digest_size;
use wire::keys::{self, Outcome, Request, Scheme};
use wire::local::call::Op;
use wire::local::{Call, Open, Reply};

use super::keys::open_passwords;
use super::relay::Served;
use super::{Attempt, Handles, Resources, Unanswered};
use crate::executor_client::{Content, Permit};

/// An open file that is to go to the executor, under the name that home gave.
pub struct Withheld {
    served: Served,
    path: Vec<u8>,
}

/// Lets a file that has just been opened have a handle, unless a secret that is used by calls could be read.
pub(super) fn withhold(caller: Caller, mut served: Served, open: &Open) -> Attempt<Served> {
    let file = &mut served.file;
    let (grant, flags) = (&file.grant, OFlags::from_bits_retain(open.flags.cast_unsigned()));
    let Some(secret) = grant.labels.iter().find(|secret| caller.view.is_by_calls(secret)) else {
        return Ok(served);
    };
    if !caller.who.forwarded {
        let why = format!("secret {secret} is used by calls, so no process is given it; open it from home");
        return Err(grant.refuse(why).into());
    }
    if file.kind == FileType::Directory || flags.contains(OFlags::PATH) {
        file.shows_no_secret = true;
        return Ok(served);
    }
    if grant.raw == grant.is_parsed() || !grant.labels.iter().all(|secret| caller.view.is_by_calls(secret)) {
        return Err(grant.refuse("rules of different kinds lead to it; give it one rule").into());
    }
    if file.kind != FileType::RegularFile {
        let why = "a secret that is used by calls must be in a regular file; check the path";
        return Err(grant.refuse(why).into());
    }
    Err(Unanswered::Withheld(Withheld { served, path: open.path.clone() }.into()))
}

impl Resources {
    /// At the owner: the answer to opening a withheld file.
    pub(super) async fn stand_in(&self, who: &Who, Withheld { served, path }: Withheld) -> Result<Reply> {
        let (rules, file, grant) = (self.rules.get(), &served.file, &served.file.grant);
        self.controls.check_secrets(who, &grant.labels)?;
        let (secrets, real, rule) = (grant.labels.clone(), grant.real.clone(), grant.rule.clone());
        let permit = Permit { secrets, real, rule, rules: rules.clone(), size: 0 };
        let load = |content| self.keys.load((&who.host, &path), permit, file.fd.as_fd(), content);
        let password;
        let outcome = match grant.layout()? {
            (Format::PrivateKey, _) => {
                password = open_passwords(self.relay(&rules, who), grant)?;
                load(Content::Keys { password: password.as_ref().map(|it| it.file.fd.as_fd()) }).await
            }
            (Format::Raw, _) if grant.labels.iter().any(|secret| rules.named.has_key_passwords(secret)) => {
                self.keys.mask(file.fd.as_fd()).await
            }
            (format, fields) => load(Content::Credentials(format, fields)).await,
        };
        let Outcome { refusal, data, tripwire, keys, .. } = outcome?;
        if !refusal.is_empty() {
            return Err(grant.refuse(refusal));
        }
        let secret = grant.labels.first().cloned().unwrap_or_default();
        let keys = keys.into_iter().filter_map(|held| held.stand_in);
        let keys = keys.map(|key| keys::StandIn { secret: secret.clone(), ..key }).collect();
        let status = file.subject()?.stat()?.data;
        Ok(Reply { stand_in: Some(keys::File { content: data, tripwire, keys, status }), ..Reply::default() })
    }

    /// At the owner: performs an operation for a host, within the limits. ENOKEY says that another host may have the key.
    pub async fn perform(&self, handles: &Handles, who: &Who, request: Request) -> Reply {
        self.try_to_perform(handles, who, request).await.unwrap_or_else(|refusal| refusal)
    }

    async fn try_to_perform(&self, handles: &Handles, who: &Who, request: Request) -> Result<Reply, Reply> {
        let refused = |error: anyhow::Error| Reply::from(Failure::from(error));
        let permit = match self.keys.permit(&who.host, &request, &self.rules.get(), false) {
            Some(permit) => permit,
            None => self.reopen(handles, who, &request).await?,
        };
        let size = judge(&self.rules.get(), &permit, &request).map_err(refused)?;
        let (function, resource) = (request.operation().into(), permit.real.clone());
        let input = || hex::encode(hash_of(&[&logged(&request)]));
        let details = || Event { function, resource, input: input(), ..Event::default() };
        self.controls.count(who, &permit.secrets, size, details).await.map_err(refused)?;
        let mut outcome = self.keys.call(&permit, request.clone()).await.map_err(refused)?;
        if outcome.unknown {
            // The executor has been replaced.
            let permit = self.reopen(handles, who, &request).await?;
            outcome = self.keys.call(&permit, request).await.map_err(refused)?;
        }
        match outcome {
            Outcome { unknown: true, .. } => Err(self.lacks_key(&permit.real, "it has another key now")),
            Outcome { refusal, .. } if !refusal.is_empty() => Err(Failure::Refused(refusal).into()),
            Outcome { data, .. } => Ok(bytes(data)),
        }
    }

    /// Opens a key's file as the host would, under all the same rules.
    async fn reopen(&self, handles: &Handles, who: &Who, request: &Request) -> Result<Arc<Permit>, Reply> {
        let open = Op::Open(Open { path: request.path.clone(), ..Open::default() });
        let handle = handles.expect_any();
        let reply = self.call(handles, who, Call { handle, op: Some(open) }).await;
        handles.forget(handle);
        let name = String::from_utf8_lossy(&request.path[..request.path.len().min(libc::PATH_MAX as usize)]);
        let name = name.escape_debug().to_string();
        match reply {
            Reply { result: 0.., .. } => (self.keys.permit(&who.host, request, &self.rules.get(), true))
                .ok_or_else(|| self.lacks_key(&name, "it has another key now")),
            Reply { result, refusal, .. } if refusal.is_empty() => {
                Err(self.lacks_key(&name, std::io::Error::from_raw_os_error(-result as i32)))
            }
            refused => Err(refused),
        }
    }

    fn lacks_key(&self, name: &str, why: impl std::fmt::Display) -> Reply {
        let owner = &self.rules.get().named.domain;
        let refusal = format!(
            "{owner} no longer has the key that was read from {name}: {why}; put it back, or reload the program"
        );
        Reply { refusal, ..Failure::from(Errno::NOKEY).into() }
    }

    /// At home: serves a stand-in as `handle`. `rule` is the one for the name that was opened. The process is
    /// given all of it too.
    pub fn adopt_stand_in(
        &self,
        handle: u64,
        handles: &Handles,
        rule: &Rule,
        mut stand_in: keys::File,
    ) -> Reply {
        let mut table = handles.table();
        let reply = table.add(handle, |_| -> Result<_> {
            let mut grant = Grant::new(rule.resource.to_string(), rule);
            grant.labels = [TRIPWIRE.to_owned()].into();
            grant.restrict_to_reading();
            let file = OpenFile::new(sealed(&stand_in.content)?, grant)?;

            // A key in a token has a file of another size.
            let size = (stand_in.content.len() as i64).to_le_bytes();
            stand_in.status[offset_of!(libc::stat, st_size)..][..size.len()].copy_from_slice(&size);
            let key_text = Some(KeyText::of_stand_in(stand_in.clone()));
            Ok((OpenFile { key_text, ..file }, Reply { stand_in: Some(stand_in), ..Reply::default() }))
        });
        table.announce(handle, PollFlags::empty(), false);
        // The tripwire's label is no reason to refuse a call on the file.
        reply.map_or_else(Reply::from, |reply| Reply { secrets: Vec::new(), ..reply })
    }
}

/// Fails unless each of the key's secrets releases what is asked for. Gives the most bytes that the result can have.
fn judge(rules: &Rules, permit: &Permit, request: &Request) -> anyhow::Result<u64> {
    const NOT_OFFERED: &str = "its arguments are not those that are offered";
    let (owner, scheme) =
        (&rules.named.domain, Scheme::try_from(request.scheme).context("the operation is unknown")?);
    let mut size = match scheme {
        Scheme::Hmac => digest_size(request.parameters.unwrap_or_default().hash).unwrap_or_default() as u64,
        Scheme::Sigv4 => 32,
        Scheme::Scram => 64,
        _ => permit.size,
    };
    // An input that the executor ignored would still change the hash in the audit log.
    let is_all_used = match scheme {
        Scheme::Function => request.input.is_empty(),
        Scheme::Sigv4 => request.context.len() <= 3,
        Scheme::RsaOaep => request.context.len() <= 1,
        _ => request.context.is_empty(),
    };
    ensure!(is_all_used, "the request has an input that its operation does not take");
    for name in &permit.secrets {
        let secret =
            rules.policy.secrets.get(name).with_context(|| format!("{owner}'s policy has no such secret"))?;
        if scheme == Scheme::Function {
            let offer = secret.offers.iter().find(|offer| offer.symbol == request.function);
            let offer = offer.with_context(|| {
                format!("secret {name} does not offer that function; only {owner} can add it")
            })?;
            let is_ignored = |it: &Argument| matches!(it, Argument::Out(_) | Argument::Secret(_));
            let mut sent = offer.arguments.iter().zip(&request.context);
            ensure!(!sent.any(|(argument, bytes)| is_ignored(argument) && !bytes.is_empty()), NOT_OFFERED);
            let word = |at: usize| Some(u64::from_le_bytes(request.context.get(at)?[..].try_into().ok()?));
            size = offer.reply_size(&mut offer.numbers(word)).context(NOT_OFFERED)? - 8;
        } else if !secret.releases(request.operation()) {
            bail!(
                "the `release:` list of secret {name} lacks `{}`; only {owner} can add it",
                request.operation()
            );
        }
        if let (Scheme::Sigv4, [_, region, service]) = (scheme, &request.context[..])
            && let Some(field) = secret.limits.excludes_scope(region, service)
        {
            bail!("the request is outside the `{field}` of secret {name}; only {owner} can change those");
        }
    }
    Ok(size)
}

/// What the audit log has a hash of: the input, and then each further one after its length.
fn logged(request: &Request) -> Vec<u8> {
    let further = request.context.iter().flat_map(|it| [&(it.len() as u64).to_le_bytes()[..], it].concat());
    request.input.iter().copied().chain(further).collect()
}

/// A file in memory that cannot be changed. It keeps the position, and takes locks.
fn sealed(content: &[u8]) -> Result<OwnedFd> {
    let mut file = File::from(fs::memfd_create("stand-in", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
    file.write_all(content)?;
    fs::fcntl_add_seals(&file, SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK)?;
    fs::seek(&file, fs::SeekFrom::Start(0))?;
    Ok(file.into())
}
