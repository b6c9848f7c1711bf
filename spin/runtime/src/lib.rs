//! The runtime inside the process: it loads the program, runs it natively or tracked, and makes its visits.
//!
//! Each of the program's threads is a `guest::Task`. All tasks share one `guest::Process` under one lock, which
//! a task gives up only to run natively or to wait in the kernel.
//!
//! The modules are in layers, and each uses only those below it. A folder's `mod.rs` lists all that it offers.
//!
//! | Module | Job |
//! | --- | --- |
//! | `start`, `doctor` | Make the first task, and say which libraries a file holds |
//! | `run` | The run loop, which alone moves, blocks or stops the process |
//! | `syscall`, `summaries` | Handle a system call, and a summarised function's entry or return |
//! | `signals` | Delivers signals and faults |
//! | `visit` | Call visits and process visits, and the refusals and stops that are reported at home |
//! | `events` | Announces what happens, to `study` and `trace`, which record it |
//! | `guest` | The state of a thread and of the process |
//! | `loader`, `memory`, `objects`, `unwind`, `secrets` | The address space, the code in it, and what labels mean |
//! | `stderr`, `spry`, `codec` | Messages to the user, requests to the daemon, and converting to and from a delta's messages |
//! | `platform` | Raw system calls, signal entry, and the switch between runtime and program |

mod codec;
mod doctor;
mod events;
mod guest;
mod loader;
mod memory;
mod objects;
mod platform;
mod run;
mod secrets;
mod signals;
mod spry;
mod start;
mod stderr;
mod study;
mod summaries;
mod syscall;
mod trace;
mod unwind;
mod visit;

pub use doctor::libraries_in;
pub use guest::settings::Settings;
pub use guest::study::Detail;
pub use loader::Program;
pub use platform::tricks::Trick;
pub use start::{Options, resume, run};
pub use syscall::RESUME;

/// The exit status for a failure of Spin's own.
pub const FAILURE: i32 = 125;

#[global_allocator]
static HEAP: platform::erasing::Erasing = platform::erasing::Erasing;
