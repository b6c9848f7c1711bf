//! The label store against a plain array, and the flat register file.

use crate::bench::{Bench, DATA, foreign, secret};
use crate::generate;
use fastrand::Rng;
use taint::layout::{PAGE, PROGRAM_END};
use taint::{Cpu, Label, Run, regs};

#[test]
fn labels_and_origins_follow_a_simple_model() {
    const SIZE: u64 = 300;
    let mut bench = Bench::new();
    let labels = &mut bench.engine.labels;
    let mut rng = Rng::with_seed(0);
    // Across a page boundary, and across many registers.
    let starts = [DATA + PAGE - SIZE / 2, regs::ALL.start];
    let mut model = vec![(Label::PUBLIC, 0); 2 * SIZE as usize];
    for _ in 0..1500 {
        let length = rng.u64(..40);
        let [(to, place), (from, source)] = [(); 2].map(|()| {
            let (area, offset) = (rng.u64(..2), rng.u64(..SIZE - length));
            ((area * SIZE + offset) as usize, starts[area as usize] + offset)
        });
        if rng.bool() {
            labels.copy(source, place, length);
            model.copy_within(from..from + length as usize, to);
        } else {
            let (label, origin) =
                [(Label::PUBLIC, 0), (Label(3), 0), (Label::FOREIGN, rng.u64(..999))][rng.usize(..3)];
            labels.set(Run { start: place, length, label, origin });
            (0..length).for_each(|n| {
                model[to + n as usize] = (label, if label.is_foreign() { origin + n } else { 0 })
            });
        }
        let mut found = vec![(Label::PUBLIC, 0); model.len()];
        let labelled = labels.all_runs().into_iter().flat_map(|run| run.places());
        assert!(labels.labelled(0..u64::MAX).into_iter().flatten().eq(labelled));
        for run in labels.all_runs() {
            let area = usize::from(run.start >= starts[1]);
            for n in 0..run.length {
                let origin = if run.label.is_foreign() { run.origin + n } else { run.origin };
                found[area * SIZE as usize + (run.start + n - starts[area]) as usize] = (run.label, origin);
            }
        }
        assert_eq!(found, model);
        let union =
            model[from..from + length as usize].iter().fold(Label::PUBLIC, |union, byte| union | byte.0);
        assert_eq!(labels.union(source..source + length), union);
    }
}

#[test]
fn huge_ranges_cost_only_their_admitted_pages() {
    let mut bench = Bench::new();
    let labels = &mut bench.engine.labels;
    let runs = [secret(5..PAGE + 1), foreign(PROGRAM_END - 2..PROGRAM_END, 1), foreign(regs::gpr(0), 3)];
    runs.into_iter().for_each(|run| labels.set(run));
    assert_eq!(labels.runs(0..u64::MAX), runs);
    assert_eq!(labels.admitted(), &[0, PAGE, PROGRAM_END - PAGE].into());
    labels.clear(PAGE..PROGRAM_END);
    assert_eq!([0, PAGE].map(|page| labels.page_is_clean(page)), [false, true]);
    assert!(!labels.registers_clean());
    labels.clear(0..u64::MAX);
    assert!(labels.registers_clean() && labels.union(0..u64::MAX).is_public());
}

#[test]
fn equal_registers_flatten_to_equal_bytes() {
    let mut bench = Bench::new();
    bench.load(code!("nop"));
    // Through the CPU and back.
    let state = generate::state(&mut Rng::with_seed(0));
    assert_eq!(bench.natively(&state).unwrap().cpu.flatten(), state.cpu.flatten());

    // What a component held before it was reset does not show.
    let mut stale = Cpu::new();
    stale.xsave.bytes_mut()[32..416].fill(0xaa);
    assert_eq!(stale.flatten(), Cpu::new().flatten());

    for (places, offset) in Cpu::xsave_map() {
        let value = &state.cpu.flatten()[regs::offsets(places.clone())];
        assert_eq!(&state.cpu.xsave.bytes()[*offset..][..value.len()], value);
    }
}

#[test]
fn any_flat_bytes_give_a_state_that_runs() {
    let mut bench = Bench::new();
    for byte in [0, 0xff] {
        bench.cpu.unflatten(&[byte; regs::BYTES]);
        assert!(matches!(bench.run_with(code!("pxor xmm0, xmm0"), &[]), taint::Exit::Hook));
    }
}
