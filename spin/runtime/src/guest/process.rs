//! What all the threads of a process share.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};

use anyhow::{Context, Result};
use policy::{Access, View, Visits};
use taint::{Cpu, Label, Run, Tags};

use super::fibers::Suspensions;
use super::files::Files;
use super::lifecycle::Inherited;
use super::migration::Migration;
use super::migration::withheld::Withheld;
use super::role::Role;
use super::seccomp::Filter;
use super::settings::Settings;
use super::signals::Handlers;
use super::sites::Sites;
use super::stand_ins::StandIns;
use super::stubs::Stubs;
use super::study::{Detail, Study};
use super::task::Task;
use super::tracer::Tracer;
use crate::loader::{self, Program};
use crate::memory::heap::Place;
use crate::memory::{Memory, watch};
use crate::objects::Objects;
use crate::platform::erasing::traceless;
use crate::platform::{descriptors, sys};
use crate::secrets::{self, Class, Secrets};

pub struct Process {
    /// The run loop, for a new thread or twin to enter.
    pub run: fn(&mut Task) -> !,
    pub view: View,
    pub settings: Settings,
    /// As at home, wherever the process is.
    pub pid: i32,
    pub memory: Memory,
    pub secrets: Secrets,
    pub objects: Objects,
    pub sites: Sites,
    pub stand_ins: StandIns,
    pub suspensions: Suspensions,
    pub stubs: Stubs,
    pub study: Study,
    pub tracer: Tracer,
    pub role: Role,
    pub migration: Migration,
    pub files: Files,
    pub threads: BTreeMap<i32, Activity>,
}

/// What other threads need to know of one.
#[derive(Default)]
pub struct Activity {
    /// It is queueing to run more tracked code.
    pub tracking: bool,
    /// It waits in a system call or for a visit, and so is unlikely to hold one of the program's locks.
    pub is_waiting: bool,
    /// The buffers of the system call that it is waiting in.
    pub reads: syscalls::Ranges,
    pub writes: syscalls::Ranges,
    pub filters: Vec<Filter>,
    /// The secrets that its open calls have branched on.
    pub traces: Vec<String>,
}

impl Activity {
    pub fn buffers(&self) -> impl Iterator<Item = &Range<u64>> {
        self.reads.iter().chain(&self.writes)
    }

    pub fn rest(&mut self) {
        *self = Activity { filters: std::mem::take(&mut self.filters), ..Activity::default() };
    }
}

impl Process {
    pub fn new(
        Inherited { view, settings, files, ignored, limits }: Inherited,
        run: fn(&mut Task) -> !,
        fast_path: fastpath::FastPath,
    ) -> Result<Process> {
        watch::forbid_merging();
        let (mut secrets, mut memory) = (Secrets::new(&view), Memory::new(limits)?);
        secrets.configure(&view, &mut memory.engine);
        memory.engine.labels.tags = (settings.detail == Detail::Studied).then(Tags::default);
        memory.engine.listings = settings.listed.as_ref().map(|_| Vec::new());
        settings.without.iter().for_each(|trick| trick.turn_off());
        Ok(Process {
            run,
            pid: sys::pid(),
            memory,
            secrets,
            objects: Objects::default(),
            sites: Sites::default(),
            stand_ins: StandIns::default(),
            suspensions: Suspensions::default(),
            stubs: Stubs::default(),
            study: Study { detail: settings.detail, ..Study::default() },
            tracer: Tracer::default(),
            role: Role::at_home(Handlers::inherit(ignored)?, fast_path),
            migration: Migration::default(),
            files,
            threads: BTreeMap::new(),
            view,
            settings,
        })
    }

    /// In a new twin: this domain's policy is the authority now.
    pub fn adopt(&mut self, view: View) {
        let keys = std::mem::take(&mut self.secrets.keys);
        self.secrets = Secrets::new(&view);
        self.secrets.keys = keys;
        self.secrets.configure(&view, &mut self.memory.engine);
        self.sites.adopt(&view, &mut self.memory);
        self.view = view;
    }

    /// Maps a program, and gives the registers that start it.
    pub fn load(&mut self, program: Program) -> Result<Cpu> {
        let (name, arguments) = (program.name.clone(), program.arguments.clone());
        let loaded = loader::load(&mut self.memory, program, &self.view)
            .with_context(|| format!("cannot load {}", String::from_utf8_lossy(&name)))?;
        if self.can_move() {
            let strings = self.memory.first_strings(loaded.cpu.gpr[taint::regs::RSP])?;
            let home = self.role.home();
            traceless(|| home.exposure.search_strings(&strings, &self.view));
            home.withheld = traceless(|| Withheld::of(&name, &strings, &self.view));
        }
        self.files.executable = descriptors::path_of(loaded.code[0].file.as_fd())?;
        self.suspensions.choose(&self.view, &self.files.executable, &arguments);
        for code in &loaded.code {
            self.note_code(code.file.as_fd(), code.range.clone(), code.offset);
        }

        Ok(loaded.cpu)
    }

