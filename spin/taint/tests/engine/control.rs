//! Control flow that depends on a secret, and the comparisons of text that do not.

use crate::bench::{Bench, CODE, DATA, SECRET, STACK, foreign, part, read, secret, write};
use taint::layout::PAGE;
use taint::regs::{RAX, RCX, RDX, STATUS_FLAGS, gpr, vector};
use taint::{Exit, Label, Run};

const TEXT: Label = Label(2);

/// Runs code with branches allowed, so that it is translated for these labels, and then with them forbidden.
fn forbidden(code: &[u8], labels: &[Run], prepare: impl Fn(&mut Bench)) -> (Exit, u64) {
    let mut bench = Bench::new();
    bench.engine.set_text(TEXT);
    prepare(&mut bench);
    let start = bench.state();
    assert!(matches!(bench.run_with(code, labels), Exit::Hook));
    bench.engine.forbid_branches(SECRET);
    bench.reset(&start, labels);
    (bench.run(), bench.cpu.rip - CODE)
}

#[track_caller]
fn stops(code: &[u8], labels: &[Run], problem: &str) {
    let end = CODE + code.len() as u64;
    let (exit, at) = forbidden(code, labels, |bench| {
        (bench.cpu.gpr[RAX], bench.cpu.gpr[RCX]) = (end, 1);
        [DATA, STACK].into_iter().for_each(|address| write(address, &end.to_le_bytes()));
    });
    assert!(matches!(&exit, Exit::Stop { reason, label: SECRET } if reason.contains(problem)), "{exit:?}");
    assert_eq!(at, 0);
}

#[test]
fn every_kind_of_decision_stops_though_it_was_translated_while_allowed() {
    let (rax, rcx, rdx) = ([secret(gpr(RAX))], [secret(gpr(RCX))], [secret(gpr(RDX))]);
    let memory = [secret(DATA..DATA + 1)];
    stops(code!("jz 2f", "2:"), &[secret(STATUS_FLAGS)], "branches on");
    stops(code!("jrcxz 2f", "2:"), &rcx, "branches on");
    stops(code!("loop 2f", "2:"), &rcx, "branches on");
    stops(code!("jmp rax"), &rax, "jumps to");
    stops(code!("call rax"), &rax, "jumps to");
    stops(code!("jmp [rsi]"), &memory, "jumps to");
    stops(code!("call [rsi]"), &memory, "jumps to");
    stops(code!("jmp [rsi + rdx]"), &rdx, "jumps to");
    stops(code!("call [rsi + rdx]"), &rdx, "jumps to");
    stops(code!("ret"), &[secret(STACK..STACK + 1)], "jumps to");
    stops(code!("rep lodsb"), &rcx, "repeats by");
    stops(code!("repe cmpsb"), &memory, "repeats until");
    stops(code!("repne scasb"), &rax, "repeats until");
    stops(code!("div rcx"), &rcx, "may fault");
    stops(code!("div rcx"), &rdx, "may fault");
    stops(code!("idiv rcx"), &rax, "may fault");
}

/// `code` stores the second word of a vector, one byte of which is labelled, under a labelled mask.
fn stores_as_a_branch_would(code: &[u8], mask: Run) {
    let (out, stored) = (DATA + PAGE, secret(part(vector(0), 5..6)));
    let labels = [secret(out + 4..out + 5), secret(out + 9..out + 10), stored, mask];
    let mut bench = Bench::new();
    bench.engine.set_branching_addresses(SECRET);
    bench.cpu.gpr[RAX] = 0xf0;
    write(DATA + 4, &[0xff; 4]);
    let start = bench.state();
    assert!(matches!(bench.run_with(code, &labels), Exit::Hook));
    let after = bench.engine.labels.runs(out..out + 64);
    assert_eq!(after, [secret(out + 5..out + 6), secret(out + 9..out + 10)]);

    bench.engine.forbid_branches(SECRET);
    bench.reset(&start, &labels);
    assert!(matches!(bench.run(), Exit::Stop { reason, .. } if reason.contains("under a labelled mask")));
}

