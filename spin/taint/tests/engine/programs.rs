//! Random programs with branches, loops and calls. Translated, they must compute what the CPU does, and
//! label what stepping does, whichever labels their translations were made for.

use crate::bench::{Bench, CODE, DATA, DATA_SIZE, SECRET, STACK, State, foreign, rounds};
use crate::generate;
use crate::soundness::differences;
use fastrand::Rng;
use iced_x86::{
    Code, CpuidFeature, FlowControl, Instruction, InstructionInfoFactory, MemoryOperand, Mnemonic, OpAccess,
    OpKind, Register,
};
use taint::layout::PAGE;
use taint::{Exit, Label, Run, regs};

/// Where programs keep their loop counter, and a pointer to code.
const COUNTER: i64 = (DATA + DATA_SIZE - 64) as i64;
const CODE_POINTER: i64 = COUNTER + 8;

struct Writer<'a> {
    rng: &'a mut Rng,
    /// Integer instructions, and vector ones.
    pools: &'a [Vec<Code>; 2],
    code: Vec<u8>,
    /// These hold a pointer and a small number throughout.
    base: Register,
    index: Register,
}

impl Writer<'_> {
    fn here(&self) -> u64 {
        CODE + self.code.len() as u64
    }

    fn put(&mut self, instruction: Result<Instruction, iced_x86::IcedError>) {
        self.code.extend(generate::encode(&instruction.unwrap(), self.here()));
    }

    fn is_reserved(&self, register: Register) -> bool {
        [self.base, self.index, Register::RSP].contains(&register.full_register())
    }

    fn free_register(&mut self) -> Register {
        let mut registers = std::iter::repeat_with(|| Register::RAX + self.rng.u32(..16));
        registers.find(|register| ![self.base, self.index, Register::RSP].contains(register)).unwrap()
    }

    fn straight(&mut self) {
        let pool = &self.pools[usize::from(self.rng.u8(..3) == 0)];
        let Some(mut instruction) = generate::instruction(pool[self.rng.usize(..pool.len())], self.rng)
        else {
            return;
        };
        if instruction.memory_base().is_gpr() {
            let narrow = instruction.memory_base().is_gpr32();
            instruction.set_memory_base(if narrow { self.base.full_register32() } else { self.base });
        }
        if instruction.memory_index().is_gpr() {
            let narrow = instruction.memory_index().is_gpr32();
            instruction.set_memory_index(if narrow { self.index.full_register32() } else { self.index });
        }
        let offset =
            if instruction.memory_size().size() >= 16 { 64 * self.rng.u64(..3) } else { self.rng.u64(..128) };
        generate::aim(&mut instruction, DATA + PAGE - 64, offset);
        let mut factory = InstructionInfoFactory::new();
        let used = factory.info(&instruction).used_registers();
        let spoils =
            used.iter().any(|used| used.access() != OpAccess::Read && self.is_reserved(used.register()));
        // `ah` cannot be encoded beside `r8`.
        let idle_rotation = matches!(instruction.mnemonic(), Mnemonic::Rcl | Mnemonic::Rcr)
            && instruction.rflags_modified() == 0;
        if !spoils && !idle_rotation && iced_x86::Encoder::new(64).encode(&instruction, CODE).is_ok() {
            self.put(Ok(instruction));
        }
    }

    /// Writes a branch over whatever `body` writes.
    fn skip(&mut self, code: Code, body: impl FnOnce(&mut Self)) {
        let start = self.here();
        self.put(Instruction::with_branch(code, start));
        body(self);
        let branch = generate::encode(&Instruction::with_branch(code, self.here()).unwrap(), start);
        self.code[(start - CODE) as usize..][..branch.len()].copy_from_slice(&branch);
    }

    fn block(&mut self, depth: u32) {
        for _ in 0..self.rng.u32(1..8) {
            match if depth == 0 { 0 } else { self.rng.u32(..12) } {
                1 | 2 => {
                    let conditions: Vec<_> = generate::codes().filter(|code| code.is_jcc_near()).collect();
                    let code = conditions[self.rng.usize(..conditions.len())];
                    self.skip(code, |writer| writer.block(depth - 1));
                }
                3 if !self.is_reserved(Register::RCX) => {
                    let short = [
                        Code::Jrcxz_rel8_64,
                        Code::Jecxz_rel8_64,
                        Code::Loop_rel8_64_RCX,
                        Code::Loopne_rel8_64_ECX,
                    ];
                    let code = short[self.rng.usize(..short.len())];
                    self.skip(code, Self::straight);
                }
                4 => {
                    let (saved, restored) = (self.free_register(), self.free_register());
                    self.put(Instruction::with1(Code::Push_r64, saved));
                    self.block(depth - 1);
                    self.put(Instruction::with1(Code::Pop_r64, restored));
                }
                5 | 6 => self.call(depth),
                7 => self.look_up(),
                _ => self.straight(),
            }
        }
    }

    /// Loads from a table, by a byte of the data.
    fn look_up(&mut self) {
        let (register, byte) =
            (self.free_register(), MemoryOperand::with_base_displ(self.base, self.rng.i64(0..128)));
        self.put(Instruction::with2(Code::Movzx_r64_rm8, register, byte));
        self.put(Instruction::with2(
            Code::Movzx_r64_rm8,
            register,
            MemoryOperand::with_base_index(self.base, register),
        ));
    }

    fn call(&mut self, depth: u32) {
        let function = self.here() + 5;
        self.skip(Code::Jmp_rel32_64, |writer| {
            writer.block(depth - 1);
            writer.put(Ok(Instruction::with(Code::Retnq)));
        });
        let (register, pointer) =
            (self.free_register(), MemoryOperand::with_base_displ(Register::RIP, CODE_POINTER));
        for _ in 0..self.rng.u32(1..3) {
            self.put(Instruction::with2(Code::Mov_r64_imm64, register, function));
            self.put(Instruction::with2(Code::Mov_rm64_r64, pointer, register));
            let calls = [
                Instruction::with_branch(Code::Call_rel32_64, function),
                Instruction::with1(Code::Call_rm64, register),
                Instruction::with1(Code::Call_rm64, pointer),
            ];
            let call = calls.into_iter().nth(self.rng.usize(..3)).unwrap();
            self.put(call);
        }
    }

    fn program(&mut self) {
        let counter = MemoryOperand::with_base_displ(Register::RIP, COUNTER);
        for _ in 0..2 {
            self.put(Instruction::with2(Code::Mov_rm32_imm32, counter, 4));
            let top = self.here();
            self.block(2);
            self.put(Instruction::with1(Code::Dec_rm32, counter));
            self.put(Instruction::with_branch(Code::Jne_rel32_64, top));
        }
    }
}

