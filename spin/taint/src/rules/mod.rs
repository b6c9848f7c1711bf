//! What an instruction does to labels.
//!
//! A [`Propagation`] is a list of [`Flow`]s over one small space of bytes: the flat register file, followed by a
//! *window* for each memory operand. Every flow reads the labels from before the instruction. A byte that
//! flows reach gets the union of what they bring, and any other byte keeps its label.
//!
//! An instruction's [`class`] picks its rule. Most get the default that [`builder`] derives from iced's
//! operand information. [`refined`] has the exceptions, and [`shuffle`] asks the CPU where bytes go. The
//! few rules that depend on values, in [`by_value`], are made afresh for each execution.

mod builder;
pub mod by_value;
mod class;
mod refined;
pub mod shuffle;

use crate::labels::shapes::Slots;
use crate::regs;
use iced_x86::{Register, UsedMemory};
use std::ops::Range;

pub use builder::Builder;
pub use class::{Control, Special, is_conditional_on_count, undefined_flags};

/// The size of the space: the registers, and room for the largest windows.
pub const SPACE: usize = regs::BYTES + 4096;

/// Consecutive bytes of the space.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Span {
    start: u16,
    length: u16,
}

impl Span {
    pub const NONE: Self = Self { start: 0, length: 0 };

    pub const fn new(start: usize, length: usize) -> Self {
        Self { start: start as u16, length: length as u16 }
    }

    pub const fn of_places(places: Range<u64>) -> Self {
        let offsets = regs::offsets(places);
        Self::new(offsets.start, offsets.end - offsets.start)
    }

    /// Empty for a register that has no place of its own, such as `rip`, `fs` or `st0`.
    pub fn of(register: Register) -> Self {
        let number = || register.full_register().number();
        let whole = match register {
            Register::AH | Register::CH | Register::DH | Register::BH => {
                return Self::of_places(regs::gpr(number())).part(1, 1);
            }
            _ if register.is_gpr() => regs::gpr(number()),
            _ if register.is_vector_register() => regs::vector(number()),
            _ if register.is_k() => regs::mask(number()),
            _ => return Self::NONE,
        };
        Self::of_places(whole).first(register.size())
    }

    pub fn len(self) -> usize {
        self.length.into()
    }

    pub fn is_empty(self) -> bool {
        self.length == 0
    }

    pub fn range(self) -> Range<usize> {
        self.start.into()..usize::from(self.start + self.length)
    }

    /// Up to `length` bytes, from `offset`.
    pub fn part(self, offset: usize, length: usize) -> Self {
        let offset = offset.min(self.len());
        Self::new(self.range().start + offset, length.min(self.len() - offset))
    }

    pub fn first(self, length: usize) -> Self {
        self.part(0, length)
    }

    pub fn after(self, offset: usize) -> Self {
        self.part(offset, usize::MAX)
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.range().start.max(other.range().start) < self.range().end.min(other.range().end)
    }

    /// Its places, if it is in the register file.
    pub fn register_places(self) -> Option<Range<u64>> {
        let start = regs::ALL.start + u64::from(self.start);
        (start < regs::ALL.end).then(|| start..start + u64::from(self.length))
    }
}

/// Which source bytes each destination byte depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum How {
    /// It is the matching byte, unchanged. This alone can carry a foreign byte.
    Copy,
    /// Those of the matching lane, of this many bytes.
    Lanes(u8),
    /// The matching byte and all below it. Assumes that every carry reaches the top.
    Upward,
    /// All of them. With an empty source, the destination becomes public.
    All,
    /// The matching byte, which the CPU may or may not keep. No program may rely on it, so a foreign byte
    /// is not waited for: its hole is as good a value as any.
    Undefined,
}

#[derive(Clone, Copy, Debug)]
pub struct Flow {
    pub to: Span,
    pub from: Span,
    pub how: How,
}

/// A memory operand.
#[derive(Clone, Copy, Debug)]
pub struct Access {
    /// Its address, in terms of the registers before the instruction.
    pub operand: UsedMemory,
    pub window: Span,
    /// What decides which bytes it touches: base, index and mask. Their label spreads to a loaded value,
    /// and forbids a store.
    pub steering: [Span; 3],
    /// Whether the old labels of the window matter.
    pub loads: bool,
    pub stores: bool,
}

/// What an operand is compared with.
#[derive(Clone, Copy, Debug)]
pub enum Comparand {
    /// The lowest byte of an immediate.
    Constant(u8),
    /// The lowest byte of another operand.
    Byte(Span),
    /// The -1 of C's `EOF`.
    AllOnes,
}

#[derive(Clone, Debug, Default)]
pub struct Propagation {
    pub flows: Vec<Flow>,
    pub accesses: Vec<Access>,
    /// What decides a branch, or whether a division faults. It labels nothing, so it must not be foreign, and
    /// may be labelled only where that is allowed.
    pub branches_on: Vec<Span>,
    /// The zero flag is clear if these two differ.
    pub compares: Option<(Span, Comparand)>,
    /// The slots whose old shape matters, including those that are partly overwritten.
    pub reads: Slots,
    pub writes: Slots,
    /// The general registers that the instruction uses in any way, one bit each.
    pub gprs: u16,
    /// Those whose values it may change.
    pub assigns: u16,
    /// Whether it needs the registers that `xsave` holds.
    pub vectors: bool,
    /// What more than applying this rule it takes to run the instruction.
    pub special: Option<Special>,
}

impl Propagation {
    /// Everything whose label or value may affect the outcome.
    pub fn inputs(&self) -> impl Iterator<Item = Span> {
        let sources = self.flows.iter().filter(|flow| flow.how != How::Undefined).map(|flow| flow.from);
        let steering = self.accesses.iter().flat_map(|access| access.steering);
        sources.chain(steering).chain(self.branches_on.iter().copied()).filter(|span| !span.is_empty())
    }
}
