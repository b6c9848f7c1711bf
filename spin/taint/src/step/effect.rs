//! Applies a rule to the present labels. This is the only place where labels are propagated: translated
//! code just repeats an effect that was worked out here, after checking that its inputs are the same.

use super::control;
use crate::exit::{fault, stop};
use crate::labels::shapes::{self, each};
use crate::layout::{PROGRAM_END, page_of};
use crate::operand::address_of;
use crate::rules::{Access, Flow, How, Propagation, SPACE, Span};
use crate::{Cpu, Exit, Label, Labels, Run, Tag, Tags, regs};
use iced_x86::{Instruction, OpAccess, Register};
use std::ops::Range;

/// The labels of a rule's space, before and after its instruction. Only the rule's own part is valid.
pub struct Effect {
    before: Vec<u8>,
    after: Vec<u8>,
    /// Of each access.
    pub addresses: Vec<u64>,
    /// Foreign bytes at their new places.
    copied: Vec<Run>,
    /// Of what decides where the program goes next.
    decision: Label,
    /// Whether the rule's part of `before` has any label.
    pub is_labelled: bool,
}

impl Effect {
    pub fn new() -> Self {
        Self {
            before: vec![0; SPACE],
            after: vec![0; SPACE],
            addresses: Vec::new(),
            copied: Vec::new(),
            decision: Label::PUBLIC,
            is_labelled: false,
        }
    }

    /// Reads the labels that the rule uses.
    pub fn load(&mut self, rule: &Propagation, cpu: &Cpu, labels: &Labels) {
        self.is_labelled = false;
        for slot in each(rule.reads | rule.writes) {
            self.is_labelled |= labels.shapes.current()[slot] != 0;
            self.before[regs::offsets(shapes::places(slot))].copy_from_slice(labels.shapes.get(slot));
        }
        self.addresses.clear();
        for access in &rule.accesses {
            let address = address_of(cpu, &access.operand);
            labels.read_memory(address, &mut self.before[access.window.range()]);
            self.is_labelled |= !Label::of(self.before(access.window)).is_public();
            self.addresses.push(address);
        }
    }

    pub fn before(&self, span: Span) -> &[u8] {
        &self.before[span.range()]
    }

    pub fn after(&self, span: Span) -> &[u8] {
        &self.after[span.range()]
    }

    pub fn union(&self, spans: impl IntoIterator<Item = Span>) -> Label {
        spans.into_iter().fold(Label::PUBLIC, |union, span| union | Label::of(self.before(span)))
    }

