//! Where the functions that have bindings are, and which of them have a breakpoint.
//!
//! A breakpoint costs every caller a trap. So a function gets one only once the process has a stand-in that it
//! could be called with. Those that load keys are the exception, since a stand-in may come from anywhere.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::rc::Rc;

use policy::{TRIPWIRE, View};
use summary::binding::{Binding, Effect, Library, Output};

use crate::memory::Memory;
use crate::objects::Object;

#[derive(Default)]
pub struct Watched {
    /// By entry.
    sites: BTreeMap<u64, Rc<[Site]>>,
    /// Of the stand-ins that the process has met.
    pub algorithms: BTreeSet<String>,
    /// The policy has a secret that is used by calls.
    expects_stand_ins: bool,
    /// The code of the functions in a library's `scans`.
    pub scanners: Vec<Range<u64>>,
}

/// One binding of one function.
pub struct Site {
    pub symbol: String,
    pub binding: Binding,
    /// The entry of its `decoder`.
    pub decoder: Option<u64>,
}

fn decoder_of(binding: &Binding) -> Option<&String> {
    let Effect::Sign(sign) = &binding.effect else { return None };
    if let Output::Decoder(name) = &sign.output { Some(name) } else { None }
}

impl Watched {
    pub fn at(&self, entry: u64) -> Option<Rc<[Site]>> {
        self.sites.get(&entry).filter(|_| self.expects_stand_ins).cloned()
    }

    /// Looks through newly mapped code.
    pub fn find(&mut self, view: &View, object: &Object, file: BorrowedFd, memory: &mut Memory) {
        self.sites.retain(|entry, _| !object.range.contains(entry));
        self.scanners.retain(|code| !object.range.contains(&code.start));
        for library in view.summaries.iter().filter_map(|summary| summary.bindings.as_ref()) {
            if library.matches_object(&object.name()) || object.is_static(file) {
                self.find_library(library, object, file);
            }
        }
        self.follow(view, memory);
    }

    fn find_library(&mut self, library: &Library, object: &Object, file: BorrowedFd) {
        let named = library.functions.iter().flat_map(|it| it.symbols.iter().chain(decoder_of(it)));
        let mut entries: HashMap<&str, Option<u64>> =
            named.chain(&library.defines).map(|name| (name.as_str(), None)).collect();
        let mut scanners = Vec::new();
        object.each_function(file, |symbol| {
            scanners
                .extend(library.scans.iter().filter(|it| *it == symbol.name).map(|_| symbol.range.clone()));
            if let Some(entry) = entries.get_mut(symbol.name) {
                *entry = Some(symbol.range.start);
            }
        });
        if library.defines.iter().any(|name| entries[name.as_str()].is_none()) {
            return;
        }
        let mut found: BTreeMap<u64, Vec<Site>> = BTreeMap::new();
        for binding in &library.functions {
            let decoder = decoder_of(binding).and_then(|name| entries[name.as_str()]);
            for (symbol, entry) in
                binding.symbols.iter().filter_map(|it| Some((it.clone(), entries[it.as_str()]?)))
            {
                found.entry(entry).or_default().push(Site { symbol, binding: binding.clone(), decoder });
            }
        }
        self.sites.extend(found.into_iter().map(|(entry, sites)| (entry, sites.into())));
        self.scanners.extend(scanners);
    }

    /// Goes by a policy from now on. True if that has planted a breakpoint.
    pub fn follow(&mut self, view: &View, memory: &mut Memory) -> bool {
        self.expects_stand_ins |= view.secrets.contains_key(TRIPWIRE);
        self.plant(memory)
    }

    /// Plants the breakpoints that are due, and says whether there were any.
    pub fn plant(&self, memory: &mut Memory) -> bool {
        let is_due = |Site { binding, .. }: &Site| match (&binding.effect, &binding.keys[..]) {
            (Effect::Takes, _) => self.expects_stand_ins,
            (_, []) => !self.algorithms.is_empty(),
            (_, keys) => keys.iter().any(|algorithm| self.algorithms.contains(algorithm)),
        };
        let mut has_planted = false;
        for (&entry, sites) in &self.sites {
            // The library may have been unloaded.
            let is_code =
                |memory: &Memory| memory.mappings.at(entry).is_some_and(|(_, it)| it.allows(libc::PROT_EXEC));
            if !memory.patches.is_breakpoint(entry) && sites.iter().any(is_due) && is_code(memory) {
                // Without it, the library would sign with the stand-in.
                memory.plant_breakpoint(entry).unwrap_or_else(|errno| {
                    crate::stderr::fatal(&format!(
                        "cannot watch {}: {errno}; raise vm.max_map_count",
                        sites[0].symbol
                    ))
                });
                has_planted = true;
            }
        }
        has_planted
    }
}
