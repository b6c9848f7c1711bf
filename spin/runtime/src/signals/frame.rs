//! Signal frames, laid out as the kernel's. Saving a register copies its label and origin.

use std::mem::offset_of;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use libc::{REG_CR2, REG_CSGSFS, REG_EFL, REG_OLDMASK, REG_RIP};
use taint::regs::{self, RAX, RDI, RDX, RSI, RSP};
use taint::{Cpu, Label, Xsave};

use super::cause;
use crate::guest::action::stop;
use crate::guest::signals::{AltStack, SS_AUTODISARM};
use crate::guest::{Step, Task};
use crate::platform::signal::{Action, Info, Set};
use crate::platform::switch::{CONTEXT_ORDER, make_restorable};
use crate::platform::sys::{Errno, Sys, extent};

const RED_ZONE: u64 = 128;
const UC_FLAGS: u64 = 7;
const SEGMENTS: u64 = 0x2b << 48 | 0x33;
/// The status flags, and DF, AC and ID.
const PROGRAM_FLAGS: u64 = 0x24_0cd5;
/// Where an XSAVE image describes its own size, and the marks at both its ends.
const XSAVE_NOTE: usize = 464;
const XSAVE_HEADER: usize = 512;
const XSAVE_MAGIC: [u32; 2] = [0x4650_5853, 0x4650_5845];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Frame {
    restorer: u64,
    context_flags: u64,
    link: u64,
    stack: AltStack,
    registers: [u64; 23],
    xsave: u64,
    /// Reserved in the kernel's layout. Here: a byte for each flag, since each has its own origin.
    flags: [u8; 64],
    mask: u64,
    info: Info,
}

/// Where one of `Frame::registers` is.
fn slot(frame: u64, index: i32) -> Range<u64> {
    extent(frame + offset_of!(Frame, registers) as u64 + 8 * index as u64, 8)
}

/// Each labelled register, with where it is saved.
fn saved_places(frame: u64, xsave: u64) -> impl Iterator<Item = (Range<u64>, u64)> {
    let general = (0..16).map(move |number| (regs::gpr(number), slot(frame, CONTEXT_ORDER[number]).start));
    let extended =
        Cpu::xsave_map().iter().map(move |(places, offset)| (places.clone(), xsave + *offset as u64));
    general
        .chain([(regs::FLAGS, frame + offset_of!(Frame, flags) as u64)])
        .chain(extended.filter(move |_| xsave != 0))
}

/// Saves the registers on the program's stack, and enters a handler. The error is for a stack that is unusable.
pub(super) fn push_frame(task: &mut Task, info: &Info, action: &Action, return_mask: Set) -> Sys<Step> {
    // A saved image keeps old values in the parts that are not in use, and those have no labels.
    let (flat, mut tidy) = (task.cpu.flatten(), Cpu::new());
    tidy.unflatten(&flat);
    let image = describe(&tidy.xsave);

    let stack = task.signals.stack;
    let switch = action.has(libc::SA_ONSTACK) && stack.size != 0 && !stack.holds(task.sp());
    let top = if switch { stack.base.wrapping_add(stack.size) } else { task.sp().wrapping_sub(RED_ZONE) };
    let xsave = top.wrapping_sub(image.len() as u64) & !63;
    let at = (xsave.wrapping_sub(size_of::<Frame>() as u64) & !15).wrapping_sub(8);
    if (switch || stack.holds(task.sp())) && !stack.holds(at) {
        return Err(Errno::FAULT);
    }
    let mut frame = Frame {
        restorer: action.restorer,
        context_flags: UC_FLAGS,
        stack: stack.seen_from(task.sp()),
        xsave,
        mask: return_mask.0,
        info: *info,
        ..Frame::zeroed()
    };
    let address = if info.is_fault() { info.address } else { 0 };
    let special = [(REG_RIP, task.cpu.rip), (REG_EFL, task.cpu.rflags), (REG_CSGSFS, SEGMENTS)];
    let special = special.into_iter().chain([(REG_OLDMASK, return_mask.0), (REG_CR2, address)]);
    for (index, value) in CONTEXT_ORDER.into_iter().zip(task.cpu.gpr).chain(special) {
        frame.registers[index as usize] = value;
    }
    let flags = &flat[regs::offsets(regs::FLAGS)];
    frame.flags[..flags.len()].copy_from_slice(flags);

    let labelled = !task.process.memory.labels().registers_clean();
    if labelled {
        if task.process.memory.is_shared(&(at..top.max(at))) {
            return Ok(stop("a signal frame would put labelled registers in shared memory"));
        }
        task.process.memory.exclude_native_threads();
    }
    task.process.memory.store(at, frame)?;
    task.process.memory.write(xsave, &image)?;
    if labelled {
        label_frame(task, at, xsave, info);
    }

    if switch && task.traced_call().is_some() {
        task.signals.traced_stack = Some(extent(stack.base, stack.size));
    }
    if stack.flags & SS_AUTODISARM != 0 {
        task.signals.stack = AltStack::NONE;
    }
    let (context, info_at) =
        (at + offset_of!(Frame, context_flags) as u64, at + offset_of!(Frame, info) as u64);
    for (register, value) in [(RDI, info.signal as u64), (RSI, info_at), (RDX, context), (RAX, 0), (RSP, at)]
    {
        task.set_register(register, value);
    }
    task.cpu.rip = action.handler;
    task.calls.iter_mut().for_each(|call| call.handlers += 1);
    task.cpu.rflags &= !regs::DIRECTION_FLAG;
    reset_extended_registers(task);
    Ok(Ok(()))
}

