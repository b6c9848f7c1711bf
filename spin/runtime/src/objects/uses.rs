//! Finding code in a stripped object by the strings and symbols that it uses, which a rebuild leaves alone.
//!
//! Addresses here are the file's own. References are found by their opcodes, without decoding all the code, so a stray
//! match is possible. It makes a function ambiguous, and then nothing is found.

use std::collections::{BTreeSet, HashSet, VecDeque};
use std::ops::Range;

use iced_x86::{
    Code, ConditionCode, Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind, Register,
};
use memchr::{memchr_iter, memmem};
use object::LittleEndian as Le;
use object::elf::{self, FileHeader64, ProgramHeader64};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader, Sym};

use crate::unwind::{function_at, loads};

/// How many instructions a search along the flow of control looks at.
const REACH: usize = 64;

/// An executable segment of an ELF file.
pub struct Text<'a> {
    pub file: &'a [u8],
    pub segments: &'a [ProgramHeader64<Le>],
    pub start: u64,
    pub code: &'a [u8],
}

impl Text<'_> {
    /// See `Locator::Uses`.
    pub fn find(&self, strings: &[String], calls: &[String], branch_after: Option<&str>) -> Option<u64> {
        let uses = strings.iter().map(|it| self.mentions(it)).chain(calls.iter().map(|it| self.calls_of(it)));
        let users = uses.map(|places| HashSet::<_>::from_iter(self.functions(&places)));
        let function = sole(users.reduce(|all, more| &all & &more)?)?;
        let Some(callee) = branch_after else { return Some(function.start) };

        let call = sole(self.calls_of(callee).into_iter().filter(|at| function.contains(at)))?;
        let writes_result = |it: &Instruction| it.op0_register().full_register() == Register::RAX;
        let test = self.from(call).skip(1).find(|it| !is_plain(it) || writes_result(it))?;
        let tests_result = test.code() == Code::Test_rm32_r32
            && [test.op0_register(), test.op1_register()] == [Register::EAX; 2];
        self.branch_on(&test).filter(|_| tests_result).map(|branch| branch.ip())
    }

    /// See `Locator::BranchTo`. The string may be in a function that the branch leads to a call of.
    pub fn branches_to(&self, string: &str) -> Vec<u64> {
        let goals = self.mentions(string);
        let mut functions = self.functions(&goals);
        let callers = self.direct_calls(&Vec::from_iter(functions.iter().map(|it| it.start)));
        functions.extend(self.functions(&callers));
        let functions = HashSet::<_>::from_iter(functions).into_iter();
        let code =
            functions.flat_map(|range| self.from(range.start).take_while(move |it| it.ip() < range.end));
        let leads_there = |branch: &Instruction| match branch.condition_code() {
            ConditionCode::e => self.reaches(branch.near_branch_target(), &goals),
            _ => self.reaches(branch.next_ip(), &goals),
        };
        let branches = code.filter(compares_memory).filter_map(|it| self.branch_on(&it));
        branches.filter(leads_there).map(|branch| branch.ip()).collect()
    }

    /// Whether control can go from `start` to one of the instructions that `goals` are in, comparing no memory.
    fn reaches(&self, start: u64, goals: &[u64]) -> bool {
        let (mut due, mut seen) = (VecDeque::from([start]), BTreeSet::new());
        while let Some(at) = due.pop_front().filter(|_| seen.len() < REACH) {
            let Some(it) = self.from(at).next().filter(|it| seen.insert(at) && !compares_memory(it)) else {
                continue;
            };
            if goals.iter().any(|goal| (at..it.next_ip()).contains(goal)) {
                return true;
            }
            match it.flow_control() {
                FlowControl::Next => due.push_back(it.next_ip()),
                FlowControl::ConditionalBranch => due.extend([it.next_ip(), it.near_branch_target()]),
                FlowControl::UnconditionalBranch | FlowControl::Call => {
                    due.push_back(it.near_branch_target())
                }
                _ => {}
            }
        }
        false
    }

    /// The branch that takes the outcome of a comparison, if it asks for no more than equality.
    fn branch_on(&self, comparison: &Instruction) -> Option<Instruction> {
        let next = self.from(comparison.next_ip()).find(|it| !is_plain(it))?;
        matches!(next.mnemonic(), Mnemonic::Je | Mnemonic::Jne).then_some(next)
    }

    fn from(&self, address: u64) -> impl Iterator<Item = Instruction> {
        let rest = self.code.get(address.wrapping_sub(self.start) as usize..).unwrap_or_default();
        Decoder::with_ip(64, rest, address, DecoderOptions::NONE).into_iter()
    }

    fn functions(&self, places: &[u64]) -> Vec<Range<u64>> {
        places.iter().filter_map(|&at| function_at(self.file, self.segments, at)).collect()
    }

    /// The places of an opcode whose next bytes are a ModRM that `fits`, if it has one, and the way to one of `targets`.
    fn references(&self, opcode: u8, fits: Option<fn(u8) -> bool>, targets: &[u64]) -> Vec<u64> {
        let refers = |at: usize| {
            let field = at + 1 + usize::from(fits.is_some());
            let distance = i32::from_le_bytes(*self.code.get(field..)?.first_chunk()?);
            let target = self.start.wrapping_add(field as u64 + 4).wrapping_add_signed(distance.into());
            (fits.is_none_or(|fits| fits(self.code[at + 1])) && targets.contains(&target))
                .then_some(self.start.wrapping_add(at as u64))
        };
        memchr_iter(opcode, self.code).filter_map(refers).collect()
    }

    /// Each `lea` of a C string, which may be the tail of a longer one.
    fn mentions(&self, string: &str) -> Vec<u64> {
        let (needle, mut copies) = (format!("{string}\0"), Vec::new());
        for load in loads(self.segments) {
            let found = memmem::find_iter(load.data(Le, self.file).unwrap_or_default(), &needle);
            copies.extend(found.map(|at| load.p_vaddr(Le).wrapping_add(at as u64)));
        }
        self.references(0x8d, Some(|modrm| modrm & 0xc7 == 0x05), &copies)
    }

    fn direct_calls(&self, targets: &[u64]) -> Vec<u64> {
        // A tail call is a jump.
        [0xe8, 0xe9].map(|opcode| self.references(opcode, None, targets)).concat()
    }

    /// Each call of a dynamic symbol: direct, through its slot in the GOT, or through a stub that jumps by that slot.
    fn calls_of(&self, name: &str) -> Vec<u64> {
        let (mut entries, slots) = self.addresses_of(name).unwrap_or_default();
        for jump in self.references(0xff, Some(|modrm| modrm == 0x25), &slots) {
            // A stub may start with `endbr64`, and its jump with `bnd`.
            entries.extend([0, 1, 4, 5].map(|lead| jump.wrapping_sub(lead)));
        }
        [self.direct_calls(&entries), self.references(0xff, Some(|modrm| modrm == 0x15), &slots)].concat()
    }

    /// Where the file defines a dynamic symbol, and the slots that the loader fills with its address.
    fn addresses_of(&self, name: &str) -> object::Result<(Vec<u64>, Vec<u64>)> {
        let sections = FileHeader64::<Le>::parse(self.file)?.sections(Le, self.file)?;
        let table = sections.symbols(Le, self.file, elf::SHT_DYNSYM)?;
        let (mut entries, mut slots) = (Vec::new(), Vec::new());
        for (index, symbol) in
            table.enumerate().filter(|(_, it)| table.symbol_name(Le, it) == Ok(name.as_bytes()))
        {
            entries.extend((!symbol.is_undefined(Le)).then(|| symbol.st_value(Le)));
            for (relocations, _) in sections.iter().filter_map(|it| it.rela(Le, self.file).ok()?) {
                let its = relocations.iter().filter(|it| it.r_sym(Le, false) as usize == index.0);
                slots.extend(its.map(|it| it.r_offset.get(Le)));
            }
        }
        Ok((entries, slots))
    }
}

