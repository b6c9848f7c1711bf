//! Using a shared mapping from a twin that [cannot leave](crate::summaries::traces), one instruction at a time.
//!
//! The twin has home load the bytes that the instruction reads, runs it on a private copy, and has home store what it wrote.
//! An atomic instruction ends in a compare-and-swap, and runs again if another process has got in between.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use iced_x86::{Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};
use taint::Exit;
use taint::regs::{DIRECTION_FLAG, RCX, RDI};
use wire::delta::{Errand, SharedAccess, Span};

use crate::codec::Wire;
use crate::guest::{Step, Task};
use crate::memory::Memory;
use crate::memory::mappings::Kind;
use crate::platform::sys::{Errno, Sys, differences, extent};
use crate::visit;

/// The most bytes that one repeated instruction may move.
const MOST_REPEATED: u64 = 1 << 20;
const MOST_OPERANDS: usize = 2;

struct Operand {
    places: Range<u64>,
    access: OpAccess,
}

/// In a twin. `step` runs the instruction at the instruction pointer, which has faulted on a shared mapping.
pub fn run_instruction(task: &mut Task, step: impl FnOnce(&mut Task) -> Exit) -> Step<Exit> {
    let instruction = task.process.memory.instruction_at(task.cpu.rip);
    let Some(operands) = operands(task, &instruction) else {
        return visit::cannot_leave(task, "this use of shared memory");
    };
    let read = operands.iter().filter(|it| it.access != OpAccess::Write);
    let loads = Vec::from_iter(read.map(|it| it.places.to_wire()));
    let loaded = if loads.is_empty() {
        Vec::new()
    } else {
        ask(task, SharedAccess { loads, ..Default::default() }).pages
    };
    let (before, all) = (task.cpu.clone(), Vec::from_iter(operands.iter().map(|it| it.places.clone())));
    let memory = &task.process.memory;
    let contents =
        |memory: &Memory| Vec::from_iter(all.iter().map(|it| memory.bytes(it).unwrap_or_default()));
    let lent = all.iter().try_for_each(|places| memory.lend_shared(places));
    if lent.and_then(|()| loaded.iter().try_for_each(|it| memory.overwrite(it.start, &it.data))).is_err() {
        return visit::cannot_leave(task, "shared memory that it has no room to copy");
    }
    let old = contents(memory);
    let exit = step(task);
    let new = contents(&task.process.memory);
    all.iter().for_each(|places| task.process.memory.return_shared(places));
    let is_atomic = instruction.has_lock_prefix() || instruction.mnemonic() == Mnemonic::Xchg;
    let mut access = SharedAccess::default();
    for ((operand, old), new) in operands.iter().zip(old).zip(new) {
        let runs = match operand.access {
            _ if is_repeated(&instruction) && operand.places.start == before.gpr[RDI] => {
                Vec::from_iter(Some(0..new.len().min((task.cpu.gpr[RDI] - before.gpr[RDI]) as usize)))
            }
            _ if !matches!(exit, Exit::Budget) => Vec::new(),
            OpAccess::Read | OpAccess::CondRead => Vec::new(),
            OpAccess::CondWrite => differences(&old, &new),
            _ => Vec::from_iter(Some(0..new.len())),
        };
        let span = |run: Range<usize>| Span {
            start: operand.places.start + run.start as u64,
            data: new[run].into(),
        };
        access.stores.extend(runs.into_iter().filter(|run| !run.is_empty()).map(span));
        access.expected = if is_atomic { old } else { Vec::new() };
    }
    if !access.stores.is_empty() && ask(task, access).rax != 0 {
        // Running it again overwrites the same registers, and their labels.
        task.cpu = before;
    }
    Ok(exit)
}

fn ask(task: &mut Task, access: SharedAccess) -> Errand {
    visit::send_errand(task, Errand { shared: Some(access), ..Errand::default() }).unwrap_or_default()
}

fn is_repeated(instruction: &Instruction) -> bool {
    instruction.is_string_instruction() && (instruction.has_rep_prefix() || instruction.has_repne_prefix())
}

