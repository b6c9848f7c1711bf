//! Bindings: what a library's functions do with a stand-in. With any other key they run as usual.
//!
//! A binding has a *key*, which says whether it applies; an *effect*, which may yield some bytes, such as a
//! signature; an *answer*, which says how the function gives those to its caller; and a way to *fail*.

mod answer;
mod hash;
mod parse;

use serde::{Deserialize, Serialize};

pub use self::answer::{Answer, Fails, First, Number};
pub use self::hash::{Hash, SHA256, digest_size};
use crate::{Expr, Offer, Operation, Region};

/// One library's bindings. A library that has none is one that Spin can name, but not serve.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Library {
    /// As its users know it.
    pub name: String,
    /// A glob on the object's file name, for a library that has no symbols to be known by.
    pub object: Option<String>,
    /// Functions that the object must define. They tell the library from others that use the same names.
    pub defines: Vec<String>,
    pub convention: Convention,
    pub tables: Vec<Table>,
    /// Functions that go through a file for certificates, and keep nothing of a key that they pass over.
    pub scans: Vec<String>,
    /// Functions that read a key's file only to load the key. What they read needs no tripwire.
    pub loads: Vec<String>,
    /// It is a language's own, and all programs in that language use it. A process that has it, and no library with
    /// bindings, may read no stand-in.
    pub bars: bool,
    /// Its processes pass private keys among themselves, to a library with bindings. They set no tripwire on them.
    pub carries: bool,
    /// What `spin doctor` says that it serves.
    pub serves: Vec<Operation>,
    pub functions: Vec<Binding>,
}

/// Which registers carry arguments and results.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Convention {
    #[default]
    C,
    Go,
}

/// Names for functions that have no symbol, from a table of methods in the object's data. Unlike their code, that
/// is the same in every build of one source.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Table {
    /// A record starts with pointers to these strings.
    pub strings: Vec<String>,
    /// The offset in that record of a pointer to the table.
    pub pointer: u64,
    /// Each function's name, and its offset in the table.
    pub functions: Vec<(String, u64)>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Binding {
    pub symbols: Vec<String>,
    /// The function is watched once the process has a stand-in of one of these kinds. Empty for any private key.
    pub keys: Vec<String>,
    /// If not empty, the binding applies only in a process that has one of these functions.
    pub with: Vec<String>,
    /// It does not apply in a process that has one of these.
    pub without: Vec<String>,
    /// Where the call has a secret. The binding applies if that is a stand-in's.
    pub key: Option<Region>,
    pub when: Option<Expr>,
    pub effect: Effect,
    pub answer: Answer,
    pub fails: Fails,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Effect {
    /// The library is starting to parse what may be a key's file. What has the tripwire by now is the program's own,
    /// and keeps it.
    Parses,
    /// The library is loading the key, so the tripwire is lifted.
    Takes,
    /// The library is about to hand the key out, so the tripwire is set again.
    Gives,
    /// The function is about to copy bytes that have the tripwire, so the block that it allocates gets pages of its own.
    Isolates,
    /// Yields the real public key, where the library would derive one from the stand-in.
    Public,
    /// Yields nothing. The answer is one that holds for the real key, such as that it is valid.
    #[default]
    Answers,
    /// The function fails. This says what it would have done, such as "agree on a key".
    Refuse(String),
    /// PSS padding is left to the owner. Yields a request, for the `rsa-padded` signing that follows.
    Pads(Box<KeyUse>),
    /// Yields what the owner makes of the input: a signature or a plaintext.
    Perform(Box<KeyUse>),
    Hmac(Box<Hmac>),
    /// The owner runs its own copy of the function.
    Offered(Box<Offer>),
}

/// One operation with a private key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyUse {
    pub scheme: Scheme,
    pub input: Region,
    /// What bounds the result's size. For RSA the modulus and for ECDSA the order, both little-endian. For EdDSA
    /// the public key. The process's own copy decides, so no owner can overrun the output.
    pub bound: Option<Region>,
    pub hash: Option<Hash>,
    /// MGF1's, where it is not `hash`.
    pub mask_hash: Option<Hash>,
    pub salt: Option<Expr>,
    pub label: Option<Region>,
    /// The input and the result are little-endian numbers, of one size.
    pub words: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scheme {
    RsaPkcs1,
    RsaPss,
    RsaPadded,
    RsaOaep,
    /// The result is in DER, unless the answer has `numbers`.
    Ecdsa,
    Eddsa,
}

/// One step of an HMAC that a program computes in pieces.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hmac {
    pub step: Step,
    pub context: Context,
}

/// How the steps of one HMAC are told from those of another.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Context {
    /// By the address of the library's state, which lasts until an `end`.
    Address(Expr),
    /// No step marks the end of an object that is garbage collected. So `start` yields a *ticket*, for the library to
    /// use as the key, and this is where the library keeps its inner padded key.
    Ticket(Expr),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Step {
    /// With the binding's `key`. In a SCRAM client, `scram` is where the server's signature is to be found.
    Start {
        scram: Option<Region>,
        rounds: Option<Rounds>,
    },
    /// With the same key as before.
    Restart,
    /// The context is a plain hash's, and these bytes may be part of a padded key.
    Pad(Region),
    Append(Region),
    /// Yields the HMAC.
    Finish(Hash),
    /// From this other context.
    Copy(Expr),
    End,
}

/// How to spare a SCRAM client the thousands of rounds of PBKDF2, which the owner makes. The second round's `start`
/// fails, which ends the loop, and the function that has the loop is made to return success.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rounds {
    /// Which caller has the loop: 1 for the nearest.
    pub caller: usize,
    /// What it is to return.
    pub returns: Expr,
}

impl Library {
    pub fn matches_object(&self, file_name: &str) -> bool {
        self.object.as_ref().is_none_or(|glob| crate::matches(glob, file_name))
    }

    /// Whether its bindings are all for speed, as the C library's are. It is then no cryptographic library.
    pub fn only_copies(&self) -> bool {
        !self.functions.is_empty() && self.functions.iter().all(|it| it.effect == Effect::Isolates)
    }

    /// Every function that it names, and whose address is needed.
    pub fn symbols(&self) -> impl Iterator<Item = &String> {
        let bound = self
            .functions
            .iter()
            .flat_map(|it| it.symbols.iter().chain(&it.with).chain(&it.without).chain(it.helpers()));
        self.defines.iter().chain(&self.scans).chain(&self.loads).chain(bound)
    }
}

impl Binding {
    /// The functions that it may call in order to answer, or to fail.
    pub fn helpers(&self) -> impl Iterator<Item = &String> {
        let failure = if let Fails::With { answer, .. } = &self.fails { Some(&**answer) } else { None };
        [&self.answer].into_iter().chain(failure).flat_map(|it| &it.first).flat_map(|first| &first.call)
    }
}
