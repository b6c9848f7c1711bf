//! Keeping labelled bytes out of a buffer that the kernel may fill at any moment.
//!
//! While one thread waits in `read`, another may move the process, which takes labelled bytes out of
//! memory and later puts them back: over whatever the kernel had written meanwhile.

use std::ops::Range;

use taint::Run;

use super::{Memory, READ_WRITE};
use crate::machine::sys::{Sys, extent, subtract};

/// Labelled bytes that wait in a mapping of their own, in order.
pub struct Stash {
    area: Range<u64>,
    parts: Vec<Range<u64>>,
}

impl Memory {
    /// Moves the labelled bytes in some buffers aside, leaving zeroes.
    pub fn stash(&mut self, buffers: &[Range<u64>]) -> Sys<Option<Stash>> {
        let mut parts: Vec<Range<u64>> = Vec::new();
        for buffer in buffers.iter().filter(|buffer| self.is_guarded(buffer)) {
            let runs = self.labels().runs(buffer.start..buffer.end.min(taint::layout::PROGRAM_END));
            let new =
                Vec::from_iter(runs.iter().flat_map(|run| subtract(Run::places(run), parts.iter().cloned())));
            parts.extend(new);
        }
        if parts.is_empty() {
            return Ok(None);
        }
        let area = self.allocate(parts.iter().map(|part| part.end - part.start).sum(), READ_WRITE)?;
        let mut next = area.start;
        for part in &parts {
            self.copy(part, next)?;
            self.erase(part.clone())?;
            next += part.end - part.start;
        }
        Ok(Some(Stash { area, parts }))
    }

    /// Puts back the bytes that the kernel has not overwritten.
    pub fn unstash(&mut self, stash: Stash, written: &[Range<u64>]) -> Sys<()> {
        let mut next = stash.area.start;
        for part in stash.parts {
            for kept in subtract(part.clone(), written.iter().cloned()) {
                // `written` errs on the short side, so look too. An unmapped buffer needs nothing back.
                if self.bytes(&kept).is_ok_and(|bytes| bytes.iter().all(|&byte| byte == 0)) {
                    self.copy(&extent(next + kept.start - part.start, kept.end - kept.start), kept.start)?;
                }
            }
            next += part.end - part.start;
        }
        self.unmap(&stash.area)
    }

    /// Copies bytes with their labels.
    fn copy(&mut self, from: &Range<u64>, to: u64) -> Sys<()> {
        let bytes = self.bytes(from)?;
        self.labels_mut().copy(from.start, to, bytes.len() as u64);
        self.poke(to, &bytes)
    }
}
