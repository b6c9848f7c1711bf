//! The functions that `spin --study` has hooked, and what it has noted so far.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::os::fd::BorrowedFd;

use explain::Passage;
use serde::{Deserialize, Serialize};

use crate::codec::{Wire, fields};
use crate::memory::Memory;
use crate::objects::Object;

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum Detail {
    #[default]
    Off,
    /// The first refusal is to say that `--study` exists.
    Offered,
    Studied,
}

#[derive(Default)]
pub struct Study {
    pub detail: Detail,
    pub by_entry: BTreeMap<u64, Function>,
    pub noted: BTreeSet<String>,
    /// By the number in a value's tag: the entry of the function that made it, and how it left that function.
    pub makers: Vec<(u64, Passage)>,
}

pub struct Function {
    pub symbol: String,
    pub object: String,
    pub code: Range<u64>,
}

/// Any function that has been entered and has not returned.
#[derive(Default)]
pub struct StudiedCall {
    pub entry: u64,
    pub sp: u64,
    pub return_address: u64,
    /// Zero for an argument that was labelled, or pointed to labelled bytes.
    pub arguments: [u64; 6],
    /// The secrets of those bytes, and whether any of them depended on every part of one.
    pub secrets: Vec<String>,
    pub mixed_input: bool,
    /// When it began, on the clock of the engine's tags.
    pub since: u64,
}

fields! {
    StudiedCall { entry, sp, return_address, secrets, mixed_input, since; }
    to_wire(it) { arguments: it.arguments.into(), }
    from_wire(it) { arguments: it.arguments[..].try_into()?, }
}

impl Study {
    pub fn is_on(&self) -> bool {
        self.detail == Detail::Studied
    }

    /// Hooks the functions of newly mapped code.
    pub fn hook(&mut self, object: &Object, file: BorrowedFd, memory: &mut Memory) {
        if !self.is_on() {
            return;
        }
        self.by_entry.retain(|entry, _| !object.range.contains(entry));
        object.each_function(file, |symbol| {
            let old = self.by_entry.get(&symbol.range.start);
            // A name with a dot is a fragment or a variant that the compiler made.
            let is_plain = !symbol.is_ifunc && !symbol.name.contains('.');
            if is_plain && old.is_none_or(|old| symbol.name.len() < old.symbol.len()) {
                memory.hook(symbol.range.start);
                let function =
                    Function { symbol: symbol.name.to_owned(), object: object.name(), code: symbol.range };
                self.by_entry.insert(function.code.start, function);
            }
        });
    }
}
