//! What the address of a fault may have been computed from.

use iced_x86::{Decoder, DecoderOptions, InstructionInfoFactory, Register};
use taint::{LONGEST_INSTRUCTION, Label, regs};

use crate::guest::Task;
use crate::platform::signal::Info;
use crate::platform::sys::{extent, page_up};

/// The label for a fault's address: that of the registers that the faulting instruction uses.
pub fn address_label(task: &Task, info: &Info) -> Label {
    let (memory, rip) = (&task.process.memory, task.cpu.rip);
    let labels = memory.labels();
    if !info.is_fault() || info.address == rip {
        return Label::PUBLIC;
    }
    let mut code = [0; LONGEST_INSTRUCTION];
    let on_page = LONGEST_INSTRUCTION.min((page_up(rip.saturating_add(1)) - rip) as usize);
    let length = [LONGEST_INSTRUCTION, on_page].into_iter().find(|&length| {
        memory.is_public(&extent(rip, length as u64)) && memory.read(rip, &mut code[..length]).is_ok()
    });
    let instruction = Decoder::new(64, &code[..length.unwrap_or(0)], DecoderOptions::NONE).decode();
    if instruction.is_invalid() || memory.patches.is_hooked(rip) {
        return labels.union(regs::ALL);
    }
    let mut factory = InstructionInfoFactory::new();
    let used = factory.info(&instruction).used_registers().iter();
    used.filter_map(|used| places(used.register())).fold(Label::PUBLIC, |all, one| all | labels.union(one))
}

/// Where a register is, if it is of a kind that can steer an address.
fn places(register: Register) -> Option<std::ops::Range<u64>> {
    let number = register.full_register().number();
    match register {
        _ if register.is_gpr() => Some(regs::gpr(number)),
        _ if register.is_vector_register() => Some(regs::vector(number)),
        _ if register.is_k() => Some(regs::mask(number)),
        _ if register.is_mm() => Some(regs::X87),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn part_of_a_register_stands_for_all_of_it() {
        assert_eq!([Register::AH, Register::R9D].map(places), [regs::RAX, regs::R9].map(regs::gpr).map(Some));
        assert_eq!([Register::XMM17, Register::K3].map(places), [regs::vector(17), regs::mask(3)].map(Some));
        assert_eq!(places(Register::FS), None);
    }
}
