//! The first stack: arguments, environment and auxiliary vector.

use std::ops::Range;

use libc::*;
use policy::View;
use rustix::process::Resource;

use super::Program;
use super::elf::Image;
use crate::memory::title::Title;
use crate::memory::{Memory, READ_WRITE};
use crate::platform::sys::{Sys, page_of, syscall};

const SIZES: Range<u64> = 8 << 20..1 << 30;
const GUARD: u64 = 1 << 20;

/// Entries of the runtime's own vector that hold for the program too. The vDSO's is not one: its
/// code would read clocks behind the runtime's back, and is outside the program's range.
const INHERITED: [u64; 12] = [
    AT_PHENT,
    AT_PAGESZ,
    AT_FLAGS,
    AT_UID,
    AT_EUID,
    AT_GID,
    AT_EGID,
    AT_HWCAP,
    AT_HWCAP2,
    AT_CLKTCK,
    AT_SECURE,
    AT_MINSIGSTKSZ,
];

pub fn map(memory: &mut Memory, executable: bool) -> Sys<Range<u64>> {
    let size = memory.limits.soft(Resource::Stack).clamp(SIZES.start, SIZES.end);
    let stack = memory.allocate(size, READ_WRITE | if executable { PROT_EXEC } else { 0 })?;
    memory.map_anonymous(stack.start - GUARD..stack.start, PROT_NONE)?;
    memory.first_stack = stack.start - GUARD..stack.end;
    Ok(stack)
}

/// Gives the stack pointer to start with.
pub fn fill(
    memory: &mut Memory,
    top: u64,
    program: &Program,
    image: &Image,
    interpreter: u64,
    view: &View,
) -> Sys {
    let (mut sp, mut placed) = (top - 8, vec![None; program.environment.len()]);
    // A secret value gets pages of its own. So looking for another variable, or at an argument, touches none.
    for (entry, place) in program.environment.iter().zip(&mut placed) {
        if let Some((_, start)) = view.secret_variable(entry) {
            sp = page_of(page_of(sp) - (entry.len() - start + 1) as u64) - start as u64;
            memory.write(sp, entry)?;
            *place = Some(sp);
        }
    }
    let mut push = |bytes: &[u8], terminator: u64| {
        sp -= bytes.len() as u64 + terminator;
        memory.write(sp, bytes).map(|()| sp)
    };
    let name = push(&program.name, 1)?;
    let mut push_all = |strings: &[Vec<u8>], placed: &[Option<u64>]| -> Sys<Vec<u64>> {
        let place = |(index, string): (usize, &Vec<u8>)| match placed.get(index) {
            Some(&Some(address)) => Ok(address),
            _ => push(string, 1),
        };
        let mut addresses = strings.iter().enumerate().rev().map(place).collect::<Sys<Vec<_>>>()?;
        addresses.reverse();
        Ok(addresses)
    };
    let (environment, arguments) =
        (push_all(&program.environment, &placed)?, push_all(&program.arguments, &[])?);
    // The strings have their pages to themselves, so a secret in a frame does not affect what `/proc` shows.
    push(&[], arguments[0] - page_of(arguments[0]))?;
    let platform = push(b"x86_64", 1)?;
    // SAFETY: the kernel gives every process sixteen random bytes at this address.
    let random = push(unsafe { &*(getauxval(AT_RANDOM) as *const [u8; 16]) }, 0)?;

    let mut vector: Vec<[u64; 2]> = own_vector().filter(|[key, _]| INHERITED.contains(key)).collect();
    vector.extend([[AT_PHDR, image.segment_table], [AT_PHNUM, image.segment_count], [AT_ENTRY, image.entry]]);
    vector.extend([[AT_BASE, interpreter], [AT_RANDOM, random], [AT_EXECFN, name], [AT_PLATFORM, platform]]);
    let lists = [&[arguments.len() as u64], &*arguments, &[0], &environment, &[0]].concat();
    let words = [&lists, vector.as_flattened(), &[AT_NULL, 0]].concat();
    let sp = (random - 8 * words.len() as u64) & !15;
    memory.write(sp, bytemuck::cast_slice(&words))?;
    memory.first_frames = memory.first_stack.start..sp;
    // `/proc/PID/environ` has no labels, so it ends below the secrets.
    let first = environment.iter().copied().fold(name, u64::min);
    let (code, strings) = (image.entry..image.end, arguments[0]..name);
    memory.show_title(Title { code, stack: sp, strings, environment: first });
    rename(program);
    Ok(sp)
}

fn own_vector() -> impl Iterator<Item = [u64; 2]> {
    // SAFETY: the runtime never changes its environment, so the kernel's vector still follows it.
    unsafe {
        let environment = libc::environ;
        let count = (0..).take_while(|&index| !(*environment.add(index)).is_null()).count();
        let vector = environment.add(count + 1).cast::<[u64; 2]>();
        (0..).map(move |index| *vector.add(index)).take_while(|[key, _]| *key != AT_NULL)
    }
}

/// Gives the thread the program's name. Nothing depends on it.
fn rename(program: &Program) {
    let name = [program.name.rsplit(|&byte| byte == b'/').next().unwrap_or_default(), &[0]].concat();
    // SAFETY: the kernel reads the string.
    let _ = unsafe { syscall!(SYS_prctl, PR_SET_NAME, name.as_ptr()) };
}
