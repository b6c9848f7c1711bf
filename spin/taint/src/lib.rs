//! Byte labels, propagation rules and the translator.
//!
//! An [`Engine`] runs a thread of the program while keeping its [`Labels`] up to date, and returns an
//! [`Exit`] whenever it needs the runtime. The program's instructions always run on the real CPU.
//!
//! | module | job |
//! | --- | --- |
//! | `labels` | stores the labels of memory and registers, and the origins of foreign bytes |
//! | `rules` | says which output bytes of an instruction depend on which input bytes |
//! | `step` | runs one instruction and applies its rule |
//! | `translate` | turns recorded steps into code that repeats them while the labels stay the same |
//! | `machine` | switches between Rust and generated code |

#![expect(
    clippy::result_large_err,
    reason = "an exit holds a `siginfo_t`, and boxing it would slow every fault"
)]

mod assembler;
mod cpu;
mod engine;
mod exit;
mod labels;
pub mod layout;
mod machine;
mod operand;
pub mod regs;
mod rules;
mod source;
mod step;
mod translate;

pub use cpu::{Cpu, Xsave, measure_cpu};
pub use engine::{Engine, interrupt};
pub use exit::{Code, Exit};
pub use labels::tags::{Tag, Tags};
pub use labels::{Label, Labels, Origin, Run};
pub use machine::on_fault;
pub use operand::address_of;
pub use source::LONGEST_INSTRUCTION;
pub use step::control::Culprit;
pub use step::text::LINE_ENDS;
