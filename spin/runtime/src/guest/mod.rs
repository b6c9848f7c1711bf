//! The program as the runtime keeps it: each thread, and the state that the threads share.
//!
//! Nothing here moves the process, traces or makes a call for the program. The parts above do that, on a [`Task`].

pub mod action;
pub mod exposure;
pub mod fibers;
pub mod files;
pub mod lifecycle;
pub mod migration;
pub mod open_call;
pub mod policy_version;
pub mod process;
pub mod role;
pub mod seccomp;
pub mod secret_input;
pub mod served_call;
pub mod settings;
pub mod signals;
pub mod sites;
pub mod stack;
pub mod stand_ins;
pub mod stubs;
pub mod study;
pub mod task;
pub mod tracer;

pub use self::action::{Action, Step};
pub use self::process::Process;
pub use self::task::Task;