    /// Learns of a file that has been mapped for execution, and patches its summarised functions.
    pub fn note_code(&mut self, file: BorrowedFd, range: Range<u64>, offset: u64) {
        if !self.view.secrets.is_empty() {
            let object = self.objects.add(file, range, offset);
            let symbols = object.summarised(file, &self.view.summaries);
            // A new library can call for a breakpoint in an old one, which a twin would not know.
            if self.stand_ins.watched.find(&self.view, object, file, &symbols, &mut self.memory) {
                self.role.forget_twins();
            }
            let heaps = self.memory.heaps.len();
            self.sites.find(&self.view, object, file, &symbols, &mut self.memory);
            if self.memory.heaps.len() > heaps {
                // Not even a twin that a parent has left will do, since it knows nothing of the new heap.
                self.role.forget_twins();
            }
            self.suspensions.find(object, file);
            self.study.hook(object, file, &mut self.memory);
            let name = object.name();
            self.warn_of_summaries(Some(&name));
            self.claim_heaps(self.secrets.met);
        }
    }

    /// Tells every thread's fast path which descriptors to leave alone, before the program can hand them one.
    pub fn publish_descriptors(&self) {
        let own = descriptors::Own::open().map(|(_, fd)| fd).chain(self.suspensions.sockets());
        fastpath::set_special(self.files.descriptors.keys().copied().chain(own).map(|fd| fd as u64));
    }

    pub fn is_abroad(&self) -> bool {
        matches!(self.role, Role::Twin(_))
    }

    pub fn can_move(&self) -> bool {
        let view = &self.view;
        let moving = view.secrets.values().filter(|secret| secret.visits == Visits::Process);
        view.rules.iter().any(|rule| rule.owner != view.home && rule.access == Access::Migrate)
            || moving.flat_map(|secret| &secret.readers).any(|reader| *reader != view.home)
    }

    /// Whether a summary is the user's own, and not a shipped one.
    pub fn is_users_summary(&self, name: &str) -> bool {
        self.view.summaries.iter().any(|it| it.name == name && it.is_users())
    }

    /// The program has finished a system call, or gone native.
    pub fn note_progress(&mut self) {
        self.migration.call_inputs.clear();
        self.role.if_home_mut().into_iter().for_each(|home| home.withheld.note_progress());
    }

    pub fn is_threaded(&self) -> bool {
        match &self.role {
            Role::Home(_) => self.threads.len() > 1,
            Role::Twin(twin) => twin.home_has_threads,
        }
    }

    /// The buffers that the kernel may be filling, for threads that wait in a system call.
    pub fn busy_buffers(&self) -> Vec<Range<u64>> {
        self.threads.values().flat_map(|thread| thread.writes.clone()).collect()
    }

    /// Labels bytes whose values are about to be here. From then on the process is private.
    pub fn label(&mut self, places: Range<u64>, label: Label) {
        if !self.memory.is_private && !self.secrets.has_no_secret(label) {
            self.memory.make_private();
        }
        if label.0 & !self.secrets.met.0 != 0 {
            self.secrets.met |= label;
            self.claim_heaps(label);
        }
        self.memory.set_label(places, label, 0);
    }

    /// From now on, the heaps of the summaries that these secrets list stay here, unless they stay elsewhere.
    fn claim_heaps(&mut self, label: Label) {
        for index in 0..self.memory.heaps.len() {
            let heap = &self.memory.heaps[index];
            let mut secrets = self.secrets.names(label);
            secrets.retain(|secret| self.view.releases(secret).any(|summary| summary.name == heap.summary));
            match &heap.place {
                Place::Everywhere if !secrets.is_empty() => {}
                Place::Here(earlier) => secrets.extend(earlier.iter().cloned()),
                _ => continue,
            }
            self.memory.keep_heap(index, Vec::from_iter(BTreeSet::from_iter(secrets)));
        }
    }

    /// Whether any of these places has a label, other than a stand-in's.
    pub fn has_secret(&self, places: &Range<u64>) -> bool {
        !self.secrets.has_no_secret(self.memory.labels().union(places.clone()))
    }

    /// For a message.
    pub fn describe_secrets_in(&self, runs: &[Run]) -> String {
        secrets::describe(&self.view, &self.secrets.names_in(runs))
    }

    /// For a resident heap that is away, the class that says where it is.
    pub fn class_of_heap(&self, heap: usize) -> Option<&Class> {
        let Place::Away(class) = self.memory.heaps[heap].place else { return None };
        Some(&self.secrets.classes[class as usize])
    }

    /// Whether the values of any secret can ever be in this domain.
    pub fn can_read_secrets(&self) -> bool {
        !self.secrets.label_of(|_| true).is_public()
    }

    /// No thread may run natively while another is tracked, or has a guarded page open to the kernel.
    pub fn allows_native(&self) -> bool {
        let lets = |it: &Activity| !it.tracking && !it.buffers().any(|buffer| self.memory.is_guarded(buffer));
        self.threads.values().all(lets)
    }
}
