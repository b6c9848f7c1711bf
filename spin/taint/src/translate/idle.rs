//! Hooks that matter only at times. Translated code reads a switch at each, and goes through if it is idle.

use super::cache::{Cache, Reason};
use crate::assembler::at;
use crate::layout::{CONTEXT, Mapping, PAGE};
use crate::regs;
use iced_x86::{Code, ConditionCode, Instruction, Register};
use rustc_hash::FxHashMap;
use std::io;

/// A byte for each hook, which is zero while it is idle.
const SWITCHES: u64 = CONTEXT + PAGE;

pub struct IdleHooks {
    _switches: Mapping,
    /// By hook, the address of its switch. A hook that has none is never idle.
    places: FxHashMap<u64, u64>,
}

impl IdleHooks {
    pub fn new() -> io::Result<Self> {
        let switches = Mapping::new(SWITCHES, PAGE, libc::PROT_READ | libc::PROT_WRITE)?;
        Ok(Self { _switches: switches, places: FxHashMap::default() })
    }

    pub fn set(&mut self, hook: u64, is_idle: bool) {
        let count = self.places.len() as u64;
        if is_idle && count < PAGE {
            self.places.entry(hook).or_insert(SWITCHES + count);
        }
        if let Some(&place) = self.places.get(&hook) {
            // SAFETY: it is in the mapping, and translated code runs only while `self` is borrowed mutably.
            unsafe { *(place as *mut bool) = !is_idle };
        }
    }

    pub fn is_idle(&self, hook: u64) -> bool {
        // SAFETY: as above.
        self.places.get(&hook).is_some_and(|&place| !unsafe { *(place as *const bool) })
    }

    /// Writes code that goes to `entry` while this hook is idle, and otherwise leaves. It must be idle now.
    pub fn bypass(&self, hook: u64, entry: u64, cache: &mut Cache) -> u64 {
        // Such a side exit is never linked.
        let side_exit = cache.new_side_exit(hook, Reason::Budget);
        let (start, stub, hot) = (cache.hot.here(), cache.stub(side_exit), &mut cache.hot);
        hot.spill(regs::RCX);
        hot.op(Instruction::with2(Code::Movzx_r32_rm8, Register::ECX, at(self.places[&hook])));
        let idle = hot.skip_if_rcx_is_zero();
        hot.unspill(1 << regs::RCX);
        hot.jump(ConditionCode::None, stub);
        hot.land(idle);
        hot.unspill(1 << regs::RCX);
        hot.jump(ConditionCode::None, entry);
        start
    }
}
