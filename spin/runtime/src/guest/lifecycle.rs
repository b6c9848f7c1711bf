//! What becomes of the process's state when it is copied or replaced.
//!
//! | Event | The state is | By |
//! | --- | --- | --- |
//! | `fork`, planting a twin | copied by the kernel, and each part drops what the copy must not have | [`Part`] |
//! | `execve` | lost, but for what is handed to the next runtime | [`Inherited`] |
//! | A move | sent as a delta: the memory, the descriptors, and one thread | [`Task::save`], [`Task::restore`] |

use anyhow::{Context, Result};
use policy::View;
use serde::{Deserialize, Serialize};
use taint::layout::PROGRAM_END;
use taint::regs::BYTES;
use wire::delta::Thread;

use super::fibers::Suspensions;
use super::files::Files;
use super::open_call::OpenCall;
use super::role::Role;
use super::settings::Settings;
use super::stand_ins::StandIns;
use super::study::StudiedCall;
use super::{Process, Task};
use crate::codec::Wire;
use crate::memory::limits::Limits;
use crate::memory::mappings::OnFork;
use crate::memory::{Memory, lines};
use crate::platform::signal::Set;
use crate::platform::sys::{self, Sys};
use crate::secrets::Secrets;

/// Why the kernel has copied the process.
#[derive(Clone, Copy)]
pub enum Copied {
    Fork,
    /// As `Fork`, but the child would natively share its parent's memory.
    Vfork,
    /// The copy will be dumped and sent to a peer. The program's memory has been redacted already.
    Twin,
}

/// A part of the process that is not right in a copy as it stands.
trait Part {
    fn fit_to(&mut self, copy: Copied) -> Sys<()>;
}

impl Part for Memory {
    fn fit_to(&mut self, copy: Copied) -> Sys<()> {
        self.pins_new_mappings = false;
        match copy {
            Copied::Fork => Vec::from_iter(self.mappings.iter()).into_iter().try_for_each(
                |(range, mapping)| match mapping.on_fork {
                    OnFork::Drop => self.unmap(&range),
                    OnFork::Wipe => self.discard(&range),
                    _ => Ok(()),
                },
            ),
            Copied::Vfork => Ok(()),
            Copied::Twin => {
                self.stop_watching();
                // The translator's scratch space may hold labelled values.
                self.engine.flush();
                self.frozen_title = Vec::new();
                self.open(&(0..PROGRAM_END));
                self.drop_heaps()?;
                self.drop_shared()
            }
        }
    }
}

impl Part for Secrets {
    fn fit_to(&mut self, copy: Copied) -> Sys<()> {
        self.held.take_if(|_| matches!(copy, Copied::Twin));
        Ok(())
    }
}

impl Part for Role {
    fn fit_to(&mut self, copy: Copied) -> Sys<()> {
        self.home().vfork_window = None;
        match copy {
            Copied::Fork => self.home().peers.twins().for_each(|twin| twin.is_inherited = true),
            Copied::Vfork => self.forget_twins(),
            Copied::Twin => *self = Role::Twin(Box::default()),
        }
        Ok(())
    }
}

impl Part for StandIns {
    /// A child's refusals are news, whatever its parent has been told.
    fn fit_to(&mut self, copy: Copied) -> Sys<()> {
        self.tripwire.refusal.take_if(|_| !matches!(copy, Copied::Twin));
        Ok(())
    }
}

impl Part for Suspensions {
    /// The epolls are the parent's too, so they are left as they are.
    fn fit_to(&mut self, _: Copied) -> Sys<()> {
        self.suspended.clear();
        self.lines.close_all();
        Ok(())
    }
}

/// All of a process that outlives `execve`, and is not the kernel's to keep.
#[derive(Serialize, Deserialize)]
pub struct Inherited {
    pub view: View,
    pub settings: Settings,
    pub files: Files,
    /// Signals that the program ignores, though the runtime handles them.
    pub ignored: Set,
    pub limits: Limits,
}

