//! Where the functions that have bindings are, and which of them have a breakpoint.
//!
//! A library is known by the functions that it defines, whatever its file is called, and inside a program too.
//!
//! A breakpoint costs every caller a trap. So a function gets one only once the process has a stand-in that it
//! could be called with. Those that load keys are the exception, since a stand-in may come from anywhere.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::rc::Rc;

use policy::{TRIPWIRE, View};
use rustc_hash::FxHashMap;
use summary::binding::{Binding, Convention, Effect, Library};
use summary::{CREDENTIAL, Summary};

use crate::memory::Memory;
use crate::objects::{Object, Symbol};
use crate::stderr::fatal;

#[derive(Default)]
pub struct Watched {
    /// By entry.
    sites: BTreeMap<u64, Vec<Rc<Site>>>,
    /// Of the stand-ins that the process has met.
    pub algorithms: BTreeSet<String>,
    /// The policy has a secret that is used by calls.
    expects_stand_ins: bool,
    /// The code of the functions in a library's `scans`.
    pub scanners: Vec<Range<u64>>,
    /// The same, for `loads`.
    pub loaders: Vec<Range<u64>>,
    /// By the name of its file, each library that is known and has no bindings.
    pub unserved: BTreeMap<String, String>,
    /// The name of a library that `bars` stand-ins.
    barrier: Option<String>,
    /// The functions that bindings name in `with` and `without`, and that the process has, with their objects' code.
    present: BTreeMap<String, Range<u64>>,
    /// The process has a library that `carries` keys.
    pub is_carrier: bool,
}

/// One binding of one function.
pub struct Site {
    pub symbol: String,
    /// Of the function's code.
    pub end: u64,
    pub binding: Binding,
    pub convention: Convention,
    /// The entries of the functions that the binding may call.
    pub helpers: BTreeMap<String, u64>,
}

/// What one object has of the libraries that summaries know.
pub struct Survey<'a> {
    pub libraries: Vec<&'a Library>,
    /// The code of each function that a summary names, if the object defines it.
    functions: FxHashMap<&'a str, Option<Range<u64>>>,
}

impl<'a> Survey<'a> {
    pub fn of(summaries: &'a [Summary], object: &Object, file: BorrowedFd, symbols: &[Symbol<'a>]) -> Self {
        let name = object.name();
        let mut libraries = Vec::from_iter(
            summaries.iter().flat_map(|it| &it.bindings).filter(|it| it.matches_object(&name)),
        );
        // Most objects have none of the functions.
        libraries.retain(|it| !symbols.is_empty() || !it.tables.is_empty() || it.defines.is_empty());
        let mut functions: FxHashMap<&str, _> =
            libraries.iter().flat_map(|it| it.symbols()).map(|name| (&**name, None)).collect();
        for symbol in symbols {
            functions.entry(symbol.name).and_modify(|code| *code = Some(symbol.range.clone()));
        }
        let tables = libraries.iter().flat_map(|library| &library.tables);
        for (name, entry) in tables.filter_map(|table| object.find_table(file, table)).flatten() {
            functions.insert(name, Some(entry..entry));
        }
        libraries.retain(|library| library.defines.iter().all(|name| functions[&**name].is_some()));
        Self { libraries, functions }
    }

    fn code(&self, name: &str) -> Option<Range<u64>> {
        self.functions.get(name)?.clone()
    }

    fn sites(&self, library: &Library, binding: &Binding) -> impl Iterator<Item = (u64, Rc<Site>)> {
        binding.symbols.iter().filter_map(move |symbol| {
            let Range { start: entry, end } = self.code(symbol)?;
            let helpers =
                binding.helpers().filter_map(|name| Some((name.clone(), self.code(name)?.start))).collect();
            let (symbol, binding) = (symbol.clone(), binding.clone());
            Some((entry, Site { symbol, end, binding, convention: library.convention, helpers }.into()))
        })
    }
}

