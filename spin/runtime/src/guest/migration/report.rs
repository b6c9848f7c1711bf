//! What has happened in a twin that home must tell of or act on.

use anyhow::{Context, Result};
use wire::delta::Fault;
use wire::local::Release;

use crate::codec::{Wire, fields};
use crate::guest::served_call::Deferred;
use crate::platform::signal::{Info, Set};

const IMPOSSIBLE_SIGNAL: &str = "it raises a signal that no twin can";

#[derive(Default)]
pub struct Report {
    pub refusals: Vec<Refusal>,
    pub releases: Vec<Release>,
    pub notes: Vec<Note>,
    pub deferred: Deferred,
    /// Why the process must stop.
    pub stop: Option<String>,
    /// A fault for home to raise.
    pub fault: Option<Info>,
    /// A write has raised SIGPIPE.
    pub broke_pipe: bool,
    pub wanted: Option<Wanted>,
    /// The next instruction needs a shared mapping, which stays at home.
    pub needs_shared_memory: bool,
    /// It needs parts of the program's arguments or environment, which home withheld from these places.
    pub needs_withheld: Vec<u64>,
}

pub struct Refusal {
    pub call: String,
    pub reason: String,
    /// Code addresses, innermost first.
    pub stack: Vec<u64>,
}

/// Under `--study`, a line for the trace: a JSON object, and a refusal's `stack` if it is to name the function.
pub struct Note {
    pub event: String,
    pub fields: String,
    pub stack: Vec<u64>,
}

/// Bytes that one domain holds, or has lost, and that another may read and needs.
pub struct Wanted {
    pub holder: String,
    pub reader: String,
    pub lost: bool,
}

fields! {
    Report { releases, stop, needs_shared_memory, needs_withheld; refusals, notes, fault, wanted }
    to_wire(it) { deferred: Some(it.deferred.to_wire()), sent: if it.broke_pipe { libc::SIGPIPE } else { 0 }, }
    from_wire(it) {
        deferred: Wire::from_wire(it.deferred.unwrap_or_default())?,
        broke_pipe: matches!(it.sent, 0 | libc::SIGPIPE).then_some(it.sent != 0).context(IMPOSSIBLE_SIGNAL)?,
    }
}
fields! { Refusal { call, reason, stack } }
fields! { Note { event, fields, stack } }
fields! { Wanted { holder, reader, lost } }

impl Wire for Info {
    type Message = Fault;
    fn to_wire(&self) -> Fault {
        Fault { signal: self.signal, code: self.code, address: self.address }
    }
    fn from_wire(Fault { signal, code, address }: Fault) -> Result<Info> {
        let signal = Set::FAULTS.iter().find(|&fault| fault == signal).context(IMPOSSIBLE_SIGNAL)?;
        Ok(Info::new(signal, code, address))
    }
}