#[test]
fn a_mask_in_a_vector_labels_nothing_where_its_secret_may_choose() {
    require!("avx2");
    let code = code!("vmovdqu ymm1, [rsi]", "vpmaskmovd [rdi], ymm1, ymm0");
    stores_as_a_branch_would(code, secret(DATA..DATA + 32));
}

#[test]
fn a_mask_register_labels_nothing_where_its_secret_may_choose() {
    require!("avx512bw");
    stores_as_a_branch_would(code!("kmovq k1, rax", "vmovdqu8 [rdi]{k1}, zmm0"), secret(gpr(RAX)));
}

#[test]
fn a_masked_store_takes_no_label_from_an_address_that_a_secret_may_choose() {
    require!("avx2");
    let mut bench = Bench::new();
    bench.engine.set_branching_addresses(SECRET);
    let labels = [secret(gpr(RAX))];
    assert!(matches!(bench.run_with(code!("vpmaskmovd [rdi + rax], ymm1, ymm0"), &labels), Exit::Hook));
    assert_eq!(bench.engine.labels.all_runs(), labels);
}

#[test]
fn what_a_mask_picks_out_has_its_label() {
    require!("avx512bw");
    let mut bench = Bench::new();
    bench.engine.set_branching_addresses(SECRET);
    bench.cpu.gpr[RAX] = 2;
    let code = code!("kmovq k1, rax", "vpcompressd [rdi]{k1}, zmm0");
    assert!(matches!(bench.run_with(code, &[secret(gpr(RAX))]), Exit::Hook));
    assert_eq!(bench.engine.labels.get(DATA + PAGE), SECRET);
}

#[test]
fn only_a_public_loop_that_changes_nothing_is_spinning() {
    let spins = |code: &[u8], labels: &[Run]| {
        let mut bench = Bench::new();
        bench.load(code);
        write(DATA, &[1]);
        // What a call at the start has pushed before.
        let pushed = (CODE + 5).to_le_bytes();
        write(STACK - 8, &pushed);
        bench.reset(&bench.state(), labels);
        let answer = bench.engine.is_spinning(&bench.cpu, &bench.program);
        assert_eq!((read(DATA..DATA + 2), read(STACK - 8..STACK)), (vec![1, 0], pushed.to_vec()));
        answer
    };
    let reading = code!("2:", "pause", "cmp dword ptr [rsi], 0", "jne 2b");
    assert!(spins(reading, &[secret(gpr(RDX))]));
    assert!(spins(code!("2:", "mov al, 1", "xchg [rsi], al", "test al, al", "jnz 2b"), &[]));
    assert!(spins(code!("mov ecx, 2", "2:", "xor eax, eax", "lock cmpxchg [rsi], ecx", "jne 2b"), &[]));
    let calling = code!("2:", "call 3f", "jne 2b", "3:", "cmp byte ptr [rsi], 0", "ret");
    assert!(spins(calling, &[]));
    assert!(!spins(code!("2:", "push rsi", "pop rax", "jmp 2b"), &[]));

    assert!(!spins(reading, &[secret(DATA..DATA + 1)]));
    assert!(!spins(code!("2:", "mov byte ptr [rsi], 1", "jmp 2b"), &[secret(DATA..DATA + 1)]));
    assert!(!spins(code!("2:", "add rcx, [rsi]", "jmp 2b"), &[]));
    assert!(!spins(code!("2:", "inc dword ptr [rsi]", "jmp 2b"), &[]));
    assert!(!spins(code!("2:", "paddd xmm0, [rsi]", "jmp 2b"), &[]));
    assert!(!spins(code!("2:", "jmp 2b"), &[]));
}

#[test]
fn computing_with_a_secret_is_no_decision() {
    let code =
        code!("div rcx", "cmp al, 3", "setb dl", "cmova ebx, ecx", "movzx eax, al", "mov al, [rsi + rax]");
    let (exit, _) = forbidden(code, &[secret(gpr(RAX))], |bench| bench.cpu.gpr[RCX] = 7);
    assert!(matches!(exit, Exit::Hook), "{exit:?}");
}

