//! Runs a thread tracked: in translations where they fit, and step by step elsewhere.

use crate::assembler::FLAGS;
use crate::exit::program_fault;
use crate::labels::shapes::each;
use crate::layout::{BIAS, PAGE};
use crate::machine::{FAULT, ShadowSegment};
use crate::operand::value_of;
use crate::source::Source;
use crate::step::effect::memory;
use crate::step::{Stepped, Stepper, fetch};
use crate::translate::cache::{Cache, Doing, Reason, SideExitId};
use crate::translate::idle::IdleHooks;
use crate::translate::{TARGET, Trace, landing_pad, translate};
use crate::{Code, Cpu, Culprit, Exit, Label, Labels, regs};
use iced_x86::{Decoder, Instruction, Mnemonic, OpKind, Register};
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

/// How much of the budget generated code gets at once. An interrupt is noticed in between.
const SLICE: u32 = 1 << 13;
/// The most instructions in a block's first version, its second, and so on. There are no more versions.
const LENGTHS: [usize; 48] = {
    let mut lengths = [1; 48];
    let mut version = 0;
    while version < 24 {
        lengths[version] = [192, 192, 16, 4][version / 6];
        version += 1;
    }
    lengths
};
/// What translating an instruction takes from the budget. Code that runs only once is better run natively.
const TRANSLATING: u32 = 128;
const MOST_SHAPES: usize = 1 << 14;

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Makes the present [`Engine::run`], or else the next, return [`Exit::Budget`] soon. Async-signal-safe.
pub fn interrupt() {
    INTERRUPTED.store(true, Ordering::Release);
}

/// There is one in a process. Any thread may run it, given a handler that calls [`on_fault`](crate::on_fault).
pub struct Engine {
    pub labels: Labels,
    /// If it is `Some`, it gets the address and the disassembly of each new translation.
    pub listings: Option<Vec<(u64, String)>>,
    stepper: Stepper,
    cache: Cache,
    idle: IdleHooks,
    pass: Pass,
    budget: u32,
}

/// Leave to go through a hook.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Pass {
    None,
    Granted,
    /// The instruction was stopped before it ran, with this `rip` and stack pointer.
    Unused(u64, u64),
}

/// What to do at `cpu.rip`.
enum Next {
    /// Look for a hook, and then for a translation, to which the side exit can be linked.
    Arrive(Option<SideExitId>),
    /// Run the generated code at this address.
    Enter(u64),
    Record,
    Step,
}

