//! Where the summarised functions are.

pub mod nested;
pub mod thunks;
mod unmatched;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::os::fd::BorrowedFd;
use std::rc::Rc;

use policy::View;
use rustc_hash::FxHashMap;
use summary::{Allocator, Function, Locator};

use self::nested::Nested;
use self::thunks::{Thunk, Thunks};
use crate::guest::open_call::OpenCall;
use crate::memory::Memory;
use crate::objects::{Object, Symbol};
use crate::platform::sys::Sys;
use crate::stderr;

#[derive(Default)]
pub struct Sites {
    by_entry: FxHashMap<u64, Rc<Site>>,
    pub nested: Nested,
    /// Hooked only while they may have to isolate, or if there is a resident heap, since they are called so often.
    pub allocators: Vec<u64>,
    pub thunks: Thunks,
    /// In a twin, by secret: a summary that its owner lists, and that home does not apply in full.
    unapplied: BTreeMap<String, String>,
    /// Entries that protect a secret or are located by bytes, and match nothing in the object that they name.
    unmatched: Vec<Entry>,
    /// By summary: why an object that has a function that it releases is not the library that it is for.
    lookalikes: BTreeMap<String, String>,
    /// The entries that have been reported as matching nothing, by summary and position in it.
    warned: BTreeSet<(String, usize)>,
    /// Each entry that has been reported for an expression with no value, and why.
    pub lacks: BTreeSet<(String, String)>,
}

#[derive(Clone, Default)]
pub struct Site {
    /// `None` in a static program, which stands for every library.
    object: Option<String>,
    pub symbols: Vec<String>,
    /// The functions of its object that any summary asks for in `defines`.
    defined: Vec<String>,
    /// The ways in which it was found, other than by a symbol.
    locators: Vec<Locator>,
    pub rules: Vec<Entry>,
    /// Whether any of them does.
    pub scrubs: bool,
    /// For the resolver of a string function, what it is to return instead.
    pub thunk: Option<Thunk>,
    /// For `malloc`, its `memalign`.
    pub aligned: Option<u64>,
    pub allocator: Option<Allocator>,
}

/// One function of one summary.
#[derive(Clone)]
pub struct Entry {
    pub summary: String,
    pub always: bool,
    pub function: Function,
    /// The entries of the functions that it names in `within`.
    pub outer: Vec<u64>,
}

impl Entry {
    /// Whether its `within` holds while these calls are open.
    pub fn applies_inside(&self, calls: &[OpenCall]) -> bool {
        self.function.within.is_empty() || calls.iter().any(|call| self.outer.contains(&call.entry))
    }
}

/// The functions of the summaries that are in force.
fn rules(view: &View) -> impl Iterator<Item = Entry> {
    let due: HashSet<_> =
        view.secrets.keys().flat_map(|it| view.summaries_for(it)).map(|it| &it.name).collect();
    view.summaries.iter().filter(move |summary| due.contains(&summary.name)).flat_map(|summary| {
        let functions = summary.functions.iter().cloned();
        functions.map(|function| Entry {
            summary: summary.name.clone(),
            always: summary.always,
            function,
            outer: Vec::new(),
        })
    })
}

impl Site {
    fn is_named_by(&self, function: &Function) -> bool {
        self.resembles(function) && self.lacks(function).is_none()
    }

    /// A function that an entry requires of the object, and that the object does not define.
    fn lacks<'a>(&self, function: &'a Function) -> Option<&'a String> {
        function.defines.iter().find(|symbol| !self.defined.contains(symbol))
    }

    fn resembles(&self, function: &Function) -> bool {
        self.object.as_ref().is_none_or(|name| function.matches_object(name))
            && function.symbols.iter().any(|symbol| self.symbols.contains(symbol))
            && function.locator.as_ref().is_none_or(|locator| self.locators.contains(locator))
    }
}

impl Sites {
    pub fn at(&self, entry: u64) -> Option<&Rc<Site>> {
        self.by_entry.get(&entry)
    }

    /// Whether an entry of a summary has matched any function.
    fn has(&self, function: &Function) -> bool {
        self.by_entry.values().any(|site| site.is_named_by(function))
    }

    /// Whether an entry is located, and another entry has found a function of its name. A summary may have one for each build.
    fn is_for_another_build(&self, function: &Function) -> bool {
        function.locator.is_some()
            && self.by_entry.values().any(|site| site.symbols.contains(&function.symbols[0]))
    }

