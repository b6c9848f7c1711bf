//! Arguments that the table's vocabulary cannot express, by subject.
//!
//! Each public function is a [`Describer`](crate::usage::Describer): it gets the index of its argument.

pub mod files;
pub mod sockets;
pub mod tasks;
pub mod vectors;
pub mod waiting;