/// Instructions that do not fault on random values, and touch only their explicit memory operand.
fn pools() -> [Vec<Code>; 2] {
    use CpuidFeature::{
        ADX, AVX, AVX2, AVX512BW, AVX512VL, BMI2, CMOV, INTEL186, INTEL386, INTEL486, INTEL8086, SSE2, X64,
    };
    use Mnemonic::{Bt, Btc, Btr, Bts, Div, Idiv, Lsl, Maskmovdqu, Vldmxcsr, Vmaskmovdqu, Wait, Xlatb};
    let pool = |sets: &[(CpuidFeature, bool)]| {
        let usable = |code: &Code| {
            code.cpuid_features().iter().all(|&set| sets.contains(&(set, true)))
                && code.flow_control() == FlowControl::Next
                && !(code.is_privileged() || code.is_stack_instruction() || code.is_string_instruction())
                && ![Bt, Btc, Btr, Bts, Div, Idiv, Lsl, Maskmovdqu, Vldmxcsr, Vmaskmovdqu, Wait, Xlatb]
                    .contains(&code.mnemonic())
                && generate::instruction(*code, &mut Rng::with_seed(0)).is_some_and(|instruction| {
                    let segment = instruction.op0_kind() == OpKind::Register
                        && instruction.op0_register().is_segment_register();
                    !instruction.is_vsib() && !segment
                })
        };
        generate::codes().filter(usable).collect()
    };
    let always = [INTEL8086, INTEL186, INTEL386, INTEL486, X64, CMOV].map(|set| (set, true));
    [
        pool(
            &[
                &always[..],
                &[(ADX, is_x86_feature_detected!("adx")), (BMI2, is_x86_feature_detected!("bmi2"))],
            ]
            .concat(),
        ),
        pool(&[
            (SSE2, true),
            (AVX, is_x86_feature_detected!("avx")),
            (AVX2, is_x86_feature_detected!("avx2")),
            (AVX512BW, is_x86_feature_detected!("avx512bw")),
            (AVX512VL, is_x86_feature_detected!("avx512vl")),
        ]),
    ]
}

fn labels(reserved: [Register; 2], rng: &mut Rng) -> Vec<Run> {
    let free = (0..16).filter(|&n| n != regs::RSP && reserved.iter().all(|register| register.number() != n));
    let mut places: Vec<_> = free.map(regs::gpr).chain((0..16).map(regs::vector)).collect();
    places.extend((0..24).map(|_| DATA + PAGE - 64 + rng.u64(..256)).map(|start| start..start + 9));
    places.extend([regs::STATUS_FLAGS, STACK - 40..STACK]);
    let density = [0, 2, 8, 40][rng.usize(..4)];
    places.retain(|_| rng.u8(..64) < density);
    let run = |places: std::ops::Range<u64>| match rng.u8(..40) {
        0 => foreign(places.clone(), places.start),
        n => Run { label: Label(1 + n % 2), origin: 0, ..foreign(places, 0) },
    };
    places.into_iter().map(run).collect()
}

/// A program, and its base and index registers.
fn program(rng: &mut Rng, pools: &[Vec<Code>; 2]) -> (Vec<u8>, [Register; 2]) {
    // The translator's favourite scratch registers make the hardest addresses.
    let mut registers =
        [Register::RAX, Register::RCX, Register::R11, Register::R15, Register::RBP, Register::RSI];
    rng.shuffle(&mut registers);
    let [base, index, ..] = registers;
    let mut writer = Writer { rng, pools, code: Vec::new(), base, index };
    writer.program();
    (writer.code, [base, index])
}

