//! Rules that depend on register values: the `xsave` family, gathers, scatters and bit strings.

use super::builder::{Builder, MXCSR, X87};
use super::{How, Propagation, Span};
use crate::cpu::{
    DEFAULT_CONTROL_WORD, DEFAULT_MXCSR, EXTENDED_OFFSET, FORMAT, HEADER_OFFSET, MXCSR_OFFSET, Wiped,
};
use crate::labels::shapes::each;
use crate::operand::{address_of, little_endian, value_of};
use crate::{Cpu, Xsave};
use iced_x86::{CodeSize, OpAccess, OpKind, Register, UsedMemory};

const X87_COMPONENT: u64 = 1;
const SSE_COMPONENT: u64 = 2;
const AVX_COMPONENT: u64 = 4;
/// The x87 state's bytes in an image. Beyond its registers they hold only zeros and addresses.
const X87_AREAS: [(usize, usize); 2] = [(0, 24), (32, 128)];
const SSE_AREA: (usize, usize) = (160, 256);

/// What an instruction of the `xsave` family does with an image. Each mask has a bit for each component.
#[derive(Clone, Copy)]
pub struct Image {
    pub requested: u64,
    /// Those that are really written or read. A restore resets the other requested ones.
    pub present: u64,
    /// In the compacted format, those that take up room.
    pub compacted: Option<u64>,
    pub has_header: bool,
}

impl Image {
    /// What `fxsave` and `fxrstor` handle.
    pub const LEGACY: Self = {
        let both = X87_COMPONENT | SSE_COMPONENT;
        Self { requested: both, present: both, compacted: None, has_header: false }
    };

    fn offset(&self, component: u32) -> usize {
        let Some(held) = self.compacted.filter(|_| component >= 2) else {
            return FORMAT.components[component as usize].offset;
        };
        let align = |offset: usize, n: usize| {
            offset.next_multiple_of(if FORMAT.components[n].aligned { 64 } else { 1 })
        };
        let earlier = each(held & ((1 << component) - 1) & !3);
        let end = earlier.fold(EXTENDED_OFFSET, |end, n| align(end, n) + FORMAT.components[n].size);
        align(end, component as usize)
    }

    /// The offset and value of each word of a component in its initial state.
    pub fn initial_words(self, component: usize) -> impl Iterator<Item = (usize, u64)> {
        let areas = match component {
            0 => X87_AREAS,
            1 => [(MXCSR_OFFSET, if self.compacted.is_some() { 8 } else { 0 }), SSE_AREA],
            _ => [(self.offset(component as u32), FORMAT.components[component].size), (0, 0)],
        };
        let offsets = areas.into_iter().flat_map(|(offset, length)| (offset..offset + length).step_by(8));
        offsets.map(|offset| match offset {
            0 => (offset, DEFAULT_CONTROL_WORD.into()),
            MXCSR_OFFSET => (offset, DEFAULT_MXCSR.into()),
            _ => (offset, 0),
        })
    }

    /// How far the bytes that may be labelled reach.
    fn length(&self) -> usize {
        let extended = each(self.requested & self.present & Xsave::features() & !3);
        let ends = extended.map(|n| self.offset(n as u32) + FORMAT.components[n].size);
        ends.max().unwrap_or(if self.has_header { EXTENDED_OFFSET } else { HEADER_OFFSET })
    }

    fn covers_mxcsr(&self) -> bool {
        match self.compacted {
            Some(_) => self.requested & self.present & SSE_COMPONENT != 0,
            None => self.requested & (SSE_COMPONENT | AVX_COMPONENT) != 0,
        }
    }

    /// Each requested piece of the registers, with its bytes in the window if it is present.
    fn pieces(self, window: Span) -> impl Iterator<Item = (Span, Option<Span>)> {
        let requested = FORMAT.pieces.iter().filter(move |piece| self.requested >> piece.component & 1 != 0);
        requested.map(move |piece| {
            let registers = Span::of_places(piece.places.clone());
            let bytes = window.part(self.offset(piece.component) + piece.offset, registers.len());
            (registers, (self.present >> piece.component & 1 != 0).then_some(bytes))
        })
    }
}

