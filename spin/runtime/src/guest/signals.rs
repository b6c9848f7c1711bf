//! The program's signal handlers, masks and alternate stacks.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use libc::{SS_DISABLE, SS_ONSTACK};

use crate::platform::signal::{self, Action, Set};
use crate::platform::sys::{Errno, Sys};

pub const SS_AUTODISARM: i32 = i32::MIN;

/// The kernel's `stack_t`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct AltStack {
    pub base: u64,
    pub flags: i32,
    padding: i32,
    pub size: u64,
}

impl AltStack {
    pub const NONE: AltStack = AltStack { base: 0, flags: 0, padding: 0, size: 0 };

    pub fn holds(&self, sp: u64) -> bool {
        sp > self.base && sp - self.base <= self.size
    }

    /// As `sigaltstack` reports it to code whose stack pointer is `sp`.
    pub fn seen_from(mut self, sp: u64) -> AltStack {
        self.flags |= if self.size == 0 { SS_DISABLE } else { i32::from(self.holds(sp)) * SS_ONSTACK };
        self
    }

    pub fn replace(&mut self, new: AltStack, sp: u64) -> Sys<()> {
        *self = match new.flags & !SS_AUTODISARM {
            _ if self.holds(sp) => return Err(Errno::PERM),
            SS_DISABLE => AltStack::NONE,
            0 | SS_ONSTACK if new.size < libc::MINSIGSTKSZ as u64 => return Err(Errno::NOMEM),
            0 | SS_ONSTACK => AltStack { flags: new.flags & SS_AUTODISARM, padding: 0, ..new },
            _ => return Err(Errno::INVAL),
        };
        Ok(())
    }
}

/// How its Spry tells a twin that the process is wanted at home.
pub const RECALL: i32 = libc::SIGURG;

pub struct Handlers([Action; 64]);

impl Handlers {
    /// Starts from what `execve` keeps: which signals are ignored.
    pub fn inherit(also_ignored: Set) -> Sys<Handlers> {
        let mut actions = [Action::default(); 64];
        for (signal, action) in (1..).zip(&mut actions).filter(|&(it, _)| !Set::UNBLOCKABLE.contains(it)) {
            action.handler =
                if also_ignored.contains(signal) { Action::IGNORE } else { signal::action(signal).handler };
            if Set::RESERVED.contains(signal) {
                signal::mirror(signal, action)?;
            }
        }
        Ok(Handlers(actions))
    }

    pub fn get(&self, signal: i32) -> Action {
        self.0[signal as usize - 1]
    }

    pub fn set(&mut self, signal: i32, action: Action) -> Sys<()> {
        signal::mirror(signal, &action)?;
        self.0[signal as usize - 1] = action;
        Ok(())
    }

    pub fn handled(&self) -> Set {
        self.those_with(|handler| handler > Action::IGNORE)
    }

    pub fn ignored(&self) -> Set {
        self.those_with(|handler| handler == Action::IGNORE)
    }

    fn those_with(&self, test: impl Fn(u64) -> bool) -> Set {
        let chosen = Set::ALL.iter().filter(|&signal| test(self.get(signal).handler));
        chosen.fold(Set::default(), |set, signal| set | Set::of(signal))
    }

    pub fn reset_handled(&mut self) -> Sys<()> {
        let handled: Vec<_> =
            Set::ALL.iter().filter(|&signal| self.get(signal).handler > Action::IGNORE).collect();
        handled.into_iter().try_for_each(|signal| self.set(signal, Action::default()))
    }
}

pub struct Signals {
    pub mask: Set,
    /// The mask to go back to after a call such as `sigsuspend` has been interrupted under another.
    pub interrupted_mask: Option<Set>,
    /// The real mask may differ from the program's.
    pub stale: bool,
    pub stack: AltStack,
    /// An alternate stack on which a handler has run during a call with traces.
    pub traced_stack: Option<Range<u64>>,
}

impl Signals {
    pub fn new(mask: Set) -> Signals {
        Signals { mask, interrupted_mask: None, stale: true, stack: AltStack::NONE, traced_stack: None }
    }

    pub fn set_mask(&mut self, mask: Set) {
        let mask = mask & !Set::UNBLOCKABLE;
        self.stale |= std::mem::replace(&mut self.mask, mask) != mask;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_alternate_stack_cannot_be_tiny_or_be_changed_while_in_use() {
        let (mut stack, new) = (AltStack::NONE, AltStack { base: 0x10000, size: 0x4000, ..AltStack::NONE });
        assert_eq!(stack.replace(AltStack { size: 64, ..new }, 0), Err(Errno::NOMEM));
        assert_eq!(stack.seen_from(0x12000).flags, SS_DISABLE);
        assert_eq!(stack.replace(new, 0), Ok(()));
        assert_eq!([0x10000, 0x14000].map(|sp| stack.seen_from(sp).flags), [0, SS_ONSTACK]);
        assert_eq!(stack.replace(new, 0x12000), Err(Errno::PERM));
    }
}
