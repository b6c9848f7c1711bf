//! Evaluating a summary's expressions for one call.

use std::ops::Range;

use summary::{Function, Machine, Region, Target};
use taint::Run;
use taint::regs::{self, RAX};

use crate::guest::open_call::{Arguments, OpenCall};
use crate::memory::Memory;
use crate::platform::sys::extent;

/// The foreign bytes that must be readable before a hook can be dealt with.
pub type Needs = Vec<Run>;

pub struct Operands<'a> {
    memory: &'a Memory,
    arguments: Arguments,
    result: Option<u64>,
    pub needs: Needs,
    /// An argument is labelled, or a value that has been loaded.
    pub met_label: bool,
    reads_secrets: bool,
    /// Why the latest expression that had no value had none.
    pub lack: Option<Lack>,
}

#[derive(Clone, Copy, derive_more::Display)]
pub enum Lack {
    #[display("arg{_0} was labelled; make it public first, with `public_input`")]
    Argument(usize),
    #[display("it names memory that is not mapped; correct it, or add a `when`")]
    Mapping,
}

impl<'a> Operands<'a> {
    /// What is worked out on entry travels with the call, so it may not come from a secret.
    pub fn on_entry(memory: &'a Memory, arguments: Arguments) -> Self {
        let met_label = arguments.hidden != 0;
        Operands {
            memory,
            arguments,
            result: None,
            needs: Vec::new(),
            met_label,
            reads_secrets: false,
            lack: None,
        }
    }

    /// On entry, for finding an input whose labels alone matter.
    pub fn for_input(memory: &'a Memory, arguments: Arguments) -> Self {
        Operands { reads_secrets: true, ..Self::on_entry(memory, arguments) }
    }

    pub fn on_return(memory: &'a Memory, call: &OpenCall, result: u64) -> Self {
        Operands { result: Some(result), ..Self::for_input(memory, call.arguments) }
    }

    /// Whether these places can be read here. If not, they are needed.
    pub fn are_here(&mut self, places: Range<u64>) -> bool {
        let foreign = self.memory.labels().union(places.clone()).is_foreign();
        if foreign {
            self.needs.extend(self.memory.labels().runs(places));
        }
        !foreign
    }

    pub fn holds(&mut self, function: &Function) -> bool {
        function.when.as_ref().is_none_or(|condition| condition.eval(self).is_some_and(|value| value != 0))
    }

    /// Where a target is. Memory must be mapped, which also bounds a size that is nonsense.
    pub fn places(&mut self, target: &Target) -> Option<Range<u64>> {
        match target {
            Target::Return(size) => self.result.map(|_| extent(regs::gpr(RAX).start, *size)),
            Target::Memory(region) => self.region(region),
        }
    }

    pub fn region(&mut self, Region { at, size }: &Region) -> Option<Range<u64>> {
        let range = extent(at.eval(self)?, size.eval(self)?);
        if !self.memory.mappings.covers(&range) {
            return self.lacking(Lack::Mapping);
        }
        Some(range)
    }

    fn lacking<T>(&mut self, lack: Lack) -> Option<T> {
        self.lack = Some(lack);
        None
    }
}

impl Machine for Operands<'_> {
    fn argument(&mut self, position: usize) -> Option<u64> {
        let value = self.arguments.values.get(position).copied();
        value
            .filter(|_| self.arguments.hidden >> position & 1 == 0)
            .or_else(|| self.lacking(Lack::Argument(position)))
    }

    fn result(&mut self) -> Option<u64> {
        self.result.filter(|_| self.are_here(regs::gpr(RAX)))
    }

    fn load(&mut self, address: u64, size: usize) -> Option<u64> {
        let places = extent(address, size as u64);
        let is_public = self.memory.is_public(&places);
        self.met_label |= !is_public;
        if !is_public && !self.reads_secrets {
            return None;
        }
        let mut bytes = [0; 8];
        self.memory.read(address, &mut bytes[..size]).ok().or_else(|| self.lacking(Lack::Mapping))?;
        (is_public || self.are_here(places)).then(|| u64::from_le_bytes(bytes))
    }
}
