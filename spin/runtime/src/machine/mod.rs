//! The lowest layer: raw system calls, signal entry and the switch between runtime and program.
//! Nothing here knows about labels or policy.

pub mod allocator;
pub mod descriptors;
pub mod gate;
pub mod keys;
pub mod lock;
pub mod shortcut;
pub mod signal;
pub mod switch;
pub mod sys;
