//! What stays clean: each refined rule labels exactly the bytes expected.

#![expect(clippy::single_range_in_vec_init, reason = "these are lists of ranges")]

use crate::bench::{Bench, DATA, STACK, part, secret, write};
use std::ops::Range;
use taint::layout::PAGE;
use taint::regs::{FLAGS, MXCSR, RAX, RBX, RCX, RDX, STATUS_FLAGS, X87, gpr, mask, vector};
use taint::{Exit, Label, Run};

/// Where `rdi` points. `rsi` points at the start of the data.
const OUT: u64 = DATA + PAGE;
const CF: Range<u64> = FLAGS.start..FLAGS.start + 1;
const OF: Range<u64> = FLAGS.start + 5..FLAGS.start + 6;

fn r(register: usize, bytes: Range<u64>) -> Range<u64> {
    part(gpr(register), bytes)
}

fn v(register: usize, bytes: Range<u64>) -> Range<u64> {
    part(vector(register), bytes)
}

/// Checks all the places that are labelled afterwards, leaving out the flags unless `outputs` names one.
#[track_caller]
fn expect<const M: usize, const N: usize>(code: &[u8], inputs: [Range<u64>; M], outputs: [Range<u64>; N]) {
    let mut bench = Bench::new();
    let exit = bench.run_with(code, &inputs.map(secret));
    assert!(matches!(exit, Exit::Hook), "{exit:?}");
    let mut expected: Vec<_> = outputs.into_iter().flatten().collect();
    expected.sort();
    let flags_count = expected.iter().any(|place| FLAGS.contains(place));
    let labelled = bench.engine.labels.all_runs().into_iter().flat_map(|run| run.places());
    let labelled: Vec<_> = labelled.filter(|place| flags_count || !FLAGS.contains(place)).collect();
    assert_eq!(format!("{labelled:x?}"), format!("{expected:x?}"));
}

#[test]
fn moves_and_extensions() {
    expect(code!("mov rbx, rax"), [r(RAX, 2..3)], [r(RAX, 2..3), r(RBX, 2..3)]);
    expect(code!("mov eax, eax"), [r(RAX, 3..8)], [r(RAX, 3..4)]);
    expect(code!("mov ax, 1"), [gpr(RAX)], [r(RAX, 2..8)]);
    expect(code!("mov bl, ah"), [r(RAX, 1..2)], [r(RAX, 1..2), r(RBX, 0..1)]);
    expect(code!("movzx eax, ax"), [gpr(RAX)], [r(RAX, 0..2)]);
    expect(code!("movsx eax, ax"), [r(RAX, 0..1)], [r(RAX, 0..1)]);
    expect(code!("movsx eax, ax"), [r(RAX, 1..2)], [r(RAX, 1..4)]);
    expect(code!("bswap rax"), [r(RAX, 1..2)], [r(RAX, 6..7)]);
    expect(code!("xchg [rdi], rax"), [r(RAX, 1..2)], [OUT + 1..OUT + 2]);
    expect(code!("push rax", "pop rbx", "push 0", "xor eax, eax"), [r(RAX, 5..6)], [r(RBX, 5..6)]);
    expect(code!("call 2f", "2:"), [STACK - 9..STACK], [STACK - 9..STACK - 8]);
    expect(code!("mov rax, fs:[rsi]"), [DATA + 1..DATA + 2], [DATA + 1..DATA + 2, r(RAX, 1..2)]);
}

#[test]
fn idioms_that_give_a_constant() {
    expect(code!("xor eax, eax"), [gpr(RAX), STATUS_FLAGS], []);
    expect(code!("sub rax, rax", "setc bl"), [gpr(RAX), STATUS_FLAGS], []);
    expect(code!("pxor xmm1, xmm1", "pcmpeqd xmm2, xmm2"), [v(1, 0..16), v(2, 0..16)], []);
    expect(code!("clc", "sbb eax, eax"), [gpr(RAX)], []);
    expect(code!("or eax, -1"), [gpr(RAX)], []);
}

