//! One random instruction at a time: the engine does what the CPU does, and no label is ever missing.

use crate::bench::{Bench, CODE, DATA, DATA_SIZE, STACK, State, rounds};
use crate::generate;
use fastrand::Rng;
use iced_x86::{Code, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, Register};
use std::collections::BTreeSet;
use std::ops::Range;
use taint::{Exit, Label, Run, Xsave, regs};

/// An instruction, and a state in which it is likely to run. Each of seven secrets labels some of that.
struct Case {
    instruction: Instruction,
    state: State,
    labels: Vec<Run>,
}

impl Case {
    fn new(code: Code, rng: &mut Rng) -> Option<Self> {
        // One register cannot be both a pointer and a small index.
        let usable = |new: &Instruction| {
            new.memory_index() == Register::None || new.memory_index() != new.memory_base()
        };
        let mut instruction = std::iter::from_fn(|| generate::instruction(code, rng)).find(usable)?;
        let pointer = generate::pointer(rng);
        generate::aim(&mut instruction, pointer, 0);
        let mut state = generate::state(rng);
        let held = steer(&instruction, pointer, &mut state, rng);
        let reach = if instruction.is_save_restore_instruction() { 2800 } else { 320 };
        let flags = regs::FLAGS.take(7).map(|place| place..place + 1);
        let memory =
            (pointer - 64..pointer + reach).step_by(64).chain([STACK]).map(|start| start..start + 64);
        let mut labels = Vec::new();
        let fine = rng.bool();
        let objects = (0..16).map(regs::gpr).chain((0..32).map(regs::vector)).chain((0..8).map(regs::mask));
        for object in
            objects.chain(flags).chain([regs::MXCSR.start..regs::MXCSR.start + 2, regs::X87]).chain(memory)
        {
            let length = object.end - object.start;
            for _ in 0..if fine { 2 } else { 1 } {
                // Short operands are at the start of a register.
                let span = length.min(2 << rng.u8(..7));
                let offset = if fine { rng.u64(..span) } else { 0 };
                let label = Label(1 << rng.u8(..7));
                let run = Run {
                    start: object.start + offset,
                    length: if fine { 1 } else { length },
                    label,
                    origin: 0,
                };
                if rng.u8(..4) != 0
                    && !held.iter().any(|held| held.start < run.places().end && run.start < held.end)
                {
                    labels.push(run);
                }
            }
        }
        Some(Self { instruction, state, labels })
    }

    /// The state with other values in the bytes that have this label.
    fn varied(&self, before: &[u8], secret: u8, rng: &mut Rng) -> State {
        let mut bytes = self.state.bytes();
        for index in
            self.labels.iter().filter(|run| run.label.0 == secret).flat_map(Run::places).map(State::index)
        {
            if before[index] == secret {
                bytes[index] = generate::byte(rng);
            }
        }
        generate::tame(&mut bytes);
        let (flat, data) = bytes.split_first_chunk().unwrap();
        let mut cpu = self.state.cpu.clone();
        cpu.unflatten(flat);
        State { cpu, data: data.to_vec() }
    }
}

