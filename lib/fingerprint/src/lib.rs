//! Finds copies of a secret that cannot be known by its looks, as a private key can.
//!
//! `pieces` chooses the parts of a secret file that would give a copy away. A [`Fingerprint`] has only their hashes, and an
//! [`Index`] looks for those of many files in one pass. A hash lets its holder test guesses, so none may be stored
//! in the clear. Wiping what is freed is left to the allocator, as Spry's does.

#![forbid(unsafe_code)]

mod encodings;
mod index;
pub mod passwords;
mod pieces;
mod print;
mod rarity;

pub use self::encodings::decoded;
pub use self::index::Index;
pub use self::pieces::is_binary;
pub use self::print::{Fingerprint, START};