impl Builder<'_> {
    pub fn save(mut self, image: Image) -> Propagation {
        let window = self.image_window(image);
        if image.requested & image.present & X87_COMPONENT != 0 {
            X87_AREAS.into_iter().for_each(|(offset, length)| self.clear(window.part(offset, length)));
        }
        if image.covers_mxcsr() {
            self.copy(window.part(MXCSR_OFFSET, 8), MXCSR);
        }
        if image.compacted.is_some() {
            self.clear(window.part(HEADER_OFFSET, 16));
        }
        for (registers, bytes) in image.pieces(window) {
            self.copy(bytes.unwrap_or_default(), registers);
        }
        self.finish(None)
    }

    /// Takes MXCSR's low byte for exception flags alone, as `xsave` leaves it: a program that builds an
    /// image with a secret in its denormal control would escape.
    pub fn restore(mut self, image: Image) -> Propagation {
        let window = self.image_window(image);
        if image.has_header {
            self.rule.branches_on.push(window.part(HEADER_OFFSET, 16));
        }
        if image.covers_mxcsr() {
            self.copy(MXCSR, window.part(MXCSR_OFFSET, 2));
        } else if image.requested & SSE_COMPONENT != 0 {
            self.clear(MXCSR);
        }
        for (registers, bytes) in image.pieces(window) {
            self.copy(registers, bytes.unwrap_or_default());
        }
        if image.requested & image.present & X87_COMPONENT != 0 {
            // The CPU may derive the status word's summary bits from its exception flags and their masks.
            for (to, from) in [(2, 0), (3, 0), (3, 2)] {
                self.flow(X87.part(to, 1), window.part(from, 1), How::Undefined);
            }
        }
        self.finish(None)
    }

    fn image_window(&mut self, image: Image) -> Span {
        let mut access = self.rule.accesses.remove(0);
        if image.has_header {
            // The components that are tracked are all chosen by the lowest byte.
            access.steering[2] = Span::of(Register::AL);
            self.rule.branches_on.extend([Register::EAX, Register::EDX].map(Span::of));
        }
        self.access(access.operand, image.length(), access.steering)
    }

    /// A gather or scatter, as one access for each element. With a labelled mask any of them may be active.
    pub fn gather(mut self, cpu: &Cpu, mask_is_public: bool) -> Propagation {
        let (instruction, operand) = (self.instruction, self.rule.accesses.remove(0).operand);
        let scatters = instruction.op0_kind() == OpKind::Memory;
        let data = if scatters { self.operand(1) } else { self.destination(0) };
        let (indices, mask) = (Span::of(operand.index()), self.gather_mask());
        let (size, index_size) = (operand.memory_size().size(), operand.vsib_size() as usize);
        let count = (data.len() / size).min(indices.len() / index_size);
        let flat = Wiped(cpu.flatten());
        for n in 0..count {
            let bit = if instruction.has_op_mask() { n } else { 8 * size * (n + 1) - 1 };
            let active = flat.0[mask.range()][bit / 8] >> (bit % 8) & 1 != 0;
            let (element, index) = (data.part(n * size, size), indices.part(n * index_size, index_size));
            let replaced = active && mask_is_public;
            if !scatters && !replaced {
                self.flow(element, element, How::Lanes(1));
            }
            if active || !mask_is_public {
                let value = |register: Register, _, _| match register.is_vector_register() {
                    true => Some(little_endian(&flat.0[index.range()])),
                    false => Some(value_of(cpu, register)),
                };
                let address = operand.virtual_address(n, value).unwrap_or_default();
                let access = if scatters { OpAccess::Write } else { OpAccess::Read };
                let window =
                    self.access(at(address, &operand, access), size, [Span::of(operand.base()), index, mask]);
                let (to, from) = if scatters { (window, element) } else { (element, window) };
                self.flow(to, from, How::Lanes(1));
            }
        }
        if !scatters {
            self.clear(data.after(count * size));
        }
        let vector_mask = || Span::of(instruction.op2_register().full_register());
        self.clear(if instruction.has_op_mask() { mask } else { vector_mask() });
        self.finish(None)
    }

    pub fn gather_mask(&self) -> Span {
        if self.instruction.has_op_mask() { Span::of(self.instruction.op_mask()) } else { self.operand(2) }
    }

    /// `bt` and its kin, whose register operand may select a bit far from the memory operand.
    pub fn bit_string(mut self, cpu: &Cpu) -> Propagation {
        let (register, mut access) = (self.instruction.op1_register(), self.rule.accesses.remove(0));
        let (size, unused) = (register.size(), 64 - 8 * register.size());
        let bit = (value_of(cpu, register) << unused) as i64 >> unused;
        let base = address_of(cpu, &access.operand);
        let mut address = base.wrapping_add_signed((bit >> 3) & -(size as i64));
        if access.operand.address_size() == CodeSize::Code32 {
            let segment = value_of(cpu, access.operand.segment());
            address = segment.wrapping_add(address.wrapping_sub(segment) & u64::from(u32::MAX));
        }
        access.steering[2] = Span::of(register);
        self.access(at(address, &access.operand, access.operand.access()), size, access.steering);
        self.default(How::All);
        self.finish(None)
    }
}

/// An operand like `like`, at a known address.
fn at(address: u64, like: &UsedMemory, access: OpAccess) -> UsedMemory {
    let none = Register::None;
    UsedMemory::new2(none, none, none, 1, address, like.memory_size(), access, CodeSize::Code64, 0)
}
