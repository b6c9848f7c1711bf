//! The executor: the one process of an owner's that holds the keys that are used by calls.
//!
//! Spry passes it open key files, and gets back a stand-in for each. From then on Spry passes it requests for
//! operations, whose bytes a hostile peer may have chosen. It has no other input, no way to open anything, and no
//! state but its keys. Who may ask, how often, and what is logged are Spry's business.

mod error;
mod key;
mod mac;
mod offered;
mod padding;
mod sandbox;
mod token;

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::RwLock;

use openssl::sha::sha256;
use rustix::event::{PollFd, PollFlags, poll};
use serde::{Deserialize, Serialize};
use summary::Offer;
use wire::frame;
use wire::keys::job::Kind;
use wire::keys::{
    Credentials, FINGERPRINT, Held, Job, LONGEST_INPUT, MAGIC, Marker, Outcome, Request, Scheme, StandIn,
};
use zeroize::Zeroizing;

use self::error::Error;
use self::key::Key;
use self::offered::Function;
pub use self::sandbox::confine;
use self::token::{Token, TokenKey};

/// What an executor runs besides its own code. Other code shares no process with another secret.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Duty {
    #[default]
    Plain,
    /// The path of a PKCS#11 module.
    Token(String),
    /// A secret's name, and the functions that it offers.
    Offers(String, Vec<Offer>),
}

struct Credential {
    version: u64,
    salted: mac::Salted,
    value: Zeroizing<Vec<u8>>,
    /// The white space before and after it, if it is a whole file.
    margins: [Vec<u8>; 2],
}

#[derive(Default)]
pub struct Executor {
    token: Option<Token>,
    functions: Vec<Function>,
    /// Why its duty's code could not be loaded. Every job is then refused.
    fault: Option<Error>,
    /// By fingerprint.
    keys: HashMap<Vec<u8>, Key>,
    /// Each value that a credential has had, for the programs that read it then. The latest is last.
    credentials: HashMap<Vec<u8>, Vec<Credential>>,
    /// For the next key file.
    password: Option<OwnedFd>,
}

impl Duty {
    /// How many operations its executor does at once. Only its own code is known to be safe among threads.
    pub fn threads(&self) -> usize {
        if *self == Duty::Plain { std::thread::available_parallelism().map_or(1, usize::from) } else { 1 }
    }
}

/// Does the jobs that come on a socket, until it closes. Threads with other sockets do operations meanwhile.
pub fn serve(executor: &RwLock<Executor>, socket: BorrowedFd) -> io::Result<()> {
    loop {
        // A thread that waited in `recvmsg` would also be woken as Spry read its last outcome.
        let _ = poll(&mut [PollFd::new(&socket, PollFlags::IN)], None);
        let outcome = match frame::receive(socket) {
            Ok((Job { kind: Some(Kind::Perform(request)) }, _)) => {
                conclude(executor.read().expect("a panic aborts").compute(&request))
            }
            Ok((job, file)) => executor.write().expect("a panic aborts").perform(job, file),
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(()),
            Err(error) => return Err(error),
        };
        frame::send(socket, &outcome, None)?;
    }
}

fn conclude(outcome: Result<Outcome, Error>) -> Outcome {
    outcome.unwrap_or_else(|error| Outcome { refusal: error.to_string(), ..Outcome::default() })
}

impl Executor {
    /// It loads libraries, so it comes before [`confine`].
    pub fn new(duty: &Duty) -> Self {
        let executor = match duty {
            Duty::Plain => Ok(Self::default()),
            Duty::Token(module) => {
                Token::load(module).map(|token| Self { token: Some(token), ..Self::default() })
            }
            Duty::Offers(_, offers) => (offers.iter().cloned().map(Function::load).collect::<Result<_, _>>())
                .map(|functions| Self { functions, ..Self::default() }),
        };
        executor.unwrap_or_else(|fault| Self { fault: Some(fault), ..Self::default() })
    }

    pub fn perform(&mut self, job: Job, file: Option<OwnedFd>) -> Outcome {
        conclude(match job.kind {
            _ if let Some(fault) = &self.fault => Err(fault.clone()),
            Some(Kind::Load(salt)) => self.load(file, &salt),
            Some(Kind::Mask(_)) => read(file).map(|text| outcome(keyfile::mask_passwords(&text))),
            Some(Kind::Credentials(layout)) => self.load_credentials(file, &layout),
            Some(Kind::Perform(request)) => self.compute(&request),
            Some(Kind::Password(_)) => {
                self.password = file;
                Ok(Outcome::default())
            }
            Some(Kind::Keep(keep)) => {
                let kept = std::collections::HashSet::<_>::from_iter(keep.fingerprints);
                self.keys.retain(|fingerprint, _| kept.contains(fingerprint));
                self.credentials.retain(|fingerprint, _| kept.contains(fingerprint));
                Ok(Outcome::default())
            }
            None => Err(Error::Scheme),
        })
    }

