//! Credentials: secrets that have no public part, such as a password or an HMAC key.
//!
//! [`find`] says where a file has them. The owner replaces each with its [`mask()`], which shows only its length and
//! its alphabet, and home [`fill`]s that with random digits to make the stand-in. A program may trim or decode what
//! it reads, so a call says how the key was [`spell`]ed.

#![forbid(unsafe_code)]

mod error;
mod file;
mod mask;
mod spelling;

pub use error::Error;
pub use file::{Found, Value, find};
pub use mask::{LONGEST, fill, is_mask, is_telling, mask};
pub use spelling::{spell, split_margins};
