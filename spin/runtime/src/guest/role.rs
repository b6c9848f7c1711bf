//! Whether this copy of the process is home or a twin, and the state that only the one or the other has.

use std::collections::BTreeMap;
use std::ops::Range;

use fastpath::FastPath;
use wire::local::Receipt;

use super::exposure::Exposure;
use super::files::LocalStandIn;
use super::migration::Known;
use super::migration::degraded::Degradations;
use super::migration::mapped_files::MappedFiles;
use super::migration::report::Report;
use super::migration::withheld::Withheld;
use super::policy_version::PolicyVersion;
use super::signals::Handlers;

pub enum Role {
    Home(Box<Home>),
    Twin(Box<Twin>),
}

/// The process that was started, which has the descriptors, the threads and the signals. No twin gets any of this.
pub struct Home {
    pub handlers: Handlers,
    pub fast_path: FastPath,
    pub policy_version: PolicyVersion,
    pub vfork_window: Option<Window>,
    pub stand_in: Option<LocalStandIn>,
    pub peers: Peers,
    /// The files that the twins have copies of.
    pub mapped_files: MappedFiles,
    pub degradations: Degradations,
    pub exposure: Exposure,
    pub withheld: Withheld,
}

/// In a `vfork` child: part of the parent's stack, as it was.
pub struct Window {
    pub range: Range<u64>,
    pub before: Vec<Option<u8>>,
}

/// A copy in a peer's domain, with one thread and no descriptor of the program's.
#[derive(Default)]
pub struct Twin {
    pub home: Known,
    pub home_has_threads: bool,
    /// What home will be told when this visit ends.
    pub report: Report,
    /// This visit has used a resource, and so may be impossible to give up.
    pub has_acted: bool,
    /// It has sent home on an errand, and so is.
    pub has_sent_errand: bool,
    /// How often the program has yielded the processor, while it could not leave.
    pub yields: u32,
}

/// By domain.
#[derive(Default)]
pub struct Peers(BTreeMap<String, Peer>);

/// What home knows of its dealings with one domain.
#[derive(Default)]
pub struct Peer {
    pub twin: Option<Known>,
    /// For the snapshot that the domain keeps, and why one was last lost.
    pub receipt: Option<Receipt>,
    pub loss: Option<String>,
    /// Since it last answered: how many visits have come to nothing, how many have been put off for another thread, and
    /// what the user was told.
    pub attempts: u32,
    pub yields: u32,
    pub outage: Option<String>,
    /// Once a visit has been given up for another thread's lock: how often the next has waited for the threads to rest.
    pub pauses: Option<u32>,
}

impl Peers {
    pub fn get(&mut self, domain: &str) -> &mut Peer {
        self.0.entry(domain.to_owned()).or_default()
    }

    pub fn twins(&mut self) -> impl Iterator<Item = &mut Known> {
        self.0.values_mut().filter_map(|peer| peer.twin.as_mut())
    }

    /// The next visit to any domain plants a new twin.
    pub fn forget_twins(&mut self) {
        self.0.values_mut().for_each(|peer| peer.twin = None);
    }
}

impl Role {
    pub fn at_home(handlers: Handlers, fast_path: FastPath) -> Role {
        Role::Home(Box::new(Home {
            handlers,
            fast_path,
            policy_version: PolicyVersion::default(),
            vfork_window: None,
            stand_in: None,
            peers: Peers::default(),
            mapped_files: MappedFiles::default(),
            degradations: Degradations::default(),
            exposure: Exposure::default(),
            withheld: Withheld::default(),
        }))
    }

    /// For code that only home's run loop leads to.
    pub fn home(&mut self) -> &mut Home {
        self.if_home_mut().expect("a twin acts as home")
    }

    /// For code that only a twin's run loop leads to.
    pub fn twin(&mut self) -> &mut Twin {
        self.if_twin().expect("home acts as a twin")
    }

    pub fn if_home(&self) -> Option<&Home> {
        if let Role::Home(home) = self { Some(home) } else { None }
    }

    pub fn if_home_mut(&mut self) -> Option<&mut Home> {
        if let Role::Home(home) = self { Some(home) } else { None }
    }

    pub fn if_twin(&mut self) -> Option<&mut Twin> {
        if let Role::Twin(twin) = self { Some(twin) } else { None }
    }

    /// Notes that the twin is going home to touch a shared mapping, and gives the cause for the trace.
    pub fn need_shared_memory(&mut self) -> String {
        self.twin().report.needs_shared_memory = true;
        "shared memory".to_owned()
    }

    /// After a change that no delta carries. A twin has none to forget.
    pub fn forget_twins(&mut self) {
        self.if_home_mut().into_iter().for_each(|home| home.peers.forget_twins());
    }
}
