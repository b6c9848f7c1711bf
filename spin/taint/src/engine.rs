//! The engine's interface. It has no rule yet, so it stops at every instruction.

use crate::{Code, Cpu, Exit, Label, Labels};
use std::io;
use std::ops::Range;

pub struct Engine {
    pub labels: Labels,
    lowest_sp: u64,
}

impl Engine {
    pub fn new() -> io::Result<Self> {
        Ok(Self { labels: Labels::new()?, lowest_sp: u64::MAX })
    }
    pub fn run(&mut self, _: &mut Cpu, _: &impl Code, _budget: u32) -> Exit {
        Exit::Stop { reason: "the instruction has no rule".into(), label: Label::PUBLIC }
    }
    pub fn step(&mut self, cpu: &mut Cpu, code: &impl Code) -> (Exit, Option<Range<u64>>) {
        (self.run(cpu, code, 1), None)
    }
    pub fn pass_hook(&mut self) {}
    pub fn invalidate(&mut self, _: Range<u64>) {}
    pub fn flush(&mut self) {}
    pub fn lowest_sp(&self) -> u64 {
        self.lowest_sp
    }
    pub fn set_lowest_sp(&mut self, sp: u64) {
        self.lowest_sp = sp;
    }
}

pub fn interrupt() {}

/// # Safety
/// The arguments are those of a signal handler.
pub unsafe fn on_fault(_signal: i32, _: *const libc::siginfo_t, _: *mut libc::ucontext_t) -> bool {
    false
}
