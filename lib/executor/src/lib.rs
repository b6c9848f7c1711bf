//! The executor: the one process of an owner's that holds the keys that are used by calls.
//!
//! Spry passes it open key files, and gets back a stand-in for each. From then on Spry passes it requests to
//! sign, whose bytes a hostile peer may have chosen. It has no other input, no way to open anything, and no
//! state but its keys. Who may ask, how often, and what is logged are Spry's business.

mod key;
mod padding;
mod sandbox;

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;

use wire::frame;
use wire::keys::job::Kind;
use wire::keys::{Held, Job, MAGIC, Marker, Outcome, Request, StandIn};
use zeroize::Zeroizing;

use self::key::Key;
pub use self::sandbox::confine;

/// Why a job is refused, and the remedy. No message holds a byte of a key, or of a request.
#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    File(#[from] keyfile::Error),
    #[error("it must be a regular file of up to 1 MiB; check the path")]
    Unreadable,
    #[error("`sign` does not cover {0} keys; use an RSA, ECDSA, Ed25519 or Ed448 key")]
    Algorithm(String),
    #[error("the key makes no signatures of that scheme; check which algorithm the program asks for")]
    Scheme,
    #[error(
        "the input is not a digest, nor a digest with a signature's padding, and signing it could decrypt \
         a message; sign a digest of up to {0} bytes, with PKCS #1 v1.5 or PSS"
    )]
    NotDigest(usize),
    #[error("the input is over 1 MiB; sign a digest of it")]
    TooLong,
    #[error("the owner's OpenSSL refused it ({0}); check the key, the hash and the salt's length")]
    Library(String),
}

/// Only the reason is kept, which is one of the library's fixed strings.
impl From<openssl::error::ErrorStack> for Error {
    fn from(stack: openssl::error::ErrorStack) -> Self {
        Self::Library(stack.errors().first().and_then(|error| error.reason()).unwrap_or("no reason").into())
    }
}

#[derive(Default)]
pub struct Executor {
    /// By fingerprint.
    keys: HashMap<Vec<u8>, Key>,
    /// For the next key file.
    password: Option<OwnedFd>,
}

/// Does the jobs that come on a socket, until it closes.
pub fn serve(socket: BorrowedFd) -> io::Result<()> {
    let mut executor = Executor::default();
    loop {
        match frame::receive(socket) {
            Ok((job, file)) => frame::send(socket, &executor.perform(job, file), None)?,
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(()),
            Err(error) => return Err(error),
        }
    }
}

impl Executor {
    pub fn perform(&mut self, job: Job, file: Option<OwnedFd>) -> Outcome {
        let outcome = match job.kind {
            Some(Kind::Load(salt)) => self.load(file, &salt),
            Some(Kind::Mask(_)) => read(file).map(|text| outcome(keyfile::mask_passwords(&text))),
            Some(Kind::Perform(request)) => self.sign(&request),
            Some(Kind::Password(_)) => {
                self.password = file;
                Ok(Outcome::default())
            }
            Some(Kind::Keep(keep)) => {
                let kept = std::collections::HashSet::<_>::from_iter(keep.fingerprints);
                self.keys.retain(|fingerprint, _| kept.contains(fingerprint));
                Ok(Outcome::default())
            }
            None => Err(Error::Scheme),
        };
        outcome.unwrap_or_else(|error| Outcome { refusal: error.to_string(), ..Outcome::default() })
    }

    fn load(&mut self, file: Option<OwnedFd>, salt: &[u8]) -> Result<Outcome, Error> {
        let passwords = self.password.take().map(|file| read(Some(file))).transpose()?;
        let (mut loaded, mut held) = (Vec::new(), Vec::new());
        let mark = |private| {
            let key = Key::new(private)?;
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
        let stand_in = keyfile::stand_in(&read(file)?, passwords.as_ref().map(|text| &text[..]), mark)?;
        self.keys.extend(loaded);
        Ok(Outcome { keys: held, ..outcome(stand_in) })
    }

    fn sign(&mut self, request: &Request) -> Result<Outcome, Error> {
        Ok(match self.keys.get_mut(&request.fingerprint) {
            Some(key) => Outcome { data: key.sign(request)?, ..Outcome::default() },
            None => Outcome { unknown: true, ..Outcome::default() },
        })
    }
}

/// It is odd, as a prime is.
fn marker(salt: &[u8], fingerprint: &[u8]) -> Marker {
    let mut marker = Marker::default();
    let (magic, random) = marker.split_at_mut(MAGIC.len());
    magic.copy_from_slice(&MAGIC);
    random.copy_from_slice(&openssl::sha::sha256(&[salt, fingerprint].concat())[..random.len()]);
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