/// How a run ends, and all that is public then: the labels, and the bytes that have none.
fn public_outcome(bench: &mut Bench, state: &State, labels: &[Run]) -> (String, Vec<u8>) {
    bench.reset(state, labels);
    let exit = bench.run();
    let (runs, mut bytes) = (bench.engine.labels.all_runs(), bench.state().bytes());
    runs.iter().flat_map(Run::places).for_each(|place| bytes[State::index(place)] = 0);
    (format!("{exit:?} at {:#x}, {runs:x?}", bench.cpu.rip), bytes)
}

#[test]
fn nothing_public_depends_on_a_secret_unless_branches_are_allowed() {
    let (mut bench, pools) = (Bench::new(), pools());
    let (mut stopped, mut finished, mut leaked) = (0, 0, 0);
    for seed in 0..150 * rounds() {
        let mut rng = Rng::with_seed(seed);
        let (code, [base, index]) = program(&mut rng, &pools);
        bench.load(&code);
        let mut first = generate::state(&mut rng);
        (first.cpu.gpr[base.number()], first.cpu.gpr[index.number()]) = (DATA + PAGE - 64, 0);
        let labels =
            labels([base, index], &mut rng).into_iter().map(|run| Run { label: SECRET, origin: 0, ..run });
        let labels = Vec::from_iter(labels);
        let (mut bytes, other) = (first.bytes(), generate::state(&mut rng).bytes());
        labels.iter().flat_map(Run::places).map(State::index).for_each(|at| bytes[at] = other[at]);
        let mut second = State { data: bytes.split_off(regs::BYTES), ..first.clone() };
        second.cpu.unflatten(bytes[..].try_into().unwrap());

        // The control comes first, and leaves translations that branch on the secret.
        let [allowed, forbidden] = [Label::PUBLIC, SECRET].map(|secrets| {
            bench.engine.forbid_branches(secrets);
            [&first, &second].map(|state| public_outcome(&mut bench, state, &labels))
        });
        assert_eq!(forbidden[0].0, forbidden[1].0, "seed {seed}");
        let is_stopped = forbidden[0].0.starts_with("Stop");
        // Part of the way through, a dead flag may differ.
        let dead = if is_stopped { regs::offsets(regs::STATUS_FLAGS) } else { 0..0 };
        let difference = differences(&forbidden[0].1, &forbidden[1].1).find(|index| !dead.contains(index));
        assert_eq!(difference, None, "seed {seed}");
        stopped += u64::from(is_stopped);
        finished += u64::from(!is_stopped && !labels.is_empty());
        leaked += u64::from(allowed[0] != allowed[1]);
    }
    assert!(
        stopped.min(finished).min(leaked) > 10,
        "{stopped} stopped, {finished} finished, {leaked} leaked"
    );
}

#[test]
fn translated_programs_agree_with_stepping_and_with_the_cpu() {
    let mut bench = Bench::new();
    let pools = pools();
    let (mut finished, mut total) = (0, 0);
    for seed in 0..80 * rounds() {
        let mut rng = Rng::with_seed(seed);
        let (code, [base, index]) = program(&mut rng, &pools);
        bench.program.volatile = seed % 8 == 7;
        bench.load(&code);

        for _ in 0..4 {
            let mut state = generate::state(&mut rng);
            (state.cpu.gpr[base.number()], state.cpu.gpr[index.number()]) = (DATA + PAGE - 64, 0);
            let labels = labels([base, index], &mut rng);
            let mut outcome = |advance: &mut dyn FnMut(&mut Bench) -> Exit| {
                bench
                    .engine
                    .labels
                    .admitted()
                    .clone()
                    .into_iter()
                    .for_each(|page| bench.engine.labels.retire(page));
                bench.reset(&state, &labels);
                let exit = advance(&mut bench);
                (
                    format!("{exit:?} at {:#x}, {:x?}", bench.cpu.rip, bench.engine.labels.all_runs()),
                    bench.state(),
                    exit,
                )
            };
            let (labelled, stepped, exit) = outcome(&mut Bench::step_through);
            for budget in [1 << 20, 1 << 20, 2] {
                let (labels, result, _) = outcome(&mut |bench| {
                    bench.drive(|bench| bench.engine.run(&mut bench.cpu, &bench.program, budget))
                });
                assert_eq!(labels, labelled, "seed {seed}");
                // Part of the way through, a dead flag may differ.
                let dead = if matches!(exit, Exit::Hook) { 0..0 } else { regs::offsets(regs::STATUS_FLAGS) };
                let difference =
                    differences(&result.bytes(), &stepped.bytes()).find(|index| !dead.contains(index));
                assert_eq!(difference, None, "seed {seed}");
            }
            total += 1;
            if matches!(exit, Exit::Hook) {
                let native = bench.natively(&state).as_ref().map(State::bytes).unwrap();
                assert_eq!(differences(&native, &stepped.bytes()).next(), None, "seed {seed}");
                finished += 1;
            }
        }
    }
    assert!(finished > total / 2, "only {finished} of {total} runs reached the end");
}
