//! Byte labels, propagation rules and the translator.
#![allow(dead_code)]

mod cpu;
mod engine;
mod exit;
mod labels;
pub mod layout;
pub mod regs;

pub use cpu::{Cpu, Xsave};
pub use engine::{Engine, interrupt, on_fault};
pub use exit::{Code, Exit};
pub use labels::{Label, Labels, Origin, Run};
