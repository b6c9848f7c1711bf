//! Each way of leaving the engine, and the state that it leaves.

use crate::bench::{
    Bench, CODE, CODE_SIZE, DATA, DATA_SIZE, SECRET, STACK, part, protect, read, secret, write,
};
use taint::layout::PAGE;
use taint::regs::{R11, RAX, RBX, RCX, RDI, RSI, RSP, STATUS_FLAGS, gpr, mask, vector};
use taint::{Exit, Run};

const OUT: u64 = DATA + PAGE;
const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;

#[track_caller]
fn fault_address(exit: Exit, expected: i32) -> u64 {
    match exit {
        // SAFETY: these signals all have an address.
        Exit::Fault { signal, info } if signal == expected => unsafe { info.si_addr() as u64 },
        other => panic!("{other:?}"),
    }
}

#[track_caller]
fn stops(code: &[u8], labels: &[Run], expected: &str) {
    let mut bench = Bench::new();
    let exit = bench.run_with(code, labels);
    assert!(matches!(&exit, Exit::Stop { reason, .. } if reason == expected), "{exit:?}");
    assert_eq!(bench.cpu.rip, CODE);
}

#[test]
fn a_secret_may_not_steer_a_store() {
    let count = [secret(gpr(RCX))];
    stops(code!("mov [rdi + rcx], al"), &count, "`mov [rdi+rcx],al` stores through a labelled address");
    stops(code!("rep stosb"), &count, "`rep stosb [rdi]` stores with a labelled count");
    stops(code!("bts [rdi], ecx"), &count, "`bts [rdi],ecx` stores under a labelled mask");
    stops(
        code!("sub rsp, rcx"),
        &count,
        "`sub rsp,rcx` puts a labelled value in the stack pointer or a segment base",
    );
    stops(
        code!("maskmovdqu xmm0, xmm1"),
        &[secret(vector(1))],
        "`maskmovdqu xmm0,xmm1` stores under a labelled mask",
    );
    require!("avx512bw");
    stops(
        code!("vmovdqu8 [rdi]{k1}, zmm0"),
        &[secret(mask(1))],
        "`vmovdqu8 [rdi]{k1},zmm0` stores under a labelled mask",
    );
}

#[test]
fn a_secret_with_public_addresses_may() {
    let mut bench = Bench::new();
    bench.engine.set_public_addresses(SECRET);
    let exit =
        bench.run_with(code!("mov al, [rsi + rcx]", "mov [rdi + rcx], al", "rep stosb"), &[secret(gpr(RCX))]);
    assert!(matches!(exit, Exit::Hook));
    assert_eq!(bench.engine.labels.all_runs(), [secret(gpr(RCX))]);
}

#[test]
fn what_cannot_be_tracked_stops() {
    stops(code!("wrpkru"), &[], "`wrpkru` has no rule");
    stops(code!("int 0x80"), &[], "`int 80h` has no rule");
    stops(code!("mov eax, 1"), &[secret(CODE + 1..CODE + 2)], "the program runs labelled bytes as code");
}

#[test]
fn the_first_label_in_a_page_is_announced_before_anything_is_written() {
    let mut bench = Bench::new();
    bench.load(code!("mov [rdi], rax"));
    bench.cpu.gpr[RAX] = u64::MAX;
    bench.label(gpr(RAX), SECRET);
    // Stepped; translated; and translated, across the end of an admitted page.
    for (address, first) in [(DATA, DATA), (DATA + 2 * PAGE, DATA + 2 * PAGE), (OUT - 4, OUT)] {
        (bench.cpu.rip, bench.cpu.gpr[RDI]) = (CODE, address);
        assert!(matches!(bench.resume(), Exit::FirstLabel { page } if page == first));
        assert_eq!((bench.cpu.rip, read(address..address + 8)), (CODE, vec![0; 8]));
        assert!(bench.engine.labels.union(address..address + 8).is_public());
        bench.engine.labels.admit(first);
        assert!(matches!(bench.resume(), Exit::Hook));
        assert_eq!(bench.engine.labels.runs(address..address + 8), [secret(address..address + 8)]);
    }
}

