//! A switch for each speed trick, so that its gain can be measured and the slow path can check it.
//!
//! `spin --without TRICK` turns one off, and `make eval EVAL="--only tricks"` measures each.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, clap::ValueEnum, Serialize, Deserialize)]
pub enum Trick {
    /// Patching busy system calls, so that they enter the runtime without a signal
    Stubs,
    /// Making plain system calls without leaving native mode
    FastPath,
    /// Also `open` and `stat`
    FastNames,
    /// Not opening a file again to `stat` it, while it is unchanged
    StatCache,
    /// Reading a stand-in without asking home's Spry
    LocalStandIns,
    /// Forking a parent's twin, in place of planting one for its child
    TwinForking,
    /// Not suspending a call to a quick owner while the event loop is idle
    IdleWait,
    /// Letting an event loop run during a call visit
    Suspension,
    /// Not asking the kernel for written pages while there has been no fault
    ScanSkipping,
}

static OFF: AtomicU32 = AtomicU32::new(0);

impl Trick {
    pub fn is_on(self) -> bool {
        OFF.load(Relaxed) & 1 << self as u32 == 0
    }

    pub fn turn_off(self) {
        OFF.fetch_or(1 << self as u32, Relaxed);
    }
}