impl Watched {
    /// The bindings of a function that hold in this process.
    pub fn at(&self, entry: u64) -> Vec<Rc<Site>> {
        let sites = self.sites.get(&entry).filter(|_| self.expects_stand_ins).map_or(&[][..], |it| it);
        sites.iter().filter(|site| self.suits(&site.binding)).cloned().collect()
    }

    /// The same, for the function whose code has this address.
    pub fn around(&self, address: u64) -> Vec<Rc<Site>> {
        match self.sites.range(..=address).next_back() {
            Some((&entry, sites)) if sites.iter().any(|it| address < it.end) => self.at(entry),
            _ => Vec::new(),
        }
    }

    pub fn has(&self, entry: u64) -> bool {
        self.sites.contains_key(&entry)
    }

    /// The library that would get any stand-in, and cannot be served.
    pub fn barrier(&self) -> Option<&str> {
        let mut sites = self.sites.values().flatten();
        self.barrier.as_deref().filter(|_| sites.all(|site| site.binding.effect == Effect::Isolates))
    }

    /// Whether an address is in the object that defines one of a binding's `with`.
    pub fn is_companion(&self, binding: &Binding, address: u64) -> bool {
        binding.with.iter().filter_map(|name| self.present.get(name)).any(|code| code.contains(&address))
    }

    fn suits(&self, Binding { with, without, .. }: &Binding) -> bool {
        let has_any = |names: &[String]| names.iter().any(|name| self.present.contains_key(name));
        (with.is_empty() || has_any(with)) && !has_any(without)
    }

    /// Looks through newly mapped code.
    pub fn find(
        &mut self,
        view: &View,
        object: &Object,
        file: BorrowedFd,
        symbols: &[Symbol],
        memory: &mut Memory,
    ) -> bool {
        self.sites.retain(|entry, _| !object.range.contains(entry));
        self.scanners.retain(|code| !object.range.contains(&code.start));
        self.loaders.retain(|code| !object.range.contains(&code.start));
        let survey = Survey::of(&view.summaries, object, file, symbols);
        let defined = survey.functions.iter().filter(|(_, code)| code.is_some());
        self.present.extend(defined.map(|(&name, _)| (name.to_owned(), object.range.clone())));
        for library in &survey.libraries {
            for (entry, site) in library.functions.iter().flat_map(|it| survey.sites(library, it)) {
                self.sites.entry(entry).or_default().push(site);
            }
            self.scanners.extend(library.scans.iter().filter_map(|name| survey.code(name)));
            self.loaders.extend(library.loads.iter().filter_map(|name| survey.code(name)));
            self.is_carrier |= library.carries;
            if library.functions.is_empty() && !library.carries {
                self.unserved.insert(object.name(), library.name.clone());
            }
            if library.bars {
                self.barrier = Some(library.name.clone());
            }
        }
        self.follow(view, memory)
    }

    /// Goes by a policy from now on. True if that has planted a breakpoint.
    pub fn follow(&mut self, view: &View, memory: &mut Memory) -> bool {
        self.expects_stand_ins |= view.secrets.contains_key(TRIPWIRE);
        self.plant(memory)
    }

    /// Plants the breakpoints that are due, and says whether there were any.
    pub fn plant(&self, memory: &mut Memory) -> bool {
        let is_due = |site: &Rc<Site>| match (&site.binding.effect, &site.binding.keys[..]) {
            _ if !self.suits(&site.binding) => false,
            (Effect::Takes, _) => self.expects_stand_ins,
            (_, []) => self.algorithms.iter().any(|algorithm| algorithm != CREDENTIAL),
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
                    fatal(&format!("cannot watch {}: {errno}; raise vm.max_map_count", sites[0].symbol))
                });
                if sites.iter().all(|site| site.binding.effect == Effect::Isolates) {
                    // Native code that copies a credential faults on it, which is soon enough.
                    let _ = memory.arm_breakpoint(entry, false);
                }
                has_planted = true;
            }
        }
        has_planted
    }
}
