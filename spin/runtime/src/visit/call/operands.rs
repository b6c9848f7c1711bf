//! Evaluating a binding's expressions at a function's entry.
//!
//! The tripwire hides nothing, so a value may have that label. Any other label leaves an expression with no value.

use std::ops::Range;

use summary::{Machine, Region};
use taint::regs;

use crate::guest::Task;
use crate::guest::task::ARGUMENTS;
use crate::platform::sys::extent;

pub struct Operands<'a>(&'a Task);

impl<'a> Operands<'a> {
    pub fn new(task: &'a Task) -> Self {
        Self(task)
    }

    fn is_readable(&self, places: Range<u64>) -> bool {
        self.0.process.secrets.has_no_secret(self.0.process.memory.labels().union(places))
    }

    /// It must be mapped, which also bounds a size that is nonsense. An empty one may be anywhere.
    pub fn region(&mut self, Region { at, size }: &Region) -> Option<Range<u64>> {
        match (at.eval(self)?, size.eval(self)?) {
            (_, 0) => Some(0..0),
            (at, size) => {
                Some(extent(at, size)).filter(|places| self.0.process.memory.mappings.covers(places))
            }
        }
    }

    pub fn bytes(&self, places: &Range<u64>) -> Option<Vec<u8>> {
        if places.is_empty() {
            return Some(Vec::new());
        }
        self.is_readable(places.clone()).then(|| self.0.process.memory.bytes(places).ok())?
    }

    /// A little-endian number, as big-endian bytes with no leading zero.
    pub fn number(&mut self, region: &Region) -> Option<Vec<u8>> {
        let places = self.region(region)?;
        Some(self.bytes(&places)?.into_iter().rev().skip_while(|&byte| byte == 0).collect())
    }
}

impl Machine for Operands<'_> {
    fn argument(&mut self, position: usize) -> Option<u64> {
        let register = *ARGUMENTS.get(position)?;
        self.is_readable(regs::gpr(register)).then(|| self.0.cpu.gpr[register])
    }

    fn result(&mut self) -> Option<u64> {
        None
    }

    fn stack_pointer(&mut self) -> Option<u64> {
        Some(self.0.sp())
    }

    /// A binding tries a structure's layout on keys of every kind, so wild addresses are routine.
    fn load(&mut self, address: u64, size: usize) -> Option<u64> {
        let (places, memory, mut bytes) = (extent(address, size as u64), &self.0.process.memory, [0; 8]);
        let is_there = memory.mappings.covers(&places) && self.is_readable(places);
        (is_there && memory.read(address, &mut bytes[..size]).is_ok()).then(|| u64::from_le_bytes(bytes))
    }
}
