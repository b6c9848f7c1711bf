//! Evaluating a binding's expressions.
//!
//! The tripwire hides nothing, so a value may have that label. Any other label leaves an expression with no value.

use std::ops::Range;

use summary::binding::Convention;
use summary::{Machine, Name, Region};
use taint::regs::{self, R8, R9, R10, R11, RAX, RBX, RCX, RDI, RDX, RSI};

use crate::guest::Task;
use crate::guest::stand_ins::Epilogue;
use crate::guest::task::ARGUMENTS;
use crate::platform::sys::extent;

/// Go's registers for arguments and for results, from its `abi-internal.md`.
const GO: [usize; 9] = [RAX, RBX, RCX, RDI, RSI, R8, R9, R10, R11];

pub const SECRET_INPUT: &str = "its input is labelled, and the secret's owner would see it; pass only what is public, or release it first";
pub const UNFIT: &str = "its arguments do not fit the summary's binding; check the library's version";
pub const TOO_LONG: &str = "its input is over 1 MiB; pass a digest of it";

pub fn argument_registers(convention: Convention) -> &'static [usize] {
    if convention == Convention::Go { &GO } else { &ARGUMENTS }
}

pub fn result_registers(convention: Convention) -> &'static [usize] {
    if convention == Convention::Go { &GO } else { &[RAX, RDX] }
}

pub struct Operands<'a> {
    task: &'a Task,
    /// Once there is a result to answer with.
    epilogue: Option<&'a Epilogue>,
    /// The registers are no longer those of the function's entry.
    has_returned: bool,
}

impl<'a> Operands<'a> {
    /// At a function's entry.
    pub fn new(task: &'a Task) -> Self {
        Self { task, epilogue: None, has_returned: false }
    }

    pub fn answering(task: &'a Task, epilogue: &'a Epilogue, has_returned: bool) -> Self {
        Self { task, epilogue: Some(epilogue), has_returned }
    }

    fn register(&self, register: usize) -> Option<u64> {
        (!self.task.process.has_secret(&regs::gpr(register))).then(|| self.task.cpu.gpr[register])
    }

    fn on_entry(&self, register: usize) -> Option<u64> {
        self.epilogue.map_or_else(|| self.register(register), |epilogue| Some(epilogue.entry[register]))
    }

    /// The general registers, with zero for each that holds a secret.
    pub fn registers(&self) -> [u64; 16] {
        std::array::from_fn(|register| self.register(register).unwrap_or(0))
    }

    /// It must be mapped, which also bounds a size that is nonsense. An empty one may be anywhere.
    pub fn region(&mut self, Region { at, size }: &Region) -> Option<Range<u64>> {
        match size.eval(self)? {
            0 => Some(0..0),
            size => Some(extent(at.eval(self)?, size))
                .filter(|places| self.task.process.memory.mappings.covers(places)),
        }
    }

    pub fn bytes(&self, places: &Range<u64>) -> Option<Vec<u8>> {
        if places.is_empty() {
            return Some(Vec::new());
        }
        (!self.task.process.has_secret(places)).then(|| self.task.process.memory.bytes(places).ok())?
    }

    /// The bytes of a region, unless there are more than `most`.
    pub fn read(&mut self, region: &Region, most: usize) -> Option<Vec<u8>> {
        let places = self.region(region).filter(|places| places.end - places.start <= most as u64)?;
        self.bytes(&places)
    }

    /// Bytes for an owner to see, which may have no label at all.
    pub fn input(&mut self, region: &Region) -> Result<Vec<u8>, &'static str> {
        let places = self.region(region).ok_or(UNFIT)?;
        if places.end - places.start > wire::keys::LONGEST_INPUT as u64 {
            return Err(TOO_LONG);
        }
        if !self.task.process.memory.is_public(&places) {
            return Err(SECRET_INPUT);
        }
        self.bytes(&places).ok_or(UNFIT)
    }

    /// A little-endian number, as big-endian bytes with no leading zero.
    pub fn number(&mut self, region: &Region) -> Option<Vec<u8>> {
        let places = self.region(region)?;
        Some(self.bytes(&places)?.into_iter().rev().skip_while(|&byte| byte == 0).collect())
    }
}

impl Machine for Operands<'_> {
    fn argument(&mut self, position: usize) -> Option<u64> {
        self.on_entry(*ARGUMENTS.get(position)?)
    }

    fn result(&mut self) -> Option<u64> {
        self.register(RAX).filter(|_| self.has_returned)
    }

    fn stack_pointer(&mut self) -> Option<u64> {
        Some(self.task.sp() - 8 * u64::from(self.has_returned))
    }

    fn named(&mut self, name: Name) -> Option<u64> {
        match name {
            Name::Go(position) => self.on_entry(*GO.get(position)?),
            Name::SecondResult if !self.has_returned => None,
            Name::SecondResult => self.register(result_registers(self.epilogue?.site.convention)[1]),
            Name::Reply => self.epilogue?.reply,
            Name::Length => Some(self.epilogue?.result.len() as u64),
        }
    }

    /// A binding tries a structure's layout on keys of every kind, so wild addresses are routine.
    fn load(&mut self, address: u64, size: usize) -> Option<u64> {
        let (places, memory, mut bytes) = (extent(address, size as u64), &self.task.process.memory, [0; 8]);
        let is_there = memory.mappings.covers(&places) && !self.task.process.has_secret(&places);
        (is_there && memory.read(address, &mut bytes[..size]).is_ok()).then(|| u64::from_le_bytes(bytes))
    }
}