#[test]
fn logic_shifts_and_arithmetic() {
    expect(code!("xor rax, rbx"), [r(RBX, 3..4)], [r(RAX, 3..4), r(RBX, 3..4)]);
    expect(code!("and eax, 0xf00"), [gpr(RAX)], [r(RAX, 1..2)]);
    expect(code!("test eax, 0xff", "setz bl"), [r(RAX, 1..2)], [r(RAX, 1..2)]);
    expect(code!("shl rax, 16"), [r(RAX, 1..2)], [r(RAX, 3..4)]);
    expect(code!("shr rax, 4"), [r(RAX, 1..2)], [r(RAX, 0..2)]);
    expect(code!("shr rax, 8"), [r(RAX, 0..1)], []);
    expect(code!("sar eax, 16"), [r(RAX, 3..4)], [r(RAX, 1..4)]);
    expect(code!("rol eax, 8"), [r(RAX, 3..4)], [r(RAX, 0..1)]);
    expect(code!("add eax, 1"), [r(RAX, 2..3)], [r(RAX, 2..4)]);
    expect(code!("lea rax, [rbx + 4 * rax]"), [r(RAX, 5..6)], [r(RAX, 5..8)]);
}

#[test]
fn flags() {
    expect(code!("adc eax, 0"), [CF], [r(RAX, 0..4), STATUS_FLAGS]);
    expect(code!("inc eax"), [STATUS_FLAGS], [CF]);
    expect(code!("seto al", "setc bl"), [OF], [r(RAX, 0..1), OF]);
    expect(code!("cmovc eax, ebx"), [CF], [r(RAX, 0..4), CF]);
    expect(code!("cmovc rax, rbx"), [r(RAX, 1..2), r(RBX, 6..7)], [r(RAX, 1..2), r(RAX, 6..7), r(RBX, 6..7)]);
    expect(code!("shl rax, cl"), [CF], [CF]);
    expect(code!("cmp eax, 0", "je 2f", "2: mov ebx, 1"), [r(RAX, 0..1)], [r(RAX, 0..1)]);
    require!("adx");
    expect(code!("adox rax, rbx"), [CF], [CF]);
}

#[test]
fn a_labelled_address_labels_what_it_loads() {
    expect(code!("movzx eax, byte ptr [rsi + rax]"), [r(RAX, 0..1)], [r(RAX, 0..1)]);
    expect(code!("mov rbx, rsi", "xlatb"), [r(RAX, 0..1)], [r(RAX, 0..1)]);
    require!("avx2");
    let gather = code!("vpcmpeqd xmm2, xmm2, xmm2", "vpgatherdd xmm0, [rsi + 4 * xmm1], xmm2");
    expect(gather, [v(1, 4..5)], [v(0, 4..8), v(1, 4..5)]);
}

#[test]
fn a_secret_and_its_neighbours_stay_apart_in_vectors() {
    let pair = code!("movq xmm0, rax", "movq xmm1, rbx", "punpcklqdq xmm0, xmm1", "movups [rdi], xmm0");
    expect(pair, [r(RAX, 0..1)], [r(RAX, 0..1), v(0, 0..1), OUT..OUT + 1]);
    expect(code!("movhps xmm0, [rsi]"), [v(0, 7..9)], [v(0, 7..8)]);
    expect(code!("pshufd xmm0, xmm0, 0x1b"), [v(0, 1..2)], [v(0, 13..14)]);
    expect(code!("psrldq xmm0, 3"), [v(0, 2..5)], [v(0, 0..2)]);
    expect(code!("paddq xmm0, xmm1"), [v(0, 9..10)], [v(0, 8..16)]);
    expect(code!("pand xmm0, xmm1"), [v(0, 9..10)], [v(0, 9..10)]);
    require!("sse4.1");
    expect(code!("pinsrb xmm0, eax, 5"), [gpr(RAX)], [gpr(RAX), v(0, 5..6)]);
    expect(code!("pextrq rax, xmm0, 1"), [v(0, 7..9)], [v(0, 7..9), r(RAX, 0..1)]);
    let swap = code!("mov eax, 0x80808003", "movd xmm1, eax", "pshufb xmm0, xmm1");
    expect(swap, [v(0, 3..4)], [v(0, 0..1)]);
}

#[test]
fn counter_mode_keeps_a_secret_and_its_neighbours_apart() {
    require!("aes");
    expect(code!("aesenclast xmm0, xmm1"), [v(1, 7..9)], [v(0, 7..9), v(1, 7..9)]);
    expect(code!("aesenclast xmm0, xmm1"), [v(0, 7..9)], [v(0, 0..16)]);
}