fn sole<T>(items: impl IntoIterator<Item = T>) -> Option<T> {
    let mut items = items.into_iter();
    items.next().filter(|_| items.next().is_none())
}

/// It neither jumps nor changes a flag.
fn is_plain(instruction: &Instruction) -> bool {
    instruction.flow_control() == FlowControl::Next && instruction.rflags_modified() == 0
}

fn compares_memory(instruction: &Instruction) -> bool {
    instruction.mnemonic() == Mnemonic::Cmp && instruction.op_kinds().any(|kind| kind == OpKind::Memory)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `libc/heap` lets every secret steer these, so there must be no other among them.
    #[test]
    fn the_branches_to_glibcs_double_free_are_on_a_chunks_key() {
        let file = &*std::fs::read("/lib/x86_64-linux-gnu/libc.so.6").unwrap();
        let segments = FileHeader64::<Le>::parse(file).unwrap().program_headers(Le, file).unwrap();
        let load = segments.iter().find(|it| it.p_flags(Le) & elf::PF_X != 0).unwrap();
        let text = Text { file, segments, start: load.p_vaddr(Le), code: load.data(Le, file).unwrap() };
        let branches = text.branches_to("free(): double free detected in tcache 2");
        assert!((1..=8).contains(&branches.len()), "{branches:x?}");
        for branch in branches {
            let before = text.from(text.functions(&[branch])[0].start).take_while(|it| it.ip() < branch);
            let comparison = before.filter(|it| !is_plain(it)).last().unwrap();
            // The key is at 24 in a chunk, and at 8 in the block that the program sees.
            assert!([8, 24].contains(&comparison.memory_displacement64()), "{branch:x}");
        }
    }
}