    fn load(&mut self, file: Option<OwnedFd>, salt: &[u8]) -> Result<Outcome, Error> {
        let passwords = self.password.take().map(|file| read(Some(file))).transpose()?;
        let (mut loaded, mut held) = (Vec::new(), Vec::new());
        let (mut text, mut in_token): (_, Option<TokenKey>) = (read(file)?, None);
        if let Some(token) = &mut self.token {
            let (key, mut likeness) = token.open(&text)?;
            // An owner can pad the file, for a program that goes by its size.
            likeness.resize(likeness.len().max(text.len()), b'\n');
            (text, in_token) = (likeness.into(), Some(key));
        }
        let mark = |private| {
            let key = Key::new(private, in_token.take())?;
            let marker = marker(salt, &key.fingerprint);
            let stand_in = StandIn {
                marker: marker.into(),
                algorithm: key.algorithm().into(),
                fingerprint: key.fingerprint.clone(),
                public: key.derived.clone(),
                ..StandIn::default()
            };
            held.push(Held { stand_in: Some(stand_in), size: key.size as u64 });
            loaded.push((key.fingerprint.clone(), key));
            Ok::<_, Error>(marker)
        };
        let stand_in = keyfile::stand_in(&text, passwords.as_ref().map(|text| &text[..]), mark)?;
        self.keys.extend(loaded);
        Ok(Outcome { keys: held, ..outcome(stand_in) })
    }

    /// A credential's fingerprint comes only from what is public, or it would be a way to test guesses.
    fn load_credentials(&mut self, file: Option<OwnedFd>, layout: &Credentials) -> Result<Outcome, Error> {
        let text = read(file)?;
        let found = credential::find(&text, &layout.format, &layout.fields)?;
        let mut outcome = Outcome { data: credential::mask(&text, &found)?, ..Outcome::default() };
        if keyfile::find_key(&outcome.data).is_some() {
            return Err(Error::StrayKey);
        }
        let public = sha256(&outcome.data);
        for credential::Value { field, place, bytes } in found.values {
            let fingerprint = sha256(&[&layout.name[..], &public, &place.start.to_le_bytes()].concat())
                [..FINGERPRINT]
                .to_vec();
            let margins = [&text[..place.start], &text[place.end..]];
            let margins = margins.map(|it| if layout.format == "raw" { it.into() } else { Vec::new() });
            let values = self.credentials.entry(fingerprint.clone()).or_default();
            let mut random = [0; 8];
            openssl::rand::rand_bytes(&mut random)?;
            let known = values.extract_if(.., |it| it.value == bytes).next();
            let version = known.map_or(u64::from_le_bytes(random), |it| it.version);
            values.push(Credential { version, salted: mac::Salted::default(), value: bytes, margins });
            let stand_in = StandIn {
                version,
                marker: marker(&layout.name, &fingerprint).into(),
                algorithm: summary::CREDENTIAL.into(),
                fingerprint,
                start: place.start as u64,
                end: place.end as u64,
                field,
                ..StandIn::default()
            };
            outcome.keys.push(Held { stand_in: Some(stand_in), size: 0 });
        }
        Ok(outcome)
    }

    fn compute(&self, request: &Request) -> Result<Outcome, Error> {
        if request.input.len() > LONGEST_INPUT {
            return Err(Error::TooLong);
        }
        let scheme = Scheme::try_from(request.scheme).map_err(|_| Error::Scheme)?;
        // A version that is not known here is from another host's executor, or from an earlier one.
        let values = self.credentials.get(&request.fingerprint).map_or(&[][..], |it| it);
        let credential = values.iter().find(|it| it.version == request.version).or(values.last());
        let data = match (self.keys.get(&request.fingerprint), credential) {
            (Some(key), _) => key.compute(scheme, request)?,
            (_, Some(credential)) if scheme == Scheme::Function => self.call(credential, request)?,
            (_, Some(credential)) => mac::compute(&credential.value, &credential.salted, scheme, request)?,
            _ => return Ok(Outcome { unknown: true, ..Outcome::default() }),
        };
        Ok(Outcome { data, ..Outcome::default() })
    }

    /// An HMAC is safe under any margins. A function of the owner's need not be, so it gets the file's own, or none.
    fn call(
        &self,
        Credential { value, margins, .. }: &Credential,
        request: &Request,
    ) -> Result<Vec<u8>, Error> {
        let function =
            self.functions.iter().find(|it| it.offer.symbol == request.function).ok_or(Error::Scheme)?;
        let spelling = request.spelling.clone().unwrap_or_default();
        let asked = [&spelling.before, &spelling.after];
        if asked != margins.each_ref() && asked.iter().any(|margin| !margin.is_empty()) {
            return Err(Error::Arguments);
        }
        function.call(&credential::spell(value, &spelling).ok_or(Error::Spelling)?, request)
    }
}

/// It is odd, as a prime is.
fn marker(salt: &[u8], fingerprint: &[u8]) -> Marker {
    let mut marker = Marker::default();
    let (magic, random) = marker.split_at_mut(MAGIC.len());
    magic.copy_from_slice(&MAGIC);
    random.copy_from_slice(&sha256(&[salt, fingerprint].concat())[..random.len()]);
    marker[size_of::<Marker>() - 1] |= 1;
    marker
}

fn outcome(keyfile::StandIn { file, tripwire }: keyfile::StandIn) -> Outcome {
    Outcome { data: file, tripwire: tripwire.into_iter().map(|at| at as u64).collect(), ..Outcome::default() }
}

/// Spry has checked that it is a regular file. Its position is left alone.
fn read(file: Option<OwnedFd>) -> Result<Zeroizing<Vec<u8>>, Error> {
    let (file, mut bytes) = (File::from(file.ok_or(Error::Unreadable)?), Zeroizing::new(Vec::new()));
    let mut piece = Zeroizing::new([0; 8 << 10]);
    while let count @ 1.. = file.read_at(&mut *piece, bytes.len() as u64).map_err(|_| Error::Unreadable)? {
        if bytes.len() + count > wire::keys::LARGEST_FILE {
            return Err(Error::Unreadable);
        }
        bytes = Zeroizing::new([&bytes, &piece[..count]].concat());
    }
    Ok(bytes)
}
