//! The runtime inside the process: loader, modes, system calls and moves.
//!
//! Each of the program's threads is a [`task::Task`]: a loop that runs the program, natively or
//! tracked, until something needs the runtime. All tasks share one [`process::Process`] under one
//! lock, which a task gives up only to run natively or to wait in the kernel.
//!
//! From the bottom: `machine`, `memory`, `loader` and `secrets` hold state and know nothing of tasks;
//! nor do `objects` and `unwind`, which name code, `spry`, which talks to the daemon, or `stderr`.
//! `signals`, `summaries`, `stand_ins`, `moves` and `calls` are what a task does when the program stops, and `report`,
//! `warnings`, `trace` and `study` tell of it. These extend `Task` or `Process`, and call one another.
//! `start` makes the first task.

mod calls;
mod loader;
mod machine;
mod memory;
mod moves;
mod objects;
mod process;
mod report;
mod secrets;
mod signals;
mod spry;
mod stand_ins;
mod start;
mod stderr;
mod study;
mod summaries;
mod task;
mod trace;
mod unwind;
mod warnings;

pub use loader::Program;
pub use start::{Options, RESUME, resume, run};
pub use study::Detail;

/// The exit status for a failure of Spin's own.
pub const FAILURE: i32 = 125;

#[global_allocator]
static HEAP: machine::allocator::Erasing = machine::allocator::Erasing;
