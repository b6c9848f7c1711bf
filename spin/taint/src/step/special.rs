//! Instructions that are emulated, or whose rule depends on values.

use super::effect::memory;
use super::{Applied, Controls, REMEMBERED_RULES, Stepped, Stepper, require_public};
use crate::cpu::{FORMAT, HEADER_OFFSET, Wiped};
use crate::exit::{fault, stop};
use crate::labels::shapes::each;
use crate::operand::{address_of, value_of};
use crate::rules::by_value::Image;
use crate::rules::{Builder, Control, Propagation, Span, Special};
use crate::{Cpu, Exit, Label, Labels, regs};
use iced_x86::{Instruction, Mnemonic};
use std::sync::Arc;

/// Its bit in an xsave mask.
const PKRU: u64 = 1 << 9;
const TRAP_FLAG: u64 = 1 << 8;
/// The bit of XCOMP_BV that marks the compacted format.
const COMPACTED: u64 = 1 << 63;
/// The kernel's addresses start here, and those just above are not canonical.
pub(super) const USER_END: u64 = 1 << 47;

impl Stepper {
    pub(super) fn special(
        &mut self,
        special: Special,
        instruction: &Instruction,
        rule: &Arc<Propagation>,
        exact: bool,
        cpu: &mut Cpu,
        labels: &mut Labels,
    ) -> Result<Stepped, Exit> {
        match special {
            Special::Refused => return Err(stop(instruction, "has no rule", Label::PUBLIC)),
            Special::Steered(control) => return self.steered(control, instruction, rule, exact, cpu, labels),
            Special::Repeated => {
                return self.repeat(instruction, rule, cpu, labels).map(|written| Stepped::Once { written });
            }
            Special::Save => self.save(instruction, rule, cpu, labels)?,
            Special::Restore => self.restore(instruction, rule, cpu, labels)?,
            Special::Gather => {
                let builder = self.builder(instruction);
                let mask = labels.union(builder.gather_mask().register_places().unwrap_or_default());
                let rule = builder.gather(cpu, mask.is_public());
                self.run_whole(instruction, &rule, cpu, labels)?;
                self.effect.commit(&rule, labels);
            }
            Special::BitString => {
                let rule = self.builder(instruction).bit_string(cpu);
                self.apply(instruction, &rule, cpu, labels)?;
                return Ok(Stepped::Once { written: self.effect.written(&rule, true) });
            }
            _ => self.emulate(special, instruction, rule, cpu, labels)?,
        }
        Ok(Stepped::Once { written: None })
    }

    fn builder<'a>(&'a mut self, instruction: &'a Instruction) -> Builder<'a> {
        Builder::new(instruction, self.info.info(instruction))
    }

    fn emulate(
        &mut self,
        special: Special,
        instruction: &Instruction,
        rule: &Propagation,
        cpu: &mut Cpu,
        labels: &mut Labels,
    ) -> Result<(), Exit> {
        self.evaluate(instruction, rule, cpu, labels)?;
        let mut next = instruction.next_ip();
        match special {
            Special::Syscall => {
                // The flags in `r11` are of no use to any program, so labelled ones are left out.
                let flags =
                    regs::FLAGS.zip(regs::FLAG_BITS).filter(|&(place, _)| !labels.get(place).is_public());
                cpu.gpr[regs::R11] = flags.fold(cpu.rflags, |rflags, (_, bit)| rflags & !(1 << bit));
                cpu.gpr[regs::RCX] = next;
            }
            // A transaction may abort at any time. This status says not to try again.
            Special::Transaction => (cpu.gpr[regs::RAX], next) = (0, instruction.near_branch_target()),
            Special::PopFlags => {
                let value = self.bare.load(cpu.gpr[regs::RSP], cpu)?;
                if value & TRAP_FLAG != 0 {
                    return Err(stop(
                        instruction,
                        "turns on single-stepping, which has no rule",
                        Label::PUBLIC,
                    ));
                }
                let changed = regs::FLAG_BITS.iter().fold(0, |mask, bit| mask | 1 << bit);
                cpu.rflags = cpu.rflags & !changed | value & changed;
                cpu.gpr[regs::RSP] += 8;
            }
            Special::SegmentBase => segment_base(instruction, cpu)?,
            _ => {}
        }
        self.effect.commit(rule, labels);
        cpu.rip = next;
        match special {
            Special::Syscall => Err(Exit::Syscall),
            Special::Breakpoint => Err(fault(libc::SIGTRAP, libc::SI_KERNEL, 0)),
            _ => Ok(()),
        }
    }