    /// Each access that stores, with its address.
    pub fn stores<'a>(&'a self, rule: &'a Propagation) -> impl Iterator<Item = (&'a Access, u64)> {
        rule.accesses.iter().zip(self.addresses.iter().copied()).filter(|(access, _)| access.stores)
    }

    pub fn copies_foreign_bytes(&self) -> bool {
        !self.copied.is_empty()
    }

    /// Whether the step would have stopped under another [`Labels::forbidden_branches`].
    pub fn branches_on_label(&self) -> bool {
        !self.decision.is_public()
    }

    pub fn publish_zero_flag(&mut self) {
        self.after[regs::offsets(regs::ZERO_FLAG)].fill(0);
    }

    /// Works out the new labels, or why the instruction may not run now. Changes nothing.
    pub fn evaluate(
        &mut self,
        instruction: &Instruction,
        rule: &Propagation,
        labels: &Labels,
    ) -> Result<(), Exit> {
        self.copied.clear();
        if !self.is_labelled {
            return self.stay_public(rule);
        }
        let inputs = self.union(rule.inputs());
        if inputs.is_foreign() {
            self.check_foreign_loads(instruction, rule, labels)?;
            self.carry_foreign_bytes(rule, labels)?;
        }
        self.decision = self.union(rule.branches_on.iter().copied());
        control::check(instruction, control::decision(instruction), self.decision, labels)?;
        let chooses = |access: &&Access| access.stores || access.window.len() == size_of::<u64>();
        let choices = self.union(rule.accesses.iter().filter(chooses).flat_map(|access| access.steering));
        self.decision.0 |= choices.0 & labels.branching_addresses.0;
        for slot in each(rule.writes) {
            let offsets = regs::offsets(shapes::places(slot));
            self.after[offsets.clone()].copy_from_slice(&self.before[offsets]);
        }
        for access in rule.accesses.iter().filter(|access| access.stores) {
            let label = labels.as_obstacle(self.union(access.steering));
            if !label.is_public() {
                let masked = self.union(access.steering[..2].iter().copied()).is_public();
                let problem =
                    if masked { "stores under a labelled mask" } else { "stores through a labelled address" };
                return Err(stop(instruction, problem, label));
            }
            self.after[access.window.range()].copy_from_slice(&self.before[access.window.range()]);
        }
        rule.flows.iter().for_each(|flow| self.after[flow.to.range()].fill(0));
        for flow in &rule.flows {
            let load = rule.accesses.iter().find(|access| access.window.overlaps(flow.from));
            let address = load.map_or(Label::PUBLIC, |access| match self.union(access.steering) {
                steering if access.window.len() == size_of::<u64>() => labels.as_choice(steering),
                steering => labels.as_address(steering),
            });
            self.apply(flow, address);
            let is_alone = || rule.flows.iter().filter(|other| other.to.overlaps(flow.to)).count() == 1;
            let is_plain_copy = || flow.how == How::Copy && address.is_public() && is_alone();
            if !labels.text.is_public() && !is_plain_copy() {
                self.after[flow.to.range()].iter_mut().for_each(|byte| *byte &= !labels.text.0);
            }
        }

        let stack_pointer = &mut self.after[Span::of(Register::RSP).range()];
        let label = labels.as_obstacle(Label::of(stack_pointer));
        if rule.writes >> regs::RSP & 1 != 0 {
            self.decision.0 |= Label::of(stack_pointer).0 & labels.branching_addresses.0;
        }
        stack_pointer.fill(0);
        if rule.writes >> regs::RSP & 1 != 0 && !label.is_public() {
            let problem = "puts a labelled value in the stack pointer or a segment base";
            return Err(if label.is_foreign() {
                self.needs(rule, labels)
            } else {
                stop(instruction, problem, label)
            });
        }
        if inputs.0 & labels.lax.0 != 0 {
            self.confine_lax_label(instruction, rule, labels.lax);
        }
        self.check_pages(instruction, rule, labels)
    }

    /// What any rule comes to where there is no label, as for most tracked instructions.
    fn stay_public(&mut self, rule: &Propagation) -> Result<(), Exit> {
        self.decision = Label::PUBLIC;
        each(rule.writes).for_each(|slot| self.after[regs::offsets(shapes::places(slot))].fill(0));
        for (access, &address) in rule.accesses.iter().zip(&self.addresses).filter(|(it, _)| it.stores) {
            self.after[access.window.range()].fill(0);
            check_store(address)?;
        }
        Ok(())
    }

    fn apply(&mut self, flow: &Flow, address: Label) {
        let (to, from) = (&mut self.after[flow.to.range()], &self.before[flow.from.range()]);
        let add = |to: &mut [u8], label: Label| to.iter_mut().for_each(|byte| *byte |= label.0);
        match flow.how {
            How::All => add(to, Label::of(from)),
            How::Copy | How::Lanes(1) => to.iter_mut().zip(from).for_each(|(to, from)| *to |= from),
            How::Undefined => to.iter_mut().zip(from).for_each(|(to, from)| *to |= from & !Label::FOREIGN.0),
            How::Lanes(size) => {
                let lanes = to.chunks_mut(size.into()).zip(from.chunks(size.into()));
                lanes.for_each(|(to, from)| add(to, Label::of(from)));
            }
            How::Upward => from.iter().enumerate().for_each(|(n, &label)| add(&mut to[n..], Label(label))),
        }
        add(to, address);
    }

    /// A move for foreign bytes that a secret has picked out would show that it had.
    fn check_foreign_loads(
        &self,
        instruction: &Instruction,
        rule: &Propagation,
        labels: &Labels,
    ) -> Result<(), Exit> {
        let foreign = rule.accesses.iter().filter(|access| self.union([access.window]).is_foreign());
        let steering = self.union(foreign.filter(|access| access.loads).flat_map(|access| access.steering));
        let does = "reaches another domain's bytes by a labelled address";
        control::check(instruction, does, labels.as_address(steering), labels)
    }

    /// Notes where foreign bytes are copied to, provided that nothing else is done with them.
    fn carry_foreign_bytes(&mut self, rule: &Propagation, labels: &Labels) -> Result<(), Exit> {
        let computing = rule.flows.iter().filter(|flow| !matches!(flow.how, How::Copy | How::Undefined));
        let steering = self.union(rule.accesses.iter().flat_map(|access| access.steering));
        let computed = self.union(computing.map(|flow| flow.from).chain(rule.branches_on.iter().copied()));
        if computed.is_foreign() || !labels.as_address(steering).is_public() {
            return Err(self.needs(rule, labels));
        }
        for flow in rule.flows.iter().filter(|flow| flow.how == How::Copy) {
            let (from, to) = (self.places(rule, flow.from), self.places(rule, flow.to));
            let foreign = labels.runs(from.clone()).into_iter().filter(|run| run.label.is_foreign());
            self.copied.extend(
                foreign.map(|run| Run { start: to.start.wrapping_add(run.start - from.start), ..run }),
            );
        }
        Ok(())
    }

    fn needs(&self, rule: &Propagation, labels: &Labels) -> Exit {
        needs(rule.inputs().map(|span| self.places(rule, span)), labels)
    }

    /// Keeps the lax label to what is computed from its bytes, or looked up by them in a table of small values.
    ///
    /// A comparison or a search gives a length, a length gives an address, and a pointer loaded from there would
    /// label all that it points to. One parser would so spread the label over the whole heap.
    fn confine_lax_label(&mut self, instruction: &Instruction, rule: &Propagation, lax: Label) {
        use iced_x86::Mnemonic::*;
        let has_it = |label: Label| label.0 & lax.0 != 0;
        let is_flag = |span: &Span| span.register_places().is_some_and(|it| regs::FLAGS.contains(&it.start));
        let tables = rule.accesses.iter().filter(|access| access.window.len() != size_of::<u64>());
        let sources = rule.flows.iter().map(|flow| flow.from).filter(|span| !is_flag(span));
        let count = |operand| Some(instruction.op_register(operand)).filter(|it| it.is_gpr()).map(Span::of);
        let is_by_seven = || instruction.try_immediate(instruction.op_count() - 1).is_ok_and(|by| by == 7);
        let is_one_byte = |span: Span| !has_it(Label::of(&self.before[span.range()][1..]));
        let is_search = match instruction.mnemonic() {
            // It takes each byte's top bit, as for counting the length of text in UTF-8.
            Psrlw | Vpsrlw => is_by_seven(),
            Shr if is_by_seven() => count(0).is_some_and(is_one_byte),
            Pmovmskb | Vpmovmskb | Pcmpestri | Pcmpistri | Kmovd | Kmovq => true,
            // It tests a bit of a set, as for a class of characters.
            Shr | Shrx => has_it(self.union(count(instruction.op_count() - 1))),
            _ => false,
        };
        if is_search || !has_it(self.union(sources.chain(tables.flat_map(|access| access.steering)))) {
            for flow in &rule.flows {
                self.after[flow.to.range()].iter_mut().for_each(|byte| *byte &= !lax.0);
            }
        }
    }

    /// Checks that every label about to be stored has somewhere to go.
    fn check_pages(
        &self,
        instruction: &Instruction,
        rule: &Propagation,
        labels: &Labels,
    ) -> Result<(), Exit> {
        for (access, address) in self.stores(rule) {
            let stored = self.after(access.window);
            let ends =
                [stored.iter().position(|&label| label != 0), stored.iter().rposition(|&label| label != 0)];
            // No window is larger than a page.
            for place in ends.into_iter().flatten().map(|offset| address.saturating_add(offset as u64)) {
                check_page(instruction, place, Label::of(stored), labels)?;
            }
            check_store(address)?;
        }
        Ok(())
    }

    /// Sets the new labels, now that the instruction has run.
    pub fn commit(&self, rule: &Propagation, labels: &mut Labels) {
        labels.tags.iter_mut().for_each(|tags| self.commit_tags(rule, tags));
        for slot in each(rule.writes) {
            let offsets = regs::offsets(shapes::places(slot));
            if self.after[offsets.clone()] != self.before[offsets.clone()] {
                labels.shapes.set(slot, &self.after[offsets]);
            }
        }
        for (access, address) in self.stores(rule) {
            labels.write_memory(address, self.after(access.window));
        }
        self.copied.iter().for_each(|&run| labels.set(run));
    }

    fn commit_tags(&self, rule: &Propagation, tags: &mut Tags) {
        let mut changes = Vec::new();
        for flow in rule.flows.iter().filter(|flow| !Label::of(self.after(flow.to)).is_public()) {
            let load = rule.accesses.iter().find(|access| access.window.overlaps(flow.from));
            let steering = load.map_or([Span::NONE; 3], |access| access.steering);
            let to = self.places(rule, flow.to);
            if flow.how == How::Copy && self.union(steering).is_public() {
                let copied = |place| tags.get(place).unwrap_or(Tag::Fresh(tags.now));
                changes.extend(to.zip(self.places(rule, flow.from).map(copied)));
            } else {
                let tag = tags.computed(self.labelled_places(rule, steering.into_iter().chain([flow.from])));
                changes.extend(to.map(|place| (place, tag)));
            }
        }
        // Where several flows reach one byte, the least tag is set last.
        changes.sort_by_key(|&(_, tag)| std::cmp::Reverse(tag));
        changes.into_iter().for_each(|(place, tag)| tags.set(place..place + 1, tag));
    }

    pub fn labelled_places(
        &self,
        rule: &Propagation,
        spans: impl Iterator<Item = Span>,
    ) -> impl Iterator<Item = u64> {
        let bytes = spans.flat_map(|span| self.places(rule, span).zip(self.before(span)));
        bytes.filter(|&(_, &label)| label != 0).map(|(place, _)| place)
    }

    /// The first stretch of memory that the instruction is sure to have written.
    pub fn written(&self, rule: &Propagation, exact: bool) -> Option<Range<u64>> {
        let access = rule.accesses.iter().find(|access| access.stores)?;
        let kept = |flow: &Flow| {
            flow.to == access.window && flow.from == access.window && !access.steering[2].is_empty()
        };
        let conditional = matches!(access.operand.access(), OpAccess::CondWrite | OpAccess::ReadCondWrite);
        if !exact && (conditional || rule.flows.iter().any(kept)) {
            return None;
        }
        let reached = |offset: &usize| rule.flows.iter().any(|flow| flow.to.range().contains(offset));
        let start = access.window.range().find(reached)?;
        let length = (start..access.window.range().end).take_while(reached).count();
        Some(self.places(rule, Span::new(start, length)))
    }

    fn places(&self, rule: &Propagation, span: Span) -> Range<u64> {
        let mut accesses = rule.accesses.iter().zip(&self.addresses);
        let Some((access, address)) = accesses.find(|(access, _)| access.window.overlaps(span)) else {
            return span.register_places().unwrap_or_default();
        };
        let offset = span.range().start - access.window.range().start;
        memory(address.saturating_add(offset as u64), span.len() as u64)
    }
}

