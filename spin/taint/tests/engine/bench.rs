//! A small program's memory, and the process's one engine.

use crate::native;
use std::ops::Range;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use taint::layout::PAGE;
use taint::{Code, Cpu, Engine, Exit, Label, Run, regs};

pub const CODE: u64 = 0x1000_0000;
pub const CODE_SIZE: u64 = 2 * PAGE;
/// Unmapped memory lies on both sides.
pub const DATA: u64 = 0x1001_0000;
pub const DATA_SIZE: u64 = 3 * PAGE;
pub const STACK: u64 = DATA + DATA_SIZE - 512;
pub const SECRET: Label = Label(1);

/// Assembles lines of code.
macro_rules! code {
    ($($line:literal),+ $(,)?) => {{
        let (start, end): (*const u8, *const u8);
        // SAFETY: only the two `lea`s run. The lines go into read-only data, between the labels that they name.
        unsafe {
            std::arch::asm!(
                "lea rax, [rip + 88f]", "lea rdx, [rip + 99f]", ".pushsection .rodata", "88:", $($line),+, "99:", ".popsection",
                out("rax") start, out("rdx") end, options(raw, nostack, preserves_flags),
            );
            std::slice::from_raw_parts(start, end.offset_from_unsigned(start))
        }
    }};
}

/// Returns from a test that this CPU cannot run.
macro_rules! require {
    ($feature:tt) => {
        if !is_x86_feature_detected!($feature) {
            return eprintln!("skipped: this CPU has no {}", $feature);
        }
    };
}

#[derive(Default)]
pub struct Program {
    /// Where it finishes, which is hooked.
    pub end: u64,
    pub hooks: Vec<u64>,
    pub volatile: bool,
}

impl Code for Program {
    fn fetch(&self, address: u64, buffer: &mut [u8]) -> usize {
        let length = if address < CODE {
            0
        } else {
            buffer.len().min((CODE + CODE_SIZE).saturating_sub(address) as usize)
        };
        if length > 0 {
            buffer[..length].copy_from_slice(&read(address..address + length as u64));
        }
        length
    }

    fn is_volatile(&self, _: u64) -> bool {
        self.volatile
    }

    fn is_hooked(&self, address: u64) -> bool {
        address == self.end || self.hooks.contains(&address)
    }
}

/// Registers and data.
#[derive(Clone)]
pub struct State {
    pub cpu: Cpu,
    pub data: Vec<u8>,
}

impl State {
    /// The registers' bytes, and then the data's.
    pub fn bytes(&self) -> Vec<u8> {
        [&self.cpu.flatten()[..], &self.data].concat()
    }

    /// The index of a place in [`bytes`](Self::bytes).
    pub fn index(place: u64) -> usize {
        if regs::ALL.contains(&place) {
            (place - regs::ALL.start) as usize
        } else {
            regs::BYTES + (place - DATA) as usize
        }
    }
}

pub struct Bench {
    pub engine: MutexGuard<'static, Engine>,
    pub program: Program,
    pub cpu: Cpu,
}

static ENGINE: LazyLock<Mutex<Engine>> = LazyLock::new(|| {
    for (start, length) in [(CODE, CODE_SIZE), (DATA, DATA_SIZE)] {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
        // SAFETY: MAP_FIXED_NOREPLACE disturbs nothing.
        let mapped = unsafe { libc::mmap(start as _, length as usize, libc::PROT_NONE, flags, -1, 0) };
        assert_eq!(mapped as u64, start);
    }
    // SAFETY: zeros are a valid `sigaction`.
    let mut action: libc::sigaction = unsafe { std::mem::zeroed() };
    (action.sa_sigaction, action.sa_flags) =
        (on_signal as *const () as usize, libc::SA_SIGINFO | libc::SA_ONSTACK);
    for signal in [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE] {
        // SAFETY: the handler is async-signal-safe.
        unsafe { libc::sigaction(signal, &action, std::ptr::null_mut()) };
    }
    Mutex::new(Engine::new().unwrap())
});

extern "C" fn on_signal(signal: i32, info: *const libc::siginfo_t, context: *mut libc::ucontext_t) {
    // SAFETY: these are a handler's arguments, and it runs on the alternate stack.
    unsafe {
        if (CODE..CODE + CODE_SIZE).contains(&((*context).uc_mcontext.gregs[libc::REG_RIP as usize] as u64)) {
            native::abandon(signal, &mut *context);
        } else if !taint::on_fault(signal, info, context) {
            libc::signal(signal, libc::SIG_DFL);
        }
    }
}

impl Bench {
    /// Waits for the engine, and gives it with nothing labelled, admitted or translated.
    pub fn new() -> Self {
        let mut engine = ENGINE.lock().unwrap_or_else(PoisonError::into_inner);
        let stack = vec![0u8; 1 << 17].leak();
        let stack = libc::stack_t { ss_sp: stack.as_mut_ptr().cast(), ss_flags: 0, ss_size: stack.len() };
        // SAFETY: the stack is never freed.
        assert_eq!(unsafe { libc::sigaltstack(&stack, std::ptr::null_mut()) }, 0);
        protect(CODE..CODE + CODE_SIZE, libc::PROT_READ | libc::PROT_WRITE | libc::PROT_EXEC);
        protect(DATA..DATA + DATA_SIZE, libc::PROT_READ | libc::PROT_WRITE);
        write(DATA, &[0; DATA_SIZE as usize]);
        engine.labels.clear(0..regs::ALL.end);
        engine.labels.admitted().clone().into_iter().for_each(|page| engine.labels.retire(page));
        engine.set_public_addresses(Label::PUBLIC);
        engine.set_branching_addresses(Label::PUBLIC);
        engine.forbid_branches(Label::PUBLIC);
        engine.set_text(Label::PUBLIC);
        engine.flush();
        let mut cpu = Cpu::new();
        (cpu.gpr[regs::RSP], cpu.gpr[regs::RSI], cpu.gpr[regs::RDI]) = (STACK, DATA, DATA + PAGE);
        Self { engine, program: Program::default(), cpu }
    }