#[test]
fn a_public_store_clears_labels_and_admits_nothing() {
    for code in [code!("mov [rdi - 4], rax"), code!("mov [rdi - 4], rax", "xor ebx, ebx")] {
        let mut bench = Bench::new();
        assert!(matches!(bench.run_with(code, &[secret(OUT - 6..OUT)]), Exit::Hook));
        assert_eq!(bench.engine.labels.all_runs(), [secret(OUT - 6..OUT - 4)]);
        assert_eq!(bench.engine.labels.admitted(), &[DATA].into());
    }
}

#[test]
fn a_fault_drops_no_label_and_can_be_resumed() {
    let stores = [
        code!("mov [rdi], rax"),
        code!("movups [rdi - 8], xmm0"),
        code!("sub rdi, 4", "mov ecx, 12", "rep stosb"),
        code!("fxsave [rdi - 160]"),
        code!("lea rsp, [rdi + 8]", "call 2f", "2:"),
    ];
    for code in stores {
        let mut bench = Bench::new();
        bench.load(code);
        let start = bench.state();
        for _stepped_then_translated in 0..2 {
            bench.reset(&start, &[secret(OUT..OUT + 8)]);
            protect(OUT..OUT + PAGE, libc::PROT_NONE);
            assert!((OUT..OUT + PAGE).contains(&fault_address(bench.run(), libc::SIGSEGV)));
            assert_eq!(bench.engine.labels.all_runs(), [secret(OUT..OUT + 8)]);
            protect(OUT..OUT + PAGE, READ_WRITE);
            assert!(matches!(bench.run(), Exit::Hook));
            assert_eq!(bench.engine.labels.all_runs(), []);
        }
    }
}

#[test]
fn a_fault_in_a_translation_gives_borrowed_registers_and_flags_back() {
    let mut bench = Bench::new();
    bench.load(code!(
        "mov rbx, [rip]",
        "movups xmm0, [rdi]",
        "movups xmm1, [rdi]",
        "2: mov rdx, [rsi]",
        "setc al"
    ));
    bench.cpu.gpr[..4].copy_from_slice(&[1, 2, 3, 4]);
    bench.cpu.rflags |= 0x881;
    let start = bench.state();
    assert!(matches!(bench.run(), Exit::Hook));
    // Unmapped; beyond the shadow; not canonical.
    for address in [DATA + DATA_SIZE, 3 << 43, 1 << 63] {
        bench.reset(&start, &[]);
        bench.cpu.gpr[RSI] = address;
        let mut expected = bench.cpu.gpr;
        assert_eq!(fault_address(bench.run(), libc::SIGSEGV), address & !(1 << 63));
        expected[RBX] = u64::from_le_bytes(read(CODE + 7..CODE + 15).try_into().unwrap());
        assert_eq!((bench.cpu.rip, bench.cpu.gpr, bench.cpu.rflags), (CODE + 13, expected, start.cpu.rflags));
    }
}

#[test]
fn signals_are_those_of_a_native_run() {
    let mut bench = Bench::new();
    assert_eq!(fault_address(bench.run_with(code!("nop", "ud2"), &[]), libc::SIGILL), CODE + 1);
    assert_eq!(fault_address(bench.run_with(code!("nop", ".byte 6"), &[]), libc::SIGILL), CODE + 1);
    assert_eq!(fault_address(bench.run_with(code!("nop", "div ecx"), &[]), libc::SIGFPE), CODE + 1);
    fault_address(bench.run_with(code!("int3", "nop"), &[]), libc::SIGTRAP);
    assert_eq!(bench.cpu.rip, CODE + 1);
    assert_eq!(fault_address(bench.run_with(code!("jmp rsi"), &[]), libc::SIGSEGV), DATA);

    let last = CODE + CODE_SIZE - 1;
    write(last, &code!("mov eax, 1")[..1]);
    bench.cpu.rip = last;
    assert_eq!((fault_address(bench.run(), libc::SIGSEGV), bench.cpu.rip), (last + 1, last));
}

