//! A coarser reading of a row, for a caller that asks only how far a call can reach.

use crate::table;
use crate::usage::{Arg, Usage};

/// The most that one argument lets the kernel touch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    Nothing,
    Descriptor,
    /// Nothing, but the table refuses the call if any of these bits is set.
    Without(u32),
    Bytes(u16),
    /// The argument that counts the elements, and the size of one.
    Array(u8, u16),
    /// An array of `iovec`, followed by its length, and all of their buffers.
    Vector,
    /// Nothing if it is null. Otherwise only [`describe`](crate::describe) can tell.
    Unknown,
}

/// `None` for a call that is refused, has opcodes, or has an irregular argument that is no pointer.
pub fn outline(number: u64) -> Option<Vec<Reach>> {
    let Usage::Takes { args, .. } = table::row(number)?.usage else { return None };
    args.iter().zip(0..).map(|(&argument, index)| reach(argument, index)).collect()
}

fn reach(argument: Arg, index: u8) -> Option<Reach> {
    Some(match argument {
        Arg::Unused | Arg::Short | Arg::Int | Arg::Long => Reach::Nothing,
        Arg::Fd => Reach::Descriptor,
        Arg::Without(bits, _) => Reach::Without(bits),
        Arg::Flags(known) => Reach::Without(!known),
        Arg::In(size) | Arg::Out(size) | Arg::OutIfAny(size) | Arg::MayOut(size) | Arg::InOut(size) => {
            Reach::Bytes(size.try_into().ok()?)
        }
        Arg::Reads(count, unit) | Arg::Fills(count, unit) | Arg::MayFill(count, unit) => {
            Reach::Array(count.try_into().ok()?, unit.try_into().ok()?)
        }
        Arg::Buffer(_) => Reach::Array(index + 1, 1),
        Arg::Vector(_) => Reach::Vector,
        Arg::Text | Arg::Fields(_) | Arg::With(_) => Reach::Unknown,
        Arg::Dir | Arg::Path(_) | Arg::Resized | Arg::IntWith(_) => return None,
    })
}
