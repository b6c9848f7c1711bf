//! Foreign bytes may be copied and overwritten. Anything else needs their values.

use crate::bench::{Bench, CODE, DATA, STACK, foreign, part, secret};
use taint::layout::PAGE;
use taint::regs::{RAX, RBX, RCX, STATUS_FLAGS, X87, gpr, vector};
use taint::{Exit, Run};

const OUT: u64 = DATA + PAGE;

#[track_caller]
fn copies(code: &[u8], before: &[Run], after: &[Run]) {
    let mut bench = Bench::new();
    let exit = bench.run_with(code, before);
    assert!(matches!(exit, Exit::Hook), "{exit:?}");
    assert_eq!(bench.engine.labels.all_runs(), after);
}

/// The first instruction must wait for these bytes, and change nothing.
#[track_caller]
fn needs(code: &[u8], before: &[Run], expected: &[Run]) {
    let mut bench = Bench::new();
    let exit = bench.run_with(code, before);
    assert!(matches!(&exit, Exit::Foreign { needs } if needs == expected), "{exit:?}");
    assert_eq!((bench.cpu.rip, &bench.engine.labels.all_runs()[..]), (CODE, before));
}

#[test]
fn copies_carry_origins() {
    let hole = foreign(DATA + 2..DATA + 6, 100);
    let through_the_stack =
        code!("mov rax, [rsi]", "push rax", "pop qword ptr [rdi]", "movzx eax, word ptr [rdi + 5]");
    let stack = foreign(STACK - 6..STACK - 2, 100);
    copies(
        through_the_stack,
        &[hole],
        &[hole, foreign(OUT + 2..OUT + 6, 100), stack, foreign(part(gpr(RAX), 0..1), 103)],
    );
    let shuffled = code!("movdqu xmm0, [rsi]", "pslldq xmm0, 11");
    copies(shuffled, &[hole], &[hole, foreign(part(vector(0), 13..16), 100)]);
    copies(
        code!("xchg rax, rbx"),
        &[foreign(gpr(RAX), 1), secret(gpr(RBX))],
        &[secret(gpr(RAX)), foreign(gpr(RBX), 1)],
    );
}

#[test]
fn a_bulk_copy_stays_one_run() {
    let hole = foreign(DATA + 1..DATA + 4000, 7);
    copies(
        code!("add rdi, 2000", "mov ecx, 4096", "rep movsb"),
        &[hole],
        &[hole, foreign(OUT + 2001..OUT + 6000, 7)],
    );
}

#[test]
fn a_masked_move_takes_only_what_it_selects() {
    require!("avx512bw");
    let hole = foreign(DATA + 3..DATA + 40, 50);
    let copy =
        code!("mov eax, 15", "kmovd k1, eax", "vmovdqu8 zmm16{k1}{z}, [rsi]", "vmovdqu8 [rdi]{k1}, zmm16");
    copies(copy, &[hole], &[hole, foreign(OUT + 3..OUT + 4, 50), foreign(part(vector(16), 3..4), 50)]);
}

#[test]
fn saving_and_restoring_registers_carries_origins() {
    let holes = [foreign(part(vector(2), 4..9), 10), foreign(X87.start + 5..X87.end, 200)];
    copies(
        code!("fxsave [rdi]", "pxor xmm2, xmm2", "fxrstor [rdi]", "mov ecx, 512", "rep stosb"),
        &holes,
        &holes,
    );
    require!("xsavec");
    let compacted =
        code!("mov eax, 7", "xsavec [rdi]", "pxor xmm2, xmm2", "xrstor [rdi]", "mov ecx, 999", "rep stosb");
    copies(compacted, &holes, &holes);
}

#[test]
fn overwriting_needs_nothing() {
    let holes = [
        foreign(OUT..OUT + 8, 1),
        foreign(gpr(RAX), 20),
        foreign(part(vector(0), 0..16), 40),
        foreign(STATUS_FLAGS, 90),
    ];
    copies(code!("imul ebx, ecx", "xor eax, eax", "pxor xmm0, xmm0", "mov [rdi], rax"), &holes, &[]);
}

#[test]
fn computing_needs_every_labelled_input() {
    let (hole, local, unused) = (foreign(DATA + 1..DATA + 3, 5), secret(gpr(RAX)), foreign(gpr(RBX), 9));
    needs(code!("add rax, [rsi]"), &[hole, local, unused], &[hole, local]);
    needs(code!("cmp byte ptr [rsi + 2], 0"), &[hole], &[foreign(DATA + 2..DATA + 3, 6)]);
}

#[test]
fn branching_and_addressing_need_the_bytes() {
    let flags = foreign(STATUS_FLAGS, 0);
    needs(code!("jz 2f", "2:"), &[flags], &[foreign(part(STATUS_FLAGS, 3..4), 3)]);
    for code in [
        code!("mov bl, [rsi + rcx]"),
        code!("mov [rdi + rcx], bl"),
        code!("rep stosb"),
        code!("jrcxz 2f", "2:"),
    ] {
        needs(code, &[foreign(gpr(RCX), 1)], &[foreign(gpr(RCX), 1)]);
    }
    needs(code!("ret"), &[foreign(STACK..STACK + 8, 1)], &[foreign(STACK..STACK + 8, 1)]);
}