    /// A shuffle under a mask or control operand. Where its data has one label throughout, the fixed rule
    /// loses little, and its translation serves for any values.
    fn steered(
        &mut self,
        control: Control,
        instruction: &Instruction,
        fixed: &Arc<Propagation>,
        exact: bool,
        cpu: &mut Cpu,
        labels: &mut Labels,
    ) -> Result<Stepped, Exit> {
        self.effect.load(fixed, cpu, labels);
        let builder = Builder::new(instruction, self.info.info(instruction));
        let label = self.effect.union(builder.data(control));
        let has_label = |span: Span| self.effect.before(span).iter().all(|&byte| byte == label.0);
        let uniform = !label.is_foreign() && builder.data(control).all(has_label);
        let controls = builder.controls(control);
        let stores = fixed.accesses.iter().any(|access| access.stores);
        if (!uniform || exact && stores)
            && self.effect.union(controls).is_public()
            && let Some(applied) = self.steered_rule(control, controls, instruction, cpu)
        {
            return self
                .apply(instruction, &applied.rule, cpu, labels)
                .map(|()| Stepped::Repeatable(applied));
        }
        self.apply(instruction, fixed, cpu, labels).map(|()| Stepped::fixed(fixed))
    }

    /// The exact rule for the values of `controls`. Hardly any instruction sees many.
    fn steered_rule(
        &mut self,
        control: Control,
        controls: [Span; 2],
        instruction: &Instruction,
        cpu: &mut Cpu,
    ) -> Option<Applied> {
        let spans = controls.into_iter().filter(|span| !span.is_empty());
        let controls =
            spans.map(|span| Some((span, self.value(span, cpu)?))).collect::<Option<Controls>>()?;
        if self.steered.len() >= REMEMBERED_RULES {
            self.steered.clear();
        }
        let derive = || {
            Builder::new(instruction, self.info.info(instruction))
                .steered(control, cpu, &mut self.bare)
                .map(Arc::new)
        };
        let rule = self.steered.entry((*instruction, controls.clone())).or_insert_with(derive).clone()?;
        Some(Applied { rule, controls })
    }

    /// The value of a control: a register, or the only memory operand.
    fn value(&mut self, control: Span, cpu: &mut Cpu) -> Option<Vec<u8>> {
        if let Some(places) = control.register_places() {
            return Some(cpu.read(places).collect());
        }
        // Only a broadcast can be narrower than a word.
        let words = control.len().is_multiple_of(8).then_some(control.len() as u64 / 8)?;
        let start = self.effect.addresses()[0];
        let load = |word| self.bare.load(start.wrapping_add(8 * word), cpu).ok().map(u64::to_le_bytes);
        Some((0..words).map(load).collect::<Option<Vec<_>>>()?.concat())
    }

    fn save(
        &mut self,
        instruction: &Instruction,
        fixed: &Propagation,
        cpu: &mut Cpu,
        labels: &mut Labels,
    ) -> Result<(), Exit> {
        use Mnemonic::{Xsavec, Xsavec64, Xsaveopt, Xsaveopt64};
        let compacts = matches!(instruction.mnemonic(), Xsavec | Xsavec64);
        let skips_unused = compacts || matches!(instruction.mnemonic(), Xsaveopt | Xsaveopt64);
        let mut image = requested_image(instruction, cpu, labels)?;
        image.compacted = compacts.then_some(image.requested);
        let mut rule = self.builder(instruction).save(image);
        self.run_whole(instruction, &rule, cpu, labels)?;
        // Should another thread unmap the image just now, take it that everything was written.
        if image.has_header
            && let Ok(in_use) = self.complete(image, address_of(cpu, &fixed.accesses[0].operand), cpu, labels)
            && skips_unused
        {
            image.present = in_use;
            rule = self.builder(instruction).save(image);
            self.evaluate(instruction, &rule, cpu, labels)?;
        }
        self.effect.commit(&rule, labels);
        Ok(())
    }