    /// Hooks the summarised functions of newly mapped code.
    pub fn find(
        &mut self,
        view: &View,
        object: &Object,
        file: BorrowedFd,
        symbols: &[Symbol],
        memory: &mut Memory,
    ) {
        let (name, known) = (object.name(), self.by_entry.len());
        self.by_entry.retain(|entry, _| !object.range.contains(entry));
        let mut functions = view.summaries.iter().flat_map(|summary| &summary.functions);
        let names_it =
            |it: &Function| (it.object.is_some() || it.locator.is_some()) && it.matches_object(&name);
        // Most objects are nothing to any summary.
        if symbols.is_empty() && self.by_entry.len() == known && !functions.any(names_it) {
            return;
        }
        let rules = Vec::from_iter(rules(view));
        let mut wanted: HashMap<&str, Vec<&Function>> = HashMap::new();
        for Entry { function, .. } in rules.iter().filter(|rule| rule.function.locator.is_none()) {
            function.symbols.iter().for_each(|symbol| wanted.entry(symbol).or_default().push(function));
        }
        let mut aligned: HashMap<&str, Option<u64>> =
            rules.iter().filter_map(|rule| Some((rule.function.aligned.as_deref()?, None))).collect();
        let mut found: BTreeMap<u64, Site> = BTreeMap::new();
        let required: HashSet<&str> =
            rules.iter().flat_map(|rule| &rule.function.defines).map(String::as_str).collect();
        let mut defined = Vec::new();
        for symbol in symbols {
            if required.contains(symbol.name) {
                defined.push(symbol.name.to_owned());
            }
            if let Some(address) = aligned.get_mut(symbol.name) {
                *address = Some(symbol.range.start);
            }
            let fits = |function: &&Function| {
                function.exact.is_some() == symbol.is_ifunc
                    && (symbol.is_static || function.matches_object(&name))
            };
            if wanted.get(symbol.name).is_some_and(|functions| functions.iter().any(fits)) {
                let site = found.entry(symbol.range.start).or_default();
                site.object = (!symbol.is_static).then(|| name.clone());
                site.symbols.push(symbol.name.to_owned());
            }
        }
        for Entry { function, .. } in rules.iter().filter(|rule| rule.function.matches_object(&name)) {
            let Some(locator) = &function.locator else { continue };
            for entry in object.find(file, locator).unwrap_or_default() {
                let site =
                    found.entry(entry).or_insert(Site { object: Some(name.clone()), ..Site::default() });
                site.symbols.extend_from_slice(&function.symbols);
                site.locators.push(locator.clone());
            }
        }
        for (entry, mut site) in found {
            site.defined.clone_from(&defined);
            self.note_lookalike(&site, &rules, &name);
            site.rules = rules.iter().filter(|rule| site.is_named_by(&rule.function)).cloned().collect();
            site.aligned = site.rules.iter().find_map(|rule| aligned[rule.function.aligned.as_deref()?]);
            if site.rules.iter().any(|rule| rule.function.allocator) {
                site.allocator = site.symbols.iter().find_map(|symbol| symbol.parse().ok());
            }
            match self.hook(entry, &mut site, memory) {
                Ok(()) => _ = self.by_entry.insert(entry, Rc::new(site)),
                Err(errno) => stderr::say(&format!(
                    "cannot apply the summary of {} in {name}: {errno}",
                    site.symbols[0]
                )),
            }
        }
        self.note_unmatched(rules, &name);
        self.add_heaps(memory);
        self.relate(memory);
    }

    /// Gives a heap to each summary that has come to need one. Without it, its functions stop the process.
    fn add_heaps(&self, memory: &mut Memory) {
        let rules = self.by_entry.values().flat_map(|site| &site.rules);
        let resident = rules.filter(|rule| rule.function.resident == Some(true));
        for summary in BTreeSet::from_iter(resident.map(|rule| &rule.summary)) {
            if memory.heap_of(summary).is_none()
                && let Err(errno) = memory.add_heap(summary.clone())
            {
                stderr::say(&format!("cannot make the heap of {summary}: {errno}"));
            }
        }
    }

    /// Works out what follows from the sites together.
    pub fn relate(&mut self, memory: &mut Memory) {
        let symbols =
            Vec::from_iter(self.by_entry.iter().map(|(&entry, site)| (entry, site.symbols.clone())));
        for site in self.by_entry.values_mut().map(Rc::make_mut) {
            site.scrubs = site.rules.iter().any(|rule| rule.function.scrub);
            for Entry { function, outer, .. } in &mut site.rules {
                let named =
                    symbols.iter().filter(|(_, names)| names.iter().any(|it| function.within.contains(it)));
                *outer = named.map(|&(entry, _)| entry).collect();
            }
        }
        self.nested.reset(&self.by_entry, memory);
        let allocators =
            self.by_entry.iter().filter(|(_, it)| it.aligned.is_some() || it.allocator.is_some());
        self.allocators = allocators.map(|(&entry, _)| entry).collect();
        if !memory.heaps.is_empty() {
            self.allocators.iter().for_each(|&entry| memory.hook(entry));
        }
    }