fn label_frame(task: &mut Task, at: u64, xsave: u64, info: &Info) {
    let address_label = task.process.memory.labels().computed(cause::address_label(task, info));
    let labels = task.process.memory.labels_mut();
    for (places, saved) in saved_places(at, xsave) {
        labels.copy(places.start, saved, places.end - places.start);
    }
    let address = extent(at + (offset_of!(Frame, info) + offset_of!(Info, address)) as u64, 8);
    let derived = [
        (extent(slot(at, REG_EFL).start, 3), labels.union(regs::FLAGS)),
        (address, address_label),
        (slot(at, REG_CR2), address_label),
    ];
    for (places, label) in derived.into_iter().filter(|(_, label)| !readable(*label).is_public()) {
        task.process.label(places, readable(label));
    }
}

fn reset_extended_registers(task: &mut Task) {
    task.cpu.xsave = Cpu::new().xsave;
    for places in [regs::VECTORS, regs::MASKS, regs::MXCSR, regs::X87] {
        task.process.memory.clear_labels(places);
    }
}

/// `rt_sigreturn`.
pub fn pop_frame(task: &mut Task) -> Sys<Step> {
    let at = task.sp().wrapping_sub(8);
    let frame: Frame = task.process.memory.load(at)?;
    let field = |offset: usize, size: usize| extent(at + offset as u64, size as u64);
    let control = [
        slot(at, REG_RIP),
        slot(at, libc::REG_RSP),
        field(offset_of!(Frame, stack), size_of::<AltStack>()),
        field(offset_of!(Frame, xsave), 8),
        field(offset_of!(Frame, mask), 8),
    ];
    if !control.into_iter().all(|places| task.process.memory.is_public(&places)) {
        return Ok(stop("a signal handler returns to a context whose address, stack or mask is labelled"));
    }
    reset_extended_registers(task);
    if frame.xsave != 0 {
        let mut image = task.cpu.xsave.clone();
        task.process.memory.read(frame.xsave, image.bytes_mut())?;
        make_restorable(&mut image);
        task.cpu.xsave = image;
    }
    task.cpu.gpr = CONTEXT_ORDER.map(|index| frame.registers[index as usize]);
    task.cpu.rip = frame.registers[REG_RIP as usize];
    task.cpu.rflags = task.cpu.rflags & !PROGRAM_FLAGS | frame.registers[REG_EFL as usize] & PROGRAM_FLAGS;
    restore_labels(task, at, frame.xsave);
    task.calls.iter_mut().for_each(|call| call.handlers = call.handlers.saturating_sub(1));
    task.signals.set_mask(Set(frame.mask));
    let _ = task.signals.stack.replace(frame.stack, task.cpu.gpr[RSP]);
    Ok(Ok(()))
}

fn restore_labels(task: &mut Task, at: u64, xsave: u64) {
    let memory = &mut task.process.memory;
    let image = extent(xsave, task.cpu.xsave.bytes().len() as u64);
    if !memory.is_guarded(&extent(at, size_of::<Frame>() as u64)) && !memory.is_guarded(&image) {
        return memory.clear_labels(regs::ALL);
    }
    let labels = memory.labels_mut();
    for (places, saved) in saved_places(at, xsave) {
        labels.copy(saved, places.start, places.end - places.start);
    }
    // The flags' values come from the word that the handler may have changed.
    let written = readable(labels.computed(labels.union(slot(at, REG_EFL))));
    if !written.is_public() {
        task.process.label(regs::STATUS_FLAGS, written);
    }
}

/// The part of a union that is about values here. A hole's value is zero, which tells nothing.
fn readable(label: Label) -> Label {
    Label(label.0 & !Label::FOREIGN.0)
}

/// An XSAVE image with the notes that tell a handler how long it is.
fn describe(xsave: &Xsave) -> Vec<u8> {
    let (size, features) = (xsave.bytes().len() as u32, Xsave::features());
    let mut image = [xsave.bytes(), &XSAVE_MAGIC[1].to_le_bytes()].concat();
    // Every component counts as in use: which ones are all zero may be a secret, or not be known here.
    image[XSAVE_HEADER..][..8].copy_from_slice(&features.to_le_bytes());
    let note = [XSAVE_MAGIC[0], size + 4, features as u32, (features >> 32) as u32, size];
    image[XSAVE_NOTE..][..size_of_val(&note)].copy_from_slice(bytemuck::cast_slice(&note));
    image
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_handler_finds_its_context_where_the_c_library_expects_it() {
        let context = offset_of!(Frame, context_flags);
        assert_eq!(offset_of!(Frame, stack) - context, offset_of!(libc::ucontext_t, uc_stack));
        assert_eq!(offset_of!(Frame, xsave) - context, offset_of!(libc::ucontext_t, uc_mcontext.fpregs));
        assert_eq!(offset_of!(Frame, mask) - context, offset_of!(libc::ucontext_t, uc_sigmask));
        assert_eq!(slot(0, 0).start as usize - context, offset_of!(libc::ucontext_t, uc_mcontext.gregs));
    }

    #[test]
    fn each_register_has_a_place_of_its_own_and_vectors_only_with_an_image() {
        let mut saved =
            Vec::from_iter(saved_places(0x1000, 0x2000).map(|(it, at)| extent(at, it.end - it.start)));
        saved.sort_by_key(|places| places.start);
        assert!(saved.windows(2).all(|pair| pair[0].end <= pair[1].start));
        let has_vectors =
            |xsave| saved_places(0x1000, xsave).any(|(it, _)| regs::VECTORS.contains(&it.start));
        assert!(has_vectors(0x2000) && !has_vectors(0));
    }
}
