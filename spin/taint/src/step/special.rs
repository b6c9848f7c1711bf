//! Instructions that are emulated, or whose rule depends on values.

use super::effect::memory;
use super::{Applied, Controls, REMEMBERED_RULES, Step, Stepped, Stepper};
use crate::cpu::{FORMAT, HEADER_OFFSET, Wiped};
use crate::exit::{fault, stop};
use crate::labels::shapes::each;
use crate::operand::{address_of, value_of};
use crate::rules::by_value::Image;
use crate::rules::{Builder, Control, Propagation, Span, Special};
use crate::{Cpu, Exit, Label, regs};
use iced_x86::{Instruction, Mnemonic};
use std::sync::Arc;

/// Its bit in an xsave mask.
const PKRU: u64 = 1 << 9;
const TRAP_FLAG: u64 = 1 << 8;
/// The bit of XCOMP_BV that marks the compacted format.
const COMPACTED: u64 = 1 << 63;
/// The kernel's addresses start here, and those just above are not canonical.
pub(super) const USER_END: u64 = 1 << 47;

impl Step<'_> {
    pub(super) fn special(
        &mut self,
        special: Special,
        rule: &Arc<Propagation>,
        exact: bool,
    ) -> Result<Stepped, Exit> {
        match special {
            Special::Refused => return Err(stop(self.instruction, "has no rule", Label::PUBLIC)),
            Special::Steered(control) => return self.steered(control, rule, exact),
            Special::Repeated => return Ok(Stepped::Once { written: self.repeat(rule)? }),
            Special::Save => self.save(rule)?,
            Special::Restore => self.restore(rule)?,
            Special::Gather => {
                let builder = self.stepper.builder(self.instruction);
                let mask = self.labels.union(builder.gather_mask().register_places().unwrap_or_default());
                let rule = builder.gather(self.cpu, mask.is_public());
                self.run_whole(&rule)?;
                self.stepper.effect.commit(&rule, self.labels);
            }
            Special::BitString => {
                let rule = self.stepper.builder(self.instruction).bit_string(self.cpu);
                self.apply(&rule)?;
                return Ok(Stepped::Once { written: self.stepper.effect.written(&rule, true) });
            }
            _ => self.emulate(special, rule)?,
        }
        Ok(Stepped::Once { written: None })
    }

    fn emulate(&mut self, special: Special, rule: &Propagation) -> Result<(), Exit> {
        self.evaluate(rule)?;
        let mut next = self.instruction.next_ip();
        match special {
            Special::Syscall => {
                // The flags in `r11` are of no use to any program, so labelled ones are left out.
                let flags = regs::FLAGS
                    .zip(regs::FLAG_BITS)
                    .filter(|&(place, _)| !self.labels.get(place).is_public());
                self.cpu.gpr[regs::R11] =
                    flags.fold(self.cpu.rflags, |rflags, (_, bit)| rflags & !(1 << bit));
                self.cpu.gpr[regs::RCX] = next;
            }
            // A transaction may abort at any time. This status says not to try again.
            Special::Transaction => {
                (self.cpu.gpr[regs::RAX], next) = (0, self.instruction.near_branch_target())
            }
            Special::PopFlags => {
                let value = self.stepper.bare.load(self.cpu.gpr[regs::RSP], self.cpu)?;
                if value & TRAP_FLAG != 0 {
                    let problem = "turns on single-stepping, which has no rule";
                    return Err(stop(self.instruction, problem, Label::PUBLIC));
                }
                let changed = regs::FLAG_BITS.iter().fold(0, |mask, bit| mask | 1 << bit);
                self.cpu.rflags = self.cpu.rflags & !changed | value & changed;
                self.cpu.gpr[regs::RSP] += 8;
            }
            Special::SegmentBase => segment_base(self.instruction, self.cpu)?,
            _ => {}
        }
        self.stepper.effect.commit(rule, self.labels);
        self.cpu.rip = next;
        match special {
            Special::Syscall => Err(Exit::Syscall),
            Special::Breakpoint => Err(fault(libc::SIGTRAP, libc::SI_KERNEL, 0)),
            _ => Ok(()),
        }
    }

    /// A shuffle under a mask or control operand. Where its data has one label throughout, the fixed rule
    /// loses little, and its translation serves for any values.
    fn steered(&mut self, control: Control, fixed: &Arc<Propagation>, exact: bool) -> Result<Stepped, Exit> {
        self.stepper.effect.load(fixed, self.cpu, self.labels);
        let builder = Builder::new(self.instruction, self.stepper.info.info(self.instruction));
        let label = self.stepper.effect.union(builder.data(control));
        let has_label = |span: Span| self.stepper.effect.before(span).iter().all(|&byte| byte == label.0);
        let uniform = !label.is_foreign() && builder.data(control).all(has_label);
        let controls = builder.controls(control);
        let stores = fixed.accesses.iter().any(|access| access.stores);
        let mask = self.stepper.effect.union(controls);
        // The fixed rule would give an address's label, or a mask's, to the bytes that a store leaves alone.
        let address = self.stepper.effect.union(fixed.accesses.iter().flat_map(|access| access.steering));
        if (!uniform || stores && (exact || !address.is_public()))
            && mask.is_public()
            && let Some(applied) = self.steered_rule(control, controls)
        {
            return self.apply(&applied.rule).map(|()| Stepped::Repeatable(applied));
        }
        // Where a secret may choose what is stored by branching, it may by a mask, as `memset` does with AVX-512.
        let may_choose = (self.labels.as_choice(mask) | self.labels.as_branch(mask)).is_public();
        if stores && !mask.is_public() && may_choose && !looks_up_by_mask(self.instruction) {
            // This rule shows the mask, and so is not kept.
            let (Stepper { info, bare, .. }, instruction) = (&mut *self.stepper, self.instruction);
            if let Some(rule) =
                Builder::new(instruction, info.info(instruction)).steered(control, self.cpu, bare)
            {
                self.apply(&rule)?;
                return Ok(Stepped::Once { written: self.stepper.effect.written(&rule, true) });
            }
        }
        self.apply(fixed).map(|()| Stepped::fixed(fixed))
    }

    /// The exact rule for the values of `controls`. Hardly any instruction sees many.
    fn steered_rule(&mut self, control: Control, controls: [Span; 2]) -> Option<Applied> {
        let spans = controls.into_iter().filter(|span| !span.is_empty());
        let controls = spans.map(|span| Some((span, self.value(span)?))).collect::<Option<Controls>>()?;
        let (Stepper { steered, info, bare, .. }, instruction) = (&mut *self.stepper, self.instruction);
        if steered.len() >= REMEMBERED_RULES {
            steered.clear();
        }
        let derive = || {
            Builder::new(instruction, info.info(instruction)).steered(control, self.cpu, bare).map(Arc::new)
        };
        let rule = steered.entry((*instruction, controls.clone())).or_insert_with(derive).clone()?;
        Some(Applied { rule, controls })
    }

    /// The value of a control: a register, or the only memory operand.
    fn value(&mut self, control: Span) -> Option<Vec<u8>> {
        if let Some(places) = control.register_places() {
            return Some(self.cpu.read(places).collect());
        }
        // Only a broadcast can be narrower than a word.
        let words = control.len().is_multiple_of(8).then_some(control.len() as u64 / 8)?;
        let start = self.stepper.effect.addresses[0];
        let load =
            |word| self.stepper.bare.load(start.wrapping_add(8 * word), self.cpu).ok().map(u64::to_le_bytes);
        Some((0..words).map(load).collect::<Option<Vec<_>>>()?.concat())
    }

    fn save(&mut self, fixed: &Propagation) -> Result<(), Exit> {
        use Mnemonic::{Xsavec, Xsavec64, Xsaveopt, Xsaveopt64};
        let compacts = matches!(self.instruction.mnemonic(), Xsavec | Xsavec64);
        let skips_unused = compacts || matches!(self.instruction.mnemonic(), Xsaveopt | Xsaveopt64);
        let mut image = self.requested_image()?;
        image.compacted = compacts.then_some(image.requested);
        let mut rule = self.stepper.builder(self.instruction).save(image);
        self.run_whole(&rule)?;
        // Should another thread unmap the image just now, take it that everything was written.
        if image.has_header
            && let Ok(in_use) = self.complete(image, address_of(self.cpu, &fixed.accesses[0].operand))
            && skips_unused
        {
            image.present = in_use;
            rule = self.stepper.builder(self.instruction).save(image);
            self.evaluate(&rule)?;
        }
        self.stepper.effect.commit(&rule, self.labels);
        Ok(())
    }

    /// Some CPUs leave out of an image any component that is all zeros. That would lose holes, and show
    /// whether a secret is zero, so this puts the labelled ones back. Gives the components that are in use.
    fn complete(&mut self, image: Image, address: u64) -> Result<u64, Exit> {
        let pieces = FORMAT.pieces.iter().map(|piece| (piece.places.clone(), piece.component));
        let labelled = pieces
            .chain([(regs::MXCSR, 1)])
            .filter(|(places, _)| !self.labels.union(places.clone()).is_public());
        let needed = labelled.fold(0, |all, (_, component)| all | 1 << component) & image.requested;
        let header = address + HEADER_OFFSET as u64;
        let in_use = self.stepper.bare.load(header, self.cpu)?;
        for component in each(needed & !in_use) {
            for (offset, value) in image.initial_words(component) {
                self.stepper.bare.store(address + offset as u64, value, self.cpu)?;
            }
        }
        self.stepper.bare.store(header, in_use | needed, self.cpu).map(|()| in_use | needed)
    }

    fn restore(&mut self, fixed: &Propagation) -> Result<(), Exit> {
        let mut image = self.requested_image()?;
        if image.has_header {
            let header = address_of(self.cpu, &fixed.accesses[0].operand).wrapping_add(HEADER_OFFSET as u64);
            self.require_public(&[memory(header, 16)], "restores an image with a labelled header")?;
            image.present = self.stepper.bare.load(header, self.cpu)?;
            let held = self.stepper.bare.load(header + 8, self.cpu)?;
            image.compacted = (held & COMPACTED != 0).then_some(held & FORMAT.enabled);
        }
        let rule = self.stepper.builder(self.instruction).restore(image);
        // The protection-key rights are the runtime's while this runs.
        let mask = self.cpu.gpr[regs::RAX];
        self.cpu.gpr[regs::RAX] &= !(image.requested & PKRU);
        let result = self.run_whole(&rule);
        self.cpu.gpr[regs::RAX] = mask;
        result?;
        self.stepper.effect.commit(&rule, self.labels);
        Ok(())
    }

    /// Evaluates and runs an instruction that the CPU could leave half done, so that a fault leaves it undone.
    fn run_whole(&mut self, rule: &Propagation) -> Result<(), Exit> {
        self.evaluate(rule)?;
        for (access, address) in self.stepper.effect.stores(rule) {
            self.stepper.bare.touch(address, self.cpu)?;
            self.stepper.bare.touch(address + access.window.len() as u64 - 1, self.cpu)?;
        }
        let saved = Wiped(self.cpu.clone());
        let result = self.stepper.bare.execute(self.instruction, rule.gprs, true, self.cpu);
        if result.is_err() {
            self.cpu.clone_from(&saved.0);
        }

        result
    }

    /// What an instruction of the `xsave` family asks for, as if in the standard format.
    fn requested_image(&self) -> Result<Image, Exit> {
        use Mnemonic::{Fxrstor, Fxrstor64, Fxsave, Fxsave64};
        if matches!(self.instruction.mnemonic(), Fxsave | Fxsave64 | Fxrstor | Fxrstor64) {
            return Ok(Image::LEGACY);
        }
        let halves = [regs::RAX, regs::RDX].map(|n| regs::gpr(n).start..regs::gpr(n).start + 4);
        self.require_public(&halves, "has a labelled mask")?;
        let requested =
            (self.cpu.gpr[regs::RDX] << 32 | self.cpu.gpr[regs::RAX] & u64::from(u32::MAX)) & FORMAT.enabled;
        Ok(Image { requested, present: requested, compacted: None, has_header: true })
    }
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

/// Whether the mask chooses where each byte comes from, and not only whether it is stored.
fn looks_up_by_mask(instruction: &Instruction) -> bool {
    use iced_x86::Mnemonic::{Vcompresspd, Vcompressps, Vpcompressb, Vpcompressd, Vpcompressq, Vpcompressw};
    matches!(
        instruction.mnemonic(),
        Vcompresspd | Vcompressps | Vpcompressb | Vpcompressd | Vpcompressq | Vpcompressw
    )
}