#[test]
fn upper_halves() {
    require!("avx2");
    expect(code!("movaps xmm0, xmm1"), [v(0, 0..32)], [v(0, 16..32)]);
    expect(code!("vmovaps xmm0, xmm1"), [v(0, 0..32)], []);
    expect(code!("vzeroupper"), [v(3, 0..32)], [v(3, 0..16)]);
    expect(code!("vzeroall"), [v(3, 0..32)], []);
    expect(code!("vinserti128 ymm0, ymm1, xmm0, 1"), [v(0, 2..3)], [v(0, 18..19)]);
}

#[test]
fn masks() {
    require!("avx512bw");
    let store = code!("mov eax, 6", "kmovd k1, eax", "vmovdqu8 [rdi]{k1}, zmm0");
    expect(store, [v(0, 0..2), OUT + 2..OUT + 4], [v(0, 0..2), OUT + 1..OUT + 2, OUT + 3..OUT + 4]);
    let load = code!("mov eax, 3", "kmovd k1, eax", "vmovdqu8 zmm0{k1}{z}, [rsi]");
    expect(load, [DATA + 1..DATA + 9], [DATA + 1..DATA + 9, v(0, 1..2)]);
    expect(code!("vpcmpeqb k1, zmm0, zmm1", "vpxord zmm0, zmm0, zmm0"), [v(0, 0..1)], [mask(1)]);
}

#[test]
fn a_translated_shuffle_follows_its_control() {
    require!("ssse3");
    for shuffle in [code!("movd xmm1, [rsi]", "pshufb xmm0, xmm1"), code!("pshufb xmm0, [rsi]")] {
        let mut bench = Bench::new();
        bench.load(shuffle);
        for position in [0, 1, 0, 3, 1] {
            write(DATA, &(5u32 << (8 * position)).to_le_bytes());
            bench.reset(&bench.state(), &[secret(v(0, 5..6))]);
            assert!(matches!(bench.run(), Exit::Hook));
            assert_eq!(bench.engine.labels.all_runs(), [secret(v(0, position..position + 1))]);
        }
    }
}

#[test]
fn floating_point() {
    let status = MXCSR.start..MXCSR.start + 1;
    expect(code!("addsd xmm0, xmm1", "addsd xmm2, xmm3"), [v(0, 0..1)], [v(0, 0..8), status]);
    expect(code!("cvtsi2sd xmm0, eax"), [v(0, 0..9)], [v(0, 8..9)]);
    let x87 = code!("fld dword ptr [rsi]", "fnstcw [rdi]");
    expect(x87, [DATA..DATA + 1], [DATA..DATA + 1, X87.start + 2..X87.end]);
}

#[test]
fn strings() {
    let source = DATA + 5..DATA + 7;
    expect(
        code!("mov ecx, 100", "rep movsb"),
        [source.clone(), OUT..OUT + 101],
        [source, OUT + 5..OUT + 7, OUT + 100..OUT + 101],
    );
    expect(
        code!("mov ecx, 2", "rep stosd"),
        [r(RAX, 1..2)],
        [r(RAX, 1..2), OUT + 1..OUT + 2, OUT + 5..OUT + 6],
    );
    // An overlapping copy repeats its first bytes.
    let smear = code!("lea rdi, [rsi + 2]", "mov ecx, 4", "rep movsb");
    expect(smear, [DATA..DATA + 1], [DATA..DATA + 1, DATA + 2..DATA + 3, DATA + 4..DATA + 5]);
    let backward = code!("std", "add rsi, 16", "mov ecx, 2", "rep movsq", "cld");
    expect(backward, [DATA + 15..DATA + 17], [DATA + 15..DATA + 17, OUT - 1..OUT + 1]);
}

#[test]
fn lazy_binding_keeps_register_labels_exact() {
    require!("xsavec");
    require!("avx");
    let resolve = code!(
        "mov eax, 0xee",
        "xor edx, edx",
        "xsavec [rdi]",
        "vzeroall",
        "xrstor [rdi]",
        "xor eax, eax",
        "mov ecx, 3000",
        "rep stosb"
    );
    expect(resolve, [v(1, 3..4), v(9, 15..18), gpr(RCX), gpr(RDX)], [v(1, 3..4), v(9, 15..18)]);
}

#[test]
fn labels_combine_by_union() {
    let mut bench = Bench::new();
    write(DATA, &[3]);
    let other = Run { label: Label(4), ..secret(DATA..DATA + 1) };
    bench.run_with(code!("add al, [rsi]"), &[secret(r(RAX, 0..1)), other]);
    assert_eq!((bench.cpu.gpr[RAX], bench.engine.labels.get(gpr(RAX).start)), (3, Label(5)));
}