impl Engine {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            stepper: Stepper::new()?,
            labels: Labels::new()?,
            listings: None,
            cache: Cache::new()?,
            idle: IdleHooks::new()?,
            pass: Pass::None,
            budget: 0,
        })
    }

    /// Runs until something needs the runtime, or for about as long as `budget` loops, calls and returns.
    pub fn run(&mut self, cpu: &mut Cpu, code: &impl Code, budget: u32) -> Exit {
        self.budget = budget;
        self.session(cpu, |engine, cpu, mut passing| {
            let mut next = Next::Arrive(None);
            loop {
                next = match next {
                    Next::Arrive(side_exit) => {
                        engine.arrive(side_exit, std::mem::take(&mut passing), cpu, code)?
                    }
                    Next::Enter(entry) => engine.enter(entry, cpu, code)?,
                    Next::Record => engine.record(cpu, code).map(|()| Next::Arrive(None))?,
                    Next::Step => engine.step_once(cpu, code).map(|_| Next::Arrive(None))?,
                };
            }
        })
    }

    /// Runs one instruction, or part of a repeated one. Gives [`Exit::Budget`] if it ran, and memory that
    /// it certainly wrote.
    pub fn step(&mut self, cpu: &mut Cpu, code: &impl Code) -> (Exit, Option<Range<u64>>) {
        let mut written = None;
        let exit = self.session(cpu, |engine, cpu, passing| {
            if !passing && code.is_hooked(cpu.rip) {
                return Err(Exit::Hook);
            }
            engine.make_room();
            written = engine.step_once(cpu, code)?;
            Ok(Exit::Budget)
        });
        (exit, written)
    }

    /// Lets the next run or step go through the hook at `cpu.rip`. If that instruction is stopped before it
    /// runs, by a fault for example, the pass holds for a retry from the same place.
    pub fn pass_hook(&mut self) {
        self.pass = Pass::Granted;
    }

    /// Says that an address has become hooked. Nothing need be said when a hook goes.
    pub fn hook(&mut self, address: u64) {
        self.cache.forget_through(address);
    }

    /// Says whether [`run`](Self::run) may go straight through the hook at an address, for now. It may
    /// stop there all the same.
    pub fn set_idle(&mut self, address: u64, is_idle: bool) {
        self.idle.set(address, is_idle);
    }

    /// Says that code changed in this range.
    pub fn invalidate(&mut self, range: Range<u64>) {
        if self.cache.depends_on(range) {
            self.cache.flush();
        }
    }

    /// Drops all translations, gives their memory back, and [wipes](Self::wipe).
    pub fn flush(&mut self) {
        self.cache.flush();
        self.stepper.flush();
        self.labels.shapes.renumber();
        self.wipe();
    }

    /// Erases program values from the engine's scratch space and from this thread's vector registers.
    /// Some may remain in the dead part of the caller's stack.
    pub fn wipe(&mut self) {
        self.stepper.bare.machine.wipe();
    }

    /// Lets these secrets steer loads and stores freely: an address, mask or count that depends on them
    /// labels nothing and stops nothing.
    pub fn set_public_addresses(&mut self, secrets: Label) {
        self.configure(|it| &mut it.public_addresses, Label(secrets.0 & !Label::FOREIGN.0));
    }

    /// Wherever branches on these secrets are allowed, lets them steer stores and choose pointers too, which tells no
    /// more than a branch would. Anything smaller than a pointer still gets the label of its address.
    pub fn set_branching_addresses(&mut self, secrets: Label) {
        self.configure(|it| &mut it.branching_addresses, secrets);
    }

    /// Lets a label steer stores and the stack pointer. Unlike a public address, it still labels what is loaded,
    /// unless that has the size of a pointer. Nor does it pass from a flag or a search to a value.
    pub fn set_lax(&mut self, label: Label) {
        self.configure(|it| &mut it.lax, label);
    }

    /// From now on, stops any instruction whose control flow depends on these secrets. It is cheap to change.
    pub fn forbid_branches(&mut self, secrets: Label) {
        self.labels.forbidden_branches = secrets;
    }

    /// Names the label bit, if any, which says that a byte is none of [`LINE_ENDS`](crate::LINE_ENDS).
    pub fn set_text(&mut self, bit: Label) {
        self.configure(|it| &mut it.text, bit);
    }

    /// Changes a setting that translations were made under.
    fn configure(&mut self, setting: fn(&mut Labels) -> &mut Label, label: Label) {
        if std::mem::replace(setting(&mut self.labels), label) != label {
            self.cache.flush();
        }
    }

    /// For an [`Exit::Fault`] that the program would see: the stop to make instead, if a secret on which
    /// branches are forbidden may have caused it.
    pub fn stop_for_fault(&mut self, cpu: &Cpu, code: &impl Code, info: &libc::siginfo_t) -> Option<Exit> {
        // After a trap, `rip` is at the next instruction.
        let instruction = fetch(&mut Source::new(code), cpu.rip, &self.labels).ok();
        let instruction = instruction.filter(|_| info.si_signo != libc::SIGTRAP)?;
        self.stepper.check_fault(&instruction, info, cpu, &self.labels).err()
    }

    /// The status flags that the instruction at `cpu.rip` branches on.
    pub fn tested_flags(&mut self, cpu: &Cpu, code: &impl Code) -> Vec<Range<u64>> {
        let instruction = fetch(&mut Source::new(code), cpu.rip, &self.labels);
        instruction.map_or(Vec::new(), |instruction| self.stepper.tested_flags(&instruction))
    }

    /// Whether the program is waiting, in a short loop, for another thread to write something. Changes nothing.
    pub fn is_spinning(&mut self, cpu: &Cpu, code: &impl Code) -> bool {
        let _segment = ShadowSegment::new(&self.stepper.bare.machine);
        self.stepper.is_spinning(cpu, code, &self.labels)
    }

    /// After an [`Exit::Stop`], if [tags](Labels::tags) are on.
    pub fn culprit(&mut self, cpu: &Cpu, code: &impl Code) -> Option<Culprit> {
        let instruction = fetch(&mut Source::new(code), cpu.rip, &self.labels).ok()?;
        self.stepper.culprit(&instruction, cpu, &self.labels)
    }

    /// The lowest stack pointer of tracked code. It may have been up to 256 bytes lower.
    pub fn lowest_sp(&self) -> u64 {
        self.stepper.bare.machine.lowest_sp()
    }

    pub fn set_lowest_sp(&mut self, sp: u64) {
        self.stepper.bare.machine.context().lowest_sp = sp;
    }

    /// Sets the thread up for `body`, which is told whether to pass a hook at the start.
    fn session(
        &mut self,
        cpu: &mut Cpu,
        body: impl FnOnce(&mut Self, &mut Cpu, bool) -> Result<Exit, Exit>,
    ) -> Exit {
        if self.labels.shapes.current()[regs::RSP] != 0 {
            let label = self.labels.union(regs::gpr(regs::RSP));
            return Exit::Stop { reason: "the stack pointer is labelled".into(), label };
        }
        while let Some(page) = self.labels.newly_admitted.pop() {
            self.invalidate(page..page + PAGE);
        }
        let _segment = ShadowSegment::new(&self.stepper.bare.machine);
        self.set_lowest_sp(self.lowest_sp().min(cpu.gpr[regs::RSP]));
        let place = |cpu: &Cpu| Pass::Unused(cpu.rip, cpu.gpr[regs::RSP]);
        let start = place(cpu);
        let passing = self.pass == Pass::Granted || self.pass == start;
        let (Ok(exit) | Err(exit)) = body(self, cpu, passing);
        self.pass =
            if passing && place(cpu) == start && !matches!(exit, Exit::Hook) { start } else { Pass::None };
        exit
    }

    fn make_room(&mut self) {
        if self.cache.is_full() || self.labels.shapes.count() > MOST_SHAPES {
            self.cache.flush();
            self.labels.shapes.renumber();
        }
    }

    fn arrive(
        &mut self,
        side_exit: Option<SideExitId>,
        passing: bool,
        cpu: &Cpu,
        code: &impl Code,
    ) -> Result<Next, Exit> {
        let is_hooked = !passing && code.is_hooked(cpu.rip);
        if is_hooked && !self.idle.is_idle(cpu.rip) {
            return Err(Exit::Hook);
        }
        if INTERRUPTED.load(Ordering::Relaxed) && INTERRUPTED.swap(false, Ordering::Acquire)
            || self.budget == 0
        {
            return Err(Exit::Budget);
        }
        self.budget -= 1;
        self.make_room();
        let Some(block) = self.cache.block(cpu.rip) else { return Ok(Next::Record) };
        if let Some(side_exit) = side_exit {
            let target =
                if is_hooked { self.idle.bypass(cpu.rip, block.entry, &mut self.cache) } else { block.entry };
            self.cache.link(side_exit, target);
        }
        Ok(Next::Enter(block.entry))
    }

    fn enter(&mut self, entry: u64, cpu: &mut Cpu, code: &impl Code) -> Result<Next, Exit> {
        let machine = &mut self.stepper.bare.machine;
        let slice = self.budget.min(SLICE);
        machine.context().budget = slice;
        machine.context().forbidden_branches = self.labels.forbidden_branches.0;
        // SAFETY: the entry is in the cache, whose code always ends by leaving, and `session` holds the segment.
        let id = unsafe { machine.enter(entry, cpu, true) };
        self.budget -= slice.checked_sub(machine.context().budget).unwrap_or(slice);
        if id == FAULT {
            return self.after_fault(cpu);
        }
        let side_exit = self.cache.side_exit(id);
        cpu.rip = side_exit.rip;
        self.cache.log.apply(side_exit.deferred, &mut self.labels.shapes);
        Ok(match side_exit.reason {
            Reason::Branch => Next::Arrive(Some(id)),
            Reason::Budget => Next::Arrive(None),
            Reason::Miss => Next::Record,
            Reason::Lookup => {
                cpu.rip = cpu.gpr[TARGET];
                self.give_back(1 << TARGET | 1 << regs::RCX, cpu);
                landing_pad(cpu.rip, &mut Source::new(code), &mut self.cache);
                Next::Arrive(None)
            }
        })
    }

    fn give_back(&mut self, borrowed: u16, cpu: &mut Cpu) {
        const LOW_FLAGS: u64 = 0xd5;
        const OVERFLOW_BIT: u32 = 11;
        let spills = &self.stepper.bare.machine.context().spills;
        each(borrowed & !FLAGS).for_each(|register| cpu.gpr[register] = spills[register]);
        if borrowed & FLAGS != 0 {
            let flags = spills[regs::RSP] >> 8 & LOW_FLAGS | (spills[regs::RSP] & 1) << OVERFLOW_BIT;
            cpu.rflags = cpu.rflags & !(LOW_FLAGS | 1 << OVERFLOW_BIT) | flags;
        }
    }

    fn after_fault(&mut self, cpu: &mut Cpu) -> Result<Next, Exit> {
        let context = self.stepper.bare.machine.context();
        let (address, info) = (context.fault_address, context.fault);
        let Some(site) = self.cache.site(address).filter(|site| site.doing != Doing::Clearing) else {
            return self.finish_clearing(address, cpu).map(Next::Enter);
        };
        self.give_back(site.borrowed, cpu);
        cpu.rip = site.rip;
        self.cache.log.apply(site.deferred, &mut self.labels.shapes);
        if site.doing == Doing::Running { Err(program_fault(info, site.rip)) } else { Ok(Next::Step) }
    }

    /// Does the work of the generated instruction at `address`, which tests or clears labels that are
    /// partly unwritable or outside the shadow. Gives the address of the next.
    fn finish_clearing(&mut self, address: u64, cpu: &mut Cpu) -> Result<u64, Exit> {
        const ZERO_FLAG: u64 = 1 << 6;
        let instruction = Decoder::with_ip(64, self.cache.code(address), address, 0).decode();
        let value = |register, _, _| {
            Some(if register == Register::GS { BIAS.wrapping_neg() } else { value_of(cpu, register) })
        };
        let operand = u32::from(instruction.op0_kind() == OpKind::Register);
        let stored = instruction.virtual_address(operand, 0, value).unwrap_or_default();
        crate::step::effect::check_store(stored).map_err(|_| Exit::Strayed)?;
        if instruction.mnemonic() == Mnemonic::Cmp {
            cpu.rflags |= ZERO_FLAG;
        } else if instruction.op0_kind() == OpKind::Register {
            cpu.gpr[regs::RCX] = 0;
        } else {
            self.labels.clear(memory(stored, instruction.memory_size().size() as u64));
        }
        Ok(instruction.next_ip())
    }

    fn step_once(&mut self, cpu: &mut Cpu, code: &impl Code) -> Result<Option<Range<u64>>, Exit> {
        let instruction = fetch(&mut Source::new(code), cpu.rip, &self.labels)?;
        Ok(self.stepper.step(&instruction, true, cpu, &mut self.labels)?.written(&self.stepper.effect))
    }

    /// Steps through a block, and translates as much of it as can be, as a new version.
    fn record(&mut self, cpu: &mut Cpu, code: &impl Code) -> Result<(), Exit> {
        if let Some(instruction) = self.cache.stepped.get(&cpu.rip) {
            return self.stepper.step(instruction, false, cpu, &mut self.labels).map(drop);
        }
        if let Some(old) = self.cache.volatile_bytes(cpu.rip) {
            let mut now = vec![0; old.len()];
            if code.fetch(cpu.rip, &mut now) < old.len() || now != old {
                self.cache.forget(cpu.rip);
            }
        }
        let versions = self.cache.block(cpu.rip).map_or(0, |block| block.versions);
        let mut source = Source::new(code);
        let (mut trace, start) = (Trace::new(&self.labels), cpu.rip);
        let limit = LENGTHS.get(versions as usize).copied();
        let result = self.extend(&mut trace, limit.unwrap_or(1), cpu, &mut source);
        if limit.is_some() {
            let entry = translate(&trace, &mut source, &mut self.cache);
            if let Some((listings, entry)) = self.listings.as_mut().zip(entry) {
                listings.push((start, self.cache.listing(entry)));
            }
            self.budget = self.budget.saturating_sub(TRANSLATING * trace.len() as u32);
        }
        result
    }

    /// Whether an instruction's bytes may change, or come to be labelled, with no word from the runtime.
    fn is_volatile(&self, instruction: &Instruction, source: &mut Source<impl Code>) -> bool {
        let may_be_labelled = |address| self.labels.admits(memory(address, 1));
        source.is_volatile(instruction)
            || [instruction.ip(), instruction.next_ip() - 1].into_iter().any(may_be_labelled)
    }

    fn extend(
        &mut self,
        trace: &mut Trace,
        limit: usize,
        cpu: &mut Cpu,
        source: &mut Source<impl Code>,
    ) -> Result<(), Exit> {
        loop {
            let instruction = fetch(source, cpu.rip, &self.labels)?;

            // Copied now, since the instruction may overwrite itself.
            let mut bytes = [0; crate::LONGEST_INSTRUCTION];
            bytes[..instruction.len()].copy_from_slice(&source.bytes(cpu.rip)[..instruction.len()]);
            let volatile = self.is_volatile(&instruction, source);
            let is_repeated = instruction.is_string_instruction() && instruction.has_rep_prefix();
            if !volatile && (is_repeated || instruction.mnemonic() == Mnemonic::Syscall) {
                self.cache.depend_on(instruction.ip()..instruction.next_ip());
                self.cache.stepped.insert(instruction.ip(), instruction);
            }
            let stepped = self.stepper.step(&instruction, false, cpu, &mut self.labels)?;
            let Stepped::Repeatable(applied) = stepped else { return Ok(()) };
            let bytes = &bytes[..instruction.len()];
            let length = trace.len();
            let goes_on =
                trace.record(instruction, bytes, volatile, applied, &self.stepper.effect, &self.labels);
            if trace.len() > length {
                trace.next = cpu.rip;
            }
            let has_jumped = cpu.rip != instruction.next_ip();
            if !goes_on || has_jumped || trace.len() >= limit || source.code.is_hooked(cpu.rip) {
                return Ok(());
            }
        }
    }
}