/// Sets up addresses and counts, and gives their places, which are held equal.
fn steer(instruction: &Instruction, pointer: u64, state: &mut State, rng: &mut Rng) -> Vec<Range<u64>> {
    let mut flat = state.cpu.flatten();
    let mut held = vec![regs::gpr(regs::RSP)];
    let mut set = |register: Register, value: u64| {
        let number = register.full_register().number();
        let places = if register.is_gpr() { regs::gpr(number) } else { regs::vector(number) };
        for (n, word) in flat[regs::offsets(places.clone())].chunks_mut(8).enumerate() {
            word.copy_from_slice(&(value + 3 * n as u64).to_le_bytes());
        }
        held.push(places);
    };
    let mut factory = InstructionInfoFactory::new();
    let operands = factory.info(instruction).used_memory();
    for (n, operand) in operands.iter().enumerate() {
        if operand.index() != Register::None {
            set(operand.index(), if operand.vsib_size() == 0 { 0 } else { rng.u64(..4) });
        }
        if operand.base() != Register::None
            && (operand.base() != Register::RSP || !instruction.is_stack_instruction())
        {
            set(operand.base(), pointer + n as u64 * rng.u64(..40));
        }
    }
    if instruction.is_string_instruction() {
        set(Register::RCX, rng.u64(..6));
    }
    if matches!(instruction.mnemonic(), Mnemonic::Bt | Mnemonic::Btc | Mnemonic::Btr | Mnemonic::Bts)
        && instruction.op1_register().is_gpr()
        && !operands.is_empty()
    {
        set(instruction.op1_register(), rng.i64(-500..1000) as u64);
    }
    if instruction.is_save_restore_instruction() {
        set(Register::RAX, rng.u64(..) & Xsave::features());
        set(Register::RDX, 0);
        let start = pointer
            + [(Register::FS, 64), (Register::GS, 128)]
                .iter()
                .find(|(segment, _)| *segment == instruction.segment_prefix())
                .map_or(0, |found| found.1);
        let mut image = generate::state(rng).cpu.xsave;
        image.bytes_mut()[512] &= rng.u8(..);
        state.data[(start - DATA) as usize..][..image.bytes().len()].copy_from_slice(image.bytes());
        held.extend([start + 512..start + 576, start + 24..start + 32]);
    }
    // A labelled mask or direction would stop most stores, and so leave them untested.
    if operands.iter().any(|operand| operand.access() != OpAccess::Read) && rng.u8(..4) != 0 {
        held.extend([regs::MASKS, regs::STATUS_FLAGS.end..regs::FLAGS.end]);
    }
    // Some CPUs save a component that is all zeros as if it had never been used. The engine
    // hides that for labelled ones, which would then differ from native.
    if instruction.is_save_restore_instruction() && rng.bool() {
        flat[regs::offsets(regs::VECTORS.start..regs::MASKS.end)].fill(0);
        held.push(regs::VECTORS.start..regs::MXCSR.end);
    }
    state.cpu.unflatten(&flat);
    held
}

/// A label for each of [`State::bytes`].
fn dense(runs: &[Run]) -> Vec<u8> {
    let mut labels = vec![0; regs::BYTES + DATA_SIZE as usize];
    for run in runs {
        labels[State::index(run.start)..][..run.length as usize].fill(run.label.0);
    }
    labels
}

/// The indices at which two strings differ.
pub fn differences<'a>(a: &'a [u8], b: &'a [u8]) -> impl Iterator<Item = usize> + 'a {
    let blocks = a.chunks(128).zip(b.chunks(128)).enumerate().filter(|(_, (a, b))| a != b);
    blocks.flat_map(|(block, (a, b))| (0..a.len()).filter(|&n| a[n] != b[n]).map(move |n| 128 * block + n))
}

/// Says whether the instruction ran. `tamper` may change the labels that it produced.
fn check(bench: &mut Bench, case: &Case, rng: &mut Rng, tamper: impl Fn(&mut Bench)) -> Result<bool, String> {
    let Case { instruction, state, labels } = case;
    bench.load(&generate::encode(instruction, CODE));
    bench.reset(state, labels);
    let exit = bench.run();
    let (result, after) = (bench.state(), bench.engine.labels.all_runs());
    let expected = match (exit, || bench.natively(state)) {
        (Exit::Stop { .. }, _) if result.bytes() != state.bytes() => {
            return Err("ran, though it was stopped".into());
        }
        (Exit::Stop { .. }, _) => return Ok(false),
        (Exit::Fault { signal, .. }, mut native) => match native().err() {
            natively if natively == Some(signal) => return Ok(false),
            natively => return Err(format!("raised {signal}, but natively {natively:?}")),
        },
        (Exit::Hook, mut native) => {
            native().map_err(|signal| format!("ran, but natively raised {signal}"))?.bytes()
        }
        (exit, _) => return Err(format!("gave {exit:?}")),
    };
    if generate::is_unpredictable(instruction.code()) {
        return Ok(true);
    }

    bench.reset(state, labels);
    assert!(matches!(bench.run(), Exit::Hook));
    for (mode, result) in [("stepped", result), ("translated", bench.state())] {
        if let Some(index) = differences(&result.bytes(), &expected).next() {
            return Err(format!("{mode}, differs from native at byte {index}"));
        }
    }
    if bench.engine.labels.all_runs() != after {
        return Err("has other labels when translated".into());
    }

    tamper(bench);
    let (before, after) = (dense(labels), dense(&bench.engine.labels.all_runs()));
    for secret in (0..7).map(|bit| 1 << bit) {
        let Ok(other) = bench.natively(&case.varied(&before, secret, rng)) else { continue };
        // A comparison that ends a repeat is a branch.
        if instruction.is_string_instruction() && other.bytes()[8..16] != expected[8..16] {
            continue;
        }
        if let Some(index) = differences(&other.bytes(), &expected).find(|&index| after[index] & secret == 0)
        {
            return Err(format!("leaks into byte {index}"));
        }
    }
    Ok(true)
}