/// The instruction's operands in shared memory, unless it cannot be told beforehand which bytes they are, or a label says which.
fn operands(task: &Task, instruction: &Instruction) -> Option<Vec<Operand>> {
    use Mnemonic::{Bt, Btc, Btr, Bts};
    let (cpu, mut factory, mut operands) = (&task.cpu, InstructionInfoFactory::new(), Vec::new());
    let is_bit_string =
        matches!(instruction.mnemonic(), Bt | Bts | Btr | Btc) && instruction.op1_kind() == OpKind::Register;
    for used in
        factory.info(instruction).used_memory().iter().filter(|it| it.access() != OpAccess::NoMemAccess)
    {
        let mut size = used.memory_size().size() as u64;
        if is_repeated(instruction) {
            let is_copy = instruction.op0_kind() == OpKind::MemoryESRDI && cpu.rflags & DIRECTION_FLAG == 0;
            size = cpu.gpr[RCX].saturating_mul(instruction.memory_size().size() as u64);
            (is_copy && size <= MOST_REPEATED).then_some(())?;
        }
        (size > 0 && used.vsib_size() == 0 && !is_bit_string).then_some(())?;
        let parts = task.process.memory.mappings.within(&extent(taint::address_of(cpu, used), size));
        let shared = parts.into_iter().filter(|(_, mapping)| mapping.kind == Kind::Shared);
        let places = shared.map(|(part, _)| part).reduce(|first, last| first.start..last.end);
        // Home is told the address and the length.
        let count = if is_repeated(instruction) { Register::RCX } else { Register::None };
        let mut steering = [used.base(), used.index(), count].into_iter().filter(|it| it.is_gpr());
        let labels = task.process.memory.labels();
        (places.is_none() || steering.all(|it| labels.gpr_is_public(it.full_register().number())))
            .then_some(())?;
        operands.extend(places.map(|places| Operand { places, access: used.access() }));
    }
    (!operands.is_empty()).then_some(operands)
}

/// At home.
pub fn serve(memory: &Memory, SharedAccess { loads, stores, expected }: SharedAccess) -> Sys<Errand> {
    let mut answer = Errand::default();
    if loads.len() > MOST_OPERANDS {
        return Err(Errno::INVAL);
    }
    for load in loads {
        let places = Range::from_wire(load).map_err(|_| Errno::FAULT)?;
        let mut data = reach(memory, &places, libc::PROT_READ)?;
        if let Some((word, part)) = word_around(&places) {
            data = word.load(SeqCst).to_le_bytes()[part].into();
        }
        answer.pages.push(Span { start: places.start, data });
    }
    for Span { start, data } in stores {
        let places = extent(start, data.len() as u64);
        reach(memory, &places, libc::PROT_WRITE)?;
        match word_around(&places) {
            Some((word, part)) => {
                let merge = |old: u64| {
                    let mut bytes = old.to_le_bytes();
                    let goes_ahead = expected.is_empty() || bytes[part.clone()] == *expected;
                    bytes[part.clone()].copy_from_slice(&data);
                    goes_ahead.then_some(u64::from_le_bytes(bytes))
                };
                answer.rax = word.fetch_update(SeqCst, SeqCst, merge).is_err().into();
            }
            None if expected.is_empty() => memory.overwrite(start, &data)?,
            None => return Err(Errno::INVAL),
        }
    }
    Ok(answer)
}

/// The bytes at some places, if all are in shared mappings that allow an access.
fn reach(memory: &Memory, places: &Range<u64>, protection: i32) -> Sys<Vec<u8>> {
    let is_barred = memory.mappings.any(places, |it| it.kind != Kind::Shared || !it.allows(protection));
    if is_barred || places.is_empty() || places.end - places.start > MOST_REPEATED {
        return Err(Errno::FAULT);
    }
    memory.bytes(places)
}

/// The aligned word that has all of some places, and where in it they are. Other processes see it change at once.
fn word_around(places: &Range<u64>) -> Option<(&'static AtomicU64, Range<usize>)> {
    let start = places.start & !7;
    let part = (places.start - start) as usize..(places.end - start) as usize;
    // SAFETY: `reach` has just found the page usable, and none of the program's threads is running.
    (part.end <= 8).then(|| (unsafe { AtomicU64::from_ptr(start as *mut u64) }, part))
}
