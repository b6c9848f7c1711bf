//! Checks that a translation leaves out. Its loops run again with other labels, and with pointers that
//! overlap in other ways, and must label what stepping does.

use crate::bench::{Bench, DATA, rounds, secret};
use fastrand::Rng;
use taint::layout::PAGE;
use taint::regs::{RBP, RCX, RDI, RDX, RSI, RSP, gpr};
use taint::{Exit, Label, Run};

const MIDDLE: u64 = DATA + PAGE;

fn lines() -> Vec<&'static [u8]> {
    vec![
        code!("mov rax, [rsi]"),
        code!("mov rbx, [rsi + 8]"),
        code!("movzx eax, byte ptr [rsi + 3]"),
        code!("add rbx, [rdi]"),
        code!("mov r8, [rsi + rdx * 4]"),
        code!("mov r8, [rsp]"),
        code!("movups xmm0, [rsi]"),
        code!("mov [rdi], rax"),
        code!("mov [rdi], r8"),
        code!("mov [rsi + 4], ebx"),
        code!("mov [rsi + rdx * 4], rbx"),
        code!("movups [rdi - 8], xmm0"),
        code!("mov qword ptr [rdi], 0"),
        code!("xor [rdi], rbx"),
        code!("xchg [rsi], r8"),
        code!("xor eax, eax"),
        code!("add rsi, 8"),
        code!("sub rsi, 4"),
        code!("lea rdi, [rdi + 8]"),
        code!("lea rdi, [rsi + 8]"),
        code!("add rdx, 1"),
        code!("dec rsi"),
        code!("xchg rsi, rdi"),
        code!("lodsq"),
        code!("push rax"),
        code!("push qword ptr [rsi]"),
        code!("pop rbx"),
        code!("pop qword ptr [rdi]"),
        code!("mov rsp, rbp"),
    ]
}

#[test]
fn loops_over_overlapping_memory_agree_with_stepping() {
    let (mut bench, lines) = (Bench::new(), lines());
    for seed in 0..300 * rounds() {
        let mut rng = Rng::with_seed(seed);
        let mut code: Vec<u8> =
            (0..rng.u8(2..10)).flat_map(|_| lines[rng.usize(..lines.len())]).copied().collect();
        code.extend(code!("dec ecx"));
        code.extend([0x75, (code.len() as u8 + 2).wrapping_neg()]); // jnz to the start
        bench.load(&code);
        for _ in 0..12 {
            let mut state = bench.state();
            for pointer in [RSI, RDI, RSP, RBP] {
                state.cpu.gpr[pointer] = MIDDLE + 4 * rng.u64(..8) - 16;
            }
            (state.cpu.gpr[RCX], state.cpu.gpr[RDX]) = (5, 0);
            let (mut labels, wide) = (Vec::new(), rng.bool());
            for _ in 0..rng.u8(..3) {
                let start = if wide { MIDDLE - 256 } else { MIDDLE - 32 + 4 * rng.u64(..16) };
                let places = start..if wide { MIDDLE + 256 } else { start + 8 * rng.u64(1..4) };
                labels.push(Run { label: Label(rng.u8(1..3)), ..secret(places) });
            }
            labels.extend(rng.bool().then(|| secret(gpr(0))));
            let [stepped, translated] = [Bench::step_through, Bench::run].map(|advance| {
                [DATA, MIDDLE].into_iter().for_each(|page| bench.engine.labels.retire(page));
                bench.reset(&state, &labels);
                assert!(matches!(advance(&mut bench), Exit::Hook));
                bench.engine.labels.all_runs()
            });
            assert_eq!(translated, stepped, "seed {seed}");
        }
    }
}