    /// Some CPUs leave out of an image any component that is all zeros. That would lose holes, and show
    /// whether a secret is zero, so this puts the labelled ones back. Gives the components that are in use.
    fn complete(&mut self, image: Image, address: u64, cpu: &mut Cpu, labels: &Labels) -> Result<u64, Exit> {
        let pieces = FORMAT.pieces.iter().map(|piece| (piece.places.clone(), piece.component));
        let labelled =
            pieces.chain([(regs::MXCSR, 1)]).filter(|(places, _)| !labels.union(places.clone()).is_public());
        let needed = labelled.fold(0, |all, (_, component)| all | 1 << component) & image.requested;
        let header = address + HEADER_OFFSET as u64;
        let in_use = self.bare.load(header, cpu)?;
        for component in each(needed & !in_use) {
            for (offset, value) in image.initial_words(component) {
                self.bare.store(address + offset as u64, value, cpu)?;
            }
        }
        self.bare.store(header, in_use | needed, cpu).map(|()| in_use | needed)
    }

    fn restore(
        &mut self,
        instruction: &Instruction,
        fixed: &Propagation,
        cpu: &mut Cpu,
        labels: &mut Labels,
    ) -> Result<(), Exit> {
        let mut image = requested_image(instruction, cpu, labels)?;
        if image.has_header {
            let header = address_of(cpu, &fixed.accesses[0].operand).wrapping_add(HEADER_OFFSET as u64);
            require_public(
                instruction,
                &[memory(header, 16)],
                "restores an image with a labelled header",
                labels,
            )?;
            image.present = self.bare.load(header, cpu)?;
            let held = self.bare.load(header + 8, cpu)?;
            image.compacted = (held & COMPACTED != 0).then_some(held & FORMAT.enabled);
        }
        let rule = self.builder(instruction).restore(image);
        // The protection-key rights are the runtime's while this runs.
        let mask = cpu.gpr[regs::RAX];
        cpu.gpr[regs::RAX] &= !(image.requested & PKRU);
        let result = self.run_whole(instruction, &rule, cpu, labels);
        cpu.gpr[regs::RAX] = mask;
        result?;
        self.effect.commit(&rule, labels);
        Ok(())
    }

    /// Evaluates and runs an instruction that the CPU could leave half done, so that a fault leaves it undone.
    fn run_whole(
        &mut self,
        instruction: &Instruction,
        rule: &Propagation,
        cpu: &mut Cpu,
        labels: &Labels,
    ) -> Result<(), Exit> {
        self.evaluate(instruction, rule, cpu, labels)?;
        for (access, &address) in
            rule.accesses.iter().zip(self.effect.addresses()).filter(|(access, _)| access.stores)
        {
            self.bare.touch(address, cpu)?;
            self.bare.touch(address + access.window.len() as u64 - 1, cpu)?;
        }
        let saved = Wiped(cpu.clone());
        let result = self.bare.execute(instruction, rule.gprs, true, cpu);
        if result.is_err() {
            cpu.clone_from(&saved.0);
        }

        result
    }
}

/// What an instruction of the `xsave` family asks for, as if in the standard format.
fn requested_image(instruction: &Instruction, cpu: &Cpu, labels: &Labels) -> Result<Image, Exit> {
    use Mnemonic::{Fxrstor, Fxrstor64, Fxsave, Fxsave64};
    if matches!(instruction.mnemonic(), Fxsave | Fxsave64 | Fxrstor | Fxrstor64) {
        return Ok(Image::LEGACY);
    }
    let halves = [regs::RAX, regs::RDX].map(|n| regs::gpr(n).start..regs::gpr(n).start + 4);
    require_public(instruction, &halves, "has a labelled mask", labels)?;
    let requested = (cpu.gpr[regs::RDX] << 32 | cpu.gpr[regs::RAX] & u64::from(u32::MAX)) & FORMAT.enabled;
    Ok(Image { requested, present: requested, compacted: None, has_header: true })
}

fn segment_base(instruction: &Instruction, cpu: &mut Cpu) -> Result<(), Exit> {
    let register = instruction.op0_register();
    let (value, width) = (value_of(cpu, register), u64::MAX >> (64 - 8 * register.size()));
    match instruction.mnemonic() {
        Mnemonic::Rdfsbase => cpu.gpr[register.number()] = cpu.fs_base & width,
        Mnemonic::Rdgsbase => cpu.gpr[register.number()] = cpu.gs_base & width,
        _ if (USER_END..USER_END.wrapping_neg()).contains(&value) => {
            return Err(fault(libc::SIGSEGV, libc::SI_KERNEL, 0));
        }
        Mnemonic::Wrfsbase => cpu.fs_base = value,
        _ => cpu.gs_base = value,
    }
    Ok(())
}
