//! What a summary's expressions may learn of a call.

use std::process::Command;

use summary::{Expr, Machine, Region};
use taint::Label;
use taint::layout::PAGE;

use super::operands::{Lack, Operands};
use crate::guest::open_call::Arguments;
use crate::memory::limits::Limits;
use crate::memory::{Memory, READ_WRITE};

const PUBLIC: u64 = 0x10_0000;
const SECRET: u64 = PUBLIC + 8;
const HOLE: u64 = PUBLIC + 16;
/// The second is labelled.
const ARGUMENTS: Arguments = Arguments { values: [7, 0, 0, 0, 0, 0], hidden: 0b10 };

/// A process has room for one `Memory`, so this runs the calling test again in a process of its own.
fn with_memory(test: fn(&Memory)) {
    const ALONE: &str = "SPIN_TEST_ALONE";
    if std::env::var_os(ALONE).is_none() {
        let mut again = Command::new(std::env::current_exe().unwrap());
        let output = again.args(["--exact", std::thread::current().name().unwrap()]).env(ALONE, "1").output();
        let output = String::from_utf8(output.unwrap().stdout).unwrap();
        return assert!(output.contains(" 1 passed"), "{output}");
    }
    let mut memory = Memory::new(Limits::take_over()).unwrap();
    memory.map_anonymous(PUBLIC..PUBLIC + PAGE, READ_WRITE).unwrap();
    memory.store(PUBLIC, [1u64, 2]).unwrap();
    memory.set_label(SECRET..SECRET + 8, Label(1), 0);
    memory.set_label(HOLE..HOLE + 8, Label::FOREIGN, HOLE);
    test(&memory)
}

#[test]
fn on_entry_nothing_labelled_has_a_value() {
    with_memory(|memory| {
        let mut operands = Operands::on_entry(memory, ARGUMENTS);
        assert_eq!([PUBLIC, SECRET].map(|at| operands.load(at, 8)), [Some(1), None]);
        assert_eq!([0, 1].map(|position| operands.argument(position)), [Some(7), None]);
        assert!(matches!(operands.lack, Some(Lack::Argument(1))));
    });
}

#[test]
fn an_input_may_be_found_through_a_secret_but_a_hole_must_be_fetched() {
    with_memory(|memory| {
        let mut operands = Operands::for_input(memory, ARGUMENTS);
        assert_eq!([SECRET, HOLE].map(|at| operands.load(at, 8)), [Some(2), None]);
        assert!(operands.needs.iter().map(|run| (run.start, run.length)).eq([(HOLE, 8)]));
    });
}

#[test]
fn a_region_must_be_wholly_mapped() {
    with_memory(|memory| {
        let mut operands = Operands::on_entry(memory, ARGUMENTS);
        let region = |size| Region { at: Expr::Integer(PUBLIC), size: Expr::Integer(size) };
        assert_eq!(operands.region(&region(PAGE)), Some(PUBLIC..PUBLIC + PAGE));
        assert_eq!(operands.region(&region(PAGE + 1)), None);
        assert!(matches!(operands.lack, Some(Lack::Mapping)));
    });
}