#[test]
fn a_syscall_sets_rcx_and_r11_without_labelled_flags() {
    let mut bench = Bench::new();
    bench.cpu.rflags |= 0x41;
    let carry = secret(part(STATUS_FLAGS, 0..1));
    assert!(matches!(bench.run_with(code!("syscall", "nop"), &[secret(gpr(RCX)), carry]), Exit::Syscall));
    assert_eq!((bench.cpu.rip, bench.cpu.gpr[RCX], bench.cpu.gpr[R11]), (CODE + 2, CODE + 2, 0x242));
    assert_eq!(bench.engine.labels.all_runs(), [carry]);
}

#[test]
fn flags_and_segment_bases_can_be_saved_and_set() {
    let mut bench = Bench::new();
    write(DATA + 8, &[42]);
    let code =
        code!("stc", "pushfq", "clc", "popfq", "setc bl", "wrfsbase rsi", "mov al, fs:[8]", "rdfsbase rcx");
    assert!(matches!(bench.run_with(code, &[]), Exit::Hook));
    assert_eq!([RAX, RBX, RCX].map(|n| bench.cpu.gpr[n]), [42, 1, DATA]);
    assert_eq!(bench.cpu.fs_base, DATA);
}

#[test]
fn a_hook_fires_on_every_visit() {
    let mut bench = Bench::new();
    bench.load(code!("mov ecx, 5", "2: inc eax", "call 3f", "dec ecx", "jnz 2b", "jmp 4f", "3: ret", "4:"));
    assert!(matches!(bench.run(), Exit::Hook));
    // The loop's start, and where the call returns to.
    bench.program.hooks = vec![CODE + 5, CODE + 12];
    bench.program.hooks.iter().for_each(|&address| bench.engine.hook(address));
    bench.cpu.rip = CODE;
    let mut visits = Vec::new();
    while matches!(bench.run(), Exit::Hook) && bench.cpu.rip != bench.program.end && visits.len() < 99 {
        visits.push(bench.cpu.rip);
        bench.engine.pass_hook();
    }
    assert_eq!(visits, bench.program.hooks.repeat(5));
}

#[test]
fn a_pass_outlives_a_fault_of_the_hooked_instruction() {
    let mut bench = Bench::new();
    bench.load(code!("mov [rdi], eax"));
    bench.program.hooks = vec![CODE];
    protect(OUT..OUT + PAGE, libc::PROT_NONE);
    bench.engine.pass_hook();
    fault_address(bench.run(), libc::SIGSEGV);
    protect(OUT..OUT + PAGE, READ_WRITE);
    assert!(matches!(bench.run(), Exit::Hook));
    assert_eq!(bench.cpu.rip, bench.program.end);
}

#[test]
fn every_kind_of_loop_spends_the_budget_and_can_be_interrupted() {
    let loops = [
        code!("2: jmp 2b"),
        code!("2: xor eax, eax", "jz 2b"),
        code!("2: lea rax, [rip + 2b]", "push rax", "ret"),
    ];
    for code in loops {
        let mut bench = Bench::new();
        bench.load(code);
        assert!(matches!(bench.engine.run(&mut bench.cpu, &bench.program, 20_000), Exit::Budget));
    }
    let mut bench = Bench::new();
    bench.load(code!("2: inc qword ptr [rdi]", "jmp 2b"));
    // SAFETY: the word is aligned and mapped, and the program only counts in it.
    let counter = unsafe { std::sync::atomic::AtomicU64::from_ptr(OUT as _) };
    let count = || counter.load(std::sync::atomic::Ordering::Relaxed);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            (0..10_000)
                .take_while(|_| count() < 100)
                .for_each(|_| std::thread::sleep(std::time::Duration::from_millis(1)));
            taint::interrupt();
        });
        assert!(matches!(bench.engine.run(&mut bench.cpu, &bench.program, u32::MAX), Exit::Budget));
    });
    assert!((100..u64::from(u32::MAX) / 2).contains(&count()));
}

