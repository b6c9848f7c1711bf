//! Function summaries: what is known about a library, as data.
//!
//! A summary overrides the instruction-level rules at a function's boundary. Those under `policies/` are
//! built in; a policy may name more.

#![forbid(unsafe_code)]

pub mod binding;
mod expr;
mod locator;
mod offer;
mod operation;
mod parse;
mod suspension;
mod values;

use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

pub use expr::{Expr, Machine, Name, Operator, Width};
pub use locator::Locator;
pub use offer::{Argument, Numbers, Offer};
pub use operation::{ByCall, Operation};
pub use suspension::Suspension;
pub use yaml::Error;

/// The name and text of each built-in summary.
const SHIPPED: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/shipped.rs"));

/// What `keys` may list.
pub const KEY_ALGORITHMS: [&str; 7] = ["rsa", "rsa-pss", "ec", "brainpool", "ed25519", "ed448", "sm2"];

/// What a binding's `keys` calls a secret that is no private key, such as a password.
pub const CREDENTIAL: &str = "credential";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    pub name: String,
    /// Why this is safe, given that the peer knows every public byte.
    pub why: String,
    /// Applies to every secret without being listed. Such a summary releases nothing.
    pub always: bool,
    /// It is `always`, and keeps labels exact, so it applies to a stand-in's tripwire too.
    pub stand_ins: bool,
    /// `None` if only a process visit can serve it.
    pub by_call: Option<ByCall>,
    pub bindings: Vec<binding::Library>,
    /// Functions that the owner runs, for a secret that lists this summary.
    pub offers: Vec<Offer>,
    pub suspends: Option<Suspension>,
    /// The key algorithms for which the release is safe. Empty if it does not depend on one.
    pub keys: Vec<String>,
    pub functions: Vec<Function>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Function {
    /// A glob on the object's file name; `None` is any object.
    pub object: Option<String>,
    pub symbols: Vec<String>,
    /// Functions that the object must define too. They tell its library from others that use the same names.
    pub defines: Vec<String>,
    /// Where it is, if the object is stripped. Its one symbol is then just a name for it.
    pub locator: Option<Locator>,
    /// If not empty, the summary applies only while one of these functions is open.
    pub within: Vec<String>,
    /// Whether the call succeeded.
    pub when: Option<Expr>,
    /// Outputs that lose the label of each secret that lists this summary.
    pub release: Vec<Target>,
    /// A secret is released only if the call left its label on every byte of this.
    pub labelled: Option<Region>,
    /// Lengths made public on return.
    pub public: Vec<Target>,
    /// Positions, lengths and kinds made public on entry.
    pub public_input: Vec<Input>,
    /// Until it returns, control flow may depend on the secrets that list this summary. Implied by `derives`.
    pub branches: bool,
    /// Unlabelled where it matches a key's public skeleton or a derived public value.
    pub skeleton: Vec<Target>,
    pub derives: Option<Derives>,
    pub withhold: Option<Withhold>,
    /// If the input holds a secret that no open call could release, the function fails.
    pub refuse: Option<Refusal>,
    /// If the input has a peer's bytes the process moves there on entry, and if it cannot, the function fails.
    pub fails: Option<Refusal>,
    /// A block that is erased on entry.
    pub frees: Option<Region>,
    /// Erase dead stack, scratch registers and freed blocks. Implied by `release`, `branches`, `resident`, `derives` and `withhold`.
    pub scrub: bool,
    /// The symbol is an IFUNC, and tracked mode runs this byte-exact routine in its place.
    pub exact: Option<String>,
    /// It abandons the calls that are open, as `longjmp` does.
    pub unwinds: bool,
    /// It goes to another stack, from which the thread may come back to those calls, as `swapcontext` does.
    pub switches: bool,
    /// It records a place in those calls that a later jump may come back to, as `setjmp` does.
    pub saves: bool,
    /// An address at which the thread is about to go on, perhaps outside those calls.
    pub lands_at: Option<Expr>,
    /// What it allocates will hold secrets for long, and gets pages of its own.
    pub isolates: bool,
    /// It is `malloc`, and this function of the same object is its `memalign`.
    pub aligned: Option<String>,
    /// Whether what it allocates comes from the summary's resident heap. `None` leaves that to its caller.
    pub resident: Option<bool>,
    /// Whether it can wait until the process is next with that heap. After a call of one that cannot, none does.
    pub postpone: Option<bool>,
    /// Each of its symbols is the [`Allocator`] function of that name.
    pub allocator: bool,
}

