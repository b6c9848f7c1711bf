//! Public bytes that a call moves between a peer's resource and a shared mapping, which stays at home.
//! They travel beside the process, one piece a move.

use std::ops::Range;

use wire::delta::{Descriptor, Errand, Span};

use super::{Call, Outcome};
use crate::machine::sys::{Errno, Sys, subtract};
use crate::task::Task;

impl Task {
    /// At home: adds to an errand what the call will write, but the owner could not reach.
    pub(super) fn stage(
        &mut self,
        call: &Call,
        file: Option<&Descriptor>,
        moves: bool,
        errand: &mut Errand,
    ) -> Outcome<()> {
        let transfer = self.transfer(call).transpose()?.unwrap_or_default();
        if let Some(file) = file.filter(|_| !transfer.writes) {
            self.keep_out_of_shared_memory(call, &transfer.buffers, &file.secrets)?;
        }
        if !moves {
            return Ok(());
        }
        let memory = &self.process.memory;
        let touched = call.effects.reads.iter().chain(&call.effects.writes);
        let mut others = touched.flat_map(|range| subtract(range.clone(), transfer.buffers.iter().cloned()));
        let mut shared = transfer.piece(errand.done);
        shared.retain(|part| transfer.writes && memory.is_shared(part));
        // A buffer may run on from a shared mapping into a private one.
        let has_labels = shared.iter().any(|part| !memory.labels().union(part.clone()).is_public());
        if has_labels || others.any(|range| memory.is_shared(&range)) {
            let reason =
                "only public data can pass between shared memory and a peer; use private memory for the rest";
            self.refuse(call.name(), reason.to_owned());
            return Err(Errno::FAULT.into());
        }
        for part in shared {
            errand.staged.push(Span { start: part.start, data: memory.bytes(&part)? });
        }
        Ok(())
    }

    pub(super) fn keep_out_of_shared_memory(
        &mut self,
        call: &Call,
        buffers: &[Range<u64>],
        secrets: &[String],
    ) -> Outcome<()> {
        if secrets.is_empty() || !buffers.iter().any(|buffer| self.process.memory.is_shared(buffer)) {
            return Ok(());
        }
        let secrets = crate::secrets::describe(&self.process.view, secrets);
        Err(self.deny(call.name(), format!("it would put bytes of {secrets} in shared memory")))
    }

    pub(super) fn is_out_of_reach(&self, range: &Range<u64>) -> bool {
        self.process.is_abroad() && self.process.memory.is_shared(range)
    }

    pub(super) fn bytes_or_staged(&self, range: &Range<u64>, errand: &Errand) -> Sys<Vec<u8>> {
        if !self.is_out_of_reach(range) {
            return self.process.memory.bytes(range);
        }
        let is_it =
            |span: &&Span| span.start == range.start && span.data.len() as u64 == range.end - range.start;
        Ok(errand.staged.iter().find(is_it).ok_or(Errno::FAULT)?.data.clone())
    }

    pub(super) fn leave_for_home(&mut self, start: u64, bytes: &[u8]) {
        self.sequel().shared.push(Span { start, data: bytes.to_vec() });
    }
}
