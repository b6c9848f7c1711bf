//! The subcommands that do their work and exit.

pub mod attest;
pub mod audit;
pub mod digest;
pub mod doctor;
pub mod pairing;
pub mod sign;
