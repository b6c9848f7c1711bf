//! The slow path: one instruction at a time, with its labels worked out in Rust.
//!
//! A step evaluates the rule, runs the instruction, and only then commits the labels. So an instruction
//! that faults, or may not run, has changed nothing.

pub mod bare;
pub mod control;
pub mod effect;
mod repeat;
mod special;
mod spin;
pub mod text;

use crate::exit::stop;
use crate::rules::{Builder, Propagation, Span};
use crate::source::{Source, Undecodable};
use crate::{Code, Cpu, Exit, Label, Labels, regs};
use bare::Bare;
use effect::{Effect, memory, needs};
use iced_x86::{Instruction, InstructionInfoFactory, OpKind};
use rustc_hash::FxHashMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;

const REMEMBERED_RULES: usize = 3500;

pub struct Stepper {
    pub bare: Bare,
    /// That of the latest step.
    pub effect: Effect,
    info: InstructionInfoFactory,
    rules: FxHashMap<Instruction, Arc<Propagation>>,

    steered: FxHashMap<(Instruction, Controls), Option<Arc<Propagation>>>,
}

/// One instruction on its way through the stepper, with the state that it acts on.
struct Step<'a> {
    stepper: &'a mut Stepper,
    instruction: &'a Instruction,
    cpu: &'a mut Cpu,
    labels: &'a mut Labels,
}

/// How a step went.
pub enum Stepped {
    /// [`Stepper::effect`] would be the same for the same input labels, and values of the controls.
    Repeatable(Applied),
    /// The effect depended on other values.
    Once { written: Option<Range<u64>> },
}

pub struct Applied {
    pub rule: Arc<Propagation>,
    /// Empty for a fixed rule.
    pub controls: Controls,
}

/// The mask and control operand of a shuffle, with their values, which are public.
pub type Controls = Vec<(Span, Vec<u8>)>;

impl Stepped {
    fn fixed(rule: &Arc<Propagation>) -> Self {
        Self::Repeatable(Applied { rule: rule.clone(), controls: Vec::new() })
    }

    /// The memory that the step certainly wrote.
    pub fn written(self, effect: &Effect) -> Option<Range<u64>> {
        match self {
            Self::Repeatable(Applied { rule, controls }) => effect.written(&rule, !controls.is_empty()),
            Self::Once { written } => written,
        }
    }
}

impl Stepper {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            bare: Bare::new()?,
            effect: Effect::new(),
            info: InstructionInfoFactory::new(),
            rules: FxHashMap::default(),
            steered: FxHashMap::default(),
        })
    }

    pub fn flush(&mut self) {
        self.bare.flush();
        (self.rules, self.steered) = Default::default();
    }

    fn rule(&mut self, instruction: &Instruction) -> Arc<Propagation> {
        if self.rules.len() >= REMEMBERED_RULES {
            self.rules.clear();
        }
        let derive =
            || Arc::new(Builder::new(instruction, self.info.info(instruction)).fixed(&mut self.bare));
        // Where a branch goes is no part of its rule.
        let mut key = *instruction;
        if key.op0_kind() == OpKind::NearBranch64 {
            key.set_near_branch64(0);
        }
        self.rules.entry(key).or_insert_with(derive).clone()
    }

    /// Runs the instruction at `cpu.rip`. If `exact`, a masked store is followed byte by byte even when
    /// labels do not call for it.
    pub fn step(
        &mut self,
        instruction: &Instruction,
        exact: bool,
        cpu: &mut Cpu,
        labels: &mut Labels,
    ) -> Result<Stepped, Exit> {
        let rule = &self.rule(instruction);
        let mut step = Step { stepper: self, instruction, cpu, labels };
        let stepped = match rule.special {
            None => step.plain(rule),
            Some(special) => step.special(special, rule, exact),
        };
        let is_tagged = labels.tags.is_some() && !self.effect.union(rule.inputs()).is_public();
        let lowest_sp = &mut self.bare.machine.context().lowest_sp;
        *lowest_sp = cpu.gpr[regs::RSP].min(*lowest_sp);
        if is_tagged { Ok(Stepped::Once { written: stepped?.written(&self.effect) }) } else { stepped }
    }

    fn builder<'a>(&'a mut self, instruction: &'a Instruction) -> Builder<'a> {
        Builder::new(instruction, self.info.info(instruction))
    }
}

impl Step<'_> {
    fn plain(&mut self, rule: &Arc<Propagation>) -> Result<Stepped, Exit> {
        self.evaluate(rule)?;
        let by_value = self.compare_text(rule)?;
        self.stepper.bare.execute(self.instruction, rule.gprs, rule.vectors, self.cpu)?;
        self.stepper.effect.commit(rule, self.labels);
        Ok(if by_value { Stepped::Once { written: None } } else { Stepped::fixed(rule) })
    }

    fn apply(&mut self, rule: &Propagation) -> Result<(), Exit> {
        self.evaluate(rule)?;
        self.stepper.bare.execute(self.instruction, rule.gprs, rule.vectors, self.cpu)?;
        self.stepper.effect.commit(rule, self.labels);
        Ok(())
    }

    fn evaluate(&mut self, rule: &Propagation) -> Result<(), Exit> {
        self.stepper.effect.load(rule, self.cpu, self.labels);
        self.stepper.effect.evaluate(self.instruction, rule, self.labels)
    }

    /// Lets an instruction go on only if these places, which steer it, are public.
    fn require_public(&self, places: &[Range<u64>], problem: &str) -> Result<(), Exit> {
        let label =
            places.iter().fold(Label::PUBLIC, |union, range| union | self.labels.union(range.clone()));
        match self.labels.as_obstacle(label) {
            label if label.is_public() => Ok(()),
            label if label.is_foreign() => Err(needs(places.iter().cloned(), self.labels)),
            label => Err(stop(self.instruction, problem, label)),
        }
    }
}

/// The instruction at `rip`, provided that its bytes are public.
pub fn fetch(source: &mut Source<impl Code>, rip: u64, labels: &Labels) -> Result<Instruction, Exit> {
    let decoded = source.decode(rip);
    let bytes = match decoded {
        Ok(instruction) => memory(rip, instruction.len() as u64),
        Err(Undecodable::Invalid { length }) => memory(rip, length),
        Err(Undecodable::Unfetchable { address }) => memory(rip, address - rip),
    };
    match labels.union(bytes.clone()) {
        label if label.is_public() => decoded.map_err(|undecodable| undecodable.exit(rip)),
        label if label.is_foreign() => Err(needs([bytes], labels)),
        label => Err(Exit::Stop { reason: "the program runs labelled bytes as code".into(), label }),
    }
}