    fn note_lookalike(&mut self, site: &Site, rules: &[Entry], object: &str) {
        for Entry { summary, function, .. } in rules.iter().filter(|rule| !rule.function.release.is_empty()) {
            if site.resembles(function)
                && let (Some(missing), Some(library)) = (site.lacks(function), &function.object)
            {
                let symbol = &site.symbols[0];
                let reason = format!(
                    "which is safe only with {library}, and the {symbol} in {object} is not known to come from that library, since {missing} is missing; link the program with {library}"
                );
                self.lookalikes.insert(summary.clone(), reason);
            }
        }
    }

    fn note_unmatched(&mut self, rules: Vec<Entry>, object: &str) {
        let is_due = |rule: &Entry| {
            !rule.always && rule.function.object.is_some() && rule.function.matches_object(object)
        };
        let mut unmatched = std::mem::take(&mut self.unmatched);
        // A function that is located may be lost at a rebuild.
        let is_lost =
            |function: &Function| function.locator.is_some() && !self.is_for_another_build(function);
        let is_needed = |rule: &Entry| rule.function.protects() || is_lost(&rule.function);
        unmatched.extend(rules.into_iter().filter(|rule| is_due(rule) && is_needed(rule)));
        unmatched.retain(|rule| !self.has(&rule.function));
        self.unmatched = unmatched;
    }

    fn hook(&mut self, entry: u64, site: &mut Site, memory: &mut Memory) -> Sys<()> {
        if let Some(routine) = site.rules.iter().find_map(|rule| rule.function.exact.as_deref()) {
            site.thunk = Some(self.thunks.add(routine, memory)?);
        }
        if site.rules.iter().any(|rule| rule.function.needs_breakpoint()) {
            return memory.plant_breakpoint(entry);
        }
        let can_wait = |rule: &Entry| rule.function.allocator || rule.function.is_one_branch();
        if site.aligned.is_none() && !site.rules.iter().all(can_wait) {
            memory.hook(entry);
        }
        Ok(())
    }

    /// In a new twin. Only home finds functions, and most calls begin there. So an entry that home's policy
    /// lacks would neither refuse nor scrub, while the release that relies on it went ahead.
    pub fn compare(&mut self, homes: &View, own: &View) {
        let unapplied = |secret: &String| {
            let applied = Vec::from_iter(homes.releases(secret).flat_map(|summary| &summary.functions));
            let summary = own
                .releases(secret)
                .find(|summary| !summary.functions.iter().all(|it| applied.contains(&it)))?;
            Some((secret.clone(), summary.name.clone()))
        };
        self.unapplied = own.secrets.keys().filter_map(unapplied).collect();
    }

    /// Why the process may not be given a secret, if it may not.
    pub fn objection(&self, secret: &str, view: &View) -> Option<String> {
        let lookalike = view.releases(secret).find_map(|it| self.lookalikes.get_key_value(&it.name));
        if let Some((summary, reason)) = lookalike {
            return Some(format!("secret \"{secret}\" lists {summary}, {reason}"));
        }
        let is_listed = |rule: &&Entry| view.releases(secret).any(|summary| summary.name == rule.summary);
        if let Some(Entry { summary, function, .. }) = self.unmatched.iter().find(is_listed) {
            let symbols = function.symbols.join(" or ");
            let remedy = match function.locator {
                Some(_) => {
                    "it is for another build, so use the secret by calls, or copy the summary and locate the function anew"
                }
                None => "correct the summary",
            };
            return Some(format!(
                "secret \"{secret}\" relies on the entry of {summary} for {symbols}, which matches nothing; {remedy}"
            ));
        }
        let (summary, home) = (self.unapplied.get(secret)?, &view.home);
        Some(format!(
            "secret \"{secret}\" needs all of the summary {summary}, which {home}'s copy of the policy lacks; make the two agree, and start the program again"
        ))
    }

    /// In a new twin: what happens at each site is for this domain's policy to say.
    pub fn adopt(&mut self, view: &View, memory: &mut Memory) {
        let rules = Vec::from_iter(rules(view));
        for site in self.by_entry.values_mut().map(Rc::make_mut) {
            site.rules = rules.iter().filter(|rule| site.is_named_by(&rule.function)).cloned().collect();
        }
        self.relate(memory);
    }
}
