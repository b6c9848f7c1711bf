//! The engine against the real CPU. `TAINT_ROUNDS=50 cargo test --release -p taint` searches for longer.

#[macro_use]
mod bench;
mod control;
mod exact;
mod exits;
mod foreign;
mod generate;
mod known;
mod labels;
mod native;
mod programs;
mod soundness;
