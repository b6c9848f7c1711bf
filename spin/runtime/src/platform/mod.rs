//! The lowest layer: raw system calls, signal entry and the switch between runtime and program.
//! Nothing here knows about labels or policy.

pub mod descriptors;
pub mod erasing;
pub mod keys;
pub mod lock;
pub mod signal;
pub mod stub;
pub mod switch;
pub mod sys;
pub mod tcb;
pub mod tricks;