impl Process {
    /// In a copy that `thread` has just made, which is its only thread.
    pub fn fit_to(&mut self, copy: Copied, thread: i32) -> Sys<()> {
        // Every field is named, so that a new one cannot be overlooked.
        #[rustfmt::skip]
        let Process {
            memory, secrets, role, suspensions, stand_ins, threads, pid, migration,
            run: _, view: _, settings: _, files: _, objects: _, sites: _, stubs: _, study: _, tracer: _,
        } = self;
        match copy {
            // A twin goes by home's IDs, and runs whichever of home's threads moves.
            Copied::Twin => {
                threads.values_mut().for_each(|thread| thread.rest());
                // They are home's to keep from other domains.
                migration.stray_traces.clear();
            }
            Copied::Fork | Copied::Vfork => {
                *pid = sys::pid();
                migration.stray_traces.extend(threads.values().flat_map(|other| other.traces.clone()));
                *threads = [(sys::tid(), threads.remove(&thread).unwrap_or_default())].into();
            }
        }
        [memory as &mut dyn Part, secrets, role, suspensions, stand_ins]
            .into_iter()
            .try_for_each(|part| part.fit_to(copy))
    }

    /// Before `execve`.
    pub fn bequeath(&mut self) -> Inherited {
        self.memory.stop_watching();
        Inherited {
            view: self.view.clone(),
            settings: Settings { detail: self.study.detail, ..self.settings.clone() },
            files: std::mem::take(&mut self.files),
            ignored: self.role.home().handlers.ignored(),
            limits: self.memory.limits.clone(),
        }
    }
}

impl Task {
    /// The thread, for a move. `registers` are its own, redacted.
    pub fn save(&self, registers: &[u8; BYTES]) -> Thread {
        let taint::Cpu { rip, fs_base, gs_base, .. } = self.cpu;
        Thread {
            registers: Some(lines::pack(registers)),
            rip,
            fs_base,
            gs_base,
            tid: self.tid,
            calls: self.calls.to_wire(),
            unwinding: self.unwinding,
            studied: self.studied.to_wire(),
        }
    }

    /// Becomes a thread that has moved here. `refill` puts this domain's bytes back in its registers.
    pub fn restore(
        &mut self,
        thread: Thread,
        calls: (Vec<OpenCall>, Vec<StudiedCall>),
        refill: impl FnOnce(&mut Process, &mut [u8; BYTES]) -> Result<()>,
    ) -> Result<()> {
        let mut registers = lines::unpack(&thread.registers.context("the registers are missing")?);
        refill(&mut self.process, &mut registers)?;
        self.cpu.unflatten(&registers);
        (self.cpu.rip, self.cpu.fs_base, self.cpu.gs_base) = (thread.rip, thread.fs_base, thread.gs_base);
        ((self.calls, self.studied), self.unwinding) = (calls, thread.unwinding);
        if self.process.is_abroad() {
            self.tid = thread.tid;
        }
        let returns = self.calls.iter().map(|call| call.return_address);
        for address in returns.chain(self.studied.iter().map(|call| call.return_address)) {
            self.process.memory.hook(address);
        }
        self.hook_allocators(self.is_isolating());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_child_inherits_what_its_parent_left_abroad_and_a_twin_has_nothing_of_homes() {
        let fast_path = fastpath::FastPath::new(crate::platform::switch::MEANS, &[]);
        let mut role =
            Role::at_home(crate::guest::signals::Handlers::inherit(Set::default()).unwrap(), fast_path);
        let peer = role.home().peers.get("customer");
        (peer.twin, peer.receipt) = (Some(Default::default()), Some(Default::default()));
        role.fit_to(Copied::Fork).unwrap();
        let peer = role.home().peers.get("customer");
        assert!(peer.twin.unwrap().is_inherited && peer.receipt.is_some());
        role.fit_to(Copied::Twin).unwrap();
        assert!(role.if_home().is_none());
    }
}
