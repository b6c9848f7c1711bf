//! What is known of the labels at one point of a trace, and so need not be checked or written there.
//!
//! Nothing else runs during a trace, so a label that it has checked or written holds until it writes
//! again. Addresses are known only in terms of registers: two with different registers may be the same.

use super::Step;
use crate::labels::shapes::{SLOTS, Shape, each};
use crate::rules::Access;
use crate::{Label, regs};
use iced_x86::{Code, Instruction, Mnemonic, Register};

/// Bounds the time that translating takes.
const MOST_FACTS: usize = 64;
const SHAPES_TO_A_UNIT: usize = 4;

#[derive(Clone, PartialEq)]
pub struct Known<'a> {
    pub shapes: [Option<Shape>; SLOTS],
    facts: Vec<Fact<'a>>,
}

/// The labels at `origin + offset`.
#[derive(Clone, Copy, PartialEq)]
struct Fact<'a> {
    origin: Origin,
    offset: i64,
    labels: &'a [u8],
}

#[derive(Clone, Copy, PartialEq)]
struct Origin {
    segment: Option<Register>,
    base: Register,
    index: Register,
    scale: u32,
}

/// What an access still needs.
#[derive(Clone, Copy)]
pub struct Work {
    /// To check the labels that it loads.
    pub checks: bool,
    /// To make sure that its pages are admitted.
    pub tries: bool,
    /// To write the labels that it stores.
    pub writes: bool,
}

impl<'a> Fact<'a> {
    fn new(Access { operand, .. }: &Access, labels: &'a [u8]) -> Self {
        let segment =
            Some(operand.segment()).filter(|segment| matches!(segment, Register::FS | Register::GS));
        let origin = Origin { segment, base: operand.base(), index: operand.index(), scale: operand.scale() };
        Self { origin, offset: operand.displacement() as i64, labels }
    }

    fn survives(&self, store: &Fact) -> bool {
        let distance = self.offset.wrapping_sub(store.offset);
        let apart = distance >= store.labels.len() as i64 || distance <= -(self.labels.len() as i64);
        self.origin == store.origin && apart
            || self.labels.iter().chain(store.labels).all(|&label| label == store.labels[0])
    }
}

impl<'a> Known<'a> {
    pub fn new() -> Self {
        Self { shapes: std::array::from_fn(|slot| (slot == regs::RSP).then_some(0)), facts: Vec::new() }
    }

    /// The labels at the place of `wanted`.
    fn labels(&self, wanted: &Fact) -> Option<&'a [u8]> {
        self.facts.iter().filter(|fact| fact.origin == wanted.origin).find_map(|fact| {
            let start = usize::try_from(wanted.offset.wrapping_sub(fact.offset)).ok()?;
            fact.labels.get(start..)?.get(..wanted.labels.len())
        })
    }

    pub fn work(&self, access: &Access, before: &[u8], after: &[u8]) -> Work {
        let known = self.labels(&Fact::new(access, before));
        let checks = access.loads && known != Some(before);
        let old = if access.loads { Some(before) } else { known };
        let writes = access.stores && old != Some(after);
        // Only an admitted page has labels.
        let admitted = old.is_some_and(|old| old[0] != 0 && old[old.len() - 1] != 0);
        Work { checks, tries: writes && !admitted && !Label::of(after).is_public(), writes }
    }

    /// Learns from a step whose checks have passed, and which has run.
    pub fn advance(&mut self, step: &'a Step) {
        for (slot, &shape) in each(step.rule.writes).zip(&step.shapes) {
            self.shapes[slot] = Some(shape);
        }
        self.learn_loads(step);
        for (access, before, after) in step.accesses().filter(|(access, ..)| access.stores) {
            if self.work(access, before, after).writes {
                let store = Fact::new(access, after);
                self.facts.retain(|fact| fact.survives(&store));
                self.add(store);
            }
        }
        for register in each(step.rule.assigns) {
            let register = Register::RAX + register as u32;
            let increment = increment(&step.instruction, register);
            self.facts.retain_mut(|Fact { origin, offset, .. }| {
                let times = i64::from(origin.base == register)
                    + i64::from(origin.index == register) * i64::from(origin.scale);
                *offset = offset.wrapping_sub(times * increment.unwrap_or(0));
                times == 0 || increment.is_some()
            });
        }
    }

    pub fn learn_loads(&mut self, step: &'a Step) {
        for (access, before, _) in step.accesses().filter(|(access, ..)| access.loads) {
            self.add(Fact::new(access, before));
        }
    }

    fn add(&mut self, fact: Fact<'a>) {
        if self.labels(&fact) != Some(fact.labels) {
            if self.facts.len() == MOST_FACTS {
                self.facts.remove(0);
            }
            self.facts.push(fact);
        }
    }

    /// Keeps, of what is known at the start of one pass of a loop, what holds at the start of every later one.
    pub fn invariant(mut self, steps: &'a [Step]) -> Self {
        loop {
            let (mut after, count) = (self.clone(), self.facts.len());
            steps.iter().for_each(|step| after.advance(step));
            self.facts.retain(|fact| after.labels(fact) == Some(fact.labels));
            if self.facts.len() == count {
                return self;
            }
        }
    }

    /// How much work on labels some steps take from here. Writing a shape is a small part of a unit.
    pub fn cost(mut self, steps: &'a [Step]) -> usize {
        let (mut cost, shapes) = (0, self.shapes);
        for step in steps {
            let work = step.accesses().map(|(access, before, after)| self.work(access, before, after));
            cost += work.map(|work| usize::from(work.checks) + usize::from(work.writes)).sum::<usize>();
            self.advance(step);
        }
        cost + shapes.iter().zip(self.shapes).filter(|(old, new)| *old != new).count() / SHAPES_TO_A_UNIT
    }
}

/// What an instruction adds to a register that it assigns, if that is a constant.
fn increment(instruction: &Instruction, register: Register) -> Option<i64> {
    let is_operand = instruction.op0_register().full_register() == register;
    let is_own_base = (instruction.memory_base(), instruction.memory_index()) == (register, Register::None);
    match instruction.code() {
        Code::Add_rm64_imm8 | Code::Add_rm64_imm32 => Some(instruction.immediate(1) as i64),
        Code::Sub_rm64_imm8 | Code::Sub_rm64_imm32 => Some(-(instruction.immediate(1) as i64)),
        Code::Lea_r64_m if is_own_base => Some(instruction.memory_displacement64() as i64),
        _ if register != Register::RSP || is_operand => None,
        _ => matches!(instruction.mnemonic(), Mnemonic::Push | Mnemonic::Pop)
            .then(|| instruction.stack_pointer_increment().into()),
    }
}