/// The places of memory at an address that the program chose: never those of registers.
pub fn memory(address: u64, length: u64) -> Range<u64> {
    address.min(PROGRAM_END)..address.saturating_add(length).min(PROGRAM_END)
}

/// Asks for the labelled bytes among these places, each once.
pub fn needs(places: impl IntoIterator<Item = Range<u64>>, labels: &Labels) -> Exit {
    let mut places: Vec<_> = places.into_iter().collect();
    places.sort_by_key(|range| range.start);
    places.dedup_by(|next, last| {
        let joined = next.start <= last.end;
        if joined {
            last.end = last.end.max(next.end);
        }
        joined
    });
    Exit::Foreign { needs: places.into_iter().flat_map(|range| labels.runs(range)).collect() }
}

/// Checks that a labelled byte may be stored at this address.
pub fn check_page(
    instruction: &Instruction,
    address: u64,
    label: Label,
    labels: &Labels,
) -> Result<(), Exit> {
    if address >= PROGRAM_END {
        Err(stop(instruction, "stores a labelled value outside the program's memory", label))
    } else if labels.admits(address..address + 1) {
        Ok(())
    } else {
        Err(Exit::FirstLabel { page: page_of(address) })
    }
}

/// To a store, nothing is mapped where the runtime lives. One that starts below meets a gap first.
pub fn check_store(address: u64) -> Result<(), Exit> {
    const SEGV_MAPERR: i32 = 1;
    match (PROGRAM_END..super::special::USER_END).contains(&address) {
        true => Err(fault(libc::SIGSEGV, SEGV_MAPERR, address)),
        false => Ok(()),
    }
}