#[test]
fn a_fault_stops_only_if_a_secret_may_have_caused_it() {
    for (labelled, stops) in [(RCX, true), (RAX, false)] {
        let mut bench = Bench::new();
        bench.engine.forbid_branches(SECRET);
        let Exit::Fault { info, .. } = bench.run_with(code!("add eax, [rcx]"), &[secret(gpr(labelled))])
        else {
            panic!("it does not fault")
        };
        assert_eq!(bench.engine.stop_for_fault(&bench.cpu, &bench.program, &info).is_some(), stops);
    }
}

#[test]
fn a_secret_may_not_pick_out_foreign_bytes() {
    let mut bench = Bench::new();
    let (code, labels) = (code!("mov al, [rsi + rcx]"), [foreign(DATA..DATA + 1, 0), secret(gpr(RCX))]);
    assert!(matches!(bench.run_with(code, &labels), Exit::Foreign { .. }));
    bench.engine.forbid_branches(SECRET);
    assert!(matches!(bench.run_with(code, &labels), Exit::Stop { .. }));
}

#[track_caller]
fn text_passes(code: &[u8], labels: &[Run]) -> bool {
    let text = Run { label: SECRET | TEXT, ..secret(DATA..DATA + 8) };
    let (exit, _) = forbidden(code, &[labels, &[text]].concat(), |_| write(DATA, b"password\n"));
    matches!(exit, Exit::Hook)
}

#[test]
fn a_copy_of_text_is_publicly_unequal_to_a_line_end() {
    assert!(text_passes(code!("cmp byte ptr [rsi], 10", "je 2f", "2:"), &[]));
    assert!(text_passes(code!("movzx eax, byte ptr [rsi]", "cmp eax, 13", "je 2f", "2:"), &[]));
    assert!(text_passes(code!("movdqu xmm0, [rsi]", "movd eax, xmm0", "test al, al", "jz 2f", "2:"), &[]));
    assert!(text_passes(code!("mov dh, 10", "cmp dh, [rsi]", "je 2f", "2:"), &[]));
    assert!(text_passes(code!("mov al, [rsi]", "cmp al, [rsi + 8]", "je 2f", "2:"), &[]));
}

#[test]
fn a_widened_byte_is_publicly_unequal_to_eof() {
    assert!(text_passes(code!("movzx eax, byte ptr [rsi]", "cmp eax, -1", "je 2f", "2:"), &[]));
    assert!(!text_passes(code!("movsx eax, byte ptr [rsi]", "cmp eax, -1", "je 2f", "2:"), &[]));
    assert!(!text_passes(code!("or eax, -1", "mov al, [rsi]", "cmp eax, -1", "je 2f", "2:"), &[]));
}

#[test]
fn nothing_else_is_known_of_text() {
    let (rdx, low) = ([secret(gpr(RDX))], [secret(part(gpr(RDX), 0..1))]);
    assert!(!text_passes(code!("cmp byte ptr [rsi], 11", "je 2f", "2:"), &[]));
    assert!(!text_passes(code!("cmp byte ptr [rsi], 10", "jb 2f", "2:"), &[]));
    assert!(!text_passes(code!("mov al, [rsi]", "xor al, 0x70", "test al, al", "jz 2f", "2:"), &[]));
    assert!(!text_passes(code!("mov al, [rsi]", "sub al, 0x66", "cmp al, 10", "je 2f", "2:"), &[]));
    assert!(!text_passes(code!("mov dl, 0x70", "cmp [rsi], dl", "je 2f", "2:"), &[]));
    assert!(!text_passes(code!("mov al, [rsi]", "cmp al, [rsi + 1]", "je 2f", "2:"), &[]));
    assert!(!text_passes(code!("mov al, [rsi]", "test al, 1", "jz 2f", "2:"), &[]));
    assert!(!text_passes(code!("cmp [rsi], dl", "je 2f", "2:"), &low));
    assert!(!text_passes(code!("mov al, [rsi + rdx]", "cmp al, 10", "je 2f", "2:"), &rdx));
    // The first pass compares with a line end, and the second must not reuse its result.
    let both = code!("mov dl, 10", "mov ecx, 2", "2:", "cmp [rsi], dl", "je 3f", "3:", "inc edx", "loop 2b");
    assert!(!text_passes(both, &[]));
}