    pub fn load(&mut self, code: &[u8]) {
        const JMP_TO_NEXT_WORD: [u8; 6] = [0xff, 0x25, 0, 0, 0, 0];
        write(CODE, &[code, &JMP_TO_NEXT_WORD, &(native::finish as *const () as u64).to_le_bytes()].concat());
        (self.program.end, self.cpu.rip) = (CODE + code.len() as u64, CODE);
        self.engine.invalidate(CODE..CODE + CODE_SIZE);
    }

    pub fn label(&mut self, places: Range<u64>, label: Label) {
        self.engine.labels.set(Run {
            start: places.start,
            length: places.end - places.start,
            label,
            origin: 0,
        });
    }

    pub fn state(&self) -> State {
        State { cpu: self.cpu.clone(), data: read(DATA..DATA + DATA_SIZE) }
    }

    /// Goes back to the start of the code, with just these labels.
    pub fn reset(&mut self, state: &State, labels: &[Run]) {
        self.cpu = Cpu { rip: CODE, ..state.cpu.clone() };
        write(DATA, &state.data);
        self.engine.labels.clear(0..regs::ALL.end);
        labels.iter().for_each(|&run| self.engine.labels.set(run));
    }

    /// One call of [`Engine::run`].
    pub fn resume(&mut self) -> Exit {
        self.engine.run(&mut self.cpu, &self.program, 1 << 20)
    }

    /// Runs, admitting pages as needed. [`Exit::Hook`] is the end of the code.
    pub fn run(&mut self) -> Exit {
        self.drive(Self::resume)
    }

    /// As [`run`](Self::run), without translating.
    pub fn step_through(&mut self) -> Exit {
        self.drive(|bench| bench.engine.step(&mut bench.cpu, &bench.program).0)
    }

    pub fn drive(&mut self, mut advance: impl FnMut(&mut Self) -> Exit) -> Exit {
        for _ in 0..100_000 {
            match advance(self) {
                Exit::Budget => {}
                Exit::FirstLabel { page } => self.engine.labels.admit(page),
                exit => return exit,
            }
        }
        panic!("the code does not finish");
    }

    /// Runs the code natively, and gives the result, or the signal that it raises.
    pub fn natively(&mut self, state: &State) -> Result<State, i32> {
        let mut cpu = Cpu { rip: CODE, ..state.cpu.clone() };
        write(DATA, &state.data);
        native::run(&mut cpu).map_or_else(|| Ok(State { cpu, data: read(DATA..DATA + DATA_SIZE) }), Err)
    }

    /// Runs code on public data, so that it is translated for that, and then twice with these labels: once
    /// recording, once translated. Both must end alike.
    pub fn run_with(&mut self, code: &[u8], labels: &[Run]) -> Exit {
        self.load(code);
        let start = self.state();
        let mut outcomes = [&[], labels, labels].map(|labels| {
            self.reset(&start, labels);
            Some((self.run(), self.cpu.rip, self.engine.labels.all_runs()))
        });
        assert_eq!(format!("{:x?}", outcomes[1]), format!("{:x?}", outcomes[2]));
        outcomes[2].take().unwrap().0
    }
}

pub fn secret(places: Range<u64>) -> Run {
    Run { start: places.start, length: places.end - places.start, label: SECRET, origin: 0 }
}

pub fn foreign(places: Range<u64>, origin: u64) -> Run {
    Run { label: Label::FOREIGN, origin, ..secret(places) }
}

/// Some bytes of a register.
pub fn part(whole: Range<u64>, bytes: Range<u64>) -> Range<u64> {
    whole.start + bytes.start..whole.start + bytes.end
}

pub fn read(range: Range<u64>) -> Vec<u8> {
    // SAFETY: tests pass only addresses in the bench's memory, while it is readable.
    unsafe { std::slice::from_raw_parts(range.start as *const u8, (range.end - range.start) as usize) }
        .to_vec()
}

pub fn write(address: u64, bytes: &[u8]) {
    // SAFETY: tests pass only addresses in the bench's memory, while it is writable.
    unsafe { std::ptr::copy_nonoverlapping(bytes.as_ptr(), address as *mut u8, bytes.len()) };
}

pub fn protect(range: Range<u64>, protection: i32) {
    // SAFETY: tests pass only pages of the bench's memory, which Rust holds no reference to.
    let result = unsafe { libc::mprotect(range.start as _, (range.end - range.start) as usize, protection) };
    assert_eq!(result, 0);
}

/// How many times over the random tests run.
pub fn rounds() -> u64 {
    std::env::var("TAINT_ROUNDS").map_or(1, |rounds| rounds.parse().expect("TAINT_ROUNDS is a number"))
}