/// The functions that a resident heap stands in for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum Allocator {
    Malloc,
    Calloc,
    Realloc,
    #[strum(serialize = "memalign", serialize = "aligned_alloc")]
    Memalign,
    PosixMemalign,
    Free,
    #[strum(serialize = "malloc_usable_size")]
    UsableSize,
}

impl Allocator {
    pub fn arity(self) -> usize {
        match self {
            Self::Malloc | Self::Free | Self::UsableSize => 1,
            Self::Calloc | Self::Realloc | Self::Memalign => 2,
            Self::PosixMemalign => 3,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Target {
    /// So many bytes of `rax`. A function leaves in the others whatever was there.
    Return(u64),
    Memory(Region),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Input {
    Argument(usize),
    /// The status flags that a located instruction branches on.
    Flags,
    Memory(Region),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Region {
    pub at: Expr,
    pub size: Expr,
}

/// The function copies by branching, so on return `output` gets the labels that `input` had on entry.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Derives {
    pub output: Region,
    pub input: Region,
}

/// If `output` is still labelled on return, it is erased and the call returns `result`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Withhold {
    pub output: Vec<Target>,
    /// `return` in YAML.
    pub result: i64,
}

/// For want of `input`, the function returns `result` without running.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refusal {
    pub input: Region,
    /// `return` in YAML.
    pub result: i64,
}

impl Summary {
    /// Every function that its entries and its bindings name.
    pub fn symbols(&self) -> impl Iterator<Item = &String> {
        let entries =
            self.functions.iter().flat_map(|it| it.symbols.iter().chain(&it.aligned).chain(&it.defines));
        entries.chain(self.bindings.iter().flat_map(binding::Library::symbols))
    }

    /// Reads a summary from text. Messages call it `file`.
    pub fn parse(name: &str, file: &str, text: &str) -> Result<Self, Error> {
        parse::summary(name, &yaml::parse(file, text)?)
    }

    /// Whether it is a user's own, and not built in.
    pub fn is_users(&self) -> bool {
        SHIPPED.iter().all(|(name, _)| *name != self.name)
    }

    pub fn has_heap(&self) -> bool {
        self.functions.iter().any(|function| function.resident == Some(true))
    }

    /// Every built-in summary.
    pub fn shipped() -> Result<Vec<Self>, Error> {
        SHIPPED.iter().map(|(name, text)| Self::parse(name, &format!("policies/{name}.yaml"), text)).collect()
    }
}

/// Most globs are plain names, and each is tried on every object that a program loads.
fn matches(glob: &str, file_name: &str) -> bool {
    let fixed = glob.split(['*', '?']).next().unwrap_or_default();
    glob == file_name || file_name.starts_with(fixed) && WildMatch::new(glob).matches(file_name)
}

impl Function {
    pub fn acts_on_return(&self) -> bool {
        self.scrub
            || self.isolates
            || self.exact.is_some()
            || !self.public.is_empty()
            || !self.skeleton.is_empty()
    }

    /// Whether it lets control flow depend on a secret, for a whole call or at one instruction.
    pub fn allows_branches(&self) -> bool {
        self.branches || self.public_input.contains(&Input::Flags)
    }

    /// Whether all that it does is to allow one conditional jump. Nothing need look at it until that jump is stopped.
    pub fn is_one_branch(&self) -> bool {
        matches!(self.locator, Some(Locator::BranchTo(_) | Locator::Uses { branch_after: Some(_), .. }))
            && self.public_input == [Input::Flags]
            && !(self.needs_breakpoint() || self.protects() || self.acts_on_return())
    }

    /// Whether a secret is less safe if it is not applied. One that releases would then release nothing.
    pub fn protects(&self) -> bool {
        self.release.is_empty() && (self.scrub || self.refuse.is_some() || self.frees.is_some())
    }

    /// Whether its entry must be seen even when the thread runs natively. Inside another summarised
    /// function the thread is tracked already, and a breakpoint in `free` would cost every program dearly.
    pub fn needs_breakpoint(&self) -> bool {
        // A thread whose flags are labelled is tracked already too.
        let publishes = self.public_input.iter().any(|input| *input != Input::Flags);
        let acts_on_entry = self.refuse.is_some() || self.fails.is_some() || publishes;
        self.within.is_empty() && (self.acts_on_return() || acts_on_entry)
    }

    pub fn matches_object(&self, file_name: &str) -> bool {
        self.object.as_ref().is_none_or(|glob| matches(glob, file_name))
    }
}