/// Branches are tested in whole programs, and `popf` would turn on single-stepping.
fn is_straight(code: &Code) -> bool {
    matches!(code.flow_control(), FlowControl::Next | FlowControl::Exception)
        && code.mnemonic() != Mnemonic::Popfq
}

#[test]
fn unlabelled_outputs_never_depend_on_labelled_inputs() {
    let mut bench = Bench::new();
    let (mut failures, mut sets, mut ran) = (Vec::new(), BTreeSet::new(), 0);
    for code in generate::codes().filter(is_straight) {
        for round in 0..3 * rounds() {
            let mut rng = Rng::with_seed(round << 16 | code as u64);
            let Some(case) = Case::new(code, &mut rng) else { break };
            match check(&mut bench, &case, &mut rng, |_| ()) {
                Ok(false) => {}
                Ok(true) => {
                    sets.extend(code.cpuid_features().iter().map(|set| format!("{set:?}")));
                    ran += 1;
                }
                Err(problem) => {
                    failures.push(format!("`{}` ({code:?}, round {round}) {problem}", case.instruction));
                    break;
                }
            }
        }
    }
    assert!(failures.is_empty(), "{} opcodes fail:\n{}", failures.len(), failures.join("\n"));
    eprintln!("{ran} instructions ran, from {sets:?}");
    let present = [
        ("FPU", true),
        ("MMX", true),
        ("SSE2", true),
        ("AES", is_x86_feature_detected!("aes")),
        ("ADX", is_x86_feature_detected!("adx")),
        ("AVX2", is_x86_feature_detected!("avx2")),
        ("AVX512BW", is_x86_feature_detected!("avx512bw")),
        ("AVX512_IFMA", is_x86_feature_detected!("avx512ifma")),
    ];
    present.into_iter().for_each(|(set, present)| assert_eq!(sets.contains(set), present, "{set}"));
}

#[test]
fn the_check_notices_a_dropped_label() {
    let mut bench = Bench::new();
    let carry = regs::FLAGS.start..regs::FLAGS.start + 1;
    let dropped = [
        (Code::Adc_r64_rm64, carry),
        (Code::Divps_xmm_xmmm128, regs::MXCSR),
        (Code::Push_r64, STACK - 1..STACK),
    ];
    for (code, places) in dropped {
        let noticed = (0..100).any(|seed| {
            let mut rng = Rng::with_seed(seed);
            let case = Case::new(code, &mut rng).unwrap();
            let verdict =
                check(&mut bench, &case, &mut rng, |bench| bench.engine.labels.clear(places.clone()));
            verdict.is_err_and(|problem| problem.starts_with("leaks"))
        });
        assert!(noticed, "{code:?}");
    }
}

#[test]
fn every_opcode_has_a_rule_or_stops_by_name() {
    let mut bench = Bench::new();
    let mut rng = Rng::with_seed(1);
    let state = generate::state(&mut rng);
    let (mut refused, mut unreached) = (BTreeSet::new(), Vec::new());
    for code in generate::codes() {
        let Some(mut instruction) = generate::instruction(code, &mut rng) else {
            unreached.push(code);
            continue;
        };
        generate::aim(&mut instruction, DATA, 0);
        bench.load(&generate::encode(&instruction, CODE));
        bench.cpu = taint::Cpu { rip: CODE, ..state.cpu.clone() };
        // Every address that these registers can form is in the data, or unmapped.
        bench.cpu.gpr = [DATA; 16];
        if let (Exit::Stop { reason, .. }, _) = bench.engine.step(&mut bench.cpu, &bench.program) {
            assert!(reason.starts_with('`') && reason.ends_with("has no rule"), "{code:?}: {reason}");
            assert_eq!(bench.cpu.rip, CODE);
            refused.insert(code.mnemonic());
        }
    }
    // Most reserved no-ops have been taken by real instructions, and `montmul` exists only with 32-bit addresses.
    unreached.retain(|code| !matches!(code.mnemonic(), Mnemonic::Reservednop | Mnemonic::Montmul));
    assert_eq!(unreached, []);
    use Mnemonic::{Clzero, Int, Iretq, Retf, Sysenter, Tileloadd, Wrpkru, Xsaves};
    assert!(refused.is_superset(&[Clzero, Int, Iretq, Retf, Sysenter, Tileloadd, Wrpkru, Xsaves].into()));
}