#[test]
fn volatile_code_may_be_rewritten_at_any_time() {
    let mut bench = Bench::new();
    bench.program.volatile = true;
    // Each pass adds its own number, which it has just written into the instruction.
    bench.load(code!(
        "mov ecx, 3000",
        "2: mov [rip + 3f - 4], ecx",
        "add eax, 0x7fffffff",
        "3: dec ecx",
        "jnz 2b"
    ));
    assert!(matches!(bench.run(), Exit::Hook));
    assert_eq!(bench.cpu.gpr[RAX], (1..=3000).sum());
}

#[test]
fn an_instruction_may_see_more_label_patterns_than_it_has_versions() {
    let mut bench = Bench::new();
    let labels: Vec<_> = (0..127)
        .map(|n| Run { label: taint::Label(n as u8 + 1), ..secret(DATA + n..DATA + n + 1) })
        .collect();
    let copy = code!("2: mov al, [rsi + rcx]", "mov [rdi + rcx], al", "inc ecx", "cmp ecx, 127", "jb 2b");
    assert!(matches!(bench.run_with(copy, &labels), Exit::Hook));
    let copies: Vec<_> = labels.iter().map(|run| Run { start: run.start + PAGE, ..*run }).collect();
    assert_eq!(bench.engine.labels.runs(OUT..OUT + PAGE), copies);
}

#[test]
fn the_lowest_stack_pointer_is_remembered() {
    let dips = [
        code!("sub rsp, 2000", "add rsp, 2000"),
        code!("lea rsp, [rsp - 2000]", "lea rsp, [rsp + 2000]"),
        code!("mov ecx, 250", "2: push rax", "loop 2b", "add rsp, 2000"),
        code!(".rept 250", "push rax", ".endr", "add rsp, 2000"),
        code!("mov ecx, 250", "2: dec ecx", "js 3f", "call 2b", "3: add rsp, 2000"),
    ];
    for code in dips {
        let mut bench = Bench::new();
        bench.run_with(code, &[]);
        bench.cpu.rip = CODE;
        bench.engine.set_lowest_sp(u64::MAX);
        bench.run();
        assert_eq!(bench.cpu.gpr[RSP], STACK);
        assert!((STACK - 2000..=STACK - 2000 + 256).contains(&bench.engine.lowest_sp()));
    }
}

#[test]
fn a_step_says_what_it_certainly_wrote() {
    let written = |code| {
        let mut bench = Bench::new();
        bench.load(code);
        (bench.cpu.gpr[RCX], bench.cpu.gpr[RAX]) = (10, 1);
        let (exit, written) = bench.engine.step(&mut bench.cpu, &bench.program);
        assert!(matches!(exit, Exit::Budget));
        written
    };
    assert_eq!(written(code!("mov [rdi + 1], eax")), Some(OUT + 1..OUT + 5));
    assert_eq!(written(code!("rep movsw")), Some(OUT..OUT + 20));
    assert_eq!(written(code!("mov eax, [rdi]")), None);
    assert_eq!(written(code!("cmpxchg [rdi], ebx")), None);
    assert_eq!(written(code!("maskmovdqu xmm0, xmm1")), None);
}

#[test]
fn a_flush_leaves_no_program_value_in_the_engine() {
    const VALUE: u64 = 0x5ec2_e75e_c2e7_5ec2;
    let found = || {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let writable = maps.lines().filter(|line| line.contains(" rw")).map(|line| {
            let mut ends = line.split([' ', '-']).map(|number| u64::from_str_radix(number, 16).unwrap());
            ends.next().unwrap()..ends.next().unwrap()
        });
        let mut own = writable
            .filter(|range| (taint::layout::PROGRAM_END..taint::layout::SHADOW).contains(&range.start));
        own.any(|range| read(range).as_chunks().0.contains(&VALUE.to_le_bytes()))
    };
    let mut bench = Bench::new();
    bench.cpu.gpr[RCX] = VALUE;
    bench.run_with(code!("mov rax, [rsi]"), &[secret(gpr(RCX))]);
    assert!(found(), "the check borrows rcx");
    bench.engine.flush();
    assert!(!found());
    assert_eq!(bench.engine.labels.all_runs(), [secret(gpr(RCX))]);
}
