//! The vocabulary of the table.

use crate::Refusal;
use crate::call::Call;

/// A system call, or one opcode of a call.
pub struct Row {
    pub number: u32,
    pub name: &'static str,
    pub usage: Usage,
}

pub enum Usage {
    Takes { args: &'static [Arg], blocks: bool },
    By(&'static Opcodes),
    Refused(Refusal),
}

/// Rows chosen by the bits `mask` of the `int` argument at `index`.
pub struct Opcodes {
    pub index: usize,
    pub mask: u32,
    pub rows: &'static [Row],
    /// The kernel's own answer to an opcode that it does not know.
    pub unknown: i32,
}

/// Describes an irregular argument, given its index.
pub type Describer = fn(&mut Call, usize);

/// One argument. A `usize` is the index of another argument; a `u64` is a size in bytes.
/// A null pointer stands for no memory.
#[derive(Clone, Copy)]
pub enum Arg {
    Unused,
    Short,
    Int,
    /// A full register: a `long`, or an address whose memory the call leaves alone.
    Long,
    Fd,
    /// The directory of the path that comes next.
    Dir,
    Path(Follow),
    /// A string that is not resolved as a path.
    Text,
    /// `int` flags, refused if any of these bits is set.
    Without(u32, &'static Refusal),
    /// `int` flags, refused if any bit but these is set.
    Flags(u32),
    In(u64),
    /// A structure of which only these (offset, size) fields are read.
    Fields(&'static [(u64, u64)]),
    /// Wholly overwritten on success.
    Out(u64),
    /// Wholly overwritten if the result is above zero.
    OutIfAny(u64),
    /// Perhaps written, perhaps in part.
    MayOut(u64),
    InOut(u64),
    /// An array that is read: the argument that counts it, and the size of an element.
    Reads(usize, u64),
    /// An array of which the result counts the elements overwritten.
    Fills(usize, u64),
    /// An array that is perhaps written.
    MayFill(usize, u64),
    /// A buffer whose size the next argument points to, before and after the call.
    Resized,
    /// A pointer that a function describes.
    With(Describer),
    /// The same, if it is a buffer whose size follows.
    Buffer(Describer),
    /// The same, if it is an array of `iovec` whose length follows.
    Vector(Describer),
    /// An `int` that a function describes.
    IntWith(Describer),
}

impl Arg {
    pub fn is_pointer(self) -> bool {
        self.width() == 8 && !matches!(self, Self::Long)
    }

    pub fn width(self) -> u8 {
        match self {
            Self::Unused => 0,
            Self::Short => 2,
            Self::Int | Self::Fd | Self::Dir | Self::Without(..) | Self::Flags(_) | Self::IntWith(_) => 4,
            _ => 8,
        }
    }
}

/// Whether a path's last link is followed.
#[derive(Clone, Copy)]
pub enum Follow {
    Yes,
    No,
    /// Unless this argument has this bit.
    Unless(usize, u32),
    /// Unless this argument has `AT_SYMLINK_NOFOLLOW`. It may also have `AT_EMPTY_PATH`.
    At(usize),
    /// Only if this argument has `AT_SYMLINK_FOLLOW`. It may also have `AT_EMPTY_PATH`.
    AtIfAsked(usize),
}

/// Rows, each `NUMBER name, ... => USAGE;`, where the usage is `takes(arguments)`,
/// `waits(arguments)` for a call that may block, `by(opcodes)` or `refuse(refusal)`.
macro_rules! rows {
    (@takes($($arg:expr),*)) => { $crate::usage::Usage::Takes { args: &[$($arg),*], blocks: false } };
    (@waits($($arg:expr),*)) => { $crate::usage::Usage::Takes { args: &[$($arg),*], blocks: true } };
    (@by($opcodes:expr)) => { $crate::usage::Usage::By(&$opcodes) };
    (@refuse($refusal:expr)) => { $crate::usage::Usage::Refused($refusal) };
    ($($($number:literal $name:ident),+ => $kind:ident $detail:tt;)*) => {
        &[$($($crate::usage::Row { number: $number, name: stringify!($name), usage: rows!(@$kind $detail) },)+)*]
    };
}
pub(crate) use rows;
