//! Calls that the runtime answers itself, or follows, because it keeps the state that they change.

mod anywhere;
mod environment;
mod exec;
mod fd_table;
mod fork;
mod handover;
mod limits;
mod mapping;
mod remap;
mod thread;
mod vfork;

pub use self::anywhere::answer_anywhere;
pub use self::environment::{erase_first_stack, exec_inputs};
pub use self::exec::exec;
pub use self::fd_table::{assign, hide_own_descriptors, renumber, status_flags, update};
pub use self::fork::clone_task;
pub use self::handover::{Handover, RESUME};
pub use self::limits::resource_limit;
pub use self::mapping::{attach_segment, change_mapping, choose, detach_segment, is_anonymous, lock_all};
pub use self::thread::{arch_prctl, exit_process, exit_thread};
